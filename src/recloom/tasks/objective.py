"""The tasks of one model together: from its outputs to scores, and to one loss."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from recloom.tasks.base import Task


class _Group(NamedTuple):
    """Labels of one kind and with the same options, which one call of a task serves."""

    task: Task[Any]
    places: torch.Tensor
    members: torch.Tensor  # This is a mask over all the labels.
    center: torch.Tensor
    spread: torch.Tensor


class RowsLoss(NamedTuple):
    """The loss of some fixed rows, for what is fitted by Newton's method and not by the loop."""

    loss: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
    labels: torch.Tensor
    weights: torch.Tensor

    def derivatives(self, outputs: NDArray[np.float32]) -> NDArray[np.float32]:
        """Give `[rows, labels, 2]`: the gradient and the curvature of each entry's own loss."""
        with torch.enable_grad():
            given = torch.from_numpy(outputs).requires_grad_()
            total = self.loss(given, self.labels, self.weights) * given.numel()
            [gradients] = torch.autograd.grad(total, given, create_graph=True)
            [curvatures] = torch.autograd.grad(gradients.sum(), given)
        return np.stack([gradients.detach().numpy(), curvatures.numpy()], 2)

    def by_label(self, outputs: NDArray[np.float32]) -> NDArray[np.float64]:
        """Give each label's sum over the rows."""
        given, masks = torch.from_numpy(outputs), torch.eye(outputs.shape[1])
        means = [float(self.loss(given, self.labels, self.weights * mask)) for mask in masks]
        return np.array([mean * outputs.size for mean in means])


class Objective:
    """Every tensor is `[rows, labels]`.

    Args:
        scales: Each label's center and spread.
        mean_weight: The mean weight of the training rows, so that their unit does not matter.
    """

    def __init__(
        self,
        tasks: Sequence[Task[Any]],
        scales: Sequence[Sequence[float]],
        mean_weight: float = 1,
        device: torch.device | None = None,
    ) -> None:
        self.labels, self._mean_weight = [task.column for task in tasks], mean_weight
        both = torch.tensor(scales, dtype=torch.float64, device=device)
        self._center, self._spread = both.unbind(1)
        self._groups = []
        for place, task in enumerate(tasks):
            alike = [type(x) is type(task) and x.options == task.options for x in tasks]
            if alike.index(True) == place:
                members = torch.tensor(alike, device=device)
                places = torch.tensor([n for n, is_in in enumerate(alike) if is_in], device=device)
                self._groups.append(_Group(task, places, members, *both[places].unbind(1)))

    def scores(self, outputs: torch.Tensor) -> torch.Tensor:
        """They are float64, because in float32 every logit above 17 would become exactly 1."""
        scaled = torch.addcmul(self._center, outputs.detach().double(), self._spread)
        first, *others = self._groups
        scores = first.task.link(scaled)
        for group in others:
            scores = group.task.link(scaled).where(group.members, scores)
        return scores

    def loss(
        self, outputs: torch.Tensor, labels: torch.Tensor, row_weights: torch.Tensor | None
    ) -> torch.Tensor:
        """Give the mean over rows and labels. A missing label, which is NaN, adds nothing."""
        return self._loss(outputs, labels.nan_to_num(), self._weights(labels, row_weights))

    def of_rows(self, labels: torch.Tensor, row_weights: torch.Tensor | None) -> "RowsLoss":
        return RowsLoss(self._loss, labels.nan_to_num(), self._weights(labels, row_weights))

    def _weights(self, labels: torch.Tensor, row_weights: torch.Tensor | None) -> torch.Tensor:
        weights = (~labels.isnan()).float()
        if row_weights is not None:
            weights *= row_weights[:, None] / self._mean_weight
        return weights

    def _loss(
        self, outputs: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        tensors = outputs, labels, weights
        if len(self._groups) == 1:
            return self._groups[0].task.loss(*tensors, self._center, self._spread)
        parts = []
        for task, places, _, center, spread in self._groups:
            own, known, weighted = (tensor.index_select(1, places) for tensor in tensors)
            parts.append(len(places) * task.loss(own, known, weighted, center, spread))
        return torch.stack(parts).sum() / len(self.labels)
