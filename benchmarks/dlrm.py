"""The same DLRM training step in Recloom and in TorchRec, on any number of ranks."""

import itertools
import logging
import os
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
from recloom import train
from recloom.embedding import (
    SGD,
    CombinedOptimizer,
    EmbeddingCollection,
    RowwiseAdagrad,
    SparseBatch,
    replace_embeddings,
)
from recloom.metrics import MetricSet, Task
from recloom.models import DLRM
from recloom.sharding import shard

BATCH, DENSE, TURNS, LR = 2048, 13, 7, 0.05


class Job:
    """The bottom MLP ends in one more layer, of the tables' dim, and the top in one logit."""

    def __init__(self, workload, bottom, top):
        standard, _ = case(workload)
        self.workload = standard.scaled(batch=BATCH / standard.batch_params.B)
        self.names = [table.name for table in standard.tables]
        self.bottom, self.top = bottom, top


JOBS = {
    "dlrm-multihot": Job("multihot", [128], [256, 128]),
    "dlrm-kaggle": Job("onehot", [512, 256, 64], [512, 256]),
}


def own_batches(job):
    """This rank's share: (numbers, ids, bag lengths, labels)."""
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    torch.manual_seed(rank)
    size, result = BATCH // ranks, []
    for indices, _, _ in job.workload.batches(BATCHES):
        ids = indices.view(len(job.names), ranks, size, -1)[:, rank]
        lengths = torch.full((len(job.names) * size,), ids.shape[-1])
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
    def __init__(self, job, data, *hooks, shortcut=True, **options):
        def build():
            return DLRM(
                EmbeddingCollection(job.workload.tables), DENSE, bottom=job.bottom, hidden=job.top
            )

        alone, self._clock = distributed.get_world_size() == 1, Clock()
        model = build() if alone else shard(build, workload=job.workload, **options)
        if not shortcut:  # as between hosts
            model._process_group.shortcut = None
        dense = [weight for name, weight in model.named_parameters() if "embeddings." not in name]
        self._trainer = train.Trainer(
            model,
            step,
            [torch.optim.Adam(dense, fused=True), RowwiseAdagrad(model, LR)],
            hooks=[self._clock, train.NonFiniteGuard(), *hooks],
            train_metrics=MetricSet([Task("click")], ["ne", "calibration", "auc"], window=10**6),
        )
        self._data = [
            (x, SparseBatch(job.names, ids, functional.pad(lengths.cumsum(0), (1, 0))), y)
            for x, ids, lengths, y in data
        ]

    def turn(self, validate=False):
        """When each step ended."""
        self._clock.times = []
        self._trainer.fit(self._data * 2, self._data[:1] if validate else None)
        return self._clock.times


class TorchRec:
    def __init__(self, job, data, pipelined):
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

        cpu, size, ranks = torch.device("cpu"), len(data[0][0]), distributed.get_world_size()
        configs = [
            torchrec.EmbeddingBagConfig(t.rows, t.dim, t.name, feature_names=[t.name])
            for t in job.workload.tables
        ]
        tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        model = dlrm.DLRMTrain(
            dlrm.DLRM(tables, DENSE, [*job.bottom, job.workload.D], [*job.top, 1], cpu)
        )
        _apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": LR})
        fused = ParameterConstraints(
            compute_kernels=["fused"], pooling_factors=[job.workload.pooling_params.L]
        )
        topology = Topology(ranks, "cpu")
        sharders = [EmbeddingBagCollectionSharder()]
        plan = EmbeddingShardingPlanner(topology, size, constraints=dict.fromkeys(job.names, fused))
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
            ranks,
            distributed.get_rank(),
            {},
            cpu,
        )
        self._make = lambda: [
            Batch(x, torchrec.KeyedJaggedTensor(job.names, ids, lengths=lengths), y)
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


class Unsharded:
    """One of TorchRec's own models, in a plain loop with SGD. Its gradients are sparse."""

    def __init__(self, job, data, name, replaced):
        import torchrec
        from torchrec.models import dlrm

        configs = [torchrec.EmbeddingBagConfig(t.rows, t.dim, t.name) for t in job.workload.tables]
        tables = torchrec.EmbeddingBagCollection(configs)
        for bag in tables.embedding_bags.values():
            bag.sparse = True  # Dense gradients would be many times slower.
        layers = [*job.bottom, job.workload.D], [*job.top, 1], *[2, 128] * (name == "DLRM_DCN")
        self._model = getattr(dlrm, name)(tables, DENSE, *layers)
        self._optimizer = torch.optim.SGD(self._model.parameters(), 0.01)
        if replaced:
            sparse = SGD(replace_embeddings(self._model), 0.01)
            self._optimizer = CombinedOptimizer(self._optimizer, sparse)
        self._data = [
            (x, torchrec.KeyedJaggedTensor(job.names, ids, lengths=lengths), y)
            for x, ids, lengths, y in data
        ]

    def turn(self):
        times = []
        for dense, sparse, labels in self._data:
            logits = self._model(dense, sparse)[:, 0]
            functional.binary_cross_entropy_with_logits(logits, labels).backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
            times.append(perf_counter())
        return times


def step_seconds(sides):
    """Each side's median, over turns in which the sides alternate."""
    steps = {name: [] for name in sides}
    for turn, (name, side) in itertools.product(range(TURNS + 1), sides.items()):
        distributed.barrier()
        seconds = np.diff(side.turn())[1:-2]  # the ends of a turn fill and drain a pipeline
        steps[name] += seconds.tolist() if turn else []
    return {name: median(own) for name, own in steps.items()}


def _rank(rank, function, ranks, folder):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)  # TorchRec's, of the placements that its planner rules out
    distributed.init_process_group("gloo", f"file://{folder}/meeting", world_size=ranks, rank=rank)
    function(Path(folder))
    distributed.barrier()
    distributed.destroy_process_group()


def on_ranks(function, ranks):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        multiprocessing.spawn(_rank, (function, ranks, folder), ranks)
