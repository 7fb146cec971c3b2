"""Memory for the lookup's output, and for what else is as large and as short-lived.

malloc hands large blocks back to the system, and faulting their pages in again can take longer than
the lookup that fills them. So large outputs come from a few buffers that are used again.
"""

import collections
import contextlib
import math
import weakref

import torch

from recloom.embedding import storage

_POOLED_FLOATS = 1 << 19
_free: collections.deque[torch.Tensor] = collections.deque(maxlen=6)


def empty(shape: tuple[int, ...]) -> torch.Tensor:
    """An uninitialised float32 tensor."""
    count = math.prod(shape)
    if count < _POOLED_FLOATS:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    buffer = _take(count)
    array = buffer.numpy()[:count].reshape(shape)
    # The tensor's storage holds the array, so this runs when its last view is gone.
    weakref.finalize(array, _free.append, buffer).atexit = False
    return torch.from_numpy(array)


def like(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """As `tensor.new_empty`, which may be of any dtype and on any device."""
    pooled = tensor.is_cpu and tensor.dtype == torch.float32
    return empty(shape) if pooled else tensor.new_empty(shape)


def _take(count: int) -> torch.Tensor:
    with contextlib.suppress(IndexError):  # another thread took the last one
        for _ in range(len(_free)):
            buffer = _free.pop()
            if count <= len(buffer) <= 2 * count:
                return buffer
            _free.appendleft(buffer)
    # With room for the next batch to be a little larger.
    return storage.zeros((count * 9 // 8,), torch.float32, torch.device("cpu"))
