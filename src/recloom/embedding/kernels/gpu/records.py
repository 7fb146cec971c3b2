"""The rows of int64 that the host and the kernels share, as column numbers."""

import triton.language as tl

from recloom.embedding.kernels import faults
from recloom.embedding.kernels.layout import FEATURE


def _columns(fields: tuple[str, ...] | None, wanted: str) -> list[tl.constexpr]:
    return [tl.constexpr((fields or ()).index(name)) for name in wanted.split()]


FEATURE_WIDTH = tl.constexpr(FEATURE.itemsize // 8)
TABLE, ROWS, DIM, SEQUENCE, MEAN = _columns(FEATURE.names, "table rows dim sequence mean")
FIRST_BAG, BAGS, FIRST_ID = _columns(FEATURE.names, "first_bag bags first_id")
START, STRIDE = _columns(FEATURE.names, "start stride")

# An operator's fault log.
KIND, POSITION, VALUE, BEFORE = _columns(faults.FAULT_LOG, "kind position value before")
IN_FEATURE, SAMPLE, COUNT, IDS = _columns(faults.FAULT_LOG, "feature sample bad_ids ids")
CALL, SKIPPED = _columns(faults.FAULT_LOG, "call skipped")
BAD_OFFSETS, BAD_ID = tl.constexpr(faults.BAD_OFFSETS), tl.constexpr(faults.BAD_ID)

# One call's status. Positions are kept as LAST - position, so that 0 means none and the largest
# is the first.
STATUS_WIDTH = 4
FIRST_BAD_OFFSET, FIRST_BAD_ID, BAD_IDS, REFUSED = map(tl.constexpr, range(STATUS_WIDTH))
LAST = tl.constexpr(1 << 40)

# A feature of one lookup launch.
READER_WIDTH = tl.constexpr(3)
READER_FEATURE, READER_ADDRESS, READER_FORMAT = map(tl.constexpr, range(3))

# A table of one update launch. Its rows have the sort keys from BASE on.
TARGET_WIDTH = tl.constexpr(6)
BASE, TARGET_DIM, WEIGHT, SALT, STATE0, STATE1 = map(tl.constexpr, range(6))

# How rows are stored. Each is a bit, so that a launch can name all that it may meet.
FLOAT32, BFLOAT16, FLOAT16, INT8, INT4 = (tl.constexpr(1 << bit) for bit in range(5))
