"""Targets conditioned on a query field of the record, or on the other items of a list."""

import numpy as np

import relflow as rf
from proofs.harness import (
    CONTROL_MIN_NRMSE,
    TEST_ROWS,
    Checks,
    Data,
    Trial,
    at_least,
    at_most,
    compute_nrmse,
    declare_mse_target,
    predict,
    register_proof,
    rotate_items,
    score_nrmse,
)


def expand_queries(lists: Data, targets: np.ndarray, **query_fields: np.ndarray) -> Data:
    """Return one record per list and query, given `targets` [lists, K] and `query_fields` [K]."""
    list_count, query_count = targets.shape
    repeated = {name: values.repeat(query_count, 0) for name, values in lists.items()}
    return (
        repeated | {name: np.tile(values, list_count) for name, values in query_fields.items()} | {"y": targets.ravel()}
    )


def build_grouped_items(trial: Trial, **fields: np.ndarray) -> Data:
    """Return `fields` [rows, groups, members] as one shuffled list of items with a group label."""
    row_count, groups, members = fields["x"].shape
    labels = np.tile(np.arange(groups).repeat(members), (row_count, 1))
    items = {f"items/{name}": values.reshape(row_count, -1) for name, values in fields.items()}
    return trial.shuffle_items(items | {"items/group": labels}, "items")


def score_worst_nrmse(model: rf.Model, data: Data, query_ids: np.ndarray) -> float:
    """Return the maximum nRMSE over the distinct values of `query_ids`."""
    predicted = predict(model, data)
    return max(
        compute_nrmse(predicted[query_ids == query], data["y"][query_ids == query]) for query in np.unique(query_ids)
    )


def build_statistic_model() -> rf.Model:
    items = rf.Branch(group=rf.Category, x=rf.Number)
    return rf.Model.xs(items=items, group=rf.Category, statistic=rf.Category, y=declare_mse_target())


