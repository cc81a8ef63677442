"""Sources that are read one part at a time: files, Arrow datasets, Delta tables, SQL queries and callables."""

import codecs
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import pyarrow as pa
lazy import pyarrow.compute as pc
lazy import pyarrow.dataset as ds
lazy import pyarrow.fs as pafs

from relflow.errors import DataError, SchemaError, import_extra
from relflow.io import file_listing
from relflow.io.arrow_types import conform_table
from relflow.io.file_listing import FORMATS_BY_SUFFIX, DataFile
from relflow.io.projection import ColumnProjection, ParseTypes, select_columns
from relflow.io.readers import CHUNK_ROWS, TEXT_FORMATS, ReadOptions, count_parquet_rows, read_files

type Location = str | os.PathLike[str]

QUERY_KEYWORDS = ("select", "from", "with", "values", "pivot", "pivot_wider", "unpivot")
PARSE_TYPES_BY_PREDICATE = {
    pa.types.is_integer: "integer",
    pa.types.is_floating: "number",
    pa.types.is_boolean: "boolean",
    pa.types.is_timestamp: "time",
    pa.types.is_date: "time",
    pa.types.is_nested: "list",
}


class Stream(ABC):
    @abstractmethod
    def read(self, parse_types: ParseTypes) -> Iterable[object]:
        """Yield tables, frames, lists of dicts or single dicts."""

    def count_rows(self) -> int | None:
        """The number of rows, if metadata gives it."""
        return None

    def list_local_paths(self) -> list[Path]:
        """The local files and directories that are read."""
        return []


class FileStream(Stream):
    def __init__(
        self,
        locations: list[str],
        files: list[DataFile],
        encoding: str,
        sheet: str | None = None,
        schema: pa.Schema | None = None,
    ) -> None:
        self.locations, self.files, self.encoding, self.sheet, self.schema = locations, files, encoding, sheet, schema
        self.row_ranges: list[range] | None = None  # See `ReadOptions`.

    @property
    def is_text(self) -> bool:
        return any(file.format in TEXT_FORMATS for file in self.files)

    def read(self, parse_types: ParseTypes, projection: ColumnProjection | None = None) -> Iterator[object]:
        if self.schema is not None:
            parse_types = {field.name: get_parse_type(field.type) for field in self.schema}
        options = ReadOptions(parse_types, self.encoding, self.sheet, projection or ColumnProjection(), self.row_ranges)
        for part in read_files(self.files, options):
            yield part if self.schema is None else self.apply_schema(part, self.schema)

    def apply_schema(self, part: pa.Table | list[dict[str, object]], schema: pa.Schema) -> pa.Table:
        if isinstance(part, list):
            try:
                part = pa.table({name: [record.get(name) for record in part] for name in schema.names})
            except (pa.ArrowException, OverflowError) as error:
                raise DataError(f"The records of {self.locations[0]} do not fit schema= ({error}).") from error
        return conform_table(part, schema, self.locations[0])

    def count_rows(self) -> int | None:
        is_parquet = all(file.format == "parquet" for file in self.files)
        return sum(map(count_parquet_rows, self.files)) if is_parquet else None

    def list_local_paths(self) -> list[Path]:
        paths = [file.path for file in self.files if isinstance(file.filesystem, pafs.LocalFileSystem)]
        return list(map(Path, dict.fromkeys([*paths, *self.locations]))) if paths else []


def get_parse_type(dtype: pa.DataType) -> str:
    return next((name for predicate, name in PARSE_TYPES_BY_PREDICATE.items() if predicate(dtype)), "text")


def iter_reader_tables(
    reader: pa.RecordBatchReader, metadata: Mapping[bytes, bytes] | None = None
) -> Iterator[pa.Table]:
    """Yield each batch of `reader` as a table, or one empty table if it has none."""
    is_empty = True
    for batch in reader:
        is_empty = False
        yield pa.Table.from_batches([batch]).replace_schema_metadata(metadata)
    if is_empty:
        yield reader.schema.empty_table()


class DatasetStream(Stream):
    def __init__(self, dataset: ds.Dataset) -> None:
        self.dataset = dataset

    def read(self, parse_types: ParseTypes) -> Iterator[pa.Table]:
        names = select_columns(parse_types, self.dataset.schema.names, self.dataset.schema.metadata)
        columns = names and {name: pc.field(name) for name in names}
        scanner = self.dataset.scanner(columns=columns, batch_size=CHUNK_ROWS, batch_readahead=2, fragment_readahead=1)
        try:
            yield from iter_reader_tables(scanner.to_reader(), self.dataset.schema.metadata)
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"A file of the dataset cannot be read. ({error})") from error

    def list_local_paths(self) -> list[Path]:
        return list(map(Path, getattr(self.dataset, "files", ())))


