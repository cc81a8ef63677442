"""A table's rows ordered by key and time, so that any window of one key's history is a range of positions.

Q: queries. N: rows of the table.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import polars as pl
import pyarrow as pa

from relflow.errors import DataError, LimitError, SchemaError, suggest_name
from relflow.ragged import concat_ranges
from relflow.tables.keys import align_keys, to_key_series
from relflow.tables.timestamps import MISSING_TIME, Timestamps, find_first_exact_time

MAX_ROWS = 200_000_000
# Bounds the temporary arrays of work that is done in chunks.
CHUNK_ROWS = 1 << 20


def as_column_names(value: str | Iterable[str], option: str) -> list[str]:
    """One column name or several, as a non-empty list."""
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not names or not all(isinstance(name, str) for name in names):
        raise SchemaError(f"{option}={value!r} must be a column name or a list of them.")
    return names


def select_columns(table: pa.Table, columns: Sequence[str], description: str) -> pa.Table:
    """The named columns, or an error that suggests the nearest name."""
    for name in columns:
        if name not in table.column_names:
            advice = suggest_name(name, table.column_names) or f" Its columns are {table.column_names}."
            raise SchemaError(f"{description} has no column {name!r}.{advice}")
    return table.select(list(columns))


def read_time_column(table: pa.Table, column: str, description: str) -> Timestamps:
    return Timestamps.from_column(
        select_columns(table, [column], description)[0], f"Column {column!r} of {description}"
    )


def check_row_count(row_count: int, description: str, advice: str) -> None:
    if row_count > MAX_ROWS:
        raise LimitError(f"{description} would have {row_count:,} rows, and the limit is {MAX_ROWS:,}. {advice}")


def expand_ranges(low: np.ndarray, high: np.ndarray, description: str, advice: str) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate the ranges [low, high): every position in them, and the index of the range that each came from."""
    counts = high - low
    check_row_count(int(counts.sum()), description, advice)
    return concat_ranges(low, counts), np.repeat(np.arange(len(counts)), counts)


def iter_chunks(counts: np.ndarray) -> Iterator[slice]:
    """At least one consecutive slice of `counts`, each of which sums to about `CHUNK_ROWS`."""
    starts = np.flatnonzero(np.diff((counts.cumsum() - counts) // CHUNK_ROWS)) + 1
    for start, stop in pairwise([0, *starts.tolist(), len(counts)]):
        yield slice(start, stop)


class TimeIndex:
    """`rows` [N] lists each key's rows together, oldest first, with ties in the table's order.

    `low` and `high` bound each key's range of positions, and `times` [N] holds the time at each position. Rows with a
    null key are left out. With no key columns, all rows form one range.

    `visible_times`, from `compute_visible_times`, are searched in place of `times`.
    """

    def __init__(self, keys: pa.Table, times: np.ndarray | None, visible_times: np.ndarray | None = None) -> None:
        self.names = keys.column_names
        frame = _to_key_frame(keys)
        key_names = frame.columns
        frame, rows = frame.with_row_index("row"), pl.col("row")
        if times is not None:
            # Many small sorts stay in the CPU cache, where one large sort does not.
            frame, rows = frame.with_columns(time=times), rows.sort_by("time", maintain_order=True)
        groups = frame.drop_nulls().group_by(key_names, maintain_order=True).agg(rows)
        counts = groups["row"].list.len().to_numpy().astype(np.int64)
        self.keys = groups.select(key_names)
        self.rows = groups["row"].explode().to_numpy()
        self.times = self.exact_times = np.zeros(len(self.rows), np.int64) if times is None else times[self.rows]
        self.first_exact_time = MISSING_TIME
        if times is not None and visible_times is not None and visible_times is not times:
            self.times, self.first_exact_time = visible_times[self.rows], find_first_exact_time(times, visible_times)
        self.high = counts.cumsum()
        self.low = self.high - counts

    def find(self, keys: pa.Table, description: str) -> tuple[np.ndarray, np.ndarray]:
        """The range [low, high) of each of the `keys` [Q], which is empty for a key with no rows."""
        queries, indexed = _to_key_frame(keys), self.keys
        for key, query_name, own_name in zip(indexed.columns, keys.column_names, self.names, strict=False):
            try:
                query_keys, own_keys = align_keys(queries[key].alias(query_name), indexed[key].alias(own_name))
            except DataError as error:
                error.args = (f"{description}: {error}",)
                raise
            queries, indexed = queries.with_columns(**{key: query_keys}), indexed.with_columns(**{key: own_keys})
        ranges = indexed.with_columns(low=self.low, high=self.high)
        matches = queries.join(ranges, on=indexed.columns, how="left", maintain_order="left")
        if len(matches) > len(queries):
            message = f"{description} spells one value of the key {self.names} in several ways. Use one spelling."
            raise DataError(message, field=self.names[0])
        return matches["low"].fill_null(0).to_numpy(), matches["high"].fill_null(0).to_numpy()

    def search(self, low: np.ndarray, high: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        """In each range [Q], the first position whose time is at or after its bound, by vectorised binary search."""
        return _bisect_left(self.times, low, high, bounds)

    def search_window_start(
        self, low: np.ndarray, high: np.ndarray, starts: np.ndarray, cutoffs: np.ndarray
    ) -> np.ndarray:
        """As `search`, for history windows. Once a cutoff has seen a time of day, earlier midnights are exact too."""
        positions = self.search(low, high, starts)
        queries = np.flatnonzero(cutoffs > self.first_exact_time)
        positions[queries] = _bisect_left(self.exact_times, positions[queries], high[queries], starts[queries])
        return positions


def _bisect_left(values: np.ndarray, low: np.ndarray, high: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    low, high = low.copy(), high.copy()
    active = np.flatnonzero(low < high)
    while len(active):
        middle = (low[active] + high[active]) // 2
        is_before = values[middle] < bounds[active]
        low[active[is_before]] = middle[is_before] + 1
        high[active[~is_before]] = middle[~is_before]
        active = active[low[active] < high[active]]
    return low


def find_last_below(values: np.ndarray, stop: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """For each query [Q], the last index before `stop` at which `values` [N] is below its bound, or -1.

    Skips aligned blocks of 2**level values by their minimum, so that a query takes O(log N) steps.
    """
    minimums = [values]
    while len(minimums[-1]) > 1:
        minimums.append(np.minimum(minimums[-1][:-1:2], minimums[-1][1::2]))
    stop = stop.copy()
    match_levels = np.full(len(stop), -1)  # The level of the nearest block that holds a match, once one is found.
    for level, block_minimums in enumerate(minimums):
        queries = np.flatnonzero((match_levels < 0) & ((stop >> level) % 2 == 1))
        has_match = block_minimums[(stop[queries] >> level) - 1] < bounds[queries]
        match_levels[queries[has_match]] = level
        stop[queries[~has_match]] -= 1 << level
    for level, block_minimums in reversed(list(enumerate(minimums))):
        queries = np.flatnonzero(match_levels > level)
        has_match = block_minimums[(stop[queries] >> level) - 1] < bounds[queries]
        stop[queries[~has_match]] -= 1 << level
    return np.asarray(stop - 1)


def _to_key_frame(keys: pa.Table) -> pl.DataFrame:
    columns = keys.columns or [pa.array(np.zeros(keys.num_rows, np.int8))]
    return pl.DataFrame([to_key_series(column, f"key{index}") for index, column in enumerate(columns)])
