"""Text cells to numbers, Booleans, times and lists, with one type for a column over all its batches and files."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

import polars as pl
import pyarrow as pa

from relflow.errors import DataError
from relflow.io import date_patterns
from relflow.io.arrow_types import combine_chunks, unify_schemas
from relflow.io.date_patterns import DATE_ORDERS, ISO_DATE_PATTERN
from relflow.io.json_files import exceeds_max_depth
from relflow.io.numerals import CURRENCY_SYMBOL, DECIMAL_MARKS, normalize_numerals

TRUE_WORDS = ["true", "yes", "t", "y", "1", "1.0"]
FALSE_WORDS = ["false", "no", "f", "n", "0", "0.0"]
NULL_MARKER = r"(?i)^(na|#?n/a|<na>|null|nat|\\n)$"
# Words for a missing value. Any number of them among numbers or dates is an error, and never makes the column text.
PLACEHOLDER = r"(?i)^(n/?a|null|none|missing|unknown|[-?.\u2013\u2014]+|#n/a|#.+[!?]|#+)$"
# Postcodes and account numbers, telephone numbers, and part numbers such as 12E3.
CODE = r"^(0[0-9]+|\+[0-9]{7,}|[0-9]{2,}[eE][0-9]+)$"
# A number that is no code, fits 64 bits if it is whole, and needs no normalization.
PLAIN_NUMBER = r"^-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?$"
# A plain number that is also an integer with a thousands separator.
GROUPED_INTEGER = r"^-?[1-9][0-9]{0,2}\.[0-9]{3}$"
# Every number matches this, and most dates and words do not.
NUMBER_CHARACTERS = r"^([^:a-zA-Z]|[eE])*$|(?i:inf|nan)"
# Every date with separators matches this, and most numbers and words do not.
TIME_CHARACTERS = r"[0-9][-/ ,]|[0-9]\.[0-9]+\."
# A column with more distinct words than this is text, whatever its other cells are.
MAX_INVALID_WORDS = 3


@dataclass
class Column:
    """Trimmed text cells, with their file and line numbers for error messages."""

    name: str
    cells: pl.Series
    file_name: str = ""
    lines: pl.Series | None = None

    def reject_cells(self, mask: pl.Series, problem: str) -> None:
        """Raise for the first non-null cell in `mask`."""
        rows = (mask & self.cells.is_not_null()).arg_true()
        if len(rows):
            row = rows[0]
            location = f"Row {row}" if self.lines is None else f"{self.file_name}, line {self.lines[row]}"
            location += f", column {self.name!r}" if self.name else ""
            raise DataError(f"{location}: {self.cells[row]!r:.80} {problem}", field=self.name or None, row=row)


class TypeEvidence:
    """Whether a column's cells are of one type, apart from a few invalid words."""

    def __init__(self) -> None:
        self.match_count = self.invalid_count = 0
        self.invalid_words: set[str] = set()

    def update(self, cells: pl.Series, is_match: pl.Series) -> None:
        mismatches = cells.filter(~is_match)
        self.match_count += len(cells) - len(mismatches)
        if len(mismatches):
            self.add_mismatches(mismatches)

    def add_mismatches(self, cells: pl.Series) -> None:
        words = cells.filter(~cells.str.contains(PLACEHOLDER))
        self.invalid_count += len(words)
        self.invalid_words.update(words.unique().head(MAX_INVALID_WORDS + 1))

    @property
    def is_possible(self) -> bool:
        return len(self.invalid_words) <= MAX_INVALID_WORDS

    @property
    def is_likely(self) -> bool:
        return self.is_possible and self.match_count >= max(self.invalid_count, 1)


