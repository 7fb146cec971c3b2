"""Sharding a whole model."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from recloom._batches import mapped
from recloom.embedding import (
    BatchedEmbedding,
    EmbeddingCollection,
    RowwiseAdagrad,
    SparseBatch,
    SparseOptimizer,
    storage,
)
from recloom.embedding.batched import operators_in
from recloom.errors import UserError, suggest
from recloom.sharding import planner
from recloom.sharding.operator import ShardedEmbedding
from recloom.sharding.placement import Plan
from recloom.sharding.planner import Pin, Traffic
from recloom.sharding.team import USUAL_TIMEOUT, Team

if TYPE_CHECKING:
    from recloom.workload import Workload


class ShardedModel(nn.Module):
    """What `shard` returns. Call it as you would the model, on every rank together.

    Attributes:
        module: The model itself, with this rank's shards in place of its tables.
        plan: Where the tables lie.
    """

    def __init__(self, module: nn.Module, plan: Plan, team: Team) -> None:
        super().__init__()
        self.module, self.plan, self._team = module, plan, team
        self._calls = 0
        self._collections = [m for m in module.modules() if isinstance(m, EmbeddingCollection)]
        vars(self)["_parallel"] = _data_parallel(module, team)  # not a second child

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        self._calls += 1
        run: Any = self.module if self._parallel is None else self._parallel
        return run(*arguments, **keywords)

    def share(self, rows: int) -> slice:
        """This rank's part of a batch of so many rows. It may be empty."""
        return self._team.share(rows)

    def prefetch(self, batch: Any) -> None:
        """Start exchanging the ids of a later batch. Call it before the current batch's forward.

        It finds each `SparseBatch` in `batch` that has the features of one of the model's
        collections. The batch must not change until it has been used.
        """

        def start(sparse: SparseBatch) -> SparseBatch:
            for collection in self._collections:
                operator = collection.operator
                if isinstance(operator, ShardedEmbedding) and {*collection.features} <= {
                    *sparse.keys
                }:
                    own = sparse._select_ahead(collection.features)
                    operator._prefetch(own.indices, own.offsets, own.weights, own.batch_sizes)
            return sparse

        mapped(batch, start, lambda value: isinstance(value, SparseBatch))

    # The keys are the model's own, so that they are the same with and without sharding.
    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        return self.module.state_dict(*arguments, **keywords)

    def load_state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        return self.module.load_state_dict(*arguments, **keywords)


def shard(
    model: nn.Module | Callable[[], nn.Module],
    *,
    optimizer: type[SparseOptimizer] = RowwiseAdagrad,
    workload: "Workload | None" = None,
    memory: float | None = None,
    pins: Mapping[str, Pin] | None = None,
    wire_dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    timeout: float = USUAL_TIMEOUT,
) -> ShardedModel:
    """Divide a model's tables among all ranks, and copy the rest of it to each.

        model = shard(lambda: MyModel(tables))
        optimizers = [torch.optim.Adam(model.parameters()), RowwiseAdagrad(model, lr=0.05)]

    Args:
        model: A function that builds it, so that no rank ever allocates a whole table. A model
            that is already built is changed in place.
        optimizer: The class that will train the tables, which decides their state and their cuts.
        workload: Recorded traffic for the planner. By default, every bag has one id.
        memory: The most bytes of tables and their state for one rank.
        pins: By table, its rank, or "table", "row", "column" or "replicated".
        wire_dtype: `torch.bfloat16` halves the embeddings and gradients that ranks exchange.
        device: This rank's. A GPU uses NCCL, and the CPU Gloo.
        timeout: The seconds that a rank waits for the others before it raises.
    """
    device = torch.device(device)
    if device.type == "cuda":
        device = (
            torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
        )
        torch.cuda.set_device(device)
    if not distributed.is_initialized():
        if "RANK" not in os.environ:
            raise RuntimeError(
                "There are no ranks to shard over. Start the program with torchrun, or call "
                "torch.distributed.init_process_group first."
            )
        distributed.init_process_group("gloo", timeout=timedelta(seconds=timeout))
    traffic = None if workload is None else planner.traffic_of(workload)
    team = Team.of_all_ranks(device, timeout)
    return shard_on(team, model, optimizer, traffic, memory, pins, wire_dtype)


