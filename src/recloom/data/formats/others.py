"""Formats that Recloom does not read, which are refused by name."""

import re

from recloom.data.formats.base import Candidate
from recloom.errors import UserError

_FROM_PANDAS = "Load it with pandas.{}, and write it with to_parquet."
_BY_START = {
    rb"\x80[\x02-\x05]": ("a pickle", f"If you trust it: {_FROM_PANDAS.format('read_pickle')}"),
    rb"Obj\x01": ("Avro", "Convert it with polars.read_avro(...).write_parquet(...)."),
    rb"\x93NUMPY|PK\x03\x04(?s:.{26})\w+\.npy": (
        "NumPy's",
        "Put it in a DataFrame, and write that with to_parquet.",
    ),
    rb"\x89HDF": ("HDF5", _FROM_PANDAS.format("read_hdf")),
    rb"FEA1\0": ("Feather 1", _FROM_PANDAS.format("read_feather")),
    rb"SQLite format 3\0": ("SQLite", _FROM_PANDAS.format("read_sql")),
    rb"(?s:.{8})DUCK[^\w\s]": ("DuckDB's", "Export a table with COPY ... TO 'rows.parquet'."),
    rb"\xd0\xcf\x11\xe0": ("old Excel (xls)", "Save it as xlsx or CSV."),
    rb"PK\x03\x04(?s:.{26})mimetypeapplication/vnd\.oasis": (
        "OpenDocument",
        "Save it as xlsx or CSV.",
    ),
    rb"\$FL[23]@": ("SPSS", _FROM_PANDAS.format("read_spss")),
    rb"<stata_dta>": ("Stata", _FROM_PANDAS.format("read_stata")),
    rb"\0{12}\xc2\xea\x81\x60": ("SAS", _FROM_PANDAS.format("read_sas")),
    rb"7z\xbc\xaf": ("7z", "Unpack it."),
    rb"Rar!\x1a": ("RAR", "Unpack it."),
    rb"\x04\x22\x4d\x18": ("LZ4", "Unpack it with lz4 -d."),
    rb"\xff\x06\0\0sNaPpY": ("Snappy", "Unpack it."),
    rb"(?s:.{257})ustar[\0 ]": ("tar", "Unpack it."),
    rb"(?s:..)\0{6}(?s:.{4})\n": ("TFRecord", "Write its examples as Parquet."),
    rb"%PDF-": ("PDF", "Export the table itself as CSV."),
    rb"(?i)\s*<(\?xml|!doctype|html)": (
        "XML or HTML",
        "If it holds a table: " + _FROM_PANDAS.format("read_xml"),
    ),
    rb"(?i)(\s*%.*\n)*\s*@relation\s": ("ARFF", "Load it with scipy.io.arff, and write it as CSV."),
    rb"version https://git-lfs": ("a pointer of Git LFS", "Fetch the file with git lfs pull."),
}


def refuse_others(file: Candidate) -> None:
    for start, (name, fix) in _BY_START.items():
        if re.match(start, file.first_bytes):
            raise UserError(f"{file.path} is in a format that Recloom does not read: {name}. {fix}")
