"""Training again on all rows, for as long as validation chose, and keeping that model instead."""

import contextlib
import json
import shutil
from pathlib import Path

from recloom import train
from recloom._distributed.group import ProcessGroup
from recloom._io.files import write_text
from recloom._torch import tensor_file
from recloom.artifact import layout
from recloom.artifact.manifest import reading
from recloom.job.training.blending import GrowTrees
from recloom.job.training.listener import Listener
from recloom.job.training.preparing import Ready
from recloom.job.training.stage import Stage
from recloom.models.blend import Blend
from recloom.train.storage.weights import write_weights


def refit(
    ready: Ready, group: ProcessGroup, folder: Path, step: int, seconds: float, listener: Listener
) -> bool:
    """Say whether it has finished. If not, the validated model stays, and a resume goes on.

    Args:
        step: That of the best validation.
        seconds: The time that is left, or 0 if there is no limit.
    """
    if not group.on_first(lambda: _is_done(folder)):
        if not group.rank:
            listener.note("Refitting on the training and the validation rows together.")
        if not _train(ready, group, folder, step, seconds):
            return False
        group.on_first(lambda: _mark_done(folder))
    group.on_first(lambda: shutil.rmtree(folder / layout.REFIT, ignore_errors=True))
    return True


def _train(ready: Ready, group: ProcessGroup, folder: Path, step: int, seconds: float) -> bool:
    settings, run_settings = ready.config.training, ready.config.run
    stage = Stage(ready, group, refit=True, warm=bool(settings.init_from))
    model, steps = stage.model, round(step * (1 + len(ready.valid) / len(ready.train)))
    # A later resume may find a better step, whose refit must not go on from this one's.
    checkpoints = folder / layout.REFIT / f"after-{step}"
    every, keep = run_settings.checkpoint_every or None, run_settings.keep_checkpoints
    hooks = [
        train.ProgressBar(),
        train.LogLines(),
        train.NonFiniteGuard(),
        train.Checkpoint(checkpoints, every=every, keep=keep),
        *([train.TimeLimit(seconds)] if seconds else []),
    ]
    if settings.average_decay:
        hooks.append(average := train.WeightAverage(settings.average_decay))
    if isinstance(model, Blend):
        # These were chosen on held-out rows, and there are none now.
        with reading(folder):
            chosen = tensor_file.read(folder / layout.WEIGHTS)[0]
            model.mix.copy_(chosen["mix"])
            hooks.append(GrowTrees(model, ready, chosen["forest.rounds"].clone()))
        del chosen
    if stage.fit(hooks, resume=True, steps=steps).step < steps:
        return False
    with average.applied() if settings.average_decay else contextlib.nullcontext():
        write_weights(model, folder / layout.WEIGHTS, group)
    return True


def _is_done(folder: Path) -> bool:
    """A better validation rewrites this file, and so takes the mark away."""
    with reading(folder):
        return bool(json.loads((folder / layout.BEST).read_bytes()).get("refitted"))


def _mark_done(folder: Path) -> None:
    best = json.loads((folder / layout.BEST).read_bytes())
    write_text(folder / layout.BEST, json.dumps(best | {"refitted": True}) + "\n")
