"""The value of each row, as it was known at a given time."""

import numpy as np

from relflow.pipeline.featurization.features import Value
from relflow.pipeline.featurization.histories import RANK_BITS, HistoryIndex
from relflow.pipeline.featurization.paths import Link
from relflow.pipeline.featurization.store import ALWAYS, ColumnStore

CALENDAR_OPERATIONS = ("hour", "weekday", "day_of_year", "date")


def compute_row_values(
    store: ColumnStore, table: str, value: Value, rows: np.ndarray, before: np.ndarray
) -> np.ndarray:
    """Return `value` for each of `rows`, from what was known before the times `before`. NaN stands for unknown."""
    if value.via is not None:
        table, rows = str(value.via.parent), store.follow_link(value.via, rows, before)
    if value.operation == "age":
        return np.divide(before - store.read_timestamps(table, value.column, rows, before), store.axis.day)
    if value.operation in CALENDAR_OPERATIONS:
        times = store.read_timestamps(table, value.column, rows, before) if value.column else before
        return store.axis.compute_calendar_part(times, value.operation)
    values = store.read_values(table, value.column, rows, before)
    if value.operation == "product":
        return np.multiply(values, store.read_values(table, value.argument, rows, before), dtype=np.float64)
    if value.operation == "exceeds":
        return np.where(np.isnan(values), values, values > np.float32(value.argument))
    if value.operation == "equals":
        code = store.specs[table].columns[value.column].labels.index(value.argument)
        return (values == code).astype(np.float32)
    return values


class HistoryRows:
    """The rows at some `positions` of a history. Each row's values are those known at its own time."""

    def __init__(self, store: ColumnStore, history: HistoryIndex, positions: np.ndarray) -> None:
        self.store, self.history, self.positions = store, history, positions
        self.rows, self.times = history.get_rows(positions), history.get_times(positions)
        self.before = np.minimum(self.times, -ALWAYS) + 1

    def compute_values(self, value: Value) -> np.ndarray:
        """Return `value` for each row. For `new_key`, the positions must include all earlier rows of each anchor."""
        store, history, table = self.store, self.history, self.history.path.table
        if value.operation in ("gap", "new_day"):
            previous = self.positions - 1
            has_previous = history.get_anchors(previous) == history.get_anchors(self.positions)
            previous_times = history.get_times(previous)
            if value.operation == "gap":
                return np.where(has_previous & (previous >= 0), (self.times - previous_times) / store.axis.day, np.nan)
            return (~has_previous | (self.times // store.axis.day > previous_times // store.axis.day)).astype(
                np.float32
            )
        if value.operation == "new_key":
            link = Link(table, (value.column,), store.tables[table].foreign_keys[value.column])
            parents = store.follow_link(link, self.rows, self.before)
            pairs, pair_index = np.unique(
                history.get_anchors(self.positions) << RANK_BITS | parents + 1, return_inverse=True
            )
            first_positions = np.full(len(pairs), len(history.codes))
            np.minimum.at(first_positions, pair_index, self.positions)
            return ((first_positions[pair_index] == self.positions) & (parents >= 0)).astype(np.float32)
        return compute_row_values(store, table, value, self.rows, self.before)
