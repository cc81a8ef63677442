"""The datatype that suits one column's values and name."""

import re
from collections.abc import Iterable
from importlib.util import find_spec

import numpy as np
import polars as pl
import pyarrow as pa

from relflow.datatypes.base import BadValue
from relflow.datatypes.number_parsing import parse_number_strings
from relflow.datatypes.timestamps import find_unix_units
from relflow.errors import DataError
from relflow.io.cell_parsing import infer_text_column, infer_time_pattern
from relflow.io.python_to_arrow import make_data_error
from relflow.schema_inference.columns import Column
from relflow.schema_inference.string_formats import (
    find_boolean_labels,
    find_number_pattern,
    find_tag_separator,
    is_digit_code,
)
from relflow.time_parsing import has_time_name, infer_numeric_dates

SUPPORTED_TYPES = (
    pa.types.is_boolean,
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_date,
    pa.types.is_duration,
    pa.types.is_timestamp,
    pa.types.is_string,
    pa.types.is_large_string,
    pa.types.is_null,
)
# A whole-number target is a class if its name has a word of the first set and none of the second.
CLASS_WORDS = frozenset({"class", "code", "id", "label", "type"})
QUANTITY_WORDS = frozenset({"count", "n", "num", "sum", "total"})
# The names that an unnamed pandas index gets in Parquet, in CSV and from `reset_index`.
INDEX_NAME = re.compile(r"__index_level_\d+__|Unnamed: \d+|column_1|level_0|index")
UNNAMED_COLUMNS = ("Unnamed: 0", "column_1")
MAX_VECTOR_LENGTH = 65_536
# With fewer lists than this, equal lengths may be a coincidence.
MIN_VECTOR_COUNT = 5


def propose_list_type(column: Column, element: Column) -> None:
    """Replace a branch of scalars by a Vector, or by a Set for a target, where one fits."""
    lengths = column.list_lengths
    if element.error or lengths is None or not len(element.values):
        return
    if pa.types.is_floating(element.values.type):
        length = int(lengths[0])
        is_constant = len(lengths) >= MIN_VECTOR_COUNT and (lengths == length).all()
        if is_constant and 2 <= length <= MAX_VECTOR_LENGTH and not element.values.null_count:
            column.propose_type("vector", f"lists of exactly {length:,} floats", n_dim=length)
    elif column.is_target:
        column.propose_type("set", f"lists of {element.series.drop_nulls().n_unique():,} distinct labels")


def propose_scalar_type(column: Column, has_join: bool) -> None:
    """Propose a type for a column of scalars, or raise a DataError that names a value that no type can read.

    `has_join` says that a column of another list has the same name.
    """
    if column.error:
        return propose_mixed_type(column, column.error)
    if not any(is_type(column.values.type) for is_type in SUPPORTED_TYPES):
        return column.exclude_from_schema(f"no datatype reads {column.values.type}")
    present = column.series.drop_nulls()
    if present.is_empty():
        column.exclude_from_schema("always null")
    elif present.dtype == pl.Boolean:
        column.propose_type("boolean", "true or false")
    elif present.dtype == pl.Duration:
        column.propose_type("number", "durations, in seconds")
    elif present.dtype.is_temporal():
        column.propose_type("time", "dates or times")
    elif present.dtype.is_numeric():
        propose_numeric_type(column, present, has_join)
    else:
        propose_string_type(column, present, has_join)


def propose_mixed_type(column: Column, error: DataError) -> None:
    """Propose a Number for a mix of numbers and numerals. Raise `error` for any other mix of types."""
    if not len(column.values) or column.has_id_name:
        raise error
    pattern, _ = parse_numerals(column)
    column.propose_type("number", "numbers, some as strings", pattern=pattern)


def is_pandas_index(column: Column, index_names: set[str]) -> bool:
    """Whether a root column is an unnamed pandas index, or a named one that only numbers the rows."""
    # These names need no distinct values: the index of concatenated frames repeats.
    if column.name.startswith("__index_level_") or (
        column.name in UNNAMED_COLUMNS and pa.types.is_integer(column.values.type)
    ):
        return True
    has_index_name = column.name in index_names or INDEX_NAME.fullmatch(column.name)
    return bool(has_index_name) and pa.types.is_integer(column.values.type) and column.series.is_unique().all()


