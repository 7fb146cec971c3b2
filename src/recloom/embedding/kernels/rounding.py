"""The noise of stochastic rounding, shared by all kernels.

Noise is a hash of the seed, row and column rather than a stream, so it cannot depend on which
thread reaches a row first.
"""

import zlib
from typing import Any

_MASK = 0xFFFFFFFF
# Below this, float16 values are evenly spaced, with the spacing that they have just above it.
FLOAT16_SMALLEST_NORMAL = 2.0**-14


def mix(x: Any) -> Any:
    """Hash 32 bits. Works on Python ints, int64 tensors and the code generators' integers."""
    # Multipliers under 2**31 keep the products within int64.
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _MASK
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _MASK
    return x ^ (x >> 15)


def salt(table: str) -> int:
    """By name, so that a table's noise does not depend on which others it is batched with."""
    return zlib.crc32(table.encode(errors="backslashreplace"))


def noise(row_key: Any, column: Any) -> Any:
    """32 random bits for one element, where `row_key` is `mix(seed ^ salt ^ row)`."""
    return mix((row_key + column * 0x61C88647) & _MASK)
