"""Whether a native kernel may stand in for PyTorch's operators."""

import torch

from recloom._torch import private


def is_plain(*tensors: torch.Tensor) -> bool:
    """They must be ordinary float32 on a CPU, and nothing may be recording the operators."""
    return not (
        torch.compiler.is_compiling()
        or private.is_tracing()
        or private.is_transforming()
        or private.dispatch_mode_count()
    ) and all(type(x) is torch.Tensor and x.is_cpu and x.dtype == torch.float32 for x in tensors)
