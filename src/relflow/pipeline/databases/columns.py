"""Reading a table's source into a Polars frame with normalized column types."""

from collections.abc import Collection, Mapping

import polars as pl
import pyarrow as pa

from relflow.errors import DataError
from relflow.io.cell_parsing import Column, infer_text_column, parse_column, trim_cells
from relflow.io.readers import ParseType
from relflow.io.sources import as_table
from relflow.pipeline.databases.sources import SqlTable
from relflow.pipeline.featurization.table_specs import format_labels
from relflow.tables.timestamps import MISSING_TIME, Timestamps

# A day, month and year in any order, such as 2024-03-01, 3/1/24, 1 March 2024 or Mar 1, 2024.
DATE_PREFIX = r"^(\pL+,? )?(\d{1,4}[-/. ](\d\d?|\pL{3,9})[-/. ]\d{1,4}|\pL{3,9}\.? \d\d?,? \d{4})"
# A year, a month (2024-03 or 202403) or a quarter (2024-Q1).
PERIOD = r"^(?<year>(?:1[89]|2[01])\d\d)(?:\.0|-?(?<month>0[1-9]|1[0-2])(?:\.0)?|[- ]?Q(?<quarter>[1-4]))?$"
DTYPES: dict[str, pl.DataType] = {
    "integer": pl.Int64(),
    "number": pl.Float64(),
    "boolean": pl.Boolean(),
    "time": pl.Datetime("us"),
    "text": pl.String(),
}


def read_frame(source: object, parse_types: Mapping[str, ParseType], ignore: Collection[str] = ()) -> pl.DataFrame:
    """Read a source whole. `parse_types` applies to text files. A Polars frame shares its buffers with the result."""
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        frame = source.collect() if isinstance(source, pl.LazyFrame) else source
    else:
        table = source.read() if isinstance(source, SqlTable) else as_table(source, parse_types or None, ignore)
        frame = pl.DataFrame(pa.table(table))
    for name in frame.columns:
        if name not in ignore and (name == "*" or (name.startswith("^") and name.endswith("$"))):
            raise DataError(f"Polars reads the column name {name!r} as a pattern. Rename the column.")
    return frame.with_columns(
        normalize_column(frame[name])
        for name, dtype in frame.schema.items()
        if name not in ignore and isinstance(dtype, pl.Categorical | pl.Enum | pl.Decimal | pl.Int128 | pl.UInt128)
    )


def normalize_column(values: pl.Series) -> pl.Series:
    if isinstance(values.dtype, pl.Categorical | pl.Enum):
        return values.cast(pl.String)
    if isinstance(values.dtype, pl.Decimal) and values.dtype.scale:
        return values.cast(pl.Float64)
    integers = values.cast(pl.Int64, strict=False)
    return integers if integers.null_count() == values.null_count() else values.cast(pl.String)


def is_timestamp(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.Datetime | pl.Date)


def get_column_type(values: pl.Series) -> ParseType:
    """Return the type to save for a column: "auto" if it is nested, or untyped and all null."""
    dtype = values.dtype
    if dtype.is_numeric():
        return "integer" if dtype.is_integer() else "number"
    if is_timestamp(dtype):
        return "time"
    if dtype == pl.Boolean:
        return "boolean"
    return "text" if dtype == pl.String and values.count() else "auto"


def parse_text_times(values: pl.Series) -> pl.Series:
    """Parse a text column of dates or times as a CSV file's column is parsed. Return any other unchanged."""
    if values.dtype != pl.String:
        return values
    sample = trim_cells(values.drop_nulls().head(100)).drop_nulls()
    if 2 * sample.str.contains(DATE_PREFIX).sum() <= len(sample):
        return values
    parsed = pl.Series(values.name, infer_text_column(values.to_arrow(), values.name))
    return parsed if is_timestamp(parsed.dtype) else values


def parse_time_column(values: pl.Series, pattern: str | None = None) -> pl.Series:
    """Parse text to timestamps. Timestamps and integers are returned unchanged."""
    if is_timestamp(values.dtype) or values.dtype.is_integer():
        return values
    if not values.count():
        return values.cast(pl.Datetime("us"))
    if values.dtype.is_float() and ((numbers := values.fill_nan(None)) % 1 == 0).all():
        return numbers.cast(pl.Int64)  # pandas stores an integer column with nulls as floats.
    if values.dtype != pl.String:
        message = f"Column {values.name!r} has type {values.dtype}, but a time must be a timestamp, date or integer."
        raise DataError(message, field=values.name)
    if not pattern and is_period(values):
        return convert_periods(values)
    if not pattern:
        return pl.Series(values.name, parse_column(Column(values.name, trim_cells(values)), "time"))
    try:
        return trim_cells(values).str.to_datetime(pattern, time_unit="us")
    except pl.exceptions.PolarsError as error:
        raise DataError(f"Column {values.name!r} does not match {pattern!r}: {error}", field=values.name) from error


