"""The settings that say how a file is written."""

import functools
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator

from recloom.data.chunk import SPELLING
from recloom.data.filters.cells import Written
from recloom.data.filters.filter import Filter


def _known_format(format: str) -> str:
    if format not in ("auto", "dmy", "mdy") and "%" not in format:
        raise ValueError("give auto, dmy, mdy, or a strptime pattern such as %d.%m.%Y")
    return format


DecimalMark = Literal["auto", ".", ","]
TimeFormat = Annotated[str, AfterValidator(_known_format)]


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
    backslashes: bool | Literal["auto"] = "auto"
    """Whether a backslash escapes a quote, as Spark and MySQL write it."""
    impressions: str = ""
    """A column of candidates with their labels, as in N1-1 N2-0. Each becomes a row."""
    encoding: str = "auto"
    """Of text files, as Python names it; auto is UTF-8, UTF-16, UTF-32 or Windows-1252."""
    skip_lines: Annotated[int, Field(ge=0, le=1000)] = 0
    """Lines to pass over at the top of each text file."""
    bad_rows: Literal["error", "skip"] = "error"
    """error, or skip to leave malformed rows out and count them."""

    @property
    def spelling(self) -> int:
        """The chunks of a file carry this to all that reads their ids and times."""
        return SPELLING

    @property
    def row_filter(self) -> Filter | None:
        """Only a log has one. A side table or a list of items keeps all its rows."""
        return None

    @field_validator("delimiter")
    @classmethod
    def _plain_marks(cls, delimiter: str) -> str:
        delimiter = "\t" if delimiter == "\\t" else delimiter  # as a shell passes it
        delimiter = "\x01" if delimiter in ("^A", "\\x01", "\\001") else delimiter
        plain = 0 < len(delimiter) <= 4 and delimiter.isascii() and not {*delimiter} & {*'"\r\n\0'}
        plain = plain and (len(delimiter) == 1 or not any(map(str.isalnum, delimiter)))
        if delimiter != "auto" and not plain:
            raise ValueError(
                "give one ASCII character, or a few marks such as ::, but no quote or line break"
            )
        return delimiter

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            "a".encode("utf-8" if encoding == "auto" else encoding)
        except (LookupError, ValueError):
            raise ValueError("give auto, or a name such as utf-8, cp1252 or shift_jis") from None
        return encoding


class LogSettings(ReadSettings):
    """These also say which of a log's rows count."""

    where: str = ""
    """Keep only the rows of which this is true, as in SQL's WHERE: "Quantity > 0"."""
    where_decimal: DecimalMark = "auto"
    """The decimal mark of the columns that it compares with numbers."""
    where_currency: str = ""
    """A sign such as $, which may stand before or after their digits."""
    where_format: TimeFormat = "auto"
    """Of those that it compares with times: dmy or mdy for 01/02/2024, or a strptime pattern."""
    where_separator: Annotated[str, Field(min_length=1)] = "|"
    """What divides the lists in which it looks for a value."""

    @property
    def row_filter(self) -> Filter | None:
        if not self.where.strip():
            return None
        written = self.where_decimal, self.where_currency, self.where_format, self.where_separator
        return _parsed(self.where, Written(*written))


# These say how the filter's columns are written.
WHERE_OPTIONS = tuple(f"where_{option}" for option in Written._fields)


@functools.lru_cache(maxsize=8)
def _parsed(text: str, written: Written) -> Filter:
    """A job may open thousands of files, all with one filter."""
    return Filter(text, written=written)
