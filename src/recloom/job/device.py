"""Choosing where a job trains."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from recloom.errors import UserError


def choose_device(name: str) -> torch.device:
    """`name` is `run.device`. A GPU becomes the current one."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not gpus):
        return torch.device("cpu")
    number = int(name.partition(":")[2] or 0)
    if number >= gpus:
        found = f"finds {gpus} GPUs" if torch.backends.cuda.is_built() else "is a CPU build"
        raise UserError(
            f"Cannot train on {name}: PyTorch {torch.__version__} {found}. Pass --device cpu, or "
            "check PyTorch's build, the driver and CUDA_VISIBLE_DEVICES."
        )
    torch.cuda.set_device(number)
    return torch.device("cuda", number)


@contextmanager
def explained_gpu_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError(
            "The GPU ran out of memory. Lower --batch-size or model.dim, set "
            "model.table_dtype=bfloat16, or pass --device cpu."
        ) from None
