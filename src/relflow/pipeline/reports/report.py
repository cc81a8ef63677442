"""`Pipeline.evaluate` and `Pipeline.importance`."""

from collections.abc import Sequence

import polars as pl
import pyarrow as pa

from relflow.evaluation import html_report
from relflow.evaluation.estimates import Slices, check_slice_name, iter_slices
from relflow.evaluation.report import Report
from relflow.pipeline.ensemble import Ensemble
from relflow.pipeline.fitting import FittedPipeline
from relflow.pipeline.labels import TaskRows
from relflow.pipeline.ranking.ranker import Ranker
from relflow.pipeline.reports.feature_drift import measure_feature_drift
from relflow.pipeline.reports.importance import rank_sources, sample_rows
from relflow.pipeline.reports.labeled_rows import (
    format_time,
    read_labeled_rows,
    read_slice_column,
    select_test_rows,
    warn_about_overlap,
)
from relflow.pipeline.reports.scoring import ScoredRows, merge_scored_rows, score_rows


class PipelineReport(Report):
    """The scores in `parts`, with the importance and drift of `predictor` on the labeled rows in `frame`."""

    def __init__(
        self,
        title: str,
        summary: str,
        parts: Sequence[ScoredRows],
        slices: Slices | None,
        predictor: Ensemble | Ranker,
        rows: TaskRows,
        frame: pl.DataFrame,
    ) -> None:
        targets = {rows.task.target: merge_scored_rows(predictor, parts)}
        drift = measure_feature_drift(predictor, rows, rows.to_queries(sample_rows(frame)))
        super().__init__(title, summary, targets, slices, drift)
        self._predictor, self._rows, self._frame = predictor, rows, frame

    def _compute_importance(self) -> pa.Table:
        return rank_sources(self._predictor, self._rows, self._frame)

    def _render_model_cards(self) -> list[str]:
        if len(self._frame) < 2:
            return []
        rows = self.importance.to_pylist()
        if isinstance(self._predictor, Ranker):
            description, names = "The fall in MAP when a feature is shuffled.", [row["feature"] for row in rows]
        else:
            description = "The rise in loss when a column, or a table's whole histories, are shuffled."
            names = [".".join(filter(None, [row["table"], row["column"]])) for row in rows]
        return [html_report.render_bars(description, [*zip(names, (row["importance"] for row in rows), strict=True)])]


def evaluate_pipeline(fitted: FittedPipeline, rows: TaskRows, labels: object, by: str | None) -> Report:
    check_slice_name(by)
    frame = select_test_rows(rows, fitted.trained_until) if labels is None else read_labeled_rows(rows, labels, by)
    slices = None if by is None else Slices(by, dict(iter_slices(read_slice_column(rows, frame, by))))
    overlap_message, scored = warn_about_overlap(rows, frame, fitted.trained_until), score_rows(fitted, rows, frame)
    cutoffs = rows.to_queries(frame).cutoffs
    period = " to ".join(dict.fromkeys(format_time(rows, time) for time in (cutoffs.min(), cutoffs.max())))
    sentences = [f"Evaluation on {len(frame):,} rows as of {period}.", overlap_message, scored.baseline_description]
    summary = " ".join(filter(None, sentences))
    return PipelineReport("Pipeline report", summary, [scored], slices, fitted.predictor, rows, frame)


def compute_pipeline_importance(fitted: FittedPipeline, rows: TaskRows, labels: object) -> pa.Table:
    if labels is None:
        frame = select_test_rows(rows, fitted.trained_until, allow_training_rows=True)
    else:
        frame = read_labeled_rows(rows, labels)
    warn_about_overlap(rows, frame, fitted.trained_until)
    return rank_sources(fitted.predictor, rows, frame)