@register_proof("P010", "Weighted sum of a queried group", "0.039")
def learn_group_weighted_sum(trial: Trial) -> Checks:
    def sample_data(row_count: int) -> Data:
        x, weights = trial.sample_uniform(row_count // 3, 3, 2), trial.rng.uniform(0.2, 1.8, (row_count // 3, 3, 2))
        return expand_queries(build_grouped_items(trial, x=x, w=weights), (x * weights).sum(2), group=np.arange(3))

    model = rf.Model.xs(
        items=rf.Branch(group=rf.Category, x=rf.Number, w=rf.Number), group=rf.Category, y=declare_mse_target()
    )
    model = trial.fit(model, sample_data, 1536)
    test = sample_data(TEST_ROWS)
    yield at_most("nRMSE", score_nrmse(model, test), 0.039)
    yield at_least("labels shuffled", score_nrmse(model, trial.shuffle_field(test, "items/group")), CONTROL_MIN_NRMSE)
    yield at_least(
        "nRMSE increase, weights permuted",
        score_nrmse(model, rotate_items(test, "items/w")) - score_nrmse(model, test),
        0.2,
    )


@register_proof("P026", "Mean of a queried group", "0.010")
def learn_group_mean(trial: Trial) -> Checks:
    def sample_data(row_count: int) -> Data:
        x = 1.5 * trial.sample_uniform(row_count // 3, 3, 1) + 0.15 * trial.sample_uniform(row_count // 3, 3, 2)
        return expand_queries(build_grouped_items(trial, x=x), x.mean(2), group=np.arange(3))

    model = rf.Model.xs(items=rf.Branch(group=rf.Category, x=rf.Number), group=rf.Category, y=declare_mse_target())
    model = trial.fit(model, sample_data, 1536)
    test = sample_data(TEST_ROWS)
    yield at_most("nRMSE", score_nrmse(model, test), 0.010)
    yield at_least("labels shuffled", score_nrmse(model, trial.shuffle_field(test, "items/group")), CONTROL_MIN_NRMSE)


@register_proof("P027", "Sum, mean, min or max of a queried group", "0.03 to 0.12")
def learn_group_statistic(trial: Trial) -> Checks:
    def sample_data(row_count: int) -> Data:
        x = trial.rng.uniform([-1.3, 0.9, -0.2, -0.2], [-0.7, 1.7, 0.6, 0.6], (row_count // 12, 3, 4))
        x += 1.5 * trial.sample_uniform(row_count // 12, 3, 1)
        targets = np.hstack([x.sum(2), x.mean(2), x.min(2), x.max(2)])
        return expand_queries(
            build_grouped_items(trial, x=x), targets, group=np.arange(12) % 3, statistic=np.arange(12) // 3
        )

    model = trial.fit(build_statistic_model(), sample_data, 6144)
    test = sample_data(3 * TEST_ROWS)
    yield at_most("nRMSE, worst statistic", score_worst_nrmse(model, test, test["statistic"]), 0.12)
    yield at_least("wrong group", score_nrmse(model, test | {"group": (test["group"] + 1) % 3}), CONTROL_MIN_NRMSE)
    yield at_least(
        "wrong statistic", score_nrmse(model, test | {"statistic": (test["statistic"] + 1) % 4}), CONTROL_MIN_NRMSE
    )


@register_proof("P071", "Unseen pairs of group and statistic", "0.10 to 0.26; 2 of 3 seeds")
def generalize_to_new_queries(trial: Trial) -> Checks:
    def sample_data(row_count: int, untrained: bool = False) -> Data:
        group, statistic = np.arange(9) % 3, np.arange(9) // 3
        is_selected = (group == statistic) == untrained
        lists = row_count // is_selected.sum()
        x = 1.5 * trial.sample_uniform(lists, 3, 1) + 0.8 * trial.sample_uniform(lists, 3, 2)
        targets = np.hstack([x.mean(2), x.min(2), x.max(2)]) + 0.02 * trial.sample_normal(lists, 9)
        return expand_queries(
            build_grouped_items(trial, x=x),
            targets[:, is_selected],
            group=group[is_selected],
            statistic=statistic[is_selected],
        )

    model = trial.fit(build_statistic_model(), sample_data, 4608)
    test = sample_data(TEST_ROWS, untrained=True)
    yield at_most("nRMSE, worst pair", score_worst_nrmse(model, test, test["group"]), 0.26)
    yield at_least("labels shuffled", score_nrmse(model, trial.shuffle_field(test, "items/group")), 0.75)


@register_proof("P012", "Queried order statistic of 9 values", "0.050")
def learn_order_statistics(trial: Trial) -> Checks:
    def sample_data(row_count: int) -> Data:
        lists = row_count // 5
        normal, skewed = trial.sample_normal(lists, 9), trial.rng.exponential(size=(lists, 9)) - 1
        x = np.choose(trial.rng.integers(4, size=(lists, 1)), [normal, skewed, -skewed, normal.round()])
        x = x * trial.rng.uniform(0.35, 1.35, (lists, 1)) + 1.25 * trial.sample_uniform(lists, 1)
        return expand_queries({"items/x": x}, np.sort(x)[:, ::2], rank=np.arange(5))

    model = trial.fit(
        rf.Model.xs(items=rf.Branch(x=rf.Number), rank=rf.Category, y=declare_mse_target()), sample_data, 5120
    )
    test = sample_data(TEST_ROWS)
    yield at_most("nRMSE", score_nrmse(model, test), 0.050, known_limit=0.147)
    yield at_least("wrong query", score_nrmse(model, test | {"rank": (test["rank"] + 2) % 5}), CONTROL_MIN_NRMSE)


@register_proof("P072", "In-context linear regression on 4 points", "0.080; untrained 0.200; 1 of 3 seeds")
def learn_in_context_regression(trial: Trial) -> Checks:
    def sample_data(row_count: int, quadrants: tuple[tuple[int, int], ...] = ((-1, -1), (-1, 1), (1, -1))) -> Data:
        coefficients = trial.rng.choice(quadrants, row_count) * trial.rng.uniform(
            [0.75, 0.25], [1.75, 1], (row_count, 2)
        )
        slope, intercept = coefficients.T[..., None]
        x = np.linspace(-1, 1, 4) + 0.05 * trial.sample_uniform(row_count, 4)
        query = 0.8 * trial.sample_uniform(row_count, 1)
        points = {"items/x": x, "items/z": slope * x + intercept + 0.01 * trial.sample_normal(row_count, 4)}
        return trial.shuffle_items(points, "items") | {"x": query[:, 0], "y": (slope * query + intercept)[:, 0]}

    model = trial.fit(
        rf.Model.xs(items=rf.Branch(x=rf.Number, z=rf.Number), x=rf.Number, y=declare_mse_target()), sample_data, 4096
    )
    test = sample_data(TEST_ROWS)
    yield at_most("nRMSE, trained quadrants", score_nrmse(model, test), 0.080)
    yield at_most(
        "nRMSE, unseen quadrant", score_nrmse(model, sample_data(TEST_ROWS, ((1, 1),))), 0.200, known_limit=0.783
    )
    other_points = {name: np.roll(test[name], 1, 0) for name in ("items/x", "items/z")}
    yield at_least("examples swapped", score_nrmse(model, test | other_points), CONTROL_MIN_NRMSE)


@register_proof("P030", "Quantity times price, for each of 0 to 5 items", "0.014")
def learn_item_products(trial: Trial) -> Checks:
    def sample_data(row_count: int) -> Data:
        quantity, price = trial.rng.uniform(0.25, 2, (row_count, 5)), 1.5 * trial.sample_uniform(row_count, 5)
        fields = {"items/quantity": quantity, "items/price": price, "items/y": quantity * price}
        return fields | {"items": trial.sample_item_mask(row_count, 0, 5)}

    model = trial.fit(
        rf.Model.xs(items=rf.Branch(quantity=rf.Number, price=rf.Number, y=declare_mse_target())), sample_data, 4096
    )
    test = sample_data(TEST_ROWS)
    yield at_most("nRMSE", score_nrmse(model, test, "items/y"), 0.014)
    yield at_least(
        "prices shuffled", score_nrmse(model, trial.shuffle_field(test, "items/price"), "items/y"), CONTROL_MIN_NRMSE
    )


@register_proof("P032", "Each value minus its group's mean", "0.021")
def learn_group_residuals(trial: Trial) -> Checks:
    def sample_data(row_count: int) -> Data:
        offsets = trial.rng.uniform(0.2, 1.2, (row_count, 3, 1)) * [-1, 1]
        return build_grouped_items(trial, x=3.5 * trial.sample_uniform(row_count, 3, 1) + offsets, y=offsets)

    model = trial.fit(
        rf.Model.xs(items=rf.Branch(group=rf.Category, x=rf.Number, y=declare_mse_target())), sample_data, 2048
    )
    test = sample_data(TEST_ROWS)
    yield at_most("nRMSE", score_nrmse(model, test, "items/y"), 0.021)
    yield at_least(
        "labels rotated", score_nrmse(model, rotate_items(test, "items/group"), "items/y"), CONTROL_MIN_NRMSE
    )
