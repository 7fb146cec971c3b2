"""Files as their writers leave them. Each must give what the clean file gives."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tomllib
import zipfile
from datetime import date, time, timedelta
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from recloom.data.cells.ids import read_ids
from recloom.data.chunk import Skipped
from recloom.data.settings import ReadSettings
from recloom.data.source import open_sources
from recloom.errors import UserError
from recloom.job import Scorer, fit

pytestmark = pytest.mark.filterwarnings("ignore:.*(constant|gives away|do not vary)")
TITLES = ['the "best", part 1', "a::b c", "é \\ x", 'ends in "']
CLEAN = pd.DataFrame(
    {"y": [0, 1, 1] * 40, "user": [f"u{n % 7}" for n in range(120)], "title": TITLES * 30}
)
QUICK = {"training.epochs": 1, "model.name": "lr"}


def cells(*paths, expected=("y",), **settings):
    sources = open_sources(paths, ReadSettings(**settings), expected)
    chunks = [x for source in sources for x in source.chunks(sources[0].columns, Skipped(False))]
    return {
        x: [cell for own in chunks for cell in read_ids(own, x).to_pylist()]
        for x in sources[0].columns
    }


def zipped(content):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("folder/rows.csv", content)
        archive.writestr("__MACOSX/._rows.csv", b"\0")
    return file.getvalue()


TEXT = CLEAN.to_csv(index=False)
SAVED = {
    "space": CLEAN.to_csv(index=False, sep=" "),
    "control-a": CLEAN.to_csv(index=False, sep="\x01"),
    "colons": CLEAN.to_csv(index=False, sep="~", quoting=csv.QUOTE_ALL).replace("~", "::"),
    "backslashes": CLEAN.to_csv(
        index=False, quoting=csv.QUOTE_NONNUMERIC, doublequote=False, escapechar="\\"
    ),
    "bz2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
    "zip": zipped(TEXT),
    "utf-16 with no mark": TEXT.encode("utf-16-le"),
    "utf-32": TEXT.encode("utf-32"),
    **{x: CLEAN.to_json(orient=x, indent=1) for x in ("records", "split")},
    "columns": CLEAN.to_json(),
    "table": CLEAN.to_json(orient="table", index=False),
    "gzipped array": gzip.compress(CLEAN.to_json(orient="records").encode()),
}


@pytest.mark.parametrize("kind", SAVED)
def test_it_reads_as_the_clean_file(kind, tmp_path):
    content = SAVED[kind]
    (tmp_path / "a").write_bytes(content.encode() if isinstance(content, str) else content)
    assert cells(tmp_path / "a") == CLEAN.astype(str).to_dict("list")


@pytest.mark.parametrize(
    ("start", "name"),
    [
        (b"\x80\x04abc", "pickle"),
        (b"Obj\x01", "Avro"),
        (b"@relation x\n", "ARFF"),
        (b"7z\xbc\xaf", "7z"),
    ],
)
def test_other_formats_are_named(start, name, tmp_path):
    (tmp_path / "a.csv").write_bytes(start + b"\n1,2\n")
    with pytest.raises(UserError, match=name):
        cells(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "1 qid:4 1:2.5 7:1\n0 qid:4 2:1 # b\n",
            {"qid": ["4", "4"], "features": ["1:2.5 7:1", "2:1"]},
        ),
        ("1 0:3:1 1:9:0.5\n0 1:2:1\n", {"field0": ["3:1", ""], "field1": ["9:0.5", "2:1"]}),
        ("1 |u u1 |i i2 price:3\n0 |i i4\n", {"u": ["u1", ""], "i": ["i2 price:3", "i4"]}),
    ],
)
def test_sparse_text_has_a_list_for_each_namespace(text, expected, tmp_path):
    (tmp_path / "a").write_text(text)
    assert cells(tmp_path / "a", expected=["c0"]) == {"c0": ["1", "0"], **expected}


def test_records_optional_keys_markers_and_empty_parts(tmp_path):
    parts = (
        [{"y": 1, "device": None}],
        [{"y": 0, "device": {"os": {"name": "a"}}, "extra": "b"}],
        [],
    )
    for number, rows in enumerate(parts):
        text = "".join(json.dumps(row) + "\n" for row in rows)
        (tmp_path / f"part-{number}.gz").write_bytes(gzip.compress(text.encode()))
    (tmp_path / "_SUCCESS").write_text("{}")
    (tmp_path / "part-9").touch()
    expected = {"y": ["1", "0"], "device.os.name": ["", "a"], "extra": ["", "b"]}
    assert (
        cells(tmp_path) == cells(tmp_path / "*") == cells(*sorted(tmp_path.iterdir())) == expected
    )
    assert list(cells(tmp_path / "part-1.gz", expected=["device"])) == ["y", "device", "extra"]


def test_a_delta_table_is_read_through_its_log(tmp_path):
    write_deltalake(
        tmp_path, pa.table({"y": [1, 0, 1], "day": ["a b", "c=%", None]}), partition_by="day"
    )
    DeltaTable(tmp_path).delete("day = 'a b'")
    write_deltalake(
        tmp_path,
        pa.table({"y": [5], "day": ["d"], "new": ["n"]}),
        mode="append",
        schema_mode="merge",
    )
    found = cells(tmp_path)
    rows = zip(found["y"], found["day"], found["new"], strict=True)
    assert sorted(rows) == [("0", "c=%", ""), ("1", "", ""), ("5", "d", "n")]
    for part in (tmp_path / "*" / "*.parquet", tmp_path / "day=d"):
        with pytest.raises(UserError, match="Delta format"):
            cells(part)


@pytest.mark.parametrize(
    ("log", "name"), [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/a", "Hudi")]
)
def test_other_lake_tables_are_named(log, name, tmp_path):
    CLEAN.to_parquet(tmp_path / "a.parquet")
    (tmp_path / log).parent.mkdir()
    (tmp_path / log).write_text("{}")
    with pytest.raises(UserError, match=name):
        cells(tmp_path)


def columns_of(recloom, path, label="y"):
    config = tomllib.loads(recloom("init", path, "--label", label).out)
    return {k: x if isinstance(x, dict) else {"role": x} for k, x in config["columns"].items()}


def test_what_a_file_declares_outranks_a_guess(recloom, tmp_path):
    ages = pd.Series(np.arange(120) % 50 + 20)
    typed = {"age:token": ages, "tags:token_seq": ["War Noir", "Drama"] * 60, "user_id:float": ages}
    pd.DataFrame({"y:float": CLEAN.y, **typed}).to_csv(tmp_path / "a.inter", sep="\t", index=False)
    for label in ("y", "y:float"):
        roles = {k: x["role"] for k, x in columns_of(recloom, tmp_path / "a.inter", label).items()}
        assert roles == {"age": "id", "tags": "list", "user_id": "number"}
    stored = {
        "a": ages.astype("category"),
        "b": ages.astype(str),
        "c": ages,
        "d": (ages / 7).astype(str),
    }
    pd.DataFrame({"y": CLEAN.y, **stored}).to_parquet(tmp_path / "a.parquet")
    roles = [x["role"] for x in columns_of(recloom, tmp_path / "a.parquet").values()]
    assert roles == ["id", "id", "number", "number"]


def test_written_numbers_and_dates_give_the_clean_files_model(tmp_path):
    counts, days = np.arange(120) ** 2 // 9, pd.date_range("2012-01-01", periods=120, freq="3D")
    visits = np.append(np.arange(119) % 9, 3.4028234663852886e38)
    clean = pd.DataFrame(
        {"y": CLEAN.y, "votes": counts, "price": counts + 0.25, "seen": days, "visits": visits}
    )
    written = clean.assign(
        votes=clean.votes.map("{:,}".format),
        price=clean.price.map("${:,.2f}".format),
        seen=days.strftime("%m %-d, %Y"),
    )
    scores = []
    for name, frame in (("clean", clean), ("written", written)):
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
        model = fit(tmp_path / f"{name}.csv", "y", tmp_path / name, settings=QUICK)
        scores.append(model.score(frame)["y"].tolist())
    assert scores[0] == scores[1]


def test_weights_count_wherever_they_are_written(recloom, tmp_path):
    rng = np.random.default_rng(0)
    weights = rng.random((1500, 2)).round(3)
    labels = (weights[:, 0] > weights[:, 1]).astype(int)
    inline = pd.DataFrame({"y": labels, "tags": [f"a:{a}|b:{b}" for a, b in weights]})
    apart = pd.DataFrame({"y": labels, "tags": [["a", "b"]] * 1500, "sizes": weights.tolist()})
    settings = {"model.name": "lr", "training.epochs": 3}
    first = fit(inline, "y", tmp_path / "a", settings=settings).score(inline)["y"]
    second = fit(apart, "y", tmp_path / "b", settings=settings | {"columns.tags.weights": "sizes"})
    assert first.tolist() == second.score(apart)["y"].tolist()
    assert ((first > 0.5) == labels).mean() > 0.9
    recloom("export", tmp_path / "a", "--onnx", "--out", tmp_path / "bundle")
    with pytest.raises(UserError, match="Row 0, column 'sizes'"):
        second.score([{"tags": ["a"], "sizes": [1.0, 2.0]}])


def test_an_impression_becomes_a_row_for_each_candidate(recloom, tmp_path):
    lines = (f"U{n % 9}\tN{n % 3}-1 N{3 + n % 4}-0 N7-0\n" for n in range(80))
    (path := tmp_path / "a.tsv").write_text("user\tshown\n" + "".join(lines))
    options = path, "--label=shown", "--model=lr", "--out", tmp_path / "run"
    assert "--set data.impressions=shown" in recloom("train", *options, code=2).err
    assert "grouped_auc" in recloom("train", *options, "--set=data.impressions=shown").out
    (tmp_path / "b.tsv").write_text("user\tshown\nU1\tN7 N0\nU2\tN4\n")
    kept = "--keep=impression", "--keep=candidate", "--out", tmp_path / "out.csv"
    recloom("predict", tmp_path / "run", tmp_path / "b.tsv", *kept)
    scored = pd.read_csv(tmp_path / "out.csv")
    assert scored.impression.tolist() == ["b.tsv 1", "b.tsv 1", "b.tsv 2"]
    assert scored.candidate[scored.shown_score.argmax()] == "N0"


def every_type():
    words, pairs = pa.array(["a", "b", None]), [[1, 2], [], None]
    views = words.cast(pa.string_view())
    arrays = [
        *(pa.array([1, 2, None]).cast(x) for x in ("int8", "uint64", "float16", "float32", "bool")),
        *(words.cast(x) for x in (pa.large_string(), pa.binary(), pa.binary_view(), pa.binary(1))),
        *(pa.array(pairs, x(pa.int32())) for x in (pa.list_, pa.list_view, pa.large_list_view)),
        *(
            pa.array([x, None, None])
            for x in (date(2024, 1, 2), time(3), timedelta(1), Decimal("1.5"))
        ),
        pa.array([(1, 2, 3), None, None], pa.month_day_nano_interval()),
        pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int8())),
        pa.array([[{"k": 1}], [], None]),
        pa.array([[[1]], [], None]),
        pa.array([["a"], ["b"], None], pa.list_(pa.string_view(), 1)),
        pa.array([b"0" * 16, b"1" * 16, None], pa.uuid()),
        pa.nulls(3),
        views,
        pa.DictionaryArray.from_arrays([0, 1, 0], views),
        pa.StructArray.from_arrays([views, pa.array([{"x": 1.5}, None, {}])], ["v", "w"]),
        pa.RunEndEncodedArray.from_arrays([2, 3], ["a", "b"]),
        pa.UnionArray.from_sparse(pa.array([0, 1, 0], pa.int8()), [words, pa.array([1, 2, 3])]),
    ]
    batch = pa.record_batch({"y": [0, 1, 1]} | {f"x{n}": array for n, array in enumerate(arrays)})
    return pa.Table.from_batches([batch] * 30)


def test_every_arrow_type_trains_and_scores(tmp_path):
    table = every_type()
    model = fit(table.to_reader(), "y", tmp_path / "run", settings=QUICK)
    assert {"x25.v", "x25.w.x", "x26", "x10"} <= set(model.columns)
    scores = model.score(table)["y"]
    assert (
        scores.tolist() == scores[:3].tolist() * 30 == model.score(table.to_reader())["y"].tolist()
    )


def test_frames_of_every_library_give_one_model(tmp_path):
    frame = pd.DataFrame({"y": CLEAN.y, "user": CLEAN.user, "band": pd.cut(np.arange(120), 4)})
    frame["device"] = [{"os": name} for name in "abc" * 40]
    plain = pa.table(frame.assign(band=frame.band.astype(str)))
    frames = (
        frame,
        pl.DataFrame(plain).cast({"user": pl.Categorical}),
        duckdb.from_arrow(plain),
        plain.to_pylist(),
    )
    scores = []
    for number, rows in enumerate(frames):
        model = fit(rows, "y", tmp_path / str(number), settings=QUICK)
        assert sorted(model.columns) == ["band", "device.os", "user"]
        scores += [model.score(each)["y"].tolist() for each in frames]
    assert all(each == scores[0] for each in scores)


def test_names_need_not_be_text(tmp_path):
    frame = CLEAN.set_axis([0, ("user", "id"), 2.5], axis=1)
    assert fit(frame, "0", tmp_path / "run", settings=QUICK).columns == ["user.id", "2.5"]
    assert len(Scorer(tmp_path / "run").score(frame)["0"]) == 120


@pytest.mark.parametrize("kind", ["csv", "json", "parquet"])
@pytest.mark.parametrize("count", [2, 7, 500])
def test_the_portions_of_a_file_hold_each_row_once(kind, count, tmp_path):
    path = tmp_path / "a"
    if kind == "parquet":
        pq.write_table(pa.table(CLEAN), path, row_group_size=13)
    else:
        path.write_text(
            "\ufeff" + (TEXT if kind == "csv" else CLEAN.to_json(orient="records", lines=True))
        )
    [source] = open_sources([path], ReadSettings(), ["y"])
    parts = (source.portion(n / count, (n + 1) / count) for n in range(count))
    chunks = [chunk for part in parts for chunk in part.chunks(["user"], Skipped(False))]
    assert [x for chunk in chunks for x in chunk.batch["user"].to_pylist()] == [*CLEAN.user]
