"""Encoded rows on disk, written once and then mapped into memory."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recloom.data.rows import Rows


class _ArrayFile:
    def __init__(self, path: Path, like: NDArray[Any]) -> None:
        self._path, self._dtype, self._row_shape = path, like.dtype, like.shape[1:]
        self.rows = 0

    def append(self, array: NDArray[Any]) -> None:
        with self._path.open("ab") as file:
            file.write(array.tobytes())
        self.rows += len(array)

    def mapped(self) -> NDArray[Any]:
        shape = (self.rows, *self._row_shape)
        if 0 in shape:  # an empty file cannot be mapped
            return np.empty(shape, self._dtype)
        return np.asarray(np.memmap(self._path, self._dtype, "r", shape=shape))


class CacheWriter:
    """Appends rows to raw arrays in a new folder."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        self._folder = folder
        self._files: dict[str, _ArrayFile] = {}
        self._lists = 0

    def _append(self, name: str, array: NDArray[Any]) -> _ArrayFile:
        file = self._files.setdefault(name, _ArrayFile(self._folder / name, array))
        file.append(array)
        return file

    def append(self, rows: Rows) -> None:
        first = not self._files
        for name in ("dense", "ids", "labels"):
            self._append(name, getattr(rows, name))
        self._lists = len(rows.lists)
        for number, (ids, offsets) in enumerate(rows.lists):
            before = self._append(f"list{number}", ids).rows - len(ids)
            self._append(f"offsets{number}", offsets if first else offsets[1:] + before)

    def finish(self) -> Rows:
        arrays = {name: file.mapped() for name, file in self._files.items()}
        lists = [(arrays[f"list{n}"], arrays[f"offsets{n}"]) for n in range(self._lists)]
        return Rows(arrays["dense"], arrays["ids"], lists, arrays["labels"])
