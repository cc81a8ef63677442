"""Metrics of a ranker's lists beside those of two baselines, and the importance of its features.

Q: queries. P: ranked pairs.
"""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl
import pyarrow as pa

from relflow.pipeline.featurization.engine import Queries
from relflow.pipeline.labels import TaskRows
from relflow.pipeline.ranking.candidates import Candidates, CandidateSource
from relflow.pipeline.ranking.interactions import ITEM_BITS, ItemLists, encode_pairs, find_codes
from relflow.pipeline.ranking.pairs import RankedPairs, rank_pairs
from relflow.pipeline.ranking.ranker import Ranker
from relflow.pipeline.ranking.retrieval import Retriever
from relflow.pipeline.ranking.training_rows import collect_candidates

IMPORTANCE_ROWS = 1000


@dataclass
class RankingScores:
    """`metrics` [Q] are NaN for a row with no relevant item. `coverage` is the share of the items in any list."""

    metrics: dict[str, np.ndarray]
    coverage: float


def rank_repeats(retriever: Retriever, top_k: int) -> RankedPairs:
    """Return each entity's most frequent recent items, followed by the popular items that it has not had."""
    history, popular = retriever.history, retriever.select_popular(top_k, exclude_seen=True)
    repeats = rank_pairs(history.queries, history.items, history.repeat_scores, top_k)
    merged = RankedPairs.concat([repeats, popular]).sort_by_query()
    return rank_pairs(merged.queries, merged.items, np.zeros(len(merged.items)), top_k)


def rank_baselines(
    source: CandidateSource, queries: Queries, labels: ItemLists
) -> tuple[dict[str, RankedPairs], np.ndarray]:
    """Return the baselines' lists, and the sorted codes of the items in `labels` that are repeats."""
    task, parts, repeats = source.rows.task, dict[str, list[RankedPairs]](), [np.zeros(0, np.int64)]
    for index in source.iter_batches(queries):
        retriever = source.build_retriever(queries.take(index))
        seen = encode_pairs(index[retriever.history.queries], retriever.history.items)
        repeats.append(seen[find_codes(labels.codes, seen) >= 0])
        lists = {"popularity": retriever.select_popular(task.top_k, task.exclude_seen)}
        if not task.exclude_seen:
            lists["repeat"] = rank_repeats(retriever, task.top_k)
        for name, pairs in lists.items():
            parts.setdefault(name, []).append(replace(pairs, queries=index[pairs.queries]))
    return {name: RankedPairs.concat(part) for name, part in parts.items()}, np.unique(np.concatenate(repeats))


def score_rankings(ranker: Ranker, rows: TaskRows, frame: pl.DataFrame) -> dict[str, RankingScores]:
    """Score the `"model"` and the baselines `"popularity"` and `"repeat"` on the labelled rows in `frame`.

    Metrics such as `"map@10 repeats"` and `"map@10 new items"` count only that part of each label as relevant.
    """
    source, queries, top_k = CandidateSource.get(rows, ranker.layout), rows.to_queries(frame), rows.task.top_k
    labels, ranked = source.catalogue.read_lists(frame[rows.task.target]), ranker.rank_items(rows, queries)
    baselines, repeat_codes = rank_baselines(source, queries, labels)
    label_parts = {"": labels}
    if not rows.task.exclude_seen:
        repeat_counts = np.bincount(repeat_codes >> ITEM_BITS, minlength=len(queries))
        label_parts[" repeats"] = ItemLists(repeat_codes, repeat_counts)
        label_parts[" new items"] = ItemLists(np.setdiff1d(labels.codes, repeat_codes), labels.lengths - repeat_counts)
    item_count = source.count_items(queries.cutoffs).max(initial=1)
    return {
        name: RankingScores(
            {
                f"{metric}@{top_k}{suffix}": values
                for suffix, part in label_parts.items()
                for metric, values in pairs.compute_metrics(part, top_k).items()
            },
            float(len(np.unique(pairs.items)) / item_count),
        )
        for name, pairs in {"model": ranked, **baselines}.items()
    }


def compute_ranking_importance(ranker: Ranker, rows: TaskRows, frame: pl.DataFrame, seed: int = 0) -> pa.Table:
    """Return each `feature` with its `importance`, the loss of MAP when its values are permuted, highest first."""
    source, top_k, rng = CandidateSource.get(rows, ranker.layout), rows.task.top_k, np.random.default_rng(seed)
    frame = frame[np.sort(rng.permutation(len(frame))[:IMPORTANCE_ROWS])]
    labels = source.catalogue.read_lists(frame[rows.task.target])
    labelled = collect_candidates(source, rows.to_queries(frame), labels, ranker.hit_rates, np.inf)
    losses: dict[str, float] = {}
    if labelled is not None:
        original, retrieved_labels = labelled.candidates, labelled.labels

        def compute_map(candidates: Candidates) -> float:
            ranked = rank_pairs(candidates.queries, candidates.items, ranker.score_candidates(candidates), top_k)
            return float(
                ranked.compute_metrics(retrieved_labels, top_k)["map"].sum() / np.count_nonzero(labels.lengths)
            )

        reference = compute_map(original)
        for name, values in original.pair_features.items():
            permuted = original.pair_features | {name: rng.permutation(values)}
            losses[name] = reference - compute_map(replace(original, pair_features=permuted))
        for name, values in original.query_features.items():
            permuted = original.query_features | {name: rng.permutation(values)}
            losses[name] = reference - compute_map(replace(original, query_features=permuted))
    columns = {"feature": pa.array(losses, pa.string()), "importance": pa.array(losses.values(), pa.float64())}
    return pa.table(columns).sort_by([("importance", "descending")])
