"""Each table's time column, and the timestamps that are known in advance."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

import numpy as np
import polars as pl

from relflow.pipeline.databases.columns import (
    convert_numeric_times,
    convert_periods,
    is_compact_date,
    is_period,
    is_timestamp,
    match_key_type,
)
from relflow.pipeline.databases.key_inference import TableKeys
from relflow.pipeline.databases.names import (
    Words,
    get_column_words,
    get_entity_names,
    is_abbreviation,
    make_vocabulary,
    remove_key_words,
)
from relflow.tables.keys import find_key_rows
from relflow.tables.timestamps import find_unix_unit

SAMPLE_ROWS = 5_000
DAY_SECONDS = 86_400
TIME_WORDS = make_vocabulary("date time datetime timestamp ts dt dat at on utc local day epoch unix ms of when")
STEP_WORDS = make_vocabulary("step tick period time timestamp date day week month quarter year season")
PERIOD_WORDS = STEP_WORDS | make_vocabulary(
    "yr yyyy yyyymm ym yearmonth qtr fy fiscal calendar financial tax academic school billing report reporting "
    "statement snapshot"
)
CYCLIC_UNITS = {
    "time": ("day", 2400),
    "day": ("month", 31),
    "week": ("year", 53),
    "month": ("year", 12),
    "quarter": ("year", 4),
}
BIRTH_WORDS = make_vocabulary("birth birthday birthdate dob born founded established built manufactured")
UPDATE_WORDS = make_vocabulary(
    "last latest recent update updated modified modification edit edited changed refreshed synced sync loaded load "
    "etl ingested extracted exported next renewal renewed current"
)
SCHEDULE_WORDS = make_vocabulary(
    "due sched schedule scheduled planned plan expected estimated est eta etd required requested promised commit "
    "deadline limit target maturity"
)
END_WORDS = make_vocabulary("end ends until till thru to expire expires expiry expiration")
OUTCOME_WORDS = END_WORDS | make_vocabulary(
    "ended close closed ship shipped deliver delivered delivery cancel canceled cancelled cancellation return returned "
    "refund refunded paid resolved resolution complete completed completion approved finish finished deleted deletion "
    "churn churned terminated termination expired receipt death died dod left exit discharge answer answered settled"
)
CREATION_WORDS = make_vocabulary("create created creation insert inserted recorded logged added occurred")
ORIGIN_WORDS = make_vocabulary(
    "signup sign signed registered registration join joined enrolled hire hired placed purchase booked booking "
    "submitted reported posted issued listed open opened start started begin since from"
)


class TimeRole(IntEnum):
    """What a timestamp's name says about it, ordered by how well it serves as its row's time."""

    BIRTH = 0
    UPDATE = 1
    SCHEDULE = 2
    OUTCOME = 3
    UNKNOWN = 4
    ORIGIN = 5
    OWN_NAME = 6
    CREATION = 7


@dataclass
class TimeColumn:
    name: str
    words: Words
    role: TimeRole
    seconds: np.ndarray  # Of a sample of the rows, with NaN for null.
    is_numeric: bool

    @property
    def null_share(self) -> float:
        return float(np.isnan(self.seconds).mean()) if len(self.seconds) else 0.0

    def get_quantile(self, level: float) -> float:
        return float(np.nanquantile(self.seconds, level)) if np.isfinite(self.seconds).any() else 0.0


@dataclass
class TableTimes:
    """A table's time declarations, with a reason for each under "time" or "future.<column>"."""

    time: str | Literal[False] | None = False
    future: list[str] = field(default_factory=list)
    numeric_times: list[str] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)


def get_time_role(words: Words, entity: Words) -> TimeRole:
    subject = [word for word in words if word not in TIME_WORDS]
    for vocabulary, role in ((BIRTH_WORDS, TimeRole.BIRTH), (UPDATE_WORDS, TimeRole.UPDATE)):
        if vocabulary.intersection(subject) - set(entity):
            return role
    if all(any(word == part or is_abbreviation(word, part) for part in entity) for word in subject):
        return TimeRole.OWN_NAME
    for vocabulary, role in (
        (CREATION_WORDS, TimeRole.CREATION),
        (SCHEDULE_WORDS, TimeRole.SCHEDULE),
        (OUTCOME_WORDS, TimeRole.OUTCOME),
        (ORIGIN_WORDS, TimeRole.ORIGIN),
    ):
        if vocabulary.intersection(subject):
            return role
    return TimeRole.UNKNOWN


