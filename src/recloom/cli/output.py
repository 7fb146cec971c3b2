"""What the commands print: results to standard output, all else to standard error."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table

from recloom.job.run_files import METRIC_TITLES

if TYPE_CHECKING:
    from recloom.data.preparation import Prepared
    from recloom.job.inputs import Inputs


def console(*, stderr: bool) -> Console:
    # Column names are the user's text, never markup.
    terminal = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not terminal.is_terminal:
        terminal.width = 10_000
    return terminal


def printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def figures(first: str, *others: str) -> Table:
    """A table with a column of names, and then columns of numbers."""
    table = Table(first, box=None, pad_edge=False)
    for title in others:
        table.add_column(title, justify="right", no_wrap=True)
    return table


def note(text: str) -> None:
    console(stderr=True).print(text, soft_wrap=True)


@contextmanager
def working(text: str, *, shown: bool = True) -> Iterator[Callable[[], None]]:
    """Show a spinner on a terminal, until the block ends or calls what it is given."""
    terminal = console(stderr=True)
    if shown and terminal.is_terminal:
        with terminal.status(text) as status:
            yield status.stop
    else:
        yield lambda: None


def show_columns(inputs: "Inputs") -> None:
    table = Table("Column", "Role", "Why", box=None, pad_edge=False)
    for label in inputs.config.data.labels:
        table.add_row(printable(label), "label", "")
    for name, guess in inputs.guesses.items():
        table.add_row(printable(name), guess.column.role, guess.reason)
    console(stderr=True).print(table)
    note("To change a role: --set columns.NAME=id (or number, list, ignored)\n")


def show_data(data: "Prepared", stop_spinner: Callable[[], None]) -> None:
    stop_spinner()
    tables = data.encoder.table_rows
    note(
        f"{len(data.train):,} training and {len(data.valid):,} validation rows; "
        f"{sum(tables.values()):,} embedding rows in {len(tables)} tables."
    )
    if data.unlabelled:
        note(f"Left out {data.unlabelled:,} rows that have no label.")


def show_unfamiliar(shares: Mapping[str, float]) -> None:
    for name, share in shares.items():
        note(
            f"Warning: {share:.0%} of the ids in column {name!r} are unknown to the model. "
            "Check that they are written as they were in training."
        )


def show_metrics(labels: Sequence[str], metrics: Mapping[str, float]) -> None:
    """A row for each label. Further metrics go below, where any number of them fits."""
    table = Table("Label", box=None, pad_edge=False)
    for title in METRIC_TITLES.values():
        table.add_column(title, justify="right")
    rest = {key: value for key, value in metrics.items() if key not in ("rows", "loss")}
    for label in labels:
        values = (rest.pop(f"{label}/{metric}") for metric in METRIC_TITLES)
        table.add_row(printable(label), *map(_number, values))
    terminal = console(stderr=False)
    terminal.print(table)
    for key, value in rest.items():
        terminal.print(f"{printable(key)}: {_number(value)}", soft_wrap=True)


def _number(value: float) -> str:
    return "undefined" if math.isnan(value) else f"{value:.4f}" if value < 1e4 else f"{value:,.0f}"
