"""Cluster: recovering the latent groups and their count, and finding none in unstructured data."""

from collections.abc import Callable
from functools import partial

import numpy as np
from sklearn.metrics import adjusted_rand_score

import relflow as rf
from proofs.harness import (
    CONTROL_MIN_NRMSE,
    FLOAT32_TOLERANCE,
    TEST_ROWS,
    Checks,
    Data,
    Trial,
    at_least,
    at_most,
    declare_mse_target,
    in_range,
    register_proof,
    score_accuracy,
    score_nrmse,
    to_arrow_table,
)


def declare_cluster(bounds: tuple[int, int], rate: float) -> rf.Cluster:
    return rf.Cluster(bounds=bounds, mask=rf.Mask(rate=rate, reconstruct=True))


def count_committed_clusters(model: rf.Model) -> int:
    return len(rf.Cluster.status(model, "id")["committed"])


def compute_adjusted_rand_index(model: rf.Model, group_count: int) -> float:
    """Compare each id's most probable cluster with its true group, which is the id modulo `group_count`."""
    assignments = rf.Cluster.assignments(model, "id")
    clusters = [assignment["cluster"] for assignment in assignments.values()]
    return float(adjusted_rand_score([label % group_count for label in assignments], clusters))


def sample_regimes(trial: Trial, related: bool, row_count: int) -> Data:
    ids, x = trial.rng.integers(64, size=row_count), trial.sample_uniform(row_count)
    group = ids % 4 if related else trial.rng.integers(4, size=row_count)
    offset, slope = np.array([-6, -2, 2, 6])[group], np.array([-0.6, 0.6, -0.6, 0.6])[group]
    return {"id": ids, "x": x, "y": offset + slope * x + 0.1 * trial.sample_normal(row_count)}


@register_proof("P078", "Recover 4 regimes among 64 ids", "ARI 0.27, nRMSE 0.55", seed_count=3)
def recover_regimes(trial: Trial) -> Checks:
    def fit_model(related: bool) -> tuple[rf.Model, Data]:
        sample_data = partial(sample_regimes, trial, related)
        model = rf.Model.xs(id=declare_cluster((2, 8), 0.1), x=rf.Number, y=declare_mse_target())
        return trial.fit(model, sample_data, 4096), sample_data(TEST_ROWS)

    model, test = fit_model(related=True)
    yield at_least("ARI", compute_adjusted_rand_index(model, 4), 0.90)
    yield at_most("nRMSE", score_nrmse(model, test), 0.35)
    yield in_range("cluster count", count_committed_clusters(model), 4, 4)
    yield at_least("ids shuffled", score_nrmse(model, trial.shuffle_field(test, "id")), CONTROL_MIN_NRMSE)
    model, test = fit_model(related=False)
    yield at_most("no regimes: ARI", compute_adjusted_rand_index(model, 4), 0.15)
    yield at_least("no regimes: nRMSE", score_nrmse(model, test), CONTROL_MIN_NRMSE)
    yield at_most("no regimes: cluster count", count_committed_clusters(model), 2)


def sample_curves(trial: Trial, row_count: int) -> Data:
    ids, x = trial.rng.integers(100, size=row_count), trial.rng.uniform(0, 10, row_count)
    y = np.choose(ids % 5, [np.sin(x) + 10, np.cos(x) + 4, np.full(row_count, -2), 0.5 * x - 8, -0.3 * x - 14])
    return {"id": ids, "x": x, "y": y + 0.05 * trial.sample_normal(row_count)}


@register_proof("P018", "Count 5 curves among 100 ids", "8 clusters", seed_count=3)
def recover_curve_count(trial: Trial) -> Checks:
    model = rf.Model.xs(id=declare_cluster((3, 15), 0.5), x=rf.Number, y=rf.Number(mask=True))
    trial.fit(model, partial(sample_curves, trial), 3000)
    yield in_range("cluster count", count_committed_clusters(model), 4, 6)
    yield at_least("ARI", compute_adjusted_rand_index(model, 5), 0.70)
    yield at_least(
        "ids shuffled",
        score_nrmse(model, trial.shuffle_field(sample_curves(trial, TEST_ROWS), "id")),
        CONTROL_MIN_NRMSE,
    )


def sample_labeled_ids(trial: Trial, row_count: int) -> Data:
    ids = trial.rng.permutation(row_count) % 50
    return {"id": ids, "y": ids % 5}


def fit_classifier(trial: Trial, field: rf.Cluster) -> rf.Model:
    return trial.fit(rf.Model.xs(id=field, y=rf.Category(mask=True)), partial(sample_labeled_ids, trial), 1000)


@register_proof("P020", "Count 5 labels among 50 ids", "5 clusters; perplexity 5.08", seed_count=3)
def recover_label_count(trial: Trial) -> Checks:
    model = fit_classifier(trial, declare_cluster((3, 15), 0.5))
    usage = np.array([fraction for fraction in rf.Cluster.status(model, "id")["usage"] if fraction])
    yield in_range("cluster count", count_committed_clusters(model), 4, 7)
    yield in_range("usage perplexity", np.exp(-usage @ np.log(usage)), 3.5, 6.5)
    yield at_least("ARI", compute_adjusted_rand_index(model, 5), 0.70)


@register_proof("P019", "Clusters stay fixed without reconstruction", "stays at 3", seed_count=3)
def keep_initial_clusters(trial: Trial) -> Checks:
    model = fit_classifier(trial, rf.Cluster(bounds=(3, 15)))
    usage = np.array(rf.Cluster.status(model, "id")["usage"])
    yield in_range("cluster count", count_committed_clusters(model), 3, 3)
    yield at_most("max change in usage", np.abs(usage - (np.arange(15) < 3) / 3).max(), FLOAT32_TOLERANCE)
    yield at_least("accuracy", score_accuracy(model, sample_labeled_ids(trial, TEST_ROWS)), 0.95)


def sample_levels(trial: Trial, row_count: int, known_fraction: float = 1.0) -> Data:
    labels = trial.rng.integers(8, size=row_count)
    return {
        "x": labels + 0.2 * trial.sample_uniform(row_count),
        "y": labels + 8 * (np.arange(row_count) >= known_fraction * row_count),
    }


@register_proof("P065", "Cluster target with unseen labels", "accuracy 1.0", seed_count=3)
def measure_label_coverage(trial: Trial) -> Checks:
    model = trial.fit(rf.Model.xs(x=rf.Number, y=rf.Cluster(bounds=8, mask=True)), partial(sample_levels, trial), 8192)

    def compute_metrics(data: Data, batch_size: int) -> Callable[[str], float]:
        metrics = model.validate(to_arrow_table(data), batch_size=batch_size, verbose=False)[0]
        return lambda name: metrics[f".y/validate.{name}"]

    tests = {fraction: sample_levels(trial, 1024, fraction) for fraction in (0.0, 0.25, 0.5, 1.0)}
    results = {fraction: compute_metrics(data, 1024) for fraction, data in tests.items()}
    rebatched = compute_metrics(tests[0.5], 100)
    yield at_least(
        "accuracy, known labels", min(results[fraction]("accuracy.content") for fraction in tests if fraction), 0.99
    )
    yield at_most("coverage error", max(abs(results[fraction]("coverage.content") - fraction) for fraction in tests), 0)
    yield at_most(
        "change from batch size", abs(rebatched("nll.content") - results[0.5]("nll.content")), FLOAT32_TOLERANCE
    )
    yield at_most("x shuffled", score_accuracy(model, trial.shuffle_field(tests[1.0], "x")), 0.2)
