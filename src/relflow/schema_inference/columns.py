"""The columns of a sample at every depth, each with the datatype that is proposed for it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa

from relflow.errors import DataError, SchemaError, suggest_name
from relflow.io.arrow_types import to_polars_compatible
from relflow.time_parsing import split_words

# The name of the field that reads the elements of a list of scalars.
ELEMENT_NAME = "value"
ID_WORDS = frozenset({"id", "uuid", "guid", "key", "sku", "zip", "code", "zipcode", "postcode"})


@dataclass(eq=False)
class Column:
    """One column of the sample, with N values.

    Attributes:
        list_path: The steps from the record to the list that holds the column. Empty at the root.
        member_path: The steps from that list's item to the column, through structs.
        values: The scalars [N]. Empty for a list column.
        record_index: The record [N] of each value.
        list_lengths: For a list column, the length of each non-null list.
        children: For a list column, the columns of its items.
        error: Why the values cannot be read as one type.
        type_name: The proposed node type, such as "number". None leaves the column out.
        options: The options of the proposed node.
        reason: Why the column has that type, or is left out.
        is_final: Whether the caller or the table's roles chose the type, so that no heuristic changes it.
        is_identifier: Whether the values are ids, too rare to learn an embedding for each.
    """

    list_path: tuple[str, ...]
    member_path: tuple[str, ...]
    values: pa.Array
    record_index: np.ndarray
    list_lengths: np.ndarray | None = None
    children: list[Column] = field(default_factory=list)
    error: DataError | None = None
    type_name: str | None = None
    options: dict[str, object] = field(default_factory=dict)
    reason: str = ""
    is_target: bool = False
    is_final: bool = False
    is_identifier: bool = False

    @property
    def name(self) -> str:
        """The field's name within its branch."""
        return ".".join(self.member_path)

    @property
    def path(self) -> tuple[str, ...]:
        return self.list_path + self.member_path

    @property
    def dotted_path(self) -> str:
        return ".".join(self.path)

    @property
    def is_input(self) -> bool:
        return self.type_name not in (None, "branch") and not self.is_target

    @property
    def contains_target(self) -> bool:
        return any(column.is_target for column in iter_columns([self]))

    @property
    def element(self) -> Column | None:
        """The column of the elements, if this is a list of scalars."""
        is_scalar_list = "values" in self.options and self.children and self.children[0].list_lengths is None
        return self.children[0] if is_scalar_list else None

    @cached_property
    def name_words(self) -> list[str]:
        """The lowercase words of the last path step, in snake case or camel case."""
        return split_words(self.member_path[-1])

    @property
    def has_id_name(self) -> bool:
        return bool(self.name_words) and self.name_words[-1] in ID_WORDS

    @cached_property
    def series(self) -> pl.Series:
        """The values, with NaN and blank strings as null."""
        series = pl.Series(to_polars_compatible(self.values))
        if series.dtype == pl.String:
            return series.set(series.str.strip_chars() == "", None)
        return series.fill_nan(None) if series.dtype.is_float() else series

    def propose_type(self, type_name: str, reason: str, **options: object) -> None:
        """Replace the proposal. Only a branch keeps its children."""
        self.type_name, self.reason, self.options = type_name, reason, options
        if type_name != "branch":
            self.children = []

    def exclude_from_schema(self, reason: str) -> None:
        self.type_name, self.reason, self.children = None, reason, []


def iter_columns(columns: Sequence[Column]) -> Iterator[Column]:
    """Yield `columns` and their descendants, parents first."""
    for column in columns:
        yield column
        yield from iter_columns(column.children)


class ColumnIndex:
    """Looks up columns by a dotted or slashed path, for the options of `infer`."""

    def __init__(self, roots: Sequence[Column]) -> None:
        self.columns: dict[str, Column] = {}
        self.struct_members: dict[str, list[Column]] = defaultdict(list)
        for column in iter_columns(roots):
            for separator in "./":
                self.columns.setdefault(separator.join(column.path), column)
            for depth in range(len(column.list_path) + 1, len(column.path)):
                for name in {separator.join(column.path[:depth]) for separator in "./"}:
                    self.struct_members[name].append(column)

    def find_columns(self, name: str, option: str) -> list[Column]:
        """Return the column called `name`, or else the members of the struct called `name`."""
        for candidate in (name, name.removeprefix("/")):
            if candidate in self.columns:
                return [self.columns[candidate]]
            if candidate in self.struct_members:
                return self.struct_members[candidate]
        paths = list(dict.fromkeys(column.dotted_path for column in self.columns.values()))
        listing = f" It has {', '.join(map(repr, paths[:20]))}{' and more' * (len(paths) > 20)}."
        raise SchemaError(f"The data has no column {name!r} for {option}=.{suggest_name(name, paths) or listing}")

    def find_column(self, name: str, option: str) -> Column:
        """Return the column called `name`, which must not be a struct."""
        column = self.find_columns(name, option)[0]
        if column is not self.columns.get(name, self.columns.get(name.removeprefix("/"))):
            raise make_nested_column_error(name, option, column)
        return column


def make_nested_column_error(name: str, option: str, column: Column) -> SchemaError:
    leaf = next(descendant for descendant in iter_columns([column]) if not descendant.children)
    return SchemaError(f"{option}={name!r} names a nested column. Name a field in it, such as {leaf.dotted_path!r}.")
