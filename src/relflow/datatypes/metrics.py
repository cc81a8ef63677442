"""Weighted metric functions, shared by training logs and evaluation reports. An undefined metric is NaN."""

import numpy as np
from torch import Tensor

# N: values. V: classes.


def compute_weighted_mean(values: np.ndarray, weights: np.ndarray) -> float:
    """Return the weighted mean of the `values` that are not NaN."""
    is_defined = ~np.isnan(values)
    return compute_weighted_ratio(values[is_defined], 1.0, weights[is_defined])


def compute_weighted_ratio(numerators: np.ndarray, denominators: np.ndarray | float, weights: np.ndarray) -> float:
    """Return the weighted sum of `numerators` divided by the weighted sum of `denominators`."""
    total = (denominators * weights).sum(dtype=np.float64)
    return float((numerators * weights).sum(dtype=np.float64) / total) if total > 0 else float("nan")


def compute_dense_ranks(scores: np.ndarray) -> np.ndarray:
    """Return each score's index [N] among the distinct scores, highest first. Resamples can share the result."""
    return np.unique(-scores, return_inverse=True)[1]


def compute_roc_counts(labels: np.ndarray, ranks: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return cumulative weights of true and false positives, from 0, as the threshold falls past each of `ranks`."""
    return np.bincount(ranks + 1, weights * labels).cumsum(), np.bincount(ranks + 1, weights * (labels == 0)).cumsum()


def compute_roc_area(true_positives: np.ndarray, false_positives: np.ndarray) -> float:
    """Return the area under the ROC curve, given the result of `compute_roc_counts`."""
    pair_weight = true_positives[-1] * false_positives[-1] if len(true_positives) else 0
    return float(np.trapezoid(true_positives, false_positives) / pair_weight) if pair_weight else float("nan")


def compute_auc(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> float:
    """Return the probability that a positive outscores a negative, with a tie counted as one half."""
    return compute_roc_area(*compute_roc_counts(labels, compute_dense_ranks(scores), weights))


def compute_threshold_metrics(
    labels: np.ndarray, probabilities: np.ndarray, weights: np.ndarray, threshold: float
) -> dict[str, float]:
    """Return the accuracy, precision, recall and specificity of the decision `probabilities >= threshold`."""
    predicted, actual = probabilities >= threshold, labels > 0
    subsets = {"accuracy": True, "precision": predicted, "recall": actual, "specificity": ~actual}
    is_correct = predicted == actual
    return {name: compute_weighted_ratio(is_correct, 1.0, weights * subset) for name, subset in subsets.items()}


def compute_top_k_hits(logits: Tensor, label_ids: Tensor, k: int) -> Tensor:
    """Return whether each of `label_ids` [N] is among the `k` largest `logits` [N, V]."""
    return (logits.topk(min(k, logits.shape[1])).indices == label_ids[:, None]).any(1)


def compute_ranking_metrics(is_hit: np.ndarray, relevant_counts: np.ndarray, k: int) -> dict[str, np.ndarray]:
    """Return `map`, `ndcg` and `recall` at `k` [N], from whether each ranked item [N, any] is relevant, best first.

    Average precision divides by `min(k, relevant_counts)`. A row with no relevant item is NaN.
    """
    is_hit = is_hit[:, :k]
    ranks = np.arange(1, is_hit.shape[1] + 1)
    ideal_counts = np.minimum(relevant_counts, k).astype(np.int64)
    ideal_ranks = np.arange(1, ideal_counts.max(initial=0) + 1)
    ideal_discounts = 1 / np.log2(ideal_ranks + 1)
    ideal_gains = np.append(np.nan, ideal_discounts.cumsum())
    relevant_counts = np.where(relevant_counts > 0, relevant_counts, np.nan)
    return {
        "map": (is_hit * is_hit.cumsum(1) / ranks).sum(1) / np.minimum(relevant_counts, k),
        "ndcg": (is_hit / np.log2(ranks + 1)).sum(1) / ideal_gains[ideal_counts],
        "recall": is_hit.sum(1) / relevant_counts,
    }
