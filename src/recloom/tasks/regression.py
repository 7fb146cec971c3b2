"""A label that is an amount, such as a rating or a price."""

from collections import Counter
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, ClassVar

from recloom.data.chunk import Chunk
from recloom.data.settings import DecimalMark, Section
from recloom.errors import UserError
from recloom.features.kinds import Guess
from recloom.features.labels import (
    USUAL_WORDS,
    Moments,
    Scale,
    nearly_all,
    numbers_among,
    read_amounts,
)
from recloom.features.quantiles import Floats
from recloom.tasks.base import Task

if TYPE_CHECKING:
    from torch import Tensor


class RegressionOptions(Section):
    decimal: DecimalMark = "auto"
    """regression: the decimal mark."""


class Regression(Task[RegressionOptions]):
    name = "regression"
    Options = RegressionOptions
    spelling = ("decimal",)
    precedence = 90
    inferred_for = "Four or more different numbers"
    examples = ("1", "2.5", "4", "-3")
    trained_by = "Half the squared error, in standard deviations"
    metrics: ClassVar[Mapping[str, str]] = MappingProxyType(
        {"rmse": "RMSE", "mae": "MAE", "r2": "R2"}
    )
    headline = "r2"
    typical = 2.5

    @classmethod
    def guess(cls, values: Counter[str]) -> Guess | None:
        numbers = numbers_among(values)
        if len(numbers) < 4 or not nearly_all(values, numbers) or nearly_all(values, USUAL_WORDS):
            return None
        return Guess(cls.name, "amounts, for regression")

    def read(self, chunk: Chunk) -> Floats:
        return read_amounts(chunk, self.column, self.options.decimal)

    def baseline(self, moments: Moments) -> Scale:
        if not moments.deviation:
            raise UserError(
                f"Label {self.column!r} is the same in every training row. A model needs it to "
                "vary: check the column, or give more rows."
            )
        return Scale(moments.mean, moments.deviation)

    def link(self, scaled: "Tensor") -> "Tensor":
        return scaled

    def loss(
        self,
        outputs: "Tensor",
        labels: "Tensor",
        weights: "Tensor",
        center: "Tensor",
        spread: "Tensor",
    ) -> "Tensor":
        errors = outputs - ((labels - center) / spread).float()
        return (weights * errors.square() / 2).mean()

    def beats_constant(self, metrics: Mapping[str, float], constant: Mapping[str, float]) -> bool:
        return metrics["r2"] > 0
