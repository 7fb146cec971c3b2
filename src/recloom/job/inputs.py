"""Opening a job's files, and completing its config from what they hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from recloom.data.inference import infer_columns
from recloom.data.roles import Guess
from recloom.data.settings import Column
from recloom.data.source import Source
from recloom.errors import UserError
from recloom.job.config import Config


@dataclass(frozen=True)
class Inputs:
    config: Config  # with every column's role, and absolute paths
    guesses: dict[str, Guess]
    train: list[Source]
    valid: list[Source]

    @property
    def reasons(self) -> dict[str, str]:
        return {name: guess.reason for name, guess in self.guesses.items()}


def open_inputs(config: Config) -> Inputs:
    data = config.data
    if not data.train:
        raise UserError("No training file. Name one, or set data.train in --config.")
    if not data.labels:
        raise UserError("No label. Name the column to predict with --label.")
    if both := [label for label in data.labels if label in config.columns]:
        raise UserError(
            f"{both[0]!r} is a label, so it cannot be an input. Remove it from [columns]."
        )
    train, valid = (
        [Source(Path(file), data, data.labels) for file in files]
        for files in (data.train, data.valid)
    )
    for source in train + valid:
        source.require(data.labels, "to use as a label")
        check_same_shape(source, train[0].columns, train[0].headerless)
    for name in config.columns:
        if not any(name in source.columns for source in train):
            train[0].require([name], "to configure")

    guesses = infer_columns(train, data.labels, config.columns)
    if earlier := config.training.init_from:
        for name in guesses.keys() - config.columns.keys():
            guesses[name] = Guess(Column(role="ignored"), "the earlier model does not read it")
        training = config.training.model_copy(update={"init_from": str(Path(earlier).absolute())})
        config = config.model_copy(update={"training": training})
        guesses = {name: guesses[name] for name in (*config.columns, *guesses)}  # the model's order
    columns = {name: guess.column for name, guess in guesses.items()}
    used = [name for name, column in columns.items() if column.role != "ignored"]
    for source in train + valid:
        source.require(used, "to use as an input")
    paths = {"train": _absolute(train), "valid": _absolute(valid)}
    config = config.model_copy(update={"columns": columns, "data": data.model_copy(update=paths)})
    return Inputs(config, guesses, train, valid)


def check_same_shape(source: Source, columns: Sequence[str], headerless: bool) -> None:
    """Numbered columns mean the same in two files only if there are equally many."""
    if source.headerless and headerless and len(source.columns) != len(columns):
        raise UserError(
            f"{source.path} has no header and {len(source.columns)} columns, but the training "
            f"data has {len(columns)}. Give it the same columns, or a header that numbers its "
            "own as in training: c1, c2, ..."
        )


def _absolute(sources: list[Source]) -> list[str]:
    return [str(source.path.absolute()) for source in sources]