def propose_numeric_type(column: Column, numbers: pl.Series, has_join: bool) -> None:
    floats = numbers.cast(pl.Float64)
    is_integral, distinct_count = (floats % 1 == 0).all(), numbers.n_unique()
    if column.is_target and floats.is_in([0.0, 1.0]).all():
        column.propose_type("boolean", "0 or 1", labels=(0, 1))
    elif is_unix_time(column):
        column.propose_type("time", "Unix times, by name and range")
    elif is_integral and (column.has_id_name or (column.is_target and is_class_target(column, distinct_count))):
        propose_label_type(column, numbers, has_join)
    elif is_integral and not column.is_target and is_row_counter(numbers):
        column.is_identifier = True
        column.exclude_from_schema("a row id: it counts the rows")
    else:
        column.propose_type("number", f"numbers from {floats.sort()[0]:.6g} to {floats.sort()[-1]:.6g}")


def is_unix_time(column: Column) -> bool:
    """Whether a numeric column is named like a time, and every value is a plausible Unix time in one unit."""
    if not (has_time_name(column.member_path[-1]) and column.series.dtype.is_numeric()):
        return False
    units = find_unix_units(column.series.drop_nulls().cast(pl.Float64).to_numpy(), default=0)
    return bool(units[0] and (units == units[0]).all())


def propose_numeric_times(columns: Iterable[Column]) -> None:
    """Propose a Time for each numeric column among `columns`, which are known to hold Unix times or integer steps."""
    for column in columns:
        if not (column.is_final or column.error or column.type_name) and column.series.dtype.is_numeric():
            column.propose_type("time", "Unix times or integer steps")


def propose_numeric_dates(columns: Iterable[Column]) -> None:
    """Propose a Time for each column among `columns` that holds dates as YYYYMMDD or as Excel serials."""
    for column in columns:
        is_candidate = not (column.is_final or column.error) and column.series.dtype.is_numeric()
        if is_candidate and (dates := infer_numeric_dates(column.values, column.member_path[-1])):
            column.propose_type("time", "dates as numbers, by name and range", pattern=dates[0])


def is_class_target(column: Column, distinct_count: int) -> bool:
    words = set(column.name_words)
    return distinct_count <= 2 or bool(words & CLASS_WORDS and not words & QUANTITY_WORDS)


def is_row_counter(integers: pl.Series) -> bool:
    return integers.n_unique() == len(integers) >= 20 and bool(integers.sort().diff().median() == 1)


def propose_string_type(column: Column, strings: pl.Series, has_join: bool) -> None:
    if labels := find_boolean_labels(strings):
        return column.propose_type("boolean", " or ".join(labels), labels=labels)
    # Ids such as "1207" and "A12" are labels, although they look like numbers with a typo.
    if column.has_id_name and not strings.str.contains(r"^[0-9]{4}-[0-9]{2}-[0-9]{2}($|[T ])").all():
        return propose_label_type(column, strings, has_join)
    parsed_type = infer_text_column(column.values, column.dotted_path).type
    if pa.types.is_temporal(parsed_type):
        column.propose_type("time", "dates or times, as strings", **find_time_options(column))
    elif (pa.types.is_floating(parsed_type) or pa.types.is_integer(parsed_type)) and not is_digit_code(strings):
        propose_numeral_type(column, has_join)
    elif separator := find_tag_separator(strings):
        column.propose_type("set", f"tags separated by {separator!r}", separator=separator)
    elif column.is_target or not is_free_text(column, strings):
        propose_label_type(column, strings, has_join)
    elif find_spec("transformers"):
        column.propose_type("text", "free text")
    else:
        column.exclude_from_schema('free text, which needs the "text" extra')


