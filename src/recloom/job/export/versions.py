"""Completing the versions that a stream publishes."""

from pathlib import Path

from recloom.job.export.bundle import describe
from recloom.job.scoring.saved import SavedModel


class VersionWriter:
    def __init__(self, run: Path, trust_code: bool) -> None:
        self._run, self._trust_code = run, trust_code

    def complete(self, folder: Path, is_full: bool) -> None:
        """Add all but the weights, which are the run's newest."""
        if is_full:
            describe(
                SavedModel(self._run, trust_code=self._trust_code, announce=False), folder, None
            )
