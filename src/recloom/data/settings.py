"""The `[data]` and `[columns]` sections of a config."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

Role = Literal["id", "number", "list", "ignored"]
IntegerType = Literal["int32", "int64"]


class Section(BaseModel):
    """Part of a config. Unknown keys are errors, and `true` or `"1"` is never taken for 1."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Column(Section):
    """How to read one column. In a config, a bare role stands for `{role = ...}`."""

    role: Role
    separator: Annotated[str, Field(min_length=1)] = "|"
    """What divides the ids of a list that is written as text."""
    decimal: Literal[".", ","] = "."
    """The decimal mark of a number that is written as text."""
    words: Literal["error", "missing"] = "error"
    """What to make of a word in a column of numbers."""

    @model_validator(mode="before")
    @classmethod
    def _from_role(cls, value: Any) -> Any:
        if isinstance(value, dict) and value:  # an option implies its role
            return {"role": "list" if "separator" in value else "number"} | value
        return {"role": value} if isinstance(value, str) else value


class DataSettings(Section):
    train: list[str] = Field(default=[])
    """The files to learn from."""
    valid: list[str] = Field(default=[])
    """Validation files. With none, rows are held out of `train`."""
    labels: list[str] = Field(default=[])
    """The columns to predict, one task each."""
    valid_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The share of rows to hold out."""
    delimiter: str = "auto"
    """What divides the cells of a text file."""
    header: bool | Literal["auto"] = "auto"
    """Whether a text file's first line names the columns."""
    quotes: bool | Literal["auto"] = "auto"
    """Whether a cell in quotes may hold delimiters and line breaks."""
    min_count: Annotated[int, Field(ge=1)] = 2
    """Ids seen fewer times in training share one row with unseen ids."""
    bins: Annotated[int, Field(ge=0, le=1000)] = 32
    """Numbers also get an embedding for each of this many quantile bins."""
    index_dtype: IntegerType = "int32"
    """The type of ids, from the cache to the kernels: int32 or int64."""
    offset_dtype: IntegerType = "int32"
    """The type of a batch's offsets: int32 or int64."""

    @field_validator("labels")
    @classmethod
    def _distinct(cls, labels: list[str]) -> list[str]:
        if len(set(labels)) < len(labels):
            raise ValueError("name each label once")
        return labels

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, delimiter: str) -> str:
        delimiter = "\t" if delimiter == "\\t" else delimiter  # as a shell passes it
        if delimiter != "auto" and (len(delimiter) != 1 or delimiter in '"\r\n'):
            raise ValueError("give one character other than a quote or a line break, or 'auto'")
        return delimiter
