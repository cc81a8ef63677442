"""Finding the header among the first rows of a text table, and matching its names to the expected ones."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise

# The number of rows that are searched for the separator and the header.
HEAD_ROWS = 60
# A number, a date or a time.
NUMERIC_CELL = re.compile(r"[-+(]?[$€£¥₹]?\d[\d.,:/ T+-]*[Z%€)]?")
YEAR = re.compile(r"(19|20)\d\d")
DATE = re.compile(r"\d+([-/.])\d+\1\d+.*|\d{4}-\d\d")

type Row = Sequence[str | None]


def fold_name(name: str | None) -> str:
    """`name` without differences of letter case, whitespace and Unicode normalization form."""
    return " ".join(unicodedata.normalize("NFC", name or "").split()).casefold()


def count_names(row: Collection[str | None], expected_names: Collection[str]) -> int:
    return len(set(map(fold_name, row)) & set(map(fold_name, expected_names))) if expected_names else 0


def match_names(header: Row, expected_names: Collection[str]) -> list[str | None]:
    """`header` in the spelling of `expected_names`. An exact match takes precedence over a folded one."""
    exact_names = set(header)
    spellings = {fold_name(name): name for name in reversed(list(expected_names)) if name not in exact_names}
    return [cell if cell is None or cell in expected_names else spellings.get(fold_name(cell), cell) for cell in header]


def find_numeric_columns(row: Row) -> set[int]:
    return {index for index, cell in enumerate(row) if cell and NUMERIC_CELL.fullmatch(cell)}


def is_data_row(row: Row, next_row: Row) -> bool:
    """Whether `row` has numbers wherever `next_row` has, and they are not names such as years or 0, 1, 2."""
    columns = find_numeric_columns(row)
    if not columns or not columns >= {index for index in find_numeric_columns(next_row) if any(row[index : index + 1])}:
        return False
    cells = [row[index] or "" for index in sorted(columns)]
    if all(map(YEAR.fullmatch, cells)) or (len(cells) > 2 and all(map(DATE.fullmatch, cells))):
        return False
    try:
        numbers = list(map(float, cells))
    except ValueError:
        return True
    steps = {round(later - earlier, 6) for earlier, later in pairwise(numbers)}
    is_increasing = all(step > 0 for step in steps)
    is_range = cells == list(map(str, range(len(cells))))
    return not (is_range or (is_increasing and len(cells) >= (3 if len(steps) == 1 else 8)))


def find_header(rows: Sequence[Row], lines: Sequence[int], expected_names: Collection[str]) -> int | None:
    """The index of the header in the non-empty `rows`, which start at `lines`. None if the first row is data."""
    index = find_header_by_shape(rows, lines)
    name_count = count_names(rows[index], expected_names)
    # From the first numeric row on, an expected name is a value. With no such row, one name is too little evidence.
    first_data_index = next((each for each in range(index + 1, len(rows)) if find_numeric_columns(rows[each])), None)
    for candidate in range(len(rows) if first_data_index is None else first_data_index):
        count = count_names(rows[candidate], expected_names)
        if count > name_count and (count > 1 or candidate < index or first_data_index is not None):
            index, name_count = candidate, count
    has_next_row = index + 1 < len(rows)
    return None if not name_count and has_next_row and is_data_row(rows[index], rows[index + 1]) else index


def find_header_by_shape(rows: Sequence[Row], lines: Sequence[int]) -> int:
    """The index of the first row that is not a title."""
    filled = [{index for index, cell in enumerate(row) if cell} for row in rows]
    use_counts = Counter(index for columns in filled for index in columns)
    used = {index for index, count in use_counts.items() if count > max(1, len(rows) / 4)}
    # pandas and R write no name above their index column.
    full_index = next((index for index, columns in enumerate(filled) if columns >= used - {0}), 0)
    if not full_index:
        return 0
    full_row, next_row = rows[full_index], rows[min(full_index + 1, len(rows) - 1)]
    if is_data_row(full_row, next_row):
        # The header lacks a name, or the rows have too many cells.
        return max(range(full_index), key=lambda index: (not find_numeric_columns(rows[index]), len(filled[index])))
    is_above_numbers = bool(find_numeric_columns(next_row) - find_numeric_columns(full_row))
    for index in range(full_index):
        has_gap = lines[full_index] - lines[index] > full_index - index
        is_padded = len(rows[index]) >= len(full_row)
        is_short = len(filled[index]) <= max(1 + is_above_numbers, len(used) // 2)
        is_lone_cell = len(filled[index]) == 1 and len(used) > 2
        is_title = is_short and (is_padded or is_above_numbers or has_gap)
        if not (is_title or is_lone_cell or (has_gap and is_above_numbers)):
            return index
    return full_index
