"""Aggregates that a list's reduction must preserve: sums, means, counts, variances and covariances."""

from functools import partial

import numpy as np

import relflow as rf
from proofs.harness import (
    CONTROL_MIN_NRMSE,
    FLOAT32_TOLERANCE,
    TEST_ROWS,
    Checks,
    Data,
    Sampler,
    Trial,
    at_least,
    at_most,
    compute_max_difference,
    compute_rms,
    declare_mse_target,
    predict,
    register_proof,
    rotate_items,
    score_nrmse,
)


def build_pooling_model(**options: object) -> rf.Model:
    return rf.Model.xs(items=rf.Branch(x=rf.Number, **options), y=declare_mse_target())


def sample_sums(trial: Trial, row_count: int, min_length: int = 1, max_length: int = 6) -> Data:
    item_mask = trial.sample_item_mask(row_count, min_length, max_length)
    x = trial.sample_uniform(row_count, max_length)
    return {"items": item_mask, "items/x": x, "y": (x * item_mask).sum(1)}


def duplicate_items(data: Data) -> Data:
    return data | {name: np.tile(data[name], 2) for name in ("items", "items/x")}


@register_proof("P001", "Sum of 1 to 6 values", "0.010")
def learn_sum(trial: Trial) -> Checks:
    model = trial.fit(build_pooling_model(), partial(sample_sums, trial), 1536)
    test = sample_sums(trial, TEST_ROWS)
    difference = predict(model, trial.shuffle_items(test, "items")) - predict(model, test)
    yield at_most("nRMSE", score_nrmse(model, test), 0.010)
    yield at_most("change, items permuted", compute_rms(difference) / test["y"].std(), 0.05)
    yield at_least("values shuffled", score_nrmse(model, trial.shuffle_field(test, "items/x")), CONTROL_MIN_NRMSE)


@register_proof("P002", "Sum of 7 to 10 values, trained on 1 to 6", "0.073; doubling 0.07")
def extrapolate_sum(trial: Trial) -> Checks:
    model = trial.fit(build_pooling_model(length=12), partial(sample_sums, trial), 1536)
    short = sample_sums(trial, TEST_ROWS)
    twice = 2 * predict(model, short)
    yield at_most("nRMSE", score_nrmse(model, sample_sums(trial, TEST_ROWS, 7, 10)), 0.073)
    yield at_most(
        "error, items duplicated",
        compute_rms(predict(model, duplicate_items(short)) - twice) / (2 * short["y"]).std(),
        0.07,
    )


@register_proof("P003", "Average of 1 to 6 values, by Mean", "0.020")
def learn_mean(trial: Trial) -> Checks:
    def sample_data(row_count: int) -> Data:
        data = sample_sums(trial, row_count)
        return data | {"y": data["y"] / data["items"].sum(1)}

    model = trial.fit(build_pooling_model(attention=None, reduction=rf.Mean()), sample_data, 768)
    test = sample_data(TEST_ROWS)
    yield at_most("nRMSE", score_nrmse(model, test), 0.020)
    yield at_most(
        "change, items permuted", compute_max_difference(model, test, trial.shuffle_items(test, "items")), 1e-6
    )
    yield at_most("max change, items duplicated", compute_max_difference(model, test, duplicate_items(test)), 1e-6)


