"""One row for each entity and cutoff, labelled by what happened next."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import polars as pl
import pyarrow as pa

from relflow.errors import DataError, SchemaError
from relflow.tables.durations import Duration, choose_calendar_zone, parse_duration, shift_times
from relflow.tables.input_table import InputTable, select_join_keys
from relflow.tables.item_types import widen_column
from relflow.tables.labels import EVENTS, compute_label, parse_expression
from relflow.tables.population import ENTITIES, Population
from relflow.tables.roles import DEFAULT_CUTOFF, ColumnRoles
from relflow.tables.schedule import find_time_range, format_time, schedule_cutoffs
from relflow.tables.time_index import TimeIndex, as_column_names
from relflow.tables.timestamps import Moment, Timestamps, adopt_midnight_zone, compute_visible_times


def snapshots(
    events: object,
    /,
    *,
    entity: str | Sequence[str] | Mapping[str, str],
    time: str,
    every: Duration | None = None,
    horizon: Duration | None = None,
    labels: Mapping[str, pl.Expr | str] | None = None,
    start: Moment | None = None,
    until: Moment | None = None,
    at: Moment | Sequence[Moment] | None = None,
    entities: object = None,
    created_at: str | Literal[False] | None = None,
    where: pl.Expr | str | None = None,
    active_within: Duration | None = None,
) -> pa.Table:
    """One row for each cutoff (`as_of`) and each entity that exists by then, ordered by cutoff.

    Args:
        events: Any source of data.
        entity: The column or columns that say whose event a row is, or `{entities' column: events' column}`.
        time: The column that says when it happened.
        every: The step between cutoffs, such as `"30d"` or `"1mo"`.
        horizon: How far ahead labels look. Cutoffs whose horizon runs past the data are left out.
        labels: Polars expressions or SQL text that reduce the events with `as_of <= time < as_of + horizon`.
        start: The first cutoff. By default, the first event's time rounded down to a multiple of `every`.
        until: The moment up to which the events are complete. By default, the last event's time.
        at: In place of `every`: one moment, for unlabelled snapshots to score, or a list, which may have labels.
        entities: A table with one row for each entity. Without it, an entity exists from its first event on.
        created_at: The column of `entities` with each one's creation time, or `False` if all have always existed.
        where: Keep the entities for which this Polars expression or SQL text is true. It may read `as_of`.
        active_within: Keep the entities with an event at most this long before the cutoff.
    """
    entity_keys = as_column_names(entity, "entity")
    event_keys = as_column_names(entity.values(), "entity") if isinstance(entity, Mapping) else entity_keys
    expressions = {name: parse_expression(label, f"The label {name!r}") for name, label in (labels or {}).items()}
    where = None if where is None else parse_expression(where, "where=")
    if len({*entity_keys, DEFAULT_CUTOFF, *expressions}) < len(entity_keys) + 1 + len(expressions):
        raise SchemaError(f"The columns {[*entity_keys, DEFAULT_CUTOFF, *expressions]} must have different names.")
    if expressions and horizon is None:
        raise SchemaError("labels= needs horizon=, such as '30d': how far past each cutoff they look.")
    if entities is None and created_at is not None:
        raise SchemaError("created_at= names a column of entities=. Pass that table too.")

    label_inputs = [name for expression in expressions.values() for name in expression.meta.root_names()]
    source = InputTable(events, EVENTS, event_keys, [time, *label_inputs])
    start_zone = getattr(getattr(start, "tzinfo", None), "key", None)
    times = adopt_midnight_zone(source.read_times(time), start_zone)
    visible_times = compute_visible_times(times)
    if times.zone:
        times = replace(times, zone=choose_calendar_zone(times.zone, start_zone))
    horizon = _read_duration(horizon, "horizon", times)
    every = _read_duration(every, "every", times)
    active_within = _read_duration(active_within, "active_within", times)
    if at is not None:
        if every is not None or start is not None or (until is not None and not expressions):
            raise SchemaError("at= gives the cutoffs, so every=, start= and until= have no effect. Remove them.")
        cutoffs = _read_cutoffs(at, times, horizon if expressions else None, until)
    elif every is not None:
        cutoffs = schedule_cutoffs(times, every, horizon, start, until)
    else:
        raise SchemaError("Pass every= for a series of cutoffs, or at= for chosen ones.")

    if entities is None:
        keys = source.select(event_keys).rename_columns(entity_keys)
        population = Population.from_events(keys, TimeIndex(keys, times.values, visible_times))
    else:
        other_names = [created_at, *([] if where is None else where.meta.root_names())]
        entity_table = InputTable(entities, ENTITIES, entity_keys, other_names)
        own_keys, keys = select_join_keys(entity_table, entity_keys, source, event_keys)
        index = TimeIndex(keys, times.values, visible_times)
        population = Population.from_table(entity_table, own_keys, created_at, index, times)
    entity_index, cutoffs = population.select_snapshots(cutoffs, times, where, active_within)

    columns = {name: widen_column(population.table[name]).take(entity_index) for name in entity_keys}
    columns[DEFAULT_CUTOFF] = times.to_arrow(cutoffs)
    low, high = population.low[entity_index], population.high[entity_index]
    for name, expression in expressions.items() if horizon else ():
        columns[name] = compute_label(
            name, expression, source.table, population.index, low, high, cutoffs, horizon or "", times, time
        )
    return ColumnRoles(DEFAULT_CUTOFF, tuple(entity_keys), horizon, tuple(expressions), times.zone).attach(
        pa.table(columns)
    )


def _read_duration(duration: Duration | None, option: str, times: Timestamps) -> str | None:
    return None if duration is None else times.resolve_duration(parse_duration(duration, option), option)


def _read_cutoffs(
    at: Moment | Sequence[Moment], times: Timestamps, label_horizon: str | None, until: Moment | None
) -> np.ndarray:
    """The moments of `at=` in ascending order. With labels, the horizon of each must close within the data."""
    if isinstance(at, str) or not isinstance(at, Sequence):
        if label_horizon:
            raise SchemaError(f"at={at!r} makes snapshots to score. Remove labels=, or pass at=[{at!r}] to label them.")
        at = [at]
    if not at:
        raise SchemaError("at=[] holds no moment. Pass at least one.")
    cutoffs = np.unique([times.parse_moment(moment, "at") for moment in at])
    if label_horizon:
        _, last = find_time_range(times, until)
        if shift_times(cutoffs, label_horizon, times.zone).max() > last:
            raise DataError(
                f"The horizon of at={format_time(cutoffs[-1], times)} runs past the end of the events "
                f"({format_time(last, times)}), so its labels would be incomplete. Pass an earlier moment, or until= "
                "if the events are complete up to a later one."
            )
    return cutoffs
