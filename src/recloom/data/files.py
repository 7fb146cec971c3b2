"""From the paths, folders and patterns that a user gives to the files that they mean."""

import glob
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from recloom.errors import UserError

_NOT_DATA = re.compile(r"(?i)^(readme|licen[cs]e)\b|\.(md|toml|ya?ml|py|ipynb|html|pdf|png|crc)$")
_OWN_FOLDERS = ("run.json", ".lock", "bundle.json")  # perhaps that of this very job


@dataclass(frozen=True)
class File:
    path: Path
    partitions: dict[str, str] = field(default_factory=dict)  # from folders such as day=7
    named: bool = True  # A file that was named by itself must have rows.
    length: int | None = None  # If this is given, any later bytes are not read.


def expand(given: Iterable[str | Path]) -> list[File]:
    files = [file for entry in given for file in _files_of(Path(entry))]
    seen: set[Path] = set()
    for file in files:
        if (real := file.path.resolve()) in seen:
            raise UserError(f"{file.path} is named twice, so its rows would count twice. Drop one.")
        seen.add(real)
    return files


def _files_of(path: Path) -> list[File]:
    if path.is_file():
        return [File(path)]
    if path.is_dir():
        root, found = path, list(_inside(path))
    elif path.exists():
        raise UserError(f"{path} is a pipe or a device. Save it to a file, which can be reread.")
    elif glob.escape(str(path)) == str(path):
        raise UserError(f"{path} does not exist. Check the path.")
    else:
        # The part that exists is a plain path, whatever characters it has.
        root = next(parent for parent in path.parents if parent.is_dir())
        try:
            matches = [x for x in root.glob(str(path.relative_to(root))) if not _is_hidden(x)]
        except ValueError as error:
            raise UserError(f"{path} is not a valid pattern: {error}.") from None
        found = list({f for x in matches for f in (_inside(x) if x.is_dir() else [x])})
    # A job that writes many parts leaves some of them empty.
    if not (found := [file for file in found if file.stat().st_size]):
        raise UserError(f"{path} holds or matches no data file. Check the path.")
    return [File(file, _partitions(file, root), False) for file in sorted(found, key=_in_order)]


def _is_hidden(path: Path) -> bool:
    return path.name.startswith((".", "_"))  # such as _SUCCESS


def _inside(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if _is_hidden(path) or any((path / name).exists() for name in _OWN_FOLDERS):
            continue
        if path.is_dir():
            yield from _inside(path)
        elif _NOT_DATA.search(path.name) or not path.is_file():
            warnings.warn(f"Left out {path}, which is not a data file.", stacklevel=1)
        else:
            yield path


def _in_order(path: Path) -> list[str]:
    """part-2 comes before part-10."""
    return [re.sub("[0-9]+", lambda m: m[0].zfill(20), os.fspath(path)), os.fspath(path)]


def _partitions(file: Path, root: Path) -> dict[str, str]:
    pairs = (part.partition("=") for part in file.parent.relative_to(root).parts)
    return {
        unquote(key): "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, mark, value in pairs
        if key and mark
    }
