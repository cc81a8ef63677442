"""`Pipeline.backtest`: refitting at rolling cutoffs, and scoring each fit on the rows that follow its cutoff."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Integral

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from relflow.errors import DataError, LimitError, SchemaError
from relflow.evaluation import html_report
from relflow.evaluation.estimates import Slices
from relflow.evaluation.formatting import choose_headline_metric, format_title
from relflow.pipeline.databases.database import Database
from relflow.pipeline.databases.overwritten import find_overwritten_columns
from relflow.pipeline.featurization.store import ColumnStore
from relflow.pipeline.fitting import choose_axis, fit_pipeline
from relflow.pipeline.labels import TaskRows, find_time_range
from relflow.pipeline.progress import FitRun
from relflow.pipeline.reports.feature_drift import ignore_range_warnings, restrict_drift_checks
from relflow.pipeline.reports.labeled_rows import build_labeled_rows, format_time, read_labeled_rows, require_label
from relflow.pipeline.reports.report import PipelineReport
from relflow.pipeline.reports.scoring import score_rows
from relflow.pipeline.task import Task
from relflow.tables.timestamps import MISSING_TIME, Moment

MAX_CUTOFFS = 100
# With given labels and a number of cutoffs, each fold has about this share of the rows, and all at most one half.
FOLD_SHARE = 0.1
PLOTTED_METRICS = 2

type Cutoffs = int | Iterable[Moment]


class BacktestReport(PipelineReport):
    """A report on the rows of all cutoffs together, sliced by cutoff. `importance` and `drift` are the newest fit's."""

    # The time of each slice, by its name.
    cutoffs: dict[str, pa.Scalar]

    @cached_property
    def scores(self) -> pa.Table:
        """`metrics` for each `cutoff`."""
        cutoffs = pa.array([self.cutoffs[name] for name in self.slices["slice"].to_pylist()])
        return self.slices.drop_columns("slice").add_column(0, "cutoff", cutoffs)

    def _render_overview_cards(self) -> list[str]:
        names = self.metrics["metric"].to_pylist()
        headline = choose_headline_metric(names)
        metrics = dict.fromkeys([headline, *(name for name in ("log_loss", "rmse") if name in names), *names])
        return [
            html_report.render_estimates(
                f"{format_title(metric)} at each cutoff", self.slices.filter(pc.field("metric") == metric), metric
            )
            for metric in [*metrics][:PLOTTED_METRICS]
        ]


def count_back_cutoffs(rows: TaskRows, labeled: pl.DataFrame | None, count: int) -> list[int]:
    """Return `count` cutoffs, newest first: one horizon apart or, with given labels, one fold of rows apart."""
    if labeled is None:
        cutoffs = [rows.schedule_cutoffs()[:1]]
        for _ in range(count - 1):
            cutoffs.append(rows.axis.shift_times(cutoffs[-1], rows.task.horizon, -1))
        return [int(cutoff[0]) for cutoff in cutoffs]
    times, starts = np.sort(rows.to_queries(labeled).cutoffs), [len(labeled)]
    fold_size = max(int(len(times) * min(FOLD_SHARE, 0.5 / count)), 1)
    for _ in range(count):
        starts.append(int(times.searchsorted(times[max(starts[-1] - fold_size, 0)])))
    if not starts[-1]:
        raise DataError(f"labels has too few distinct times for cutoffs={count}: none would be left to train on.")
    return [int(times[start]) for start in starts[1:]]


def resolve_cutoffs(rows: TaskRows, labeled: pl.DataFrame | None, cutoffs: Cutoffs) -> list[int]:
    """Return the times of `cutoffs`, newest first."""
    is_count = isinstance(cutoffs, Integral) and not isinstance(cutoffs, bool)
    moments = list(cutoffs) if isinstance(cutoffs, Iterable) and not isinstance(cutoffs, str) else []
    if (count := int(str(cutoffs)) if is_count else len(moments)) < 1:
        raise SchemaError(f"cutoffs={cutoffs!r} must be a count of 1 or more, or a list of times.")
    if count > MAX_CUTOFFS:
        raise LimitError(f"backtest takes at most {MAX_CUTOFFS} cutoffs, not {count:,}.")
    if is_count:
        return count_back_cutoffs(rows, labeled, count)
    times = sorted({rows.axis.parse_moment(moment, "cutoffs") for moment in moments}, reverse=True)
    if labeled is None:
        event_range = find_time_range(rows.store.get_time_order(rows.event_link.table)[1])
        if event_range and rows.axis.shift_times(np.array(times[:1]), rows.task.horizon)[0] > event_range[1] + 1:
            raise DataError(
                f"The horizon of the cutoff {format_time(rows, times[0])} ends after the newest event "
                f"({format_time(rows, event_range[1])}), so its labels are incomplete. Choose an earlier cutoff."
            )
    return times


