"""Any source as bounded parts, and any part as Arrow."""

import os
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
lazy import polars as pl

from relflow.errors import DataError, SchemaError, suggest_name
from relflow.io import python_to_arrow
from relflow.io.arrow_types import combine_chunks, conform_table, convert_columns, to_polars_compatible, unify_schemas
from relflow.io.projection import AllColumns, ColumnProjection, ParseTypes, is_roles_column, select_columns
from relflow.io.readers import CHUNK_ROWS, PARSE_TYPE_NAMES
from relflow.io.streams import CallableStream, DatasetStream, FileStream, Stream, source

# Records in memory: an Arrow table, a pandas frame or a list of dicts. pandas is optional, so this is not a union.
Part = Any
# Anything that `Model.fit` takes. Most libraries' classes are recognized by their attributes.
type Source = Any


def get_library_names(data: object) -> set[str]:
    """The top-level packages that define the classes of `data`. This identifies a frame without importing them."""
    return {base.__module__.partition(".")[0] for base in type(data).__mro__}


def is_location(data: object) -> bool:
    """Whether `data` is a path, or a list or tuple of paths."""
    return isinstance(data[0] if isinstance(data, list | tuple) and data else data, str | os.PathLike)


def open_source(data: Source, parse_types: ParseTypes = None) -> Stream | Part:
    """A stream, or all of `data` if it is in memory. `parse_types` names the columns that will be read."""
    if is_location(data):
        return source(data)
    if isinstance(data, list | tuple):
        if not (data and hasattr(data[0], "__arrow_c_stream__")):
            return data
        if isinstance(data, tuple):
            raise DataError("This is a tuple of tables, as `split` returns. Pass one, or a list to read them all.")
        return CallableStream(data.__iter__)
    if isinstance(data, Mapping):
        return [data]
    if isinstance(data, pa.Table | Stream):
        return data
    libraries = get_library_names(data)
    if "pandas" in libraries and hasattr(data, "columns"):
        index_names = [name for name in data.index.names if name is not None and name not in data.columns]
        return (data.reset_index(index_names) if index_names else data).rename(columns=str)
    if "polars" in libraries and hasattr(data, "lazy"):
        return collect_polars(data.lazy(), parse_types)
    if hasattr(data, "get_fragments"):
        return DatasetStream(data)
    if hasattr(data, "__arrow_c_stream__"):
        return pa.table(data)
    if is_dynamic_source(data):
        return CallableStream(data if callable(data) else data.__iter__)
    if isinstance(data, Iterator):
        return open_source(list(data))
    raise DataError(f"Cannot read records from a {type(data).__name__}. Give a table, a frame, dicts or a path.")


def collect_polars(frame: pl.LazyFrame, parse_types: ParseTypes) -> pa.Table:
    schema = frame.collect_schema()
    if names := select_columns(parse_types, schema.names()):
        frame = frame.select(pl.selectors.by_name(names))
    if pl.Int128 in schema.dtypes():  # Arrow has no 128-bit integer.
        frame = frame.with_columns(pl.col(pl.Int128).cast(pl.Decimal(38, 0)))
    # The default streaming engine returns the rows of a join in another order at each run.
    return frame.collect(engine="in-memory").to_arrow()


def is_dynamic_source(data: object) -> bool:
    """Whether `data` is a function or an iterable dataset, which may yield other records at each pass."""
    if isinstance(data, Sequence | Mapping | Iterator):
        return False
    is_frame = bool(get_library_names(data) & {"pandas", "polars", "pyarrow", "numpy"})
    return not is_frame and (callable(data) or isinstance(data, Iterable))


def open_if_external(data: object) -> Stream | None:
    """The stream of files, a dataset or a query. None for other sources, which opening could consume."""
    if is_location(data) or isinstance(data, Stream) or hasattr(data, "get_fragments"):
        stream: Stream = open_source(data)
        return stream
    return None


def is_text_source(data: object) -> bool:
    """Whether `data` names CSV, TSV or xlsx files, whose column types are inferred."""
    stream = open_if_external(data)
    return isinstance(stream, FileStream) and stream.is_text


def count_source_rows(data: object) -> int | None:
    """The number of rows in `data` if file footers give it, and otherwise None."""
    stream = open_if_external(data)
    return None if stream is None else stream.count_rows()


def list_source_files(data: object) -> list[Path]:
    """The local files and directories that a source or a data module reads, so that no output replaces them."""
    if hasattr(data, "splits"):
        return [path for split in data.splits.values() for path in list_source_files(split)]
    stream = open_if_external(data)
    return [] if stream is None else stream.list_local_paths()


def iter_parts(opened: Stream | Part, parse_types: ParseTypes = None) -> Iterator[Part]:
    """Yield the records of an opened source in order, at most `CHUNK_ROWS` at a time."""
    return split_parts(group_records(opened.read(parse_types), parse_types) if isinstance(opened, Stream) else [opened])


def split_parts(parts: Iterable[Part]) -> Iterator[Part]:
    for part in parts:
        for start in range(0, max(len(part), 1), CHUNK_ROWS):
            yield part if len(part) <= CHUNK_ROWS else slice_part(part, start, start + CHUNK_ROWS)


def slice_part(part: Part, start: int, stop: int) -> Part:
    return part.iloc[start:stop] if hasattr(part, "iloc") else part[start:stop]


def group_records(items: Iterable[object], parse_types: ParseTypes) -> Iterator[Part]:
    """Convert the items of a stream to parts. Single dicts are grouped into lists."""
    iterator = iter(items)
    for item in iterator:
        if isinstance(item, Mapping):
            yield [item, *islice(iterator, CHUNK_ROWS - 1)]
        elif isinstance(opened := open_source(item, parse_types), Stream):
            yield from group_records(opened.read(parse_types), parse_types)
        else:
            yield opened


