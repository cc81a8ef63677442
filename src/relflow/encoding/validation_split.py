"""The validation split that a fit makes when it is given no validation data."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from relflow.errors import DataError
from relflow.tables.holdout import HashSplitter, choose_holdout, hash_rows
from relflow.tables.roles import ColumnRoles
from relflow.tables.timestamps import MISSING_TIME, Timestamps

MIN_RECORDS_TO_SPLIT = 20
VALIDATION_FRACTION = 0.15
MAX_VALIDATION_RECORDS = 50_000
# If chance or large groups put the held-out count outside these multiples of its target, the threshold is moved.
FRACTION_BOUNDS = (1 / 3, 7 / 3)


class SplitKeys(NamedTuple):
    """What the records of one reading can be split by. The callables run only if their result is needed."""

    record_count: int
    roles: ColumnRoles
    groups: pa.Table | None
    read_times: Callable[[], Timestamps | None]
    read_hashes: Callable[[], np.ndarray]


class ValidationSplitter:
    """Fixes its rule at the first reading of a source, so that a record keeps its side in later readings."""

    def __init__(self, group: Sequence[str], seed: int) -> None:
        self.group, self.seed = group, seed
        # How records are held out, such as "by time". Empty if none are, and None before the first reading.
        self.method: str | None = None
        self.score_threshold = 0.0
        # The last training time and the last validation time of the first reading.
        self.time_bounds = 0, 0

    def assign_records(self, keys: SplitKeys) -> tuple[np.ndarray, np.ndarray]:
        """Return the masks of training records and of validation records. A record may be in neither."""
        is_first_reading = self.method is None
        if self.method == "" or (is_first_reading and keys.record_count < MIN_RECORDS_TO_SPLIT):
            self.method = ""
            return np.ones(keys.record_count, bool), np.zeros(keys.record_count, bool)
        fraction = min(VALIDATION_FRACTION, MAX_VALIDATION_RECORDS / keys.record_count)
        times = keys.read_times() if self.method in (None, "by time") and not self.group else None
        if times is not None:
            # A record with no cutoff counts as the oldest, so it is trained on.
            is_missing = times.values == MISSING_TIME
            times = replace(times, values=np.where(is_missing, times.values.min(), times.values))
            if not is_first_reading:
                is_train = is_missing | (times.values <= self.time_bounds[0]) | (times.values > self.time_bounds[1])
                return is_train, ~is_train
            if times.values.min() < times.values.max():
                return self.split_by_time(times, keys.roles, fraction)
        splitter = HashSplitter(fraction, self.seed)
        if keys.groups is None:
            scores = splitter.score_records(keys.read_hashes())
        else:
            scores = splitter.score_groups(hash_rows(keys.groups))
        if is_first_reading:
            self.method = f"by {', '.join(self.group)}" if self.group else "at random"
            self.score_threshold = self.choose_threshold(scores, fraction)
        return scores >= self.score_threshold, scores < self.score_threshold

    def choose_threshold(self, scores: np.ndarray, fraction: float) -> float:
        """Prefer `fraction` itself: it does not depend on the other records, so it holds in later fits too."""
        if FRACTION_BOUNDS[0] <= np.mean(scores < fraction) / fraction <= FRACTION_BOUNDS[1]:
            return fraction
        distinct_scores, counts = np.unique(scores, return_counts=True)
        if len(distinct_scores) < 2:
            raise DataError(
                f"Cannot hold out validation records {self.method}: every record is in one group, and a split needs "
                "two groups. Pass validate=, or another group=."
            )
        return float(distinct_scores[1 + np.abs(counts.cumsum()[:-1] - fraction * len(scores)).argmin()])

    def split_by_time(self, times: Timestamps, roles: ColumnRoles, fraction: float) -> tuple[np.ndarray, np.ndarray]:
        record_count = len(times.values)
        try:
            train_rows, validation_rows = choose_holdout(
                record_count, times=times, horizon=roles.horizon, zone=roles.zone, fraction=fraction
            )
        except DataError as error:
            raise DataError(
                f"Cannot hold out validation records by time. {error} You can also pass validate= or group= to fit."
            ) from None
        self.method = "by time"
        self.time_bounds = int(times.values[train_rows].max()), int(times.values.max())
        masks = np.zeros((2, record_count), bool)
        masks[0, train_rows] = masks[1, validation_rows] = True
        return masks[0], masks[1]
