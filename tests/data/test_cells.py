"""Reading cells by their column's role."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recloom.data import limits
from recloom.data.cells.ids import read_ids, read_lists
from recloom.data.cells.numbers import read_numbers, read_weights
from recloom.data.cells.times import read_times
from recloom.data.chunk import Chunk
from recloom.errors import UserError
from recloom.tasks.catalog import Label


def chunk(values):
    return Chunk(pa.record_batch({"x": values}), lambda row: f"a.csv, line {row + 2}")


@pytest.mark.parametrize(
    "values",
    [
        [7, 10**15, None],
        [7.0, 1e15, float("nan")],
        [" 7", "1000000000000000.0", ""],
        ["7.00", "1e+15", ""],
        [b"7", b"1000000000000000", None],
        pa.array(["7", "1000000000000000", None]).dictionary_encode(),
    ],
)
def test_an_id_is_the_same_however_it_is_stored(values):
    assert read_ids(chunk(values), "x").to_pylist() == ["7", "1000000000000000", ""]


def test_a_boolean_is_the_same_however_it_is_stored():
    for values in ([True, False], ["True", "FALSE"]):
        assert read_ids(chunk(values), "x").to_pylist() == ["true", "false"]


def test_quoted_items_of_a_list_stay_whole():
    ids, _ = read_lists(chunk(["""['New York' "Rock 'n, roll"]""", "(no genres)|b"]), "x", "|")
    assert ids.to_pylist() == ["New York", "Rock 'n, roll", "(no genres)", "b"]


def test_distinct_ids_stay_distinct():
    values = ["7", "07", "7e0", "7.5", "7.50", "NA", "18446744073709551615", "18446744073709551614"]
    assert read_ids(chunk(values), "x").to_pylist() == values


@pytest.mark.parametrize(
    "values",
    [
        ["1,2", "", None, " 3 ,"],
        ["[1, 2]", "[]", "", "['3']"],
        ["[ 1\n 2]", "{}", "()", "(3,)"],
        ["[np.int64(1), np.float64(2.0)]", "[]", "", "[np.str_('3')]"],
        [[1, 2], [], None, [3, None]],
    ],
)
def test_lists(values):
    ids, lengths = read_lists(chunk(values), "x", ",")
    assert (ids.to_pylist(), lengths.tolist()) == (["1", "2", "3"], [2, 0, 0, 1])


@pytest.mark.parametrize(
    ("values", "decimal"),
    [
        (["1234.5", "", "NA", "+2", "-1e3"], "auto"),
        (["1234.5", "", "#REF!", "2", "\N{MINUS SIGN}1000"], "auto"),
        (["1234,5", "", "?", "2", "-1000"], "auto"),
        (["1,234.5", " ", "null", "2", "-1,000"], "."),
        (["1.234,5", "", "\\N", "2", "-1.000"], ","),
        (["1 234,5", None, "nan", "2,0", "-1\xa0000"], "auto"),
        ([1234.5, None, np.nan, 2, -1000], "auto"),
    ],
)
def test_numbers(values, decimal):
    expected = [1234.5, np.nan, np.nan, 2, -1000]
    np.testing.assert_equal(read_numbers(chunk(values), "x", decimal), expected)


@given(
    st.lists(st.from_regex(r"-?([0-9]{1,9}\.?|[0-9]{0,9}\.[0-9]{1,8})", fullmatch=True), min_size=1)
)
def test_a_number_is_the_float_that_python_reads(cells):
    assert read_numbers(chunk(cells), "x").tolist() == [*map(float, cells)]


@pytest.mark.parametrize("cell", ["-", ".", "-.", "1.2.3", "1-2", "--1", "1:2"])
def test_what_only_resembles_a_number(cell):
    with pytest.raises(UserError, match="is not a plain number"):
        read_numbers(chunk(["1", cell]), "x")


def labels(cells, **options):
    return Label(**options).task("x").read(cells)


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (["1", "0.0", ""], {}),
        (["+1", "-1", "NA"], {}),
        (["TRUE", "no", "?"], {}),
        ([True, False, None], {}),
        (["Spam ", "ham", ""], {"positive": "spam", "negative": "ham"}),
        (["buy", "view", ""], {"positive": "buy"}),
        (["buy", "none", "NA"], {"positive": "buy"}),
        ([0, 1, None], {"negative": "1"}),
        (["1,0", "0,0", ""], {"kind": "regression"}),
    ],
)
def test_labels(values, options):
    np.testing.assert_equal(labels(chunk(values), **options), [1, 0, np.nan])


SPELLINGS = {
    "%Y-%m-%d %H:%M:%S": "auto",
    "%Y-%m-%dT%H:%M:%SZ": "auto",
    "%Y-%m-%dT%H:%M:%S.000+00:00": "auto",
    "%Y/%m/%d %H:%M:%S UTC": "auto",
    "%d.%m.%Y %H:%M:%S": "auto",
    "%d/%m/%Y %H:%M:%S": "dmy",
    "%m/%d/%y %I:%M:%S %p": "mdy",
    "%d/%b/%Y:%H:%M:%S +0000": "auto",
    "%a, %d %b %Y %H:%M:%S GMT": "auto",
    "%B %d, %Y %H:%M:%S": "auto",
    "%a %b %d %H:%M:%S %Y": "auto",
    "%Y%m%d%H%M%S": "auto",
    "%S %M %H %j %Y": "%S %M %H %j %Y",
}


@given(st.integers(200_000_000, 2_000_000_000))
def test_a_time_is_the_same_in_every_spelling(seconds):
    moment = datetime.fromtimestamp(seconds, UTC)
    stored = [moment, moment.replace(tzinfo=None), seconds, seconds * 1000, str(seconds * 10**9)]
    written = [(moment.strftime(pattern), format) for pattern, format in SPELLINGS.items()]
    for value, format in [*written, *((value, "auto") for value in stored)]:
        times = read_times(chunk([value, None]), "x", format)
        np.testing.assert_equal(times, [seconds, np.nan], err_msg=str(value))


def test_a_zone_counts():
    cells = ["1970-01-02T01:30+01:30", "1 Jan 1970 19:00 EST", "1970-01-02"]
    assert read_times(chunk(cells), "x", "auto").tolist() == [86400] * 3


@pytest.mark.parametrize(
    ("values", "read", "message"),
    [
        (["1", "2"], labels, "'2' is not a label"),
        (["0", "-1"], labels, "may mean negative or missing"),
        (["a", "c"], lambda c: labels(c, positive="a", negative="b"), "neither 'a' nor 'b'"),
        (["1", "1.5"], lambda c: read_numbers(c, "x", ","), "'1.5' is not a plain number"),
        (["1", "1,234"], lambda c: read_numbers(c, "x"), "can be read in two ways"),
        (["no", "about 12"], lambda c: read_numbers(c, "x", words="missing"), "'about 12' is not"),
        (["1", "-2"], lambda c: read_weights(c, "x"), "is not a weight"),
        (["2024-02-28", "2024-02-30"], lambda c: read_times(c, "x", "auto"), "is not a time"),
        ([1.0, 2.0**60], lambda c: read_ids(c, "x"), "has lost its last digits"),
        (["1", "1.23457E+18"], lambda c: read_ids(c, "x"), "has lost its last digits"),
        ([[1], [1] * (limits.LIST_IDS + 1)], lambda c: read_lists(c, "x", "|"), "limit of 100,000"),
    ],
)
def test_bad_cells_are_located(values, read, message):
    with pytest.raises(UserError, match=f"a.csv, line 3, column 'x': .*{message}"):
        read(chunk(values))


def test_a_list_is_not_an_id():
    with pytest.raises(UserError, match="cannot be read as a single value"):
        read_ids(chunk([[1]]), "x")
