"""From chunks of cells to encoded rows, the same way in training and afterwards.

`inference` gives each column one of the `roles`. A `Dataset` learns an `Encoder` from the training
rows, and encodes every row once, into the cache. Nothing here imports PyTorch.
"""

__all__: list[str] = []
