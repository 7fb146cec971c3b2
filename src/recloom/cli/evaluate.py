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
        from recloom.job.scoring.files import FileScorer
        from recloom.job.scoring.saved import SavedModel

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
