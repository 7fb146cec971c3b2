"""Each class's weight at each distinct score, found by sorting the rows.

NumPy sorts values several times as fast as indices, so the usual row is packed into one integer.
"""

from collections.abc import Sequence

import numpy as np

from recloom._native.compiler import loop
from recloom._native.intrinsics import pointer
from recloom.metrics.definitions import Array, Curve
from recloom.metrics.kernels.scores import Piece

_MAGNITUDE = 0x7FFFFFFF  # a float32 without its sign


def exact_curve(p: Array, y: Array, w: Array) -> Curve:
    """Return the curve of the rows that count."""
    if (packed := in_order([(p, y, w)])) is not None:
        return curve_of(packed)
    kept = np.flatnonzero(~np.isnan(y) & (w != 0))
    order = kept[np.argsort(p[kept])]
    p, (negative, positive) = p[order], np.empty((2, len(order)))
    count = _collapse(p, y[order], w[order], negative, positive)
    return Curve(p[:count], negative[:count], positive[:count])


def in_order(pieces: Sequence[Piece], room: Array | None = None) -> Array | None:
    """Pack and sort the rows that count, unless they need float64 or a label is not 0 or 1."""
    packed = np.empty(sum(len(p) for p, _, _ in pieces), np.int64) if room is None else room
    count = 0
    for p, y, w in pieces:
        if p.dtype != np.float32:
            return None
        if (added := _pack(p.view(np.int32), y, w.view(np.int32), packed[count:])) < 0:
            return None
        count += added
    packed[:count].sort()
    return packed[:count]


def curve_of(packed: Array) -> Curve:
    # Unlike Numba, NumPy asks for huge pages.
    p, (negative, positive) = np.empty(len(packed), np.float32), np.empty((2, len(packed)))
    count = _unpack(packed, p, negative, positive)
    return Curve(p[:count], negative[:count], positive[:count])


@loop
def auc_of(packed: Array) -> float:
    """Give the AUC of `curve_of(packed)`, without the memory for that."""
    area = negatives = positives = against = towards = 0.0
    for place in range(len(packed)):
        row = packed[place]
        weight, label = np.int32(row & _MAGNITUDE).view(np.float32), np.float64(row >> 31 & 1)
        against, towards = against + weight * (1 - label), towards + weight * label
        if place + 1 == len(packed) or packed[place + 1] >> 32 != row >> 32:
            area += towards * (negatives + against / 2)
            negatives, positives = negatives + against, positives + towards
            against = towards = 0.0
    return area / (positives * negatives)


@loop
def exchange(packed: Array, count: int, leaving: Array, coming: Array) -> int:
    """Take some of the first `count` rows out, put others in, and give the new count.

    All are sorted. It works in place, since new memory costs more than the work.
    """
    rows, kept, gone = pointer(packed.ctypes.data, np.int64), 0, 0
    for place in range(count):
        if gone < len(leaving) and leaving[np.uint64(gone)] == rows[place]:
            gone += 1
        else:
            rows[kept], kept = rows[place], kept + 1
    place = kept - 1
    for come in range(len(coming) - 1, -1, -1):
        row = coming[come]
        while place >= 0 and rows[place] > row:
            rows[place + come + 1], place = rows[place], place - 1
        rows[place + come + 1] = row
    return kept + len(coming)


@loop
def _pack(scores: Array, y: Array, weights: Array, packed: Array) -> int:
    """Pack, from the top, the score's rank among float32s, the label's bit and the weight's 31.

    Returns the number of rows that count, or -1 if a label is between 0 and 1.
    """
    count, soft = 0, False
    for row in range(len(y)):
        size, weight = np.int64(scores[row] & _MAGNITUDE), np.int64(weights[row] & _MAGNITUDE)
        soft |= (y[row] > 0) & (y[row] < 1) & (weight != 0)
        rank = -size if scores[row] < 0 else size
        packed[count] = rank << 32 | np.int64(y[row] == 1) << 31 | weight
        count += (y[row] == y[row]) & (weight != 0)
    return -1 if soft else count


@loop
def _unpack(packed: Array, p: Array, negative: Array, positive: Array) -> int:
    """Sum each run of equal scores, and give how many there are."""
    count, previous, against, towards = 0, 1 << 40, 0.0, 0.0
    for row in packed:
        rank, label = row >> 32, np.float64(row >> 31 & 1)
        if rank != previous:
            count, previous, against, towards = count + 1, rank, 0.0, 0.0
        size, weight = (
            np.int32(abs(rank)).view(np.float32),
            np.int32(row & _MAGNITUDE).view(np.float32),
        )
        against += weight * (1 - label)
        towards += weight * label
        place = np.uint64(count - 1)
        p[place], negative[place], positive[place] = -size if rank < 0 else size, against, towards
    return count


@loop
def _collapse(p: Array, y: Array, w: Array, negative: Array, positive: Array) -> int:
    """Sum each run of equal scores. The distinct ones overwrite `p`."""
    count, previous, against, towards = 0, np.nan, 0.0, 0.0
    for row in range(len(p)):
        if p[row] != previous:
            count, previous, against, towards = count + 1, p[row], 0.0, 0.0
        label, place = np.float64(y[row]), np.uint64(count - 1)
        against += w[row] * (1 - label)
        towards += w[row] * label
        p[place], negative[place], positive[place] = previous, against, towards
    return count
