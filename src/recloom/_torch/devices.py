"""What some devices lack."""

import torch

WITHOUT_FLOAT64 = {"mps"}


def where_float64_works(values: torch.Tensor) -> torch.Tensor:
    """Leave the values where they are, unless their device has no float64."""
    return values if values.is_cpu or values.device.type not in WITHOUT_FLOAT64 else values.cpu()
