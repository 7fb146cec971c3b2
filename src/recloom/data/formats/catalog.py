"""Every format that Recloom reads."""

from pkgutil import resolve_name

from recloom.data.formats.base import Candidate, Format

# They are asked in this order. Binary formats come first, and delimited text takes what is left.
_PATHS = (
    "recloom.data.formats.parquet:Parquet",
    "recloom.data.formats.json_lines:JsonLines",
    "recloom.data.formats.delimited:Delimited",
)
FORMATS: list[type[Format]] = [resolve_name(path) for path in _PATHS]


def open_format(file: Candidate) -> Format:
    return next(format for format in FORMATS if format.recognises(file))(file)
