"""Table-batched embeddings with fused sparse optimizers."""

from recloom.embedding.operator.batched import BatchedEmbedding
from recloom.embedding.operator.collection import EmbeddingCollection
from recloom.embedding.operator.quantized import QuantizedEmbedding, quantize
from recloom.embedding.operator.replacing import replace_embeddings
from recloom.embedding.operator.sparse_batch import SparseBatch
from recloom.embedding.optim.adagrad import Adagrad, RowwiseAdagrad
from recloom.embedding.optim.adam import LAMB, Adam, PartialRowwiseAdam, PartialRowwiseLAMB
from recloom.embedding.optim.base import SparseOptimizer
from recloom.embedding.optim.combined import CombinedOptimizer
from recloom.embedding.optim.sgd import LARS, SGD
from recloom.embedding.store.table import DynamicTable, Table

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "Adagrad",
    "Adam",
    "BatchedEmbedding",
    "CombinedOptimizer",
    "DynamicTable",
    "EmbeddingCollection",
    "PartialRowwiseAdam",
    "PartialRowwiseLAMB",
    "QuantizedEmbedding",
    "RowwiseAdagrad",
    "SparseBatch",
    "SparseOptimizer",
    "Table",
    "quantize",
    "replace_embeddings",
]
