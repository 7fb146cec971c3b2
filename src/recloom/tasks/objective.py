"""The tasks of one model together: from its outputs to scores, and to one loss."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from recloom._torch.hosts import on_host, sent
from recloom.errors import UserError
from recloom.features.labels import Moments, spans_of
from recloom.tasks.base import Task
from recloom.tasks.binary import Binary

Tensor = torch.Tensor
OwnLoss = Callable[..., Tensor]


class _Part(NamedTuple):
    """Labels of one kind and with the same options, which one call of a task serves."""

    task: Task[Any]
    labels: int  # This counts them, and `places` has their outputs.
    places: Tensor
    center: Tensor
    spread: Tensor


class Objective:
    """Every tensor is `[rows, outputs]`.

    Args:
        scales: Each output's center and spread.
        mean_weight: The mean weight of the training rows, so that their unit does not matter.
        own_losses: By label, the function that takes the place of its task's loss.
        corrected: Whether scores undo the sampling of the log, as those of a saved model do.
    """

    def __init__(
        self,
        tasks: Sequence[Task[Any]],
        scales: Sequence[Sequence[float]],
        mean_weight: float = 1,
        device: torch.device | None = None,
        own_losses: Mapping[str, OwnLoss] | None = None,
        corrected: bool = False,
    ) -> None:
        self.labels, self.outputs = [task.column for task in tasks], len(scales)
        self.spans, self._mean_weight, self._own = spans_of(tasks), mean_weight, own_losses or {}
        both = torch.tensor(scales, dtype=torch.float64, device=device)
        shifts = [task.correction * corrected for task in tasks for _ in range(task.outputs)]
        self._center, self._spread = both[:, 0] + both.new_tensor(shifts), both[:, 1]
        self.task_weights = [task.weight for task in tasks]
        self._tasks, self._parts = tasks, []
        for number, task in enumerate(tasks):
            alike = [n for n, other in enumerate(tasks) if n == number or self._share(task, other)]
            if alike[0] == number:
                numbers = [x for n in alike for x in range(self.outputs)[self.spans[n]]]
                places = torch.tensor(numbers, device=device)
                own = self._center[places], self._spread[places]
                self._parts.append(_Part(task, len(alike), places, *own))
        self._order = torch.cat([part.places for part in self._parts]).argsort()

    def _share(self, task: Task[Any], other: Task[Any]) -> bool:
        is_plain = task.outputs == 1 and task.column not in self._own
        return is_plain and type(other) is type(task) and other.options == task.options

    def log_loss_terms(self) -> tuple[list[float], list[float]] | None:
        """If `loss` is log loss alone, give each output's center and its share of the whole."""
        if self._own or any(type(task) is not Binary for task in self._tasks):
            return None
        whole = len(self._tasks) * self._mean_weight
        return self._center.tolist(), [task.weight / whole for task in self._tasks]

    @property
    def spreads(self) -> list[float]:
        """For an amount, this is its standard deviation in training."""
        return self._spread.tolist()

    def by_label(self, values: Tensor) -> dict[str, Tensor]:
        """A label with one output gets `[rows]`."""
        if self.outputs == len(self.labels):
            return dict(zip(self.labels, values.unbind(1), strict=True))
        return {
            x: values[:, own].squeeze(1) for x, own in zip(self.labels, self.spans, strict=True)
        }

    def scores(self, outputs: Tensor) -> Tensor:
        """They are float64, because in float32 every logit above 17 would become exactly 1."""
        scaled = self.logits(outputs)
        return self._joined([part.task.link(*self._of(part, scaled)) for part in self._parts])

    def logits(self, outputs: Tensor) -> Tensor:
        """Give the scores before their link."""
        return torch.addcmul(self._center, outputs.detach().double(), self._spread)

    def constant_outputs(self, means: Sequence[float]) -> Tensor:
        """Give the `[1, outputs]` that predict these mean labels."""
        tasks = [task for task in self._tasks for _ in range(task.outputs)]
        moments = (Moments(mean, 1.0, 1, 1, False) for mean in means)
        centers = [task.baseline(x).center for task, x in zip(tasks, moments, strict=True)]
        return self.outputs_for(torch.tensor([centers], dtype=torch.float64))

    def outputs_for(self, logits: Tensor) -> Tensor:
        return ((logits - self._center) / self._spread).float()

    def row_losses(self, outputs: Tensor, labels: Tensor, groups: Tensor | None) -> Tensor:
        """Give `[rows, labels]`, by each task's usual loss. A missing label has 0."""
        given = outputs, *self.known(labels, None), self._center, self._spread
        own = zip(self._tasks, self.spans, strict=True)
        return torch.stack(
            [x.row_losses(*(y[..., span] for y in given), groups=groups) for x, span in own], 1
        )

    def _of(self, part: _Part, *tensors: Tensor) -> list[Tensor]:
        return [x if len(self._parts) == 1 else x.index_select(1, part.places) for x in tensors]

    def _joined(self, parts: list[Tensor]) -> Tensor:
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1).index_select(1, self._order)

    def loss(
        self,
        outputs: Tensor,
        labels: Tensor,
        row_weights: Tensor | None,
        groups: Tensor | None = None,
        shares: Tensor | None = None,
    ) -> Tensor:
        """Give the mean over rows and labels. A missing label, which is NaN, adds nothing.

        The `shares` are further factors for the rows, which the host need not know.
        """
        counts = None
        if self._own:
            # The host knows which rows count, and so how many there are.
            weights_on_host = None if row_weights is None else on_host(row_weights)
            counts = self.known(on_host(labels), weights_on_host)[1] > 0
        if shares is not None:
            row_weights = shares if row_weights is None else row_weights * shares
        return self.mean_loss(outputs, *self.known(labels, row_weights), groups, counts)

    def known(self, labels: Tensor, row_weights: Tensor | None) -> tuple[Tensor, Tensor]:
        """Give the labels and their weights, with both 0 where a label is missing."""
        weights = (~labels.isnan()).float()
        if row_weights is not None:
            weights *= row_weights[:, None] / self._mean_weight
        return labels.nan_to_num(), weights

    def mean_loss(
        self,
        outputs: Tensor,
        labels: Tensor,
        weights: Tensor,
        groups: Tensor | None,
        counts: Tensor | None = None,
    ) -> Tensor:
        """`counts` says which of the weights are above 0, if the host knows that."""
        terms = []
        for part in self._parts:
            task, tensors = part.task, (*self._of(part, outputs, labels, weights), *part[3:])
            if (own := self._own.get(task.column)) is None:
                loss = task.grouped_loss(*tensors, groups=groups)
            else:
                first = self.spans[self.labels.index(task.column)].start
                is_counted = (weights > 0 if counts is None else counts)[:, first]
                counted = sent(is_counted.nonzero()[:, 0], outputs.device)
                loss = _users_loss(task, own, counted, *tensors, groups=groups)
            share = task.weight * part.labels / len(self.labels)
            terms.append(loss if share == 1 else loss * share)
        return terms[0] if len(terms) == 1 else torch.stack(terms).sum()

    def curvatures(
        self, outputs: Tensor, labels: Tensor, weights: Tensor, groups: Tensor | None
    ) -> Tensor:
        """They are of the sum over rows and labels, and always of the tasks' usual losses."""
        parts = []
        for part in self._parts:
            tensors = *self._of(part, outputs, labels, weights), *part[3:]
            own = part.task.curvatures(*tensors, groups=groups)
            parts.append(own * (part.task.weight * part.labels))
        return self._joined(parts)


