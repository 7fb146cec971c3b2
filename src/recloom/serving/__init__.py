"""Scoring and recommending from a bundle, without PyTorch or any model's code."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from recloom.serving.recommender import Recommender
    from recloom.serving.scorer import Scorer

__all__ = ["Recommender", "Scorer"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{name.lower()}"), name)
