"""Annotations that are never lost, merged with PyTorch's operators into Kineto traces."""

from recloom.profiler.annotations import annotate
from recloom.profiler.profiler import Profiler
from recloom.profiler.reading.summary import summarize
from recloom.profiler.schedule import Schedule

__all__ = ["Profiler", "Schedule", "annotate", "summarize"]
