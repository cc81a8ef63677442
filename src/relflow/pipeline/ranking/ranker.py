"""The predictor of a ranking: retrieved candidates, re-ranked by a blend of trees and a network.

Q: queries. P: pairs of a query and a candidate item.
"""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import polars as pl
import pyarrow as pa

from relflow.errors import DataError
from relflow.model import Model
from relflow.pipeline.ensemble import MEMBERS
from relflow.pipeline.featurization.engine import Queries
from relflow.pipeline.labels import TaskRows
from relflow.pipeline.progress import FitRun
from relflow.pipeline.ranking import members as rerankers
from relflow.pipeline.ranking.candidates import Candidates, CandidateSource, HitRates
from relflow.pipeline.ranking.layout import RankingLayout, choose_layout, count_candidates
from relflow.pipeline.ranking.pairs import RankedPairs, rank_pairs
from relflow.pipeline.ranking.training_rows import (
    LabelledCandidates,
    choose_snapshot_step,
    collect_candidates,
    fit_hit_rates,
    sample_rows,
)
from relflow.pipeline.trees import TreeModels
from relflow.ragged import counts_to_offsets

TRAINING_PAIRS, VALIDATION_PAIRS = 800_000, 150_000
# A time limit below this many seconds reduces the pairs in proportion.
FULL_SIZE_SECONDS = 60
# With fewer training rows than this whose entity has no events, such an entity's items are ordered by popularity.
MIN_COLD_START_ROWS = 200
# A blend other than the equal one must gain this many standard errors of validation NDCG.
MIN_BLEND_GAIN = 1.0


