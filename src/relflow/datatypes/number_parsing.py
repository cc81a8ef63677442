"""Numbers held as formatted strings."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from relflow.datatypes.base import BadValue

# The number 1234.5 in a column's format, with any prefix or suffix: "1,234.5", "$1,234.5" or "1.234,5 €".
NUMBER_PATTERN = r"^([^0-9]*)1(,234\.|\.234,)5([^0-9]*)$"
BLANK_OR_NAN = r"(?i)^[\s\p{Z}]*(nan)?[\s\p{Z}]*$"


def parse_number_strings(strings: pa.Array, pattern: str) -> pa.Array:
    """Parse `strings` formatted like `pattern`. Affixes and thousands separators are optional. NaN is null."""
    _, prefix, middle, suffix, _ = re.split(NUMBER_PATTERN, pattern)
    thousands, decimal_mark = middle[0], middle[-1]
    text = strings
    for affix in filter(None, (prefix.strip(), suffix.strip())):
        text = pc.replace_substring(text, affix, "", max_replacements=1)
    text = pc.if_else(pc.match_substring_regex(strings, BLANK_OR_NAN), None, pc.utf8_trim_whitespace(text))
    integer = rf"([0-9]+|[1-9][0-9]{{0,2}}([{thousands}][0-9]{{3}})+)"
    numeral = rf"^[+-]?({integer}([{decimal_mark}][0-9]*)?|[{decimal_mark}][0-9]+)([eE][+-]?[0-9]+)?$"
    if (index := pc.index(pc.match_substring_regex(text, numeral), False).as_py()) >= 0:
        raise BadValue(index, f"a string must be a number formatted like pattern={pattern!r}")
    return pc.replace_substring(pc.replace_substring(text, thousands, ""), decimal_mark, ".").cast(pa.float64())
