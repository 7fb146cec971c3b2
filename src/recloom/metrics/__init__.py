"""Streaming metrics for several tasks at once."""

from recloom.metrics.metric_set import MetricSet, Task

__all__ = ["MetricSet", "Task"]
