"""`recloom evaluate`."""

import json
import math
from typing import Annotated

from typer import Option

from recloom.cli import output
from recloom.cli.arguments import (
    Files,
    Model,
    NewerJoins,
    ReadingOptions,
    TrustCode,
)
from recloom.cli.process import load


def evaluate(
    run: Model,
    data: Files,
    as_json: Annotated[bool, Option("--json", help="Print one flat JSON object.")] = False,
    assignments: ReadingOptions = None,
    trust_code: TrustCode = False,
    joins: NewerJoins = None,
) -> None:
    """Measure a trained model on labelled files."""
    with output.working("Scoring"):
        load("torch")
        from recloom.artifact.mirror import local_copy
        from recloom.artifact.stored import is_retrieval
        from recloom.job.scoring.files import FileScorer
        from recloom.job.scoring.saved import SavedModel

        if is_retrieval(local_copy(run)):
            _evaluate_retrieval(run, data, as_json, assignments or [])
            return
        scorer = FileScorer(
            SavedModel(run, assignments or (), trust_code=trust_code, joins=joins or ())
        )
        results = scorer.evaluate(data)
    output.show_scored(scorer, rates=False)
    if as_json:  # JSON has no NaN.
        print(json.dumps({key: None if math.isnan(x) else x for key, x in results.items()}))
    else:
        print(f"{results['rows']:,} rows:")
        output.show_metrics(scorer.saved.config.tasks, results)


def _evaluate_retrieval(run: str, data: list[str], as_json: bool, assignments: list[str]) -> None:
    from recloom.job.retrieval.saved import SavedRetriever

    results = (saved := SavedRetriever(run, assignments)).evaluate(data)
    if saved.skipped.rows:
        output.note(saved.skipped.summary())
    if as_json:
        print(json.dumps(results))
    else:
        print(f"The last events of {results.pop('users'):,} users:")
        output.show_retrieval({saved.config.model.name: results})
