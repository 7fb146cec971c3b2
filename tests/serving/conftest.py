import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def frame(log):
    rng, frame = np.random.default_rng(0), log[:1500].to_pandas().drop(columns=["request", "buy"])
    items = rng.integers(30, size=len(frame))
    kinds = np.array(["view", "cart", "buy"])[items % 3]
    return frame.assign(item_id=items, action=kinds, time=1_700_000_000 + 999 * frame.index)


@pytest.fixture(scope="session")
def folder(recloom, frame, tmp_path_factory):
    """It has a run and a bundle with a side table, histories, trees and two kinds of label."""
    folder = tmp_path_factory.mktemp("serving")
    frame.to_csv(folder / "rows.csv", index=False)
    items = {"item_id": range(30), "title": [f"The {x % 3} word of {x}" for x in range(30)]}
    pd.DataFrame(items).assign(year=np.arange(30) / 7).to_csv(folder / "items.csv", index=False)
    options = "--label=click", "--label=action", "--user=user_id", "--item=item_id", "--time=time"
    more = "--join", folder / "items.csv", "--set=columns.title=text", "--epochs=2"
    recloom("train", folder / "rows.csv", *options, *more, "--out", folder / "run")
    recloom("export", folder / "run", "--out", folder / "bundle")
    return folder
