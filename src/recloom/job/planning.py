"""Planning a workload file from a command's options."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from recloom import sharding
from recloom.errors import UserError
from recloom.job.run_files import workload_of
from recloom.workload import Workload
from recloom.workload.replaying.settings import OPTIMIZERS, chosen


def plan_file(
    file: Path,
    ranks: int,
    memory_gb: float | None,
    optimizer: str,
    pins: Iterable[str],
    wire_dtype: str,
) -> dict[str, Any]:
    """`pins` are "table=place"."""
    places: dict[str, Any] = {}
    for pin in pins:
        name, _, place = pin.rpartition("=")
        if not name:
            raise UserError(f"--pin takes table=place, as in user=row or item=0; got {pin!r}.")
        places[name] = int(place) if place.isdecimal() else place
    [optimizer] = chosen("optimizer", [optimizer], OPTIMIZERS)
    [wire_dtype] = chosen("wire dtype", [wire_dtype], ("float32", "bfloat16"))
    return sharding.plan(
        Workload.load(workload_of(file)),
        ranks,
        optimizer=OPTIMIZERS[optimizer],
        memory=None if memory_gb is None else memory_gb * 1e9,
        pins=places,
        wire_dtype=getattr(torch, wire_dtype),
    ).describe()
