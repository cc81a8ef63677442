"""The declarations of every table of a database, from its constraints and data."""

import json
from collections.abc import Mapping
from pathlib import Path

import polars as pl

from relflow.errors import DataError
from relflow.io.readers import ParseType
from relflow.pipeline.databases.columns import parse_text_times, read_frame
from relflow.pipeline.databases.key_inference import infer_keys
from relflow.pipeline.databases.names import ID_WORDS, KEY_WORDS, Words, get_column_words, make_vocabulary, split_words
from relflow.pipeline.databases.sources import list_tables
from relflow.pipeline.databases.table import Table
from relflow.pipeline.databases.time_inference import STEP_WORDS, infer_times

MAX_METADATA_BYTES = 1 << 20
CODE_WORDS = ID_WORDS | make_vocabulary(
    "code type kind class category status state group segment region channel zip zipcode postcode upc ean sku mcc"
)


def is_integer_code(values: pl.Series, words: Words) -> bool:
    """Return whether an integer column labels its rows: its name says so, and its values repeat."""
    if not values.dtype.is_integer() or not words or STEP_WORDS.intersection(words):
        return False
    is_named = words[-1] in CODE_WORDS or words[0] in ID_WORDS or words[-2:] in (("code", "prefix"), ("zip", "prefix"))
    return is_named and values.n_unique() < 0.9 * values.count()


def is_metadata_file(source: object) -> bool:
    """Return whether a source is a JSON file that holds one object, such as an export's manifest."""
    if not isinstance(source, Path) or source.suffix.lower() != ".json" or source.stat().st_size > MAX_METADATA_BYTES:
        return False
    try:
        return source.is_file() and isinstance(json.loads(source.read_bytes()), dict)
    except ValueError, RecursionError:
        return False


def read_undeclared_table(name: str, source: object) -> pl.DataFrame:
    """Read a table, allowing text among the numbers of a text file's key columns."""
    parse_types: dict[str, ParseType] = {}
    while True:
        try:
            frame = read_frame(source, parse_types)
            return frame.with_columns(parse_text_times(values) for values in frame)
        except DataError as error:
            column = error.field or ""
            if column in parse_types or not KEY_WORDS.intersection(split_words(column)[-1:]):
                error.args = (f"Table {name!r}: {error}",)
                raise
            parse_types[column] = "label"


def infer_tables(source: object) -> dict[str, Table]:
    """Read every table of a source, and declare its keys, times and integer codes."""
    sources, constraints = list_tables(source)
    if declared := [name for name, table in sources.items() if isinstance(table, Table)]:
        raise DataError(f"Table {declared[0]!r} is declared already. Pass the dict to rf.Database, not to infer.")
    if not isinstance(source, Mapping):
        sources = {name: table for name, table in sources.items() if not is_metadata_file(table)} or sources
    frames = {name: read_undeclared_table(name, table) for name, table in sources.items()}
    keys = infer_keys(frames, constraints)
    times = infer_times(frames, keys)
    tables = {}
    for name, frame in frames.items():
        types = dict.fromkeys(times[name].numeric_times, "time")
        reasons = {f"types.{column}": "numbers that are named like a time and are valid times" for column in types}
        for column, words in get_column_words(frame.columns).items():
            is_declared = column in (keys[name].primary_key, *keys[name].foreign_keys, *types)
            if not is_declared and is_integer_code(frame[column], words):
                types[column], reasons[f"types.{column}"] = "category", "repeated integers that are named like a code"
        table = tables[name] = Table(
            sources[name],
            primary_key=keys[name].primary_key,
            time=times[name].time,
            foreign_keys=keys[name].foreign_keys,
            future=times[name].future,
            types=types,
        )
        table.reasons = keys[name].reasons | times[name].reasons | reasons
        table.source_frame = frame
    return tables
