"""The commands' arguments. Each imports what it needs when it runs, so that --help is instant."""

import json
import math
import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from recloom import __version__
from recloom.cli.process import load
from recloom.errors import UserError
from recloom.job.out_paths import (
    check_bundle_folder,
    check_run_folder,
    check_scores_file,
    first_free,
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_FILES = "CSV, TSV, JSON Lines or Parquet: files, folders or patterns."
_MODELS = "dcn (the default), lr, deepfm, dlrm, din, shared-bottom, mmoe, ple, or module:Class."
TrainingFiles = Annotated[list[str] | None, Argument(metavar="DATA...", help=_FILES)]
Files = Annotated[list[Path], Argument(metavar="DATA...", help=_FILES)]
RunFolder = Annotated[Path, Argument(metavar="RUN", help="The --out folder of `recloom train`.")]
Model = Annotated[Path, Argument(metavar="RUN", help="A run folder, or a bundle from `export`.")]
Workload = Annotated[
    Path, Argument(metavar="WORKLOAD", help="A workload, FBGEMM's TBEDataConfig JSON, or a RUN.")
]
Labels = Annotated[
    list[str] | None,
    Option("--label", metavar="COL", help="The column to predict. Repeat it for several tasks."),
]
ValidationFiles = Annotated[
    list[str] | None,
    Option(metavar="FILE", help="Validate on this file, not on held-out rows. Repeatable."),
]
ReadingOptions = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="How DATA is written, as in data.delimiter=';'."),
]
ConfigFile = Annotated[
    Path | None, Option("--config", metavar="FILE", help="A config, as `recloom init` prints.")
]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a setting, as in model.dim=32. Repeatable."),
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"recloom {__version__}")
        raise typer.Exit


