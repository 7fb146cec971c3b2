"""Exporting a retrieval run: a bundle, its graphs, and its vectors by id."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor, nn

from recloom._io.files import copy, write_text
from recloom.artifact import layout
from recloom.artifact.bundle import vouch_again, writing_bundle
from recloom.artifact.manifest import BundleManifest, RunManifest
from recloom.artifact.retrieval import write_model
from recloom.errors import UserError, has_modules, require_extra
from recloom.job.config.stages import RetrievalConfig
from recloom.job.config.writing import config_text
from recloom.job.export.onnx_graph import PACKAGES, exported
from recloom.job.retrieval.saved import SavedRetriever
from recloom.models.retrieval.base import Encoder, scaled
from recloom.serving.search import SHARPNESS, Catalogue

_CHECKED_USERS, _TOLERANCE = 50, 1e-3
_ONLY_TO_GO_ON = ("times", "blocks", "model.operator", "model.projections")


class _Queries(nn.Module):
    def __init__(self, encoder: Encoder, temperature: float) -> None:
        super().__init__()
        self.encoder, self._temperature = encoder, temperature

    def forward(self, items: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
        return scaled(self.encoder(items, starts, weights), self._temperature)


class _Scores(nn.Module):
    """From `[users, length]` items, whose first places may be -1, to the scores of all items."""

    def __init__(self, catalogue: Catalogue, queries: _Queries | None) -> None:
        super().__init__()
        self.queries, self._own = queries, catalogue
        self._mix, self._count = catalogue.mix.tolist(), len(catalogue)
        for name in ("vectors", "neighbours", "strengths", "popularity"):
            self.register_buffer(name, torch.tensor(getattr(catalogue, name)))

    def forward(self, history: Tensor) -> Tensor:
        vectors, neighbours, strengths, popularity = map(
            self.get_buffer, ("vectors", "neighbours", "strengths", "popularity")
        )
        ages = torch.arange(history.shape[1] - 1, -1, -1)
        present, items = ((history >= 0) & (ages < self._own.length)).float(), history.clamp(min=0)
        faded = present * (ages < self._own.counted_length) * self._own.fade ** ages.float()
        amounts = strengths[items] * (faded / (faded.sum(1, keepdim=True) + 1e-30))[..., None]
        sums = torch.zeros(history.shape[0], self._count).scatter_add(
            1, neighbours[items].flatten(1).long(), amounts.flatten(1)
        )
        scores = self._mix[1] * (1 + SHARPNESS * sums).log() + self._mix[2] * popularity
        if self.queries is not None:
            own = vectors[items]
            scores = scores + self._mix[0] * self.queries(own, own[:, 0] * 0, present) @ vectors.T
        return torch.where(present.sum(1, keepdim=True) > 0, scores, popularity)


def export_retriever(run: Path, out: Path, onnx: bool) -> SavedRetriever:
    manifest, saved = RunManifest.read(run), SavedRetriever(run)
    if onnx:
        require_extra("--onnx", "onnx", *PACKAGES)
    temperature = saved.config.retrieval.temperature
    queries = None if saved.encoder is None else _Queries(saved.encoder, temperature)
    with writing_bundle(out) as folder:
        write_model(
            folder,
            {k: x for k, x in saved.stored.arrays.items() if not k.startswith(_ONLY_TO_GO_ON)},
        )
        copy(run / layout.IDS, folder / layout.IDS)
        write_text(folder / layout.CONFIG, config_text(_without_paths(saved.config)))
        _write_vectors(saved, folder)
        if queries is not None and has_modules(*PACKAGES):
            _write_queries(queries, saved.config.model.dim, folder / layout.DENSE_GRAPH)
        if onnx:
            _write_scores(saved, _Scores(saved.catalogue, queries), folder / layout.ONNX)
        BundleManifest(
            kind="retrieval", columns=manifest.columns, headerless=manifest.headerless
        ).write(folder, ())
        vouch_again(folder)
    return saved


def _without_paths(config: RetrievalConfig) -> RetrievalConfig:
    values = config.model_dump(
        exclude={"run": True, "data": {"train", "joins"}, "training": {"init_from"}}
    )
    return RetrievalConfig.model_validate(values)


def _write_vectors(saved: SavedRetriever, folder: Path) -> None:
    data, stored = saved.config.data, saved.stored
    for kind, name, key in (("items", data.item, "vectors"), ("users", data.user, "queries")):
        if (values := stored.arrays[key]).shape[1]:
            vectors = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
            with (folder / f"{kind}.parquet").open("wb") as file:
                pq.write_table(pa.table([stored.ids[kind], vectors], [name, "vector"]), file)


def _write_queries(queries: _Queries, dim: int, path: Path) -> None:
    users, length = torch.export.Dim.DYNAMIC, torch.export.Dim.DYNAMIC
    examples = {
        "items": torch.ones(3, 5, dim),
        "starts": torch.ones(3, dim),
        "weights": torch.ones(3, 5),
    }
    sizes = {"items": {0: users, 1: length}, "starts": {0: users}, "weights": {0: users, 1: length}}
    exported(queries, examples, sizes, [*examples], "queries").save(path, external_data=False)


def _write_scores(saved: SavedRetriever, graph: _Scores, path: Path) -> None:
    import onnxruntime

    sizes = {"history": {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}}
    exported(
        graph, {"history": torch.zeros(3, 5, dtype=torch.int64)}, sizes, ["history"], "scores"
    ).save(path)
    some = saved.histories.take(np.arange(min(saved.histories.size, _CHECKED_USERS)))
    some, catalogue = some._replace(weights=np.ones_like(some.weights)), saved.catalogue
    queries = saved.queries(some, pa.array([""] * some.size, pa.large_string()))
    expected = catalogue.scores(queries, some) + catalogue.mix[2] * catalogue.popularity
    items, weights = some.padded(catalogue.length)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    [found] = session.run(None, {"history": np.where(weights > 0, items, -1)})
    if not (gap := np.abs(found - expected).max()) <= _TOLERANCE:
        raise UserError(f"The graph differs from the run by {gap:.2g}, so nothing was written.")
