"""A model's size and cost."""

import sys

from torch import nn

from recloom.embedding.operator.batched import tables_in
from recloom.train import random_state
from recloom.train.hook import Hook
from recloom.train.run import Run


class ModelSummary(Hook):
    """After the first batch, prints the parameters, their memory and the FLOPs to standard error.

    Attributes:
        dense_parameters, table_parameters, table_bytes: Of the whole model.
        flops: Of the matrix products and convolutions in that batch's forward pass.
    """

    def __init__(self) -> None:
        self.dense_parameters = self.table_parameters = self.table_bytes = self.flops = 0
        self._due = False

    def on_start(self, run: Run) -> None:
        self._due = True

    def on_step(self, run: Run) -> None:
        if not self._due or run.last_batch is None:
            return
        self._due, model = False, run.model
        tables = tables_in(model)
        self.table_parameters = sum(table.numel() for table in tables)
        self.table_bytes = sum(table.nbytes for table in tables)
        self.dense_parameters = sum(p.numel() for p in model.parameters()) - self.table_parameters
        self.flops = _count_flops(run, run.last_batch.data)

        parts = {name: _size(child) for name, child in model.named_children()}
        lines = [f"  {name}: {size}" for name, size in parts.items() if size is not None]
        lines.insert(0, f"{type(model).__name__}: {_size(model)}")
        if tables:
            lines.append(f"Tables: {len(tables)}, {self.table_bytes / 1e6:,.2f} MB")
        lines.append(f"Forward pass: {self.flops / 1e6:,.2f} MFLOPs for the first batch")
        if run.ranks > 1:
            lines.append(f"These are the figures of rank 0, of {run.ranks}.")
        if not run.rank:
            print(*lines, sep="\n", file=sys.stderr)


def _size(module: nn.Module) -> str | None:
    parameters = list(module.parameters())
    count, size = sum(p.numel() for p in parameters), sum(p.nbytes for p in parameters)
    return f"{count:,} parameters, {size / 1e6:,.2f} MB" if count else None


def _count_flops(run: Run, batch: object) -> int:
    from torch.utils.flop_counter import FlopCounterMode  # slow to import

    modes = {module: module.training for module in run.model.modules()}
    run.model.eval()  # so that no statistic moves
    try:
        with random_state.preserved(), FlopCounterMode(display=False) as counter:
            run.forward(batch)
    finally:
        for module, training in modes.items():
            module.training = training
    return int(counter.get_total_flops())
