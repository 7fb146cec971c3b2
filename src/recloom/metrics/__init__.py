"""Streaming metrics for several tasks at once."""

from recloom.metrics.definitions import Metric, Task
from recloom.metrics.metric_set import MetricSet

__all__ = ["Metric", "MetricSet", "Task"]
