"""One workload on Recloom, FBGEMM and plain PyTorch, each set up as its users would."""

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)
from torch import nn

from recloom import embedding

LR, EPS = 0.05, 1e-8


class Unsupported(Exception):
    """The peer cannot run this workload on a CPU."""


class Side:
    def prepare(self, batch):
        """Untimed: put a batch in the form that this side takes."""
        return batch

    def prepare_gradient(self, batch, gradient):
        return gradient

    def forward(self, batch):
        return self.op(*batch)


class Recloom(Side):
    def __init__(self, w):
        tables = [
            embedding.Table(f"t{i}", w.rows, w.dim, w.pooling, dtype=w.dtype)
            for i in range(w.tables)
        ]
        self.op = embedding.BatchedEmbedding(
            tables, index_dtype=w.index_dtype, offset_dtype=w.index_dtype
        )
        if w.bits:
            self.op = embedding.quantize(self.op, w.bits)
            return
        self.optimizer = {
            "rowwise_adagrad": embedding.RowwiseAdagrad,
            "adagrad": embedding.Adagrad,
            "sgd": embedding.SGD,
            "adam": embedding.Adam,
        }[w.optimizer](self.op, lr=LR)

    def update(self, output, gradient):
        output.backward(gradient)
        self.optimizer.step()
        self.optimizer.zero_grad()


class Fbgemm(Side):
    def __init__(self, w):
        if w.dim % 4 or w.optimizer == "adam" or w.dtype == torch.bfloat16:
            raise Unsupported
        pooling = PoolingMode[w.pooling.upper()]
        if w.bits:
            spec = ("", w.rows, w.dim, SparseType[f"INT{w.bits}"], EmbeddingLocation.HOST)
            self.op = IntNBitTableBatchedEmbeddingBagsCodegen(
                [spec] * w.tables, pooling_mode=pooling, device="cpu", output_dtype=SparseType.FP32
            )
            self.op.fill_random_weights()
            # Random bytes would make some scales NaN or subnormal.
            for _, header in self.op.split_embedding_weights():
                header.copy_(torch.tensor([0.01, -1], dtype=torch.float16).view(torch.uint8))
            return
        spec = (w.rows, w.dim, EmbeddingLocation.HOST, training.ComputeDevice.CPU)
        self.op = training.SplitTableBatchedEmbeddingBagsCodegen(
            [spec] * w.tables,
            optimizer=EmbOptimType[f"EXACT_{w.optimizer.upper()}"],
            learning_rate=LR,
            eps=EPS,
            pooling_mode=pooling,
            weights_precision=SparseType.from_dtype(w.dtype),
            embedding_table_index_type=w.index_dtype,
            embedding_table_offset_type=w.index_dtype,
        )

    def update(self, output, gradient):
        output.backward(gradient)


class Torch(Side):
    """A sparse module per table. It is spared splitting the input and joining the outputs."""

    def __init__(self, w):
        if w.bits:
            raise Unsupported
        self.w = w
        self.modules = []
        for _ in range(w.tables):
            weight = torch.empty(w.rows, w.dim, dtype=w.dtype).uniform_(-0.01, 0.01)
            if w.pooling == "none":
                module = nn.Embedding.from_pretrained(weight, freeze=False, sparse=True)
            else:
                module = nn.EmbeddingBag.from_pretrained(
                    weight, freeze=False, sparse=True, mode=w.pooling, include_last_offset=True
                )
            self.modules.append(module)
        # PyTorch has no rowwise Adagrad; plain Adagrad is the closest that takes sparse gradients.
        optimizer = {"sgd": torch.optim.SGD, "adam": torch.optim.SparseAdam}
        self.optimizer = optimizer.get(w.optimizer, torch.optim.Adagrad)(
            [module.weight for module in self.modules], lr=LR
        )

    def prepare(self, batch):
        indices, offsets, weights = batch
        calls = []
        for table in range(self.w.tables):
            own = offsets[table * self.w.batch :][: self.w.batch + 1]
            span = slice(own[0], own[-1])
            call = (indices[span], own - own[0], None if weights is None else weights[span])
            calls.append(call[:1] if self.w.pooling == "none" else call)
        return calls

    def prepare_gradient(self, batch, gradient):
        if self.w.pooling == "none":
            parts = gradient.split([len(call[0]) for call in batch])
        else:
            parts = gradient.split(self.w.dim, dim=1)
        return [part.to(self.w.dtype).contiguous() for part in parts]

    def forward(self, batch):
        return [module(*call) for module, call in zip(self.modules, batch, strict=True)]

    def update(self, output, gradient):
        torch.autograd.backward(output, gradient)
        self.optimizer.step()
        self.optimizer.zero_grad()


SIDES = {"Recloom": Recloom, "FBGEMM": Fbgemm, "PyTorch": Torch}
