"""What `explain` and `compare` have found, as tables that a terminal and a page can both show."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from recloom.job.report import html
from recloom.job.report.charts import bars
from recloom.tasks.base import Task

_SHOWN, _CLEAR_GAIN = 25, 0.003


class Finding(NamedTuple):
    title: str
    text: str
    titles: tuple[str, ...] = ()
    rows: tuple[list[str], ...] = ()


def interval_text(found: Mapping[str, float | None]) -> str:
    low, high = html.fixed(found["low"]), html.fixed(found["high"])
    return low if low == "undefined" else f"{low} to {high}"


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:_SHOWN])) + f" and {len(names) - _SHOWN} more" * (
        len(names) > _SHOWN
    )


def findings(found: Mapping[str, Any]) -> Iterator[Finding]:
    measure = found["measure"]
    for label, own in found["importance"].items():
        rows = [
            [name, html.fixed(x), interval_text(found["intervals"][label][name])]
            for name, x in own.items()
        ]
        if loss := found["loss"].get(label):
            text = (
                f"On {found['rows']:,} rows, the loss is {html.fixed(loss['model'])}, and a "
                f"constant's {html.fixed(loss['constant'])}. "
            )
            text += "It rises by this much when a column is shuffled."
            titles = "Column", "Rise", "95% interval"
        else:
            text = f"On {found['rows']:,} users, {measure} falls by this much without each part."
            titles = "Part", "Fall", "95% interval"
        text += f" These are the first {_SHOWN} of {len(rows)}." * (len(rows) > _SHOWN)
        yield Finding(f"What matters for {label}", text, titles, tuple(rows[:_SHOWN]))
        if leaks := found["leaks"].get(label):
            text = (
                f"{_listed(leaks)} all but gives {label!r} away. Check that it is known before "
                "the label is."
            )
            yield Finding("A possible leak", text)
    if found["droppable"]:
        text = (
            f"The model hardly uses {_listed(found['droppable'])}. Train without them, and compare."
        )
        yield Finding("Columns to drop", text)
    for label, own in found["weak_slices"].items():
        rows = [
            [x["column"], x["value"], f"{x['rows']:,}", html.fixed(x["mean"]), interval_text(x)]
            for x in own
        ]
        text = (
            f"Over all rows, {measure} is {html.fixed(own[0]['overall'])}."
            if own
            else "No slice is clearly worse than the whole."
        )
        yield Finding(
            f"Weak slices for {label}",
            text,
            ("Column", "Value", "Rows", measure, "95% interval"),
            tuple(rows),
        )
    if (drift := found["drift"]) is not None:
        text = (
            f"Columns that have moved since training: {len(drift)}."
            if drift
            else "No column has clearly moved since training."
        )
        rows = [[x["column"], f"{x['index']:.2f}", x["change"]] for x in drift[:_SHOWN]]
        yield Finding("Drift", text, ("Column", "Stability index", "Largest change"), tuple(rows))


def as_html(finding: Finding) -> str:
    table = html.table(finding.titles, finding.rows) if finding.rows else ""
    return html.heading(finding.title) + html.note(finding.text) + table


def explanation_html(found: Mapping[str, Any]) -> Iterator[str]:
    yield from map(as_html, findings(found))
    for score, own in found["effects"].items():
        yield html.heading(f"How columns move {score}")
        yield html.note("Each bar is the mean score when rows are given these values.")
        yield html.figures(*(bars(column, curve) for column, curve in own.items()))


def comparison(found: Mapping[str, Any], verdicts: Mapping[str, str], conclusion: str) -> Finding:
    rows = (
        [k, *(html.fixed(x[y]) for y in ("a", "b", "difference")), interval_text(x), verdicts[k]]
        for k, x in found.items()
    )
    return Finding(
        "B against A",
        conclusion,
        ("Metric", "A", "B", "B - A", "95% interval", "B is"),
        tuple(rows),
    )


def no_better_than_a_column(
    tasks: Sequence[Task[Any]], metrics: Mapping[str, Any], facts: Mapping[str, Any]
) -> Iterator[str]:
    single = facts.get("one_column", {})
    for task in tasks if single else ():
        key = f"{task.column}/{task.headline}"
        own, other = metrics.get(key), single["metrics"].get(key)
        if own is not None and other is not None and own < other + _CLEAR_GAIN:
            yield (
                f"For {task.column!r}, the model is hardly better than the mean label by "
                f"{single['columns'][task.column]!r}: {own:.4f} against {other:.4f} in "
                f"{task.metrics[task.headline]}."
            )
