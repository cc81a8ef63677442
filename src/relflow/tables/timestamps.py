"""Time columns as comparable integers, and the time at which each row becomes visible."""

from dataclasses import dataclass, replace
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relflow.errors import DataError, SchemaError
from relflow.tables.durations import DAY, from_local_times, parse_duration, shift_times, to_local_times
from relflow.time_parsing import MISSING_TIME, UNIX_SECONDS_RANGE, parse_compact_dates, parse_times

__all__ = ["MISSING_TIME", "Moment", "Timestamps", "compute_visible_times", "parse_duration", "shift_times"]

# One point in time: a date, a datetime, ISO 8601 text, an integer step or a Unix time.
type Moment = date | str | int

UNIT_NANOSECONDS = (10**9, 10**6, 10**3, 1)
TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())


@dataclass(frozen=True)
class Timestamps:
    """A column's times as int64 `values`, with `MISSING_TIME` for nulls.

    Values are microseconds since 1970, in UTC if there is a `zone`. Integer steps are kept as they are.
    """

    name: str
    values: np.ndarray
    zone: str | None = None
    # For a numeric column: the column itself and, if it holds Unix time, the nanoseconds in its unit.
    numbers: pa.Array | pa.ChunkedArray | None = None
    unix_unit: int | None = None
    # For text with UTC offsets: each value's offset in seconds.
    utc_offsets: np.ndarray | None = None

    @classmethod
    def from_column(cls, column: pa.Array | pa.ChunkedArray, name: str) -> Timestamps:
        """Read timestamps, dates, ISO 8601 text, YYYYMMDD, Unix time or integer steps. Errors mention `name`."""
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if column.type in TEXT_TYPES:
            return cls._from_text(column, name)
        if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
            column = column.cast(pa.float64())
            column = pc.if_else(pc.is_finite(column), column, None)
        zone = getattr(column.type, "tz", None)
        if column.null_count == len(column):
            return cls(name, np.full(len(column), MISSING_TIME), zone)
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            if (dates := parse_compact_dates(column)) is not None:
                return cls.from_column(dates, name)
            unit = find_unix_unit(column)
            return cls(name, _scale_numbers(column, unit, name), numbers=column, unix_unit=unit)
        if not (pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)):
            raise DataError(f"{name} holds {column.type}, not times. Convert it to timestamps or dates.", field=name)
        microseconds = column.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64())
        return cls(name, np.asarray(microseconds.fill_null(MISSING_TIME) if column.null_count else microseconds), zone)

    @classmethod
    def _from_text(cls, column: pa.Array | pa.ChunkedArray, name: str) -> Timestamps:
        parsed = parse_times(column)
        is_zoned = bool(parsed.is_zoned.any())
        is_bad = parsed.is_invalid | ((parsed.is_zoned != is_zoned) & (parsed.microseconds != MISSING_TIME))
        if is_bad.any():
            row = int(is_bad.argmax())
            example = "2024-03-01T09:30:00Z, with a zone as in its other rows" if is_zoned else "2024-03-01 09:30:00"
            message = f"{name} holds {column[row].as_py()!r} in row {row}. Write times as {example}."
            raise DataError(message, field=name, row=row)
        if is_zoned:
            return cls(name, parsed.microseconds, "UTC", utc_offsets=parsed.utc_offsets)
        return cls(name, parsed.microseconds)

    @property
    def is_steps(self) -> bool:
        """Whether the values are integer steps, which have no calendar."""
        return self.numbers is not None and self.unix_unit is None

    def require_complete(self) -> Timestamps:
        """These times, or a `DataError` if one is missing."""
        if len(missing_rows := np.flatnonzero(self.values == MISSING_TIME)):
            row = int(missing_rows[0])
            raise DataError(f"{self.name} is null in row {row}. Fill it in or drop the row.", field=self.name, row=row)
        return self

    def align_to(self, reference: Timestamps) -> Timestamps:
        """These times on the scale of `reference`, or a `DataError` if the two cannot be compared."""
        if self.is_steps or reference.is_steps:
            steps, other = (self, reference) if self.is_steps else (reference, self)
            # A step counter may grow into the range of Unix time, so that only one of two columns looks like it.
            if other.is_steps or (other.unix_unit and pc.max(steps.numbers).as_py() >= UNIX_SECONDS_RANGE[0]):
                return replace(self, values=_scale_numbers(self.numbers, reference.unix_unit, self.name))
            message = (
                f"{steps.name} holds integer steps, not times, so it cannot be compared with {other.name}. "
                "Convert one to the type of the other."
            )
            field = steps.name
        elif bool(self.zone) != bool(reference.zone) and not (self.unix_unit or reference.unix_unit):
            zoned, naive = (self, reference) if self.zone else (reference, self)
            message = (
                f"{zoned.name} has a time zone ({zoned.zone}) and {naive.name} has none, so they cannot be compared. "
                f"Give {naive.name} the zone in which it was recorded."
            )
            field = naive.name
        else:
            return self
        if (self.values == MISSING_TIME).all() or (reference.values == MISSING_TIME).all():
            return self
        raise DataError(message, field=field)

    def parse_moment(self, moment: Moment, option: str) -> int:
        """The value of one `moment`, on the scale of this column. `option` names it in errors."""
        times = Timestamps.from_column(pa.array([moment]), f"{option}=")
        return int(times.require_complete().align_to(self).values[0])

    def resolve_duration(self, duration: str, option: str) -> str:
        """A parsed duration on the scale of this column, ready for `shift_times`."""
        is_step_count = duration.endswith("i")
        if is_step_count and self.unix_unit:
            return f"{int(duration[:-1]) * self.unix_unit // 1000}us"
        if is_step_count != self.is_steps and (self.values != MISSING_TIME).any():
            expected = "a number of steps, such as 30" if self.is_steps else "a duration with a unit, such as '30d'"
            given = int(duration[:-1]) if is_step_count else duration
            raise SchemaError(f"{option}={given!r} does not suit {self.name}. Pass {expected}.")
        return duration

    def to_arrow(self, values: np.ndarray) -> pa.Array:
        """`values` on the scale of this column, as integer steps or as timestamps in its zone."""
        return pa.array(values, pa.int64() if self.is_steps else pa.timestamp("us", self.zone))


