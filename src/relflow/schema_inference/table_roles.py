"""What the roles that `snapshots` and `nest` store in a table imply for its schema."""

from collections.abc import Sequence

from relflow.schema_inference.columns import Column, iter_columns
from relflow.tables.roles import ColumnRoles


def exclude_entity_and_labels(roots: Sequence[Column], roles: ColumnRoles) -> None:
    """Leave out the entity's id and each label that is not a target."""
    for column in roots:
        if column.is_final or column.contains_target:
            continue
        if column.member_path[0] in roles.entity:
            column.exclude_from_schema("the entity's id")
            column.is_identifier = column.is_final = True
        elif column.member_path[0] in roles.labels:
            column.exclude_from_schema("a label, which is computed from events after the cutoff")
            column.is_final = True


def find_time_columns(roots: Sequence[Column], roles: ColumnRoles) -> list[Column]:
    """Return the cutoff, the columns that date the items of a list, and those that are declared known in advance."""
    paths = {(*list_roles.path, list_roles.time) for list_roles in roles.lists} | {*roles.future, (roles.cutoff,)}
    return [column for column in iter_columns(roots) if column.path in paths]


def apply_list_roles(roots: Sequence[Column], roles: ColumnRoles) -> None:
    """Declare the history limit of each list, and the times that may be later than the cutoff."""
    columns = {column.path: column for column in iter_columns(roots)}
    for path in roles.future:
        if path in columns and columns[path].type_name == "time":
            columns[path].options.setdefault("future", True)
    for list_roles in roles.lists:
        branch = columns.get(list_roles.path)
        if branch is None or branch.type_name != "branch" or branch.list_lengths is None:
            continue
        # Longer lists mean that the table was changed after `nest`, so the limit no longer describes it.
        if list_roles.last and branch.list_lengths.max(initial=0) <= list_roles.last:
            branch.options |= {"length": list_roles.last, "overflow": "tail"}
