"""The one reader of data files: a list of files to parts of one schema."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import accumulate, batched, groupby
from typing import Literal, get_args

import pyarrow as pa
lazy import pyarrow.parquet as pq

from relflow.errors import DataError
from relflow.io.arrow_types import conform_table, unify_schemas
from relflow.io.file_listing import FORMATS_BY_SUFFIX, DataFile, get_format_suffix
from relflow.io.json_files import iter_json_records
from relflow.io.projection import ColumnProjection, ParseTypes, select_columns
lazy from relflow.io.cell_parsing import make_column, parse_column
lazy from relflow.io.delimited import CellGrid, split_delimited
lazy from relflow.io.text_tables import read_text_tables
lazy from relflow.io.workbooks import split_workbook

ParseType = Literal["number", "time", "boolean", "integer", "label", "list", "text", "auto"]

PARSE_TYPE_NAMES: tuple[str, ...] = get_args(ParseType)
CHUNK_ROWS = 8192
SUFFIXES = tuple(FORMATS_BY_SUFFIX)
# The formats that store no types.
TEXT_FORMATS = ("csv", "xlsx")
# The column in which pandas stores an unnamed index. The same frame in memory has no such column.
PANDAS_INDEX_COLUMN = re.compile(r"__index_level_\d+__")

type Records = list[dict[str, object]]


@dataclass(frozen=True)
class ReadOptions:
    parse_types: ParseTypes = None
    encoding: str = "utf-8-sig"
    sheet: str | None = None
    # The columns that each file must have, and the text formats of the training files.
    projection: ColumnProjection = field(default_factory=ColumnProjection)
    # If all files are Parquet: the rows to read from each, in the order of the files. None reads all.
    row_ranges: list[range] | None = None


def read_files(files: list[DataFile], options: ReadOptions) -> Iterator[pa.Table | Records]:
    """Yield the records of `files` in order, with their partition columns. JSON gives dicts, and the others tables."""
    partition_names = list(dict.fromkeys(name for file in files for name in file.partition_values))
    partition_columns = {name: parse_partition_column(files, name, options.parse_types) for name in partition_names}
    file_indices = {id(file): index for index, file in enumerate(files)}
    for file_format, group in groupby(files, lambda file: file.format):
        parts: Iterable[tuple[DataFile, pa.Table | Records]]
        if file_format == "json":
            parts = read_json_files(group, options.encoding)
        elif file_format in TEXT_FORMATS:
            grids = iter_cell_grids(group, options)
            parts = read_text_tables(grids, options.parse_types, partition_names, options.projection)
        else:
            parts = read_arrow_files(list(group), options, partition_names)
        for file, part in parts:
            values = {name: column[file_indices[id(file)]] for name, column in partition_columns.items()}
            yield add_partition_columns(part, values) if values else part


def parse_partition_column(files: list[DataFile], name: str, parse_types: ParseTypes) -> pa.Array:
    """The value of the partition column `name` for each file."""
    values = pa.array([file.partition_values.get(name) for file in files])
    if not pa.types.is_string(values.type):
        return values
    parse_type = (parse_types or {}).get(name, "auto")
    if parse_type == "auto":
        # "label" keeps the leading zeros of a code such as 007.
        is_boolean = {value.lower() for value in values.drop_null().to_pylist()} <= {"true", "false"}
        parse_type = "boolean" if is_boolean else "label"
    return values if parse_type == "text" else parse_column(make_column(values, name), parse_type)


def add_partition_columns(part: pa.Table | Records, values: dict[str, pa.Scalar]) -> pa.Table | Records:
    """Append a constant column for each of `values`. A column that is stored in the file takes precedence."""
    if isinstance(part, list):
        defaults = {name: value.as_py() for name, value in values.items()}
        return [record | {name: defaults[name] for name in defaults if name not in record} for record in part]
    for name, value in values.items():
        if name not in part.column_names:
            part = part.append_column(name, pa.repeat(value, len(part)))
        elif len(part) and part[name].null_count == len(part) and value.is_valid:
            # Only other files store this column.
            constant = conform_table(pa.table({name: pa.repeat(value, len(part))}), pa.schema([part.field(name)]), name)
            part = part.set_column(part.column_names.index(name), name, constant[name])
    return part


@contextmanager
def translate_read_errors(file: DataFile, encoding: str = "") -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        expected = "UTF-8" if encoding == "utf-8-sig" else encoding
        raise DataError(
            f'{file.path} is not {expected} text. Save it as UTF-8 ("CSV UTF-8" in a spreadsheet), or give its '
            'encoding, as in rf.source(path, encoding="cp1252") or --encoding utf-16.'
        ) from error
    except (FileNotFoundError, PermissionError) as error:
        raise DataError(f"{file.path} cannot be opened ({error}). Check the path and its permissions.") from error
    except (pa.ArrowException, OSError) as error:
        problem = f"is truncated or damaged, or is not in the format {file.format!r}"
        raise DataError(f"{file.path} {problem}. Export it again. ({error})") from error


def read_json_files(files: Iterable[DataFile], encoding: str) -> Iterator[tuple[DataFile, Records]]:
    for file in files:
        with translate_read_errors(file, encoding), file.open_text(encoding) as stream:
            for records in batched(iter_json_records(stream, file.path), CHUNK_ROWS, strict=False):
                yield file, list(records)


def iter_cell_grids(files: Iterable[DataFile], options: ReadOptions) -> Iterator[tuple[DataFile, CellGrid]]:
    """Yield the grids of text files and workbooks. A grid's batches must be consumed before the next grid."""

    def translate_batch_errors[Batch](batches: Iterator[Batch], file: DataFile) -> Iterator[Batch]:
        with translate_read_errors(file, options.encoding):
            yield from batches

    expected_names = list(options.parse_types or ())
    for file in files:
        with translate_read_errors(file, options.encoding):
            if file.format == "xlsx":
                with file.open_binary() as content:
                    grids = split_workbook(content.read(), file.path, options.sheet, expected_names)
                yield from ((file, grid) for grid in grids)
                continue
            with file.open_text(options.encoding) as stream:
                grid = split_delimited(stream, file.path, get_format_suffix(file.path) == ".tsv", expected_names)
                yield file, replace(grid, batches=translate_batch_errors(grid.batches, file))


