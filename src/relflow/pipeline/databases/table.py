"""A table's source and declarations."""

from collections.abc import Collection, Iterable, Mapping
from datetime import timedelta
from typing import Literal, TypedDict

import polars as pl
import pyarrow as pa

from relflow.datatypes.base import Datatype
from relflow.errors import DataError, SchemaError, suggest_name
from relflow.io.readers import ParseType
from relflow.pipeline.databases.columns import (
    conform_column,
    convert_numeric_times,
    get_column_type,
    match_key_type,
    parse_float_keys,
    parse_text_times,
    parse_time_column,
    read_frame,
)
from relflow.schema.dump import dump_options, load_node
from relflow.schema.nodes import Node, get_node_type
from relflow.tables.durations import DURATION, parse_duration
from relflow.tables.keys import align_keys

LABEL_TYPES = ("category", "enum", "hash", "cluster")


class TableSchema(TypedDict):
    """A table's declarations and column types, as JSON data."""

    primary_key: str | None
    time: str | Literal[False] | None
    foreign_keys: dict[str, str]
    known_at: dict[str, str]
    future: list[str]
    types: dict[str, dict[str, object]]
    ignore: list[str]
    columns: dict[str, ParseType]


class Table:
    """One table of a `Database`.

    Args:
        source: Anything that `rf.as_table` reads. With a DuckDB or SQLite file or a PostgreSQL URI, the table is
            the one that has this table's name in the `Database`.
        primary_key: The column that identifies a row.
        time: The column with each row's creation time, or `False` if the rows never change.
        foreign_keys: `{column: name of the table whose primary key it holds}`.
        known_at: `{column: when}` hides a column until the time in another column, or a duration after `time`.
        future: Timestamp columns that are known in advance, such as a due date.
        types: `{column: datatype}`, in place of the inferred datatype.
        ignore: Columns to leave out.
    """

    def __init__(
        self,
        source: object,
        primary_key: str | None = None,
        time: str | Literal[False] | None = None,
        foreign_keys: Mapping[str, str] | None = None,
        known_at: Mapping[str, str | timedelta] | None = None,
        future: str | Iterable[str] = (),
        types: Mapping[str, Node | type[Datatype] | str] | None = None,
        ignore: str | Iterable[str] = (),
    ) -> None:
        if not isinstance(primary_key, str | None):
            raise SchemaError(f"primary_key={primary_key!r} must be one column name. Omit a composite key.")
        if time is not False and not isinstance(time, str | None):
            raise SchemaError(f"time={time!r} must be a column name, or False for rows that never change.")
        for option, value in {"foreign_keys": foreign_keys, "known_at": known_at, "types": types}.items():
            if not isinstance(value, Mapping | None):
                raise SchemaError(f"{option}={value!r} must be a dict with column names as keys.")
        self.source = source
        self.primary_key = primary_key
        self.time = time
        self.foreign_keys = dict(foreign_keys or {})
        self.known_at = {
            column: when if isinstance(when, str) else parse_duration(when, "known_at")
            for column, when in (known_at or {}).items()
        }
        self.future = (future,) if isinstance(future, str) else tuple(future)
        self.types = {column: build_datatype(column, datatype) for column, datatype in (types or {}).items()}
        self.ignore = (ignore,) if isinstance(ignore, str) else tuple(ignore)
        # The name in its Database, for error messages.
        self.name = "table"
        # Why `Database.infer` made each declaration, by "option" or "option.column".
        self.reasons: dict[str, str] = {}
        # The table that each foreign key refers to, set by the Database.
        self.parents: dict[str, Table] = {}
        # The source's rows if they have been read already, until `read` converts them.
        self.source_frame: pl.DataFrame | None = None
        self._saved_types: dict[str, ParseType] = {}
        self._converted_frame: pl.DataFrame | None = None
        self._frame: pl.DataFrame | None = None
        self._check_declarations()

    @property
    def key_columns(self) -> list[str]:
        """The primary key and the foreign keys."""
        return list(dict.fromkeys([*filter(None, [self.primary_key]), *self.foreign_keys]))

    @property
    def time_columns(self) -> list[str]:
        """The columns that `time`, `future` and `known_at` declare to hold times."""
        known_times = [when for when in self.known_at.values() if not DURATION.fullmatch(when)]
        return list(dict.fromkeys([*([self.time] if self.time else []), *self.future, *known_times]))

    def read(self) -> pl.DataFrame:
        """Return the rows, without the `ignore` columns and with times parsed. The source is read once."""
        if self._frame is None:
            frame = self._read_converted()
            self._frame = frame.with_columns(self._match_foreign_key(frame[column]) for column in self.parents)
        return self._frame

    def _match_foreign_key(self, values: pl.Series) -> pl.Series:
        parent = self.parents[values.name]
        keys = parent._read_converted()[str(parent.primary_key)]
        values = match_key_type(values, keys)
        if values.dtype != keys.dtype:
            try:
                align_keys(values, keys)
            except DataError as error:
                example = values.drop_nulls().head(1).to_list()
                error.args = (f"Table {self.name!r} refers to {parent.name!r} with values such as {example}: {error}",)
                raise
        return values

    def _read_converted(self) -> pl.DataFrame:
        if self._converted_frame is None:
            try:
                frame = self.source_frame
                if frame is None:
                    frame = read_frame(self.source, self._get_parse_types(), self.ignore)
                if not frame.width:  # A source with no records, such as an empty JSON file, has no columns either.
                    frame = pl.DataFrame(schema=dict.fromkeys(self._saved_types, pl.Null))
                self._check_columns(frame.columns)
                columns = [self._convert_column(values) for values in frame if values.name not in self.ignore]
                frame = pl.DataFrame({values.name: values for values in columns})
                self._check_primary_key(frame)
            except DataError as error:
                error.args = (f"Table {self.name!r}: {error}",)
                raise
            self._converted_frame, self.source_frame = frame, None
        return self._converted_frame

    def check_source_columns(self) -> None:
        """Check the declared column names now, if the source is in memory."""
        if isinstance(self.source, pl.DataFrame):
            self._check_columns(self.source.columns)
        elif isinstance(self.source, pa.Table):
            self._check_columns(self.source.column_names)

    def reuse_frame(self, other: Table) -> None:
        """Take the rows that `other` has read from the same source, unless their types differ from the saved ones."""
        if other._frame is not None and set(other.ignore) <= set(self.ignore):
            types = {values.name: get_column_type(values) for values in other._frame}
            if all(types.get(name) == saved for name, saved in self._saved_types.items()):
                self.source_frame = other._frame.with_columns(pl.lit(None).alias(name) for name in other.ignore)

    def dump_declarations(self) -> TableSchema:
        """Return the declarations as JSON data, without reading the source."""
        return {
            "primary_key": self.primary_key,
            "time": self.time,
            "foreign_keys": dict(self.foreign_keys),
            "known_at": dict(self.known_at),
            "future": list(self.future),
            "types": {column: dump_options(datatype, True) for column, datatype in self.types.items()},
            "ignore": list(self.ignore),
            "columns": {},
        }

    def dump_schema(self) -> TableSchema:
        """Return the declarations, and the type of each column."""
        schema = self.dump_declarations()
        schema["columns"] = {values.name: get_column_type(values) for values in self.read()}
        return schema

    @classmethod
    def from_schema(cls, schema: TableSchema, source: object) -> Table:
        """Apply the result of `dump_schema` to a source, which is not read yet."""
        table = cls(
            source,
            schema["primary_key"],
            schema["time"],
            schema["foreign_keys"],
            schema["known_at"],
            schema["future"],
            {column: load_node(datatype) for column, datatype in schema["types"].items()},
            schema["ignore"],
        )
        table._saved_types = {name: saved for name, saved in schema["columns"].items() if name not in table.ignore}
        return table

    def _check_declarations(self) -> None:
        for column, when in self.known_at.items():
            if column in (self.primary_key, self.time):
                raise SchemaError(f"known_at cannot hide {column!r}, which is the table's primary key or time column.")
            if DURATION.fullmatch(when) and not self.time:
                raise SchemaError(f"known_at hides {column!r} for the duration {when!r}, which needs a time column.")
        for column in self.ignore:
            if column in self.key_columns or column in self.time_columns:
                raise SchemaError(f"ignore lists {column!r}, which is declared as a key or time. Remove one of them.")

    def _check_columns(self, columns: Collection[str]) -> None:
        declared = {
            "primary_key": [self.primary_key] if self.primary_key else [],
            "time": [self.time] if self.time else [],
            "foreign_keys": self.foreign_keys,
            "future": self.future,
            "known_at": self.time_columns,
        }
        if not self._saved_types:  # After training, a column that is not used may be absent.
            declared |= {"known_at": [*self.time_columns, *self.known_at], "types": self.types, "ignore": self.ignore}
        for option, names in declared.items():
            for name in names:
                if name not in columns:
                    hint = suggest_name(name, columns) or f" Its columns are {list(columns)!r:.300}."
                    message = f"Table {self.name!r} has no column {name!r}, which its {option} names.{hint}"
                    raise SchemaError(message)

    def _get_parse_types(self) -> dict[str, ParseType]:
        """Return how to parse the columns of a text file. A column of integers may gain fractions, so it is "auto"."""
        labels = [*self.key_columns, *(name for name, datatype in self.types.items() if datatype.type in LABEL_TYPES)]
        parse_types: dict[str, ParseType] = dict.fromkeys(labels, "label")
        parse_types |= {
            name: saved
            for name, saved in self._saved_types.items()
            # A declared time may be a period such as 2024-03, which `_convert_column` parses.
            if saved not in ("integer", "auto") and name not in self.time_columns
        }
        for name, datatype in self.types.items():
            if datatype.type in ("time", "text"):
                parse_types[name] = "label" if datatype.type == "time" else "text"
        return parse_types | dict.fromkeys(self.ignore, "text")

    def _convert_column(self, values: pl.Series) -> pl.Series:
        name, datatype = values.name, self.types.get(values.name)
        if datatype is not None and datatype.type == "time":
            pattern = getattr(datatype, "pattern", None)
            if values.dtype.is_numeric() and not pattern:
                return convert_numeric_times(values)
            return parse_time_column(values.cast(pl.String) if values.dtype.is_integer() else values, pattern)
        if name in self.key_columns:
            values = parse_float_keys(values)
        if name in self.time_columns:
            values = parse_time_column(values) if values.count() or name not in self._saved_types else values
        if name in self._saved_types and (name not in self.key_columns or not values.count()):
            return conform_column(values, self._saved_types[name])
        return parse_text_times(values) if datatype is None else values

    def _check_primary_key(self, frame: pl.DataFrame) -> None:
        if self.primary_key is None:
            return
        keys = frame[self.primary_key]
        if keys.has_nulls():
            row = keys.is_null().arg_true()[0]
            problem = f"is null in row {row}. Fill it in or remove the row."
        elif keys.n_unique() < len(keys):
            row = keys.is_first_distinct().not_().arg_true()[0]
            problem = f"repeats the value {keys[row]!r} in row {row}. Remove the duplicate, or declare another key."
        else:
            return
        raise DataError(f"The primary key {keys.name!r} {problem}", field=keys.name, row=row)

    def __repr__(self) -> str:
        options = ["primary_key", "time", "foreign_keys", "known_at", "future", "types", "ignore"]
        values = {option: getattr(self, option) for option in options}
        return f"Table({', '.join(f'{name}={value!r}' for name, value in values.items() if value or value is False)})"


def build_datatype(column: str, datatype: object) -> Datatype:
    """Return the instance for a datatype that is given as an instance, a class or a name."""
    if isinstance(datatype, str):
        datatype = get_node_type(datatype.lower())
    if isinstance(datatype, type) and issubclass(datatype, Datatype):
        try:
            return datatype()
        except SchemaError as error:
            raise SchemaError(f"types[{column!r}]: {error} Pass an instance with that option.") from None
    if not isinstance(datatype, Datatype):
        raise SchemaError(f"types[{column!r}] must be a datatype such as rf.Category, not {datatype!r}.")
    return datatype
