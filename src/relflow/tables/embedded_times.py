"""Timestamps in a table's other columns, which reveal the future if they lie at or after a cutoff.

N: rows of the table.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from relflow.errors import DataError
from relflow.io.cell_parsing import infer_text_column
from relflow.io.date_patterns import match_date_patterns, parse_date_cells
from relflow.tables.durations import from_local_times
from relflow.tables.item_types import widen_column
from relflow.tables.timestamps import TEXT_TYPES, Timestamps, compute_visible_times, find_unix_unit, localize_times
from relflow.time_parsing import (
    ISO_DATE_PREFIX,
    MISSING_TIME,
    has_step_name,
    has_time_name,
    infer_numeric_dates,
    match_regex,
    parse_times,
)

# Before every cutoff: the visible time of a value that is null or is not a time.
ALWAYS_VISIBLE = np.iinfo(np.int64).min
LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
DATE_LIKE = re.compile(r"[0-9]\W+\w+\W+[0-9]|[A-Za-z]{3} [0-9]{1,2},? [0-9]{4}")

type MemberPath = tuple[str, ...]


@dataclass(frozen=True)
class EmbeddedTimes:
    """The timestamps in one column or nested member."""

    path: MemberPath
    visible_times: np.ndarray  # [N]. Inside a list, that of the row's latest item.
    is_in_list: bool = False


def find_embedded_times(
    table: pa.Table, exempt: Collection[MemberPath], cutoffs: Timestamps, row_times: np.ndarray | None = None
) -> list[EmbeddedTimes]:
    """Every column or member of `table` that holds timestamps, dates, times as text or Unix time, apart from `exempt`.

    `row_times` [N] says when each row becomes visible. If `cutoffs` are steps, the result has the columns of steps.
    """

    def iter_times(
        values: pa.Array | pa.ChunkedArray, path: MemberPath, row_times: np.ndarray | None
    ) -> Iterator[EmbeddedTimes]:
        if path in exempt:
            return
        if pa.types.is_map(values.type):
            values = values.cast(pa.large_list(pa.struct([values.type.key_field, values.type.item_field])))
        if pa.types.is_struct(values.type):
            for field, member in zip(values.type, values.flatten(), strict=True):
                yield from iter_times(member, (*path, field.name), row_times)
        elif isinstance(values.type, LIST_TYPES):
            lists = widen_column(values)
            parent_rows = np.repeat(np.arange(len(lists)), pc.list_value_length(lists).fill_null(0))
            for times in iter_times(lists.flatten(), path, None if row_times is None else row_times[parent_rows]):
                latest = np.full(len(lists), ALWAYS_VISIBLE)
                np.maximum.at(latest, parent_rows, times.visible_times)
                yield EmbeddedTimes(times.path, latest, is_in_list=True)
        elif cutoffs.is_steps:
            if pa.types.is_integer(values.type) and has_step_name(path[-1]):
                yield EmbeddedTimes(path, np.asarray(values.cast(pa.int64(), safe=False).fill_null(ALWAYS_VISIBLE)))
        elif (visible_times := _read_visible_times(values, path[-1], cutoffs.zone, row_times)) is not None:
            yield EmbeddedTimes(path, np.where(visible_times == MISSING_TIME, ALWAYS_VISIBLE, visible_times))

    return [times for name in table.column_names for times in iter_times(table[name], (name,), row_times)]


def hide_member(values: pa.Array, path: MemberPath, is_hidden: np.ndarray) -> pa.Array:
    """`values` with nulls where `is_hidden`, in the struct member at `path`, or in `values` itself if that is empty."""
    if not path:
        return values.take(pa.array(np.arange(len(values)), mask=is_hidden))
    members = [
        hide_member(member, path[1:], is_hidden) if field.name == path[0] else member
        for field, member in zip(values.type, values.flatten(), strict=True)
    ]
    return pa.StructArray.from_arrays(members, values.type.names, mask=values.is_null())


def _read_visible_times(
    values: pa.Array | pa.ChunkedArray, name: str, zone: str | None, row_times: np.ndarray | None
) -> np.ndarray | None:
    """When each value is in the past, by its wall clock if only it or only the cutoff has a zone."""
    dtype = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
    if dtype in TEXT_TYPES:
        return _read_text_visible_times(values.cast(pa.large_string()), name, zone, row_times)
    is_number = pa.types.is_integer(values.type) or pa.types.is_float64(values.type)
    is_numeric_time = is_number and has_time_name(name)
    if is_numeric_time:
        positive_values = pc.if_else(pc.greater(values, pa.scalar(0, values.type)), values, None)  # 0 means no date.
        if numeric_dates := infer_numeric_dates(positive_values, name):
            return _read_visible_times(numeric_dates[1], name, zone, row_times)
    is_unix_time = is_numeric_time and find_unix_unit(values)
    if is_unix_time or pa.types.is_timestamp(dtype) or pa.types.is_date(dtype):
        return compute_visible_times(localize_times(Timestamps.from_column(values, name), zone), row_times)
    return None


def _read_text_visible_times(
    text: pa.Array | pa.ChunkedArray, name: str, zone: str | None, row_times: np.ndarray | None
) -> np.ndarray | None:
    """ISO 8601 values are judged one by one, so that a later row cannot decide whether an earlier one is a time."""
    is_time = match_regex(text, ISO_DATE_PREFIX)
    if not is_time.any():
        times = _parse_other_date_format(text, name)
        return None if times is None else _read_visible_times(times, name, zone, row_times)
    parsed = parse_times(text if is_time.all() else pc.if_else(is_time, text, None))
    local_values = parsed.microseconds + parsed.utc_offsets * np.int64(1_000_000)
    if zone is None:
        return compute_visible_times(Timestamps(name, local_values), row_times)
    values = np.where(parsed.is_zoned, parsed.microseconds, from_local_times(local_values, zone))
    utc_offsets = (local_values - values) // 1_000_000
    return compute_visible_times(Timestamps(name, values, zone, utc_offsets=utc_offsets), row_times)


def _parse_other_date_format(text: pa.Array | pa.ChunkedArray, name: str) -> pa.Array | None:
    """A text column such as 31/01/2024 as the times that the CSV reader would make of it, or None."""
    if not any(DATE_LIKE.search(value[:40]) for value in text.drop_null()[:10].to_pylist()):
        return None
    try:
        parsed = infer_text_column(widen_column(text), name)
    except DataError:
        # The date order is ambiguous or some values are words, so each value takes the latest time that it may mean.
        cells = pl.Series(text).str.strip_chars()
        readings = [parse_date_cells(cells, pattern) for pattern in match_date_patterns(cells, allows_compact=False)]
        return pl.select(pl.max_horizontal(readings)).to_series().to_arrow() if readings else None
    return parsed if pa.types.is_temporal(parsed.type) else None