@app.callback()
def recloom(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Train ranking and click-through models from a raw log file."""


@app.command()
def demo(
    out: Annotated[
        Path | None, Option(metavar="RUN", help="The folder to create. [default: runs/demo]")
    ] = None,
) -> None:
    """Train on real MovieLens ratings."""
    from recloom.cli import output
    from recloom.job.demo import CREDIT, LABEL, write_movielens

    out = out or first_free(Path("runs/demo"))
    out = out if out.name else out.absolute()  # "." has no parent of its own
    check_run_folder(out)
    data = out.parent / "movielens.csv"
    write_movielens(data)
    output.note(f"Wrote {data}: {CREDIT}")
    train([str(data)], out, [LABEL])
    again = ["recloom", "train", str(data), "--label", LABEL, "--out", str(first_free(out))]
    print(f"\nThe same as a command, ready for a file of your own:\n  {shlex.join(again)}")


@app.command()
def init(
    data: TrainingFiles = None,
    labels: Labels = None,
    config: ConfigFile = None,
    assignments: Assignments = None,
    valid: ValidationFiles = None,
) -> None:
    """Print the config that `train` would use, as TOML to edit."""
    from recloom.cli import output
    from recloom.job.config_reader import read_config
    from recloom.job.config_writer import config_text
    from recloom.job.inputs import open_inputs

    flags = {"data.train": data or None, "data.valid": valid or None, "data.labels": labels or None}
    settings = read_config(config, assignments or (), flags)
    with output.working("Reading the data"):
        inputs = open_inputs(settings)
    print(config_text(inputs.config, inputs.reasons), end="")


@app.command()
def train(
    data: TrainingFiles = None,
    out: Annotated[Path | None, Option(metavar="RUN", help="The folder to create.")] = None,
    labels: Labels = None,
    config: ConfigFile = None,
    assignments: Assignments = None,
    valid: ValidationFiles = None,
    model: Annotated[str | None, Option(metavar="NAME", help=_MODELS)] = None,
    epochs: Annotated[int | None, Option(metavar="N", help="The most epochs to run.")] = None,
    batch_size: Annotated[int | None, Option(metavar="N", help="Rows per step.")] = None,
    seed: Annotated[
        int | None, Option(metavar="N", help="Seeds weights, order and dropout.")
    ] = None,
    device: Annotated[
        str | None, Option(metavar="NAME", help="cpu, cuda or cuda:N. [default: a GPU, if any]")
    ] = None,
    workers: Annotated[
        int | None, Option(metavar="N", help="Shard the tables over so many processes.")
    ] = None,
    checkpoint_every: Annotated[
        int | None, Option(metavar="STEPS", help="Save this often, as well as after validations.")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on from RUN's newest checkpoint, if it has one.")
    ] = False,
    init_from: Annotated[
        str | None, Option(metavar="RUN", help="Start from this run's weights and vocabularies.")
    ] = None,
    profile: Annotated[
        bool, Option("--profile", help="Trace 20 steps, for `recloom trace` and the report.")
    ] = False,
    record_workload: Annotated[
        bool, Option("--record-workload", help="Summarise the lookups, for `recloom replay`.")
    ] = False,
) -> None:
    """Train a model, and keep the best one in a new folder."""
    load("recloom.cli.training")
    from recloom.cli.training import run_training
    from recloom.job.continuing import job_config

    if out is None:
        raise UserError("No run folder. Name one to create with --out.")
    flags = {
        "data.train": data or None,
        "data.valid": valid or None,
        "data.labels": labels or None,
        "model.name": model,
        "training.epochs": epochs,
        "training.batch_size": batch_size,
        "training.seed": seed,
        "training.init_from": init_from,
        "sharding.workers": workers,
        "run.device": device,
        "run.checkpoint_every": checkpoint_every,
        "run.profile": profile or None,
        "run.record_workload": record_workload or None,
    }
    check_run_folder(out, resume)
    run_training(job_config(out, resume, config, assignments or (), flags), out, resume)


@app.command()
def evaluate(
    run: Model,
    data: Files,
    as_json: Annotated[bool, Option("--json", help="Print one flat JSON object.")] = False,
    assignments: ReadingOptions = None,
) -> None:
    """Measure a trained model on labelled files."""
    from recloom.cli import output

    with output.working("Scoring"):
        load("torch")
        from recloom.job import saved, scoring

        model = saved.load_model(run, assignments or ())
        scorer = scoring.FileScorer(model)
        results = scorer.evaluate(data)
    output.show_scored(scorer, rates=False)
    if as_json:  # JSON has no NaN
        print(json.dumps({key: None if math.isnan(x) else x for key, x in results.items()}))
    else:
        print(f"{results['rows']:,} rows:")
        output.show_metrics(model.config, results)


@app.command()
def predict(
    run: Model,
    data: Files,
    out: Annotated[Path, Option(metavar="FILE", help="The .csv or .parquet file to write.")],
    keep: Annotated[
        list[str] | None, Option(metavar="COL", help="Copy this column too. Repeatable.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace FILE if it exists.")] = False,
    assignments: ReadingOptions = None,
) -> None:
    """Score each row of files, which need no labels."""
    from recloom.cli import output

    check_scores_file(out, data, overwrite)
    with output.working("Scoring"):
        load("torch")
        from recloom.job import saved, scoring

        scorer = scoring.FileScorer(saved.load_model(run, assignments or ()))
        rows = scorer.predict(data, out, keep or [])
    output.show_scored(scorer, rates=True)
    output.note(f"Wrote {rows:,} rows to {out}.")


@app.command()
def export(
    run: RunFolder,
    out: Annotated[Path, Option(metavar="DIR", help="The folder to create.")],
    quantize: Annotated[
        str | None, Option(metavar="TYPE", help="Store the tables as int8 or int4.")
    ] = None,
    onnx: Annotated[bool, Option("--onnx", help="Also write the model as an ONNX graph.")] = False,
) -> None:
    """Write a bundle to ship: the model and its preprocessing, checked against the run."""
    from recloom.cli import output

    bits = {None: None, "int8": 8, "int4": 4}
    if quantize not in bits:
        raise UserError(f"--quantize takes int8 or int4, got {quantize!r}.")
    check_bundle_folder(out)
    with output.working("Exporting"):
        load("torch")
        from recloom.job import bundle

        result = bundle.export(run, out, bits[quantize], onnx)
    output.show_export(result)
    output.note(f"Wrote {out}.")


@app.command()
def report(run: RunFolder) -> None:
    """Write RUN/report.html, also for a run that has not finished."""
    from recloom.job.report.page import write_report

    print(write_report(run))


@app.command()
def trace(
    files: Annotated[
        list[Path], Argument(metavar="FILE...", help="Kineto traces, folders of them, or a RUN.")
    ],
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say where the time went in a profiler's traces."""
    from recloom.cli import output, trace_output
    from recloom.job.run_files import traces_of
    from recloom.profiler import summarize

    with output.working("Reading"):
        summary = summarize(map(traces_of, files))
    if as_json:
        print(json.dumps(summary))
    else:
        trace_output.show_trace(summary)


@app.command()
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
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Benchmark the embedding operator on a workload.

    Give several values, as in --index-dtype int32,int64, to compare all their combinations.
    """
    from recloom.cli import output, replay_output
    from recloom.job.run_files import workload_of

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
        replay_output.show_replay(report)


@app.command()
def plan(
    file: Workload,
    ranks: Annotated[int, Option(metavar="N", help="How many processes share the tables.")],
    memory_gb: Annotated[
        float | None, Option(metavar="X", help="The most for one rank's tables and their state.")
    ] = None,
    optimizer: Annotated[
        str, Option(metavar="NAME", help="Decides the state, and which cuts are allowed.")
    ] = "RowwiseAdagrad",
    pins: Annotated[
        list[str] | None,
        Option("--pin", metavar="TABLE=PLACE", help="A rank, table, row, column or replicated."),
    ] = None,
    wire_dtype: Annotated[str, Option(metavar="NAME", help="float32 or bfloat16.")] = "float32",
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show where a workload's tables would lie, and what that costs each rank."""
    from recloom.cli import output, plan_output

    with output.working("Planning"):
        from recloom.job.planning import plan_file

        described = plan_file(file, ranks, memory_gb, optimizer, pins or (), wire_dtype)
    if as_json:
        print(json.dumps(described))
    else:
        plan_output.show_plan(described)


def _listed(values: list[str] | None) -> list[str]:
    return [part.strip() for value in values or () for part in value.split(",")]
