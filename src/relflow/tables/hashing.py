"""Hashes of row content that depend only on values: not on row or column order, chunking or integer width."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from relflow.io.projection import is_roles_column
from relflow.ragged import concat_ranges, counts_to_offsets

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def hash_rows(table: pa.Table | pa.RecordBatch) -> np.ndarray:
    """One uint64 for each row. A null value hashes as if its column or member were absent."""
    hashes = np.zeros(table.num_rows, np.uint64)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if not is_roles_column(name):
            chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
            hashes += _hash_member(name, np.concatenate([np.empty(0, np.uint64), *map(_hash_values, chunks)]))
    return hashes


def mix_bits(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 output function: a bijection of uint64 in which every input bit affects every output bit."""
    values = values + GOLDEN_GAMMA
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ (values >> 31))


def _hash_member(name: str, hashes: np.ndarray) -> np.ndarray:
    return np.where(hashes == 0, hashes, mix_bits(hashes ^ np.uint64(xxhash.xxh3_64_intdigest(name.encode()))))


def _hash_values(values: pa.Array) -> np.ndarray:
    """One uint64 for each value, and 0 for null and NaN."""
    dtype = values.type
    if values.null_count == len(values):
        return np.zeros(len(values), np.uint64)
    if isinstance(values, pa.ExtensionArray):
        return _hash_values(values.storage)
    if pa.types.is_dictionary(dtype):
        hashes = _hash_values(values.dictionary)[values.indices.fill_null(0).to_numpy()]
    elif pa.types.is_struct(dtype):
        hashes = np.zeros(len(values), np.uint64)
        for field, member in zip(dtype, values.flatten(), strict=True):
            hashes += _hash_member(field.name, _hash_values(member))
    elif pa.types.is_map(dtype):
        return _hash_values(values.cast(pa.list_(pa.struct([dtype.key_field, dtype.item_field]))))
    elif pa.types.is_nested(dtype):
        counts = pc.list_value_length(values).fill_null(0).to_numpy().astype(np.int64)
        positions = concat_ranges(np.zeros_like(counts), counts).astype(np.uint64)
        totals = np.cumulative_sum(mix_bits(_hash_values(values.flatten()) + positions), include_initial=True)
        hashes = mix_bits(np.diff(totals[counts_to_offsets(counts)]))
    elif pa.types.is_primitive(dtype) or pa.types.is_decimal(dtype):
        hashes = _hash_numbers(values)
    else:
        encoded = values.cast(pa.large_binary()).dictionary_encode()
        distinct = np.fromiter(map(xxhash.xxh3_64_intdigest, encoded.dictionary.to_pylist()), np.uint64)
        hashes = distinct[encoded.indices.fill_null(0).to_numpy()]
    return np.asarray(np.where(np.asarray(values.is_null()), 0, hashes))


def _hash_numbers(values: pa.Array) -> np.ndarray:
    """Integral numbers hash as int64 whatever their type, and times as microseconds."""
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        values = values.cast(pa.timestamp("us", getattr(values.type, "tz", None)), safe=False)
    if pa.types.is_temporal(values.type):
        values = values.view(pa.int64() if values.type.bit_width == 64 else pa.int32())
    if pa.types.is_integer(values.type):
        return mix_bits(values.fill_null(0).to_numpy().astype(np.uint64))
    floats = values.cast(pa.float64()).to_numpy(zero_copy_only=False)
    is_integral = (floats == np.floor(floats)) & (np.abs(floats) < 2.0**63)
    bits = np.where(is_integral, np.where(is_integral, floats, 0).astype(np.int64), floats.view(np.int64))
    if pa.types.is_decimal(values.type):  # Floats would merge large keys, so these keep their low 64 bits.
        rows = np.flatnonzero(np.abs(floats) >= 2.0**53)
        bits.view(np.uint64)[rows] = [int(value) % 2**64 for value in values.take(rows).to_pylist()]
    return np.where(np.isnan(floats), 0, mix_bits(bits.view(np.uint64)))
