"""Statistics of all entities' events before one time: popularity, item-to-item models and item vectors.

I: items of the catalogue. E: entities. M: the most active items, which the item-to-item models cover. D: vector width.
"""

from collections.abc import Sequence

import numpy as np
lazy import scipy.linalg
lazy import scipy.sparse

from relflow.pipeline.ranking.interactions import Events, Interactions
from relflow.pipeline.ranking.pair_history import PairHistory, compute_decay
from relflow.pipeline.ranking.pairs import SEARCH_CELLS, rank_pairs, select_top

MAX_EVENTS = 3_000_000
MAX_ACTIVE_ITEMS = 2000
# The ridge penalty of an item in the autoencoder is this constant plus this share of its number of entities.
RIDGE_CONSTANT, RIDGE_SHARE = 300, 0.5
TRANSITION_LAGS = 6
VECTOR_WIDTH, POWER_ITERATIONS = 48, 3
# An item with this many entities takes half of its vector from its attributes.
PRIOR_ENTITY_COUNT = 3
# Vectors are integers up to this norm, so that their float32 inner products are exact in a batch of any size.
VECTOR_SCALE = 2000
# A dense matrix product does this many multiplications in the time that a sparse one does one.
DENSE_SPEEDUP = 200
GRAM_BLOCK_ROWS = 4096
PROXY_NEIGHBORS = 5


def build_matrix(
    values: np.ndarray, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]
) -> scipy.sparse.csr_array:
    """Return a sparse float32 matrix of the nonzero `values` whose column is not -1. Duplicate cells are summed."""
    is_kept = (columns >= 0) & (values != 0)
    return scipy.sparse.csr_array((values[is_kept].astype(np.float32), (rows[is_kept], columns[is_kept])), shape)


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / (np.sqrt(np.square(vectors).sum(1, keepdims=True)) + np.float32(1e-12)))


def fit_autoencoder(incidence: scipy.sparse.csr_array) -> np.ndarray:
    """Return the weights [M, M] of EASE (Steck, 2019), which regresses each item on all the others."""
    entity_count, item_count = incidence.shape
    if not item_count:
        return np.zeros((0, 0), np.float32)
    if DENSE_SPEEDUP * np.square(np.diff(incidence.indptr), dtype=float).sum() < entity_count * item_count**2:
        gram = (incidence.T @ incidence).toarray()
    else:
        starts = range(0, entity_count, GRAM_BLOCK_ROWS)
        gram = sum(
            block.T @ block for block in (incidence[start : start + GRAM_BLOCK_ROWS].toarray() for start in starts)
        )
    np.fill_diagonal(gram, gram.diagonal() * (1 + RIDGE_SHARE) + RIDGE_CONSTANT)
    precision = scipy.linalg.inv(gram, overwrite_a=True, check_finite=False, assume_a="pos")
    weights = np.ascontiguousarray(precision / -precision.diagonal())
    np.fill_diagonal(weights, 0)
    return weights


def fit_transitions(entities: np.ndarray, columns: np.ndarray, item_count: int) -> np.ndarray:
    """Return how often [M, M] one item shortly follows another, normalized by the frequencies of both."""
    entities, columns = entities[columns >= 0], columns[columns >= 0].astype(np.int64)
    counts = np.zeros((item_count, item_count), np.float32)
    for lag in range(1, TRANSITION_LAGS + 1):
        cells = (columns[:-lag] * item_count + columns[lag:])[entities[:-lag] == entities[lag:]]
        np.add.at(counts.reshape(-1), cells, np.float32(lag**-0.5))
    np.fill_diagonal(counts, 0)
    counts *= (counts.sum(1, keepdims=True) + 10) ** -0.75
    counts *= (counts.sum(0) + 1) ** -0.1
    return counts


def factorize_matrix(matrix: scipy.sparse.csr_array, mean_direction: np.ndarray) -> np.ndarray:
    """Return a unit vector [I, D] for each column of `matrix` [E, I], with its leading singular directions first.

    `mean_direction` [E] is projected out, because it only measures popularity.
    """
    vectors = np.zeros((matrix.shape[1], VECTOR_WIDTH), np.float32)
    if matrix.nnz:
        mean = normalize_rows(mean_direction[None].astype(np.float32))
        basis = np.random.default_rng(0).standard_normal((matrix.shape[0], VECTOR_WIDTH), np.float32)
        product = matrix @ (matrix.T @ basis)
        for _ in range(POWER_ITERATIONS):
            basis = scipy.linalg.qr(product - mean.T * (mean @ product), mode="economic", check_finite=False)[0]
            basis -= mean.T * (mean @ basis)
            product = matrix @ (matrix.T @ basis)
        rotation = np.linalg.eigh(basis.T @ product).eigenvectors[:, ::-1]
        vectors[:, : basis.shape[1]] = matrix.T @ (basis @ rotation)
    return normalize_rows(vectors)


def impute_vectors(vectors: np.ndarray, entity_counts: np.ndarray, groups: Sequence[np.ndarray]) -> np.ndarray:
    """Shrink `vectors` [I, D] toward an additive regression on the items' `groups`, the more the fewer entities."""
    weights = (entity_counts / (entity_counts + PRIOR_ENTITY_COUNT)).astype(np.float32)
    predicted, items = np.zeros_like(vectors), np.arange(len(vectors))
    for group in groups:
        members = build_matrix(weights, items, group, (len(items), group.max(initial=0) + 2))  # The last is for -1.
        predicted += (members.T @ (vectors - predicted) / (members.sum(0)[:, None] + 1))[group]
    return normalize_rows(weights[:, None] * vectors + (1 - weights[:, None]) * predicted)


