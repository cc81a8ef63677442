"""The Arrow types in which rows are gathered."""

import pyarrow as pa

from relflow.io.arrow_types import combine_chunks, convert_nested, widen_offsets


def widen_column(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array from which a `take` may exceed 2 GiB."""
    return combine_chunks(column if pa.types.is_dictionary(column.type) else widen_offsets(column))


def truncate_nanoseconds(column: pa.Array) -> pa.Array:
    """Nanoseconds as microseconds, because pandas converts nanoseconds inside a list to plain integers."""

    def cast_to_microseconds(times: pa.Array) -> pa.Array:
        dtype = pa.timestamp("us", times.type.tz) if pa.types.is_timestamp(times.type) else pa.duration("us")
        return times.cast(dtype, safe=False)

    return convert_nested(
        column,
        lambda dtype: isinstance(dtype, pa.TimestampType | pa.DurationType) and dtype.unit == "ns",
        cast_to_microseconds,
    )
