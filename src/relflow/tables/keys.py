"""Comparing join keys by value, whatever their data types."""

from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa

from relflow.errors import DataError
from relflow.time_parsing import MISSING_TIME, parse_times

# Polars has no decimal of over 38 digits. Such keys are held as canonical text, in a struct that marks them as numbers.
WIDE_DECIMAL = pl.Struct({"decimal": pl.String})
MAX_DECIMAL_DIGITS = 38
NANOSECONDS = {unit: pl.Series([count], dtype=pl.Int128) for unit, count in (("ms", 10**6), ("us", 10**3), ("ns", 1))}


def to_key_series(column: pa.Array | pa.ChunkedArray, name: str = "") -> pl.Series:
    """An Arrow column as normalized keys, including the types that Polars cannot import."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if isinstance(column.type, pa.BaseExtensionType):
        column = column.cast(column.type.storage_type)
    if pa.types.is_timestamp(column.type) and column.type.tz:
        column = column.cast(pa.timestamp(column.type.unit, "UTC"))
    if pa.types.is_decimal(column.type):
        if column.type.precision > MAX_DECIMAL_DIGITS or column.type.scale < 0:
            text = _format_numbers(pl.Series(column.cast(pa.large_string())))
            return pl.select(pl.when(text.is_not_null()).then(pl.struct(decimal=text)).alias(name)).to_series()
        column = column.cast(pa.decimal128(column.type.precision, column.type.scale))
    return normalize_keys(pl.Series(column).alias(name))


def normalize_keys(keys: pl.Series) -> pl.Series:
    """Give equal keys one representation: plain strings in Unicode form NFC with ordinary spaces, and null for NaN."""
    if isinstance(keys.dtype, pl.Extension):
        keys = keys.ext.storage()
    if isinstance(keys.dtype, pl.Categorical | pl.Enum):
        keys = keys.cast(pl.String)
    if keys.dtype == pl.String and (keys.str.len_bytes() != keys.str.len_chars()).any():
        return keys.str.normalize("NFC").str.replace_all("[\u00a0\u202f]", " ")
    return keys.fill_nan(None) if keys.dtype.is_float() else keys


def align_keys(left: pl.Series, right: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Cast two key columns to one type in which they compare exactly by value.

    A key that cannot equal any key of the other type, such as 1.5 against integers, becomes null.
    Raises `DataError` if the types can never match.
    """
    left, right = normalize_keys(left), normalize_keys(right)
    dtypes = (left.dtype, right.dtype)
    if left.dtype == right.dtype:
        return left, right
    if right.null_count() == len(right):
        return left, left.clear(len(right)).alias(right.name)
    if left.null_count() == len(left):
        return right.clear(len(left)).alias(left.name), right
    if all(dtype.is_numeric() or dtype == WIDE_DECIMAL for dtype in dtypes):
        return _align_numbers(left, right)
    if pl.String in dtypes and any(dtype.is_decimal() for dtype in dtypes):
        # `as_table` gives decimals of over 38 digits as text.
        text = left if left.dtype == pl.String else right
        if text.str.contains(r"^-?(0|[1-9][0-9]*)(\.[0-9]+)?(E[-+]?[0-9]{1,2})?$").all():
            return _format_numbers(left), _format_numbers(right)
    if pl.Binary in dtypes and pl.String in dtypes:
        return _decode_uuids(left), _decode_uuids(right)
    if all(isinstance(dtype, pl.Date | pl.Datetime | pl.String) for dtype in dtypes):
        (left_times, left_zoned), (right_times, right_zoned) = _to_nanoseconds(left), _to_nanoseconds(right)
        if left_zoned is not None and left_zoned == right_zoned:
            return left_times, right_times
    raise DataError(
        f"The keys {left.name!r} ({left.dtype}) and {right.name!r} ({right.dtype}) never match. "
        "Convert one to the type of the other.",
        field=right.name,
    )


