"""Making batches from a workload."""

import math
from typing import Self

import numpy as np
import torch

from recloom.embedding.operator.inputs import MAX_IDS
from recloom.embedding.store.table import MAX_ROWS
from recloom.errors import UserError
from recloom.workload import histograms, memory
from recloom.workload.fields import DataConfig
from recloom.workload.histograms import Integers
from recloom.workload.measured import GOLDEN, MeasuredRanks, is_zipf
from recloom.workload.zipf import ZipfRanks

Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]

_TRIAL_BATCHES = 4


def dtypes(config: DataConfig) -> tuple[torch.dtype, torch.dtype]:
    """Of the indices and of the offsets."""
    types, params = {"torch.int32": torch.int32, "torch.int64": torch.int64}, config.indices_params
    return types[params.index_dtype], types[params.offset_dtype]


class Generator:
    """An endless, seeded series of batches."""

    def __init__(self, config: DataConfig, seed: int) -> None:
        if (rows := max(config.Es)) > MAX_ROWS:
            raise UserError(f"Es has {rows:,} rows, and a table takes {MAX_ROWS:,}. Scale it down.")
        if (ids := sum(memory.lookups(config))) + config.T > MAX_IDS:
            raise UserError(
                f"Bs and Ls give {ids:,.0f} ids a batch, and a call takes {MAX_IDS:,}. Scale the "
                "batch down."
            )
        self._config, self._rng = config, np.random.default_rng(seed)
        self._features = [_Feature(config, f, self._rng) for f in range(config.T)]
        for feature, shift in _shifts(config).items():
            self._features[feature].shift = shift

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        lengths, rows = zip(*(feature.bags() for feature in self._features), strict=True)
        index_dtype, offset_dtype = dtypes(self._config)
        indices = torch.from_numpy(np.concatenate(rows)).to(index_dtype)
        offsets = torch.from_numpy(np.concatenate([[0], *lengths]).cumsum()).to(offset_dtype)
        if not self._config.weighted:
            return indices, offsets, None
        return indices, offsets, torch.from_numpy(self._rng.random(len(indices), np.float32))


class _Feature:
    def __init__(self, config: DataConfig, feature: int, rng: np.random.Generator) -> None:
        details, rows = config.recloom.features[feature], config.Es[feature]
        self.shift = 0  # the rank, in its table, of this feature's hottest row
        self._rng, self._rows, self._bags = rng, rows, config.batch_params.Bs[feature]
        self._lookups = self._bags * config.pooling_params.Ls[feature]
        self._lengths = np.array(details.lengths or [(1, 1)], np.float64)
        self._phase = rng.random()
        # Multiplying by a number that shares no factor with the rows permutes them, in no memory.
        self._stride = round(rows * GOLDEN)
        while math.gcd(self._stride, rows) != 1:
            self._stride += 1
        self._start = int(rows * ((config.feature_table_map[feature] + 1) * math.e % 1))

        zipf = ZipfRanks(config.indices_params_list[feature], rows)
        self._ranks: ZipfRanks | MeasuredRanks = zipf
        if details.reuse is not None and not is_zipf(details.reuse, zipf):
            self._ranks = MeasuredRanks(details.reuse, zipf, rows, rng)

    def bags(self) -> tuple[Integers, Integers]:
        """The next batch's bag lengths and rows."""
        # Carrying the fraction of an id to the next batch keeps even a rare feature's mean exact.
        count, self._phase = divmod(self._phase + self._lookups, 1)
        lengths = histograms.deal(self._lengths, self._bags, count, self._rng)
        self._rng.shuffle(lengths)
        ranks = (self._ranks.draw(int(lengths.sum()), self._rng) + self.shift) % self._rows
        rows = (ranks.astype(np.uint64) * self._stride + self._start) % self._rows
        return lengths, rows.astype(np.int64)

    def moved(self, rows: Integers, shift: int) -> Integers:
        """The rows that these would have been with a shift."""
        return (rows + shift * self._stride % self._rows) % self._rows


def _shifts(config: DataConfig) -> dict[int, int]:
    """Move the features of a shared table apart until they have as many rows in common as was
    measured. The trials have a seed of their own, so that every seed has the same hot rows."""
    table_map, rng = config.feature_table_map, np.random.default_rng(0)
    readers = np.bincount(table_map)
    shifts: dict[int, int] = {}
    earlier: dict[int, list[Integers]] = {}
    for number, (table, details) in enumerate(zip(table_map, config.recloom.features, strict=True)):
        if readers[table] == 1 or details.reuse is None:
            continue
        feature = _Feature(config, number, rng)
        trials = [np.unique(feature.bags()[1]) for _ in range(_TRIAL_BATCHES)]
        if table not in earlier:
            earlier[table] = trials
            continue
        pairs = list(zip(trials, earlier[table], strict=True))
        # As the share of its rows, which depends far less on the batch size than their number.
        wanted = details.reuse.overlap / sum(amount for _, amount in details.reuse.repeats)
        rows, errors = config.Es[number], {}
        for shift in (
            0,
            *(2**k for k in range(rows.bit_length() - 1)),
            *rng.integers(rows, size=4),
        ):
            common = [np.isin(feature.moved(own, int(shift)), others) for own, others in pairs]
            errors[int(shift)] = abs(sum(hits.sum() - wanted * len(hits) for hits in common))
        best = shifts[number] = min(errors, key=errors.__getitem__)
        earlier[table] = [np.union1d(feature.moved(own, best), others) for own, others in pairs]
    return shifts
