"""Opening the trained model in a run folder or a bundle."""

from collections.abc import Mapping
from pathlib import Path

from recloom.artifact import layout
from recloom.artifact.manifest import BundleManifest, RunManifest, is_bundle, reading
from recloom.errors import UserError
from recloom.features.encoder import Encoder
from recloom.features.roles.catalog import Column
from recloom.features.settings import EncodingSettings


class StoredModel:
    """Only the manifest is read at first, so a newer format is refused before anything else."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = (BundleManifest if is_bundle(folder) else RunManifest).read(folder)
        self.bits = self.manifest.bits if isinstance(self.manifest, BundleManifest) else None

    def config_file(self) -> Path:
        return self.folder / layout.CONFIG

    def weights_file(self) -> Path:
        if not (path := self.folder / layout.WEIGHTS).exists():
            raise UserError(
                f"{self.folder} has no model yet. Let training reach its first validation."
            )
        return path

    def encoder(self, columns: Mapping[str, Column], settings: EncodingSettings) -> Encoder:
        with reading(self.folder):
            return Encoder.load(self.folder, columns, settings)
