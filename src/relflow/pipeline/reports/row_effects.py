"""The change in an ensemble's predictions when source rows are removed from a history.

Q: queries. U: distinct pairs of an anchor row and a cutoff. G: groups, each a range of a history's positions.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from relflow.pipeline.featurization.engine import AnchorResolver, Queries
from relflow.pipeline.featurization.histories import HistoryIndex
from relflow.pipeline.featurization.paths import Anchor
from relflow.pipeline.featurization.store import ColumnStore, take_rows
from relflow.pipeline.reports.counterfactuals import SourceHistory, StoreView, get_anchor_domain, list_indices
from relflow.ragged import concat_ranges
from relflow.tables.timestamps import MISSING_TIME

# The search removes each of the newest rows alone and the older ones in groups. It then keeps splitting the
# `SEARCH_BEAM` strongest groups into `GROUP_SPLITS` parts, until they are single rows.
NEWEST_ROWS, FIRST_GROUPS, SEARCH_BEAM, GROUP_SPLITS = 4, 8, 2, 4

# Returns the effects on the queries at some indices of reading the view in place of the database.
type EffectFunction = Callable[[StoreView, np.ndarray], np.ndarray]


class RowEffects(NamedTuple):
    query_index: np.ndarray
    # The removed source rows, or None if each query's whole history was removed.
    source_rows: np.ndarray | None
    effects: np.ndarray


def schedule_rounds(anchor_rows: np.ndarray, cutoffs: np.ndarray, other_rows: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Split the queries that have an anchor into rounds in which none reads a history that another one modifies.

    `other_rows` holds the rows [Q] of the other anchors in the same table, which read their histories unmodified.
    """
    # For each anchor row, the cutoff at which a round modifies its history, or None if the round only reads it.
    rounds: list[tuple[dict[int, int | None], list[int]]] = []
    for index in np.flatnonzero(anchor_rows >= 0).tolist():
        uses: dict[int, int | None] = {int(rows[index]): None for rows in other_rows}
        uses[int(anchor_rows[index])] = int(cutoffs[index])
        compatible = (each for each in rounds if all(each[0].get(row, use) == use for row, use in uses.items()))
        if (chosen := next(compatible, None)) is None:
            rounds.append(chosen := ({}, []))
        chosen[0].update(uses)
        chosen[1].append(index)
    return [np.array(indices) for _, indices in rounds]


