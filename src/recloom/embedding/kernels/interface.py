"""What the operator and the optimizers hand to a set of kernels."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch

from recloom.embedding.kernels.rules import Rule, Setting
from recloom.embedding.layout import Features, Layout, Records

# Stands in `Lookups.rows` for a bad id. Read as unsigned, it is past the end of every table.
SKIPPED = -1

# The dtype of a float table, or the bits per value of a quantized one.
Format = torch.dtype | int
# A quantized row is a float16 scale, a float16 bias, then the codes.
QUANTIZED_HEADER_BYTES = 4


def quantized_row_bytes(dim: int, bits: int) -> int:
    return QUANTIZED_HEADER_BYTES + (dim * bits + 7) // 8


class Lookups(NamedTuple):
    """One call's checked input. It shares no memory with the caller, so kernels can trust it."""

    layout: Layout
    rows: torch.Tensor  # int32, holding unsigned row numbers
    offsets: torch.Tensor  # int32
    weights: torch.Tensor | None  # float32, one per id
    skipped: int


class Gradient(NamedTuple):
    """All that backward keeps of a call."""

    lookups: Lookups
    # Each feature's output gradient, contiguous from its `block`, divided by the bag's length
    # where the pooling is a mean.
    blocks: torch.Tensor


class TableUpdate(NamedTuple):
    """One table's part in an optimizer step."""

    table: int
    weight: torch.Tensor
    state: Mapping[str, torch.Tensor]  # float32, `[rows]` or `[rows, dim]`
    settings: Mapping[str, Setting]
    seed: int | None  # 32 bits for stochastic rounding; None rounds to nearest


class Kernels(Protocol):
    """Callers have checked every shape, dtype and device; kernels check ids and offsets."""

    def check_offsets(self, offsets: torch.Tensor, ids: int) -> torch.Tensor | None:
        """An int32 copy, or None unless the offsets rise from 0 to `ids`."""

    def check_ids(
        self, indices: torch.Tensor, offsets: torch.Tensor, layout: Layout
    ) -> tuple[torch.Tensor, int]:
        """The ids as `Lookups.rows`, and how many are SKIPPED."""

    def forward(
        self, lookups: Lookups, tables: Sequence[torch.Tensor], formats: tuple[Format, ...]
    ) -> torch.Tensor:
        """The float32 output."""

    def keep_gradient(self, lookups: Lookups, output_gradient: torch.Tensor) -> Gradient: ...

    def weights_gradient(self, gradient: Gradient, tables: Sequence[torch.Tensor]) -> torch.Tensor:
        """The gradient of the per-sample weights."""

    def update(
        self,
        features: Features,
        gradients: Sequence[Gradient],
        rule: Rule,
        updates: Sequence[TableUpdate],
    ) -> None:
        """Sum the gradients by row, and apply the rule once to each row that was looked up."""


def id_ranges(records: Records, offsets: torch.Tensor) -> tuple[list[int], list[int]]:
    """Where each feature's ids begin and end."""
    first = records["first_bag"]
    return offsets[first.copy()].tolist(), offsets[first + records["bags"]].tolist()
