"""What a release promises: its public surface, and that what it has stored still opens.

Never change or remake a format-N folder. A new format gets a folder and tests of its own.
"""

import json
import re
import shutil
from pathlib import Path

import pytest

from recloom.job.config.reading import read_config
from recloom.workload import Workload
from tests.generated import surface

HERE = Path(__file__).parent


def parameters(line):
    """Those that can go by position, and those that go only by name, each with its default."""
    inside = line[line.index("(") + 1 : -1]
    listed = re.findall(r"(?:\([^()]*\)|\[[^][]*\]|[^, ]|(?<!,) )+", inside)
    star = next((at for at, x in enumerate(listed) if x.startswith("*")), len(listed))
    return listed[:star], set(listed[star:]) - {"*"}


def keeps(present, released):
    """Whether every call that suited the released line still means the same."""
    if "(" not in released or present.partition("(")[:2] != released.partition("(")[:2]:
        return present == released
    (positional, named), (old_positional, old_named) = parameters(present), parameters(released)
    gained = positional[len(old_positional) :]
    takes_any = any(re.match(r"\*\w", x) for x in old_named)
    return (
        positional[: len(old_positional)] == old_positional
        and old_named <= named
        and not (gained and takes_any)
        and all("=" in x or x.startswith("*") for x in [*gained, *named - old_named])
    )


def test_the_public_surface_is_as_listed():
    listed, present = (HERE / "surface.txt").read_text().splitlines(), surface().splitlines()
    broken = [old for old in set(listed) - set(present) if not any(keeps(x, old) for x in present)]
    assert broken == [], "Programs that use these must keep working."
    assert set(present) - set(listed) == set(), "To promise these too, run make generated."


@pytest.mark.parametrize(
    ("present", "kept"),
    [
        ("f(a, b=(1, 2), *, c=3)", True),
        ("f(a, b=(1, 2), d=4, *, c=3)", True),
        ("f(a, b=(1, 2), *, d=4, c=3, **more)", True),
        ("f(a, d=4, b=(1, 2), *, c=3)", False),
        ("f(a, b=(1, 2), *, c=3, d)", False),
        ("f(a, b=(1, 3), *, c=3)", False),
        ("f(a, *, b=(1, 2), c=3)", False),
        ("f(a, b=(1, 2))", False),
        ("g(a, b=(1, 2), *, c=3)", False),
        ("f", False),
    ],
)
def test_a_signature_may_only_gain_optional_arguments(present, kept):
    assert keeps(present, "f(a, b=(1, 2), *, c=3)") == kept


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(HERE / "format-1", tmp_path / "stored")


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
