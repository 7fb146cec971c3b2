"""The implementations of lookup and update, behind the `Kernels` interface."""

import functools
import importlib.util
import warnings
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
    # Imported here so that declaring or loading a model waits for neither Numba nor Triton.
    if device.type == "cpu":
        from recloom.embedding.kernels.cpu import backend as cpu

        return cpu
    if device.type == "cuda" and importlib.util.find_spec("triton"):
        from recloom.embedding.kernels.gpu import backend as gpu

        return gpu
    fix = "Install triton" if device.type == "cuda" else "Use the CPU or a CUDA device"
    warnings.warn(f"Tables on {device} run on slow reference kernels. {fix}.", stacklevel=1)
    return reference
