"""What a kind of label must do."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

from recloom.features.kinds import Guess, OptionsT
from recloom.features.labels import LabelReader
from recloom.features.quantiles import Floats

if TYPE_CHECKING:
    from torch import Tensor


class Task(LabelReader[OptionsT]):
    """Reads one kind of label, and gives its baseline, link, loss and metrics.

    Tensors are `[rows, labels]`, because labels of one kind with the same options share a call.

    Attributes:
        trained_by: The loss, in words for the docs.
        metrics: The names in `recloom.metrics` that are always reported, and their titles.
        grouped_metrics: Those that are added when the rows have groups.
        headline: The one that sums a model up, where higher is better.
        leak_limit: A column that alone reaches this headline is suspected of a leak.
        typical: A value that a label and a score can both be. It shows which metrics suit them.
        gives_probabilities: Whether the report can draw ROC and calibration curves.
    """

    trained_by: ClassVar[str]
    metrics: ClassVar[Mapping[str, str]]
    grouped_metrics: ClassVar[tuple[str, ...]] = ()
    headline: ClassVar[str]
    leak_limit: ClassVar[float] = 0.98
    typical: ClassVar[float]
    gives_probabilities: ClassVar[bool] = False

    @classmethod
    def guess(cls, values: Counter[str]) -> Guess | None:
        """Claim a label, given how often it has each value, or leave it to the next task."""
        return None

    @abstractmethod
    def link(self, scaled: "Tensor") -> "Tensor":
        """Turn `center + spread * outputs` into the scores that users get, keeping their order."""

    @abstractmethod
    def loss(
        self,
        outputs: "Tensor",
        labels: "Tensor",
        weights: "Tensor",
        center: "Tensor",
        spread: "Tensor",
    ) -> "Tensor":
        """Give the mean of each entry's loss times its weight, as float32.

        A missing label is 0 with a weight of 0. `center` and `spread` are float64.
        """

    def can_judge(self, labels: Floats) -> bool:
        """Say whether a headline on these labels would be more than chance."""
        return True

    def beats_constant(self, metrics: Mapping[str, float]) -> bool:
        """Say whether these values of `metrics` are better than any one score for all rows."""
        return True