def compare_mean_and_attention(trial: Trial, low: float, high: float, thresholds: tuple[float, float, float]) -> Checks:
    """Use lists of 1 to 6 equal values, whose sum differs from their mean only by the item count."""

    def build_repeated_items(value: np.ndarray, item_mask: np.ndarray) -> Data:
        return {
            "items": item_mask,
            "items/x": np.tile(value[:, None], 6),
            "mean": value,
            "total": value * item_mask.sum(1),
        }

    def sample_data(row_count: int) -> Data:
        return build_repeated_items(trial.rng.uniform(low, high, row_count), trial.sample_item_mask(row_count, 1, 6))

    def fit_model(reduction: rf.Mean | rf.Attention, *targets: str) -> rf.Model:
        items = rf.Branch(x=rf.Number, attention=None, reduction=reduction)
        return trial.fit(
            rf.Model.xs(items=items, fields=dict.fromkeys(targets, declare_mse_target())), sample_data, 1024
        )

    mean_threshold, total_threshold, probe_threshold = thresholds
    test = sample_data(TEST_ROWS)
    probes = build_repeated_items(np.full(2, high - 0.25), np.arange(6) < np.array([[1], [6]]))
    # Separate models: rf.Mean cannot represent the sum, whose gradients would add noise to the shared weights.
    yield at_most("nRMSE of the mean, by Mean", score_nrmse(fit_model(rf.Mean(), "mean"), test, "mean"), mean_threshold)
    model = fit_model(rf.Mean(), "total")
    yield at_least("nRMSE of the sum, by Mean", score_nrmse(model, test, "total"), 0.35)
    yield at_most("difference of 1 and 6 copies, by Mean", np.ptp(predict(model, probes, "total")), FLOAT32_TOLERANCE)
    model = fit_model(rf.Attention(), "mean", "total")
    yield at_most("nRMSE of the sum, by Attention", score_nrmse(model, test, "total"), total_threshold)
    probe_error = np.abs(predict(model, probes, "total") - probes["total"]).max()
    yield at_most("max error on 1 and 6 copies, by Attention", probe_error, probe_threshold)


@register_proof("P041", "Attention preserves a sum that Mean cannot", "mean 0.008; sum 0.017; max error on copies 0.05")
def compare_reductions(trial: Trial) -> Checks:
    return compare_mean_and_attention(trial, 0.5, 1.5, (0.008, 0.017, 0.05))


@register_proof("P013", "P041 with signed values", "total 0.030")
def compare_reductions_on_signed_values(trial: Trial) -> Checks:
    return compare_mean_and_attention(trial, -1, 1, (0.25, 0.030, 0.5))


@register_proof("P040", "Largest session total, from nested counts", "RMSE 0.175; 96% of the difference")
def learn_nested_counts(trial: Trial) -> Checks:
    def build_sessions(value: np.ndarray, uneven: np.ndarray) -> Data:
        sizes = np.where(uneven[:, None], [1, 4, 1], [2, 2, 2])
        return {
            "sessions/items": np.arange(4) < sizes[..., None],
            "sessions/items/x": np.tile(value[:, None, None], (3, 4)),
            "y": value * sizes.max(1),
        }

    def sample_data(row_count: int) -> Data:
        return build_sessions(trial.rng.uniform(0.4, 1.6, row_count), trial.sample_bernoulli(0.5, row_count))

    model = trial.fit(
        rf.Model.xs(sessions=rf.Branch(items=rf.Branch(x=rf.Number)), y=declare_mse_target()), sample_data, 256
    )
    # Both records of a pair have the same six values, so a model that ignores sessions predicts their midpoint.
    value = trial.rng.uniform(0.4, 1.6, TEST_ROWS)
    pairs = [build_sessions(value, np.full(TEST_ROWS, uneven)) for uneven in (False, True)]
    predicted, expected = np.array([predict(model, data) for data in pairs]), np.array([data["y"] for data in pairs])
    yield at_most("RMSE", compute_rms(predicted - expected), 0.175)
    yield at_least(
        "predicted fraction of a pair's difference",
        np.diff(predicted, axis=0).sum() / np.diff(expected, axis=0).sum(),
        0.96,
    )
    yield at_least("RMSE with sessions regrouped", compute_rms(predicted[::-1] - expected), 1.065)


def standardize_rows(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(1, keepdims=True)) / values.std(1, keepdims=True)


