"""A DLRM step on two ranks beside TorchRec's `DistributedModelParallel`, and each rank's memory.

python -m benchmarks.sharding [speed] [memory] [planner]
"""

import argparse
import itertools
import logging
import os
import resource
import tempfile
import warnings
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
import torch
from torch import distributed, multiprocessing
from torch.nn import functional

from benchmarks.embedding import BATCHES, case
from benchmarks.report import print_header, print_row
from recloom import train
from recloom.embedding import EmbeddingCollection, RowwiseAdagrad, SparseBatch, Table
from recloom.metrics import MetricSet, Task
from recloom.models import DLRM
from recloom.sharding import planner, shard

RANKS, DENSE, TURNS, LR = 2, 13, 7, 0.05
BOTTOM, TOP = [128], [256, 128]
WORKLOAD, _ = case("multihot")
NAMES = [table.name for table in WORKLOAD.tables]


def own_batches():
    """This rank's share: (numbers, ids, bag lengths, labels)."""
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    torch.manual_seed(rank)
    size, result = WORKLOAD.batch_params.B // ranks, []
    for indices, _, _ in WORKLOAD.batches(BATCHES):
        ids = indices.view(len(NAMES), ranks, size, -1)[:, rank]
        lengths = torch.full((len(NAMES) * size,), ids.shape[-1])
        labels = (torch.rand(size) < 0.25).float()
        result.append((torch.randn(size, DENSE), ids.flatten(), lengths, labels))
    return result


class Clock(train.Hook):
    def __init__(self):
        self.times = []

    def on_step(self, run):
        self.times.append(perf_counter())


def step(model, batch):
    dense, sparse, labels = batch
    logits = model(dense, sparse)[:, 0]
    loss = functional.binary_cross_entropy_with_logits(logits, labels)
    return train.StepResult(loss, {"click": logits.sigmoid()}, {"click": labels}, len(labels))


class Recloom:
    def __init__(self, data, *hooks, shortcut=True, **options):
        def build():
            return DLRM(EmbeddingCollection(WORKLOAD.tables), DENSE, bottom=BOTTOM, hidden=TOP)

        model, self._clock = shard(build, workload=WORKLOAD, **options), Clock()
        if not shortcut:  # as between hosts
            model._team.shortcut = None
        tables = set(model.module.embeddings.parameters())
        dense = [weight for weight in model.parameters() if weight not in tables]
        self._trainer = train.Trainer(
            model,
            step,
            [torch.optim.Adam(dense, fused=True), RowwiseAdagrad(model, LR)],
            hooks=[self._clock, train.NonFiniteGuard(), *hooks],
            train_metrics=MetricSet([Task("click")], ["ne", "calibration", "auc"], window=10**6),
        )
        self._data = [
            (x, SparseBatch(NAMES, ids, functional.pad(lengths.cumsum(0), (1, 0))), y)
            for x, ids, lengths, y in data
        ]

    def turn(self, validate=False):
        """When each step ended."""
        self._clock.times = []
        self._trainer.fit(self._data * 2, self._data[:1] if validate else None)
        return self._clock.times


class TorchRec:
    def __init__(self, data, pipelined):
        import torchrec
        from torch.distributed.optim import _apply_optimizer_in_backward
        from torchrec.datasets.utils import Batch
        from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
        from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
        from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
        from torchrec.distributed.planner.types import ParameterConstraints
        from torchrec.metrics import metrics_config as config
        from torchrec.metrics.metric_module import RecMetricModule, generate_metric_module
        from torchrec.models import dlrm
        from torchrec.optim.optimizers import in_backward_optimizer_filter
        from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

        cpu, size = torch.device("cpu"), len(data[0][0])
        configs = [
            torchrec.EmbeddingBagConfig(t.rows, t.dim, t.name, feature_names=[t.name])
            for t in WORKLOAD.tables
        ]
        tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        model = dlrm.DLRMTrain(dlrm.DLRM(tables, DENSE, [*BOTTOM, WORKLOAD.D], [*TOP, 1], cpu))
        _apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": LR})
        fused = ParameterConstraints(compute_kernels=["fused"], pooling_factors=[20])
        topology = Topology(RANKS, "cpu")
        sharders = [EmbeddingBagCollectionSharder()]
        plan = EmbeddingShardingPlanner(topology, size, constraints=dict.fromkeys(NAMES, fused))
        plan = plan.collective_plan(model, sharders, distributed.group.WORLD)
        self._model = DistributedModelParallel(model, device=cpu, plan=plan, sharders=sharders)
        dense = dict(in_backward_optimizer_filter(self._model.named_parameters())).values()
        self._optimizer = torch.optim.Adam(dense, fused=True)
        task, kinds = (
            config.RecTaskInfo("click", "label", "prediction", "weight"),
            config.RecMetricEnum,
        )
        wanted = {
            k: config.RecMetricDef([task], window_size=10**6)
            for k in (kinds.NE, kinds.CALIBRATION, kinds.AUC)
        }
        self._metrics = generate_metric_module(
            RecMetricModule,
            config.MetricsConfig([task], wanted),
            size,
            RANKS,
            distributed.get_rank(),
            {},
            cpu,
        )
        self._make = lambda: [
            Batch(x, torchrec.KeyedJaggedTensor(NAMES, ids, lengths=lengths), y)
            for x, ids, lengths, y in data * 2
        ]
        self._pipeline = (
            TrainPipelineSparseDist(self._model, self._optimizer, cpu) if pipelined else None
        )

    def turn(self):
        times, batches = [], iter(self._make())
        for _ in range(2 * BATCHES):
            if self._pipeline is None:
                self._optimizer.zero_grad()
                loss, (_, logits, labels) = self._model(next(batches))
                loss.backward()
                self._optimizer.step()
            else:
                _, logits, labels = self._pipeline.progress(batches)
            self._metrics.update(
                {"prediction": logits.sigmoid(), "label": labels, "weight": torch.ones_like(labels)}
            )
            times.append(perf_counter())
        return times


