"""Numbers as people write them: decimal commas, digit grouping, currency symbols and percentages."""

import polars as pl

DECIMAL_MARKS = (".", ",")
CURRENCY_SYMBOL = "[$€£¥₹]"
GROUP_SEPARATORS = " '\u2019\u00a0\u202f\u2009"


def normalize_numerals(cells: pl.Series, decimal_mark: str) -> pl.Series:
    """Each cell as text that casts to a float. Null where the cell is not a number with this `decimal_mark`."""
    is_plain = cells.cast(pl.Float64, strict=False).null_count() == cells.null_count()
    if is_plain and (decimal_mark == "." or not cells.str.contains(".", literal=True).any()):
        return cells
    group = "[" + GROUP_SEPARATORS + ("," if decimal_mark == "." else ".") + "]"
    # The last alternative is the Indian grouping, 12,34,567.
    integer_part = f"[0-9]+|[1-9][0-9]{{0,2}}({group}[0-9]{{3}})+|[1-9][0-9]?({group}[0-9]{{2}})+{group}[0-9]{{3}}"
    if decimal_mark == ",":
        integer_part = integer_part.rpartition("|")[0]
    mantissa = f"({integer_part})([{decimal_mark}][0-9]*)?|[{decimal_mark}][0-9]+"
    text = cells
    if not is_plain:
        text = (
            cells.str.replace(rf"^{CURRENCY_SYMBOL}\s*-$|^-\s*{CURRENCY_SYMBOL}$", "0")  # Zero in accounting formats.
            .str.replace(rf"\s?{CURRENCY_SYMBOL}\s*", "")
            .str.replace("\u2212", "-", literal=True)
            .str.replace(r"^\((.+)\)$|^(.+)-$", "-${1}${2}")
            .str.replace(r"\s?%$", "e-2")
        )
    is_number = text.str.contains(f"^[+-]?(({mantissa})([eE][+-]?[0-9]+)?|(?i-u:inf|infinity|nan))$")
    plain = text.str.replace_all(group, "").str.replace(",", ".", literal=True)
    return plain.set(~is_number.fill_null(False), None)


def find_decimal_marks(cells: pl.Series) -> set[str]:
    """The decimal marks without which some cell is not a number."""
    if cells.is_empty():
        return set()
    with_point, with_comma = (normalize_numerals(cells, mark).is_not_null() for mark in DECIMAL_MARKS)
    evidence = {".": with_point & ~with_comma, ",": with_comma & ~with_point}
    return {mark for mark, needs_mark in evidence.items() if needs_mark.any()}
