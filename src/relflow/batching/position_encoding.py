"""Position encodings: exponential decays of each token's distance from the two ends of its list."""

import numpy as np

from relflow.ragged import counts_to_offsets

# T: tokens of all lists, concatenated.

# Rows: a constant, the log distance of an absent token from the last present one, and four decays from each end.
POSITION_FEATURES = 10
# The rows that bias pooling scores: one decay from the start and two from the end.
POOLING_POSITION_ROWS = np.array([4, 7, 9])
MAX_DISTANCE = 255
DECAYS = np.exp(-np.arange(MAX_DISTANCE + 1) / np.array([[0.4], [2], [8], [32]])).astype(np.float32)
# The encoding of the only token of a list.
SINGLETON_FEATURES = np.array([1, 0, *DECAYS[:, 0], *DECAYS[:, 0]], np.float32)[:, None]


def write_position_features(
    offsets: np.ndarray, parent_index: np.ndarray, present_mask: np.ndarray | None, causal: bool, out: np.ndarray
) -> None:
    """Encode positions among the present tokens into zeros [POSITION_FEATURES, T]. A causal list has no end."""
    out[0] = 1
    index, starts, stops = np.arange(len(parent_index)), offsets[:-1], offsets[1:]
    if present_mask is None:
        from_start, from_end = index - starts[parent_index], (stops - 1)[parent_index] - index
    else:
        ranks = counts_to_offsets(present_mask)
        from_start, from_end = ranks[:-1] - ranks[starts][parent_index], ranks[stops][parent_index] - ranks[1:]
        # Consecutive absent tokens would otherwise share one encoding.
        last_present = np.maximum.accumulate(np.where(present_mask, index, -1))
        out[1] = np.log1p(index - np.maximum(last_present, starts[parent_index] - 1))
    DECAYS.take(from_start, 1, out[2:6], mode="clip")
    if not causal:
        DECAYS.take(from_end, 1, out[6:], mode="clip")
