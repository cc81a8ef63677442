"""Candidates and their features for any queries, from one database.

Q: queries. P: pairs of a query and a candidate item.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from relflow.pipeline.featurization.engine import FeatureEngine, Queries
from relflow.pipeline.featurization.features import Feature
from relflow.pipeline.featurization.time_axis import TimeAxis
from relflow.pipeline.labels import TaskRows
from relflow.pipeline.ranking.collaborative import Snapshot
from relflow.pipeline.ranking.interactions import (
    BATCH_EVENTS,
    Events,
    Interactions,
)
from relflow.pipeline.ranking.layout import RankingLayout
from relflow.pipeline.ranking.pair_features import Columns, PairFeatures
from relflow.pipeline.ranking.pair_history import PairHistory
from relflow.pipeline.ranking.pairs import Pairs
from relflow.pipeline.ranking.retrieval import Retriever, fuse_sources
from relflow.tables.durations import from_local_times, to_local_times

CACHED_SNAPSHOTS = 4
# A batch of queries has at most about this many candidates.
BATCH_PAIRS = 1 << 16

type HitRates = dict[str, list[float]]


@dataclass
class Candidates(Pairs):
    """Pairs [P], sorted by query, with their features. `query_features` [Q] are shared by a query's pairs."""

    pair_features: Columns
    query_features: Columns

    @property
    def query_count(self) -> int:
        return len(next(iter(self.query_features.values())))

    def take(self, index: np.ndarray) -> Candidates:
        """Keep the pairs at the ascending `index`, and the queries that have any."""
        kept, queries = np.unique(self.queries[index], return_inverse=True)
        pair_features = {name: values[index] for name, values in self.pair_features.items()}
        return Candidates(
            queries,
            self.items[index],
            pair_features,
            {name: values[kept] for name, values in self.query_features.items()},
        )

    @classmethod
    def concat(cls, parts: Sequence[Candidates]) -> Candidates:
        def concat_columns(columns: list[Columns]) -> Columns:
            return {name: np.concatenate([part[name] for part in columns]) for name in columns[0]}

        offsets = np.cumsum([0, *(part.query_count for part in parts)])
        return cls(
            np.concatenate([part.queries + offset for part, offset in zip(parts, offsets, strict=False)]),
            np.concatenate([part.items for part in parts]),
            concat_columns([part.pair_features for part in parts]),
            concat_columns([part.query_features for part in parts]),
        )


