"""Choosing where a job trains."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from recloom.errors import UserError


def choose_device(name: str, local_rank: int | None = None) -> torch.device:
    """`name` is `run.device`. One of several ranks takes its own GPU, as the current device."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not gpus):
        return torch.device("cpu")
    if local_rank is not None and ":" in name:
        raise UserError(
            f"Several ranks cannot share {name}. Pass --device cuda, and choose their GPUs with "
            "CUDA_VISIBLE_DEVICES."
        )
    number = int(name.partition(":")[2] or local_rank or 0)
    if number >= gpus:
        found = f"finds {gpus} GPUs" if torch.backends.cuda.is_built() else "is a CPU build"
        raise UserError(
            f"Cannot train on cuda:{number}: PyTorch {torch.__version__} {found}. Pass "
            "--device cpu, or check PyTorch's build, the driver and CUDA_VISIBLE_DEVICES."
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
            "model.table_dtype=bfloat16, or shard over more GPUs with --workers."
        ) from None