class ColumnParser:
    """Parses one column. Call `observe_cells` with every batch, then `parse_cells` with each.

    The type is the same in all files. A file's own cells decide its decimal mark and date pattern; if they do not,
    the other files decide, and then `default_decimal_mark` and `default_date_order`.
    """

    def __init__(self, parse_type: str, *, accepts_null_markers: bool = True) -> None:
        self.parse_type, self.accepts_null_markers = parse_type, accepts_null_markers
        self.default_decimal_mark: str | None = "."
        self.default_date_order: str | None = None
        # The numbers of cells with each property, and by file those that need a decimal mark or match a date pattern.
        self.counts: Counter[str] = Counter()
        self.format_counts: dict[str, Counter[str]] = defaultdict(Counter)
        self.numbers, self.times = TypeEvidence(), TypeEvidence()
        self.currency_symbol: str | None = None
        self.json_type: pa.DataType | None = pa.null() if parse_type in ("auto", "list") else None

    def remove_null_markers(self, cells: pl.Series) -> pl.Series:
        if not self.accepts_null_markers:
            return cells
        return cells.set(cells.str.contains(NULL_MARKER).fill_null(False), None)

    def observe_cells(self, column: Column) -> None:
        is_auto = self.parse_type == "auto"
        has_only_booleans = self.counts["boolean"] == self.counts["value"]
        may_be_typed = has_only_booleans or self.numbers.is_possible or self.times.is_possible
        if self.parse_type == "text" or (is_auto and not may_be_typed and self.json_type is None):
            return
        cells = self.remove_null_markers(column.cells).drop_nulls()
        self.counts["null marker"] += column.cells.count() - len(cells)
        if cells.is_empty() or self.parse_type == "boolean":
            return
        if is_auto and has_only_booleans:
            self.counts["boolean"] += count_true(cells.str.contains("(?i)^(true|false)$"))
        self.counts["value"] += len(cells)
        if self.json_type is not None:
            self.observe_json(cells)
        if self.parse_type == "label":
            self.counts["canonical integer"] += count_true(cells.cast(pl.Int64, strict=False).cast(pl.String) == cells)
        if self.parse_type in ("number", "integer") or (is_auto and self.numbers.is_possible):
            self.observe_numbers(cells, self.format_counts[column.file_name])
        if self.parse_type == "time" or (is_auto and self.times.is_possible):
            self.observe_times(cells, self.format_counts[column.file_name])

    def observe_json(self, cells: pl.Series) -> None:
        known_type, self.json_type = self.json_type, None
        if not cells.str.contains(r"(?s)^(\[.*\]|\{.*\})$").all():
            return
        try:
            values = list(map(json.loads, cells))
            if not exceeds_max_depth(values):
                dtypes = known_type, pa.array(values).type
                self.json_type = unify_schemas([("", pa.schema({"": dtype})) for dtype in dtypes]).types[0]
        except ValueError, TypeError, OverflowError, RecursionError, pa.ArrowException:
            pass  # Not JSON of one type, so the column is text.

    def observe_numbers(self, cells: pl.Series, format_counts: Counter[str]) -> None:
        if cells.str.contains(PLAIN_NUMBER).all():
            decimals = cells.filter(cells.str.contains(".", literal=True))
            self.numbers.match_count += len(cells)
            format_counts["float ."] += len(decimals)
            format_counts["."] += len(decimals) - count_true(decimals.str.contains(GROUPED_INTEGER))
            return
        if self.parse_type == "auto" and not cells.str.contains(NUMBER_CHARACTERS).any():
            self.numbers.add_mismatches(cells)
            return
        numerals = {mark: normalize_numerals(cells, mark) for mark in DECIMAL_MARKS}
        is_number = numerals["."].is_not_null() | numerals[","].is_not_null()
        self.numbers.update(cells, is_number)
        for mark, other_mark in (DECIMAL_MARKS, DECIMAL_MARKS[::-1]):
            format_counts[mark] += count_true(numerals[mark].is_not_null() & numerals[other_mark].is_null())
            is_integer = numerals[mark].str.contains("^[+-]?[0-9]+$")
            format_counts[f"float {mark}"] += count_true(~is_integer)
            self.counts["overflow"] += count_true(is_integer & numerals[mark].cast(pl.Int64, strict=False).is_null())
        # 0, 1, 2 and 3+ are labels.
        self.counts["code"] += count_true(cells.str.contains(CODE + r"|^[0-9]+\+$"))
        if self.currency_symbol is None:
            self.currency_symbol = next(iter(cells.str.extract(CURRENCY_SYMBOL, 0).drop_nulls().head(1)), None)

    def observe_times(self, cells: pl.Series, format_counts: Counter[str]) -> None:
        if self.parse_type == "auto" and not cells.str.contains(TIME_CHARACTERS).any():
            self.times.add_mismatches(cells)
            return
        masks = date_patterns.match_date_patterns(cells, allows_compact=self.parse_type == "time")
        is_time = pl.repeat(False, len(cells), eager=True)
        for pattern, mask in masks.items():
            format_counts[pattern] += count_true(mask)
            is_time |= mask
        self.times.update(cells, is_time)
        times = cells.filter(is_time)
        self.counts["clock"] += count_true(times.str.contains(":", literal=True))
        self.counts["zoned"] += count_true(times.str.contains(date_patterns.ZONED_TIME))

    @cached_property
    def resolved_type(self) -> str:
        """The parse type that the observed cells suggest. Invalid words among numbers or times become errors."""
        value_count = self.counts["value"]
        if value_count and self.json_type is not None:
            return "json"
        if self.parse_type == "label":
            is_integer = self.counts["canonical integer"] == value_count
            return "integer" if is_integer and (value_count or not self.counts["null marker"]) else "text"
        if self.parse_type != "auto":
            return "text" if self.parse_type == "list" else self.parse_type
        if not value_count or self.counts["code"]:
            return "text"
        if self.counts["boolean"] == value_count:
            return "boolean"
        if self.numbers.is_likely:
            for file_name, counts in self.format_counts.items():
                if counts[f"float {self.get_decimal_mark(file_name) or '.'}"]:
                    return "number"
            return "text" if self.counts["overflow"] else "integer"
        return "time" if self.times.is_likely else "text"

    @cached_property
    def total_format_counts(self) -> Counter[str]:
        return sum(self.format_counts.values(), Counter())

    def get_decimal_mark(self, file_name: str | None = None) -> str | None:
        """The decimal mark in one file, or in all. None if neither the cells nor the default decide it."""
        own_counts = self.format_counts.get(file_name) if file_name is not None else None
        if own_counts and (own_counts["."] or own_counts[","]):
            return "," if own_counts[","] > own_counts["."] else "."
        marks = [mark for mark in DECIMAL_MARKS if self.total_format_counts[mark]]
        return self.default_decimal_mark if not marks else marks[0] if len(marks) == 1 else None

    def get_date_patterns(self, file_name: str | None = None) -> list[str]:
        """The date pattern that most cells of one file, or of all, match. Two if the date order is undecided."""
        total_counts = self.total_format_counts
        counts = total_counts if file_name is None else self.format_counts[file_name]
        matched = {pattern: count for pattern, count in counts.items() if pattern.startswith("%")}
        patterns = [pattern for pattern, count in matched.items() if count == max(matched.values())]
        if not patterns or patterns[0] not in DATE_ORDERS:
            return patterns[:1] or [ISO_DATE_PATTERN]
        patterns = [pattern for pattern in patterns if pattern in DATE_ORDERS]
        # A file whose cells fit one order only is evidence for that order.
        orders: set[str | None] = {
            DATE_ORDERS[pattern]
            for file_counts in self.format_counts.values()
            for pattern in DATE_ORDERS
            if file_counts[pattern] > file_counts[swap_day_and_month(pattern)]
        } or {self.default_date_order}
        return [pattern for pattern in patterns if {DATE_ORDERS[pattern]} == orders][:1] or patterns[:2]

    def get_date_order(self) -> str | None:
        """The order of the day and the month, if the date pattern allows both and the order is decided."""
        patterns = self.get_date_patterns()
        return DATE_ORDERS.get(patterns[0]) if len(patterns) == 1 else None

    def parse_cells(self, column: Column) -> pa.Array:
        resolved_type = self.resolved_type
        if resolved_type == "text":
            return column.cells.rechunk().to_arrow()
        if self.counts["null marker"]:
            column = Column(column.name, self.remove_null_markers(column.cells), column.file_name, column.lines)
        if resolved_type == "json":
            return self.parse_json(column)
        parsers = {
            "number": self.parse_floats,
            "integer": self.parse_integers,
            "boolean": parse_booleans,
            "time": self.parse_times,
        }
        return parsers[resolved_type](column).rechunk().to_arrow()

    def parse_json(self, column: Column) -> pa.Array:
        try:
            return combine_chunks(pa.array([cell and json.loads(cell) for cell in column.cells], self.json_type))
        except pa.ArrowException as error:
            message = f"{column.file_name}, column {column.name!r}: the JSON cells do not have one type ({error})."
            raise DataError(message, field=column.name) from error

    def parse_numerals(self, column: Column) -> pl.Series:
        mark = self.get_decimal_mark(column.file_name)
        numerals = normalize_numerals(column.cells, mark or ".")
        if mark is None or numerals.null_count() > column.cells.null_count():
            other_numerals = normalize_numerals(column.cells, "." if mark == "," else ",")
            column.reject_cells(
                numerals.is_null() & other_numerals.is_null(),
                "is not a number. Correct or empty the cell, or declare the column a Category if it holds labels.",
            )
            if mark is None:
                problem = "may have a decimal mark or a thousands separator. Write 1234, or 1.2340."
                column.reject_cells(numerals != other_numerals, problem)
            problem = "has another decimal mark than the rest of the column. Use one throughout."
            column.reject_cells(numerals.is_null(), problem)
        if self.currency_symbol:
            is_other_currency = column.cells.str.extract(CURRENCY_SYMBOL, 0) != self.currency_symbol
            column.reject_cells(is_other_currency, "is in another currency than the cells above. Convert it.")
        return numerals

    def parse_floats(self, column: Column) -> pl.Series:
        return self.parse_numerals(column).cast(pl.Float64).fill_nan(None)

    def parse_integers(self, column: Column) -> pl.Series:
        integers = column.cells.cast(pl.Int64, strict=False)
        if integers.null_count() == column.cells.null_count():
            return integers
        numerals = self.parse_numerals(column)
        floats = numerals.cast(pl.Float64).fill_nan(None)
        # The digits are cast directly where possible, because a float holds only 15 of them.
        integers = numerals.str.replace(r"\.0*$", "").cast(pl.Int64, strict=False)
        integers = integers.fill_null(floats.set((floats % 1 != 0) | (floats.abs() >= 1e15), None).cast(pl.Int64))
        problem = "is not a whole number that fits 64 bits. Correct the cell."
        column.reject_cells(integers.is_null() & floats.is_not_null(), problem)
        return integers

    def parse_times(self, column: Column) -> pl.Series:
        patterns = self.get_date_patterns(column.file_name)
        times, *alternatives = (date_patterns.parse_date_cells(column.cells, pattern) for pattern in patterns)
        column.reject_cells(
            times.is_null(),
            "is not a date or time, or has another format than the rest of the column. "
            "Write it as 2024-01-31 or 2024-01-31 13:45 (in a spreadsheet, format it as a date), or empty the cell.",
        )
        for alternative in alternatives:
            column.reject_cells(
                alternative != times,
                "may have the day or the month first, and no other date decides it. "
                'Write dates as 2024-01-31, or declare a Time with a pattern such as "%d/%m/%Y".',
            )
        if self.counts["zoned"]:
            problem = "has no time zone, but other cells have one. Give all an offset, or none."
            column.reject_cells(~column.cells.str.contains(date_patterns.ZONED_TIME), problem)
            return times.dt.replace_time_zone("UTC")
        return times.dt.date() if self.counts["value"] and not self.counts["clock"] else times


