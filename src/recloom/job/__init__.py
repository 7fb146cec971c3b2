"""From a config to a trained model in a run folder, and from that folder to scores.

Modules are imported one by one, so that the command reports a mistake in a config without waiting
for PyTorch to load.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from recloom.job.scoring.scorer import Scorer
    from recloom.job.training.fitting import fit

__all__ = ["Scorer", "fit"]

_HOMES = {"Scorer": "scoring.scorer", "fit": "training.fitting"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
