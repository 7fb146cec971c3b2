"""Compiled loops that count each class's weight in the bins of a `Sketch`."""

import itertools
from collections.abc import Sequence

import numpy as np

from recloom._native.compiler import loop
from recloom._native.intrinsics import prefetch
from recloom.metrics.definitions import Array

Piece = tuple[Array, Array, Array]  # some rows' p, y and w

# A key is half the bits of a float64: of the score up to 0.5, of its distance from 1 up to 1, and
# of the score again above that. Halving leaves room for scores that are not probabilities.
_HALF = 0x3FE0000000000000 >> 1
ONE = 2 * _HALF
ABOVE_ONE = ONE - (0x3FF0000000000000 >> 1)
UNUSED = 2**63 - 1
_BIN = np.dtype([("name", np.int64), ("negative", np.float64), ("positive", np.float64)])
_BLOCK, _AHEAD = 2048, 24
_SCRAMBLE = 0x5851F42D4C957F2D


@loop
def read_out(keys: Array, weights: Array, order: Array, curve: Array) -> None:
    """Write the score and the two weights of each of these bins."""
    for place, own in enumerate(order):
        key = keys[own]
        half = abs(key) if key <= _HALF else ONE - key if key <= ONE else key - ABOVE_ONE
        size = np.int64(half << 1).view(np.float64)
        curve[0, place] = -size if key < 0 else 1 - size if _HALF < key <= ONE else size
        curve[1, place], curve[2, place] = weights[own, 0], weights[own, 1]


@loop
def _encode(p: Array, y: Array, w: Array, keys: Array) -> None:
    for row in range(len(p)):
        score = np.float64(p[row])
        near_one = (score > 0.5) & (score <= 1)
        bits = np.float64(abs(1 - score if near_one else score)).view(np.int64) >> 1
        key = ONE - bits if near_one else bits
        key = key + ABOVE_ONE if score > 1 else key
        key = -key if score < 0 else key
        keys[row] = key if (y[row] == y[row]) & (w[row] != 0) else UNUSED


def encode(p: Array, y: Array, w: Array) -> Array:
    """Return each row's key, which is UNUSED if it is masked."""
    keys = np.empty(len(p), np.int64)
    _encode(p, y, w, keys)
    return keys


def add(
    keys: Array, weights: Array, shift: int, pieces: Sequence[Piece], limit: int
) -> tuple[Array, Array, int]:
    """Return one level of a `Sketch`, from these bins and rows."""
    capacity = min(limit, len(keys) + sum(len(p) for p, _, _ in pieces))
    table = np.empty(2 << (capacity - 1).bit_length(), _BIN)
    if not len(keys) and len(pieces[0][0]) > 4 * limit:  # Some rows give a bound, and a close one.
        p, y, w = (column[: 3 * limit] for column in pieces[0])
        shift = max(shift, _least_shift(keys, [(p, y, w)], limit))
    # Except at first, one more bit nearly always makes room.
    for tried in itertools.count():
        count = _refill(table, keys, weights.ravel(), shift, capacity)
        for piece in pieces:
            count = _add(table, *piece, shift, count, capacity)
        if count >= 0:
            break
        shift = _least_shift(keys, pieces, limit) if tried else shift + 1
    keys, weights = np.empty(count + 1, np.int64), np.empty((count + 1, 2))
    _occupied(table, shift, keys, weights)
    return keys[:count], weights[:count], shift


def _least_shift(keys: Array, pieces: Sequence[Piece], limit: int) -> int:
    everything = np.concatenate([keys, *(encode(*piece) for piece in pieces)])
    everything.sort()
    changes = (everything[1:] ^ everything[:-1])[everything[1:] != UNUSED]
    if len(changes) < limit:
        return 0
    # It must erase all but the limit - 1 greatest changes between neighbours.
    return int(np.partition(changes.view(np.uint64), -limit)[-limit]).bit_length()


@loop
def _refill(table: Array, keys: Array, weights: Array, shift: int, capacity: int) -> int:
    """Start a hash table of bins. This and `_add` return their number, or -1 past `capacity`."""
    for slot in range(len(table)):
        table[slot].name, table[slot].negative, table[slot].positive = UNUSED, 0.0, 0.0
    count: int = _insert(table, keys, weights, shift, 0, capacity)
    return count


@loop
def _add(table: Array, p: Array, y: Array, w: Array, shift: int, count: int, capacity: int) -> int:
    block, classes = np.empty(_BLOCK, np.int64), np.empty(2 * _BLOCK)
    for start in range(0, len(p), _BLOCK):
        if count < 0:
            break
        part = slice(start, start + _BLOCK)
        labels, sizes = y[part], w[part]
        _encode(p[part], labels, sizes, block)
        for row in range(len(labels)):
            label = np.float64(labels[row])
            classes[2 * row], classes[2 * row + 1] = sizes[row] * (1 - label), sizes[row] * label
        count = _insert(table, block[: len(labels)], classes, shift, count, capacity)
    return count


@loop
def _insert(
    table: Array, keys: Array, weights: Array, shift: int, count: int, capacity: int
) -> int:
    mask = len(table) - 1
    for row in range(len(keys)):
        coming = keys[np.uint64(min(row + _AHEAD, len(keys) - 1))] >> shift
        prefetch(table.ctypes.data + (coming & mask) * table.itemsize)
        # Neighbouring bins get neighbouring slots, so the busy ones share cache lines and rarely
        # collide. Only a collision scrambles.
        name = keys[row] >> shift
        slot = name & mask
        entry = table[np.uint64(slot)]
        if entry.name != name or keys[row] == UNUSED:
            if keys[row] == UNUSED:
                continue
            stride = ((name ^ (name >> 29)) * _SCRAMBLE >> 32) | 1
            while entry.name != name and entry.name != UNUSED:
                slot = (slot + stride) & mask
                entry = table[np.uint64(slot)]
            if entry.name == UNUSED:
                if count == capacity:
                    return -1
                entry.name, count = name, count + 1
        negative, positive = weights[2 * row], weights[2 * row + 1]
        entry.negative, entry.positive = entry.negative + negative, entry.positive + positive
    return count


@loop
def _occupied(table: Array, shift: int, keys: Array, weights: Array) -> None:
    """The outputs need one spare place."""
    place = 0
    for entry in table:  # writing every slot avoids a branch that cannot be predicted
        keys[place] = entry.name << shift
        weights[place, 0], weights[place, 1] = entry.negative, entry.positive
        place += entry.name != UNUSED
