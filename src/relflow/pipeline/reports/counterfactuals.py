"""The source data that an ensemble reads, and views of a database in which some of it is replaced.

A view shares the indices of its base store, which must have served the same queries before.

F: features. Q: queries. K: outputs.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl

from relflow.pipeline.ensemble import MEMBERS, Ensemble
from relflow.pipeline.featurization.engine import Queries
from relflow.pipeline.featurization.features import Feature
from relflow.pipeline.featurization.histories import HistoryIndex
from relflow.pipeline.featurization.paths import Anchor, HistoryPath, Link
from relflow.pipeline.featurization.store import ColumnStore
from relflow.pipeline.labels import TaskRows
from relflow.pipeline.reports.feature_drift import ignore_range_warnings
from relflow.pipeline.selection import LABEL_STATISTICS, FeatureSet

# Maps the timestamps that were read, as float64, and the times at which they were read to other timestamps.
type TimestampEditor = Callable[[np.ndarray, np.ndarray], np.ndarray]


class SourceColumn(NamedTuple):
    table: str
    name: str


class SourceHistory(NamedTuple):
    anchor: Anchor
    path: HistoryPath


def get_entity_anchor(anchor: Anchor) -> Anchor:
    return Anchor(anchor.column, anchor.entity_table)


def get_anchor_domain(anchor: Anchor) -> str | Link:
    """Return the table of the anchor's rows or, for groups of rows, the link that defines them."""
    return anchor.table or anchor.steps[-1].link


def list_anchors(ensemble: Ensemble) -> list[Anchor]:
    anchors = [feature.anchor for feature in ensemble.feature_set.features]
    return list(dict.fromkeys([*map(get_entity_anchor, anchors), *anchors]))


def list_columns(ensemble: Ensemble, rows: TaskRows) -> dict[SourceColumn, Anchor | None]:
    """Return the value columns that `ensemble` reads, each with an anchor whose own value it reads, if there is one."""
    store, columns = rows.store, dict[SourceColumn, Anchor | None]()
    for feature in ensemble.feature_set.features:
        table, names = feature.table, [*feature.columns]
        if feature.statistic in LABEL_STATISTICS:
            table = rows.event_link.table
            names = sorted(store.specs[table].columns.keys() & set(rows.label_expression.meta.root_names()))
        for column in (SourceColumn(table, name) for name in names if name not in store.tables[table].foreign_keys):
            is_own_value = feature.statistic == "value" and feature.anchor.table == table
            columns[column] = columns.get(column) or (feature.anchor if is_own_value else None)
    return columns | {SourceColumn(anchor.entity_table, name): anchor for anchor, name in ensemble.layout.declared}


def list_histories(ensemble: Ensemble, rows: TaskRows) -> list[SourceHistory]:
    """Return the histories that `ensemble` reads, and those on the way to them, by descending gain in screening."""
    gains: dict[SourceHistory, float] = defaultdict(float)
    for feature, gain in zip(ensemble.feature_set.features, ensemble.feature_set.gains, strict=True):
        anchor = feature.anchor
        routes = [(get_entity_anchor(anchor), [step.link]) for step in anchor.steps[:1] if step.to_newest_child]
        if feature.path is not None:
            routes.append((anchor, [*feature.path.links, *filter(None, [feature.child_link])]))
        elif feature.statistic == "idle_time":
            routes += [(anchor, [link]) for link in rows.store.graph.child_links[anchor.table]]
        elif feature.statistic in LABEL_STATISTICS:
            routes.append((anchor, [rows.event_link]))
        for start, links in routes:
            for depth in range(1, len(links) + 1):
                gains[SourceHistory(start, HistoryPath(tuple(links[:depth])))] += gain
    return sorted(gains, key=lambda history: -gains[history])


def list_indices(store: ColumnStore) -> list[HistoryIndex]:
    return [index for index in store.cache.copy().values() if isinstance(index, HistoryIndex)]


