"""The files that are made from the code. `make generated` writes them; tests compare them."""

import importlib
import inspect
import re
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import tomli_w
import typer

from benchmarks.chart import chart
from recloom.cli.commands import app
from recloom.embedding import SparseOptimizer
from recloom.features.roles.catalog import ROLES, Column
from recloom.job.config.stages import SECTIONS
from recloom.models.catalog import DEFAULT_MODEL, MODELS
from recloom.models.retrieval.catalog import RETRIEVERS
from recloom.serving.http.app import application
from recloom.tasks.catalog import TASKS, Label
from recloom.train import Hook
from recloom.train.state import LastBatch

ROOT = Path(__file__).parent.parent
PACKAGES = "embedding errors job metrics models profiler sharding train train.schedules workload"
PACKAGES += " serving sklearn"
EXTENDED = Hook, SparseOptimizer
MADE_BY_RECLOOM = "Plan", "Run", "ShardedModel"  # their constructors are not public
INTERNAL = "Metric.value", "Run.claim", "Run.process_group", "Schedule.stage"
INTERNAL += "Blend.combined", "Tracker.combined"
ATTRIBUTES = {  # of instances, which the docs name
    "EmbeddingCollection": "features operator",
    "Profiler": "traces",
    "Scorer": "classes columns labels",
    "ShardedModel": "module plan",
}


def sections():
    return {"data": SECTIONS["data"], "labels.NAME": Label, "columns.NAME": Column} | SECTIONS


def _table(titles, rows):
    lines = (titles, ["---"] * len(titles), *rows)
    return ["| " + " | ".join(x.replace("|", "\\|") for x in cells) + " |" for cells in lines]


def _models():
    def row(spec):
        name = f"`{spec.name}`" + ", the default" * (spec.name == DEFAULT_MODEL)
        return name, f"`{spec.class_name}`", spec.summary, spec.paper

    return _table(["`--model`", "Class", "Adds", "Paper"], map(row, MODELS.values()))


def _retrievers():
    return _table(["`--model`", "Is"], ((f"`{x.name}`", x.summary) for x in RETRIEVERS.values()))


def _roles():
    rows = ((f"`{x.name}`", x.inferred_for, x.becomes) for x in ROLES.values())
    return _table(["Role", "Inferred for", "Becomes"], rows)


def _tasks():
    rows = (
        (f"`{x.name}`", x.inferred_for, x.trained_by, ", ".join(f"`{m}`" for m in x.metrics))
        for x in TASKS.values()
    )
    return _table(["Kind", "Inferred for", "Loss", "Metrics"], rows)


def page_with_lists(name):
    """The page, with a fresh table below each comment that names a catalog."""
    tables = {"models": _models, "roles": _roles, "tasks": _tasks, "retrievers": _retrievers}

    def filled(match):
        return "\n".join([match[1], "", *tables[match[2]](), ""])

    pattern = r"(<!-- make generated writes the (\w+) below\. -->)\n\n(?:\|.*\n)*"
    return re.sub(pattern, filled, (ROOT / name).read_text("utf-8"))


def settings_page():
    lines = [
        "# Settings",
        "",
        "Each key goes in a [config or after `--set`](commands.md#settings). `make generated` "
        "writes this page.",
    ]
    for title, section in sections().items():
        fields, rows = section.model_fields, []
        for key in sorted(fields, key=lambda key: key not in ("role", "kind")):
            default = "inferred" if key in ("role", "kind") else f"`{_toml(fields[key].default)}`"
            rows.append((f"`{key}`", default, fields[key].description))
        lines += ["", f"## [{title}]", "", *_table(["Key", "Default", "Meaning"], rows)]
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
    lines += ["job.Scorer.validation_metrics", "RECLOOM_TOKEN"]
    lines += [f"HTTP {route.path}" for route in application(Mock(), "", 1, 1).routes]
    lines += [f"train.Run.last_batch.{name}" for name in LastBatch._fields]
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            lines += [f"recloom {name} {x}" for x in (parameter.opts[0], *parameter.secondary_opts)]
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
        if (
            not name.startswith("_")
            and not name.endswith("_request")
            and f"{value.__name__}.{name}" not in INTERNAL
        ):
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


def grown_surface():
    """The list keeps every line that it has had, and gains the new ones at its end."""
    listed = (ROOT / "tests/compatibility/surface.txt").read_text("utf-8").splitlines()
    return "\n".join(dict.fromkeys([*listed, *surface().splitlines()])) + "\n"


FILES = {
    **{
        name: partial(page_with_lists, name)
        for name in ("docs/data.md", "docs/labels.md", "docs/models.md", "docs/retrieval.md")
    },
    "docs/settings.md": settings_page,
    "docs/speed.svg": chart,
    "tests/compatibility/surface.txt": grown_surface,
}

if __name__ == "__main__":
    for name, make in FILES.items():
        (ROOT / name).write_text(make(), "utf-8")
