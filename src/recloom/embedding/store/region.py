"""Parts of a table."""

import math
from typing import NamedTuple

import torch

from recloom.embedding.store.table import Table


class Region(NamedTuple):
    """Evenly spaced rows, and neighbouring columns.

    A tensor that holds a region is `[rows, columns]`, or `[rows]` with one number for each row.
    """

    rows: range
    columns: range

    @classmethod
    def whole(cls, table: Table) -> "Region":
        return cls(range(table.rows), range(table.dim))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    def overlap(self, other: "Region") -> "Region":
        sparse, dense = sorted((self.rows, other.rows), key=lambda rows: -rows.step)
        later = sparse[len(range(sparse.start, dense.start, sparse.step)) :]
        stop = min(sparse.stop, dense.stop)
        first = next((row for row in later[: dense.step] if row in dense), stop)
        left, right = zip(
            *((each.columns.start, each.columns.stop) for each in (self, other)), strict=True
        )
        return Region(
            range(first, stop, math.lcm(sparse.step, dense.step)), range(max(left), min(right))
        )

    def view(self, values: torch.Tensor, part: "Region") -> torch.Tensor:
        """Where `part`, which lies within this region, is in a tensor that holds this region."""
        if 0 in part.shape:
            return values.new_empty(part.shape[: values.dim()])
        first, step = self.rows.index(part.rows[0]), part.rows.step // self.rows.step
        rows, left = values[first::step][: len(part.rows)], part.columns.start - self.columns.start
        return rows if values.dim() == 1 else rows[:, left : left + len(part.columns)]

    def fill(self, values: torch.Tensor, source: "Region", given: torch.Tensor) -> None:
        """Copy what the two regions share from `given`, which holds `source`, to `values`."""
        shared = self.overlap(source)
        self.view(values.detach(), shared).copy_(source.view(given.detach(), shared))
