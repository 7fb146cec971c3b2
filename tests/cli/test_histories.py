"""A row's history has its user's strictly earlier events, and nothing else."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recloom.data.chunk import Chunk
from recloom.data.source import open_sources
from recloom.features.histories import Histories
from recloom.features.roles.catalog import Column
from recloom.job import Scorer
from recloom.job.config.sections import DataSettings
from recloom.tasks.catalog import Label

EVENTS = "--label=y", "--user=who", "--item=what", "--time=when"
event = st.tuples(
    st.sampled_from("ab"), st.sampled_from("pqr"), st.integers(0, 6), st.integers(0, 1)
)


def histories_of(path, events, rows, **options):
    pd.DataFrame(events, columns=["who", "what", "when", "y"]).to_csv(path, index=False)
    names = {"user": "who", "item": "what", "time": "when", "history_column": "h"}
    data = DataSettings(history_events=3, **names, **options)
    histories = Histories(data, data, Column(role="number"), "|")
    histories.learn(open_sources([path], data, ["y"]), Label().task("y"), False, None)
    batch = pa.record_batch({"who": [x[0] for x in rows], "when": [x[2] for x in rows]})
    return histories.values(Chunk(batch, str), ["h"])[0].to_pylist()


@given(st.lists(event, min_size=1), st.sampled_from(["positive", "all"]))
def test_it_has_the_latest_earlier_events(tmp_path, events, kind):
    counted = sorted((x for x in events if x[3] or kind == "all"), key=lambda x: x[2])
    expected = [[x[1] for x in counted if x[0] == y[0] and x[2] < y[2]][-3:] for y in events]
    assert histories_of(tmp_path / "log.csv", events, events, history=kind) == expected


@given(st.lists(event, min_size=1), st.lists(event), event)
def test_no_event_from_the_rows_time_on_can_change_it(tmp_path, events, others, row):
    earlier, later = [x for x in events if x[2] < row[2]], [x for x in others if x[2] >= row[2]]
    one, other = ([row, *events], [*later, *earlier, (*row[:3], 1 - row[3])])
    assert histories_of(tmp_path / "a.csv", one, [row]) == histories_of(
        tmp_path / "b.csv", other, [row]
    )


@pytest.fixture(scope="module")
def folder(recloom, tmp_path_factory):
    """Each user likes one half of the items, and is too rare for an embedding to learn that."""
    folder, rng = tmp_path_factory.mktemp("histories"), np.random.default_rng(0)
    who, what = rng.integers(900, size=6000), rng.integers(10, size=6000)
    when = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(6000), "min")
    log = pd.DataFrame({"who": who, "what": what, "when": when, "y": (who + what) % 2})
    log[:5000].sample(frac=1, random_state=0).to_csv(folder / "log.csv", index=False)
    log[5000:].to_csv(folder / "later.csv", index=False)
    options = "--set=columns.who=ignored", "--epochs=4", "--out", folder / "run"
    recloom("train", folder / "log.csv", *EVENTS, *options)
    return folder


def test_a_model_learns_from_it_and_ships_with_it(recloom, folder):
    said = recloom("export", folder / "run", "--out", folder / "bundle", "--quantize=int8").out
    assert "holds the histories of" in said
    found = json.loads(recloom("evaluate", folder / "bundle", folder / "later.csv", "--json").out)
    assert found["y/auc"] > 0.95


def test_scoring_reads_the_stored_histories_or_the_rows_own_and_no_other_row(folder):
    scorer, now = Scorer(folder / "run"), "2025-01-01"
    rows = [
        {"who": "new", "what": 2, "when": "2024-12-01", "y": 1},
        {"who": "new", "what": 2, "when": now},
        {"who": "new", "what": 2, "when": now, "history": [4, 6]},
        {"who": "new", "what": 2, "when": now, "history": "1|3"},
        {"who": 1, "what": 2, "when": now},
        {"who": 1, "what": 2, "when": now, "history": []},
        {"who": 1, "what": 2, "when": None},
        {"who": 1, "what": 2, "when": now, "history": np.nan},
    ]
    together = scorer.score(rows)["y"]
    np.testing.assert_allclose([scorer.score([x])["y"][0] for x in rows], together, atol=1e-6)
    assert together[1] == pytest.approx(together[5], abs=1e-6)
    assert min(together[[2, 4, 6, 7]]) > 0.7 > 0.3 > together[3]


def test_the_next_day_adds_to_the_histories_without_repeating_them(recloom, folder):
    files = folder / "log.csv", folder / "later.csv"
    recloom("train", *files, "--init-from", folder / "run", "--epochs=1", "--out", folder / "next")
    positives = sum(pd.read_csv(file)["y"].sum() for file in files)
    assert len(pd.read_parquet(folder / "next/histories.parquet")) == positives
    recloom("train", "--resume", "--epochs=2", "--out", folder / "next")


def test_din_attends_to_it(recloom, folder):
    recloom(
        "train", folder / "log.csv", *EVENTS, "--model=din", "--epochs=1", "--out", folder / "din"
    )
    assert 'table = "what"' in (folder / "din/config.toml").read_text()


def test_an_event_without_a_time_is_named(recloom, tmp_path):
    (tmp_path / "log.csv").write_text(
        "who,what,when,y\n" + "a,p,1.5,0\nb,q,2.5,1\n" * 30 + "a,p,,1\n"
    )
    said = recloom("train", tmp_path / "log.csv", *EVENTS, "--out", tmp_path / "run", code=2).err
    assert "line 62, column 'when': '' has no time" in said
