"""The same workload on FBGEMM, where it is installed, and on plain PyTorch."""

import importlib
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from recloom.embedding import Table
from recloom.errors import UserError
from recloom.workload.generation import Batch
from recloom.workload.replaying.settings import Model
from recloom.workload.replaying.sides import CPU, LR, Side, Tensors, by_feature
from recloom.workload.workload import Workload

_FBGEMM_OPTIMIZERS = {
    "SGD": "EXACT_SGD",
    "Adagrad": "EXACT_ADAGRAD",
    "RowwiseAdagrad": "EXACT_ROWWISE_ADAGRAD",
}
# PyTorch has no rowwise optimizers, and runs the nearest that takes sparse gradients.
_NEAREST = {"RowwiseAdagrad": "Adagrad", "PartialRowwiseAdam": "Adam"}
_TORCH_OPTIMIZERS: dict[str, Any] = {
    "SGD": torch.optim.SGD,
    "Adagrad": torch.optim.Adagrad,
    "Adam": torch.optim.SparseAdam,
}


def _fbgemm(module: str) -> Any:
    try:
        return importlib.import_module(f"fbgemm_gpu.split_table_batched_embeddings_ops_{module}")
    except Exception as error:  # a build for another PyTorch fails in many ways
        raise UserError(
            f"FBGEMM cannot be loaded ({error}). Install the fbgemm-gpu-cpu release that matches "
            f"PyTorch {torch.__version__}, or leave that peer out."
        ) from None


class Fbgemm(Side):
    """An operator for each pooling and precision, as in TorchRec, since FBGEMM's cannot mix."""

    def __init__(self, workload: Workload, model: Model, device: torch.device = CPU) -> None:
        super().__init__(workload, model, device)
        tables, table_map = model.tables(workload), workload.feature_table_map
        groups: dict[object, list[int]] = {}
        # FBGEMM updates a table once only if its features are neighbours.
        for feature in sorted(range(workload.T), key=table_map.__getitem__):
            table = tables[table_map[feature]]
            kind = table.pooling, table.dtype, table.pooling == "none" and table.dim
            groups.setdefault(kind, []).append(feature)
        self._groups = list(groups.values())
        self._operators, self._options = [], []
        for features in self._groups:
            numbers = sorted({table_map[feature] for feature in features})
            own_map = [numbers.index(table_map[feature]) for feature in features]
            own = [tables[number] for number in numbers]
            if model.bits:
                self._operators.append(_fbgemm_inference(own, own_map, model))
            else:
                self._operators.append(_fbgemm_training(own, own_map, model, device))
            sizes = [workload.batch_params.Bs[feature] for feature in features]
            varies = len(set(sizes)) > 1
            per_rank = {"batch_size_per_feature_per_rank": [[size] for size in sizes]}
            self._options.append(per_rank if varies else {})

    @staticmethod
    def refusal(workload: Workload, model: Model) -> str | None:
        _fbgemm("training")
        tables, varies = model.tables(workload), workload.batch_sizes is not None
        sequence, step = any(t.pooling == "none" for t in tables), 8 if model.bits == 4 else 4
        lacks = {
            f"dims that are not multiples of {step}": any(t.dim % step for t in tables),
            "bfloat16 tables": any(t.dtype == torch.bfloat16 for t in tables),
            "tables of 2**31 rows": max(workload.Es) >= 2**31 - 1,
            str(model.optimizer): model.optimizer not in (None, *_FBGEMM_OPTIMIZERS),
            "weights with sequence output": sequence and workload.weighted,
            "variable batch sizes with this setting": varies
            and (sequence or model.optimizer in (None, "Adagrad")),
        }
        return next((what for what, found in lacks.items() if found), None)

    def prepare(self, batch: Batch) -> list[Batch]:
        parts, calls = by_feature(self.workload, batch), []
        for features in self._groups:
            indices, offsets, weights = zip(*(parts[feature] for feature in features), strict=True)
            lengths = torch.cat([offsets[0][:1], *(own.diff() for own in offsets)])
            joined = None if batch[2] is None else torch.cat(weights)
            calls.append((torch.cat(indices), lengths.cumsum(0, dtype=batch[0].dtype), joined))
        return calls

    def forward(self, prepared: list[Batch]) -> Tensors:
        calls = zip(self._operators, prepared, self._options, strict=True)
        return [operator(*call, **options) for operator, call, options in calls]


