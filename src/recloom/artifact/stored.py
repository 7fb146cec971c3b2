"""Opening the trained model in a run folder or a bundle."""

from collections.abc import Mapping
from pathlib import Path

from recloom._io.remote import Location, Url
from recloom.artifact import layout
from recloom.artifact.manifest import BundleManifest, RunManifest, is_bundle, reading
from recloom.artifact.run_folder import is_run
from recloom.errors import UserError
from recloom.features.encoder import Encoder
from recloom.features.roles.catalog import Column
from recloom.features.settings import EncodingSettings


class StoredModel:
    """The manifest is read first, so a newer format is refused before anything else."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest: BundleManifest | RunManifest = (
            BundleManifest if is_bundle(folder) else RunManifest
        ).read(folder)
        self.bits = self.manifest.bits if isinstance(self.manifest, BundleManifest) else None
        if isinstance(self.manifest, BundleManifest):
            # Scoring does not need the graph, so that may have been removed.
            graph = [path.name for path in folder.glob(f"{layout.ONNX}*")]
            self.manifest.verify(folder, [layout.CONFIG, layout.WEIGHTS, *graph])

    def config_file(self) -> Path:
        return self.folder / layout.CONFIG

    def weights_file(self) -> Path:
        if not (path := self.folder / layout.WEIGHTS).exists():
            raise UserError(
                f"{self.folder} has no model yet. Let training reach its first validation."
            )
        return path

    def encoder(
        self, columns: Mapping[str, Column], settings: EncodingSettings, *, to_go_on: bool = False
    ) -> Encoder:
        """An encoder that is `to_go_on` learning also gets the counts of the ids without rows."""
        self.manifest.verify(self.folder, [*Encoder.FILES, *[Encoder.RARE_IDS] * to_go_on])
        with reading(self.folder):
            encoder = Encoder.load(self.folder, columns, settings)
            if to_go_on and Encoder.RARE_IDS in self.manifest.files:
                encoder.load_rare_ids(self.folder)
        return encoder


def is_part_of_a_model(path: Location) -> bool:
    """Say whether a run or a bundle keeps one of its own tables at this path."""
    own = path.name in (*Encoder.FILES, Encoder.RARE_IDS, layout.PREDICTIONS)
    if isinstance(path, Url):
        folder = path.at(path.path.rpartition("/")[0])
        return own and any(
            (folder / x).status_now() for x in (layout.RUN_MANIFEST, layout.BUNDLE_MANIFEST)
        )
    return own and (is_bundle(path.parent) or is_run(path.parent))
