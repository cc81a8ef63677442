"""The options that follow from a schema's timestamps: the cutoff, trends and causal lists."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from relflow.datatypes.timestamps import find_unix_units
from relflow.errors import SchemaError
from relflow.io.cell_parsing import infer_text_column
from relflow.schema_inference.columns import Column, iter_columns
from relflow.tables.timestamps import find_unix_unit
from relflow.time_parsing import EXCEL_PATTERN, convert_excel_serials, has_step_name, parse_compact_dates

CUTOFF_NAME = re.compile(r"(?i)as[_ ]?of([_ ]?date)?|cutoff")


def get_time_inputs(columns: Sequence[Column]) -> list[Column]:
    return [column for column in columns if column.is_input and column.type_name == "time"]


def parse_times(column: Column) -> pa.Array:
    if column.series.dtype == pl.String:
        return infer_text_column(column.values, column.dotted_path)
    if not column.series.dtype.is_numeric():
        return column.values
    if column.options.get("pattern") == EXCEL_PATTERN:
        return convert_excel_serials(column.values)
    return column.values if (dates := parse_compact_dates(column.values)) is None else dates


def holds_steps(column: Column) -> bool:
    """Whether a column of times holds numbers that are neither dates nor Unix times."""
    is_numeric = not column.error and column.series.dtype.is_numeric()
    return is_numeric and not pa.types.is_temporal(parse_times(column).type) and not find_unix_unit(column.values)


def get_instants(column: Column) -> np.ndarray:
    """Return the times [N] in seconds since 1970, with NaN for null. Times without a zone count as UTC."""
    times = parse_times(column)
    if not pa.types.is_temporal(times.type):
        is_numeric = pa.types.is_integer(times.type) or pa.types.is_floating(times.type)
        numbers = np.asarray(times, np.float64) if is_numeric else np.full(len(times), np.nan)
        seconds: np.ndarray = numbers / find_unix_units(numbers, default=1)
        return seconds
    microseconds = np.asarray(times).astype("datetime64[us]")
    return np.where(np.isnat(microseconds), np.nan, microseconds.view(np.int64) / 1e6)


def find_named_cutoff(roots: Sequence[Column]) -> Column | None:
    """Return the root time that has no nulls and a name such as `as_of`."""
    times = get_time_inputs(roots)
    return next((each for each in times if CUTOFF_NAME.fullmatch(each.name) and not each.series.has_nulls()), None)


def find_latest_root_time(roots: Sequence[Column]) -> Column | None:
    """Return the root time that has no nulls and is never before an item's time, if there is exactly one."""
    item_times = [column for column in get_time_inputs(list(iter_columns(roots))) if column.list_path]
    if not item_times:
        return None
    latest = compute_record_extremes(item_times, len(roots[0].record_index), np.fmax)
    candidates = [
        column
        for column in get_time_inputs(roots)
        if not column.series.has_nulls() and not (latest > get_instants(column)).any()
    ]
    return candidates[0] if len(candidates) == 1 else None


def compute_record_extremes(columns: Sequence[Column], record_count: int, reduction: np.ufunc) -> np.ndarray:
    """Reduce the times of `columns` to one for each record with `np.fmin` or `np.fmax`. NaN where it has none."""
    extremes = np.full(record_count, np.nan)
    for column in columns:
        reduction.at(extremes, column.record_index, get_instants(column))
    return extremes


def mark_cutoff(roots: Sequence[Column], cutoff: Column, reason: str) -> None:
    """Make `cutoff` the schema's cutoff, and leave out root dates that repeat its date."""
    root_times = get_time_inputs(roots)
    if cutoff not in root_times:
        raise SchemaError(
            f"cutoff={cutoff.dotted_path!r} must be a column of times outside any list, and not a target or ignored."
        )
    cutoff.options["cutoff"], cutoff.reason, cutoff.is_final = True, reason, True
    dates = [each for each in root_times if each is not cutoff and pa.types.is_date(each.values.type)]
    if dates and pa.types.is_temporal((times := parse_times(cutoff)).type):
        local_times = pc.local_timestamp(times) if pa.types.is_timestamp(times.type) else times
        cutoff_dates = local_times.cast(pa.date32())
        for column in dates:
            if not column.is_final and column.values.cast(pa.date32()).equals(cutoff_dates):
                column.exclude_from_schema("the date of the cutoff, which adds nothing to it")


def mark_trends(roots: Sequence[Column], has_cutoff: bool) -> None:
    """Set `trend=True` on root times whose ages say nothing of the date: with no cutoff, or with only a cutoff."""
    if not has_cutoff or len(get_time_inputs(list(iter_columns(roots)))) == 1:
        for column in get_time_inputs(roots):
            column.options.setdefault("trend", True)


def propose_steps(branches: Sequence[Column]) -> None:
    """Propose a Time for each integer column of `branches` that is named like a time step."""
    for column in (child for branch in branches for child in branch.children):
        is_candidate = not (column.is_final or column.is_target or column.error) and column.series.dtype.is_integer()
        if is_candidate and has_step_name(column.member_path[-1]):
            column.propose_type("time", "integer steps, by name")


def mark_causal_lists(roots: Sequence[Column]) -> None:
    """Set `causal=True` wherever a target inside a timestamped list could otherwise read a later item.

    That is each timestamped list around the target, and each other list with a time after the target's earliest.
    """
    branches = [column for column in iter_columns(roots) if column.type_name == "branch"]
    if not get_time_inputs(list(iter_columns(roots))):
        propose_steps([branch for branch in branches if branch.contains_target])
    timed_branches = [branch for branch in branches if get_time_inputs(branch.children)]
    target_branches = [branch for branch in timed_branches if branch.contains_target]
    if not target_branches:
        return
    record_count = len(roots[0].record_index)
    target_times = [column for branch in target_branches for column in get_time_inputs(branch.children)]
    earliest = compute_record_extremes(target_times, record_count, np.fmin)
    # A list inside a target's own items is part of the item that is predicted.
    descendants = set(iter_columns(target_branches))
    for branch in timed_branches:
        if branch in target_branches:
            branch.options["causal"] = True
            branch.reason += "; causal, so that a target is predicted without later items"
        elif branch not in descendants:
            latest = compute_record_extremes(get_time_inputs(branch.children), record_count, np.fmax)
            if (latest > earliest).any():
                branch.options["causal"] = True
                branch.reason += "; causal, since it has items later than those of a target"
