"""A scratch file for what the learning pass has read, so that the files are not parsed again."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recloom._io.files import naming

Group = Sequence[NDArray[Any]]


class Spool:
    """Records go in, and come out once in the same order. Each is some groups of arrays."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._layouts: list[list[list[tuple[tuple[int, ...], np.dtype[Any]]]]] = []

    def append(self, groups: Sequence[Group]) -> None:
        self._layouts.append([[(x.shape, x.dtype) for x in group] for group in groups])
        with naming(self._folder), open(self._file.fileno(), "wb", closefd=False) as file:
            file.writelines(array.ravel().data for group in groups for array in group)

    def __iter__(self) -> Iterator[list[Group]]:
        self._file.seek(0)
        for layout in self._layouts:
            groups: list[Group] = [[np.empty(*entry) for entry in group] for group in layout]
            for group in groups:
                for array in group:
                    self._file.readinto(array.ravel().data)
            yield groups

    def close(self) -> None:
        self._file.close()
