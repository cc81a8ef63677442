"""Writing tables to Parquet, CSV, TSV, JSON and xlsx files."""

import datetime as dt
import io
import math
import os
import tempfile
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pydantic_core
lazy import polars as pl
lazy import pyarrow.compute as pc
lazy import pyarrow.parquet as pq
lazy import xlsxwriter

from relflow.errors import DataError, LimitError
from relflow.io.arrow_types import conform_table, convert_nested, decode_dictionaries, to_standard_layout
from relflow.io.atomic import write_atomically

BATCH_ROWS = 8192  # Rows converted to Python objects at a time.
XLSX_MAX_ROWS, XLSX_MAX_COLUMNS, XLSX_MAX_CHARACTERS = 1_048_575, 16_384, 32_767
FRACTION_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}

type FilePath = str | os.PathLike[str]

encode_json = partial(pydantic_core.to_json, inf_nan_mode="null", bytes_mode="base64")


def write_tables(tables: Iterable[pa.Table], path: FilePath, *, inputs: Iterable[FilePath] = ()) -> Path:
    """Stream one or more tables with the same columns to `path`, atomically, and never over one of `inputs`."""
    target = check_output(path, inputs)
    with write_atomically(target) as temporary_path:
        remaining = iter(tables)
        first_table = next(remaining)
        schema = first_table.schema
        later_tables = (align_columns(table, schema.names) for table in remaining)
        WRITERS[target.suffix.lower()](schema, chain([first_table], later_tables), temporary_path)
    return target


def align_columns(table: pa.Table, column_names: list[str]) -> pa.Table:
    """`table` with its columns in the order of `column_names`. Parts of a JSON source may differ in both."""
    if mismatched := set(table.column_names) ^ set(column_names):
        name = min(mismatched)
        raise DataError(f"Only part of the data has the column {name!r}. Name the columns to keep.", field=name)
    return table if table.column_names == column_names else table.select(column_names)


def check_output(path: FilePath, inputs: Iterable[FilePath] = (), suffixes: Collection[str] | None = ()) -> Path:
    """Raise unless `path` is writable and outside `inputs`.

    `suffixes` lists the allowed suffixes. The default is those of table formats, and None allows all others.
    """
    target = Path(path)
    real_path = target.resolve()
    ancestors = [each for each in (real_path, *real_path.parents, target.parent.resolve()) if each.exists()]
    for source in map(Path, inputs):
        if source.exists() and any(ancestor.samefile(source) for ancestor in ancestors):
            relation = "is inside the input directory" if source.is_dir() else "would overwrite the input"
            raise DataError(f"{target} {relation} {source}. Choose another output path.")
    if suffixes is None:
        if target.is_dir() or target.suffix.lower() in WRITERS:
            raise DataError(f"{target} names a directory or a data file. Choose a name such as model.rf.")
    elif target.is_dir() or target.suffix.lower() not in (suffixes or WRITERS):
        raise DataError(f"{target} has no supported output suffix. Use one of: {', '.join(suffixes or WRITERS)}.")
    directory = next(parent for parent in real_path.parents if parent.exists())
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise DataError(f"Cannot write {target}: {directory} is not a writable directory. Choose another output path.")
    return target


def check_row_limit(path: FilePath, row_count: int | None) -> None:
    """Raise if the format of `path` cannot hold `row_count` rows. None means that the count is unknown."""
    if Path(path).suffix.lower() == ".xlsx":
        check_xlsx_size(row_count or 0, 0)


def check_xlsx_size(row_count: int, column_count: int) -> None:
    if row_count > XLSX_MAX_ROWS or column_count > XLSX_MAX_COLUMNS:
        limit = f"{XLSX_MAX_ROWS:,} rows and {XLSX_MAX_COLUMNS:,} columns"
        raise LimitError(f"An xlsx sheet holds at most {limit}. Write Parquet or CSV instead.")


def iter_batches(tables: Iterable[pa.Table]) -> Iterator[pa.RecordBatch]:
    return (batch for table in tables for batch in table.to_batches(BATCH_ROWS))


def to_python_values(array: pa.Array, column_name: str) -> list[object]:
    """The values of `array` as objects that `encode_json` accepts, with no loss of precision."""

    def needs_conversion(dtype: pa.DataType) -> bool:
        return pa.types.is_duration(dtype) or getattr(dtype, "unit", None) == "ns" or pa.types.is_interval(dtype)

    try:
        values: list[object] = convert_nested(to_standard_layout(array), needs_conversion, convert_temporal).to_pylist()
    except (OverflowError, ValueError, pa.ArrowException) as error:
        message = f"Column {column_name!r} has a value that only Parquet can hold ({error}). Write Parquet instead."
        raise DataError(message, field=column_name) from error
    return values


