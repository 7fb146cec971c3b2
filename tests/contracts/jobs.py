import json

import numpy as np
import pandas as pd
import pytest

from recloom import job, serving


def ship(recloom, folder, *options, onnx=False):
    """Train on rows.csv, export, and give the metrics, which the run and the bundle must share."""
    rows, run, bundle = folder / "rows.csv", folder / "run", folder / "bundle"
    recloom("train", rows, "--epochs=8", *options, "--out", run)
    recloom("export", run, "--out", bundle, *["--onnx"] * onnx)
    own, shipped = (json.loads(recloom("evaluate", x, rows, "--json").out) for x in (run, bundle))
    assert shipped == pytest.approx(own)
    assert_serves_alike(bundle, pd.read_csv(rows, dtype=str, keep_default_na=False))
    return own


def assert_serves_alike(bundle, frame):
    """Serving must equal `predict` for a frame, dicts, single rows, and with a context."""
    plain, served = job.Scorer(bundle), serving.Scorer(bundle)
    rows, names = frame.to_dict("records"), served.columns
    context = {name: rows[0][name] for name in names[::2]}
    own = [{name: row[name] for name in names[1::2]} for row in rows]
    cases = [(frame, None, rows), (rows, None, rows), *(([row], None, [row]) for row in rows[:5])]
    cases.append((own, context, [context | row for row in own]))
    if names[1::2]:
        cases.append((frame[names[1::2]], context, cases[-1][2]))
    for given, shared, whole in cases:
        found, expected = served.score(given, shared), plain.score(whole)
        assert list(found) == list(expected)
        for label, scores in expected.items():
            np.testing.assert_allclose(found[label], scores, rtol=1e-5, atol=1e-5)
