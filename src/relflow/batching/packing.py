"""Sequence packing: several short lists share one attention window, under a block-diagonal mask."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from relflow.ragged import concat_ranges

# T: tokens of all lists, concatenated. M: cells of all windows. A segment is a list, or one chunk of a long list.

# Longer lists are split into segments of this length, so that the cost of attention is linear in the length.
MAX_SEGMENT_LENGTH = 256
# A bucket of narrower windows is started once it is this many times narrower and saves this many attention scores.
BUCKET_WIDTH_RATIO = 4
BUCKET_COST = 16_384
# The attention bias of absent tokens. It is finite, so that a segment with no present token gives no NaN.
ABSENT_BIAS = -200.0


class Bucket(NamedTuple):
    """Consecutive windows of one width."""

    window_count: int
    width: int


@dataclass
class PackingPlan:
    """Where each token lies in the attention windows. The indices are None if each window is exactly one list."""

    buckets: list[Bucket]
    key_bias: Tensor | None = None  # [M]: ABSENT_BIAS for absent tokens, or None if all are present
    token_index: Tensor | None = None  # [M]: the token in each cell. Padding repeats token 0.
    cell_index: Tensor | None = None  # [T]: the cell of each token
    key_starts: Tensor | None = None  # [M]: the first column of its window that each cell attends to
    key_stops: Tensor | None = None  # [M]: one past the last such column

    @classmethod
    def from_lengths(cls, lengths: np.ndarray, present_mask: np.ndarray | None, causal: bool) -> PackingPlan:
        """Plan the windows for lists with these numbers of tokens, of which at least one is positive."""
        key_bias = None if present_mask is None else ~present_mask * np.float32(ABSENT_BIAS)
        max_length = int(np.maximum.reduce(lengths))
        is_rectangular = max_length <= MAX_SEGMENT_LENGTH and max_length * len(lengths) == np.add.reduce(lengths)
        if is_rectangular and (key_bias is None or not causal):
            return cls([Bucket(len(lengths), max_length)], None if key_bias is None else torch.from_numpy(key_bias))
        lengths = split_long_lists(lengths) if max_length > MAX_SEGMENT_LENGTH else lengths[lengths > 0]
        buckets, first_cells, first_columns = pack_segments(lengths)
        cell_index = concat_ranges(first_cells, lengths)
        columns = np.concatenate([np.tile(np.arange(width), window_count) for window_count, width in buckets])
        # A padding cell attends only to itself.
        token_index, key_starts, key_stops = np.zeros_like(columns), columns, columns + 1
        token_index[cell_index], key_starts[cell_index] = np.arange(len(cell_index)), first_columns.repeat(lengths)
        if not causal:
            key_stops[cell_index] = (first_columns + lengths).repeat(lengths)
        indices = map(torch.from_numpy, (token_index, cell_index, key_starts, key_stops))
        return cls(buckets, None if key_bias is None else torch.from_numpy(key_bias[token_index]), *indices)


def split_long_lists(lengths: np.ndarray) -> np.ndarray:
    """Return the lengths of the segments, in order. An empty list has none."""
    segment_counts = -(-lengths // MAX_SEGMENT_LENGTH)
    starts = concat_ranges(np.zeros_like(lengths), segment_counts) * MAX_SEGMENT_LENGTH
    segment_lengths: np.ndarray = np.minimum(lengths.repeat(segment_counts) - starts, MAX_SEGMENT_LENGTH)
    return segment_lengths


def pack_segments(lengths: np.ndarray) -> tuple[list[Bucket], np.ndarray, np.ndarray]:
    """Pack segments first-fit decreasing. Return the buckets, and each segment's first cell and first column.

    The loop runs on the histogram of lengths and repeats each window's pattern as often as the counts allow,
    so its cost does not grow with the number of segments.
    """
    counts = np.bincount(lengths).tolist()
    available = [length for length, count in enumerate(counts) if count]
    widths: list[int] = []
    window_counts: list[int] = []
    # The length, number of windows, first cell, window width and column of each run of equally positioned segments.
    runs: list[tuple[int, int, int, int, int]] = []
    unpacked_tokens, cell_count, width = int(lengths.sum()), 0, 0
    while available:
        longest = available[-1]
        if not widths or (longest * BUCKET_WIDTH_RATIO <= width and unpacked_tokens * (width - longest) > BUCKET_COST):
            widths.append(width := longest)
            window_counts.append(0)
        pattern, free, repeats, stop = [], width, len(lengths), len(available)
        while (stop := bisect_right(available, free, hi=stop) - 1) >= 0:
            length = available[stop]
            copies = min(free // length, counts[length])
            pattern.append((length, copies, width - free))
            free, repeats = free - copies * length, min(repeats, counts[length] // copies)
        for length, copies, first_column in pattern:
            for column in range(first_column, first_column + copies * length, length):
                runs.append((length, repeats, cell_count + column, width, column))
            counts[length] -= copies * repeats
            if not counts[length]:
                available.remove(length)
        window_counts[-1] += repeats
        cell_count, unpacked_tokens = cell_count + repeats * width, unpacked_tokens - repeats * (width - free)
    _, run_sizes, run_cells, run_widths, run_columns = np.array(sorted(runs)).T
    order, (first_cells, first_columns) = lengths.argsort(kind="stable"), np.empty((2, len(lengths)), np.int64)
    window_offsets = concat_ranges(np.zeros_like(run_sizes), run_sizes) * run_widths.repeat(run_sizes)
    first_cells[order], first_columns[order] = (
        run_cells.repeat(run_sizes) + window_offsets,
        run_columns.repeat(run_sizes),
    )
    return list(map(Bucket, window_counts, widths, strict=True)), first_cells, first_columns
