"""No id is merged with another, and no time with its neighbour."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from recloom.data.cells.ids import NULL_WORDS, read_entities, read_ids, read_lists
from recloom.data.cells.times import read_instants, read_times
from recloom.data.chunk import Chunk
from recloom.data.formats.objects import column_of
from recloom.errors import UserError


def chunk(values):
    values = values if isinstance(values, pa.Array) else column_of(values)
    return Chunk(pa.record_batch({"x": values}), "line {}".format)


@pytest.mark.parametrize("word", sorted(NULL_WORDS))
def test_a_word_for_nothing_is_an_empty_cell(word):
    assert read_ids(chunk(["7", word]), "x").to_pylist() == ["7", ""]
    ids, lengths = read_lists(chunk([word, f"7|{word}"]), "x", "|")
    assert (ids.to_pylist(), lengths.tolist()) == (["7"], [0, 1])
    assert read_ids(replace(chunk([word]), spelling=2), "x").to_pylist() == [word]


def test_a_word_that_may_be_a_value_is_nothing_only_as_a_user_or_an_item():
    cells = ["NA", "None", "-", "Nan", "nullable", "[REC]"]
    assert read_ids(chunk(cells), "x").to_pylist() == cells
    assert read_entities(chunk(cells), "x").to_pylist() == ["", "", "", *cells[3:]]


@pytest.mark.parametrize(
    "cell",
    [
        *("4.00638E+12", "4,00638E+12", "4.00638e+012", "4E+12", "4.01E+09", "1.23457e+06"),
        *("4.006381e+12", "1.23456789012346E+15", "1.2345678901234568E18", "4006380000000.0"),
        *("9123456789012344.0", 4.00638e12, 1234567890.1710324, np.float32(2**25), 2.0**60),
    ],
)
def test_an_id_that_has_lost_digits_is_refused(cell):
    for cells in ([cell], [cell, "a"]):
        with pytest.raises(UserError, match=r"line 0, .* has lost its last digits"):
            read_ids(chunk(cells), "x")
    with pytest.raises(UserError, match=r"line 1, .* has lost its last digits"):
        read_lists(chunk([None, [cell]]), "x", "|")


@pytest.mark.parametrize(
    ("cell", "id"),
    [
        *((x, "4006381333931") for x in ("4.006381333931E+12", "4,006381333931E+12")),
        *((x, "4006381333931") for x in ("4.006381333931E12", 4006381333931.0)),
        *((x, "4006380000000") for x in ("4006380000000", 4006380000000)),
        *((x, "12000000") for x in ("1.2e+07", "1.2E7", "12000000.0")),
        *((x, x) for x in ("1234567890.1710324000", "12E45", "1.2.0")),
        (250000.01, "250000.01"),
        ("1000000000000.0", "1000000000000"),
    ],
)
def test_an_id_that_has_all_its_digits_is_read(cell, id):
    assert read_ids(chunk([cell]), "x").to_pylist() == [id]


def test_an_earlier_model_reads_ids_and_times_as_it_did():
    ids, times = (replace(chunk([x]), spelling=2) for x in ("4.00638E+12", "1700000000123456"))
    assert read_ids(ids, "x").to_pylist() == ["4006380000000"]
    assert read_times(times, "x", "auto").tolist() == [1700000000.123]


@pytest.mark.parametrize(
    ("cells", "advice"),
    [
        (pa.array([[{"id": "a"}]]), "Unnest"),
        (pa.array([["a"]]), "Unnest"),
        ([[{"id": "a"}]], "Unnest"),
        (["[{'id': 'a', 'price': 1}]"], "Unnest"),
        (["[1, 2]"], "Unnest"),
        (pa.array([{"id": "a"}]), "x.FIELD"),
        ([{"id": "a"}], "x.FIELD"),
    ],
)
def test_a_list_or_a_record_is_no_item(cells, advice):
    with pytest.raises(UserError, match=advice):
        read_entities(chunk(cells), "x")


MOMENT = pd.Timestamp("2023-11-14 22:13:20.123456789")


@pytest.mark.parametrize(
    ("cells", "format"),
    [
        (pa.array([MOMENT.value, None], pa.timestamp("ns")), "auto"),
        (pa.array([MOMENT.value, None]), "auto"),
        ([MOMENT, None], "dmy"),
        (["2023-11-14T22:13:20.123456789Z", ""], "auto"),
        (["2023-11-14 23:13:20.123456789+01:00", ""], "auto"),
        (["14.11.2023 22:13:20,123456789", "NA"], "auto"),
        (["1700000000.123456789", ""], "auto"),
        (["14 11 2023 22:13:20.123456789", ""], "%d %m %Y %H:%M:%S.%f"),
    ],
)
def test_a_time_keeps_its_nanoseconds_however_it_is_stored(cells, format):
    seconds, nanoseconds = read_instants(chunk(cells), "x", format)
    np.testing.assert_equal(seconds, [1700000000.123456, np.nan])
    assert nanoseconds.tolist() == [789, 0]


@pytest.mark.parametrize(
    "spell",
    [float, *(f"{{:.{n}f}}".format for n in (5, 6, 7, 10)), lambda x: str(x).replace(".", ",")],
)
def test_a_spreadsheets_serial_dates_are_the_times_that_it_shows(spell):
    seconds = np.random.default_rng(0).integers(8e8, 2e9, 500)
    days = (pd.to_datetime(seconds, unit="s") - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)
    cells = [*map(spell, days), None]
    np.testing.assert_equal(read_times(chunk(cells), "x", "auto"), [*seconds, np.nan])
    others = ["2023-11-14 22:13:20", pd.Timestamp("2023-11-14 22:13:20"), 1_700_000_000]
    found = read_times(chunk([cells[0], *others]), "x", "auto")
    assert found.tolist() == [seconds[0], *[1_700_000_000] * 3]
    with pytest.raises(UserError, match=r"line 1, .* is not a time"):
        read_times(chunk([cells[0], "9500"]), "x", "auto")
