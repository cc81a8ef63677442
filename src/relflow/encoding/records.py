"""Encoded records: compact ragged columns from which batches are gathered."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa

from relflow.datatypes.base import Raw
from relflow.encoding.masking import MaskedLevel
from relflow.ragged import concat_ranges, counts_to_offsets
from relflow.schema.address import ROOT, Address
from relflow.schema.tree import Schema

type Rows = slice | np.ndarray


def take_values(values: Raw, rows: Rows) -> Raw:
    if values is None or isinstance(rows, slice):
        return values if values is None else values[rows]
    return values.take(rows, axis=0) if isinstance(values, np.ndarray) else values.take(rows)


def concat_values(parts: Sequence[Raw]) -> Raw:
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else pa.concat_arrays(parts)


def offsets_to_parent_index(offsets: np.ndarray) -> np.ndarray:
    """Return the index of the list that holds each item."""
    return np.arange(len(offsets) - 1).repeat(offsets[1:] - offsets[:-1])


class RaggedRecords(Protocol):
    """A `FlattenedBatch` or `EncodedRecords`."""

    @property
    def levels(self) -> Mapping[Address, MaskedLevel]: ...


def get_ancestor_indices(records: RaggedRecords, level: Address) -> dict[Address, np.ndarray]:
    """For each item of the branch `level`, return the index of its ancestor at each level, from the root to itself."""
    if level == ROOT:
        return {ROOT: np.arange(records.levels[ROOT].offsets[-1])}
    parent_index = records.levels[level].parent
    indices = {address: index[parent_index] for address, index in get_ancestor_indices(records, level.parent).items()}
    return indices | {level: np.arange(len(parent_index))}


def get_record_indices(records: RaggedRecords, level: Address) -> np.ndarray:
    """Return the index of the record that holds each item of the branch `level`."""
    return records.levels[level].parent if level.parent == ROOT else get_ancestor_indices(records, level)[ROOT]


@dataclass(slots=True)
class EncodedColumn:
    """One leaf's values [N]. A row without a value repeats another row's, so datatypes receive valid values only."""

    raw: Raw | None  # None if no row has a value.
    states: np.ndarray | None  # `ValueState` codes, or None if every row is valued.

    @classmethod
    def concat(cls, columns: Sequence[EncodedColumn], sizes: Sequence[int]) -> EncodedColumn:
        filler = next((column.raw for column in columns if column.raw is not None and len(column.raw)), None)
        pairs = list(zip(columns, sizes, strict=True))
        raw = states = None
        if filler is not None:
            raw = concat_values(
                [
                    take_values(filler, np.zeros(size, np.int64)) if each.raw is None else each.raw
                    for each, size in pairs
                ]
            )
        if any(column.states is not None for column in columns):
            states = concat_values(
                [np.zeros(size, np.uint8) if each.states is None else each.states for each, size in pairs]
            )
        return cls(raw, states)


@dataclass(slots=True)
class EncodedLevel:
    """One branch's concatenated items. Those of parent `p` are `offsets[p]:offsets[p + 1]`."""

    offsets: np.ndarray
    columns: dict[Address, EncodedColumn]
    selectors: dict[str, np.ndarray]

    @property
    def counts(self) -> np.ndarray:
        counts: np.ndarray = self.offsets[1:] - self.offsets[:-1]
        return counts

    @property
    def parent(self) -> np.ndarray:
        return offsets_to_parent_index(self.offsets)

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def take(self, rows: Rows, offsets: np.ndarray) -> EncodedLevel:
        """Return the items at `rows`, grouped into lists by `offsets`."""
        columns = {
            address: EncodedColumn(
                take_values(column.raw, rows), None if column.states is None else column.states[rows]
            )
            for address, column in self.columns.items()
        }
        return EncodedLevel(offsets, columns, {query: flags[rows] for query, flags in self.selectors.items()})


