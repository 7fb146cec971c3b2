import contextlib
import io
import sys
from typing import NamedTuple
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from recloom.cli import main


class Result(NamedTuple):
    out: str
    err: str


@pytest.fixture(scope="session")
def recloom():
    """Runs the command in this process, and checks its exit code."""

    def run(*arguments, code=0):
        out, err = io.StringIO(), io.StringIO()
        with (
            mock.patch.object(sys, "argv", ["recloom", *map(str, arguments)]),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
            pytest.raises(SystemExit) as exit,
        ):
            main()
        assert exit.value.code == code, err.getvalue()
        return Result(out.getvalue(), err.getvalue())

    return run


@pytest.fixture(scope="session")
def log():
    """A click log in which an id, a number and a list each carry part of the signal."""
    rng, rows = np.random.default_rng(0), 4000
    users, price, tags = (
        rng.integers(40, size=rows),
        rng.lognormal(size=rows),
        rng.random((rows, 4)) < 0.4,
    )
    logit = 2 * (users % 2) - 1.5 * np.log(price) + 2 * tags[:, 0] - 2
    return pa.table(
        {
            "request": [f"r{row:05}" for row in range(rows)],
            "click": (rng.logistic(size=rows) < logit).astype(int),
            "buy": pa.array(users < 10, mask=rng.random(rows) < 0.3),
            "user_id": users,
            "price": price,
            "tags": ["|".join(np.array(list("abcd"))[own]) for own in tags],
        }
    )


@pytest.fixture(scope="session")
def files(tmp_path_factory, log):
    folder = tmp_path_factory.mktemp("files")
    pyarrow.csv.write_csv(log[:3000], folder / "train.csv")
    pyarrow.csv.write_csv(log[3000:], folder / "test.csv")
    return folder


@pytest.fixture(scope="session")
def trained(recloom, files):
    """The output of training `files / "run"`."""
    return recloom(
        "train", files / "train.csv", "--label=click", "--label=buy", "--out", files / "run"
    )


@pytest.fixture(scope="session")
def run(files, trained):
    return files / "run"
