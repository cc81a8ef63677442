"""`Classifier` and `Regressor` among scikit-learn's tools."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from conftest import drop_keys, make_customers
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import estimator_checks_generator

import relflow as rf

CUSTOMERS = make_customers(240)
RECORDS = drop_keys(CUSTOMERS, "churned", "id", "as_of", "placed", "lines")
OPTIONS = {"max_epochs": 4, "learning_rate": 0.03}
# Stochastic gradients see a repeated row in other batches than a weighted one, and float32 sums vary with the batch.
INAPPLICABLE_CHECKS = (
    "check_sample_weight_equivalence_on_dense_data",
    "check_methods_subset_invariance",
    "check_methods_sample_order_invariance",
)


def test_a_classifier_is_tuned_on_nested_columns():
    labels = ["left" if customer["churned"] else "stayed" for customer in CUSTOMERS]
    steps = make_pipeline(FunctionTransformer(lambda frame: frame.drop(columns="age")), rf.Classifier(**OPTIONS))
    search = GridSearchCV(steps, {"classifier__max_epochs": np.array([1, 5])}, cv=2, scoring="neg_log_loss")
    search.fit(pd.DataFrame(RECORDS), labels)
    assert search.best_params_ == {"classifier__max_epochs": 5}
    assert search.score(pd.DataFrame(RECORDS), labels) > -0.4
    assert set(search.predict(pd.DataFrame(RECORDS))) == {"left", "stayed"}


def test_a_regressor_is_cross_validated_on_nested_columns():
    totals = np.array([sum(order["amount"] for order in record["orders"]) for record in RECORDS])
    assert (
        cross_val_score(
            clone(rf.Regressor(max_epochs=8, learning_rate=0.02)), pl.DataFrame(RECORDS), totals, cv=2
        ).min()
        > 0.7
    )


def test_a_pandas_index_is_not_a_feature():
    frame = pd.DataFrame(RECORDS, index=pd.Index(np.linspace(0, 1, len(RECORDS)), name="rank"))
    regressor = rf.Regressor(max_epochs=1).fit(frame, frame.index)
    assert "/rank" not in regressor.model_.schema.requests
    assert list(regressor.feature_names_in_) == list(frame.columns)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator", [rf.Classifier(**OPTIONS), rf.Regressor(**OPTIONS)], ids=["classifier", "regressor"]
)
def test_the_estimator_checks_pass(estimator):
    failures = {}
    for instance, check in estimator_checks_generator(estimator):
        if check.func.__name__ not in INAPPLICABLE_CHECKS:
            try:
                check(instance)
            except Exception as error:
                if type(error).__name__ != "SkipTest":
                    failures[check.func.__name__] = repr(error)[:300]
    assert not failures, "\n".join(map(str, failures.items()))
