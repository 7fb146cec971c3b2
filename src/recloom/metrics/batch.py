"""One task's rows of one update, and what may be wrong with them."""

import math
import sys
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from recloom._torch.devices import where_float64_works
from recloom.metrics.definitions import Range
from recloom.metrics.plan import Pass, Plan

PerTask = Mapping[str, Tensor]
WEIGHTS: Range = (0, sys.float_info.max)
INPUTS = ("predictions", "labels", "weights", "segments")  # those whose values are checked


class Batch(NamedTuple):
    """Vectors of one length on one device. What the task does not use is None."""

    p: Tensor
    y: Tensor
    w: Tensor | None
    segments: Tensor | None = None
    groups: Tensor | None = None

    def floats(self) -> tuple[Tensor, Tensor, Tensor]:
        p, y = self.p.detach().double(), self.y.detach().double()
        return p, y, torch.ones_like(y) if self.w is None else self.w.detach().double()


def read(
    plan: Plan,
    p: Tensor,
    y: Tensor,
    weights: PerTask | Tensor | None,
    segments: PerTask | Tensor | None,
    groups: PerTask | Tensor | None,
) -> Batch:
    """Check all that can be checked without reading a value."""
    y = _vector(plan, "labels", y, None)
    if plan.has_classes:
        p, y = rank_classes(plan, p, y)
    w = None if weights is None else _of_task(plan, weights)
    return Batch(
        _vector(plan, "predictions", p, y),
        y,
        None if w is None else _vector(plan, "weights", w, y),
        _ids(plan, "segments", segments, y) if plan.segments else None,
        _ids(plan, "groups", groups, y) if plan.grouped else None,
    )


def _of_task(plan: Plan, given: PerTask | Tensor | None) -> Tensor | None:
    return given.get(plan.name) if isinstance(given, (dict, Mapping)) else given


def _vector(plan: Plan, what: str, values: Tensor, labels: Tensor | None) -> Tensor:
    if not isinstance(values, Tensor) or values.dtype.is_complex or values.layout != torch.strided:
        got = f"{values.layout} {values.dtype}" if isinstance(values, Tensor) else type(values)
        raise TypeError(f"Task {plan.name!r}: {what} must be a tensor, dense and real; got {got}.")
    values = where_float64_works(values)
    if values.dim() != 1:
        if sum(size > 1 for size in values.shape) > 1:
            raise ValueError(
                f"Task {plan.name!r}: {what} have shape {list(values.shape)}. Pass one value per "
                "row; flatten() them if each element is a row."
            )
        values = values.reshape(-1)
    if labels is None:
        return values
    if values.numel() != labels.numel():
        raise ValueError(
            f"Task {plan.name!r} has {values.numel()} {what} and {labels.numel()} labels. "
            "Pass one of each per row."
        )
    if not (values.is_cpu and labels.is_cpu) and values.device != labels.device:
        raise ValueError(
            f"Task {plan.name!r} has {what} on {values.device} and labels on {labels.device}. "
            "Move them to one device."
        )
    return values


def _ids(plan: Plan, what: str, given: PerTask | Tensor | None, labels: Tensor) -> Tensor:
    if (values := _of_task(plan, given)) is None:
        raise ValueError(f"Task {plan.name!r} has a metric that needs update(..., {what}=ids).")
    values = _vector(plan, what, values, labels)
    if values.dtype.is_floating_point and values.numel():  # large ids would have merged
        raise TypeError(f"Task {plan.name!r}: {what} must be integers, got {values.dtype}.")
    return values.long()


def rank_classes(plan: Plan, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, how many classes outscore the true one, and how many have just its score.

    That is all that recall at k needs, so a window need not hold every class's score. Bad scores
    become NaN and bad labels 0, which the usual checks then refuse.
    """
    if not isinstance(scores, Tensor) or scores.dim() != 2 or not scores.shape[1]:
        raise ValueError(f"Task {plan.name!r}: predictions must be a [rows, classes] tensor.")
    _vector(plan, "predictions", scores[:, 0], labels)
    scores, labels = where_float64_works(scores.detach()), labels.detach().double()
    known = (labels >= 0) & (labels < scores.shape[1]) & (labels == labels.round())
    own = scores.gather(1, torch.where(known, labels, 0).long()[:, None])
    higher = torch.where(scores.isnan().any(1), math.nan, (scores > own).sum(1).float())
    tied = (scores == own).sum(1).clamp(min=1).float() * known
    return higher, torch.where(labels.isnan(), math.nan, tied)


def counted(y: Tensor, w: Tensor) -> Tensor:
    return ~y.isnan() & (w != 0)


def faulty(step: Pass, p: Tensor, y: Tensor, w: Tensor, segments: Tensor | None) -> Tensor:
    """For each of `INPUTS`, along a new first axis, the rows that count and are out of range."""
    ranges = [step.predictions, step.labels, WEIGHTS, (0, step.segments - 1)]
    valid = [
        torch.ones_like(p, dtype=torch.bool) if values is None else values.clamp(*span) == values
        for values, span in zip((p, y, w, segments), ranges, strict=True)
    ]
    return ~torch.stack(valid) & counted(y, w)


def complaint(plan: Plan, kind: int, detail: str) -> str:
    """The message for a fault in `INPUTS[kind]`."""
    if plan.has_classes:
        rules = ["must not be NaN", "must be a class's index, or NaN if missing"]
    elif plan.predictions == (0, 1):
        rules = ["must be probabilities", f"must be {_within(plan.labels)}, or NaN if missing"]
    else:
        rules = [
            f"must be {_within(plan.predictions)}",
            f"must be {_within(plan.labels)}, or NaN if missing",
        ]
    rules += [f"must be {_within(WEIGHTS)}", f"must be from 0 to {plan.segments - 1}"]
    hint = " Apply a sigmoid to logits." if rules[kind].endswith("probabilities") else ""
    return f"Task {plan.name!r}: {INPUTS[kind]} {rules[kind]}, but {detail}.{hint}"


def raise_first_fault(plan: Plan, batch: Batch) -> None:
    p, y, w = batch.floats()
    for kind, row in faulty(plan.passes[0], p, y, w, batch.segments).nonzero()[:1].tolist():
        values = (p, y, w, batch.segments)[kind]
        hidden = values is None or (plan.has_classes and kind < 2)
        value = "is not" if hidden or values is None else f"has {values[row].item()}"
        raise ValueError(complaint(plan, kind, f"row {row} {value}"))


def _within(span: Range) -> str:
    low, high = (abs(bound) < sys.float_info.max for bound in span)
    if low and high:
        return f"from {span[0]:g} to {span[1]:g}"
    return "finite" + f" and at least {span[0]:g}" * low + f" and at most {span[1]:g}" * high
