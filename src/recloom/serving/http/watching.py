"""Following a bundle, or a folder of versions, as it changes."""

import contextlib
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from recloom.artifact import layout
from recloom.artifact.manifest import BundleManifest, is_bundle
from recloom.artifact.published import assemble, pinned_in, versions_in
from recloom.artifact.run_folder import is_run
from recloom.artifact.stored import is_retrieval
from recloom.errors import UserError
from recloom.serving.recommender import Recommender
from recloom.serving.scorer import Scorer

_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Version:
    """A request takes one of these and uses no other, so it cannot mix two.

    Attributes:
        scratch: It holds a delta's whole weights, and is removed with the last use of this.
    """

    name: str
    folder: Path
    scorer: Scorer | None
    recommender: Recommender | None
    scratch: Any = None

    @cached_property
    def is_quick(self) -> bool:
        """Say whether a short request is sure to take no time: no search, and no text encoder."""
        return self.recommender is None and not any(self.folder.glob("text-*"))


def _stamp(version: Path) -> Any:
    """This changes when any of its files does."""
    with contextlib.suppress(OSError):
        files = ((path.name, path.stat()) for path in version.iterdir())
        return version, frozenset((name, x.st_ino, x.st_size, x.st_mtime_ns) for name, x in files)
    return version, None


class Watcher:
    """`current` is the newest version that opens, or the pinned one.

    Attributes:
        refused: How many versions have failed to open.
    """

    def __init__(self, folder: Path, ranker: Scorer | None, say: Callable[[str], None]) -> None:
        self._folder, self._ranker, self._say, self.refused = folder, ranker, say, 0
        self._served: Any = None
        self._failures: dict[Any, str] = {}
        self._listed: list[Path] = []
        self.current: Version
        self.look()
        if self._served is None:
            raise UserError(next(iter(self._failures.values())))

    def _wanted(self) -> list[Path]:
        folder = self._folder.resolve()
        if is_bundle(folder) or not (versions := versions_in(folder)):
            return [folder]
        if versions != self._listed:  # A gap in a chain may have been filled.
            self._listed, self._failures = (
                versions,
                {k: x for k, x in self._failures.items() if is_bundle(k[0])},
            )
        return [pinned] if (pinned := pinned_in(folder)) else versions[::-1]

    def look(self) -> None:
        for version in self._wanted():
            if (stamp := _stamp(version)) == self._served:
                return
            if stamp in self._failures:
                continue
            try:
                opened = self._opened(version)
            except Exception as error:  # Whatever is wrong with it, the old one must go on.
                self._failures[stamp], self.refused = str(error), self.refused + 1
                if self._served is not None or version != self._wanted()[-1]:
                    self._say(f"Refused {version.name}: {error}")
                continue
            self.current, self._served = opened, stamp
            self._say(f"Serving version {opened.name}.")
            return

    def _opened(self, version: Path) -> Version:
        folder, scratch, name = version, None, version.name
        if not (is_bundle(version) or is_run(version) or version in self._listed):
            raise UserError(
                f"{version} is no bundle and no version. Give a folder from `recloom export` or "
                f"from --publish, in which any {layout.PINNED} file names one that is there."
            )
        if (version / layout.DELTA_MANIFEST).is_file():
            scratch = tempfile.TemporaryDirectory(prefix="recloom-")
            known = self._served and self.current.scratch and self.current.folder
            assemble(version, folder := Path(scratch.name), known)
        if version not in self._listed and is_bundle(version):
            name = BundleManifest.read(version).files.get(layout.WEIGHTS, name)
        if is_retrieval(folder):
            return Version(name, folder, self._ranker, Recommender(folder, self._ranker))
        if self._ranker is not None:
            raise UserError(
                f"--rank-with reorders a retrieval bundle's items, and {version} ranks."
            )
        return Version(name, folder, Scorer(folder), None, scratch)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def watch() -> None:
            while not stopped.wait(_POLL_SECONDS):
                with contextlib.suppress(OSError):  # The folder may be in the middle of a move.
                    self.look()

        stopped = threading.Event()
        (thread := threading.Thread(target=watch, name="recloom-watcher")).start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()
