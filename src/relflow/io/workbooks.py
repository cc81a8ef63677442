"""Splitting the worksheets of an xlsx file into rows of text cells."""

import io
import posixpath
import re
import warnings
import zipfile
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from xml.etree import ElementTree

import fastexcel
import polars as pl
from xlsxwriter.utility import xl_cell_to_rowcol

from relflow.errors import DataError, suggest_name
from relflow.io.cell_parsing import trim_cells
from relflow.io.delimited import CellGrid
from relflow.io.headers import HEAD_ROWS, count_names, find_header, fold_name
from relflow.io.numerals import find_decimal_marks

MERGED_RANGE = re.compile(rb"""mergeCell\s+ref=["']([A-Z]+[0-9]+):([A-Z]+[0-9]+)["']""")
# A formula with no stored result. A result that is empty text has the type "str".
UNCALCULATED_FORMULA = re.compile(
    rb"""<c r="([A-Z]+[0-9]+)"(?![^>]*t="str")[^>]*><f[^>]*(?:/>|>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>"""
)
# fastexcel gives a duration or a time of day the text of a date soon after 1899-12-31.
EARLY_DATE = r"^(1899|19[0-4][0-9])-[0-9]{2}-[0-9]{2} [0-9]{2}:"


@dataclass
class Worksheet:
    name: str
    # One text column for each worksheet column from `first_column` on, and one row for each worksheet row.
    cells: pl.DataFrame
    first_column: int
    # The folded names in the header.
    column_names: frozenset[str]


def split_workbook(
    content: bytes, file_name: str, sheet_name: str | None, expected_names: Collection[str]
) -> list[CellGrid]:
    """The worksheet `sheet_name`, or else every visible worksheet that holds the workbook's main table."""
    try:
        workbook = fastexcel.read_excel(content)
        if sheet_name is not None and sheet_name not in workbook.sheet_names:
            suggestion = suggest_name(sheet_name, workbook.sheet_names)
            raise DataError(f"{file_name} has no sheet {sheet_name!r}. It has {workbook.sheet_names}.{suggestion}")
        sheets = []
        for name in workbook.sheet_names if sheet_name is None else [sheet_name]:
            loaded = workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
            if loaded.width and (loaded.visible == "visible" or sheet_name is not None):
                cells = loaded.to_polars()
                first_column = loaded.selected_columns[0].absolute_index
                sheets.append(Worksheet(name, cells, first_column, read_column_names(cells, expected_names)))
        if not sheets:
            raise DataError(f"{file_name} is empty. It needs a header row, and a row for each record.")
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return [
                split_worksheet(workbook, sheet, read_sheet_xml(archive, sheet.name), file_name)
                for sheet in select_worksheets(sheets, file_name, expected_names)
            ]
    except (fastexcel.FastExcelError, zipfile.BadZipFile, zlib.error, KeyError, ElementTree.ParseError) as error:
        raise DataError(f"{file_name} is damaged, or is not an xlsx workbook. Save it again.") from error


def read_column_names(cells: pl.DataFrame, expected_names: Collection[str]) -> frozenset[str]:
    head = cells.with_row_index("line").filter(pl.any_horizontal(pl.exclude("line").is_not_null())).head(HEAD_ROWS)
    rows = head.drop("line").rows()
    index = find_header(rows, head["line"].to_list(), expected_names) if rows else None
    return frozenset() if index is None else frozenset(map(fold_name, filter(None, rows[index])))


def select_worksheets(sheets: list[Worksheet], file_name: str, expected_names: Collection[str]) -> list[Worksheet]:
    """The sheets with the columns of the main one, which has the most expected names, and then the most cells."""
    name_counts = {sheet.name: count_names(sheet.column_names, expected_names) for sheet in sheets}
    main = max(sheets, key=lambda sheet: (name_counts[sheet.name], sheet.cells.height * sheet.cells.width))
    selected, skipped_names = [], []
    for sheet in sheets:
        shared_count = len(sheet.column_names & main.column_names)
        if sheet.column_names == main.column_names:
            selected.append(sheet)
        elif 2 * shared_count > max(len(main.column_names), len(sheet.column_names)):
            raise DataError(
                f"{file_name}: the sheets {main.name!r} and {sheet.name!r} have the same columns except for "
                f"{sorted(sheet.column_names ^ main.column_names)}. Give both the same columns to read both, "
                f"or choose one with rf.source(path, sheet={main.name!r}) or --sheet."
            )
        elif name_counts[sheet.name] == name_counts[main.name]:
            skipped_names.append(sheet.name)
    if skipped_names:
        message = f"{file_name}: read the sheet {main.name!r}, and not {skipped_names}, whose columns differ."
        warnings.warn(f"{message} Choose a sheet with rf.source(path, sheet=...) or --sheet.", stacklevel=2)
    return selected


