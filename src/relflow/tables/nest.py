"""Joining related tables into nested records, each as it stood at its own cutoff."""

from dataclasses import replace
from typing import Literal

import numpy as np
import pyarrow as pa

from relflow.errors import SchemaError
from relflow.tables.input_table import InputTable
from relflow.tables.join import Join, append_joins
from relflow.tables.related import Related, check_related
from relflow.tables.roles import DEFAULT_CUTOFF


def nest(table: object, /, *, cutoff: str | Literal[False] | None = None, **related: Related) -> pa.Table:
    """One record for each row of `table`, in order, with a list of items for each related table.

    `cutoff` names the column with each record's moment: an item is kept when `cutoff - within <= time < cutoff`,
    at every depth. It defaults to the cutoff that the table remembers. `cutoff=False` asks for a plain nesting join.
    """
    check_related(related, ["cutoff"])
    if not (cutoff is None or cutoff is False or isinstance(cutoff, str)):
        raise SchemaError(f"cutoff={cutoff!r} must be a column name, or False for a plain join.")
    root = InputTable(table, "the root table", [key for each in related.values() for key in each.parent_keys], [cutoff])
    roles, cutoffs = root.roles, None
    if cutoff is None and not root.table.num_rows and DEFAULT_CUTOFF in root.table.column_names:
        cutoff = roles.cutoff or DEFAULT_CUTOFF  # A frame with no rows has no value in its roles column.
    if cutoff_column := (roles.cutoff if cutoff is None else cutoff):
        cutoffs = root.read_times(cutoff_column).require_complete()
        cutoffs = replace(cutoffs, zone=cutoffs.zone and (roles.zone or cutoffs.zone))
        roles = replace(roles, cutoff=cutoff_column, zone=cutoffs.zone)
    elif cutoff is None:
        _require_no_time(related, root)

    joins = [Join(name, name, each, root, cutoffs) for name, each in related.items()]
    columns = dict(zip(root.table.column_names, root.table.columns, strict=True))
    rows = dict.fromkeys(columns, pa.array(np.arange(root.table.num_rows)))
    append_joins(columns, joins, rows, root.table.num_rows, None if cutoffs is None else cutoffs.values)
    for join in joins:
        roles = roles.merge(join.get_roles())
    return roles.attach(pa.table(columns, metadata=root.table.schema.metadata))


def _require_no_time(related: dict[str, Related], root: InputTable) -> None:
    """With no cutoff, refuse any sign that the join was meant to be point-in-time: it would include the future."""
    fix = "Pass cutoff= with the column that holds each record's moment, or cutoff=False for a plain join."
    for name, each in related.items():
        if each.time:
            raise SchemaError(f"{name} has time={each.time!r}, but the root table has no cutoff. {fix}")
        _require_no_time(each.children, root)
        if (DEFAULT_CUTOFF in root.table.column_names or root.roles.entity or root.roles.labels) and not each.is_static:
            raise SchemaError(f"The root table looks like snapshots, but its cutoff column is not known. {fix}")
