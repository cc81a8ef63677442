"""JSON and JSON Lines files to dicts."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from relflow.errors import DataError, LimitError

MAX_DEPTH = 100
NON_WHITESPACE = re.compile(r"\S")
DECODER = json.JSONDecoder()


def iter_json_records(stream: TextIO, file_name: str) -> Iterator[dict[str, object]]:
    """Yield the objects in a sequence of JSON objects or arrays of objects. JSON Lines are read one at a time."""
    is_json_lines = False
    for line_number, line in enumerate(stream, 1):
        if line.isspace():
            continue
        if not is_json_lines:
            try:
                records = list(decode_records(line, file_name, line_number))
            except DataError:  # The first value spans several lines.
                yield from decode_records(line + stream.read(), file_name, line_number)
                return
            is_json_lines = True
            yield from records
        else:
            yield from decode_records(line, file_name, line_number)


def decode_records(text: str, file_name: str, first_line: int) -> Iterator[dict[str, object]]:
    """Yield the records in `text`, which starts at line `first_line` of its file."""

    def get_location(position: int) -> str:
        return f"{file_name}, line {first_line + text.count('\n', 0, position)}"

    end = 0
    while match := NON_WHITESPACE.search(text, end):
        start = match.start()
        try:
            value, end = DECODER.raw_decode(text, start)
            if text.count("{", start, end) + text.count("[", start, end) > MAX_DEPTH and exceeds_max_depth(value):
                raise RecursionError
        except RecursionError:
            raise LimitError(f"{get_location(start)}: nested more than {MAX_DEPTH} levels deep. Flatten it.") from None
        except json.JSONDecodeError as error:
            location = get_location(min(error.pos, len(text.rstrip())))
            raise DataError(f"{location}: not valid JSON ({error.msg} at column {error.colno}). Correct it.") from error
        except ValueError as error:
            raise DataError(f"{get_location(start)}: a number is too long ({error}). Write it as a string.") from error
        for item_number, item in enumerate(value if isinstance(value, list) else [value], 1):
            if not isinstance(item, dict):
                location = get_location(start) + (f", item {item_number}" if isinstance(value, list) else "")
                raise DataError(f'{location}: {item!r:.60} is not a record. Write each as an object: {{"name": 1}}.')
            yield item


def exceeds_max_depth(value: object) -> bool:
    """Whether `value` nests deeper than `MAX_DEPTH`. The parser's own limit varies with the Python version."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, (dict, list))]
        if not level:
            return False
    return True
