"""The cutoffs at which snapshots are taken."""

import numpy as np
import polars as pl

from relflow.errors import DataError, LimitError, SchemaError
from relflow.tables.durations import estimate_duration, from_local_times, shift_times, split_duration, to_local_times
from relflow.tables.timestamps import Moment, Timestamps
from relflow.time_parsing import MISSING_TIME

MAX_CUTOFFS = 1_000_000


def find_time_range(times: Timestamps, until: Moment | None = None) -> tuple[int, int]:
    """The first event's time, and the time up to which the events are complete."""
    is_present = times.values != MISSING_TIME
    if not is_present.any():
        raise DataError(f"{times.name} holds no times, so there is nothing to take snapshots of.")
    first = int(times.values.min())
    last = times.values.max(where=is_present, initial=first) if until is None else times.parse_moment(until, "until")
    return first, int(last)


def schedule_cutoffs(
    times: Timestamps, every: str, horizon: str | None, start: Moment | None = None, until: Moment | None = None
) -> np.ndarray:
    """The cutoffs with an event before them and a whole `horizon` after them.

    They count from `start`, so events added later move none of them.
    """
    first, last = find_time_range(times, until)
    begin = _round_down(first, every, times) if start is None else times.parse_moment(start, "start")
    if last - begin > MAX_CUTOFFS * estimate_duration(every):
        raise LimitError(f"every={every!r} gives over {MAX_CUTOFFS:,} cutoffs. Choose a longer step or a later start=.")
    months, days, step = split_duration(every)
    if months or days:
        span = pl.Series(to_local_times(np.array([begin, last]), times.zone)).cast(pl.Datetime("us"))
        local_cutoffs = pl.datetime_range(span[0], span[1], every, time_unit="us", eager=True).cast(pl.Int64)
        cutoffs = np.unique(from_local_times(local_cutoffs.to_numpy(), times.zone))
    else:
        cutoffs = np.arange(begin, last + 1, step)
    cutoffs = cutoffs[(cutoffs > first) & ((shift_times(cutoffs, horizon, times.zone) if horizon else cutoffs) <= last)]
    if not len(cutoffs):
        raise DataError(
            f"No cutoff between {format_time(begin, times)} and {format_time(last, times)} has both history before it "
            "and a whole horizon after it. Shorten every= or horizon=, or set start=."
        )
    return cutoffs


def format_time(value: int, times: Timestamps) -> str:
    return str(times.to_arrow(np.array([value]))[0])


def _round_down(value: int, every: str, times: Timestamps) -> int:
    if times.is_steps:
        return value - value % estimate_duration(every)
    local = pl.Series(to_local_times(np.array([value]), times.zone)).cast(pl.Datetime("us"))
    try:
        rounded = local.dt.truncate(every).cast(pl.Int64).to_numpy()
    except pl.exceptions.PolarsError as error:
        raise SchemaError(f"every={every!r} mixes units of the calendar. Use one, as in '45d' or '6w'.") from error
    return int(from_local_times(rounded, times.zone)[0])
