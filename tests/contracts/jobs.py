import json

import pytest


def ship(recloom, folder, *options, onnx=False):
    """Train on rows.csv, export, and give the metrics, which the run and the bundle must share."""
    rows, run, bundle = folder / "rows.csv", folder / "run", folder / "bundle"
    recloom("train", rows, "--epochs=8", *options, "--out", run)
    recloom("export", run, "--out", bundle, *["--onnx"] * onnx)
    own, shipped = (json.loads(recloom("evaluate", x, rows, "--json").out) for x in (run, bundle))
    assert shipped == pytest.approx(own)
    return own
