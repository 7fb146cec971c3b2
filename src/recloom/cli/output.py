"""What the commands print: results to standard output, all else to standard error."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table

from recloom._io.units import bytes_text
from recloom.job.run_files import METRIC_TITLES

if TYPE_CHECKING:
    from recloom.job.bundle import Exported
    from recloom.job.config import Config
    from recloom.job.inputs import Inputs
    from recloom.job.scoring import FileScorer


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
    config = inputs.config
    for name in config.labels:
        table.add_row(printable(name), "label", printable(inputs.reasons[name]))
    if config.data.weight:
        table.add_row(printable(config.data.weight), "weight", "")
    for name, column in config.columns.items():
        table.add_row(printable(name), column.role, printable(inputs.reasons[name]))
    console(stderr=True).print(table)
    note("To change a role: --set columns.NAME=id (or number, time, list, ignored)\n")


def show_scored(scorer: "FileScorer", rates: bool) -> None:
    from recloom.job.notes import skipped_note

    if scorer.skipped.rows:
        note(skipped_note(scorer.skipped))
    if rates and (unseen := scorer.unseen()):
        shares = (f"{printable(name)} {share:.1%}" for name, share in unseen.items())
        note(f"Unseen ids: {', '.join(shares)}.")
    for name, share in scorer.unfamiliar().items():
        note(
            f"Warning: {share:.0%} of the ids in column {name!r} are unknown to the model. "
            "Check that they are written as they were in training."
        )


def show_metrics(config: "Config", metrics: Mapping[str, float]) -> None:
    """A row for each label. Further metrics go below, where any number of them fits."""
    terminal = console(stderr=False)
    rest = {key: value for key, value in metrics.items() if key not in ("rows", "loss")}
    for kind, titles in METRIC_TITLES.items():
        table = figures("Label", *titles.values())
        for name in config.data.labels:
            if config.labels[name].kind == kind:
                table.add_row(printable(name), *(_number(rest.pop(f"{name}/{x}")) for x in titles))
        if table.rows:
            terminal.print(table)
    for key, value in rest.items():
        terminal.print(f"{printable(key)}: {_number(value)}", soft_wrap=True)


def show_export(result: "Exported") -> None:
    print(f"On {result.rows:,} validation rows, scores differ by at most {result.difference:.2g}.")
    table = figures("", "Run", "Bundle")
    for name, values in result.metrics.items():
        table.add_row(printable(name), *map(_number, values))
    table.add_row("weights", bytes_text(result.run_bytes), bytes_text(result.bundle_bytes))
    console(stderr=False).print(table)
    if result.onnx_difference is not None:
        print(f"onnxruntime differs from the bundle by at most {result.onnx_difference:.2g}.")


def _number(value: float) -> str:
    return "undefined" if math.isnan(value) else f"{value:.4f}" if value < 1e4 else f"{value:,.0f}"
