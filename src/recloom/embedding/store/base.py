"""The interface between a table's rows and everything that reads or changes them."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar

import torch

from recloom.embedding.store.region import Region
from recloom.embedding.store.table import Table

_SEEDED_ELEMENTS = 1 << 18
_UNALLOCATED = ContextVar("unallocated", default=False)


@contextlib.contextmanager
def unallocated() -> Iterator[None]:
    """Tables that are declared in the block go on the meta device, and all else where it would."""
    token = _UNALLOCATED.set(True)
    try:
        yield
    finally:
        _UNALLOCATED.reset(token)


def draw_seed() -> int:
    """Take a table's seed from PyTorch's generator, so that `torch.manual_seed` decides it."""
    return int(torch.randint(2**32, (), device="cpu"))


class Store(ABC):
    """A store decides where one table's rows and their optimizer state live.

    It makes the `weight` tensor, but the table's module owns that, because PyTorch replaces
    parameters when a model is moved or loaded. So each method is handed the current one.

    `read` and `update` define access to rows, and the reference kernels call them. The tuned
    kernels do the same by address, on a tensor that `check` has passed, so that a step makes no
    Python call for each table. A store must therefore have every row of a step in `weight`.

    Args:
        table: Gives the shape of `weight`.
        seed: Decides the initial values.
        part_of: For a shard, the whole table and the region of it that `weight` holds.
    """

    def __init__(
        self, table: Table, seed: int = 0, part_of: tuple[Table, Region] | None = None
    ) -> None:
        self.table, self.seed, self.part_of = table, seed, part_of
        self.whole, self.region = part_of or (table, Region.whole(table))

    def open(self) -> torch.Tensor:
        """Return the `[rows, dim]` tensor of the table's rows."""
        if _UNALLOCATED.get():
            return torch.empty(self.region.shape, dtype=self.table.dtype, device="meta")
        return self._allocate()

    @abstractmethod
    def _allocate(self) -> torch.Tensor:
        """Find room for the rows, and give them their stored or their initial values."""

    @abstractmethod
    def allocate_state(self, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
        """Return float32 zeros for an optimizer's state, which may be as large as the table."""

    @abstractmethod
    def check(self, weight: torch.Tensor) -> None:
        """Raise if a tensor that has replaced the opened one cannot hold this store's rows."""

    @abstractmethod
    def check_conversion(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Raise if the rows cannot follow `Module.to` or its kin, before any table is changed."""

    @abstractmethod
    def for_copy(self) -> "Store":
        """Return the store that a deep copy or a pickle of the table gets."""

    @abstractmethod
    def flush(self, weight: torch.Tensor, *, durable: bool = False) -> None:
        """Write back whatever is held elsewhere, so that the table is whole when it is saved.

        With `durable`, a store that outlives the process also waits for the disk.
        """

    def read(self, weight: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """Return a copy of these rows, as they are stored."""
        return weight.detach()[rows]

    def update(self, weight: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> None:
        """Give these rows, which must be distinct, new values. They are rounded to nearest."""
        weight.detach()[rows] = values.to(weight.device, weight.dtype)

    def reset_rows(
        self, weight: torch.Tensor, rows: torch.Tensor, states: Iterable[torch.Tensor] = ()
    ) -> None:
        """Give these rows their initial values again, and zero them in each optimizer state."""
        rows = rows.long().cpu().unique()
        if len(rows) and not (rows[0] >= 0 and rows[-1] < len(weight)):
            raise IndexError(
                f"Table {self.table.name!r} has rows 0 to {len(weight) - 1}, so rows "
                f"{int(rows[0])} to {int(rows[-1])} cannot be reset."
            )
        held, columns = self.region
        in_whole, height = held.start + rows * held.step, self._block_height()
        numbers, counts = (in_whole // height).unique_consecutive(return_counts=True)
        own, places = (each.split(counts.tolist()) for each in (rows, in_whole % height))
        for index, block in enumerate(self._initial_blocks(numbers.tolist())):
            self.update(weight, own[index], block[places[index], columns.start : columns.stop])
        for state in states:
            state[rows] = 0

    def initialise(self, weight: torch.Tensor) -> None:
        """Give every row its initial values."""
        if weight.is_meta or not weight.numel():
            return
        height, columns = self._block_height(), range(self.whole.dim)
        starts = range(0, self.whole.rows, height)
        for start, block in zip(starts, self._initial_blocks(range(len(starts))), strict=True):
            self.region.fill(weight, Region(range(start, start + height), columns), block)

    def _block_height(self) -> int:
        return min(self.whole.rows, max(1, _SEEDED_ELEMENTS // self.whole.dim))

    def _initial_blocks(self, numbers: Iterable[int]) -> Iterator[torch.Tensor]:
        """Draw these blocks of the whole table's rows, one after another into the same tensor.

        Each block has its own seed and is drawn as float32 on the CPU, so a value is the same in
        every shard, in every dtype and on every device.
        """
        table, generator = self.whole, torch.Generator()
        scale = table.rows**-0.5 if table.init_scale is None else table.init_scale
        block = torch.empty(self._block_height(), table.dim, dtype=torch.float32, device="cpu")
        for number in numbers:
            yield block.uniform_(-scale, scale, generator=generator.manual_seed(self.seed + number))