def split_ranges(starts: np.ndarray, stops: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Split each range [U, G] into `count` nearly equal parts, and return their bounds [U, G * count]."""
    edges = starts[..., None] + (stops - starts)[..., None] * np.arange(count + 1) // count
    return edges[..., :-1].reshape(len(starts), -1), edges[..., 1:].reshape(len(starts), -1)


class RowRemover:
    """Builds views without some rows of `history` and their descendants. They serve only `anchor_rows`."""

    def __init__(self, store: ColumnStore, history: HistoryIndex, anchor_rows: np.ndarray | None) -> None:
        self.store, self.history, links = store, history, history.path.links
        # Each index at or below the history, with the positions to keep and the history's row above each of them.
        self.indices: list[tuple[HistoryIndex, np.ndarray, np.ndarray]] = []
        for index in (index for index in list_indices(store) if index.path.links[: len(links)] == links):
            if anchor_rows is None:
                positions = np.arange(len(index.codes))
            else:
                first = index.find_first(anchor_rows)
                positions = concat_ranges(first, index.find_first(anchor_rows + 1) - first)
            ancestors = index.get_rows(positions)
            for link in reversed(index.path.links[len(links) :]):
                ancestors = store.get_link_rows(link)[ancestors]
            self.indices.append((index, positions, ancestors))

    def remove_positions(self, removed_positions: np.ndarray) -> StoreView:
        view, removed_rows = StoreView(self.store), self.history.get_rows(removed_positions)
        *parent_links, link = self.history.path.links
        for index, positions, ancestors in self.indices:
            kept = positions[~np.isin(ancestors, removed_rows)]
            view.replace_history(index, index.codes[kept])
            if parent_links and index is self.history:
                parents, times = (
                    self.store.get_link_rows(link),
                    self.store.get_first_child_times(str(link.parent), (link,)),
                )
                times = view.first_child_times[link,] = times.copy()
                times[parents[removed_rows]] = MISSING_TIME
                np.minimum.at(times, take_rows(parents, index.get_rows(kept), -1), index.get_times(kept))
        return view


class RowSearch:
    """Removes rows of one history for the queries of one round, of which `query_index` holds the indices."""

    def __init__(
        self,
        remover: RowRemover,
        measure: EffectFunction,
        query_index: np.ndarray,
        anchor_rows: np.ndarray,
        cutoffs: np.ndarray,
    ) -> None:
        self.remover, self.measure, self.query_index = remover, measure, query_index
        # Within a round, queries with one anchor row have one cutoff.
        _, first_queries, self.unit_index = np.unique(anchor_rows, return_index=True, return_inverse=True)
        self.first, self.stop = remover.history.find_range(anchor_rows[first_queries], cutoffs[first_queries])

    def measure_ranges(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Return the effects [Q] of removing one range [U] from each history."""
        effects, is_affected = np.zeros(len(self.query_index)), (stops > starts)[self.unit_index]
        if is_affected.any():
            view = self.remover.remove_positions(concat_ranges(starts, stops - starts))
            effects[is_affected] = self.measure(view, self.query_index[is_affected])
        return effects

    def measure_history(self) -> RowEffects:
        has_rows = (self.stop > self.first)[self.unit_index]
        return RowEffects(self.query_index[has_rows], None, self.measure_ranges(self.first, self.stop)[has_rows])

    def iter_row_effects(self) -> Iterator[RowEffects]:
        middle, units = np.maximum(self.stop - NEWEST_ROWS, self.first)[:, None], self.unit_index
        older = split_ranges(self.first[:, None], middle, FIRST_GROUPS)
        newest = split_ranges(middle, self.stop[:, None], NEWEST_ROWS)
        starts, stops = np.concatenate([older, newest], axis=2)  # [U, G]
        while (sizes := stops - starts).any():
            effects = np.stack([self.measure_ranges(*bounds) for bounds in zip(starts.T, stops.T, strict=True)], 1)
            queries, groups = np.nonzero(sizes[units] == 1)
            source_rows = self.remover.history.get_rows(starts[units[queries], groups])
            yield RowEffects(self.query_index[queries], source_rows, effects[queries, groups])
            strengths = np.zeros(sizes.shape)
            np.add.at(strengths, units, np.abs(effects))
            strongest = np.where(sizes > 1, -strengths, np.inf).argsort(axis=1, kind="stable")[:, :SEARCH_BEAM]
            starts, sizes = (np.take_along_axis(values, strongest, 1) for values in (starts, sizes * (sizes > 1)))
            starts, stops = split_ranges(starts, starts + sizes, GROUP_SPLITS)


def iter_searches(
    store: ColumnStore, queries: Queries, source: SourceHistory, anchors: Sequence[Anchor], measure: EffectFunction
) -> Iterator[RowSearch]:
    """Yield a search for each round of `queries`. `anchors` are all those that the ensemble reads."""
    resolver, history = AnchorResolver(store, queries), HistoryIndex.get_or_build(store, source.path)
    domain = get_anchor_domain(source.anchor)
    others = [anchor for anchor in anchors if anchor != source.anchor and get_anchor_domain(anchor) == domain]
    anchor_rows, other_rows = resolver.get_rows(source.anchor).astype(np.int64), [*map(resolver.get_rows, others)]
    # Removing a row can move another anchor to any row of its table, so its index must stay whole.
    remover = RowRemover(store, history, None if others else np.setdiff1d(anchor_rows, [-1]))
    for index in schedule_rounds(anchor_rows, queries.cutoffs, other_rows):
        yield RowSearch(remover, measure, index, anchor_rows[index], queries.cutoffs[index])
