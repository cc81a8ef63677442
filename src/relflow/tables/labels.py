"""Labels: an expression reduced over the events that follow each cutoff.

S: snapshots. W: the events in their label windows, end to end.
"""

import numpy as np
import polars as pl
import pyarrow as pa

from relflow.errors import LimitError, SchemaError
from relflow.io.arrow_types import convert_columns, to_polars_compatible
from relflow.ragged import concat_ranges
from relflow.tables.durations import shift_times
from relflow.tables.item_types import widen_column
from relflow.tables.roles import DEFAULT_CUTOFF
from relflow.tables.time_index import TimeIndex, iter_chunks, select_columns
from relflow.tables.timestamps import Timestamps

EVENTS = "the table of events"
MAX_WINDOW_ROWS = 2_000_000_000
WINDOW_COLUMN = "__window"


def parse_expression(expression: pl.Expr | str, description: str) -> pl.Expr:
    """A Polars expression, or SQL text as one."""
    if isinstance(expression, pl.Expr):
        return expression
    if not isinstance(expression, str):
        raise SchemaError(f"{description} must be a Polars expression or SQL text, not {expression!r}.")
    try:
        return pl.sql_expr(expression)
    except pl.exceptions.PolarsError as error:
        raise SchemaError(f"{description} is not a valid SQL expression: {expression!r}. {error}") from error


def to_polars_frame(columns: dict[str, pa.Array | pa.ChunkedArray]) -> pl.DataFrame:
    return pl.DataFrame(convert_columns(pa.table(columns), to_polars_compatible))


def compute_label(
    name: str,
    expression: pl.Expr | str,
    events: pa.Table,
    index: TimeIndex,
    low: np.ndarray,
    high: np.ndarray,
    cutoffs: np.ndarray,
    horizon: str,
    times: Timestamps,
    time_column: str,
) -> pa.ChunkedArray:
    """Reduce the `events` with `cutoff <= time < cutoff + horizon` to one value for each of the `cutoffs` [S].

    `low` and `high` [S] are the entities' ranges in `index`, and `times` is the column `time_column` of `events`.
    """
    expression = parse_expression(expression, f"The label {name!r}")
    high = index.search(low, high, shift_times(cutoffs, horizon, times.zone))
    low = index.search(low, high, cutoffs)
    counts = high - low
    if (row_count := int(counts.sum())) > MAX_WINDOW_ROWS:
        raise LimitError(
            f"The label windows would have {row_count:,} rows, and the limit is {MAX_WINDOW_ROWS:,}. "
            "Choose a longer every= or a shorter horizon=."
        )
    names = set(expression.meta.root_names())
    inputs = select_columns(events, sorted(names - {DEFAULT_CUTOFF, time_column}), EVENTS)
    input_columns = {column: widen_column(inputs[column]) for column in inputs.column_names}

    def reduce_windows(chunk: slice) -> pl.Series:
        rows = index.rows[concat_ranges(low[chunk], counts[chunk])]  # [W]
        window_index = np.repeat(np.arange(len(counts[chunk])), counts[chunk])
        columns = {column: values.take(rows) for column, values in input_columns.items()}
        columns[DEFAULT_CUTOFF] = times.to_arrow(cutoffs[chunk][window_index])
        columns[time_column] = times.to_arrow(times.values[rows])
        return _reduce_windows(name, expression, to_polars_frame(columns), window_index, counts[chunk] > 0)

    values = pl.concat([reduce_windows(chunk).to_frame() for chunk in iter_chunks(counts)], how="vertical_relaxed")
    return pa.chunked_array([values.to_series().rechunk().to_arrow()])


def _reduce_windows(
    name: str, expression: pl.Expr, windows: pl.DataFrame, window_index: np.ndarray, has_events: np.ndarray
) -> pl.Series:
    """Reduce `windows` [W] by `window_index` [W]. Where `has_events` [S] is false, reduce no rows."""
    try:
        empty_value = windows.clear().select(value=expression)
        if len(empty_value) != 1:
            raise SchemaError(
                f"The label {name!r} gives a value for each event, and it must give one for the window. "
                "End it with an aggregate such as .any(), .sum() or .implode()."
            )
        groups = windows.group_by(pl.Series(WINDOW_COLUMN, window_index).set_sorted(), maintain_order=True)
        values = pl.concat([empty_value, groups.agg(value=expression).select("value")], how="vertical_relaxed")
    except pl.exceptions.PolarsError as error:
        raise SchemaError(f"The label {name!r} cannot be computed: {error}") from error
    return values.to_series().gather(has_events.cumsum() * has_events)
