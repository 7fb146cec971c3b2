"""`recloom audience`."""

from typing import Annotated

from typer import Option

from recloom._io.remote import located
from recloom._io.units import count_text
from recloom.cli import output
from recloom.cli.arguments import EscapeFormulas, Model, OutFile, Overwrite
from recloom.cli.predict import check_out
from recloom.cli.process import load
from recloom.errors import UserError


def audience(
    run: Model,
    item: Annotated[str, Option(metavar="ID", help="The item to find users for.")],
    out: OutFile,
    top: Annotated[int, Option(metavar="K", min=1, help="The most users to write.")] = 100,
    include_seen: Annotated[
        bool | None,
        Option(
            "--include-seen/--exclude-seen",
            help="Whether users who have the item count. [default: as in validation]",
            show_default=False,
        ),
    ] = None,
    overwrite: Overwrite = False,
    escape_formulas: EscapeFormulas = True,
) -> None:
    """Write the users who are likeliest to take an item."""
    check_out(place := located(out), (), overwrite)
    with output.working("Searching"):
        load("torch")
        import numpy as np
        import pyarrow as pa

        from recloom.artifact.mirror import sent_to
        from recloom.job.problems.retrieval.saved import SavedRetriever
        from recloom.job.row_files import write_rows
        from recloom.serving.live import related
        from recloom.serving.live.model import LiveModel
        from recloom.serving.retriever import ids_of

        saved = SavedRetriever(run)
        live, data = LiveModel(saved), saved.config.data
        [number] = live.items.look_up(ids_of([item], "--item", data.id_spelling))
        if not number:
            raise UserError(f"The model has no item {item!r}. Check its id.")
        users, scores = related.audience(
            live, number - 1, top, saved.seen(include_seen) == "include"
        )
        items = live.items.ids.take(np.full(len(users), number - 1))
        columns = [items, live.users.ids.take(users), np.arange(len(users)) + 1, scores]
        rows = pa.record_batch(columns, saved.output_names([data.item, data.user]))
        with sent_to(place) as path:
            written = write_rows(iter([rows]), path, escape_formulas)
    output.show_escaped(written.escaped)
    output.note(f"Wrote {count_text(written.rows, 'user')} to {place}.")
