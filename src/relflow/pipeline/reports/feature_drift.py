"""Drift of the features that a pipeline's network reads."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from relflow.encoding.distributions import RANGE_WARNING
from relflow.evaluation.drift import DriftAccumulator
from relflow.inference.predict import iter_chunks
from relflow.pipeline.ensemble import Ensemble
from relflow.pipeline.featurization.engine import Queries
from relflow.pipeline.featurization.features import Feature
from relflow.pipeline.labels import TaskRows
from relflow.pipeline.ranking.ranker import Ranker
from relflow.schema.address import ROOT
from relflow.schema.masks import Stage

# These statistics of a column's values keep their distribution as time passes. Ages and lifetime totals do not.
STATIONARY_STATISTICS, COLUMN_OPERATIONS = ("value", "mean", "last"), ("number", "category", "equals")


@contextmanager
def ignore_range_warnings() -> Iterator[None]:
    """For counterfactual inputs, and for a fit, whose validation rows have greater ages than its training rows."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", RANGE_WARNING)
        yield


def restrict_drift_checks(predictor: Ensemble | Ranker) -> None:
    """After a fit, keep the network's saved distributions only for features that a later cutoff does not change."""
    features = {}
    if isinstance(predictor, Ensemble):
        features = dict(zip(map(ROOT.get_child, predictor.layout.names), predictor.feature_set.features, strict=False))
    for address, stats in predictor.model.field_stats.items():
        feature = features.get(address)
        if feature is None or stats.distribution is None or not is_stationary(feature):
            stats.distribution = None
        elif feature.statistic == "sum" or (feature.value and feature.value.operation != "number"):
            # A changed total or share is drift, but no sign of wrong units, so `predict` must not warn.
            stats.distribution |= {"low": -sys.float_info.max, "high": sys.float_info.max}


def is_stationary(feature: Feature) -> bool:
    if feature.statistic == "sum":
        return feature.window.start > 0
    value = feature.value
    return feature.statistic in STATIONARY_STATISTICS and value is not None and value.operation in COLUMN_OPERATIONS


def measure_feature_drift(predictor: Ensemble | Ranker, rows: TaskRows, queries: Queries) -> pa.Table:
    """Return the result of `detect_drift` on the records of `queries`. For a ranking it is empty."""
    model_state = predictor.model._prepare_inference()
    accumulator = DriftAccumulator(model_state)
    if isinstance(predictor, Ensemble):
        for chunk in iter_chunks(model_state, pa.table(predictor.build_input(rows, queries)), Stage.predict):
            accumulator.add(chunk.records)
    return accumulator.to_table()
