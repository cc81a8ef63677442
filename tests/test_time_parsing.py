"""The vectorised time parser agrees with the standard library on every value."""

from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest

from relflow.time_parsing import MIN_VECTORISED_COUNT, MISSING_TIME, parse_time, parse_times

ISO_VALUES = ["2024-02-29", " 2024-03-01 09:30 ", "2024-03-01T09:30:00.123456789", "2024-03-01T09:30:00.1234567Z"]
ISO_VALUES += ["1969-12-31T23:59:59.5-03", "2024-03-01 09:30:00+0530", "2024-03-01 09:30:00 UTC", "20240301"]
ISO_VALUES += ["9999-12-31", "0000-01-01", "now", "", " ", None]


def parse_with_loop(values, pattern):
    """(microseconds, UTC offset, is zoned, is invalid) for each value."""
    for value in values:
        try:
            time = parse_time(value or "", pattern)
        except ValueError:
            yield MISSING_TIME, 0, False, bool(value and value.strip())
        else:
            elapsed = time.replace(tzinfo=time.tzinfo or UTC) - datetime(1970, 1, 1, tzinfo=UTC)
            offset = (time.utcoffset() or timedelta()).total_seconds()
            yield elapsed // timedelta(microseconds=1), offset, time.tzinfo is not None, False


@pytest.mark.parametrize("repeat_count", [1, MIN_VECTORISED_COUNT])
@pytest.mark.parametrize(
    ("pattern", "values"),
    [
        (None, ISO_VALUES),
        (None, [*ISO_VALUES, "2024-02-30"]),
        ("%d/%m/%Y", ["01/02/2024", "1/2/2024", "30/02/2024", "01/02/24", "1/13/2024", *ISO_VALUES]),
        ("%m/%d/%y %I:%M %p", ["1/2/69 12:05 am", "01/02/68 1:05 PM", "1/2/70  12:5 pm", "1/2/24 13:05 PM"]),
        ("%d %B %Y %H:%M:%S.%f", ["1 march 2024 1:02:03.5", "1 Mar 2024 1:02:03.5", "1 May 2024 01:02:03.1234567"]),
        ("%b %d, %Y", ["Mar 1, 2024", "MAR 01, 2024", "Mrz 1, 2024"]),
        ("%Y-%d-%m", ["2024-01-02", "2024-02-13"]),
        ("%Y%m%d%H", ["2024030109", "2024030125"]),
        ("%m/%Y", ["03/2024", "13/2024"]),
        ("%d.%m.%Y %H:%M%z", ["01.02.2024 10:00+0530", "01.02.2024 10:00"]),
    ],
)
def test_parse_times_equals_a_plain_loop(pattern, values, repeat_count):
    parsed = parse_times(pa.chunked_array([values] * repeat_count, pa.string()), pattern)
    actual = zip(parsed.microseconds, parsed.utc_offsets, parsed.is_zoned, parsed.is_invalid, strict=True)
    assert list(actual) == list(parse_with_loop(values, pattern)) * repeat_count


def test_offsets_fractions_and_first_invalid_index():
    parsed = parse_times(pa.array(["1970-01-01T05:30:01.0000019+05:30", "", "1970-01-01 00:00:02 UTC", "now"]))
    assert parsed.microseconds.tolist() == [1_000_001, MISSING_TIME, 2_000_000, MISSING_TIME]
    assert parsed.utc_offsets.tolist() == [19_800, 0, 0, 0]
    assert parsed.first_invalid_index == 3
