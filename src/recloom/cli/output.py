"""What the commands print: results to standard output, all else to standard error."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from recloom.job.scoring.files import FileScorer
    from recloom.tasks.base import Task


def console(*, stderr: bool) -> Console:
    # Column names are the user's text, never markup.
    terminal = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not terminal.is_terminal:
        terminal.width = 10_000
    return terminal


def printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def figures(first: str, *others: str) -> Table:
    """Make a table with a column of names, and then columns of numbers."""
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


def show_scored(scorer: "FileScorer", rates: bool) -> None:
    preprocessor = scorer.saved.preprocessor
    for key, share in preprocessor.unmatched():
        note(f"{share:.1%} of the rows have no match for {key!r} in the side table.")
    if scorer.skipped.rows:
        note(scorer.skipped.summary())
    if rates and (unseen := preprocessor.unseen()):
        shares = (f"{printable(name)} {share:.1%}" for name, share in unseen.items())
        note(f"Unseen ids: {', '.join(shares)}.")
    for name, share in preprocessor.unfamiliar(scorer.saved.stored.manifest.unseen).items():
        note(
            f"Warning: {share:.0%} of the ids in column {name!r} are unknown to the model, far "
            "more than in validation. They may be new. If not, check that they are written "
            "as they were in training."
        )


def show_metrics(
    tasks: Sequence["Task[Any]"],
    metrics: Mapping[str, float],
    constant: Mapping[str, float | None] | None = None,
) -> None:
    """Print a row for each label. Further metrics go below, where any number of them fits.

    `constant` has the same metrics of a model that always gives the training rows' mean.
    """
    from recloom.tasks.catalog import by_kind

    terminal, trivial = console(stderr=False), constant or {}
    rest = {key: value for key, value in metrics.items() if key not in ("rows", "loss")}
    for kind, labels in by_kind(tasks).items():
        table = figures("Label", *kind.metrics.values())
        for name in labels:
            keys = [f"{name}/{metric}" for metric in kind.metrics]
            table.add_row(printable(name), *(number(rest.pop(key)) for key in keys))
            if trivial:
                table.add_row("  a constant", *(number(trivial[key]) for key in keys))
        terminal.print(table)
    for key, value in rest.items():
        beside = f" (a constant: {number(trivial[key])})" if key in trivial else ""
        terminal.print(f"{printable(key)}: {number(value)}{beside}", soft_wrap=True)


def show_retrieval(results: Mapping[str, Mapping[str, float]]) -> None:
    table = figures("Model", *next(iter(results.values())))
    for name, metrics in results.items():
        table.add_row(name, *map(number, metrics.values()))
    console(stderr=False).print(table)


def number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "undefined"
    return f"{value:.4f}" if value < 1e4 else f"{value:,.0f}"
