"""Parsing text as times: ISO 8601, or a `strptime` pattern.

`parse_time` defines the result for one value. `parse_times` gives the same result for an array, and hands the common
spellings to Arrow or Polars.
"""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import polars as pl

# A missing time sorts last and lies before no cutoff.
MISSING_TIME = np.iinfo(np.int64).max
EPOCH = datetime(1970, 1, 1)
MICROSECOND = timedelta(microseconds=1)
# Below this many values, a Python loop is faster than the vectorised kernels' fixed cost.
MIN_VECTORISED_COUNT = 128

ISO_DATE_PREFIX = r"^\s*[0-9]{4}-[0-9]{2}-[0-9]{2}"
ISO_DATE = r"[1-9][0-9]{3}-[0-9]{2}-[0-9]{2}"
ISO_CLOCK = r"[T ][0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]+)?)?"
ISO_OFFSET = r"(Z|[+-][0-9]{2}(:?[0-9]{2})?)"
UTC_SUFFIX = re.compile(r"(?<=[0-9]) ?(UTC|z)$")
# For each directive that Polars reads as `strptime` does, a regular expression for the text that `strptime` accepts.
DIRECTIVE_REGEXES = {
    **dict.fromkeys(("%d", "%m", "%H", "%I"), " ?[0-9]{1,2}"),
    **dict.fromkeys(("%M", "%S"), "[0-5]?[0-9]"),
    "%Y": "[0-9]{4}",
    "%y": "[0-9]{2}",
    "%b": "[a-z]{3}",
    "%B": "(january|february|march|april|may|june|july|august|september|october|november|december)",
    "%p": "[ap]m",
    ".%f": r"\.[0-9]{1,6}",
}

COMPACT_DATE_PATTERN, EXCEL_PATTERN = "%Y%m%d", "excel"
# The numbers that are plausible dates: the years from 1900 as YYYYMMDD, and 1920 to 2099 as Excel serials.
COMPACT_DATE_RANGE, EXCEL_SERIAL_RANGE = (19_000_101, 99_991_232), (7_306, 73_051)
EXCEL_UNIX_EPOCH = 25_569
# The numbers that are plausible Unix times: 1980 to 2200, in seconds.
UNIX_SECONDS_RANGE = (315_532_800, 7_258_118_400)

# A time column's name starts with a prefix word, or ends in a time word that unit words may follow.
TIME_PREFIX_WORDS = frozenset({"date", "datetime", "epoch", "time", "timestamp", "ts"})
TIME_WORDS = TIME_PREFIX_WORDS | {"at", "created", "cutoff", "modified", "of", "on", "updated", "when"}
TIME_UNIT_WORDS = frozenset({"ms", "ns", "s", "unix", "us", "utc"})
STEP_NAMES = frozenset({"cycle", "step", "t", "tick", "time", "time_step", "timestamp", "timestep"})


@dataclass(frozen=True)
class ParsedTimes:
    """Arrays with one entry for each parsed value."""

    microseconds: np.ndarray  # int64 since 1970: UTC if zoned, else as written. MISSING_TIME if null, blank or invalid.
    utc_offsets: np.ndarray  # int32 seconds east of UTC; 0 unless zoned.
    is_zoned: np.ndarray
    is_invalid: np.ndarray

    @property
    def first_invalid_index(self) -> int | None:
        return int(self.is_invalid.argmax()) if self.is_invalid.any() else None


def parse_time(text: str, pattern: str | None = None) -> datetime:
    """Parse one value, or raise `ValueError`. ISO 8601 is accepted beside any `pattern` that it cannot be taken for."""
    text = text.strip()
    if pattern and not (accepts_iso(pattern) and re.match(ISO_DATE_PREFIX, text)):
        return datetime.strptime(text, pattern)
    return datetime.fromisoformat(UTC_SUFFIX.sub("Z", text) if text.endswith(("C", "z")) else text)


def accepts_iso(pattern: str) -> bool:
    return not pattern.startswith("%Y-")


