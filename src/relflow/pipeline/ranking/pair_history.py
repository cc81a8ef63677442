"""Statistics of each query's past events with each item.

Q: queries. N: events. P: distinct pairs of a query and an item. A visit is an entity's events at one time, and a period
is one horizon, counted back from the cutoff.
"""

from functools import cached_property

import numpy as np

from relflow.pipeline.ranking.interactions import ITEM_BITS, ITEM_MASK, Events, encode_pairs

PERIOD_HALF_LIVES = (0.5, 2, 8)
VISIT_HALF_LIVES = (2, 8, 32)
ACTIVE_PERIOD_HALF_LIVES = (2, 8)


def mark_run_starts(*keys: np.ndarray) -> np.ndarray:
    """Return whether each element differs from the previous one in any of `keys`."""
    is_start = np.zeros(len(keys[0]), bool)
    is_start[:1] = True
    for key in keys:
        is_start[1:] |= key[1:] != key[:-1]
    return is_start


def count_later_runs(queries: np.ndarray, values: np.ndarray, query_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the runs of equal `values` that follow each event in its query [N], and the runs of each query [Q]."""
    is_start = mark_run_starts(queries, values)
    run_counts = np.bincount(queries[is_start], minlength=query_count)
    return (run_counts.cumsum()[queries] - is_start.cumsum()).astype(np.float32), run_counts


def compute_decay(lags: np.ndarray, half_life: float) -> np.ndarray:
    # The lower bound avoids subnormal numbers, which are slow.
    return np.asarray(np.exp2(np.maximum(lags * np.float32(-1 / half_life), -40)))


class PairHistory:
    """Groups `events` into pairs, whose sorted `codes` [P] index every statistic. Ages are in periods."""

    def __init__(self, events: Events, cutoffs: np.ndarray, period: int) -> None:
        self.query_count = len(cutoffs)
        codes = encode_pairs(events.queries, events.items)
        order = codes.argsort(kind="stable")
        ages = ((cutoffs[events.queries] - 1 - events.times) / period).astype(np.float32)
        visit_lags, self.visit_counts = count_later_runs(events.queries, events.times, len(cutoffs))
        period_lags, self.period_counts = count_later_runs(events.queries, np.floor(ages), len(cutoffs))
        self.events, self.order = events, order
        self.ages, self.visit_lags, self.period_lags = ages[order], visit_lags[order], period_lags[order]  # [N]
        is_first = mark_run_starts(codes := codes[order])
        self.pairs, self.first = is_first.cumsum() - 1, np.flatnonzero(is_first)
        self.last = np.append(self.first, len(codes))[1:] - 1
        self.codes = codes[self.first]
        self.queries, self.items = self.codes >> ITEM_BITS, self.codes & ITEM_MASK
        self.is_new_visit = is_first | mark_run_starts(self.visit_lags)
        self.is_new_period = is_first | mark_run_starts(self.period_lags)

    def sum_by_pair(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.pairs, values, len(self.codes)).astype(np.float32)

    def sum_by_query(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.queries, values, self.query_count).astype(np.float32)

    def compute_share(
        self, lags: np.ndarray, is_counted: np.ndarray, totals: np.ndarray, half_life: float
    ) -> np.ndarray:
        """Return the decayed share [P] of the entity's visits or active periods that include the item."""
        ratio = 0.5 ** (1 / half_life)
        decayed_totals = ((1 - ratio**totals) / (1 - ratio) + 0.5).astype(np.float32)
        return np.asarray(self.sum_by_pair(compute_decay(lags, half_life) * is_counted) / decayed_totals[self.queries])

    @cached_property
    def repeat_scores(self) -> np.ndarray:
        """The heuristic [P] that orders an entity's past items: visits, decayed by the active periods since."""
        return self.sum_by_pair(compute_decay(self.period_lags + self.visit_lags / 64, 4) * self.is_new_visit)

    @cached_property
    def long_term_weights(self) -> np.ndarray:
        """Each past item's weight [P] in the entity's long-term profile."""
        return np.asarray(np.sqrt(self.repeat_scores))

    @cached_property
    def recent_weights(self) -> np.ndarray:
        """Each past item's weight [P] in the profile of the entity's last few visits."""
        lags = self.visit_lags[self.last]
        return np.where(lags < 12, compute_decay(lags, 2), 0)

    def compute_pair_features(self) -> dict[str, np.ndarray]:
        """Return features [P] of the pairs."""
        visits, last_age, first_age = self.sum_by_pair(self.is_new_visit), self.ages[self.last], self.ages[self.first]
        mean_gap = (first_age - last_age) / np.where(first_age > last_age, visits - 1, np.nan)
        features = {
            "visits": visits,
            "repeat score": self.repeat_scores,
            "age of last event": last_age,
            "age of first event": first_age,
            "visits since last event": self.visit_lags[self.last],
            "mean gap": mean_gap,
            "age over mean gap": last_age / mean_gap,
            "share of visits since first event": visits / (self.visit_lags[self.first] + 2),
        }
        for half_life in PERIOD_HALF_LIVES:
            decayed = compute_decay(self.ages, half_life) * self.is_new_visit
            features[f"visits, half-life {half_life} horizons"] = self.sum_by_pair(decayed)
        for half_life in VISIT_HALF_LIVES:
            share = self.compute_share(self.visit_lags, self.is_new_visit, self.visit_counts, half_life)
            features[f"share of visits, half-life {half_life}"] = share
        for half_life in ACTIVE_PERIOD_HALF_LIVES:
            share = self.compute_share(self.period_lags, self.is_new_period, self.period_counts, half_life)
            features[f"share of active horizons, half-life {half_life}"] = share
        return features

    def compute_query_features(self) -> dict[str, np.ndarray]:
        """Return features [Q] of each entity's whole history."""
        item_counts = np.bincount(self.queries, minlength=self.query_count)
        visits = self.sum_by_query(self.sum_by_pair(self.is_new_visit))
        last_age, first_age = np.full((2, self.query_count), np.nan, np.float32)
        np.fmin.at(last_age, self.queries, self.ages[self.last])
        np.fmax.at(first_age, self.queries, self.ages[self.first])
        return {
            "visits": self.visit_counts.astype(np.float32),
            "distinct items": item_counts.astype(np.float32),
            "visits per item": visits / np.maximum(item_counts, 1).astype(np.float32),
            "age of last event": last_age,
            "age of first event": first_age,
        }
