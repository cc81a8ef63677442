"""The scores of a pipeline and of its baselines on labeled rows, in the form that reports read.

Q: rows. K: outputs.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import torch

from relflow.datatypes.metrics import compute_top_k_hits
from relflow.errors import DataError
from relflow.evaluation.estimates import TargetScores
from relflow.evaluation.metrics import DEFAULT_TOP_K_SIZES, BinaryMetrics, ClassMetrics, Metrics
from relflow.evaluation.scoring import Scores
from relflow.pipeline.ensemble import Ensemble
from relflow.pipeline.fitting import FittedPipeline
from relflow.pipeline.labels import TaskRows
from relflow.pipeline.ranking.evaluation import score_rankings
from relflow.pipeline.ranking.ranker import Ranker
from relflow.pipeline.selection import FeatureSet
from relflow.pipeline.target import TargetEncoding

RANKING_PREDICTORS = {"model": "model", "popularity": "baseline", "repeat": "repeat_baseline"}


class ScoredRows(NamedTuple):
    entity_keys: pl.DataFrame
    # The scores [Q] of the "model", and of each baseline by the name of its column in a report.
    scores: dict[str, Scores]
    baseline_description: str


def score_outputs(target: TargetEncoding, labels: np.ndarray, outputs: np.ndarray) -> Scores:
    """Return the scores [Q] of `outputs` [Q, K] that the class from `choose_metrics` reads."""
    losses = target.compute_losses(labels, outputs)
    if target.classes is None:
        errors = outputs[:, 0] - labels
        deviance = {f"{target.metric}_deviance": losses} if target.metric in ("poisson", "tweedie") else {}
        return {"mae": np.abs(errors), "rmse": errors**2, "bias": errors, **deviance}
    if target.is_binary:
        return {"probability": outputs[:, 0], "truth": labels, "log_loss": losses}
    hits = {
        f"top_{k}": compute_top_k_hits(torch.tensor(outputs), torch.tensor(labels), k).numpy()
        for k in DEFAULT_TOP_K_SIZES
        if k < target.output_count
    }
    scores = {"truth": labels, "predicted": outputs.argmax(1), "log_loss": losses, **hits}
    return {name: np.where(labels >= 0, values, np.nan) for name, values in scores.items()}


def choose_metrics(predictor: Ensemble | Ranker) -> Callable[[Scores], Metrics]:
    if isinstance(predictor, Ranker) or predictor.target.classes is None:
        return Metrics
    if predictor.target.is_binary:
        return BinaryMetrics
    return partial(ClassMetrics, get_label_names=predictor.target.classes.cast(pa.string()).take)


def align_classes(outputs: np.ndarray, source: TargetEncoding, target: TargetEncoding) -> np.ndarray:
    """Convert `outputs` for the classes of `source` to outputs [Q, K] for those of `target`."""
    if source.classes is None or target.classes is None or source.classes == target.classes:
        return outputs
    # The extra column receives the classes that `target` lacks.
    aligned = np.zeros((len(outputs), len(target.classes) + 1))
    aligned[:, target.encode(pl.Series(source.classes))] = np.c_[1 - outputs, outputs] if source.is_binary else outputs
    return aligned[:, -1 - target.output_count : -1]


def score_rows(
    fitted: FittedPipeline, rows: TaskRows, frame: pl.DataFrame, reference: Ensemble | Ranker | None = None
) -> ScoredRows:
    """Score the labeled rows in `frame`. Class ids are those of `reference`, by default the pipeline's predictor."""
    predictor, baselines, keys = fitted.predictor, fitted.baselines, frame[list(rows.entities)]
    if isinstance(predictor, Ranker):
        rankings = score_rankings(predictor, rows, frame)
        description = (
            f"The baseline recommends the most popular items. It covers {rankings['popularity'].coverage:.1%} of the "
            f"items, and the model {rankings['model'].coverage:.1%}."
        )
        return ScoredRows(
            keys, {RANKING_PREDICTORS[name]: each.metrics for name, each in rankings.items()}, description
        )
    assert baselines is not None
    target = reference.target if isinstance(reference, Ensemble) else predictor.target
    queries, labels = rows.to_queries(frame), target.encode(frame[target.name])
    if target.classes is not None and target.is_binary and (labels < 0).any():
        raise DataError(
            f"The label {target.name!r} has the value {frame[target.name][int(labels.argmin())]!r}, but training had "
            f"only {target.classes.to_pylist()}.",
            field=target.name,
        )
    feature = predictor.feature_set.features[baselines.feature_index]
    (feature_values,) = FeatureSet([feature], []).compute_matrix(rows, queries, predictor.target)
    outputs = {
        "model": predictor.predict_outputs(rows, queries),
        "baseline": baselines.predict_constant(len(queries)),
        "feature_baseline": baselines.predict_from_feature(feature_values),
    }
    scores = {
        name: score_outputs(target, labels, align_classes(output, predictor.target, target))
        for name, output in outputs.items()
    }
    if target.classes is None:
        scores["baseline"]["mae"] = np.abs(baselines.median - labels)
    feature_name = feature.format_name(rows.axis.format_duration)
    return ScoredRows(keys, scores, f'The baseline is a constant, and the best single feature is "{feature_name}".')


def merge_scored_rows(predictor: Ensemble | Ranker, parts: Sequence[ScoredRows]) -> TargetScores:
    """Concatenate `parts`. An entity's rows are resampled together, because they are not independent."""
    scores = {
        source: {name: np.concatenate([part.scores[source][name] for part in parts]) for name in names}
        for source, names in parts[0].scores.items()
    }
    keys = pl.concat([part.entity_keys for part in parts])
    entity_ids = keys.select(pl.struct(pl.all()).rank("dense")).to_series().to_numpy()
    return TargetScores(scores.pop("model"), scores, choose_metrics(predictor), np.arange(len(keys)), entity_ids)
