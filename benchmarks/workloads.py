"""The embedding workloads, and their batches."""

from dataclasses import dataclass, replace

import numpy as np
import torch

BATCHES = 8


@dataclass(frozen=True)
class Workload:
    tables: int
    rows: int
    dim: int
    batch: int
    ids_per_bag: int
    zipf: float  # 0 is uniform
    pooling: str = "sum"
    skewed: bool = False
    weighted: bool = False
    optimizer: str = "rowwise_adagrad"
    dtype: torch.dtype = torch.float32
    index_dtype: torch.dtype = torch.int64
    bits: int | None = None  # inference on quantized tables

    def batches(self):
        """(indices, offsets, weights) triples, with each table's hot rows scattered over it."""
        rng = np.random.default_rng(0)
        mass = np.cumsum(np.arange(1, self.rows + 1, dtype=np.float64) ** -self.zipf)
        scatter = [rng.permutation(self.rows) for _ in range(self.tables)]
        result = []
        for _ in range(BATCHES):
            lengths = np.full((self.tables, self.batch), self.ids_per_bag)
            if self.skewed:  # log-normal with the same mean: many empty bags, some of thousands
                lengths = rng.poisson(lengths * rng.lognormal(-2, 2, lengths.shape))
            ids = [
                rows[np.searchsorted(mass, rng.random(count) * mass[-1])]
                for rows, count in zip(scatter, lengths.sum(1), strict=True)
            ]
            indices = torch.from_numpy(np.concatenate(ids)).to(self.index_dtype)
            offsets = torch.from_numpy(np.append(0, lengths.cumsum())).to(self.index_dtype)
            result.append((indices, offsets, torch.rand(len(indices)) if self.weighted else None))
        return result

    def output_shape(self, indices):
        if self.pooling == "none":
            return len(indices), self.dim
        return self.batch, self.tables * self.dim


STANDARD = {
    "onehot": Workload(26, 200_000, 16, 4096, 1, 1.05),
    "multihot": Workload(16, 500_000, 64, 2048, 20, 1.05),
    "wide": Workload(8, 500_000, 128, 2048, 40, 0),
    "small": Workload(26, 100_000, 32, 256, 3, 1.1),
    "single": Workload(1, 5_000_000, 64, 8192, 20, 1.05),
}

# Each changes one thing in a half-size multihot, to look for cliffs.
_BASE = replace(STANDARD["multihot"], tables=8)
VARIANTS = {
    "int64": _BASE,
    "int32": replace(_BASE, index_dtype=torch.int32),
    "dim1": replace(_BASE, dim=1),
    "dim10": replace(_BASE, dim=10),
    "dim24": replace(_BASE, dim=24),
    "dim100": replace(_BASE, dim=100),
    "dim520": replace(_BASE, dim=520, rows=60_000),
    "mean": replace(_BASE, pooling="mean"),
    "weighted": replace(_BASE, weighted=True),
    "skewed": replace(_BASE, skewed=True),
    "sequence": replace(_BASE, pooling="none"),
    "sgd": replace(_BASE, optimizer="sgd"),
    "adagrad": replace(_BASE, optimizer="adagrad"),
    "adam": replace(_BASE, optimizer="adam"),
    "bf16": replace(_BASE, dtype=torch.bfloat16),
    "fp16": replace(_BASE, dtype=torch.float16),
    "int8": replace(_BASE, bits=8, index_dtype=torch.int32),
    "int4": replace(_BASE, bits=4, index_dtype=torch.int32),
}
