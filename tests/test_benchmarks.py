"""Most benchmarks are too slow for the tests, so a moved name could break one unnoticed."""

import ast
import pkgutil
from pathlib import Path

import pytest

SCRIPTS = sorted((Path(__file__).parents[1] / "benchmarks").glob("*.py"))


def exists(module, name):
    for path in (f"{module}:{name}", f"{module}.{name}:"):
        try:
            pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            continue
        return True
    return False


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_what_a_benchmark_imports_from_recloom_is_there(script):
    missing = [
        f"{node.module}.{alias.name}"
        for node in ast.walk(ast.parse(script.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("recloom")
        for alias in node.names
        if not exists(node.module, alias.name)
    ]
    assert missing == []
