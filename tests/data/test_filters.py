"""A filter keeps the rows that DuckDB's WHERE does, whether the cells are typed or text."""

import copy
import datetime
import random

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from recloom.data.chunk import Chunk, Skipped
from recloom.data.filters.cells import Written
from recloom.data.filters.filter import Filter
from recloom.data.settings import LogSettings
from recloom.data.source import open_sources
from recloom.errors import UserError

WORDS = ["tea", "Tea", "teapot", "a_b", "a%b", "a.b", "a\\b", "it's", "é", "NA", "x\ny", "007"]
PATTERNS = ["tea%", "%a", "_", "a_b", "a!_b", "%!%%", "a.b", "a\\b", "%", "x_y", "%'%", "T%"]
NUMBERS = [-2, -0.5, 0, 1, 2.55, 3, 1000]
TIMES = ["2024-03-24", "2024-03-25", "2024-03-25 10:30:00", "2024-03-26 00:00:01"]
TAGS = ["new", "sale", "sales", "7"]
SIGNS = ["=", "<>", "!=", "<", "<=", ">", ">="]


@pytest.fixture(scope="module")
def table():
    rng, rows = random.Random(0), 300

    def drawn(values):
        return [None if rng.random() < 0.2 else rng.choice(values) for _ in range(rows)]

    return pa.table(
        {
            "row": range(rows),
            "price": pa.array(drawn(NUMBERS), pa.float64()),
            "count": drawn([-2, 0, 1, 3]),
            "a name": drawn(WORDS),
            "day": drawn([*map(datetime.datetime.fromisoformat, TIMES)]),
            "in_stock": drawn([True, False]),
            "tags": drawn([rng.sample(TAGS, rng.randrange(4)) for _ in range(20)]),
        }
    )


@pytest.fixture(scope="module", params=["csv", "parquet"])
def file(request, table, tmp_path_factory):
    path = tmp_path_factory.mktemp("filters") / f"rows.{request.param}"
    if request.param == "parquet":
        pq.write_table(table, path)
    else:
        tags = [x if x is None else "|".join(x) or "[]" for x in table["tags"].to_pylist()]
        pyarrow.csv.write_csv(table.drop_columns("tags").append_column("tags", [tags]), path)
    return path


def quoted(value):
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else str(value)


def simple_condition(rng):
    columns = {"price": NUMBERS, "count": NUMBERS, '"a name"': WORDS, "day": TIMES}
    column = rng.choice([*columns])
    sign, maybe_not = rng.choice(SIGNS), rng.choice(["", "NOT "])
    # A bound such as '007' is a number to a filter, and text to DuckDB.
    values = [x for x in columns[column] if x != "007"]
    a, b = ("NULL" if rng.random() < 0.05 else quoted(rng.choice(values)) for _ in range(2))
    like, escape = rng.choice(["LIKE", "ILIKE"]), rng.choice(["", " ESCAPE '!'"])
    return rng.choice(
        [
            f"{column} {sign} {a}",
            f"{a} {sign} {column}",
            f"{column} {maybe_not}IN ({a}, {b})",
            f"{column} {maybe_not}BETWEEN {a} AND {b}",
            f"{rng.choice([*columns, 'tags', 'in_stock'])} IS {maybe_not}NULL",
            f'"a name" {maybe_not}{like} {quoted(rng.choice(PATTERNS))}{escape}',
            f'"a name" = {quoted(rng.choice(WORDS))}',
            f"{quoted(rng.choice(TAGS))} {maybe_not}IN tags",
            f"price {sign} count",
            f"day {sign} DATE '2024-03-25'",
            rng.choice(["in_stock", "in_stock = false", f"in_stock IS {maybe_not}TRUE"]),
        ]
    )


def condition(rng, depth):
    if not depth or rng.random() < 0.3:
        return simple_condition(rng)
    a, b = condition(rng, depth - 1), condition(rng, depth - 1)
    return rng.choice([f"{a} AND {b}", f"{a} OR {b}", f"({a}) AND ({b})", f"NOT ({a})", f"NOT {a}"])


def whole_chunk(file):
    [source] = open_sources([file], LogSettings(), [])
    [chunk] = source.chunks(source.columns, Skipped(False))
    return chunk


