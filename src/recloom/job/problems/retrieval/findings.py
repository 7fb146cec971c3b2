"""What validation or `evaluate` has found, as figures and in words."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from recloom._io.units import count_text
from recloom.job.analysis.intervals import FOLDS, drawn, estimates, mean_of
from recloom.job.problems.retrieval.judging import Answers, by_case
from recloom.job.results import Summary, model_figures, number, signed
from recloom.signals.lists import Array, Lists

_PROTOCOLS = {
    "next": "each next event or basket, told all before it",
    "window": "one list for each user, against all that they took in the period",
    "last": "each user's last event or basket",
}


def findings_of(
    answers: Answers, targets: Lists, users: Array, counts: Array, protocol: str
) -> dict[str, Any]:
    """Give the last model's figures, and the others' as its baselines.

    Args:
        users: Each case's user. Intervals are over these.
        counts: Each item's events in training.
    """
    *others, (_, figures) = answers.results(targets, len(counts)).items()
    found = estimates(answers.judged(targets, users))
    findings: dict[str, Any] = {"protocol": protocol, "users": len(np.unique(users))}
    findings |= {"cases": targets.size, **figures}
    findings |= {key: x.value for key, x in found.items() if key not in figures}
    findings |= answers.shares(targets, counts)
    findings |= {
        "intervals": {key: _clipped(x.interval) for key, x in found.items()},
        "baselines": dict(others),
    }
    if others:
        key = f"ndcg@{answers.best.shape[1]}"
        name = max(others, key=lambda other: other[1][key])[0]
        gains = (
            by_case(answers.best, targets)[key] - by_case(answers.by_model[name].best, targets)[key]
        )
        gain = mean_of(gains, np.ones(len(gains)), drawn(users)[0] % FOLDS)
        findings["gain"] = {"over": name, "metric": key, "value": gain.value, **gain.interval}
    return findings


def _clipped(interval: Mapping[str, float]) -> dict[str, float]:
    return {end: float(np.clip(value, 0, 1)) for end, value in interval.items()}


def _range(interval: Mapping[str, float | None]) -> str:
    low, high = number(interval["low"]), number(interval["high"])
    return "too few users for an interval" if low == "undefined" else f"95%: {low} to {high}"


def sentences(findings: Mapping[str, Any], name: str) -> list[str]:
    """Put all but the table into words."""
    intervals = findings["intervals"]
    key = next(key for key in intervals if key.startswith("ndcg@"))
    lines = [f"{name} has an {key} of {number(findings[key])} ({_range(intervals[key])})."]
    if "gain" in findings:
        gain = findings["gain"]
        lines.append(
            f"Its gain over the best single signal, {gain['over']}, is {signed(gain['value'])} "
            f"({_range(gain)})."
        )
    lines.append(f"{findings['repeat_share']:.0%} of what was taken are repeats.")
    for part, words in (
        ("repeats", "Repeats, with only seen items"),
        ("new", "New items, with none"),
    ):
        if f"{part}/{key}" in intervals:
            value, interval = findings[f"{part}/{key}"], intervals[f"{part}/{key}"]
            lines.append(f"  {words}: {key} {number(value)} ({_range(interval)}).")
    if findings["popular_share"] is not None and findings["popular_share"] >= 0:
        lines.append(
            f"The most popular 1% of the items get {findings['popular_share']:.0%} of the places, "
            f"and are {findings['popular_share_taken']:.0%} of what was taken."
        )
    return lines


def size_of_log(facts: Mapping[str, Any]) -> str:
    events = count_text(facts["events"], "event")
    users = count_text(facts["users"], "user")
    items = count_text(facts["items"], "item")
    return f"{events} of {users}, and {items}."


def _counts(findings: Mapping[str, Any]) -> str:
    users = count_text(findings["users"], "user")
    return (
        users
        if findings["cases"] == findings["users"]
        else f"{findings['cases']:,} cases of {users}"
    )


def heading(findings: Mapping[str, Any]) -> str:
    protocol = findings["protocol"]
    return f"Protocol {protocol}: {_PROTOCOLS[protocol]}; {_counts(findings)}."


def verdict(findings: Mapping[str, Any], events: str) -> str:
    """Say in one sentence whether the model wins. `events` says which ones it was judged on."""
    key = next(key for key in findings["intervals"] if key.startswith("ndcg@"))
    start = f"On {events} of {count_text(findings['users'], 'user')}, the model"
    value = number(findings[key])
    if findings.get("learnt"):
        return (
            f"There is no verdict: an earlier run has learnt {events}, so the model's "
            f"{key.upper()} of {value} flatters it."
        )
    gain = findings.get("gain")
    if gain is None:
        return f"{start} has an {key.upper()} of {value}, and no baseline."
    rival = f"the best single signal, {gain['over']},"
    if not gain["value"]:
        return f"{start} only ties with {rival} at {value} in {key.upper()}."
    baseline = number(findings["baselines"][gain["over"]][key])
    figures = f"{number(abs(gain['value']))} in {key.upper()} ({value} against {baseline})"
    is_clear = gain["low"] is not None and gain["low"] * gain["high"] > 0
    if is_clear:
        return f"{start} {'beats' if gain['value'] > 0 else 'is worse than'} {rival} by {figures}."
    side = "ahead of" if gain["value"] > 0 else "behind"
    return f"{start} is {side} {rival} by {figures}, which may be chance."


def summary_of(findings: Mapping[str, Any], name: str) -> Summary:
    keys = next(iter(findings["baselines"].values()))
    results = {**findings["baselines"], name: {key: findings[key] for key in keys}}
    lines = sentences(findings, name)
    if "rules" in findings:
        change = findings["rules"]["change"]
        results["with the rules"] = {key: findings["rules"][key] for key in keys}
        lines.append(
            f"The rules change {change['metric']} by {signed(change['value'])} ({_range(change)})."
        )
    return [heading(findings), model_figures(results), *lines]
