"""One training loop, for any module and any batches, extended by hooks."""

from recloom.train.hook import Hook
from recloom.train.hooks.checkpoint import Checkpoint
from recloom.train.hooks.early_stopping import EarlyStopping
from recloom.train.hooks.progress_bar import ProgressBar
from recloom.train.run import Run, StepResult
from recloom.train.trainer import Trainer

__all__ = ["Checkpoint", "EarlyStopping", "Hook", "ProgressBar", "Run", "StepResult", "Trainer"]
