"""What every format of the catalog must do. A new one adds its writer here."""

import pandas as pd
import pytest

from recloom.data.cells.ids import read_ids
from recloom.data.chunk import Skipped
from recloom.data.formats.base import Candidate
from recloom.data.formats.catalog import FORMATS, open_format
from recloom.data.settings import ReadSettings
from recloom.data.source import open_sources

WRITERS = {
    "Parquet": lambda frame, path: frame.to_parquet(path),
    "Feather": lambda frame, path: frame.to_feather(path),
    "ORC": lambda frame, path: frame.to_orc(path),
    "xlsx": lambda frame, path: frame.to_excel(path.open("wb", 0), index=False, engine="openpyxl"),
    "JSON": lambda frame, path: frame.to_json(path, orient="records", indent=2),
    "JSON Lines": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "CSV and TSV": lambda frame, path: frame.to_csv(path, index=False),
}
SPARSE = "libsvm and libffm", "Vowpal Wabbit"  # These cannot hold any table.
ROWS = {"y": ["1", "0", "1"], "user": ["007", 'a,"é"', ""], "long": ["1" * 25, "2", "3"]}


@pytest.fixture(
    params=[x for x in FORMATS if x.title not in SPARSE], ids=lambda format: format.title
)
def written(request, tmp_path):
    WRITERS[request.param.title](pd.DataFrame(ROWS), path := tmp_path / "misleading.xls")
    return request.param, path


def test_the_content_decides(written):
    format, path = written
    assert type(open_format(Candidate(path, ReadSettings(), ()))) is format


def test_any_columns_can_be_read_again_and_again_and_rows_know_their_place(written):
    [source] = open_sources([written[1]], ReadSettings(), ["y"])
    assert source.columns == list(ROWS)
    for names in (["long", "y"], ["user"]):
        [chunk] = source.chunks(names, Skipped(False))
        assert {x: read_ids(chunk, x).to_pylist() for x in names} == {x: ROWS[x] for x in names}
        assert len({chunk.place(row) for row in range(3)}) == 3
        assert chunk.place(0).startswith(str(source.path))
