"""The loops that grow and walk trees.

A tree is complete and lies in a heap: node `n` has the children `2n + 1` and `2n + 2`. A row goes
right if its value is above the node's threshold, so a node that does not split has the highest.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from recloom._native.compiler import loop

Array = NDArray[Any]
NO_SPLIT = 255  # No bin is above this.


@loop
def grow(
    bins: Array,
    rows: Array,
    columns: Array,
    starts: Array,
    derivatives: Array,
    penalty: float,
    splits: Array,
    leaves: Array,
) -> None:
    """Grow one tree by levels, with the second-order gain of Chen and Guestrin (2016).

    Args:
        bins: `[all rows, all columns]` bytes.
        rows, columns: Those that this tree may see. The rows are reordered.
        starts: Where each of these columns begins in a histogram, and last its length.
        derivatives: `[all rows, 2]`, the loss's gradient and curvature.
        penalty: The L2 penalty on a leaf, and the least curvature that one must hold.
        splits: Gets each node's column and bin.
    """
    nodes, width = len(splits), np.uint64(len(columns))
    # A node's rows are rows[begin:end]. Its children's histograms take its place and one more.
    begins, ends = np.zeros(2 * nodes + 1, np.int64), np.zeros(2 * nodes + 1, np.int64)
    slots, sums = np.zeros(2 * nodes + 1, np.int64), np.zeros((2 * nodes + 1, 2))
    histograms = np.empty((nodes // 2 + 1, starts[-1], 2), np.float32)
    others, used, ends[0] = np.empty_like(rows), 0, len(rows)
    for row in rows:
        sums[0, 0] += derivatives[row, 0]
        sums[0, 1] += derivatives[row, 1]
    for node in range(nodes):
        if node % 2 or not node:
            # Only the smaller of two siblings is counted. The other is their parent less that.
            small = node + (
                node > 0 and ends[node + 1] - begins[node + 1] < ends[node] - begins[node]
            )
            counted, parent = histograms[used], slots[max(node - 1, 0) // 2]
            if ends[small] > begins[small]:
                counted[:] = 0
                for row in rows[begins[small] : ends[small]]:
                    own, gradient, curvature = bins[row], derivatives[row, 0], derivatives[row, 1]
                    for place in range(width):
                        cell = starts[place] + np.uint32(own[columns[place]])
                        counted[cell, 0] += gradient
                        counted[cell, 1] += curvature
                if node:
                    histograms[parent] -= counted
            if node:
                slots[2 * node + 1 - small] = parent
            slots[small], used = used, used + 1
        total, weight = sums[node, 0], sums[node, 1]
        best, left = total * total / (weight + penalty) + 1e-9, (total, weight)
        column, cut = 0, NO_SPLIT
        # A node whose parent did not split has no better split than that had.
        may_split = ends[node] > begins[node] and (
            not node or splits[(node - 1) // 2, 1] != NO_SPLIT
        )
        histogram = histograms[slots[node]]
        for place in range(len(columns) if may_split and weight >= 2 * penalty else 0):
            gradient = curvature = 0.0
            for cell in range(starts[place], starts[place + 1] - 1):
                gradient += histogram[cell, 0]
                curvature += histogram[cell, 1]
                if curvature < penalty:
                    continue
                if weight - curvature < penalty:
                    break
                low, high = curvature + penalty, weight - curvature + penalty
                gain = gradient**2 * high + (total - gradient) ** 2 * low
                if gain > best * low * high:
                    best, left = gain / (low * high), (gradient, curvature)
                    column, cut = columns[place], cell - starts[place]
        splits[node, 0], splits[node, 1] = column, cut
        middle, moved = begins[node] if cut != NO_SPLIT else ends[node], 0
        for row in rows[middle : ends[node]]:
            right = bins[row, column] > cut
            rows[middle], others[moved] = row, row
            middle, moved = middle + 1 - right, moved + right
        rows[middle : ends[node]] = others[:moved]
        child = 2 * node + 1
        begins[child], ends[child] = begins[node], middle
        begins[child + 1], ends[child + 1] = middle, ends[node]
        sums[child, 0], sums[child, 1] = left
        sums[child + 1, 0], sums[child + 1, 1] = total - left[0], weight - left[1]
    for leaf in range(nodes + 1):
        leaves[leaf] = -sums[nodes + leaf, 0] / (sums[nodes + leaf, 1] + penalty)


@loop
def add_trees(
    values: Array, columns: Array, thresholds: Array, leaves: Array, tasks: Array, sums: Array
) -> None:
    """Add each tree's leaf to `sums[row, its task]`. The indices must be valid."""
    nodes, one = columns.shape[1], np.uint32(1)
    at = np.empty(64, np.uint32)
    # A few rows go down together, so that no step waits for the one before it.
    for first in range(0, len(values), len(at)):
        block = values[first : first + len(at)]
        for tree in range(len(columns)):
            column, threshold, reached = columns[tree], thresholds[tree], 0
            at[:] = 0
            while reached < nodes:
                for row in range(len(block)):
                    node = at[row]
                    right = block[row, np.uint32(column[node])] > threshold[node]
                    at[row] = node + node + one + right
                reached = 2 * reached + 1
            for row in range(len(block)):
                sums[first + row, tasks[tree]] += leaves[tree, at[row] - nodes]


@loop
def search(keys: Array, bounds: Array, wanted: Array, places: Array) -> None:
    """For each column of `wanted`, find the last key within its bounds that is not above it."""
    for column in range(len(bounds)):
        size = bounds[column, 1] - bounds[column, 0]
        places[:, column] = bounds[column, 0]
        while size > 1:
            half = size >> 1
            for row in range(len(wanted)):
                place = places[row, column]
                places[row, column] += half * (keys[np.uint64(place + half)] <= wanted[row, column])
            size -= half
