"""Loading the heavy libraries quickly."""

import gc
import importlib
import sys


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
