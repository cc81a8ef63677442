"""Python dicts and lists to Arrow, reading only the projected members and coercing no value."""

import datetime
import enum
import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from relflow.errors import DataError, find_nearest_name
from relflow.io.arrow_types import combine_chunks
from relflow.io.projection import ColumnProjection, is_roles_column

# Maps the index of a value to its row and its path. It is called only to build an error message.
type Locator = Callable[[int], tuple[int, str]]
# Values from the user's records, whose types are checked at run time.
type Values = Sequence[Any]

NONE_TYPE = type(None)
ARROW_TYPES = {float: pa.float64(), str: pa.string(), int: pa.int64(), bool: pa.bool_(), NONE_TYPE: pa.null()}
LIST_TYPES = (list, tuple, np.ndarray)
CONVERSION_ERRORS = (pa.ArrowException, OverflowError, UnicodeError, TypeError)
# Stands in for a null object, and is compared by identity.
NULL_OBJECT: dict[str, object] = {}


def make_data_error(locate: Locator, index: int, value: object, reason: str) -> DataError:
    row, path = locate(index)
    text = repr(value)
    text = text if len(text) <= 80 else text[:77] + "..."
    return DataError(f"Row {row}{path and ', '}{path} is {text}: {reason}.", field=path or None, row=row)


def make_column_locator(start: int, name: str) -> Locator:
    return lambda index: (start + index, name)


def locate_member(locate: Locator, key: str, index: int) -> tuple[int, str]:
    row, path = locate(index)
    return row, f"{path}.{key}" if path else key


