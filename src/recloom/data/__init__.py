"""From files to chunks of Arrow columns, and the cache of what is made from them.

A `Source` streams a file through one of the `formats`, and `cells` reads a chunk's columns as ids,
numbers or times. Nothing here imports PyTorch.
"""

__all__: list[str] = []
