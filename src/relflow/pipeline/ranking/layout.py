"""Choosing what a ranker reads from the database: paths, item attributes and features.

F: features. Q: queries. K: the items that are commonest in labels.
"""

from dataclasses import dataclass

import numpy as np

from relflow.pipeline.featurization.candidates import CandidateBuilder
from relflow.pipeline.featurization.engine import FeatureEngine, Queries
from relflow.pipeline.featurization.features import Feature, Window
from relflow.pipeline.featurization.paths import Anchor, HistoryPath
from relflow.pipeline.labels import TaskRows
from relflow.pipeline.ranking.attributes import ItemAttribute, choose_attributes
from relflow.pipeline.ranking.interactions import (
    ITEM_MASK,
    InteractionPath,
    ItemLists,
    encode_pairs,
    iter_paths,
)

ITEM = "item"
MIN_CANDIDATES = 48
MAX_OTHER_PATHS, MAX_EVENT_COLUMNS, MAX_ATTRIBUTE_FEATURES = 3, 3, 12
# Entity features are screened against this many items, if those make up this share of all labels.
SCREENED_ITEMS, MIN_SCREENED_SHARE = 32, 0.25
SCREENING_ROWS, PATH_SEARCH_ROWS, MAX_SCREENED_FEATURES, MAX_COUNT_FEATURES = 8000, 2000, 36, 16
# A screened feature must explain this many times the variance that a random one would.
MIN_GAIN_RATIO = 3


@dataclass
class RankingLayout:
    """Times are on the database's axis. `other_paths` are further tables of events between entities and items."""

    other_paths: list[InteractionPath]
    event_columns: list[str]
    attributes: list[ItemAttribute]
    item_features: list[Feature]
    entity_features: list[Feature]
    snapshot_step: int
    end_of_training_data: int
    candidate_count: int


def count_candidates(top_k: int) -> int:
    return max(MIN_CANDIDATES, 2 * top_k)


def find_other_paths(rows: TaskRows) -> list[InteractionPath]:
    """Return paths to other dated tables that join entities to items, such as views when the events are purchases."""
    store, main = rows.store, rows.interactions.path
    paths = {
        path.table: path
        for link in store.graph.child_links[rows.event_link.parent]
        for path in next(filter(None, iter_paths(store.graph, link, main.item_table)), [])
        if path.table != main.table and store.is_dated(path.table) and len(path.item_links) == 1
    }
    return list(paths.values())[:MAX_OTHER_PATHS]


