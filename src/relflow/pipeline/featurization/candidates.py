"""Proposing features along every path from the entity, with less detail as the budget is spent."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, islice

import numpy as np

from relflow.pipeline.featurization.engine import AnchorResolver, Queries
from relflow.pipeline.featurization.features import Feature, Operation, Value, Window
from relflow.pipeline.featurization.histories import HistoryIndex, trace_path
from relflow.pipeline.featurization.paths import MAX_HISTORY_DEPTH, Anchor, HistoryPath, Link, Step
from relflow.pipeline.featurization.store import ColumnStore

MAX_HISTORIES = 72
# The nearest histories get full detail until there are this many features, the next ones medium, and the rest low.
FULL_DETAIL_LIMIT, MEDIUM_DETAIL_LIMIT, MAX_CANDIDATES = 300, 900, 1800
# After a first screening, the best histories get full detail, up to this many more features.
MAX_REFINEMENTS = 700
MAX_LABEL_SHARES, MAX_KEY_COUNTS = 8, 24
MAX_OWN_VALUES, MAX_PARENT_VALUES = 48, 16
MAX_GROUPS = 6
MIN_CALENDAR_CUTOFFS = 50
# A history that fewer than this share of the training queries can see is not proposed.
MIN_COVERAGE = 0.003
PATH_SAMPLE_ROWS = 2000


@dataclass(frozen=True)
class Detail:
    """Window lengths in horizons and in rows, for counts and for values."""

    count_periods: tuple[float, ...]
    value_periods: tuple[float, ...]
    value_rows: tuple[int, ...]


FULL = Detail((0.25, 0.5, 1, 2, 4, 12, 48), (0.25, 1, 3, 12, 72), (3, 10, 40))
MEDIUM = Detail((0.25, 1, 4, 24), (1, 4), (5, 40))
LOW = Detail((1, 12), (), (10,))


class CandidateBuilder:
    """Proposes features for `queries`, a sample of the training rows. `period` is the task's horizon."""

    def __init__(self, store: ColumnStore, entities: dict[str, str], queries: Queries, period: int) -> None:
        self.store, self.entities, self.period, self.cutoffs = store, entities, period, queries.cutoffs
        self.resolver = AnchorResolver(store, queries)

    def build_features(self) -> list[Feature]:
        anchors = [anchor for column, table in self.entities.items() for anchor in self.iter_anchors(column, table)]
        features = [*self.iter_calendar_features(anchors[0])]
        features += [feature for anchor in anchors if anchor.table for feature in self.iter_attributes(anchor)]
        features += [
            Feature(anchor, "same_row", other_anchor=other)
            for anchor, other in combinations(anchors, 2)
            if anchor.table and anchor.table == other.table
        ]
        features = features[:MEDIUM_DETAIL_LIMIT]
        first_history = len(features)
        for anchor, path in self.list_histories(anchors):
            count = len(features) - first_history
            if count < MAX_CANDIDATES:
                detail = FULL if count < FULL_DETAIL_LIMIT else MEDIUM if count < MEDIUM_DETAIL_LIMIT else LOW
                features += self.iter_history_features(anchor, path, detail)
        return list(dict.fromkeys(features))

    def refine_features(self, proposed: Sequence[Feature], gains: np.ndarray) -> list[Feature]:
        """Propose the features that are not yet among `proposed` for the histories with the highest total `gains`."""
        history_gains = Counter[tuple[Anchor, HistoryPath]]()
        for feature, gain in zip(proposed, gains, strict=True):
            if feature.path is not None and gain > 0:
                history_gains[feature.anchor, feature.path] += gain
        known, added = set(proposed), dict[Feature, None]()
        for (anchor, path), _ in history_gains.most_common():
            if len(added) < MAX_REFINEMENTS:
                added |= dict.fromkeys(
                    new for new in self.iter_history_features(anchor, path, FULL) if new not in known
                )
        return list(added)

    # Paths

    def iter_anchors(self, column: str, table: str) -> Iterator[Anchor]:
        """Yield the anchors that exist for some query and differ from those before them, then the entity's groups."""
        entity, earlier = Anchor(column, table), list[Anchor]()
        for anchor in self.store.graph.iter_anchors(entity):
            rows = self.resolver.get_rows(anchor)
            twins = (other for other in earlier if other.table == anchor.table)
            is_new = not any(np.array_equal(rows, self.resolver.get_rows(other)) for other in twins)
            if anchor == entity or ((rows >= 0).mean() >= MIN_COVERAGE and is_new and self.is_stable(anchor)):
                earlier.append(anchor)
                yield anchor
        if self.store.tables[table].time:
            labels = [name for name, spec in self.store.specs[table].columns.items() if len(spec.labels) >= 20]
            keys = sorted(self.store.tables[table].foreign_keys)
            groups = [*((name,) for name in labels), *combinations(keys, 2)]
            links = [Link(table, columns, None) for columns in groups[: 4 * MAX_GROUPS]]
            yield from (entity.extend(Step(link)) for link in islice(filter(self.is_distinct_group, links), MAX_GROUPS))

    def is_distinct_group(self, link: Link) -> bool:
        """Whether the groups have several rows each, and are not nearly those of one of their columns."""
        frame = (
            self.store.tables[link.table]
            .read()[list(link.columns)]
            .filter(self.store.get_creation_times(link.table) < self.cutoffs.max())
        )
        count = frame.n_unique()
        return 10 * count < len(frame) and (frame.width == 1 or all(count > 2 * column.n_unique() for column in frame))

    def is_stable(self, anchor: Anchor) -> bool:
        """Whether the parent of the newest child is usually that of older children too, like a driver's team."""
        if not anchor.steps[0].to_newest_child:
            return True
        child, parent = (step.link for step in anchor.steps[:2])
        history = HistoryIndex.get_or_build(self.store, HistoryPath((child,)))
        entity_rows = self.resolver.get_rows(Anchor(anchor.column, anchor.entity_table))
        first, stop = history.find_range(entity_rows, self.cutoffs)
        newest = np.where(stop > first, stop - 1, -1)
        # Rows of the same day are often one event, such as the lines of an order.
        _, earlier_stop = history.find_range(entity_rows, history.get_times(newest) - self.store.axis.day)
        pairs = np.stack([newest, earlier_stop - 1])[:, earlier_stop > first]
        parents = self.store.get_link_rows(parent)[history.get_rows(pairs)]
        return bool(2 * np.count_nonzero((parents[0] == parents[1]) & (parents[0] >= 0)) > parents.shape[1])

    def list_histories(self, anchors: list[Anchor]) -> list[tuple[Anchor, HistoryPath]]:
        """List the histories that some query can see, nearest first."""
        graph, found = self.store.graph, list[tuple[Anchor, HistoryPath]]()
        pending = [
            (anchor, HistoryPath((link,)))
            for anchor in anchors
            for link in (graph.child_links[anchor.table] if anchor.table else [anchor.steps[-1].link])
        ]
        while pending and len(found) < MAX_HISTORIES:
            anchor, path = min(pending, key=lambda pair: pair[0].depth + len(pair[1].links) + (not pair[0].table))
            pending.remove((anchor, path))
            if any(self.is_duplicate(path, other) for owner, other in found if owner == anchor):
                continue
            first, stop = HistoryIndex.get_or_build(self.store, path).find_range(
                self.resolver.get_rows(anchor), self.cutoffs
            )
            if (stop > first).mean() < MIN_COVERAGE:
                continue
            found += [(anchor, path), *((anchor, delayed) for delayed in self.iter_delayed_paths(path))]
            if len(path.links) < MAX_HISTORY_DEPTH:
                pending += [(anchor, HistoryPath((*path.links, link))) for link in graph.child_links[path.table]]
        return found

    def is_duplicate(self, path: HistoryPath, other: HistoryPath) -> bool:
        """Whether two paths lead from each anchor to the same rows, as when lines repeat their order's customer."""
        if path.table != other.table:
            return False
        rows, times = self.store.get_time_order(path.table)
        rows = rows[: times.searchsorted(self.cutoffs.max())]
        rows = rows[:: max(len(rows) // PATH_SAMPLE_ROWS, 1)]
        return bool(np.array_equal(trace_path(self.store, path, rows)[0], trace_path(self.store, other, rows)[0]))

    def iter_delayed_paths(self, path: HistoryPath) -> Iterator[HistoryPath]:
        """Yield the path dated by each time at which some of its columns become known after their rows."""
        store, times = self.store, self.store.get_event_times(path.table)
        known_at, seen = store.tables[path.table].known_at, set[object]()
        for column in store.specs[path.table].columns:
            known, source = store.get_known_times(path.table, column), known_at.get(column, column)
            if known is not None and source not in seen and ((known > times) & (known < self.cutoffs.max())).any():
                seen.add(source)
                yield HistoryPath(path.links, column)

    # Features

    def iter_calendar_features(self, anchor: Anchor) -> Iterator[Feature]:
        # With few cutoffs, or for the date with under two years of them, these only identify each training cutoff.
        if self.store.axis.is_calendar and len(np.unique(self.cutoffs)) >= MIN_CALENDAR_CUTOFFS:
            is_long = np.ptp(self.cutoffs) > 730 * self.store.axis.day
            parts: tuple[Operation, ...] = ("hour", "weekday", "day_of_year", "date")
            yield from (Feature(anchor, "value", Value(part)) for part in parts[: 4 if is_long else 2])

    def iter_attributes(self, anchor: Anchor) -> Iterator[Feature]:
        table = self.store.tables[str(anchor.table)]
        if isinstance(table.time, str):
            yield Feature(anchor, "value", Value("age", table.time))
        if len(self.store.graph.child_links[anchor.table]) > 1:
            yield Feature(anchor, "idle_time")
        for column, spec in self.store.specs[str(anchor.table)].columns.items():
            if spec.encoding == "timestamp":
                yield Feature(anchor, "value", Value("age", column))
                if column in table.future and self.store.axis.is_calendar:
                    yield from (Feature(anchor, "value", Value(part, column)) for part in ("hour", "weekday"))
            elif spec.encoding != "declared":
                yield Feature(anchor, "value", Value("category" if spec.labels else "number", column))

    def list_values(self, table: str, via: Link | None = None) -> tuple[list[Value], list[Value]]:
        """List a table's quantities, and its label shares and ages. The commonest labels of all columns come first."""
        columns, time = self.store.specs[table].columns, self.store.tables[table].time
        numbers = [
            Value("number", name, via=via) for name, spec in columns.items() if spec.encoding in ("number", "length")
        ]
        timestamps = [name for name, spec in columns.items() if spec.encoding == "timestamp"]
        others = [
            Value("age", name, via=via) for name in [*timestamps, *([time] if via and isinstance(time, str) else [])]
        ]
        for rank in range(MAX_LABEL_SHARES):
            others += [
                Value("equals", name, spec.labels[rank], via)
                for name, spec in columns.items()
                if len(spec.labels) > max(rank, 1)
            ]
        return numbers, others

    def get_window(self, periods: float, skipped_periods: float = 0) -> Window:
        return Window(max(int((periods + skipped_periods) * self.period), 1), int(skipped_periods * self.period))

    def iter_history_features(self, anchor: Anchor, path: HistoryPath, detail: Detail) -> Iterator[Feature]:
        store, table = self.store, path.table
        numbers, shares = (values[:MAX_OWN_VALUES] for values in self.list_values(table))
        parent_links = [
            link for link in store.graph.parent_links[table] if link != path.links[0] or len(path.links) > 1
        ]
        is_dated = store.is_dated(table) or bool(store.specs[table].dated_by)
        yield from self.iter_count_features(anchor, path, detail if is_dated else Detail((), (), ()))
        windows = [*map(self.get_window, detail.value_periods), *(Window(rows=rows) for rows in detail.value_rows)]
        if detail is FULL and len(numbers) <= 4:
            numbers += [Value("product", first.column, second.column) for first, second in combinations(numbers, 2)]
        for value in numbers:
            yield from (Feature(anchor, "mean", value, path, window) for window in (Window(), *windows))
            yield Feature(anchor, "last", value, path, Window(rows=1))
            if detail is not LOW:
                yield Feature(anchor, "std", value, path)
            if detail is FULL:
                yield from self.iter_quantity_features(anchor, path, value)
        for value in shares:
            yield from (Feature(anchor, statistic, value, path) for statistic in ("mean", "sum"))
            yield from (Feature(anchor, "mean", value, path, window) for window in windows[1::2])
            for depth in range(1, len(path.links)) if value.operation == "equals" else ():
                yield Feature(anchor, "per_parent", value, path, parent_depth=depth)
        if detail is LOW:
            return
        for name, spec in store.specs[table].columns.items():
            if spec.labels:
                yield Feature(anchor, "last", Value("category", name), path, Window(rows=1))
        for link in parent_links:
            inherited = [value for values in self.list_values(str(link.parent), link) for value in values]
            if detail is FULL and (
                key_spec := store.specs[str(link.parent)].columns.get(
                    key := str(store.tables[str(link.parent)].primary_key)
                )
            ):
                labels = key_spec.labels[:MAX_KEY_COUNTS]
                yield from (Feature(anchor, "sum", Value("equals", key, label, link), path) for label in labels)
            for value in inherited[: MAX_PARENT_VALUES if detail is FULL else 4]:
                yield from (Feature(anchor, "mean", value, path, window) for window in (Window(), Window(rows=10)))
                if value.operation != "equals":
                    yield Feature(anchor, "last", value, path, Window(rows=1))
            if detail is FULL and link not in path.links:
                value = Value("new_key", link.columns[0])
                yield from (Feature(anchor, statistic, value, path) for statistic in ("mean", "sum"))
                yield Feature(anchor, "mean", value, path, self.get_window(3))

    def iter_count_features(self, anchor: Anchor, path: HistoryPath, detail: Detail) -> Iterator[Feature]:
        windows = [self.get_window(periods) for periods in detail.count_periods]
        yield from (Feature(anchor, "sum", None, path, window) for window in (Window(), *windows))
        yield from (
            Feature(anchor, "per_parent", None, path, parent_depth=depth) for depth in range(1, len(path.links))
        )
        if not windows:
            return
        ranks = (0, 1, 2, 3, 10) if detail is FULL else (0, 1, 3) if detail is MEDIUM else (1,)
        yield from (Feature(anchor, "age", None, path, Window(rows=rank)) for rank in ranks)
        if detail is LOW:
            return
        period, new_day = self.get_window(1), Value("new_day")
        yield Feature(anchor, "rate", None, path, period)
        yield Feature(anchor, "span", None, path)
        if anchor.table and self.store.tables[anchor.table].time:
            yield Feature(anchor, "tenure", None, path)
        yield from (Feature(anchor, "share", None, path, self.get_window(periods)) for periods in (1, 4))
        for link in self.store.graph.child_links[path.table]:
            for window in (Window(), self.get_window(1, 1), self.get_window(1, 2)):
                yield Feature(anchor, "coverage", None, path, window, child_link=link)
        if detail is FULL:
            yield Feature(anchor, "overdue", None, path)
            yield from (Feature(anchor, "sum", None, path, self.get_window(1, skipped)) for skipped in (1, 2))
            yield from (Feature(anchor, "active_periods", None, path, self.get_window(periods)) for periods in (1, 3))
            yield from (Feature(anchor, "sum", new_day, path, window) for window in (Window(), *windows[2:6]))
            yield Feature(anchor, "rate", new_day, path, period)
            yield from (Feature(anchor, statistic, Value("gap"), path) for statistic in ("std", "max"))

    def iter_quantity_features(self, anchor: Anchor, path: HistoryPath, value: Value) -> Iterator[Feature]:
        period = self.get_window(1)
        windows = [Window(), *map(self.get_window, FULL.value_periods), self.get_window(1, 1)]
        yield from (Feature(anchor, "sum", value, path, window) for window in windows)
        yield from (Feature(anchor, statistic, value, path) for statistic in ("min", "max"))
        yield from (Feature(anchor, statistic, value, path, period) for statistic in ("rate", "period_median"))
        yield Feature(anchor, "last", value, path, Window(rows=2))
        yield Feature(anchor, "trend", value, path, Window(rows=10))
        if value.operation == "number" and (threshold := self.store.specs[path.table].columns[value.column].threshold):
            exceeds = Value("exceeds", value.column, threshold)
            windows = [Window(), period, self.get_window(3), self.get_window(72), Window(rows=10), Window(rows=40)]
            yield from (Feature(anchor, "mean", exceeds, path, window) for window in windows)