def find_key_rows(values: pl.Series, keys: pl.Series) -> np.ndarray:
    """The index in the unique `keys` of each of `values`, or -1 where it is null or absent."""
    values, keys = align_keys(values, keys)
    rows = keys.to_frame("key").with_row_index("row")
    matches = values.to_frame("key").join(rows, on="key", how="left", maintain_order="left")
    if len(matches) > len(values):
        raise DataError(f"The keys {keys.name!r} are not unique. Remove the duplicates.", field=keys.name)
    return matches["row"].cast(pl.Int64).fill_null(-1).to_numpy()


def _align_numbers(left: pl.Series, right: pl.Series) -> tuple[pl.Series, pl.Series]:
    dtypes = (left.dtype, right.dtype)
    if all(dtype.is_float() for dtype in dtypes):
        return left.cast(pl.Float64), right.cast(pl.Float64)
    for keys in (left, right):
        # pandas converts integers to floats when one is missing, which rounds large ids.
        exact_limit = 2 ** (53 if keys.dtype == pl.Float64 else 24)
        if keys.dtype.is_float() and (is_rounded := keys.is_finite() & (keys.abs() > exact_limit)).any():
            row = int(is_rounded.arg_true()[0])
            raise DataError(
                f"The key {keys.name!r} is {keys[row]!r} in row {row}, which {keys.dtype} cannot hold exactly. "
                "Read the column as integers (in pandas, with the dtype 'Int64').",
                field=keys.name,
                row=row,
            )
    if WIDE_DECIMAL not in dtypes and any(dtype.is_integer() or getattr(dtype, "scale", 1) == 0 for dtype in dtypes):
        is_narrow = all(dtype.is_integer() and dtype not in (pl.UInt64, pl.Int128, pl.UInt128) for dtype in dtypes)
        common_type = pl.Int64() if is_narrow else pl.Int128()
        return _to_integers(left, common_type), _to_integers(right, common_type)
    return _format_numbers(left), _format_numbers(right)


def _to_integers(keys: pl.Series, dtype: pl.DataType) -> pl.Series:
    if not keys.dtype.is_integer():
        keys = keys.set((keys != keys.floor()).fill_null(False), None)
    return keys.cast(dtype, strict=False)


def _format_numbers(keys: pl.Series) -> pl.Series:
    """Numbers as text with no exponent and no trailing fractional zeros, so that equal values are equal strings."""
    if keys.dtype == WIDE_DECIMAL:
        return keys.struct.field("decimal").alias(keys.name)
    text = keys.cast(pl.String)
    expanded = {value: format(Decimal(value), "f") for value in text.filter(text.str.contains("[eE]")).unique()}
    text = text.replace(expanded) if expanded else text
    return text.str.replace(r"(\.[0-9]*[1-9])0+$|\.0*$", "$1").str.replace("^-0$", "0")


def _decode_uuids(keys: pl.Series) -> pl.Series:
    """UUIDs in text as their 16 bytes, and any other text as its UTF-8 bytes."""
    if keys.dtype == pl.Binary:
        return keys
    digits = keys.str.replace_all("[-{}]", "")
    is_uuid = digits.str.contains("^[0-9a-fA-F]{32}$").fill_null(False)
    return digits.str.decode("hex", strict=False).zip_with(is_uuid, keys.cast(pl.Binary))


def _to_nanoseconds(keys: pl.Series) -> tuple[pl.Series, bool | None]:
    """Times as 128-bit nanoseconds, and whether they are zoned. That is None for text that is not times of one kind."""
    if keys.dtype == pl.String:
        parsed = parse_times(keys.to_arrow())
        zoned_flags = set(np.unique(parsed.is_zoned[parsed.microseconds != MISSING_TIME]).tolist())
        microseconds = pl.Series(keys.name, parsed.microseconds).replace(MISSING_TIME, None)
        return microseconds.cast(pl.Int128) * NANOSECONDS["us"], zoned_flags.pop() if len(zoned_flags) == 1 else None
    dtype = keys.dtype if isinstance(keys.dtype, pl.Datetime) else pl.Datetime("us")
    return keys.cast(dtype).to_physical().cast(pl.Int128) * NANOSECONDS[dtype.time_unit], dtype.time_zone is not None
