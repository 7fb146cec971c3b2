"""The share of a training run that `RecordWorkload` takes, with its defaults.

python -m benchmarks.recording [FOLDER]

FOLDER holds the data sets of `benchmarks.quality`, and adds `recloom train` on them.
"""

import argparse
import contextlib
import io
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.embedding import case
from benchmarks.quality import LABELS
from benchmarks.report import print_header, print_row
from benchmarks.timing import timing
from recloom import train
from recloom.cli.commands import app
from recloom.embedding import RowwiseAdagrad
from recloom.workload import WorkloadRecorder

STEPS = 4000


def embeddings_alone(name, folder):
    workload, _ = case(name)
    operator, batches = workload.operator(), list(workload.batches(8))

    def step(model, batch):
        return train.StepResult(model(*batch).sum())

    hook = train.RecordWorkload(folder / "workload.json")
    trainer = train.Trainer(operator, step, [RowwiseAdagrad(operator)], hooks=[hook])
    trainer.fit(batches * (STEPS // len(batches)))


def command(data, folder):
    options = [f"--label={label}" for label in LABELS[data.name]]
    options += ["--record-workload", f"--out={folder}"]
    app(["train", str(next(data.glob("train.*"))), *options], standalone_mode=False)


def measure(name, run):
    """Timed from inside, since 2% is below the noise between two runs."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        timing(train.Trainer, "fit") as fit,
        timing(WorkloadRecorder, "_observe") as observing,
        timing(train.RecordWorkload, "on_end") as writing,
    ):
        run(Path(folder))
    seconds = f"{sum(fit):.1f}", f"{sum(observing):.3f}", f"{sum(writing):.3f}"
    print_row(name, f"{len(observing):,}", *seconds, f"{sum(observing + writing) / sum(fit):.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    folder = parser.parse_args().folder
    print_header("Run", "Steps", "Training, s", "Recording, s", "Fitting and writing, s", "Share")
    for name in ("small", "onehot", "multihot"):
        measure(name, partial(embeddings_alone, name))
    for name in LABELS if folder else ():
        if (folder / name).is_dir():
            measure(name, partial(command, folder / name))


if __name__ == "__main__":
    main()
