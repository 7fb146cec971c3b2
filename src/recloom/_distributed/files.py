"""Moving a file between ranks that share no disk."""

import contextlib
from pathlib import Path

from recloom._distributed.group import ProcessGroup

BLOCK_BYTES = 8 << 20


def hand_to_first(group: ProcessGroup, owner: int, path: Path) -> None:
    """Move the owner's file to rank 0. Every rank calls this, each with its own path."""
    mode = {0: "wb", owner: "rb"}.get(group.rank)
    with path.open(mode) if mode else contextlib.nullcontext() as file:
        while block := group.gather(file.read(BLOCK_BYTES) if file and mode == "rb" else b"")[
            owner
        ]:
            if file and mode == "wb":
                file.write(block)
    if group.rank == owner:
        path.unlink()
