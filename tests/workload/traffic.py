"""Batches made without Recloom's generator, and their statistics by plain counting."""

import numpy as np
import torch

from recloom.embedding import BatchedEmbedding, Table
from recloom.workload import WorkloadRecorder


def joined(features, dtype=torch.int64):
    """A batch from each feature's (lengths, ids)."""
    lengths, ids = (np.concatenate(parts) for parts in zip(*features, strict=True))
    return torch.tensor(ids, dtype=dtype), torch.tensor(np.append(0, lengths.cumsum()), dtype=dtype)


def single(ids):
    return np.ones(len(ids), int), np.asarray(ids)


def zipf_ids(rows, exponent, shape, seed=0):
    rng = np.random.default_rng(seed)
    mass = np.cumsum(np.arange(1.0, rows + 1) ** -exponent)
    return np.searchsorted(mass, rng.random(shape) * mass[-1]) * 7919 % rows


def operator(*rows, table_map=None, dim=1, pooling="sum"):
    tables = [Table(f"t{i}", own, dim, pooling, init_scale=0) for i, own in enumerate(rows)]
    return BatchedEmbedding(tables, table_map)


def record(op, batches, **call):
    with WorkloadRecorder(op) as recorder, torch.no_grad():
        for batch in batches:
            op(*batch, **call)
    return recorder.workload()


def ids_of(batches, sizes, feature):
    """One feature's ids in each batch."""
    first, end = sum(sizes[:feature]), sum(sizes[: feature + 1])
    return [ids[offsets[first] : offsets[end]].tolist() for ids, offsets, *_ in batches]


def distinct_shares(parts):
    """In one batch, and in all of them."""
    lookups = sum(map(len, parts))
    return sum(len(set(ids)) for ids in parts) / lookups, len(set().union(*parts)) / lookups


def fields(**changes):
    """The smallest file that FBGEMM writes."""
    return {
        "T": 2,
        "E": 1000,
        "D": 8,
        "mixed_dim": False,
        "weighted": False,
        "batch_params": {"B": 64},
        "pooling_params": {"L": 3},
        "indices_params": {
            "heavy_hitters": [0.2, 0.1],
            "zipf_q": 1.0,
            "zipf_s": 1.0,
            "index_dtype": "torch.int64",
            "offset_dtype": "torch.int64",
        },
    } | changes