class DeltaStream(Stream):
    """The version of a Delta table that is current when the stream is created."""

    def __init__(self, location: str) -> None:
        self.location = location
        deltalake = import_extra("deltalake", "delta")
        try:
            self.version = deltalake.DeltaTable(location).version()
        except (deltalake.exceptions.DeltaError, OSError) as error:
            raise DataError(f"The Delta table {location} cannot be opened: {error}") from error

    def read(self, parse_types: ParseTypes) -> Iterator[pa.Table]:
        deltalake = import_extra("deltalake", "delta")
        try:
            table = deltalake.DeltaTable(self.location, self.version)
            columns = select_columns(parse_types, [field.name for field in table.schema().fields])
            # Several partitions would interleave the rows of different files.
            reader = table.scan(columns, session_config={"datafusion.execution.target_partitions": "1"})
            yield from iter_reader_tables(pa.RecordBatchReader.from_stream(reader))
        except (deltalake.exceptions.DeltaError, pa.ArrowException, OSError) as error:
            raise DataError(f"The Delta table {self.location} cannot be read: {error}") from error

    def list_local_paths(self) -> list[Path]:
        return [Path(self.location)]


class QueryStream(Stream):
    """One DuckDB SELECT. Values go in `parameters`, never into the text of the query."""

    def __init__(
        self,
        sql: str,
        database: Location = ":memory:",
        parameters: object = None,
        config: Mapping[str, object] | None = None,
    ) -> None:
        duckdb = import_extra("duckdb", "duckdb")
        try:
            statement_types = [statement.type for statement in duckdb.extract_statements(sql)]
        except duckdb.Error as error:
            raise SchemaError(f"The query cannot be parsed: {error}") from error
        # Any statement that contains a PIVOT has the type MULTI. The read-only transaction refuses WITH ... INSERT.
        is_pivot = statement_types == [duckdb.StatementType.MULTI] and get_first_keyword(sql) in QUERY_KEYWORDS
        if statement_types != [duckdb.StatementType.SELECT] and not is_pivot:
            raise SchemaError("A query must be exactly one SELECT.")
        self.sql, self.database, self.parameters = sql, os.fspath(database), parameters
        self.config = dict(config or {})

    def read(self, parse_types: ParseTypes) -> Iterator[pa.Table]:
        duckdb = import_extra("duckdb", "duckdb")
        try:
            try:
                connection = duckdb.connect(self.database, read_only=self.database != ":memory:", config=self.config)
            except duckdb.ConnectionException:
                # All connections of one process to a file must have the same mode, and the caller has a writable one.
                connection = duckdb.connect(self.database, config=self.config)
            with connection:
                connection.execute("BEGIN TRANSACTION READ ONLY")
                yield from iter_reader_tables(
                    connection.sql(self.sql, params=self.parameters).to_arrow_reader(CHUNK_ROWS)
                )
        except duckdb.ConnectionException as error:
            raise DataError(f"{error}. Pass the config= of your open connection, or close it.") from error
        except (duckdb.Error, OSError) as error:
            raise DataError(f"The query failed: {error}") from error

    def list_local_paths(self) -> list[Path]:
        return [] if self.database == ":memory:" else [Path(self.database)]


def get_first_keyword(sql: str) -> str:
    duckdb = import_extra("duckdb", "duckdb")
    offsets = (offset for offset, token_type in duckdb.tokenize(sql) if token_type == duckdb.token_type.keyword)
    return re.split(r"\W", sql.encode()[next(offsets, 0) :].decode(), maxsplit=1)[0].lower()


