"""The settings of a job that goes on from a run: by resuming it, or by starting from its model."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from recloom.data.settings import COLUMN_KEYS, LABEL_KEYS
from recloom.errors import UserError
from recloom.job.config import Config
from recloom.job.config_reader import read_config
from recloom.job.run_files import CONFIG, MANIFEST, damaged_error, read_manifest

# Each stands for itself and for all the keys under it.
_FREE_ON_RESUME = (
    *("data.train", "data.valid"),  # the files may move; their contents are compared
    *("training.epochs", "training.patience", "metrics.mode", "sharding", "run"),
)
# Turned on later, it could not describe a best model from before.
_FIXED_ALL_THE_SAME = ("run.predictions",)
_FIXED_BY_WEIGHTS = ("data.labels", "data.bins", "labels", "columns", "model")
_NOT_IN_WEIGHTS = ("model.dropout", "model.init_scale")


def job_config(
    out: Path,
    resume: bool,
    path: Path | None,
    assignments: Sequence[str],
    flags: Mapping[str, Any],
) -> Config:
    """What the user gave, over the settings of the run that the job goes on from, if any."""
    if resume and (out / MANIFEST).exists():
        return read_config(path, assignments, flags, stored_config(out).model_dump())
    config = read_config(path, assignments, flags)
    if not config.training.init_from:
        return config
    earlier = stored_config(Path(config.training.init_from))
    base = earlier.model_dump(exclude={"data": {"train", "valid"}, "run": True})
    base["columns"] = {name: c for name, c in base["columns"].items() if c["role"] != "ignored"}
    if config.data.valid:
        del base["data"]["split_by"]
    return read_config(path, assignments, flags, base)


def stored_config(folder: Path) -> Config:
    read_manifest(folder)
    return read_config(folder / CONFIG)


def check_resumable(folder: Path, config: Config, digests: Mapping[str, dict[str, str]]) -> None:
    fix = "Restore that, or start a new run from this one's model with --init-from."
    stored, saved = stored_config(folder), read_manifest(folder)["data"]
    for part, title in (("train", "training"), ("valid", "validation")):
        if not isinstance(then := saved.get(part), dict):
            raise damaged_error(folder, f"{MANIFEST} does not list the files")
        if len(now := digests[part]) != len(then):
            raise UserError(
                f"Cannot resume {folder}: the {title} files were {list(then)}, not "
                f"{list(now)}. {fix}"
            )
        for (file, digest), (old, old_digest) in zip(now.items(), then.items(), strict=True):
            if digest != old_digest:
                how = "has changed" if file == old else f"is not the same data as {old}"
                raise UserError(f"Cannot resume {folder}: the {title} file {file} {how}. {fix}")
    changes = [
        text
        for key, text in _changes(stored, config)
        if not _under(key, _FREE_ON_RESUME) or _under(key, _FIXED_ALL_THE_SAME)
    ]
    if changes:
        raise UserError(f"Cannot resume {folder}: {'; '.join(changes)}. {fix}")


def check_fits(folder: Path, earlier: Config, config: Config) -> None:
    """Whether this config's model can take the earlier run's weights."""
    changes = [
        text
        for key, text in _changes(earlier, config)
        if _under(key, _FIXED_BY_WEIGHTS)
        and not _under(key, _NOT_IN_WEIGHTS)
        and len(key) < 3  # how a column is written may change
    ]
    if changes:
        raise UserError(
            f"The weights of {folder} do not fit this model: {'; '.join(changes)}. Leave that as "
            "it was, or drop --init-from."
        )


def _changes(old: Config, new: Config) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each setting that differs, and a few words on it."""
    before, after = _flat(old), _flat(new)
    for key in {**before, **after}:
        then, now = (values.get(key, "ignored") for values in (before, after))  # an absent column
        if then != now and (len(key) < 3 or (key in before and key in after)):
            yield key, f"{'.'.join(key)} was {then!r} and is now {now!r}"


def _flat(config: Config) -> dict[tuple[str, ...], Any]:
    sections = config.model_dump(exclude={"version", "labels", "columns"})
    flat: dict[tuple[str, ...], Any] = {
        (title, key): value for title, section in sections.items() for key, value in section.items()
    }
    for name, column in config.columns.items():
        flat["columns", name] = column.role
        if column.role in ("id", "list"):
            flat["columns", name] += f", in the table of {column.table}" * bool(column.table)
            flat["columns", name] += f", in {column.buckets} buckets" * bool(column.buckets)
        if column.role != "ignored":
            flat |= {("columns", name, key): getattr(column, key) for key in COLUMN_KEYS}
    for name, label in config.labels.items():
        flat["labels", name] = label.kind
        flat |= {("labels", name, key): getattr(label, key) for key in LABEL_KEYS}
    return flat


def _under(key: tuple[str, ...], names: Sequence[str]) -> bool:
    return key[0] in names or ".".join(key[:2]) in names