def count_true(mask: pl.Series) -> int:
    return int(mask.sum())


def swap_day_and_month(pattern: str) -> str:
    return pattern[3:5] + pattern[2] + pattern[:2] + pattern[5:]


def parse_booleans(column: Column) -> pl.Series:
    words = column.cells.str.to_lowercase()
    problem = "is neither true nor false. Write true or false, or empty the cell."
    column.reject_cells(~words.is_in(TRUE_WORDS + FALSE_WORDS), problem)
    return words.is_in(TRUE_WORDS)


def trim_cells[Text: (pl.Series, pl.Expr)](cells: Text) -> Text:
    """Strip whitespace, and make empty cells null."""
    return cells.str.strip_chars().replace("", None)


def make_column(strings: pa.Array, name: str) -> Column:
    return Column(name, trim_cells(pl.Series(strings.cast(pa.large_string()))))


def parse_column(column: Column, parse_type: str) -> pa.Array:
    """Parse a whole column of strings that did not come from a text file, so that `NA` is no null marker."""
    parser = ColumnParser(parse_type, accepts_null_markers=False)
    if parse_type == "auto":
        parser.json_type = None
    parser.observe_cells(column)
    return parser.parse_cells(column)


def infer_text_column(strings: pa.Array, name: str) -> pa.Array:
    """Convert strings to the numbers, Booleans or times that they spell, or else return them trimmed."""
    return parse_column(make_column(strings, name), "auto")


def infer_time_pattern(strings: pa.Array, name: str = "") -> str | None:
    """The `strptime` pattern that parses every value: "" for ISO 8601, and None if there is none."""
    column = make_column(strings, name)
    if not column.cells.count():
        return None
    if column.cells.str.contains(date_patterns.ISO_TIME).all():
        return ""
    parser = ColumnParser("auto", accepts_null_markers=False)
    parser.observe_cells(column)
    patterns = parser.get_date_patterns("")
    exact_pattern = date_patterns.find_exact_pattern(column.cells, patterns[0]) if parser.times.is_likely else None
    if exact_pattern and len(patterns) > 1:
        parser.parse_times(column)  # Raises if the date order matters.
    return exact_pattern
