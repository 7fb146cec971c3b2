import pyarrow.csv
import pytest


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
