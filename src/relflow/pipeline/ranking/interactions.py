"""The events that join entities to items, and the catalogue of items in order of appearance.

Q: queries. I: items. N: events, end to end.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from relflow.errors import DataError, SchemaError
from relflow.pipeline.featurization.histories import RANK_MASK, HistoryIndex
from relflow.pipeline.featurization.paths import HistoryPath, Link, LinkGraph
from relflow.pipeline.featurization.store import ColumnStore, memoize, take_rows
from relflow.ragged import concat_ranges, counts_to_offsets
from relflow.tables.timestamps import MISSING_TIME

# A pair's code holds its query above its item, so that codes sort by query and then by item.
ITEM_BITS = 32
ITEM_MASK = (1 << ITEM_BITS) - 1
# Events are read about this many at a time, which bounds memory.
BATCH_EVENTS = 1 << 20


def encode_pairs(queries: np.ndarray, items: np.ndarray) -> np.ndarray:
    return np.asarray(queries.astype(np.int64) << ITEM_BITS | items)


def find_codes(sorted_codes: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return the index of each of `codes` in `sorted_codes`, or -1."""
    index = np.minimum(sorted_codes.searchsorted(codes), len(sorted_codes) - 1)
    return np.asarray(np.where(take_rows(sorted_codes, index, -1) == codes, index, -1))


@dataclass(frozen=True)
class InteractionPath:
    """`entity_links` lead from the entity down to the events, and `item_links` from each event up to its item."""

    entity_links: tuple[Link, ...]
    item_links: tuple[Link, ...]

    @property
    def table(self) -> str:
        return self.entity_links[-1].table

    @property
    def item_table(self) -> str:
        return str(self.item_links[-1].parent)


def iter_paths(graph: LinkGraph, event_link: Link, item_table: str) -> Iterator[list[InteractionPath]]:
    """Yield the paths with the item's key on the events' own table, then on a child table, then on a parent table."""

    def list_item_links(table: object) -> list[Link]:
        return [link for link in graph.parent_links[str(table)] if link.parent == item_table and link != event_link]

    children = [link for link in graph.child_links[event_link.table] if link.table != event_link.table]
    parents = [link for link in graph.parent_links[event_link.table] if link.parent != event_link.parent]
    yield [InteractionPath((event_link,), (link,)) for link in list_item_links(event_link.table)]
    yield [
        InteractionPath((event_link, child), (link,))
        for child in children
        for link in list_item_links(child.table)
        if link != child
    ]
    yield [
        InteractionPath((event_link,), (parent, link)) for parent in parents for link in list_item_links(parent.parent)
    ]


def find_interaction_path(graph: LinkGraph, event_link: Link, item_table: str, events: str) -> InteractionPath:
    paths = next(filter(None, iter_paths(graph, event_link, item_table)), [])
    paths = [path for path in paths if path.table == events] or paths
    if not paths:
        raise SchemaError(
            f"Neither the events {event_link.table!r} nor a table linked to them has a foreign key to the items "
            f"{item_table!r}. Declare one in foreign_keys."
        )
    if len(paths) > 1:
        keys = ", ".join(" > ".join(map(str, path.item_links)) for path in paths)
        raise SchemaError(
            f"Several foreign keys lead from the events {event_link.table!r} to the items {item_table!r}: {keys}. "
            "Pass the table of the right one as events=, or leave the others out with rf.Table(ignore=)."
        )
    return paths[0]


@memoize
def get_item_rows(store: ColumnStore, path: InteractionPath) -> np.ndarray:
    """Return the item's row for each row of the events' table, or -1."""
    rows = store.get_link_rows(path.item_links[0])
    for link in path.item_links[1:]:
        before = np.minimum(store.get_event_times(path.table), MISSING_TIME - 1) + 1
        rows = store.keep_known(store.get_link_times(link), store.keep_created(link.table, rows, before), before)
        rows = take_rows(store.get_link_rows(link), rows, -1)
    return rows


@dataclass
class ItemLists:
    """The distinct items of each query as sorted pair `codes`. `lengths` [Q] also counts keys that are not items."""

    codes: np.ndarray
    lengths: np.ndarray

    def contains(self, queries: np.ndarray, items: np.ndarray) -> np.ndarray:
        return find_codes(self.codes, encode_pairs(queries, items)) >= 0


