"""The columns and nested members to read from a source, and how to parse them from text."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from relflow.errors import DataError, find_nearest_name
from relflow.schema.query import Each, Path

# The constant column that records the cutoff, entity, horizon and label columns of a table.
ROLES_COLUMN = "__relflow__"
# The key of the same roles in Arrow schema metadata.
ROLES_METADATA_KEY = b"relflow.roles"

# The columns to read, each with the parse type of its text cells: "number", "integer", "boolean", "time", "label",
# "list", "text" or "auto". None reads every column as "auto".
type ParseTypes = Mapping[str, str] | None
# By column name, the decimal mark ("." or ",") or the date order ("dmy" or "mdy") of its text cells.
type TextFormats = dict[str, str]


class AllColumns(dict[str, str]):
    """Parse types for some columns, when the other columns are read too."""


def is_roles_column(name: object) -> bool:
    """Whether `name` is `ROLES_COLUMN` in any letter case, or a copy to which a join added a suffix."""
    return isinstance(name, str) and name.lower().startswith(ROLES_COLUMN)


def select_columns(
    parse_types: ParseTypes, column_names: Collection[str], metadata: Mapping[bytes, bytes] | None = None
) -> list[str] | None:
    """The columns to read, or None for all.

    All are read if one is missing, so that the error can suggest a name. All are also read if there are roles,
    because the split needs the cutoff and entity columns that they name even if the schema does not.
    """
    if not parse_types or isinstance(parse_types, AllColumns) or not parse_types.keys() <= set(column_names):
        return None
    has_roles = any(map(is_roles_column, column_names)) or ROLES_METADATA_KEY in (metadata or {})
    return None if has_roles else list(parse_types)


@dataclass
class ColumnProjection:
    """A tree of the members and list elements to read. A node with neither reads the whole value."""

    members: dict[str, ColumnProjection] = field(default_factory=dict)
    element: ColumnProjection | None = None
    # Whether a query subscripts the value with an integer, which may be a list index or a map key.
    is_subscripted: bool = False
    # The parse type of text cells.
    parse_type: str = "auto"
    # Whether a dict may lack the key.
    is_optional: bool = True
    # Members that the schema declares but that are not read. They are never reported as misspellings.
    unread_keys: set[str | None] = field(default_factory=set)
    # Whether the other records of a part may show that two similar keys are distinct. False at prediction.
    compares_records: bool = False
    # Whether the key is known to exist, and the error to raise if some dict lacks it and none has it.
    is_found: bool = False
    missing_error: DataError | None = None
    # Root only. The formats of the training files, which decide cells such as 1.234 and 01/02/2024 in later files.
    text_formats: TextFormats = field(default_factory=dict)
    # Root only. Whether reading adds the formats that it finds to `text_formats`, in place.
    records_text_formats: bool = False

    def check_found(self) -> None:
        """Raise if some key of the tree was absent from every record."""
        if self.missing_error and not self.is_found:
            raise self.missing_error
        for child in filter(None, (*self.members.values(), self.element)):
            child.check_found()

    def check_file_columns(self, columns_by_file: Mapping[str, Collection[str]]) -> None:
        """Raise if one of several files lacks a member that is required, or that the file misspells."""
        column_sets = {frozenset(columns): name for name, columns in columns_by_file.items()}
        for name, member in self.members.items():
            having = [columns for columns in column_sets if name in columns]
            for columns, file_name in column_sets.items():
                if not having or name in columns:
                    continue
                unknown_names = columns.difference(self.members, self.unread_keys, *having)
                misspelling = find_nearest_name(name, sorted(unknown_names), cutoff=0.8)
                if misspelling or not member.is_optional:
                    fix = f"It has {misspelling!r}: rename that." if misspelling else "Add it, with nulls if unknown."
                    raise DataError(f"{file_name} has no column {name!r}, which other files have. {fix}", field=name)

    def get_or_add_node(self, path: Path) -> ColumnProjection:
        """The node at `path`, which is created if it does not exist."""
        node = self
        for step in path:
            if isinstance(step, str):
                node = node.members.setdefault(step, ColumnProjection())
            elif isinstance(step, int | Each):
                node.is_subscripted |= isinstance(step, int)
                node.element = node.element or ColumnProjection()
                node = node.element
        return node
