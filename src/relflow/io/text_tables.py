"""The cells of CSV, TSV and xlsx files as typed tables.

Each file is split once into a spool, which moves to a temporary file when it is large. One pass over the spool
resolves the type of each column over all files, and a second pass converts it.
"""

import io
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from typing import IO

import polars as pl
import pyarrow as pa

from relflow.errors import DataError
from relflow.io.cell_parsing import Column, ColumnParser
from relflow.io.delimited import ROW_COLUMNS, CellGrid
from relflow.io.file_listing import DataFile
from relflow.io.headers import HEAD_ROWS, Row, find_header, match_names
from relflow.io.numerals import find_decimal_marks
from relflow.io.projection import AllColumns, ColumnProjection, ParseTypes, TextFormats, is_roles_column, select_columns
from relflow.io.summary_rows import PLAIN_TOTAL_LABEL, SUMMARY_LABEL, CandidateRow, find_summary_rows

SPOOL_MEMORY_BYTES = 64 << 20
# The number of rows that are searched for evidence of a file's decimal mark.
DECIMAL_SAMPLE_ROWS = 1000
MAX_SUMMARY_CANDIDATES = 100_000
# The key in `TextFormats` for the separator of the training files. No column has an empty name.
SEPARATOR_KEY = ""


def get_rows(batch: pl.DataFrame) -> list[Row]:
    """The cells in each row of a `CellGrid` batch, without padding."""
    return [cells[:cell_count] for _, cell_count, *cells in batch.rows()]


