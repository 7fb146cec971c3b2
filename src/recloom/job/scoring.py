"""Using a trained model on files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import torch

from recloom.data.chunk import Chunk, Skipped
from recloom.data.source import open_sources
from recloom.data.targets import labelled, target_columns
from recloom.errors import UserError
from recloom.job.inputs import check_same_shape
from recloom.job.metrics import build_metrics
from recloom.job.saved import SavedModel
from recloom.job.score_file import write_scores
from recloom.job.scorer import Scorer


class FileScorer:
    def __init__(self, saved: SavedModel) -> None:
        self._saved, self._scorer = saved, Scorer._of(saved)
        self.skipped = Skipped(saved.config.data.bad_rows == "skip")

    def unseen(self) -> dict[str, float]:
        return self._scorer.unseen()

    def unfamiliar(self) -> dict[str, float]:
        """The columns in which nearly every id so far was unknown, and that share.

        It usually means that the ids are spelt differently than they were in training.
        """
        shape = self._saved.encoder.shape
        return {
            name: unknown / read
            for name, (read, unknown) in self._scorer._id_counts().items()
            if read >= 20 and unknown > 0.9 * read and shape.table_rows[shape.features[name]] > 1
        }

    def evaluate(self, files: Sequence[Path]) -> dict[str, float]:
        """The number of "rows" that have a label, and each "<label>/<metric>"."""
        config, scorer, count = self._saved.config, self._scorer, 0
        metrics = build_metrics(config)
        extra = dict.fromkeys(target_columns(config.data), "for data.weight or data.group")
        for whole in self._chunks(files, extra | dict.fromkeys(config.labels, "to use as a label")):
            whole = self.skipped.sound(whole, lambda c: labelled(c, config.data, config.labels))
            chunk, targets = labelled(whole, config.data, config.labels)
            count += len(chunk)
            for batch in scorer._batches(scorer._encode(chunk, targets)) if len(chunk) else ():
                with torch.no_grad():
                    result = scorer._objective.step(self._saved.model, batch)
                metrics.update(result.output, result.target, **result.metric_inputs or {})
        if not count:
            raise UserError(
                f"No row has a value for {scorer.labels}. For such rows, use `recloom predict`."
            )
        return {"rows": count, **metrics.compute()}

    def predict(self, files: Sequence[Path], out: Path, keep: Sequence[str]) -> int:
        """Write the kept columns and the scores of each row, in order. Returns how many rows."""
        keep, scorer = list(dict.fromkeys(keep)), self._scorer
        names = [f"{label}_score" for label in scorer.labels]
        if clash := set(keep) & set(names):
            raise UserError(f"--keep {min(clash)} has the name of a score column. Rename it.")
        batches = (
            pa.record_batch(
                [*chunk.batch.select(keep).columns, *scorer._scores(scorer._encode(chunk)).T],
                keep + names,
            )
            for chunk in self._chunks(files, dict.fromkeys(keep, "to keep"))
        )
        return write_scores(batches, out)

    def _chunks(self, files: Sequence[Path], extra: dict[str, str]) -> Iterator[Chunk]:
        """The model's inputs and the `extra` columns. Every file is checked before any is read."""
        saved = self._saved
        names = list(dict.fromkeys([*saved.encoder.columns, *extra]))
        unread = [name for name in saved.columns if name not in extra]
        sources = open_sources(files, saved.config.data, [*names, *unread])
        for source in sources:
            check_same_shape(source, saved.columns, saved.headerless)
            source.require(saved.encoder.columns, "for the model to read")
            for name, purpose in extra.items():
                source.require([name], purpose)
        for source in sources:
            for chunk in source.chunks(names, self.skipped):
                if len(chunk := self.skipped.sound(chunk, saved.encoder.encode)):
                    yield chunk
