"""The bytes that a step must move, and the rate at which this machine can move them."""

from collections.abc import Callable, Sequence
from time import perf_counter

import numpy as np
import torch

from recloom.workload import memory
from recloom.workload.generation import Batch
from recloom.workload.replaying.settings import Setting
from recloom.workload.replaying.sides import by_feature
from recloom.workload.replaying.timing import threads_set_to
from recloom.workload.workload import Workload

STREAM_BYTES = 1 << 30  # far more than any processor's cache


def bandwidth(threads: int) -> tuple[float, float]:
    """Bytes a second when streaming: read only, and read and written in place."""
    values = torch.ones(int(min(STREAM_BYTES, memory.available() / 2)) // 4, dtype=torch.float32)

    def rate(action: Callable[[], object]) -> float:
        seconds = []
        for _ in range(5):
            start = perf_counter()
            action()
            seconds.append(perf_counter() - start)
        return values.nbytes / min(seconds)

    with threads_set_to(threads):
        return rate(values.sum), 2 * rate(values.neg_)


def output_values(workload: Workload) -> float:
    """In a mean batch."""
    pairs = zip(workload.batch_params.Bs, memory.lookups(workload), strict=True)
    return sum(
        dim * (ids if workload.recloom.tables[table].pooling == "none" else bags)
        for (bags, ids), dim, table in zip(
            pairs, workload.Ds, workload.feature_table_map, strict=True
        )
    )


class Traffic:
    """Counts ids, outputs, and each distinct row once: a repeated row can come from a cache."""

    def __init__(self, workload: Workload, batches: Sequence[Batch]) -> None:
        self._workload = workload
        self.lookups = sum(len(indices) for indices, _, _ in batches) / len(batches)
        self.distinct = np.zeros(len(workload.embedding_specs))  # of each table
        for batch in batches:
            parts: list[list[torch.Tensor]] = [[] for _ in self.distinct]
            for feature, (indices, _, _) in enumerate(by_feature(workload, batch)):
                parts[workload.feature_table_map[feature]].append(indices)
            self.distinct += [len(np.unique(torch.cat(own).numpy())) for own in parts]
        self.distinct /= len(batches)

    def bytes_moved(self, setting: Setting) -> tuple[float, float]:
        """By a forward pass, and by an update."""
        workload, model = self._workload, setting.model
        rows = state = 0.0
        tables = zip(self.distinct, workload.embedding_specs, workload.recloom.tables, strict=True)
        for distinct, (_, dim), table in tables:
            rows += distinct * memory.row_bytes(dim, model.table_dtype or table.dtype)
            state += distinct * model.state_bytes(1, dim)
        per_id = getattr(torch, setting.index_dtype).itemsize + 4 * workload.weighted
        offsets = getattr(torch, setting.offset_dtype).itemsize * sum(workload.batch_params.Bs)
        output = 4 * output_values(workload)
        return self.lookups * per_id + offsets + rows + output, output + 2 * (rows + state)
