"""Guessing the roles of columns, and the kinds of labels."""

from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recloom.data.source import open_sources
from recloom.errors import UserError
from recloom.features import sample
from recloom.features.inference import infer
from recloom.features.roles.catalog import Column
from recloom.job.config.sections import DataSettings
from recloom.tasks.catalog import guess_label

NUMBERS = [str(number * 7 % 101) for number in range(300)]


def findings(tmp_path, columns, configured=None):
    rows = len(next(iter(columns.values())))
    pq.write_table(pa.table({"y": ["1"] * rows} | columns), tmp_path / "a.parquet")
    settings = DataSettings(labels=["y"])
    return infer(
        open_sources([tmp_path / "a.parquet"], settings, []),
        settings,
        configured or {},
        True,
        False,
    )


def role(tmp_path, name, values):
    column = findings(tmp_path, {name: values}).columns[name]
    return {"role": column.role} | column.model_dump(exclude_defaults=True)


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
        ("x", ["03/25/24", "03/25/24", "01/02/24"], {"role": "time", "format": "mdy"}),
        ("__index_level_0__", NUMBERS, "ignored"),
        ("created_at", [1_700_000_000_000_000 + n * n for n in range(9)], "time"),
        *((name, NUMBERS, "number") for name in ("time_on_site", "clicks_per_user", "valid")),
        *((name, NUMBERS, "id") for name in ("songid", "user_idx", "item_no", "item_id_x", "shop")),
        ("price", ["1.5", "-", "-", "2"], {"role": "number", "words": "missing"}),
        ("age", NUMBERS + ["unknown"] * 30, {"role": "number", "words": "missing"}),
        ("year", [*NUMBERS, "unknown"], {"role": "number", "words": "missing"}),
        ("x", ["same"] * 3, "ignored"),
        ("x", [None] * 3, "ignored"),
        ("x", ["r1", "r2", "r3"], "ignored"),
        ("x", [f"r{row}" for row in [*range(300), 7]], "ignored"),
        ("x", list(range(50)), "ignored"),
        ("x", ["2024-01-02 10:00", "2024-01-03", "2024-01-03"], "time"),
        ("x", ["Mar 5, 2024", "5 March 2024", "5-Mar-24", "Mar 5, 2024"], "time"),
        ("x", ["25/03/2024", "01/02/2024"], {"role": "time", "format": "dmy"}),
        ("x", [date(2024, 1, 2), None, date(2024, 1, 3)], "time"),
        ("time", [202403251230, 202403260000], {"role": "time", "format": "%Y%m%d%H%M"}),
        ("InvoiceDate", [45376.5, None, 45377.25], "time"),
        ("day", ["45376", "45376,5", "45400"], "time"),
        ("created_at", ["45376.5", "0", "45377.25"], "time"),
        ("date", ["45376.5", "45377.5", "25/03/2024"], {"role": "time", "format": "dmy"}),
        ("time", [45376.5, 12000.5, 45377.25], "number"),
        ("watch_time", ["+45376.5", "+45000.5", "+45377.25"], "number"),
        ("day", [*range(20240301, 20240331), 99999], "time"),
        *(
            (name, [45376.5, 45000.5, 45377.25], "number")
            for name in ("salary", "watch_time", "lifetime_value", "price_at_close", "per_day")
        ),
        *((name, [45376, 45000, 45376], "id") for name in ("updated_by_id", "date_id")),
        ("price", ["1.5", "#DIV/0!", "2.5"], "number"),
        (
            "price",
            [*(f"{x}.5" for x in range(20)), "about 3"],
            {"role": "number", "words": "missing"},
        ),
        ("x", ["2024-01", "2024-02", "2024-02"], "time"),
        ("x", ["1.5", "\N{MINUS SIGN}2.5"], "number"),
        ("version", ["1.2.10", "1.2.11", "1.2.10"], "id"),
        ("x", ["1,204.50", "17.25"], {"role": "number", "decimal": "."}),
        ("x", [[{"a": 1}], [{"a": 2}]], "ignored"),
        ("x", [[0.5, 0.25], [1.5]], "ignored"),
    ],
)
def test_roles(tmp_path, name, values, expected):
    assert role(tmp_path, name, values) == (
        {"role": expected} if isinstance(expected, str) else expected
    )


def test_the_whole_file_counts_not_just_its_head(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "_MAX_ROWS", 2000)
    values = ["0"] * 70_000 + NUMBERS * 300 + ["unknown"]
    assert role(tmp_path, "x", values) == {"role": "number", "words": "missing"}


def test_a_configured_list_still_gets_its_separator(tmp_path):
    found = findings(tmp_path, {"x": ["177 124", "125"]}, {"x": Column(role="list")})
    assert found.columns["x"].separator == " "


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1,5", "2", "3,25"], "'1,5'.*decimal comma.*columns.x=list"),
        (["1 204", "17", "9 000"], "thousands are grouped"),
        (["$1.50", "€20"], "numbers with units"),
        (["12.5 kg", "3.0 kg"], "numbers with units"),
        (["01/02/2024", "03/02/2024"], "columns.x.format=dmy or --set columns.x.format=mdy"),
    ],
)
def test_what_could_be_misread_is_not_guessed_at(tmp_path, values, message):
    with pytest.raises(UserError, match=message):
        role(tmp_path, "x", values)


@pytest.mark.parametrize("options", [{"buckets": 9}, {"table": "item"}])
@pytest.mark.parametrize(
    ("values", "expected"), [([7, 8], "id"), (["a|b", "c"], "list"), ([[7], [8]], "list")]
)
def test_a_tables_options_leave_the_role_to_the_cells(tmp_path, options, values, expected):
    found = findings(tmp_path, {"x": values, "item": [7, 8]}, {"x": Column(**options)})
    assert found.columns["x"] == Column(role=expected, **options)


def test_a_history_shares_the_items_table_though_users_have_the_same_numbers(tmp_path):
    rng = np.random.default_rng(0)
    items = rng.permutation(200)[rng.zipf(1.3, (2000, 4)) % 200]
    columns = {
        "user_id": rng.integers(200, size=2000),
        "item_id": items[:, 0],
        "history": items[:, 1:].tolist(),
        "topics": rng.integers(9, size=(2000, 2)).tolist(),
    }
    found = findings(tmp_path, columns).columns
    assert (found["history"].table, found["topics"].table) == ("item_id", "")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        *((pair, {}) for pair in ([0, 1], [-1, 1], ["Yes", "no", ""], [True, False, None])),
        (["<=50K", ">50K", ">50K"], {"positive": ">50K", "negative": "<=50K"}),
        (["paid", "unpaid", "paid"], {"positive": "paid", "negative": "unpaid"}),
        (["view", "view", "Buy"], {}),  # The user is then asked.
        (["other", "other", "novel"], {}),
        (["noclick", "click", "click"], {"positive": "click", "negative": "noclick"}),
        ([1, 2, 2], {"positive": "2", "negative": "1"}),
        ([1, 2, 3, 4.5], {"kind": "regression"}),
    ],
)
def test_labels(tmp_path, values, expected):
    label, _ = guess_label(findings(tmp_path, {"y": values}).label_values["y"])
    assert label.model_dump(exclude_defaults=True) == expected
