"""A task's rows: its population at each cutoff, their labels, and the split for validation.

Q: queries, each an entity at a cutoff.
"""

from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa

from relflow.errors import DataError, SchemaError, suggest_name
from relflow.pipeline.databases.columns import read_frame
from relflow.pipeline.databases.database import Database
from relflow.pipeline.featurization.engine import Queries
from relflow.pipeline.featurization.histories import RANK_MASK, HistoryIndex
from relflow.pipeline.featurization.paths import HistoryPath, Link
from relflow.pipeline.featurization.store import ALWAYS, ColumnStore
from relflow.pipeline.ranking.interactions import Catalogue, Interactions, find_interaction_path
from relflow.pipeline.task import CUTOFF, Task, check_keyed_table
from relflow.tables.holdout import choose_holdout
from relflow.tables.labels import compute_label, parse_expression
from relflow.tables.time_index import TimeIndex
from relflow.tables.timestamps import MISSING_TIME, Timestamps

VALIDATION_FRACTION = 0.2
# By default, cutoffs are up to four to a horizon until there are this many, and only the newest 64 are used.
PREFERRED_CUTOFFS, MAX_OVERLAP, MAX_CUTOFFS = 16, 4, 64
MAX_LABEL_ROWS = 500_000
# With few entities, more cutoffs are added until there are this many rows.
MIN_LABEL_ROWS = 20_000
MAX_SCHEDULE_LENGTH = 10_000
# An undated entity table counts as derived from its events if this share of its rows has one.
DERIVED_SHARE = 0.98


