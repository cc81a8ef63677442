"""Per-record values that are read before anything is learned: weights, cutoff times and content hashes."""

import copy
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import xxhash

from relflow.datatypes.capabilities import TemporalType
from relflow.encoding.columns import encode_column, split_by_type
from relflow.encoding.flatten import FlattenedBatch
from relflow.errors import DataError
from relflow.io.sources import Part, read_columns
from relflow.ragged import concat_ranges
from relflow.schema.address import ROOT, Address
from relflow.tables.hashing import hash_rows, mix_bits
from relflow.time_parsing import MISSING_TIME

MAX_WEIGHT = 1e30


def read_weights(part: Part, name: str, start: int) -> np.ndarray:
    """Return the column `name` as float32. Errors count rows from `start`."""
    column = read_columns(part, [name], start)[name]
    weights = np.full(len(column), np.nan)
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
        weights = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if (is_invalid := ~((weights >= 0) & (weights < MAX_WEIGHT))).any():
        row = int(is_invalid.argmax())
        message = f"Row {start + row}, {name} is {column[row].as_py()!r}: a weight must be a finite number, 0 or more."
        raise DataError(message, field=name, row=start + row)
    return weights.astype(np.float32)


def read_cutoff_times(flattened: FlattenedBatch, leaf: TemporalType) -> np.ndarray:
    """Return the values of the root field `leaf` in microseconds, with `MISSING_TIME` for nulls."""
    scratch_stats = copy.deepcopy(flattened.read_plan.field_stats[leaf.address])
    values, absent = flattened.levels[ROOT].values[leaf.address]
    column = encode_column(leaf, scratch_stats, values, absent, False, True)
    if column.raw is None:
        return np.full(len(values), MISSING_TIME)
    times = (leaf.get_timestamps(column.raw) * 1e6).round().astype(np.int64)
    return np.asarray(times if column.states is None else np.where(column.states, MISSING_TIME, times))


def hash_records(flattened: FlattenedBatch, addresses: Collection[Address] | None = None) -> np.ndarray:
    """Return one uint64 for each record, from the leaves at `addresses`, or else from all leaves and mask selectors."""
    child_hashes: dict[Address, np.ndarray] = {}
    for address, level in reversed(flattened.levels.items()):
        hashes = child_hashes.pop(address, np.zeros(level.offsets[-1], np.uint64))
        columns = {
            str(name): values for name, (values, _) in level.values.items() if not addresses or name in addresses
        }
        columns |= {} if addresses else {query: pa.array(flags) for query, flags in level.selectors.items()}
        for name, values in columns.items():
            for rows, part in split_by_type(values, False):
                hashes[slice(None) if rows is None else rows] += hash_rows(pa.record_batch([part], [name]))
        if address != ROOT:
            counts = np.diff(level.offsets)
            positions = concat_ranges(np.zeros_like(counts), counts).astype(np.uint64)
            # An item with no hashed value adds 0, so that a branch outside `addresses` has no effect.
            totals = np.cumulative_sum(np.where(hashes, mix_bits(hashes + positions), hashes), include_initial=True)
            child_hashes[address.parent] = child_hashes.get(address.parent, 0) + np.diff(totals[level.offsets])
    return hashes


def compute_digest(hashes: np.ndarray, is_ordered: bool) -> str:
    """Return a digest of record hashes, which depends on their order only if `is_ordered`."""
    return xxhash.xxh3_128_hexdigest((hashes if is_ordered else np.sort(hashes)).tobytes())
