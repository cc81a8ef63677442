"""The base of the types that read times: input formats, and one time zone for each field."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relflow.datatypes.base import BadValue, is_number, is_text
from relflow.datatypes.capabilities import MergeableType, MergeConflictError
from relflow.time_parsing import (
    EXCEL_PATTERN,
    UNIX_SECONDS_RANGE,
    ParsedTimes,
    convert_excel_serials,
    match_regex,
    parse_compact_dates,
    parse_times,
)

DAY = 86_400
UNIX_PATTERN = "%s"
UNIX_UNITS_PER_SECOND = np.array([1, 1e3, 1e6, 1e9])
# Seconds since 1970 that Python's datetime can hold.
MIN_SECONDS, MAX_SECONDS = -62_000_000_000, 253_402_300_800
MAX_EXCEL_SERIAL = 2_958_466
NUMERAL = r"^-?[0-9]+(\.[0-9]+)?$"
ISO_BASIC_DATE = r"^[0-9]{8}$"


@dataclass
class TimestampState:
    # What the first training values were. None before a fit.
    kind: Literal["timestamp", "date", "unix", "steps"] | None = None
    zone: str | None = None
    # For Unix time: the unit of a value that lies outside the years 1980 to 2200 in every unit.
    units_per_second: float = 1.0
    # Whether times with no zone are known to be UTC. If not, and `zone` is None, a UTC offset cannot be applied.
    is_utc: bool = False


class TimestampType(MergeableType, abstract=True):
    """A point in time, encoded as two columns of seconds since 1970: the instant, and the local time.

    The zone of the first training value is the field's zone, and a time with no zone is read in it.
    An integer step is encoded as that many seconds.
    """

    accepts = (pa.types.is_timestamp, pa.types.is_date, is_text, is_number)
    expects = "timestamps, dates, ISO 8601 text, Unix time or integer steps"
    state_type = TimestampState

    pattern: str | None = None

    def get_parse_type(self, state: TimestampState) -> str:
        return "text" if self.pattern or state.kind in ("unix", "steps") else "time"

    def validate_values(self, values: pa.Array) -> pa.Array:
        super().validate_values(values)
        if is_number(values.type) and self.pattern not in (None, UNIX_PATTERN, EXCEL_PATTERN):
            values = values.cast(pa.string())  # Such as 20240131 for "%Y%m%d".
        if is_text(values.type):
            values = pc.utf8_trim_whitespace(values)
            values = pc.if_else(pc.binary_length(values).cast(pa.bool_()), values, None)
        return read_excel_serials(values) if self.pattern == EXCEL_PATTERN else values

    @property
    def text_pattern(self) -> str | None:
        """The `strptime` pattern of text values, or None for ISO 8601."""
        return None if self.pattern in (UNIX_PATTERN, EXCEL_PATTERN) else self.pattern

    def learn(self, values: pa.Array, state: TimestampState) -> None:
        if state.kind is not None:
            return
        if self.pattern == UNIX_PATTERN:
            state.kind, state.is_utc = "unix", True
        elif is_number(values.type) and parse_compact_dates(values) is not None:
            state.kind = "date"
        elif is_number(values.type) or (is_text(values.type) and not self.pattern and is_numeric_text(values)):
            numbers = to_float_array(values)
            (unit,) = find_unix_units(numbers.min(where=numbers > 0, initial=np.inf, keepdims=True), default=0)
            state.kind, state.units_per_second, state.is_utc = "unix" if unit else "steps", float(unit or 1), True
        elif is_text(values.type):
            parsed = self.parse_text(values)
            has_clock = parsed.is_zoned | (parsed.microseconds % (DAY * 1_000_000) != 0) | match_regex(values, ":")
            state.kind = "timestamp" if has_clock.any() else "date"
            state.zone = format_utc_offset(int(parsed.utc_offsets[0])) if parsed.is_zoned[0] else None
        else:
            state.kind = "date" if pa.types.is_date(values.type) else "timestamp"
            state.zone = getattr(values.type, "tz", None)

    def parse_text(self, values: pa.Array) -> ParsedTimes:
        parsed = parse_times(values, self.text_pattern)
        if (index := parsed.first_invalid_index) is not None:
            fix = f"written as {self.pattern!r}" if self.pattern else "in ISO 8601, or give the field a pattern="
            raise BadValue(index, f"a time must be a real date {fix}")
        return parsed

    def get_zoned_mask(self, values: pa.Array) -> np.ndarray:
        if is_text(values.type):
            return parse_times(values, self.text_pattern).is_zoned
        return np.full(len(values), getattr(values.type, "tz", None) is not None)

    def read_numbers(self, numbers: np.ndarray, state: TimestampState) -> np.ndarray:
        """Return seconds [N] from Unix times or steps."""
        if state.kind == "steps":
            raise_at_first(~np.isfinite(numbers) | (numbers != np.floor(numbers)), "a time step must be an integer")
            return numbers
        if self.pattern != UNIX_PATTERN:
            if state.kind != "unix":
                raise BadValue(0, f"this field was trained on {state.kind}s (convert the number, or set pattern='%s')")
            numbers = numbers / find_unix_units(numbers, state.units_per_second)
        is_valid = (numbers >= MIN_SECONDS) & (numbers <= MAX_SECONDS)
        raise_at_first(~is_valid, "as Unix time, it lies outside the years 1 to 9999 (check its unit)")
        return np.asarray(np.round(numbers * 1e6) / 1e6)

    def read_seconds(self, values: pa.Array, state: TimestampState) -> tuple[np.ndarray, np.ndarray | bool]:
        """Return seconds [N], which are UTC where a value has a zone and as written elsewhere, and which have one."""
        if is_number(values.type) and state.kind == "date" and (dates := parse_compact_dates(values)) is not None:
            values = dates
        if is_number(values.type):
            return self.read_numbers(to_float_array(values), state), True
        if not is_text(values.type):
            if state.kind == "steps":
                raise BadValue(0, "this field was trained on integer steps")
            # One instant gives one float in every unit.
            seconds = values.to_numpy(zero_copy_only=False).astype("datetime64[us]").view(np.int64) / 1e6
            zone = getattr(values.type, "tz", None)
            if zone and not (state.zone or state.is_utc):
                self.check_utc_offsets(compute_utc_offsets(seconds, zone))
            return seconds, zone is not None
        if state.kind not in ("unix", "steps") and self.pattern != UNIX_PATTERN:
            parsed = self.parse_text(values)
            if not (state.zone or state.is_utc):
                self.check_utc_offsets(parsed.utc_offsets)
            return parsed.microseconds / 1e6, parsed.is_zoned
        is_numeral = match_regex(values, NUMERAL)
        raise_at_first(~is_numeral & (state.kind == "steps"), "this field was trained on integer steps")
        parsed = self.parse_text(pc.if_else(is_numeral, None, values))
        numbers = self.read_numbers(to_float_array(pc.if_else(is_numeral, values, "0")), state)
        return np.where(is_numeral, numbers, parsed.microseconds / 1e6), is_numeral | parsed.is_zoned

    def check_utc_offsets(self, utc_offsets: np.ndarray) -> None:
        raise_at_first(
            utc_offsets != 0,
            "this field was trained on times with no zone, so a UTC offset cannot be applied "
            "(convert it to the clock of the training data and remove its zone, or train on zoned times)",
        )

    def merge_state(self, state: TimestampState, other: TimestampState, base: TimestampState) -> None:
        # The first values fix every member that is compared.
        if other.kind is not None and other != state:
            raise MergeConflictError

    def encode(self, values: pa.Array, state: TimestampState) -> np.ndarray:
        seconds, is_zoned = self.read_seconds(values, state)
        encoded = np.empty((len(seconds), 2))
        encoded[:] = seconds[:, None]
        if state.zone is not None and state.zone != "UTC":
            if np.any(is_zoned):
                encoded[:, 1] += is_zoned * compute_utc_offsets(seconds, state.zone)
            if not np.all(is_zoned):
                local = np.floor(seconds).astype(np.int64)
                instants = pc.assume_timezone(
                    pa.array(local, pa.timestamp("s")), state.zone, ambiguous="earliest", nonexistent="latest"
                )
                encoded[:, 0] += np.logical_not(is_zoned) * (instants.cast(pa.int64()).to_numpy() - local)
        return encoded


def raise_at_first(is_invalid: np.ndarray, reason: str) -> None:
    if is_invalid.any():
        raise BadValue(int(is_invalid.argmax()), reason)


def read_excel_serials(values: pa.Array) -> pa.Array:
    """Convert numbers or numerals to dates. Other values, such as the cells that do have a date format, are kept."""
    if not (is_number(values.type) or (is_text(values.type) and match_regex(values.drop_null(), NUMERAL).all())):
        return values
    serials = to_float_array(values)
    raise_at_first((serials < 1) | (serials > MAX_EXCEL_SERIAL), "an Excel date serial lies between 1 and 2958466")
    return convert_excel_serials(values)


def is_numeric_text(values: pa.Array) -> bool:
    return bool(match_regex(values, NUMERAL).all() and not match_regex(values, ISO_BASIC_DATE).all())


def to_float_array(values: pa.Array) -> np.ndarray:
    return np.asarray(values.cast(pa.float64(), safe=False))


def find_unix_units(numbers: np.ndarray, default: float) -> np.ndarray:
    """Return the units per second [N] in which each number lies between 1980 and 2200, or else `default`."""
    seconds = numbers[:, None] / UNIX_UNITS_PER_SECOND
    is_plausible = (seconds >= UNIX_SECONDS_RANGE[0]) & (seconds < UNIX_SECONDS_RANGE[1])
    return np.asarray(np.where(is_plausible.any(1), UNIX_UNITS_PER_SECOND[is_plausible.argmax(1)], default))


def compute_utc_offsets(seconds: np.ndarray, zone: str) -> np.ndarray:
    """Return the offset [N] of `zone`, in seconds east of UTC, at each instant."""
    instants = np.floor(seconds).astype(np.int64)
    local_times = pc.local_timestamp(pa.array(instants, pa.timestamp("s", zone))).cast(pa.int64()).to_numpy()
    return np.asarray(local_times - instants)


def format_utc_offset(seconds: int) -> str:
    hours, minutes = divmod(abs(seconds) // 60, 60)
    return f"{'-' if seconds < 0 else '+'}{hours:02}:{minutes:02}" if seconds else "UTC"
