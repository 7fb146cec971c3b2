"""What the commands print: results to standard output, all else to standard error."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table

from recloom._io.units import count_text
from recloom.errors import UserError
from recloom.job.results import Figures, Remark, Summary, for_json, printable

if TYPE_CHECKING:
    from recloom.job.report.findings import Finding


def console(*, stderr: bool) -> Console:
    # Column names are the user's text, never markup.
    terminal = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not terminal.is_terminal:
        terminal.width = 10_000
    return terminal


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


def show(summary: Summary) -> None:
    terminal = console(stderr=False)
    for part in summary:
        if isinstance(part, Remark):
            note(part.text)
        elif isinstance(part, Figures):
            table = figures(*part.titles)
            for row in part.rows:
                table.add_row(*row)
            terminal.print(table)
        else:
            terminal.print(part, soft_wrap=True)


def show_remarks(remarks: Iterable[str]) -> None:
    for remark in remarks:
        note(remark)


def show_escaped(cells: int) -> None:
    if cells:
        note(
            f"Escaped {count_text(cells, 'cell')} that a spreadsheet would run, "
            "with an apostrophe in front. For exact text, write Parquet or pass "
            "--no-escape-formulas."
        )


def show_json(results: Any) -> None:
    print(json.dumps(for_json(results)))


def show_finding(finding: "Finding") -> None:
    terminal = console(stderr=False)
    terminal.print(f"\n{printable(finding.title)}. {finding.text}", soft_wrap=True)
    if finding.rows:
        table = figures(*map(printable, finding.titles))
        for row in finding.rows:
            table.add_row(*map(printable, row))
        terminal.print(table)


def check_page(path: Path | None) -> None:
    if path is not None and (path.suffix != ".html" or not path.absolute().parent.is_dir()):
        raise UserError(f"--report must end in .html, in a folder that exists; got {path}.")


def write_page(path: Path, title: str, parts: Iterable[str]) -> None:
    from recloom._io.files import write_text
    from recloom.job.report import html

    write_text(path, html.page(title, parts))
    note(f"Wrote {path}.")