def parse_times(text: pa.Array | pa.ChunkedArray, pattern: str | None = None) -> ParsedTimes:
    """Parse an array of strings. Null and blank values are missing; invalid values are flagged, and raise nothing."""
    count = len(text)
    parsed = ParsedTimes(
        np.full(count, MISSING_TIME), np.zeros(count, np.int32), np.zeros(count, bool), np.zeros(count, bool)
    )
    if count < MIN_VECTORISED_COUNT:
        _parse_each(text.to_pylist(), pattern, parsed)
        return parsed

    text = pc.utf8_trim_whitespace(text.cast(pa.large_string()))
    text = text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text
    if pattern is None or accepts_iso(pattern):
        _parse_iso(text, parsed)
    if pattern:
        _parse_pattern(text, pattern, parsed)
    rows = np.flatnonzero((parsed.microseconds == MISSING_TIME) & ~parsed.is_invalid & np.asarray(text.is_valid()))
    if len(rows):
        encoded = text.take(rows).dictionary_encode()
        distinct = ParsedTimes(*(array[rows[: len(encoded.dictionary)]] for array in vars(parsed).values()))
        _parse_each(encoded.dictionary.to_pylist(), pattern, distinct)
        for name, array in vars(parsed).items():
            array[rows] = getattr(distinct, name)[encoded.indices.to_numpy()]
    return parsed


def match_regex(text: pa.Array | pa.ChunkedArray, regex: str) -> np.ndarray:
    """A boolean mask of the strings that contain a match of `regex`."""
    return np.asarray(pc.match_substring_regex(text, regex).fill_null(False))


def _parse_each(values: list[str | None], pattern: str | None, output: ParsedTimes) -> None:
    for index, value in enumerate(values):
        if not value or value.isspace():
            continue
        try:
            time = parse_time(value, pattern)
        except ValueError:
            output.is_invalid[index] = True
            continue
        offset = time.utcoffset()
        if offset is None:
            output.microseconds[index] = (time - EPOCH) // MICROSECOND
        else:
            output.microseconds[index] = (time.replace(tzinfo=None) - EPOCH - offset) // MICROSECOND
            output.utc_offsets[index] = offset.total_seconds()
            output.is_zoned[index] = True


def _parse_iso(text: pa.Array, output: ParsedTimes) -> None:
    """Fill `output` for the values in the extended ISO 8601 format, and leave the others missing."""
    is_naive = match_regex(text, f"^{ISO_DATE}({ISO_CLOCK})?$")
    is_zoned = ~is_naive if is_naive.all() else match_regex(text, f"^{ISO_DATE}{ISO_CLOCK}{ISO_OFFSET}$")
    if match_regex(text, r"\.[0-9]{7}").any():
        text = pc.replace_substring_regex(text, r"(\.[0-9]{6})[0-9]+", r"\1")
    zoned_text = text.filter(is_zoned)
    try:
        naive = text.filter(is_naive).cast(pa.timestamp("us"))
        instants = zoned_text.cast(pa.timestamp("us", "UTC")).cast(pa.int64()).to_numpy()
        local = pc.replace_substring_regex(zoned_text, f"{ISO_OFFSET}$", "").cast(pa.timestamp("us"))
    except pa.ArrowInvalid:
        return  # An impossible date, such as 2024-02-30. Arrow does not report its index.
    output.microseconds[is_naive] = naive.cast(pa.int64()).to_numpy()
    output.microseconds[is_zoned] = instants
    output.utc_offsets[is_zoned] = (local.cast(pa.int64()).to_numpy() - instants) // 1_000_000
    output.is_zoned[is_zoned] = True


