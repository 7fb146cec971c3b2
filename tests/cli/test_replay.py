import json
import sys
import tomllib

import pyarrow.csv
import pytest
import torch

from recloom.cli.replay import _config_lines
from recloom.job.config.stages import Config
from recloom.workload import Workload
from recloom.workload.replaying import traffic
from tests.workload.traffic import fields

QUICK = "--seconds", 0, "--batches", 2


@pytest.fixture(autouse=True)
def _short_stream(monkeypatch):
    monkeypatch.setattr(traffic, "STREAM_BYTES", 1 << 20)


@pytest.fixture
def file(tmp_path):
    def write(**changes):
        (tmp_path / "w.json").write_text(json.dumps(fields(**changes)))
        return tmp_path / "w.json"

    return write


def test_from_training_to_a_config_for_training(recloom, log, tmp_path):
    pyarrow.csv.write_csv(log, tmp_path / "log.csv")
    job = "train", tmp_path / "log.csv", "--label", "click", "--epochs", 1, "--batch-size", 200
    recloom(*job, "--record-workload", "--set", "run.record_start=4", "--out", tmp_path / "a")
    workload = Workload.load(tmp_path / "a" / "workload.json")
    assert (workload.recloom.batches, set(workload.batch_params.Bs)) == (15, {200})
    assert max(workload.pooling_params.Ls) == pytest.approx(1.6, 0.05)

    out = recloom("replay", tmp_path / "a", *QUICK, "--optimizer", "sgd", "--threads", 1).out
    (tmp_path / "job.toml").write_text(out[out.index("# The") :])
    recloom(*job, "--config", tmp_path / "job.toml", "--out", tmp_path / "b")
    used = Config.model_validate(tomllib.loads((tmp_path / "b" / "config.toml").read_text()))
    assert (used.training.sparse_optimizer, torch.get_num_threads()) == ("SGD", 1)
    assert "Train with --record-workload" in recloom("replay", tmp_path / "b", code=2).err


def test_every_combination_is_measured(recloom, file):
    options = "--index-dtype", "int32,int64", "--table-dtype", "float16", "--table-dtype", "int8"
    options += "--optimizer", "Adam, SGD", "--scale-rows", 2, "--scale-batch", 0.5
    report = json.loads(recloom("replay", file(), *QUICK, *options, "--json").out)
    assert (report["rows"], report["lookups"]) == (4000, 192)
    results = {(r["table_dtype"], r["optimizer"], r["index_dtype"]): r for r in report["results"]}
    assert len(results) == 6
    adam, quantized = results["float16", "Adam", "int32"], results["int8", None, "int64"]
    assert (adam["table_bytes"], adam["optimizer_bytes"]) == (4000 * 8 * 2, 4000 * 8 * 8)
    assert (quantized["table_bytes"], quantized["step_ms"]) == (4000 * 12, None)
    step = adam["step_ms"]
    assert 0 < step["p10"] <= step["median"] <= step["p90"]
    assert adam["lookups_per_second"] == pytest.approx(192 / step["median"] * 1e3)
    moved = 192 * 4 + 64 * 4 + report["distinct_rows"] * 16 + 64 * 32
    assert adam["forward_gb_per_second"] * adam["forward_ms"]["median"] * 1e6 == pytest.approx(
        moved
    )
    steps = [r["step_ms"]["median"] for r in report["results"] if r["step_ms"]]
    assert report["results"][report["fastest"]]["step_ms"]["median"] == min(steps)


SEQUENCE = {"recloom": {"tables": [{"name": "a", "pooling": "none"}, {"name": "b"}]}}


@pytest.mark.parametrize(
    "changes",
    [{"weighted": True}, SEQUENCE, {"Bs": [100, 28]}, {"Ls": [0, 6]}, {"pooling_params": {"L": 0}}],
    ids=str,
)
def test_peers(recloom, file, changes):
    pytest.importorskip("fbgemm_gpu")
    options = "--peers", "fbgemm,pytorch", "--optimizer", "RowwiseAdagrad,Adam"
    out = recloom("replay", file(**changes), *QUICK, *options).out
    assert out.count("x)") == 3
    assert "FBGEMM cannot run Adam on a CPU." in out


def test_pytorch_names_shared_float16_tables(recloom, file):
    options = "--peers", "pytorch", "--table-dtype", "float16,bfloat16"
    out = recloom("replay", file(feature_table_map=[0, 0]), *QUICK, *options).out
    assert out.count("x)") == 1
    assert "PyTorch cannot run shared float16 tables" in out


def test_the_trace_holds_each_setting(recloom, file, tmp_path):
    recloom(
        "replay", file(), *QUICK, "--index-dtype", "int32,int64", "--trace", tmp_path / "t.json"
    )
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    settings = [e["args"]["index_dtype"] for e in events if e["name"] == "recloom.replay"]
    assert settings == ["int32", "int64"]
    assert sum(e["name"] == "recloom.embedding_update" for e in events) == 4
    assert "exists" in recloom("replay", file(), "--trace", tmp_path / "t.json", code=2).err


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"E": 10**12}, [], "use --scale-rows"),
        ({"D": 10**9}, [], "use --scale-rows"),
        ({}, ["--scale-batch", "1e8"], "use --scale-batch"),
        ({}, ["--scale-rows", "nan"], "The factor for rows"),
        ({"Es": [1]}, [], "Es has 1 entries"),
        ({}, ["--optimizer", "adagrd"], "Did you mean 'Adagrad'"),
        ({}, ["--threads", "two"], "--threads takes whole numbers"),
        ({}, ["--threads", "0"], "threads, not 0"),
        ({}, ["--batches", "0"], "batches must be at least 1"),
        ({}, ["--trace", "no/such/t.json"], "cannot be written"),
        ({}, ["--peers", "fbgemm"], "Install the fbgemm-gpu-cpu release"),
    ],
)
def test_mistakes(recloom, file, monkeypatch, changes, options, message):
    monkeypatch.setitem(sys.modules, "fbgemm_gpu.split_table_batched_embeddings_ops_training", None)
    assert message in recloom("replay", file(**changes), *options, code=2).err


@pytest.mark.parametrize(("slower", "advised"), [(1.01, False), (1.09, False), (2, True)])
def test_another_optimizer_is_advised_only_for_a_clear_lead(slower, advised):
    def result(optimizer, ms):
        fixed = {"index_dtype": "int32", "offset_dtype": "int32", "table_dtype": "float32"}
        times = {"median": ms, "p10": ms - 0.001, "p90": ms + 0.001}
        return fixed | {"threads": 2, "optimizer": optimizer, "step_ms": times}

    results = [result("SGD", 1), result("RowwiseAdagrad", slower)]
    lines = tomllib.loads(_config_lines(results, results[0]))
    assert lines.get("training") == ({"sparse_optimizer": "SGD"} if advised else None)
