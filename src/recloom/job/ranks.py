"""A job on several ranks: meeting the others, and sharding its model."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import distributed, nn

from recloom import embedding
from recloom._distributed.group import ProcessGroup
from recloom.data.encoder import Shape
from recloom.data.rows import Rows
from recloom.errors import UserError, suggest
from recloom.job.config import Config
from recloom.job.device import choose_device
from recloom.job.launch import Place
from recloom.job.model import table_names
from recloom.sharding import RankError, ShardedModel
from recloom.sharding.sharder import shard_on


@contextmanager
def joined(config: Config, place: Place) -> Iterator[ProcessGroup]:
    """Set this process up for its place. Losing another rank becomes a `RankError`."""
    shares_the_cores = place.ranks > 1 and not place.by_torchrun  # which sets the threads itself
    if config.run.threads or shares_the_cores:
        torch.set_num_threads(config.run.threads or max(1, torch.get_num_threads() // place.ranks))
    if place.ranks == 1:
        yield ProcessGroup(choose_device(config.run.device))
        return
    if not place.by_torchrun:  # on one host, nothing needs to listen to the network
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    timeout, process_group = config.sharding.timeout, ProcessGroup()
    try:
        distributed.init_process_group(
            "gloo", place.meeting, timedelta(seconds=timeout), place.ranks, place.rank
        )
        process_group = ProcessGroup.of_all_ranks(torch.device("cpu"), timeout)
        place.met = True
        device = process_group.together(lambda: choose_device(config.run.device, place.local_rank))
        if len(set(process_group.gather(device.type.encode()))) > 1:
            raise UserError("Some ranks have a GPU and others do not. Pass --device cpu.")
        yield process_group if device.type == "cpu" else ProcessGroup.of_all_ranks(device, timeout)
    except RuntimeError as error:
        if (lost := _as_lost_rank(error, timeout)) is None:
            raise
        raise RankError(" ".join([str(lost), *place.casualties()])) from error
    finally:
        process_group.leave()
        if distributed.is_initialized():
            distributed.destroy_process_group()


def _as_lost_rank(error: RuntimeError, timeout: float) -> RankError | None:
    if isinstance(error, RankError):
        return error
    text = str(error).lower()
    if not (isinstance(error, distributed.DistError) or "gloo" in text):  # it has no error class
        return None
    if "timed out" in text or "timeout" in text:
        return RankError.silent("Another rank", timeout)
    if "by peer" in text or "broken pipe" in text or "closed" in text:
        return RankError.gone("Another rank")
    return RankError(f"The ranks cannot reach each other: {str(error).splitlines()[0]}")


def sharded(
    build: Callable[[], nn.Module],
    config: Config,
    shape: Shape,
    rows: Rows,
    process_group: ProcessGroup,
) -> ShardedModel:
    """The planner gets each column's true number of ids in a batch."""
    settings, names = config.sharding, table_names(shape)
    for column, pin in settings.pins.items():
        if column not in names:
            raise UserError(f"sharding.pins: no table is for {column!r}. {suggest(column, names)}")
        if isinstance(pin, int) and pin >= process_group.size:
            raise UserError(
                f"sharding.pins puts {column!r} on rank {pin}, but the ranks are 0 to "
                f"{process_group.size - 1}. Change that, or drop all pins with "
                "--set 'sharding.pins={}'."
            )
    size = min(int(config.training.batch_size), len(rows))
    lengths = {
        name: len(ids) / len(rows) for name, (ids, _) in zip(shape.lists, rows.lists, strict=True)
    }
    loads: dict[str, tuple[float, float]] = {}  # each table's bags and ids
    for feature, table in shape.features.items():
        bags, ids = loads.get(names[table], (0, 0))
        loads[names[table]] = bags + size, ids + size * lengths.get(feature, 1)
    return shard_on(
        process_group,
        build,
        getattr(embedding, config.training.sparse_optimizer),
        loads,
        settings.memory_gb * 1e9 or None,
        {names[column]: pin for column, pin in settings.pins.items()},
        getattr(torch, settings.wire_dtype),
    )