def choose_item_features(rows: TaskRows, period: int, before: int) -> list[Feature]:
    store, table = rows.store, rows.interactions.path.item_table
    anchor, item_rows = Anchor(ITEM, table), rows.interactions.catalogue.rows[:1]
    builder = CandidateBuilder(store, {ITEM: table}, Queries({ITEM: item_rows}, np.array([before])), period)
    # Trees overfit on an item's categories, which the affinity features cover. The key of a small table is kept.
    key = (store.tables[table].primary_key,)
    features = [
        feature for feature in builder.iter_attributes(anchor) if not feature.is_categorical or feature.columns == key
    ]
    paths = [HistoryPath(rows.interactions.path.item_links[::-1])]
    paths += [HistoryPath((link,)) for link in store.graph.child_links[table] if store.is_dated(link.table)]
    counts = [
        Feature(anchor, "sum", None, path, Window(max(length, 1)))
        for path in list(dict.fromkeys(paths))[: 1 + MAX_OTHER_PATHS]
        for length in (period // 8, period)
    ]
    return [*features[:MAX_ATTRIBUTE_FEATURES], *counts, Feature(anchor, "age", None, paths[0], Window(rows=1))]


def build_screening_targets(
    rows: TaskRows, queries: Queries, labels: ItemLists, sample: np.ndarray
) -> np.ndarray | None:
    """Return the centred relevance [Q, K] of the commonest items, or None if they are a small part of the labels."""
    counts = np.bincount(labels.codes & ITEM_MASK)
    items = np.argsort(-counts, kind="stable")[:SCREENED_ITEMS]
    if counts[items].sum() < MIN_SCREENED_SHARE * counts.sum():
        return None
    targets = labels.contains(sample[:, None], items) / np.maximum(labels.lengths[sample, None], 1) ** 0.5
    is_eligible = np.ones(targets.shape, bool)
    if rows.task.exclude_seen:
        (entity_rows,) = queries.entity_rows.values()
        past = rows.interactions.read_past(entity_rows[sample], queries.cutoffs[sample])
        codes = encode_pairs(np.arange(len(sample))[:, None], items)
        is_eligible = ~np.isin(codes, encode_pairs(past.queries, past.items))
    targets = (targets - targets.sum(0) / np.maximum(is_eligible.sum(0), 1)) * is_eligible
    return np.asarray((targets - targets.mean(0)) / (targets.std(0) ** 0.5 + 1e-6), np.float32)


def select_forward(matrix: np.ndarray, targets: np.ndarray) -> list[int]:
    """Greedily choose the features [F, Q] that add most to a linear regression of `targets` [Q, K]."""
    is_missing = np.isnan(matrix)
    filled = np.where(is_missing, 0, matrix)
    scales = np.abs(filled).sum(1, keepdims=True) / np.maximum(np.count_nonzero(filled, 1), 1)[:, None] + 1e-12
    columns = np.where(is_missing, -1, np.arcsinh(filled * (8 / scales).astype(np.float32)))
    columns -= columns.mean(1, keepdims=True)
    columns /= np.sqrt(np.square(columns).sum(1, keepdims=True)) + 1e-6
    projections, norms = columns @ targets, np.ones(len(columns), np.float32)  # [F, K], [F]
    threshold = MIN_GAIN_RATIO * np.square(targets).sum() / len(targets)
    selected, basis = list[int](), np.zeros((0, len(columns)), np.float32)
    while len(selected) < MAX_SCREENED_FEATURES:
        gains = np.square(projections).sum(1) / np.maximum(norms, 0.05)
        if gains[best := int(gains.argmax())] <= threshold:
            break
        # The covariances [F] with the part of the best feature that is orthogonal to those before it.
        scale = max(float(norms[best]), 0.05) ** -0.5
        covariances = (columns @ columns[best] - basis[:, best] @ basis) * scale
        projections -= np.outer(covariances, projections[best] * scale)
        projections[[*selected, best]] = 0
        norms, basis = norms - covariances**2, np.vstack([basis, covariances])
        selected.append(best)
    return selected


def choose_entity_features(
    rows: TaskRows, queries: Queries, labels: ItemLists, period: int, seed: int
) -> list[Feature]:
    """Return the entity's attributes, and the features along any path that predict the commonest items."""
    sample = np.random.default_rng(seed).permutation(len(queries))[:SCREENING_ROWS]
    builder = CandidateBuilder(rows.store, rows.entities, queries.take(sample[:PATH_SEARCH_ROWS]), period)
    ((column, table),) = rows.entities.items()
    key = (rows.store.tables[table].primary_key,)
    features = [feature for feature in builder.iter_attributes(Anchor(column, table)) if feature.columns != key]
    features = features[:MAX_ATTRIBUTE_FEATURES]
    if (targets := build_screening_targets(rows, queries, labels, sample)) is not None:
        proposed = [feature for feature in builder.build_features() if feature.path and not feature.is_categorical]
        counts = [feature for feature in proposed if feature.statistic == "sum" and feature.value is None]
        features += [feature for feature in counts if feature.window in (Window(), Window(period))][:MAX_COUNT_FEATURES]
        if proposed:
            matrix = FeatureEngine(proposed).compute_matrix(rows.store, queries.take(sample))
            features += [proposed[index] for index in select_forward(matrix, targets)]
    return list(dict.fromkeys(features))


def choose_layout(rows: TaskRows, queries: Queries, labels: ItemLists, snapshot_step: int, seed: int) -> RankingLayout:
    interactions, before = rows.interactions, int(queries.cutoffs.max())
    period = rows.axis.measure_duration(rows.task.horizon)
    specs = rows.store.specs[interactions.path.table].columns
    return RankingLayout(
        other_paths=find_other_paths(rows),
        event_columns=[name for name, spec in specs.items() if spec.encoding == "number"][:MAX_EVENT_COLUMNS],
        attributes=choose_attributes(interactions.catalogue, before),
        item_features=choose_item_features(rows, period, before),
        entity_features=choose_entity_features(rows, queries, labels, period, seed),
        snapshot_step=snapshot_step,
        end_of_training_data=rows.end_of_data,
        candidate_count=count_candidates(rows.task.top_k),
    )
