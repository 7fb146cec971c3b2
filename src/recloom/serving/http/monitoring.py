"""What the server tells Prometheus."""

from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from recloom.serving.http.watching import Watcher

_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class Monitor(Collector):
    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._registry = watcher, prometheus.CollectorRegistry()
        self._seconds = prometheus.Histogram(
            "recloom_request_seconds",
            "From a request's arrival to its answer.",
            ["route"],
            buckets=_BUCKETS,
            registry=self._registry,
        )
        self._errors = prometheus.Counter(
            "recloom_errors", "Requests that failed.", ["route", "status"], registry=self._registry
        )
        prometheus.ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def note(self, route: str, status: int, seconds: float) -> None:
        self._seconds.labels(route).observe(seconds)
        if status >= 400:
            self._errors.labels(route, status).inc()

    def collect(self) -> Iterator[Metric]:
        version = self._watcher.current
        served = GaugeMetricFamily("recloom_model_info", "What is served.", labels=["version"])
        served.add_metric([version.name], 1)
        unseen = GaugeMetricFamily(
            "recloom_unseen_share",
            "The share of ids that this version has not known.",
            labels=["column"],
        )
        models = [x for x in (version.scorer, version.recommender) if x is not None]
        for column, share in {k: x for model in models for k, x in model.unseen().items()}.items():
            unseen.add_metric([column], share)
        yield from (served, unseen)
        yield CounterMetricFamily(
            "recloom_refused_versions", "Versions that did not open.", self._watcher.refused
        )

    def text(self) -> bytes:
        return prometheus.generate_latest(self._registry)
