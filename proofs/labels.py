"""Categorical datatypes: unseen labels, sparse ids, Enums, Sets and embeddings."""

from collections.abc import Callable
from functools import partial

import numpy as np

import relflow as rf
from proofs.harness import (
    CONTROL_MIN_NRMSE,
    FLOAT32_TOLERANCE,
    TEST_ROWS,
    Check,
    Checks,
    Data,
    Trial,
    at_least,
    at_most,
    compute_max_difference,
    compute_rms,
    declare_mse_target,
    predict,
    register_proof,
    score_accuracy,
    score_nrmse,
    to_arrow_table,
)


def compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits))


def sample_outcomes(trial: Trial, ids: np.ndarray, logits: np.ndarray, effects: np.ndarray) -> Data:
    """Return Bernoulli outcomes, their true probability, and that probability marginalized over the id's effect."""
    probability = compute_sigmoid(logits + effects)
    marginal = (compute_sigmoid(logits + effects) + compute_sigmoid(logits - effects)) / 2
    return {"id": ids, "y": trial.rng.random(len(ids)) < probability, "probability": probability, "marginal": marginal}


def score_probability_rmse(model: rf.Model, data: Data, expected_column: str) -> float:
    return compute_rms(predict(model, data, "y_probability") - data[expected_column])


def replace_with_unseen_ids(trial: Trial, data: Data) -> Data:
    return data | {"id": trial.sample_unique_ids(len(data["id"]))}


@register_proof("P055", "Known, null and unseen labels", "0.077, 0.149, 0.240")
def handle_unseen_labels(trial: Trial) -> Checks:
    # The optimal prediction for an unseen label uses the mean effect of the known labels.
    effects = {"low": -1.5, "high": 1.5, None: -3.0, "new": 0.0}

    def sample_data(row_count: int, codes: tuple[str | None, ...] = ("low", "low", "high", "high", None)) -> Data:
        code, x = trial.rng.choice(np.array(codes, object), row_count), trial.sample_uniform(row_count)
        return {"code": code, "x": x, "y": 2 * x + np.array([effects[name] for name in code])}

    model = trial.fit(
        rf.Model.xs(code=rf.Category(p_unavailable=0.3), x=rf.Number, y=declare_mse_target()), sample_data, 4096
    )
    known, unseen = sample_data(TEST_ROWS, ("low", "high")), sample_data(TEST_ROWS, ("new",))
    yield at_most("nRMSE, known", score_nrmse(model, known), 0.077)
    yield at_most("nRMSE, null", score_nrmse(model, sample_data(TEST_ROWS, (None,))), 0.149)
    yield at_most("nRMSE, unseen", score_nrmse(model, unseen), 0.240)
    yield at_most(
        "max change, unseen label renamed",
        compute_max_difference(model, unseen, unseen | {"code": np.full(TEST_ROWS, "z")}),
        FLOAT32_TOLERANCE,
    )
    yield at_least("known labels shuffled", score_nrmse(model, trial.shuffle_field(known, "code")), CONTROL_MIN_NRMSE)


@register_proof("P060", "Keep a 90/10 prior with 4,096 random ids", "RMSE 0.012 to 0.024")
def ignore_uninformative_ids(trial: Trial) -> Checks:
    def sample_data(row_count: int) -> Data:
        return sample_outcomes(
            trial, trial.rng.integers(4096, size=row_count), np.full(row_count, np.log(9)), np.zeros(row_count)
        )

    model = trial.fit(rf.Model.xs(id=rf.Category, y=rf.Boolean(mask=True)), sample_data, 32768)
    test = sample_data(TEST_ROWS)
    yield at_most("probability RMSE, known ids", score_probability_rmse(model, test, "probability"), 0.024)
    yield at_most(
        "probability RMSE, unseen ids",
        score_probability_rmse(model, replace_with_unseen_ids(trial, test), "probability"),
        0.024,
    )


@register_proof("P061", "Effects of 4,096 ids, from 8 rows each", "RMSE 0.247; new ids 0.060")
def learn_sparse_id_effects(trial: Trial) -> Checks:
    effects = trial.shuffle_rows(np.resize([-2.5, 2.5], 4096))

    def sample_data(row_count: int) -> Data:
        ids, x = trial.rng.integers(4096, size=row_count), 3 * trial.sample_uniform(row_count)
        return sample_outcomes(trial, ids, 2 * x, effects[ids]) | {"x": x}

    model = rf.Model.xs(id=rf.Category(p_unavailable=0.2), x=rf.Number, y=rf.Boolean(mask=True))
    model = trial.fit(model, sample_data, 32768)
    test = sample_data(TEST_ROWS)
    yield at_most("probability RMSE, known ids", score_probability_rmse(model, test, "probability"), 0.247)
    yield at_most(
        "probability RMSE, unseen ids",
        score_probability_rmse(model, replace_with_unseen_ids(trial, test), "marginal"),
        0.060,
    )
    yield at_least("ids shuffled", score_probability_rmse(model, trial.shuffle_field(test, "id"), "probability"), 0.30)


