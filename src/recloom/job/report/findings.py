"""What `explain` and `compare` have found, as tables that a terminal and a page can both show."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from recloom._io.units import count_text
from recloom._io.urls import is_url, without_secrets
from recloom.job.report import html
from recloom.job.report.charts import bars
from recloom.job.results import number, signed

_SHOWN = 25
_FEW_ROWS = 60
_OPEN_SCORES, _DRAWN_SCORES = 6, 60


class Finding(NamedTuple):
    """A heading and a sentence or two, perhaps above a table with these `titles` and `rows`."""

    title: str
    text: str
    titles: tuple[str, ...] = ()
    rows: tuple[list[str], ...] = ()


def interval_text(found: Mapping[str, float | None]) -> str:
    low, high = number(found["low"]), number(found["high"])
    return low if low == "undefined" else f"{low} to {high}"


def _listed(names: list[str]) -> str:
    text = ", ".join(map(repr, names[:_SHOWN]))
    if len(names) > _SHOWN:
        text += f" and {len(names) - _SHOWN} more"
    return text


def findings(found: Mapping[str, Any]) -> Iterator[Finding]:
    """Put the result of `explain` into words and tables."""
    if "cautions" in found:
        yield Finding("Data from the time of training", " ".join(found["cautions"]))
    if found["rows"] < _FEW_ROWS:
        rows = count_text(found["rows"], "row")
        yield Finding("Too little data", f"{rows} cannot show weak slices or drift.")
    for label in found["importance"]:
        yield _importance(found, label)
        leaks = found["leaks"].get(label)
        if leaks:
            text = (
                f"{_listed(leaks)} all but gives {label!r} away. Check that it is known before "
                "the label is."
            )
            yield Finding("A possible leak", text)
    if found.get("miscalibrated"):
        yield _miscalibrated(found["miscalibrated"])
    if found["droppable"]:
        names = _listed(found["droppable"])
        text = f"The model hardly uses {names}. Train without them, and compare."
        yield Finding("Columns to drop", text)
    for label, slices in found["weak_slices"].items():
        if slices or found["rows"] >= _FEW_ROWS:
            yield _weak_slices(label, slices, found["measure"])
    if found["drift"] or (found["drift"] is not None and found["rows"] >= _FEW_ROWS):
        yield _drift(found["drift"])


def _importance(found: Mapping[str, Any], label: str) -> Finding:
    rows = [
        [name, number(value), interval_text(found["intervals"][label][name])]
        for name, value in found["importance"][label].items()
    ]
    loss = found["loss"].get(label)
    if loss:
        text = (
            f"On {count_text(found['rows'], 'row')}, the loss is {number(loss['model'])}, and the "
            f"best constant's {number(loss['constant'])}. "
            "It rises by this much when a column is shuffled."
        )
        titles = "Column", "Rise", "95% interval"
    else:
        measure = found["measure"]
        cases = count_text(found["rows"], "case")
        text = f"On {cases}, {measure} falls by this much without each part."
        titles = "Part", "Fall", "95% interval"
    if len(rows) > _SHOWN:
        text += f" These are the first {_SHOWN} of {len(rows)}."
    return Finding(f"What matters for {label}", text, titles, tuple(rows[:_SHOWN]))


def _miscalibrated(scores: Sequence[Mapping[str, Any]]) -> Finding:
    text = (
        "On these rows, the mean label is far from the mean score. If the label has changed "
        "since training, train on newer rows. If only a sample of the negatives is among these "
        "rows, judge on all of them."
    )
    rows = [[x["score"], number(x["mean_score"]), number(x["mean_label"])] for x in scores]
    titles = "Score", "Mean score", "Mean label"
    return Finding("Scores that are too high or too low", text, titles, tuple(rows))


def _weak_slices(label: str, slices: Sequence[Mapping[str, Any]], measure: str) -> Finding:
    rows = [
        [x["column"], x["value"], f"{x['rows']:,}", number(x["mean"]), interval_text(x)]
        for x in slices
    ]
    if slices:
        measure = slices[0].get("measure", measure)
        text = f"Over all rows, {measure} is {number(slices[0]['overall'])}."
    else:
        text = "No slice is clearly worse than the whole."
    titles = "Column", "Value", "Rows", "In the slice", "95% interval"
    return Finding(f"Weak slices for {label}", text, titles, tuple(rows))


def _drift(moved: Sequence[Mapping[str, Any]]) -> Finding:
    if moved:
        text = f"Columns that have moved since training: {len(moved)}."
    else:
        text = "No column has clearly moved since training."
    if len(moved) > _SHOWN:
        text += f" These are the first {_SHOWN}."
    rows = [[x["column"], f"{x['index']:.2f}", x["change"]] for x in moved[:_SHOWN]]
    return Finding("Drift", text, ("Column", "Stability index", "Largest change"), tuple(rows))


def as_html(finding: Finding) -> str:
    table = html.table(finding.titles, finding.rows) if finding.rows else ""
    return html.heading(finding.title) + html.note(finding.text) + table


def place_text(place: str) -> str:
    """Name a file or a model as the user did, since two may end in the same name."""
    if is_url(place):
        return without_secrets(place)
    return place if Path(place).name else Path(place).resolve().name


def source_of(files: Sequence[str]) -> str:
    names = _listed([place_text(file) for file in files])
    return f"Judged on {names}, on {datetime.now(UTC):%Y-%m-%d at %H:%M} UTC."


def explanation_html(found: Mapping[str, Any], *, is_alone: bool = False) -> Iterator[str]:
    """Unless it `is_alone` on a page, this follows a run's own results."""
    if "verdict" in found:
        if is_alone:
            yield html.lead(found["verdict"])
        else:
            yield html.heading("On other data") + html.note(found["verdict"])
        yield html.note(found["source"])
    yield from map(as_html, findings(found))
    scores = [score for score, curves in found["effects"].items() if curves]
    for place, score in enumerate(scores[:_DRAWN_SCORES]):
        title, parts = f"How columns move {score}", _effects(found, score)
        if place < _OPEN_SCORES:
            yield html.heading(title) + "".join(parts)
        else:
            yield html.folded(title, parts)
    if len(scores) > _DRAWN_SCORES:
        yield html.note(f"For the other {len(scores) - _DRAWN_SCORES} scores, use explain --json.")


def _effects(found: Mapping[str, Any], score: str) -> list[str]:
    curves = found["effects"][score]
    values = [value for curve in curves.values() for value in curve.values()]
    usual = found.get("mean_scores", {}).get(score, sum(values) / len(values))
    text = (
        f"Each bar runs from the mean score, {number(usual)}, to the mean when rows are given "
        "these values. The columns that matter most are shown, all on one scale. Of ids, tags and "
        "words, these are the common ones that move the score furthest."
    )
    return [html.note(text), html.figures(*bars(curves, usual))]


def comparison(found: Mapping[str, Any], verdicts: Mapping[str, str], conclusion: str) -> Finding:
    rows = []
    for metric, values in found.items():
        figures = number(values["a"]), number(values["b"]), signed(values["difference"])
        rows.append([metric, *figures, interval_text(values), verdicts[metric]])
    titles = "Metric", "A", "B", "B - A", "95% interval", "B is"
    return Finding("B against A", conclusion, titles, tuple(rows))
