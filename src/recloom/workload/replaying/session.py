"""A whole replay: check the memory, build every contender, time them, and report."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from recloom.errors import UserError, is_whole_number
from recloom.profiler import Profiler, annotate
from recloom.workload import memory
from recloom.workload.generation import Batch
from recloom.workload.replaying import settings, traffic
from recloom.workload.replaying.peers import PEERS
from recloom.workload.replaying.settings import Model, Setting
from recloom.workload.replaying.sides import Recloom, Side
from recloom.workload.replaying.timing import Contender, Times, measure
from recloom.workload.workload import Workload

_OWN = "Recloom"
_SIDES: dict[str, type[Side]] = {_OWN: Recloom, **PEERS}


def replay(
    workload: Workload,
    *,
    index_dtypes: Sequence[str] = (),
    table_dtypes: Sequence[str] = (),
    optimizers: Sequence[str] = (),
    threads: Sequence[int] | int = (),
    peers: Sequence[str] = (),
    seconds: float = 3,
    batches: int = 16,
    seed: int = 0,
    trace: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Time every combination of the settings, and return what `recloom replay --json` prints.

    Args:
        index_dtypes: "int32" or "int64", for ids and offsets. By default, as recorded.
        table_dtypes: "float32", "bfloat16", "float16", or for lookups alone "int8" or "int4". By
            default, as recorded.
        optimizers: Names from `recloom.embedding`. By default, "RowwiseAdagrad".
        threads: By default, PyTorch's own count.
        peers: "FBGEMM" or "PyTorch", to time beside each setting.
        seconds: The least time to measure for, in all.
        batches: How many batches to make. Every contender steps through them in each turn.
        trace: Also write a trace of one more turn of each setting to this file.
    """
    if not isinstance(workload, Workload):
        raise TypeError(f"Expected a Workload, got {workload!r:.80}. Workload.load reads a file.")
    if not all(is_whole_number(value, or_bool=True) for value in (batches, seed)):
        raise TypeError(f"batches and seed must be whole numbers, got {batches!r} and {seed!r}.")
    if not (batches >= 1 and seed >= 0 and 0 <= seconds < math.inf):
        raise UserError("batches must be at least 1, and seed and seconds finite and at least 0.")
    if trace is not None and (Path(trace).is_dir() or not Path(trace).parent.is_dir()):
        raise UserError(f"The trace cannot be written to {trace}. Name a file in a folder.")
    threads = [threads] if isinstance(threads, int) else threads
    chosen = settings.combine(workload, index_dtypes, table_dtypes, optimizers, threads)
    names = [_OWN, *settings.chosen("peer", peers, PEERS)]
    models = dict.fromkeys(setting.model for setting in chosen)
    runs = [(name, model) for model in models for name in names]
    _require_memory(workload, runs[:1], 1, batches)  # before any Table, which has limits of its own
    made = workload.batches(batches, seed)
    refusals = {run: _SIDES[run[0]].refusal(workload, run[1]) for run in runs}
    runs = [run for run in runs if refusals[run] is None]
    _require_memory(workload, runs, len(chosen) * len(names), batches)

    rates = {count: traffic.bandwidth(count) for count in {setting.threads for setting in chosen}}
    data = list(made)
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.manual_seed(seed % 2**63)
        sides = {(name, model): _SIDES[name](workload, model) for name, model in runs}
        contenders = {
            (name, setting): Contender(side, _converted(data, setting), setting.threads)
            for setting in chosen
            for name in names
            if (side := sides.get((name, setting.model))) is not None
        }
        times = dict(zip(contenders, measure([*contenders.values()], seconds), strict=True))
        if trace is not None:
            _write_trace({setting: contenders[_OWN, setting] for setting in chosen}, trace)

    moved = traffic.Traffic(workload, data)
    results: list[dict[str, Any]] = [
        _result(workload, setting, times[_OWN, setting], moved, rates[setting.threads])
        | {
            "peers": {
                name: times.get((name, setting)) or {"cannot_run": refusals[name, setting.model]}
                for name in names[1:]
            }
        }
        for setting in chosen
    ]
    trained = [i for i, result in enumerate(results) if result["step_ms"]]
    return {
        "features": workload.T,
        "tables": len(workload.embedding_specs),
        "rows": sum(rows for rows, _ in workload.embedding_specs),
        "lookups": moved.lookups,
        "distinct_rows": float(moved.distinct.sum()),
        "results": results,
        "fastest": min(trained, key=lambda i: results[i]["step_ms"]["median"], default=None),
    }


def _require_memory(
    workload: Workload, runs: Sequence[tuple[str, Model]], contenders: int, batches: int
) -> None:
    need = sum(_SIDES[name].memory_bytes(workload, model) for name, model in runs)
    if any(model.bits for _, model in runs):  # made from float32 tables
        need += memory.table_bytes(workload, "float32")
    ids, output = sum(memory.lookups(workload)), 4 * traffic.output_values(workload)
    inputs = (contenders + 1) * batches * (12 * ids + 8 * sum(workload.batch_params.Bs))
    working = inputs + (contenders + 2) * output + memory.generation_bytes(workload)
    if any(name == "PyTorch" for name, _ in runs):  # a gradient row for each id, and its copies
        working += 3 * 4 * ids * max(workload.Ds)
    if working > need:
        fix = "Most of it is for the batches (Bs and Ls): use --scale-batch, or fewer --batches."
    else:
        fewer = ", or compare fewer settings and peers at once" if len(runs) > 1 else ""
        fix = f"Most of it is for the tables (Es and Ds): use --scale-rows{fewer}."
    memory.require(math.ceil(need + working), "This replay", fix)


def _converted(batches: Sequence[Batch], setting: Setting) -> list[Batch]:
    index, offset = getattr(torch, setting.index_dtype), getattr(torch, setting.offset_dtype)
    return [(ids.to(index), offsets.to(offset), weights) for ids, offsets, weights in batches]


def _write_trace(contenders: Mapping[Setting, Contender], path: str | os.PathLike[str]) -> None:
    with Profiler() as profiler:
        for setting, contender in contenders.items():
            with annotate("recloom.replay", **_named(setting)):
                contender.turn()
    profiler.export(path)


def _named(setting: Setting) -> dict[str, Any]:
    return {
        "index_dtype": setting.index_dtype,
        "offset_dtype": setting.offset_dtype,
        "table_dtype": setting.model.table_dtype,
        "optimizer": setting.model.optimizer,
        "threads": setting.threads,
    }


def _result(
    workload: Workload,
    setting: Setting,
    times: Times,
    moved: traffic.Traffic,
    bandwidth: tuple[float, float],
) -> dict[str, Any]:
    forward, update = moved.bytes_moved(setting)
    tables, state = setting.model.memory_bytes(workload)
    return {
        **_named(setting),
        **times,
        "lookups_per_second": moved.lookups
        / (times["step_ms"] or times["forward_ms"])["median"]
        * 1e3,
        "forward_gb_per_second": forward / times["forward_ms"]["median"] / 1e6,
        "update_gb_per_second": times["update_ms"] and update / times["update_ms"]["median"] / 1e6,
        "machine_read_gb_per_second": bandwidth[0] / 1e9,
        "machine_rewrite_gb_per_second": bandwidth[1] / 1e9,
        "table_bytes": tables,
        "optimizer_bytes": state,
    }