class TextTable:
    """The header and the records of one grid, with the records stored as text in `spool`."""

    def __init__(self, grid: CellGrid, expected_names: Collection[str], spool: IO[bytes]) -> None:
        self.name, self.separator, self.spool = grid.name, grid.separator, spool
        self.extents: list[tuple[int, int]] = []  # The offset and size of each stored frame.
        self.row_count = 0
        self.summary_lines: list[int] = []
        cells = pl.exclude(*ROW_COLUMNS)
        batches = (batch.filter(pl.any_horizontal(cells.is_not_null())) for batch in grid.batches)
        first_batch = next((batch for batch in batches if len(batch)), None)
        if first_batch is None:
            raise DataError(f"{self.name} is empty. It needs a header row, and a row for each record.")
        head = first_batch.head(HEAD_ROWS)
        rows = get_rows(head)
        header_index = find_header(rows, head["line"].to_list(), expected_names)
        if header_index is None:
            problem = "holds values, not column names. Add a header row, with a name for each column."
            raise self.make_row_error(head["line"][0], rows[0], problem)
        self.header_line, self.header = head["line"][header_index], rows[header_index]
        self.column_names = match_names(self.header, expected_names)
        first_batch = first_batch[header_index + 1 :]
        sample = pl.concat(first_batch.head(DECIMAL_SAMPLE_ROWS).drop(ROW_COLUMNS).get_columns())
        self.decimal_marks = find_decimal_marks(sample.filter(sample.str.contains("[0-9][.,][0-9]")))
        self.store_records(chain([first_batch], batches), grid.invalid_lines)

    def make_row_error(self, line: int, cells: Row, problem: str) -> DataError:
        text = (self.separator or ",").join(cell or "" for cell in cells)
        return DataError(f"{self.name}, line {line}: {text!r:.80} {problem}")

    def store_records(self, batches: Iterable[pl.DataFrame], invalid_lines: dict[int, str]) -> None:
        """Validate and store the rows under the header, and set `summary_lines`."""
        width = len(self.header)
        columns = list(map(str, range(width)))
        header_text = f"the header (line {self.header_line})"
        row_checks = {
            f"has more cells than {header_text}. Put quotes around values that hold {self.separator!r}.": (
                pl.any_horizontal(pl.exclude(*ROW_COLUMNS, *columns).is_not_null(), False)
            )
        }
        if sum(map(bool, self.header)) > 1:
            row_checks[f"is one cell, but {header_text} has {width}. Complete or remove the line."] = (
                pl.col("cell_count") == 1
            )
        candidates: dict[int, CandidateRow] = {}
        schema = {"line": pl.Int64, **dict.fromkeys(columns, pl.String)}
        tail = pl.DataFrame(schema=schema)
        # Only in our own text output is an apostrophe before a formula character known to be an escape.
        has_escaped_formulas = self.separator and any(map(is_roles_column, self.header))
        for batch in batches:
            for problem, is_invalid in row_checks.items():
                if len(invalid := batch.filter(is_invalid).head(1)):
                    raise self.make_row_error(invalid["line"][0], get_rows(invalid)[0], problem)
            frame = batch.match_to_schema(schema, missing_columns="insert", extra_columns="ignore")
            if width > 1:
                frame = self.remove_repeated_headers(frame)
            if has_escaped_formulas:
                frame = frame.with_columns(pl.exclude("line").str.replace(r"^'\s*([-=+@])", "${1}"))
            is_labelled = pl.coalesce(pl.exclude("line", "index")).str.contains(SUMMARY_LABEL)
            for index, line, *row in frame.with_row_index(offset=self.row_count).filter(is_labelled).rows():
                candidates[line] = CandidateRow(index, row)
            if len(candidates) > MAX_SUMMARY_CANDIDATES:  # The labels are data, so only a footer is still possible.
                candidates = dict(list(candidates.items())[-HEAD_ROWS:])
            content = frame.write_ipc(None).getvalue()
            self.extents.append((self.spool.seek(0, os.SEEK_END), self.spool.write(content)))
            self.row_count += len(frame)
            tail = pl.concat([tail, frame.tail(HEAD_ROWS)]).tail(HEAD_ROWS)

        if len(tail) > 2 and tail["0"].null_count() == 1 and tail["0"][-1] is None:  # A total with no label.
            line, *row = tail.row(-1)
            if not (unlabelled := CandidateRow(self.row_count - 1, row)).label:
                candidates[line] = unlabelled
        if candidates:
            indices = set(find_summary_rows(list(candidates.values()), self.row_count, self.read_column))
            self.summary_lines = [line for line, row in candidates.items() if row.index in indices]
        self.check_last_row(tail.remove(pl.col("line").is_in(self.summary_lines)))
        for frame in self.iter_frames(range(width)) if invalid_lines else ():
            for line, *row in frame.filter(pl.col("line").is_in(list(invalid_lines))).head(1).rows():
                raise self.make_row_error(line, row, invalid_lines[line])

    def remove_repeated_headers(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Concatenated files repeat their header, with its byte-order mark and in any letter case."""
        repeats = frame
        for index, name in enumerate(self.header):
            if name:
                pattern = f'(?i)^\ufeff?"?{pl.escape_regex(name[:1000])}"?$'
                repeats = repeats.filter(pl.col(str(index)).str.contains(pattern))
            if repeats.is_empty():
                return frame
        return frame.remove(pl.col("line").is_in(repeats["line"].to_list()))

    def check_last_row(self, tail: pl.DataFrame) -> None:
        """Raise if the last of the rows in `tail` is a note, or a total that does not match the records."""
        if len(tail) < 2:
            return
        (line, *row), above = tail.row(-1), tail.drop("line").head(-1)
        label, filled_count = next(filter(None, row)), sum(map(bool, row))
        if len(row) > 2 and filled_count == 1 and " " in (row[0] or "") and not above["0"].str.contains(" ").any():
            raise self.make_row_error(line, row, "looks like a note under the table, not a record. Remove the line.")
        has_gap = any(cell is None and not column.null_count() for cell, column in zip(row, above, strict=True))
        is_repeated = any(column.eq(label).any() for column in above)
        if has_gap and not is_repeated and re.match(rf"(?i){PLAIN_TOTAL_LABEL.pattern}(\W|$)", label):
            raise self.make_row_error(line, row, "looks like a total under the table, not a record. Remove the line.")

    def iter_frames(self, column_indices: Iterable[int]) -> Iterator[pl.DataFrame]:
        """Yield the records, as frames of `line` and the text columns at `column_indices`."""
        columns = ["line", *map(str, sorted(column_indices))]
        for offset, size in self.extents:
            self.spool.seek(offset)
            frame = pl.read_ipc(io.BytesIO(self.spool.read(size)), columns=columns)
            yield frame.remove(pl.col("line").is_in(self.summary_lines)) if self.summary_lines else frame

    def read_column(self, column_index: int) -> pl.Series:
        return pl.concat([frame[str(column_index)] for frame in self.iter_frames([column_index])])

    def locate_columns(self, selected_names: Collection[str] | None) -> dict[str, int]:
        """The index of each of `selected_names` that the header has. None selects all, and rejects unnamed values."""
        indices: dict[str, int] = {}
        for index, name in enumerate(self.column_names):
            if name is None and selected_names is None:
                frames = (frame.drop_nulls() for frame in self.iter_frames([index]))
                first_value = next((frame.row(0) for frame in frames if len(frame)), None)
                if first_value and index:
                    problem = f"is in column {index + 1}, which the header (line {self.header_line}) does not name."
                    raise self.make_row_error(first_value[0], first_value[1:], f"{problem} Name it.")
                name = "column_1" if first_value else None  # pandas and R leave their index column unnamed.
            if name is not None and (selected_names is None or name in selected_names):
                if name in indices:
                    problem = f"the header (line {self.header_line}) has two columns named {name!r}. Rename one."
                    raise DataError(f"{self.name}: {problem}", field=name)
                indices[name] = index
        return indices

    def iter_columns(self, indices: dict[str, int]) -> Iterator[tuple[int, dict[str, Column]]]:
        """Yield the row count and the columns of each batch."""
        for frame in self.iter_frames(indices.values()):
            lines = frame["line"]
            yield len(frame), {name: Column(name, frame[str(each)], self.name, lines) for name, each in indices.items()}


def read_text_tables(
    grids: Iterable[tuple[DataFile, CellGrid]],
    parse_types: ParseTypes,
    partition_names: Collection[str],
    projection: ColumnProjection,
) -> Iterator[tuple[DataFile, pa.Table]]:
    """Yield tables of one schema, each with its file. `projection` may record the formats that the cells show."""
    with tempfile.SpooledTemporaryFile(SPOOL_MEMORY_BYTES) as spool:
        tables: list[tuple[DataFile, TextTable]] = []
        spellings = dict.fromkeys(parse_types or ())
        header_names: dict[str, None] = {}
        for file, grid in grids:
            tables.append((file, table := TextTable(grid, spellings, spool)))
            if header_names and header_names.keys().isdisjoint(filter(None, table.column_names)):
                problem = f"has no column name in common with {tables[0][1].name}. Add a header row, or move the file."
                raise table.make_row_error(table.header_line, table.header, problem)
            header_names |= dict.fromkeys(filter(None, table.column_names))
            spellings |= header_names
        projection.check_file_columns(
            {table.name: [*filter(None, table.column_names), *file.partition_values] for file, table in tables}
        )

        selected_names, default_type = select_columns(parse_types, [*header_names, *partition_names]), "auto"
        if selected_names is None and parse_types and not isinstance(parse_types, AllColumns):
            # The caller did not ask for the other columns, so they stay text and their cells cause no error.
            selected_names = [
                name for name in header_names if all(each.column_names.count(name) < 2 for _, each in tables)
            ]
            selected_names, default_type = [*selected_names, *parse_types], "text"
        column_indices = [table.locate_columns(selected_names) for _, table in tables]
        parsers = {
            name: ColumnParser("text" if is_roles_column(name) else (parse_types or {}).get(name, default_type))
            for name in dict.fromkeys(chain.from_iterable(column_indices))
        }
        for (_, table), indices in zip(tables, column_indices, strict=True):
            for _, columns in table.iter_columns(indices):
                for name, column in columns.items():
                    parsers[name].observe_cells(column)
        found_formats = resolve_formats(parsers, [table for _, table in tables], projection.text_formats)
        if projection.records_text_formats:
            projection.text_formats |= found_formats

        for (file, table), indices in zip(tables, column_indices, strict=True):
            for row_count, columns in table.iter_columns(indices):
                absent = Column("", pl.repeat(None, row_count, dtype=pl.String, eager=True))
                arrays = {name: parser.parse_cells(columns.get(name, absent)) for name, parser in parsers.items()}
                # A table with no columns keeps its row count.
                yield file, pa.table(arrays) if arrays else pa.table({"": pa.nulls(row_count)}).select([])


def resolve_formats(
    parsers: dict[str, ColumnParser], tables: list[TextTable], saved_formats: TextFormats
) -> TextFormats:
    """Set the decimal mark and date order of each column whose cells do not decide them, and return all formats."""
    found_formats: TextFormats = {}
    separators = {table.separator for table in tables}
    marks = set[str]().union(*(table.decimal_marks for table in tables))
    # A semicolon file may use either mark. In other files a decimal comma is rare, and decides only its own column.
    if ";" in separators:
        source_mark = next(iter(marks)) if len(marks) == 1 else None
    else:
        source_mark = None if "," in marks else "."
    # The numeric cells of a workbook always have a decimal point. In a text file, the separator and cells must agree.
    is_conclusive = separators == {""} or (separators, marks) in (({";"}, {","}), ({","}, {"."}))
    is_like_training = separators == {saved_formats.get(SEPARATOR_KEY)}
    orders = {parser.get_date_order() for parser in parsers.values() if parser.times.is_likely} - {None}
    for name, parser in parsers.items():
        saved_format = saved_formats.get(name)
        parser.default_decimal_mark = source_mark
        if saved_format in (".", ",") and not is_conclusive:
            is_confirmed = source_mark == saved_format or marks == {saved_format} or (is_like_training and not marks)
            parser.default_decimal_mark = saved_format if is_confirmed else None
        possible_orders = orders | ({saved_format} & {"dmy", "mdy"})
        parser.default_date_order = possible_orders.pop() if len(possible_orders) == 1 else None
        if parser.resolved_type in ("number", "integer", "time"):
            text_format = parser.get_date_order() if parser.resolved_type == "time" else parser.get_decimal_mark()
            if text_format:
                found_formats |= {name: text_format, SEPARATOR_KEY: min(separators)}
    return found_formats
