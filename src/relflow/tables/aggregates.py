"""Aggregates over ranges of rows that are sorted by key and time, from one cumulative scan per key.

Q: queries. M: cells of the scan.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relflow.errors import SchemaError
from relflow.ragged import concat_ranges, counts_to_offsets

# Each key's cells are padded to one of these widths, so that one NumPy call scans all the keys of a width.
WIDTHS = np.array(sorted({math.ceil(1.5**exponent) for exponent in range(1, 60)}), np.int64)
NUMERIC_TYPE_TESTS = (
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_decimal,
    pa.types.is_boolean,
    pa.types.is_null,
)


class PrefixScan:
    """The layout of cumulative scans over the rows `first[q]:stop[q]`, where equal `first` means the same key.

    A scan restarts at every key, so a result depends on no other key's rows and on no later row, even in its rounding.
    Each key's cells are one identity element, then its rows, then padding.
    """

    def __init__(self, first: np.ndarray, stop: np.ndarray) -> None:
        self.firsts, key_index = np.unique(first, return_inverse=True)
        lengths = np.zeros(len(self.firsts), np.int64)
        np.maximum.at(lengths, key_index, stop - first)
        widths = WIDTHS[WIDTHS.searchsorted(lengths + 1)]
        order = widths.argsort(kind="stable")
        widths = widths[order]
        offsets = counts_to_offsets(widths)
        self.identity_cells = np.empty(len(order), np.int64)
        self.identity_cells[order] = offsets[:-1]
        # [M]: the row in each cell. Identity and padding cells repeat a row of their key, or row 0.
        low, high = self.firsts[order], (self.firsts + lengths - 1)[order]
        positions = np.maximum(concat_ranges(low - 1, widths), low.repeat(widths))
        last_positions = np.maximum(high, 0).repeat(widths)
        self.positions = np.minimum(positions, last_positions, out=positions)
        bounds = [0, *(np.flatnonzero(np.diff(widths)) + 1).tolist(), len(widths)] if len(widths) else []
        self.blocks = [(offsets[start], offsets[end], widths[start]) for start, end in pairwise(bounds)]

    def get_cell_offsets(self, first: np.ndarray) -> np.ndarray:
        """Return what to add [Q] to a row bound to get the cell that aggregates the key's rows before that bound."""
        return np.asarray(self.identity_cells[self.firsts.searchsorted(first)] - first)

    def accumulate(self, values: np.ndarray, operation: np.ufunc = np.add, identity: float = 0.0) -> np.ndarray:
        """Scan `values` [M], in place, with `operation`."""
        values[self.identity_cells] = identity
        for start, stop, width in self.blocks:
            block = values[start:stop].reshape(-1, width)
            operation.accumulate(block, axis=1, out=block)
        return values


class WindowAggregates:
    """Statistics of `values` [M], which skip NaN, between the cells `start` and `stop` of a scan."""

    def __init__(self, scan: PrefixScan, values: np.ndarray) -> None:
        self.scan, self.values = scan, values
        self.scans: dict[str, np.ndarray] = {}
        self.is_missing = np.isnan(values)
        self.is_complete = not self.is_missing.any()

    def get_scan(self, name: str) -> np.ndarray:
        if name not in self.scans:
            if name in ("min", "max"):
                operation = np.fmin if name == "min" else np.fmax
                self.scans[name] = self.scan.accumulate(self.values.astype(np.float64), operation, np.nan)
            elif name == "count":
                self.scans[name] = self.scan.accumulate((~self.is_missing).astype(np.float64))
            else:
                values = self.values.astype(np.float64)
                if not self.is_complete:
                    values[self.is_missing] = 0
                self.scans[name] = self.scan.accumulate(values if name == "sum" else values * values)
        return self.scans[name]

    def compute_sum(self, start: np.ndarray, stop: np.ndarray, name: str = "sum") -> np.ndarray:
        scanned = self.get_scan(name)
        return np.asarray(scanned[stop] - scanned[start])

    def compute_mean(self, start: np.ndarray, stop: np.ndarray, name: str = "sum") -> np.ndarray:
        """Return the mean, which is NaN where the window has no value."""
        counts = stop - start if self.is_complete else self.compute_sum(start, stop, "count")
        return np.divide(self.compute_sum(start, stop, name), np.where(counts > 0, counts, np.nan))

    def compute_std(self, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        """Return the population standard deviation."""
        variance = self.compute_mean(start, stop, "squares") - self.compute_mean(start, stop) ** 2
        variance = np.maximum(variance, 0)
        return np.asarray(np.sqrt(variance))

    def compute_extreme(self, stop: np.ndarray, name: str) -> np.ndarray:
        """Return the `"min"` or `"max"` of all of a key's values before `stop`."""
        return np.asarray(self.get_scan(name)[stop])


class JoinedAggregate(NamedTuple):
    """An aggregate of `Related`, with its `values` in the order of the join's index. A plain count has none."""

    statistic: str
    values: np.ndarray | None
    window: str | None


def read_numbers(column: pa.ChunkedArray, label: str, statistic: str, description: str) -> np.ndarray:
    """Return a column as float64 with NaN for null or, given a `label`, whether each value equals it."""
    if label:
        column = pc.equal(column.cast(pa.large_string()), label).fill_null(False)
    elif statistic == "count":
        column = pc.if_else(column.is_null(nan_is_null=True), None, 1.0)
    dtype = column.type
    if not any(test(dtype) for test in NUMERIC_TYPE_TESTS):
        raise SchemaError(f'{description} needs numbers, not {dtype}. For the share of a label, write "column=label".')
    numbers = column.cast(pa.float64(), safe=False).to_numpy()
    return np.asarray(np.where(np.isfinite(numbers), numbers, np.nan))


def compute_window_statistic(
    statistic: str, values: np.ndarray | None, first: np.ndarray, start: np.ndarray, stop: np.ndarray
) -> np.ndarray:
    """Return a statistic [Q] of `values[start:stop]`, where `first` is the first position of each query's key."""
    if values is None:
        return np.asarray(stop - start)
    # Extremes cannot be subtracted, so each distinct start of a window begins a scan.
    first = start if statistic in ("min", "max") else first
    scan = PrefixScan(first, stop)
    aggregates, offsets = (
        WindowAggregates(scan, np.append(values, np.nan)[scan.positions]),
        scan.get_cell_offsets(first),
    )
    if statistic in ("min", "max"):
        return aggregates.compute_extreme(stop + offsets, statistic)
    if statistic == "count":
        return aggregates.compute_sum(start + offsets, stop + offsets).astype(np.int64)
    method = {"sum": aggregates.compute_sum, "mean": aggregates.compute_mean, "std": aggregates.compute_std}[statistic]
    return np.asarray(method(start + offsets, stop + offsets))
