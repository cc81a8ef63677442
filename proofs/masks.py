"""Masks: reconstructing masked values from the visible values only."""

import numpy as np
from sklearn.metrics import roc_auc_score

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
    compute_nrmse,
    compute_rms,
    declare_mse_target,
    predict,
    register_proof,
    score_nrmse,
    score_selected_nrmse,
    to_arrow_table,
)

# Replaces masked values, to verify that they do not affect predictions.
SENTINEL = 1000.0


def declare_skip_mask(selector: str) -> rf.Mask:
    return rf.Mask(query=selector, skip=True, dropout=False)


def replace_with_sentinel(data: Data, name: str, hidden: np.ndarray) -> Data:
    return data | {name: np.where(hidden, SENTINEL, data[name])}


@register_proof("P051", "Reconstruct either field from sampled masks", "x 0.068; y 0.061")
def learn_from_sampled_masks(trial: Trial) -> Checks:
    def sample_data(row_count: int) -> Data:
        x = trial.sample_uniform(row_count)
        return {"x": x, "y": 2 * x + 0.3, "ask_x": np.zeros(row_count, bool), "ask_y": np.zeros(row_count, bool)}

    def declare_field(selector: str) -> rf.Number:
        return declare_mse_target([rf.Mask(rate=0.35, reconstruct=True), rf.Mask(query=selector, reconstruct=True)])

    model = trial.fit(rf.Model.xs(x=declare_field("ask_x"), y=declare_field("ask_y")), sample_data, 4096)
    test = sample_data(TEST_ROWS)
    all_rows = np.ones(TEST_ROWS, bool)
    for name, other_name, threshold in (("x", "y", 0.068), ("y", "x", 0.061)):
        selected = test | {f"ask_{name}": all_rows}
        yield at_most(f"nRMSE of {name}", score_nrmse(model, selected, name), threshold)
        yield at_least(
            f"{name}, {other_name} shuffled",
            score_nrmse(model, trial.shuffle_field(selected, other_name), name),
            CONTROL_MIN_NRMSE,
        )
        yield at_most(
            f"max change in {name} from sentinels",
            compute_max_difference(model, selected, replace_with_sentinel(selected, name, all_rows), name),
            FLOAT32_TOLERANCE,
        )
    yield at_least("both hidden", score_nrmse(model, test | {"ask_x": all_rows, "ask_y": all_rows}), CONTROL_MIN_NRMSE)
    yield at_most("values masked at prediction", np.isfinite(predict(model, test)).sum(), 0)


@register_proof("P052", "Selectors inside a list", "0.005")
def learn_from_nested_selectors(trial: Trial) -> Checks:
    def sample_data(row_count: int) -> Data:
        item_mask = trial.sample_item_mask(row_count, 1, 4)
        x = trial.sample_uniform(row_count, 4)
        is_selected = trial.sample_bernoulli(0.5, row_count, 4)
        is_selected[np.arange(row_count), trial.rng.integers(item_mask.sum(1))] = True
        return {"items": item_mask, "items/x": x, "items/y": 2 * x + 0.3, "items/ask": is_selected}

    items = rf.Branch(
        x=rf.Number, y=declare_mse_target(rf.Mask(query="ask", skip=True, reconstruct=True)), reduction=None
    )
    model = trial.fit(rf.Model.xs(items=items), sample_data, 2048)
    test = sample_data(TEST_ROWS)
    yield at_most("nRMSE", score_selected_nrmse(model, test, "items/y", "items/ask"), 0.005)
    yield at_least(
        "x shuffled",
        score_selected_nrmse(model, trial.shuffle_field(test, "items/x"), "items/y", "items/ask"),
        CONTROL_MIN_NRMSE,
    )
    yield at_most(
        "max change from sentinels",
        compute_max_difference(model, test, replace_with_sentinel(test, "items/y", test["items/ask"])),
        FLOAT32_TOLERANCE,
    )
    results = model.predict(to_arrow_table(test))["predictions"].to_pylist()
    inferred = [item["y"]["inferred"] for result in results for item in result["items"]]
    yield at_most("wrong `inferred` flags", np.sum(inferred != test["items/ask"][test["items"]]), 0)


