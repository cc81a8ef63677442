"""Choosing the `strptime` pattern of text cells. `relflow.time_parsing` does the parsing."""

import re
from functools import cache

import numpy as np
import polars as pl

from relflow.time_parsing import DIRECTIVE_REGEXES, MISSING_TIME, parse_times

ISO_DATE_PATTERN, COMPACT_DATE_PATTERN = "%Y-%m-%d", "%Y%m%d"
UTC_OFFSET = r" ?(Z|UTC|[+-][0-9]{2}(:?[0-9]{2})?)"
ISO_TIME = rf"^[0-9]{{4}}-[0-9]{{2}}-[0-9]{{2}}([T ][0-9]{{2}}:[0-9]{{2}}(:[0-9]{{2}}(\.[0-9]+)?)?({UTC_OFFSET})?)?$"
ZONED_TIME = rf":[0-9]{{2}}(\.[0-9]+)?{UTC_OFFSET}$"

# The patterns whose day and month can be swapped, each with its date order.
DATE_ORDERS = {
    separator.join([first, second, year]): order
    for order, first, second in (("dmy", "%d", "%m"), ("mdy", "%m", "%d"))
    for separator in "/-"
    for year in ("%Y", "%y")
}
# Dotted dates put the day before the month in every locale that uses them.
DATE_PATTERNS = [ISO_DATE_PATTERN, "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y", *DATE_ORDERS]
DATE_PATTERNS += ["%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%b %d %Y"]
CLOCK_PATTERNS = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p"]
CLOCK_PATTERNS += [clock + "%z" for clock in CLOCK_PATTERNS[1:4]]

MONTH_NAMES = DIRECTIVE_REGEXES["%B"].strip("()").split("|")
LONG_MONTH_NAME = rf"(?i)\b({'|'.join(MONTH_NAMES)}|sept)\b"
TOKEN_REGEXES = {
    "%d": "(0?[1-9]|[12][0-9]|3[01])",
    "%m": "(0?[1-9]|1[0-2])",
    **dict.fromkeys(("%H", "%I"), "[0-9]{1,2}"),
    **dict.fromkeys(("%y", "%M", "%S"), "[0-9]{2}"),
    "%b": f"(?i:{'|'.join(name[:3] for name in MONTH_NAMES)})",
    "%Y": "[0-9]{4}",
    "%p": "(?i:am|pm)",
    "%f": "[0-9]+",
    "%z": UTC_OFFSET,
    ".": r"\.",
}


@cache
def build_regex(pattern: str) -> str:
    """An unanchored regular expression for the text that `pattern` describes."""
    # These dates need two digits in each part, since 1.2.10 is a version and 202411 is a month.
    for prefix, regex in (("%d.%m.%y", r"[0-3][0-9]\.[01][0-9]\.[0-9]{2}"), (COMPACT_DATE_PATTERN, "[0-9]{8}")):
        if pattern.startswith(prefix):
            return regex + build_regex(pattern.removeprefix(prefix))
    return re.sub(r"%\w|\.", lambda token: TOKEN_REGEXES[token[0]], pattern)


def normalize_time_text(cells: pl.Series) -> pl.Series:
    """Give month names three letters, and put one space before the clock."""
    text = cells.str.replace(r"([0-9])(T|,? +)([0-9]{1,2}:)", "${1} ${3}").str.replace_all("\u202f", " ", literal=True)
    if text.str.contains(LONG_MONTH_NAME).any():
        names = [*MONTH_NAMES, "sept"]
        abbreviations = [name[:3] for name in names]
        text = text.str.replace_many(names, abbreviations, ascii_case_insensitive=True, leftmost=True)
    return text


def match_date_patterns(cells: pl.Series, *, allows_compact: bool) -> dict[str, pl.Series]:
    """For each date pattern that some cell has, with or without a clock, a mask of those cells."""
    if (is_iso := cells.str.contains(ISO_TIME)).all():
        return {ISO_DATE_PATTERN: is_iso}
    text = normalize_time_text(cells)
    clock = "|".join(map(build_regex, CLOCK_PATTERNS))
    patterns = DATE_PATTERNS + [COMPACT_DATE_PATTERN] * allows_compact
    if not text.str.contains(f"^({'|'.join(map(build_regex, patterns))})( |$)").any():
        return {}
    masks = {pattern: text.str.contains(f"^{build_regex(pattern)}({clock})$") for pattern in patterns}
    return {pattern: mask for pattern, mask in masks.items() if mask.any()}


def parse_date_cells(cells: pl.Series, date_pattern: str) -> pl.Series:
    """Naive timestamps, in UTC for a cell with an offset. Null where a cell does not have `date_pattern`.

    Cells may differ in their clocks, since spreadsheets omit a midnight and zero seconds.
    """
    if date_pattern == ISO_DATE_PATTERN and cells.str.contains(ISO_TIME).all():
        microseconds = parse_times(cells.rechunk().to_arrow()).microseconds
    else:
        text = normalize_time_text(cells).str.replace(r"(:[0-9]{2}\.[0-9]{6})[0-9]+", "${1}")
        text = text.str.replace(" ?UTC$", "Z").str.replace(r"(:[0-9.]+) (Z|[+-][0-9:]+)$", "${1}${2}")
        microseconds = np.full(len(cells), MISSING_TIME)
        for clock_pattern in CLOCK_PATTERNS:
            pattern = date_pattern + clock_pattern
            mask = text.str.contains(f"^{build_regex(pattern)}$").fill_null(False)
            if mask.any():
                microseconds[mask.to_numpy()] = parse_times(text.filter(mask).to_arrow(), pattern).microseconds
    return pl.Series(microseconds).replace(MISSING_TIME, None).cast(pl.Datetime("us"))


def find_exact_pattern(cells: pl.Series, date_pattern: str) -> str | None:
    """The one `strptime` pattern that starts with `date_pattern` and parses every cell as written, if there is one."""
    text = cells.drop_nulls().rechunk().to_arrow()
    clock_patterns = [*CLOCK_PATTERNS, *(clock.replace(" ", "T", 1) for clock in CLOCK_PATTERNS[1:])]
    for date in dict.fromkeys([date_pattern, date_pattern.replace("%b", "%B")]):
        for pattern in (date + clock for clock in clock_patterns):
            if not any(parse_times(sample, pattern).is_invalid.any() for sample in (text[:1], text)):
                return pattern
    return None