def propose_numeral_type(column: Column, has_join: bool) -> None:
    """Propose a type for strings that hold numbers, by the rules for numbers."""
    pattern, numbers = parse_numerals(column)
    propose_numeric_type(column, numbers, has_join)
    if column.type_name == "number":
        column.propose_type("number", f"{column.reason}, as strings", pattern=pattern)
    elif column.type_name == "boolean":
        propose_label_type(column, column.series.drop_nulls(), has_join)


def parse_numerals(column: Column) -> tuple[str, pl.Series]:
    """Return the `Number.pattern` of a column of strings, and its non-null numbers."""
    pattern = find_number_pattern(column.series.drop_nulls())
    try:
        return pattern, pl.Series(parse_number_strings(column.values, pattern)).drop_nulls()
    except BadValue as error:
        location = int(column.record_index[error.index]), column.dotted_path
        raise make_data_error(lambda _: location, 0, column.values[error.index].as_py(), error.reason) from None


def find_time_options(column: Column) -> dict[str, object]:
    """Return the options with which a Time parses a column of strings."""
    if (pattern := infer_time_pattern(column.values, column.dotted_path)) is None:
        raise DataError(f"{column.dotted_path!r} holds times in several formats. Convert it to timestamps.")
    return {"pattern": pattern} if pattern else {}


def is_free_text(column: Column, strings: pl.Series) -> bool:
    """Whether most strings are long, and they repeat too rarely to be labels."""
    is_long = (strings.str.count_matches(r"\S+") >= 6) | (strings.str.len_chars() > 80)
    if 2 * is_long.sum() < len(strings):
        return False
    # The fraction of values that occur once is the Good-Turing estimate of the rate of unseen values.
    unseen_rate = strings.is_unique().sum() / len(strings)
    return unseen_rate > 0.1 or is_sparse_vocabulary(column, strings.n_unique(), count_records_per_label(column))


def count_records_per_label(column: Column) -> pl.Series:
    """For each distinct pair of a label and a record, return the number of records that have the label."""
    pairs = pl.DataFrame({"label": column.series, "record": column.record_index}).drop_nulls().unique()
    return pairs.select(pl.len().over("label")).to_series()


def is_sparse_vocabulary(column: Column, label_count: int, record_counts: pl.Series) -> bool:
    """Whether there are many labels with so few records each that their embeddings would memorize the records."""
    median_count = float(np.median(record_counts.to_numpy()))
    return (label_count > 10 and median_count < 50) if column.has_id_name else (label_count > 100 and median_count < 20)


def propose_label_type(column: Column, labels: pl.Series, has_join: bool) -> None:
    """Propose a Category. Ids become a Hash if they can match another value of their record, or else are left out."""
    label_count, record_counts = labels.n_unique(), count_records_per_label(column)
    is_unique = label_count >= 10 and label_count > 0.95 * len(labels)
    if column.is_target or not (is_unique or is_sparse_vocabulary(column, label_count, record_counts)):
        return column.propose_type("category", f"{label_count:,} label{'s' * (label_count > 1)}")
    column.is_identifier = True
    if has_join or len(record_counts) < len(labels):
        column.propose_type("hash", f"{label_count:,} ids with few records each, used only for matches within a record")
    elif is_unique:
        column.exclude_from_schema("a row id: nearly every value is different")
    else:
        median_count = int(np.median(record_counts.to_numpy()))
        column.exclude_from_schema(f"{label_count:,} ids with about {median_count} records each, too few to learn from")


def enable_case_folding(joined_columns: list[Column]) -> None:
    """Make string inputs ignore case and padding, unless that merges labels. Fields of one name must agree on it."""
    is_string_input = (
        column.type_name == "category" and column.is_input and not column.is_final and column.series.dtype == pl.String
        for column in joined_columns
    )
    if not all(is_string_input):
        return
    labels = pl.concat(column.series.drop_nulls().unique() for column in joined_columns).unique()
    folded = labels.str.strip_chars().str.to_lowercase()
    if folded.n_unique() == len(labels) and (folded != folded.str.to_uppercase()).any():
        for column in joined_columns:
            column.options |= {"strip": True, "cased": False}
