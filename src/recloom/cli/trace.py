"""`recloom trace`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from recloom._io.units import count_text
from recloom.cli import output
from recloom.cli.arguments import (
    AsJson,
)
from recloom.cli.output import console, figures
from recloom.job.results import printable

_NAME_WIDTH = 70
_MOST_UNFINISHED = 20


def trace(
    files: Annotated[
        list[Path], Argument(metavar="FILE...", help="Kineto traces, folders of them, or a RUN.")
    ],
    as_json: AsJson = False,
) -> None:
    """Say where the time went in a profiler's traces."""
    from recloom.artifact.run_folder import traces_of
    from recloom.profiler import summarize

    with output.working("Reading"):
        summary = summarize(map(traces_of, files))
    if as_json:
        print(json.dumps(summary))
    else:
        _show_trace(summary)


def _show_trace(summary: Mapping[str, Any]) -> None:
    out, ranks = console(stderr=False), summary["ranks"]
    over = f", averaged over {len(ranks)} ranks" if len(ranks) > 1 else ""
    if steps := summary["steps"]:
        out.print(f"{count_text(steps, 'step')}, {summary['step_ms']:,.2f} ms a step{over}:")
    else:
        out.print(f"No steps are marked. The capture took {summary['step_ms']:,.2f} ms{over}:")
    table = figures("Part", "ms", "Share")
    for key, time in summary["parts_ms"].items():
        share = time / summary["step_ms"] if summary["step_ms"] else 0
        table.add_row(key.replace("_", " ").capitalize(), f"{time:,.2f}", f"{share:.1%}")
    out.print(table)

    table = figures("Top spans by self time", "Kind", "Calls", "Total ms")
    for span in summary["top_spans"]:
        table.add_row(
            _short(span["name"]), span["kind"], f"{span['calls']:,}", f"{span['self_ms']:,.2f}"
        )
    out.print("", table)

    if len(ranks) > 1:
        table = figures("Rank", "Steps", "Step ms", "Communication ms")
        for rank in ranks:
            times = (f"{x:,.2f}" for x in (rank["step_ms"], rank["parts_ms"]["communication"]))
            table.add_row(str(rank["rank"]), str(rank["steps"]), *times)
        out.print("", table)
        out.print(f"The slowest rank is {summary['slowest_rank']}, by time outside communication.")

    unfinished = summary["unfinished"]
    out.print("\nUnfinished spans:" + ("" if unfinished else " none"))
    for span in unfinished[:_MOST_UNFINISHED]:
        out.print(
            f"  {_short(span['name'])} (rank {span['rank']}, {span['count']:,} in all captures)"
        )
    if len(unfinished) > _MOST_UNFINISHED:
        out.print(f"  and {len(unfinished) - _MOST_UNFINISHED:,} more names, which --json lists")
    for caveat in summary["caveats"]:
        out.print(caveat, soft_wrap=True)
    out.print(f"\n{summary['bottleneck']}", soft_wrap=True)


def _short(name: str) -> str:
    name = printable(name)
    return name if len(name) <= _NAME_WIDTH else f"{name[: _NAME_WIDTH - 3]}..."
