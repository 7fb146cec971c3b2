"""Speed-ups that change the whole process, and so are not a library's to make."""

import ctypes
import gc
import importlib
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's numbers for them


def load(module: str) -> None:
    """Looking for cycles among PyTorch's objects would slow its import, and then the exit."""
    if module in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def keep_freed_memory() -> None:
    """malloc would return a step's activations to the system, and fault them in for the next."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_MMAP_THRESHOLD, 32 << 20)  # the most that it allows
        mallopt(_TRIM_THRESHOLD, 512 << 20)
