"""A version-1 config trains the model that it trained in release 0.1.0.

`curves/expected.json` was written by commit 8936d1c, from the full configs beside it. Never remake
it. The tolerance allows for another processor's rounding, and for nothing else.
"""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

CURVES = Path(__file__).parent / "curves"
EXPECTED = json.loads((CURVES / "expected.json").read_bytes())


@pytest.mark.parametrize("model", EXPECTED)
def test_a_model_learns_and_scores_as_it_did(recloom, tmp_path, model):
    run, expected = tmp_path / "run", EXPECTED[model]
    recloom("train", "--config", CURVES / f"{model}.toml", "--out", run)
    recloom("predict", run, CURVES / "rows.csv", "--out", tmp_path / "scores.parquet")

    assert list(json.loads((run / "encoder.json").read_bytes())["features"]) == expected["features"]
    weights = load_file(run / "model.safetensors")
    assert {key: list(weight.shape) for key, weight in weights.items()} == expected["weights"]
    history = map(json.loads, (run / "history.jsonl").read_text().splitlines())
    losses = [record["values"]["loss"] for record in history]
    assert losses == pytest.approx(expected["losses"], rel=2e-4)
    scores = pq.read_table(tmp_path / "scores.parquet")[:12].to_pydict()
    assert scores == {name: pytest.approx(x, rel=2e-4) for name, x in expected["scores"].items()}
