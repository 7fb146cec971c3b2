"""`recloom similar`."""

from recloom._io.remote import located
from recloom._io.units import count_text
from recloom.cli import output
from recloom.cli.arguments import EscapeFormulas, Model, OutFile, Overwrite, Top
from recloom.cli.predict import check_out
from recloom.cli.process import load


def similar(
    run: Model,
    out: OutFile,
    top: Top = 10,
    overwrite: Overwrite = False,
    escape_formulas: EscapeFormulas = True,
) -> None:
    """Write the items that are most like each item."""
    check_out(place := located(out), (), overwrite)
    with output.working("Searching"):
        load("torch")
        from recloom.artifact.mirror import sent_to
        from recloom.job.problems.retrieval.saved import SavedRetriever
        from recloom.job.row_files import write_rows

        saved = SavedRetriever(run)
        batches = (
            saved.as_rows([saved.config.data.item, "similar"], *x) for x in saved.similar(top)
        )
        with sent_to(place) as path:
            written = write_rows(batches, path, escape_formulas)
    output.show_escaped(written.escaped)
    output.note(f"Wrote {count_text(written.rows, 'row')} to {place}.")
