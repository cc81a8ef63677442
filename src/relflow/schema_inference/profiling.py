"""A sample of records to a tree of columns: structs become their members, and lists get children."""

import numbers
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relflow.errors import DataError
from relflow.io.cursor import normalize_array, to_entry_lists
from relflow.io.projection import ColumnProjection
from relflow.io.python_to_arrow import (
    check_records,
    convert_values,
    is_missing,
    make_data_error,
    require_single_type,
)
from relflow.io.sources import Part, get_column_names, read_columns
from relflow.schema.query import MAX_QUERY_STEPS
from relflow.schema.tree import MAX_DEPTH
from relflow.schema_inference.columns import ELEMENT_NAME, Column
from relflow.tables.roles import is_roles_column

# The most items of one list column to profile.
MAX_ITEMS = 1_000_000
LIST_TYPES = (list, tuple, np.ndarray)
FAMILIES: dict[str, type | tuple[type, ...]] = {"object": Mapping, "list": LIST_TYPES, "string": str}
# The keys of objects are field names if the average object has more than this fraction of all keys.
MAX_KEY_DENSITY = 0.2

type Path = tuple[str, ...]
# Python objects are converted one leaf at a time, so that a member of mixed types does not affect its siblings.
type Values = pa.Array | list[object]


def profile_sample(sample: Part) -> list[Column]:
    """Return the root columns of `sample`."""
    if isinstance(sample, Sequence):
        check_records(sample, 0)
    names = [name for name in get_column_names(sample) if isinstance(name, str) and name and not is_roles_column(name)]
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"The data has the column {duplicates[0]!r} twice. Rename one.", field=duplicates[0])
    record_index = np.arange(len(sample))
    return [
        column for name in names for column in build_columns((), (name,), read_root_values(sample, name), record_index)
    ]


def read_root_values(sample: Part, name: str) -> Values:
    if isinstance(sample, Sequence):
        return [record.get(name) for record in sample]
    if isinstance(sample, pa.Table):
        return sample[name].combine_chunks()
    if sample[name].dtype == object:
        return sample[name].tolist()
    return read_columns(sample[name].to_frame(), [name])[name]


def build_columns(list_path: Path, member_path: Path, values: Values, record_index: np.ndarray) -> list[Column]:
    """Return one column for scalars or lists, and the columns of its members for a struct."""
    column = Column(list_path, member_path, pa.nulls(0), record_index)
    try:
        if len(member_path) > MAX_QUERY_STEPS or len(list_path) > MAX_DEPTH:
            raise DataError(f"{column.dotted_path!r} is nested more deeply than a schema can be.")
        if isinstance(values, pa.UnionArray):
            values = values.to_pylist()
        members = profile_objects(column, values) if isinstance(values, list) else profile_array(column, values)
    except DataError as error:
        column.error, members = error, None
    if members is None:
        column.member_path = member_path or (ELEMENT_NAME,)
        return [column]
    return [
        descendant
        for name, member in members.items()
        if name and not is_roles_column(name)
        for descendant in build_columns(list_path, (*member_path, name), member, record_index)
    ]


def profile_array(column: Column, array: pa.Array) -> dict[str, Values] | None:
    """Return the members of a struct array. Otherwise fill in `column`, and return None."""
    array = normalize_array(array)
    if pa.types.is_map(array.type) or is_keyed_by_ids(array):
        array = to_entry_lists(array)
    if pa.types.is_struct(array.type):
        return dict(zip(array.type.names, array.flatten(), strict=True))
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        rows = select_list_rows(lengths)
        items = (array if len(rows) == len(array) else array.take(rows)).flatten()
        add_items(column, items, lengths, rows, np.asarray(array.is_valid()))
    else:
        column.values = normalize_scalars(array)
    return None


def profile_objects(column: Column, values: list[object]) -> dict[str, Values] | None:
    """Return the members of dicts. Otherwise fill in `column`, and return None."""
    if contains_instance(values, Mapping):
        objects: list[Mapping[object, object]] = replace_nulls(column, values, Mapping, {})
        if not is_keyed_by_ids(values):
            keys = dict.fromkeys(chain.from_iterable(objects))
            return {key: [each.get(key) for each in objects] for key in keys if isinstance(key, str)}
        entries = [[{"key": key, "value": each[key]} for key in each if each[key] is not None] for each in objects]
        add_python_items(column, entries, values)
    elif contains_instance(values, LIST_TYPES):
        add_python_items(column, replace_nulls(column, values, LIST_TYPES, ()), values)
    else:
        convert_scalars(column, values)
    return None


def contains_instance(values: list[object], expected: type | tuple[type, ...]) -> bool:
    return any(issubclass(python_type, expected) for python_type in set(map(type, values)))


