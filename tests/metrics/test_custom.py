"""Users' metrics, and the compiler that fuses their terms."""

import itertools
import math
from unittest import mock

import pytest
import torch

from recloom.metrics import Metric, MetricSet, Task
from recloom.metrics.formulas import sums
from recloom.metrics.kernels import launch, reference
from recloom.metrics.kernels.expressions import trace
from tests.metrics.oracle import MODES, close_to, measure

COMPILED = [
    lambda p, y, w: p.log(),
    lambda p, y, w: torch.log(p / y),
    lambda p, y, w: (p / y).clamp(min=1e-9).log(),
    lambda p, y, w: torch.xlogy(y, p / y),
    lambda p, y, w: 2 / (p - y) ** 3 + torch.square(w),
    lambda p, y, w: (p / y).clamp(-1, 2).abs().sqrt(),
    lambda p, y, w: ((p > y) | ~(p / y != 1)) * w,
    lambda p, y, w: p.where((p <= y) & (y >= 0), -y),
    lambda p, y, w: (p > 0.5).where(y > 0.5, w * 10),
    lambda p, y, w: w.where(p > y, 0),
    lambda p, y, w: (p == y).double() - (p / y).isnan() * w,
]
LEFT_TO_PYTORCH = [
    lambda p, y, w: p.tanh(),
    lambda p, y, w: p.abs() ** 0.5,
    lambda p, y, w: (p > 0) + (y > 0),  # "or", not 2
    lambda p, y, w: torch.where(p > y, 0.1, 0.2),  # float32
    lambda p, y, w: torch.add(p, y, alpha=2),
    lambda p, y, w: p * torch.tensor(3.0),
    lambda p, y, w: torch.ones_like(p),
]


@pytest.mark.parametrize("term", COMPILED + LEFT_TO_PYTORCH)
def test_terms_mean_what_they_do_in_pytorch(term):
    assert (trace(term) is not None) == (term in COMPILED)
    seen, values = [], [0, 1, -1, 0.3, 1 - 1e-9, 2**0.5, 5e-320, 1e-300, 1e300]
    metrics = MetricSet([Task("t")], [Metric("m", [term], lambda total: seen.append(total) or 0)])
    for pair in itertools.product(values, repeat=2):
        p, y, w = torch.tensor([*pair, 2], dtype=torch.float64)[:, None].repeat(1, 9)
        metrics.reset()
        metrics.update({"t": p}, {"t": y}, w)
        metrics.compute()
        expected = float(term(p, y, w).double().sum())
        assert seen[-1] == pytest.approx(expected, rel=1e-14, abs=1e-300, nan_ok=True), pair


@pytest.mark.parametrize("mode", MODES)
def test_a_metric_of_ones_own(kernels, mode):
    def error(p, y, w):
        return w * (p.log1p() - y.log1p()) ** 2

    msle = Metric("msle", [error, lambda p, y, w: w], lambda e, w: e / w, labels=(0, math.inf))
    batch = [9.0, 0.0, 1.0], [9.0, math.e - 1, math.nan]
    assert measure(msle, batch, window=2, mode=mode) == close_to(
        {"msle": 0.5, "window_msle": 1}, 1e-6
    )
    assert math.isnan(measure(msle)["msle"])
    with pytest.raises(ValueError, match="labels must be finite and at least 0"):
        measure(msle, ([1.0], [-1.0]))


@pytest.mark.parametrize("term", [lambda p, y, w: p.sum(), lambda p, y, w: p.mul_(2)])
def test_a_term_that_sums_or_writes_is_refused(term):
    with pytest.raises(ValueError, match="Each term of 'm'"):
        MetricSet([Task("t")], [Metric("m", [term], float)])


def test_terms_never_see_what_is_masked_or_refused():
    def loss(p, y, w):
        return torch.nn.functional.binary_cross_entropy(p, y, reduction="none")

    bce = Metric(
        "bce", [loss], lambda total: {"": total, "log": math.log(total)}, predictions=(0, 1)
    )
    results = measure(bce, ([0.5, 9.0], [1, math.nan]))
    assert results == close_to({"bce": math.log(2), "bce/log": math.log(math.log(2))})
    assert math.isnan(measure(bce)["bce"])
    with pytest.raises(ValueError, match="Task 't': predictions must be probabilities"):
        measure(bce, ([2.0], [1.0]))


def test_a_new_set_reads_a_terms_constants_afresh():
    def above(p, y, w):
        return w * (p > cut)

    for cut in (0.5, 0.1):
        assert measure(Metric("m", [above], float), ([0.9, 0.2], [0, 0]))["m"] == 1 + (cut < 0.2)


def test_a_formula_must_take_every_sum():
    with pytest.raises(TypeError, match="The formula of 'm'"):
        MetricSet([Task("t")], [Metric("m", [sums.weight], lambda a, b: a / b)])


def test_the_built_in_terms_all_compile():
    metrics = *sums.PLAIN, *sums.at_threshold(0.5), *sums.recalibrated(0.5)
    assert all(trace(term) for metric in metrics for term in metric.terms)
    assert all(map(trace, sums.multiclass_recall("m", 2).terms))


@pytest.mark.parametrize(("mode", "passes"), list(zip(MODES, [12, 3, 1], strict=True)))
def test_passes_per_update(kernels, mode, passes):
    metrics = MetricSet(map(Task, "abcd"), ["ne", "mse", "accuracy", "auc"], window=9, mode=mode)
    batch = dict.fromkeys("abcd", torch.rand(5))
    where = (launch, "_compiled") if kernels == "compiled" else (reference, "run")
    with mock.patch.object(*where, wraps=getattr(*where)) as launches:
        metrics.update(batch, batch)
    assert launches.call_count == passes
