"""A database's declarations as YAML, with the reason for each inferred one as a comment."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

import yaml

from relflow.errors import DataError, SchemaError, suggest_name
from relflow.pipeline.databases.sources import SqlTable, list_tables, open_sql_database, remove_password
from relflow.pipeline.databases.table import Table
from relflow.schema.yaml_io import (
    MAX_BYTES,
    Loader,
    count_expanded_values,
    make_yaml_error,
    read_field,
    read_mapping,
    read_value,
)

PLAIN_NAME = re.compile(r"(?!(?i:null|true|false)$)[^\W\d][\w./-]*")
TABLE_OPTIONS = ("source", "table", "primary_key", "time", "foreign_keys", "known_at", "future", "types", "ignore")


def format_value(value: object) -> str:
    """Return a name as plain YAML text where that is unambiguous, and anything else as JSON, which is YAML too."""
    if isinstance(value, str) and PLAIN_NAME.fullmatch(value):
        return value
    return json.dumps(value, ensure_ascii=isinstance(value, str) and not value.isprintable())


def iter_declarations(table: Table) -> Iterator[tuple[str, str]]:
    """Yield each line of a table's declarations, with its reason."""
    declared = table.dump_declarations()
    yield f"primary_key: {format_value(table.primary_key)}", table.reasons.get("primary_key", "")
    yield f"time: {format_value(table.time)}", table.reasons.get("time", "")
    types: dict[str, object] = {}
    for column, options in declared["types"].items():
        options = {option: value for option, value in options.items() if option != "name"}
        types[column] = options if len(options) > 1 else options["type"]
    sections: dict[str, Mapping[str, object]] = {
        "foreign_keys": table.foreign_keys,
        "known_at": table.known_at,
        "future": dict.fromkeys(table.future),
        "types": types,
        "ignore": dict.fromkeys(table.ignore),
    }
    for option, entries in sections.items():
        if entries:
            yield f"{option}:", ""
        for column, value in entries.items():
            line = f"- {format_value(column)}" if value is None else f"{format_value(column)}: {format_value(value)}"
            yield f"  {line}", table.reasons.get(f"{option}.{column}", "")


def format_table(name: str, lines: list[tuple[str, str]], indent: str = "") -> str:
    width = max((len(line) for line, reason in lines if reason), default=0)
    body = [f"{line:<{width}}  # {' '.join(reason.split())}" if reason else line for line, reason in lines]
    return "\n".join([f"{indent}{format_value(name)}:", *(f"{indent}  {line}" for line in body)])


def format_database(tables: Mapping[str, Table]) -> str:
    return "\n".join(format_table(name, list(iter_declarations(table))) for name, table in tables.items())


def get_location(table: Table, directory: Path) -> str | None:
    """Return a table's path relative to `directory` or its URI without a password, or None if it is in memory."""
    location = table.source.database.location if isinstance(table.source, SqlTable) else table.source
    if not isinstance(location, str | os.PathLike):
        return None
    location = os.fspath(location)
    return remove_password(location) if "://" in location else Path(os.path.relpath(location, directory)).as_posix()


def format_database_yaml(tables: Mapping[str, Table], directory: Path) -> str:
    locations = {name: get_location(table, directory) for name, table in tables.items()}
    is_shared = len(set(locations.values())) == 1 and all(
        isinstance(table.source, SqlTable) for table in tables.values()
    )
    blocks = [f"source: {format_value(next(iter(locations.values())))}"] if is_shared else []
    blocks.append("tables:")
    for name, table in tables.items():
        lines = [] if is_shared or not locations[name] else [(f"source: {format_value(locations[name])}", "")]
        if isinstance(table.source, SqlTable) and table.source.name != name:
            lines.append((f"table: {format_value(table.source.name)}", ""))
        blocks.append(format_table(name, [*lines, *iter_declarations(table)], "  "))
    return "\n".join(blocks) + "\n"


def read_options(node: yaml.Node, allowed: tuple[str, ...]) -> dict[str, yaml.Node]:
    """Return the options of a mapping that are not null."""
    options = {} if is_null(node) else read_mapping(node)
    for name, member in options.items():
        if name not in allowed:
            hint = suggest_name(name, allowed) or f" The options are {', '.join(allowed)}."
            raise make_yaml_error(member, f"there is no option {name!r}.{hint}")
    return {name: member for name, member in options.items() if not is_null(member)}


def is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and read_value(node) is None


def read_name(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise make_yaml_error(node, "expected one name.")
    return str(node.value)


def read_names(node: yaml.Node | None) -> list[str]:
    members = node.value if isinstance(node, yaml.SequenceNode) else [node] if node else []
    return [read_name(member) for member in members]


def read_name_mapping(node: yaml.Node | None) -> dict[str, str]:
    return {name: read_name(member) for name, member in read_mapping(node).items()} if node else {}


def resolve_location(node: yaml.Node, directory: Path) -> str | Path:
    location = read_name(node)
    return location if "://" in location else directory / Path(location).expanduser()


def find_table_source(name: str, node: yaml.Node, source: object) -> object:
    if source is None:
        raise make_yaml_error(node, f"the table {name!r} has no source. Add `source:`, or pass source= to from_yaml.")
    if sql_database := open_sql_database(source):
        return SqlTable(sql_database, name)
    sources = list_tables(source)[0]
    if name not in sources:
        raise DataError(f"The source has no table {name!r}, which the YAML file lists.{suggest_name(name, sources)}")
    return sources[name]


def build_table(node: yaml.Node, options: Mapping[str, yaml.Node], source: object) -> Table:
    time = options.get("time")
    primary_key = read_name(options["primary_key"]) if "primary_key" in options else None
    time_column: str | Literal[False] | None = (
        None if time is None else False if read_value(time) is False else read_name(time)
    )
    foreign_keys, known_at = (read_name_mapping(options.get(option)) for option in ("foreign_keys", "known_at"))
    future, ignore = (read_names(options.get(option)) for option in ("future", "ignore"))
    type_nodes = read_mapping(options["types"]) if "types" in options else {}
    types = {column: read_field(member, column) for column, member in type_nodes.items()}
    try:
        return Table(source, primary_key, time_column, foreign_keys, known_at, future, types, ignore)
    except SchemaError as error:
        raise make_yaml_error(node, error) from None


def read_database_yaml(path: Path, source: object) -> dict[str, Table]:
    """Return the tables that a file declares. A `source` other than None replaces the sources in the file."""
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise SchemaError(f"{path} does not exist, or is larger than the limit of {MAX_BYTES:,} bytes.")
    try:
        with path.open("rb") as file:
            root = yaml.compose(file, Loader)
        if root is not None:
            count_expanded_values(root, {})
    except (yaml.YAMLError, RecursionError) as error:
        raise SchemaError(f"{path} is not valid YAML: {error}") from None
    sections = read_options(root, ("source", "tables")) if root else {}
    if "tables" not in sections:
        raise SchemaError(f"{path} has no `tables` section.")
    shared_source = resolve_location(sections["source"], path.parent) if "source" in sections else None
    tables = {}
    for name, node in read_mapping(sections["tables"]).items():
        options = read_options(node, TABLE_OPTIONS)
        source_name = read_name(options["table"]) if "table" in options else name
        table_source: object
        if source is None and "source" in options:
            location = resolve_location(options["source"], path.parent)
            sql_database = open_sql_database(location)
            table_source = SqlTable(sql_database, source_name) if sql_database else location
        else:
            table_source = find_table_source(source_name, node, shared_source if source is None else source)
        tables[name] = build_table(node, options, table_source)
    return tables
