"""What `recloom train` says as it goes, and when it is cut short."""

import shlex
import signal
import sys
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from recloom._io.units import bytes_text
from recloom.cli import output
from recloom.cli.process import keep_freed_memory, load
from recloom.errors import UserError
from recloom.job import launch
from recloom.job.config import Config
from recloom.job.inputs import Inputs, open_inputs
from recloom.job.run_files import MANIFEST, REPORT

if TYPE_CHECKING:
    from recloom.sharding import Plan


class _Frontend:
    def __init__(self, config: Config, begun: bool) -> None:
        self._config, self._begun = config, begun
        self.stop_spinner: Callable[[], None] = lambda: None

    @cached_property
    def inputs(self) -> Inputs:
        self.stop_spinner()
        with output.working("Reading the data"):
            inputs = open_inputs(self._config)
        if not self._begun:
            output.show_columns(inputs)
        return inputs

    def note(self, text: str) -> None:
        self.stop_spinner()
        output.note(text)

    def warn(self, text: str) -> None:
        self.note(f"Warning: {text}")

    def on_planned(self, plan: "Plan") -> None:
        described = plan.describe()
        kinds = Counter(table["placement"] for table in described["tables"])
        most = max(rank["memory_bytes"] for rank in described["ranks"])
        output.note(
            f"{plan.ranks} ranks, each with at most {bytes_text(most)} of tables and their state. "
            f"Placements: {', '.join(f'{count} {kind}' for kind, count in kinds.items())}."
        )


def run_training(config: Config, out: Path, resume: bool) -> None:
    keep_freed_memory()
    begun, place = (out / MANIFEST).exists(), launch.find_place(config.sharding.workers)
    frontend = _Frontend(config, begun)
    if resume and not begun and not place.rank:
        output.note(f"{out} has no run to resume, so this starts one.")
    if place.meeting is None:  # no rank is waiting, so a mistake can show before PyTorch loads
        _ = frontend.inputs
    again = shlex.join(["recloom", "train", "--resume", "--out", str(out)])
    again = f"torchrun ... -m {again}" if place.by_torchrun else again
    with (
        launch.with_workers(place) as place,
        output.working("Encoding the data", shown=not place.rank) as frontend.stop_spinner,
    ):
        load("recloom.job.training")
        from recloom._distributed.group import TOLD
        from recloom.job import training
        from recloom.sharding import RankError

        try:
            outcome = training.train(config, out, resume, place, frontend)
        except KeyboardInterrupt as error:
            frontend.stop_spinner()
            _interrupted(error, out, again, quiet=place.rank > 0)
        except RankError as error:
            frontend.stop_spinner()
            _abandoned(error, out, again, place)
        except UserError as error:
            if place.is_worker and TOLD in getattr(error, "__notes__", ()):
                sys.exit(2)  # rank 0 reports it
            raise
    if place.rank:
        return
    print(f"Validation at epoch {outcome.best_epoch}, the best of {outcome.epochs}:")
    output.show_metrics(outcome.config, outcome.metrics)
    print(f"The model is in {out}, with a report in {out / REPORT}.")
    print(f"Try: recloom evaluate {shlex.quote(str(out))} NEW_DATA")
    if outcome.out_of_time:
        output.note(f"Stopped at the time limit, run.max_minutes. To go on:\n  {again}")


def _interrupted(error: KeyboardInterrupt, out: Path, again: str, quiet: bool) -> NoReturn:
    from recloom.job.run_folder import has_checkpoint
    from recloom.train import Interrupted

    lines = [f"Error: {note}" for note in getattr(error, "__notes__", ())]
    if isinstance(error, Interrupted) and error.saved:
        lines.append(f"Interrupted and saved. To go on:\n  {again}")
    elif has_checkpoint(out):
        lines.append(f"Interrupted. To go on from the last checkpoint:\n  {again}")
    else:
        lines.append("Interrupted before the first checkpoint.")
    if not quiet:
        output.note("\n".join(lines))
    causes = [error.signal] if isinstance(error, Interrupted) else error.args
    sys.exit(128 + (signal.SIGTERM if signal.SIGTERM in causes else signal.SIGINT))


def _abandoned(error: Exception, out: Path, again: str, place: launch.Place) -> NoReturn:
    from recloom.job.run_folder import has_checkpoint

    # Rank 0 speaks for its workers, unless it is the one that has gone.
    if not place.is_worker or place.is_orphan():
        output.note(f"Error: Rank {place.rank} stops. {error}")
        if has_checkpoint(out):
            output.note(f"To go on from the last checkpoint:\n  {again}")
    sys.exit(1)