class CallableStream(Stream):
    """A function that returns a new iterable of tables, frames or dicts at each call."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function

    def read(self, parse_types: ParseTypes) -> Iterable[object]:
        result = self.function()
        return [result] if hasattr(result, "collect") or hasattr(result, "columns") else result


def source(
    location: Location | Sequence[Location],
    *,
    match: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    format: str | ds.FileFormat | None = None,
    schema: pa.Schema | None = None,
    filesystem: pafs.FileSystem | None = None,
    partitioning: str | list[str] | ds.Partitioning | ds.PartitioningFactory | None = None,
    partition_base_dir: str | None = None,
    **unknown_options: object,
) -> Stream:
    """Files to read lazily, in sorted order.

    Args:
        location: A file, a directory (read recursively), a Delta table, a glob, a URI, or a list of them.
        match: A regular expression that the whole base name of a file must match.
        encoding: The encoding of CSV, TSV and JSON files. The default is UTF-8.
        sheet: The worksheet to read from xlsx files.
        format: A format that overrides the suffixes, such as `"csv"`. `"orc"` or a `pyarrow.dataset.FileFormat`
            hands the files to `pyarrow.dataset`.
        schema: The Arrow columns and types to which the files are converted.
        filesystem: A `pyarrow.fs` or fsspec file system.
        partitioning: As in `pyarrow.dataset.dataset`. Directories named `key=value` need none.
        partition_base_dir: The directory below which `partitioning` applies. The default is `location`.
    """
    if unknown_options:
        raise SchemaError(f"source has no option {min(unknown_options)!r}.")
    text_encoding = resolve_encoding(encoding)
    locations = [os.fspath(each) for each in ([location] if isinstance(location, str | os.PathLike) else location)]
    if filesystem is not None and not isinstance(filesystem, pafs.FileSystem):
        filesystem = pafs.PyFileSystem(pafs.FSSpecHandler(filesystem))
    has_file_options = any(each is not None for each in (match, format, schema, filesystem, partitioning))
    if len(locations) == 1 and not has_file_options and is_delta_table(locations[0]):
        return DeltaStream(locations[0])

    file_format = FORMATS_BY_SUFFIX.get(f".{format}") if isinstance(format, str) else None
    uses_arrow_format = format is not None and file_format is None
    listed_format = "arrow" if uses_arrow_format else file_format
    files = [
        file for each in locations for file in file_listing.list_data_files(each, filesystem, match, listed_format)
    ]
    if not files:
        raise DataError(f"There are no data files at {', '.join(locations) or location}. Check the path.")
    if len(locations) > 1:
        file_listing.check_outside_tables(files[0].filesystem, [file.path for file in files])
    if sheet is not None and any(file.format != "xlsx" for file in files):
        raise SchemaError(f"sheet={sheet!r} applies to xlsx files only.")
    base_directory = partition_base_dir or file_listing.resolve_location(locations[0], filesystem)[1]
    try:
        if uses_arrow_format:
            paths = [file.path for file in files]
            return DatasetStream(
                ds.dataset(paths, schema, format, files[0].filesystem, partitioning or "hive", base_directory)
            )
        if partitioning not in (None, "hive"):
            apply_partitioning(files, partitioning, base_directory)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DataError(f"Cannot open {locations[0]}. Check format= and partitioning=. ({error})") from error
    return FileStream(locations, files, text_encoding, sheet, schema)


def resolve_encoding(encoding: str | None) -> str:
    """The codec for `encoding`. For UTF-8 it is the one that skips a byte-order mark."""
    try:
        "".encode(encoding or "utf-8")
        name = codecs.lookup(encoding or "utf-8").name
    except LookupError:
        raise SchemaError(f'encoding={encoding!r} is unknown. Give a name such as "cp1252" or "utf-16".') from None
    return "utf-8-sig" if name == "utf-8" else name


def is_delta_table(location: str) -> bool:
    filesystem, path = file_listing.resolve_location(location, None)
    is_directory = file_listing.get_file_type(filesystem, path) == pafs.FileType.Directory
    return is_directory and file_listing.find_table_format(filesystem, path) == "a Delta table"


def apply_partitioning(
    files: list[DataFile], partitioning: str | list[str] | ds.Partitioning | ds.PartitioningFactory, base_directory: str
) -> None:
    """Set the partition values of `files` by an Arrow partitioning, without opening them."""
    options = ds.FileSystemFactoryOptions(partition_base_dir=PurePath(base_directory).as_posix())
    if isinstance(partitioning, ds.Partitioning):
        options.partitioning = partitioning
    elif isinstance(partitioning, ds.PartitioningFactory):
        options.partitioning_factory = partitioning
    elif isinstance(partitioning, str):
        options.partitioning_factory = ds.partitioning(flavor=partitioning)
    else:
        options.partitioning_factory = ds.partitioning(field_names=partitioning)
    paths = [PurePath(file.path).as_posix() for file in files]
    factory = ds.FileSystemDatasetFactory(files[0].filesystem, paths, ds.IpcFileFormat(), options)
    fragments = factory.finish(factory.inspect(fragments=0)).get_fragments()
    values_by_path = {fragment.path: ds.get_partition_keys(fragment.partition_expression) for fragment in fragments}
    for file, path in zip(files, paths, strict=True):
        file.partition_values = values_by_path[path]
