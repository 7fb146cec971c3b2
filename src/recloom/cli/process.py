"""Speed-ups that change the whole process, and so are not a library's to make."""

import ctypes
import gc
import importlib
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's numbers for them
_SWITCH_SECONDS, _SPINS = 2e-4, 5000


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


@contextmanager
def loading(module: str) -> Iterator[None]:
    """Import a module on another thread, while the block does work that mostly frees the GIL."""

    def quietly() -> None:
        with suppress(Exception):  # It recurs, and is reported, when the module is needed.
            load(module)

    interval, thread = sys.getswitchinterval(), threading.Thread(target=quietly)
    sys.setswitchinterval(_SWITCH_SECONDS)
    thread.start()
    try:
        yield
    finally:
        thread.join()
        sys.setswitchinterval(interval)


def share_the_cores() -> None:
    """OpenMP's idle threads spin for milliseconds, which starves a busy thread beside them.

    It reads this when PyTorch loads.
    """
    if "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(_SPINS))
