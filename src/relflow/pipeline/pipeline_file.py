"""A fitted pipeline in the container of model files."""

import os

import polars as pl
from pydantic import TypeAdapter

from relflow.errors import ModelFileError
from relflow.model import Model
from relflow.pipeline.ensemble import Ensemble
from relflow.pipeline.featurization.table_specs import TableSpec
from relflow.pipeline.featurization.time_axis import TimeAxis
from relflow.pipeline.fitting import FittedPipeline
from relflow.pipeline.ranking.layout import RankingLayout
from relflow.pipeline.ranking.ranker import Ranker
from relflow.pipeline.records import RecordLayout
from relflow.pipeline.reports.baselines import Baselines
from relflow.pipeline.selection import FeatureSet
from relflow.pipeline.target import TargetEncoding
from relflow.pipeline.task import Task
from relflow.pipeline.trees import TreeModels
from relflow.serialization.container import read_container, write_container
from relflow.serialization.migrations import Content
from relflow.version import VERSION


def dump_data(value: object, annotation: object = None) -> object:
    """Return dataclasses, or a value of the type `annotation`, as JSON data."""
    return TypeAdapter(annotation or type(value)).dump_python(value, mode="json", exclude_defaults=True)  # type: ignore[arg-type]


def load_data[T](data: object, annotation: type[T]) -> T:
    return TypeAdapter(annotation).validate_python(data)


def dump_ensemble(ensemble: Ensemble) -> dict[str, object]:
    return {
        "target": vars(ensemble.target),
        "feature_set": dump_data(ensemble.feature_set),
        "layout": dump_data(ensemble.layout),
        "trees": ensemble.trees.to_arrow(),
        "model": ensemble.model._to_content(),
        "weights": ensemble.weights,
    }


def load_ensemble(content: Content) -> Ensemble:
    return Ensemble(
        TargetEncoding(**content["target"]),
        load_data(content["feature_set"], FeatureSet),
        load_data(content["layout"], RecordLayout),
        TreeModels.from_arrow(content["trees"]),
        Model._from_content(content["model"]),
        load_data(content["weights"], dict[str, float]),
    )


def dump_ranker(ranker: Ranker) -> dict[str, object]:
    encoded = {
        "layout": dump_data(ranker.layout),
        "trees": ranker.trees.to_arrow(),
        "model": ranker.model._to_content(),
    }
    return vars(ranker) | encoded


def load_ranker(content: Content) -> Ranker:
    return Ranker(
        load_data(content["layout"], RankingLayout),
        load_data(content["hit_rates"], dict[str, list[float]]),
        load_data(content["vocabularies"], dict[str, list[str]]),
        TreeModels.from_arrow(content["trees"]),
        Model._from_content(content["model"]),
        load_data(content["reranks_cold_starts"], bool),
        load_data(content["weights"], dict[str, float]),
    )


def save_pipeline(path: str | os.PathLike[str], task: Task, fitted: FittedPipeline) -> None:
    predictor = fitted.predictor
    content = {
        "version": VERSION,
        "task": task.dump_options(),
        "database": fitted.database_schema,
        "axis": dump_data(fitted.axis),
        "tables": dump_data(fitted.specs, dict[str, TableSpec]),
        "trained_until": fitted.trained_until,
        "baselines": fitted.baselines and dump_data(fitted.baselines),
        "predictor": dump_ranker(predictor) if isinstance(predictor, Ranker) else dump_ensemble(predictor),
    }
    write_container(path, "pipeline", content)


def load_pipeline(path: str | os.PathLike[str]) -> tuple[Task, FittedPipeline]:
    content = read_container(path, "pipeline")
    try:
        axis, specs = load_data(content["axis"], TimeAxis), load_data(content["tables"], dict[str, TableSpec])
        task = Task.load_options(content["task"])
        predictor = (load_ensemble if task.items is None else load_ranker)(content["predictor"])
        trained_until = load_data(content["trained_until"], int)
        baselines = None if content["baselines"] is None else load_data(content["baselines"], Baselines)
        return task, FittedPipeline(content["database"], axis, specs, predictor, trained_until, baselines)
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError, pl.exceptions.PolarsError) as error:
        raise ModelFileError(f"{path} cannot be opened as a pipeline: {error}") from error
