"""Laying out the report. Every piece of text passes through `escape`."""

import json
import statistics
import warnings
from collections.abc import Callable, Iterator
from html import escape
from pathlib import Path
from typing import Any

from recloom._io.files import write_text
from recloom._io.units import bytes_text
from recloom.artifact import layout
from recloom.artifact.manifest import RunManifest, damaged_error
from recloom.artifact.published import checksum_of
from recloom.errors import UserError
from recloom.job.config.continuing import stored_job
from recloom.job.importing import model_spec
from recloom.job.report import html
from recloom.job.report.charts import Points, chart, key
from recloom.job.report.findings import explanation_html, no_better_than_a_column
from recloom.profiler import summarize
from recloom.tasks.catalog import by_kind

_TOP_SPANS = 8


def write_report(folder: Path) -> Path:
    """The run may have finished, be running, or have been cut short."""
    try:
        page = _Report(folder).page()
    except UserError:
        raise
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        raise damaged_error(folder, repr(error)) from None
    write_text(path := folder / layout.REPORT, page)
    return path


class _Report:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._data, self._config = RunManifest.read(folder).facts, stored_job(folder)
        self._tasks = self._config.data.labels
        self._labels = [self._config.labels[name].task(name) for name in self._tasks]
        self._kinds = by_kind(self._labels)
        best, history = folder / layout.BEST, folder / layout.HISTORY
        self._best = json.loads(best.read_bytes()) if best.exists() else None
        # What follows the last line break is still being written.
        lines = history.read_bytes().split(b"\n")[:-1] if history.exists() else []
        self._history = [json.loads(line) for line in lines if line.strip()]

    def page(self) -> str:
        sections: tuple[Callable[[], Iterator[str]], ...]
        sections = (
            self._results,
            self._explanation,
            self._learning,
            self._curves,
            self._classes,
            self._columns,
        )
        if self._config.is_retrieval:
            sections = (self._retrieval, self._explanation)
        parts = (part for section in (*sections, self._speed) for part in section())
        return html.page(self._folder.resolve().name, parts)

    def _retrieval(self) -> Iterator[str]:
        text = "{events:,} events of {users:,} users, and {items:,} items. ".format_map(self._data)
        if self._best is None:
            yield html.note(text + "Training has not finished.")
        else:
            results = self._best["results"]
            yield html.note(
                text + "Held-out events are ranked among all items. The last model is kept."
            )
            rows = ([name, *map(html.fixed, own.values())] for name, own in results.items())
            yield html.table(["Model", *self._best["metrics"]], rows)
        name, mark = f"ndcg@{self._config.retrieval.k}", self._best and self._best["step"]
        yield "<h2>Learning curves</h2>"
        yield html.figures(
            chart("Loss", ("Step", "Mean loss"), {"": self._series("train", "loss")}, mark=mark),
            chart(
                f"Validation {name}", ("Step", name), {"": self._series("valid", name)}, mark=mark
            ),
            chart("Throughput", ("Step", "Events a second"), {"": self._rates()}, from_zero=True),
        )

    def _explanation(self) -> Iterator[str]:
        path, weights = self._folder / layout.EXPLANATION, self._folder / layout.WEIGHTS
        found = json.loads(path.read_bytes()) if path.exists() and weights.exists() else None
        if found and found["weights"] == checksum_of(weights):
            yield from explanation_html(found)
        else:
            yield html.note(
                "To add what matters, weak slices and drift, run: recloom explain RUN NEW_DATA"
            )

    def _series(self, kind: str, name: str) -> Points:
        records = (line for line in self._history if line["kind"] == kind)
        points = ((line["step"], line["values"].get(name)) for line in records)
        return [point for point in points if point[1] is not None]

    def _rates(self) -> Points:
        """A run that is too short for records of steps has those of its phases."""
        return self._series("step", "rows_per_second") or self._series("train", "rows_per_second")

    def _results(self) -> Iterator[str]:
        model = model_spec(self._config.model.name).title
        if self._config.stream.enabled:
            yield from self._stream_results(model)
            return
        text = f"{model}, trained on {self._data['train_rows']:,} rows and validated on "
        text += f"{self._data['valid_rows']:,}. "
        if self._best is None:
            yield html.note(text + "It has not been validated yet.")
            return
        epoch, step = self._best["epoch"], self._best["step"]
        best = f"is from epoch {epoch}, step {step:,}" if step else "has the starting weights"
        text += f"The best model {best}."
        if self._best.get("refitted"):
            text += " These are its figures. The saved model was then refitted on all rows."
        yield html.note(text)
        metrics, constant = self._best["metrics"], self._data.get("constant")
        for kind, tasks in self._kinds.items():
            names = dict(kind.metrics)
            names |= {x: x for x in kind.grouped_metrics if f"{tasks[0]}/{x}" in metrics}
            rows = []
            for task in tasks:
                rows.append([task, *(html.fixed(metrics[f"{task}/{x}"]) for x in names)])
                if constant:
                    rows.append(
                        ["a constant", *(html.fixed(constant[f"{task}/{x}"]) for x in names)]
                    )
                if single := self._data.get("one_column"):
                    cells = (html.fixed(single["metrics"][f"{task}/{x}"]) for x in names)
                    rows.append([f"the mean by {single['columns'][task]}", *cells])
            yield html.table(["Label", *names.values()], rows)
        yield from map(html.note, no_better_than_a_column(self._labels, metrics, self._data))

    def _stream_results(self, model: str) -> Iterator[str]:
        rows, metrics = (self._best["rows"], self._best["metrics"]) if self._best else (0, {})
        yield html.note(
            f"{model}, on a stream. Each of {rows:,} rows was scored before it was learnt."
        )
        windows = {k.replace("/window_", "/", 1): x for k, x in metrics.items() if "/window_" in k}
        cells = ([key, html.fixed(metrics.get(key)), html.fixed(x)] for key, x in windows.items())
        yield html.table(["Metric", "All rows", f"The last {self._config.stream.window:,}"], cells)

    def _learning(self) -> Iterator[str]:
        best = None if self._config.stream.enabled else self._best and self._best["step"]
        losses = {"training": self._series("train", "loss")}
        losses["validation"] = self._series("valid", "loss")
        headlines = []
        for kind, tasks in () if self._config.stream.enabled else self._kinds.items():
            title = kind.metrics[kind.headline]
            series = {task: self._series("valid", f"{task}/{kind.headline}") for task in tasks}
            headlines.append(chart(f"Validation {title}", ("Step", title), series, mark=best))
        rates = {"": self._rates()}
        yield "<h2>Learning curves</h2>"
        yield html.note("The dashed line marks the best model.") if best else ""
        yield html.figures(
            chart("Loss", ("Step", "Mean loss"), losses, mark=best),
            *headlines,
            chart("Throughput", ("Step", "Rows a second"), rates, from_zero=True),
        )

    def _curves(self) -> Iterator[str]:
        tasks = [task.column for task in self._labels if task.gives_probabilities]
        if self._best is None or "roc" not in self._best or not tasks:
            return
        kinds = {
            "roc": ("ROC", ("False positive rate", "True positive rate")),
            "calibration": ("Calibration", ("Mean prediction", "Share of positives")),
        }
        yield "<h2>The best model on the validation rows</h2>"
        yield html.figures(
            *(
                chart(f"{title}: {task}", axes, {"": self._best[kind][task]}, diagonal=True)
                for task in tasks
                for kind, (title, axes) in kinds.items()
            ),
            paired=len(tasks) > 1,
        )

    def _classes(self) -> Iterator[str]:
        best = self._best or {}
        for task, counts in best.get("confusion", {}).items():
            classes = self._config.labels[task].model_dump()["classes"]
            yield f"<h2>The classes of {escape(task)}</h2>"
            yield html.note("Each row is a true class, and each further column the likeliest one.")
            aucs = (html.fixed(best["metrics"][f"{task}/auc/{name}"]) for name in classes)
            rows = zip(classes, aucs, counts, strict=True)
            cells = ([name, auc, *(f"{x:,.0f}" for x in own)] for name, auc, own in rows)
            yield html.table(["Class", "AUC", *classes], cells)

    def _columns(self) -> Iterator[str]:
        tables = self._data["tables"]
        rows = [[task, "label", "", "", ""] for task in self._tasks]
        for name, column in self._config.columns.items():
            cells = ["", "", ""]
            if table := tables.get(name):
                unseen = "" if table["unseen"] is None else f"{table['unseen']:.1%}"
                cells = [unseen, f"{table['rows']:,}", bytes_text(table["bytes"])]
            rows.append([name, column.role, *cells])
        total = bytes_text(sum(table["bytes"] for table in tables.values()))
        yield "<h2>Columns and tables</h2>"
        yield html.note(
            f"The tables take {total}, before optimizer state. An unseen id is one in the "
            "validation rows that training saw too rarely to give it a row."
        )
        yield html.table(["Column", "Role", "Unseen ids", "Table rows", "Memory"], rows)

    def _speed(self) -> Iterator[str]:
        yield "<h2>Where the time goes</h2>"
        if rates := self._rates():
            middle = statistics.median(rate for _, rate in rates)
            yield html.note(f"Training ran at a median of {middle:,.0f} rows a second.")
        if not any((self._folder / layout.TRACES).glob("*.json*")):
            yield html.note("Train with --profile to see where a step's time goes.")
            return
        try:
            yield from _breakdown(summarize(self._folder / layout.TRACES))
        except UserError as error:
            warnings.warn(f"The report has no time breakdown: {error}", stacklevel=1)
            yield html.note("The run's traces could not be read.")


def _breakdown(summary: dict[str, Any]) -> Iterator[str]:
    total, parts = summary["step_ms"] or 1, summary["parts_ms"].items()
    yield html.note(
        f"Traced steps: {summary['steps']:,}, at {total:,.2f} ms. {summary['bottleneck']}"
    )
    yield from map(html.note, summary["caveats"])
    bars, keys = "", ""
    for number, (name, time) in enumerate(parts):
        bars += f'<i class="c{number}" style="width: {time / total:.2%}"></i>'
        keys += key(f"{name.replace('_', ' ')} {time / total:.0%}", number)
    yield f'<div class="card"><div class="bar">{bars}</div><p class="keys">{keys}</p></div>'
    spans = summary["top_spans"][:_TOP_SPANS]
    rows = ([span["name"][:120], f"{span['calls']:,}", f"{span['self_ms']:,.2f}"] for span in spans)
    yield html.table(["Span", "Calls", "Self time, ms"], rows)
