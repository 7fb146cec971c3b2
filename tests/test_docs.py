"""The examples in the README and docs/ run as written."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pyarrow.csv
import pytest
from safetensors.torch import load_file

from recloom.job.config import Config
from tests.generated import FILES

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def pages_with(language):
    having = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", having, ids=lambda page: page.name)


@pytest.fixture
def beside_clicks(log, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pyarrow.csv.write_csv(log[:600], "clicks.csv")
    pyarrow.csv.write_csv(log[600:700], "new_clicks.csv")


@pages_with("python")
def test_python(page, beside_clicks):
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {})


@pages_with("toml")
def test_configs(page):
    for block in blocks(page, "toml"):
        assert Config.model_validate(tomllib.loads(block)) != Config()


def commands(page):
    return re.findall(r"^recloom (.*)", "".join(blocks(page, "sh")), re.M)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if commands(p) and p.name != "gpu.md"], ids=lambda page: page.name
)
def test_commands(page, recloom, beside_clicks, tmp_path):
    for line in commands(page):
        command, _, target = line.partition(" > ")
        output = recloom(*shlex.split(command)).out
        if target:
            Path(target).write_text(output, "utf-8")
    assert list(tmp_path.rglob("report.html"))


def test_the_sharded_example(tmp_path):
    [script] = blocks(ROOT / "docs/sharding.md", "py")
    (tmp_path / "script.py").write_text(script, "utf-8")
    torchrun = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2"]
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(
        [*torchrun, *meeting, "script.py"], cwd=tmp_path, env=environment, check=True, timeout=200
    )
    weights = load_file(tmp_path / "model.safetensors")
    assert weights["embeddings.operator.user.weight"].shape == (100_000, 16)


@pytest.mark.parametrize("name", [name for name in FILES if name.startswith("docs")])
def test_what_is_generated_is_current(name):
    assert (ROOT / name).read_text("utf-8") == FILES[name](), "Run make generated."


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\w\]\(([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
