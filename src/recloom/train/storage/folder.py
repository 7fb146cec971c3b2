"""A folder of checkpoints, with one writer."""

import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from recloom._files import claim, remove_partials
from recloom.errors import UserError
from recloom.train.storage import tensor_file, tree
from recloom.train.storage.tensor_file import DamagedFileError

FORMAT = 1
_NAME = re.compile(r"step-(\d+)\.safetensors")


def checkpoints_in(folder: Path) -> list[Path]:
    """Oldest first."""
    found = [(_NAME.fullmatch(path.name), path) for path in folder.glob("step-*")]
    return [path for _, path in sorted((int(match[1]), path) for match, path in found if match)]


class CheckpointFolder:
    """It is locked from construction until `close`, or until the process dies."""

    def __init__(self, path: Path, keep: int) -> None:
        self._path, self._keep = path, keep
        path.mkdir(parents=True, exist_ok=True)
        self._lock = claim(path)
        remove_partials(path, "step-", "*")

    def close(self) -> None:
        self._lock.release()

    def save(self, step: int, state: Mapping[str, Any]) -> None:
        tensors: dict[str, torch.Tensor] = {}
        metadata = {
            "recloom_checkpoint": str(FORMAT),
            "state": json.dumps(tree.encode(state, tensors)),
        }
        tensor_file.write(self._path / f"step-{step:08}.safetensors", tensors, metadata)
        for old in checkpoints_in(self._path)[: -self._keep]:
            old.unlink()

    def newest(self) -> dict[str, Any] | None:
        """The newest whole checkpoint. Damaged ones after it are set aside, with a warning."""
        damaged: dict[Path, DamagedFileError] = {}
        for path in reversed(checkpoints_in(self._path)):
            try:
                state = _load(path)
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
            return state
        if damaged:
            raise UserError(
                f"Every checkpoint is damaged: {'; '.join(map(str, damaged.values()))}. Restore "
                "one, or remove them to start again."
            )
        return None


def _load(path: Path) -> dict[str, Any]:
    tensors, metadata = tensor_file.read(path)
    if not (version := metadata.get("recloom_checkpoint", "")).isdecimal():
        raise DamagedFileError(f"{path} is not a checkpoint")
    if int(version) > FORMAT:
        raise UserError(f"{path} has checkpoint format {version}. Upgrade Recloom to resume it.")
    state: dict[str, Any] = tree.decode(json.loads(metadata["state"]), tensors)
    return state
