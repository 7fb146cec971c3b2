"""Giving each column a role, from a sample drawn from all of the training files."""

import itertools
from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from recloom.data import cells, roles
from recloom.data.roles import Guess
from recloom.data.sampling import Reservoir
from recloom.data.settings import Column
from recloom.data.source import Source

_SAMPLE_ROWS = 50_000


def infer_columns(
    sources: Sequence[Source], labels: Sequence[str], given: Mapping[str, Column]
) -> dict[str, Guess]:
    """Every column but the labels, in the file's order. What `given` states is taken as it is."""
    names = list(dict.fromkeys(n for source in sources for n in source.columns if n not in labels))
    guesses = {
        name: roles.guess("ignored", "a data frame's index")
        for source in sources
        for name in source.index_columns
    }
    guesses |= {name: Guess(column, "as configured") for name, column in given.items()}
    undivided = [
        name
        for name, column in given.items()
        if column.role == "list" and "separator" not in column.model_fields_set
    ]
    unknown = [name for name in names if name not in guesses]
    for source in sources:
        source.require(unknown + undivided, "(another of the files has it)")
    if unknown or undivided:
        sample = _Sample(sources, unknown + undivided)
        semicolons = all(s.dialect is not None and s.dialect.delimiter == ";" for s in sources)
        for name in unknown:
            guesses[name] = sample.typed.get(name) or roles.from_text(
                name, sample.text[name], sample.words.get(name), semicolons
            )
        for name in undivided:
            separator = roles.likeliest_separator(sample.text[name])
            guesses[name] = roles.guess("list", "as configured", separator=separator)
    return {name: guesses[name] for name in names}


class _Sample:
    def __init__(self, sources: Sequence[Source], names: list[str]) -> None:
        self.text = {name: pa.array([], pa.large_string()) for name in names}
        self.typed: dict[str, Guess] = {}  # where the stored type settles the role
        self.words: dict[str, str] = {}  # the first value, in any row at all, that is no number
        reservoir = Reservoir(_SAMPLE_ROWS)
        for chunk in itertools.chain.from_iterable(source.chunks(names) for source in sources):
            stay, join = reservoir.offer(len(chunk))
            for name in names:
                if name not in self.typed and (guess := roles.from_type(chunk.batch[name])):
                    self.typed[name] = guess
                if name in self.typed:
                    continue
                text = chunk.ids(name)
                self.text[name] = pa.concat_arrays(
                    [self.text[name].filter(stay), text.filter(join)]
                )
                if name not in self.words and len(words := cells.words(pc.unique(text))):
                    self.words[name] = words[0].as_py()
