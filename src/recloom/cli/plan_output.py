"""What `recloom plan` prints."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from recloom._io.units import bytes_text
from recloom.cli import output


def show_plan(plan: Mapping[str, Any]) -> None:
    tables = output.figures("Table", "Rows", "Dim")
    tables.add_column("Placement")
    tables.add_column("Ranks")
    for table in plan["tables"]:
        name, shape = output.printable(table["name"]), (f"{table['rows']:,}", str(table["dim"]))
        tables.add_row(name, *shape, table["placement"], _spans(table["ranks"]))
    ranks = output.figures("Rank", "Shards", "Memory", "Lookups a step", "Traffic a step")
    for number, rank in enumerate(plan["ranks"]):
        memory, traffic = (bytes_text(rank[key]) for key in ("memory_bytes", "traffic_bytes"))
        ranks.add_row(str(number), str(rank["shards"]), memory, f"{rank['lookups']:,.0f}", traffic)
    terminal = output.console(stderr=False)
    terminal.print(tables, "", ranks, "")
    terminal.print(
        "Memory is that of tables and their optimizer's state. Traffic is sent plus received, "
        "without the dense layers'."
    )


def _spans(ranks: Sequence[int]) -> str:
    """As in "0-3, 7"."""
    runs = itertools.groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0])
    spans = ([rank for _, rank in run] for _, run in runs)
    return ", ".join(str(x[0]) if len(x) == 1 else f"{x[0]}-{x[-1]}" for x in spans)
