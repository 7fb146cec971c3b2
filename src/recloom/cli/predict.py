"""`recloom predict`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from recloom._io.remote import Location, Url, located
from recloom._io.table_writer import PART_PATTERN, SUFFIXES, is_folder_of_parts
from recloom._io.units import count_text
from recloom.cli import output
from recloom.cli.arguments import (
    EscapeFormulas,
    Files,
    MemoryGb,
    Model,
    NewerJoins,
    OutRows,
    Overwrite,
    ReadingOptions,
    TrustCode,
    Workers,
)
from recloom.cli.filtering import refuse_filter
from recloom.cli.process import load, skip_pandas
from recloom.cli.ranks import on_ranks
from recloom.errors import UserError


def predict(
    run: Model,
    data: Files,
    out: OutRows,
    keep: Annotated[
        list[str] | None, Option(metavar="COL", help="Copy this column too. Repeatable.")
    ] = None,
    overwrite: Overwrite = False,
    assignments: ReadingOptions = None,
    escape_formulas: EscapeFormulas = True,
    trust_code: TrustCode = False,
    joins: NewerJoins = None,
    explain: Annotated[
        int, Option(metavar="K", min=0, help="Add each row's K largest contributions to its logit.")
    ] = 0,
    workers: Workers = 1,
    memory_gb: MemoryGb = None,
) -> None:
    """Score each row of files, which need no labels."""
    refuse_filter(assignments or ())
    check_rows_out(place := located(out), data, overwrite)
    with on_ranks(workers, "Scoring") as team:
        skip_pandas()
        load("recloom.job.problems.ranking.predicting")
        from recloom._native.lazy import prefer_plain
        from recloom.artifact.places import open_model
        from recloom.job.problems.ranking.opened import OpenedModel, without_pytorch
        from recloom.job.problems.ranking.predicting import FilePredictor

        prefer_plain()
        stored, explainer = open_model(run)[0], None
        model: OpenedModel | None = None
        shards = None
        if team is not None or memory_gb is not None:
            from recloom.job.problems.ranking.large_weights import shards_for

            shards = shards_for(stored, team, memory_gb)
        if shards is not None and explain:
            raise UserError("--explain needs whole tables. Drop it, or use one rank.")
        if not explain and shards is None:
            model = without_pytorch(stored, assignments or (), joins or ())
        if model is None:
            load("torch")
            from recloom.job.analysis.contributions import Contributions
            from recloom.job.problems.ranking.saved import SavedModel

            model = SavedModel(
                stored, assignments or (), trust_code=trust_code, joins=joins or (), shards=shards
            )
            explainer = Contributions(model, explain) if explain else None
        scorer = FilePredictor(model, team)
        written = scorer.predict(data, place, keep or [], escape_formulas, explainer)
    output.show_remarks(scorer.remarks(with_unseen_ids=True))
    output.show_escaped(written.escaped)
    output.note(f"Wrote {count_text(written.rows, 'row')} to {place}.")


def check_rows_out(out: Location, inputs: Sequence[str], overwrite: bool) -> None:
    """A name without an extension is that of a folder of parts."""
    from recloom.data.files import expand

    if not is_folder_of_parts(out.name):
        check_out(out, inputs, overwrite)
    elif isinstance(out, Url):
        raise UserError(f"A folder cannot appear all at once at {out}. End --out in .parquet.")
    elif out.exists():
        is_of_parts = out.is_dir() and {*out.iterdir()} == {*out.glob(PART_PATTERN)}
        paths = (file.path for file in expand(inputs))
        if not is_of_parts or any(isinstance(x, Path) and x.parent.samefile(out) for x in paths):
            raise UserError(f"{out} holds input or other files. Choose another --out.")
        if not overwrite and any(out.iterdir()):
            raise UserError(f"{out} already exists. Choose another --out, or pass --overwrite.")


def check_out(out: Location, inputs: Sequence[str], overwrite: bool) -> None:
    from recloom.artifact.stored import is_part_of_a_model
    from recloom.data.files import expand

    if is_part_of_a_model(out):
        raise UserError(f"{out} is one of a model's own files. Choose another --out.")
    if Path(out.name).suffix.lower() not in SUFFIXES:
        raise UserError(f"--out must end in .csv or .parquet, got {out}.")
    if not (out.status_now() if isinstance(out, Url) else out.exists()):
        return
    paths = [file.path for file in expand(inputs)]
    if isinstance(out, Url):
        is_unfit = str(out) in map(str, paths)
    else:
        is_unfit = out.is_dir() or any(out.samefile(x) for x in paths if isinstance(x, Path))
    if is_unfit:
        raise UserError(f"{out} is a folder or one of the input files. Choose another --out.")
    if not overwrite:
        raise UserError(f"{out} already exists. Choose another --out, or pass --overwrite.")