def get_column_names(part: Part) -> list[str]:
    if isinstance(part, Sequence):
        return list(dict.fromkeys(key for record in part if isinstance(record, Mapping) for key in record))
    return list(part.column_names if isinstance(part, pa.Table) else part.columns)


def check_column(name: str, column_names: list[str], suggestions: Iterable[str]) -> None:
    """Raise unless `name` occurs exactly once in `column_names`."""
    if name not in column_names:
        suggestion = suggest_name(name, [other for other in suggestions if not is_roles_column(other)])
        raise DataError(f"The data has no column {name!r}.{suggestion}", field=name)
    if column_names.count(name) > 1:
        raise DataError(f"The data has the column {name!r} twice. Rename or drop one.", field=name)


def to_batch(part: Part, projection: ColumnProjection, start: int = 0) -> pa.RecordBatch:
    """The projected columns of `part`. Errors count rows from `start`."""
    if isinstance(part, list | tuple):
        return python_to_arrow.convert_records(part, projection, start)
    column_names = get_column_names(part)
    if len(part) or column_names:
        unknown_names = [
            name for name in column_names if name not in projection.members and name not in projection.unread_keys
        ]
        for name in projection.members:
            check_column(name, column_names, unknown_names)
    if not projection.members or not column_names:
        return python_to_arrow.convert_records([{}] * len(part), projection, start)
    arrays = [convert_column(part, name, member, start) for name, member in projection.members.items()]
    return pa.RecordBatch.from_arrays(arrays, list(projection.members))


def convert_column(part: Part, name: str, projection: ColumnProjection, start: int) -> pa.Array:
    locate = python_to_arrow.make_column_locator(start, name)
    if isinstance(part, Sequence):
        return python_to_arrow.convert_values([record.get(name) for record in part], projection, locate)
    column = part[name]
    if not isinstance(part, pa.Table):
        if hasattr(column, "sparse"):
            column = column.sparse.to_dense()
        if column.dtype.name.startswith("period"):
            column = column.dt.to_timestamp()
        # If Arrow refuses the column, as with categories of mixed types, converting each value names the row.
        with suppress(pa.ArrowException, TypeError):
            column = column if column.dtype == np.dtype(object) else pa.array(column)
        if hasattr(column, "iloc"):
            return python_to_arrow.convert_values(column.tolist(), projection, locate)
    projection.is_found = True
    return combine_chunks(column)


def read_columns(part: Part, names: Iterable[str], start: int = 0) -> dict[str, pa.Array]:
    """Whole columns of `part`, each of one type. Errors count rows from `start`."""
    column_names = get_column_names(part)
    if not len(part) and not column_names:
        return {name: pa.nulls(0) for name in names}
    return {name: read_column(part, name, column_names, start) for name in names}


def read_column(part: Part, name: str, column_names: list[str], start: int) -> pa.Array:
    check_column(name, column_names, column_names)
    return python_to_arrow.require_single_type(convert_column(part, name, ColumnProjection(), start), name, start)


def part_to_table(part: Part, optional: Container[str] = ()) -> pa.Table:
    """`part` with all its columns. A column in `optional` is left out if it mixes types."""
    if isinstance(part, pa.Table):
        return part
    if isinstance(part, Sequence):
        python_to_arrow.check_records(part, 0)
    column_names, columns = get_column_names(part), {}
    for name in column_names:
        try:
            # JSON allows a lone surrogate in a key, and Arrow does not.
            columns[str(name).encode(errors="backslashreplace").decode()] = read_column(part, name, column_names, 0)
        except DataError:
            if name not in optional:
                raise
    return pa.table(columns)


def concat_parts(parts: Iterable[Part], optional: Container[str] = ()) -> pa.Table:
    """One table with the records of all `parts`, in the union of their columns."""
    parts = list(parts)
    if len(parts) > 1 and all(isinstance(part, list) for part in parts):
        parts = [[record for part in parts for record in part]]
    tables = [part_to_table(part, optional) for part in parts] or [pa.table({})]
    if len(tables) == 1:
        return tables[0]
    named_tables = {f"part {index + 1} of the data": table for index, table in enumerate(tables)}
    schema = unify_schemas([(name, table.schema) for name, table in named_tables.items()])
    return pa.concat_tables(conform_table(table, schema, name) for name, table in named_tables.items())


def as_table(
    data: Source, kinds: ParseTypes = None, optional: Container[str] = (), *, encoding: str | None = None
) -> pa.Table:
    """Read any source, whole, into an Arrow table whose types Polars also supports.

    Args:
        data: A table, a frame, dicts, a path, or anything else that `Model.fit` takes.
        kinds: For text files: the parse types of some columns, such as `{"zip": "text"}`. The names also locate the
            header.
        optional: Columns to leave out if they mix types.
        encoding: For a path: the encoding of its text. The default is UTF-8.
    """
    if unknown_types := set((kinds or {}).values()) - set(PARSE_TYPE_NAMES):
        raise SchemaError(
            f"kinds has the unknown type {min(unknown_types)!r}. Use one of: {', '.join(PARSE_TYPE_NAMES)}."
        )
    if encoding is not None and not is_location(data):
        raise SchemaError(f"encoding={encoding!r} applies to a path, not to a {type(data).__name__}.")
    opened = open_source(data) if encoding is None else source(data, encoding=encoding)
    parts = group_records(opened.read(AllColumns(kinds or {})), None) if isinstance(opened, Stream) else [opened]
    return convert_columns(concat_parts(parts, optional), to_polars_compatible)
