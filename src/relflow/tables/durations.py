"""Durations, and calendar arithmetic on microseconds since 1970."""

import re
from datetime import timedelta
from numbers import Integral

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import polars as pl

from relflow.errors import SchemaError
from relflow.time_parsing import MICROSECOND, MISSING_TIME

# Text in the notation of Polars, a timedelta, or a number of steps of an integer time column.
type Duration = str | timedelta | int

DAY = 86_400_000_000
FIXED_UNITS = {"us": 1, "ms": 1_000, "s": 1_000_000, "m": 60_000_000, "h": 3_600_000_000, "i": 1}
DAY_UNITS = {"d": 1, "w": 7}
MONTH_UNITS = {"mo": 1, "y": 12}
DURATION_PART = re.compile(r"([0-9]{1,18})(us|ms|mo|[smhdwyi])")
DURATION = re.compile(r"(?:[0-9]{1,18}(?:us|ms|mo|[smhdwy]))+|[0-9]{1,18}i")
MAX_YEARS = 1000  # Keeps shifted times far from int64 overflow.


def parse_duration(value: Duration, option: str) -> str:
    """Validate a positive duration and return it in the notation of Polars, where `"5i"` is five integer steps."""
    text = value
    if isinstance(value, timedelta):
        text = f"{value // MICROSECOND}us"
    elif isinstance(value, Integral) and not isinstance(value, bool):
        text = f"{value}i"
    if not (isinstance(text, str) and DURATION.fullmatch(text) and re.search("[1-9]", text)):
        raise SchemaError(f"{option}={value!r} is not a positive duration. Write it like '90m', '12h', '30d' or '1mo'.")
    if estimate_duration(text) > MAX_YEARS * 366 * DAY:
        raise SchemaError(f"{option}={value!r} is longer than the limit of {MAX_YEARS:,} years. Shorten it.")
    return text


def split_duration(duration: str) -> tuple[int, int, int]:
    """The signed numbers of calendar months, calendar days and microseconds (or steps) in a duration."""
    sign = -1 if duration.startswith("-") else 1
    parts = DURATION_PART.findall(duration)
    months, days, microseconds = (
        sign * sum(int(count) * units.get(unit, 0) for count, unit in parts)
        for units in (MONTH_UNITS, DAY_UNITS, FIXED_UNITS)
    )
    return months, days, microseconds


def estimate_duration(duration: str) -> int:
    """The length in microseconds (or steps), with months of average length."""
    months, days, microseconds = split_duration(duration)
    return months * 1461 * DAY // 48 + days * DAY + microseconds


def shift_times(values: np.ndarray, by: str, zone: str | None = None) -> np.ndarray:
    """Add the duration `by`, or subtract it if it starts with a minus sign. Missing times stay missing.

    Days, weeks, months and years follow the calendar of `zone`, so they keep the local time of day.
    """
    months, days, microseconds = split_duration(by)
    is_missing = values == MISSING_TIME
    shifted = np.where(is_missing, 0, values)
    if months or days:
        local = to_local_times(shifted, zone)
        if months:
            local = pl.Series(local).cast(pl.Datetime("us")).dt.offset_by(f"{months}mo").cast(pl.Int64).to_numpy()
        shifted = from_local_times(local + days * DAY, zone)
    return np.where(is_missing, MISSING_TIME, shifted + microseconds)


def choose_calendar_zone(*zones: str | None) -> str | None:
    """The first of `zones` that is not UTC, since data is often stored in UTC whatever its own calendar."""
    return next((zone for zone in zones if zone not in (None, "UTC")), next(filter(None, zones), None))


def to_local_times(values: np.ndarray, zone: str | None) -> np.ndarray:
    """UTC microseconds as wall-clock microseconds in `zone`."""
    if zone in (None, "UTC"):
        return values
    return _to_microseconds(pc.local_timestamp(pa.array(values, pa.timestamp("us", zone), mask=values == MISSING_TIME)))


def from_local_times(values: np.ndarray, zone: str | None) -> np.ndarray:
    """Wall-clock microseconds in `zone` as UTC: the first of a repeated time, and the end of a skipped interval."""
    if zone in (None, "UTC"):
        return values
    local = pa.array(values, pa.timestamp("us"), mask=values == MISSING_TIME)
    return _to_microseconds(pc.assume_timezone(local, zone, ambiguous="earliest", nonexistent="latest"))


def _to_microseconds(times: pa.Array) -> np.ndarray:
    return np.asarray(times.cast(pa.int64()).fill_null(MISSING_TIME))
