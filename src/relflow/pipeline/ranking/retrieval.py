"""Retrieving candidate items for queries that share a snapshot, from several sources whose ranks are fused.

Q: queries. M: active items. D: vector width. P: pairs of a query and an item.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from relflow.pipeline.ranking.collaborative import VECTOR_SCALE, Snapshot, build_matrix, normalize_rows
from relflow.pipeline.ranking.interactions import ITEM_BITS, ITEM_MASK, encode_pairs, find_codes
from relflow.pipeline.ranking.pair_history import PairHistory
from relflow.pipeline.ranking.pairs import SEARCH_CELLS, Pairs, RankedPairs, rank_pairs, select_top

NEWEST_ITEM_COUNT = 500
# The best items of each source are always candidates, even if the source found no relevant item in training.
RESERVED_RANKS = 1


class Retriever:
    """Scores items for some queries. `histories` starts with that of the task's events. `item_counts` [Q] exist."""

    def __init__(
        self, snapshot: Snapshot, histories: Mapping[str, PairHistory], item_counts: np.ndarray, exclude_seen: bool
    ) -> None:
        self.snapshot, self.histories, self.item_counts = snapshot, histories, item_counts
        self.history = history = next(iter(histories.values()))
        self.exclude_seen, query_count = exclude_seen, len(item_counts)
        shape = query_count, len(snapshot.active_items)
        long_term, recent = (
            build_matrix(weights, history.queries, snapshot.columns[history.items], shape)
            for weights in (history.long_term_weights, history.recent_weights)
        )
        self.item_scores = {  # [Q, M]
            "co-occurrence": long_term @ snapshot.autoencoder,
            "recent co-occurrence": recent @ snapshot.autoencoder,
            "transition": recent @ snapshot.transitions,
        }
        self.vectors, self.recent_vectors = map(
            self.embed_profiles, (history.long_term_weights, history.recent_weights)
        )

    def embed_profiles(self, weights: np.ndarray) -> np.ndarray:
        """Return the entities' vectors [Q, D], given the `weights` of their past items."""
        shape = len(self.item_counts), self.snapshot.item_count
        profiles = build_matrix(weights, self.history.queries, self.history.items, shape)
        return np.asarray(np.rint(normalize_rows(profiles @ self.snapshot.unit_vectors) * VECTOR_SCALE))

    def select_unseen(self, scores: np.ndarray, limit: int) -> RankedPairs:
        """Return the best active items by `scores` [Q, M] that each entity has not had."""
        scores, columns = scores.copy(), self.snapshot.columns[self.history.items]
        scores[self.history.queries[columns >= 0], columns[columns >= 0]] = 0
        return select_top(scores, self.snapshot.active_items, limit)

    def select_popular(self, limit: int, exclude_seen: bool) -> RankedPairs:
        history = self.history
        seen_count = np.bincount(history.queries).max(initial=0) if exclude_seen else 0
        items = self.snapshot.popular_items[: limit + seen_count]
        is_allowed = items < self.item_counts[:, None]
        if exclude_seen:
            columns = np.full(self.snapshot.item_count, -1)
            columns[items] = np.arange(len(items))
            columns = columns[history.items]
            is_allowed[history.queries[columns >= 0], columns[columns >= 0]] = False
        ranks = is_allowed.cumsum(1, dtype=np.int32) - 1
        queries, columns = np.nonzero(is_allowed & (ranks < limit))
        return RankedPairs(queries, items[columns], ranks[queries, columns], self.snapshot.popularity[items[columns]])

    def search_vectors(self, item_vectors: np.ndarray, starts: np.ndarray, limit: int) -> RankedPairs:
        """Return the unseen existing items from the indices `starts` [Q] on with the highest inner products."""
        history, parts = self.history, []
        step = max(SEARCH_CELLS // max(int(self.item_counts.max() - starts.min()), 1), 1)
        for first in range(0, len(starts), step):
            block = slice(first, first + step)
            start, stop = starts[block].min(), self.item_counts[block].max()
            items, scores = np.arange(start, stop), self.vectors[block] @ item_vectors[start:stop].T
            if np.ptp(self.item_counts[block]):
                scores *= (items >= starts[block, None]) & (items < self.item_counts[block, None])
            seen = np.arange(*history.queries.searchsorted([first, first + step]))
            seen = seen[history.items[seen] >= start]
            scores[history.queries[seen] - first, history.items[seen] - start] = 0
            parts.append(select_top(scores, items, limit))
            parts[-1].queries += first
        return RankedPairs.concat(parts)

    def iter_sources(self, limit: int) -> Iterator[tuple[str, RankedPairs]]:
        """Yield the `limit` best items of each source. Only repeats and popular items include items seen before."""
        yield "popularity", self.select_popular(limit, self.exclude_seen)
        for name, history in self.histories.items():
            is_kept = find_codes(self.history.codes, history.codes) < 0 if self.exclude_seen else slice(None)
            pairs = history.queries[is_kept], history.items[is_kept], history.repeat_scores[is_kept]
            yield f"history in {name}", rank_pairs(*pairs, limit)
        for name, scores in self.item_scores.items():
            yield name, self.select_unseen(scores, limit)
        yield "inner product", self.search_vectors(self.snapshot.vectors, np.zeros_like(self.item_counts), limit)
        newest = np.maximum(self.item_counts - NEWEST_ITEM_COUNT, 0)
        yield "newest items", self.search_vectors(self.snapshot.unit_vectors, newest, limit)


def estimate_hit_rates(ranks: np.ndarray, is_relevant: np.ndarray, limit: int) -> list[float]:
    """Return a source's share of relevant items at each rank below `limit`, smoothed over similar ranks."""
    log_ranks = np.log(np.arange(limit) + 1.5)
    kernel = np.exp(-4 * np.square(log_ranks[:, None] - log_ranks))
    hits, trials = kernel @ np.bincount(ranks, is_relevant, limit), kernel @ np.bincount(ranks, minlength=limit)
    rates: list[float] = np.minimum.accumulate((hits + 0.1 / (np.arange(limit) + 1)) / (trials + 100)).tolist()
    return rates


def fuse_sources(sources: Mapping[str, RankedPairs], hit_rates: Mapping[str, Sequence[float]], limit: int) -> Pairs:
    """Return the `limit` pairs of each query with the highest summed hit rates, in order of item."""
    proposed = RankedPairs.concat(list(sources.values()))
    codes, pairs = np.unique(encode_pairs(proposed.queries, proposed.items), return_inverse=True)
    rates = np.bincount(pairs, np.concatenate([np.take(hit_rates[name], part.ranks) for name, part in sources.items()]))
    rates[pairs[proposed.ranks < RESERVED_RANKS]] += len(sources)
    codes = np.sort(rank_pairs(codes >> ITEM_BITS, codes, rates, limit).items)
    return Pairs(codes >> ITEM_BITS, codes & ITEM_MASK)
