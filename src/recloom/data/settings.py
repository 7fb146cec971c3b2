"""The settings that say how a file is written."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

DecimalMark = Literal["auto", ".", ","]


class Section(BaseModel):
    """Part of a config. Unknown keys are errors, and `true` or `"1"` is never taken for 1."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class ReadSettings(Section):
    """These may differ between the training files and the files that a model scores."""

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
