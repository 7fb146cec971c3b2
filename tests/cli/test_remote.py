"""Input, runs and bundles on an S3 server that these tests start on loopback."""

import contextlib
import logging
import subprocess
import sys
import threading
import time
from collections import Counter

import pandas as pd
import pytest
from werkzeug.serving import make_server

from recloom._io.remote import Url, without_secrets
from recloom.artifact import mirror
from recloom.job import Scorer

JOB = "--label=click", "--model=lr", "--set=run.cache_gb=0"

pytestmark = pytest.mark.slow


class Store:
    """Lists three objects to a page, counts the bytes that it serves, and can cut a reply short."""

    def __init__(self, application):
        self._application, self.served, self.written, self.drops = application, Counter(), [], 0

    def __call__(self, request, respond):
        if "list-type" in request["QUERY_STRING"]:
            query = [x for x in request["QUERY_STRING"].split("&") if "max-keys" not in x]
            request["QUERY_STRING"] = "&".join([*query, "max-keys=3"])
            request["RAW_URI"] = request["REQUEST_URI"] = (
                f"{request['PATH_INFO']}?{request['QUERY_STRING']}"
            )
        body = b"".join(self._application(request, respond))
        if request["REQUEST_METHOD"] == "GET" and "HTTP_RANGE" in request:
            if self.drops:
                self.drops -= 1
                return [body[: len(body) // 2]]
            if "part-" in request["PATH_INFO"]:
                self.served[request["PATH_INFO"]] += len(body)
        elif request["REQUEST_METHOD"] in ("PUT", "POST"):
            self.written.append(request["PATH_INFO"].rpartition("/")[2])
        return [body]


@pytest.fixture(scope="module")
def store():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
            patch.setenv(f"AWS_{name}", "dummy")
        for name in ("CONFIG_FILE", "SHARED_CREDENTIALS_FILE"):
            patch.setenv(f"AWS_{name}", "/dev/null")
        for name, value in {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_REGION": "us-east-1",
            "no_proxy": "*",
        }.items():
            patch.setenv(name, value)
        import boto3
        from moto.server import create_backend_app

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = make_server(
            "127.0.0.1", 0, store := Store(create_backend_app("s3")), threaded=True
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()
        patch.setenv("AWS_ENDPOINT_URL", endpoint := f"http://127.0.0.1:{server.port}")
        boto3.client("s3", "us-east-1", endpoint_url=endpoint).create_bucket(Bucket="logs")
        yield store
        server.shutdown()


@pytest.fixture(scope="module")
def parts(store, files, tmp_path_factory):
    """The same parts are in this folder and below s3://logs/clicks."""
    folder, rows = tmp_path_factory.mktemp("parts"), pd.read_csv(files / "train.csv")
    for number in range(10):
        (path := folder / f"day={number % 2}" / f"part-{number}").parent.mkdir(exist_ok=True)
        part = rows[number::10]
        (part.to_parquet if number % 3 else part.to_csv)(path, index=False)
        Url(f"s3://logs/clicks/{path.relative_to(folder)}").upload(path)
    Url("s3://logs/clicks/_SUCCESS").write_bytes(b"")
    return folder


def weights(place):
    return (mirror.local_copy(place) / "model.safetensors").read_bytes()


def test_a_job_from_urls_to_urls_equals_a_local_one(recloom, store, parts, tmp_path):
    recloom("train", parts, *JOB, "--epochs=2", "--out", tmp_path / "run")
    store.served.clear()
    store.drops, secret = 1, "s3://dummy:hunter2@logs"
    said = recloom(
        "train", f"{secret}/clicks/*/part-?", *JOB, "--epochs=2", "--out", f"{secret}/run"
    )
    assert not store.drops
    assert sorted(store.served.values()) == sorted(x.stat().st_size for x in parts.glob("*/*"))
    assert [x for x in store.written if x != ".lock"][-1] == "run.json"
    assert weights("s3://logs/run") == weights(tmp_path / "run")
    stored = [each.read_bytes() for each in Url("s3://logs/run").objects().values()]
    assert not any(b"hunter2" in text for text in (*stored, "".join(said).encode()))

    recloom("export", "s3://logs/run", "--out", "s3://logs/bundle")
    assert store.written[-1] == "bundle.json"
    recloom("predict", "s3://logs/bundle", "s3://logs/clicks", "--out", "s3://logs/scores.csv")
    recloom("predict", tmp_path / "run", parts, "--out", tmp_path / "scores.csv")
    assert Url("s3://logs/scores.csv").read_bytes() == (tmp_path / "scores.csv").read_bytes()
    assert Scorer("s3://logs/bundle").labels == ["click"]
    recloom("train", parts, "--init-from=s3://logs/run", "--epochs=1", "--out", tmp_path / "next")
    for command in (("export", "s3://logs/run"), ("train", parts, *JOB)):
        assert "already exists" in recloom(*command, "--out", "s3://logs/bundle", code=2).err


def test_a_missing_object_is_named(recloom, store, tmp_path):
    said = recloom("train", "s3://logs/absent.csv", *JOB, "--out", tmp_path / "run", code=2)
    assert "s3://logs/absent.csv does not exist" in said.err


def test_a_killed_job_resumes_elsewhere_and_admits_no_second_writer(recloom, parts):
    run, epochs = "s3://logs/killed", ["--epochs=8", "--set=training.patience=8"]
    command = [sys.executable, "-m", "recloom", "train", "s3://logs/clicks", *JOB, *epochs]
    command += ["--workers=2", "--set=training.batch_size=256"]
    endless = subprocess.Popen(
        [
            *command,
            "--epochs=9999",
            "--set=training.patience=9999",
            "--checkpoint-every=1",
            "--out",
            run,
        ],
        stderr=subprocess.DEVNULL,
    )
    with contextlib.ExitStack() as stack:
        stack.callback(endless.wait)
        stack.callback(endless.kill)
        deadline = time.monotonic() + 200
        while not Url(f"{run}/run.json").status_now():
            assert endless.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.1)
        assert "Another run is writing" in recloom("train", "--resume", "--out", run, code=2).err
    for more in (["--resume", "--out", run], ["--out", f"{run}-whole"]):
        subprocess.run([*command, *more], check=True, timeout=200, capture_output=True)
    assert weights(run) == weights(f"{run}-whole")


def test_secrets_are_left_out_of_a_url():
    assert without_secrets("s3://a:b@c/d?e*?region=r&X-Amz-Signature=s") == "s3://c/d?e*?region=r"
    assert without_secrets("https://token@host/a.csv?sig=s") == "https://host/a.csv"
