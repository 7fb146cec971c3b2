"""One training loop, for any module and any batches, extended by hooks."""

from recloom.train import schedules
from recloom.train.hook import Hook
from recloom.train.hooks.best import BestWeights, EarlyStopping
from recloom.train.hooks.checkpoint import Checkpoint
from recloom.train.hooks.history import History
from recloom.train.hooks.log_lines import LogLines
from recloom.train.hooks.model_summary import ModelSummary
from recloom.train.hooks.non_finite_guard import NonFiniteGuard
from recloom.train.hooks.precise_batch_norm import PreciseBatchNorm
from recloom.train.hooks.predictions import Predictions
from recloom.train.hooks.profile import Profile
from recloom.train.hooks.progress_bar import ProgressBar
from recloom.train.hooks.record_workload import RecordWorkload
from recloom.train.hooks.tensorboard import TensorBoard
from recloom.train.hooks.time_limit import TimeLimit
from recloom.train.hooks.weight_average import WeightAverage
from recloom.train.run import Run
from recloom.train.signals import Interrupted
from recloom.train.state import StepResult
from recloom.train.storage.weights import save_weights
from recloom.train.trainer import Trainer

__all__ = [
    "BestWeights",
    "Checkpoint",
    "EarlyStopping",
    "History",
    "Hook",
    "Interrupted",
    "LogLines",
    "ModelSummary",
    "NonFiniteGuard",
    "PreciseBatchNorm",
    "Predictions",
    "Profile",
    "ProgressBar",
    "RecordWorkload",
    "Run",
    "StepResult",
    "TensorBoard",
    "TimeLimit",
    "Trainer",
    "WeightAverage",
    "save_weights",
    "schedules",
]