def read_sheet_xml(archive: zipfile.ZipFile, sheet_name: str) -> bytes:
    """The XML of a worksheet, for its merged ranges and formulas, which fastexcel does not report."""
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind("{*}sheets/{*}sheet")
    attributes = {sheet.get("name"): sheet.attrib for sheet in sheets}[sheet_name]
    relationship_id = next((value for key, value in attributes.items() if key.endswith("}id")), None)
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = {each.get("Id"): each.attrib["Target"] for each in relationships}[relationship_id]
    return archive.read(posixpath.normpath(posixpath.join("/xl", target)).lstrip("/"))


def split_worksheet(workbook: fastexcel.ExcelReader, sheet: Worksheet, xml: bytes, file_name: str) -> CellGrid:
    floats = workbook.load_sheet(sheet.name, header_row=None, skip_rows=0, dtypes="float").to_polars()
    columns = [
        format_dates(workbook, sheet.name, format_numbers(text, exact))
        for text, exact in zip(sheet.cells, floats, strict=True)
    ]
    invalid_lines = {
        xl_cell_to_rowcol(cell)[0] + 1: f"has an uncalculated formula in {cell}. Save the workbook in a spreadsheet."
        for cell in map(bytes.decode, UNCALCULATED_FORMULA.findall(xml))
    }
    # A range that is merged downwards repeats its value. One that is merged sideways has no single reading.
    source_rows: dict[int, list[int]] = {}
    for first_cell, last_cell in (map(bytes.decode, cells) for cells in MERGED_RANGE.findall(xml)):
        (top, left), (bottom, right) = xl_cell_to_rowcol(first_cell), xl_cell_to_rowcol(last_cell)
        index, bottom = left - sheet.first_column, min(bottom, sheet.cells.height - 1)
        if not (0 <= index < len(columns) and top <= bottom) or columns[index][top] is None:
            continue
        if right > left:
            invalid_lines[top + 1] = f"has merged cells across columns ({first_cell}:{last_cell}). Unmerge them."
        elif bottom > top:
            if index not in source_rows:
                source_rows[index] = list(range(sheet.cells.height))
            source_rows[index][top : bottom + 1] = [top] * (bottom + 1 - top)
    for index, rows in source_rows.items():
        columns[index] = columns[index].gather(rows)
    cells = pl.DataFrame({str(index): column for index, column in enumerate(columns)})
    lines = pl.int_range(1, len(cells) + 1).alias("line")
    batch = cells.select(lines, pl.lit(len(columns)).alias("cell_count"), trim_cells(pl.all()))
    return CellGrid(f"{file_name}, sheet {sheet.name!r}", iter([batch]), invalid_lines=invalid_lines)


def format_numbers(text: pl.Series, exact: pl.Series) -> pl.Series:
    """Restore the digits that fastexcel's text drops after nine decimals."""
    is_rounded = (text.cast(pl.Float64, strict=False) != exact) & exact.is_finite()
    text = exact.cast(pl.String).zip_with(is_rounded.fill_null(False), text).alias(text.name)
    if text.str.contains(",", literal=True).any() and "," in find_decimal_marks(text):
        # Beside text with a decimal comma, the numeric cell 1.234 must not be parsed as 1234.
        return text.str.replace(r"^(-?[0-9]{1,3}\.[0-9]{3})$", "${1}0")
    return text


def format_dates(workbook: fastexcel.ExcelReader, sheet_name: str, text: pl.Series) -> pl.Series:
    """Give durations in seconds, times of day without a date, and dates without a midnight."""
    is_early = text.str.contains(EARLY_DATE).fill_null(False)
    if is_early.any():
        # fastexcel infers the type duration only for a selection in which every cell is one.
        cell = workbook.load_sheet(
            sheet_name,
            header_row=None,
            skip_rows=is_early.arg_true()[0],
            n_rows=1,
            use_columns=lambda column: column.name == text.name,
        ).to_polars()
        if cell[text.name].dtype == pl.Duration:
            durations = workbook.load_sheet(sheet_name, header_row=None, skip_rows=0, dtypes="duration").to_polars()
            seconds = durations[text.name].dt.total_seconds(fractional=True).cast(pl.String).str.strip_suffix(".0")
            return seconds.fill_null(text)
        text = text.str.replace(r"^1899-12-31 ([0-9]{2}:)", "${1}")
    if text.str.contains(r"^\d{4}-\d\d-\d\d .*[1-9]").any():
        return text
    return text.str.replace(r"^(\d{4}-\d\d-\d\d) 00:00:00$", "$1")
