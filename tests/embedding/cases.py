"""Random operators and batches, and PyTorch's own embedding functions as their oracle."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from hypothesis import settings
from hypothesis import strategies as st
from torch.nn import functional

from recloom.embedding import BatchedEmbedding, Table

# Every mix of vector pieces, and rows wider than the registers.
DIMS = [1, 3, 10, 16, 31, 100, 300]
INTEGERS = [torch.int32, torch.int64]


@dataclass
class Batch:
    indices: torch.Tensor
    offsets: torch.Tensor
    weights: torch.Tensor | None
    sizes: list[int]
    variable: bool

    def run(self, method):
        sizes = self.sizes if self.variable else None
        return method(self.indices, self.offsets, self.weights, batch_sizes=sizes)


@dataclass
class Case:
    tables: list[Table]
    table_map: list[int]
    sizes: list[int]
    longest: int = 4
    weighted: bool = False
    index_dtype: torch.dtype = torch.int64
    offset_dtype: torch.dtype = torch.int64
    seed: int = 0

    def __post_init__(self):
        self.rng = np.random.default_rng(self.seed)

    def operator(self, **options):
        torch.manual_seed(self.seed)
        return BatchedEmbedding(self.tables, self.table_map, **options)

    def batch(self):
        lengths = [self.rng.integers(0, self.longest + 1, size) for size in self.sizes]
        ids = [
            self.rng.integers(0, self.tables[table].rows, own.sum())
            for table, own in zip(self.table_map, lengths, strict=True)
        ]
        indices = torch.tensor(np.concatenate(ids), dtype=self.index_dtype)
        offsets = torch.tensor(np.append(0, np.concatenate(lengths).cumsum()))
        weights = self.normal(indices.shape).requires_grad_() if self.weighted else None
        variable = len(set(self.sizes)) > 1
        return Batch(indices, offsets.to(self.offset_dtype), weights, self.sizes, variable)

    def normal(self, shape):
        return torch.tensor(self.rng.normal(size=tuple(shape)), dtype=torch.float32)

    def dense_weights(self, op):
        return [op.weight(t.name).detach().double().requires_grad_() for t in self.tables]

    def oracle(self, weights, batch):
        """Each feature's output in float64, differentiable in `weights` and the batch's own."""
        outputs = []
        firsts = [0, *itertools.accumulate(batch.sizes)]
        for table, (first, last) in zip(self.table_map, itertools.pairwise(firsts), strict=True):
            offsets = batch.offsets[first : last + 1].long()
            span = slice(offsets[0], offsets[-1])
            ids, pooling = batch.indices[span].long(), self.tables[table].pooling
            scales = None if batch.weights is None else batch.weights[span].double()
            if pooling == "none" or first == last:
                rows = functional.embedding(ids, weights[table])
                outputs.append(rows if scales is None else rows * scales[:, None])
                continue
            # PyTorch takes per-sample weights only with a sum.
            mode = pooling if scales is None else "sum"
            pooled = functional.embedding_bag(
                ids, weights[table], offsets[:-1] - offsets[0], mode=mode, per_sample_weights=scales
            )
            outputs.append(
                pooled / offsets.diff().clamp(min=1)[:, None] if mode != pooling else pooled
            )
        return outputs


@st.composite
def cases(draw, dtypes=(torch.float32,), dims=tuple(DIMS)):
    tables = [
        Table(
            f"t{number}",
            draw(st.sampled_from([1, 2, 7, 70, 700])),
            draw(st.sampled_from(dims)),
            draw(st.sampled_from(["sum", "mean", "none"])),
            dtype=draw(st.sampled_from(dtypes)),
            init_scale=1,
        )
        for number in range(draw(st.integers(1, 3)))
    ]
    again = draw(st.lists(st.integers(0, len(tables) - 1), max_size=2))
    table_map = draw(st.permutations([*range(len(tables)), *again]))
    size = st.sampled_from([5, 1, 0, 150])
    variable = draw(st.booleans())
    return Case(
        tables,
        table_map,
        [draw(size) for _ in table_map] if variable else [draw(size)] * len(table_map),
        longest=draw(st.sampled_from([4, 1, 0, 12])),
        weighted=draw(st.booleans()),
        index_dtype=draw(st.sampled_from(INTEGERS)),
        offset_dtype=draw(st.sampled_from(INTEGERS)),
        seed=draw(st.integers(0, 1000)),
    )


def effort(factor):
    """So many times the usual number of examples."""
    return settings(max_examples=round(factor * settings.default.max_examples))


def assert_close(actual, expected, tolerance=2e-5):
    """Relative to the largest value, since sums of many terms cancel."""
    scale = max(1.0, float(expected.detach().abs().max())) if expected.numel() else 1.0
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance * scale)


def bags(*lists, dtype=torch.int64):
    """(indices, offsets) for these bags."""
    indices = torch.tensor([id for bag in lists for id in bag], dtype=dtype)
    return indices, torch.tensor([0, *itertools.accumulate(map(len, lists))], dtype=dtype)
