"""From a retrieval job's files to its events, its attributes and its settings."""

import copy
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from recloom._distributed.group import ProcessGroup
from recloom._io.remote import absolute
from recloom._io.units import count_text
from recloom.artifact import migrate
from recloom.artifact.manifest import RunManifest, reading
from recloom.artifact.mirror import local_copy
from recloom.artifact.retrieval import StoredRetriever, encoder_folder
from recloom.data.cells.ids import is_nobody
from recloom.data.cells.numbers import WEIGHT
from recloom.data.cells.text import as_numpy
from recloom.data.chunk import Skipped
from recloom.data.names import folded
from recloom.data.pinning import Pin, holding
from recloom.data.source import Source
from recloom.errors import UserError, suggest
from recloom.features.encoder import Encoder
from recloom.features.events import clock_of
from recloom.features.inference import infer
from recloom.features.matching import no_match
from recloom.features.roles.catalog import Column
from recloom.features.sample import sample_of
from recloom.features.settings import TargetSettings
from recloom.features.side_tables import SideTable, open_table
from recloom.features.text_vectors import encoded_columns
from recloom.features.vocabulary import Vocabulary, grown
from recloom.job.config.continuing import check_fits, stored_job
from recloom.job.config.sections import DataSettings, RetrievalSettings
from recloom.job.config.stages import Config, RetrievalConfig
from recloom.job.inputs import check_names, check_resumable, join_tables, pin_files, run_manifest
from recloom.job.problems.retrieval.attributes import Attributes
from recloom.job.problems.retrieval.choices import chosen_for
from recloom.job.problems.retrieval.merging import Origins, are_forgotten
from recloom.job.problems.retrieval.reading import event_data, event_sources
from recloom.job.problems.retrieval.shelf import Shelf
from recloom.job.problems.retrieval.spec import has_ranker, monitored, spec_of
from recloom.job.problems.retrieval.spooling import EventSpool, Ids
from recloom.job.problems.retrieval.states import States, ends_of, read_states
from recloom.job.team import RankTeam
from recloom.models.retrieval.catalog import LogSize, recipe
from recloom.serving.state.base import hashes_of
from recloom.serving.state.catalog import is_state
from recloom.signals.cells import EXACT_TIME, EventReader
from recloom.signals.lists import Array
from recloom.signals.log import Log
from recloom.signals.saving import histories_in

_QUANTITIES = ("quantity", "qty")
_EPOCHS_TO_GO_ON = 1  # Beside a ranker that is kept, the model only has to catch up.


@dataclass
class OpenedLog:
    """A job's events, with all that was settled in reading them.

    Attributes:
        log: These are all events or, if there is a `shelf`, those of the users who are studied.
        is_fresh: This says which of them the earlier run, if there is one, has not learnt.
        is_listed: This says which items a side table has.
        notes: These say what was left out, and what did not match.
    """

    config: RetrievalConfig
    reader: EventReader
    log: Log
    is_fresh: Array
    shelf: Shelf | None
    is_listed: Array
    sides: list[Attributes]
    manifest: RunManifest
    reasons: dict[str, str]
    skipped: Skipped
    earlier: StoredRetriever | None
    notes: list[str]

    @cached_property
    def liked_counts(self) -> Array:
        """Count each item's events of positive weight."""
        events, items = self.log.events, len(self.log.item_ids)
        if self.shelf is not None:
            return np.pad(self.shelf.liked, (0, items - len(self.shelf.liked)))
        return np.bincount(events.items[events.weights > 0], minlength=items)


def check_events_config(config: Config) -> None:
    check_names(config)
    spec_of(config)
    monitored(config)
    settings, data = config.retrieval, config.data
    if encoded_columns(config.columns):
        raise UserError("Retrieval takes no text encoder. Join its vectors instead.")
    needs_time = {"valid_after": settings.valid_after, "clock": settings.clock is True}
    for key, is_given in (needs_time | {"session": settings.session}).items():
        if is_given and not data.time:
            raise UserError(f"Retrieval takes no {key} without --time. Name that column.")
    if bool(settings.event) != bool(settings.events):
        raise UserError(
            "--event and retrieval.events go together. Name the column, and weigh each of its "
            "types, as in --set 'retrieval.events={ purchase = 5, view = 1, return = -1 }'."
        )
    for name in {settings.basket_column, settings.event, settings.quantity_column} & {data.item}:
        raise UserError(f"{name!r} is the column of items, so it has no other use. Name another.")
    for name in {data.user, data.item} & config.columns.keys():
        given = config.columns[name].model_dump(exclude_defaults=True)
        for key in sorted(given):
            raise UserError(
                f"columns.{name}.{key} has no effect in retrieval, where each user and each item "
                "is an id of its own. Remove it."
            )