def _users_loss(
    task: Task[Any], function: OwnLoss, counted: Tensor, *tensors: Tensor, groups: Tensor | None
) -> Tensor:
    """The function is shown only the rows that are `counted`."""
    outputs, labels, weights, center, spread = tensors
    given = [x[counted].squeeze(1) for x in (center.float() + outputs * spread.float(), labels)]
    losses = function(
        *given, *([groups[counted]] if task.is_listwise and groups is not None else [])
    )
    if not isinstance(losses, Tensor) or losses.shape != given[0].shape[:1]:
        got = list(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
        raise UserError(
            f"The loss {task.own_loss!r} gave {got}. Return a tensor with each row's loss, of "
            f'shape {list(given[0].shape[:1])}, as with reduction="none".'
        )
    if outputs.requires_grad and not losses.requires_grad:
        raise UserError(f"The loss {task.own_loss!r} has no gradient. Write it in PyTorch.")
    return (losses * weights[counted, 0]).sum().float() / len(outputs)


class _LogLoss(NamedTuple):
    """What `RowsLoss` gives for binary labels, in a fraction of the time that autograd takes."""

    labels: NDArray[np.float32]
    weights: NDArray[np.float32]
    centers: NDArray[np.float32]

    def derivatives(self, outputs: NDArray[np.float32]) -> NDArray[np.float32]:
        logits = np.clip(outputs + self.centers, -80, 80)
        chances = 1 / (1 + np.exp(-logits))
        both = np.empty((*outputs.shape, 2), np.float32)
        both[..., 0] = self.weights * (chances - self.labels)
        both[..., 1] = self.weights * chances * (1 - chances)
        return both

    def by_label(self, outputs: NDArray[np.float32]) -> NDArray[np.float64]:
        logits = outputs + self.centers
        losses = np.maximum(logits, 0) - logits * self.labels + np.log1p(np.exp(-np.abs(logits)))
        sums: NDArray[np.float64] = (self.weights * losses).sum(0, np.float64)
        return sums


class RowsLoss:
    """The loss of some fixed rows, for what is fitted by Newton's method and not by the loop.

    Args:
        usual: For an objective with losses of the user's own, the same without them. Such a loss
            may have no curvature, so it borrows the usual one, scaled to the size of its gradient.
    """

    def __init__(
        self,
        objective: Objective,
        labels: Tensor,
        row_weights: Tensor | None,
        groups: Tensor | None,
        usual: Objective | None = None,
    ) -> None:
        self._objective, self._given = objective, (*objective.known(labels, row_weights), groups)
        self._count, self._stiffness = len(labels) * len(objective.labels), torch.ones(1)
        self._log_loss = None
        terms = objective.log_loss_terms()
        if terms is not None:
            centers, task_weights = np.array([terms[0], objective.task_weights], np.float32)
            known, weights = (tensor.numpy() for tensor in self._given[:2])
            self._log_loss = _LogLoss(known, weights * task_weights, centers)
        if usual is not None:
            own, plain = (self._gradients(x, torch.zeros_like(labels)) for x in (objective, usual))
            self._stiffness = (own.norm(dim=0) + 1e-12) / (plain.norm(dim=0) + 1e-12)

    def _gradients(self, objective: Objective, outputs: Tensor) -> Tensor:
        with torch.enable_grad():
            total = objective.mean_loss(outputs.requires_grad_(), *self._given) * self._count
            return torch.autograd.grad(total, outputs)[0]

    def derivatives(self, outputs: NDArray[np.float32]) -> NDArray[np.float32]:
        """Give `[rows, outputs, 2]`: the gradient and the curvature of each entry's own loss."""
        if self._log_loss is not None:
            return self._log_loss.derivatives(outputs)
        gradients = self._gradients(self._objective, torch.from_numpy(outputs))
        curvatures = self._objective.curvatures(torch.from_numpy(outputs), *self._given)
        return np.stack([gradients.numpy(), (curvatures * self._stiffness).numpy()], 2)

    def by_label(self, outputs: NDArray[np.float32]) -> NDArray[np.float64]:
        """Give, for each output, its label's sum over the rows."""
        if self._log_loss is not None:
            return self._log_loss.by_label(outputs)
        (labels, weights, groups), sums = self._given, np.empty(outputs.shape[1])
        for span in self._objective.spans:
            (mask := torch.zeros(len(sums)))[span] = 1
            given = torch.from_numpy(outputs), labels, weights * mask, groups
            sums[span] = float(self._objective.mean_loss(*given)) * self._count
        return sums
