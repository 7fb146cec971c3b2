"""Filling in the lists that older and handwritten workloads leave out."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, pstdev
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recloom.workload import zipf
from recloom.workload.fields import (
    BatchParams,
    DataConfig,
    FeatureDetails,
    PoolingParams,
    Shape,
    TableDetails,
)

_LENGTH_BINS = 32


def completed(config: DataConfig) -> dict[str, Any]:
    """The fields to set so that every list is there. Those that are given must be consistent."""
    count, details = config.T, config.recloom
    table_map = config.feature_table_map or tuple(range(count))
    specs = config.embedding_specs or _specs(config, table_map)
    rows, dims = zip(*(specs[table] for table in table_map), strict=True)
    pooling = config.pooling_params
    means = pooling.Ls or (float(pooling.L),) * count
    tables = details.tables or tuple(TableDetails(name=f"table{i}") for i in range(len(specs)))
    features = details.features or (_lengths(pooling, means),) * count
    return {
        "Es": rows,
        "Ds": dims,
        "embedding_specs": specs,
        "feature_table_map": table_map,
        "batch_params": config.batch_params.model_copy(update={"Bs": _batch_sizes(config)}),
        "pooling_params": pooling.model_copy(update={"Ls": means}),
        "indices_params_list": config.indices_params_list
        or tuple(zipf.within(config.indices_params, own) for own in rows),
        "recloom": details.model_copy(update={"tables": tables, "features": features}),
    }


def table_fields(specs: Sequence[tuple[int, int]], table_map: Sequence[int]) -> dict[str, Any]:
    """All the fields that follow from the tables."""
    rows, dims = zip(*(specs[table] for table in table_map), strict=True)
    return {
        "T": len(table_map),
        "E": math.ceil(fmean(rows)),
        "D": math.ceil(fmean(dims)),
        "mixed_dim": len(set(dims)) > 1,
        "Es": rows,
        "Ds": dims,
        "max_indices": None,
        "embedding_specs": specs,
        "feature_table_map": table_map,
    }


def batch_params(sizes: Sequence[int]) -> BatchParams:
    varies = len(set(sizes)) > 1
    return BatchParams(
        B=sum(sizes) // len(sizes),
        sigma_B=math.ceil(pstdev(sizes)) if varies else None,
        vbe_distribution="normal" if varies else None,
        vbe_num_ranks=1 if varies else None,
        Bs=tuple(sizes),
    )


def mean_length(sizes: Sequence[int], lengths: Sequence[float]) -> int:
    return max(1, math.ceil(round(fmean(lengths, sizes), 6)))


def _specs(config: DataConfig, table_map: Sequence[int]) -> tuple[tuple[int, int], ...]:
    reader = {table: feature for feature, table in enumerate(table_map)}
    readers = [reader[table] for table in range(len(reader))]
    rows = [config.Es[f] if config.Es else config.E for f in readers]
    dims = [config.Ds[f] if config.Ds else config.D for f in readers]
    if config.mixed_dim and not config.Ds:  # FBGEMM draws multiples of 4 from D/2 to 3D/2
        dims = [4 * math.ceil(config.D * (0.5 + share) / 4) for share in _midpoints(len(dims))]
    return tuple(zip(rows, dims, strict=True))


def _batch_sizes(config: DataConfig) -> tuple[int, ...]:
    own = config.batch_params
    if own.Bs:
        return own.Bs
    sizes = _quantiles(own.B, own.sigma_B or 0, own.vbe_distribution, config.T)
    return tuple(max(1, round(size)) for size in sizes.tolist())


def _lengths(pooling: PoolingParams, means: Sequence[float]) -> FeatureDetails:
    # Where the means differ, the deviation is of all features together, and says little of one.
    if not pooling.sigma_L or len(set(means)) > 1:
        return FeatureDetails()
    lengths = _quantiles(means[0], pooling.sigma_L, pooling.length_distribution, _LENGTH_BINS)
    return FeatureDetails(
        lengths=tuple((max(0, round(x, 2)), 1 / _LENGTH_BINS) for x in lengths.tolist())
    )


def _midpoints(count: int) -> NDArray[np.float64]:
    return (np.arange(count, dtype=np.float64) + 0.5) / count


def _quantiles(mean: float, sigma: float, shape: Shape | None, count: int) -> NDArray[np.float64]:
    if shape == "uniform":
        return mean + sigma * math.sqrt(12) * (_midpoints(count) - 0.5)
    return np.array([mean + sigma * NormalDist().inv_cdf(x) for x in _midpoints(count)])
