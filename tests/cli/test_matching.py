"""Events without ids, ids that match nothing, and the order of events that lie close together."""

import json

import numpy as np
import pandas as pd
import pytest

from recloom.errors import UserError
from recloom.serving import Recommender

EVENTS = "--user=user", "--item=item", "--time=time"
COUNTED = *EVENTS, "--model=item-to-item"
NAMES = ["Red mug", "Mug, blue", "item 1", "item 2", '12" pan', "a;b", "1 2:3"]
ITEMS = [*(f"{n:05}" for n in range(10, 23)), *NAMES]


def chains():
    """Each user takes five items in the order of `ITEMS`."""
    rows = [(f"u{user}", ITEMS[(user + n) % 20], n) for user in range(60) for n in range(5)]
    return pd.DataFrame(rows, columns=["user", "item", "time"]).sample(frac=1, random_state=0)


@pytest.fixture(scope="module")
def run(recloom, tmp_path_factory):
    folder = tmp_path_factory.mktemp("matching")
    chains().to_csv(folder / "events.csv", index=False)
    recloom("train", folder / "events.csv", *COUNTED, "--out", folder / "run")
    return folder / "run"


@pytest.fixture
def file(tmp_path):
    def written(content, name="file.csv"):
        if isinstance(content, str):
            (tmp_path / name).write_text(content)
        elif name.endswith(".parquet"):
            content.to_parquet(tmp_path / name, index=False)
        elif name.endswith(".json"):
            content.to_json(tmp_path / name, orient="records", lines=True)
        elif name.endswith(".xlsx"):
            content.to_excel(tmp_path / name, index=False)
        else:
            content.to_csv(tmp_path / name, index=False)
        return tmp_path / name

    return written


@pytest.fixture
def top(recloom, tmp_path):
    def recommend(*arguments, code=0):
        out = tmp_path / "top.parquet"
        said = recloom("recommend", *arguments, "--top=20", "--out", out, code=code).err
        assert out.exists() == (code == 0)
        return said, None if code else pd.read_parquet(out)

    return recommend


def test_events_without_a_user_or_an_item_are_left_out_and_counted(recloom, run, file, tmp_path):
    words = ["", "\\N", "NULL", "None", "NA", "nan", "(not set)"]
    rows = [(word, ITEMS[0], None) for word in words] + [("u1", word, 9) for word in words]
    events = file(pd.concat([chains(), pd.DataFrame(rows, columns=["user", "item", "time"])]))
    said = recloom("train", events, *COUNTED, "--out", tmp_path / "run").err
    assert "Left out 14 events that have no user or no item." in said
    for name in ("ids.parquet", "model.safetensors"):
        assert (tmp_path / "run" / name).read_bytes() == (run / name).read_bytes()
    judged = recloom("evaluate", run, events, "--json")
    assert "Left out 14 events" in judged.err
    assert json.loads(judged.out)["users"] == 60


@pytest.mark.parametrize("name", ["e.csv", "e.parquet", "e.json", "e.xlsx"])
def test_barcodes_that_a_spreadsheet_has_shortened(recloom, file, tmp_path, name):
    events = file(chains().assign(item=[4.00638e12, 4012.0] * 150), name)
    said = recloom("train", events, *COUNTED, "--out", tmp_path / "run", code=2).err
    assert "has lost its last digits" in said


def test_a_workbook_keeps_only_15_digits(recloom, file, tmp_path):
    events = chains().assign(item=[1234567890123450, 1234567890123460] * 150)
    said = recloom("init", file(events, "e.xlsx"), *EVENTS, code=2).err
    assert "has lost its last digits" in said
    recloom("init", file(events.assign(item=events.item + 1), "e.xlsx"), *EVENTS)


@pytest.mark.parametrize("name", ["e.csv", "e.parquet", "e.json"])
@pytest.mark.parametrize("options", [EVENTS, (*EVENTS[:2], "--label=time")])
def test_a_list_of_records_is_no_item(recloom, file, name, options):
    events = file(chains().assign(item=[[{"id": "a", "price": 3.5}]] * 300), name)
    assert "Unnest it first" in recloom("init", events, *options, code=2).err


@pytest.mark.parametrize("option", ["--allow", "--deny"])
@pytest.mark.parametrize("text", ["item\n17\n18\n", "17\n18\n", "item,why\n17,a\n18,b\n"])
def test_a_list_that_matches_nothing_is_refused(run, file, top, option, text):
    said, _ = top(run, option, file(text), code=2)
    assert "is an item that the model has: '17', '18' against" in said


def test_a_list_says_how_many_of_its_ids_match_nothing(run, file, top):
    said, found = top(run, "--deny", file("item\n00017\n18\n\\N\n19\n"))
    assert "does not have 2 of the 3 ids" in said
    assert set(found.item) == set(ITEMS) - {"00017"}


@pytest.mark.parametrize("name", ["allow", "deny"])
def test_the_lists_of_a_request_must_match_too(recloom, run, tmp_path, name):
    recloom("export", run, "--out", tmp_path / "bundle")
    recommender = Recommender(tmp_path / "bundle")
    with pytest.raises(UserError, match=f"None of the ids in {name} .* '17', '18' against"):
        recommender.recommend(**{name: [17, 18]})
    found = dict(recommender.recommend(k=20, **{name: ["00017", 18]}))
    assert ("00017" in found) == (name == "allow")
    assert recommender.unseen() == {"item": 0.5}


