"""A source read for `nest`, `snapshots` or `split`, with what is needed to match its keys to another's."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from relflow.errors import DataError
from relflow.io.cell_parsing import infer_text_column
from relflow.io.readers import ParseType
from relflow.io.sources import as_table, is_text_source
from relflow.tables.roles import ColumnRoles, drop_roles_columns
from relflow.tables.time_index import read_time_column, select_columns
from relflow.tables.timestamps import TEXT_TYPES, Timestamps

# How pandas writes integers to CSV when one of them is missing.
INTEGRAL_FLOAT = r"^(-?(?:0|[1-9][0-9]*))\.0$"
# In microseconds. Every UTC offset is a multiple of it.
QUARTER_HOUR = 900_000_000


class InputTable:
    """A whole source as an Arrow `table`, without its roles column.

    `description` names it in errors. In CSV and xlsx, `keys` are parsed losslessly, so that `1.10` and `1.1` stay
    distinct, and the header matches `keys` and `other_names` in any letter case.
    """

    def __init__(
        self, source: object, description: str, keys: Sequence[str] = (), other_names: Iterable[object] = ()
    ) -> None:
        parse_types: dict[str, ParseType] = {name: "auto" for name in other_names if isinstance(name, str)}
        for name in keys:
            parse_types[name] = "label"
        table = as_table(source, parse_types or None)
        self.source, self.description = source, description
        self.is_text_file = is_text_source(source)
        self.roles = ColumnRoles.read(table, follow_renames=True)
        self.table = drop_roles_columns(table)
        if self.is_text_file:
            for name in keys:
                index = self.table.schema.get_field_index(name)
                self.table = self.table.set_column(index, name, _parse_date_keys(self.get_column(name), name))

    def select(self, names: Sequence[str]) -> pa.Table:
        return select_columns(self.table, names, self.description)

    def get_column(self, name: str) -> pa.ChunkedArray:
        return self.select([name])[0]

    def read_times(self, name: str) -> Timestamps:
        times = read_time_column(self.table, name, self.description)
        if self.is_text_file and times.zone and times.utc_offsets is None and times.values.min() % QUARTER_HOUR == 0:
            # The reader converts offsets to UTC, after which local midnights can no longer be recognised as dates.
            with suppress(DataError):
                return read_time_column(as_table(self.source, {name: "text"}), name, self.description)
        return times


def select_join_keys(
    left: InputTable, left_names: Sequence[str], right: InputTable, right_names: Sequence[str]
) -> tuple[pa.Table, pa.Table]:
    """The key columns of both sides of a join. A text file holds no types, so its keys follow the other side's."""
    keys = [left.select(left_names), right.select(right_names)]
    if not (left.is_text_file or right.is_text_file):
        return keys[0], keys[1]
    for index in range(len(left_names)):
        for text_side, other_side in ((0, 1), (1, 0)):
            text, other = keys[text_side][index], keys[other_side][index]
            if text.type not in TEXT_TYPES or not (
                pa.types.is_primitive(other.type) or pa.types.is_decimal(other.type)
            ):
                continue
            if pa.types.is_integer(other.type):
                digits = pc.replace_substring_regex(text.cast(pa.large_string()), INTEGRAL_FLOAT, r"\1")
                columns = {text_side: digits, other_side: other.cast(pa.large_string())}
            else:
                columns = {text_side: infer_text_column(text.combine_chunks(), keys[text_side].column_names[index])}
            for side, column in columns.items():
                keys[side] = keys[side].set_column(index, keys[side].column_names[index], column)
    return keys[0], keys[1]


def _parse_date_keys(keys: pa.ChunkedArray, name: str) -> pa.Array | pa.ChunkedArray:
    """Text keys as dates or timestamps if they all are, so that two files may spell them differently."""
    if keys.type not in TEXT_TYPES:
        return keys
    try:
        parsed = infer_text_column(keys.combine_chunks(), name)
    except DataError:
        return keys
    return parsed if pa.types.is_temporal(parsed.type) and parsed.null_count == keys.null_count else keys
