"""Retrieval as the runner sees it."""

import math
import tempfile
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from recloom._torch import tensor_file
from recloom.artifact import layout
from recloom.artifact.manifest import RunManifest, reading
from recloom.artifact.retrieval import TABLE, encoder_folder, write_ids
from recloom.features.added import Added
from recloom.job.config.continuing import stored_job
from recloom.job.config.stages import RetrievalConfig
from recloom.job.memory import ModelSize
from recloom.job.optimizers import build_schedules
from recloom.job.problems.base import HoldoutProblem
from recloom.job.problems.retrieval import breakdowns, findings, saving
from recloom.job.problems.retrieval.batches import TrainingLists
from recloom.job.problems.retrieval.examples import examples_of
from recloom.job.problems.retrieval.holding_out import timeline_of
from recloom.job.problems.retrieval.judging import Answers, JudgedUsers
from recloom.job.problems.retrieval.learning import RetrieverBuilder
from recloom.job.problems.retrieval.opening import check_events_config, open_events
from recloom.job.problems.retrieval.saving import LearntArrays, OnBestWeights
from recloom.job.problems.retrieval.selection import Selection
from recloom.job.problems.retrieval.spec import has_ranker, monitored, spec_of
from recloom.job.problems.retrieval.states import ends_of
from recloom.job.problems.retrieval.validation import (
    HeldOutEvents,
    ValidationBatches,
    ValidationMetrics,
    counted,
)
from recloom.job.problems.retrieval.verdict import Verdict, verdict_on
from recloom.job.results import Summary, where_to_go_on
from recloom.job.trainer import Stage, Validation
from recloom.job.trials import halves
from recloom.models.catalog import DEFAULT_MODEL
from recloom.models.retrieval.catalog import BASELINES
from recloom.signals.candidates import lead_among
from recloom.signals.events import Histories
from recloom.signals.learnt import Learnt
from recloom.signals.ranker import Ranker
from recloom.signals.saving import ranker_in
from recloom.signals.trending import Trending
from recloom.train import schedules
from recloom.train.hooks.best import Best
from recloom.train.storage.weights import write_weights

_REFIT_SHARE = 0.2  # The model goes on with all events for this share of its best epochs.
_STOPPING_CASES = 10_000
_MIX_FOR_A_RANKER = (1.0, 1.0, 0.0)  # It only proposes by this, since a ranker sees both parts.
_LEARNT_ALONE = Ranker.alone(f"{Learnt.name}.score")


