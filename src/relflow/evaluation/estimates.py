"""Estimates of metrics with bootstrap intervals and baselines, over all values and in slices.

N: scored values. R: records.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relflow.errors import DataError, SchemaError
from relflow.evaluation.formatting import format_value
from relflow.evaluation.metrics import Metrics, Row
from relflow.evaluation.scoring import Scores, select_scores
from relflow.io.cursor import normalize_array

RESAMPLE_COUNT = 200
MAX_SLICES, RANGE_COUNT = 12, 5


class Slices(NamedTuple):
    column: str
    # Each slice's record mask [R], by its name.
    masks: Mapping[str, np.ndarray]


@dataclass
class TargetScores:
    """The scores [N] of one target, by the model and by each baseline."""

    scores: Scores
    # By the name of the baseline's column in `Report.metrics`.
    baselines: Mapping[str, Scores]
    build_metrics: Callable[[Scores], Metrics]
    # The record of each value, and the cluster [N] of dependent values with which it is resampled.
    record_index: np.ndarray
    cluster_ids: np.ndarray

    def select_records(self, record_mask: np.ndarray) -> TargetScores:
        mask = record_mask[self.record_index]
        return replace(
            self,
            scores=select_scores(self.scores, mask),
            baselines={name: select_scores(scores, mask) for name, scores in self.baselines.items()},
            record_index=self.record_index[mask],
            cluster_ids=self.cluster_ids[mask],
        )

    @np.errstate(divide="ignore", invalid="ignore")  # An undefined metric is NaN.
    def estimate_metrics(self) -> list[Row]:
        """Return each metric with its 95% bootstrap interval and its baselines."""
        metrics, rng, rows = self.build_metrics(self.scores), np.random.default_rng(0), []
        cluster_index = np.unique(self.cluster_ids, return_inverse=True)[1]
        cluster_count, weights = cluster_index.max() + 1, np.ones(len(cluster_index))
        draws = (rng.integers(cluster_count, size=cluster_count) for _ in range(RESAMPLE_COUNT * (cluster_count > 1)))
        resamples = [
            metrics.compute_metrics(np.bincount(draw, minlength=cluster_count)[cluster_index] * 1.0) for draw in draws
        ]
        baselines = {name: self.build_metrics(each).compute_metrics(weights) for name, each in self.baselines.items()}
        for metric, value in metrics.compute_metrics(weights).items():
            defined = [resample[metric] for resample in resamples if np.isfinite(resample[metric])]
            low, high = np.quantile(defined, [0.025, 0.975]) if defined else (np.nan, np.nan)
            row: Row = {"metric": metric, "value": value, "low": low, "high": high}
            rows.append(row | {name: each[metric] for name, each in baselines.items()} | {"count": len(weights)})
        return rows

    @np.errstate(divide="ignore", invalid="ignore")
    def build_tables(self, slices: Mapping[str, np.ndarray]) -> dict[str, list[Row]]:
        """Return the rows of a report's tables, given each slice's record mask [R]."""
        slice_rows: list[Row] = [
            {"slice": name, **row}
            for name, record_mask in slices.items()
            if record_mask[self.record_index].any()
            for row in self.select_records(record_mask).estimate_metrics()
        ]
        details = self.build_metrics(self.scores).build_details()
        return {"metrics": self.estimate_metrics(), "slices": slice_rows, **details}


def check_slice_name(by: object) -> None:
    if not isinstance(by, str | None) or by == "*":
        raise SchemaError(f"by takes the name of one top-level column, not {by!r}.")


def read_slice_values(column: pa.Array, by: str) -> pa.Array:
    if pa.types.is_nested(column.type):
        raise DataError(f"by needs a column of scalar values, but {by!r} holds {column.type}.", field=by)
    return normalize_array(column)


def iter_slices(values: pa.Array) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each slice's name and mask: for each value, or else for ranges or for the commonest labels."""
    is_null = np.asarray(values.is_null(nan_is_null=True))
    distinct, counts = values.filter(~is_null).value_counts().flatten()
    ordered_type_tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_temporal
    if len(distinct) > MAX_SLICES and any(test(values.type) for test in ordered_type_tests):
        ranks = np.asarray(pc.rank(values, tiebreaker="min")).astype(np.int64) - 1
        range_index = np.where(is_null, -1, ranks * RANGE_COUNT // (~is_null).sum())
        for mask in (range_index == index for index in np.unique(range_index[~is_null])):
            bounds = pc.min_max(values.filter(mask)).as_py().values()
            names = (f"{bound:.6g}" if isinstance(bound, float) else format_value(bound) for bound in bounds)
            yield " to ".join(names), mask
    elif len(distinct):
        commonest = distinct.take(pc.array_sort_indices(counts, "descending")[:MAX_SLICES]).sort()
        slice_index = np.asarray(pc.index_in(values, commonest).fill_null(-1))
        yield from ((format_value(value), slice_index == index) for index, value in enumerate(commonest.to_pylist()))
        yield "(others)", (slice_index < 0) & ~is_null
    yield "(null)", is_null
