"""Detecting columns that were overwritten in place, and so reveal rows that are later than their own.

Every rule compares a column with the complete data, on a sample of the rows.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from relflow.pipeline.databases.columns import is_timestamp
from relflow.pipeline.databases.database import Database
from relflow.pipeline.databases.history_matching import (
    MIN_ROWS,
    compute_auc,
    explain_by_history,
    iter_classes,
    iter_flags,
)
from relflow.pipeline.databases.history_sample import History, encode_values
from relflow.pipeline.databases.names import Words, get_column_words, get_entity_names, make_vocabulary
from relflow.pipeline.databases.table import Table
from relflow.pipeline.databases.time_inference import DAY_SECONDS, TimeRole, convert_to_seconds, get_time_role
from relflow.tables.keys import find_key_rows

SAMPLE_ROWS = 1_500
MAX_CHILD_ROWS = 50_000
# Rows that one transaction writes have timestamps up to this many seconds apart.
SIMULTANEITY_SECONDS = 60
STATUS_WORDS = make_vocabulary(
    "status state stage active inactive churn churned closed cancelled canceled deleted dormant lapsed retained open "
    "completed resolved delivered returned refunded"
)


class DatabaseSampler:
    """Row times and link indices of a database, computed once."""

    def __init__(self, database: Database) -> None:
        self.tables = database.tables
        self.link_rows: dict[tuple[str, str], np.ndarray] = {}
        self.row_times: dict[str, np.ndarray | None] = {}

    def get_link_rows(self, table: str, column: str) -> np.ndarray:
        if (table, column) not in self.link_rows:
            parent = self.tables[self.tables[table].foreign_keys[column]]
            keys = parent.read()[str(parent.primary_key)]
            self.link_rows[table, column] = find_key_rows(self.tables[table].read()[column], keys).astype(np.int32)
        return self.link_rows[table, column]

    def get_row_times(self, name: str) -> np.ndarray | None:
        """Return each row's time in seconds: its own, else the latest of its parents', else None."""
        if name not in self.row_times:
            table, self.row_times[name] = self.tables[name], None  # None also ends a cycle of foreign keys.
            inherited = [
                np.append(times, np.nan)[self.get_link_rows(name, column)]
                for column, parent in (table.foreign_keys if table.time is None else {}).items()
                if name not in self.tables[parent].foreign_keys.values()
                and (times := self.get_row_times(parent)) is not None
            ]
            if table.time:
                self.row_times[name] = read_seconds(table.read()[table.time])
            elif inherited:
                self.row_times[name] = np.fmax.reduce(inherited)
        return self.row_times[name]

    def get_deadlines(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Return the latest time that is simultaneous with each row, or -inf for a table that has no time."""
        table = self.tables[name]
        times = None if table.time is False else self.get_row_times(name)
        if times is None:
            return np.full(len(rows), -np.inf)
        if table.time and not is_timestamp(table.read()[table.time].dtype):
            return np.asarray(times[rows])
        is_daily = bool((np.nan_to_num(times[rows]) % DAY_SECONDS == 0).all())
        return np.asarray(times[rows] + (DAY_SECONDS - 1 if is_daily else SIMULTANEITY_SECONDS))

    def iter_child_links(self, name: str) -> Iterator[tuple[str, str]]:
        for child, table in self.tables.items():
            yield from ((child, column) for column, parent in table.foreign_keys.items() if parent == name)

    def sample_rows(self, name: str) -> np.ndarray:
        """Return a sample of a table's rows that does not depend on their order, if it has a primary key."""
        table = self.tables[name]
        row_count = len(table.read())
        if table.primary_key is None:
            return np.arange(0, row_count, row_count // SAMPLE_ROWS + 1)
        hashes = table.read()[table.primary_key].hash().to_numpy()
        rows = np.argpartition(hashes, SAMPLE_ROWS)[:SAMPLE_ROWS] if row_count > SAMPLE_ROWS else np.arange(row_count)
        return np.asarray(rows[np.argsort(hashes[rows])])

    def find_children(self, child: str, column: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the child rows that refer to `rows` of the parent, and the index in `rows` of each one's parent."""
        positions = np.full(len(self.tables[self.tables[child].foreign_keys[column]].read()) + 1, -1, np.int32)
        positions[rows] = np.arange(len(rows))
        parent_index = positions[self.get_link_rows(child, column)]
        child_rows = np.flatnonzero(parent_index >= 0)
        return child_rows, parent_index[child_rows].astype(np.int64)

    def iter_histories(self, name: str, rows: np.ndarray, deadlines: np.ndarray) -> Iterator[History]:
        """Yield the sampled rows' histories in each child and grandchild table that has rows later than them."""
        for child, column in self.iter_child_links(name):
            child_rows, parent_index = self.find_children(child, column, rows)
            if history := self.build_history(child, child, column, child_rows, parent_index, deadlines):
                yield history
            parent_count = count_kept_parents(parent_index, len(rows))
            is_kept = parent_index < parent_count
            child_rows, parent_index = child_rows[is_kept], parent_index[is_kept]
            for grandchild, key in self.iter_child_links(child) if child != name else ():
                if grandchild not in (name, child) and len(child_rows) <= 2 * MAX_CHILD_ROWS:
                    grandchild_rows, child_index = self.find_children(grandchild, key, child_rows)
                    label, index = f"{grandchild} (through {child})", parent_index[child_index]
                    if history := self.build_history(
                        label, grandchild, key, grandchild_rows, index, deadlines[:parent_count]
                    ):
                        yield history

    def build_history(
        self, label: str, name: str, key: str, rows: np.ndarray, parent_index: np.ndarray, deadlines: np.ndarray
    ) -> History | None:
        """Return None if few parents have rows, or if the rows are undated or simultaneous with their parents."""
        if (all_times := self.get_row_times(name)) is None:
            return None
        parent_count = count_kept_parents(parent_index, len(deadlines))
        is_kept = (parent_index < parent_count) & ~np.isnan(all_times[rows])
        rows, parent_index = rows[is_kept], parent_index[is_kept]
        times = all_times[rows]
        if (
            np.count_nonzero(np.bincount(parent_index)) < MIN_ROWS / 2
            or (times > deadlines[parent_index]).mean() < 0.05
        ):
            return None
        order = pl.DataFrame({"parent": parent_index, "time": times}).select(
            pl.arg_sort_by("parent", "time", maintain_order=True)
        )
        indices, table = order.to_series().to_numpy(), self.tables[name]
        frame = table.read().drop(pl.selectors.by_name(key))[rows[indices]]
        return History(label, table, frame, parent_index[indices], times[indices], parent_count)


def count_kept_parents(parent_index: np.ndarray, parent_count: int) -> int:
    """Return how many leading parents have `MAX_CHILD_ROWS` rows in all, so that each kept history is complete."""
    row_counts = np.bincount(parent_index, minlength=parent_count).cumsum()
    return min(max(int(np.searchsorted(row_counts, MAX_CHILD_ROWS, "right")), 2 * MIN_ROWS), parent_count)


def read_seconds(values: pl.Series) -> np.ndarray:
    """Return timestamps as seconds, and integer times as they are."""
    return convert_to_seconds(values) if is_timestamp(values.dtype) else values.cast(pl.Float64).to_numpy()


def explain_timestamp(
    seconds: np.ndarray, role: TimeRole, deadlines: np.ndarray, histories: list[History]
) -> str | None:
    """A timestamp that an event table fills in once needs no rule: it is hidden until its own time."""
    is_dated, is_present = bool(np.isfinite(deadlines).any()), ~np.isnan(seconds)
    is_later = seconds > deadlines
    if role == TimeRole.BIRTH or is_later.sum() < max(0.01 * is_present.sum(), 1):
        return None
    for history in histories:
        own = seconds[: history.parent_count]
        has_span = (history.last_times - history.first_times > DAY_SECONDS) & ~np.isnan(own)
        if has_span.sum() >= MIN_ROWS and (np.abs(own - history.last_times)[has_span] < DAY_SECONDS).mean() >= 0.5:
            return f"equals the time of the newest row of {history.label}"
    if role == TimeRole.UPDATE:
        return "is named like the time of the latest change, and is later than its row"
    if is_dated:
        return "is later than its row's time, so it was written afterwards" if histories else None
    for history in histories if role < TimeRole.ORIGIN else ():
        own = seconds[: history.parent_count]
        is_comparable = ~np.isnan(own) & history.has_rows
        if is_comparable.any() and (own > history.first_times + DAY_SECONDS)[is_comparable].mean() >= 0.5:
            return f"is later than the first row of {history.label}, in a table with no time column"
    return "is named like an outcome, in a table with no time column" if role == TimeRole.OUTCOME else None


def explain_by_outcome(
    values: pl.Series, is_status: bool, is_measure: bool, outcomes: dict[str, np.ndarray]
) -> str | None:
    """Match a column with whether a later timestamp of its row is filled in, as `status` with `cancelled_at`."""
    for name, is_filled in outcomes.items():
        for is_member in (
            iter_flags(values, is_status, is_measure)
            if min(is_filled.sum(), (~is_filled).sum()) >= MIN_ROWS / 2
            else ()
        ):
            if compute_auc(is_member, is_filled, two_sided=True) >= (0.9 if is_status else 0.995):
                return f"is determined by whether {name}, which is later than its row, is null"
    return None


def explain_by_age(values: pl.Series, deadlines: np.ndarray) -> str | None:
    """Detect a transient status, such as `pending`, that only the newest rows still have."""
    is_timed = np.isfinite(deadlines)
    for is_member in iter_classes(values.filter(is_timed)):
        is_minority = MIN_ROWS <= is_member.sum() <= len(is_member) / 2
        if is_minority and compute_auc(deadlines[is_timed], is_member) >= 0.95:
            return "has a value that only the newest rows have, so it changes as rows age"
    return None


def explain_self_reference(sampler: DatabaseSampler, name: str, column: str, rows: np.ndarray) -> str | None:
    times = sampler.get_row_times(name)
    if sampler.tables[name].foreign_keys.get(column) != name or times is None:
        return None
    targets = sampler.get_link_rows(name, column)[rows]
    is_later = (times[targets] > sampler.get_deadlines(name, rows))[targets >= 0]
    return "refers to rows that are later than its own" if len(is_later) >= MIN_ROWS and is_later.mean() > 0.9 else None


def list_checked_columns(table: Table) -> list[str]:
    exempt = {table.primary_key, *table.time_columns, *table.known_at}
    return [name for name, dtype in table.read().schema.items() if name not in exempt and not dtype.is_nested()]


def iter_table_findings(sampler: DatabaseSampler, name: str, entity: Words) -> Iterator[tuple[str, str]]:
    table = sampler.tables[name]
    columns = list_checked_columns(table)
    if not columns or not len(table.read()):
        return
    rows = sampler.sample_rows(name)
    frame, deadlines = table.read()[rows], sampler.get_deadlines(name, rows)
    histories = list(sampler.iter_histories(name, rows, deadlines))
    words, outcomes = get_column_words(frame.columns), {}
    for column, dtype in frame.schema.items():
        if is_timestamp(dtype) and column != table.time and column not in table.future:
            seconds, role = convert_to_seconds(frame[column]), get_time_role(words[column], entity)
            reason = explain_timestamp(seconds, role, deadlines, histories)
            if reason and column in columns:
                yield column, reason
            is_later = np.isfinite(deadlines) & (seconds > deadlines)
            if role not in (TimeRole.BIRTH, TimeRole.SCHEDULE) and (
                reason or is_later.sum() > np.isfinite(seconds).sum() / 2
            ):
                outcomes[column] = ~np.isnan(seconds)
    for column in columns:
        values = frame[column]
        if is_timestamp(values.dtype) or len(np.unique(encode_values(values))) < 2:
            continue
        is_status = bool(STATUS_WORDS.intersection(words[column]))
        is_measure = column not in table.foreign_keys and getattr(table.types.get(column), "type", "") != "category"
        by_history = (
            explain_by_history(values, words[column], is_status, is_measure, history) for history in histories
        )
        reason = (
            next(filter(None, by_history), None)
            or explain_self_reference(sampler, name, column, rows)
            or explain_by_outcome(values, is_status, is_measure, outcomes)
            or (explain_by_age(values, deadlines) if is_status else None)
        )
        if reason:
            yield column, reason


def find_overwritten_columns(database: Database) -> dict[tuple[str, str], str]:
    """Return `{(table, column): reason}` for the columns that the data shows to change after their row's time.

    Primary keys, time columns and columns with `known_at` or `future` are exempt. A reason completes a sentence
    whose subject is the column.
    """
    sampler, entities = DatabaseSampler(database), get_entity_names(database.tables)
    return {
        (name, column): reason
        for name in database.tables
        for column, reason in iter_table_findings(sampler, name, entities[name])
    }