def is_missing(value: object) -> bool:
    """Whether `value` is None, NaN, NaT or pandas' NA."""
    if isinstance(value, float | np.floating | np.datetime64 | np.timedelta64):
        return bool(value != value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def check_records(records: Values, start: int) -> None:
    for index, record in enumerate(records):
        if type(record) is not dict and not isinstance(record, Mapping):
            locate = make_column_locator(start, "")
            raise make_data_error(locate, index, record, "a record must be an object, such as a dict")


def convert_records(records: Values, projection: ColumnProjection, start: int) -> pa.RecordBatch:
    """Convert dicts to a batch. Errors count rows from `start`."""
    check_records(records, start)
    return pa.RecordBatch.from_struct_array(convert_objects(records, projection, make_column_locator(start, "")))


def require_single_type(array: pa.Array, name: str, start: int) -> pa.Array:
    """Convert a union of compatible types to one type, or raise for the first value of a minority type."""
    if not isinstance(array, pa.UnionArray):
        return array
    values, locate = array.to_pylist(), make_column_locator(start, name)
    type_keys = [float if key in ((int, False), (int, True)) else key for key in map(get_type_key, values)]
    # A list with no elements is compatible with a list of any type.
    is_empty = [isinstance(value, list) and all(map(is_missing, value)) for value in values]
    informative_keys = [key for key, empty in zip(type_keys, is_empty, strict=True) if key and not empty]
    majority_key = Counter(informative_keys or filter(None, type_keys)).most_common(1)[0][0]
    for index, key in enumerate(type_keys):
        if key not in (None, majority_key) and not (is_empty[index] and isinstance(majority_key, tuple)):
            raise make_data_error(locate, index, values[index], "other rows hold another type here")
    return convert_homogeneous(values, locate)


def convert_values(values: Values, projection: ColumnProjection, locate: Locator) -> pa.Array:
    if projection.is_subscripted and any(isinstance(value, Mapping) for value in values):
        return convert_maps(values, projection, locate)
    if projection.element is not None:
        return convert_lists(values, projection.element, locate)
    if projection.members or projection.unread_keys:
        return convert_objects(values, projection, locate)
    return convert_scalars(values, locate)


def fill_null_containers(
    values: Values, container_types: tuple[type, ...], fill_value: object, locate: Locator, reason: str
) -> tuple[Values, pa.Array | None]:
    """`values` with `fill_value` for each null, and the null mask if there is a null."""
    if all(issubclass(value_type, container_types) for value_type in set(map(type, values))):
        return values, None
    is_null = [not isinstance(value, container_types) for value in values]
    for index in np.flatnonzero(is_null).tolist():
        if not is_missing(values[index]):
            raise make_data_error(locate, index, values[index], reason)
    return [fill_value if null else value for value, null in zip(values, is_null, strict=True)], pa.array(is_null)


def convert_objects(values: Values, projection: ColumnProjection, locate: Locator) -> pa.Array:
    values, null_mask = fill_null_containers(values, (dict, Mapping), NULL_OBJECT, locate, "it must be an object")
    if not projection.members:
        return pa.array([None if value is NULL_OBJECT else {} for value in values], pa.struct([]))
    columns = []
    for key, member in projection.members.items():
        locate_key = partial(locate_member, locate, key)
        try:
            column = [value[key] for value in values]
            member.is_found |= bool(column)
        except KeyError:
            column = [value.get(key) for value in values]
            check_missing_key(values, key, projection, locate_key)
        columns.append(convert_values(column, member, locate_key))
    return pa.StructArray.from_arrays(columns, list(projection.members), mask=null_mask)


def check_missing_key(values: Values, key: str, projection: ColumnProjection, locate: Locator) -> None:
    """Raise if `key` is required, or if a dict that lacks it holds a misspelling of it. Otherwise it is null."""
    checked_key_sets: set[tuple[object, ...]] = set()
    member = projection.members[key]
    member.is_found = member.is_found or any(key in value for value in values)
    for index, value in enumerate(values):
        if key in value or value is NULL_OBJECT or tuple(value) in checked_key_sets:
            continue
        checked_key_sets.add(tuple(value))
        unknown_keys = [
            other
            for other in value
            if other not in projection.members and other not in projection.unread_keys and not is_roles_column(other)
        ]
        misspelling = find_nearest_name(key, unknown_keys, cutoff=0.8)
        if misspelling and member.compares_records and any(key in other and misspelling in other for other in values):
            misspelling = None  # Two keys of one dict are distinct names.
        if misspelling or not member.is_optional or not (member.is_found or member.missing_error):
            (row, path), nearest_key = locate(index), misspelling or find_nearest_name(key, unknown_keys)
            fix = f"It has {nearest_key!r}: did you mean {key!r}?" if nearest_key else "Give null if it is unknown."
            if misspelling or not member.is_optional:
                raise DataError(f"Row {row} has no {path}. {fix}", field=path, row=row)
            member.missing_error = DataError(f"Row {row} has no {path}, nor has any other. {fix}", field=path, row=row)


def convert_lists(values: Values, element: ColumnProjection, locate: Locator) -> pa.Array:
    """Convert lists. If `element` reads only `key` and `value`, a dict is converted as the list of its entries."""
    if element.members and element.members.keys() <= {"key", "value"}:
        values = [list_entries(value) if isinstance(value, Mapping) else value for value in values]
    values, null_mask = fill_null_containers(values, LIST_TYPES, (), locate, "it must be a list")
    offsets = np.zeros(len(values) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, values), np.int64, len(values)), out=offsets[1:])

    def locate_element(index: int) -> tuple[int, str]:
        parent_index = int(offsets.searchsorted(index, "right")) - 1
        row, path = locate(parent_index)
        return row, f"{path}[{index - offsets[parent_index]}]"

    elements = convert_values(list(chain.from_iterable(values)), element, locate_element)
    return pa.LargeListArray.from_arrays(offsets, elements, mask=null_mask)


def list_entries(mapping: Mapping[object, object]) -> list[dict[str, object]]:
    return [{"key": key, "value": value} for key, value in mapping.items() if value is not None]


def convert_maps(values: Values, projection: ColumnProjection, locate: Locator) -> pa.Array:
    """Convert dicts that a query subscripts with an integer or a Boolean."""
    values, null_mask = fill_null_containers(values, (Mapping,), NULL_OBJECT, locate, "it must be a map")
    keys = convert_lists([list(value) for value in values], ColumnProjection(), locate)
    items = convert_lists([list(value.values()) for value in values], projection.element or ColumnProjection(), locate)
    return pa.MapArray.from_arrays(keys.offsets.cast(pa.int32()), keys.values, items.values, mask=null_mask)