def find_time_range(times: np.ndarray) -> tuple[int, int] | None:
    """Return the first and last of sorted `times`, apart from placeholders far from the rest, such as 9999-12-31."""
    times = times[times.searchsorted(ALWAYS, "right") : times.searchsorted(MISSING_TIME)]
    if not len(times):
        return None
    low, high = int(times[len(times) // 20]), int(times[-1 - len(times) // 20])
    margin = 2 * (high - low) or int(times[-1] - times[0])
    return int(times[times.searchsorted(low - margin)]), int(times[times.searchsorted(high + margin, "right") - 1])


def find_event_link(task: Task, database: Database) -> Link:
    """Return the foreign key to the entity. A ranking's events, such as order lines, may leave it to their parent."""
    entity, events = next(iter(task.get_entity_tables(database).values())), database.tables.get(str(task.events))
    if task.items is not None and events is not None and entity not in events.foreign_keys.values():
        parents = set(events.foreign_keys.values()) - {task.items}
        parents = {name for name in parents if entity in database.tables[name].foreign_keys.values()}
        if len(parents) == 1:
            task = task.model_copy(update={"events": parents.pop()})
    return task.find_event_link(database)


class EventIndex(TimeIndex):
    """A history in the form that `compute_label` searches."""

    def __init__(self, history: HistoryIndex) -> None:
        ranks = history.codes & RANK_MASK
        self.history, self.rows, self.times = history, history.rows[ranks], history.times[ranks]


class TaskRows:
    """Builds and reads the rows of `task` on the database in `store`."""

    def __init__(self, task: Task, store: ColumnStore) -> None:
        self.task, self.store, self.axis = task, store, store.axis
        self.entities = task.get_entity_tables(store.database)

    @cached_property
    def event_link(self) -> Link:
        link = find_event_link(self.task, self.store.database)
        if not self.store.is_dated(link.table):
            raise SchemaError(f"The events {link.table!r} have no time column. Declare it with rf.Table(time=).")
        return link

    @cached_property
    def interactions(self) -> Interactions:
        """A ranking's events between the entity and the items."""
        item_table = str(self.task.items)
        check_keyed_table(self.store.database, item_table, "items")
        path = find_interaction_path(self.store.graph, self.event_link, item_table, str(self.task.events))
        return Interactions(self.store, path, Catalogue(self.store, path))

    @cached_property
    def end_of_data(self) -> int:
        """The first time after the newest row of any table."""
        dated = [name for name, table in self.store.tables.items() if table.time]
        ranges = [find_time_range(self.store.get_time_order(name)[1]) for name in dated]
        if not any(ranges):
            raise DataError("The database has no dated row, so it has no end. Pass at= or rows=.")
        return max(last for _, last in filter(None, ranges)) + 1

    def check_recent(self, cutoff: int) -> None:
        """Refuse a cutoff so far past the data that every entity would look inactive."""
        if not any(table.time for table in self.store.tables.values()):
            return
        if cutoff - self.end_of_data <= (
            tolerance := max(self.axis.measure_duration(self.task.horizon), self.axis.day)
        ):
            return
        # Some databases, such as those of a sport, have long regular pauses.
        times = np.sort(
            np.concatenate(
                [
                    self.store.get_time_order(name)[1][-100_000:]
                    for name in self.store.tables
                    if self.store.tables[name].time
                ]
            )
        )
        times = times[times < self.end_of_data]
        if cutoff - self.end_of_data > max(tolerance, np.diff(times[len(times) // 2 :]).max(initial=0)):
            at, end = self.axis.to_arrow(np.array([cutoff, self.end_of_data - 1])).to_pylist()
            raise DataError(
                f"at={at} is far past the newest row of the database ({end}), so every entity would look inactive. "
                "Update the data or choose an earlier time. To score this time anyway, pass rows=."
            )

    # Rows that the caller gives

    def read_frame(self, source: object, description: str, with_target: bool) -> pl.DataFrame:
        """Read the key columns, `as_of` and optionally the target. Keys in text files get their tables' types."""
        text_keys = [column for column, table in self.entities.items() if self.store.get_keys(table).dtype == pl.String]
        frame = read_frame(source, {**dict.fromkeys(self.entities, "label"), **dict.fromkeys(text_keys, "text")})
        names = [*self.entities, CUTOFF, *([self.task.target] if with_target else [])]
        if not frame.width:
            return pl.DataFrame(schema=dict.fromkeys(names, pl.Null))
        for name in names:
            if name not in frame.schema:
                hint = suggest_name(name, set(frame.columns) - set(names)) or f" It needs the columns {names}."
                raise DataError(f"{description} has no column {name!r}.{hint}", field=name)
        return frame[names]

    def to_queries(self, frame: pl.DataFrame) -> Queries:
        cutoffs = self.axis.read_times(frame[CUTOFF], f"Column {CUTOFF!r}").require_complete().values
        return Queries(
            {name: self.store.find_rows(table, frame[name]) for name, table in self.entities.items()}, cutoffs
        )

    def to_frame(self, queries: Queries) -> pl.DataFrame:
        keys = {
            name: self.store.get_keys(table).gather(queries.entity_rows[name]) for name, table in self.entities.items()
        }
        return pl.DataFrame(keys | {CUTOFF: pl.Series(self.axis.to_arrow(queries.cutoffs))})

    def split_frame(self, frame: pl.DataFrame, seed: int) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Hold out the newest rows after a gap of one horizon or, if they span too little time, some entities."""
        times = self.axis.read_times(frame[CUTOFF], f"Column {CUTOFF!r}").require_complete()
        horizon, count = self.axis.resolve_duration(self.task.horizon), len(frame)
        if count and self.axis.shift_times(times.values.min(keepdims=True), self.task.horizon)[0] <= times.values.max():
            train, validation = choose_holdout(count, times=times, horizon=horizon, fraction=VALIDATION_FRACTION)
        else:
            groups = frame[list(self.entities)].to_arrow()
            train, validation = choose_holdout(count, groups=groups, fraction=VALIDATION_FRACTION, seed=seed)
        return frame[train], frame[validation]

    # The population

    def select_population(self, cutoff: int) -> Queries:
        """Return the entities that exist at `cutoff` and meet the task's `where` and `active_within`, by key."""
        if len(self.entities) > 1:
            raise SchemaError("A task with several entity columns has no population. Pass the rows to score as rows=.")
        ((column, table),), store = self.entities.items(), self.store
        is_unchanging = store.tables[table].time is False
        start_times = store.get_creation_times(table) if is_unchanging else store.get_event_times(table)
        rows = store.get_key_order(table)
        rows = rows[start_times[rows] < cutoff]
        if self.task.active_within is not None:
            history, cutoffs = HistoryIndex.get_or_build(store, HistoryPath((self.event_link,))), np.array([cutoff])
            bounds = (self.axis.shift_times(cutoffs, self.task.active_within, -1), cutoffs)
            start, stop = (history.find_stop(rows, history.find_ranks(bound)) for bound in bounds)
            rows = rows[stop > start]
        if self.task.where is not None:
            rows = rows[self.evaluate_where(self.task.where, table, rows, cutoff)]
        return Queries({column: rows}, np.full(len(rows), cutoff))

    def evaluate_where(self, where: pl.Expr | str, table: str, rows: np.ndarray, cutoff: int) -> np.ndarray:
        condition, store = parse_expression(where, "where"), self.store
        columns = {CUTOFF: pl.Series(self.axis.to_arrow(np.full(len(rows), cutoff)))}
        for name in set(condition.meta.root_names()) - {CUTOFF}:
            if reason := store.specs[table].excluded.get(name):
                raise SchemaError(f"where reads {table}.{name}, which would select entities by their future: {reason}")
            known = pl.Series(store.keep_known(store.get_known_times(table, name), rows, np.array(cutoff)))
            columns[name] = store.get_column(table, name).gather(known.replace(-1, None))
        try:
            return (
                pl.DataFrame(columns)
                .with_columns(condition.alias(CUTOFF))[CUTOFF]
                .fill_null(False)
                .to_numpy()
                .astype(bool, casting="no")
            )
        except (pl.exceptions.PolarsError, TypeError) as error:
            raise SchemaError(f"where must give true or false for each row of {table!r}: {error}") from error

    # Labels

    def schedule_cutoffs(self, until: int | None = None) -> np.ndarray:
        """Return cutoffs, newest first, with some history and a horizon that ends within the events and by `until`."""
        task, axis = self.task, self.axis
        if (time_range := find_time_range(self.store.get_time_order(self.event_link.table)[1])) is None:
            raise DataError(f"The events {self.event_link.table!r} have no dated row, so there is nothing to learn.")
        first, end = time_range[0], min(time_range[1] + 1, until or MISSING_TIME)
        horizon = axis.measure_duration(task.horizon)
        end = axis.floor_time(end, horizon)
        cutoffs = [axis.shift_times(np.array([end]), task.horizon, -1)]
        overlap = int(np.clip(PREFERRED_CUTOFFS * horizon / max(end - first - horizon, 1), 1, MAX_OVERLAP))
        step = task.every or (task.horizon if overlap == 1 else axis.round_duration(horizon // overlap))
        entity_count = max(len(self.store.get_keys(str(self.event_link.parent))), 1)
        limit = MAX_SCHEDULE_LENGTH if task.every else max(MAX_CUTOFFS, MIN_LABEL_ROWS // entity_count)
        while len(cutoffs) < min(limit, MAX_SCHEDULE_LENGTH) and cutoffs[-1][0] > first:
            cutoffs.append(axis.shift_times(cutoffs[-1], step, -1))
        scheduled = np.concatenate(cutoffs)
        # Cutoffs with less history than one horizon resemble no later one, so they are a last resort.
        is_mature = scheduled >= first + horizon
        scheduled = scheduled[is_mature if is_mature.sum() > 2 * overlap else scheduled > first]
        if not len(scheduled):
            raise DataError(
                f"The events {self.event_link.table!r} span less than the horizon ({task.horizon}), so no label is "
                "complete. Shorten the horizon, or add older events."
            )
        return scheduled

    @cached_property
    def first_event_times(self) -> np.ndarray | None:
        """When each entity first had an event, if nearly all have one, so that being listed reveals a future event."""
        (table,) = self.entities.values()
        times = self.store.get_event_times(table)
        is_derived = self.store.specs[table].dated_by and (times < MISSING_TIME).sum() >= DERIVED_SHARE * len(times)
        return times if is_derived else None

    def build_labels(self, cutoffs: np.ndarray, seed: int) -> pl.DataFrame:
        """Return the labelled population at `cutoffs`, sampled down to about `MAX_LABEL_ROWS` rows."""
        rng, parts = np.random.default_rng(seed), []
        for cutoff in np.sort(cutoffs):
            queries = self.select_population(int(cutoff))
            (rows,) = queries.entity_rows.values()
            if self.task.items is not None:  # A ranking learns nothing from an entity with no event in the horizon.
                start, stop = self.interactions.find_future(rows, queries.cutoffs, self.task.horizon)
                queries = queries.take(stop > start)
            elif self.first_event_times is not None:
                queries = queries.take(self.first_event_times[rows] < cutoff)
            if len(queries) > (quota := MAX_LABEL_ROWS // len(cutoffs)):
                queries = queries.take(np.sort(rng.choice(len(queries), quota, replace=False)))
            parts.append(queries)
        queries = Queries.concat(parts)
        if not len(queries):
            raise DataError("No entity belongs to the task's population at any cutoff. Check where and active_within.")
        return self.to_frame(queries).with_columns(self.compute_labels(queries).alias(self.task.target))

    @cached_property
    def label_expression(self) -> pl.Expr:
        assert self.task.label is not None
        return parse_expression(self.task.label, "label")

    @cached_property
    def has_stable_label(self) -> bool:
        """Whether a label is final once its horizon closes, because it reads no value that arrives or changes later."""
        if self.task.label is None:
            return False
        table, store = self.event_link.table, self.store
        names = {*self.label_expression.meta.root_names(), *self.event_link.columns} - {
            CUTOFF,
            store.tables[table].time,
        }
        return all(
            store.get_known_times(table, name) is None and name not in store.specs[table].excluded for name in names
        )

    @cached_property
    def label_inputs(self) -> tuple[pa.Table, EventIndex, Timestamps, str]:
        """The events' columns that the label reads, their index by entity row, their times and the time column."""
        table, store = self.event_link.table, self.store
        time_column, visible_times = store.tables[table].time, store.get_event_times(table)
        names = set(self.label_expression.meta.root_names()) - {CUTOFF, time_column}
        events = pl.DataFrame([store.get_column(table, name) for name in sorted(names)]).to_arrow()
        times = store.get_timestamps(table, time_column) if time_column else self.axis.to_timestamps(visible_times)
        index = EventIndex(HistoryIndex.get_or_build(store, HistoryPath((self.event_link,))))
        return events, index, times, time_column or f"time of {table}"

    def compute_labels(self, queries: Queries) -> pl.Series:
        """Return the label [Q] of each query, from the events in its horizon."""
        if self.task.items is not None:
            (rows,) = queries.entity_rows.values()
            return self.interactions.build_labels(rows, queries.cutoffs, self.task.horizon, self.task.exclude_seen)
        (rows,), (events, index, times, time_column) = queries.entity_rows.values(), self.label_inputs
        low, high = index.history.find_first(rows), index.history.find_first(rows + 1)
        horizon, cutoffs = self.axis.resolve_duration(self.task.horizon), queries.cutoffs
        name, expression = self.task.target, self.label_expression
        return pl.Series(
            compute_label(name, expression, events, index, low, high, cutoffs, horizon, times, time_column)
        )

    def compute_earlier_labels(self, queries: Queries, count: int) -> pl.Series:
        """Return the labels [count * Q] at one to `count` horizons before each cutoff, which are complete by then."""
        (column,), cutoffs = self.entities, [queries.cutoffs]
        rows = self.store.keep_created(self.entities[column], queries.entity_rows[column], queries.cutoffs)
        for _ in range(count):
            cutoffs.append(self.axis.shift_times(cutoffs[-1], self.task.horizon, -1))
        earlier = Queries({column: np.tile(rows, count)}, np.concatenate(cutoffs[1:]))
        # A month back and forth can pass the cutoff when the clocks change, and such a label is not complete.
        is_open = self.axis.shift_times(earlier.cutoffs, self.task.horizon) > np.tile(queries.cutoffs, count)
        return self.compute_labels(earlier).set(pl.Series(is_open), None)
