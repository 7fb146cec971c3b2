"""What a release promises: its public surface, and that what it has stored still opens.

Never change or remake a format-N folder. A new format gets a folder of its own.
"""

import json
import shutil
from pathlib import Path

import pytest

from recloom.job.config_reader import read_config
from recloom.workload import Workload
from tests.generated import surface

HERE = Path(__file__).parent


def test_the_public_surface_is_as_listed():
    listed, present = (HERE / "surface.txt").read_text().splitlines(), surface().splitlines()
    assert set(listed) - set(present) == set(), "Programs that use these must keep working."
    assert present == listed, "To promise these too, run make generated."


@pytest.fixture(params=sorted(path.name for path in HERE.glob("format-*")))
def stored(request, tmp_path):
    return shutil.copytree(HERE / request.param, tmp_path / "stored")


@pytest.mark.parametrize("model", ["run", "bundle"])
def test_a_model_scores_as_it_did(recloom, stored, model):
    metrics = json.loads(recloom("evaluate", stored / model, stored / "rows.csv", "--json").out)
    expected = json.loads((stored / f"{model}-metrics.json").read_bytes())
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=1e-5)


def test_a_run_resumes_reports_and_exports(recloom, stored):
    run = stored / "run"
    assert "after step 4" in recloom("train", "--resume", "--out", run, "--epochs=2").err
    assert "spend" in Path(recloom("report", run).out.strip()).read_text("utf-8")
    assert "at most 0." in recloom("export", run, "--out", stored / "again").out


def test_a_config_trains(recloom, stored):
    recloom("train", "--config", stored / "config.toml", "--out", stored / "again")
    again, then = (read_config(stored / name / "config.toml") for name in ("again", "run"))
    assert again.model_dump(exclude={"data": {"train"}}) == then.model_dump(
        exclude={"data": {"train"}}
    )


def test_a_workload_replays(stored):
    workload = Workload.load(stored / "workload.json")
    [(indices, offsets, _)] = workload.batches(1)
    assert workload.operator()(indices, offsets).shape == (32, 4 * workload.T)
