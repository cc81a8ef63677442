"""Pairs of a query and an item, and selecting the best of each query.

Q: queries. P: pairs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from relflow.datatypes.metrics import compute_ranking_metrics
from relflow.pipeline.ranking.interactions import ItemLists

# Scores against the whole catalogue are computed this many at a time.
SEARCH_CELLS = 1 << 23


@dataclass
class Pairs:
    """The query and the item [P] of each pair, sorted by query."""

    queries: np.ndarray
    items: np.ndarray


@dataclass
class RankedPairs(Pairs):
    """Pairs [P] sorted by query and then by rank, which starts at 0."""

    ranks: np.ndarray
    scores: np.ndarray

    @classmethod
    def concat(cls, parts: Sequence[RankedPairs]) -> RankedPairs:
        return cls(*(np.concatenate(arrays) for arrays in zip(*(vars(part).values() for part in parts), strict=True)))

    def compute_metrics(self, labels: ItemLists, top_k: int) -> dict[str, np.ndarray]:
        """Return `map`, `ndcg` and `recall` [Q] of lists of at most `top_k` items, with NaN for an empty label."""
        is_hit = np.zeros((len(labels.lengths), top_k), bool)
        is_hit[self.queries, self.ranks] = labels.contains(self.queries, self.items)
        return compute_ranking_metrics(is_hit, labels.lengths, top_k)

    def sort_by_query(self) -> RankedPairs:
        order = self.queries.argsort(kind="stable")
        return RankedPairs(*(values[order] for values in vars(self).values()))


def rank_pairs(queries: np.ndarray, items: np.ndarray, scores: np.ndarray, limit: int) -> RankedPairs:
    """Keep the `limit` pairs with the highest scores in each query. `queries` ascend, and ties keep their order."""
    # Flipping the magnitude of negative floats makes their bit patterns sort as the numbers do.
    bits = (-scores).astype(np.float32).view(np.int32)
    order = ((queries.astype(np.int64) << 32) + (bits ^ (bits >> 31 & 0x7FFFFFFF))).argsort(kind="stable")
    counts = np.bincount(queries)
    ranks = np.arange(len(queries)) - (counts.cumsum() - counts)[queries]
    order = order[ranks < limit]
    return RankedPairs(queries[order], items[order], ranks[ranks < limit], scores[order])


def select_top(scores: np.ndarray, items: np.ndarray, limit: int) -> RankedPairs:
    """Return the `limit` highest positive `scores` [Q, len(items)] of each row."""
    (query_count, width), threshold = scores.shape, np.float32(1e-30)
    if width > limit:
        # The `limit`-th highest maximum of any blocks is a lower bound that few scores pass.
        block_count = min(width, 8 * limit)
        maxima = scores[:, : width - width % block_count].reshape(query_count, -1, block_count).max(1)
        threshold = np.maximum(np.partition(maxima, -limit)[:, -limit, None], threshold)
    queries, columns = np.divmod(np.flatnonzero(scores >= threshold), max(width, 1))
    return rank_pairs(queries, items[columns], scores[queries, columns], limit)
