"""`recloom recommend`."""

from functools import partial
from typing import Annotated

from typer import Argument, Option

from recloom._io.remote import located
from recloom._io.units import count_text
from recloom.cli import output
from recloom.cli.arguments import (
    EscapeFormulas,
    Model,
    NewerJoins,
    OutRows,
    Overwrite,
    ReadingOptions,
    Top,
    TrustCode,
    Workers,
)
from recloom.cli.predict import check_rows_out
from recloom.cli.process import load
from recloom.cli.ranks import on_ranks
from recloom.cli.rules import Boost, Diversity, Explore, ItemsWhere, MaxPer, Params, Pin, rules_of
from recloom.errors import UserError

_Items = str | None


def recommend(
    run: Model,
    out: OutRows,
    events: Annotated[
        list[str] | None,
        Argument(metavar="EVENTS...", help="The histories to use. [default: those of training]"),
    ] = None,
    top: Top = 10,
    include_seen: Annotated[
        bool, Option("--include-seen", help="Allow the items that a user already has.")
    ] = False,
    exclude_seen: Annotated[
        bool, Option("--exclude-seen", help="Leave them out. [default: as in validation]")
    ] = False,
    only_seen: Annotated[bool, Option("--only-seen", help="Choose only among them.")] = False,
    allow: Annotated[_Items, Option(metavar="FILE", help="Choose only among these items.")] = None,
    deny: Annotated[_Items, Option(metavar="FILE", help="Never choose these items.")] = None,
    where: ItemsWhere = None,
    params: Params = None,
    max_per: MaxPer = None,
    diversity: Diversity = None,
    boost: Boost = None,
    pin: Pin = None,
    explore: Explore = None,
    seed: Annotated[int | None, Option(metavar="N", help="Seeds the draw of --explore.")] = None,
    offset: Annotated[int | None, Option(metavar="N", help="Give the page after N items.")] = None,
    reasons: Annotated[
        bool, Option("--reasons", help="Add each item's signal and source.")
    ] = False,
    rank_with: Annotated[
        str | None, Option(metavar="RANKER", help="Reorder the candidates with a ranking run.")
    ] = None,
    candidates: Annotated[
        int, Option(metavar="N", min=1, max=10_000, help="How many the ranker gets for each user.")
    ] = 100,
    approximate: Annotated[
        bool, Option("--approximate", help="Search an index, and print its recall.")
    ] = False,
    overwrite: Overwrite = False,
    assignments: ReadingOptions = None,
    escape_formulas: EscapeFormulas = True,
    trust_code: TrustCode = False,
    joins: NewerJoins = None,
    workers: Workers = 1,
) -> None:
    """Write each user's best items."""
    if include_seen + exclude_seen + only_seen > 1:
        raise UserError("Give only one of --include-seen, --exclude-seen and --only-seen.")
    for key in ("k", "include_seen", "protocol"):
        if any(text.startswith(f"retrieval.{key}=") for text in assignments or ()):
            raise UserError(
                f"retrieval.{key} is for evaluating. Here, use --top or --include-seen."
            )
    check_rows_out(place := located(out), events or (), overwrite)
    with on_ranks(workers, "Recommending") as team:
        load("torch")
        from recloom.job.parts import write_shares
        from recloom.job.problems.ranking.scorer import Scorer
        from recloom.job.problems.retrieval.item_lists import listed_items
        from recloom.job.problems.retrieval.recommending import Recommending
        from recloom.job.problems.retrieval.replay import Asking
        from recloom.job.problems.retrieval.saved import SavedRetriever
        from recloom.serving.live.rules import Rules
        from recloom.serving.retriever import mask_of

        saved = SavedRetriever(run, assignments or (), joins or ())
        ranker = Scorer(rank_with, trust_code=trust_code) if rank_with else None
        allowed = mask_of(saved.stored.items, listed_items(saved, allow), listed_items(saved, deny))
        others = {
            "diversity": diversity,
            "pin": pin,
            "offset": offset,
            "explore": explore,
            "seed": seed,
        }
        rules = Rules.checked(rules_of(params, max_per, boost, where=where, **others))
        is_asked = include_seen or exclude_seen
        seen = saved.seen(include_seen if is_asked else None, only_seen, bool(rules.explore))
        asking = Asking(max(top, candidates) if ranker else top, seen, allowed)
        users = Recommending(saved, events or (), asking, rules)
        if approximate:
            output.note(f"The index finds {users.use_index():.1%} of the exact top {asking.k}.")
        rows_of = partial(users.rows, top, ranker, reasons)
        written = write_shares(team, rows_of, place, escape_formulas)
    if saved.skipped.rows:
        output.note(saved.skipped.summary())
    output.show_escaped(written.escaped)
    counts = f"{count_text(written.rows, 'row')} for {count_text(len(users.ids), 'user')}"
    output.note(f"Wrote {counts} to {place}.")
