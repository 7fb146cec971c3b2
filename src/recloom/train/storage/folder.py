"""A folder of checkpoints, with one job writing to it."""

import json
import re
import secrets
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from recloom._distributed.files import hand_to_first
from recloom._distributed.group import ProcessGroup
from recloom._io.files import claim, remove_partials
from recloom._torch import tensor_file
from recloom._torch.tensor_file import DamagedFileError
from recloom.errors import UserError
from recloom.train.storage import tree

if TYPE_CHECKING:
    from filelock import BaseFileLock

FORMAT = 1
_NAME = re.compile(r"step-(\d+)\.safetensors")
_PART = re.compile(r"part-(\d+)-[0-9a-f]+-\d+\.safetensors")


def checkpoints_in(folder: Path) -> list[Path]:
    """List the checkpoints, oldest first."""
    found = [(_NAME.fullmatch(path.name), path) for path in folder.glob("step-*")]
    return [path for _, path in sorted((int(match[1]), path) for match, path in found if match)]


class CheckpointFolder:
    """It is locked from construction until `close`, or until the first rank's process dies."""

    def __init__(
        self, path: Path, keep: int, group: ProcessGroup, send: Callable[[], None] | None = None
    ) -> None:
        """With `send`, only rank 0's folder counts, and it is sent on after each save."""
        self._path, self._keep, self._group, self._send = path, keep, group, send
        self._lock: BaseFileLock | None = None
        group.on_first(self._claim)

    def _claim(self) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        self._lock = claim(self._path)
        for prefix in ("step-", "part-"):
            remove_partials(self._path, prefix, "*")

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def save(self, step: int, state: Mapping[str, Any]) -> None:
        self._commit(step, state, [])

    def save_parts(self, step: int, common: Mapping[str, Any], own: Mapping[str, Any]) -> None:
        """All ranks write their parts at once. The file that names them comes last."""
        # One step may be saved twice, and its first parts must last until the second are whole.
        mark = self._group.on_first(lambda: secrets.token_hex(4))
        names = [f"part-{step:08}-{mark}-{rank}.safetensors" for rank in range(self._group.size)]
        self._group.together(lambda: self._write_part(names[self._group.rank], own))
        for rank in range(1, self._group.size) if self._send else ():
            hand_to_first(self._group, rank, self._path / names[rank])
        self._group.on_first(lambda: self._commit(step, {**common, "parts": names}, names))

    def _write_part(self, name: str, state: Mapping[str, Any]) -> None:
        if self._send is not None:
            self._path.mkdir(parents=True, exist_ok=True)
        if not self._path.is_dir():
            raise _not_shared(self._path)
        _write(self._path / name, state)

    def _commit(self, step: int, state: Mapping[str, Any], parts: list[str]) -> None:
        if not all((self._path / name).exists() for name in parts):
            raise _not_shared(self._path)
        _write(self._path / f"step-{step:08}.safetensors", state)
        for old in checkpoints_in(self._path)[: -self._keep]:
            old.unlink()
        others = {path.stem.removeprefix("step-") for path in checkpoints_in(self._path)}
        others.discard(f"{step:08}")
        for path in self._path.glob("part-*"):
            match = _PART.fullmatch(path.name)
            if match and match[1] not in others and path.name not in parts:
                path.unlink()
        if self._send is not None:
            self._send()

    def newest(self) -> dict[str, Any] | None:
        """Return the newest whole checkpoint.

        Damaged ones after it are set aside, with a warning.
        """
        name = self._group.on_first(self._newest_whole)
        return None if name is None else _load(self._path / name, check=False)

    def _newest_whole(self) -> str | None:
        damaged: dict[Path, DamagedFileError] = {}
        for path in reversed(checkpoints_in(self._path)):
            try:
                _load(path, check=True)
            except DamagedFileError as error:
                damaged[path] = error
                continue
            for bad, cause in damaged.items():
                aside = bad.replace(bad.with_suffix(".damaged"))
                warnings.warn(
                    f"A checkpoint is damaged: {cause}. It is now {aside.name}, and the run goes "
                    f"on from {path.name}.",
                    stacklevel=1,
                )
            return path.name
        if damaged:
            raise UserError(
                f"Every checkpoint is damaged: {'; '.join(map(str, damaged.values()))}. Restore "
                "one, or remove them to start again."
            )
        return None


def _not_shared(folder: Path) -> UserError:
    return UserError(f"Not every rank sees the same {folder}. Put it on a shared file system.")


def _write(path: Path, state: Mapping[str, Any]) -> None:
    tensors: dict[str, torch.Tensor] = {}
    encoded = json.dumps(tree.encode(state, tensors))
    tensor_file.write(path, tensors, {"recloom_checkpoint": str(FORMAT), "state": encoded})


def _load(path: Path, *, check: bool) -> dict[str, Any]:
    tensors, metadata = tensor_file.read(path, check=check)
    if not (version := metadata.get("recloom_checkpoint", "")).isdecimal():
        raise DamagedFileError(f"{path} is not a checkpoint")
    if int(version) > FORMAT:
        raise UserError(f"{path} has checkpoint format {version}. Upgrade Recloom to resume it.")
    state: dict[str, Any] = tree.decode(json.loads(metadata["state"]), tensors)
    for number, name in enumerate(state.get("parts", ())):
        if not (_PART.fullmatch(name) and path.with_name(name).exists()):
            raise DamagedFileError(f"{path} lacks its part {name}")
        state["parts"][number] = _load(path.with_name(name), check=check)
    return state
