"""Measuring the gradient that waits for a step, without building it."""

from collections.abc import Sequence
from types import SimpleNamespace

import torch

from recloom.embedding.kernels import select
from recloom.embedding.kernels.interface import Gradient, Targets
from recloom.embedding.kernels.rules import Operand, row_sum
from recloom.embedding.operator.batched import BatchedEmbedding


def _note_square(w: Operand, g: Operand, state: SimpleNamespace, s: SimpleNamespace) -> Operand:
    state.square = row_sum(g * g)
    return w


class NormMeter:
    """Runs the update kernel with a rule that changes no weight, and notes each row's norm."""

    def __init__(self) -> None:
        self._squares: dict[tuple[BatchedEmbedding, int], torch.Tensor] = {}

    def squared(
        self, operator: BatchedEmbedding, gradients: Sequence[Gradient], numbers: frozenset[int]
    ) -> dict[int, torch.Tensor]:
        """Return the squared norm of each of these tables' gradients."""
        tables, order = operator._checked_tables(), sorted(numbers)
        device = tables.weights[0].device
        if any(gradient.values.device != device for gradient in gradients):
            raise RuntimeError("The tables moved after backward. Call zero_grad().")
        squares = [self._blank(operator, number, device) for number in order]
        targets = Targets(tables, order, [{"square": square} for square in squares])
        select(operator.kernels, device).update(gradients, targets, _note_square, {}, None)
        return {number: square.sum() for number, square in zip(order, squares, strict=True)}

    def _blank(self, operator: BatchedEmbedding, number: int, device: torch.device) -> torch.Tensor:
        square, table = self._squares.get((operator, number)), operator._features.tables[number]
        if square is not None and square.device == device:
            return square.zero_()
        store = operator._table_module(table.name).store
        square = self._squares[operator, number] = store.allocate_state((table.rows,), device)
        return square