def _parse_pattern(text: pa.Array, pattern: str, output: ParsedTimes) -> None:
    """Fill `output` for the values that Polars can read with `pattern`, and flag those that cannot match it."""
    tokens = re.findall(r"\.%f|%.?|\s+|.", pattern)
    if any(token.startswith("%") and token not in DIRECTIVE_REGEXES for token in tokens):
        return
    regex = "".join(DIRECTIVE_REGEXES.get(token, r"\s+" if token.isspace() else re.escape(token)) for token in tokens)
    is_candidate = match_regex(text, f"(?i)^{regex}$")
    is_exempt = match_regex(text, f"{ISO_DATE_PREFIX}|^$" if accepts_iso(pattern) else "^$")
    output.is_invalid[:] = np.asarray(text.is_valid()) & ~is_candidate & ~is_exempt
    rows = np.flatnonzero(is_candidate & ~is_exempt)
    try:
        times = pl.Series(text.take(rows)).str.to_datetime(pattern.replace(".%f", "%.f"), time_unit="us", strict=False)
    except pl.exceptions.PolarsError:
        return  # Polars refuses some patterns that `strptime` reads, such as an hour with no minute.
    # The two parsers differ on year 0 and on the century of the two-digit year 69.
    times = times.set(times.dt.year().is_in([0, 2069]).fill_null(False), None)
    output.microseconds[rows] = times.cast(pl.Int64).fill_null(MISSING_TIME).to_numpy()


def has_time_name(name: str) -> bool:
    """Whether a column's name suggests a time. Numbers count as times only under such a name, as ids can look alike."""
    words = split_words(name)
    while words[1:] and words[-1] in TIME_UNIT_WORDS:
        words.pop()
    if words[-2:] == ["to", "date"]:  # A running total.
        return False
    return bool(words) and (words[-1] in TIME_WORDS or (words[0] in TIME_PREFIX_WORDS and words[-1] != "id"))


def has_step_name(name: str) -> bool:
    """Whether a column's name suggests an integer time step, as opposed to a duration or a count."""
    return name.lower() in STEP_NAMES or split_words(name)[-1:] == ["at"]


def split_words(name: str) -> list[str]:
    """Return the lowercase words of a name in snake case or camel case."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+", name)]


def parse_compact_dates(numbers: pa.Array | pa.ChunkedArray) -> pa.Array | None:
    """Return the dates that numbers such as 20240131 spell, or None unless every non-null number spells one."""
    values = np.asarray(numbers.cast(pa.float64(), safe=False))
    is_null = np.isnan(values)
    if is_null.all() or not is_in_range(values[~is_null], COMPACT_DATE_RANGE) or (values[~is_null] % 1).any():
        return None
    digits = pa.array(np.nan_to_num(values).astype(np.int64), mask=is_null).cast(pa.string())
    parsed = parse_times(digits, COMPACT_DATE_PATTERN)
    if parsed.is_invalid.any():
        return None
    return pa.array(parsed.microseconds, pa.timestamp("us"), mask=is_null).cast(pa.date32())


def convert_excel_serials(numbers: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Convert days since 1899-12-30 to dates or, if any has a fraction, to timestamps rounded to the second."""
    days = np.asarray(numbers.cast(pa.float64(), safe=False)) - EXCEL_UNIX_EPOCH
    seconds = np.round(np.nan_to_num(days) * 86_400).astype(np.int64)
    times = pa.array(seconds, pa.timestamp("s"), mask=np.isnan(days))
    return times if (seconds % 86_400).any() else times.cast(pa.date32())


def infer_numeric_dates(numbers: pa.Array | pa.ChunkedArray, name: str) -> tuple[str, pa.Array] | None:
    """Return the `Time.pattern` and the dates of a column whose name and values suggest YYYYMMDD or Excel serials."""
    if not has_time_name(name):
        return None
    if (dates := parse_compact_dates(numbers)) is not None:
        return COMPACT_DATE_PATTERN, dates
    if "date" not in split_words(name):  # A duration in seconds can have the range of a serial.
        return None
    values = np.asarray(numbers.cast(pa.float64(), safe=False))
    values = values[~np.isnan(values)]
    is_serial = len(values) and is_in_range(values, EXCEL_SERIAL_RANGE)
    return (EXCEL_PATTERN, convert_excel_serials(numbers)) if is_serial else None


def is_in_range(values: np.ndarray, bounds: tuple[int, int]) -> bool:
    return bool(values.min() >= bounds[0] and values.max() < bounds[1])
