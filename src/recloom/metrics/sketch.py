"""A histogram of scores that is as fine as its size allows.

Each score has an integer key, in the same order, whose steps shrink near 0 and near 1. A bin is
the keys that agree but for their last `shift` bits, and only occupied bins are stored. `shift` is
the least that leaves no more bins than the limit. So few distinct scores are held exactly, scores
in a narrow band get narrow bins, and the result depends on neither the rows' order nor their
division among ranks.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recloom.metrics.batch import Batch, counted
from recloom.metrics.definitions import Curve
from recloom.metrics.kernels import launch, scores
from recloom.metrics.kernels.scores import ONE, UNUSED


class Sketch(NamedTuple):
    keys: Tensor  # each bin's lowest key, in no order; UNUSED pads
    weights: Tensor  # [bins, 2]: negative and positive
    shift: Tensor

    @staticmethod
    def empty() -> "Sketch":
        keys = torch.zeros(0, dtype=torch.int64, device="cpu")
        return Sketch(keys, keys.new_zeros(0, 2, dtype=torch.float64), keys.new_zeros(()))

    def to(self, device: torch.device | str) -> "Sketch":
        return Sketch(*(tensor.to(device) for tensor in self))

    def curve(self) -> Curve:
        keys, weights = self.keys.numpy(), self.weights.numpy()
        order = np.argsort(keys)[: np.count_nonzero(keys != UNUSED)]
        negative, positive = weights.take(order, axis=0).T.copy()
        return Curve(scores.decode(keys[order]), negative, positive)


def add(sketch: Sketch, pieces: Sequence[Batch], limit: int) -> Sketch:
    """The sketch with these rows added, which come from a `History`."""
    for rows in pieces:
        if rows.w is None or not launch.is_native(rows.p.device):
            sketch = add_by_sorting(sketch, rows, limit)
            continue
        keys, weights, shift = (part.numpy() for part in sketch)
        p, y, w = rows.p.numpy(), rows.y.numpy(), rows.w.numpy()
        added = scores.add(keys, weights, int(shift), p, y, w, limit)
        sketch = Sketch(*(torch.from_numpy(np.asarray(part)) for part in added))
    return sketch


def add_by_sorting(sketch: Sketch, rows: Batch, limit: int) -> Sketch:
    """The plain definition. No shape depends on a value, so it never waits for a GPU."""
    p, y, w = rows.floats()
    kept = counted(y, w)
    keys = torch.where(kept, encode(p), UNUSED)
    weights = torch.where(kept[:, None], torch.stack([w * (1 - y), w * y], dim=1), 0)
    return merge([sketch, Sketch(keys, weights, sketch.shift)], limit)


def merge(sketches: Sequence[Sketch], limit: int) -> Sketch:
    keys, order = torch.cat([sketch.keys for sketch in sketches]).sort()
    weights = torch.cat([sketch.weights for sketch in sketches])[order]
    least = torch.stack([sketch.shift for sketch in sketches]).max()
    changes = torch.where(keys[1:] != UNUSED, keys[1:] ^ keys[:-1], 0)
    shift = torch.zeros_like(least)
    for step in (32, 16, 8, 4, 2, 1):
        shift = shift + step * (((changes >> (shift + step - 1)) != 0).sum() >= limit)
    shift = torch.maximum(shift, least)
    bins = torch.zeros_like(keys)
    bins[1:] = ((changes >> shift) != 0).cumsum(0)
    size = min(limit, len(keys))
    floors = torch.where(keys != UNUSED, keys >> shift << shift, UNUSED)
    return Sketch(
        keys.new_full((size,), UNUSED).scatter_reduce(0, bins, floors, "amin"),
        weights.new_zeros(size, 2).index_add(0, bins, weights),
        shift,
    )


def encode(p: Tensor) -> Tensor:
    """The keys of float64 scores, as `kernels.scores` defines them."""

    def bits(values: Tensor) -> Tensor:
        return values.abs().view(torch.int64) >> 1

    upper = torch.where(p <= 1, ONE - bits(1 - p), bits(p) + scores.ABOVE_ONE)
    return torch.where(p <= 0.5, torch.where(p < 0, -bits(p), bits(p)), upper)
