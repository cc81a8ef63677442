"""Which entities have a snapshot at each cutoff.

E: entities. C: cutoffs. S: snapshots.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl
import pyarrow as pa

from relflow.errors import DataError, SchemaError
from relflow.ragged import concat_ranges
from relflow.tables.durations import shift_times
from relflow.tables.embedded_times import EmbeddedTimes, find_embedded_times
from relflow.tables.input_table import InputTable
from relflow.tables.item_types import widen_column
from relflow.tables.labels import to_polars_frame
from relflow.tables.roles import DEFAULT_CUTOFF
from relflow.tables.time_index import TimeIndex, check_row_count, iter_chunks, select_columns
from relflow.tables.timestamps import Timestamps, compute_visible_times
from relflow.time_parsing import MISSING_TIME

ENTITIES = "the table of entities"


@dataclass(frozen=True)
class Population:
    """The entities [E] that may have snapshots, in output order."""

    table: pa.Table
    index: TimeIndex  # Of the events.
    low: np.ndarray  # Each entity's range of events in `index`.
    high: np.ndarray
    start_times: np.ndarray  # An entity exists at every cutoff after this.
    # With no creation time: the entities' timestamps, which may show that one did not exist yet.
    embedded_times: tuple[EmbeddedTimes, ...] = ()

    @classmethod
    def from_events(cls, keys: pa.Table, index: TimeIndex) -> Population:
        """The entities that have events, each from its first event on."""
        # Ordering by the row of the first event keeps later rows from moving earlier snapshots.
        order = index.rows[index.low].argsort()
        low = index.low[order]
        return cls(keys.take(index.rows[low]), index, low, index.high[order], index.times[low])

    @classmethod
    def from_table(
        cls,
        entities: InputTable,
        keys: pa.Table,
        created_at: str | Literal[False] | None,
        index: TimeIndex,
        times: Timestamps,
    ) -> Population:
        """The rows of `entities`. One whose `created_at` is null exists from its first event on."""
        own_index = TimeIndex(keys, None)
        if (is_repeated := own_index.high - own_index.low > 1).any():
            row = int(own_index.rows[own_index.low[is_repeated.argmax()] + 1])
            message = f"Row {row} of {ENTITIES} repeats the key {keys[row : row + 1].to_pylist()[0]}. Remove it."
            raise DataError(message, field=keys.column_names[0], row=row)
        low, high = index.find(keys, ENTITIES)
        start_times = np.full(keys.num_rows, MISSING_TIME)  # It stays so where the key is null.
        rows = own_index.rows
        if created_at:
            start_times[rows] = compute_visible_times(entities.read_times(created_at).align_to(times))[rows]
            undated_rows = np.flatnonzero((start_times == MISSING_TIME) & (low < high))
            start_times[undated_rows] = index.times[low[undated_rows]]
        else:
            start_times[rows] = np.iinfo(np.int64).min
        if created_at is not None:
            return cls(entities.table, index, low, high, start_times)
        embedded_times = find_embedded_times(entities.table, [(name,) for name in keys.column_names], times)
        return cls(entities.table, index, low, high, start_times, tuple(embedded_times))

    def select_snapshots(
        self, cutoffs: np.ndarray, times: Timestamps, where: pl.Expr | None, active_within: str | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The entity index and the cutoff of each snapshot [S], ordered by cutoff. `cutoffs` [C] is ascending."""
        first_steps = cutoffs.searchsorted(self.start_times, side="right")
        counts = len(cutoffs) - first_steps
        names = set() if where is None else set(where.meta.root_names())
        inputs = select_columns(self.table, sorted(names - {DEFAULT_CUTOFF}), ENTITIES)
        input_columns = {name: widen_column(inputs[name]) for name in inputs.column_names}
        if where is not None and names and DEFAULT_CUTOFF not in names:
            counts, where = counts * _evaluate_filter(where, input_columns), None
        check_row_count(int(counts.sum()), "The snapshots", "Choose a longer every=.")
        window_starts = shift_times(cutoffs, f"-{active_within}", times.zone) if active_within else None

        entity_chunks, step_chunks = [], []
        for chunk in iter_chunks(counts):
            entities = np.repeat(np.arange(chunk.start, chunk.stop), counts[chunk])
            steps = concat_ranges(first_steps[chunk], counts[chunk])
            if window_starts is not None:
                low, high = self.low[entities], self.high[entities]
                positions = self.index.search_window_start(low, high, window_starts[steps], cutoffs[steps])
                is_active = positions < high
                is_active[is_active] = self.index.times[positions[is_active]] < cutoffs[steps[is_active]]
                entities, steps = entities[is_active], steps[is_active]
            if where is not None:
                columns = {name: column.take(entities) for name, column in input_columns.items()}
                is_selected = _evaluate_filter(where, columns | {DEFAULT_CUTOFF: times.to_arrow(cutoffs[steps])})
                entities, steps = entities[is_selected], steps[is_selected]
            if window_starts is None:
                self._require_existence(entities, cutoffs[steps])
            entity_chunks.append(entities)
            step_chunks.append(steps)
        steps = np.concatenate(step_chunks)
        order = steps.argsort(kind="stable")
        return np.concatenate(entity_chunks)[order], cutoffs[steps[order]]

    def _require_existence(self, entities: np.ndarray, cutoffs: np.ndarray) -> None:
        for times in self.embedded_times:
            if (is_future := times.visible_times[entities] >= cutoffs).any():
                row, column = int(entities[is_future.argmax()]), ".".join(times.path)
                raise DataError(
                    f"Row {row} of {ENTITIES} may not have existed at a cutoff: its {column!r} is not before it. Pass "
                    "created_at= with the column of creation times, or created_at=False if all have always existed.",
                    field=column,
                    row=row,
                )


def _evaluate_filter(where: pl.Expr, columns: dict[str, pa.Array]) -> np.ndarray:
    frame = to_polars_frame(columns)
    try:
        mask = frame.with_columns(__mask=where)["__mask"]
    except pl.exceptions.PolarsError as error:
        raise SchemaError(f"where= cannot be computed: {error}") from error
    if mask.dtype != pl.Boolean:
        raise SchemaError(f"where= gives {mask.dtype}, and it must give true or false for each entity.")
    return mask.fill_null(False).to_numpy()