def is_timestamp(store: ColumnStore, column: SourceColumn) -> bool:
    spec = store.specs[column.table].columns.get(column.name)
    return spec is None or spec.encoding == "timestamp"


class StoreView(ColumnStore):
    """Reads like `base`, apart from what is replaced."""

    def __init__(self, base: ColumnStore) -> None:
        vars(self).update(vars(base), cache=base.cache.copy(), scans={})
        self.base = base
        # For a replaced column, the row whose value each row takes.
        self.donor_rows: dict[SourceColumn, np.ndarray] = {}
        self.timestamp_editors: dict[SourceColumn, TimestampEditor] = {}
        self.first_child_times: dict[tuple[Link, ...], np.ndarray] = {}
        self.replaced_values: dict[SourceColumn, np.ndarray] = {}

    def is_replaced(self, path: HistoryPath) -> bool:
        return self.cache.get(path) is not self.base.cache.get(path)

    def may_change(self, feature: Feature) -> bool:
        """Return False only if `feature` has the same values as in the base store."""
        if feature.path is None or feature.child_link is not None or self.is_replaced(feature.path):
            return True
        columns = (SourceColumn(feature.table, name) for name in feature.columns)
        anchor_paths = (HistoryPath((step.link,)) for step in feature.anchor.steps if step.to_newest_child)
        is_column_replaced = any(column in self.donor_rows or column in self.timestamp_editors for column in columns)
        return is_column_replaced or any(map(self.is_replaced, anchor_paths))

    def replace_history(self, index: HistoryIndex, codes: np.ndarray) -> None:
        replaced = self.cache[index.path] = copy.copy(index)
        replaced.codes = codes

    def get_column(self, table: str, column: str) -> pl.Series:
        values, donors = self.base.get_column(table, column), self.donor_rows.get(SourceColumn(table, column))
        return values if donors is None else values.gather(donors)

    def get_values(self, table: str, column: str) -> np.ndarray:
        values, key = self.base.get_values(table, column), SourceColumn(table, column)
        if key in self.donor_rows and key not in self.replaced_values:
            self.replaced_values[key] = values[self.donor_rows[key]]
        return self.replaced_values.get(key, values)

    def read_timestamps(self, table: str, column: str, rows: np.ndarray, before: np.ndarray) -> np.ndarray:
        times = self.base.read_timestamps(table, column, rows, before)
        editor = self.timestamp_editors.get(SourceColumn(table, column))
        return times if editor is None else editor(times, before)

    def get_first_child_times(self, table: str, links: tuple[Link, ...]) -> np.ndarray:
        replaced = self.first_child_times.get(links)
        return self.base.get_first_child_times(table, links) if replaced is None else replaced


class CounterfactualPredictor:
    """Predicts `queries` on views, computing again only the features [F, Q] that a view may change."""

    def __init__(self, ensemble: Ensemble, rows: TaskRows, queries: Queries) -> None:
        self.ensemble, self.rows, self.queries = ensemble, rows, queries
        self.matrix = ensemble.feature_set.compute_matrix(rows, queries, ensemble.target)
        self.outputs = self.predict_matrix(rows, queries, self.matrix)

    def predict_matrix(self, rows: TaskRows, queries: Queries, matrix: np.ndarray) -> np.ndarray:
        return self.ensemble.blend_outputs(self.ensemble.predict_members(rows, queries, matrix, MEMBERS))

    def predict_view(self, view: StoreView, query_index: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the outputs [Q, K] of the queries at `query_index`."""
        rows, queries = TaskRows(self.rows.task, view), self.queries.take(query_index)
        features, matrix = self.ensemble.feature_set.features, self.matrix[:, query_index].copy()
        changed = [index for index, feature in enumerate(features) if view.may_change(feature)]
        matrix[changed] = FeatureSet([features[index] for index in changed], []).compute_matrix(
            rows, queries, self.ensemble.target
        )
        with ignore_range_warnings():
            return self.predict_matrix(rows, queries, matrix)