def format_periods(values: pl.Series) -> pl.Series:
    return trim_cells((values.fill_nan(None) if values.dtype.is_float() else values).cast(pl.String))


def is_period(values: pl.Series) -> bool:
    """Return whether a column has values, and all are years, months or quarters."""
    if not (values.dtype.is_numeric() or values.dtype == pl.String):
        return False
    if not format_periods(values.head(20)).str.contains(PERIOD).all():
        return False
    text = format_periods(values.unique()).drop_nulls()
    return len(text) > 0 and text.str.contains(PERIOD).all()


def convert_periods(values: pl.Series, to_start: bool = False) -> pl.Series:
    """Convert periods to their last date, since a row may describe the whole period, or to their first date."""
    parts = format_periods(values).str.extract_groups(PERIOD).struct.unnest().cast(pl.Int32)
    month = pl.coalesce("month", 3 * pl.col("quarter") - (2 if to_start else 0), 1 if to_start else 12)
    start = pl.date("year", month, 1)
    return parts.select((start if to_start else start.dt.month_end()).alias(values.name)).to_series()


def is_compact_date(values: pl.Series) -> bool:
    """Return whether a numeric column has only the eight digits of dates such as 20240131."""
    return bool(values.cast(pl.Float64).is_between(10000101, 99991231).all())


def convert_numeric_times(values: pl.Series) -> pl.Series:
    """Convert yyyy, yyyymm or yyyymmdd integers, or Unix times in the unit that their magnitude implies."""
    if is_period(values):
        return convert_periods(values)
    if values.count() and is_compact_date(values):
        return parse_time_column(values.cast(pl.Int64).cast(pl.String), "%Y%m%d")
    times = Timestamps.from_column(values.to_arrow(), f"Column {values.name!r}")
    if times.is_steps:
        message = f"Column {values.name!r} holds neither Unix times nor yyyy, yyyymm or yyyymmdd dates."
        raise DataError(message, field=values.name)
    return pl.Series(values.name, times.values).replace(MISSING_TIME, None).cast(pl.Datetime("us"))


def match_key_type(values: pl.Series, keys: pl.Series) -> pl.Series:
    """Give a foreign key the type of its primary key where one is text and the other numbers.

    That happens in text files whenever only one of the two columns contains a value such as `C17`, or `17.0`, which
    pandas writes for an integer column with nulls.
    """
    if values.dtype == pl.Object:  # Such as uuid.UUID.
        values = pl.Series(values.name, [None if value is None else str(value) for value in values], pl.String)
    if values.dtype.is_numeric() and keys.dtype == pl.String:
        return format_labels(values)
    if values.dtype == pl.String and keys.dtype.is_numeric():
        text = values.str.strip_chars().str.strip_suffix(".0")
        numbers = text.cast(pl.Float64 if keys.dtype.is_float() else pl.Int64, strict=False)
        return numbers if numbers.count() or not values.count() else values
    return values


def parse_float_keys(values: pl.Series) -> pl.Series:
    """Convert a text key to integers if every value is written like `17.0`."""
    parts = (values.head(20), values)
    if values.dtype == pl.String and all(part.str.contains(r"^-?(0|[1-9]\d{0,14})\.0$").all() for part in parts):
        return values.str.strip_suffix(".0").cast(pl.Int64) if values.count() else values
    return values


def conform_column(values: pl.Series, expected: ParseType) -> pl.Series:
    """Check a column against the type that it had in training, and convert it where no information is lost."""
    actual = get_column_type(values)
    if expected in ("auto", actual) or {actual, expected} == {"integer", "number"}:
        return values
    if not values.count():
        return values.cast(DTYPES[expected])
    if (actual, expected) == ("text", "time"):
        return parse_time_column(values)
    if (actual, expected) == ("boolean", "integer"):
        return values.cast(pl.Int64)
    if (actual, expected) == ("integer", "boolean") and values.is_between(0, 1).all():
        return values.cast(pl.Boolean)  # SQLite has no boolean type.
    raise DataError(
        f"Column {values.name!r} has type {values.dtype}, but its type in training was {expected}. "
        "Convert the column, or fit again.",
        field=values.name,
    )