def resolved(config: Config) -> tuple[RetrievalConfig, dict[str, str]]:
    """Give the config that training would use, and why each column has its role."""
    check_events_config(config)
    with tempfile.TemporaryDirectory(prefix="recloom-") as scratch:
        opened = open_events(config, None, ends_of(config), RankTeam(ProcessGroup()), Path(scratch))
    return opened.config, opened.reasons


def open_events(
    config: Config, resumed: Path | None, ends: Mapping[str, int], team: RankTeam, scratch: Path
) -> OpenedLog:
    """Read a job's files and event logs. All ranks call this together.

    Args:
        resumed: The folder of the run that the job goes on with, if any.
        ends: How far each event log is read, by its identity.
        scratch: A folder with room for all of this rank's events, a few times over.
    """
    earlier = None
    if config.training.init_from:
        earlier = StoredRetriever(local_copy(config.training.init_from))
    learnt = {} if earlier is None else earlier.stored.manifest.positions
    with tempfile.TemporaryDirectory(prefix="recloom-") as folder:
        states = read_states(config, learnt, ends, Path(folder))
        return _open(config, resumed, earlier, states, team, scratch)


def _open(
    config: Config,
    resumed: Path | None,
    earlier: StoredRetriever | None,
    states: States,
    team: RankTeam,
    scratch: Path,
) -> OpenedLog:
    data = config.data
    paths = [*(place for place in data.train if not is_state(place)), *states.files]
    if not paths:
        raise UserError("The state has no events. Give the files of the first training too.")
    files = pin_files(
        config.model_copy(update={"data": data.model_copy(update={"train": paths})}), resumed
    )
    skipped = Skipped(data.skips_bad_rows)
    inherited = [] if earlier is None else earlier.stored.manifest.forgotten
    forgotten = sorted({*inherited, *states.forgotten})
    ids = Vocabulary(earlier and earlier.ids["users"]), Vocabulary(earlier and earlier.ids["items"])
    spools = EventSpool(team, scratch, ids), EventSpool(team, scratch, ids)
    with holding(files.all):
        sources = event_sources((each.file for each in files.train), data, config.retrieval, ())
        settings = _with_quantity(config.retrieval, sources)
        columns = {name: Column(role="id") for name in (data.user, data.item)}
        reasons = {data.user: "the users", data.item: "the items", data.time: "orders the events"}
        if data.time:
            given = config.columns.get(data.time, Column(role="ignored"))
            columns[data.time] = clock_of(data.time, given, sources, data, skipped.allowed)
        reader = EventReader(event_data(data), settings, columns.get(data.time))
        # A file without the column of returns has none, if the column is known from elsewhere.
        is_known = earlier is not None or any(settings.quantity in x.columns for x in sources)
        for source in sources:
            needed = [x for x in reader.optional if not is_known or x != settings.quantity]
            source.require(needed, "for the events")
        if data.weight and data.weight_decimal == "auto" and resumed is None:
            data = _with_weights_marks(data, sources)
            reader.data = event_data(data)
        team.check_on_all()
        notes = _read_all(spools, sources, states, reader, skipped, earlier is not None)
        is_forgotten = are_forgotten(ids[0], forgotten)
        is_in_files = len(sources) > len(states.files)
        if forgotten and is_in_files:
            count = _counted(spools[:1], ids)[0][is_forgotten].sum()
            notes.append(f"Left out {count:,} events of users who have been forgotten.")
        counts = _counted(spools, ids)
        before = None if earlier is None else histories_in(earlier.arrays)
        is_newly_forgotten = are_forgotten(ids[0], states.newly_forgotten)
        origins = Origins(ids, before, is_newly_forgotten, spools[0], is_forgotten, spools[1])
        log, is_fresh, shelf = origins.merged(team, scratch)
        tables = join_tables(config, files, [_with_only_keys(sources[0], data)])
        for table, pins in zip(tables, files.joins, strict=True):
            if table.join.key == data.user and forgotten:
                table.drop(hashes_of(forgotten))
            if resumed is None and not (earlier and states.files):
                notes.append(_match_note(table, ids, counts, data))
            for name, (column, reason) in _roles_in(table, pins, config).items():
                columns[name], reasons[name] = column, reason
    for name in sorted(config.columns.keys() - columns.keys()):
        raise UserError(f"Retrieval does not read the column {name!r}. {suggest(name, columns)}")

    if earlier is not None and resumed is None and not states.files:
        notes.append(_novelty_note(ids, counts, earlier))
    size = log.events.size if shelf is None else int(shelf.lengths.sum())
    if shelf is not None:
        notes.append(
            f"The log stays on disk. An even {log.events.size / size:.0%} of it, by user, decides "
            "the settings, validates, and is what graph and peers know."
        )
    # An item without events can be known by its attributes.
    keys = [table.keys for table in tables if table.join.key == data.item]
    listed = [log.item_ids.add(own.filter(~is_nobody(own, data.spelling))) - 1 for own in keys]
    is_listed = np.zeros(len(log.item_ids), np.bool_)
    is_listed[np.concatenate([np.empty(0, np.int64), *listed])] = True

    values: dict[str, Any] = config.model_dump() | {"columns": columns, "data": data.model_dump()}
    values["retrieval"] = settings.model_dump()
    values["data"]["train"] = [absolute(path) for path in data.train]
    values["data"]["joins"] = [table.join for table in tables]
    if earlier is not None:
        values["training"]["init_from"] = absolute(config.training.init_from)
    asked = Config.model_validate(values)
    chosen, unfitted = chosen_for(asked, log.events, reader.has_seconds)
    stored = _settled(Config.model_validate(asked.filled(chosen)), log, size, resumed, earlier)
    reader.settings = stored.retrieval
    if resumed is not None:
        check_resumable(resumed, stored, files)
    elif earlier is not None:
        check_fits(earlier.folder, stored_job(earlier.folder), stored)
    sides = [
        Attributes.learnt(table, columns, data, _earlier_encoder(earlier, number, table, stored))
        for number, table in enumerate(tables)
    ]
    facts = {"events": size, "users": len(log.user_ids), "items": len(log.item_ids)}
    earlier_columns = [] if earlier is None else earlier.stored.manifest.columns
    names = [
        name
        for name in dict.fromkeys([*sources[0].columns, *earlier_columns])
        if name != EXACT_TIME
    ]
    further = {"columns": names, "positions": states.positions, "forgotten": forgotten}
    manifest = run_manifest(config, files, sources[0], facts).model_copy(update=further)
    described = is_fresh, shelf, is_listed, sides, manifest, reasons
    return OpenedLog(stored, reader, log, *described, skipped, earlier, notes + unfitted)


