"""Cells as labels."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recloom.data.cells.numbers import read_numbers
from recloom.data.cells.text import MISSING_WORDS, as_numpy, as_text, read_text
from recloom.data.chunk import Chunk
from recloom.data.options import setting
from recloom.data.settings import Label
from recloom.errors import UserError

USUAL_WORDS = dict.fromkeys(["1", "+1", "true", "t", "yes", "y"], 1.0)
USUAL_WORDS |= dict.fromkeys(["0", "-1", "false", "f", "no", "n"], 0.0)


def read_labels(chunk: Chunk, labels: Mapping[str, Label]) -> NDArray[np.float32]:
    """`[rows, labels]`, with NaN where a label is missing."""
    result = np.empty((len(chunk), len(labels)), np.float32)
    for place, (name, label) in enumerate(labels.items()):
        read = _amounts if label.kind == "regression" else _classes
        result[:, place] = read(chunk, name, label)
    return result


def spelling(value: str) -> str:
    """How a label's value is compared."""
    return str(as_text(pa.array([value]))[0].as_py()).lower()


def _amounts(chunk: Chunk, name: str, label: Label) -> NDArray[np.float64]:
    amounts = read_numbers(chunk, name, label.decimal, section="labels")
    if (bad := np.abs(amounts) > 1e30).any():
        raise chunk.bad(name, bad, "is too large to predict. Mend or empty the cell")
    return amounts


def _classes(chunk: Chunk, name: str, label: Label) -> NDArray[np.float64]:
    encoded = pc.dictionary_encode(read_text(chunk, name))
    values, codes = [x.lower() for x in encoded.dictionary.to_pylist()], as_numpy(encoded.indices)
    named = {spelling(x): y for x, y in ((label.positive, 1.0), (label.negative, 0.0)) if x}
    if not named and {"0", "-1"} <= set(values):
        options = (setting(name, "regression", "", "labels"), _naming(name, "1"))
        problem = (
            "stands beside 0, so it may mean negative or missing. Empty such cells if they are "
            f"missing; or add {options[0]}, or {options[1]}"
        )
        raise UserError(chunk.describe(name, codes == values.index("-1"), problem))
    # Among actions such as "view" and "buy", "none" is one more.
    missing = set(MISSING_WORDS) - ({"none"} if len(named) == 1 else set())
    known = dict.fromkeys(missing, np.nan) | (named or USUAL_WORDS)
    others = 1 - next(iter(named.values())) if len(named) == 1 else -1.0
    classes = np.array([known.get(value, others) for value in values], np.float64).take(codes)
    if (bad := classes < 0).any():
        problem = (
            f"is neither {label.positive!r} nor {label.negative!r}. Mend or empty the cell, or "
            f"name this file's values, as in {_naming(name, 'VALUE')}"
            if named
            else "is not a label such as 0 and 1, or no and yes. Mend or empty the cell, or add "
            f"{_naming(name, 'VALUE')} or, for amounts, {setting(name, 'regression', '', 'labels')}"
        )
        raise chunk.bad(name, bad, problem)
    return classes


def _naming(name: str, positive: str) -> str:
    return setting(name, positive, "positive", "labels")
