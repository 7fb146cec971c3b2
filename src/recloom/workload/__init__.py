"""Recording an operator's lookups as statistics, and replaying them as a benchmark."""

from recloom.workload.recorder import WorkloadRecorder
from recloom.workload.replaying.session import replay
from recloom.workload.workload import Workload

__all__ = ["Workload", "WorkloadRecorder", "replay"]