def _fbgemm_training(
    tables: list[Table], table_map: list[int], model: Model, device: torch.device
) -> Any:
    fbgemm = _fbgemm("training")
    location = fbgemm.EmbeddingLocation["HOST" if device == CPU else "DEVICE"]
    place = location, fbgemm.ComputeDevice[device.type.upper()]
    return fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(table.rows, table.dim, *place) for table in tables],
        table_map,
        optimizer=fbgemm.OptimType[_FBGEMM_OPTIMIZERS[str(model.optimizer)]],
        learning_rate=LR,
        pooling_mode=fbgemm.PoolingMode[tables[0].pooling.upper()],
        weights_precision=fbgemm.SparseType.from_dtype(tables[0].dtype),
    )


def _fbgemm_inference(tables: list[Table], table_map: list[int], model: Model) -> Any:
    fbgemm = _fbgemm("inference")
    stored = fbgemm.SparseType[f"INT{model.bits}"], fbgemm.EmbeddingLocation.HOST
    operator = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", table.rows, table.dim, *stored) for table in tables],
        table_map,
        pooling_mode=fbgemm.PoolingMode[tables[0].pooling.upper()],
        device="cpu",
        output_dtype=fbgemm.SparseType.FP32,
    )
    operator.fill_random_weights()
    # Random bytes would make some scales NaN or subnormal.
    for _, header in operator.split_embedding_weights():
        header.copy_(torch.tensor([0.01, -1], dtype=torch.float16).view(torch.uint8))
    return operator


def _for_torch(model: Model) -> Model:
    return replace(model, optimizer=_NEAREST.get(model.optimizer or "", model.optimizer))


class Torch(Side):
    """A sparse module per table. It is spared splitting the input and joining the outputs."""

    def __init__(self, workload: Workload, model: Model, device: torch.device = CPU) -> None:
        super().__init__(workload, model, device)
        modules: list[nn.Embedding | nn.EmbeddingBag] = []
        for table in model.tables(workload):
            weight = torch.empty(table.rows, table.dim, dtype=table.dtype, device=device)
            weight.uniform_(-0.01, 0.01)
            options: dict[str, Any] = {"freeze": False, "sparse": True}
            if table.pooling == "none":
                modules.append(nn.Embedding.from_pretrained(weight, **options))
            else:
                options |= {"mode": table.pooling, "include_last_offset": True}
                modules.append(nn.EmbeddingBag.from_pretrained(weight, **options))
        self._modules = [modules[table] for table in workload.feature_table_map]
        build = _TORCH_OPTIMIZERS[str(_for_torch(model).optimizer)]
        self._optimizer = build([module.weight for module in modules], lr=LR)

    @staticmethod
    def refusal(workload: Workload, model: Model) -> str | None:
        if model.bits:
            return "quantized tables"
        if _for_torch(model).optimizer not in _TORCH_OPTIMIZERS:
            return model.optimizer
        if workload.weighted and any(table.pooling != "sum" for table in workload.tables):
            return "weights without sum pooling"
        tables, readers = model.tables(workload), Counter(workload.feature_table_map)
        if any(tables[t].dtype == torch.float16 and count > 1 for t, count in readers.items()):
            return "shared float16 tables"  # it cannot add their sparse gradients
        return None

    @staticmethod
    def memory_bytes(workload: Workload, model: Model) -> int:
        return sum(_for_torch(model).memory_bytes(workload))

    def prepare(self, batch: Batch) -> list[tuple[torch.Tensor | None, ...]]:
        calls: list[tuple[torch.Tensor | None, ...]] = []
        for module, part in zip(self._modules, by_feature(self.workload, batch), strict=True):
            indices, offsets, weights = part
            weights = None if weights is None else weights.to(module.weight.dtype)
            pooled = isinstance(module, nn.EmbeddingBag)
            calls.append((indices, offsets.to(indices.dtype), weights) if pooled else (indices,))
        return calls

    def forward(self, prepared: list[tuple[torch.Tensor | None, ...]]) -> Tensors:
        return [module(*call) for module, call in zip(self._modules, prepared, strict=True)]

    def update(self, outputs: Tensors, gradients: Tensors) -> None:
        super().update(outputs, gradients)
        self._optimizer.step()
        self._optimizer.zero_grad()


PEERS: dict[str, type[Side]] = {"FBGEMM": Fbgemm, "PyTorch": Torch}
