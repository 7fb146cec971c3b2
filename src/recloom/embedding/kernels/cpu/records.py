"""The argument blocks that Python fills and the drivers and routines read.

Arrays are passed as addresses. Where time counts, Python gives the fields by their order.
"""

import ctypes
from typing import Any, cast

import numpy as np

from recloom.embedding.kernels.layout import record_type
from recloom.embedding.kernels.rules import MAX_STATES

# A list has this many readable entries past its end, so that prefetching needs no check.
LOOKAHEAD = 256
# A sort key holds the row in its high half, and where to find the gradient in its low half.
ROW_SHIFT = 32
# Sorting a key costs about as much as adding this many columns.
KEY_COST = 32
MAX_DIGIT_BITS = 12

CHECK = record_type(
    "next_task",  # the counter from which threads claim work
    "finished",
    "bad_offsets",  # set by the driver, which then leaves the ids alone
    "bad_ids",  # likewise
    "indices",
    "index_bytes",
    "ids",
    "offsets",
    "offset_bytes",
    "bags",
    "rows",  # the checked copies
    "own_offsets",
    "features",
    "feature_count",
    "threads",
    "pieces",  # tasks per feature
)

# Read by routines that walk a feature's outputs, given (walk, feature, table, first, last).
WALK_FIELDS = ("rows", "offsets", "weights", "skipped", "source", "target")
WALK = record_type(*WALK_FIELDS)

# For `scheduling.claim`: a STRETCH for each thread, and what numbers the threads: OpenMP's
# function, or else a counter.
_TEAM_FIELDS = ("threads", "stretches", "numbering", "arrived")
STRETCH = record_type("taken")

# A walk over every feature.
CALL = record_type(
    *WALK_FIELDS, *_TEAM_FIELDS, "features", "feature_count", "pieces", "routines", "tables"
)

# One backward pass: a walk whose `source` is the output's gradient.
GRADIENT = record_type(*WALK_FIELDS, "features")

# One table's update. Its routine takes (update, table, scratch, number of distinct rows).
TABLE = record_type(
    "table",
    "rows",
    "dim",
    "routine",
    "copy_routine",  # walks the gradient into a block
    "weight",
    "salt",
    *(f"state{index}" for index in range(MAX_STATES)),
)

# The rows of one table that hash to `part` of `parts`.
UPDATE_TASK = record_type("table", "part", "parts")

TALLY = record_type("lookups", "floats", "scattered")

UPDATE = record_type(
    *_TEAM_FIELDS,
    "tasks",
    "task_count",  # set by the planning driver
    "max_lookups",  # of any one table; likewise
    "max_floats",  # in any one table's block; likewise
    "per_table",  # that driver's working memory: a TALLY for each of the operator's tables
    "tables",
    "table_count",
    "settings",
    "seed",
    "gradients",
    "gradient_count",
    "feature_count",
    "weighted",
    "scratches",
)

# One thread's working memory.
SCRATCH = record_type(
    "keys",
    "spare",  # the sort's second buffer
    "runs",  # where each distinct row's keys begin
    "counts",  # the sort's histograms
    # A table's share of the gradient, copied out of the wide output. Rows that lay a power of two
    # apart there would evict each other from the cache.
    "block",
    "base",  # the block, or the gradient itself where it is compact already
    # A key's low half counts floats from `base`. With per-sample weights it indexes these two.
    "elements",
    "scales",
    "row",  # holds the summed gradient of a row too wide for registers
)


def _struct(record: np.dtype[Any]) -> type[ctypes.Structure]:
    """Describe the block as a C struct, which Python fills far faster than a NumPy record."""
    return cast(type[ctypes.Structure], np.ctypeslib.as_ctypes_type(record))


Check, Call, Update = map(_struct, (CHECK, CALL, UPDATE))
