"""Whole jobs on files as people have them."""

import json
import os

import numpy as np
import pytest
from sklearn.metrics import log_loss, r2_score, roc_auc_score

from recloom.job import Scorer

QUICK = ["--label=click", "--epochs=1", "--batch-size=256"]


@pytest.fixture
def frame(log):
    frame = log[:1000].to_pandas().drop(columns="buy")
    frame["price"] = frame["price"].round(4)
    frame["city"] = np.array(["Zürich", "Nîmes", 'a "b",\nc'])[frame["user_id"] % 3]
    frame["member"] = frame["user_id"] % 4 == 0
    frame["at"] = np.datetime64("2024-03-01T00:00:00") + 5000 * np.arange(1000)
    return frame


def write_plainly(frame, path):
    frame.astype({"click": bool}).to_csv(path)


def write_excel_export(frame, path):
    frame = frame.assign(click=frame["click"].map({0: "No", 1: "Yes"}))
    text = frame.rename(columns={"click": "Click "}).to_csv(
        index=False, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M:%S", lineterminator="\n"
    )
    path.write_bytes(f"Clicks in March;;;;;;\r\n\r\n{text}".encode("cp1252"))


def write_json_lines(frame, path):
    lists = [[*filter(None, cell.split("|"))] for cell in frame["tags"]]
    frame = frame.assign(click=2 * frame["click"] - 1, tags=lists)
    frame.to_json(path, orient="records", lines=True, date_format="iso", compression="gzip")


def write_folder(frame, path):
    path.mkdir()
    frame[:300].astype({"click": bool, "user_id": float}).to_parquet(path / "1")
    frame[300:600].iloc[:, ::-1].to_csv(path / "2", index=False, encoding="utf-16", sep="\t")
    frame[600:].astype({"user_id": float}).to_csv(path / "3", index=False, encoding="utf-8-sig")


@pytest.mark.parametrize(
    "write", [write_plainly, write_excel_export, write_json_lines, write_folder]
)
def test_a_messy_file_trains_the_model_of_the_clean_one(recloom, frame, tmp_path, write):
    frame = frame.drop(columns="city") if write is write_plainly else frame  # it needs quotes
    frame.to_parquet(tmp_path / "clean")
    write(frame, tmp_path / "messy")
    results = []
    for name in ("clean", "messy"):
        run = tmp_path / f"{name}-run"
        recloom("train", tmp_path / name, *QUICK, "--out", run)
        # The clean run has never seen a decimal comma, so it would not guess at 2,192.
        told = ["--set=columns.price.decimal=,"] * (write is write_excel_export)
        scores = recloom("evaluate", tmp_path / "clean-run", tmp_path / name, "--json", *told).out
        results.append(((run / "model.safetensors").read_bytes(), json.loads(scores)))
    assert results[0][0] == results[1][0]
    assert results[0][1] == pytest.approx(results[1][1])


def test_the_cache_is_reused_until_the_file_or_the_cache_changes(recloom, frame, tmp_path):
    data, runs = tmp_path / "a.csv", iter("abcdefg")

    def train(*options):
        run, cache = tmp_path / next(runs), f"--set=run.cache_dir={tmp_path / 'cache'}"
        result = recloom("train", data, *QUICK, cache, *options, "--out", run)
        return "from the cache" in result.err, (run / "model.safetensors").read_bytes()

    frame.to_csv(data, index=False)
    reused, weights = train()
    assert not reused
    assert train() == (True, weights)
    assert train("--seed=1", "--model=lr")[0]
    [labels] = tmp_path.glob("cache/*/train/labels")
    labels.write_bytes(labels.read_bytes()[::-1])
    assert train() == (False, weights)
    assert not train("--set=data.min_count=9")[0]
    before = data.stat()
    data.write_bytes(data.read_bytes().replace(b",1,", b",0,", 1))
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not train()[0]


def test_skipping_is_opt_in_and_counted(recloom, frame, tmp_path):
    lines = frame.drop(columns=["city", "member"]).to_csv(index=False).splitlines(keepends=True)
    (tmp_path / "clean").write_text("".join(lines))
    lines[9:9] = ["r,1\n", "r,maybe,1,1,a,2024-03-01\n", "r,1,1,1,a,2024-13-45\n"]
    (tmp_path / "a").write_text("".join(lines))
    command = ["train", tmp_path / "a", *QUICK, "--out", tmp_path / "run"]
    assert "line 10: expected 6 cells" in recloom(*command, code=2).err
    assert "Skipped 3 malformed rows" in recloom(*command, "--set=data.bad_rows=skip").err
    recloom("train", tmp_path / "clean", *QUICK, "--out", tmp_path / "other")
    np.testing.assert_equal(*(Scorer(tmp_path / x).score(frame) for x in ("run", "other")))
    assert "line 10" in recloom("evaluate", tmp_path / "run", tmp_path / "a", code=2).err


def test_a_column_that_gives_the_label_away_gets_a_warning(recloom, frame, tmp_path):
    frame.assign(dwell=frame["click"] * frame["price"]).to_csv(tmp_path / "a", index=False)
    errors = recloom("train", tmp_path / "a", *QUICK, "--out", tmp_path / "run").err
    assert errors.count("gives away") == 1
    assert "--set columns.dwell=ignored" in errors


def test_weights_groups_and_amounts_agree_with_scikit_learn(recloom, frame, tmp_path):
    frame["spend"] = 5000 + 300 * np.log(frame["price"])
    frame["w"] = np.where(frame["click"], 400.0, 100.0)
    frame.to_csv(data := tmp_path / "a", index=False)
    options = "--label=click", "--label=spend", "--set=data.weight=w", "--set=data.group=user_id"
    recloom("train", data, *options, "--epochs=8", "--out", tmp_path / "run")
    results = json.loads(recloom("evaluate", tmp_path / "run", data, "--json").out)
    scores, weights = Scorer(tmp_path / "run").score(frame), frame["w"]
    for key, oracle in [
        ("click/auc", roc_auc_score),
        ("click/logloss", log_loss),
        ("spend/r2", r2_score),
    ]:
        label = key.partition("/")[0]
        expected = oracle(frame[label], scores[label], sample_weight=weights)
        assert results[key] == pytest.approx(expected, abs=1e-5)
    assert results["spend/r2"] > 0.85
    assert results["click/grouped_auc"] > 0.7
    assert results["click/calibration"] == pytest.approx(1, abs=0.1)
    assert scores["click"].mean() > frame["click"].mean() + 0.1


def test_din_finds_the_candidate_in_its_history(recloom, tmp_path):
    ids = np.random.default_rng(0).integers(12, size=(4000, 5))
    lines = [f"{int(a in rest)},i{a},{'|'.join(f'i{x}' for x in rest)}\n" for a, *rest in ids]
    (data := tmp_path / "a").write_text("y,item,seen\n" + "".join(lines))
    command = ["train", data, "--label=y", "--model=din", "--epochs=6", "--out", tmp_path / "run"]
    assert "DIN needs a list" in recloom(*command, "--set=columns.seen=ignored", code=2).err
    assert "shares the table of item" in recloom(*command).err
    assert json.loads(recloom("evaluate", tmp_path / "run", data, "--json").out)["y/auc"] > 0.95
