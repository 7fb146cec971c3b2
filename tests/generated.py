"""The files that are made from the code. `make generated` writes them; tests compare them."""

import importlib
import inspect
import re
from pathlib import Path

import tomli_w
import typer
from pydantic import BaseModel

from benchmarks.chart import chart
from recloom.cli.commands import app
from recloom.data.settings import Column, Label
from recloom.embedding import SparseOptimizer
from recloom.job.config import Config
from recloom.train import Hook
from recloom.train.state import LastBatch

ROOT = Path(__file__).parent.parent
PACKAGES = "embedding errors job metrics models profiler sharding train train.schedules workload"
EXTENDED = Hook, SparseOptimizer
MADE_BY_RECLOOM = "Plan", "Run", "ShardedModel"  # their constructors are not public
INTERNAL = "Metric.value", "Run.claim", "Run.process_group", "Schedule.stage"
ATTRIBUTES = {  # of instances, which the docs name
    "EmbeddingCollection": "features operator",
    "Profiler": "traces",
    "ShardedModel": "module plan",
}


def sections():
    fields = Config.model_fields.items()
    plain = {name: type(f.default) for name, f in fields if isinstance(f.default, BaseModel)}
    return {"data": plain["data"], "labels.NAME": Label, "columns.NAME": Column} | plain


def settings_page():
    lines = [
        "# Settings",
        "",
        "Each key goes in a [config or after `--set`](commands.md#settings). `make generated` "
        "writes this page.",
    ]
    for title, section in sections().items():
        lines += ["", f"## [{title}]", "", "| Key | Default | Meaning |", "| --- | --- | --- |"]
        for key, field in section.model_fields.items():
            default = "inferred" if key in ("role", "kind") else f"`{_toml(field.default)}`"
            cells = (x.replace("|", "\\|") for x in (f"`{key}`", default, field.description))
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def _toml(value):
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return "{}" if value == {} else tomli_w.dumps({"v": value})[4:-1]


def surface():
    """Each public name, signature, flag and setting, on a line of its own."""
    lines = []
    for package in PACKAGES.split():
        module = importlib.import_module(f"recloom.{package}")
        for name in module.__all__:
            lines += _described(f"{package}.{name}", getattr(module, name))
    lines += [f"train.Run.last_batch.{name}" for name in LastBatch._fields]
    for name, command in typer.main.get_command(app).commands.items():
        lines += [f"recloom {name} {parameter.opts[0]}" for parameter in command.params]
    lines += [
        f"--set {t}.{key}" for t, section in sections().items() for key in section.model_fields
    ]
    return "\n".join(lines) + "\n"


def _described(path, value):
    if not inspect.isclass(value):
        return [path + _signature(value) if inspect.isroutine(value) else path]
    own = [base for base in value.__mro__ if base.__module__.startswith("recloom")]
    bases = [base for base in value.__mro__[1:] if base not in own or base in EXTENDED]
    named = f"{path}: {bases[0].__name__}"
    if issubclass(value, BaseException):
        return [named]
    lines = [named] if value.__name__ in MADE_BY_RECLOOM else [named, path + _signature(value)]
    inherited = {name for base in bases for name in dir(base)} - {"forward"}
    names = {name for base in own for name in vars(base)} - inherited
    for name in sorted(names.union(ATTRIBUTES.get(value.__name__, "").split())):
        if not name.startswith("_") and f"{value.__name__}.{name}" not in INTERNAL:
            member = getattr(value, name, None)
            lines.append(f"{path}.{name}{_signature(member) if inspect.isroutine(member) else ''}")
    return lines


def _signature(function):
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(bare)))


FILES = {
    "docs/settings.md": settings_page,
    "docs/speed.svg": chart,
    "tests/compatibility/surface.txt": surface,
}

if __name__ == "__main__":
    for name, make in FILES.items():
        (ROOT / name).write_text(make(), "utf-8")