def convert_temporal(array: pa.Array) -> pa.Array:
    """Durations as ISO 8601 text. Times in nanoseconds as microseconds if that is exact, and otherwise as text."""
    dtype = array.type
    if pa.types.is_interval(dtype):
        texts = [value and f"P{value.months}M{value.days}DT{value.nanoseconds / 1e9}S" for value in array.to_pylist()]
        return pa.array(texts, pa.string())
    if pa.types.is_duration(dtype):
        counts = array.cast(pa.int64()).to_pylist()
        digit_count = FRACTION_DIGITS[dtype.unit]
        return pa.array([None if count is None else format_duration(count, digit_count) for count in counts], "string")
    is_timestamp = pa.types.is_timestamp(dtype)
    try:
        return array.cast(pa.timestamp("us", dtype.tz) if is_timestamp else pa.time64("us"))
    except pa.ArrowInvalid:
        if not is_timestamp:
            return array.cast(pa.string())
        return pc.strftime(array, "%Y-%m-%dT%H:%M:%S%Ez" if dtype.tz else "%Y-%m-%dT%H:%M:%S")


def format_duration(count: int, digit_count: int) -> str:
    """ISO 8601 for `count` units of 10 ** -digit_count seconds. Pydantic would write 365 days as a calendar year."""
    total_seconds, fraction = divmod(abs(count), 10**digit_count)
    days, seconds = divmod(total_seconds, 86_400)
    seconds_text = f"{seconds}.{fraction:0{digit_count}}".rstrip("0").rstrip(".")
    return f"{'-' if count < 0 else ''}P{days}DT{seconds_text}S"


def format_cell(value: object) -> str | None:
    """The text of a cell. Lists and structs become JSON."""
    if value is None or isinstance(value, str):
        return value
    return encode_json(value).decode().removeprefix('"').removesuffix('"')


def write_parquet(schema: pa.Schema, tables: Iterable[pa.Table], path: Path) -> None:
    with path.open("wb") as file:
        try:
            writer = pq.ParquetWriter(file, schema)
        except pa.ArrowNotImplementedError as error:
            raise DataError(f"Parquet cannot hold one of the columns ({error}). Write JSON Lines instead.") from error
        with writer:
            for table in tables:
                check_parquet_types(table.schema, schema)
                writer.write_table(conform_table(table, schema, "a later part of the data"))


def check_parquet_types(later_schema: pa.Schema, file_schema: pa.Schema) -> None:
    """Raise if casting `later_schema` to `file_schema` could alter values or drop struct members."""
    for later, first in zip(later_schema, file_schema, strict=True):
        if later.type == first.type:
            continue
        try:
            schemas = [pa.schema({"": field.type}) for field in (first, later)]
            fits = pa.unify_schemas(schemas, promote_options="permissive") == schemas[0]
        except pa.ArrowException:
            fits = False
        # The cast itself checks that each value of a scalar column survives.
        is_numeric = all(pa.types.is_integer(each.type) or pa.types.is_floating(each.type) for each in (first, later))
        is_text = all(each.type in (pa.string(), pa.large_string()) for each in (first, later))
        if not (fits or is_numeric or is_text):
            problem = f"Column {first.name!r} has type {first.type} and later {later.type}, but Parquet takes one type"
            raise DataError(f"{problem}. Give it one type, or write CSV or JSON Lines.", field=first.name)


def iter_rows(tables: Iterable[pa.Table]) -> Iterator[tuple[object, ...]]:
    for batch in iter_batches(tables):
        yield from zip(*map(to_python_values, batch.columns, batch.schema.names, strict=True), strict=True)


def write_json(schema: pa.Schema, tables: Iterable[pa.Table], path: Path, *, is_json_lines: bool) -> None:
    column_names = schema.names
    records = (encode_json(dict(zip(column_names, row, strict=True))) for row in iter_rows(tables))
    with path.open("wb") as file:
        if is_json_lines:
            file.writelines(record + b"\n" for record in records)
        else:
            file.write(b"[")
            file.writelines((b",\n" if index else b"\n") + record for index, record in enumerate(records))
            file.write(b"\n]\n")


