"""Finding out whether Triton can build a kernel here."""

import tempfile
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

from recloom.embedding.kernels.gpu.launching import launch


@triton.jit
def _mark(flag: Any) -> None:
    tl.store(flag, 1)


def probe(device: torch.device) -> None:
    """Raise whatever building and launching the real kernels would."""
    # This kernel may be in the cache already, and the others not.
    (cache := Path(triton.knobs.cache.dir)).mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=cache).close()
    launch(_mark, (1,), torch.zeros(1, dtype=torch.int32, device=device))