def chunk_of(**columns):
    return Chunk(pa.record_batch(columns), lambda row: f"rows.csv, line {row + 2}")


def kept(text, params=None, written=None, **columns):
    return np.flatnonzero(Filter(text, params, written).mask(chunk_of(**columns))).tolist()


def test_random_filters_keep_what_duckdb_keeps(table, file):
    rng, chunk, database = random.Random(1), whole_chunk(file), duckdb.connect()
    database.from_arrow(table).create("rows")
    counts = set()
    for _ in range(500):
        text = condition(rng, 3)
        expected = database.sql(f"SELECT row FROM rows WHERE {text} ORDER BY row").fetchall()
        assert np.flatnonzero(Filter(text).mask(chunk)).tolist() == [x for (x,) in expected], text
        counts.add(len(expected))
    assert len(counts) > 100


@pytest.mark.parametrize(
    ("text", "params"),
    [
        ("price < :a and in_stock = :b", {"a": 2.55, "b": True}),
        ('"a name" = :a', {"a": "x' OR 'a' = 'a"}),
        ('"a name" in :a', {"a": ["it's", "tea"]}),
        ("count not in :a", {"a": [0, 3]}),
        (":a = any(tags)", {"a": "sale"}),
        ('"a name" like :a', {"a": "tea%"}),
        ("day >= :a", {"a": datetime.date(2024, 3, 25)}),
        (":a is null or count = :a", {"a": None}),
        (":a is null or count = :a", {"a": 3}),
    ],
)
def test_parameters_stay_values(table, file, text, params):
    query = f"SELECT row FROM rows WHERE {text.replace(':', '$')} ORDER BY row"
    database = duckdb.connect()
    database.from_arrow(table).create("rows")
    expected = [row for (row,) in database.execute(query, params).fetchall()]
    assert np.flatnonzero(Filter(text, params).mask(whole_chunk(file))).tolist() == expected


def test_cells_are_read_as_elsewhere():
    assert kept("x = 7", x=["7.0", " 7", "07", "NA", "8"]) == [0, 1, 2]
    assert kept("x = '7'", x=["7.0", "07"]) == [0]
    assert kept("x > '9'", x=["10", "8"]) == [0]
    assert kept("x in (0)", x=["-0", "1"]) == [0]
    assert kept("x = 9007199254740993", x=["9007199254740992", "9007199254740993"]) == [1]
    assert kept("x >= 2.55", x=pa.array([2.55, 2.5, None], pa.float32())) == [0]
    assert kept("x is null", x=["NA", "NULL", "", "a"]) == [1, 2]
    assert kept("x is null or x > 1", x=["NA", "1", "2"]) == [0, 2]
    assert kept("x > '2024-03-25 11:00+01:00'", x=["25 Mar 2024 10:01", "1711360800"]) == [0]
    assert kept("x >= '2024-03-25 12:00'", x=[45376.5, 45376.4]) == [0]
    assert kept("x not in :none", {"none": []}, x=["a", ""]) == [0, 1]
    assert kept("SHOW and Unit_Price > 1", **{"show": ["Y", "no"], "unit price": [2, 2]}) == [0]
    assert kept("a.b = 1", **{"a.b": [0, 1]}) == [1]


def test_settings_say_how_cells_are_written():
    assert kept("x > 1000", None, Written(",", "€"), x=["1.200,5 €", "1,200 €"]) == [0]
    assert kept("x < '2024-02-01'", None, Written(format="dmy"), x=["02/01/2024", "1/2/24"]) == [0]
    assert kept("'a' in x", None, Written(separator=";"), x=["b;a", "a|b"]) == [0]