@register_proof("P066", "Incremental fits on 3 cohorts of 256 ids", "fails: RMSE 0.165 on unseen ids", seed_count=3)
def learn_successive_cohorts(trial: Trial) -> Checks:
    effects = trial.rng.permuted(np.resize([-2.5, 2.5], (3, 256)), axis=1)

    def sample_data(cohort: int, row_count: int) -> Data:
        members, context = trial.rng.integers(256, size=row_count), trial.sample_bernoulli(0.5, row_count)
        data = sample_outcomes(trial, 256 * cohort + members, np.where(context, 2.0, -2.0), effects[cohort, members])
        return data | {"context": context}

    model = rf.Model.xs(id=rf.Category(p_unavailable=0.2), context=rf.Boolean, y=rf.Boolean(mask=True))
    differences, unseen_errors, gains = [], [], []
    for cohort in range(3):
        test = sample_data(cohort, TEST_ROWS)
        if cohort:
            extended_model = trial.fit_statistics(model, partial(sample_data, cohort), 8192)
            differences.append(
                np.abs(predict(extended_model, test, "y_probability") - predict(model, test, "y_probability")).max()
            )
        trial.fit(model, partial(sample_data, cohort), 8192)
        unseen_errors.append(score_probability_rmse(model, replace_with_unseen_ids(trial, test), "marginal"))
        gains.append(
            score_probability_rmse(model, trial.shuffle_field(test, "id"), "probability")
            - score_probability_rmse(model, test, "probability")
        )
    yield at_most("max change, new vocabulary", max(differences), FLOAT32_TOLERANCE)
    yield at_most("probability RMSE, unseen ids", max(unseen_errors), 0.15)
    yield at_least("RMSE increase, ids shuffled", min(gains), 0.2)


@register_proof("P069", "Two Enums combine modulo 4", "accuracy 1.0")
def combine_enums(trial: Trial) -> Checks:
    def sample_data(row_count: int) -> Data:
        route, channel = trial.rng.integers(4, size=row_count), trial.rng.integers(2, size=row_count)
        return {"route": route, "channel": channel, "y": (route + 2 * channel) % 4}

    classes = (0, 1, 2, 3)
    model = rf.Model.xs(
        route=rf.Enum(values=classes), channel=rf.Enum(values=(0, 1)), y=rf.Enum(values=classes, mask=True)
    )
    model = trial.fit(model, sample_data, 4096)
    test = sample_data(TEST_ROWS)
    yield at_least("accuracy", score_accuracy(model, test), 1.0)
    yield at_most("routes shuffled", score_accuracy(model, trial.shuffle_field(test, "route")), 0.35)


@register_proof("P064", "Emptiness of a Set of unseen tags", "RMSE 0.010")
def detect_empty_sets(trial: Trial) -> Checks:
    def sample_data(row_count: int, first_tag: int = 0) -> Data:
        empty, tags = trial.sample_bernoulli(0.5, row_count), first_tag + trial.rng.integers(32, size=(row_count, 3))
        sets = (
            row[:size].tolist() for row, size in zip(tags, ~empty * trial.rng.integers(1, 4, row_count), strict=True)
        )
        return {"tags": np.fromiter(sets, object), "y": empty}

    model = trial.fit(rf.Model.xs(tags=rf.Set, y=rf.Boolean(mask=True)), sample_data, 8192)
    test = sample_data(TEST_ROWS, first_tag=1000)
    yield at_most("probability RMSE", score_probability_rmse(model, test, "y"), 0.010)
    yield at_least("sets shuffled", score_probability_rmse(model, trial.shuffle_field(test, "tags"), "y"), 0.5)


@register_proof(
    "P073", "Embeddings that recover 4 hidden classes", "fails: 0.795; untrained 0.767; raw 0.822", seed_count=3
)
def learn_embeddings(trial: Trial) -> Checks:
    corners = np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]])

    def sample_data(row_count: int) -> Data:
        hidden = trial.rng.integers(4, size=row_count)
        reported = np.where(
            trial.sample_bernoulli(0.25, 2, row_count), trial.rng.integers(4, size=(2, row_count)), hidden
        )
        first, second = 2 * reported + trial.rng.integers(2, size=(2, row_count))
        vector = np.hstack(
            [corners[hidden] + 0.8 * trial.sample_normal(row_count, 2), 2 * trial.sample_normal(row_count, 14)]
        )
        return {"first": first, "second": second, "vector": vector, "class": hidden}

    test = sample_data(TEST_ROWS)
    # 8-shot accuracy has high variance, so it is averaged over 32 samples of labels: [sample, class, 8].
    labeled_indices = np.stack([trial.rng.choice(np.flatnonzero(test["class"] == c), (32, 8)) for c in range(4)], 1)
    scored = sample_data(TEST_ROWS)

    def score_nearest_centroid(compute_features: Callable[[Data], np.ndarray]) -> float:
        centroids = compute_features(test)[labeled_indices].mean(2)  # [sample, class, D]
        similarity = centroids @ compute_features(scored).T - np.square(centroids).sum(2, keepdims=True) / 2
        return float(np.mean(similarity.argmax(1) == scored["class"]))

    def compute_embeddings(model: rf.Model, data: Data) -> np.ndarray:
        return np.array(model.embed(to_arrow_table(data))["embedding"].to_pylist())

    def compute_raw_features(data: Data) -> np.ndarray:
        features = np.hstack([np.eye(8)[data["first"]], np.eye(8)[data["second"]], data["vector"]])
        return features / features.std(0)

    mask = rf.Mask(rate=0.35, reconstruct=True)
    name = rf.Enum(values=tuple(range(8)), mask=mask)
    model = rf.Model.xs(first=name, second=name, vector=rf.Vector(n_dim=16, mask=mask))
    untrained = score_nearest_centroid(partial(compute_embeddings, trial.fit_statistics(model, sample_data, 4096)))
    trained = score_nearest_centroid(partial(compute_embeddings, trial.fit(model, sample_data, 4096)))
    yield at_least("8-shot accuracy", trained, 0.70)
    yield at_least("gain over an untrained encoder", trained - untrained, 0.05)
    yield Check("gain over raw features", trained - score_nearest_centroid(compute_raw_features))
