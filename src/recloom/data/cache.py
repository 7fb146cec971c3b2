"""Encoded rows on disk, written once and then mapped into memory by any number of processes."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recloom.data.rows import Rows

_INDEX = "arrays.json"


class CacheWriter:
    """Appends rows to raw arrays in a new folder."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        self._folder = folder
        self._arrays: dict[str, tuple[str, list[int]]] = {}  # each one's dtype and shape

    def _append(self, name: str, array: NDArray[Any]) -> int:
        """Returns how many rows it had before."""
        _, shape = self._arrays.setdefault(name, (array.dtype.str, [0, *array.shape[1:]]))
        with (self._folder / name).open("ab") as file:
            file.write(array.tobytes())
        shape[0] += len(array)
        return shape[0] - len(array)

    def append(self, rows: Rows) -> None:
        first = not self._arrays
        for name in ("dense", "ids", "labels"):
            self._append(name, getattr(rows, name))
        for number, (ids, offsets) in enumerate(rows.lists):
            before = self._append(f"list{number}", ids)
            self._append(f"offsets{number}", offsets if first else offsets[1:] + before)

    def finish(self) -> Rows:
        (self._folder / _INDEX).write_text(json.dumps(self._arrays))
        return open_cache(self._folder)


def open_cache(folder: Path) -> Rows:
    def mapped(name: str, dtype: str, shape: list[int]) -> NDArray[Any]:
        if 0 in shape:  # an empty file cannot be mapped
            return np.empty(shape, dtype)
        return np.asarray(np.memmap(folder / name, dtype, "r", shape=tuple(shape)))

    index = json.loads((folder / _INDEX).read_bytes())
    arrays = {name: mapped(name, *entry) for name, entry in index.items()}
    count = sum(name.startswith("list") for name in arrays)
    lists = [(arrays[f"list{n}"], arrays[f"offsets{n}"]) for n in range(count)]
    return Rows(arrays["dense"], arrays["ids"], lists, arrays["labels"])
