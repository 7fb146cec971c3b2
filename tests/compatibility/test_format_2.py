"""What was stored in format 2 still opens. Never change or remake its folder.

The runs were trained on files that are no longer there, so each is told where its data now lies.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from sklearn.metrics import log_loss

from recloom.serving import Recommender, Scorer

FOLDER = Path(__file__).parent / "format-2"
METRICS = json.loads((FOLDER / "metrics.json").read_bytes())


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FOLDER, tmp_path / "stored")


@pytest.mark.parametrize("model", METRICS)
def test_a_model_scores_as_it_did(recloom, stored, model):
    metrics = json.loads(recloom("evaluate", stored / model, rows_of(model), "--json").out)
    assert {key: metrics[key] for key in METRICS[model]} == pytest.approx(METRICS[model], rel=1e-5)


def rows_of(model):
    return FOLDER / ("rows.csv" if model.startswith(("ranking", "retrieval")) else "log.csv")


@pytest.mark.parametrize("model", ["ranking-bundle", "versions"])
def test_a_bundle_is_served(stored, model):
    rows = pd.read_csv(rows_of(model))
    scores = Scorer(stored / model).score(rows.to_dict("records"))["click"]
    assert log_loss(rows.click, scores) == pytest.approx(METRICS[model]["click/logloss"], rel=1e-5)


def test_a_retriever_recommends_as_it_did(stored):
    expected = json.loads((stored / "recommended.json").read_bytes())
    found = dict(Recommender(stored / "retrieval-bundle").recommend(history=["i1", "i7"], k=5))
    assert list(found) == list(expected)
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("run", "step"), [("ranking", 12), ("retrieval", 4)])
def test_a_run_resumes_and_exports(recloom, stored, run, step):
    data = [stored / "rows.csv", *[f"--join={stored / 'items.csv'}"] * (run == "ranking")]
    resumed = recloom("train", *data, "--resume", "--out", stored / run, "--epochs=2")
    assert f"after step {step}" in resumed.err
    recloom("export", stored / run, "--out", stored / "again")
    assert (stored / "again/model.safetensors").exists()


def test_a_stream_goes_on_and_adds_a_version(recloom, stored):
    more, run, versions = stored / "more.csv", stored / "stream", stored / "versions"
    pd.read_csv(stored / "rows.csv")[256:].drop(columns="stars").to_csv(more, index=False)
    recloom("train", more, "--resume", "--out", run, "--publish", versions)
    assert sorted(pd.read_parquet(run / "predictions.parquet").row) == list(range(400))
    assert (versions / "00000003").is_dir()


def test_a_search_goes_on(recloom, stored):
    options = "--label=click", "--model=lr", "--set=training.epochs=1", "--set=data.bins=4"
    result = recloom("tune", stored / "log.csv", *options, "--trials=3", "--out", stored / "search")
    assert "Trial 2:" in result.err
    assert "Trial 1:" not in result.err
