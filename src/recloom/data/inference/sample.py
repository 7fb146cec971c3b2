"""One pass over the training files, which keeps what the guesses need."""

import itertools
from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recloom.data.cells.ids import is_list, split
from recloom.data.cells.numbers import NUMBER_PATTERN, plain_numbers
from recloom.data.cells.text import as_text, decoded, is_missing, matches, read_text
from recloom.data.cells.times import is_time
from recloom.data.chunk import Chunk, Mask, Skipped
from recloom.data.sampling import Reservoir
from recloom.data.settings import DataSettings
from recloom.data.source import Source
from recloom.data.threads import ahead, each

_CELLS, _FEWEST_ROWS, _MOST_ROWS = 2_000_000, 2_000, 50_000
_LABEL_VALUES, _LIST_IDS = 1_000, 200_000
_NOTHING = pa.array([], pa.large_string())


class Sample:
    """Only rows that have a label count, as only they will be trained on."""

    def __init__(self, sources: Sequence[Source], settings: DataSettings, names: list[str]) -> None:
        self.rows = 0
        self.semicolons = all(source.semicolons for source in sources)
        self.labels: dict[str, Counter[str]] = {name: Counter() for name in settings.labels}
        self.types: dict[str, pa.DataType] = {}  # where a file stores lists, times or worse
        self.list_ids: dict[str, pa.Array] = {}  # some ids of the lists that are stored as such
        self.words: dict[str, str] = {}  # the first value, in any row at all, that is no number
        size = np.clip(_CELLS // max(len(names), 1), _FEWEST_ROWS, _MOST_ROWS)
        reservoir, skipped = Reservoir(int(size)), Skipped(settings.bad_rows == "skip")
        wanted = [*names, *settings.labels]
        for chunk in ahead(
            itertools.chain.from_iterable(s.chunks(wanted, skipped) for s in sources)
        ):
            if len(chunk := chunk.only(self._count_labels(chunk))):
                self.rows += len(chunk)
                chosen = pa.array(np.flatnonzero(reservoir.offer(len(chunk))))
                reservoir.add(each(partial(self._look_at, chunk, chosen), names, len(chunk)))
        self.text = dict(zip(names, reservoir.columns() or [_NOTHING] * len(names), strict=True))

    def _count_labels(self, chunk: Chunk) -> Mask:
        labelled = np.zeros(len(chunk), np.bool_)
        for name, counts in self.labels.items():
            text = read_text(chunk, name)
            present = ~is_missing(text)
            labelled |= present
            if len(counts) < _LABEL_VALUES:
                for entry in pc.value_counts(text.filter(present))[:_LABEL_VALUES].to_pylist():
                    counts[entry["values"]] += entry["counts"]
        return labelled

    def _look_at(self, chunk: Chunk, chosen: pa.Array, name: str) -> pa.Array:
        values = decoded(chunk.batch[name])
        kept = values.take(chosen)
        try:
            if not (is_list(values.type) or is_time(values.type)):
                text = as_text(kept)
                if name not in self.words and (word := _first_word(values)) is not None:
                    self.words[name] = word
                return text
            if is_list(values.type) and len(known := self.list_ids.get(name, _NOTHING)) < _LIST_IDS:
                self.list_ids[name] = pa.concat_arrays([known, split(kept, "")[0][:_LIST_IDS]])
        except pa.ArrowException:
            self.list_ids.pop(name, None)
        self.types[name] = values.type
        return pa.repeat(pa.scalar("", pa.large_string()), len(kept))


def _first_word(values: pa.Array) -> str | None:
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        return None
    if values.type == pa.large_string() and plain_numbers(values) is not None:
        return None
    text = pc.unique(as_text(values))
    words = text.filter(~matches(text, NUMBER_PATTERN) & ~is_missing(text))
    return str(words[0].as_py()) if len(words) else None
