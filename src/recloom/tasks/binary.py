"""A label that is yes or no, such as a click."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from pydantic import field_validator

from recloom.data.chunk import Chunk
from recloom.data.settings import Section
from recloom.errors import UserError
from recloom.features.kinds import Guess
from recloom.features.labels import (
    USUAL_WORDS,
    Moments,
    Scale,
    nearly_all,
    numbers_among,
    read_classes,
)
from recloom.features.quantiles import Floats
from recloom.tasks.base import Task

if TYPE_CHECKING:
    from torch import Tensor

_NEGATION = re.compile(r"^(neg|fals|<)|(?<![a-z])(no|not|non|never|without)(?![a-z])")
_PREFIXES = ("no", "non", "not", "un", "in", "dis")
_MIN_ROWS_OF_A_CLASS = 10


class BinaryOptions(Section):
    positive: str = ""
    """binary: the value that counts as 1. Alone, it makes all others 0."""
    negative: str = ""
    """binary: the value that counts as 0. Alone, it makes all others 1."""

    @field_validator("positive", "negative", mode="before")
    @classmethod
    def _as_written(cls, value: Any) -> Any:
        return str(value).lower() if isinstance(value, int | float) else value


class Binary(Task[BinaryOptions]):
    name = "binary"
    Options = BinaryOptions
    spelling = ("positive", "negative")
    precedence = 100  # A label that fits no kind is left for this one's reading to refuse.
    inferred_for = (
        "0 and 1, -1 and 1, false and true, no and yes. Any two other values, of which the "
        "positive is the larger number, or the word that is not a negation, or else the rarer"
    )
    examples = ("0", "1")
    trained_by = "Log loss"
    metrics = MappingProxyType(
        {"auc": "AUC", "logloss": "Log loss", "ne": "NE", "calibration": "Calibration"}
    )
    grouped_metrics = ("grouped_auc", "ndcg")
    headline, leak_limit = "auc", 0.99
    typical = 1.0
    gives_probabilities = True

    def __init__(self, column: str, options: BinaryOptions) -> None:
        super().__init__(column, options)
        self._seen: set[str] = set()

    @classmethod
    def guess(cls, values: Counter[str]) -> Guess:
        counts: Counter[str] = Counter()
        for value, count in values.items():
            counts[value.lower()] += count
        pair = [value for value, _ in counts.most_common(2)]
        if nearly_all(values, USUAL_WORDS) or len(pair) < 2 or not nearly_all(values, pair):
            return Guess(cls.name, "binary")
        if numbers_among(pair) == set(pair):
            pair.sort(key=lambda value: float(re.sub(r"[^\de.+-]", "", value.replace(",", "."))))
        else:
            # The negative is the longer of "interested" and "uninterested", or else the commoner.
            pair = sorted(pair, key=lambda x: (-len(x) if _negates(x, pair) else 0, -counts[x], x))
        shown = {value.lower(): value for value in sorted(values, reverse=True)}
        negative, positive = (shown[value] for value in pair)
        reason = f"{positive!r} is 1 and {negative!r} is 0"
        return Guess(cls.name, reason, {"positive": positive, "negative": negative})

    def read(self, chunk: Chunk) -> Floats:
        return read_classes(
            chunk, self.column, self.options.positive, self.options.negative, self._seen
        )

    def baseline(self, moments: Moments) -> Scale:
        if not (moments.zeros and moments.ones):
            weighted = " with a weight above 0" if moments.weighted else ""
            raise UserError(
                f"Label {self.column!r} has {moments.ones} positive and {moments.zeros} negative "
                f"training rows{weighted}. A model needs some of each: check the column, or give "
                "more rows."
            )
        mean = min(max(moments.mean, 1e-12), 1 - 1e-12)
        return Scale(math.log(mean / (1 - mean)), 1.0)

    def link(self, scaled: "Tensor") -> "Tensor":
        return scaled.sigmoid()

    def loss(
        self,
        outputs: "Tensor",
        labels: "Tensor",
        weights: "Tensor",
        center: "Tensor",
        spread: "Tensor",
    ) -> "Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(outputs + center.float(), labels, weights)

    def beats_constant(self, metrics: Mapping[str, float]) -> bool:
        return metrics["ne"] < 1

    def can_judge(self, labels: Floats) -> bool:
        return bool(min((labels == 0).sum(), (labels == 1).sum()) >= _MIN_ROWS_OF_A_CLASS)


def _negates(value: str, pair: list[str]) -> bool:
    # "un" begins "unpaid", but also "university".
    stems = (value.removeprefix(x).lstrip("-_ ") for x in _PREFIXES if value.startswith(x))
    return bool(_NEGATION.search(value)) or any(stem in pair for stem in stems)
