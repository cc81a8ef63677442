"""Encoding one leaf's Arrow values with its datatype, and tracking which are null or unusable."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from relflow.datatypes.base import BadValue, Datatype
from relflow.datatypes.stats import FieldStats
from relflow.encoding.masking import Flags
from relflow.encoding.records import EncodedColumn, concat_values, take_values
from relflow.io.cursor import get_null_mask, normalize_array
from relflow.schema.masks import ValueState

# Values of one Arrow type, with their rows in the column. None stands for all rows.
type TypedPart = tuple[np.ndarray | None, pa.Array]


def encode_column(
    leaf: Datatype, stats: FieldStats, values: pa.Array, absent: np.ndarray | None, unread: Flags, learn: bool
) -> EncodedColumn:
    """Encode `values`, apart from the `unread` rows. With `learn`, the leaf's state is updated from them first."""
    size, state = len(values), stats.state
    part_rows, encoded_parts = [], []
    for rows, part in split_by_type(values, unread):
        try:
            if (validated := leaf.validate_values(part)) is not part:
                rows, part = drop_nulls(rows, validated)
            if len(part):
                if learn:
                    leaf.learn(part, state)
                encoded_parts.append(leaf.encode(part, state))
                part_rows.append(rows)
        except BadValue as error:
            raise BadValue(error.index if rows is None else int(rows[error.index]), error.reason) from None
    if part_rows and part_rows[0] is None:
        raw, states = encoded_parts[0], None
    else:
        raw, states = None, np.full(size, ValueState.null, np.uint8)
        if encoded_parts:
            valued_rows, source_index = concat_values(part_rows), np.zeros(size, np.int64)
            states[valued_rows], source_index[valued_rows] = ValueState.valued, np.arange(len(valued_rows))
            raw = take_values(concat_values(encoded_parts), source_index)
        if absent is not None:
            states[absent] = ValueState.padded
        if not leaf.nullable and (is_null := (states == ValueState.null) & np.logical_not(unread)).any():
            raise BadValue(int(is_null.argmax()), "this field is declared with nullable=False")
    if raw is not None and (usable := leaf.get_content_mask(raw)) is not None and np.count_nonzero(usable) < size:
        states = np.zeros(size, np.uint8) if states is None else states
        states[~usable & (states == ValueState.valued)] = ValueState.other
        raw = take_values(raw, np.where(usable, np.arange(size), usable.argmax())) if usable.any() else None
    return EncodedColumn(raw, states)


def split_by_type(values: pa.Array, unread: Flags) -> list[TypedPart]:
    """Return the non-null values that are not `unread`, in nonempty parts of one type each."""
    if unread is True:
        return []
    parts = []
    for rows, part in iter_union_members(values) if isinstance(values, pa.UnionArray) else [(None, values)]:
        if isinstance(unread, np.ndarray):
            rows = np.arange(len(part)) if rows is None else rows
            rows, part = rows[~unread[rows]], part.filter(~unread[rows])
        rows, part = drop_nulls(rows, part)
        if len(part):
            parts.append((rows, part))
    return parts


def iter_union_members(values: pa.UnionArray) -> Iterator[TypedPart]:
    # Arrow's accessors for these two buffers ignore slicing.
    type_codes, member_offsets = (
        np.frombuffer(buffer, dtype)[values.offset : values.offset + len(values)]
        for buffer, dtype in zip(values.buffers()[1:3], (np.int8, np.int32), strict=True)
    )
    for type_code in range(values.type.num_fields):
        rows = np.flatnonzero(type_codes == type_code)
        yield rows, normalize_array(values.field(type_code)).take(member_offsets[rows])


def drop_nulls(rows: np.ndarray | None, part: pa.Array) -> TypedPart:
    """Drop nulls and NaN, which is how pandas represents them."""
    if isinstance(part, pa.FloatingPointArray):
        is_null = np.isnan(part.to_numpy(zero_copy_only=False))
        if not np.count_nonzero(is_null):
            return rows, part
    elif part.null_count:
        is_null = get_null_mask(part)
    else:
        return rows, part
    return np.flatnonzero(~is_null) if rows is None else rows[~is_null], part.filter(~is_null)
