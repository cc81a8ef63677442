"""The scale on which a pipeline compares all times: microseconds, with or without a zone, or integer steps."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa

from relflow.tables.durations import DAY, estimate_duration, from_local_times, shift_times, to_local_times
from relflow.tables.timestamps import Timestamps, localize_times

DURATION_UNITS = {"d": DAY, "h": DAY // 24, "m": 60_000_000, "s": 1_000_000, "us": 1}
DAYS_PER_YEAR = 365.2425


@dataclass(frozen=True)
class TimeAxis:
    zone: str | None = None
    is_calendar: bool = True
    # The nanoseconds in one unit, if the times are Unix time.
    unix_unit: int | None = None

    @classmethod
    def from_column(cls, column: pl.Series, name: str) -> TimeAxis:
        times = Timestamps.from_column(column.to_arrow(), name)
        return cls(times.zone, not times.is_steps, times.unix_unit)

    @cached_property
    def reference(self) -> Timestamps:
        """One time on this axis, to which columns are aligned."""
        numbers = pa.array([0]) if self.unix_unit or not self.is_calendar else None
        return Timestamps("the database's event times", np.zeros(1, np.int64), self.zone, numbers, self.unix_unit)

    @property
    def day(self) -> int:
        """The unit of ages and gaps."""
        return DAY if self.is_calendar else 1

    def read_times(self, column: pl.Series, name: str) -> Timestamps:
        """Read a column on this axis. Dates, which have no zone, are days on the axis's own clock."""
        times = Timestamps.from_column(column.to_arrow(), name)
        is_dates = column.dtype == pl.Date or (column.dtype == pl.String and (column.str.len_bytes() <= 10).all())
        return (localize_times(times, self.zone) if is_dates else times).align_to(self.reference)

    def parse_moment(self, moment: object, option: str) -> int:
        return int(self.read_times(pl.Series([moment]), f"{option}=").require_complete().values[0])

    def resolve_duration(self, duration: str) -> str:
        return self.reference.resolve_duration(duration, "duration")

    def shift_times(self, times: np.ndarray, duration: str, sign: int = 1) -> np.ndarray:
        """Move `times` forwards or backwards by a duration, on the calendar of the axis's zone."""
        return shift_times(times, "-" * (sign < 0) + self.resolve_duration(duration), self.zone)

    def measure_duration(self, duration: str) -> int:
        return estimate_duration(self.resolve_duration(duration))

    def get_round_unit(self, length: int) -> str:
        """Return the largest of a day, an hour, a minute and so on that is at most `length`."""
        return next(unit for unit, size in DURATION_UNITS.items() if size <= max(length, 1))

    def round_duration(self, length: int) -> str:
        unit = self.get_round_unit(length)
        return f"{max(length // DURATION_UNITS[unit], 1)}{unit}" if self.is_calendar else f"{max(length, 1)}i"

    def floor_time(self, time: int, length: int) -> int:
        """Round `time` down on the local clock to the unit of a duration of `length`."""
        size = DURATION_UNITS[self.get_round_unit(length)] if self.is_calendar else 1
        return int(from_local_times(to_local_times(np.array([time]), self.zone) // size * size, self.zone)[0])

    def to_timestamps(self, times: np.ndarray) -> Timestamps:
        return replace(self.reference, values=times)

    def format_duration(self, length: int) -> str:
        if not self.is_calendar:
            return f"{length} steps"
        unit = next(unit for unit, size in DURATION_UNITS.items() if length % size == 0)
        return f"{length // DURATION_UNITS[unit]}{unit}"

    def to_arrow(self, times: np.ndarray) -> pa.Array:
        return self.reference.to_arrow(times)

    def compute_calendar_part(self, times: np.ndarray, part: str) -> np.ndarray:
        """Return the `"hour"`, `"weekday"`, `"day_of_year"` or `"date"` on the local clock, with NaN for NaN."""
        days = np.where(np.isnan(times), np.nan, to_local_times(np.nan_to_num(times).astype(np.int64), self.zone) / DAY)
        if part == "hour":
            return days % 1 * 24
        # 1 January 1970 was a Thursday.
        return (days // 1 + 3) % 7 if part == "weekday" else days % DAYS_PER_YEAR if part == "day_of_year" else days
