"""The sections of a retrieval run's report."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from recloom._io.units import count_text
from recloom.job.problems.retrieval.findings import heading, size_of_log, verdict
from recloom.job.report import html
from recloom.job.report.charts import chart
from recloom.job.report.findings import interval_text
from recloom.job.report.record import RunRecord, explanation
from recloom.job.results import number
from recloom.signals.catalog import SIGNALS
from recloom.signals.own import OwnItems

Facts = Mapping[str, Any]


def sections(run: RunRecord) -> Iterator[str]:
    best = run.best or {}
    found, breakdowns = best.get("findings"), best.get("breakdowns", {})
    yield from _results(run)
    if "examples" in best:
        yield from _lists(best["examples"]["users"])
        yield from _neighbours(best["examples"]["items"])
    if found is not None:
        yield from _signals(best, found)
        yield from _repeats_and_popularity(found)
        yield from _breakdowns(breakdowns, found)
    yield from explanation(run)
    yield from _learning(run)


def _key(found: Facts) -> str:
    key: str = next(key for key in found["intervals"] if key.startswith("ndcg@"))
    return key


def _results(run: RunRecord) -> Iterator[str]:
    size = f"The log has {size_of_log(run.facts)}"
    if run.best is None:
        yield html.lead("The model has not been validated yet.")
        yield html.note(size)
        return
    results, found = run.best["results"], run.best.get("findings")
    if found is None:
        yield html.lead(_plain_verdict(results, f"ndcg@{run.config.retrieval.k}"))
        yield html.note(size)
    else:
        yield html.lead(verdict(found, "the held-out events"))
        yield html.note(f"{size} {heading(found)}")
    yield html.note("Each list is chosen from all items. The last row is the model that is kept.")
    rows = ([name, *map(number, metrics.values())] for name, metrics in results.items())
    yield html.table(["Model", *run.best["metrics"]], rows)
    yield from map(html.note, run.best.get("notes", ()))


def _plain_verdict(results: Facts, key: str) -> str:
    """A run that has not reached its replay has only these figures."""
    *others, own = results
    value = results[own][key]
    if not others:
        return f"On the held-out events, the model has an {key.upper()} of {number(value)}."
    rival = max(others, key=lambda name: results[name][key])
    return (
        f"On the held-out events, the model has an {key.upper()} of {number(value)}, against "
        f"{number(results[rival][key])} for the best of its parts, {rival}."
    )


def _reason(entry: Facts) -> str:
    if entry["signal"] == OwnItems.name:
        return "taken before"
    if entry["from"] is None:
        return str(entry["signal"])
    return f"{entry['signal']}, from {entry['from']}"


def _lists(users: list[Facts]) -> Iterator[str]:
    yield html.heading("What it recommends")
    yield html.note(
        "These users were active lately, and have short to long histories. Under each item is "
        "the signal that found it, and the user's item that led to it."
    )
    for place, user in enumerate(users, 1):
        recent = html.numbered("Recent items, newest first", [(x, "") for x in user["recent"]])
        top = html.numbered("Top ten", [(x["item"], _reason(x)) for x in user["top"]])
        events = count_text(user["events"], "event")
        yield html.card(f"User {place}, with {events}", recent, top)


def _neighbours(items: list[Facts]) -> Iterator[str]:
    yield html.heading("Items and their neighbours")
    yield html.note("These go from popular items to rarer ones. For all, run: recloom similar RUN")
    cards = []
    for item in items:
        others = [(title, "") for title in item["neighbours"]]
        cards.append(html.card(item["item"], html.numbered(f"Events: {item['events']:,}", others)))
    yield html.figures(*cards)


def _signals(best: Facts, found: Facts) -> Iterator[str]:
    adds = best.get("breakdowns", {}).get("signals")
    yield html.heading("What each signal adds")
    if adds is None:
        rows = [[name, SIGNALS[name].summary.replace("`", "")] for name in best["signals"]]
        yield html.table(["Signal", "What it knows"], rows)
        return
    yield html.note(
        f"On {count_text(adds['cases'], 'held-out case')}, {_key(found)} falls by this much when a "
        "signal's numbers are shuffled. Signals that know the same things share their worth."
    )
    rows = [
        [name, number(fall["value"]), interval_text(fall), SIGNALS[name].summary.replace("`", "")]
        for name, fall in adds["falls"].items()
    ]
    yield html.table(["Signal", "Fall", "95% interval", "What it knows"], rows)


def _repeats_and_popularity(found: Facts) -> Iterator[str]:
    key, share = _key(found), found["repeat_share"]
    yield html.heading("Repeats and new items")
    parts = {"repeats": ("Repeats", share), "new": ("New to the user", 1 - share)}
    rows = [
        [title, f"{taken:.0%}", number(found[name]), interval_text(found["intervals"][name])]
        for part, (title, taken) in parts.items()
        if (name := f"{part}/{key}") in found["intervals"]
    ]
    if rows:
        yield html.note("Each kind is judged on a list that holds only items of that kind.")
        yield html.table(["Items", "Share of what was taken", key, "95% interval"], rows)
    else:
        yield html.note(
            f"{share:.0%} of what was taken are repeats. The lists hold only new items."
        )
    if found["popular_share"] is not None:
        coverage = found[key.replace("ndcg", "coverage")]
        yield html.heading("How much goes to popular items")
        yield html.note(
            f"The most popular 1% of the items get {found['popular_share']:.0%} of the places in "
            f"the lists, and are {found['popular_share_taken']:.0%} of what was taken. The lists "
            f"hold {coverage:.1%} of all items."
        )


def _breakdowns(breakdowns: Facts, found: Facts) -> Iterator[str]:
    names = ["the model", *([found["gain"]["over"]] if "gain" in found else [])]
    if "lengths" in breakdowns:
        yield html.heading("Quality by the length of a history")
        rows = [[name, f"{count:,}", *map(number, x)] for name, count, *x in breakdowns["lengths"]]
        titles = (f"{_key(found)}, {name}" for name in names)
        yield html.table(["Earlier events", "Cases", *titles], rows)
    periods = breakdowns.get("periods")
    if periods and periods["points"]:
        unit, start = periods["unit"], datetime.fromtimestamp(periods["start"], UTC)
        series = {
            name: [[point[0], point[place]] for point in periods["points"]]
            for place, name in enumerate(names, 1)
        }
        axes = f"{unit.title()}s from {start:%Y-%m-%d %H:%M} UTC", "Share"
        yield html.heading(f"Quality by {unit}")
        yield html.figures(chart("Taken items that were in the list", axes, series, from_zero=True))


def _learning(run: RunRecord) -> Iterator[str]:
    name, mark = f"ndcg@{run.config.retrieval.k}", run.best and run.best["step"]
    losses = run.series("train", "loss")
    if not losses:
        return
    yield html.heading("Learning curves of the learnt signal")
    yield html.note(
        "These are of the learnt signal alone, on the cases that choose its epoch. They need not "
        "end at the whole model's figure above."
    )
    yield html.figures(
        chart("Loss", ("Step", "Mean loss"), {"": losses}, mark=mark),
        chart(f"Its own {name}", ("Step", name), {"": run.series("valid", name)}, mark=mark),
        chart("Throughput", ("Step", "Events a second"), {"": run.rates()}, from_zero=True),
    )
