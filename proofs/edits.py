"""Schema edits on a trained model, which must not change unrelated predictions."""

from functools import partial

import numpy as np

import relflow as rf
from proofs.harness import (
    FLOAT32_TOLERANCE,
    TEST_ROWS,
    Checks,
    Data,
    Trial,
    at_least,
    at_most,
    compute_max_difference,
    declare_mse_target,
    predict,
    register_proof,
    score_nrmse,
)


def sample_linear_targets(trial: Trial, row_count: int) -> Data:
    a, b = trial.sample_uniform(2, row_count)
    return {"a": a, "b": b, "y": a + b, "first": a + 2 * b, "second": 2 * a - b, "added": 3 * a + b}


@register_proof("P047", "Add a target to a trained model", "0.027; the old targets drifted")
def add_target(trial: Trial) -> Checks:
    sample_data = partial(sample_linear_targets, trial)
    test = sample_linear_targets(trial, TEST_ROWS)
    old_targets = ("first", "second")
    model = trial.fit(
        rf.Model.xs(a=rf.Number, b=rf.Number, first=declare_mse_target(), second=declare_mse_target()),
        sample_data,
        2048,
    )
    before = np.array([predict(model, test, name) for name in old_targets])
    model.extend(added=declare_mse_target())
    yield at_most(
        "max change from the edit",
        np.abs([predict(model, test, name) for name in old_targets] - before).max(),
        FLOAT32_TOLERANCE,
    )
    yield at_least("share of nulls, new target untrained", np.isnan(predict(model, test, "added")).mean(), 1)
    trial.fit(model, sample_data, 2048)
    yield at_most("nRMSE, new target", score_nrmse(model, test, "added"), 0.027)
    yield at_most("nRMSE, old targets", max(score_nrmse(model, test, name) for name in old_targets), 0.027)


@register_proof("P049", "Deactivate and reactivate an input", "0.013; off 0.96 (ideal 0.71)")
def toggle_input(trial: Trial) -> Checks:
    model = trial.fit(
        rf.Model.xs(a=rf.Number, b=rf.Number, y=declare_mse_target()), partial(sample_linear_targets, trial), 2048
    )
    test = sample_linear_targets(trial, TEST_ROWS)
    before = predict(model, test)
    yield at_most("nRMSE", score_nrmse(model, test), 0.013)
    model.update("b", active=False)
    yield at_most("nRMSE, inactive", score_nrmse(model, test), 0.96)
    yield at_most(
        "max change, inactive input shuffled",
        compute_max_difference(model, test, trial.shuffle_field(test, "b")),
        FLOAT32_TOLERANCE,
    )
    model.update("b", active=True)
    yield at_most("max change, reactivated", np.abs(predict(model, test) - before).max(), 0)