def convert_scalars(values: Values, locate: Locator) -> pa.Array:
    """Convert whole values. Mixed types become a union, since Arrow would coerce them to the first value's type."""
    value_types = set(map(type, values)) - {NONE_TYPE} or {NONE_TYPE}
    if len(value_types) == 1 and (value_type := next(iter(value_types))) in ARROW_TYPES:
        return convert_homogeneous(values, locate, ARROW_TYPES[value_type])
    if any(issubclass(each, enum.Enum | uuid.UUID | np.datetime64 | np.timedelta64) for each in value_types):
        values = list(map(normalize_value, values))
    rows_by_type: dict[object, list[int]] = {}
    for index, value in enumerate(values):
        rows_by_type.setdefault(get_type_key(value), []).append(index)
    if len(rows_by_type.keys() - {None}) <= 1:
        return convert_homogeneous([None if is_missing(value) else value for value in values], locate)
    type_codes, child_offsets, children = np.empty(len(values), np.int8), np.empty(len(values), np.int32), []
    for type_code, (type_key, rows) in enumerate(rows_by_type.items()):
        type_codes[rows], child_offsets[rows] = type_code, np.arange(len(rows))
        members = [None if type_key is None else values[row] for row in rows]
        children.append(convert_homogeneous(members, partial(locate_subset, locate, rows)))
    return pa.UnionArray.from_dense(pa.array(type_codes), pa.array(child_offsets), children)


def locate_subset(locate: Locator, rows: list[int], index: int) -> tuple[int, str]:
    return locate(rows[index])


def normalize_value(value: object) -> object:
    """Replace, at every depth, enums by their values, UUIDs by text, and NumPy times by Python's."""
    if isinstance(value, enum.Enum):
        return normalize_value(value.value)
    if isinstance(value, uuid.UUID):
        return str(value)
    if isinstance(value, np.timedelta64):
        return value.astype("m8[us]").item()
    if isinstance(value, np.datetime64):
        return value.astype("M8[D]" if np.datetime_data(value.dtype)[0] in "YMWD" else "M8[us]").item()
    if isinstance(value, Mapping):
        return {key: normalize_value(member) for key, member in value.items()}
    return list(map(normalize_value, value)) if isinstance(value, LIST_TYPES) else value


def get_type_key(value: object) -> object:
    """A hashable key that is equal for values that one Arrow array holds without coercion."""
    if is_missing(value):
        return None
    if isinstance(value, datetime.datetime):
        return "zoned" if value.tzinfo else "naive"
    if isinstance(value, LIST_TYPES):
        return list, next((get_type_key(member) for member in value if not is_missing(member)), float)
    if type(value) is int and abs(value) > 2**53:
        return int, value >= 2**63
    return float if type(value) is int else value.dtype if isinstance(value, np.generic) else type(value)


def convert_homogeneous(values: Values, locate: Locator, dtype: pa.DataType | None = None) -> pa.Array:
    """Convert values of one type key. Integers of over 64 bits become decimals, and beyond those floats."""
    try:
        return combine_chunks(pa.array(values, dtype))
    except CONVERSION_ERRORS:
        pass
    if all(value is None or type(value) is int for value in values):
        if all(value is None or 0 <= value < 2**64 for value in values):
            return pa.array(values, pa.uint64())
        if (magnitude := max(abs(value or 0) for value in values)) < 10**76:
            return pa.array(values, pa.decimal128(38) if magnitude < 10**38 else pa.decimal256(76))
        return pa.array([value and float(max(-(10**308), min(value, 10**308))) for value in values], pa.float64())
    values = list(map(normalize_value, values))
    try:
        return combine_chunks(pa.array(values))
    except CONVERSION_ERRORS:
        pass
    for index, value in enumerate(values):
        try:
            pa.array([value])
        except CONVERSION_ERRORS as error:
            raise make_data_error(locate, index, value, f"Arrow cannot convert it ({error})") from None
    raise make_data_error(locate, 0, values[0], "other rows hold values of another shape here")
