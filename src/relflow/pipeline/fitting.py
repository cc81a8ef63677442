"""The steps of a pipeline's fit: excluding leaky columns, preparing the labelled rows, and training the predictor."""

import warnings
from dataclasses import dataclass

import numpy as np
import polars as pl

from relflow.errors import DataError, SchemaError
from relflow.pipeline.databases.columns import read_frame
from relflow.pipeline.databases.database import Database, DatabaseSchema
from relflow.pipeline.databases.overwritten import find_overwritten_columns
from relflow.pipeline.ensemble import Ensemble
from relflow.pipeline.featurization.store import ColumnStore
from relflow.pipeline.featurization.table_specs import TableSpec
from relflow.pipeline.featurization.time_axis import TimeAxis
from relflow.pipeline.labels import TaskRows, find_event_link
from relflow.pipeline.progress import FitRun
from relflow.pipeline.ranking.ranker import Ranker
from relflow.pipeline.reports.baselines import Baselines, fit_baselines
from relflow.pipeline.stored_targets import find_label_copies, find_target_columns
from relflow.pipeline.task import CUTOFF, Task


@dataclass
class FittedPipeline:
    database_schema: DatabaseSchema
    axis: TimeAxis
    specs: dict[str, TableSpec]
    predictor: Ensemble | Ranker
    # The end of the newest label window of the fit, validation rows included.
    trained_until: int
    baselines: Baselines | None  # A ranking's baselines learn nothing.


def choose_axis(task: Task, database: Database, labels: object) -> TimeAxis:
    """Take the axis of the task's events, or else of the largest dated table. Dates yield to timestamps."""
    columns = [(name, table.read()[table.time]) for name, table in database.tables.items() if table.time]
    if not columns:
        if labels is None:
            raise SchemaError("No table has a time column, so the task cannot build labels. Declare one with time=.")
        frame = read_frame(labels, {})
        return TimeAxis.from_column(frame[CUTOFF], f"Column {CUTOFF!r}") if CUTOFF in frame.schema else TimeAxis()
    events = find_event_link(task, database).table if task.events else None
    name, column = max(columns, key=lambda pair: (pair[1].dtype != pl.Date, pair[0] == events, pair[1].count()))
    return TimeAxis.from_column(column, f"Column {column.name!r} of table {name!r}")


def read_labels(rows: TaskRows, source: object, description: str) -> pl.DataFrame:
    frame = rows.read_frame(source, description, with_target=True)
    queries = rows.to_queries(frame)
    for column, entity_rows in queries.entity_rows.items():
        if len(frame) and (entity_rows < 0).mean() > 0.5:
            example = frame[column][int(entity_rows.argmin())]
            raise DataError(
                f"Most values of {column!r} in {description}, such as {example!r}, are not keys of the table "
                f"{rows.entities[column]!r}. Check the task's entity.",
                field=column,
            )
        if len(frame) and (rows.store.keep_created(rows.entities[column], entity_rows, queries.cutoffs) < 0).all():
            raise DataError(
                f"No row of {rows.entities[column]!r} in {description} exists before its {CUTOFF}, so none of its "
                f"columns can be read. Set {CUTOFF} later than the row's time or, for a date, to the next day.",
                field=CUTOFF,
            )
    return frame


def drop_unlabelled(frame: pl.DataFrame, target: str, description: str, run: FitRun) -> pl.DataFrame:
    values = frame[target].fill_nan(None) if frame[target].dtype.is_float() else frame[target]
    # No ranking metric is defined for an empty list.
    labelled = frame.filter(
        values.list.drop_nulls().list.len() > 0 if values.dtype == pl.List else values.is_not_null()
    )
    if labelled.is_empty():
        raise DataError(f"There is no row with a value of {target!r} in {description}.", field=target)
    if len(labelled) < len(frame):
        run.print_progress(
            f"Leaving out {len(frame) - len(labelled):,} rows of {description} whose label is null or empty"
        )
    # One order for any order of the rows, so that the fit does not depend on it.
    return labelled.sort(
        CUTOFF, *(name for name, dtype in labelled.schema.items() if name != CUTOFF and not dtype.is_nested())
    )


def prepare_labels(rows: TaskRows, labels: object, validate: object, run: FitRun) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the training and validation rows, each in time order."""
    target = rows.task.target
    validation = (
        None if validate is None else drop_unlabelled(read_labels(rows, validate, "validate"), target, "validate", run)
    )
    if labels is None:
        if rows.task.label is None and rows.task.items is None:
            raise SchemaError("The task has no label. Give it events= and label=, or pass labels= to fit.")
        until = None if validation is None else int(rows.to_queries(validation).cutoffs.min())
        train = rows.build_labels(rows.schedule_cutoffs(until), run.seed)
    else:
        train = read_labels(rows, labels, "labels")
    train = drop_unlabelled(train, target, "labels", run)
    return rows.split_frame(train, run.seed) if validation is None else (train, validation)


def fit_pipeline(
    task: Task, database: Database, labels: object, validate: object, run: FitRun
) -> tuple[FittedPipeline, TaskRows]:
    task.get_entity_tables(database)
    excluded = find_target_columns(task, database) | find_overwritten_columns(database)
    store = ColumnStore.create(database, choose_axis(task, database, labels), excluded)
    rows = TaskRows(task, store)
    train, validation = prepare_labels(rows, labels, validate, run)
    queries = rows.to_queries(train)
    for column, table in rows.entities.items():
        excluded = find_label_copies(database, table, queries.entity_rows[column], train[task.target]) | excluded
    for (table, column), reason in excluded.items():
        store.specs[table].excluded[column] = reason
        message = f"Leaving out {table}.{column}, which would leak the future: {reason}"
        run.print_progress(message) if run.verbose else warnings.warn(message, stacklevel=3)
    cutoffs = queries.cutoffs
    run.print_progress(
        f"Labels: {len(train):,} rows to train at {len(set(cutoffs)):,} cutoffs, {len(validation):,} to validate"
    )
    store.fit_columns(int(cutoffs.max()))
    predictor = (Ensemble if task.items is None else Ranker).fit(rows, train, validation, run)
    run.print_progress("Done")
    baselines = fit_baselines(predictor, rows, train, validation) if isinstance(predictor, Ensemble) else None
    newest = np.concatenate([cutoffs, rows.to_queries(validation).cutoffs]).max(keepdims=True)
    trained_until = int(store.axis.shift_times(newest, task.horizon)[0])
    return FittedPipeline(
        database.dump_schema(), store.axis, dict(store.specs), predictor, trained_until, baselines
    ), rows
