"""Choosing the features that a pipeline keeps, and computing them.

F: features. Q: queries.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from relflow.pipeline.featurization.candidates import CandidateBuilder
from relflow.pipeline.featurization.engine import FeatureEngine, Queries
from relflow.pipeline.featurization.features import Feature, Window
from relflow.pipeline.featurization.paths import Anchor
from relflow.pipeline.labels import TaskRows
from relflow.pipeline.progress import FitRun
from relflow.pipeline.target import TargetEncoding
from relflow.pipeline.trees import screen_features

MAX_FEATURES = 128
# The largest Kolmogorov-Smirnov distance between a feature on training rows and on validation rows.
MAX_DRIFT, DRIFT_ROWS = 0.5, 1000
SCREENING_ROWS, PATH_SEARCH_ROWS = 20_000, 4000
# A rare class is screened against at most this many times as many other rows.
MAX_CLASS_RATIO = 6
LABEL_STATISTICS = ("earlier_label", "mean_label")
EARLIER_LABEL_COUNT = 6


@dataclass
class FeatureSet:
    """Features, best first, with their `gains` in screening."""

    features: list[Feature]
    gains: list[float]

    @cached_property
    def engine(self) -> FeatureEngine:
        return FeatureEngine(self.features)

    @cached_property
    def label_indices(self) -> list[int]:
        return [index for index, feature in enumerate(self.features) if feature.statistic in LABEL_STATISTICS]

    def compute_matrix(self, rows: TaskRows, queries: Queries, target: TargetEncoding) -> np.ndarray:
        """Return the features [F, Q]."""
        matrix = self.engine.compute_matrix(rows.store, queries)
        if self.label_indices and len(queries):
            count = max(self.features[index].window.rows for index in self.label_indices)
            earlier = rows.compute_earlier_labels(queries, count)
            if target.classes is None:
                labels = earlier.cast(pl.Float32).to_numpy().reshape(count, -1)
            else:
                labels = target.encode(earlier).reshape(count, -1)
            is_known = np.isfinite(labels) if target.classes is None else labels >= 0
            labels = np.where(is_known, labels, 0)
            for index in self.label_indices:
                lag = self.features[index].window.rows
                span = slice(lag - 1 if self.features[index].statistic == "earlier_label" else 0, lag)
                matrix[index] = labels[span].sum(0) / np.where(is_known[span].any(0), is_known[span].sum(0), np.nan)
        return matrix


def sample_screening_rows(
    labels: np.ndarray, target: TargetEncoding, limit: int, rng: np.random.Generator
) -> np.ndarray:
    order = rng.permutation(len(labels))
    if target.is_binary and len(labels) > limit:
        is_rare = labels[order] == (labels.mean() < 0.5)
        rare = order[is_rare][: limit // 2]
        order = np.concatenate([rare, order[~is_rare][: max(MAX_CLASS_RATIO * len(rare), limit // 4)]])
    return np.sort(order[:limit])


def measure_drift(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    """Return for each feature [F] the Kolmogorov-Smirnov distance between two samples, on a coarse grid."""
    earlier, later = np.sort(earlier, axis=1), np.sort(later, axis=1)
    points = np.concatenate([earlier[:, :: max(earlier.shape[1] // 8, 1)], later[:, :: max(later.shape[1] // 8, 1)]], 1)
    return np.array(
        [
            np.abs(old.searchsorted(at, "right") / len(old) - new.searchsorted(at, "right") / len(new)).max()
            for old, new, at in zip(earlier, later, points, strict=True)
        ]
    )


def select_features(
    rows: TaskRows, queries: Queries, later_queries: Queries, labels: np.ndarray, target: TargetEncoding, run: FitRun
) -> FeatureSet:
    """Propose features along all paths, and keep those that a quick tree model gains most from."""
    rng, period = np.random.default_rng(run.seed), rows.axis.measure_duration(rows.task.horizon)
    path_sample = queries.take(rng.permutation(len(queries))[:PATH_SEARCH_ROWS])
    builder = CandidateBuilder(rows.store, rows.entities, path_sample, period)
    candidates = builder.build_features()
    if rows.has_stable_label:
        entity = Anchor(*next(iter(rows.entities.items())))
        candidates += [Feature(entity, "earlier_label", window=Window(rows=lag)) for lag in (1, 2, 3)]
        if target.output_count == 1:
            candidates += [Feature(entity, "mean_label", window=Window(rows=lag)) for lag in (3, EARLIER_LABEL_COUNT)]
    # Screening takes about a second for each 4,000 rows.
    sample = sample_screening_rows(labels, target, int(np.clip(run.time_limit * 600, 500, SCREENING_ROWS)), rng)
    run.print_progress(f"Screening {len(candidates):,} features on {len(sample):,} rows")
    later = later_queries.take(rng.permutation(len(later_queries))[:DRIFT_ROWS])
    screened, drift_sample = Queries.concat([queries.take(sample), later]), rng.permutation(len(sample))[:DRIFT_ROWS]

    def compute_stationary(features: list[Feature]) -> tuple[list[Feature], np.ndarray]:
        """Drop the features that mostly tell the date, such as a total that only grows. Return the rest, computed."""
        matrix = FeatureSet(features, []).compute_matrix(rows, screened, target)
        drift = (
            measure_drift(matrix[:, drift_sample], matrix[:, len(sample) :])
            if len(later) > 50
            else np.zeros(len(matrix))
        )
        kept = np.flatnonzero(
            (drift <= max(MAX_DRIFT, drift.min(initial=1))) | [feature.path is None for feature in features]
        )
        return [features[index] for index in kept], matrix[kept, : len(sample)]

    def compute_gains(features: list[Feature], matrix: np.ndarray, share: float) -> np.ndarray:
        is_categorical = [feature.is_categorical for feature in features]
        return screen_features(matrix, labels[sample], is_categorical, target, run.seed, run.get_deadline(share))

    features, matrix = compute_stationary(candidates)
    gains = compute_gains(features, matrix, 0.15)
    feature_gains = dict(zip(features, gains, strict=True))
    if refinements := builder.refine_features(
        candidates, np.array([feature_gains.get(feature, 0) for feature in candidates])
    ):
        best = np.argsort(-gains, kind="stable")[: 2 * MAX_FEATURES]
        added, added_matrix = compute_stationary(refinements)
        features, matrix = [features[index] for index in best] + added, np.concatenate([matrix[best], added_matrix])
        gains = compute_gains(features, matrix, 0.1)
    order = np.argsort(-gains, kind="stable")[: np.clip(np.count_nonzero(gains), 1, MAX_FEATURES)]
    return FeatureSet([features[index] for index in order], gains[order].tolist())
