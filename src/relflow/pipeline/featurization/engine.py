"""Computing features for queries, each from the rows before its own cutoff.

Q: queries. F: features. M: cells of a prefix scan.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from relflow.pipeline.featurization.features import Feature, Value
from relflow.pipeline.featurization.histories import HistoryIndex
from relflow.pipeline.featurization.paths import Anchor, HistoryPath
from relflow.pipeline.featurization.store import ALWAYS, ColumnStore
from relflow.pipeline.featurization.values import compute_row_values
from relflow.pipeline.featurization.windows import WindowReader

# Histories are scanned about this many rows at a time, which bounds memory.
SCAN_ROWS = 1 << 20
FLOAT_LIMIT = 1e30


@dataclass
class Queries:
    """For each entity column the entity's row [Q], or -1 if it is unknown, and the cutoffs [Q]."""

    entity_rows: Mapping[str, np.ndarray]
    cutoffs: np.ndarray

    def __len__(self) -> int:
        return len(self.cutoffs)

    @classmethod
    def concat(cls, parts: Sequence[Queries]) -> Queries:
        rows = {column: np.concatenate([part.entity_rows[column] for part in parts]) for column in parts[0].entity_rows}
        return cls(rows, np.concatenate([part.cutoffs for part in parts]))

    def take(self, index: np.ndarray | slice) -> Queries:
        return Queries({column: rows[index] for column, rows in self.entity_rows.items()}, self.cutoffs[index])


class AnchorResolver:
    """Finds the row [Q] of each anchor, as of each query's cutoff."""

    def __init__(self, store: ColumnStore, queries: Queries) -> None:
        self.store, self.queries = store, queries
        self.rows: dict[Anchor, np.ndarray] = {}

    def get_rows(self, anchor: Anchor) -> np.ndarray:
        if (rows := self.rows.get(anchor)) is None:
            rows = self.rows[anchor] = self.find_rows(anchor)
        return rows

    def find_rows(self, anchor: Anchor) -> np.ndarray:
        store, cutoffs = self.store, self.queries.cutoffs
        if not anchor.steps:
            return store.keep_created(anchor.entity_table, self.queries.entity_rows[anchor.column], cutoffs)
        rows, step = self.get_rows(Anchor(anchor.column, anchor.entity_table, anchor.steps[:-1])), anchor.steps[-1]
        if not step.to_newest_child:
            return store.follow_link(step.link, rows, cutoffs)
        index = HistoryIndex.get_or_build(store, HistoryPath((step.link,)))
        first, stop = index.find_range(rows, cutoffs)
        return index.get_rows(np.where(stop > first, stop - 1, -1))


class FeatureEngine:
    """Computes `features`, grouped so that each anchor, history and value is read once."""

    def __init__(self, features: Sequence[Feature]) -> None:
        self.features = features

    @cached_property
    def groups(self) -> dict[Anchor, dict[HistoryPath | None, dict[Value | None, list[int]]]]:
        groups: dict[Anchor, dict[HistoryPath | None, dict[Value | None, list[int]]]] = {}
        for index, feature in enumerate(self.features):
            groups.setdefault(feature.anchor, {}).setdefault(feature.path, {}).setdefault(feature.value, []).append(
                index
            )
        return groups

    def compute_matrix(self, store: ColumnStore, queries: Queries) -> np.ndarray:
        """Return the features [F, Q] as float32, with NaN where one has no value. Earlier labels stay NaN."""
        output = np.full((len(self.features), len(queries)), np.nan, np.float32)
        resolver = AnchorResolver(store, queries)
        for anchor, paths in self.groups.items():
            rows = resolver.get_rows(anchor)
            # Binary searches are several times as fast when their keys ascend.
            order = np.lexsort((queries.cutoffs, rows))[np.count_nonzero(rows < 0) :]
            for path, values in paths.items():
                if path is None:
                    for index in (index for indices in values.values() for index in indices):
                        output[index] = self.compute_attribute(self.features[index], resolver)
                    continue
                history = HistoryIndex.get_or_build(store, path)
                for chunk in split_queries(history, rows, order):
                    reader = WindowReader(store, history, rows[chunk], queries.cutoffs[chunk])
                    for value, indices in values.items():
                        reader.select_value(value)
                        for index in indices:
                            output[index][chunk] = reader.compute_statistic(self.features[index])
        return output.clip(-FLOAT_LIMIT, FLOAT_LIMIT, out=output)

    def compute_attribute(self, feature: Feature, resolver: AnchorResolver) -> np.ndarray | float:
        rows, cutoffs = resolver.get_rows(feature.anchor), resolver.queries.cutoffs
        if feature.other_anchor is not None:
            other_rows = resolver.get_rows(feature.other_anchor)
            return np.where((rows >= 0) & (other_rows >= 0), rows == other_rows, np.nan)
        if feature.statistic == "idle_time":
            store, newest = resolver.store, np.full(len(rows), ALWAYS)
            for link in store.graph.child_links[feature.anchor.table]:
                history = HistoryIndex.get_or_build(store, HistoryPath((link,)))
                first, stop = history.find_range(rows, cutoffs)
                np.maximum(newest, history.get_times(np.where(stop > first, stop - 1, -1)), out=newest)
            return np.where(newest > ALWAYS, (cutoffs - newest) / store.axis.day, np.nan)
        if feature.value is None:
            return np.nan
        return compute_row_values(resolver.store, str(feature.anchor.table), feature.value, rows, cutoffs)


def split_queries(history: HistoryIndex, rows: np.ndarray, order: np.ndarray) -> Iterator[np.ndarray]:
    """Cut `order`, which sorts the queries by their anchor `rows`, into runs that span about `SCAN_ROWS` rows."""
    if len(order) == 1 or (len(order) and len(history.codes) <= SCAN_ROWS):
        yield order
    elif len(order):
        blocks = history.find_first(rows[order]) // SCAN_ROWS
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(blocks)) + 1), len(order)]):
            yield order[start:stop]
