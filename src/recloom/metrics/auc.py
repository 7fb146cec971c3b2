"""The area under the ROC curve, in bounded memory."""

import torch

from recloom.metrics.sums import ratio

EXACT_ROWS = 4_000_000
# A bin is a float32 with its low bits dropped, so its width is 1/4096 of its distance from 0 or 1.
_DROPPED_BITS = 11
_HALF = (0x3F000000 >> _DROPPED_BITS) + 1  # the bins from 0 to 0.5


class Auc:
    """Exact for up to EXACT_ROWS rows. After that, scores that share a bin count as tied."""

    def __init__(self) -> None:
        self._kept: list[torch.Tensor] = []  # each [3, rows]: score, negative and positive weight
        self._rows = 0
        self._bins: torch.Tensor | None = None

    def update(self, p: torch.Tensor, y: torch.Tensor, w: torch.Tensor) -> None:
        self._kept.append(torch.stack([p, w * (1 - y), w * y]))
        self._rows += len(p)
        if self._rows <= EXACT_ROWS:
            return
        if self._bins is None:
            self._bins = p.new_zeros(2, 2 * _HALF)
        for part in self._kept:
            scores = part[0].abs()  # -0.0 has a sign bit
            near = torch.minimum(scores, 1 - scores).float().view(torch.int32) >> _DROPPED_BITS
            bins = torch.where(scores <= 0.5, near, 2 * _HALF - 1 - near)
            self._bins.index_add_(1, bins, part[1:])
        self._kept.clear()

    def compute(self) -> float:
        if self._bins is not None:
            negative, positive = self._bins
        elif self._kept:
            rows = torch.cat(self._kept, dim=1)
            scores, places = rows[0].unique(return_inverse=True)
            negative, positive = rows.new_zeros(2, len(scores)).index_add_(1, places, rows[1:])
        else:
            return torch.nan
        beaten = negative.cumsum(0) - negative / 2  # a tie counts for half
        return ratio(float(positive @ beaten), float(positive.sum() * negative.sum()))
