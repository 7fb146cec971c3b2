"""What `recloom replay` prints."""

from collections.abc import Mapping, Sequence
from typing import Any

import tomli_w
from rich.console import Console

from recloom.cli.output import console, figures

Result = Mapping[str, Any]


def show_replay(report: Mapping[str, Any]) -> None:
    out, results = console(stderr=False), report["results"]
    common, labels = _labels(results)
    distinct = report["distinct_rows"] / (report["lookups"] or 1)
    out.print(
        f"{_some(report['features'], 'feature')} in {_some(report['tables'], 'table')} of "
        f"{report['rows']:,} rows in all. A batch has {report['lookups']:,.0f} lookups of "
        f"{report['distinct_rows']:,.0f} distinct rows ({distinct:.0%}).",
        soft_wrap=True,
    )
    if common:
        out.print(f"Settings: {common}.", soft_wrap=True)

    table = figures("Median ms (10% to 90%)", "Forward", "Update", "Step")
    for label, result in zip(labels, results, strict=True):
        table.add_row(label, *(_spread(result[x]) for x in ("forward_ms", "update_ms", "step_ms")))
    out.print("", table)

    table = figures("", "Lookups/s", "Forward GB/s", "Update GB/s", "Tables", "Optimizer")
    for label, result in zip(labels, results, strict=True):
        table.add_row(
            label,
            f"{result['lookups_per_second'] / 1e6:,.1f}M",
            _rate(result["forward_gb_per_second"], result["machine_read_gb_per_second"]),
            _rate(result["update_gb_per_second"], result["machine_rewrite_gb_per_second"]),
            *(f"{result[part] / 1e6:,.1f} MB" for part in ("table_bytes", "optimizer_bytes")),
        )
    out.print("", table)
    out.print("Each rate stands beside what this machine reached when streaming.")
    if results[0]["peers"]:
        _show_peers(out, labels, results)
    if report["fastest"] is not None:
        out.print(f"\n{_config_lines(results, results[report['fastest']])}", soft_wrap=True, end="")


def _show_peers(out: Console, labels: Sequence[str], results: Sequence[Result]) -> None:
    table = figures("Step ms (times Recloom's)", "Recloom", *results[0]["peers"])
    reasons: dict[str, None] = {}
    for label, result in zip(labels, results, strict=True):
        part = "step_ms" if result["step_ms"] else "forward_ms"
        own, cells = result[part]["median"], []
        for name, peer in result["peers"].items():
            if "cannot_run" in peer:
                cells.append("-")
                reasons[f"{name} cannot run {peer['cannot_run']} on a CPU."] = None
            else:
                cells.append(f"{peer[part]['median']:.2f} ({peer[part]['median'] / own:.1f}x)")
        table.add_row(label, f"{own:.2f}", *cells)
    out.print("", table)
    for reason in reasons:
        out.print(reason)


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _labels(results: Sequence[Result]) -> tuple[str, list[str]]:
    """What all settings share, and what sets each apart."""
    words = [
        (
            f"{result['index_dtype']} ids",
            f"{result['table_dtype'] or 'mixed'} tables",
            result["optimizer"] or "no training",
            _some(result["threads"], "thread"),
        )
        for result in results
    ]
    common = [word for word in words[0] if all(word in own for own in words)]
    own = [", ".join(word for word in each if word not in common) for each in words]
    return ", ".join(common), [label or "This setting" for label in own]


def _spread(times: Mapping[str, float] | None) -> str:
    if times is None:
        return "-"
    digits = 2 if times["median"] < 10 else 1
    return "{median:.{0}f} ({p10:.{0}f}-{p90:.{0}f})".format(digits, **times)


def _rate(rate: float | None, machine: float) -> str:
    return "-" if rate is None else f"{rate:.1f} of {machine:.0f}"


def _config_lines(results: Sequence[Result], best: Result) -> str:
    rivals = [result for result in results if result is not best and result["step_ms"]]
    lines = ["# The fastest setting, as lines for a config."]
    if not rivals:
        lines = [
            "# The setting that was timed, as lines for a config. --help shows how to compare."
        ]
    elif min(result["step_ms"]["median"] for result in rivals) <= best["step_ms"]["p90"]:
        lines.append("# Its lead over the next is within its own spread.")
    if any(result[key] != best[key] for result in rivals for key in ("table_dtype", "optimizer")):
        lines.append("# Table dtypes and optimizers change the model: check its quality too.")
    lines.append("# Put each line under its section, if your config already has that one.")
    sections = {
        "data": {"index_dtype": best["index_dtype"], "offset_dtype": best["offset_dtype"]},
        "model": {"table_dtype": best["table_dtype"]},
        "training": {"sparse_optimizer": best["optimizer"]},
        "run": {"threads": best["threads"]},
    }
    given = {title: keys for title, keys in sections.items() if None not in keys.values()}
    return "\n".join([*lines, tomli_w.dumps(given)])