@pytest.mark.parametrize("header", ["", "item\n", "Sold out\nitem\n"])
@pytest.mark.parametrize("ids", [NAMES, NAMES[2:4], *([name] for name in NAMES)], ids=str)
def test_a_list_has_an_id_on_each_line_whatever_the_ids_hold(run, file, top, header, ids):
    said, found = top(run, "--allow", file(header + "\n".join(ids) + "\n"))
    assert set(found.item) == set(ids)
    assert "Warning" not in said


@pytest.mark.parametrize("name", ["l.csv", "l.parquet", "l.json", "l.xlsx"])
@pytest.mark.parametrize("others", [{}, {"why": "sold out"}])
def test_a_list_may_be_a_table(run, file, top, name, others):
    _, found = top(run, "--allow", file(pd.DataFrame({**others, "item": NAMES}), name))
    assert set(found.item) == set(NAMES)


def test_new_events_say_how_many_match_nothing(recloom, run, file, top):
    events = file("user,item,time\na,17,1\na,18,2\n")
    assert "No event has an item that the model has" in top(run, events, code=2)[0]
    assert "No event has an item" in recloom("evaluate", run, events, code=2).err
    said, _ = top(run, file("user,item,time\na,17,1\na,00018,2\nb,17,2\n"))
    assert "does not have the item of 2 of the 3 events, such as '17'" in said


def test_the_next_days_events_must_share_an_id_with_the_run(recloom, run, file, tmp_path):
    options = "--init-from", run, "--out", tmp_path / "run"
    said = recloom("train", file("user,item,time\na,17,8\na,18,9\n"), *options, code=2).err
    assert "No user and no item of the events" in said
    said = recloom("train", file("user,item,time\na,00017,8\na,18,9\n"), *options).err
    assert "1 of the events' 1 user, and 1 of their 2 items, are new" in said


@pytest.mark.parametrize("job", [COUNTED, ("--label=time", "--model=lr", "--epochs=1")])
def test_a_side_table_must_match(recloom, run, file, tmp_path, job):
    options = run.parent / "events.csv", *job, "--out", tmp_path / "run"
    said = recloom("train", *options, "--join", file("item,kind\n17,a\n18,b\n"), code=2).err
    assert "has a match for 'item'" in said
    assert "against '17', '18'" in said
    said = recloom("train", *options, "--join", file("item,kind\n00017,a\n00018,b\n")).err
    assert "have no match for 'item'" in said


def test_scored_rows_and_candidates_must_match(recloom, run, file, top, tmp_path):
    table = pd.DataFrame({"item": [f"x{n}" for n in range(20)], "kind": ["a", "b"] * 10})
    log = chains().assign(item=[*table.item] * 15, y=[0, 1] * 150)[["item", "y"]]
    joined = file(log, "log.csv"), "--label=y", "--join", file(table, "table.csv")
    recloom("train", *joined, "--model=lr", "--epochs=1", "--out", ranker := tmp_path / "ranker")
    out = "--out", tmp_path / "scores.csv"
    said = recloom("predict", ranker, run.parent / "events.csv", *out, code=2).err
    assert "No row has a match for 'item' in the model's side table" in said
    newer = "--join", file("item,kind\n17,a\n", "newer.csv")
    assert "newer.csv" in recloom("predict", ranker, joined[0], *newer, *out, code=2).err
    assert "100.0% of the rows" in recloom("predict", ranker, file("item\nnew\n"), *out).err
    assert "knows none of the candidates" in top(run, "--rank-with", ranker, code=2)[0]


NANOSECONDS = 1_700_000_000 * 10**9
CLOSE_TIMES = {
    "microseconds.csv": lambda n: NANOSECONDS // 1000 + n,
    "nanoseconds.csv": lambda n: NANOSECONDS + n,
    "iso.csv": lambda n: pd.to_datetime(NANOSECONDS + 7 * n),
    "typed.parquet": lambda n: pd.to_datetime(NANOSECONDS + n),
    "sequence.parquet": lambda n: 2**62 + n,
}


@pytest.mark.parametrize("name", CLOSE_TIMES)
def test_events_that_lie_close_together_keep_their_order(recloom, run, file, tmp_path, name):
    events = file(chains().assign(time=lambda x: CLOSE_TIMES[name](x.time)), name)
    recloom("train", events, *COUNTED, "--out", tmp_path / "run")
    found, expected = (json.loads((x / "best.json").read_text()) for x in (tmp_path / "run", run))
    assert found["results"]["item-to-item"] == expected["results"]["item-to-item"]


def test_histories_tell_nanoseconds_apart(recloom, file, tmp_path):
    scores = []
    for name, first in (("small", 0), ("large", NANOSECONDS)):
        rows = file(chains().assign(time=lambda x, at=first: x.time + at, y=[0, 1] * 150))
        options = "--label=y", "--model=lr", "--epochs=1", "--set=columns.time=ignored"
        recloom("train", rows, *EVENTS, *options, "--valid", rows, "--out", tmp_path / name)
        recloom("predict", tmp_path / name, rows, "--out", tmp_path / f"{name}.csv")
        scores.append(pd.read_csv(tmp_path / f"{name}.csv").y_score)
    np.testing.assert_array_equal(*scores)


def test_times_that_a_spreadsheet_has_shortened(recloom, file):
    said = recloom("init", file(chains().assign(time="1.71032E+12")), *EVENTS, code=2).err
    assert "is a time that has lost digits" in said