def compute_visible_times(times: Timestamps, row_times: np.ndarray | None = None) -> np.ndarray:
    """For each row, the value `v` such that the row is visible at a cutoff if and only if `v < cutoff`.

    A row is visible after its time. But dates, and timestamps that are all midnight, give only the day, so such a row
    is visible once its day has ended. "All" means all those before the cutoff: later rows must not affect a record.
    If `times` is not the table's own time column, `row_times` holds the visible times of the rows.
    """
    values = times.values
    if times.is_steps or not len(values):
        return values
    first_row = values.argmin()
    if row_times is None and not _is_midnight(times, slice(first_row, first_row + 1))[0]:
        return values
    is_midnight = _is_midnight(times, slice(None))
    evidence_times = values if row_times is None else np.maximum(values, row_times)
    first_exact_time = evidence_times.min(where=~is_midnight, initial=MISSING_TIME)
    day_rows = np.flatnonzero(is_midnight & (values < first_exact_time))
    visible_times = values.copy()
    visible_times[day_rows] = np.minimum(shift_times(values[day_rows], "1d", times.zone) - 1, first_exact_time)
    return visible_times


def find_first_exact_time(values: np.ndarray, visible_times: np.ndarray) -> int:
    """The earliest of `values` with a time of day. At every later cutoff, the column is known not to hold dates."""
    return int(values.min(where=values == visible_times, initial=MISSING_TIME))


def _is_midnight(times: Timestamps, rows: slice) -> np.ndarray:
    values = times.values[rows]
    if times.utc_offsets is None:
        local = to_local_times(values, times.zone)
    else:
        local = values + times.utc_offsets[rows] * np.int64(1_000_000)
    return np.asarray(local % DAY == 0)


def adopt_midnight_zone(times: Timestamps, zone: str | None) -> Timestamps:
    """`times` in `zone` if they are in UTC and the earliest is midnight there, since they may then be local dates."""
    if (
        times.zone != "UTC"
        or not zone
        or not len(times.values)
        or (times.utc_offsets is not None and times.utc_offsets.any())
    ):
        return times
    local_times, first_row = replace(times, zone=zone, utc_offsets=None), times.values.argmin()
    return local_times if _is_midnight(local_times, slice(first_row, first_row + 1))[0] else times


def localize_times(times: Timestamps, zone: str | None) -> Timestamps:
    """Make `times` comparable with those in `zone` by wall clock, if only one of the two has a zone."""
    if times.unix_unit or bool(times.zone) == bool(zone):
        return times
    values = from_local_times(times.values, zone) if zone else to_local_times(times.values, times.zone)
    return Timestamps(times.name, values, zone)


def find_unix_unit(numbers: pa.Array | pa.ChunkedArray) -> int | None:
    """The nanoseconds in the unit of a column of Unix times, or None if the numbers do not look like Unix times."""
    earliest = pc.min(numbers.filter(pc.greater(numbers, pa.scalar(0, numbers.type)))).as_py() or 0
    low, high = UNIX_SECONDS_RANGE
    return next((unit for unit in UNIT_NANOSECONDS if low <= earliest * unit / 1e9 < high), None)


def _scale_numbers(numbers: pa.Array | pa.ChunkedArray, unix_unit: int | None, name: str) -> np.ndarray:
    """Unix times as microseconds, or steps as they are."""
    values = np.asarray(numbers.fill_null(0))
    if unix_unit is None and values.dtype.kind == "f" and len(rows := np.flatnonzero(values % 1)):
        row = int(rows[0])
        raise DataError(f"{name} holds {values[row]} in row {row}. Time steps must be integers.", field=name, row=row)
    values = values if values.dtype.kind == "f" else values.astype(np.int64)
    if unix_unit == 1:
        values = values // 1000
    elif unix_unit:
        # Clipping keeps a sentinel such as the largest integer from overflowing into the past.
        limit = 2**62 // (unix_unit // 1000)
        values = np.round(values.clip(-limit, limit) * (unix_unit // 1000))
    return np.where(np.asarray(numbers.is_null()), MISSING_TIME, values.astype(np.int64))
