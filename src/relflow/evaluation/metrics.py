"""The metrics of a report, for each kind of target. They take a weight for each value, so that resampling is cheap.

N: scored values.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from relflow.datatypes.metrics import (
    compute_dense_ranks,
    compute_roc_area,
    compute_roc_counts,
    compute_threshold_metrics,
    compute_weighted_mean,
)
from relflow.evaluation.scoring import Scores

CALIBRATION_BINS = 10
REPORTED_THRESHOLDS = (0.01, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9)
ROC_POINTS = 200
DEFAULT_TOP_K_SIZES = (3, 5)

type Row = dict[str, str | float]


class Metrics:
    """The weighted mean of each of `scores` [N]. The score `rmse` holds squared errors."""

    def __init__(self, scores: Scores) -> None:
        self.scores = scores

    def compute_metrics(self, weights: np.ndarray) -> dict[str, float]:
        means = {name: compute_weighted_mean(values, weights) for name, values in self.scores.items()}
        return {name: mean**0.5 if name == "rmse" else mean for name, mean in means.items()}

    def build_details(self) -> dict[str, list[Row]]:
        """Return the rows of the report's further tables, by table name."""
        return {}


class BinaryMetrics(Metrics):
    """Reads the scores `probability`, `truth` (0 or 1) and `log_loss`."""

    def __init__(self, scores: Scores, thresholds: Sequence[float] = ()) -> None:
        super().__init__(scores)
        self.probabilities, self.labels, self.thresholds = scores["probability"], scores["truth"], thresholds
        self.ranks = compute_dense_ranks(self.probabilities)
        edges = np.quantile(self.probabilities, np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1])
        self.bins = edges.searchsorted(self.probabilities)

    def compute_metrics(self, weights: np.ndarray) -> dict[str, float]:
        true_positives, false_positives = compute_roc_counts(self.labels, self.ranks, weights)
        precisions = true_positives[1:] / np.maximum(true_positives + false_positives, 1)[1:]
        errors = self.probabilities - self.labels
        return {
            "auc": compute_roc_area(true_positives, false_positives),
            "average_precision": np.diff(true_positives) @ precisions / true_positives[-1],
            "log_loss": compute_weighted_mean(self.scores["log_loss"], weights),
            "brier": compute_weighted_mean(errors**2, weights),
            "calibration_error": np.abs(np.bincount(self.bins, weights * errors)).sum() / weights.sum(),
        }

    def count_positives(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the true and the false positives, from 0, as the threshold falls past each distinct probability."""
        return compute_roc_counts(self.labels, self.ranks, np.ones(len(self.labels)))

    def build_details(self) -> dict[str, list[Row]]:
        recalls, false_positive_rates = (counts / counts[-1] for counts in self.count_positives())
        points = np.unique(np.linspace(0, len(recalls) - 1, ROC_POINTS).round().astype(int))
        probabilities, labels, weights = self.probabilities, self.labels, np.ones(len(self.labels))
        return {
            "thresholds": [
                {"threshold": threshold, "flagged": (probabilities >= threshold).mean()}
                | compute_threshold_metrics(labels, probabilities, weights, threshold)
                for threshold in np.union1d(REPORTED_THRESHOLDS, self.thresholds).tolist()
            ],
            "calibration": [
                {"predicted": probabilities[mask].mean(), "observed": labels[mask].mean(), "count": mask.sum()}
                for mask in (self.bins == index for index in np.unique(self.bins))
            ],
            "roc": [{"false_positive_rate": false_positive_rates[i], "recall": recalls[i]} for i in points],
        }


class ClassMetrics(Metrics):
    """Reads the label ids `truth` and `predicted`, `log_loss` and `top_<k>`, which are NaN for an unseen label."""

    def __init__(self, scores: Scores, get_label_names: Callable[[np.ndarray], pa.Array]) -> None:
        self.label_ids, self.get_label_names = np.stack([scores["truth"], scores["predicted"]]), get_label_names
        flags = {"accuracy": scores["truth"] == scores["predicted"]}
        flags |= {name: values == 1 for name, values in scores.items() if name.startswith("top_")}
        super().__init__(flags | {"coverage": ~np.isnan(scores["truth"]), "log_loss": scores["log_loss"]})

    def build_details(self) -> dict[str, list[Row]]:
        known_ids = self.label_ids[:, self.scores["coverage"]].astype(np.int64)
        pairs, counts = np.unique(known_ids, axis=1, return_counts=True)
        truth, predicted = (self.get_label_names(ids).to_pylist() for ids in pairs)
        order = (-counts).argsort(kind="stable")
        return {"confusions": [{"truth": truth[i], "predicted": predicted[i], "count": counts[i]} for i in order]}
