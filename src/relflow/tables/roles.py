"""Column roles: what a table remembers about how it was built.

Roles are stored as text in the constant column `ROLES_COLUMN`, which survives Polars, pandas, dicts and text files.
A copy in the Arrow schema's metadata survives `Table.select`.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from difflib import SequenceMatcher
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from relflow.errors import DataError
from relflow.io.projection import ROLES_COLUMN, is_roles_column
from relflow.tables.durations import estimate_duration

if TYPE_CHECKING:
    import pandas as pd

type Tabular = pa.Table | pa.RecordBatch | pd.DataFrame | Sequence[Mapping[str, object]]

# The name of the cutoff column that `snapshots` makes.
DEFAULT_CUTOFF = "as_of"
METADATA_KEY = b"relflow.roles"
# Keeps readers of text files from parsing the value as a JSON object.
TEXT_PREFIX = "roles:"


@dataclass(frozen=True)
class ListRoles:
    """How `nest` built one list column, whose items are in ascending order of `time`."""

    path: tuple[str, ...]  # Column names from the root, such as ("orders", "lines").
    time: str | None = None  # May be absent from the items, if `columns=` left it out.
    last: int | None = None
    within: str | None = None


@dataclass(frozen=True)
class ColumnRoles:
    """The columns that hold a table's cutoff, entity and labels, and how its lists were built."""

    cutoff: str | None = None
    entity: tuple[str, ...] = ()
    horizon: str | None = None  # How far past the cutoff the labels look.
    labels: tuple[str, ...] = ()
    zone: str | None = None  # The cutoff's time zone, whose calendar `horizon` and `within` follow.
    lists: tuple[ListRoles, ...] = ()
    future: tuple[tuple[str, ...], ...] = ()  # Paths of the timestamps that are known in advance.
    # The table's columns in order, when the roles were attached. Renames are detected from it.
    columns: tuple[str, ...] = field(default=(), compare=False)

    @classmethod
    def read(cls, data: Tabular, *, follow_renames: bool = False) -> ColumnRoles:
        """The roles stored in a table, a pandas frame or dicts, without those of columns that have been dropped.

        `follow_renames` moves a role to the column that took its position, so `data` must not be a projection.
        """
        if isinstance(data, Sequence):
            records = [record for record in data if isinstance(record, Mapping)]
            names = list(dict.fromkeys(name for record in records for name in record))
            texts = [record.get(name) for name in filter(is_roles_column, names) for record in records]
        elif isinstance(data, pa.Table | pa.RecordBatch):
            names = data.column_names
            texts = [text for name in filter(is_roles_column, names) for text in data[name].unique().to_pylist()]
            if not any(texts):
                texts = [(data.schema.metadata or {}).get(METADATA_KEY, b"").decode()]
        else:
            names = list(data.columns)
            texts = [text for name in filter(is_roles_column, names) for text in data[name].unique()]
        roles = cls()
        for text in sorted({text for text in texts if isinstance(text, str) and text}):
            saved = cls.parse(text)
            if follow_renames:
                saved = saved.rename_columns(saved.find_renames(names))
            roles = roles.merge(saved.restrict_to(set(names)))
        return roles

    @classmethod
    def parse(cls, text: str) -> ColumnRoles:
        """The inverse of `serialize`."""
        try:
            values = json.loads(text.removeprefix(TEXT_PREFIX))
            saved = cls(**values)
            lists = [ListRoles(**each | {"path": tuple(each["path"])}) for each in values.get("lists", ())]
            return replace(
                saved,
                entity=tuple(saved.entity),
                labels=tuple(saved.labels),
                lists=tuple(lists),
                future=tuple(map(tuple, saved.future)),
                columns=tuple(saved.columns),
            )
        except (TypeError, ValueError, KeyError) as error:
            message = f"The column {ROLES_COLUMN!r} holds {text!r:.80}, which relflow did not write. Rebuild the table."
            raise DataError(message, field=ROLES_COLUMN) from error

    def serialize(self) -> str:
        """Compact text, since text files repeat it in every row."""
        values = asdict(self, dict_factory=lambda pairs: {name: value for name, value in pairs if value})
        return TEXT_PREFIX + json.dumps(values, separators=(",", ":"))

    def find_renames(self, names: Sequence[str]) -> dict[str, str]:
        """Map each name of `columns` that is absent from `names` to the new name in its position, if there is one.

        Tools append new columns after the roles column, so dropping one column and adding another is not a rename.
        """
        original_names = list(takewhile(lambda name: not is_roles_column(name), names))
        renames: dict[str, str] = {}
        if len(original_names) == len(names) or set(self.columns) <= set(names):
            return renames
        removed, added = set(self.columns) - set(names), set(names) - set(self.columns)
        matcher = SequenceMatcher(None, self.columns, original_names, autojunk=False)
        for _, old_start, old_stop, new_start, new_stop in matcher.get_opcodes():
            old = [name for name in self.columns[old_start:old_stop] if name in removed]
            new = [name for name in original_names[new_start:new_stop] if name in added]
            # Among adjacent labels it does not matter which were renamed and which were dropped.
            if len(new) == len(old) or (len(new) < len(old) and set(old) <= set(self.labels)):
                renames.update(zip(old, new, strict=False))
            elif new and (labels := [name for name in old if name in self.labels]):
                raise DataError(
                    f"The table has the new columns {new} where it had the labels {labels}, so one may be a renamed "
                    f"label. Restore each label's name, and move any other new column after {ROLES_COLUMN!r}.",
                    field=new[0],
                )
        return renames

    def rename_columns(self, renames: Mapping[str, str]) -> ColumnRoles:
        def rename_path(path: tuple[str, ...]) -> tuple[str, ...]:
            return (renames.get(path[0], path[0]), *path[1:])

        return replace(
            self,
            cutoff=self.cutoff and renames.get(self.cutoff, self.cutoff),
            entity=tuple(renames.get(name, name) for name in self.entity),
            labels=tuple(renames.get(name, name) for name in self.labels),
            lists=tuple(replace(each, path=rename_path(each.path)) for each in self.lists),
            future=tuple(map(rename_path, self.future)),
        )

    def restrict_to(self, names: set[str]) -> ColumnRoles:
        """These roles, without those of columns that are not in `names`."""
        return replace(
            self,
            cutoff=self.cutoff if self.cutoff in names else None,
            entity=self.entity if names.issuperset(self.entity) else (),
            labels=tuple(name for name in self.labels if name in names),
            lists=tuple(each for each in self.lists if each.path[0] in names),
            future=tuple(path for path in self.future if path[0] in names),
        )

    def merge(self, other: ColumnRoles) -> ColumnRoles:
        """The roles of two tables that were concatenated or joined: all their labels, and the longer horizon."""
        if self.cutoff and other.cutoff and self.cutoff != other.cutoff:
            raise DataError(
                f"The table combines rows with the cutoff {self.cutoff!r} and rows with the cutoff {other.cutoff!r}. "
                "Build both parts with the same cutoff column.",
                field=ROLES_COLUMN,
            )
        return ColumnRoles(
            cutoff=self.cutoff or other.cutoff,
            entity=self.entity or other.entity,
            horizon=max(filter(None, (self.horizon, other.horizon)), key=estimate_duration, default=None),
            labels=tuple(dict.fromkeys(self.labels + other.labels)),
            zone=self.zone or other.zone,
            lists=tuple({each.path: each for each in self.lists + other.lists}.values()),
            future=tuple(dict.fromkeys(self.future + other.future)),
        )

    def attach(self, table: pa.Table) -> pa.Table:
        """`table` with these roles in place of any earlier ones. Empty roles add no column."""
        table = drop_roles_columns(table)
        metadata = {key: value for key, value in (table.schema.metadata or {}).items() if key != METADATA_KEY}
        if self != ColumnRoles():
            metadata[METADATA_KEY] = text = replace(self, columns=tuple(table.column_names)).serialize()
            column = pa.DictionaryArray.from_arrays(np.zeros(table.num_rows, np.int32), [text])
            table = table.append_column(ROLES_COLUMN, column)
        return table.replace_schema_metadata(metadata or None)


def drop_roles_columns(table: pa.Table) -> pa.Table:
    return table.drop_columns(list(filter(is_roles_column, table.column_names)))
