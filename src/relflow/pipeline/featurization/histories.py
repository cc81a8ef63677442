"""The rows at the end of a path, indexed by anchor and time, so that any window of a history is one range.

Q: queries. N: rows of the history. A position is an index into the N rows, sorted by anchor and then by time.
"""

import numpy as np

from relflow.pipeline.featurization.paths import HistoryPath
from relflow.pipeline.featurization.store import ALWAYS, ColumnStore, take_rows
from relflow.tables.timestamps import MISSING_TIME

RANK_BITS = 32
RANK_MASK = (1 << RANK_BITS) - 1


def trace_path(store: ColumnStore, path: HistoryPath, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the anchor of each of `rows`, and when all links to it were known, or None if that is at once."""
    delays = []
    if path.time_column and (known := store.get_known_times(path.table, path.time_column)) is not None:
        delays.append(known[rows])
    for index, link in reversed(list(enumerate(path.links))):
        if (known := store.get_link_times(link)) is not None:
            delays.append(take_rows(known, rows, MISSING_TIME))
        rows = take_rows(store.get_link_rows(link), rows, -1)
        if index:
            delays.append(take_rows(store.get_creation_times(str(link.parent)), rows, MISSING_TIME))
    return rows, np.maximum.reduce(delays) if delays else None


class HistoryIndex:
    """`rows` and `times` are in time order. `codes` [N] holds each row's anchor above its rank in that order."""

    def __init__(self, store: ColumnStore, path: HistoryPath) -> None:
        self.path = path
        self.rows, self.times = store.get_time_order(path.table)
        anchors, delays = trace_path(store, path, self.rows)
        if delays is not None and ((delays > self.times) & (anchors >= 0)).any():
            times = np.maximum(self.times, delays)
            order = times.argsort(kind="stable")
            self.rows, self.times, anchors = self.rows[order], times[order], anchors[order]
        ranks = np.flatnonzero(anchors >= 0)
        self.codes = anchors[ranks].astype(np.int64)
        self.codes <<= RANK_BITS
        self.codes |= ranks
        self.codes.sort()

    @classmethod
    def get_or_build(cls, store: ColumnStore, path: HistoryPath) -> HistoryIndex:
        """Return the store's index of `path`, building it on first use."""
        index = store.cache.get(path)
        if not isinstance(index, HistoryIndex):
            index = store.cache[path] = cls(store, path)
        return index

    def find_first(self, anchors: np.ndarray) -> np.ndarray:
        return self.codes.searchsorted(anchors.astype(np.int64) << RANK_BITS)

    def find_ranks(self, before: np.ndarray) -> np.ndarray:
        return self.times.searchsorted(before)

    def find_stop(self, anchors: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """Return the position [Q] after each anchor's last row among the `ranks` earliest rows."""
        return self.codes.searchsorted(anchors.astype(np.int64) << RANK_BITS | ranks)

    def find_range(self, anchors: np.ndarray, before: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions [Q] that bound each anchor's rows before its time. The anchor -1 has none."""
        return self.find_first(anchors), self.find_stop(anchors, self.find_ranks(before))

    def get_anchors(self, positions: np.ndarray) -> np.ndarray:
        return take_rows(self.codes, positions, -1) >> RANK_BITS

    def get_rows(self, positions: np.ndarray) -> np.ndarray:
        """Return the source rows at `positions`, and -1 for the position -1."""
        if not len(self.codes):
            return np.full(positions.shape, -1)
        return np.where(positions >= 0, self.rows[self.codes[positions] & RANK_MASK].astype(np.int64), -1)

    def get_times(self, positions: np.ndarray) -> np.ndarray:
        """Return the times at `positions`, and `ALWAYS` for the position -1."""
        if not len(self.codes):
            return np.full(positions.shape, ALWAYS)
        return np.where(positions >= 0, self.times[self.codes[positions] & RANK_MASK], ALWAYS)