def open_parquet(content: pa.NativeFile) -> pq.ParquetFile:
    # In nanoseconds, which is the default, Spark's INT96 timestamps after 2262 overflow silently.
    return pq.ParquetFile(content, buffer_size=1 << 20, pre_buffer=False, coerce_int96_timestamp_unit="us")


def open_ipc(content: pa.NativeFile) -> pa.RecordBatchReader:
    """Open Arrow IPC in its file form or its stream form."""
    magic_bytes = content.read(6)
    content.seek(0)
    if magic_bytes != b"ARROW1":
        return pa.ipc.open_stream(content)
    reader = pa.ipc.open_file(content)
    return pa.RecordBatchReader.from_batches(reader.schema, map(reader.get_batch, range(reader.num_record_batches)))


def read_arrow_schema(file: DataFile) -> pa.Schema:
    with translate_read_errors(file), file.open_binary() as content:
        return open_parquet(content).schema_arrow if file.format == "parquet" else open_ipc(content).schema


def count_parquet_rows(file: DataFile) -> int:
    with translate_read_errors(file), file.open_binary() as content:
        return int(open_parquet(content).metadata.num_rows)


def iter_parquet_batches(file: pq.ParquetFile, columns: list[str], rows: range | None) -> Iterator[pa.RecordBatch]:
    """Yield `rows`, or all rows. Only the row groups that hold them are read."""
    if rows is None:
        yield from file.iter_batches(CHUNK_ROWS, columns=columns)
        return
    offsets = list(accumulate((file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)), initial=0))
    groups = [i for i in range(file.num_row_groups) if max(offsets[i], rows.start) < min(offsets[i + 1], rows.stop)]
    if not groups:
        return
    start = offsets[groups[0]]
    for batch in file.iter_batches(CHUNK_ROWS, groups, columns):
        if start + len(batch) > rows.start:
            yield batch[max(rows.start - start, 0) : rows.stop - start]
        start += len(batch)
        if start >= rows.stop:
            return


def read_arrow_files(
    files: list[DataFile], options: ReadOptions, partition_names: list[str]
) -> Iterator[tuple[DataFile, pa.Table]]:
    """Yield the batches of Parquet or IPC files, in the union of their schemas."""
    schemas = list(map(read_arrow_schema, files))
    all_names = list(dict.fromkeys(name for schema in schemas for name in schema.names))
    options.projection.check_file_columns(
        {file.path: [*schema.names, *file.partition_values] for file, schema in zip(files, schemas, strict=True)}
    )
    selected_names = select_columns(options.parse_types, all_names + partition_names, schemas[0].metadata)
    names = set(selected_names or (name for name in all_names if not PANDAS_INDEX_COLUMN.fullmatch(name)))
    schemas = [pa.schema([each for each in schema if each.name in names], schema.metadata) for schema in schemas]
    unified_schema = unify_schemas([(file.path, schema) for file, schema in zip(files, schemas, strict=True)])
    is_empty = True
    row_ranges: Sequence[range | None] = [None] * len(files)
    if options.row_ranges:
        row_ranges = options.row_ranges
    for file, schema, rows in zip(files, schemas, row_ranges, strict=True):
        with translate_read_errors(file), file.open_binary() as content:
            if file.format == "parquet":
                batches = iter_parquet_batches(open_parquet(content), list(dict.fromkeys(schema.names)), rows)
            else:
                batches = open_ipc(content)
            for batch in batches:
                # The Parquet reader takes a dot in a name for a path, and then returns more columns than requested.
                table = pa.Table.from_batches([batch])
                table = table.select([index for index, name in enumerate(table.column_names) if name in names])
                is_empty = False
                yield file, conform_table(table, unified_schema, file.path)
    if is_empty:
        yield files[0], unified_schema.empty_table()
