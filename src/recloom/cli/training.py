"""What `recloom train` says as it goes, and when it is cut short."""

import shlex
import signal
import sys
from pathlib import Path

from recloom.cli import output
from recloom.job.config import Config
from recloom.job.inputs import open_inputs
from recloom.job.run_files import MANIFEST, REPORT


def run_training(config: Config, out: Path, resume: bool) -> None:
    begun = (out / MANIFEST).exists()
    if resume and not begun:
        output.note(f"{out} has no run to resume, so this starts one.")
    with output.working("Reading the data"):
        inputs = open_inputs(config)
    if not begun:
        output.show_columns(inputs)
    again = shlex.join(["recloom", "train", "--resume", "--out", str(out)])
    with output.working("Encoding the data") as done:
        from recloom.job import run_folder, training
        from recloom.train import Interrupted

        try:
            outcome = training.train(inputs, out, resume, lambda data: output.show_data(data, done))
        except KeyboardInterrupt as error:
            done()
            for note in getattr(error, "__notes__", ()):
                output.note(f"Error: {note}")
            saved = isinstance(error, Interrupted) and error.saved
            if run_folder.has_checkpoint(out):
                where = "and saved. To go on" if saved else "To go on from the last checkpoint"
                output.note(f"Interrupted{' ' if saved else '. '}{where}:\n  {again}")
            else:
                output.note("Interrupted before the first checkpoint.")
            causes = [error.signal] if isinstance(error, Interrupted) else error.args
            sys.exit(128 + (signal.SIGTERM if signal.SIGTERM in causes else signal.SIGINT))
    print(f"Validation at epoch {outcome.best_epoch}, the best of {outcome.epochs}:")
    output.show_metrics(config.data.labels, outcome.metrics)
    print(f"The model is in {out}, with a report in {out / REPORT}.")
    print(f"Try: recloom evaluate {shlex.quote(str(out))} NEW_DATA")
    if outcome.out_of_time:
        output.note(f"Stopped at the time limit, run.minutes. To go on:\n  {again}")
