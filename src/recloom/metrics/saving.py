"""A `State` as a flat dictionary of tensors, which safetensors and `torch.save` can both hold."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from recloom.metrics.batch import Batch, faulty
from recloom.metrics.history import one_batch, write_ids, write_values
from recloom.metrics.plan import ROWS
from recloom.metrics.sketch import LEVELS, Sketch
from recloom.metrics.state import State
from recloom.metrics.timeline import Clock, Timeline

FORMAT = 1


def save(state: State) -> dict[str, Tensor]:
    text = json.dumps({"format": FORMAT, **state.description()}).encode()
    counters, updates = [state.clock.seconds, state.timed_rows], state.clock.updates
    saved = {
        "description": torch.frombuffer(bytearray(text), dtype=torch.uint8),
        "counters": torch.tensor(counters, dtype=torch.float64, device="cpu"),
        "timeline": torch.from_numpy(state.timeline.entries(updates)),
    }
    for number, (plan, task) in enumerate(zip(state.plans, state.tasks, strict=True)):
        sums = state.sums[number].cpu()
        rows = one_batch(task.history.newest(task.rows_needed()))
        counts = [sums[ROWS].item(), state.warmup_rows[number].item(), task.pending]
        own = {
            "counts": sums.new_tensor(counts),
            "faults": state.faults[number],
            "timeline": torch.from_numpy(task.timeline.entries(updates)),
            **{f"sums.{metric.name}": sums[plan.all_columns(metric)] for metric in plan.summed},
            **{f"rows.{name}": values for name, values in rows._asdict().items()},
            **{f"sketch.{name}": values for name, values in task.sketch._asdict().items()},
        }
        saved |= {f"{plan.name}/{key}": value for key, value in own.items() if value is not None}
    return {key: value.to("cpu", copy=True).contiguous() for key, value in saved.items()}


def load(state: State, saved: Mapping[str, Tensor]) -> None:
    """Fill a new state."""
    expected = save(state)
    if not all(isinstance(value, Tensor) for value in saved.values()):
        raise TypeError("A MetricSet's state holds only tensors. Pass what state_dict() gave.")
    if "description" in saved:
        _check_description(state.description(), saved["description"])
    if odd := sorted(expected.keys() ^ saved.keys()):
        problem = "lacks" if odd[0] in expected else "has the unknown key"
        raise ValueError(f"The state {problem} {odd[0]!r}. Pass all of a MetricSet's state_dict().")
    for key, blank in expected.items():
        # Only the first axis of what starts empty can have grown.
        fixed = slice(1 if key == "description" or not blank.numel() else 0, None)
        value = saved[key]
        if value.dim() != blank.dim() or value.shape[fixed] != blank.shape[fixed]:
            raise ValueError(f"The saved {key!r} has another shape. Was that metric redefined?")
    saved = {
        key: value.detach().to("cpu", None if "/rows." in key else expected[key].dtype, copy=True)
        for key, value in saved.items()
    }

    for key, value in saved.items():
        if (
            key.endswith(("counters", "counts", "timeline", "weights"))
            and not value.isfinite().all()
        ):
            raise ValueError(f"The saved state is damaged: {key!r} is not finite.")
    seconds, timed_rows = saved["counters"].tolist()
    # A new process starts cold again, and the time since the save is not its own.
    state.clock = Clock(state.settings.warmup, seconds)
    state.timed_rows = int(timed_rows)
    state.timeline = Timeline(state.settings.window, saved["timeline"].numpy())
    for number, plan in enumerate(state.plans):
        prefix = f"{plan.name}/"
        own = {key[len(prefix) :]: saved[key] for key in saved if key.startswith(prefix)}
        _load_task(state, number, own)


def _load_task(state: State, number: int, saved: Mapping[str, Tensor]) -> None:
    plan, task = state.plans[number], state.tasks[number]
    state.sums[number, ROWS], state.warmup_rows[number], pending = saved["counts"]
    for metric in plan.summed:
        state.sums[number, plan.all_columns(metric)] = saved[f"sums.{metric.name}"]
    state.faults[number] = saved["faults"]
    task.timeline = Timeline(state.settings.window, saved["timeline"].numpy())
    task.sketch = Sketch(*(saved[f"sketch.{name}"] for name in Sketch._fields))
    task.pending = int(pending)
    rows = Batch._make(saved.get(f"rows.{name}") for name in Batch._fields)
    count = len(rows.p)
    windowed = min(task.timeline.rows(), state.settings.window)
    if (
        any(column is not None and len(column) != count for column in rows)
        or not 0 <= task.pending <= count
        or windowed > count
        or len(task.sketch.keys) != len(task.sketch.weights)
        or len(task.sketch.keys) > LEVELS * state.settings.bins
        or not 0 <= task.sketch.shift < 64
    ):
        raise ValueError(f"The saved state of task {plan.name!r} is damaged: its parts disagree.")
    if count:
        if faulty(plan.passes[0], *rows.floats(), rows.segments).any():
            raise ValueError(f"The saved state of task {plan.name!r} is damaged: a row is invalid.")
        slot = task.history.reserve(rows, count)
        write_values(slot, rows)
        write_ids(slot, rows)
        task.history.commit(count)


def _check_description(own: dict[str, Any], stored: Tensor) -> None:
    try:
        described = json.loads(stored.cpu().numpy().tobytes())
        newer = described["format"] > FORMAT
    except (ValueError, LookupError, TypeError):
        raise ValueError("The saved state is damaged: its description is unreadable.") from None
    if newer:
        raise ValueError(f"The state has format {described['format']}. Upgrade Recloom to load it.")
    for key, value in own.items():
        if described.get(key) != value:
            raise ValueError(
                f"The saved {key} is {described.get(key)}, but here it is {value}. Build the "
                "MetricSet as it was built then."
            )
