"""Training on each day's file, from the day before's model."""

import itertools
import json
import shutil

import pyarrow.parquet as pq
import pytest

from recloom.job import Scorer
from recloom.job.config.continuing import stored_config
from tests.compatibility.test_promises import HERE

USUAL = [f"{row % 2},u{row % 10}" for row in range(300)]


@pytest.fixture
def day(recloom, tmp_path):
    """Trains on some rows, from the last day's run, and gives the run and what it said."""
    numbers = itertools.count(1)
    (tmp_path / "valid").write_text("\n".join(["y,user", *USUAL[:40], ""]))

    def train(rows, *options):
        number = next(numbers)
        (data := tmp_path / f"{number}.csv").write_text("\n".join(["y,user", *rows, ""]))
        start = ["--init-from", tmp_path / str(number - 1)] if number > 1 else ["--label=y"]
        run, valid = tmp_path / str(number), ("--valid", tmp_path / "valid")
        return run, "".join(recloom("train", data, *start, *valid, *options, "--out", run))

    return train


def ids_of(run):
    return pq.read_table(run / "vocabularies.parquet")["ids"][0].as_py()


def test_an_id_seen_once_a_day_gets_a_row(day):
    day([*USUAL, "1,daily"], "--epochs=1", "--set=data.min_count=3")
    run, said = day([*USUAL, "1,daily", "0,once"])
    assert "Added 0 new ids." in said
    run, said = day([*USUAL, "1,daily"])
    assert "Added 1 new ids: 1 to 'user'." in said
    assert ids_of(run)[10:] == ["daily"]


def test_ids_are_admitted_only_up_to_the_limit(day):
    first, _ = day(USUAL, "--epochs=1", "--set=data.max_vocabulary=12")
    new = [f"1,n{number}" for number in range(5) for _ in range(2 + number)]
    run, said = day(USUAL + new)
    assert ids_of(run) == [*ids_of(first), "n4", "n3"]
    assert "'user' has reached data.max_vocabulary, so at least 3 new ids" in said
    run, _ = day(USUAL, "--set=data.max_vocabulary=13")
    assert ids_of(run)[12:] == ["n2"]


def test_a_day_that_does_harm_leaves_the_starting_weights(recloom, day):
    first, _ = day(USUAL, "--epochs=3")
    run, said = day([f"0,u{row % 10}" for row in range(300)])
    assert "Nothing beat the starting weights" in said
    rows = [{"user": f"u{number}"} for number in range(11)]
    assert Scorer(run).score(rows)["y"].tolist() == Scorer(first).score(rows)["y"].tolist()
    assert "starting weights" in (run / "report.html").read_text("utf-8")
    assert "Nothing beat" in recloom("train", "--resume", "--out", run).out
    _, said = day(USUAL)
    assert "Validation at epoch" in said


def test_automatic_settings_are_chosen_anew_and_others_are_kept(day):
    day(USUAL, "--epochs=1", "--set=training.sparse_lr=0.02")
    run, _ = day(USUAL * 30)
    assert (stored_config(run).training.batch_size, stored_config(run).training.sparse_lr) == (
        128,
        0.02,
    )
    run, _ = day(USUAL)
    assert stored_config(run).training.batch_size == 32


def test_format_1_counts_as_asked_for_and_has_no_counts(recloom, tmp_path):
    old = shutil.copytree(HERE / "format-1", tmp_path / "old")
    header, *rows = (old / "rows.csv").read_text().splitlines(keepends=True)
    (tmp_path / "a").write_text(header + "".join(rows * 100))
    recloom("train", tmp_path / "a", "--init-from", old / "run", "--out", tmp_path / "run")
    assert (
        stored_config(tmp_path / "run").training.batch_size
        == stored_config(old / "run").training.batch_size
    )


def test_unseen_ids_are_blamed_on_spelling_only_if_validation_knew_them(recloom, tmp_path):
    rows = [f"{row % 2},u{row % 10},s{max(row, 9)}\n" for row in range(400)]
    (tmp_path / "a").write_text("y,user,session\n" + "".join(rows))
    (tmp_path / "b").write_text("y,user,session\n" + "".join(rows).upper())
    options = "--label=y", "--epochs=1", "--set=columns.session=id"
    recloom("train", tmp_path / "a", *options, "--out", tmp_path / "run")
    recloom("export", tmp_path / "run", "--out", tmp_path / "bundle")
    for model in ("run", "bundle"):
        result = recloom("evaluate", tmp_path / model, tmp_path / "b", "--json")
        assert json.loads(result.out)["rows"] == 400
        assert "column 'user'" in result.err
        assert "column 'session'" not in result.err
