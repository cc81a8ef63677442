"""Conversions between equivalent Arrow types, at every depth of an array."""

import uuid
from collections.abc import Callable

import pyarrow as pa
lazy import pyarrow.compute as pc

from relflow.errors import DataError

MAX_32_BIT_OFFSET = 2**31 - 1
# Polars takes whole-hour UTC offsets only. Each of these zones has had one offset, with no daylight saving time.
NAMED_ZONES = {
    "+04:30": "Asia/Kabul",
    "+05:30": "Asia/Kolkata",
    "+05:45": "Asia/Kathmandu",
    "+06:30": "Asia/Yangon",
    "+09:30": "Australia/Darwin",
    "-09:30": "Pacific/Marquesas",
}
SPECIAL_TYPE_CLASSES = (
    pa.BaseExtensionType,
    pa.ListViewType,
    pa.LargeListViewType,
    pa.RunEndEncodedType,
    pa.Decimal32Type,
    pa.Decimal64Type,
)
VIEW_TYPES = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}
WIDE_TYPES = {pa.string().id: pa.large_string(), pa.binary().id: pa.large_binary()}


def contains_type(dtype: pa.DataType, predicate: Callable[[pa.DataType], bool]) -> bool:
    """Whether `predicate` holds for `dtype` or for a type nested in it."""
    if predicate(dtype):
        return True
    if pa.types.is_dictionary(dtype):
        return contains_type(dtype.value_type, predicate)
    if isinstance(dtype, pa.BaseExtensionType):
        return contains_type(dtype.storage_type, predicate)
    return any(contains_type(dtype.field(index).type, predicate) for index in range(dtype.num_fields))


def convert_nested(
    array: pa.Array, predicate: Callable[[pa.DataType], bool], convert: Callable[[pa.Array], pa.Array]
) -> pa.Array:
    """Apply `convert` to each outermost array, in or under `array`, whose type satisfies `predicate`."""
    dtype = array.type
    if not contains_type(dtype, predicate):
        return array
    if isinstance(array, pa.ChunkedArray):
        chunks = array.chunks or [array.combine_chunks()]
        return pa.chunked_array([convert_nested(chunk, predicate, convert) for chunk in chunks])
    if predicate(dtype):
        return convert(array)
    if pa.types.is_dictionary(dtype):
        return convert_nested(array.dictionary, predicate, convert).take(array.indices)
    null_mask = array.is_null() if array.null_count else None
    if pa.types.is_struct(dtype):
        members = [convert_nested(member, predicate, convert) for member in array.flatten()]
        return pa.StructArray.from_arrays(members, dtype.names, mask=null_mask)
    if pa.types.is_map(dtype):
        keys, items = (convert_nested(member, predicate, convert) for member in array.values.flatten())
        return pa.MapArray.from_arrays(array.offsets.to_numpy(), keys, items, mask=null_mask)
    if pa.types.is_list(dtype) or pa.types.is_large_list(dtype) or pa.types.is_fixed_size_list(dtype):
        return rebuild_list(array, convert_nested(array.flatten(), predicate, convert))
    return array


def rebuild_list(array: pa.Array, elements: pa.Array) -> pa.Array:
    """A large list with the lengths and nulls of the list array `array`, and with `elements` as its content."""
    lengths = pc.list_value_length(array)
    offsets = pa.concat_arrays([pa.array([0], pa.int64()), pc.cumulative_sum(lengths.fill_null(0).cast(pa.int64()))])
    return pa.LargeListArray.from_arrays(offsets, elements, mask=array.is_null() if array.null_count else None)


def is_special_layout(dtype: pa.DataType) -> bool:
    """Whether `dtype` is an extension, a view or another layout for which Arrow lacks many kernels."""
    return isinstance(dtype, SPECIAL_TYPE_CLASSES) or dtype.id in VIEW_TYPES or pa.types.is_float16(dtype)


def to_standard_layout(array: pa.Array) -> pa.Array:
    """The same values with no special layout at any depth. A UUID becomes its canonical text."""
    return convert_nested(array, is_special_layout, convert_special_layout)


def convert_special_layout(array: pa.Array) -> pa.Array:
    dtype = array.type
    if isinstance(dtype, pa.UuidType):
        return pa.array([value and str(uuid.UUID(bytes=value)) for value in array.storage.to_pylist()], pa.string())
    if isinstance(dtype, pa.Bool8Type):
        return array.storage.cast(pa.bool_())
    if isinstance(dtype, pa.BaseExtensionType):
        return to_standard_layout(array.storage)
    if pa.types.is_run_end_encoded(dtype):
        return to_standard_layout(pc.run_end_decode(array))
    if pa.types.is_nested(dtype):
        return rebuild_list(array, to_standard_layout(array.flatten()))
    if pa.types.is_decimal(dtype):
        return array.cast(pa.decimal128(dtype.precision, dtype.scale))
    return array.cast(VIEW_TYPES.get(dtype.id, pa.float32()))