def _read_all(
    spools: tuple[EventSpool, EventSpool],
    sources: list[Source],
    states: States,
    reader: EventReader,
    skipped: Skipped,
    has_earlier: bool,
) -> list[str]:
    """Read the files into the first spool and the event logs into the second, and give notes."""
    count = len(sources) - len(states.files)
    notes = list(states.notes)
    has_others = has_earlier and not count
    for spool, own in zip(spools, (sources[:count], sources[count:]), strict=True):
        if own:
            spool.read(own, reader, skipped, has_others)
            if not has_others:
                spool.counts.require_some(reader.data)
            notes += spool.counts.notes()
            has_others = True
    return notes


def _counted(spools: Sequence[EventSpool], ids: Ids) -> list[Array]:
    """Count each user's events, and each item's."""
    both = [x.of_users for x in spools], [x.of_items for x in spools]
    return [
        np.sum([grown(counts, len(own))[: len(own)] for counts in of_spools], 0)
        for own, of_spools in zip(ids, both, strict=True)
    ]


def _with_quantity(settings: RetrievalSettings, sources: list[Source]) -> RetrievalSettings:
    """Shops list returns among their sales, and only the quantity's sign tells them apart."""
    if settings.quantity != "auto":
        return settings
    named = [name for source in sources for name in source.columns if folded(name) in _QUANTITIES]
    return settings.model_copy(update={"quantity": named[0] if named else ""})


def _with_only_keys(source: Source, data: DataSettings) -> Source:
    """A side table can describe the users or the items, and nothing else of an event."""
    keys = copy.copy(source)
    keys.columns = [name for name in source.columns if name in (data.user, data.item)]
    keys.additions = []
    return keys


