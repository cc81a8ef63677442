"""Statistics of one history in windows before each query's cutoff.

Q: queries. K: rows examined in a window.
"""

from functools import cached_property

import numpy as np

from relflow.pipeline.featurization.features import Feature, Value, Window
from relflow.pipeline.featurization.histories import HistoryIndex
from relflow.pipeline.featurization.paths import HistoryPath
from relflow.pipeline.featurization.store import ALWAYS, ColumnStore, take_rows
from relflow.pipeline.featurization.values import HistoryRows
from relflow.tables.aggregates import PrefixScan, WindowAggregates
from relflow.tables.timestamps import MISSING_TIME

PERIOD_COUNT = 8
COVERAGE_ROWS = 24
ALL_ROWS = Window()
# A request with a few queries keeps the scans of each long history that it meets, up to this many cells in a store.
MIN_CACHED_ROWS, MAX_CACHED_CELLS = 4096, 1 << 25


class ScannedHistory:
    """A prefix scan over some anchors' rows, with the aggregates of the values that were read from it."""

    def __init__(self, store: ColumnStore, history: HistoryIndex, first: np.ndarray, stop: np.ndarray) -> None:
        self.scan = PrefixScan(first, stop)
        self.rows = HistoryRows(store, history, self.scan.positions)
        self.aggregates: dict[Value, WindowAggregates] = {}

    def get_aggregates(self, value: Value) -> WindowAggregates:
        if (aggregates := self.aggregates.get(value)) is None:
            aggregates = self.aggregates[value] = WindowAggregates(self.scan, self.rows.compute_values(value))
        return aggregates


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, np.where(denominator != 0, denominator, np.nan))


