"""The tasks of a job: their scores, their loss, and what their metrics are given."""

import torch
from torch import nn
from torch.nn import functional

from recloom.data.encoder import Shape
from recloom.data.rows import Batch
from recloom.errors import UserError
from recloom.job.config import Config
from recloom.train import StepResult

SCORING_BATCH = 4096
DIVERGED = (
    "The model's output or gradient is no longer finite: training diverged. Lower training.lr and "
    "training.sparse_lr."
)


class Objective:
    """`mean_weight` is that of the training rows, so that the unit of weights does not matter."""

    def __init__(
        self,
        config: Config,
        shape: Shape,
        mean_weight: float = 1,
        device: torch.device | None = None,
    ) -> None:
        self._labels, self._mean_weight = config.data.labels, mean_weight
        binary = [config.labels[name].kind == "binary" for name in self._labels]
        self._all_binary, self._binary = all(binary), torch.tensor(binary, device=device)
        scales = torch.tensor(shape.scales, dtype=torch.float64, device=device)
        self._center, self._spread = scales.unbind(1)
        self._shift = self._center.float()

    def outputs(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        outputs, wanted = model(batch.dense, batch.sparse), (len(batch.dense), len(self._labels))
        if not isinstance(outputs, torch.Tensor) or outputs.shape != wanted:
            got = (
                list(outputs.shape) if isinstance(outputs, torch.Tensor) else type(outputs).__name__
            )
            raise UserError(f"The model gave {got}. Return [rows, labels] logits: {list(wanted)}.")
        return outputs.float()

    def scores(self, outputs: torch.Tensor) -> torch.Tensor:
        """Probabilities or amounts. In float32, every logit above 17 would become exactly 1."""
        scaled = torch.addcmul(self._center, outputs.detach().double(), self._spread)
        return (
            scaled.sigmoid() if self._all_binary else scaled.sigmoid().where(self._binary, scaled)
        )

    def step(self, model: nn.Module, batch: Batch) -> StepResult:
        """The mean over rows and tasks of the log loss, or of half the standardised squared error.

        A missing label adds nothing to it.
        """
        outputs, labels = self.outputs(model, batch), batch.labels.nan_to_num()
        weights = (~batch.labels.isnan()).float()
        if batch.weights is not None:
            weights *= batch.weights[:, None] / self._mean_weight
        log_loss = functional.binary_cross_entropy_with_logits
        if self._all_binary:
            loss = log_loss(outputs + self._shift, labels, weights)
        else:
            classes = log_loss(outputs + self._shift, labels * self._binary, reduction="none")
            errors = outputs - ((labels - self._center) / self._spread).float()
            loss = (weights * classes.where(self._binary, errors.square() / 2)).mean()
        # Validation has no guard. Training's comes after the metrics, which on a CPU raise at once.
        if (loss.is_cpu or not model.training) and len(outputs) and not loss.isfinite():
            raise UserError(DIVERGED)
        scores, targets = self._by_task(self.scores(outputs)), self._by_task(batch.labels)
        more = {"weights": batch.weights, "groups": batch.groups}
        more = {key: values for key, values in more.items() if values is not None}
        return StepResult(loss, scores, targets, len(outputs), more or None)

    def _by_task(self, values: torch.Tensor) -> dict[str, torch.Tensor]:
        return dict(zip(self._labels, values.unbind(1), strict=True))
