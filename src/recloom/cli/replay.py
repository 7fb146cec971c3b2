"""`recloom replay`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import tomli_w
from rich.console import Console
from typer import Option

from recloom._io.units import count_text
from recloom.cli import output
from recloom.cli.arguments import (
    AsJson,
    Workload,
)
from recloom.cli.output import console, figures
from recloom.errors import UserError

Result = Mapping[str, Any]
_CLEAR_SHARE, _CLEAR_MS = 0.1, 0.1


def replay(
    file: Workload,
    index_dtype: Annotated[
        list[str] | None, Option(metavar="A,B", help="int32 or int64. [default: as recorded]")
    ] = None,
    table_dtype: Annotated[
        list[str] | None,
        Option(
            metavar="A,B", help="float32, bfloat16, float16, int8, int4. [default: as recorded]"
        ),
    ] = None,
    optimizer: Annotated[
        list[str] | None, Option(metavar="A,B", help="Such as SGD. [default: RowwiseAdagrad]")
    ] = None,
    threads: Annotated[
        list[str] | None, Option(metavar="A,B", help="Thread counts. [default: PyTorch's]")
    ] = None,
    peers: Annotated[
        list[str] | None,
        Option(metavar="A,B", help="Also time fbgemm, or pytorch (nn.EmbeddingBag)."),
    ] = None,
    scale_rows: Annotated[float, Option(metavar="X", help="Multiply each table's rows.")] = 1,
    scale_batch: Annotated[float, Option(metavar="X", help="Multiply the batch size.")] = 1,
    seconds: Annotated[float, Option(metavar="X", help="The least time to measure for.")] = 3,
    batches: Annotated[int, Option(metavar="N", help="How many batches to rotate.")] = 16,
    seed: Annotated[int, Option(metavar="N", help="Decides the batches.")] = 0,
    trace_file: Annotated[
        Path | None, Option("--trace", metavar="FILE", help="Also write a trace to this new file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Benchmark the embedding operator on a workload.

    Give several values, as in --index-dtype int32,int64, to compare all their combinations.
    """
    from recloom.artifact.run_folder import workload_of

    if trace_file is not None and trace_file.exists():
        raise UserError(f"{trace_file} already exists. Choose another --trace, or remove it.")
    if bad := [count for count in _listed(threads) if not count.isdecimal()]:
        raise UserError(f"--threads takes whole numbers, as in 1,2; got {bad[0]!r}.")
    with output.working("Replaying"):
        from recloom import workload

        report = workload.replay(
            workload.Workload.load(workload_of(file)).scaled(rows=scale_rows, batch=scale_batch),
            index_dtypes=_listed(index_dtype),
            table_dtypes=_listed(table_dtype),
            optimizers=_listed(optimizer),
            threads=[*map(int, _listed(threads))],
            peers=_listed(peers),
            seconds=seconds,
            batches=batches,
            seed=seed,
            trace=trace_file,
        )
    if as_json:
        print(json.dumps(report))
    else:
        _show_replay(report)


def _listed(values: list[str] | None) -> list[str]:
    return [part.strip() for value in values or () for part in value.split(",")]


def _show_replay(report: Mapping[str, Any]) -> None:
    out, results = console(stderr=False), report["results"]
    common, labels = _labels(results)
    distinct = report["distinct_rows"] / (report["lookups"] or 1)
    features = count_text(report["features"], "feature")
    out.print(
        f"{features} in {count_text(report['tables'], 'table')} of "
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


def _labels(results: Sequence[Result]) -> tuple[str, list[str]]:
    """What all settings share, and what sets each apart."""
    words = [
        (
            f"{result['index_dtype']} ids",
            f"{result['table_dtype'] or 'mixed'} tables",
            result["optimizer"] or "no training",
            count_text(result["threads"], "thread"),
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


def _clearly_leads(best: Mapping[str, float], other: Mapping[str, float]) -> bool:
    lead = other["median"] - best["median"]
    return best["p90"] < other["p10"] and lead >= max(_CLEAR_SHARE * other["median"], _CLEAR_MS)


def _config_lines(results: Sequence[Result], best: Result) -> str:
    rivals = [result for result in results if result is not best and result["step_ms"]]
    lines = ["# The fastest setting, as lines for a config."]
    if not rivals:
        lines = [
            "# The setting that was timed, as lines for a config. --help shows how to compare."
        ]
    elif min(result["step_ms"]["median"] for result in rivals) <= best["step_ms"]["p90"]:
        lines.append("# Its lead over the next is within its own spread.")
    # These two change the model, so only a clear lead is a reason to advise them.
    advised = {key: best[key] for key in ("table_dtype", "optimizer")}
    for key in advised:
        others = [result for result in rivals if result[key] != best[key]]
        if not all(_clearly_leads(best["step_ms"], other["step_ms"]) for other in others):
            advised[key] = None
            lines.append(f"# No {key.replace('_', ' ')} has a clear lead, so keep your own.")
        elif others:
            lines.append(f"# The {key.replace('_', ' ')} changes the model: check its quality too.")
    lines.append("# Put each line under its section, if your config already has that one.")
    sections = {
        "data": {"index_dtype": best["index_dtype"], "offset_dtype": best["offset_dtype"]},
        "model": {"table_dtype": advised["table_dtype"]},
        "training": {"sparse_optimizer": advised["optimizer"]},
        "run": {"threads": best["threads"]},
    }
    given = {title: keys for title, keys in sections.items() if None not in keys.values()}
    return "\n".join([*lines, tomli_w.dumps(given)])