class Snapshot:
    """Reads only events before `time`. Items that appear later have no counts, and vectors from their attributes."""

    def __init__(self, interactions: Interactions, groups: Sequence[np.ndarray], time: int, period: int) -> None:
        self.item_count = len(interactions.catalogue)
        events = interactions.read_newest(time, MAX_EVENTS)
        entity_count = int(events.queries.max(initial=-1)) + 1
        history = PairHistory(events, np.full(entity_count, time), period)
        entity_counts = np.bincount(history.items, minlength=self.item_count)
        self.item_features = self.compute_item_features(history, entity_counts)
        self.popularity = self.item_features["popularity"]
        self.proxies = np.where(entity_counts > 0, np.arange(self.item_count), -1)  # Filled on demand.
        self.popular_items = np.argsort(-self.popularity, kind="stable")
        self.group_shares = [self.compute_group_shares(group) for group in groups]
        self.fit_item_models(events, history, entity_counts)

        item_totals = np.bincount(history.queries, minlength=entity_count)
        values = (item_totals[history.queries] * (entity_counts[history.items] + PRIOR_ENTITY_COUNT)) ** -0.5
        matrix = build_matrix(values, history.queries, history.items, (entity_count, self.item_count))
        vectors = factorize_matrix(matrix, np.sqrt(item_totals))
        self.unit_vectors = np.rint(impute_vectors(vectors, entity_counts, groups) * VECTOR_SCALE)
        prior = (self.popularity / max(self.popularity.max(initial=0), 1e-30) + 1e-4) ** 0.5
        self.vectors = np.rint(self.unit_vectors * prior[:, None])

    def find_proxies(self, items: np.ndarray) -> np.ndarray:
        """Return each of `items` or, for one with no events, the median by popularity of the most similar with some."""
        pending = np.unique(items[self.proxies[items] < 0])
        if len(pending):
            known = np.flatnonzero(self.popularity)
            known_vectors, step = self.unit_vectors[known], max(SEARCH_CELLS // max(len(known), 1), 1)
            for block in np.split(pending, range(step, len(pending), step)):
                similar = select_top(self.unit_vectors[block] @ known_vectors.T, known, PROXY_NEIGHBORS)
                ranked = rank_pairs(similar.queries, similar.items, self.popularity[similar.items], PROXY_NEIGHBORS)
                is_median, proxies = ranked.ranks == np.bincount(ranked.queries)[ranked.queries] // 2, block.copy()
                proxies[ranked.queries[is_median]] = ranked.items[is_median]
                self.proxies[block] = proxies
        return np.asarray(self.proxies[items])

    def sum_by_item(self, items: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.bincount(items, values, self.item_count).astype(np.float32)

    def compute_item_features(self, history: PairHistory, entity_counts: np.ndarray) -> dict[str, np.ndarray]:
        """Return features [I]. An entity counts once in a period, as it does in a label."""
        items, is_counted = history.items[history.pairs], history.is_new_period
        is_first = np.zeros(len(items), bool)
        is_first[history.first] = True

        def compute_share(is_included: np.ndarray, half_life: float) -> np.ndarray:
            weights = compute_decay(history.ages, half_life) * is_included
            return np.divide(self.sum_by_item(items, weights), max(weights.sum(), 1e-30))

        # An active period of a pair is a trial if the entity was active again, and a success if with the same item.
        trials = self.sum_by_item(items, is_counted & (history.period_lags > 0))
        successes = self.sum_by_item(items, is_counted & ~is_first & (np.diff(history.period_lags, prepend=0) == -1))
        mean_rate = np.float32(successes.sum(dtype=float) / max(trials.sum(dtype=float), 1))
        popularity, recent, long_term = (compute_share(is_counted, half_life) for half_life in (1, 0.2, 6))
        return {
            "popularity": popularity,
            "recent popularity": recent,
            "long-term popularity": long_term,
            "trend": (popularity + 1e-6) / (long_term + 1e-6),
            "recent trend": (recent + 1e-6) / (popularity + 1e-6),
            "popularity with new entities": compute_share(is_first, 1),
            "share of entities": (entity_counts / max(history.query_count, 1)).astype(np.float32),
            "repeat rate": (successes + 10 * mean_rate) / (trials + 10),
        }

    def compute_group_shares(self, group: np.ndarray) -> np.ndarray:
        """Return each item's share [I] of its group's popularity."""
        return np.asarray(self.popularity / (np.bincount(group + 1, self.popularity)[group + 1] + 1e-9), np.float32)

    def fit_item_models(self, events: Events, history: PairHistory, entity_counts: np.ndarray) -> None:
        activity = np.where(entity_counts > 1, self.item_features["long-term popularity"], 0)
        self.active_items = np.sort(
            np.argsort(-activity, kind="stable")[: min(np.count_nonzero(activity), MAX_ACTIVE_ITEMS)]
        )
        self.columns = np.full(self.item_count, -1, np.int32)  # [I]
        self.columns[self.active_items] = np.arange(size := len(self.active_items))
        ones = np.ones(len(history.items), np.float32)
        incidence = build_matrix(ones, history.queries, self.columns[history.items], (history.query_count, size))
        self.autoencoder = fit_autoencoder(incidence)
        self.transitions = fit_transitions(events.queries, self.columns[events.items], size)
