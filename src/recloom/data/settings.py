"""The `[data]`, `[labels]` and `[columns]` sections of a config."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

Role = Literal["id", "number", "time", "list", "ignored"]
IntegerType = Literal["int32", "int64"]
DecimalMark = Literal["auto", ".", ","]
TableRows = Annotated[int, Field(ge=0, lt=2**31)]

# The keys that say how a file is written, and so may differ from those of the training files.
FILE_KEYS = ("delimiter", "header", "names", "quotes", "encoding", "skip_lines", "bad_rows")
COLUMN_KEYS = ("separator", "decimal", "words", "format")
LABEL_KEYS = ("positive", "negative", "decimal")

_IMPLIED_ROLES = {"separator": "list", "format": "time", "decimal": "number", "words": "number"}


class Section(BaseModel):
    """Part of a config. Unknown keys are errors, and `true` or `"1"` is never taken for 1."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Column(Section):
    """How to read one column. In a config, a bare role stands for `{role = ...}`."""

    role: Role = "id"
    """id, number, time, list or ignored. If absent, the other keys and the cells decide."""
    separator: Annotated[str, Field(min_length=1)] = "|"
    """list: what divides the ids of one that is written as text."""
    table: str = ""
    """id, list: another column, whose vocabulary and table this one shares."""
    buckets: TableRows = 0
    """id, list: hash the ids into this many rows; 0 keeps a vocabulary."""
    decimal: DecimalMark = "auto"
    """number: the decimal mark. The other of the two may group thousands."""
    words: Literal["error", "missing"] = "error"
    """number: whether a word is an error, or missing."""
    format: str = "auto"
    """time: dmy or mdy for 01/02/2024, or a strptime pattern such as %y%m%d%H."""

    @model_validator(mode="before")
    @classmethod
    def _from_role(cls, value: Any) -> Any:
        if isinstance(value, dict):
            implied = [role for key, role in _IMPLIED_ROLES.items() if key in value]
            return {"role": implied[0]} | value if implied else value
        return {"role": value} if isinstance(value, str) else value

    @field_validator("format")
    @classmethod
    def _known_format(cls, format: str) -> str:
        if format not in ("auto", "dmy", "mdy") and "%" not in format:
            raise ValueError("give auto, dmy, mdy, or a strptime pattern such as %d.%m.%Y")
        return format


class Label(Section):
    """How to read one label. In a config, a bare kind stands for `{kind = ...}`."""

    kind: Literal["binary", "regression"] = "binary"
    """binary or regression. A label that is not listed is inferred."""
    positive: str = ""
    """binary: the value that counts as 1. Alone, it makes all others 0."""
    negative: str = ""
    """binary: the value that counts as 0. Alone, it makes all others 1."""
    decimal: DecimalMark = "auto"
    """regression: the decimal mark."""

    @model_validator(mode="before")
    @classmethod
    def _from_kind(cls, value: Any) -> Any:
        if isinstance(value, dict) and "decimal" in value:
            return {"kind": "regression"} | value
        return {"kind": value} if isinstance(value, str) else value

    @field_validator("positive", "negative", mode="before")
    @classmethod
    def _as_written(cls, value: Any) -> Any:
        return str(value).lower() if isinstance(value, int | float) else value


class DataSettings(Section):
    train: list[str] = Field(default=[])
    """The files, folders or patterns to learn from."""
    valid: list[str] = Field(default=[])
    """Validation files. With none, rows are held out of `train`."""
    labels: list[str] = Field(default=[])
    """The columns to predict, one task each."""
    weight: str = ""
    """A column with each row's weight in the loss and the metrics."""
    group: str = ""
    """A column of users or sessions, for grouped_auc and ndcg."""
    valid_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The share of rows to hold out."""
    split_by: str = ""
    """Hold out this column's latest times or largest numbers, or whole ids."""
    delimiter: str = "auto"
    """What divides the cells of a text file."""
    header: bool | Literal["auto"] = "auto"
    """Whether a text file's first line names the columns."""
    names: list[str] = Field(default=[])
    """The columns of files without a header, in place of c0, c1, ..."""
    quotes: bool | Literal["auto"] = "auto"
    """Whether a cell in quotes may hold delimiters and line breaks."""
    encoding: str = "auto"
    """Of text files, as Python names it; auto is UTF-8, UTF-16 or Windows-1252."""
    skip_lines: Annotated[int, Field(ge=0, le=1000)] = 0
    """Lines to pass over at the top of each text file."""
    bad_rows: Literal["error", "skip"] = "error"
    """error, or skip to leave malformed rows out and count them."""
    min_count: Annotated[int, Field(ge=1)] = 2
    """Ids seen fewer times in training share one row with unseen ids."""
    max_vocabulary: Annotated[TableRows, Field(ge=1)] = 10_000_000
    """A table with more distinct ids is hashed into this many rows."""
    bins: Annotated[int, Field(ge=0, le=1000)] = 32
    """Numbers also get an embedding for each of at most this many quantile bins."""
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
        plain = len(delimiter) == 1 and delimiter.isascii() and delimiter not in '"\r\n\0'
        if delimiter != "auto" and not plain:
            raise ValueError("give one ASCII character other than a quote or a line break")
        return delimiter

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            "a".encode("utf-8" if encoding == "auto" else encoding)
        except (LookupError, ValueError):
            raise ValueError("give auto, or a name such as utf-8, cp1252 or shift_jis") from None
        return encoding
