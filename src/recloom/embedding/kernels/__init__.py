"""The implementations of lookup and update, behind the `Kernels` interface."""

import functools
from typing import Literal

import torch

from recloom.embedding.kernels import reference
from recloom.embedding.kernels.cpu import threads  # noqa: F401  (must load before any fork)
from recloom.embedding.kernels.interface import Kernels

KernelChoice = Literal["auto", "reference"]


def select(choice: KernelChoice, device: torch.device) -> Kernels:
    return reference if choice == "reference" else _tuned(device)


@functools.cache
def _tuned(device: torch.device) -> Kernels:
    if device.type != "cpu":
        return reference
    # Imported here so that declaring or loading a model does not wait for Numba.
    from recloom.embedding.kernels.cpu import backend

    return backend
