"""A database as NumPy columns, of which every read names the time before which a value must have been known.

Rows keep their source order. The row -1 stands for none. Times are integers: a value is visible iff its time is less
than the reader's `before`.
"""

from collections.abc import Callable, Hashable, Mapping
from functools import wraps
from typing import Concatenate

import numpy as np
import polars as pl

from relflow.errors import DataError, suggest_name
from relflow.pipeline.databases.columns import match_key_type
from relflow.pipeline.databases.database import Database
from relflow.pipeline.featurization.paths import Link, LinkGraph
from relflow.pipeline.featurization.table_specs import (
    MAX_LABELS,
    TableSpec,
    find_label_indices,
    get_type_family,
    infer_column_spec,
)
from relflow.pipeline.featurization.time_axis import TimeAxis
from relflow.tables.keys import find_key_rows, normalize_keys
from relflow.tables.timestamps import MISSING_TIME, Timestamps, compute_visible_times

ALWAYS = -(1 << 62)
NUMBER_LIMIT = 1e18
# An undated table with a dated parent also waits for its first dated child if at least this share of its rows has one.
CHILD_COVERAGE = 0.9


def memoize[**P, R](method: Callable[Concatenate[ColumnStore, P], R]) -> Callable[Concatenate[ColumnStore, P], R]:
    """Keep a method's results for the life of the store."""

    @wraps(method)
    def lookup(store: ColumnStore, /, *arguments: P.args, **options: P.kwargs) -> R:
        key = method, arguments
        if key not in store.cache:
            store.cache[key] = method(store, *arguments, **options)
        return store.cache[key]  # type: ignore[return-value]

    return lookup


def take_rows(values: np.ndarray, rows: np.ndarray, default: float) -> np.ndarray:
    """Return `values[rows]`, with `default` where a row is -1."""
    return np.where(rows >= 0, values[rows], default) if len(values) else np.full(rows.shape, default, values.dtype)