def sample_values(values: pl.Series) -> pl.Series:
    return values.gather_every(len(values) // SAMPLE_ROWS + 1)


def convert_to_seconds(values: pl.Series) -> np.ndarray:
    """Return timestamps as floating-point Unix seconds, with NaN for null."""
    return (values.dt.epoch("ms") / 1000).to_numpy()


def holds_numeric_times(values: pl.Series, words: Words) -> bool:
    """Return whether a number column is named like a time, and holds Unix times or yyyymmdd dates."""
    if not values.dtype.is_numeric() or not (TIME_WORDS | CREATION_WORDS | UPDATE_WORDS).intersection(words[-2:]):
        return False
    values = values.drop_nulls().drop_nans()
    if not len(values):
        return False
    if is_compact_date(values):
        return not values.unique().cast(pl.Int64).cast(pl.String).str.to_date("%Y%m%d", strict=False).has_nulls()
    unit = find_unix_unit(values.to_arrow())
    return unit is not None and unit == find_unix_unit(values.top_k(1).to_arrow())


def list_time_columns(frame: pl.DataFrame, entity: Words, keys: TableKeys) -> list[TimeColumn]:
    columns = []
    for name, words in get_column_words(frame.columns).items():
        is_key = name == keys.primary_key or name in keys.foreign_keys
        is_numeric = not is_key and holds_numeric_times(frame[name], words)
        if is_numeric or is_timestamp(frame[name].dtype):
            sample = sample_values(frame[name])
            seconds = convert_to_seconds(convert_numeric_times(sample) if is_numeric else sample)
            columns.append(TimeColumn(name, words, get_time_role(words, entity), seconds, is_numeric))
    return columns


def can_date_rows(column: TimeColumn, is_event_table: bool) -> bool:
    """An event table is dated by any complete timestamp, because an undated one would expose its future rows."""
    if column.role == TimeRole.BIRTH or column.null_share == 1:
        return False
    if column.role == TimeRole.UPDATE:
        return is_event_table and column.get_quantile(0.9) - column.get_quantile(0.1) > DAY_SECONDS
    if column.role in (TimeRole.SCHEDULE, TimeRole.OUTCOME):
        return is_event_table
    return column.null_share < 0.5 or is_event_table


def choose_time_column(columns: list[TimeColumn], is_referenced: bool, has_parents: bool) -> TimeColumn | None:
    """Prefer complete columns, then names. Of equals, an entity takes the earliest, and an event the latest."""
    return max(
        (column for column in columns if can_date_rows(column, has_parents and not is_referenced)),
        key=lambda column: (
            column.null_share < 0.2 or column.role >= TimeRole.ORIGIN,
            column.role,
            -round(column.null_share, 2),
            column.get_quantile(0.5) * (-1 if is_referenced else 1),
        ),
        default=None,
    )


def is_load_time(column: TimeColumn, child_times: list[TimeColumn]) -> bool:
    """Return whether all rows were stamped within one day, after most of the rows that refer to them."""
    start = column.get_quantile(0)
    is_simultaneous = column.get_quantile(0.99) - start < DAY_SECONDS
    return is_simultaneous and any(child.get_quantile(0.5) < start - DAY_SECONDS for child in child_times)


def find_sample_parents(
    table: str, column: str, frames: Mapping[str, pl.DataFrame], keys: Mapping[str, TableKeys]
) -> np.ndarray:
    """Return the parent row, or -1, of each sampled value of a foreign key."""
    parent = keys[table].foreign_keys[column]
    primary_keys = frames[parent][str(keys[parent].primary_key)]
    return find_key_rows(match_key_type(sample_values(frames[table][column]), primary_keys), primary_keys)


def follows_children(
    column: TimeColumn,
    table: str,
    frames: Mapping[str, pl.DataFrame],
    keys: Mapping[str, TableKeys],
    times: Mapping[str, TimeColumn],
) -> bool:
    """Return whether a timestamp with no telling name is later than most rows that refer to its row."""
    if column.role != TimeRole.UNKNOWN or column.is_numeric:
        return False
    own_seconds, shares = np.append(convert_to_seconds(frames[table][column.name]), np.nan), []
    for child, time in times.items():
        for key, parent in keys[child].foreign_keys.items():
            if parent == table != child:
                lags = own_seconds[find_sample_parents(child, key, frames, keys)] - time.seconds
                shares.append((lags > DAY_SECONDS).sum() / max(np.isfinite(lags).sum(), 1))
    return bool(shares) and min(shares) > 0.5


def explain_future(column: TimeColumn, time: TimeColumn, data_start: float, data_end: float) -> str | None:
    """Return why a timestamp is known when its row is created, or None if it may be an outcome."""
    is_end = column.role == TimeRole.OUTCOME and bool(END_WORDS.intersection(column.words))
    is_present = np.isfinite(lags := column.seconds - time.seconds)
    if not (column.role == TimeRole.SCHEDULE or is_end) or not is_present.any():
        return None
    lags, times = lags[is_present], time.seconds[is_present]
    # A date that is postponed in place, as on each renewal, lies furthest ahead in the oldest rows.
    is_wide = np.quantile(lags, 0.99) - np.quantile(lags, 0.01) > (data_end - data_start) / 2
    if is_wide and (is_end or (times.std() > 0 and np.corrcoef(times, lags)[0, 1] < -0.2)):
        return None
    if not is_end:
        return "named like a scheduled time"
    lies_ahead = column.null_share == 0 and (column.seconds > data_end + DAY_SECONDS).mean() >= 0.01
    return "never null, and some values lie after the end of the data" if lies_ahead else None


def choose_step_columns(frames: Mapping[str, pl.DataFrame], keys: Mapping[str, TableKeys]) -> dict[str, str]:
    """For a database without timestamps, return the integer column, such as `day`, that dates each table.

    All tables must count in one unit, so the columns share a name: the one that dates the most rows.
    """
    units: dict[Words, dict[str, str]] = {}
    for table, frame in frames.items():
        for name, words in get_column_words(frame.columns).items():
            unit = remove_key_words(words)
            is_step = bool(unit) and STEP_WORDS.issuperset(unit) and frame[name].dtype.is_integer()
            # 202312 and 202401 are months, not integers that lie 89 steps apart.
            is_step = is_step and not (is_period(frame[name]) and (frame[name] > 9999).all())
            if is_step and name != keys[table].primary_key and keys[table].foreign_keys:
                units.setdefault(unit, {})[table] = name
    # A column that repeats within a longer one, such as a month beside a year, does not order the rows.
    for cyclic_unit, (longer_unit, period) in CYCLIC_UNITS.items():
        for table, name in list(units.get((cyclic_unit,), {}).items()):
            if table in units.get((longer_unit,), {}) and (frames[table][name] <= period).all():
                del units[cyclic_unit,][table]

    def measure_unit(columns: dict[str, str]) -> tuple[int, int]:
        row_count = sum(len(frames[table]) for table in columns)
        return row_count, sum(sample_values(frames[table][name]).n_unique() for table, name in columns.items())

    return max(units.values(), key=measure_unit, default={})


def choose_period_column(
    table: str, frames: Mapping[str, pl.DataFrame], keys: Mapping[str, TableKeys], times: Mapping[str, TimeColumn]
) -> str | None:
    """Return the year, quarter or month column of a table with no timestamp, unless a parent dates it as late."""
    frame, entity, periods = frames[table], get_entity_names(frames)[table], {}
    for name, words in get_column_words(frame.columns).items():
        unit = set(remove_key_words(words)) - set(entity)
        if unit and unit <= PERIOD_WORDS and is_period(frame[name]):
            periods[name] = convert_to_seconds(convert_periods(sample_values(frame[name]), to_start=True))
    if not periods:
        return None
    finest = max(periods, key=lambda name: len(np.unique(periods[name])))
    for column, parent in keys[table].foreign_keys.items():
        if (time := times.get(parent)) is not None:
            values = frames[parent][time.name]
            seconds = convert_to_seconds(convert_numeric_times(values) if time.is_numeric else values)
            parent_seconds = np.append(seconds, np.nan)[find_sample_parents(table, column, frames, keys)]
            if (parent_seconds + DAY_SECONDS >= periods[finest]).mean() >= 0.99:
                return None
    return finest


def find_step_counter(frame: pl.DataFrame, keys: TableKeys) -> str | None:
    """Return an integer `day`, `week` or `month` that exceeds its calendar range and varies within every parent."""
    for name, words in get_column_words(frame.columns).items():
        unit = "".join(remove_key_words(words))
        is_plural = name.lower().endswith("s")  # `days` is a duration.
        if unit in ("day", "week", "month") and not is_plural and frame[name].dtype.is_integer():
            is_counter = name not in keys.foreign_keys and (frame[name] > CYCLIC_UNITS[unit][1]).any()
            if is_counter and all(frame[[key, name]].n_unique() > frame[key].n_unique() for key in keys.foreign_keys):
                return name
    return None


def explain_time(time: TimeColumn, column_count: int) -> str:
    if time.role >= TimeRole.ORIGIN:
        return "named like the time of the row's creation"
    return "the only timestamp" if column_count == 1 else f"the most suitable of {column_count} timestamps"


def infer_times(frames: Mapping[str, pl.DataFrame], keys: Mapping[str, TableKeys]) -> dict[str, TableTimes]:
    """Return the time column, the `future` columns and the numeric time columns of each table."""
    entities = get_entity_names(frames)
    columns = {table: list_time_columns(frame, entities[table], keys[table]) for table, frame in frames.items()}
    parents = {table: set(keys[table].foreign_keys.values()) - {table} for table in frames}
    children = {table: [child for child in frames if table in parents[child]] for table in frames}

    def choose_times(candidates: Mapping[str, list[TimeColumn]]) -> dict[str, TimeColumn]:
        # A table whose children are all undated, such as orders with their lines, is an event table too.
        is_entity = {table: any(map(candidates.get, children[table])) for table in frames}
        chosen = {
            table: choose_time_column(candidates[table], is_entity[table], bool(parents[table])) for table in frames
        }
        return {table: time for table, time in chosen.items() if time}

    times = choose_times(columns)
    candidates: dict[str, list[TimeColumn]] = {table: [] for table in frames}
    for table in frames:
        child_times = [times[child] for child in children[table] if child in times]
        for column in columns[table]:
            if not is_load_time(column, child_times) and not follows_children(column, table, frames, keys, times):
                candidates[table].append(column)
    times = choose_times(candidates)
    data_start = min((time.get_quantile(0.01) for time in times.values()), default=0.0)
    data_end = max((time.get_quantile(1) for time in times.values()), default=0.0)
    steps = {} if times else choose_step_columns(frames, keys)
    periods = {
        table: name
        for table in frames
        if not steps and parents[table] and not times.keys() & {table, *children[table]}
        if (name := choose_period_column(table, frames, keys, times))
    }
    dated_tables = {*times, *steps, *periods}
    # A reference to one of a table's own children, such as `last_order_id`, does not date it.
    parents = {table: parents[table] - set(children[table]) for table in frames}
    while inheriting := {table for table in frames if parents[table] & dated_tables} - dated_tables:
        dated_tables |= inheriting

    result = {}
    for table in frames:
        declared = result[table] = TableTimes(numeric_times=[time.name for time in columns[table] if time.is_numeric])
        if time := times.get(table):
            declared.time, declared.reasons["time"] = time.name, explain_time(time, len(columns[table]))
            for column in columns[table]:
                if column is not time and (reason := explain_future(column, time, data_start, data_end)):
                    declared.future.append(column.name)
                    declared.reasons[f"future.{column.name}"] = reason
        elif table in steps:
            declared.time, declared.reasons["time"] = steps[table], "integer steps, in a database without timestamps"
        elif table in periods:
            declared.time, declared.reasons["time"] = periods[table], "a period, whose rows are visible once it ends"
            if frames[table][periods[table]].dtype.is_numeric():
                declared.numeric_times.append(periods[table])
        elif times and parents[table] and (counter := find_step_counter(frames[table], keys[table])):
            # The fit rejects this declaration. Any other would make the table's later rows visible.
            declared.time, declared.reasons["time"] = counter, "integer steps: convert them to dates before fitting"
        elif table in dated_tables:
            declared.time = None
            declared.reasons["time"] = f"rows take their time from {', '.join(sorted(parents[table] & dated_tables))}"
        else:
            rejected = ", ".join(column.name for column in columns[table])
            declared.reasons["time"] = f"not a creation time: {rejected}" if rejected else "no timestamp column"
    return result
