"""Encoded rows on disk, written once and then mapped into memory by any number of processes."""

import json
import zlib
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
        self._arrays: dict[str, dict[str, Any]] = {}  # each one's dtype, shape and checksum
        self.rows = 0

    def append(self, rows: Rows) -> None:
        arrays = rows.arrays()
        if self._arrays:
            for number in range(len(rows.lists)):
                before = self._arrays[f"list{number}"]["shape"][0]
                arrays[f"offsets{number}"] = arrays[f"offsets{number}"][1:] + before
        for name, array in arrays.items():
            empty = {"dtype": array.dtype.str, "shape": [0, *array.shape[1:]], "crc": 0}
            entry, content = self._arrays.setdefault(name, empty), array.ravel().data
            with (self._folder / name).open("ab") as file:
                file.write(content)
            entry["shape"][0] += len(array)
            entry["crc"] = zlib.crc32(content, entry["crc"])
        self.rows += len(rows)

    def finish(self) -> None:
        (self._folder / _INDEX).write_text(json.dumps(self._arrays))


def open_cache(folder: Path, *, check: bool = False) -> Rows:
    def mapped(name: str, dtype: str, shape: list[int], crc: int) -> NDArray[Any]:
        if 0 in shape:  # an empty file cannot be mapped
            return np.empty(shape, dtype)
        array = np.asarray(np.memmap(folder / name, dtype, "r", shape=tuple(shape)))
        if check and zlib.crc32(array.ravel().data) != crc:
            raise ValueError(f"{folder / name} is damaged")
        return array

    index = json.loads((folder / _INDEX).read_bytes())
    return Rows.from_arrays({name: mapped(name, **entry) for name, entry in index.items()})