class ColumnStore:
    def __init__(self, database: Database, specs: Mapping[str, TableSpec], axis: TimeAxis) -> None:
        self.database, self.tables, self.specs, self.axis = database, database.tables, specs, axis
        self.graph = LinkGraph(
            {
                name: {key: parent for key, parent in table.foreign_keys.items() if key not in specs[name].excluded}
                for name, table in self.tables.items()
            }
        )
        self.cache: dict[Hashable, object] = {}
        self.scans: dict[Hashable, object] = {}

    @classmethod
    def create(cls, database: Database, axis: TimeAxis, excluded: Mapping[tuple[str, str], str]) -> ColumnStore:
        """Return a store for a fit, which knows how rows are dated and has no value columns yet."""
        specs = {name: TableSpec() for name in database.tables}
        for (name, column), reason in excluded.items():
            specs[name].excluded[column] = reason
        store = cls(database, specs, axis)
        for name, table in database.tables.items():
            specs[name].dated_by = [] if table.time else store.choose_dating_links(name)
        return store

    def choose_dating_links(self, table: str) -> list[Link]:
        links = [link for link in self.graph.child_links[table] if self.tables[link.table].time]
        if not links or not self.is_dated(table):
            return links
        has_child = self.get_first_child_times(table, tuple(links)) < MISSING_TIME
        return links if has_child.sum() >= CHILD_COVERAGE * len(has_child) else []

    def fit_columns(self, before: int) -> None:
        """Choose each column's encoding and labels from the values that were known before `before`."""
        for name, table in self.tables.items():
            frame, spec = table.read(), self.specs[name]
            # The key of a small lookup table, such as a carrier's code, is its most informative attribute.
            is_lookup = not table.time and len(frame) <= MAX_LABELS
            skipped = {table.time, None if is_lookup else table.primary_key, *table.foreign_keys, *spec.excluded}
            is_created = self.get_creation_times(name) < before
            for column in (column for column in frame if column.name not in skipped):
                declared = (
                    "category"
                    if column.name == table.primary_key
                    else getattr(table.types.get(column.name), "type", None)
                )
                known_times = self.get_known_times(name, column.name) if column.name in table.known_at else None
                values = column.filter(is_created if known_times is None else is_created & (known_times < before))
                if column.name == table.primary_key:  # Its labels are ordered by how often other tables refer to them.
                    links = self.graph.child_links[name]
                    rows = [self.get_link_rows(link)[self.get_event_times(link.table) < before] for link in links]
                    references = np.concatenate([np.flatnonzero(is_created), *rows])
                    values = column.gather(references[references >= 0])
                if column_spec := infer_column_spec(values, declared):
                    spec.columns[column.name] = column_spec

    def get_column(self, table: str, column: str) -> pl.Series:
        frame, spec = self.tables[table].read(), self.specs[table].columns.get(column)
        if column not in frame.schema:
            hint = suggest_name(column, frame.schema.keys() - self.specs[table].columns.keys() or frame.schema)
            raise DataError(f"Table {table!r} has no column {column!r}.{hint}", field=column)
        values = frame[column]
        if spec and values.null_count() < len(values) and (family := get_type_family(values.dtype)) != spec.family:
            raise DataError(
                f"Column {column!r} of table {table!r} holds {family}, but held {spec.family} in training. "
                "Convert it, or fit the pipeline again.",
                field=column,
            )
        return values

    # Times

    @memoize
    def get_timestamps(self, table: str, column: str) -> Timestamps:
        return self.axis.read_times(self.get_column(table, column), f"Column {column!r} of table {table!r}")

    @memoize
    def get_passing_times(self, table: str, column: str) -> np.ndarray:
        """Return when each timestamp of a column is over, which for a date is the end of its day."""
        return compute_visible_times(self.get_timestamps(table, column))

    @memoize
    def get_creation_times(self, table: str) -> np.ndarray:
        """Return when each row became readable as an entity or a parent."""
        declaration = self.tables[table]
        if declaration.time is False:
            return np.broadcast_to(ALWAYS, len(declaration.read()))
        return self.get_inherited_times(table, ())

    @memoize
    def get_inherited_times(self, table: str, visited: tuple[str, ...]) -> np.ndarray:
        """Return each row's own time or, in an undated table, the latest time of the rows that it refers to."""
        if self.tables[table].time:
            return self.get_own_times(table)
        times = np.full(len(self.tables[table].read()), ALWAYS)
        for link in self.graph.parent_links[table]:
            if link.parent not in (table, *visited) and self.is_dated(str(link.parent), (*visited, table)):
                parent_times = self.get_inherited_times(str(link.parent), (*visited, table))
                # A reference to a missing row may be one to a later row, so it is never visible.
                inherited = take_rows(parent_times, self.get_link_rows(link), MISSING_TIME)
                has_key = self.get_column(table, link.columns[0]).is_not_null().to_numpy()
                np.maximum(times, inherited, out=times, where=has_key)
        return times

    @memoize
    def get_own_times(self, table: str) -> np.ndarray:
        """Return each row's time or, where that is null, the time of the first dated row that refers to it."""
        times = self.get_passing_times(table, str(self.tables[table].time))
        if times.max(initial=0) < MISSING_TIME:
            return times
        first_times = np.full(len(times) + 1, MISSING_TIME)  # The last element takes the row -1.
        for link in self.graph.child_links[table]:
            if isinstance(column := self.tables[link.table].time, str):
                child_times, known_times = self.get_passing_times(link.table, column), self.get_link_times(link)
                child_times = child_times if known_times is None else np.maximum(child_times, known_times)
                np.minimum.at(first_times, self.get_link_rows(link), child_times)
        return np.where(times == MISSING_TIME, first_times[:-1], times)

    def is_dated(self, table: str, visited: tuple[str, ...] = ()) -> bool:
        parents = {str(link.parent) for link in self.graph.parent_links[table]} - {table, *visited}
        return bool(self.tables[table].time) or any(self.is_dated(parent, (*visited, table)) for parent in parents)

    @memoize
    def get_first_child_times(self, table: str, links: tuple[Link, ...]) -> np.ndarray:
        times = np.full(len(self.tables[table].read()) + 1, MISSING_TIME)  # The last element takes the row -1.
        for link in links:
            child_times, known_times = self.get_inherited_times(link.table, ()), self.get_link_times(link)
            child_times = child_times if known_times is None else np.maximum(child_times, known_times)
            np.minimum.at(times, self.get_link_rows(link), child_times)
        return times[:-1]

    @memoize
    def get_event_times(self, table: str) -> np.ndarray:
        """Return when each row joined the histories of its parents."""
        times, links = self.get_inherited_times(table, ()), tuple(self.specs[table].dated_by)
        return np.maximum(times, self.get_first_child_times(table, links)) if links else times

    @memoize
    def get_known_times(self, table: str, column: str) -> np.ndarray | None:
        """Return when each value of a column became known, or None if that is together with its row."""
        declaration = self.tables[table]
        if (when := declaration.known_at.get(column)) is not None:
            if when in declaration.read().schema:
                return self.get_passing_times(table, str(when))
            return self.axis.shift_times(self.get_event_times(table), when)
        is_timestamp = isinstance(self.get_column(table, column).dtype, pl.Datetime | pl.Date)
        is_outcome = is_timestamp and column not in (*declaration.future, *declaration.key_columns)
        return self.get_passing_times(table, column) if is_outcome or column in declaration.known_at.values() else None

    @memoize
    def get_link_times(self, link: Link) -> np.ndarray | None:
        known = [times for column in link.columns if (times := self.get_known_times(link.table, column)) is not None]
        return np.maximum.reduce(known) if known else None

    @memoize
    def get_time_order(self, table: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows by time, and their times. Ties go by primary key, or else by what the row shows at once."""
        declaration, times = self.tables[table], self.get_event_times(table)
        names = sorted(self.tables[table].read().schema.keys() - {declaration.time, *self.specs[table].excluded})
        keys = [
            self.get_column(table, name)
            for name in ([declaration.primary_key] if declaration.primary_key else names)
            if self.get_known_times(table, name) is None
        ]
        columns = [pl.Series(times), *(key for key in keys if not key.dtype.is_nested())]
        frame = pl.DataFrame({str(index): column for index, column in enumerate(columns)})
        order = frame.select(pl.arg_sort_by(frame.columns)).to_series().to_numpy()
        return order, times if (times[1:] >= times[:-1]).all() else times[order]

    # Keys and values

    @memoize
    def get_link_rows(self, link: Link) -> np.ndarray:
        """Return each row's parent row, or the index of its group."""
        columns = [self.get_column(link.table, column) for column in link.columns]
        if link.parent is not None:
            return self.find_rows(link.parent, columns[0]).astype(np.int32)
        ranks = pl.when(pl.all_horizontal(pl.all().is_not_null())).then(pl.struct(pl.all()).rank("dense"))
        return pl.DataFrame(columns).select(ranks.cast(pl.Int32).fill_null(0) - 1).to_series().to_numpy()

    def find_rows(self, table: str, keys: pl.Series) -> np.ndarray:
        """Return the row of each of `keys`, or -1."""
        dtype, row_count = self.get_keys(table).dtype, len(self.get_keys(table))
        is_comparable = (keys.dtype.is_integer() and dtype.is_integer()) or keys.dtype == dtype == pl.String
        if not is_comparable or not 0 < len(keys) < row_count // 16:
            return find_key_rows(match_key_type(keys, self.get_keys(table)), self.get_keys(table))
        # For a few keys, binary search is much faster than a join.
        sorted_keys, keys = self.get_sorted_keys(table), normalize_keys(keys).cast(dtype, strict=False)
        positions = sorted_keys.search_sorted(keys).to_numpy().clip(max=row_count - 1)
        return np.where(
            sorted_keys.gather(positions).eq_missing(keys).to_numpy(), self.get_key_order(table)[positions], -1
        )

    def get_keys(self, table: str) -> pl.Series:
        return self.get_column(table, str(self.tables[table].primary_key))

    @memoize
    def get_key_order(self, table: str) -> np.ndarray:
        return normalize_keys(self.get_keys(table)).arg_sort().to_numpy().astype(np.int64)

    @memoize
    def get_sorted_keys(self, table: str) -> pl.Series:
        return normalize_keys(self.get_keys(table)).gather(self.get_key_order(table))

    @memoize
    def get_values(self, table: str, column: str) -> np.ndarray:
        """Return a column as float32: a category as the index of its label, and NaN for anything unknown."""
        values, spec = self.get_column(table, column), self.specs[table].columns[column]
        if values.null_count() == len(values):
            return np.full(len(values), np.nan, np.float32)
        if spec.encoding == "category":
            distinct = values.drop_nulls().unique()
            codes = find_label_indices(distinct, spec.labels)
            values = values.replace_strict(distinct, np.where(codes >= 0, codes, np.nan), default=None)
        elif spec.encoding == "length":
            values = values.arr.to_list() if values.dtype == pl.Array else values
            values = values.str.len_chars() if values.dtype == pl.String else values.list.len()
        elif spec.family == "durations":
            values = values.dt.total_microseconds() / 1e6
        elif spec.family == "Time":
            values = values.to_physical() / 3.6e12
        numbers = values.cast(pl.Float32, strict=False).to_numpy()
        return np.where(np.isfinite(numbers), numbers.clip(-NUMBER_LIMIT, NUMBER_LIMIT), np.float32(np.nan))

    # Point-in-time reads

    def keep_created(self, table: str, rows: np.ndarray, before: np.ndarray) -> np.ndarray:
        """Replace by -1 the rows that did not exist yet."""
        return np.where(take_rows(self.get_creation_times(table), rows, MISSING_TIME) < before, rows, -1)

    def keep_known(self, known_times: np.ndarray | None, rows: np.ndarray, before: np.ndarray) -> np.ndarray:
        return rows if known_times is None else np.where(take_rows(known_times, rows, MISSING_TIME) < before, rows, -1)

    def follow_link(self, link: Link, rows: np.ndarray, before: np.ndarray) -> np.ndarray:
        parents = take_rows(self.get_link_rows(link), self.keep_known(self.get_link_times(link), rows, before), -1)
        return parents if link.parent is None else self.keep_created(link.parent, parents, before)

    def read_values(self, table: str, column: str, rows: np.ndarray, before: np.ndarray) -> np.ndarray:
        rows = self.keep_known(self.get_known_times(table, column), rows, before)
        return take_rows(self.get_values(table, column), rows, np.nan)

    def read_timestamps(self, table: str, column: str, rows: np.ndarray, before: np.ndarray) -> np.ndarray:
        """Return timestamps as float64, with NaN where there is none."""
        rows = self.keep_known(self.get_known_times(table, column), rows, before)
        times = take_rows(self.get_timestamps(table, column).values, rows, MISSING_TIME)
        return np.where(times == MISSING_TIME, np.nan, times)