@dataclass
class Ranker:
    layout: RankingLayout
    hit_rates: HitRates
    vocabularies: dict[str, list[str]]
    trees: TreeModels
    model: Model
    reranks_cold_starts: bool
    weights: dict[str, float] = field(default_factory=lambda: dict.fromkeys(MEMBERS, 0.5))

    @classmethod
    def fit(cls, rows: TaskRows, train: pl.DataFrame, validation: pl.DataFrame, run: FitRun) -> Ranker:
        task, catalogue, rng = rows.task, rows.interactions.catalogue, np.random.default_rng(run.seed)
        row_limit = min(run.time_limit / FULL_SIZE_SECONDS, 1) / count_candidates(task.top_k)
        train = sample_rows(train, row_limit * TRAINING_PAIRS, rng)
        validation = sample_rows(validation, row_limit * VALIDATION_PAIRS, rng)
        queries, validation_queries = rows.to_queries(train), rows.to_queries(validation)
        labels, validation_labels = (catalogue.read_lists(frame[task.target]) for frame in (train, validation))
        if not len(labels.codes):
            example = train[task.target].explode().drop_nulls()[0]
            raise DataError(
                f"No key in the label {task.target!r}, such as {example!r}, is a key of the items {task.items!r}.",
                field=task.target,
            )
        snapshot_step = choose_snapshot_step(rows, [queries, validation_queries])
        source = CandidateSource.get(rows, choose_layout(rows, queries, labels, snapshot_step, run.seed))
        run.print_progress(f"Retrieving candidates among {len(catalogue):,} items for {len(queries):,} rows")
        hit_rates = fit_hit_rates(source, queries, labels)
        train_set = collect_candidates(source, queries, labels, hit_rates, run.get_deadline(0.3), rng)
        if train_set is None:
            raise DataError(
                f"No item in the training labels of {task.target!r} can be recommended at its row's as_of, because it "
                "did not exist yet or exclude_seen removes it. Check the labels and the time of the items' table.",
                field=task.target,
            )
        validation_set = collect_candidates(
            source, validation_queries, validation_labels, hit_rates, run.get_deadline(0.2)
        )
        ranker = cls.create_untrained(source, hit_rates, train_set.candidates)
        run.print_progress(f"Training trees and a network on {len(train_set.is_relevant):,} candidates")
        ranker.fit_members([train_set] if validation_set is None else [train_set, validation_set], task.top_k, run)
        if validation_set is not None:
            ranker.choose_weights(validation_set, task.top_k, run)
            if run.refit and run.get_deadline(1) > time.monotonic():
                run.print_progress("Refitting with the validation rows")
                combined = LabelledCandidates.concat([train_set, validation_set.sample_negatives(rng)])
                ranker.fit_members([combined], task.top_k, run)
        return ranker

    @classmethod
    def create_untrained(cls, source: CandidateSource, hit_rates: HitRates, candidates: Candidates) -> Ranker:
        """Return a ranker with the fields of the training `candidates`."""
        layout, names = source.layout, source.item_names + source.entity_names
        vocabularies = {
            name: list(source.store.specs[feature.table].columns[feature.columns[0]].labels)
            for name, feature in zip(names, layout.item_features + layout.entity_features, strict=True)
            if feature.is_categorical
        }
        model = rerankers.build_network(candidates, vocabularies, source.rows.task.top_k)
        reranks_cold_starts = bool(np.count_nonzero(candidates.query_features["visits"] == 0) >= MIN_COLD_START_ROWS)
        return cls(layout, hit_rates, vocabularies, TreeModels([]), model, reranks_cold_starts)

    def fit_members(self, parts: Sequence[LabelledCandidates], top_k: int, run: FitRun) -> None:
        """Train both members side by side on the first of `parts`. The second, if any, validates."""
        is_refit = bool(self.trees.texts)
        deadline = run.get_deadline(0.5 if run.refit and not is_refit else 0.85)
        tree_count = round(1.1 * self.trees.boosters[0].current_iteration()) or 1 if is_refit else rerankers.MAX_TREES
        with ThreadPoolExecutor(1) as pool:
            trees = pool.submit(rerankers.fit_trees, parts, self.vocabularies, top_k, run.seed, deadline, tree_count)
            verbose = run.verbose and not is_refit
            rerankers.fit_network(self.model, parts, self.vocabularies, run.seed, deadline, verbose, is_refit=is_refit)
            # Trees that the time limit cut short are worse than those of the first fit.
            if trees.result() and (not is_refit or time.monotonic() < deadline):
                self.trees = trees.result()

    def choose_weights(self, validation_set: LabelledCandidates, top_k: int, run: FitRun) -> None:
        candidates, labels = validation_set.candidates, validation_set.labels
        outputs = self.predict_members(candidates, MEMBERS)
        shares = np.linspace(0, 1, 11)
        blends = (share * outputs["trees"] + (1 - share) * outputs["network"] for share in shares)
        ranked = (rank_pairs(candidates.queries, candidates.items, scores, top_k) for scores in blends)
        gains = np.stack([pairs.compute_metrics(labels, top_k)["ndcg"] for pairs in ranked])  # [shares, Q]
        errors = (gains - gains[len(shares) // 2]).std(1) / gains.shape[1] ** 0.5
        best = int((gains.mean(1) - MIN_BLEND_GAIN * errors - 1e-9 * abs(shares - 0.5)).argmax())
        share = float(shares[best])
        self.weights = {"trees": share, "network": 1 - share}
        means = f"trees {gains[-1].mean():.4f}, network {gains[0].mean():.4f}, blend {gains[best].mean():.4f}"
        run.print_progress(f"Validation NDCG@{top_k} where a candidate is relevant: {means} ({share:.0%} trees)")

    def predict_members(self, candidates: Candidates, members: Sequence[str]) -> dict[str, np.ndarray]:
        """Return each member's scores [P], centred on the mean of each query's candidates."""
        if not len(candidates.items):
            return {name: np.zeros(0) for name in members}
        outputs = {"trees": rerankers.predict_trees(self.trees, candidates)} if "trees" in members else {}
        if "network" in members:
            outputs["network"] = rerankers.predict_network(self.model, candidates, self.vocabularies)
        queries = candidates.queries
        counts = np.bincount(queries)[queries]
        return {name: scores - np.bincount(queries, scores)[queries] / counts for name, scores in outputs.items()}

    def blend_members(self, candidates: Candidates, members: Sequence[str] = MEMBERS) -> np.ndarray:
        """Return the blend [P] of `members`."""
        weights: Mapping[str, float] = self.weights if len(set(members)) > 1 else {members[0]: 1}
        outputs = self.predict_members(candidates, [name for name, weight in weights.items() if weight])
        return np.asarray(sum(weights[name] * output for name, output in outputs.items()))

    def score_candidates(self, candidates: Candidates, members: Sequence[str] = MEMBERS) -> np.ndarray:
        """Return the scores [P] that order the candidates."""
        scores = self.blend_members(candidates, members)
        is_reranked = self.reranks_cold_starts | (candidates.query_features["visits"] > 0)[candidates.queries]
        return np.where(is_reranked, scores, candidates.pair_features["popularity"])

    def rank_items(self, rows: TaskRows, queries: Queries, members: Sequence[str] = MEMBERS) -> RankedPairs:
        """Return each query's `top_k` items, as indices in the catalogue."""
        parts = [rank_pairs(np.zeros(0, int), np.zeros(0, int), np.zeros(0), 0)]
        for index, candidates in CandidateSource.get(rows, self.layout).iter_candidates(queries, self.hit_rates):
            scores = self.score_candidates(candidates, members)
            parts.append(rank_pairs(candidates.queries, candidates.items, scores, rows.task.top_k))
            parts[-1].queries = index[parts[-1].queries]
        return RankedPairs.concat(parts).sort_by_query()

    def predict_columns(self, rows: TaskRows, queries: Queries, members: Sequence[str]) -> dict[str, pa.Array]:
        ranked, target = self.rank_items(rows, queries, members), rows.task.target
        offsets = counts_to_offsets(np.bincount(ranked.queries, minlength=len(queries)))
        return {
            target: rows.interactions.catalogue.to_lists(ranked.queries, ranked.items, len(queries)),
            f"{target}_scores": pa.LargeListArray.from_arrays(offsets, pa.array(ranked.scores, pa.float32())),
        }

    def build_input(self, rows: TaskRows, queries: Queries) -> dict[str, pa.Array]:
        """Return the columns of the network's records for `queries`. Each candidate also has its `key`."""
        source = CandidateSource.get(rows, self.layout)
        if not (batches := list(source.iter_candidates(queries, self.hit_rates))):
            return {}
        candidates = Candidates.concat([candidates for _, candidates in batches])
        keys = source.catalogue.get_keys(candidates.items)
        order = np.concatenate([index for index, _ in batches]).argsort()
        columns = rerankers.build_records(candidates, self.vocabularies, {"key": keys})
        return {name: column.take(order) for name, column in columns.items()}
