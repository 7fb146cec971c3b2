"""The argument blocks that Python fills and the drivers and routines read.

Arrays are passed as addresses. `next_task` is the counter from which threads claim work.
"""

from typing import Any

import numpy as np

from recloom.embedding.layout import Records, record_type

# `Lookups.rows` has this many readable entries past its end, so that prefetching needs no check.
LOOKAHEAD = 64
# A sort key holds the row in its high half, and where to find the gradient in its low half.
ROW_SHIFT = 32
MOST_STATES = 4
MOST_DIGIT_BITS = 11

CHECK = record_type(
    "next_task",
    "bad",  # set by the driver: how many entries were refused
    "source",
    "itemsize",
    "count",
    "target",
    "ids",  # when checking offsets: where they must end
    "offsets",  # when checking ids: the checked offsets
    "features",
    "feature_count",
    "pieces",  # tasks per feature
)

# A pass over every feature's bags. Its routines take (call, feature, table, first, last).
CALL = record_type(
    "next_task",
    "features",
    "feature_count",
    "pieces",
    "routines",  # per table
    "tables",
    "rows",
    "offsets",
    "weights",
    "skipped",
    "source",
    "target",
)

# One backward pass, as the update sees it.
GRADIENT = record_type("features", "rows", "offsets", "weights", "blocks")

# One table's update. Its routine takes (table, scratch, number of distinct rows).
TABLE = record_type(
    "table",
    "routine",
    "weight",
    "settings",
    "seed",
    *(f"state{index}" for index in range(MOST_STATES)),
)

# The rows of one table that hash to `part` of `parts`.
UPDATE_TASK = record_type("table", "part", "parts")

UPDATE = record_type(
    "next_task",
    "next_scratch",
    "tasks",
    "task_count",
    "tables",
    "gradients",
    "gradient_count",
    "feature_count",
    "indirect",
    "scratches",
)

# One thread's working memory.
SCRATCH = record_type(
    "keys",
    "spare",  # the sort's second buffer
    "runs",  # where each distinct row's keys begin
    "counts",  # the sort's histograms
    # A key's low half counts floats from `blocks`. When that cannot work (several backward
    # passes, or per-sample weights) the update is *indirect*: it indexes `sources` and `scales`.
    "blocks",
    "sources",
    "scales",
    "row",  # holds the summed gradient of a row too wide for registers
)


def pack(record: np.dtype[Any], **fields: int) -> Records:
    """An array of one record. Fields left out are zero."""
    return np.array([tuple([fields.get(name, 0) for name in record.names or ()])], record)
