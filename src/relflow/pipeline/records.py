"""The network's input: each query's best features, and the newest rows of its best histories.

F: features. Q: queries. N: items of a history, end to end.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from relflow.datatypes.category import Category
from relflow.datatypes.number import Number
from relflow.pipeline.featurization.engine import AnchorResolver, Queries
from relflow.pipeline.featurization.features import Feature, Value
from relflow.pipeline.featurization.histories import HistoryIndex
from relflow.pipeline.featurization.paths import Anchor, HistoryPath
from relflow.pipeline.featurization.store import ColumnStore
from relflow.pipeline.featurization.values import compute_row_values
from relflow.ragged import concat_ranges, counts_to_offsets
from relflow.schema.nodes import Branch, Node

NETWORK_FEATURES = 64
HISTORY_COUNT, HISTORY_LENGTH, HISTORY_VALUES = 1, 8, 5
AGE = "age of row"


@dataclass(frozen=True)
class HistoryBranch:
    """The `length` newest rows of a history, each with its age and `values`."""

    anchor: Anchor
    path: HistoryPath
    values: tuple[Value, ...]
    length: int

    @property
    def name(self) -> str:
        return f"{self.anchor} < {self.path}"


@dataclass
class RecordLayout:
    """`names` are those of the first features. `declared` columns of an anchor are read by the user's own datatype."""

    names: list[str]
    branches: list[HistoryBranch]
    declared: list[tuple[Anchor, str]]

    @classmethod
    def from_features(
        cls, store: ColumnStore, features: Sequence[Feature], gains: np.ndarray, entities: dict[str, str]
    ) -> RecordLayout:
        """Choose from `features`, which are sorted by their `gains`."""
        history_gains: dict[tuple[Anchor, HistoryPath], float] = {}
        values: dict[tuple[Anchor, HistoryPath], dict[Value, None]] = {}
        for feature, gain in zip(features, gains, strict=True):
            if feature.path is not None:
                key, value = (feature.anchor, feature.path), feature.value
                history_gains[key] = history_gains.get(key, 0) + gain
                values.setdefault(key, {})
                if value is not None and value.operation in ("number", "product", "age", "equals", "category"):
                    values[key][
                        Value("category", value.column, via=value.via) if value.operation == "equals" else value
                    ] = None
        best = sorted(history_gains, key=history_gains.__getitem__, reverse=True)[:HISTORY_COUNT]
        branches = [HistoryBranch(*key, tuple(values[key])[:HISTORY_VALUES], HISTORY_LENGTH) for key in best]
        declared = [
            (Anchor(key, table), column)
            for key, table in entities.items()
            for column, spec in store.specs[table].columns.items()
            if spec.encoding == "declared"
        ]
        names = [feature.format_name(store.axis.format_duration) for feature in features[:NETWORK_FEATURES]]
        return cls(names, branches, declared)

    def build_fields(self, store: ColumnStore, features: Sequence[Feature]) -> dict[str, Node]:
        fields: dict[str, Node] = {
            name: Category() if feature.is_categorical else Number()
            for name, feature in zip(self.names, features, strict=False)
        }
        for anchor, column in self.declared:
            fields[f"{anchor}: {column}"] = store.tables[anchor.entity_table].types[column]
        for branch in self.branches:
            children = {
                str(value): Category() if value.operation == "category" else Number() for value in branch.values
            }
            fields[branch.name] = Branch(fields=children | {AGE: Number()}, n_layers=0)
        return fields

    def build_columns(
        self, store: ColumnStore, features: Sequence[Feature], matrix: np.ndarray, queries: Queries
    ) -> dict[str, pa.Array]:
        """Return the records' columns, given the `matrix` [F, Q] of `features`."""
        columns = {
            name: to_arrow(store, feature.table, feature.value, values)
            for name, feature, values in zip(self.names, features, matrix, strict=False)
        }
        resolver = AnchorResolver(store, queries)
        for anchor, column in self.declared:
            known_times = store.get_known_times(anchor.entity_table, column)
            rows = pl.Series(store.keep_known(known_times, resolver.get_rows(anchor), queries.cutoffs)).replace(
                -1, None
            )
            columns[f"{anchor}: {column}"] = (
                store.get_column(anchor.entity_table, column).gather(rows).rechunk().to_arrow()
            )
        for branch in self.branches:
            history = HistoryIndex.get_or_build(store, branch.path)
            first, stop = history.find_range(resolver.get_rows(branch.anchor), queries.cutoffs)
            counts = np.minimum(stop - first, branch.length)
            positions, cutoffs = concat_ranges(stop - counts, counts), queries.cutoffs.repeat(counts)  # [N]
            rows, table = history.get_rows(positions), branch.path.table
            members = {AGE: pa.array((cutoffs - history.get_times(positions)) / store.axis.day)}
            for value in branch.values:
                owner = str(value.via.parent) if value.via else table
                members[str(value)] = to_arrow(
                    store, owner, value, compute_row_values(store, table, value, rows, cutoffs)
                )
            items = pa.StructArray.from_arrays(list(members.values()), list(members))
            columns[branch.name] = pa.LargeListArray.from_arrays(counts_to_offsets(counts), items)
        return columns


def to_arrow(store: ColumnStore, table: str, value: Value | None, numbers: np.ndarray) -> pa.Array:
    """Return numbers with null for NaN, or a category's labels for their indices."""
    if value is None or value.operation != "category":
        return pa.array(numbers, from_pandas=True)
    labels = pa.array(store.specs[table].columns[value.column].labels, pa.string())
    return labels.take(pa.array(numbers, from_pandas=True).cast(pa.int32()))
