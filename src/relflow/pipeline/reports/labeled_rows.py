"""The labeled rows that a report scores, and their relation to the rows of training."""

import warnings

import numpy as np
import polars as pl
import pyarrow as pa

from relflow.errors import DataError, SchemaError, suggest_name
from relflow.evaluation.estimates import read_slice_values
from relflow.evaluation.formatting import format_value
from relflow.pipeline.databases.columns import read_frame
from relflow.pipeline.fitting import drop_unlabelled, read_labels
from relflow.pipeline.labels import TaskRows
from relflow.pipeline.progress import FitRun
from relflow.pipeline.task import CUTOFF, Task

NON_VERBOSE_RUN = FitRun(seed=0, refit=False, verbose=False, time_limit=np.inf)


def require_label(task: Task) -> None:
    if task.label is None and task.items is None:
        raise SchemaError("The task has no label to compute. Pass labels=, or give the task events= and label=.")


def format_time(rows: TaskRows, time: int) -> str:
    return format_value(rows.axis.to_arrow(np.array([time]))[0].as_py())


def build_labeled_rows(rows: TaskRows, cutoffs: np.ndarray) -> pl.DataFrame:
    return drop_unlabelled(rows.build_labels(cutoffs, 0), rows.task.target, "the task's labels", NON_VERBOSE_RUN)


def read_labeled_rows(rows: TaskRows, labels: object, by: str | None = None) -> pl.DataFrame:
    """Return the rows of `labels` that have a label, with the column `by` if `labels` has it."""
    frame = read_labels(rows, labels, "labels")
    if by is not None and by not in frame.schema and by in (source := read_frame(labels, {by: "label"})).schema:
        frame = frame.with_columns(source[by])
    return drop_unlabelled(frame, rows.task.target, "labels", NON_VERBOSE_RUN)


def select_test_rows(rows: TaskRows, trained_until: int, *, allow_training_rows: bool = False) -> pl.DataFrame:
    """Build the labels of all complete horizons after `trained_until` or, if there are none, of the newest one."""
    require_label(rows.task)
    cutoffs = rows.schedule_cutoffs()
    if cutoffs[0] < trained_until and not allow_training_rows:
        raise DataError(
            f"The pipeline was trained on labels up to {format_time(rows, trained_until)}, and the database has no "
            f"complete horizon ({rows.task.horizon}) after that. Use backtest(database), which refits at earlier "
            "cutoffs, or pass newer data or labels=."
        )
    return build_labeled_rows(rows, cutoffs[cutoffs >= min(trained_until, cutoffs[0])])


def warn_about_overlap(rows: TaskRows, frame: pl.DataFrame, trained_until: int) -> str:
    """Warn if rows of `frame` date from before `trained_until`. Return the message, or "" if none does."""
    if not (overlap_count := np.count_nonzero(rows.to_queries(frame).cutoffs < trained_until)):
        return ""
    message = (
        f"{overlap_count:,} of {len(frame):,} rows have an {CUTOFF} before {format_time(rows, trained_until)}, the end "
        "of the training labels, so the fit may have seen them. Use backtest for results on unseen rows."
    )
    warnings.warn(message, stacklevel=4)
    return message


def read_slice_column(rows: TaskRows, frame: pl.DataFrame, by: str) -> pa.Array:
    """Return the column `by` of `frame` or, failing that, of an entity's table."""
    if by in frame.schema:
        return read_slice_values(frame[by].rechunk().to_arrow(), by)
    tables = {key: rows.store.tables[table].read() for key, table in rows.entities.items()}
    for key, table in tables.items():
        if by in table.schema:
            entity_rows = pl.Series(rows.to_queries(frame).entity_rows[key]).replace(-1, None)
            return read_slice_values(table[by].gather(entity_rows).rechunk().to_arrow(), by)
    hint = suggest_name(by, [*frame.columns, *(name for table in tables.values() for name in table.columns)])
    raise DataError(f"by={by!r} is not a column of the labels or of {[*rows.entities.values()]}.{hint}", field=by)