class Catalogue:
    """Indexes items by the time from which they exist, then by key, so that those at any cutoff are a prefix."""

    def __init__(self, store: ColumnStore, path: InteractionPath) -> None:
        self.store, self.table = store, path.item_table
        self.is_dated = bool(store.tables[self.table].time)
        times = store.get_creation_times(self.table)
        if not self.is_dated:
            event_times, known_times = store.get_event_times(path.table), store.get_link_times(path.item_links[0])
            first_times = np.full(len(times) + 1, MISSING_TIME)  # The last element takes the row -1.
            event_times = event_times if known_times is None else np.maximum(event_times, known_times)
            np.minimum.at(first_times, get_item_rows(store, path), event_times)
            times = np.maximum(times, first_times[:-1])
        by_key = store.get_key_order(self.table)
        self.rows = by_key[times[by_key].argsort(kind="stable")]  # [I]
        self.start_times = times[self.rows]
        self.indices = np.full(len(times) + 1, -1, np.int32)  # The last element takes the row -1.
        self.indices[self.rows] = np.arange(len(times))

    def __len__(self) -> int:
        return len(self.rows)

    def get_keys(self, items: np.ndarray) -> pa.Array:
        return self.store.get_keys(self.table).gather(self.rows[items]).rechunk().to_arrow()

    def to_lists(self, queries: np.ndarray, items: np.ndarray, query_count: int) -> pa.Array:
        """Return the keys of `items`, which are sorted by their `queries`, as one list for each query."""
        offsets = counts_to_offsets(np.bincount(queries, minlength=query_count))
        return pa.LargeListArray.from_arrays(offsets, self.get_keys(items))

    def read_lists(self, lists: pl.Series) -> ItemLists:
        """Look up lists of keys. Null keys and duplicates are ignored."""
        if not isinstance(lists.dtype, pl.List | pl.Array):
            raise DataError(
                f"The label {lists.name!r} holds {lists.dtype}, but a ranking needs a list of keys of {self.table!r} "
                "in each row. Group the rows by entity and as_of.",
                field=lists.name,
            )
        lists = lists.arr.to_list() if isinstance(lists.dtype, pl.Array) else lists
        pairs = lists.to_frame("key").with_row_index("query").explode("key").drop_nulls().unique()
        queries = pairs["query"].to_numpy()
        items = self.indices[self.store.find_rows(self.table, pairs["key"].alias(lists.name))]
        codes = np.unique(encode_pairs(queries[items >= 0], items[items >= 0]))
        return ItemLists(codes, np.bincount(queries, minlength=len(lists)))


@dataclass
class Events:
    """Each event's query (or entity), item, time and source row [N], sorted by query and then by time."""

    queries: np.ndarray
    items: np.ndarray
    times: np.ndarray
    rows: np.ndarray

    def take(self, index: np.ndarray) -> Events:
        return Events(self.queries[index], self.items[index], self.times[index], self.rows[index])


class Interactions:
    """The events along one path, indexed by entity and time."""

    def __init__(self, store: ColumnStore, path: InteractionPath, catalogue: Catalogue) -> None:
        self.store, self.path, self.catalogue = store, path, catalogue
        self.entity_table, item_link = str(path.entity_links[0].parent), path.item_links[0]
        # An event whose item becomes known later dates from then.
        time_column = None if store.get_link_times(item_link) is None else item_link.columns[0]
        self.history = HistoryIndex.get_or_build(store, HistoryPath(path.entity_links, time_column))
        self.item_rows = get_item_rows(store, path)

    def read_ranges(self, start: np.ndarray, stop: np.ndarray, item_counts: np.ndarray) -> Events:
        """Return the events at the positions `start` to `stop` [Q] whose items are among the first `item_counts`."""
        counts = stop - start
        ranks = self.history.codes[concat_ranges(start, counts)] & RANK_MASK
        rows = self.history.rows[ranks]
        items = self.catalogue.indices[self.item_rows[rows]]
        events = Events(np.arange(len(counts)).repeat(counts), items, self.history.times[ranks], rows)
        is_kept = (items >= 0) & (items < item_counts.repeat(counts))
        return events if is_kept.all() else events.take(is_kept)

    def read_past(self, entity_rows: np.ndarray, cutoffs: np.ndarray) -> Events:
        """Return each entity's events before its cutoff, with items that exist by then."""
        start, stop = self.history.find_range(self.store.keep_created(self.entity_table, entity_rows, cutoffs), cutoffs)
        return self.read_ranges(start, stop, self.catalogue.start_times.searchsorted(cutoffs))

    def read_newest(self, before: int, limit: int) -> Events:
        """Return about `limit` of the newest events before a time, with the entities numbered in order of key."""
        history, store = self.history, self.store
        entities = store.get_key_order(self.entity_table)
        entities = entities[store.get_creation_times(self.entity_table)[entities] < before]
        rank = int(history.times.searchsorted(before))
        start, stop = (history.find_stop(entities, np.array(bound)) for bound in (max(rank - limit, 0), rank))
        start, stop = start[stop > start], stop[stop > start]
        return self.read_ranges(start, stop, np.full(len(start), self.catalogue.start_times.searchsorted(before)))

    def find_future(self, entity_rows: np.ndarray, cutoffs: np.ndarray, horizon: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions [Q] that bound each entity's events within `horizon` of its cutoff."""
        ends = self.store.axis.shift_times(cutoffs, horizon)
        start, stop = (self.history.find_stop(entity_rows, self.history.find_ranks(time)) for time in (cutoffs, ends))
        return start, stop

    def build_labels(self, entity_rows: np.ndarray, cutoffs: np.ndarray, horizon: str, exclude_seen: bool) -> pl.Series:
        """Return the keys of each entity's distinct items within `horizon` of its cutoff."""
        start, stop = self.find_future(entity_rows, cutoffs, horizon)
        first = self.history.find_first(entity_rows) if exclude_seen else start
        batch_starts = np.flatnonzero(np.diff((stop - first).cumsum() // BATCH_EVENTS)) + 1
        parts = []
        for index in np.split(np.arange(len(cutoffs)), batch_starts):
            item_counts = np.full(len(index), len(self.catalogue))
            past, future = (
                self.read_ranges(low[index], high[index], item_counts) for low, high in ((first, start), (start, stop))
            )
            codes = np.setdiff1d(encode_pairs(future.queries, future.items), encode_pairs(past.queries, past.items))
            parts.append(pl.Series(self.catalogue.to_lists(codes >> ITEM_BITS, codes & ITEM_MASK, len(index))))
        return pl.concat(parts)
