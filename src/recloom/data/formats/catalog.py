"""Every format that Recloom reads."""

from pkgutil import resolve_name

from recloom.data.formats.base import Candidate, Format
from recloom.data.formats.others import refuse_others

# They are asked in this order. Binary formats come first, and delimited text takes what is left.
_PATHS = (
    "recloom.data.formats.parquet:Parquet",
    "recloom.data.formats.feather:Feather",
    "recloom.data.formats.orc:Orc",
    "recloom.data.formats.excel:Excel",
    "recloom.data.formats.json_document:JsonDocument",
    "recloom.data.formats.json_lines:JsonLines",
    "recloom.data.formats.sparse_text:Libsvm",
    "recloom.data.formats.sparse_text:VowpalWabbit",
    "recloom.data.formats.delimited:Delimited",
)
FORMATS: list[type[Format]] = [resolve_name(path) for path in _PATHS]


def open_format(file: Candidate) -> Format:
    refuse_others(file)
    return next(format for format in FORMATS if format.recognises(file))(file)
