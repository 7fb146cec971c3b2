"""Using a bundle without PyTorch."""

__all__: list[str] = []