@register_proof("P053", "Skipping items and fields", "0.019")
def skip_items_and_fields(trial: Trial) -> Checks:
    def sample_data(row_count: int) -> Data:
        z = np.tile(trial.sample_uniform(row_count, 1), 2)
        no_item, no_b = trial.sample_bernoulli(0.5, 2, row_count, 2)
        values = {"items/a": z, "items/b": 2 * z + 0.1, "y": 1.5 * z[:, 0] - 0.2}
        return values | {"items/no_item": no_item, "items/no_b": no_b}

    items = rf.Branch(a=rf.Number, b=rf.Number(mask=declare_skip_mask("no_b")), mask=declare_skip_mask("no_item"))
    model = trial.fit(rf.Model.xs(items=items, y=declare_mse_target()), sample_data, 4096)
    test = sample_data(TEST_ROWS)
    no_item = test["items/no_item"]
    visible = {name: values[~no_item.all(1)] for name, values in test.items()}
    yield at_most("nRMSE, any item visible", score_nrmse(model, visible), 0.019)
    yield at_least(
        "none visible", score_nrmse(model, test | {"items/no_item": np.ones_like(no_item)}), CONTROL_MIN_NRMSE
    )
    yield at_least("items shuffled", score_nrmse(model, trial.shuffle_field(visible, "y")), CONTROL_MIN_NRMSE)
    with_sentinels = replace_with_sentinel(
        replace_with_sentinel(test, "items/a", no_item), "items/b", no_item | test["items/no_b"]
    )
    yield at_most("max change from sentinels", compute_max_difference(model, test, with_sentinels), FLOAT32_TOLERANCE)


@register_proof("P054", "Continue a line from its prefix", "step 0.015; rollout 0.035")
def continue_prefix(trial: Trial) -> Checks:
    steps = np.arange(5)

    def sample_lines(row_count: int) -> np.ndarray:
        return trial.sample_uniform(row_count, 1) + 0.4 * trial.sample_uniform(row_count, 1) * steps

    def build_prefix_data(values: np.ndarray, visible_count: np.ndarray | int) -> Data:
        t = np.tile(steps, (len(values), 1))
        return {"items/t": t, "items/y": values, "items/next": t == visible_count, "items/later": t > visible_count}

    def sample_data(row_count: int) -> Data:
        return build_prefix_data(sample_lines(row_count), trial.rng.integers(2, 5, (row_count, 1)))

    def predict_next(values: np.ndarray, visible_count: int) -> np.ndarray:
        return predict(model, build_prefix_data(values, visible_count)).reshape(-1, 5)[:, visible_count]

    y = declare_mse_target(rf.Mask(query="next", skip=True, reconstruct=True))
    model = trial.fit(
        rf.Model.xs(items=rf.Branch(t=rf.Number, y=y, mask=declare_skip_mask("later"))), sample_data, 4096
    )
    expected = sample_lines(TEST_ROWS)
    yield at_most(
        "nRMSE, worst step",
        max(
            compute_nrmse(predict_next(expected, visible_count), expected[:, visible_count])
            for visible_count in (2, 3, 4)
        ),
        0.015,
    )
    rollout = np.where(steps < 2, expected, SENTINEL)
    for visible_count in (2, 3, 4):
        rollout[:, visible_count] = predict_next(rollout, visible_count)
    yield at_most("nRMSE, rollout", compute_nrmse(rollout[:, 2:], expected[:, 2:]), 0.035)
    yield at_least(
        "prefixes shuffled",
        compute_nrmse(predict_next(trial.shuffle_rows(expected), 3), expected[:, 3]),
        CONTROL_MIN_NRMSE,
    )
    future = np.where(steps < 2, expected, SENTINEL)
    yield at_most(
        "max change from future sentinels",
        compute_max_difference(model, build_prefix_data(expected, 2), build_prefix_data(future, 2)),
        FLOAT32_TOLERANCE,
    )


