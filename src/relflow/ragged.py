"""Index arithmetic for ragged arrays, which are flat values with offsets."""

import numpy as np


def concat_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges `start:start + count`, end to end."""
    ends = counts.cumsum()
    shifts: np.ndarray = np.repeat(starts - ends + counts, counts)
    return np.asarray(np.arange(len(shifts)) + shifts)


def counts_to_offsets(counts: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets
