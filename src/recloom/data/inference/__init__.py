"""Giving each column a role and each label a kind, from a sample of all the training files."""

from collections.abc import Mapping, Sequence

from pydantic import BaseModel

from recloom.data.cells.text import is_missing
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
    # Given only `table` or `buckets`, a column may hold ids or lists of them.
    unsure = [name for name, column in columns.items() if "role" not in column.model_fields_set]
    undivided = unsure + [
        name
        for name, column in columns.items()
        if column.role == "list" and "separator" not in column.model_fields_set
    ]
    for source in sources:
        source.require(unknown + undivided, "(another of the files has it)")
    kinds = {name: (label, CONFIGURED) for name, label in labels.items()}
    if unknown or undivided or kinds.keys() != set(settings.labels):
        owners = [name for name in names if name in guesses and guesses[name].column.role == "id"]
        sample = Sample(sources, settings, list(dict.fromkeys(unknown + undivided + owners)))
        guesses |= roles.of_sample(sample, unknown, settings.group)
        for name in undivided:
            text = sample.text[name]
            found = lists.of_text(text.filter(~is_missing(text)))
            listed = name not in unsure or name in sample.list_ids or found is not None
            separator = {"separator": lists.likeliest_separator(text)} if listed else {}
            update = {"role": "list" if listed else "id", **separator}
            guesses[name] = Guess(columns[name].model_copy(update=update), CONFIGURED)
        guesses |= lists.shared_tables(sample, guesses, unknown)
        kinds = {name: label_kinds.of(counts) for name, counts in sample.labels.items()} | kinds
    return Findings(
        columns={name: guesses[name].column for name in names},
        labels={name: kinds[name][0] for name in settings.labels},
        reasons={name: guesses[name].reason for name in names}
        | {name: kinds[name][1] for name in settings.labels},
    )
