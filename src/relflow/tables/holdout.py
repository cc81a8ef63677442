"""Choosing the rows to hold out: by time, by group or by content, and never by position."""

import numpy as np
import pyarrow as pa

from relflow.errors import DataError, SchemaError
from relflow.tables.durations import parse_duration, shift_times
from relflow.tables.hashing import hash_rows, mix_bits
from relflow.tables.timestamps import Timestamps

__all__ = ["HashSplitter", "choose_holdout", "hash_rows"]


class HashSplitter:
    """Holds out each record or group with probability `fraction`, by its hash alone.

    So its side is the same in every order and chunking, and beside any other records. Use one splitter for each pass.
    """

    def __init__(self, fraction: float, seed: int = 0) -> None:
        if not 0 < fraction < 1:
            raise SchemaError(f"fraction={fraction!r} must lie between 0 and 1: it is the share of rows to hold out.")
        self.fraction = fraction
        self.salt = mix_bits(np.array([seed % 2**64], np.uint64))
        # The hashes seen so far, in sorted runs of decreasing length, so that a chunk costs O(log n) a record.
        self.sorted_runs: list[np.ndarray] = []

    def assign_groups(self, hashes: np.ndarray) -> np.ndarray:
        """The mask of held-out rows, given the `hash_rows` of their group columns."""
        return self.score_groups(hashes) < self.fraction

    def assign_records(self, hashes: np.ndarray) -> np.ndarray:
        """The mask of held-out rows in the next chunk, given its `hash_rows`."""
        return self.score_records(hashes) < self.fraction

    def score_groups(self, hashes: np.ndarray) -> np.ndarray:
        """A uniform number in [0, 1) for each hash."""
        return np.asarray((mix_bits(hashes ^ self.salt) >> 11) * 2.0**-53)

    def score_records(self, hashes: np.ndarray) -> np.ndarray:
        """A uniform number in [0, 1) for each hash and its occurrence number among the duplicates seen so far."""
        order = hashes.argsort(kind="stable")
        run = hashes[order]
        sorted_occurrences = np.arange(len(run)) - run.searchsorted(run)
        for earlier_run in self.sorted_runs:
            sorted_occurrences += earlier_run.searchsorted(run, side="right") - earlier_run.searchsorted(run)
        while self.sorted_runs and len(self.sorted_runs[-1]) <= 2 * len(run):
            run = np.sort(np.concatenate([self.sorted_runs.pop(), run]))
        self.sorted_runs.append(run)
        occurrences = np.empty(len(hashes), np.uint64)
        occurrences[order] = sorted_occurrences
        return self.score_groups(mix_bits(hashes) + occurrences)


def choose_holdout(
    row_count: int,
    *,
    times: pa.Array | pa.ChunkedArray | Timestamps | None = None,
    groups: pa.Table | None = None,
    row_hashes: np.ndarray | None = None,
    horizon: str | None = None,
    zone: str | None = None,
    fraction: float = 0.2,
    seed: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Sorted row indices (train, held out), with a share of held-out rows as near to `fraction` as possible.

    By `times`, the newest rows are held out, and rows whose `horizon` (on the calendar of `zone`) reaches past the
    first of them are dropped. By `groups`, whole groups are held out. With both, the newest rows of the held-out groups
    are set against the older rows of the others. With neither, rows are chosen by `row_hashes`, from `hash_rows`.
    """
    splitter = HashSplitter(fraction, seed)
    if row_count < 2:
        raise DataError(f"A split needs at least 2 rows, and the data has {row_count}.")
    is_train = is_holdout = np.ones(row_count, bool)
    if times is not None:
        times = times if isinstance(times, Timestamps) else Timestamps.from_column(times, "The time to split by")
        is_train, is_holdout = _split_by_time(times.require_complete(), horizon, zone or times.zone, fraction)
    if groups is not None:
        scores = splitter.score_groups(hash_rows(groups))
        if scores.min() == scores.max():
            names = ", ".join(groups.column_names)
            raise DataError(f"Every row has the same {names}, and a split by group needs two groups. Choose another.")
        is_selected = _select_lowest_scores(scores, fraction)
        is_train, is_holdout = is_train & ~is_selected, is_holdout & is_selected
        if not (is_train.any() and is_holdout.any()):
            raise DataError("A split by both time and group leaves one side with no rows. Split by one of them.")
    elif times is None:
        hashes = np.zeros(row_count, np.uint64) if row_hashes is None else row_hashes
        is_holdout = _select_lowest_scores(splitter.score_records(hashes), fraction)
        is_train = ~is_holdout
    return np.flatnonzero(is_train), np.flatnonzero(is_holdout)


def _split_by_time(
    times: Timestamps, horizon: str | None, zone: str | None, fraction: float
) -> tuple[np.ndarray, np.ndarray]:
    moments, counts = np.unique(times.values, return_counts=True)
    if len(moments) < 2:
        raise DataError("Every row has the same time, so none is newer than another. Split by group instead.")
    # The first moment that each row's label does not depend on.
    label_ends = times.values + 1
    if horizon is not None:
        gap = times.resolve_duration(parse_duration(horizon, "horizon"), "horizon")
        label_ends = shift_times(times.values, gap, zone)
    is_candidate = moments >= label_ends.min()
    if not is_candidate.any():
        raise DataError(
            f"The times span less than the horizon ({horizon}), so the gap between the two sides leaves nothing to "
            "train on. Add earlier rows, shorten the horizon, or split by group."
        )
    newer_counts = counts[::-1].cumsum()[::-1]  # Rows at or after each moment.
    boundary = moments[is_candidate][np.abs(newer_counts[is_candidate] - fraction * len(times.values)).argmin()]
    return label_ends <= boundary, times.values >= boundary


def _select_lowest_scores(scores: np.ndarray, fraction: float) -> np.ndarray:
    """The mask of about `fraction` of the rows: at least one score's rows, never all, and never part of a tie."""
    distinct_scores, counts = np.unique(scores, return_counts=True)
    return np.asarray(scores <= distinct_scores[np.abs(counts.cumsum()[:-1] - fraction * len(scores)).argmin()])
