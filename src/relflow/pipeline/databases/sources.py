"""The tables of a directory, a mapping of frames or a SQL database, with the constraints that it declares."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote
lazy import sqlite3

import pyarrow as pa
lazy import pyarrow.compute as pc

from relflow.errors import DataError, import_extra, suggest_name
from relflow.io.file_listing import FORMATS_BY_SUFFIX, NON_DATA_FILE, get_format_suffix, is_hidden
lazy from relflow.io.cell_parsing import infer_text_column

POSTGRES_SCHEMES = ("postgresql://", "postgres://")
URI_PASSWORD = re.compile(r"^([\w+]+:/+[^:/@]*):(?!\d+[/?][^@]*=)(.*)@", re.DOTALL)
QUERY_PASSWORD = re.compile(r"(?<=[?&])(?:ssl)?password=([^&]*)&?")
SQLITE_BATCH_ROWS = 100_000


@dataclass
class Constraints:
    """The primary key columns of a table, and `{column: (parent table, parent column)}` for single-column links.

    A parent column of None is the parent's primary key.
    """

    primary_key: tuple[str, ...] = ()
    foreign_keys: dict[str, tuple[str, str | None]] = field(default_factory=dict)


class SqlDatabase(Protocol):
    @property
    def location(self) -> str: ...

    def read_constraints(self) -> dict[str, Constraints]:
        """Return the constraints of every base table, by table name."""

    def read_table(self, name: str) -> pa.Table: ...


@dataclass(frozen=True)
class SqlTable:
    """A table or view of a SQL database, which is queried on each `read`."""

    database: SqlDatabase
    name: str

    def read(self) -> pa.Table:
        return self.database.read_table(self.name)


def quote_identifier(*parts: str) -> str:
    return ".".join('"' + part.replace('"', '""') + '"' for part in parts)


def remove_password(uri: str) -> str:
    return QUERY_PASSWORD.sub("", URI_PASSWORD.sub(r"\1@", uri)).rstrip("?&")


def build_constraints(names: Sequence[str], rows: pa.Table) -> dict[str, Constraints]:
    """Group catalog rows of (table, columns, parent, parent columns), in which a primary key has a null parent."""
    constraints = {name: Constraints() for name in names}
    for table, columns, parent, parent_columns in zip(*rows.to_pydict().values(), strict=True):
        if table in constraints and parent is None:
            constraints[table].primary_key = tuple(columns)
        elif table in constraints and len(columns) == 1:
            constraints[table].foreign_keys[columns[0]] = (parent, parent_columns[0])
    return constraints


@dataclass(frozen=True)
class SqliteDatabase:
    location: str

    @contextmanager
    def open_connection(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(Path(self.location).resolve().as_uri() + "?mode=ro", uri=True)) as connection:
                yield connection
        except sqlite3.Error as error:
            raise DataError(f"Cannot read the SQLite database {self.location}: {error}.") from error

    def read_constraints(self) -> dict[str, Constraints]:
        query = "SELECT name FROM pragma_table_list WHERE type = 'table' AND name NOT GLOB 'sqlite_*' ORDER BY name"
        links = 'SELECT "from", "table", "to" FROM pragma_foreign_key_list(?) GROUP BY id HAVING count(*) = 1'
        keys = "SELECT name FROM pragma_table_info(?) WHERE pk > 0 ORDER BY pk"
        with self.open_connection() as connection:
            names = [name for (name,) in connection.execute(query)]
            # SQLite keeps a REFERENCES clause in the letter case in which it was written.
            spelling = {name.casefold(): name for name in names}
            return {
                name: Constraints(
                    tuple(column for (column,) in connection.execute(keys, [name])),
                    {
                        column: (spelling.get(parent.casefold(), parent), parent_column)
                        for column, parent, parent_column in connection.execute(links, [name])
                    },
                )
                for name in names
            }

    def read_table(self, name: str) -> pa.Table:
        with self.open_connection() as connection:
            # Qualifying the name makes SQLite reject an unknown identifier instead of reading it as a string.
            cursor = connection.execute(f"SELECT * FROM {quote_identifier('main', name)}")
            columns: dict[str, list[object]] = {description[0]: [] for description in cursor.description}
            while rows := cursor.fetchmany(SQLITE_BATCH_ROWS):
                for values, batch in zip(columns.values(), zip(*rows, strict=True), strict=True):
                    values.extend(batch)
        return pa.table({column: convert_sqlite_values(values, name, column) for column, values in columns.items()})


def convert_sqlite_values(values: list[object], table: str, column: str) -> pa.Array:
    """SQLite types each cell, so a column that mixes text and numbers is parsed like a CSV column."""
    try:
        return pa.array(values)
    except pa.ArrowInvalid, pa.ArrowTypeError:
        text = pa.array([None if value is None else str(value) for value in values], pa.string())
        return infer_text_column(text, f"{table}.{column}")


@dataclass(frozen=True)
class DuckDatabase:
    """A table outside the schema `main` is named `schema.table`."""

    location: str

    def run_query(self, sql: str, parameters: Sequence[str] = ()) -> pa.Table:
        duckdb = import_extra("duckdb", "duckdb")
        try:
            with duckdb.connect(self.location, read_only=True) as connection:
                return connection.sql(sql, params=parameters).to_arrow_table()
        except duckdb.Error as error:
            raise DataError(f"Cannot read the DuckDB database {self.location}: {error}") from error

    def read_constraints(self) -> dict[str, Constraints]:
        prefix = "if(schema_name = 'main', '', schema_name || '.')"
        names = self.run_query(f"SELECT {prefix} || table_name FROM duckdb_tables() ORDER BY 1")
        rows = self.run_query(
            f"SELECT {prefix} || table_name, constraint_column_names, {prefix} || referenced_table, "
            "referenced_column_names FROM duckdb_constraints() WHERE constraint_type IN ('PRIMARY KEY', 'FOREIGN KEY')"
        )
        return build_constraints(names[0].to_pylist(), rows)

    def read_table(self, name: str) -> pa.Table:
        matches = self.run_query(
            "SELECT table_catalog, table_schema, table_name FROM information_schema.tables "
            "WHERE if(table_schema = 'main', '', table_schema || '.') || table_name = ?",
            [name],
        ).to_pylist()
        if not matches:
            raise DataError(f"{self.location} has no table {name!r}.{suggest_name(name, self.read_constraints())}")
        return self.run_query(f"SELECT * FROM {quote_identifier(*matches[0].values())}")


@dataclass(frozen=True)
class PostgresDatabase:
    """The tables on the connection's search path. `location` is the URI without its password."""

    location: str
    uri: str = field(repr=False)

    def run_query(self, sql: str, parameters: Sequence[str] | None = None) -> pa.Table:
        driver = import_extra("adbc_driver_postgresql.dbapi", "postgres")
        try:
            with driver.connect(self.uri) as connection, connection.cursor() as cursor:
                cursor.execute(sql, parameters)
                return cursor.fetch_arrow_table()
        except (driver.Error, OSError) as error:
            message = self.redact_passwords(str(error))
        # Raised outside the handler, so that the driver's unredacted message is not kept as __context__.
        raise DataError(f"Cannot read the PostgreSQL database {self.location}: {message}")

    def redact_passwords(self, message: str) -> str:
        """libpq quotes the URI, or the fragment of it that it failed to parse, in its messages."""
        passwords = [*QUERY_PASSWORD.findall(self.uri), *(match[2] for match in URI_PASSWORD.finditer(self.uri))]
        if any(re.search(r"[@/ ]|%(?![0-9a-fA-F]{2})", password) for password in passwords):
            return "the connection failed. Percent-encode the characters @, /, % and space in the password."
        for password in filter(None, passwords):
            message = message.replace(password, "***").replace(unquote(password), "***")
        return message

    def read_constraints(self) -> dict[str, Constraints]:
        names = self.run_query(
            "SELECT relname::text FROM pg_class WHERE relkind IN ('r', 'p') AND NOT relispartition "
            "AND relnamespace <> 'pg_catalog'::regnamespace AND pg_table_is_visible(oid) "
            "AND has_table_privilege(oid, 'SELECT') ORDER BY 1"
        )
        columns = "ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = {} AND attnum = ANY({}))"
        rows = self.run_query(
            f"SELECT child.relname::text AS child, {columns.format('conrelid', 'conkey')} AS columns, "
            f"parent.relname::text AS parent, {columns.format('confrelid', 'confkey')} AS parent_columns "
            "FROM pg_constraint JOIN pg_class child ON child.oid = conrelid "
            "LEFT JOIN pg_class parent ON parent.oid = confrelid "
            "WHERE conparentid = 0 AND pg_table_is_visible(conrelid) "
            "AND (contype = 'p' OR contype = 'f' AND pg_table_is_visible(confrelid))"
        )
        return build_constraints(names[0].to_pylist(), rows)

    def read_table(self, name: str) -> pa.Table:
        # The driver returns numeric, money, uuid, enum and other types as opaque values, so the server casts them.
        columns = self.run_query(
            "SELECT attname::text, CASE "
            "WHEN typname IN ('bool', 'int2', 'int4', 'int8', 'float4', 'float8', 'date', 'timestamp', 'timestamptz', "
            "'_int2', '_int4', '_int8', '_float4', '_float8', '_text', '_varchar', 'bytea') THEN '::' || typname "
            "WHEN typname IN ('numeric', 'money') THEN '::numeric::text' ELSE '::text' END AS conversion "
            "FROM pg_attribute JOIN pg_type ON pg_type.oid = "
            "(SELECT coalesce(nullif(typbasetype, 0), oid) FROM pg_type WHERE oid = atttypid) "
            "WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped ORDER BY attnum",
            [quote_identifier(name)],
        )
        if not columns.num_rows:
            raise DataError(f"{self.location} has no table {name!r}.{suggest_name(name, self.read_constraints())}")
        conversions = dict(zip(*columns.to_pydict().values(), strict=True))
        selection = ", ".join(
            f"{quote_identifier(column)}{conversion} AS {quote_identifier(column)}"
            for column, conversion in conversions.items()
        )
        table = self.run_query(f"SELECT {selection} FROM {quote_identifier(name)}")
        for index, (column, conversion) in enumerate(conversions.items()):
            if conversion == "::numeric::text":
                table = table.set_column(index, column, parse_decimal_text(table[column]))
        return table


