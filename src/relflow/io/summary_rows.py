"""Finding totals, subtotals and averages among the rows of a text table."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import polars as pl

from relflow.io.headers import Row, find_numeric_columns
from relflow.io.numerals import DECIMAL_MARKS, normalize_numerals

SUM_WORDS = (
    "(sub-?)?totals?|sum|summe|(ins)?gesamt(summe)?|total(e|es|t)|totaal|summ?a|soma|razem"
    "|итого|всего|合計|合计|总计|總計|합계|Σ"
)
compute_sample_deviation = partial(np.std, ddof=1)
AGGREGATES: dict[str, Callable[[np.ndarray], float]] = {
    f"{SUM_WORDS}|all|overall": np.sum,
    "average|avg|mean|mittelwert|moyenne": np.mean,
    "median": np.median,
    "sd|std|st(d|andard)?[. ]*dev(iation)?": compute_sample_deviation,
    "min(imum)?": np.min,
    "max(imum)?": np.max,
    "count": len,
}
# Matches the first non-empty cell of a row that may be a summary, such as "Total (EUR)" or "North total".
SUMMARY_LABEL = rf"(?i)^(.{{0,40}} )?({'|'.join(AGGREGATES)})\b.{{0,40}}$"
PLAIN_TOTAL_LABEL = re.compile(rf"(grand )?({SUM_WORDS}):?", re.IGNORECASE)
# Only this many numeric cells of a row are compared with their columns.
MAX_COMPARED_CELLS = 8


@dataclass
class CandidateRow:
    index: int
    cells: Row

    @property
    def label(self) -> str:
        """The first non-empty cell, or "" if that is a number."""
        first_cell = next(filter(None, self.cells))
        return "" if find_numeric_columns([first_cell]) else first_cell

    def get_aggregate(self) -> Callable[[np.ndarray], float]:
        matches = (function for words, function in AGGREGATES.items() if re.search(rf"(?i)\b({words})\b", self.label))
        return next(matches, np.sum)


def find_summary_rows(
    candidates: list[CandidateRow], row_count: int, read_column: Callable[[int], pl.Series]
) -> list[int]:
    """The indices of the `candidates` that hold the aggregate that their label names.

    These are summaries of all records in the last rows, a total in the first row, and subtotals between records.
    `read_column` gives the text of a column in all `row_count` rows.
    """

    @cache
    def read_numbers(column_index: int) -> np.ndarray:
        cells = read_column(column_index)
        numerals = max((normalize_numerals(cells, mark) for mark in DECIMAL_MARKS), key=pl.Series.count)
        return numerals.cast(pl.Float64).to_numpy()

    def is_summary(row: CandidateRow, record_rows: np.ndarray | slice) -> bool:
        numeric_columns = sorted(find_numeric_columns(row.cells))
        matches = []
        for column_index in numeric_columns[:MAX_COMPARED_CELLS]:
            numbers = read_numbers(column_index)
            value, values = numbers[row.index], numbers[record_rows]
            values = values[np.isfinite(values)]
            if value and math.isfinite(value) and len(values) > (0 if PLAIN_TOTAL_LABEL.fullmatch(row.label) else 1):
                aggregate = row.get_aggregate()
                # A mean or a deviation is rounded to the decimals that are shown.
                decimal_count = len(np.format_float_positional(value).partition(".")[2])
                tolerance = 0.5 * 10.0**-decimal_count if aggregate in (np.mean, compute_sample_deviation) else 0
                relative_tolerance = 1e-3 if aggregate is np.sum else 1e-9
                matches.append(math.isclose(aggregate(values), value, rel_tol=relative_tolerance, abs_tol=tolerance))
        if PLAIN_TOTAL_LABEL.fullmatch(row.label):
            return any(matches)
        has_other_text = sum(map(bool, row.cells)) > len(numeric_columns) + bool(row.label)
        return not has_other_text and 2 * sum(matches) > len(matches)

    footer_start = row_count
    for row in reversed(candidates):
        footer_start -= row.index == footer_start - 1
    body = [row for row in candidates if row.index < footer_start]
    footer = candidates[len(body) :]
    is_record = np.arange(row_count) < footer_start

    # Subtotals are summaries only if each of them is the sum of the rows since the previous one.
    totals = [row for row in body if row.get_aggregate() is np.sum]
    subtotals = [row for row in totals if row.index]
    starts = [int(len(totals) > len(subtotals)), *(row.index + 1 for row in subtotals)]
    segments = [slice(start, row.index) for start, row in zip(starts, subtotals, strict=False)]
    has_subtotals = any(each.stop - each.start > 1 for each in segments)
    has_subtotals = has_subtotals and all(map(is_summary, subtotals, segments, strict=True))
    summaries = subtotals if has_subtotals else []
    is_record[[row.index for row in summaries]] = False
    if totals and not totals[0].index and is_summary(totals[0], is_record & (np.arange(row_count) > 0)):
        summaries.append(totals[0])
        is_record[0] = False

    record_labels = {row.label for row in body if is_record[row.index]}
    footer_summaries = []
    for row in footer:
        closes_segment = has_subtotals and is_summary(row, slice(starts[-1], row.index))
        if closes_segment or (row.label not in record_labels and is_summary(row, is_record)):
            footer_summaries.append(row)
        else:
            is_record[row.index] = True
    # Min and Max are also given names, so one of them alone is a record.
    if len(footer_summaries) == 1 and re.search(r"(?i)\b(min|max)\b", footer_summaries[0].label):
        footer_summaries = []
    return [row.index for row in summaries + footer_summaries]