@register_proof("P007", "Variance of 8 values", "0.029")
def learn_variance(trial: Trial) -> Checks:
    def sample_data(row_count: int) -> Data:
        deviations = standardize_rows(trial.sample_normal(row_count, 8)) * trial.rng.uniform(0.12, 1.25, (row_count, 1))
        x = deviations + 0.8 * trial.sample_uniform(row_count, 1)
        return {"items/x": x, "y": x.var(1)}

    model = trial.fit(build_pooling_model(), sample_data, 1280)
    test = sample_data(TEST_ROWS)
    means = test["items/x"].mean(1, keepdims=True)
    shuffled_deviations = test | {"items/x": means + trial.shuffle_rows(test["items/x"] - means)}
    yield at_most("nRMSE", score_nrmse(model, test), 0.029)
    yield at_least("deviations shuffled", score_nrmse(model, shuffled_deviations), CONTROL_MIN_NRMSE)


@register_proof("P006", "Covariance of 8 pairs", "0.073")
def learn_covariance(trial: Trial) -> Checks:
    def sample_data(row_count: int) -> Data:
        first, other = standardize_rows(trial.sample_normal(row_count, 8)), trial.sample_normal(row_count, 8)
        other = standardize_rows(other - first * (first * other).mean(1, keepdims=True))
        correlation = 0.88 * trial.sample_uniform(row_count, 1)
        second = correlation * first + np.sqrt(1 - correlation**2) * other
        scales, shifts = trial.rng.uniform(0.35, 1.45, (2, row_count, 1)), 0.8 * trial.sample_uniform(2, row_count, 1)
        x, z = np.array([first, second]) * scales + shifts
        return {"items/x": x, "items/z": z, "y": (correlation * scales.prod(0))[:, 0]}

    model = trial.fit(build_pooling_model(z=rf.Number), sample_data, 1536)
    test = sample_data(TEST_ROWS)
    yield at_most("nRMSE", score_nrmse(model, test), 0.073)
    yield at_least("pairs mismatched", score_nrmse(model, rotate_items(test, "items/z")), CONTROL_MIN_NRMSE)


def check_weighted_reduction(trial: Trial, sample_data: Sampler, row_count: int, threshold: float) -> Checks:
    model = trial.fit(build_pooling_model(w=rf.Number), sample_data, row_count)
    test = sample_data(TEST_ROWS)
    yield at_most("nRMSE", score_nrmse(model, test), threshold)
    yield at_least(
        "nRMSE increase, weights permuted",
        score_nrmse(model, trial.shuffle_field(test, "items/w")) - score_nrmse(model, test),
        0.2,
    )


@register_proof("P014", "Weighted sum of 6 values", "0.037")
def learn_weighted_sum(trial: Trial) -> Checks:
    def sample_data(row_count: int) -> Data:
        x, weights = trial.sample_uniform(row_count, 6), trial.rng.uniform(0.15, 1.5, (row_count, 6))
        return {"items/x": x, "items/w": weights, "y": (x * weights).sum(1)}

    return check_weighted_reduction(trial, sample_data, 1024, 0.037)


@register_proof("P016", "Weighted mean of 2 to 6 values", "0.042")
def learn_weighted_mean(trial: Trial) -> Checks:
    def sample_data(row_count: int) -> Data:
        data, weights = sample_sums(trial, row_count, 2), trial.rng.uniform(0.03, 3, (row_count, 6))
        return data | {"items/w": weights, "y": np.average(data["items/x"], 1, weights * data["items"])}

    return check_weighted_reduction(trial, sample_data, 1536, 0.042)


@register_proof("P022", "Value at the argmax of 3 scores", "0.193")
def learn_argmax_lookup(trial: Trial) -> Checks:
    def sample_data(row_count: int) -> Data:
        scores, payloads = 2 * trial.sample_uniform(row_count, 3), trial.sample_normal(row_count, 3)
        return {"items/score": scores, "items/x": payloads, "y": payloads[np.arange(row_count), scores.argmax(1)]}

    model = rf.Model.xs(items=rf.Branch(score=rf.Number, x=rf.Number), y=rf.Number(mask=True))
    model = trial.fit(model, sample_data, 4096)
    test = sample_data(TEST_ROWS)
    yield at_most("nRMSE", score_nrmse(model, test), 0.193)
    yield at_least("payloads rotated", score_nrmse(model, rotate_items(test, "items/x")), CONTROL_MIN_NRMSE)
