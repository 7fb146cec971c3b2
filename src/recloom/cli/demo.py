"""`recloom demo`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from recloom.cli import output
from recloom.cli.train import train

_EPOCHS = 3


def demo(
    out: Annotated[
        Path | None, Option(metavar="RUN", help="The folder to create. [default: runs/demo]")
    ] = None,
) -> None:
    """Train a ranker, and then a retrieval model, on real MovieLens ratings."""
    from recloom.artifact.run_folder import check_run_folder, first_free
    from recloom.job.demo import CREDIT, EVENTS, LABEL, write_movielens

    out = out or first_free(Path("runs/demo"))
    out = out if out.name else out.absolute()  # "." has no parent of its own.
    check_run_folder(out)
    data = out.parent / "movielens.csv"
    write_movielens(data)
    output.note(f"Wrote {data}: {CREDIT}")
    train([str(data)], str(out), [LABEL])
    output.note("\nThe same file, without its label, also teaches which film a user rates next.")
    following = first_free(out.with_name(f"{out.name}-retrieval"))
    train([str(data)], str(following), epochs=_EPOCHS, **EVENTS)  # type: ignore[arg-type]
    print("\nThe same as commands, ready for a file of your own:")
    events = [*(f"--{key}={name}" for key, name in EVENTS.items()), f"--epochs={_EPOCHS}"]
    for options, folder in ((events, following), (["--label", LABEL], out)):
        again = ["recloom", "train", str(data), *options, "--out", str(first_free(folder))]
        print(f"  {shlex.join(again)}")
