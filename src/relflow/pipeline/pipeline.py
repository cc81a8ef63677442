"""The public object that goes from a database and a task to predictions."""

import os
import weakref
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa

from relflow.errors import DataError, SchemaError, UnknownIdError
from relflow.model import Model
from relflow.pipeline.databases.database import Database, as_database
from relflow.pipeline.ensemble import MEMBERS
from relflow.pipeline.featurization.engine import Queries
from relflow.pipeline.featurization.store import ColumnStore
from relflow.pipeline.fitting import FittedPipeline, fit_pipeline
from relflow.pipeline.labels import TaskRows
from relflow.pipeline.pipeline_file import load_pipeline, save_pipeline
from relflow.pipeline.progress import FitRun, TimeLimit, parse_time_limit
from relflow.pipeline.task import CUTOFF, Task
from relflow.tables.timestamps import Moment
lazy from relflow.evaluation.report import Report
lazy from relflow.pipeline.reports.backtest import BacktestReport, Cutoffs, run_backtest
lazy from relflow.pipeline.reports.explanation import explain_predictions
lazy from relflow.pipeline.reports.feature_drift import ignore_range_warnings, restrict_drift_checks
lazy from relflow.pipeline.reports.report import compute_pipeline_importance, evaluate_pipeline


class Pipeline:
    """Features, histories and an ensemble for a `Task`, learned from a `Database` and saved in one file."""

    def __init__(self, task: Task) -> None:
        if not isinstance(task, Task):
            raise SchemaError(f"Pipeline takes an rf.Task, not {type(task).__name__}.")
        self.task = task
        self._fitted: FittedPipeline | None = None
        # The indices of the `Database` that was read last.
        self._opened: tuple[weakref.ref[Database], TaskRows] | None = None

    @property
    def model(self) -> Model:
        """The ensemble's network. `build_records` gives its input."""
        return self._get_fitted().predictor.model

    @property
    def excluded_columns(self) -> dict[tuple[str, str], str]:
        """The (table, column) pairs that the fit left out because they were overwritten in place, with the reasons."""
        specs = self._get_fitted().specs
        return {(table, column): reason for table, spec in specs.items() for column, reason in spec.excluded.items()}

    def fit(
        self,
        database: object,
        labels: object = None,
        validate: object = None,
        refit: bool = True,
        seed: int = 0,
        max_time: TimeLimit = None,
        verbose: bool = True,
    ) -> Self:
        """Choose features and train the ensemble, in place of anything learned before.

        Args:
            database: A `Database`, its YAML file, or anything that `Database.infer` takes.
            labels: Training rows with the entity's keys, `as_of` and the target. By default the task builds them.
            validate: Validation rows. By default the newest labels are held out, after a gap of one horizon.
            refit: Finish by training on the validation rows too.
            seed: Drives all sampling and initial weights.
            max_time: Seconds, a timedelta or a duration such as `"10m"`, after which training ends with what it has.
            verbose: Print the progress.
        """
        run = start_run(seed, refit, verbose, max_time)
        opened = as_database(database)
        with ignore_range_warnings():
            self._fitted, rows = fit_pipeline(self.task, opened, labels, validate, run)
        restrict_drift_checks(self._fitted.predictor)
        self._opened = weakref.ref(opened), rows
        return self

    def predict(
        self,
        database: object,
        rows: object = None,
        at: Moment | None = None,
        ids: Iterable[object] | None = None,
        *,
        members: Sequence[str] = MEMBERS,
    ) -> pa.Table:
        """Return the entity's keys, `as_of` and the predicted columns.

        Args:
            database: A source with the tables of training. Pass the same `Database` again to reuse its indices.
            rows: The entity's keys and `as_of` of the rows to score, whose order is kept.
            at: Without `rows`, the time to score at. The default is the end of the data.
            ids: Without `rows`, the keys of the entities to score, in place of the task's population.
            members: Score with only `["trees"]` or `["network"]`.
        """
        if isinstance(members, str) or not members or not set(members) <= set(MEMBERS):
            raise SchemaError(f"members={members!r} must list one or both of {MEMBERS}.")
        task_rows = self._open_database(database)
        frame, queries = select_rows(task_rows, rows, at, ids)
        return prepend_keys(frame, self._get_fitted().predictor.predict_columns(task_rows, queries, members))

    def build_records(
        self, database: object, rows: object = None, at: Moment | None = None, ids: Iterable[object] | None = None
    ) -> pa.Table:
        """Return the keys, `as_of` and the input of `model` for the rows that `predict` would score."""
        task_rows = self._open_database(database)
        frame, queries = select_rows(task_rows, rows, at, ids)
        return prepend_keys(frame, self._get_fitted().predictor.build_input(task_rows, queries))

    def evaluate(self, database: object, labels: object = None, by: str | None = None) -> Report:
        """Return metrics with intervals, beside those of a constant and of the best single feature.

        Args:
            database: A source with the tables of training.
            labels: Rows with the entity's keys, `as_of` and the target. By default the task builds them, for each
                complete horizon after the training labels. If there is none, use `backtest`.
            by: A column of `labels` or of the entity's table, for whose values the metrics are also computed.
        """
        return evaluate_pipeline(self._get_fitted(), self._open_database(database), labels, by)

    def importance(self, database: object, labels: object = None) -> pa.Table:
        """Return the rise in loss when each source column, or each table's histories, are shuffled, largest first."""
        return compute_pipeline_importance(self._get_fitted(), self._open_database(database), labels)

    def explain(
        self,
        database: object,
        rows: object = None,
        at: Moment | None = None,
        ids: Iterable[object] | None = None,
        *,
        item: object = None,
    ) -> pa.Table:
        """Return the effects of columns, histories and source rows on each prediction that `predict` would make.

        For a ranking, `item` is the key of the item to explain. The default is each entity's best item.
        """
        task_rows = self._open_database(database)
        return explain_predictions(self._get_fitted(), task_rows, *select_rows(task_rows, rows, at, ids), item)

    def backtest(
        self,
        database: object,
        cutoffs: Cutoffs = 3,
        labels: object = None,
        *,
        seed: int = 0,
        max_time: TimeLimit = None,
        verbose: bool = True,
    ) -> BacktestReport:
        """Fit a new pipeline at each cutoff, on the labels complete by then, and score it on the rows that follow.

        This pipeline is unchanged, and need not be fitted.

        Args:
            database: As for `fit`. A fitted pipeline applies its own declarations to a source that has none.
            cutoffs: A list of times, or how many of the newest horizons to test.
            labels: As for `fit`. Each fit is then scored on the rows from its cutoff up to the next one.
            seed: As for `fit`.
            max_time: As for `fit`, shared by all the fits.
            verbose: Print the progress.
        """
        run = start_run(seed, True, verbose, max_time)
        is_declared = self._fitted is None or isinstance(database, Database)
        opened = as_database(database) if is_declared else self._open_database(database).store.database
        return run_backtest(self.task, opened, cutoffs, labels, run)

    def save[P: str | os.PathLike[str]](self, path: P) -> P:
        """Write one file, atomically, and return its path. It holds no rows, code, paths or credentials."""
        save_pipeline(path, self.task, self._get_fitted())
        return path

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Open a saved pipeline."""
        task, fitted = load_pipeline(path)
        pipeline = cls(task)
        pipeline._fitted = fitted
        return pipeline

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_opened": None}

    def _get_fitted(self) -> FittedPipeline:
        if self._fitted is None:
            raise RuntimeError("This pipeline has not been fitted. Call fit first, or load a saved pipeline.")
        return self._fitted

    def _open_database(self, database: object) -> TaskRows:
        """Apply the declarations of training to `database`."""
        fitted, opened = self._get_fitted(), self._opened
        if opened is not None and opened[0]() is database:
            return opened[1]
        store = ColumnStore(Database.from_schema(fitted.database_schema, database), fitted.specs, fitted.axis)
        rows = TaskRows(self.task, store)
        if isinstance(database, Database):
            self._opened = weakref.ref(database), rows
        return rows


def start_run(seed: int, refit: bool, verbose: bool, max_time: TimeLimit) -> FitRun:
    if type(seed) is not int or seed < 0:
        raise SchemaError(f"seed must be an integer of 0 or more, not {seed!r}.")
    return FitRun(seed, refit, verbose, parse_time_limit(max_time))


def prepend_keys(frame: pl.DataFrame, columns: dict[str, pa.Array]) -> pa.Table:
    return pa.table({column.name: column.to_arrow() for column in frame} | columns)


def select_rows(
    task_rows: TaskRows, rows: object, at: Moment | None, ids: Iterable[object] | None
) -> tuple[pl.DataFrame, Queries]:
    """Return the keys and `as_of` of the rows that `predict` scores, and their queries."""
    if rows is not None:
        if at is not None or ids is not None:
            raise SchemaError(f"rows has its own keys and {CUTOFF}, so it cannot be combined with at or ids.")
        frame = task_rows.read_frame(rows, "rows", with_target=False)
        queries = task_rows.to_queries(frame)
        return frame.with_columns(pl.Series(CUTOFF, task_rows.axis.to_arrow(queries.cutoffs))), queries
    cutoff = task_rows.end_of_data if at is None else task_rows.axis.parse_moment(at, "at")
    task_rows.check_recent(cutoff)
    if ids is None or len(task_rows.entities) > 1:
        queries = task_rows.select_population(cutoff)
        return task_rows.to_frame(queries), queries
    ((column, table),) = task_rows.entities.items()
    keys = list(ids) if isinstance(ids, Iterable) and not isinstance(ids, str | bytes) else [ids]
    try:
        entity_rows = task_rows.store.find_rows(table, pl.Series("ids", keys))
    except TypeError as error:
        raise DataError(f"ids must be keys of the table {table!r}, all of one type: {error}") from None
    queries = Queries({column: entity_rows}, np.full(len(keys), cutoff))
    if (is_unknown := task_rows.store.keep_created(table, entity_rows, queries.cutoffs) < 0).any():
        index = int(is_unknown.argmax())
        when = "" if entity_rows[index] < 0 else f" before {task_rows.axis.to_arrow(queries.cutoffs[:1])[0]}"
        raise UnknownIdError(
            f"The table {table!r} has no row with the key {keys[index]!r}{when}.", field=column, row=index
        )
    return task_rows.to_frame(queries), queries
