"""The running statistics of recorded batches. Their size is fixed, and they hold no id."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from recloom.embedding.kernels.interface import SKIPPED, Lookups
from recloom.workload.histograms import BINS, Floats, bin_of
from recloom.workload.usual import UsualBatches
from recloom.workload.windows import Windows


class Tally:
    def __init__(self, table_map: tuple[int, ...]) -> None:
        features = len(table_map)
        self.batches = 0
        self.weighted = self.wide_indices = self.wide_offsets = False
        self.on_cpu = True
        # For each feature and bin: how many batches, bags or rows it has, and their values' sum.
        self.sizes, self.lengths, self.repeats = np.zeros((3, 2, features, BINS))
        self.overlap = np.zeros(features)
        self.usual = UsualBatches.empty(features)
        self.windows = Windows.empty(features)
        readers: dict[int, list[int]] = {}
        for feature, table in enumerate(table_map):
            readers.setdefault(table, []).append(feature)
        self._sharing = [group for group in readers.values() if len(group) > 1]

    def add(self, lookups: Lookups, index_dtype: torch.dtype, offset_dtype: torch.dtype) -> None:
        rows, offsets = lookups.rows.cpu().numpy(), lookups.offsets.cpu().numpy()
        if lookups.skipped or lookups.deferred is not None:
            kept = rows != SKIPPED
            rows, offsets = rows[kept], np.append(0, kept.cumsum())[offsets]
        records = lookups.layout.records
        features = np.arange(len(records))
        bounds = offsets[np.append(records["first_bag"], len(offsets) - 1)]

        rows = rows.view(np.uint32).copy()  # the update still needs the operator's own
        for part in np.split(rows, bounds[1:-1]):
            part.sort()
        first = np.ones(len(rows) + 1, bool)
        np.not_equal(rows[1:], rows[:-1], out=first[1:-1])
        first[bounds] = True
        starts = first.nonzero()[0]
        distinct, own_bounds = rows[starts[:-1]], starts.searchsorted(bounds)
        owners = features.repeat(np.diff(own_bounds))
        sizes = self._binned(features, records["bags"])
        lengths = self._binned(features.repeat(records["bags"]), np.diff(offsets))
        repeats = self._binned(owners, np.diff(starts))
        overlap = self._overlap(distinct, own_bounds)

        # Nothing has changed so far, so a batch that fails leaves no trace.
        self.windows.add(owners, distinct, self.batches + 1)
        self.batches += 1
        self.sizes += sizes
        self.lengths += lengths
        self.repeats += repeats
        self.overlap += overlap
        self.usual.add(bin_of(records["bags"]), repeats, overlap)
        self.weighted |= lookups.weights is not None
        self.wide_indices |= index_dtype == torch.int64
        self.wide_offsets |= offset_dtype == torch.int64
        self.on_cpu = lookups.rows.is_cpu

    def _binned(self, features: NDArray[np.int64], values: NDArray[np.integer]) -> Floats:
        places, size = features * BINS + bin_of(values), self.lengths[0].size
        sums = [np.bincount(places, weights, size) for weights in (None, values)]
        return np.array(sums, np.float64).reshape(self.lengths.shape)

    def _overlap(self, distinct: NDArray[np.uint32], bounds: NDArray[np.intp]) -> Floats:
        overlap = np.zeros_like(self.overlap)
        for group in self._sharing:
            parts = [distinct[bounds[feature] : bounds[feature + 1]] for feature in group]
            readers = np.repeat(np.array(group, np.uint64), [len(part) for part in parts])
            keys = np.sort(np.concatenate(parts).astype(np.uint64) << 32 | readers)
            later = keys[1:][keys[1:] >> 32 == keys[:-1] >> 32]
            overlap += np.bincount(later.astype(np.uint32), minlength=len(overlap))
        return overlap

    def _arrays(self) -> dict[str, NDArray[Any]]:
        own = {name: getattr(self, name) for name in ("sizes", "lengths", "repeats", "overlap")}
        usual = {f"usual_{name}": array for name, array in vars(self.usual).items()}
        return own | usual | vars(self.windows)

    def state_dict(self) -> dict[str, Any]:
        flags = self.weighted, self.wide_indices, self.wide_offsets, self.on_cpu
        return {"batches": self.batches, "flags": flags, **self._arrays()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, array in self._arrays().items():
            array[...] = state[name]
        self.batches = state["batches"]
        self.weighted, self.wide_indices, self.wide_offsets, self.on_cpu = state["flags"]
