"""An impression's list of candidates, such as "N1-1 N2-0", as a row for each candidate."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recloom.data.cells.ids import split
from recloom.data.chunk import Place

CANDIDATE, IMPRESSION = "candidate", "impression"  # The list's own column then has the labels.
LABELLED_PATTERN = r"^\S+-[01]( +\S+-[01])*$"


def one_row_each(
    columns: dict[str, pa.Array], name: str, place: Place, lines: pa.Array
) -> tuple[dict[str, pa.Array], Place]:
    """`lines` has a name for each impression. A candidate may lack its label."""
    entries, lengths = split(columns[name], " ")
    owners = np.repeat(np.arange(len(lengths)), lengths)
    parts = pc.extract_regex(entries, "(?s)^(?P<id>.*?)(?:-(?P<label>[01]))?$")
    rows = {
        key: x.take(owners) for key, x in (columns | {IMPRESSION: lines}).items() if key != name
    }
    rows |= {name: parts.field("label"), CANDIDATE: parts.field("id")}
    return rows, lambda row: place(int(owners[row]))
