"""One point-in-time join: which rows of a related table, and which of their values, each cutoff may see.

P: parent rows. N: their items, end to end. T: rows of the related table. An item appears once for each parent row.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from relflow.errors import DataError, SchemaError
from relflow.ragged import counts_to_offsets
from relflow.tables.aggregates import JoinedAggregate, compute_window_statistic, read_numbers
from relflow.tables.durations import DAY, DURATION, choose_calendar_zone, parse_duration, shift_times
from relflow.tables.embedded_times import EmbeddedTimes, MemberPath, find_embedded_times, hide_member
from relflow.tables.input_table import InputTable, select_join_keys
from relflow.tables.item_types import truncate_nanoseconds, widen_column
from relflow.tables.related import Aggregate, Related
from relflow.tables.roles import ColumnRoles, ListRoles
from relflow.tables.time_index import TimeIndex, expand_ranges, find_last_below
from relflow.tables.timestamps import Timestamps, adopt_midnight_zone, compute_visible_times, find_first_exact_time
from relflow.time_parsing import MISSING_TIME

type Columns = dict[str, pa.Array | pa.ChunkedArray]
# For each column of a table, the source row of every gathered value, or null where the value is hidden.
type RowIndices = Mapping[str, pa.Array]


def append_joins(
    columns: Columns, joins: Sequence[Join], parent_rows: RowIndices, parent_count: int, cutoffs: np.ndarray | None
) -> None:
    """Add each join's output to the parent's `columns` [P]."""
    for join in joins:
        for name, column in join.build_columns(parent_rows, parent_count, cutoffs).items():
            if name in columns:
                raise SchemaError(f"{join.path} would replace its parent's column {name!r}. Give it another name.")
            columns[name] = column


class Join:
    """A `Related`, validated against its tables and indexed. `cutoffs` is the root table's cutoff column."""

    def __init__(self, name: str, path: str, related: Related, parent: InputTable, cutoffs: Timestamps | None) -> None:
        if cutoffs is None and (related.within or related.known_at):
            raise SchemaError(f"{path} has within= or known_at=, which need a cutoff. Pass cutoff= to nest.")
        self.name, self.path, self.related = name, path, related
        child_keys = [key for child in related.children.values() for key in child.parent_keys]
        other_names = [related.time, *related.known_at, *related.known_at.values(), *related.future]
        other_names += [aggregate.column for aggregate in related.aggregates.values()]
        self.source = InputTable(
            related.table, path, [*related.keys, *child_keys], [*other_names, *(related.columns or ())]
        )
        self.source.select([*related.known_at, *related.future, *(related.columns or ())])
        self.parent_keys, keys = select_join_keys(parent, related.parent_keys, self.source, related.keys)
        self.children = [
            Join(child_name, f"{path}.{child_name}", child, self.source, cutoffs)
            for child_name, child in related.children.items()
        ]
        value_names = [name for name in self.source.table.column_names if name not in related.keys]
        self.output_names = related.columns or value_names or related.keys
        self.gathered_names = list(dict.fromkeys([*self.output_names, *child_keys]))

        times = None if related.time is None else self._read_times(related.time, cutoffs)
        row_times = None if times is None else self._compute_row_times(times)
        self.zone = choose_calendar_zone(times.zone if times else None, cutoffs.zone if cutoffs else None)
        self.within = cutoffs.resolve_duration(related.within, "within") if cutoffs and related.within else None
        # For each column that is hidden for a while, each value's visible time [T].
        self.known_times = {} if cutoffs is None else self._compute_known_times(times, row_times, cutoffs)
        self.embedded_times = [] if cutoffs is None else self._find_embedded_times(row_times, cutoffs)
        if times is None:
            row_times = self._find_first_child_times()
        self.is_timed = row_times is not None
        self.index = TimeIndex(keys, row_times if times is None else times.values, row_times)
        if related.one and not self.is_timed:
            self._require_unique_keys(keys)
        self.aggregates = {key: self._read_aggregate(key, each, cutoffs) for key, each in related.aggregates.items()}
        self.time_unit = 1 if cutoffs and cutoffs.is_steps else DAY

    def _read_times(self, column: str, cutoffs: Timestamps | None) -> Timestamps:
        times = self.source.read_times(column)
        return times if cutoffs is None else adopt_midnight_zone(times.align_to(cutoffs), cutoffs.zone)

    def _compute_row_times(self, times: Timestamps) -> np.ndarray:
        # The cutoff of an earlier snapshot is an exact moment, even at midnight.
        return times.values if self.related.time == self.source.roles.cutoff else compute_visible_times(times)

    def _compute_known_times(
        self, own_times: Timestamps | None, row_times: np.ndarray | None, cutoffs: Timestamps
    ) -> dict[str, np.ndarray]:
        known_times: dict[str, np.ndarray] = {}

        def hide_until(column: str, times: np.ndarray) -> None:
            known_times[column] = np.maximum(known_times[column], times) if column in known_times else times

        for column, when in self.related.known_at.items():
            if isinstance(when, str) and (when in self.source.table.column_names or not DURATION.fullmatch(when)):
                times = compute_visible_times(self._read_times(when, cutoffs), row_times)
                hide_until(column, times)
                # A time of arrival after the cutoff reveals as much as the delay that it dates.
                if when not in (*self.related.future, *self.related.keys, self.related.time):
                    hide_until(when, times)
            elif own_times is None or row_times is None:
                raise SchemaError(f"{self.path} hides {column!r} for a duration, which needs time= to count from.")
            else:
                delay = cutoffs.resolve_duration(parse_duration(when, "known_at"), "known_at")
                # The delay counts from the end of the day only while the time column may hold dates.
                first_exact_time = find_first_exact_time(own_times.values, row_times)
                exact_times = np.maximum(shift_times(own_times.values, delay, self.zone), first_exact_time)
                hide_until(column, np.minimum(shift_times(row_times, delay, self.zone), exact_times))

        roles = self.source.roles
        if roles.horizon and (labels := [label for label in roles.labels if label in self.gathered_names]):
            if not (start_column := roles.cutoff or self.related.time):
                raise SchemaError(
                    f"{self.path} holds the labels {labels}, but not the cutoff at which their horizon starts. "
                    "Pass that column as time=, or leave the labels out with columns=."
                )
            starts = self._read_times(start_column, cutoffs).values
            ends = shift_times(starts, cutoffs.resolve_duration(roles.horizon, "horizon"), roles.zone)
            for label in labels:
                hide_until(label, ends - 1)  # The label window excludes its end, so a cutoff there may see the label.
        return known_times

    def _find_embedded_times(self, row_times: np.ndarray | None, cutoffs: Timestamps) -> list[EmbeddedTimes]:
        related = self.related
        # With no time=, even a column that is left out of the items can show that a row is from the future.
        table = self.source.select(self.gathered_names) if related.time or related.is_static else self.source.table
        exempt = [(name,) for name in (*related.keys, *related.future, related.time or "")]
        if related.time is None:
            exempt += [(name,) for name in self.known_times]
        return find_embedded_times(table, {*exempt, *self.source.roles.future}, cutoffs, row_times)

    def _find_first_child_times(self) -> np.ndarray | None:
        """A row with no time of its own dates from its first timed child. `one=True` joins take no part in this."""
        timed_children = [child for child in self.children if child.is_timed and not child.related.one]
        if self.related.one or self.related.is_static or not timed_children:
            return None
        first_times = np.full(self.source.table.num_rows, MISSING_TIME)
        for child in timed_children:
            low, high = child.index.find(child.parent_keys, child.path)
            rows = np.flatnonzero(low < high)
            # A child is not visible before the key that leads to it.
            key_times = [self.known_times[key][rows] for key in child.related.parent_keys if key in self.known_times]
            first_times[rows] = np.minimum(first_times[rows], np.max([child.index.times[low[rows]], *key_times], 0))
        return first_times

    def _require_unique_keys(self, keys: pa.Table) -> None:
        is_repeated = self.index.high - self.index.low > 1
        if is_repeated.any():
            row = int(self.index.rows[self.index.low[is_repeated.argmax()] + 1])
            raise DataError(
                f"{self.path} has one=True, but row {row} repeats the key {keys[row : row + 1].to_pylist()[0]}. "
                "Remove the duplicates, or pass time= to take the newest.",
                field=self.path,
                row=row,
            )

    def get_roles(self) -> ColumnRoles:
        """The `lists` and `future` roles of the columns that this join adds, with paths from its parent."""
        related = self.related
        future = tuple((name,) for name in related.future)
        roles = ColumnRoles(lists=self.source.roles.lists, future=self.source.roles.future + future)
        roles = roles.restrict_to(set(self.output_names))
        for child in self.children:
            roles = roles.merge(child.get_roles())

        def prefix_path(path: MemberPath) -> MemberPath:
            return (f"{self.name}_{path[0]}", *path[1:]) if related.one else (self.name, *path)

        lists = [replace(each, path=prefix_path(each.path)) for each in roles.lists]
        if not related.one and (related.time or related.last):
            lists.insert(0, ListRoles((self.name,), related.time, related.last, self.within))
        return ColumnRoles(lists=tuple(lists), future=tuple(map(prefix_path, roles.future)))

    def build_columns(self, parent_rows: RowIndices, parent_count: int, cutoffs: np.ndarray | None) -> Columns:
        """The columns [P] that this join adds to its parent, as seen from `cutoffs` [P]."""
        first, high = self._find_histories(parent_rows, parent_count, cutoffs)
        aggregates = self._build_aggregates(first, high, cutoffs)
        low = self._find_window_start(first, high, cutoffs, self.within)
        last = 1 if self.related.one else self.related.last
        start = np.maximum(low, high - min(last, len(self.index.rows))) if last else low
        positions, parent_index = expand_ranges(start, high, self.path, "Narrow it with last= or within=.")  # [N], [N]
        item_cutoffs = None if cutoffs is None else cutoffs[parent_index]
        items = self._build_items(positions, low[parent_index] if self.related.one else None, item_cutoffs)

        offsets = counts_to_offsets(high - start)  # [P + 1]
        if self.related.one:
            matches = pa.array(offsets[:-1], mask=start == high)
            return {f"{self.name}_{name}": column.take(matches) for name, column in items.items()} | aggregates
        structs = pa.StructArray.from_arrays([truncate_nanoseconds(column) for column in items.values()], list(items))
        return {self.name: pa.LargeListArray.from_arrays(offsets, structs)} | aggregates

    def _find_histories(
        self, parent_rows: RowIndices, parent_count: int, cutoffs: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each parent row [P], the range of positions in the index that its key and cutoff select."""
        names = self.related.parent_keys
        if names:
            keys = [
                widen_column(keys).take(parent_rows[name])
                for name, keys in zip(names, self.parent_keys.columns, strict=True)
            ]
            low, high = self.index.find(pa.Table.from_arrays(keys, names), self.path)
        else:
            low, high = np.zeros(parent_count, np.int64), np.full(parent_count, len(self.index.rows))
        if cutoffs is not None and self.is_timed:
            high = self.index.search(low, high, cutoffs)
        return low, high

    def _find_window_start(
        self, low: np.ndarray, high: np.ndarray, cutoffs: np.ndarray | None, duration: str | None
    ) -> np.ndarray:
        if cutoffs is None or duration is None:
            return low
        return self.index.search_window_start(low, high, shift_times(cutoffs, f"-{duration}", self.zone), cutoffs)

    def _read_aggregate(self, name: str, aggregate: Aggregate, cutoffs: Timestamps | None) -> JoinedAggregate:
        option, table = f"The aggregate {name!r} of {self.path}", self.source.table
        if cutoffs is None and (aggregate.window or aggregate.statistic == "recency"):
            raise SchemaError(f"{option} needs a cutoff. Pass cutoff= to nest.")
        if self.related.one and name in self.output_names:
            raise SchemaError(f"{option} has the name of one of its columns. Give it another name.")
        values = None
        if aggregate.column is not None:
            column, _, label = (
                (aggregate.column, "", "")
                if aggregate.column in table.column_names
                else aggregate.column.partition("=")
            )
            is_time = pa.types.is_temporal(self.source.select([column])[0].type)
            if column in self.known_times or column in self.source.roles.labels or is_time:
                raise SchemaError(
                    f"{option} reads {column!r}, whose values become known after their rows. Join the table again "
                    "with the time at which they became known as time=, and aggregate there."
                )
            values = read_numbers(table[column], label, aggregate.statistic, option)[self.index.rows]
        window = cutoffs.resolve_duration(aggregate.window, option) if cutoffs and aggregate.window else None
        return JoinedAggregate(aggregate.statistic, values, window)

    def _build_aggregates(self, first: np.ndarray, high: np.ndarray, cutoffs: np.ndarray | None) -> Columns:
        """The aggregates [P] over each parent's positions `first:high`."""
        columns: Columns = {}
        for name, (statistic, values, window) in self.aggregates.items():
            low = self._find_window_start(first, high, cutoffs, window)
            if statistic == "recency" and cutoffs is not None:
                newest = np.append(self.index.times, 0)[high - 1]
                result = np.where(high > low, (cutoffs - newest) / self.time_unit, np.nan)
            else:
                result = compute_window_statistic(statistic, values, first, low, high)
            columns[f"{self.name}_{name}"] = pa.array(result, from_pandas=True)
        return columns

    def _build_items(
        self, positions: np.ndarray, fallback_low: np.ndarray | None, cutoffs: np.ndarray | None
    ) -> Columns:
        """The items [N] at `positions`. With `fallback_low`, a hidden value gives way to the newest known one."""
        rows = self.index.rows[positions]
        row_indices = dict.fromkeys(self.gathered_names, pa.array(rows))
        hidden_members: list[tuple[MemberPath, np.ndarray]] = []
        if cutoffs is not None:
            column_rows = dict.fromkeys(self.source.table.column_names, rows)
            is_hidden: dict[str, np.ndarray] = {}
            for name in self.known_times.keys() & row_indices.keys():
                known_times = self.known_times[name]
                if fallback_low is None:
                    is_hidden[name] = known_times[rows] >= cutoffs
                else:
                    known_positions = find_last_below(known_times[self.index.rows], positions + 1, cutoffs)
                    is_hidden[name] = known_positions < fallback_low
                    column_rows[name] = self.index.rows[known_positions]
            for times in self.embedded_times:
                name = times.path[0]
                is_future = (times.visible_times[column_rows[name]] >= cutoffs) & ~is_hidden.get(name, np.False_)
                if not is_future.any():
                    continue
                if times.is_in_list or not (self.related.time or self.related.is_static):
                    raise self._make_future_error(times, int(column_rows[name][is_future.argmax()]))
                if len(times.path) > 1:
                    hidden_members.append((times.path, is_future))
                else:
                    is_hidden[name] = is_future | is_hidden.get(name, False)
            row_indices |= {name: pa.array(column_rows[name], mask=mask) for name, mask in is_hidden.items()}

        items = {name: widen_column(self.source.table[name]).take(row_indices[name]) for name in self.output_names}
        for (name, *member_path), is_future in hidden_members:
            if name in items:
                items[name] = hide_member(items[name], tuple(member_path), is_future)
        # Children join on the values as hidden, so a key that is not yet known matches nothing.
        append_joins(items, self.children, row_indices, len(rows), cutoffs)
        return items

    def _make_future_error(self, times: EmbeddedTimes, row: int) -> DataError:
        member, column = ".".join(times.path), times.path[0]
        if times.is_in_list:
            fix = f"Join the items of {column!r} as a Related table with time=, leave them out with columns="
        else:
            fix = "Pass time= with the column that says when each row happened, time=False if the rows never change"
        return DataError(
            f"Row {row} of {self.path} would reveal the future: its {member!r} is not before the cutoff of a record "
            f"that it matches. {fix}, or future=[{column!r}] if these times are known in advance.",
            field=f"{self.path}.{member}",
            row=row,
        )
