"""Opening a job's files, and completing its config from what they hold."""

import contextlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from recloom.data import store
from recloom.data.inference import Findings, infer
from recloom.data.options import setting
from recloom.data.settings import Column
from recloom.data.source import Source, open_sources
from recloom.errors import UserError
from recloom.job.config import Config


@dataclass(frozen=True)
class Inputs:
    config: Config  # with every column's role and label's kind, and absolute paths
    reasons: dict[str, str]
    train: list[Source]
    valid: list[Source]
    digests: dict[str, dict[str, str]]  # of "train" and "valid", by path
    store: store.Store | None


def open_inputs(config: Config) -> Inputs:
    data = config.data
    _check_names(config)
    special = {"weight": data.weight, "group": data.group, "split_by": data.split_by}
    owners = [column.table for column in config.columns.values() if column.table]
    expected = [*data.labels, *config.columns, *filter(None, special.values()), *owners]
    train = open_sources(data.train, data, expected)
    valid = open_sources(data.valid, data, [*expected, *train[0].columns])
    for source in train + valid:
        source.require(data.labels, "to use as a label")
        for key, name in special.items():
            source.require([name] if name else [], f"for data.{key}")
        check_same_shape(source, train[0].columns, train[0].numbered)
    present = {name for source in train for name in source.columns}
    train[0].require(sorted({*config.columns, *config.labels, *owners} - present), "to configure")

    digests = {
        part: {str(source.path.absolute()): store.digest(source.path) for source in sources}
        for part, sources in (("train", train), ("valid", valid))
    }
    kept = _open_store(config)
    found = _findings(config, train, digests["train"], kept)
    columns, reasons = found.columns, found.reasons
    if earlier := config.training.init_from:
        for name in columns.keys() - config.columns.keys():
            columns[name], reasons[name] = (
                Column(role="ignored"),
                "the earlier model does not read it",
            )
        training = config.training.model_copy(update={"init_from": str(Path(earlier).absolute())})
        config = config.model_copy(update={"training": training})
        columns = {name: columns[name] for name in (*config.columns, *columns)}  # the model's order
    _check_sharing(columns)
    used = [name for name, column in columns.items() if column.role != "ignored"]
    for source in train + valid:
        source.require(used, "to use as an input")
    paths = {key: [str(Path(entry).absolute()) for entry in getattr(data, key)] for key in digests}
    completed = {"columns": columns, "labels": found.labels, "data": data.model_copy(update=paths)}
    return Inputs(config.model_copy(update=completed), reasons, train, valid, digests, kept)


def check_same_shape(source: Source, columns: Sequence[str], headerless: bool) -> None:
    """Numbered columns mean the same in two files only if there are equally many."""
    if source.numbered and headerless and len(source.columns) != len(columns):
        raise UserError(
            f"{source.path} has no header and {len(source.columns)} columns, but the training "
            f"data has {len(columns)}. Give it the same columns, or name its own as they were "
            """numbered in training, as in --set 'data.names=["c1", "c2", ...]'."""
        )


def origin(config: Config, sources: Sequence[Source], digests: Sequence[str]) -> object:
    """All that decides what reading these files gives."""
    files = [(source.path.name, source.file.partitions, source.columns) for source in sources]
    # Without the defaults, which count as "not given" when the roles are guessed.
    given = config.model_dump(include={"columns", "labels"}, exclude_unset=True)
    return files, list(digests), config.data.model_dump(exclude={"train", "valid"}), given


def _open_store(config: Config) -> store.Store | None:
    run = config.run
    try:
        folder = Path(run.cache_dir).expanduser() if run.cache_dir else store.usual_folder()
        return store.Store(folder, run.cache_gb * 1e9) if run.cache_gb else None
    except (OSError, RuntimeError) as error:
        if run.cache_dir:
            raise UserError(f"run.cache_dir cannot be used: {error}. Choose another.") from None
        return None


def _findings(
    config: Config, train: list[Source], digests: dict[str, str], kept: store.Store | None
) -> Findings:
    if kept is not None:
        entry = kept.entry("findings", origin(config, train, list(digests.values())))
        with contextlib.suppress(OSError, ValueError):
            return Findings.model_validate_json((entry / "findings.json").read_bytes())
    found = infer(train, config.data, config.columns, config.labels)
    if kept is not None:
        store.discard(entry)
        with contextlib.suppress(OSError), kept.adding(entry) as folder:
            (folder / "findings.json").write_text(found.model_dump_json(), "utf-8")
    return found


def _check_names(config: Config) -> None:
    data = config.data
    if not data.train:
        raise UserError("No training file. Name one, or set data.train in --config.")
    if not data.labels:
        raise UserError("No label. Name the column to predict with --label.")
    if data.valid and data.split_by:
        raise UserError("data.split_by holds out training rows, but --valid is given. Drop one.")
    for name in sorted(config.labels.keys() - set(data.labels)):
        warnings.warn(f"{name!r} is under [labels], but no --label names it.", stacklevel=1)
    outputs = dict.fromkeys(data.labels, "a label")
    if data.weight in outputs:
        raise UserError(f"{data.weight!r} is a label, so it cannot be data.weight. Name another.")
    outputs |= {data.weight: "the weight"} if data.weight else {}
    for name, what in outputs.items():
        if name in config.columns or any(name == c.table for c in config.columns.values()):
            raise UserError(
                f"{name!r} is {what}, so it cannot be an input. Remove it from [columns]."
            )
        if name in (data.group, data.split_by):
            raise UserError(f"{name!r} is {what}, so it cannot group or split rows. Name another.")


def _check_sharing(columns: dict[str, Column]) -> None:
    for name, column in columns.items():
        if column.role not in ("id", "list") or not column.table:
            continue
        owner = columns[column.table]
        if owner.role not in ("id", "list") or owner.table:
            raise UserError(
                f"{name!r} cannot share the table of {column.table!r}, which has none of its own. "
                f"Name a column of ids, or add {setting(name, '', 'table')}."
            )
        if column.buckets:
            raise UserError(
                f"{name!r} shares the table of {column.table!r}. Set the buckets on that column."
            )
