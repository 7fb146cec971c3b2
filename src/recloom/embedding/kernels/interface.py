"""What the operator and the optimizers hand to a set of kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from recloom.embedding.kernels.faults import FaultLog
from recloom.embedding.kernels.layout import Features, Layout, Records
from recloom.embedding.kernels.rules import Rule, Setting
from recloom.embedding.store.base import Store

# Stands in `Lookups.rows` for a bad id. Read as unsigned, it is past the end of every table.
SKIPPED = -1

# The dtype of a float table, or the bits per value of a quantized one.
Format = torch.dtype | int
# A quantized row is a float16 scale, a float16 bias, then the codes.
QUANTIZED_HEADER_BYTES = 4


def quantized_row_bytes(dim: int, bits: int) -> int:
    return QUANTIZED_HEADER_BYTES + (dim * bits + 7) // 8


class Deferred(NamedTuple):
    """What a GPU knows of a call, and the host does not."""

    fault_log: FaultLog
    status: torch.Tensor
    divisors: torch.Tensor | None  # by bag, of those that take a mean, once forward has run


class Lookups(NamedTuple):
    """One call's checked input. It shares no memory with the caller, so kernels can trust it."""

    layout: Layout
    rows: torch.Tensor  # int32, holding unsigned row numbers
    offsets: torch.Tensor  # int32
    weights: torch.Tensor | None  # float32, one per id
    skipped: int  # of the bad ids, those that the host has seen
    deferred: Deferred | None = None


class Gradient(NamedTuple):
    """All that backward keeps of a call."""

    lookups: Lookups
    values: torch.Tensor  # the output's gradient: float32 and contiguous


@dataclass(frozen=True, eq=False)
class Tables:
    """An operator's checked tables. It is reused for as long as their memory stays the same."""

    features: Features
    parameters: Sequence[torch.Tensor]
    weights: Sequence[torch.Tensor]  # detached, so that giving a parameter new data frees nothing
    formats: Sequence[Format]
    stores: Sequence[Store]
    cache: dict[object, Any] = field(default_factory=dict)  # for what kernels derive from these

    def read(self, number: int, rows: torch.Tensor) -> torch.Tensor:
        """Return some rows of a table, as they are stored."""
        return self.stores[number].read(self.weights[number], rows)

    def update(self, number: int, rows: torch.Tensor, values: torch.Tensor) -> None:
        """Give some distinct rows of a table new values."""
        self.stores[number].update(self.weights[number], rows, values)


@dataclass(frozen=True, eq=False)
class Targets:
    """Some of an operator's tables, with their optimizer state. Reused like `Tables`."""

    tables: Tables
    numbers: Sequence[int]
    states: Sequence[Mapping[str, torch.Tensor]]  # float32, `[rows]` or `[rows, dim]`
    cache: dict[object, Any] = field(default_factory=dict)


class Kernels(Protocol):
    """Callers have checked every shape, dtype and device; kernels check ids and offsets."""

    def check(
        self, indices: torch.Tensor, offsets: torch.Tensor, layout: Layout, fault_log: FaultLog
    ) -> Lookups | None:
        """Return the call without its weights, or None if the offsets are bad.

        Kernels that would have to wait for their findings write them to `fault_log` instead.
        """

    def forward(self, lookups: Lookups, tables: Tables) -> torch.Tensor:
        """Return the float32 output."""

    def weights_gradient(self, gradient: Gradient, tables: Tables) -> torch.Tensor:
        """Return the gradient of the per-sample weights."""

    def update(
        self,
        gradients: Sequence[Gradient],
        targets: Targets,
        rule: Rule,
        settings: Mapping[str, Setting],
        seed: int | None,
    ) -> None:
        """Sum the gradients by row, and apply the rule once to each row that was looked up.

        `seed` is 32 bits for rounding 16-bit tables stochastically; None rounds to nearest.
        """


def id_ranges(records: Records, offsets: torch.Tensor) -> tuple[list[int], list[int]]:
    """Find where each feature's ids begin and end."""
    first = records["first_bag"]
    return offsets[first.copy()].tolist(), offsets[first + records["bags"]].tolist()