def is_keyed_by_ids(values: Values) -> bool:
    """Whether `values` are objects whose keys are data rather than field names, so that they are lists of entries."""
    if isinstance(values, list):
        objects = [value for value in values if isinstance(value, Mapping)]
        key_counts = Counter(key for each in objects for key, member in each.items() if member is not None)
        if not all(isinstance(key, str) for key in key_counts):
            return True
        object_count = len(objects)
    elif pa.types.is_struct(values.type):
        members = zip(values.type.names, values.flatten(), strict=True)
        key_counts = Counter({key: len(member) - member.null_count for key, member in members})
        key_counts, object_count = +key_counts, len(values) - values.null_count
    else:
        return False
    key_count = len(key_counts)
    if key_count <= 10 or key_counts.total() > MAX_KEY_DENSITY * key_count * object_count:
        return False
    has_id_keys = sum(any(map(str.isdigit, key)) for key in key_counts) > 0.8 * key_count
    return key_count > 1000 or ((has_id_keys or key_count > 100) and len(set(iter_member_families(values))) == 1)


def iter_member_families(objects: Values) -> Iterator[str]:
    """Yield "object", "list", "string" or "number" for the non-null members of `objects`."""
    if isinstance(objects, list):
        members = (member for each in objects if isinstance(each, Mapping) for member in each.values())
    else:
        members = (member[0].as_py() for member in map(pc.drop_null, objects.flatten()) if len(member))
    for member in members:
        if not is_missing(member):
            yield next((name for name, expected in FAMILIES.items() if isinstance(member, expected)), "number")


def replace_nulls[Container](
    column: Column, values: list[object], expected: type | tuple[type, ...], empty: Container
) -> list[Container]:
    """Return `values` with `empty` for each null. Any other value that is not of type `expected` is an error."""
    containers = []
    for index, value in enumerate(values):
        if not (isinstance(value, expected) or is_missing(value)):
            raise make_mixed_type_error(column, index, value)
        containers.append(value if isinstance(value, expected) else empty)
    return containers  # type: ignore[return-value]


def make_mixed_type_error(column: Column, index: int, value: object) -> DataError:
    location = int(column.record_index[index]), column.dotted_path
    return make_data_error(lambda _: location, index, value, "other rows hold another type here")


def convert_scalars(column: Column, values: list[object]) -> None:
    """Set `column.values`. Numbers among strings become strings, since all may be numerals, and raise as well."""
    array = convert_values(values, ColumnProjection(), lambda row: (int(column.record_index[row]), column.dotted_path))
    try:
        column.values = normalize_scalars(require_single_type(array, column.dotted_path, 0))
    except DataError as error:
        has_booleans = contains_instance(values, bool)
        if not has_booleans and all(isinstance(value, str | numbers.Real) or is_missing(value) for value in values):
            column.values = pa.array([None if is_missing(value) else str(value) for value in values], pa.string())
        raise make_mixed_type_error(column, error.row or 0, values[error.row or 0]) from None


def normalize_scalars(array: pa.Array) -> pa.Array:
    array = normalize_array(array)
    return array.cast(pa.float64(), safe=False) if pa.types.is_decimal(array.type) else array


def select_list_rows(lengths: np.ndarray) -> np.ndarray:
    """Return evenly spaced rows whose lists hold about `MAX_ITEMS` items at most."""
    stride = max(1, -(-int(lengths.sum()) // MAX_ITEMS))
    return np.flatnonzero(lengths)[::stride] if stride > 1 else np.arange(len(lengths))


def add_python_items(column: Column, lists: Sequence[Collection[object]], values: list[object]) -> None:
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    rows = select_list_rows(lengths)
    is_valid = np.array([not is_missing(value) for value in values], bool)
    add_items(column, [item for row in rows for item in lists[row]], lengths, rows, is_valid)


def add_items(column: Column, items: Values, lengths: np.ndarray, rows: np.ndarray, is_valid: np.ndarray) -> None:
    """Make `column` a branch over `items`, the elements of the lists at `rows`."""
    column.member_path = column.member_path or (ELEMENT_NAME,)
    column.list_lengths = lengths[is_valid]
    record_index = column.record_index[rows].repeat(lengths[rows])
    is_object = contains_instance(items, Mapping) if isinstance(items, list) else pa.types.is_struct(items.type)
    holds_objects = is_object and not is_keyed_by_ids(items)
    column.children = build_columns(column.path, () if holds_objects else (ELEMENT_NAME,), items, record_index)
    reason = f"lists of up to {lengths.max(initial=0):,} {'items' if holds_objects else 'values'}"
    column.propose_type("branch", reason, **({} if holds_objects else {"values": ELEMENT_NAME}))
