import pickle

import numpy as np
import polars as pl
import pytest
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

from recloom.sklearn import RecloomClassifier, RecloomRegressor

# docs/analysis.md lists these.
CANNOT_APPLY = {
    "check_sample_weight_equivalence_on_dense_data": "Batches differ when rows are repeated.",
}
QUICK = {"epochs": 3, "lr": 0.05, "settings": {"model.rounds": 20}}


@parametrize_with_checks(
    [RecloomClassifier(**QUICK), RecloomRegressor(**QUICK)],
    expected_failed_checks=lambda _: CANNOT_APPLY,
)
@pytest.mark.slow
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_frames_in_a_search_and_a_pipeline(log, capfd):
    frame = log[:1500].to_pandas()
    rows, words = frame[["user_id", "price", "tags"]], np.array(["no", "yes"])[frame.click]
    pipeline = make_pipeline(FunctionTransformer(), RecloomClassifier("lr", epochs=3))
    grid = {"recloomclassifier__sparse_lr": np.array([1e-6, 0.3])}
    search = GridSearchCV(pipeline, grid, cv=2, scoring="roc_auc").fit(rows, words)
    assert (search.best_index_, search.best_score_ > 0.8) == (1, True)
    model = search.best_estimator_[-1]
    assert model.validation_metrics_["auc"] > 0.75
    copy = pickle.loads(pickle.dumps(model))
    assert copy.predict(pl.from_pandas(rows)).tolist() == model.predict(rows).tolist()
    scores = cross_val_score(
        RecloomRegressor(**QUICK), rows, frame.user_id % 2 + frame.price.clip(0, 2), cv=2
    )
    assert scores.min() > 0.9
    assert capfd.readouterr() == ("", "")
    with pytest.raises(ValueError, match="feature names"):
        model.predict(rows[["price"]])
