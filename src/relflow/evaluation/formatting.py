"""The tables of a report as cells of text, and their layout for a terminal."""

import datetime as dt
import io
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from relflow.evaluation.model_summary import escape_control_characters

TITLES = {
    "auc": "AUC",
    "mae": "MAE",
    "rmse": "RMSE",
    "map": "MAP",
    "ndcg": "NDCG",
    "brier": "Brier score",
    "feature_baseline": "Best feature",
}
# A table of slices or cutoffs shows the first of these metrics that the target has.
HEADLINE_METRICS = ("map", "auc", "mae", "loss", "accuracy")


class TextTable(NamedTuple):
    heading: str
    columns: list[str]
    rows: list[list[str]]


def choose_headline_metric(metrics: Iterable[str]) -> str:
    ranks = {name: rank for rank, name in enumerate(HEADLINE_METRICS)}
    return min(metrics, key=lambda metric: ranks.get(metric.partition("@")[0], len(ranks)))


def format_title(name: str) -> str:
    stem, separator, size = name.partition("@")
    return TITLES.get(stem, stem.replace("_", " ").capitalize()) + separator + size


def format_value(value: object) -> str:
    """Format a slice's value or a cutoff. A time at midnight is written as its date."""
    if isinstance(value, dt.datetime) and value.time() == dt.time():
        return str(value.date())
    return str(value)


def format_number(value: float, specification: str = "") -> str:
    default = ".3f" if 0.01 <= abs(value) < 1000 or not value else ",.0f" if 1000 <= abs(value) < 1e12 else ".3g"
    return "n/a" if math.isnan(value) else format(value, specification or default)


def format_estimate(row: Mapping[str, float]) -> dict[str, str]:
    """Return the cells, by column title, of a row of `Report.metrics`."""
    interval = "n/a" if math.isnan(row["low"]) else f"{format_number(row['low'])} to {format_number(row['high'])}"
    baselines = {format_title(name): format_number(row[name]) for name in row if name.endswith("baseline")}
    return {"Model": format_number(row["value"]), "95% interval": interval, **baselines}


def build_text_table(heading: str, rows: list[dict[str, str]]) -> TextTable:
    return TextTable(heading, list(rows[0]), [list(row.values()) for row in rows])


def format_text(summary: str, tables: Iterable[TextTable]) -> str:
    console = Console(file=(text := io.StringIO()), width=100, color_system=None, force_jupyter=False)
    console.print(Text(escape_control_characters(summary)))
    for heading, columns, rows in tables:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False)
        for name in columns:
            table.add_column(name, justify="right" if table.columns else "left", overflow="fold")
        for row in rows:
            table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
        console.print(Text("\n" + escape_control_characters(heading)), table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
