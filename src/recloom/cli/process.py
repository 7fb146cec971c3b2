"""Speed-ups that change the whole process, and so are not a library's to make."""

import ctypes
import gc
import importlib
import os
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's numbers for them
_SPINS = 5000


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


def skip_unused_imports() -> None:
    """Numba imports SciPy, for a fifth of a second, to learn whether `np.correlate` has BLAS."""
    if "scipy" not in sys.modules:
        sys.modules["scipy"] = None  # type: ignore[assignment]
        try:
            load("numba.np.arraymath")
        finally:
            del sys.modules["scipy"]


def keep_freed_memory() -> None:
    """malloc would return a step's activations to the system, and fault them in for the next."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_MMAP_THRESHOLD, 32 << 20)  # the most that it allows
        mallopt(_TRIM_THRESHOLD, 512 << 20)


def share_the_cores() -> None:
    """OpenMP's idle threads spin for milliseconds, which starves a busy thread beside them.

    It reads this when PyTorch loads.
    """
    if "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(_SPINS))
