"""The result of an evaluation: Arrow tables that print as text and save as an HTML page."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from relflow.errors import SchemaError, suggest_name
from relflow.evaluation import html_report, thresholds
from relflow.evaluation.estimates import Slices, TargetScores
from relflow.evaluation.formatting import (
    TextTable,
    build_text_table,
    choose_headline_metric,
    format_estimate,
    format_number,
    format_text,
    format_title,
)
from relflow.evaluation.metrics import BinaryMetrics

MAX_TABLE_ROWS = 10
TABLE_NAMES = ("metrics", "slices", "thresholds", "calibration", "roc", "confusions")


def select_target(table: pa.Table, target: str) -> pa.Table:
    return table.filter(pc.field("target") == target).drop_columns("target") if table.num_rows else table


class Report(ABC):
    """The scores of a model or a pipeline on labeled data. `report["churned"]["auc"]` is one metric.

    Attributes:
        metrics: `target`, `metric`, `value`, the 95% interval's `low` and `high`, the baselines and `count`.
        slices: The same for each `slice` of the column `by`.
        thresholds: For Booleans, the precision, recall and other rates at some probability thresholds.
        calibration: For Booleans, the predicted and the observed rate in each decile of the predictions.
        roc: For Booleans, points of the ROC curve.
        confusions: For labels, the `count` of each pair of `truth` and `predicted`.
        drift: The result of `detect_drift` on the evaluated data.
    """

    def __init__(
        self,
        title: str,
        summary: str,
        targets: Mapping[str, TargetScores],
        slices: Slices | None,
        drift: pa.Table,
    ) -> None:
        self.targets, self.drift, self.by = list(targets), drift, slices.column if slices else None
        self._title, self._summary, self._scores = title, summary, targets
        tables = {target: scores.build_tables(slices.masks if slices else {}) for target, scores in targets.items()}
        self.metrics, self.slices, self.thresholds, self.calibration, self.roc, self.confusions = (
            pa.Table.from_pylist(
                [{"target": target, **row} for target in tables for row in tables[target].get(name, [])]
            )
            for name in TABLE_NAMES
        )

    @cached_property
    def importance(self) -> pa.Table:
        """The result of `importance` on the evaluated data, computed on first use."""
        return self._compute_importance()

    def __getitem__(self, target: str) -> dict[str, float]:
        rows = select_target(self.metrics, self._resolve_target(target)).to_pylist()
        return {row["metric"]: row["value"] for row in rows}

    def choose_threshold(
        self,
        target: str | None = None,
        *,
        false_positive_cost: float | None = None,
        false_negative_cost: float | None = None,
        precision: float | None = None,
        recall: float | None = None,
    ) -> float:
        """Return the probability from which to predict true, for `Boolean(decision_threshold=)`.

        Args:
            target: The Boolean target, if there are several.
            false_positive_cost: With `false_negative_cost`, minimize the total cost on the evaluated data.
            false_negative_cost: The cost of a true value that is predicted false.
            precision: Maximize recall, with at least this precision.
            recall: Flag the fewest values, with at least this recall.
        """
        booleans = self.roc["target"].unique().to_pylist() if self.roc.num_rows else []
        names = booleans if target is None else [self._resolve_target(target)]
        if len(names) != 1 or names[0] not in booleans:
            raise SchemaError(f"choose_threshold needs one Boolean target as target=. This report has {booleans}.")
        options = {
            "false_positive_cost": false_positive_cost,
            "false_negative_cost": false_negative_cost,
            "precision": precision,
            "recall": recall,
        }
        goal = {name: value for name, value in options.items() if value is not None}
        return thresholds.choose_threshold(BinaryMetrics(self._scores[names[0]].scores), goal)

    def save[P: str | os.PathLike[str]](self, path: P) -> P:
        """Write one self-contained HTML page, atomically, and return its path."""
        html_report.save_page(path, self._title, self._repr_html_())
        return path

    def __repr__(self) -> str:
        tables = [table for target in self.targets for table in self._iter_target_tables(target)]
        drifted = self.drift.filter(self.drift["drifted"])
        return format_text(self._summary, [*tables, *format_drift(drifted)])

    def _repr_html_(self) -> str:
        sections = [self._render_overview_cards()]
        for target in self.targets:
            metrics, *others = map(html_report.render_table, self._iter_target_tables(target))
            plots = html_report.render_binary_plots(
                *(select_target(each, target) for each in (self.roc, self.calibration))
            )
            sections.append([metrics, *plots, *others])
        model_cards, drift_cards = self._render_model_cards(), map(html_report.render_table, format_drift(self.drift))
        sections.append([*model_cards[:1], *drift_cards, *model_cards[1:]])
        return html_report.render_body(self._title, self._summary, sections)

    @abstractmethod
    def _compute_importance(self) -> pa.Table: ...

    @abstractmethod
    def _render_model_cards(self) -> list[str]:
        """Return the HTML cards that describe the whole model, importance first."""

    def _render_overview_cards(self) -> list[str]:
        """Return the HTML cards that come before the targets' own."""
        return []

    def _normalize_target(self, target: str) -> str:
        return target

    def _resolve_target(self, target: str) -> str:
        if (name := self._normalize_target(target)) not in self.targets:
            raise SchemaError(f"The report has no scores for {target!r}.{suggest_name(name, self.targets)}")
        return name

    def _iter_target_tables(self, target: str) -> Iterator[TextTable]:
        metrics, slices, threshold_rows, confusions = (
            select_target(table, target).to_pylist()
            for table in (self.metrics, self.slices, self.thresholds, self.confusions)
        )
        cells = [{"Metric": format_title(row["metric"]), **format_estimate(row)} for row in metrics]
        yield build_text_table(f"{target}: {metrics[0]['count']:,} values", cells)
        if threshold_rows:
            cells = [
                {format_title(name): format_number(row[name], "g" if name == "threshold" else ".1%") for name in row}
                for row in threshold_rows
            ]
            yield build_text_table("Thresholds", cells)
        if errors := [row for row in confusions if row["truth"] != row["predicted"]][:MAX_TABLE_ROWS]:
            cells = [
                {"Truth": row["truth"], "Predicted": row["predicted"], "Count": f"{row['count']:,}"} for row in errors
            ]
            yield build_text_table("Commonest errors", cells)
        if slices:
            headline = choose_headline_metric(row["metric"] for row in metrics)
            rows = [row for row in slices if row["metric"] == headline]
            cells = [{"Slice": row["slice"], "Values": f"{row['count']:,}", **format_estimate(row)} for row in rows]
            yield build_text_table(f"{format_title(headline)} by {self.by}", cells)


def format_drift(drift: pa.Table) -> list[TextTable]:
    """Return one table of the highest drift scores, or none if `drift` is empty."""
    rows = drift.sort_by([("drifted", "descending")]).slice(0, MAX_TABLE_ROWS).to_pylist()
    cells = [
        {
            "Field": row["field"],
            "Quantity": row["quantity"],
            "Score": format_number(row["score"], ".3f"),
            "Drifted": "yes" if row["drifted"] else "no",
        }
        for row in rows
    ]
    return [build_text_table("Drift from the training data", cells)] if cells else []