class WindowReader:
    """Reads `history` for the `anchors` [Q], which must exist, at the `cutoffs` [Q]."""

    def __init__(self, store: ColumnStore, history: HistoryIndex, anchors: np.ndarray, cutoffs: np.ndarray) -> None:
        self.store, self.history, self.anchors, self.cutoffs = store, history, anchors.astype(np.int64), cutoffs
        self.distinct_cutoffs, self.cutoff_index = np.unique(cutoffs, return_inverse=True)
        self.bounds: dict[int, np.ndarray] = {}
        self.first, self.stop = history.find_first(self.anchors), self.get_bound(0)
        self.value: Value | None = None
        self.is_shared = len(anchors) == 1 and self.stop[0] - self.first[0] >= MIN_CACHED_ROWS

    def get_bound(self, lag: int) -> np.ndarray:
        """Return the position [Q] after the last row that is more than `lag` time units old."""
        if (bound := self.bounds.get(lag)) is None:
            ranks = self.history.find_ranks(self.distinct_cutoffs - lag)[self.cutoff_index]
            bound = self.bounds[lag] = self.history.find_stop(self.anchors, ranks)
        return bound

    def get_range(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        if window.rows:
            return np.maximum(self.first, self.stop - window.rows), self.stop
        return self.get_bound(window.start) if window.start else self.first, self.get_bound(window.stop)

    @cached_property
    def scanned(self) -> ScannedHistory:
        if not self.is_shared:
            return ScannedHistory(self.store, self.history, self.first, self.stop)
        scans, key = self.store.scans, (self.history.path, int(self.anchors[0]))
        if not isinstance(scanned := scans.get(key), ScannedHistory):
            kept = [scan for scan in scans.values() if isinstance(scan, ScannedHistory)]
            if sum(len(scan.rows.rows) * (2 * len(scan.aggregates) + 4) for scan in kept) > MAX_CACHED_CELLS:
                scans.clear()
            stop = self.history.find_first(self.anchors + 1)
            scanned = scans[key] = ScannedHistory(self.store, self.history, self.first, stop)
        return scanned

    @cached_property
    def cell_offsets(self) -> np.ndarray:
        return self.scanned.scan.get_cell_offsets(self.first)

    def select_value(self, value: Value | None) -> None:
        """Choose the value that the next statistics aggregate, and release the scans of the previous one."""
        if "scanned" in vars(self) and not self.is_shared:
            self.scanned.aggregates.clear()
        self.value = value

    @property
    def aggregates(self) -> WindowAggregates:
        assert self.value is not None
        return self.scanned.get_aggregates(self.value)

    def get_cells(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        start, stop = self.get_range(window)
        return start + self.cell_offsets, stop + self.cell_offsets

    def compute_sum(self, window: Window) -> np.ndarray:
        if self.value is None:
            start, stop = self.get_range(window)
            return np.subtract(stop, start)
        return self.aggregates.compute_sum(*self.get_cells(window))

    def get_position(self, rank: int) -> np.ndarray:
        """Return the position [Q] of the `rank`-th newest row, or for rank 0 of the first, or else -1."""
        position = self.stop - rank if rank else self.first
        return np.where((position >= self.first) & (position < self.stop), position, -1)

    def compute_age(self, rank: int) -> np.ndarray:
        times = self.history.get_times(self.get_position(rank))
        return np.where(times > ALWAYS, (self.cutoffs - times) / self.store.axis.day, np.nan)

    def compute_period_sums(self, length: int) -> np.ndarray:
        return np.stack([self.compute_sum(Window((lag + 1) * length, lag * length)) for lag in range(PERIOD_COUNT)])

    def compute_coverage(self, feature: Feature) -> np.ndarray:
        assert feature.child_link is not None
        start, stop = self.get_range(feature.window)
        positions = stop[:, None] - np.arange(1, COVERAGE_ROWS + 1)  # [Q, K]
        rows = self.history.get_rows(np.where(positions >= start[:, None], positions, -1))
        child_times = self.store.get_first_child_times(self.history.path.table, (feature.child_link,))
        has_child = take_rows(child_times, rows, MISSING_TIME) < self.cutoffs[:, None]
        return divide_or_nan(has_child.sum(1), np.minimum(stop - start, COVERAGE_ROWS))

    def compute_statistic(self, feature: Feature) -> np.ndarray:
        window = feature.window
        match feature.statistic:
            case "sum":
                return self.compute_sum(window)
            case "mean":
                return self.aggregates.compute_mean(*self.get_cells(window))
            case "last":
                assert self.value is not None
                positions = self.get_position(window.rows)
                return HistoryRows(self.store, self.history, positions).compute_values(self.value)
            case "age":
                return self.compute_age(window.rows)
            case "rate":
                return np.divide(self.compute_sum(ALL_ROWS), self.compute_age(0) + window.start / self.store.axis.day)
            case "share":
                return divide_or_nan(self.compute_sum(window), self.compute_sum(ALL_ROWS))
            case "per_parent":
                parents = HistoryIndex.get_or_build(
                    self.store, HistoryPath(self.history.path.links[: feature.parent_depth])
                )
                parent_reader = WindowReader(self.store, parents, self.anchors, self.cutoffs)
                return divide_or_nan(self.compute_sum(window), parent_reader.compute_sum(window))
            case "period_median":
                sums = np.sort(self.compute_period_sums(window.start), axis=0)
                return np.add(sums[PERIOD_COUNT // 2 - 1], sums[PERIOD_COUNT // 2]) / 2
            case "active_periods":
                return np.asarray((self.compute_period_sums(window.start) != 0).sum(0))
            case "trend":
                recent, overall = (self.aggregates.compute_mean(*self.get_cells(part)) for part in (window, ALL_ROWS))
                return np.subtract(recent, overall)
            case "std":
                return self.aggregates.compute_std(*self.get_cells(window))
            case "min" | "max":
                return self.aggregates.compute_extreme(self.stop + self.cell_offsets, feature.statistic)
            case "span":
                return np.subtract(self.compute_age(0), self.compute_age(1))
            case "tenure":
                created = self.store.get_creation_times(str(self.history.path.links[0].parent))[self.anchors]
                return np.subtract((self.cutoffs - created) / self.store.axis.day, self.compute_age(1))
            case "overdue":
                newest = self.compute_age(1)
                return divide_or_nan(newest * (self.stop - self.first - 1), self.compute_age(0) - newest)
            case _:
                return self.compute_coverage(feature)
