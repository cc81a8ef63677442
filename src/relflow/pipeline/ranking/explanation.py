"""Explaining one recommendation by the entity's past events.

V: variants of one query, each with some events hidden. P: its candidates.
"""

from dataclasses import replace

import numpy as np
import polars as pl
import pyarrow as pa

from relflow.errors import UnknownIdError
from relflow.pipeline.featurization.engine import Queries
from relflow.pipeline.labels import TaskRows
from relflow.pipeline.ranking.candidates import CandidateSource
from relflow.pipeline.ranking.collaborative import Snapshot
from relflow.pipeline.ranking.interactions import Events
from relflow.pipeline.ranking.pairs import Pairs
from relflow.pipeline.ranking.ranker import Ranker

# The events of this many past items are tested in each table: the newest ones, and those most similar to the item.
NEWEST_ITEMS, SIMILAR_ITEMS = 24, 24
MAX_VARIANT_EVENTS = 1 << 23


def choose_past_items(events: Events, item: int, snapshot: Snapshot) -> np.ndarray:
    items, first_index = np.unique(events.items[::-1], return_index=True)
    similarities = np.where(items == item, np.inf, snapshot.unit_vectors[items] @ snapshot.unit_vectors[item])
    share = min(MAX_VARIANT_EVENTS / (NEWEST_ITEMS + SIMILAR_ITEMS) / max(len(events.items), 1), 1)
    newest = first_index.argsort()[: int(NEWEST_ITEMS * share) + (share < 1)]
    return np.asarray(
        items[np.union1d(newest, (-similarities).argsort(kind="stable")[: int(SIMILAR_ITEMS * share) + (share < 1)])]
    )


def hide_items(events: Events, hidden_items: np.ndarray) -> Events:
    """Repeat the events of one query for each variant, without those of its item in `hidden_items` [V]."""
    variants, index = np.nonzero(events.items != hidden_items[:, None])
    return replace(events.take(index), queries=variants)


def explain_recommendation(ranker: Ranker, rows: TaskRows, query: Queries, item: object = None) -> pa.Table:
    """Return the past events behind the key `item`, by default the best one, for a single query.

    A row has the event's `table`, its `row` there, its `time` and its `item`. `effect` is how much the score of the
    `recommended` item would fall without all of the entity's events in that table with that item.
    """
    source = CandidateSource.get(rows, ranker.layout)
    ((_, candidates),) = source.iter_candidates(query, ranker.hit_rates)
    if item is None:
        positions = np.argsort(-ranker.score_candidates(candidates), kind="stable")[:1]
    else:
        item_row = rows.store.find_rows(source.catalogue.table, pl.Series("item", [item]))
        positions = np.flatnonzero(candidates.items == source.catalogue.indices[item_row])
    if not len(positions):
        subject = "No item is" if item is None else f"The item {item!r} is not"
        raise UnknownIdError(f"{subject} a candidate for this entity at this time. Pass a key that predict returns.")
    recommended, events = int(candidates.items[positions[0]]), source.read_events(query)
    snapshot = source.build_retriever(query, events).snapshot
    tested = {table: choose_past_items(part, recommended, snapshot) for table, part in events.items()}
    # The first variant hides nothing.
    tables = np.repeat(["", *tested], [1, *map(len, tested.values())])
    hidden_items = np.concatenate([[-1], *tested.values()])
    variants = query.take(np.zeros(len(tables), int))
    retriever = source.build_retriever(
        variants,
        {table: hide_items(part, np.where(tables == table, hidden_items, -1)) for table, part in events.items()},
    )
    pairs = Pairs(np.arange(len(tables)).repeat(len(candidates.items)), np.tile(candidates.items, len(tables)))
    entity_matrix = source.entity_engine.compute_matrix(rows.store, query).repeat(len(tables), 1)
    changed = source.build_candidates(variants, retriever, pairs, entity_matrix)
    scores = ranker.blend_members(changed).reshape(len(tables), -1)[:, positions[0]]  # [V]

    parts = []
    for table, part in events.items():
        part = part.take(np.isin(part.items, tested[table]))
        effects = (scores[0] - scores[tables == table])[tested[table].searchsorted(part.items)]
        columns = {
            "recommended": source.catalogue.get_keys(np.full(len(effects), recommended)),
            "table": pa.array([table] * len(effects), pa.string()),
            "row": pa.array(part.rows, pa.int64()),
            "time": rows.axis.to_arrow(part.times),
            "item": source.catalogue.get_keys(part.items),
            "effect": pa.array(effects, pa.float32()),
        }
        parts.append(pa.table(columns))
    return pa.concat_tables(parts).sort_by([("effect", "descending"), ("time", "descending")])
