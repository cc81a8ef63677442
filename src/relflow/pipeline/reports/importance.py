"""Permutation importance of a database's tables and columns for a whole ensemble.

Q: rows of the sample.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import polars as pl
import pyarrow as pa

from relflow.encoding.record_sample import MAX_SAMPLE_RECORDS
from relflow.errors import DataError
from relflow.evaluation.importance import choose_donors
from relflow.pipeline.ensemble import Ensemble
from relflow.pipeline.featurization.engine import AnchorResolver, Queries
from relflow.pipeline.featurization.histories import RANK_BITS, RANK_MASK
from relflow.pipeline.featurization.paths import Link
from relflow.pipeline.labels import TaskRows
from relflow.pipeline.ranking.evaluation import compute_ranking_importance
from relflow.pipeline.ranking.ranker import Ranker
from relflow.pipeline.reports.counterfactuals import (
    CounterfactualPredictor,
    SourceColumn,
    StoreView,
    get_anchor_domain,
    is_timestamp,
    list_anchors,
    list_columns,
    list_histories,
    list_indices,
)
from relflow.pipeline.task import CUTOFF

# A small sample is shuffled up to this many times.
MAX_REPEATS = 3
IMPORTANCE_SCHEMA = pa.schema({"table": pa.string(), "column": pa.string(), "importance": pa.float64()})


def sample_rows(frame: pl.DataFrame) -> pl.DataFrame:
    rows = np.random.default_rng(0).permutation(len(frame))[:MAX_SAMPLE_RECORDS]
    return frame[pl.Series(np.sort(rows))]


class Shuffler:
    """One random permutation of each table's rows, and of the anchors of `queries`."""

    def __init__(self, ensemble: Ensemble, rows: TaskRows, queries: Queries, seed: int) -> None:
        self.ensemble, self.rows, self.store, self.rng = ensemble, rows, rows.store, np.random.default_rng(seed)
        self.cutoff_range = [queries.cutoffs.min(), queries.cutoffs.max()]
        self.permutations: dict[str, np.ndarray] = {}
        parts, resolver = defaultdict[str | Link, list[np.ndarray]](list), AnchorResolver(self.store, queries)
        for anchor in list_anchors(ensemble):
            parts[get_anchor_domain(anchor)].append(resolver.get_rows(anchor))
        anchor_rows = {key: np.setdiff1d(np.concatenate(part), [-1]) for key, part in parts.items()}
        self.anchor_donors = {
            key: choose_donors(each, each.max(initial=0) + 1, self.rng) for key, each in anchor_rows.items()
        }

    def get_permutation(self, table: str) -> np.ndarray:
        """Permute separately the rows created before, among and after the cutoffs, so that values keep their period."""
        if table not in self.permutations:
            periods = np.searchsorted(self.cutoff_range, self.store.get_creation_times(table), "right")
            permutation = self.permutations[table] = np.arange(len(periods))
            for mask in (periods == period for period in range(3)):
                permutation[mask] = self.rng.permutation(permutation[mask])
        return self.permutations[table]

    def shuffle_ages(self, times: np.ndarray, before: np.ndarray) -> np.ndarray:
        return np.asarray(before - self.rng.permutation(before - times))

    def shuffle_column(self, column: SourceColumn) -> StoreView:
        view = StoreView(self.store)
        if is_timestamp(self.store, column):
            view.timestamp_editors[column] = self.shuffle_ages
        else:
            view.donor_rows[column] = self.get_permutation(column.table)
        return view

    def shuffle_histories(self, table: str) -> StoreView:
        """Give each anchor another anchor's rows, in every history that passes through `table`."""
        view = StoreView(self.store)
        for index in list_indices(self.store):
            links = index.path.links
            donors = self.anchor_donors.get(links[0].parent or links[0])
            if donors is not None and any(link.table == table for link in links):
                anchors = index.codes >> RANK_BITS
                anchors = np.where(anchors < len(donors), donors.take(anchors, mode="clip"), anchors)
                view.replace_history(index, np.sort(anchors << RANK_BITS | index.codes & RANK_MASK))
        for link in {feature.child_link for feature in self.ensemble.feature_set.features}:
            if link is not None and link.table == table:
                times = self.store.get_first_child_times(str(link.parent), (link,))
                view.first_child_times[link,] = times[self.get_permutation(str(link.parent))]
        return view


def iter_shuffled_outputs(
    counterfactual: CounterfactualPredictor, shuffler: Shuffler
) -> Iterator[tuple[tuple[str | None, str | None], np.ndarray]]:
    """Yield each table and column, with the ensemble's outputs when it is shuffled."""
    ensemble, rows = counterfactual.ensemble, counterfactual.rows
    for table in dict.fromkeys(history.path.table for history in list_histories(ensemble, rows)):
        yield (table, None), counterfactual.predict_view(shuffler.shuffle_histories(table))
    for column in list_columns(ensemble, rows):
        yield column, counterfactual.predict_view(shuffler.shuffle_column(column))
    # The calendar parts of the cutoff come from no table.
    is_calendar = [bool(each.value and not each.path and not each.columns) for each in ensemble.feature_set.features]
    if any(is_calendar):
        matrix = counterfactual.matrix.copy()
        matrix[is_calendar] = shuffler.rng.permutation(matrix[is_calendar], axis=1)
        yield (None, CUTOFF), counterfactual.predict_matrix(rows, counterfactual.queries, matrix)


def rank_sources(predictor: Ensemble | Ranker, rows: TaskRows, frame: pl.DataFrame) -> pa.Table:
    """Return `table`, `column` and the rise in loss on a sample of the labeled rows in `frame`, largest first."""
    if len(frame) < 2:
        raise DataError("importance shuffles rows, so it needs at least two labels. For one row, use explain.")
    if isinstance(predictor, Ranker):
        return compute_ranking_importance(predictor, rows, frame)
    frame, target = sample_rows(frame), predictor.target
    queries, labels = rows.to_queries(frame), target.encode(frame[target.name])

    counterfactual = CounterfactualPredictor(predictor, rows, queries)
    base_losses, changes = target.compute_losses(labels, counterfactual.outputs), defaultdict(list)
    for seed in range(min(MAX_SAMPLE_RECORDS // len(frame), MAX_REPEATS)):
        for source, outputs in iter_shuffled_outputs(counterfactual, Shuffler(predictor, rows, queries, seed)):
            changes[source].append(target.compute_losses(labels, outputs) - base_losses)
    results = [
        {"table": table, "column": column, "importance": np.mean(values)} for (table, column), values in changes.items()
    ]
    return pa.Table.from_pylist(results, IMPORTANCE_SCHEMA).sort_by([("importance", "descending")])