def decode_dictionaries(array: pa.Array) -> pa.Array:
    """The same values with no dictionary encoding at any depth."""
    return convert_nested(
        array, pa.types.is_dictionary, lambda encoded: decode_dictionaries(encoded.dictionary).take(encoded.indices)
    )


def is_unsupported_by_polars(dtype: pa.DataType) -> bool:
    if pa.types.is_timestamp(dtype):
        return dtype.tz is not None and dtype.tz.startswith(("+", "-")) and not dtype.tz.endswith("00")
    return bool(pa.types.is_decimal256(dtype))


def to_polars_compatible(array: pa.Array) -> pa.Array:
    """The same values in types that Polars imports. A decimal of more than 38 digits becomes text."""

    def convert_leaf(leaf: pa.Array) -> pa.Array:
        if pa.types.is_timestamp(leaf.type):
            return leaf.cast(pa.timestamp(leaf.type.unit, NAMED_ZONES.get(leaf.type.tz, "UTC")))
        try:
            return leaf.cast(pa.decimal128(38, min(leaf.type.scale, 18)))
        except pa.ArrowInvalid:
            return leaf.cast(pa.large_string())

    if isinstance(array, pa.ChunkedArray) and contains_type(array.type, pa.types.is_decimal256):
        array = combine_chunks(array)  # All chunks must fall back to text together.
    return convert_nested(to_standard_layout(array), is_unsupported_by_polars, convert_leaf)


def convert_columns(table: pa.Table, convert: Callable[[pa.Array], pa.Array]) -> pa.Table:
    """Apply `convert` to each column of `table`, and keep its metadata."""
    for index, column in enumerate(table.columns):
        if (converted := convert(column)) is not column:
            table = table.set_column(index, table.field(index).name, converted)
    return table


def widen_offsets(array: pa.Array) -> pa.Array:
    """The same values with 64-bit offsets at every depth, so that one array may hold more than 2 GiB."""

    def widen_outermost(narrow: pa.Array) -> pa.Array:
        if pa.types.is_list(narrow.type):
            return rebuild_list(narrow, widen_offsets(narrow.flatten()))
        return narrow.cast(WIDE_TYPES[narrow.type.id])

    return convert_nested(array, lambda dtype: dtype.id in WIDE_TYPES or pa.types.is_list(dtype), widen_outermost)


def combine_chunks(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """`values` as one array, with 64-bit offsets if 32-bit ones could overflow."""
    if not isinstance(values, pa.ChunkedArray):
        return values
    if values.num_chunks == 1:
        return values.chunk(0)
    return (widen_offsets(values) if values.nbytes > MAX_32_BIT_OFFSET else values).combine_chunks()


def unify_schemas(schemas: list[tuple[str, pa.Schema]]) -> pa.Schema:
    """One schema with the columns of all `schemas`, each of which is paired with the name of its source."""
    first_schema = schemas[0][1]
    if all(schema == first_schema for _, schema in schemas):
        return first_schema
    fields: dict[str, pa.Field] = {}
    for source_name, schema in schemas:
        for field in schema:
            known = fields.setdefault(field.name, field.with_nullable(True))
            if known.type == field.type:
                continue
            candidates = [pa.schema({field.name: get_standard_type(dtype)}) for dtype in (known.type, field.type)]
            try:
                fields[field.name] = pa.unify_schemas(candidates, promote_options="permissive").field(0)
            except pa.ArrowException as error:
                raise DataError(
                    f"Column {field.name!r} has type {field.type} in {source_name}, but {known.type} before it. "
                    "Give the column one type throughout the source.",
                    field=field.name,
                ) from error
    return pa.schema(fields.values(), first_schema.metadata)


def get_standard_type(dtype: pa.DataType) -> pa.DataType:
    return decode_dictionaries(to_standard_layout(pa.nulls(0, dtype))).type


def conform_table(table: pa.Table, schema: pa.Schema, source_name: str) -> pa.Table:
    """`table` with the columns and types of `schema`. A column that `table` lacks is null."""
    if not schema:
        return table.select([])  # Replacing the metadata of a table with no columns would reset its row count.
    if table.schema == schema:
        return table.replace_schema_metadata(schema.metadata)
    columns = []
    for field in schema:
        column = table[field.name] if field.name in table.schema.names else pa.nulls(len(table), field.type)
        try:
            if column.type != field.type:
                column = decode_dictionaries(to_standard_layout(column)).cast(field.type)
        except pa.ArrowException as error:
            raise DataError(
                f"Column {field.name!r} of {source_name} does not convert from {column.type} to {field.type} "
                f"({error}). Give the column one type throughout the source.",
                field=field.name,
            ) from error
        columns.append(column)
    return pa.Table.from_arrays(columns, schema=schema)
