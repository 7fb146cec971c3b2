"""From a tally to a workload."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from recloom.embedding import DynamicTable, Table
from recloom.workload import completion, fitting
from recloom.workload.fields import Details, DynamicDetails, FeatureDetails, PoolingParams, Reuse
from recloom.workload.histograms import Floats, from_bins, short
from recloom.workload.tally import Tally
from recloom.workload.usual import UsualBatches
from recloom.workload.workload import Workload


def describe(tally: Tally, tables: Sequence[Table], table_map: Sequence[int]) -> Workload:
    rows = [tables[table].rows for table in table_map]
    bags, ids = tally.lengths.sum(2)
    sizes = [_batch_size(*tally.sizes[:, f]) for f in range(len(rows))]
    windows = tally.windows.distinct(tally.batches)
    features = [
        FeatureDetails(
            lengths=from_bins(tally.lengths[:, f], per=bags[f]) if ids[f] else (),
            reuse=_reuse(tally, windows, f, rows[f], sizes[f]) if ids[f] else None,
        )
        for f in range(len(rows))
    ]
    wide_indices = tally.wide_indices or max(rows) > 2**31
    dtypes = {
        "index_dtype": "torch.int64" if wide_indices else "torch.int32",
        "offset_dtype": "torch.int64" if tally.wide_offsets else "torch.int32",
    }
    fits = [
        fitting.fit(own.reuse, size, tally.batches) | dtypes
        for own, size in zip(features, rows, strict=True)
    ]
    details = {
        "batches": tally.batches,
        "tables": [
            {"name": t.name, "pooling": t.pooling, "dtype": str(t.dtype).removeprefix("torch.")}
            | (
                {"dynamic": {x: getattr(t, x) for x in DynamicDetails.model_fields}}
                if isinstance(t, DynamicTable)
                else {}
            )
            for t in tables
        ],
        "features": features,
    }
    return Workload.model_validate(
        {
            **completion.table_fields([(t.rows, t.dim) for t in tables], table_map),
            "weighted": tally.weighted,
            "use_cpu": tally.on_cpu,
            "batch_params": completion.batch_params(sizes),
            "pooling_params": _pooling_params(tally.lengths, sizes),
            # FBGEMM reads this only without the list, and then draws every feature from it.
            "indices_params": fits[int(ids.argmax())],
            "indices_params_list": fits,
            "recloom": Details.model_validate(details),
        }
    )


def _majority(batches: Floats) -> NDArray[np.bool_]:
    majority: NDArray[np.bool_] = batches > batches.sum() / 2
    return majority


def _batch_size(batches: Floats, bags: Floats) -> int:
    """The size that most batches had, so that an epoch's short last one does not count; or else
    the mean."""
    usual = _majority(batches)
    counted = usual if usual.any() else batches > 0
    return max(1, round(float(bags[counted].sum() / batches[counted].sum())))


def _reuse(
    tally: Tally, windows: Mapping[int, Floats], feature: int, rows: int, size: int
) -> Reuse:
    batches, bags = tally.sizes[:, feature]
    source: Tally | UsualBatches = tally
    count, scale = tally.batches, 1.0
    if _majority(batches).any() and tally.usual.repeats[:, feature].any():
        source, count = tally.usual, tally.usual.count[feature]
        # Windows hold batches of every size, so their lengths are restated in usual ones.
        scale = bags.sum() / tally.batches / size
    repeats = from_bins(source.repeats[:, feature], per=count)
    one = sum(amount for _, amount in repeats)  # exact, so it bounds the sketches' estimates
    spans = {short(length * scale): distinct[feature] for length, distinct in windows.items()}
    return Reuse(
        repeats=repeats,
        windows=tuple(
            (length, short(min(max(distinct, one), one * length, rows)))
            for length, distinct in spans.items()
            if length > 1
        ),
        overlap=short(source.overlap[feature] / count),
    )


def _pooling_params(bins: Floats, sizes: Sequence[int]) -> PoolingParams:
    bags, ids = bins
    lengths = tuple(map(short, ids.sum(1) / np.maximum(bags.sum(1), 1)))
    mean = ids.sum() / bags.sum()
    variance = (bags * (ids / np.maximum(bags, 1) - mean) ** 2).sum() / bags.sum()
    return PoolingParams(
        L=completion.mean_length(sizes, lengths),
        sigma_L=math.ceil(math.sqrt(variance)),
        length_distribution="normal",
        Ls=lengths,
    )