@register_proof("P074", "Posterior mean with missing sensors", "fails: SD with no sensor 0.165", seed_count=3)
def combine_available_sensors(trial: Trial) -> Checks:
    deviations, bits = np.array([0.8, 1.0, 1.2]), np.array([1, 2, 4])
    # A pattern is a bitmask of the hidden sensors.
    untrained, trained = 0b010, [0, 1, 3, 4, 5, 6, 7]

    def build_selectors(patterns: np.ndarray | int, row_count: int = TEST_ROWS) -> Data:
        return {f"hide{index}": np.broadcast_to(patterns & bit != 0, row_count) for index, bit in enumerate(bits)}

    def sample_data(row_count: int) -> Data:
        z = trial.sample_normal(row_count)
        sensors = {
            f"sensor{index}": z + deviation * trial.sample_normal(row_count)
            for index, deviation in enumerate(deviations)
        }
        return (
            sensors
            | build_selectors(trial.rng.choice(trained, row_count), row_count)
            | {"noise": trial.sample_normal(row_count), "y": z}
        )

    sensors = {f"sensor{index}": rf.Number(mask=declare_skip_mask(f"hide{index}")) for index in range(3)}
    model = trial.fit(rf.Model.xs(**sensors, noise=rf.Number, y=declare_mse_target()), sample_data, 4096)
    test = sample_data(TEST_ROWS)
    predicted = np.array([predict(model, test | build_selectors(pattern)) for pattern in range(8)])  # [pattern, row]
    precisions = (np.arange(8)[:, None] & bits == 0) / deviations**2
    posterior = precisions @ np.array([test[name] for name in sensors]) / (1 + precisions.sum(1, keepdims=True))
    posterior_errors, errors = np.square(predicted - posterior).mean(1), np.square(predicted - test["y"]).mean(1)
    yield at_most("MSE to the posterior mean", posterior_errors[trained].max(), 0.10)
    yield at_most("untrained pattern", posterior_errors[untrained], 0.15)
    yield at_most("MSE of 3 sensors over the best 1", errors[0] / errors[0b110], 0.85)
    yield at_most("no sensor: absolute mean", abs(predicted[0b111].mean()), 0.2)
    yield at_most("no sensor: SD", predicted[0b111].std(), 0.1)
    yield at_most(
        "RMS change, noise shuffled",
        compute_rms(predict(model, trial.shuffle_field(test | build_selectors(0), "noise")) - predicted[0]),
        0.12,
    )


@register_proof("P076", "Contextual anomaly detection", "0.092; AUC 0.962; recall 0.897")
def detect_anomalies(trial: Trial) -> Checks:
    slopes, intercepts = np.array([0.7, -0.8, 1.2, -1.3]), np.array([-0.5, 0.5, -0.3, 0.3])

    def sample_data(row_count: int) -> Data:
        group, x = trial.rng.integers(4, size=row_count), 2 * trial.sample_uniform(row_count)
        return {
            "group": group,
            "x": x,
            "y": slopes[group] * x + intercepts[group] + 0.1 * trial.sample_normal(row_count),
        }

    def fit_model(sample_data: Sampler) -> rf.Model:
        return trial.fit(rf.Model.xs(group=rf.Category, x=rf.Number, y=declare_mse_target()), sample_data, 4096)

    def score_anomalies(model: rf.Model, data: Data) -> np.ndarray:
        return model.surprise(to_arrow_table(data))["surprise"].to_numpy()

    def score_anomaly_auc(model: rf.Model) -> float:
        return roc_auc_score(
            np.repeat([0, 1], row_count), np.append(score_anomalies(model, valid), score_anomalies(model, anomalous))
        )

    model, row_count = fit_model(sample_data), 8 * TEST_ROWS
    valid, anomalous = sample_data(row_count), trial.shuffle_field(sample_data(row_count), "y")
    yield at_most("nRMSE", score_nrmse(model, valid), 0.092)
    yield at_least("AUC of surprise", score_anomaly_auc(model), 0.95)
    threshold = np.quantile(score_anomalies(model, sample_data(row_count)), 0.95)
    alarms = score_anomalies(model, valid) > threshold
    yield at_least("recall", np.mean(score_anomalies(model, anomalous) > threshold), 0.897)
    yield at_most("false positive rate", alarms.mean(), 0.10)
    yield at_most("false positive rate in the tails", alarms[np.abs(valid["x"]) > 1.8].mean(), 0.073)
    yield at_most(
        "AUC, trained on shuffled y",
        score_anomaly_auc(fit_model(lambda row_count: trial.shuffle_field(sample_data(row_count), "y"))),
        0.65,
    )