def find_snapshot_times(axis: TimeAxis, cutoffs: np.ndarray, step: int) -> np.ndarray:
    """Round each cutoff down to a multiple of `step` on the local clock."""
    return np.asarray(
        np.minimum(from_local_times(to_local_times(cutoffs, axis.zone) // step * step, axis.zone), cutoffs)
    )


class CandidateSource:
    """Retrieves and describes candidates. It holds the indices and the latest snapshots of one database."""

    def __init__(self, rows: TaskRows, layout: RankingLayout) -> None:
        self.rows, self.layout, self.store, self.catalogue = rows, layout, rows.store, rows.interactions.catalogue
        self.period = rows.axis.measure_duration(rows.task.horizon)
        self.interactions = [
            rows.interactions,
            *(Interactions(self.store, path, self.catalogue) for path in layout.other_paths),
        ]
        self.groups = [attribute.compute_groups(self.catalogue) for attribute in layout.attributes]
        self.entity_engine = FeatureEngine(layout.entity_features)
        self.item_names, self.entity_names = map(self.format_names, (layout.item_features, layout.entity_features))
        self.get_snapshot = lru_cache(CACHED_SNAPSHOTS)(self.build_snapshot)

    @classmethod
    def get(cls, rows: TaskRows, layout: RankingLayout) -> CandidateSource:
        """Return the store's source for `layout`, building it on first use."""
        source = rows.store.cache.get(cls.__name__)
        if not isinstance(source, cls) or source.layout is not layout:
            source = rows.store.cache[cls.__name__] = cls(rows, layout)
        return source

    def format_names(self, features: Sequence[Feature]) -> list[str]:
        return [feature.format_name(self.rows.axis.format_duration) for feature in features]

    def build_snapshot(self, time: int) -> Snapshot:
        return Snapshot(self.rows.interactions, self.groups, time, self.period)

    def count_items(self, cutoffs: np.ndarray) -> np.ndarray:
        """Return how many items [Q] exist. An undated item with no event exists once the cutoff is past all data."""
        counts: np.ndarray = self.catalogue.start_times.searchsorted(cutoffs)
        is_present = cutoffs >= self.layout.end_of_training_data
        if self.catalogue.is_dated or not is_present.any():
            return counts
        return np.where(is_present & (cutoffs >= self.rows.end_of_data), len(self.catalogue), counts)

    def iter_batches(self, queries: Queries) -> Iterator[np.ndarray]:
        """Yield the indices of batches of queries that share a snapshot, the newest snapshot first."""
        times = find_snapshot_times(self.rows.axis, queries.cutoffs, self.layout.snapshot_step)
        (entity_rows,), order = queries.entity_rows.values(), np.argsort(-times, kind="stable")
        ranges = [part.history.find_range(entity_rows[order], queries.cutoffs[order]) for part in self.interactions]
        costs = np.maximum(
            sum(stop - start for start, stop in ranges) / BATCH_EVENTS, self.layout.candidate_count / BATCH_PAIRS
        )
        is_boundary = (np.diff(times[order]) != 0) | (np.diff(costs.cumsum() // 1) != 0)
        yield from np.split(order, np.flatnonzero(is_boundary) + 1) if len(order) else ()

    def read_events(self, queries: Queries) -> dict[str, Events]:
        """Return the queries' past events in each table, the task's own first."""
        (entity_rows,) = queries.entity_rows.values()
        return {part.path.table: part.read_past(entity_rows, queries.cutoffs) for part in self.interactions}

    def build_retriever(self, queries: Queries, events: Mapping[str, Events] | None = None) -> Retriever:
        """Return the retriever of one batch. `events` replace those of the database."""
        time = find_snapshot_times(self.rows.axis, queries.cutoffs[:1], self.layout.snapshot_step)[0]
        histories = {
            table: PairHistory(part, queries.cutoffs, self.period)
            for table, part in (events or self.read_events(queries)).items()
        }
        snapshot, item_counts = self.get_snapshot(int(time)), self.count_items(queries.cutoffs)
        return Retriever(snapshot, histories, item_counts, self.rows.task.exclude_seen)

    def iter_candidates(self, queries: Queries, hit_rates: HitRates) -> Iterator[tuple[np.ndarray, Candidates]]:
        """Yield the indices of each batch of queries, and its candidates."""
        entity_matrix = self.entity_engine.compute_matrix(self.store, queries)
        for index in self.iter_batches(queries):
            batch, count = queries.take(index), self.layout.candidate_count
            retriever = self.build_retriever(batch)
            pairs = fuse_sources(dict(retriever.iter_sources(count)), hit_rates, count)
            yield index, self.build_candidates(batch, retriever, pairs, entity_matrix[:, index])

    def build_candidates(
        self, queries: Queries, retriever: Retriever, pairs: Pairs, entity_matrix: np.ndarray
    ) -> Candidates:
        features = PairFeatures(self.layout, self.catalogue, retriever, pairs, queries.cutoffs)
        query_features = retriever.history.compute_query_features() | dict(
            zip(self.entity_names, entity_matrix, strict=True)
        )
        pair_features = features.compute_columns(self.groups, self.item_names, self.period)
        if self.catalogue.table == self.rows.interactions.entity_table:
            (entity_rows,) = queries.entity_rows.values()
            is_entity = self.catalogue.rows[pairs.items] == entity_rows[pairs.queries]
            pair_features["is the entity"] = is_entity.astype(np.float32)
        return Candidates(pairs.queries, pairs.items, pair_features, query_features)
