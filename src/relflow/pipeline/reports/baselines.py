"""The baselines of a pipeline's reports, which a fit learns from its training rows: a constant and one feature.

Q: rows. K: outputs. B: bins of a feature.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from relflow.pipeline.ensemble import Ensemble
from relflow.pipeline.labels import TaskRows
from relflow.pipeline.selection import FeatureSet
from relflow.pipeline.target import TargetEncoding

SAMPLE_ROWS, CANDIDATE_FEATURES = 10_000, 32
MAX_BINS, MIN_BIN_ROWS = 32, 20
# Each bin also holds this many rows of the constant.
PRIOR_ROWS = 2


@dataclass
class Baselines:
    """The mean label [K] and the median, and the best feature's prediction [B, K] for each bin between its `edges`."""

    mean: list[float]
    median: float
    feature_index: int
    edges: list[float]
    bin_outputs: list[list[float]]

    def predict_constant(self, row_count: int) -> np.ndarray:
        return np.tile(self.mean, (row_count, 1))

    def predict_from_feature(self, values: np.ndarray) -> np.ndarray:
        return np.array(self.bin_outputs).take(find_bins(values, self.edges), axis=0)


def find_bins(values: np.ndarray, edges: list[float]) -> np.ndarray:
    """Return each value's bin [Q]. The last bin is that of NaN."""
    return np.where(np.isnan(values), len(edges) + 1, np.searchsorted(edges, values))


def sum_outputs(target: TargetEncoding, labels: np.ndarray, bins: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the sum [B, K] of the outputs that would predict `labels` exactly."""
    if target.output_count == 1:
        return np.bincount(bins, labels, bin_count)[:, None]
    cell_count = bin_count * target.output_count
    return np.bincount(bins * target.output_count + labels, minlength=cell_count).reshape(bin_count, -1)


def fit_bins(
    target: TargetEncoding, labels: np.ndarray, values: np.ndarray, mean: np.ndarray, median: float
) -> tuple[list[float], list[list[float]]]:
    present, bin_limit = values[~np.isnan(values)], int(np.clip(len(labels) // MIN_BIN_ROWS, 2, MAX_BINS))
    levels = np.arange(1, bin_limit) / bin_limit
    edges = np.unique(np.quantile(present, levels, method="inverted_cdf")).tolist() if len(present) else []
    bins, bin_count = find_bins(values, edges), len(edges) + 2
    if target.metric == "mae":
        return edges, [[float(np.median(np.append(labels[bins == index], median)))] for index in range(bin_count)]
    totals = sum_outputs(target, labels, bins, bin_count) + PRIOR_ROWS * mean
    return edges, (totals / (np.bincount(bins, minlength=bin_count)[:, None] + PRIOR_ROWS)).tolist()


def fit_baselines(ensemble: Ensemble, rows: TaskRows, train: pl.DataFrame, validation: pl.DataFrame) -> Baselines:
    """Fit on `train`, and choose among the ensemble's strongest features on `validation`."""
    target, rng = ensemble.target, np.random.default_rng(0)
    labels = target.encode(train[target.name])
    mean, median = sum_outputs(target, labels, np.zeros(len(labels), int), 1)[0] / len(labels), float(np.median(labels))
    feature_set = FeatureSet(ensemble.feature_set.features[:CANDIDATE_FEATURES], [])
    frames = [frame[rng.permutation(len(frame))[:SAMPLE_ROWS]] for frame in (train, validation) if len(frame)]
    samples = [
        (feature_set.compute_matrix(rows, rows.to_queries(frame), target), target.encode(frame[target.name]))
        for frame in frames
    ]
    (train_matrix, train_labels), (validation_matrix, validation_labels) = samples[0], samples[-1]
    candidates = [
        Baselines(mean.tolist(), median, index, *fit_bins(target, train_labels, values, mean, median))
        for index, values in enumerate(train_matrix)
    ]

    def compute_loss(candidate: Baselines) -> float:
        outputs = candidate.predict_from_feature(validation_matrix[candidate.feature_index])
        return float(target.compute_losses(validation_labels, outputs).mean())

    return min(candidates, key=compute_loss)
