"""What an embedding table is."""

import math
import os
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

import torch

from recloom.errors import is_whole_number

Pooling = Literal["sum", "mean", "none"]

POOLINGS: tuple[Pooling, ...] = get_args(Pooling)
TABLE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# The kernels sort 32-bit row numbers, and keep the largest to mark a skipped id.
MAX_ROWS = 2**32 - 1


@dataclass(frozen=True)
class Table:
    """One embedding table.

    Args:
        name: Names the table in errors, per-table settings and `state_dict` keys.
        rows: Valid ids are 0 to `rows - 1`.
        dim: The width of a row.
        pooling: How a bag's rows combine. `"none"` gives one output row per id.
        dtype: How rows are stored. Arithmetic is always float32.
        init_scale: Rows start uniform in ±`init_scale`; the default is `rows ** -0.5`.
        path: Keep the table in this memory-mapped file, which is opened if it exists.
    """

    name: str
    rows: int
    dim: int
    pooling: Pooling = "sum"
    _: KW_ONLY
    dtype: torch.dtype = torch.float32
    init_scale: float | None = None
    path: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name or "." in self.name:
            raise ValueError(
                f"A table's name must be non-empty text without a dot, since it becomes part of "
                f"a state_dict key; got {self.name!r}."
            )
        for field in ("rows", "dim"):
            value = getattr(self, field)
            if not is_whole_number(value, 1):
                raise self._invalid(field, "a whole number of at least 1")
            object.__setattr__(self, field, int(value))
        if self.rows > MAX_ROWS:
            raise self._invalid("rows", f"at most {MAX_ROWS:,} (hash the ids or split the table)")
        if self.pooling not in POOLINGS:
            raise self._invalid("pooling", f"one of {POOLINGS}")
        if self.dtype not in TABLE_DTYPES:
            raise self._invalid("dtype", f"one of {TABLE_DTYPES}")
        if self.init_scale is not None and not 0 <= self.init_scale < math.inf:
            raise self._invalid("init_scale", "finite and at least 0")

    def _invalid(self, field: str, wanted: str) -> ValueError:
        return ValueError(
            f"Table {self.name!r}: {field} must be {wanted}, got {getattr(self, field)!r}."
        )