def speed(folder):
    data = own_batches()
    sides = {
        "Recloom": Recloom(data),
        "Recloom, by Gloo alone": Recloom(data, shortcut=False),
        "Recloom, by Gloo in bfloat16": Recloom(data, shortcut=False, wire_dtype=torch.bfloat16),
        "Recloom, every table by rows": Recloom(data, pins=dict.fromkeys(NAMES, "row")),
        "TorchRec": TorchRec(data, pipelined=False),
        "TorchRec, TrainPipelineSparseDist": TorchRec(data, pipelined=True),
    }
    steps = {name: [] for name in sides}
    for turn, (name, side) in itertools.product(range(TURNS + 1), sides.items()):
        distributed.barrier()
        seconds = np.diff(side.turn())[1:-2]  # the ends of a turn fill and drain a pipeline
        steps[name] += seconds.tolist() if turn else []
    if not distributed.get_rank():
        peer = min(median(own) for name, own in steps.items() if name.startswith("TorchRec"))
        print_header("Side", "Step, ms", "Speed against TorchRec's best")
        for name, own in steps.items():
            print_row(name, f"{1e3 * median(own):.1f}", f"{peer / median(own):.2f}x")


def memory(folder):
    def peak():
        own = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)
        distributed.all_reduce(own, distributed.ReduceOp.MAX)
        return own.item()

    data, ranks = own_batches(), distributed.get_world_size()
    before = peak()
    hooks = train.Checkpoint(folder / "checkpoints"), train.BestWeights(folder / "best.safetensors")
    side = Recloom(data, *hooks)
    built = peak()
    side.turn(validate=True)
    after, tables = peak(), sum(4 * table.rows * table.dim for table in WORKLOAD.tables) / 1e6
    if not distributed.get_rank():
        added = (f"{x - before:,.0f} ({(x - before) / tables:.0%})" for x in (built, after))
        print_row(str(ranks), f"{tables:,.0f}", f"{before:,.0f}", *added)


def planning():
    rng = np.random.default_rng(0)
    sizes = (10 ** rng.uniform(1, 8.5, 1000)).astype(int).tolist()
    tables = [Table(f"t{n}", rows, int(rng.choice([16, 64, 128]))) for n, rows in enumerate(sizes)]
    traffic = {table.name: (65536, 65536 * int(rng.integers(1, 40))) for table in tables}
    start = perf_counter()
    plan = planner.place(tables, traffic, 128, RowwiseAdagrad, None, None, torch.float32)
    seconds, ranks = perf_counter() - start, plan.describe()["ranks"]
    print(f"1,000 tables on 128 ranks: {seconds:.2f} s. The busiest rank against the mean:")
    for key in ("memory_bytes", "lookups", "traffic_bytes"):
        values = [rank[key] for rank in ranks]
        print(f"  {key}: {max(values) / np.mean(values):.2f}x")


def _rank(rank, function, ranks, folder):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)  # TorchRec's, of the placements that its planner rules out
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/meeting", world_size=ranks, rank=rank)
    function(Path(folder))
    distributed.barrier()
    distributed.destroy_process_group()


def on_ranks(function, ranks):
    with tempfile.TemporaryDirectory() as folder:
        multiprocessing.spawn(_rank, (function, ranks, folder), ranks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["speed", "memory", "planner"])
    parts = parser.parse_args().parts
    os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    if "speed" in parts:
        on_ranks(speed, RANKS)
    if "memory" in parts:
        print("Peak resident megabytes of the largest rank; in brackets, the share of the tables.")
        print_header(
            "Ranks", "Tables", "Before the model", "Added by building", "And by training and saving"
        )
        for ranks in (1, RANKS):
            on_ranks(memory, ranks)
    if "planner" in parts:
        planning()


if __name__ == "__main__":
    main()