def split_fold(
    rows: TaskRows, labeled: pl.DataFrame | None, cutoff: int, next_cutoff: int, seed: int
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the labels that are complete by `cutoff`, and the labeled rows that test a fit on them."""
    if labeled is None:
        earlier, test = (
            rows.build_labels(rows.schedule_cutoffs(cutoff), seed),
            build_labeled_rows(rows, np.array([cutoff])),
        )
    else:
        times = rows.to_queries(labeled).cutoffs
        earlier, test = labeled, labeled.filter((cutoff <= times) & (times < next_cutoff))
    train = earlier.filter(rows.axis.shift_times(rows.to_queries(earlier).cutoffs, rows.task.horizon) <= cutoff)
    if train.is_empty() or test.is_empty():
        raise DataError("No label is complete by then." if train.is_empty() else "labels has no row to test it on.")
    return train, test


def build_cutoff_slices(names: Sequence[str], sizes: Sequence[int]) -> Slices:
    fold_index = np.arange(len(sizes)).repeat(sizes)
    return Slices("cutoff", {name: fold_index == index for index, name in enumerate(names)})


def run_backtest(task: Task, database: Database, cutoffs: Cutoffs, labels: object, run: FitRun) -> BacktestReport:
    """`run` holds the settings of each fit, and the time limit of all together."""
    task.get_entity_tables(database)
    if labels is None:
        require_label(task)
    store = ColumnStore.create(database, choose_axis(task, database, labels), find_overwritten_columns(database))
    rows = TaskRows(task, store)
    labeled = None if labels is None else read_labeled_rows(rows, labels)
    times = resolve_cutoffs(rows, labeled, cutoffs)
    names, parts, newest = [format_time(rows, cutoff) for cutoff in times], [], None
    try:
        # The oldest cutoff has the least data, so a mistake shows there before anything is trained.
        index = len(times) - 1
        split_fold(rows, labeled, times[index], [MISSING_TIME, *times][index], run.seed)
        for index, cutoff in enumerate(times):
            train, test = split_fold(rows, labeled, cutoff, [MISSING_TIME, *times][index], run.seed)
            run.print_progress(f"Cutoff {names[index]} ({index + 1} of {len(times)}): fitting on {len(train):,} labels")
            now = time.monotonic()
            time_limit = max(run.get_deadline(1 / (len(times) - index)) - now, 0.01)
            fold_run = replace(run, verbose=False, time_limit=time_limit, start_time=now)
            with ignore_range_warnings():
                fitted, fold_rows = fit_pipeline(task, database, train, None, fold_run)
            restrict_drift_checks(fitted.predictor)
            newest = newest or (fitted.predictor, fold_rows, test)
            parts.append(score_rows(fitted, fold_rows, test, newest[0]))
    except DataError as error:
        raise DataError(f"Cannot backtest at the cutoff {names[index]}: {error} Use fewer or other cutoffs.") from error
    assert newest is not None
    sizes, baselines = [len(part.entity_keys) for part in parts], parts[0].baseline_description
    summary = (
        f"{sum(sizes):,} rows at {len(times)} cutoff{'s' * (len(times) > 1)}, each scored by a fit on the labels "
        f"that were complete by its cutoff. For the newest fit, {baselines[0].lower()}{baselines[1:]}"
    )
    report = BacktestReport("Backtest", summary, parts[::-1], build_cutoff_slices(names[::-1], sizes[::-1]), *newest)
    report.cutoffs = dict(zip(names, rows.axis.to_arrow(np.array(times)), strict=True))
    return report