class Retrieval(HoldoutProblem):
    """The loop trains the learnt signal, if there is one. A replay then does all the rest."""

    config: RetrievalConfig
    _learnt: LearntArrays | None = None  # This is the validated model, if a signal uses one.
    # Only the first rank has these.
    _selection: Selection
    _verdict: Verdict
    _ranker: Ranker
    _findings: dict[str, Any]
    _breakdowns: dict[str, Any]

    def check_config(self) -> None:
        check_events_config(self.job.config)

    def open(self, is_resumed: bool) -> None:
        job = self.job
        resumed = job.folder if is_resumed else None
        with job.listener.reading():
            ends = (
                RunManifest.read(job.folder).positions
                if is_resumed
                else self.group.on_first(lambda: ends_of(job.config))
            )
            opening = partial(open_events, job.config, resumed, ends, self.team, self._scratch())
            self._opened = self.group.together(opening)
        self.config, self.reasons = self._opened.config, self._opened.reasons
        self._spec = spec_of(self.config)
        self._builder = RetrieverBuilder(self._opened, self.group)
        if not self.group.rank:
            self._tell_of_events()
        self._inherited = self._earlier_ranker()
        teaches = has_ranker(self.config) and self._inherited is None
        self._timeline = self.group.together(lambda: timeline_of(self._opened, teaches))
        # In a trial, half of the judged users choose, and the others are kept to judge the winner.
        users = self._timeline.judged.users
        self._halves = halves(users) if job.trial else [np.arange(len(users))]

    def _scratch(self) -> Path:
        """A rank that sees the run's folder uses that disk, which has room for the events."""
        parent = self.job.folder / layout.CACHE
        self.group.on_first(lambda: parent.mkdir(exist_ok=True))
        folder = tempfile.TemporaryDirectory(
            prefix="recloom-", dir=parent if parent.is_dir() else None, ignore_cleanup_errors=True
        )
        return Path(self.held.enter_context(folder))

    def _training_lists(self, liked: Histories, until: float = math.inf) -> TrainingLists:
        """Add the events before this time of any users who are not studied."""
        shelf = self._opened.shelf
        others = shelf.liked_before(until) if shelf is not None and self._spec.is_trained else None
        return TrainingLists(liked.lists, len(self._opened.log.item_ids), others)

    def _tell_of_events(self) -> None:
        opened, listener = self._opened, self.job.listener
        listener.on_columns(self.config, self.reasons)
        for note in (
            findings.size_of_log(opened.manifest.facts),
            *opened.skipped.filter_notes(),
            *opened.notes,
        ):
            listener.note(note)
        if opened.skipped.rows:
            listener.note(opened.skipped.summary())

    def _earlier_ranker(self) -> Ranker | None:
        """A ranker ages far more slowly than its signals, so the next day's run keeps it."""
        earlier = self._opened.earlier
        if earlier is None or not has_ranker(self.config):
            return None
        with reading(earlier.folder):
            ranker = ranker_in(earlier.arrays)
        is_taught = len(ranker.names) > 2
        before = stored_job(earlier.folder).retrieval
        keys = "signals", "clock", "half_life", "include_seen", "protocol"
        is_alike = all(getattr(before, key) == getattr(self.config.retrieval, key) for key in keys)
        return ranker if is_taught and is_alike else None

    @cached_property
    def _held(self) -> HeldOutEvents:
        """Give the cases on which the learnt model stops. A ranker's spare the judged ones."""
        log, timeline = self._opened.log, self._timeline
        cases = timeline.taught.at_most(_STOPPING_CASES)
        if not cases.size:
            cases = timeline.judged.take(self._halves[0])
        elif self.config.retrieval.protocol != "last":
            # By the clock, not even the choice of an epoch may depend on a case's future.
            early_log, early = timeline.before_its_cases(log)
            if early.judged.size:
                log, timeline, cases = early_log, early, early.judged
        liked = timeline.trainable(log)
        training = self._training_lists(liked, self._timeline.time_at(self._timeline.unseen))
        histories = timeline.histories(log, cases).lists
        return HeldOutEvents(self._opened, liked, training, cases, histories)

    def model_size(self) -> ModelSize:
        return self._builder.size() if self._spec.is_trained else ModelSize(0, 0, 0)

    def describe(self) -> None:
        opened, folder = self._opened, self.job.folder
        self.write_config()
        items, users = opened.log.item_ids.ids, opened.log.user_ids.ids
        write_ids(folder, items=items, users=users, described=self._builder.described.ids)
        for number, side in enumerate(opened.sides):
            encoder_folder(folder, number).mkdir(exist_ok=True)
            side.encoder.save(encoder_folder(folder, number))
        files = Added([side.table for side in opened.sides]).save(folder, self.config.columns)
        opened.manifest.write(folder, [layout.IDS, *files])

    def validated_stage(self) -> Stage | None:
        if not self._spec.is_trained:
            return None
        config, builder, earlier = self.config, self._builder, self._opened.earlier
        builder.build()
        if earlier is not None and TABLE in earlier.arrays:
            with reading(earlier.folder):
                builder.start_from(earlier.arrays)
        monitor = monitored(config)
        batches = ValidationBatches(self._held, builder, self.group.device)
        metrics = ValidationMetrics(batches, config.model.dim)
        validation = Validation(
            batches, metrics, monitor, "max", [monitor], self.job.folder / layout.VALIDATED
        )
        rates = build_schedules(config.schedule)
        stage = builder.stage(self._held.training, config.training.epochs, rates)
        saver = OnBestWeights(monitor, self.team, partial(self._save_best_so_far, batches))
        return replace(stage, validation=validation, hooks=[] if self.job.trial else [saver])

    @cached_property
    def _counts_alone(self) -> dict[str, dict[str, float]]:
        held = self._held
        mixes = {spec.name: np.array(spec.mix) for spec in BASELINES}
        return {name: held.metrics(replace(held.catalogue, mix=x)) for name, x in mixes.items()}

    def _save_best_so_far(self, batches: ValidationBatches, best: Best) -> None:
        """Give the run a model in case the job is stopped.

        The ranker comes only at the end, so until then the default is its best part alone.
        """
        learnt = {key: value for key, value in best.metrics.items() if key != "loss"}
        results, winner = {**self._counts_alone, self._spec.name: learnt}, self._spec
        if self.config.model.name == DEFAULT_MODEL:
            parts = [self._spec, *BASELINES]
            winner = max(parts, key=lambda spec: self._held.quality(results[spec.name]))
            results[DEFAULT_MODEL] = results[winner.name]
        catalogue = replace(batches.catalogue, mix=np.array(winner.mix, float))
        arrays = LearntArrays(catalogue, batches.starts, self.job.folder / layout.VALIDATED)
        signals = {Learnt.name: Learnt(self._opened.reader.pace())}
        model = self._opened, self._builder, arrays, signals, _LEARNT_ALONE
        saving.save_model(self.job.folder, *model, with_queries=False)
        saving.save_summary(self.job.folder, best, catalogue.mix, results, {})

    @property
    def _signals(self) -> list[str]:
        if has_ranker(self.config):
            return self._inherited.signals if self._inherited else self.config.retrieval.signals
        is_trending = self._spec.name == "popular" and self.config.retrieval.clock
        return [Trending.name if is_trending else Learnt.name]

    def choose(self, best: Best) -> Mapping[str, float]:
        if self._spec.is_trained or Learnt.name in self._signals:
            self._learnt = self._validated_model()
        metrics, self._uses_vectors = self.team.on_first(self._select)
        chosen: Mapping[str, float] = metrics
        return chosen

    def _validated_model(self) -> LearntArrays:
        held, builder, mix = self._held, self._builder, self._spec.mix
        catalogue, starts, weights = held.catalogue, self._no_starts(), None
        if self._spec.is_trained:
            weights = self.job.folder / layout.VALIDATED
            with reading(self.job.folder):
                builder.model.load_state_dict(tensor_file.read(weights)[0])
            catalogue, starts = held.learnt(builder)
        if has_ranker(self.config):
            mix = _MIX_FOR_A_RANKER
        elif self.config.model.name == DEFAULT_MODEL:
            mix = held.best_mix(builder, catalogue, starts)
        return LearntArrays(replace(catalogue, mix=np.array(mix, float)), starts, weights)

    def _no_starts(self) -> np.ndarray:
        return np.zeros((self._builder.described.rows, 0), np.float32)

    def _hand_over(self, arrays: LearntArrays, signal: Learnt) -> None:
        encode = self._builder.encode if self._spec.is_trained else None
        signal.use(arrays.catalogue, arrays.starts, encode, len(self._signals) == 1)

    def _select(self) -> tuple[dict[str, float], bool]:
        """Give the chosen model's metrics, and whether it uses the learnt vectors."""
        opened, cases, name = self._opened, self._timeline.judged, self.config.model.name
        learnt = Learnt(opened.reader.pace())
        if self._learnt is not None:
            self._hand_over(self._learnt, learnt)
        if has_ranker(self.config):
            self.job.listener.note(f"Replaying the log with {', '.join(self._signals)}.")
        elif opened.earlier is not None and name == DEFAULT_MODEL:
            self.job.listener.note(
                "This goes on from a run without a ranker. For one, train afresh."
            )
        selection = Selection(
            opened, self._timeline, self._signals, learnt, self._builder.user_rows
        )
        ranker = self._inherited or (selection.teach() if has_ranker(self.config) else None)
        ranker = ranker or Ranker.alone(lead_among(selection.engine.names(), self._signals[0]))
        writing = saving.writing_cases(self.job.folder, opened, cases, ranker)
        with writing if self.config.retrieval.cases else nullcontext() as notice:
            answers, rankers = selection.validate(cases, name, ranker, notice)
        verdict = Verdict(ranker, answers)
        if has_ranker(self.config):
            verdict = verdict_on(selection, cases, answers, rankers, self._inherited is not None)
        self._selection, self._verdict = selection, verdict
        self._ranker, answers = verdict.ranker, verdict.answers
        choosing = self._halves[0]
        chosen = answers.take(choosing, cases.targets)
        self._results = chosen.results(cases.targets.take(choosing), len(opened.log.item_ids))
        self._record(answers)
        if verdict.ranker is ranker and selection.falls:
            self._breakdowns["signals"] = breakdowns.by_signal(selection.falls, cases.users)
        uses_vectors = self._spec.is_trained and Learnt.name in self._ranker.signals
        return self._results[name], uses_vectors and bool(learnt.catalogue.mix[0])

    def _record(self, answers: Answers) -> None:
        opened, cases, settings = self._opened, self._timeline.judged, self.config.retrieval
        counts = np.bincount(opened.log.events.items, minlength=len(opened.log.item_ids))
        is_window = settings.protocol == "last" and settings.valid_after
        protocol = "window" if is_window else settings.protocol
        self._findings = findings.findings_of(answers, cases.targets, cases.users, counts, protocol)
        if (
            opened.earlier is not None
            and not opened.is_fresh[self._timeline.order[cases.places]].any()
        ):
            self._findings["learnt"] = cases.size
        self._breakdowns = {"lengths": breakdowns.by_length(answers, cases, self._findings)}
        if opened.reader.has_seconds and opened.reader.pace().is_clock:
            times = self._timeline.sequence.times[cases.places]
            self._breakdowns["periods"] = breakdowns.by_period(
                answers, cases, times, self._findings
            )
        if self.config.run.predictions:
            saving.save_predictions(
                self.job.folder, opened, cases, answers.best, answers.top.scores
            )
        if self.job.trial is not None:
            reserved = self._halves[1]
            values = answers.judged(cases.targets, cases.users).values
            kept = {key: x[reserved] for key, x in values.items()}
            self.job.trial.reserved = JudgedUsers(kept, cases.users[reserved])

    def refits(self, best: Best) -> bool:
        return self.config.data.refit is not False

    def _liked(self) -> Histories:
        return self._opened.log.histories.only(self._opened.log.events.weights > 0)

    def refit_stage(self, best: Best) -> Stage | None:
        """Going on from the best weights, with falling rates, costs far less than a fresh start."""
        if not self._uses_vectors:
            return None
        self.team.on_first(lambda: self._write(self._learnt, best, with_queries=False))
        torch.manual_seed(self.config.training.seed + self.group.rank)
        epochs = max(1 if self._inherited else 2, round(_REFIT_SHARE * best.epoch))
        rates = schedules.warmup(0.1, schedules.linear())
        return self._builder.stage(self._training_lists(self._liked()), epochs, rates)

    def save(self, best: Best, is_refitted: bool) -> None:
        learnt = self._learnt
        if learnt is not None and is_refitted:
            learnt = self._refitted(learnt)
        elif learnt is not None and learnt.weights is not None:
            # A refit that has run out of time has left its own weights in the model.
            self._builder.model.load_state_dict(tensor_file.read(learnt.weights)[0])
        if is_refitted and not self.group.rank and not self._verdict.is_alone:
            self._ranker = self._selection.refitted(self._ranker)
        self.team.on_first(lambda: self._write(learnt, best, with_queries=True))

    def _refitted(self, validated: LearntArrays) -> LearntArrays:
        catalogue, starts, weights = validated
        vectors, liked = catalogue.vectors, self._liked()
        if self._uses_vectors:
            vectors, starts = self._builder.vectors(self._opened.liked_counts)
            weights = self.job.folder / layout.REFIT / layout.WEIGHTS
            write_weights(self._builder.model, weights, self.group)
        counts = counted(self._opened, liked, self._held.half_life)
        return LearntArrays(replace(counts, vectors=vectors, mix=catalogue.mix), starts, weights)

    def _write(self, learnt: LearntArrays | None, best: Best, *, with_queries: bool) -> None:
        if learnt is None:
            # `similar` and the ONNX graph need these counts, whatever the signals are.
            counts = counted(self._opened, self._liked())
            learnt = LearntArrays(
                replace(counts, mix=np.array(self._spec.mix, float)), self._no_starts(), None
            )
        engine = self._selection.finish(self._ranker)
        model = self._opened, self._builder, learnt, engine.signals, self._ranker
        saving.save_model(self.job.folder, *model, with_queries=with_queries)
        further = {"findings": self._findings, "signals": self._ranker.signals}
        further |= {"breakdowns": self._breakdowns, "notes": self._notes()}
        if with_queries and not self.job.trial:
            signal = engine.signals.get(Learnt.name)
            if isinstance(signal, Learnt):
                self._hand_over(learnt, signal)
            given = engine, self._ranker, learnt.catalogue, self._builder.user_rows
            further["examples"] = examples_of(self._opened, *given)
        saving.save_summary(self.job.folder, best, learnt.catalogue.mix, self._results, further)

    def _notes(self) -> list[str]:
        lines = []
        if self._verdict.note:
            lines.append(self._verdict.note)
        if self._selection.dropped and not self._verdict.is_alone:
            lines.append(f"Dropped, as they did not pay: {', '.join(self._selection.dropped)}.")
        return lines

    def summary(self, best: Best, epochs: int, is_refitted: bool) -> Summary:
        may = "may" if self.config.retrieval.include_seen else "will not"
        return [
            "Validation on held-out events, among all items. The last model is the one kept.",
            *findings.summary_of(self._findings, self.config.model.name),
            *self._notes(),
            f"A user's earlier items {may} be recommended again (retrieval.include_seen).",
            *where_to_go_on(self.job.folder, "recloom recommend {} --top 10 --out top.csv"),
        ]
