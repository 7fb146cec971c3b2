"""RecTools' SASRec with the published recipes. benchmarks.retrieval runs this.

It prints the seconds of training so far, without those of judging, and both NDCGs.
"""

import sys
from time import perf_counter

import numpy as np
import pandas as pd
from pytorch_lightning import Trainer
from rectools.dataset import Dataset
from rectools.models import SASRecModel

RECIPES = {
    "beauty": {"n_blocks": 1, "dropout_rate": 0.2, "session_max_len": 50, "n_negatives": 256}
    | {"loss": "sampled_softmax"},
    "ml1m": {"n_blocks": 2, "dropout_rate": 0.1, "session_max_len": 200, "loss": "softmax"},
}
PATIENCE = 10


def trainer():
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    return Trainer(max_epochs=1, accelerator="cpu", enable_checkpointing=False, **quiet)


def main(name, path, minutes):
    events = pd.read_csv(path)
    events = events.assign(weight=1.0, datetime=pd.to_datetime(events.position, unit="s"))
    from_end = events.groupby("user_id").position.rank(ascending=False)
    histories = {held: Dataset.construct(events[from_end > held]) for held in (1, 2)}
    options = {"n_factors": 64, "n_heads": 2, "lr": 0.001, "get_trainer_func": trainer}
    model = SASRecModel(**options, **RECIPES[name])

    def ndcg(held):
        last = events[from_end == held]
        top = model.recommend(
            last.user_id, histories[held], 10, True, on_unsupported_targets="ignore"
        )
        return (1 / np.log2(top.merge(last)["rank"] + 1)).sum() / len(last)

    spent, validations = 0, []
    while spent < 60 * minutes and len(validations) - np.argmax([0, *validations]) < PATIENCE:
        began = perf_counter()
        model.fit_partial(histories[2], 1, 1)
        spent += perf_counter() - began
        validations.append(ndcg(2))
        figures = f"validation {validations[-1]:.4f}, test {ndcg(1):.4f}"
        print(f"{name}, epoch {len(validations)}, {spent:.0f} s: {figures}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], float(sys.argv[3]))