def parse_decimal_text(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert decimals to integers or floats. Integers of over 64 bits stay text, since they are identifiers."""
    with suppress(pa.ArrowInvalid):
        return text.cast(pa.int64())
    return text if pc.all(pc.utf8_is_digit(text)).as_py() else text.cast(pa.float64())


def open_sql_database(source: object) -> SqlDatabase | None:
    """Return the database that a PostgreSQL URI or a SQLite or DuckDB file names, or None for any other source."""
    if isinstance(source, str) and source.startswith(POSTGRES_SCHEMES):
        return PostgresDatabase(remove_password(source), source)
    if not isinstance(source, str | os.PathLike) or not os.path.isfile(source):
        return None
    with open(source, "rb") as file:
        header = file.read(16)
    if header == b"SQLite format 3\0":
        return SqliteDatabase(os.fspath(source))
    return DuckDatabase(os.fspath(source)) if header[8:12] == b"DUCK" and b"\0" in header else None


def contains_data(path: Path) -> bool:
    """Return whether a path is a data file, or a directory with some, directly or in partitions such as `year=2024`."""
    if is_hidden(path.name):
        return False
    if path.is_dir():
        is_iceberg_table = (path / "metadata").is_dir()
        names = [part.name for part in path.iterdir() if part.is_dir() and not is_hidden(part.name)]
        has_partitions = is_iceberg_table or all(re.search(r"\d", name) for name in names)
        parts = (part for part in path.iterdir() if has_partitions or part.is_file() or "=" in part.name)
        return any(map(contains_data, parts))
    return get_format_suffix(path.name) in FORMATS_BY_SUFFIX and not NON_DATA_FILE.fullmatch(path.name)


def list_directory_tables(directory: Path) -> dict[str, object]:
    """Each data file is a table named by its stem, and so is each subdirectory that contains data files."""
    tables: dict[str, object] = {}
    for path in filter(contains_data, sorted(directory.iterdir())):
        suffix = get_format_suffix(path.name)
        name = path.name[: path.name.lower().rindex(suffix)] if suffix in FORMATS_BY_SUFFIX else path.name
        if name in tables:
            raise DataError(f"{tables[name]} and {path} both give the table {name!r}. Rename or remove one.")
        tables[name] = path
    return tables


def list_tables(source: object) -> tuple[dict[str, object], dict[str, Constraints]]:
    """Return each table's source and its declared constraints, without reading any rows."""
    constraints: dict[str, Constraints] = {}
    if isinstance(source, Mapping):
        tables = dict(source)
    elif not isinstance(source, str | os.PathLike):
        raise DataError(
            f"Cannot read a database from a {type(source).__name__}. "
            "Pass a dict of tables, a directory, a DuckDB or SQLite file, or a PostgreSQL URI."
        )
    elif database := open_sql_database(source):
        constraints = database.read_constraints()
        tables = {name: SqlTable(database, name) for name in constraints}
    elif os.path.isdir(source):
        tables = list_directory_tables(Path(source))
    else:
        raise DataError(
            f"{describe_source(source)} is not a directory, a DuckDB or SQLite file, or a postgresql:// URI. "
            "Check the path."
        )
    if not tables:
        raise DataError(f"{describe_source(source)} contains no tables.")
    return tables, constraints


def describe_source(source: object) -> str:
    """Name a source in an error message, without any password."""
    if isinstance(source, str | os.PathLike):
        return re.sub(r"password\s*=.*", "password=***", remove_password(os.fspath(source)))
    return "The database"
