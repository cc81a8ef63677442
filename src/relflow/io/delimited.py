"""Splitting CSV and TSV text into cells with `pyarrow.csv`.

Arrow accepts malformed quoting and reports no line numbers, so it is given blocks of whole, well-formed rows.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import TextIO

import numpy as np
import polars as pl
import pyarrow as pa
from pyarrow import csv

from relflow.errors import DataError, LimitError
from relflow.io.cell_parsing import trim_cells
from relflow.io.headers import HEAD_ROWS, count_names, find_numeric_columns

MAX_ROW_CHARACTERS = 2**24
BLOCK_CHARACTERS = 4 << 20
LINE_BREAK = r"\r\n|\r|\n"
# A quoted cell without its closing quote.
OPEN_QUOTE = '"(?:[^"]|"")*'
# The columns of a batch that are not cells.
ROW_COLUMNS = ("line", "cell_count")


@dataclass
class CellGrid:
    """The cells of a text file or a worksheet."""

    name: str
    # Frames of `line` (where the row starts), `cell_count`, and the trimmed cells "0", "1", ..., with null if empty.
    batches: Iterator[pl.DataFrame]
    # The separator of a text file; empty for a worksheet.
    separator: str = ""
    # For each line that must not be a record, the reason.
    invalid_lines: dict[int, str] = field(default_factory=dict)


def split_delimited(stream: TextIO, file_name: str, is_tsv: bool, expected_names: Collection[str]) -> CellGrid:
    texts = iter_text_blocks(stream)
    first_text = next(texts, "\n")
    head_lines = [match[0] for match in islice(re.finditer(r"[^\r\n]+", first_text), HEAD_ROWS)] or [""]
    if "\0" in head_lines[0]:  # UTF-16 with no byte-order mark also decodes as UTF-8.
        raise UnicodeError("the text contains NUL characters")
    head = "\n".join(head_lines) + "\n"
    # With one expected column, Arrow reports the cell count of every row that has more.
    head_rows = {
        each: parse_rows(strip_spaces_before_quotes(head, each), each, 1)[1] if each in head else []
        for each in ("\t,;|" if is_tsv else ",;\t|")
    }
    scores = {each: score_separator(head_lines, rows, each, expected_names) for each, rows in head_rows.items()}
    separator = max(scores, key=scores.__getitem__)
    max_width = max((row.actual_columns for row in head_rows[separator]), default=1)
    splitter = RowSplitter(file_name, separator, scores[separator][-1], max_width)
    return CellGrid(file_name, splitter.iter_batches(chain([first_text], texts)), separator)


def iter_text_blocks(stream: TextIO) -> Iterator[str]:
    """Yield blocks of whole lines. A line of over `MAX_ROW_CHARACTERS` is cut, for the caller to reject."""
    while text := stream.read(BLOCK_CHARACTERS) + stream.readline(MAX_ROW_CHARACTERS + 2):
        yield text if text.endswith(("\r", "\n")) else text + "\n"


def score_separator(
    lines: list[str], rows: list[csv.InvalidRow], separator: str, expected_names: Collection[str]
) -> tuple[int, int, int]:
    """The most expected names in one of `lines`, then the frequency of the commonest width in `rows`, then that."""
    width_counts = Counter(row.actual_columns for row in rows)
    frequency, width = max(((frequency, width) for width, frequency in width_counts.items()), default=(0, 1))
    line_cells = (line[:10_000].replace('"', "").split(separator) for line in lines)
    return max(count_names(cells, expected_names) for cells in line_cells), frequency, width


def strip_spaces_before_quotes(text: str, separator: str) -> str:
    """Remove the spaces before opening quotes, after which Arrow would take the quotes literally."""
    if ' "' not in text:
        return text
    return str(pl.Series([text]).str.replace_all(rf'(^|[{separator}\r\n]) *({OPEN_QUOTE}")', "${1}${2}")[0])


def parse_rows(text: str, separator: str, width: int) -> tuple[pa.Table, list[csv.InvalidRow]]:
    """The rows of `text` that have `width` cells or are empty, and the other rows."""
    other_rows: list[csv.InvalidRow] = []

    def collect_row(row: csv.InvalidRow) -> str:
        other_rows.append(row)
        return "skip"

    content, names = text.encode(), list(map(str, range(width)))
    table = csv.read_csv(
        pa.BufferReader(content),
        # Rows are numbered only without threads.
        csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content)),
        csv.ParseOptions(
            delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=collect_row
        ),
        csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    return table, other_rows


def count_line_breaks(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


@dataclass
class RowSplitter:
    file_name: str
    separator: str
    # The commonest and the greatest cell count among the first rows, which include the header.
    width: int
    max_width: int
    # The line at which the next row starts.
    line: int = 1

    def get_location(self, preceding_text: str = "") -> str:
        return f"{self.file_name}, line {self.line + count_line_breaks(preceding_text)}"

    def iter_batches(self, texts: Iterator[str]) -> Iterator[pl.DataFrame]:
        cell = rf' *(?:{OPEN_QUOTE}" *|[^" {self.separator}\r\n][^{self.separator}\r\n]*)?'
        leading_cells = f"(?:{cell}[{self.separator}])*"
        remainder = ""
        for text in texts:
            text = remainder + text
            if len(text) > MAX_ROW_CHARACTERS:
                content = text.removesuffix("\n").removesuffix("\r")
                last_line_start = max(content.rfind("\n"), content.rfind("\r")) + 1
                self.check_row_length(content[last_line_start:], content[:last_line_start])
            rows = pl.Series([text]).str.extract(f"^(?:{leading_cells}{cell}(?:{LINE_BREAK}))*", 0)[0]
            if rows:
                yield self.split_rows(strip_spaces_before_quotes(rows, self.separator))
            # Only a row that ends inside a quoted cell can continue in the next block.
            remainder = text[len(rows) :]
            if remainder and not pl.Series([remainder]).str.contains(f"^{leading_cells} *{OPEN_QUOTE}$")[0]:
                break
            self.check_row_length(remainder)
        if remainder:
            raise DataError(
                f"{self.get_location()}: a quoted cell is not closed, or text follows its closing quote. "
                "Close each quoted cell, and double the quotes inside it."
            )

    def check_row_length(self, row: str, preceding_text: str = "") -> None:
        if len(row) > MAX_ROW_CHARACTERS:
            raise LimitError(
                f"{self.get_location(preceding_text)}: a row has more than {MAX_ROW_CHARACTERS:,} characters, "
                "or an opening quote is never closed. Correct the row, or use Parquet."
            )

    def split_rows(self, text: str) -> pl.DataFrame:
        table, ragged_rows = parse_rows(text, self.separator, self.width)
        frame = pl.DataFrame(table).with_columns(cell_count=pl.lit(self.width, pl.Int64))
        if ragged_rows:
            padded_text = "".join(self.pad_row(row, text) for row in ragged_rows)
            padded = pl.DataFrame(parse_rows(padded_text, self.separator, self.max_width)[0])
            padded = padded.with_columns(cell_count=pl.Series([row.actual_columns for row in ragged_rows]))
            is_ragged = np.zeros(len(frame) + len(padded), bool)
            is_ragged[[row.number - 1 for row in ragged_rows]] = True
            frame = pl.concat([frame, padded], how="diagonal")[is_ragged.argsort(kind="stable").argsort()]
        cells = pl.exclude(*ROW_COLUMNS)
        lines = np.arange(self.line, self.line + len(frame))
        line_count = count_line_breaks(text)
        if line_count > len(frame):
            break_counts = frame.select(pl.sum_horizontal(cells.str.count_matches(LINE_BREAK))).to_series()
            lines += (break_counts.cum_sum() - break_counts).to_numpy()
            is_multiline = break_counts > 0
            self.check_merged_rows(frame.filter(is_multiline), lines[is_multiline.to_numpy()].tolist())
        self.line += line_count
        return frame.select(pl.Series("line", lines), "cell_count", trim_cells(cells))

    def pad_row(self, row: csv.InvalidRow, text: str) -> str:
        """`row` of `text` as a line of `max_width` cells, by adding or removing empty cells at its end."""
        content: str = row.text.rstrip(f" {self.separator}")
        cell_count: int = row.actual_columns - row.text.count(self.separator, len(content))
        if cell_count > self.max_width:
            raise DataError(
                f"{self.get_location(text[: text.find(row.text)])}: {row.text!r:.80} has more cells than the header. "
                f"Put quotes around values that hold {self.separator!r}."
            )
        return content + self.separator * (self.max_width - cell_count) + "\n"

    def check_merged_rows(self, multiline_rows: pl.DataFrame, lines: list[int]) -> None:
        rows = multiline_rows.drop("cell_count").iter_rows()
        for line, cell_count, row in zip(lines, multiline_rows["cell_count"], rows, strict=True):
            text = self.separator.join(row[:cell_count])
            if is_merged_row(text, self.separator, self.width):
                raise DataError(
                    f"{self.file_name}, line {line}: a quote that opens here closes on line "
                    f"{line + count_line_breaks(text)}, and the lines between look like separate rows. "
                    'Write a literal quote as "" inside a quoted cell.'
                )


def is_merged_row(text: str, separator: str, width: int) -> bool:
    """Whether most lines of the unquoted row `text` are rows of `width` cells, with numbers in the same columns."""
    lines = list(filter(None, text.splitlines()))
    line_cells = [cells for line in lines if len(cells := line.split(separator)) == width]
    if width < 2 or len(line_cells) < 2 or 2 * len(line_cells) <= len(lines):
        return False
    numeric_columns = set.intersection(*map(find_numeric_columns, line_cells))
    # In prose, a space follows a comma or a semicolon.
    return bool(numeric_columns) or not (find_numeric_columns(line_cells[0]) or f"{separator} " in text)
