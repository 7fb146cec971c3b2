import json
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

from recloom import train
from tests.profiler.traces import spans

JOB = "--label", "click", "--epochs", "2", "--batch-size", "128"  # 22 steps an epoch


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def profiled(recloom, files):
    more = "--profile", "--checkpoint-every=15", "--set=run.predictions=true"
    recloom("train", files / "train.csv", *JOB, *more, "--out", files / "profiled")
    return files / "profiled"


def test_a_profiled_run_annotates_its_parts_and_trains_the_same_model(
    recloom, files, profiled, tmp_path
):
    [path] = (profiled / "traces").iterdir()
    found = {event["name"]: event for event in spans(path)}
    parts = "data_wait load_batch forward backward optimizer embedding_lookup embedding_update"
    parts += " validation metrics_update metrics_compute checkpoint"
    assert found.keys() >= {f"recloom.{part}" for part in parts.split()}
    assert found["recloom.embedding_lookup"]["args"]["lookups"] > 2 * 128
    assert found["recloom.embedding_update"]["args"] == found["recloom.embedding_lookup"]["args"]
    steps = [found[f"ProfilerStep#{n}"] for n in range(10, 30)]
    assert all(
        not 0 < found["recloom.validation"]["ts"] - step["ts"] < step["dur"] for step in steps
    )

    summary = json.loads(recloom("trace", profiled, "--json").out)
    assert (summary["steps"], summary["unfinished"]) == (20, [])
    assert [part for part, time in summary["parts_ms"].items() if not time] == ["communication"]
    assert summary["bottleneck"] in " ".join(Page(profiled / "report.html").texts)
    recloom("train", files / "train.csv", *JOB, "--out", tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == (
        profiled / "model.safetensors"
    ).read_bytes()
    assert "Train with --profile" in recloom("trace", tmp_path, code=2).err


def at_step(monkeypatch, step, action):
    monkeypatch.setattr(
        train.ProgressBar, "on_backward", lambda _, run: run.step == step and action()
    )


@pytest.mark.parametrize("step", [0, 9, 12])
def test_a_run_that_crashes_writes_its_trace(recloom, files, tmp_path, monkeypatch, step):
    at_step(monkeypatch, step, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        recloom("train", files / "train.csv", *JOB, "--profile", "--out", tmp_path)
    [path] = (tmp_path / "traces").iterdir()
    last = [event for event in spans(path) if event["name"].startswith("ProfilerStep")][-1]
    assert (last["name"], last["args"]) == (
        f"ProfilerStep#{step}",
        {"exception": "ZeroDivisionError", "partial_step": True},
    )
    recloom("report", tmp_path)
    assert "not been validated" in " ".join(Page(tmp_path / "report.html").texts)


@pytest.mark.parametrize(("text", "steps"), [("", 20), ("3\n", 3)])
def test_a_running_job_captures_on_request(recloom, files, tmp_path, monkeypatch, text, steps):
    monkeypatch.setattr("recloom.train.hooks.profile._POLL_SECONDS", 0)
    at_step(monkeypatch, 4, lambda: (tmp_path / "profile.request").write_text(text))
    recloom("train", files / "train.csv", *JOB, "--out", tmp_path)
    assert [path.name for path in tmp_path.glob("traces/*")] == ["rank0-step5.json.gz"]
    assert json.loads(recloom("trace", tmp_path, "--json").out)["steps"] == steps
    assert not (tmp_path / "profile.request").exists()


def test_a_run_outlives_a_trace_that_cannot_be_written(recloom, files, tmp_path, monkeypatch):
    at_step(monkeypatch, 1, (tmp_path / "traces").touch)
    result = recloom(
        "train", files / "train.csv", *JOB, "--epochs=1", "--profile", "--out", tmp_path
    )
    assert "Warning: A trace could not be written" in result.err
    assert (tmp_path / "report.html").exists()


def test_the_curves_are_of_the_best_models_scores(profiled):
    best, scores = (
        json.loads((profiled / "best.json").read_text()),
        pq.read_table(profiled / "predictions.parquet"),
    )
    y, p = scores["click_target"].to_numpy(), scores["click_output"].to_numpy()
    false, true = np.array(best["roc"]["click"]).T
    assert np.trapezoid(true, false) == pytest.approx(roc_auc_score(y, p), abs=2e-3)
    groups = np.array_split(np.argsort(p), 10)
    expected = [[p[rows].mean(), y[rows].mean()] for rows in groups]
    np.testing.assert_allclose(best["calibration"]["click"], expected, atol=0.05)


def test_the_report_is_offline_and_users_text_stays_text(recloom, log, tmp_path):
    names = [
        "<img src=x>",
        "</title><script>a()</script>",
        "b&amp;",
        '"><a href=x>',
        "é<b>",
        "</svg>",
    ]
    table = log[:1000].set_column(
        3, "user_id", [[f"u{n % 40 if n % 4 else n}" for n in range(1000)]]
    )
    pyarrow.csv.write_csv(table.rename_columns(names), tmp_path / "a.csv")
    labels, run = ("--label", names[1], "--label", names[2]), tmp_path / "<i>run"
    recloom("train", tmp_path / "a.csv", *labels, "--epochs=1", "--out", run)
    written = (run / "report.html").read_bytes()
    (run / "report.html").unlink()
    assert recloom("report", run).out.strip() == str(run / "report.html")
    assert (run / "report.html").read_bytes() == written
    page = Page(run / "report.html")
    assert set(page.texts) >= {*names, "<i>run", f"ROC: {names[1]}", f"Calibration: {names[2]}"}
    assert not {"script", "img", "a", "b", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert page.tags.count("svg") == 7
    row = page.texts[page.texts.index(names[3]) :][:5]
    assert row[1] == "id"
    assert 15 < float(row[2].rstrip("%")) < 35  # a quarter of the users come only once
    assert row[4] == f"{int(row[3]) * 32 * 4 / 1000:.1f} kB"


def test_a_report_of_damaged_files(recloom, profiled, tmp_path):
    run = shutil.copytree(profiled, tmp_path / "run")
    with (run / "history.jsonl").open("a") as file:
        file.write('{"kind": "st')  # as a running job may leave it
    next(run.glob("traces/*")).write_text("{")
    assert re.search("Warning: .*cut short", recloom("report", run).err)
    (run / "best.json").write_text("[]")
    assert "is damaged" in recloom("report", run, code=2).err
    assert "has no run.json" in recloom("report", tmp_path, code=2).err