def escape_formulas(cells: pl.Series) -> pl.Series:
    """Prefix an apostrophe to text that a spreadsheet would run as a formula. A signed number needs none."""
    is_formula = cells.str.contains(r"^(\s*[-=+@]|[\t\r])") & ~cells.str.contains(r"^[-+][0-9]+(\.[0-9]+)?$")
    return ("'" + cells).zip_with(is_formula.fill_null(False), cells)


def to_delimited_column(array: pa.Array, column_name: str) -> pl.Series:
    array = decode_dictionaries(to_standard_layout(array))
    if pa.types.is_floating(array.type):
        numbers = pl.Series(array)
        return numbers.set(~numbers.is_finite(), None)
    if pa.types.is_integer(array.type) or pa.types.is_boolean(array.type):
        return pl.Series(array)
    return escape_formulas(pl.Series(list(map(format_cell, to_python_values(array, column_name))), dtype=pl.String))


def write_delimited(schema: pa.Schema, tables: Iterable[pa.Table], path: Path, *, separator: str) -> None:
    header = [escape_formulas(pl.Series([name])) for name in schema.names]
    batches = (map(to_delimited_column, batch.columns, schema.names, strict=True) for batch in iter_batches(tables))
    with path.open("w", encoding="utf-8", newline="") as file:
        for columns in chain([header], batches):
            frame = pl.DataFrame({str(index): column for index, column in enumerate(columns)})
            file.write(frame.write_csv(include_header=False, separator=separator))


def write_xlsx(schema: pa.Schema, tables: Iterable[pa.Table], path: Path) -> None:
    check_xlsx_size(0, len(schema))
    # The archive is built in memory: after a failed write, XlsxWriter's ZipFile fails again in its finalizer.
    archive = io.BytesIO()
    with tempfile.TemporaryDirectory() as spool_directory:
        workbook = xlsxwriter.Workbook(archive, {"constant_memory": True, "tmpdir": spool_directory, "use_zip64": True})
        sheet = workbook.add_worksheet()
        date_formats: dict[type, object] = {
            dt.date: workbook.add_format({"num_format": "yyyy-mm-dd"}),
            dt.datetime: workbook.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"}),
        }
        sheet.set_column(0, len(schema) - 1, 19)  # A narrower column shows a time as ####.
        for row_index, row in enumerate(chain([schema.names], iter_rows(tables))):
            check_xlsx_size(row_index, 0)
            for column_index, value in enumerate(row):
                if write_xlsx_cell(sheet, row_index, column_index, value, date_formats) > XLSX_MAX_CHARACTERS:
                    raise LimitError(
                        f"Row {row_index - 1} of {schema.names[column_index]!r} is longer than the "
                        f"{XLSX_MAX_CHARACTERS:,} characters of an xlsx cell. Write Parquet or CSV instead."
                    )
        try:
            workbook.close()
        except xlsxwriter.exceptions.FileCreateError as error:
            os_error = error.args[0]
            traceback.clear_frames(os_error.__traceback__)  # Finalizes the ZipFile while `archive` is open.
            raise os_error from None
    path.write_bytes(archive.getbuffer())


def write_xlsx_cell(
    sheet: xlsxwriter.worksheet.Worksheet, row: int, column: int, value: object, date_formats: Mapping[type, object]
) -> int:
    """Write `value` in its own type, or as text if a spreadsheet would alter it. Return the length of that text."""
    if isinstance(value, bool):
        sheet.write_boolean(row, column, value)
    elif isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**15):
        if math.isfinite(value):
            sheet.write_number(row, column, value)
    elif isinstance(value, dt.date) and value.year > 1900 and getattr(value, "tzinfo", None) is None:
        date_format = date_formats[dt.datetime if isinstance(value, dt.datetime) else dt.date]
        sheet.write_datetime(row, column, value, date_format)
    elif text := format_cell(value):
        if text.startswith("<r>") and text.endswith("</r>"):
            # XlsxWriter copies such a string into the sheet as markup, but escapes the fragments of a rich string.
            sheet.write_rich_string(row, column, text[0], text[1], text[2:])
        else:
            sheet.write_string(row, column, text)
        return len(text)
    return 0


WRITERS: dict[str, Callable[[pa.Schema, Iterable[pa.Table], Path], None]] = {
    ".parquet": write_parquet,
    ".csv": partial(write_delimited, separator=","),
    ".tsv": partial(write_delimited, separator="\t"),
    ".jsonl": partial(write_json, is_json_lines=True),
    ".ndjson": partial(write_json, is_json_lines=True),
    ".json": partial(write_json, is_json_lines=False),
    ".xlsx": write_xlsx,
}
