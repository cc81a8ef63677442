"""The HTML of reports. Users' text is always escaped, and none of it is drawn in a plot."""

import base64
import io
import math
import os
from collections.abc import Mapping, Sequence
from html import escape

import pyarrow as pa
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from relflow.evaluation.formatting import TextTable, format_title
from relflow.io.atomic import write_atomically

MAX_BARS, MAX_TICKS = 20, 4
# A line with fewer points than this has a marker on each.
MAX_MARKED_POINTS = 40
BLUE, ORANGE, GRAY = "#2563c9", "#d9730d", "#9aa3b0"
HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title><body style="margin: 0; background: #f4f6f9">
"""
STYLE = """<style>
.relflow { font: 14px/1.45 system-ui, sans-serif; color: #1c2430; background: #f4f6f9; padding: 24px; }
.relflow { max-width: 1280px; margin: auto; } .relflow h1 { font-size: 24px; margin: 0; }
.relflow h2 { font-size: 15px; margin: 0 0 8px; overflow-wrap: anywhere; } .relflow p { color: #566070; margin: 4px 0; }
.relflow section { display: flex; flex-wrap: wrap; gap: 14px; margin-top: 14px; }
.relflow article { flex: 1 1 300px; background: #fff; border: 1px solid #dfe3ea; border-radius: 8px; padding: 16px; }
.relflow article { overflow-x: auto; } .relflow article:has(table, pre) { flex-basis: 440px; }
.relflow table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; }
.relflow :is(th, td) { text-align: right; padding: 5px 0 5px 12px; border-bottom: 1px solid #edf0f4; }
.relflow :is(th, td):first-child { text-align: left; padding-left: 0; overflow-wrap: anywhere; }
.relflow td:not(:first-child) { white-space: nowrap; } .relflow td:first-child { min-width: 6.5em; }
.relflow th { color: #566070; font-weight: 500; } .relflow pre { margin: 0; font: 13px/1.2 monospace; }
.relflow img { display: block; width: 100%; max-width: 420px; margin: auto; }
.relflow .bar { height: 12px; border-radius: 2px; background: #2563c9; }
</style>"""


def render_card(heading: str, content: str) -> str:
    return f"<article><h2>{escape(heading)}</h2>{content}</article>"


def render_table(table: TextTable) -> str:
    rows = ["".join(f"<th>{escape(name)}</th>" for name in table.columns)]
    rows += ["".join(f"<td>{escape(cell)}</td>" for cell in row) for row in table.rows]
    return render_card(table.heading, f"<table><tr>{'</tr><tr>'.join(rows)}</tr></table>")


def render_preformatted(heading: str, text: str) -> str:
    return render_card(heading, f"<pre>{escape(text)}</pre>")


def render_bars(description: str, importances: Sequence[tuple[str, float]]) -> str:
    largest = max([1e-12, *(value for _, value in importances)])
    rows = "".join(
        f'<tr><td>{escape(name)}</td><td>{value:z,.4f}</td><td style="width: 40%">'
        f'<div class="bar" style="width: {max(value, 0) / largest:.1%}"></div></td></tr>'
        for name, value in importances[:MAX_BARS]
    )
    return render_card("Importance", f"<p>{escape(description)}</p><table>{rows}</table>")


def create_axes(x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(3.8, 3), layout="constrained").add_subplot(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#edf0f4")
    return axes


def draw_line(axes: Axes, x: Sequence[float], y: Sequence[float], color: str = BLUE, label: str = "") -> None:
    axes.plot(x, y, color=color, label=label, marker="." if len(x) < MAX_MARKED_POINTS else "")


def render_plot(heading: str, axes: Axes) -> str:
    image, figure = io.BytesIO(), axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(image, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    source = base64.b64encode(image.getvalue()).decode()
    return render_card(heading, f'<img alt="{escape(heading)}" src="data:image/svg+xml;base64,{source}">')


def render_against_diagonal(heading: str, table: pa.Table, x_column: str, y_column: str) -> str:
    axes = create_axes(*(name.replace("_", " ").capitalize() for name in (x_column, y_column)))
    draw_line(axes, table[x_column].to_pylist(), table[y_column].to_pylist())
    axes.axline((0, 0), slope=1, color=GRAY, linestyle="--", linewidth=1)
    return render_plot(heading, axes)


def render_binary_plots(roc: pa.Table, calibration: pa.Table) -> list[str]:
    if not roc.num_rows:
        return []
    return [
        render_against_diagonal("ROC curve", roc, "false_positive_rate", "recall"),
        render_against_diagonal("Calibration", calibration, "predicted", "observed"),
    ]


def render_learning_curves(history: Sequence[Mapping[str, float]]) -> list[str]:
    if len(history) < 2:
        return []
    axes, steps = create_axes("Step", "Loss"), [entry["step"] for entry in history]
    for name, color, label in (("loss/train", BLUE, "Training"), ("loss/validate", ORANGE, "Validation")):
        if name in history[-1]:
            draw_line(axes, steps, [entry.get(name, math.nan) for entry in history], color, label)
    axes.locator_params("x", integer=True, nbins=5)
    axes.legend(frameon=False)
    return [render_plot("Learning curves", axes)]


def render_estimates(heading: str, slices: pa.Table, metric: str) -> str:
    """Plot one metric's rows of `Report.slices`, whose names must be times, with their intervals and baselines."""
    axes, columns = create_axes("Cutoff", format_title(metric)), slices.to_pydict()
    positions = range(slices.num_rows)
    axes.vlines(positions, columns["low"], columns["high"], color=BLUE, alpha=0.3, linewidth=6)
    draw_line(axes, positions, columns["value"], BLUE, "Model")
    for name, color in zip((name for name in columns if name.endswith("baseline")), (GRAY, ORANGE), strict=False):
        draw_line(axes, positions, columns[name], color, format_title(name))
    step = -(-slices.num_rows // MAX_TICKS)
    axes.set_xticks(positions[::step], [name[:16].replace(" ", "\n") for name in columns["slice"][::step]], fontsize=8)
    axes.margins(x=0.12)
    axes.legend(frameon=False, fontsize=8, ncols=3, loc="lower center", bbox_to_anchor=(0.45, 1), columnspacing=1)
    return render_plot(heading, axes)


def render_body(title: str, summary: str, sections: Sequence[Sequence[str]]) -> str:
    content = "".join(f"<section>{''.join(cards)}</section>" for cards in sections if cards)
    return f'{STYLE}<div class="relflow"><h1>{escape(title)}</h1><p>{escape(summary)}</p>{content}</div>'


def save_page(path: str | os.PathLike[str], title: str, body: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(HEAD.format(title=escape(title)) + body, encoding="utf-8")
