"""The listwise objective: a softmax over the items of each list, and its ranking metrics."""

import numpy as np
import torch
from torch import Tensor

# N: items, ordered by list. Outputs [N, 2] hold each item's score and the index of its list.


def get_list_index(output: Tensor) -> Tensor:
    """Number the lists [N] consecutively from 0, so that buffers of size N can hold one value per list."""
    lists = output[:, -1]
    return (lists != torch.cat([lists[:1], lists[:-1]])).cumsum(0)


def sum_by_list(values: Tensor, list_index: Tensor) -> Tensor:
    """Return, for each item, the sum [N] of `values` over its list."""
    return torch.zeros_like(values).index_add(0, list_index, values).index_select(0, list_index)


def compute_log_probabilities(output: Tensor) -> Tensor:
    """Return the log-softmax [N] of the scores within each list."""
    scores, list_index = output[:, 0].float(), get_list_index(output)
    maxima = torch.full_like(scores, -torch.inf).scatter_reduce(0, list_index, scores.detach(), "amax")
    shifted = scores - maxima.index_select(0, list_index)
    return shifted - sum_by_list(shifted.exp(), list_index).log()


def compute_listwise_loss(output: Tensor, relevance: Tensor) -> Tensor:
    """Return losses [N] whose mean is the mean cross-entropy of the lists that have a relevant item."""
    targets = relevance / sum_by_list(relevance, get_list_index(output)).clamp(min=1)
    return compute_log_probabilities(output) * targets * (-len(targets) / targets.sum().clamp(min=1))


def compute_ranking_scores(output: Tensor, relevance: Tensor, top_k_sizes: tuple[int, ...]) -> dict[str, Tensor]:
    """Return MAP@k, NDCG@k and recall@k [N] at the first item of each list with a relevant item, and NaN elsewhere."""
    list_index, item_count = get_list_index(output).numpy(), len(output)
    # Ties are broken at random, so that the order of a list cannot improve its metrics.
    tie_breakers = np.random.default_rng(0).random(item_count)
    is_relevant = relevance.numpy()[np.lexsort((tie_breakers, -output[:, 0].numpy(), list_index))] > 0
    starts = list_index.searchsorted(list_index)
    ranks = np.arange(1, item_count + 1) - starts
    hits = is_relevant.cumsum()
    precisions = (hits - (hits - is_relevant)[starts]) / ranks
    relevant_counts, discounts = np.bincount(list_index, is_relevant), 1 / np.log2(ranks + 1)
    is_scored = relevant_counts > 0
    scores = {}
    for k in top_k_sizes:
        is_hit, ideal_counts = is_relevant & (ranks <= k), np.minimum(relevant_counts, k)
        ratios = {
            "map": (is_hit * precisions, ideal_counts),
            "ndcg": (is_hit * discounts, np.bincount(list_index, discounts * (ranks <= ideal_counts[list_index]))),
            "recall": (is_hit, relevant_counts),
        }
        for name, (gains, ideal) in ratios.items():
            values = np.full(item_count, np.nan)
            values[np.unique(starts)[is_scored]] = np.bincount(list_index, gains)[is_scored] / ideal[is_scored]
            scores[f"{name}@{k}.content"] = torch.from_numpy(values)
    return scores
