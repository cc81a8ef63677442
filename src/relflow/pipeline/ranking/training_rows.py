"""The rows and candidates that a ranker trains on.

Q: queries. P: pairs of a query and a candidate item.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, islice

import numpy as np
import polars as pl

from relflow.pipeline.featurization.engine import Queries
from relflow.pipeline.featurization.time_axis import DURATION_UNITS
from relflow.pipeline.labels import TaskRows
from relflow.pipeline.ranking.candidates import Candidates, CandidateSource, HitRates, find_snapshot_times
from relflow.pipeline.ranking.interactions import ItemLists, encode_pairs
from relflow.pipeline.ranking.retrieval import estimate_hit_rates
from relflow.pipeline.task import CUTOFF

MIN_ROWS, MIN_CUTOFFS = 200, 4
# Training uses at most this many snapshots, or the second number if each has few events and items.
MAX_SNAPSHOTS, MAX_SMALL_SNAPSHOTS = 24, 80
SMALL_EVENT_COUNT, SMALL_ITEM_COUNT = 200_000, 1000
HIT_RATE_BATCHES = 3
# Training keeps about this many irrelevant candidates of a query, and this many more for each relevant one.
BASE_NEGATIVES, NEGATIVES_PER_POSITIVE = 8, 3


@dataclass
class LabelledCandidates:
    """The candidates of queries that have a relevant one. `label_lengths` [Q] also count the items not retrieved."""

    candidates: Candidates
    is_relevant: np.ndarray
    label_lengths: np.ndarray

    @property
    def labels(self) -> ItemLists:
        codes = encode_pairs(self.candidates.queries, self.candidates.items)
        return ItemLists(np.sort(codes[self.is_relevant]), self.label_lengths)

    @classmethod
    def concat(cls, parts: Sequence[LabelledCandidates]) -> LabelledCandidates:
        return cls(
            Candidates.concat([part.candidates for part in parts]),
            np.concatenate([part.is_relevant for part in parts]),
            np.concatenate([part.label_lengths for part in parts]),
        )

    def filter(self, is_kept: np.ndarray) -> LabelledCandidates:
        lengths = self.label_lengths[np.unique(self.candidates.queries[is_kept])]
        return LabelledCandidates(self.candidates.take(np.flatnonzero(is_kept)), self.is_relevant[is_kept], lengths)

    def sample_negatives(self, rng: np.random.Generator) -> LabelledCandidates:
        """Drop irrelevant candidates at one rate within each query, which leaves the best order unchanged."""
        queries = self.candidates.queries
        positives, negatives = np.bincount(queries, self.is_relevant), np.bincount(queries, ~self.is_relevant)
        rates = (BASE_NEGATIVES + NEGATIVES_PER_POSITIVE * positives) / np.maximum(negatives, 1)
        return self.filter(self.is_relevant | (rng.random(len(queries)) < rates[queries]))


def sample_rows(frame: pl.DataFrame, limit: float, rng: np.random.Generator) -> pl.DataFrame:
    """Return about `limit` of the newest rows of `frame`, which is in time order, from several cutoffs."""
    row_count = max(int(limit), MIN_ROWS)
    if len(frame) <= row_count:
        return frame
    cutoff_starts = frame[CUTOFF].is_first_distinct().arg_true().to_numpy()
    start = min(cutoff_starts[-MIN_CUTOFFS:][0], cutoff_starts[cutoff_starts <= len(frame) - row_count][-1])
    return frame.gather(np.sort(start + rng.choice(len(frame) - start, row_count, replace=False)))


def choose_snapshot_step(rows: TaskRows, queries: Sequence[Queries]) -> int:
    """Return a day, or less for a short horizon, doubled until the queries need few enough snapshots."""
    axis, cutoffs = rows.axis, np.unique(np.concatenate([part.cutoffs for part in queries]))
    unit = DURATION_UNITS[axis.get_round_unit(axis.measure_duration(rows.task.horizon))] if axis.is_calendar else 1
    event_count = rows.interactions.history.times.searchsorted(cutoffs[-1])
    item_count = rows.interactions.catalogue.start_times.searchsorted(cutoffs[-1])
    limit = (
        MAX_SMALL_SNAPSHOTS if event_count <= SMALL_EVENT_COUNT and item_count <= SMALL_ITEM_COUNT else MAX_SNAPSHOTS
    )
    steps = (unit << exponent for exponent in count())
    return next(step for step in steps if len(np.unique(find_snapshot_times(axis, cutoffs, step))) <= limit)


def fit_hit_rates(source: CandidateSource, queries: Queries, labels: ItemLists) -> HitRates:
    """Measure each source's share of relevant items at each rank, on the newest queries."""
    limit, ranks, hits = source.layout.candidate_count, dict[str, list[np.ndarray]](), dict[str, list[np.ndarray]]()
    for index in islice(source.iter_batches(queries), HIT_RATE_BATCHES):
        for name, pairs in source.build_retriever(queries.take(index)).iter_sources(limit):
            ranks.setdefault(name, []).append(pairs.ranks)
            hits.setdefault(name, []).append(labels.contains(index[pairs.queries], pairs.items))
    return {name: estimate_hit_rates(np.concatenate(ranks[name]), np.concatenate(hits[name]), limit) for name in ranks}


def collect_candidates(
    source: CandidateSource,
    queries: Queries,
    labels: ItemLists,
    hit_rates: HitRates,
    deadline: float,
    rng: np.random.Generator | None = None,
) -> LabelledCandidates | None:
    """Label candidates, newest first, until the monotonic time `deadline`. With `rng`, sample the irrelevant ones."""
    parts = []
    for index, candidates in source.iter_candidates(queries, hit_rates):
        is_relevant = labels.contains(index[candidates.queries], candidates.items)
        if is_relevant.any():
            has_relevant = np.bincount(candidates.queries, is_relevant) > 0
            part = LabelledCandidates(candidates, is_relevant, labels.lengths[index]).filter(
                has_relevant[candidates.queries]
            )
            parts.append(part if rng is None else part.sample_negatives(rng))
            if time.monotonic() > deadline:
                break
    return LabelledCandidates.concat(parts) if parts else None
