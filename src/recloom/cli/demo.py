"""`recloom demo`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from recloom.cli import output
from recloom.cli.train import train


def demo(
    out: Annotated[
        Path | None, Option(metavar="RUN", help="The folder to create. [default: runs/demo]")
    ] = None,
) -> None:
    """Train on real MovieLens ratings."""
    from recloom.artifact.run_folder import check_run_folder, first_free
    from recloom.job.demo import CREDIT, LABEL, write_movielens

    out = out or first_free(Path("runs/demo"))
    out = out if out.name else out.absolute()  # "." has no parent of its own.
    check_run_folder(out)
    data = out.parent / "movielens.csv"
    write_movielens(data)
    output.note(f"Wrote {data}: {CREDIT}")
    train([str(data)], str(out), [LABEL])
    again = ["recloom", "train", str(data), "--label", LABEL, "--out", str(first_free(out))]
    print(f"\nThe same as a command, ready for a file of your own:\n  {shlex.join(again)}")
