"""Giving each column a role and each label a kind, from a sample of all the training files."""

from collections.abc import Mapping, Sequence

from pydantic import BaseModel

from recloom.data.inference import labels as label_kinds
from recloom.data.inference import lists, roles
from recloom.data.inference.guess import Guess, guess
from recloom.data.inference.sample import Sample
from recloom.data.settings import Column, DataSettings, Label
from recloom.data.source import Source

CONFIGURED = "as configured"


class Findings(BaseModel):
    columns: dict[str, Column]  # all but the labels and the weight, in the files' order
    labels: dict[str, Label]
    reasons: dict[str, str]  # for both


def infer(
    sources: Sequence[Source],
    settings: DataSettings,
    columns: Mapping[str, Column],
    labels: Mapping[str, Label],
) -> Findings:
    """What `columns` and `labels` state is taken as it is."""
    outputs = {*settings.labels, settings.weight}
    names = list(dict.fromkeys(n for source in sources for n in source.columns if n not in outputs))
    guesses = {
        name: guess("ignored", "a data frame's index")
        for source in sources
        for name in source.index_columns
    }
    guesses |= {
        c.table: guess("id", f"{n} shares its table") for n, c in columns.items() if c.table
    }
    guesses |= {name: Guess(column, CONFIGURED) for name, column in columns.items()}
    unknown = [name for name in names if name not in guesses]
    partial = [name for name, column in columns.items() if lists.is_partial(column)]
    for source in sources:
        source.require(unknown + partial, "(another of the files has it)")
    kinds = {name: (label, CONFIGURED) for name, label in labels.items()}
    if unknown or partial or kinds.keys() != set(settings.labels):
        owners = [name for name in names if name in guesses and guesses[name].column.role == "id"]
        sample = Sample(sources, settings, list(dict.fromkeys(unknown + partial + owners)))
        guesses |= roles.of_sample(sample, unknown, settings.group)
        for name in partial:
            guesses[name] = Guess(lists.completed(columns[name], sample, name), CONFIGURED)
        guesses |= lists.shared_tables(sample, guesses, unknown)
        kinds = {name: label_kinds.of(counts) for name, counts in sample.labels.items()} | kinds
    return Findings(
        columns={name: guesses[name].column for name in names},
        labels={name: kinds[name][0] for name in settings.labels},
        reasons={name: guesses[name].reason for name in names}
        | {name: kinds[name][1] for name in settings.labels},
    )
