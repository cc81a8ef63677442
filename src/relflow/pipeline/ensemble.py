"""The predictor of a class or a number: screened features, trees and a network, blended on validation rows.

F: features. Q: queries. K: outputs.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa

from relflow.model import Model
from relflow.pipeline.featurization.engine import Queries
from relflow.pipeline.labels import TaskRows
from relflow.pipeline.network import RecordStream, build_network, fit_network, predict_network
from relflow.pipeline.progress import FitRun
from relflow.pipeline.records import RecordLayout
from relflow.pipeline.selection import FeatureSet, select_features
from relflow.pipeline.target import TargetEncoding
from relflow.pipeline.trees import TreeModels

MEMBERS = ("trees", "network")
# Features are computed for this many queries at a time, and records for `RECORD_ROWS`.
FEATURE_ROWS, RECORD_ROWS = 1 << 18, 1 << 14
# A refit has more rows than the fit that chose the number of trees.
REFIT_TREE_FACTOR = 1.1
# The network is refitted on at most this many of the newest rows, since it has trained on the older ones already.
MAX_REFIT_ROWS = 150_000


@dataclass
class Ensemble:
    target: TargetEncoding
    feature_set: FeatureSet
    layout: RecordLayout
    trees: TreeModels
    model: Model
    weights: dict[str, float] = field(default_factory=lambda: dict.fromkeys(MEMBERS, 0.5))

    @cached_property
    def target_field(self) -> str:
        return str(self.model.schema.requests[self.model.schema.objectives[0]].name)

    @classmethod
    def fit(cls, rows: TaskRows, train: pl.DataFrame, validation: pl.DataFrame, run: FitRun) -> Ensemble:
        target = TargetEncoding.fit(rows.task, train[rows.task.target])
        frames = [
            train,
            validation.filter(target.encode(validation[target.name]) >= 0) if target.classes else validation,
        ]
        labels = np.concatenate([target.encode(frame[target.name]) for frame in frames])
        queries, train_count = Queries.concat([rows.to_queries(frame) for frame in frames]), len(train)
        feature_set = select_features(
            rows,
            queries.take(slice(train_count)),
            queries.take(slice(train_count, None)),
            labels[:train_count],
            target,
            run,
        )
        matrix = feature_set.compute_matrix(rows, queries, target)
        layout = RecordLayout.from_features(
            rows.store, feature_set.features, np.array(feature_set.gains), rows.entities
        )
        fields, target_field = layout.build_fields(rows.store, feature_set.features), target.name
        while target_field in fields:
            target_field += "_"
        ensemble = cls(target, feature_set, layout, TreeModels([]), build_network(fields, target_field, target))
        ensemble.fit_members(rows, queries, matrix, labels, train_count, run)
        validation_rows = slice(train_count, None)
        if len(labels[validation_rows]):
            weight = target.choose_weight(
                labels[validation_rows], *ensemble.trees.predict_each(matrix[:, validation_rows])
            )
            ensemble.trees.weights = [weight, 1 - weight]
            outputs = ensemble.predict_members(rows, queries.take(validation_rows), matrix[:, validation_rows], MEMBERS)
            ensemble.choose_weights(labels[validation_rows], outputs, run)
        if run.refit and run.get_deadline(1) > time.monotonic():
            ensemble.fit_members(rows, queries, matrix, labels, len(labels), run)
        return ensemble

    def fit_members(
        self, rows: TaskRows, queries: Queries, matrix: np.ndarray, labels: np.ndarray, train_count: int, run: FitRun
    ) -> None:
        """Train both members on the first `train_count` queries. With all of them, this is a refit."""

        def build(index: np.ndarray) -> pa.Table:
            records = self.build_records(rows, queries.take(index), matrix[:, index])
            return records.append_column(self.target_field, pa.array(labels[index]))

        is_refit, index = bool(self.trees.texts), np.arange(len(labels))
        share = 0.5 if run.refit and not is_refit else 0.85
        deadline, tree_deadline = run.get_deadline(share), run.get_deadline(share / 2)
        flags = [feature.is_categorical for feature in self.feature_set.features]
        counts = [round(REFIT_TREE_FACTOR * booster.current_iteration()) or 1 for booster in self.trees.boosters]
        run.print_progress(f"{'Refitting' if is_refit else 'Training'} the trees on {train_count:,} rows")
        trees = TreeModels.fit(matrix, labels, train_count, flags, self.target, run.seed, tree_deadline, counts)
        # Trees that the time limit cut short are worse than those of the first fit.
        if not is_refit or time.monotonic() < tree_deadline:
            self.trees = TreeModels(trees.texts, self.trees.weights)
        # A refit trains for one epoch, so its validation rows choose nothing.
        validation = index[train_count:] if train_count < len(labels) else index[-64:]
        streams = (
            RecordStream(build, index[-MAX_REFIT_ROWS:] if is_refit else index[:train_count]),
            RecordStream(build, validation),
        )
        run.print_progress(f"{'Refitting' if is_refit else 'Training'} the network")
        fit_network(self.model, *streams, run.seed, deadline, run.verbose, is_refit=is_refit)

    def choose_weights(self, labels: np.ndarray, outputs: Mapping[str, np.ndarray], run: FitRun) -> None:
        weight = self.target.choose_weight(labels, outputs["trees"], outputs["network"])
        self.weights = {"trees": weight, "network": 1 - weight}
        errors = {
            name: self.target.compute_error(labels, output)
            for name, output in {**outputs, "blend": self.blend_outputs(outputs)}.items()
        }
        scores = ", ".join(f"{name} {self.target.format_error(error)}" for name, error in errors.items())
        run.print_progress(f"Validation {self.target.error_name}: {scores} ({weight:.0%} trees)")

    def build_records(self, rows: TaskRows, queries: Queries, matrix: np.ndarray) -> pa.Table:
        return pa.table(self.layout.build_columns(rows.store, self.feature_set.features, matrix, queries))

    def predict_members(
        self, rows: TaskRows, queries: Queries, matrix: np.ndarray, members: Sequence[str]
    ) -> dict[str, np.ndarray]:
        """Return each member's predictions [Q, K], given the features `matrix` [F, Q]."""
        outputs = {"trees": self.trees.predict(matrix)} if "trees" in members else {}
        if "network" in members:
            chunks = (slice(start, start + RECORD_ROWS) for start in range(0, len(queries), RECORD_ROWS))
            records = (self.build_records(rows, queries.take(chunk), matrix[:, chunk]) for chunk in chunks)
            outputs["network"] = np.concatenate(
                [predict_network(self.model, part, self.target_field, self.target) for part in records]
            )
        return {
            name: np.maximum(output, 0) if self.target.is_nonnegative else output for name, output in outputs.items()
        }

    def blend_outputs(self, outputs: Mapping[str, np.ndarray]) -> np.ndarray:
        if len(outputs) == 1:
            return next(iter(outputs.values()))
        return np.asarray(sum(self.weights[name] * output for name, output in outputs.items()))

    def iter_features(self, rows: TaskRows, queries: Queries) -> Iterator[tuple[Queries, np.ndarray]]:
        """Yield consecutive chunks of the queries, each with its features [F, Q]."""
        for start in range(0, len(queries), FEATURE_ROWS):
            chunk = queries.take(slice(start, start + FEATURE_ROWS))
            yield chunk, self.feature_set.compute_matrix(rows, chunk, self.target)

    def predict_outputs(self, rows: TaskRows, queries: Queries, members: Sequence[str] = MEMBERS) -> np.ndarray:
        """Return the blend [Q, K] of `members`."""
        parts = (
            self.blend_outputs(self.predict_members(rows, *chunk, members))
            for chunk in self.iter_features(rows, queries)
        )
        return np.concatenate([np.empty((0, self.target.output_count)), *parts])

    def predict_columns(self, rows: TaskRows, queries: Queries, members: Sequence[str]) -> dict[str, pa.Array]:
        return self.target.build_columns(self.predict_outputs(rows, queries, members))

    def build_input(self, rows: TaskRows, queries: Queries) -> dict[str, pa.Array]:
        """Return the columns of the network's records for `queries`."""
        matrix = self.feature_set.compute_matrix(rows, queries, self.target)
        return self.layout.build_columns(rows.store, self.feature_set.features, matrix, queries)