@pytest.mark.parametrize(
    ("text", "cell", "message"),
    [
        ("x > 0", "12 kg", "not a plain number.*single quotes"),
        ("x > 0", "1,234", "data.where_decimal=,"),
        ("x > 0", "$5", "data.where_currency="),
        ("x > '2024-01-01'", "soon", "not a time.*data.where_format="),
        ("x > '2024-01-01'", "01/02/2024", "data.where_format=dmy"),
        ("x", "maybe", "neither true nor false"),
    ],
)
def test_an_unreadable_cell_is_refused_by_its_place(text, cell, message):
    with pytest.raises(UserError, match=f"rows.csv, line 3, column 'x'.*{message}"):
        kept(text, x=["", cell])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lower(x) = 'a'", r"lower\(...\)"),
        ("x in (select 1)", "cannot have 'select'"),
        ("x in read_csv('rows.csv')", "no functions"),
        ("x = 1; x = 2", "cannot have ';'"),
        ("x + 1 > 2", "arithmetic"),
        ("x > current_date", "no functions"),
        ("x > 2024-03-25", "date in 'single quotes'"),
        ("x > '03/25/2024'", "Write it as '2024-03-25'"),
        ("x > '2024-13-45'", "Write it as '2024-03-25'"),
        ("x = 'a", "without an end"),
        ("x = 5kg", "cannot be read at"),
        ("x >", "cannot be read at"),
        ("x in (UK)", "single quotes"),
        ("x like 1", "LIKE takes text"),
        ("x like 'a!' escape '!'", "ends in its escape"),
        ("x = :absent", "no value for :absent"),
        ("x = :list", "Only IN takes a list"),
        ("x > :nan", "not finite"),
        ("x = ?", "Name each parameter"),
        ("1", "no condition"),
        ("-- nothing", "no condition"),
        pytest.param("(" * 17 + "x" + ")" * 17, "16 levels", id="brackets"),
        pytest.param("not " * 60 + "x", "16 levels", id="nots"),
        pytest.param("x" + " + 1" * 2000 + " > 0", "arithmetic|16 levels", id="sums"),
        pytest.param("x = 1 or " * 2000 + "x", "limit is 10,000", id="long"),
    ],
)
def test_what_is_no_filter_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        Filter(text, {"list": [1], "nan": float("nan")})


def test_a_filter_at_the_limits_works_and_can_be_sent_to_a_rank():
    long = " or ".join(f"x={n}" for n in range(1000))
    deep = "x = 1 or x > 0 and not (" * 16 + "x = 2" + ")" * 16
    chunk = chunk_of(x=[1, 2, 1000])
    assert copy.deepcopy(Filter(long)).mask(chunk).tolist() == [True, True, False]
    assert copy.deepcopy(Filter(deep)).mask(chunk).tolist() == [True, True, False]


def test_portions_have_each_kept_row_once_and_know_its_line(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("id,n\n" + "".join(f"{row},{row % 3}\n" for row in range(3000)))
    [source] = open_sources([path], LogSettings(where="n = 2"), [])
    [chunk] = source.chunks(["id"], Skipped(False))
    assert chunk.batch.schema.names == ["id"]
    assert chunk.place(1).endswith("line 7")
    parts = [source.portion(0, 0.4), source.portion(0.4, 1)]
    chunks = [chunk for part in parts for chunk in part.chunks(["id"], Skipped(False))]
    assert [int(x) for c in chunks for x in c.batch["id"].to_pylist()] == [*range(2, 3000, 3)]


def test_skipped_rows_are_counted_apart_from_filtered_ones(tmp_path):
    path, skipped = tmp_path / "rows.csv", Skipped(True)
    path.write_text("id,n\na,1\nb,oops\nc,0\nd,0\n")
    [source] = open_sources([path], LogSettings(where="n > 0", bad_rows="skip"), [])
    assert [x.batch["id"].to_pylist() for x in source.chunks(["id"], skipped)] == [["a"]]
    assert (skipped.rows, skipped.kept, skipped.filtered) == (1, 1, 2)
    assert "line 3" in skipped.first


def test_one_file_may_have_no_kept_row_and_may_lack_a_key(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 1}\n')
    (tmp_path / "b.jsonl").write_text('{"id": 2, "n": 5}\n')
    sources = open_sources([tmp_path], LogSettings(where="n > 0"), [])
    assert [sum(map(len, x.chunks(["id"], Skipped(False)))) for x in sources] == [0, 1]
    with pytest.raises(UserError, match="keeps none of the 2 rows of the 2 files"):
        open_sources([tmp_path], LogSettings(where="n > 5"), [])
    with pytest.raises(UserError, match="no column 'm' for the filter"):
        open_sources([tmp_path], LogSettings(where="m is null"), [])