def _settled(
    config: Config, log: Log, events: int, resumed: Path | None, earlier: StoredRetriever | None
) -> RetrievalConfig:
    """Settle what is left at "auto": as the run that the job goes on from did, or by the log."""
    data = config.data
    lengths = log.histories.lengths
    longest = int(np.percentile(lengths[lengths > 0], 98))
    size = LogSize(events, len(log.item_ids), bool(data.time), longest)
    chosen = recipe(size, has_ranker(config))
    has_attributes = any(join.key == data.item for join in data.joins)
    is_usual = config.training.id_dropout in ("auto", 0, chosen["training.id_dropout"])
    if resumed is None and not (has_attributes or is_usual):
        raise UserError(
            "In retrieval, training.id_dropout hides an item's id so that its attributes learn to "
            "stand alone, and the items have none. Add a table of items with --join, or set it "
            "to 0."
        )
    if resumed is not None:
        chosen |= stored_job(resumed).choices
    elif earlier is not None:
        before = stored_job(earlier.folder).choices
        chosen |= {key: value for key, value in before.items() if not key.startswith("training")}
        if has_ranker(config):
            chosen["training.epochs"] = _EPOCHS_TO_GO_ON
    return RetrievalConfig.model_validate(config.filled(chosen))


def _with_weights_marks(data: DataSettings, sources: list[Source]) -> DataSettings:
    """Infer how the weights are written, as a job with a label does."""
    sample = sample_of(sources, [], TargetSettings(weight=data.weight), data.skips_bad_rows, None)
    marks = sample.marks[data.weight]
    decimal, currency = marks.decide(data.weight, WEIGHT), data.weight_currency or marks.currency
    return data.model_copy(update={"weight_decimal": decimal, "weight_currency": currency})


def _match_note(table: SideTable, known: Ids, counts: Sequence[Array], data: DataSettings) -> str:
    """Say how many events the table has nothing for, and refuse it if that is all."""
    key, file = table.join.key, table.join.file
    kind = 0 if key == data.user else 1
    ids, events = known[kind].ids, counts[kind]
    missed = events[~as_numpy(pc.is_in(ids, table.keys))].sum() / max(events.sum(), 1)
    if missed == 1:
        problem = f"No event has a match for {key!r} in {file}"
        raise no_match(problem, ids, table.keys, ", or drop that --join")
    return f"{missed:.1%} of the events have no match for {key!r} in {file}."


def _novelty_note(ids: Ids, counts: Sequence[Array], earlier: StoredRetriever) -> str:
    """Say how many users and items are new, and refuse events that share none with the run."""
    users, items = (own.ids.filter(x > 0) for own, x in zip(ids, counts, strict=True))
    new_users = np.count_nonzero(earlier.users.look_up(users) == 0)
    new_items = np.count_nonzero(earlier.items.look_up(items) == 0)
    if new_users == len(users) and new_items == len(items):
        problem = f"No user and no item of the events is one that {earlier.folder} has"
        raise no_match(problem, items, earlier.ids["items"], ", or drop --init-from")
    return (
        f"{new_users:,} of the events' {count_text(len(users), 'user')}, and {new_items:,} of "
        f"their {count_text(len(items), 'item')}, are new to the earlier run."
    )


def _roles_in(table: SideTable, pins: list[Pin], config: Config) -> dict[str, tuple[Column, str]]:
    """Infer the roles from the table itself, since each of its rows counts once."""
    parts = open_table(table.join, [each.file for each in pins], table.columns)
    stored_names = {name: name.removeprefix(table.join.prefix) for name in table.columns}
    given = {
        stored: config.columns[name]
        for name, stored in stored_names.items()
        if name in config.columns
    }
    given[table.join.table_key or table.join.key] = Column(role="ignored")
    found = infer(parts, TargetSettings(), given, False, True)
    return {
        name: (found.columns[stored], found.reasons[stored])
        for name, stored in stored_names.items()
    }


def _earlier_encoder(
    earlier: StoredRetriever | None, number: int, table: SideTable, config: RetrievalConfig
) -> Encoder | None:
    if earlier is None:
        return None
    columns = {name: config.columns[name] for name in table.columns}
    with reading(earlier.folder):
        return migrate.load_encoder(encoder_folder(earlier.folder, number), columns, config.data)
