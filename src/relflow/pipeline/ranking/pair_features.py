"""Features of candidate pairs.

Q: queries. P: pairs of a query and a candidate item.
"""

from collections.abc import Sequence

import numpy as np

from relflow.pipeline.featurization.engine import FeatureEngine, Queries
from relflow.pipeline.featurization.store import take_rows
from relflow.pipeline.ranking.collaborative import VECTOR_SCALE
from relflow.pipeline.ranking.interactions import ITEM_BITS, ITEM_MASK, Catalogue, encode_pairs, find_codes
from relflow.pipeline.ranking.layout import ITEM, RankingLayout
from relflow.pipeline.ranking.pairs import Pairs, rank_pairs
from relflow.pipeline.ranking.retrieval import Retriever

OTHER_PATH_FEATURES = ("visits", "age of last event", "visits, half-life 0.5 horizons", "share of visits, half-life 8")
LEADING_WIDTH = 12
# An item's age is capped at this many horizons, beyond which it would mostly tell the date.
MAX_ITEM_AGE = 4

type Columns = dict[str, np.ndarray]


class PairFeatures:
    """Describes the `pairs` of one batch. An item with no events borrows the statistics of a similar one, its proxy."""

    def __init__(
        self, layout: RankingLayout, catalogue: Catalogue, retriever: Retriever, pairs: Pairs, cutoffs: np.ndarray
    ) -> None:
        self.layout, self.catalogue, self.retriever, self.snapshot = layout, catalogue, retriever, retriever.snapshot
        self.queries, self.items, self.cutoffs = pairs.queries, pairs.items, cutoffs
        self.proxies = self.snapshot.find_proxies(pairs.items)

    def compute_columns(self, groups: Sequence[np.ndarray], item_names: Sequence[str], period: int) -> Columns:
        """Return all features [P], given each attribute's `groups` and the names of the layout's item features."""
        features = self.compute_history_features() | self.compute_collaborative_features()
        features |= self.compute_affinity_features(groups)
        features |= {name: values[self.proxies] for name, values in self.snapshot.item_features.items()}
        features |= dict(zip(item_names, self.compute_item_features(), strict=True))
        cutoffs = self.cutoffs[self.queries]
        ages = (cutoffs - np.minimum(self.catalogue.start_times[self.items], cutoffs)) / period
        features["age of item"], features["has a proxy"] = np.minimum(ages, MAX_ITEM_AGE), self.proxies != self.items
        features["rank by popularity"] = self.compute_ranks(features["popularity"])
        return {name: values.astype(np.float32, copy=False) for name, values in features.items()}

    def compute_ranks(self, scores: np.ndarray) -> np.ndarray:
        """Return the rank [P] of `scores` within each query, with NaN for NaN."""
        ranks, index = np.full(len(scores), np.nan, np.float32), np.flatnonzero(~np.isnan(scores))
        ranked = rank_pairs(self.queries[index], index, scores[index], len(scores))
        ranks[ranked.items] = ranked.ranks
        return ranks

    def compare_within_queries(self, name: str, scores: np.ndarray) -> Columns:
        maxima = np.full(len(self.cutoffs), 1e-12, np.float32)
        np.fmax.at(maxima, self.queries, np.abs(scores))
        relative = scores / maxima[self.queries]
        return {name: scores, f"relative {name}": relative, f"rank by {name}": self.compute_ranks(scores)}

    def compute_history_features(self) -> Columns:
        features, codes, retriever = {}, encode_pairs(self.queries, self.items), self.retriever
        for table, history in retriever.histories.items():
            is_main = history is retriever.history
            if is_main and retriever.exclude_seen:
                continue
            columns, index = history.compute_pair_features(), find_codes(history.codes, codes)
            for name in columns if is_main else OTHER_PATH_FEATURES:
                features[f"{table}: {name}"] = take_rows(columns[name], index, np.nan)
            if is_main:
                features["rank by repeat score"] = self.compute_ranks(features[f"{table}: repeat score"])
                rows, store = (
                    take_rows(history.events.rows[history.order[history.last]].astype(np.int64), index, -1),
                    self.catalogue.store,
                )
                for name in self.layout.event_columns:
                    features[f"{table}: last({name})"] = store.read_values(
                        table, name, rows, self.cutoffs[self.queries]
                    )
        return features

    def compute_collaborative_features(self) -> Columns:
        features: Columns = {}
        retriever, columns = self.retriever, self.snapshot.columns[self.proxies]
        for name, scores in retriever.item_scores.items():
            values = np.full(len(columns), np.nan, np.float32)
            values[columns >= 0] = scores[self.queries[columns >= 0], columns[columns >= 0]]
            features |= self.compare_within_queries(name, values)
        item_vectors, vectors = self.snapshot.unit_vectors[self.items], retriever.vectors[self.queries]
        factors = {
            "cosine": (vectors, item_vectors),
            "recent cosine": (retriever.recent_vectors[self.queries], item_vectors),
            "cosine in leading directions": (vectors[:, :LEADING_WIDTH], item_vectors[:, :LEADING_WIDTH]),
        }
        features |= {name: np.einsum("pd,pd->p", *pair) / VECTOR_SCALE**2 for name, pair in factors.items()}
        inner_products = features["cosine"] * np.sqrt(self.snapshot.popularity[self.proxies])
        return features | self.compare_within_queries("inner product", inner_products)

    def compute_affinity_features(self, attribute_groups: Sequence[np.ndarray]) -> Columns:
        """Return the share of each entity's past items that are in the candidate's group of each attribute."""
        features, history = {}, self.retriever.history
        profiles = {"affinity": history.repeat_scores, "recent affinity": history.recent_weights}
        totals = {name: (history.sum_by_query(weights) + 1)[self.queries] for name, weights in profiles.items()}
        for attribute, groups, shares in zip(
            self.layout.attributes, attribute_groups, self.snapshot.group_shares, strict=True
        ):
            codes, cells = np.unique(encode_pairs(history.queries, groups[history.items] + 1), return_inverse=True)
            pair_groups, column = groups[self.items], attribute.column
            index = np.where(pair_groups >= 0, find_codes(codes, encode_pairs(self.queries, pair_groups + 1)), -1)
            for name, weights in profiles.items():
                sums = np.bincount(cells, weights).astype(np.float32)
                features[f"{name}({column})"] = take_rows(sums, index, 0) / totals[name]
            features[f"affinity({column}) times share of group"] = (
                features[f"affinity({column})"] * shares[self.proxies]
            )
        return features

    def compute_item_features(self) -> np.ndarray:
        """Return the layout's item features [F, P], computed once for each distinct item and cutoff."""
        cutoffs, cutoff_index = np.unique(self.cutoffs, return_inverse=True)
        borrowers = np.flatnonzero(self.proxies != self.items)
        queries, items = (
            np.append(self.queries, self.queries[borrowers]),
            np.append(self.items, self.proxies[borrowers]),
        )
        codes, index = np.unique(encode_pairs(cutoff_index[queries], items), return_inverse=True)
        distinct = Queries({ITEM: self.catalogue.rows[codes & ITEM_MASK]}, cutoffs[codes >> ITEM_BITS])
        matrix = FeatureEngine(self.layout.item_features).compute_matrix(self.catalogue.store, distinct)[:, index]
        own, borrowed = np.split(matrix, [len(self.items)], 1)
        # The last feature is the age of the newest event, so it is NaN for an item that still has none.
        is_statistic = np.array([feature.statistic != "value" for feature in self.layout.item_features])
        own[:, borrowers] = np.where(is_statistic[:, None] & np.isnan(own[-1, borrowers]), borrowed, own[:, borrowers])
        return own