@dataclass(slots=True)
class EncodedRecords:
    """Every branch's items, parents before children. The root has one item for each record."""

    levels: dict[Address, EncodedLevel]
    weights: np.ndarray | None = None

    def __len__(self) -> int:
        return int(self.levels[ROOT].offsets[-1])

    def take(self, rows: Rows) -> EncodedRecords:
        return self.gather_items(rows, {}, None)

    def crop_lists(self, schema: Schema, rng: np.random.Generator | None) -> EncodedRecords:
        """Cut the lists with `overflow="random"` to their `length`: to a random window, or without `rng` the tail."""
        lengths = {
            address: branch.length
            for address, branch in schema.branches.items()
            if branch.length and branch.overflow == "random"
        }
        return self.gather_items(np.arange(len(self)), lengths, rng) if lengths else self

    def gather_items(
        self, rows: Rows, max_lengths: Mapping[Address, int], rng: np.random.Generator | None
    ) -> EncodedRecords:
        rows_by_level: dict[Address, Rows] = {}
        levels = {}
        for address, level in self.levels.items():
            parents = rows if address == ROOT else rows_by_level[address.parent]
            if isinstance(parents, slice):
                bounds = level.offsets[parents.start : parents.stop + 1]
                rows_by_level[address], offsets = slice(int(bounds[0]), int(bounds[-1])), bounds - bounds[0]
            else:
                starts = level.offsets[parents]
                counts = level.offsets[parents + 1] - starts
                if address in max_lengths:
                    excess = np.maximum(counts - max_lengths[address], 0)
                    starts, counts = starts + (excess if rng is None else rng.integers(excess + 1)), counts - excess
                rows_by_level[address], offsets = concat_ranges(starts, counts), counts_to_offsets(counts)
            levels[address] = level.take(rows_by_level[address], offsets)
        return EncodedRecords(levels, take_values(self.weights, rows))

    @classmethod
    def concat(cls, parts: Sequence[EncodedRecords]) -> EncodedRecords:
        if len(parts) == 1:
            return parts[0]
        levels = {}
        for address, first in parts[0].levels.items():
            pieces = [part.levels[address] for part in parts]
            sizes = [len(piece) for piece in pieces]
            levels[address] = EncodedLevel(
                counts_to_offsets(concat_values([piece.counts for piece in pieces])),
                {
                    name: EncodedColumn.concat([piece.columns[name] for piece in pieces], sizes)
                    for name in first.columns
                },
                {query: concat_values([piece.selectors[query] for piece in pieces]) for query in first.selectors},
            )
        return cls(levels, None if parts[0].weights is None else concat_values([part.weights for part in parts]))

    def count_items(self) -> np.ndarray:
        """Return each record's number of items at all depths, the root item included."""
        return count_record_items(self)

    @property
    def nbytes(self) -> int:
        columns = [column for level in self.levels.values() for column in level.columns.values()]
        arrays = [array for column in columns for array in (column.raw, column.states) if array is not None]
        return int(sum(array.nbytes for array in arrays) + sum(level.offsets.nbytes for level in self.levels.values()))


def count_record_items(records: RaggedRecords) -> np.ndarray:
    bounds: dict[Address, np.ndarray] = {}
    for address, level in records.levels.items():
        bounds[address] = level.offsets if address == ROOT else level.offsets[bounds[address.parent]]
    return np.diff(sum(bounds.values(), np.zeros((), np.int64)))


def compute_batch_bounds(sizes: np.ndarray, batch_size: int, max_items: int) -> list[int]:
    """Return the boundaries of batches of consecutive records. A record over `max_items` gets a batch of its own."""
    ends, bounds = sizes.cumsum(), [0]
    while (start := bounds[-1]) < len(sizes):
        stop = int(ends.searchsorted(ends[start] - sizes[start] + max_items, "right"))
        bounds.append(max(min(stop, start + batch_size), start + 1))
    return bounds
