"""Inferring roles, and reading cells by role."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recloom.data import inference
from recloom.data.cells import Chunk
from recloom.data.settings import Column, DataSettings
from recloom.data.source import Source
from recloom.errors import UserError

NUMBERS = [str(number * 7 % 101) for number in range(300)]


def infer(tmp_path, name, values):
    pq.write_table(pa.table({name: values}), tmp_path / "a.parquet")
    guesses = inference.infer_columns([Source(tmp_path / "a.parquet", DataSettings(), [])], [], {})
    return guesses[name].column.model_dump(exclude_defaults=True)


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("age", NUMBERS, "number"),
        ("paid", [*NUMBERS, "", "NA"], "number"),
        ("price", ["1.5", "2e3", "-.5"], "number"),
        ("item", [0.5, 1.25, 0.5], "number"),
        ("user_id", NUMBERS, "id"),
        ("movieId", [3.0, 4.0, 3.0, None], "id"),
        ("x", ["0123", "45", "45"], "id"),
        ("x", ["12345678901234567890", "45", "45"], "id"),
        ("x", ["68fd1e64", "12345678", "12345678"], "id"),
        ("x", ["123e4567", "12345678", "12345678"], "id"),
        ("x", [True, False, True], "id"),
        ("city", ["Paris, Texas", "New York", "New York"], "id"),
        ("x", ["a|b", "c", ""], "list"),
        ("x", [[1, 2], None, []], "list"),
        ("x", ["1 2 3", "4", ""], {"role": "list", "separator": " "}),
        ("x", ["a,b", "b,a", "a", "b"], {"role": "list", "separator": ","}),
        ("x", ['["a", "b"]', "[]"], "list"),
        ("x", ["[1 2\n 3]", "{4,5}", "(6, 7)"], "list"),
        ("x", ["[0.5, 1.5]", "[2.5]"], "ignored"),
        ("x", ['{"a": 1, "b": 2}'] * 2 + ["{}"], "ignored"),
        ("x", ["03/25/24", "03/25/24", "06:29:07"], "ignored"),
        ("__index_level_0__", NUMBERS, "ignored"),
        ("created_at", [1_700_000_000_000_000 + n * n for n in range(9)], "number"),
        *((name, NUMBERS, "number") for name in ("time_on_site", "clicks_per_user", "valid")),
        *((name, NUMBERS, "id") for name in ("songid", "user_idx", "item_no", "item_id_x", "shop")),
        ("price", ["1.5", "-", "-", "2"], {"role": "number", "words": "missing"}),
        ("age", NUMBERS + ["unknown"] * 30, {"role": "number", "words": "missing"}),
        ("year", [*NUMBERS, "unknown"], {"role": "number", "words": "missing"}),
        ("x", ["same"] * 3, "ignored"),
        ("x", [None] * 3, "ignored"),
        ("x", ["r1", "r2", "r3"], "ignored"),
        ("x", list(range(50)), "ignored"),
        ("x", ["2024-01-02 10:00", "2024-01-03", "2024-01-03"], "ignored"),
        ("x", ["Mar 5, 2024", "5 March 2024", "5-Mar-24", "Mar 5, 2024"], "ignored"),
        ("x", [{"a": 1}, {"a": 2}], "ignored"),
        ("x", [[0.5, 0.25], [1.5, 2.0]], "ignored"),
    ],
)
def test_roles(tmp_path, name, values, expected):
    assert infer(tmp_path, name, values) == (
        {"role": expected} if isinstance(expected, str) else expected
    )


def test_the_whole_file_counts_not_just_its_head(tmp_path, monkeypatch):
    monkeypatch.setattr(inference, "_SAMPLE_ROWS", 200)
    values = ["0"] * 70_000 + NUMBERS * 300 + ["unknown"]
    assert infer(tmp_path, "x", values) == {"role": "number", "words": "missing"}


def test_a_configured_list_still_gets_its_separator(tmp_path):
    (tmp_path / "a").write_text("x\n177 124\n125\n")
    sources = [Source(tmp_path / "a", DataSettings(), ["x"])]
    assert (
        inference.infer_columns(sources, [], {"x": Column(role="list")})["x"].column.separator
        == " "
    )


def test_a_comma_between_digits_is_not_guessed_at(tmp_path):
    with pytest.raises(UserError, match=r"'1,5'.*decimal comma.*if a list"):
        infer(tmp_path, "x", ["1,5", "2", "3,25"])


@pytest.mark.parametrize(
    "values", [["$1.50", "$20"], ["12.5 kg", "3.0 kg"], ["1 204", "17", "9 000"]]
)
def test_decorated_numbers_are_not_taken_for_ids(tmp_path, values):
    with pytest.raises(UserError, match="look like numbers with units or separators"):
        infer(tmp_path, "x", values)


def chunk(values):
    return Chunk(Path("a.csv"), 100, pa.record_batch({"x": values}))


@pytest.mark.parametrize(
    "values",
    [
        [7, 10**15, None],
        [7.0, 1e15, float("nan")],
        [" 7", "1000000000000000.0", ""],
        pa.array(["7", "1000000000000000", None]).dictionary_encode(),
    ],
)
def test_an_id_is_the_same_however_it_is_stored(values):
    assert chunk(values).ids("x").to_pylist() == ["7", "1000000000000000", ""]


def test_a_boolean_is_the_same_however_it_is_stored():
    for values in ([True, False], ["True", "FALSE"]):
        assert chunk(values).ids("x").to_pylist() == ["true", "false"]


def test_quoted_items_of_a_list_stay_whole():
    ids, _ = chunk(["""['New York' "Rock 'n, roll"]""", "(no genres)|b"]).lists("x", "|")
    assert ids.to_pylist() == ["New York", "Rock 'n, roll", "(no genres)", "b"]


def test_distinct_ids_stay_distinct():
    values = ["7", "07", "7e0", "7.5", "7.50", "NA", "18446744073709551615", "18446744073709551614"]
    assert chunk(values).ids("x").to_pylist() == values


@pytest.mark.parametrize(
    "values",
    [
        ["1,2", "", None, " 3 ,"],
        ["[1, 2]", "[]", "", "['3']"],
        ["[ 1\n 2]", "{}", "()", "(3,)"],
        [[1, 2], [], None, [3, None]],
    ],
)
def test_lists(values):
    ids, lengths = chunk(values).lists("x", ",")
    assert (ids.to_pylist(), lengths.tolist()) == (["1", "2", "3"], [2, 0, 0, 1])


def test_numbers_and_labels():
    numbers = chunk(["1,5", "", "NA", "+2", "-1e3"]).numbers(
        "x", Column(role="number", decimal=",")
    )
    np.testing.assert_equal(numbers, [1.5, np.nan, np.nan, 2, -1000])
    labels = chunk(["1", "0.0", "TRUE", "no", ""]).labels(["x"])
    np.testing.assert_equal(labels[:, 0], [1, 0, 1, 0, np.nan])


def test_bad_cells_are_located():
    with pytest.raises(UserError, match=r"a.csv, data row 102, column 'x': '2' is not a label"):
        chunk(["1", "2"]).labels(["x"])
    with pytest.raises(UserError, match=r"data row 103, column 'x': '1.5' is not a plain number"):
        chunk(["1", "", "1.5"]).numbers("x", Column(role="number", decimal=","))
    with pytest.raises(UserError, match=r"data row 102, column 'x': 'about 12' is not"):
        chunk(["unknown", "about 12"]).numbers("x", Column(role="number", words="missing"))
    with pytest.raises(UserError, match="cannot be read as a single value"):
        chunk([[1]]).ids("x")
