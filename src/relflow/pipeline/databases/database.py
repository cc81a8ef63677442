"""A relational database: named tables, and the foreign keys between them."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

from relflow.errors import DataError, SchemaError, suggest_name
from relflow.io.atomic import write_atomically
from relflow.pipeline.databases.sources import SqlTable, describe_source, list_tables, open_sql_database
from relflow.pipeline.databases.table import Table, TableSchema
lazy from relflow.pipeline.databases.database_yaml import format_database, format_database_yaml, read_database_yaml
lazy from relflow.pipeline.databases.table_inference import infer_tables

__all__ = ["Database", "DatabaseSchema", "Table", "as_database"]


class DatabaseSchema(TypedDict):
    """A database's declarations and column types, as JSON data."""

    tables: dict[str, TableSchema]


class Database:
    """Named tables, and the foreign keys between them.

    Args:
        tables: `{name: table}`. A value that is not an `rf.Table` is the source of a table with no declarations.
    """

    def __init__(self, tables: Mapping[str, object]) -> None:
        if not isinstance(tables, Mapping) or not tables or not all(isinstance(name, str) for name in tables):
            raise SchemaError("Database takes a non-empty dict of tables by name. For a path, call Database.infer.")
        self.tables = {name: table if isinstance(table, Table) else Table(table) for name, table in tables.items()}
        for name, table in self.tables.items():
            table.name = name
            if sql_database := open_sql_database(table.source):
                table.source = SqlTable(sql_database, name)
            table.check_source_columns()
            for column, parent in table.foreign_keys.items():
                link = f"The foreign key {name}.{column} refers to the table {parent!r}"
                if not isinstance(parent, str) or parent not in self.tables:
                    hint = suggest_name(str(parent), self.tables) or f" The tables are {list(self.tables)}."
                    raise SchemaError(f"{link}, which is not in the database.{hint}")
                if self.tables[parent].primary_key is None:
                    raise SchemaError(f"{link}, which has no primary key. Declare its primary_key.")
            table.parents = {column: self.tables[parent] for column, parent in table.foreign_keys.items()}

    @classmethod
    def infer(cls, source: object) -> Database:
        """Read every table of a source, and infer its keys, time column, scheduled times and integer codes.

        Args:
            source: A directory, a dict of frames, a DuckDB or SQLite file, or a PostgreSQL URI.
        """
        return cls(infer_tables(source))

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str], source: object = None) -> Database:
        """Load the declarations that `to_yaml` writes.

        Args:
            path: The YAML file. Paths in it are relative to its directory.
            source: Any source that `infer` takes, in place of the sources that the file names.
        """
        return cls(read_database_yaml(Path(path), source))

    def to_yaml(self, path: str | os.PathLike[str] | None = None) -> str:
        """Return the declarations as YAML, and write them to `path` if given. Passwords are left out."""
        text = format_database_yaml(self.tables, Path(path or "").parent)
        if path is not None:
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(text, encoding="utf-8")
        return text

    def __repr__(self) -> str:
        return format_database(self.tables)

    def dump_schema(self) -> DatabaseSchema:
        """Return the declarations and column types as JSON data, with no rows, paths or credentials."""
        return {"tables": {name: table.dump_schema() for name, table in self.tables.items()}}

    @classmethod
    def from_schema(cls, dump: DatabaseSchema, source: object) -> Database:
        """Apply the result of `dump_schema` to a `Database`, a YAML file or any source that `infer` takes.

        Tables are read on first use, and those that the schema does not name are left out.
        """
        opened = cls.from_yaml(path) if (path := get_yaml_path(source)) else source
        sql_database = open_sql_database(opened)
        sources: Mapping[str, object] = opened.tables if isinstance(opened, Database) else list_tables(opened)[0]
        tables = {}
        for name, schema in dump["tables"].items():
            if name not in sources and sql_database is None:
                hint = suggest_name(name, sources.keys() - dump["tables"].keys()) or f" It has {list(sources)}."
                raise DataError(f"{describe_source(source)} has no table {name!r}, which training used.{hint}")
            # A SQL view is not listed, so its absence is reported when it is read.
            given = SqlTable(sql_database, name) if sql_database else sources[name]
            tables[name] = Table.from_schema(schema, given.source if isinstance(given, Table) else given)
            if isinstance(given, Table):
                tables[name].reuse_frame(given)
        return cls(tables)


def get_yaml_path(source: object) -> str | None:
    is_yaml = isinstance(source, str | os.PathLike) and os.fspath(source).lower().endswith((".yaml", ".yml"))
    return str(source) if is_yaml else None


def as_database(source: object) -> Database:
    """Return a `Database` unchanged, load a YAML file, and infer the declarations of any other source."""
    if isinstance(source, Database):
        return source
    return Database.from_yaml(path) if (path := get_yaml_path(source)) else Database.infer(source)