def shard_on(
    team: Team,
    model: nn.Module | Callable[[], nn.Module],
    optimizer: type[SparseOptimizer],
    traffic: Traffic | None,
    memory: float | None,
    pins: Mapping[str, Pin] | None,
    wire_dtype: torch.dtype,
) -> ShardedModel:
    def planned() -> tuple[nn.Module, Plan]:
        with storage.unallocated():
            module = model if isinstance(model, nn.Module) else model()
        if not isinstance(module, nn.Module):
            raise TypeError(f"shard needs an nn.Module, got {type(module).__name__}.")
        operators = operators_in(module)
        for operator in operators:
            _check_shardable(operator)
        tables = [table for operator in operators for table in operator._current_tables()]
        known = _traffic(operators, traffic)
        return module, planner.place(tables, known, team.size, optimizer, memory, pins, wire_dtype)

    module, plan = team.together(planned)
    operators = operators_in(module)
    described = [(plan, wire_dtype, op._current_tables(), op.feature_table_map) for op in operators]
    if len(set(team.gather(hashlib.sha256(repr(described).encode()).digest()))) > 1:
        raise ValueError(
            "The ranks differ in their tables or in shard's arguments. Make them alike."
        )
    placements, swaps = iter(plan._placements), dict[nn.Module, nn.Module]()
    for operator in operators:
        own = [next(placements) for _ in operator.tables]
        swaps[operator] = ShardedEmbedding(operator, own, team, wire_dtype)
    for parent in list(module.modules()):
        for name, child in parent._modules.items():
            if child in swaps:
                parent._modules[name] = swaps[child]
    return ShardedModel(swaps.get(module, module).to(team.device), plan, team)


def _check_shardable(operator: BatchedEmbedding) -> None:
    if isinstance(operator, ShardedEmbedding):
        raise ValueError("The model is sharded already.")
    if operator._pending.owners:
        raise ValueError("The tables have an optimizer already. Create it after shard().")
    for table in operator.tables:
        if table.path is not None:
            raise ValueError(f"Table {table.name!r} lives in a file. Declare it without a path.")
        if (weight := operator.weight(table.name)).is_meta and weight._version:
            raise ValueError(
                f"Table {table.name!r} was written to before it had memory. Set its values after "
                "shard(), with load_state_dict, or pass shard() the built model."
            )


def _traffic(operators: list[BatchedEmbedding], given: Traffic | None) -> Traffic:
    """Tables that `given` lacks get one id a bag, for batches of its usual size."""
    sizes = sorted(bags for bags, _ in (given or {}).values())
    size, bags = sizes[len(sizes) // 2] if sizes else planner.USUAL_BATCH, dict[str, float]()
    for name in _readers(operators):
        bags[name] = bags.get(name, 0) + size
    for name in given or {}:
        if name not in bags:
            raise UserError(
                f"The workload has a table {name!r}, and the model does not. Record it on this "
                f"model. {suggest(name, bags)}"
            )
    return {name: (count, count) for name, count in bags.items()} | dict(given or {})


def _readers(operators: list[BatchedEmbedding]) -> Iterator[str]:
    return (op.tables[number].name for op in operators for number in op.feature_table_map)


def _data_parallel(module: nn.Module, team: Team) -> DistributedDataParallel | None:
    tables = {id(weight) for operator in operators_in(module) for weight in operator.parameters()}
    parameters = dict(module.named_parameters(remove_duplicate=False))
    dense = [weight for weight in parameters.values() if id(weight) not in tables]
    saved = module.state_dict().keys()
    if not any(weight.requires_grad for weight in dense):
        for tensor in (*dense, *module.buffers()):
            distributed.broadcast(tensor.detach(), 0, team.tensors)
        return None
    ignored = [name for name, weight in parameters.items() if id(weight) in tables]
    # Constants, which it would otherwise send again before every forward pass.
    ignored += [name for name, _ in module.named_buffers() if name not in saved]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ignored)
    return DistributedDataParallel(module, process_group=team.tensors)
