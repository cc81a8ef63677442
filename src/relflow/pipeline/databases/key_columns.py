"""Columns that may be keys, and how far the values of one are contained in another."""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np
import polars as pl

from relflow.pipeline.databases.names import (
    ID_WORDS,
    KEY_WORDS,
    Words,
    ends_with,
    get_column_words,
    is_abbreviation,
    make_vocabulary,
    remove_key_words,
)
from relflow.pipeline.databases.sources import Constraints
from relflow.tables.keys import normalize_keys

SAMPLE_ROWS = 20_000
SAMPLE_VALUES = 1_000
MAX_KEY_BYTES = 100
# The log-likelihood ratio above which integers do not lie in a sparse key by chance.
MIN_LOG_LIKELIHOOD_RATIO = 20
MEASURE_WORDS = make_vocabulary(
    "count n num number total sum avg mean min max day since per amount quantity qty has is"
)


class KeyRank(IntEnum):
    """How strongly a column's name suggests that it identifies its table's rows."""

    UNNAMED = 1
    KEY_SUFFIX = 2
    OWN_NAME = 3
    DECLARED = 4


@dataclass(eq=False)
class KeyColumn:
    """A column whose type allows it to be a key. Its statistics are computed on demand."""

    table: str
    entity: Words
    words: Words
    values: pl.Series
    is_first: bool
    is_declared: bool

    @property
    def name(self) -> str:
        return self.values.name

    @property
    def is_integer(self) -> bool:
        return self.values.dtype.is_numeric()

    @cached_property
    def stem(self) -> Words:
        return remove_key_words(self.words)

    @cached_property
    def has_key_word(self) -> bool:
        return bool(ID_WORDS.intersection(self.words)) or (bool(self.words) and self.words[-1] in KEY_WORDS)

    @cached_property
    def is_measure(self) -> bool:
        """Whether the name is that of a quantity, such as `num_users` or `days_since_order`."""
        return not self.has_key_word and bool(MEASURE_WORDS.intersection(self.words))

    @cached_property
    def rank(self) -> KeyRank:
        if self.is_declared:
            return KeyRank.DECLARED
        stem, entity = "".join(self.stem), "".join(self.entity)
        is_own = ends_with(self.entity, self.stem) or ends_with(self.stem, self.entity) or is_abbreviation(stem, entity)
        if self.has_key_word:
            return KeyRank.OWN_NAME if is_own or not stem else KeyRank.KEY_SUFFIX
        return KeyRank.OWN_NAME if stem == entity and self.is_first else KeyRank.UNNAMED

    @cached_property
    def names_own_table(self) -> bool:
        """Whether the name contains its table's whole name, as `order_item_id` in `order_items` does."""
        return ends_with(self.stem, self.entity) and self.has_key_word

    @cached_property
    def row_sample(self) -> pl.Series:
        values = self.values.drop_nulls() if self.values.null_count() > len(self.values) // 2 else self.values
        return values.gather_every(len(values) // SAMPLE_ROWS + 1).drop_nulls()

    @cached_property
    def sample(self) -> pl.Series:
        """Distinct values, evenly spaced in sorted order and including the largest."""
        distinct = self.row_sample.unique().sort(descending=True)
        return distinct.gather_every(len(distinct) // SAMPLE_VALUES + 1)

    @cached_property
    def is_unique(self) -> bool:
        parts = (self.values.head(SAMPLE_VALUES), self.row_sample, self.values)
        return not self.values.has_nulls() and all(part.n_unique() == len(part) for part in parts)

    @cached_property
    def sorted_integers(self) -> np.ndarray:
        return np.sort(self.values.to_numpy()).astype(np.int64)

    @cached_property
    def sorted_hashes(self) -> np.ndarray:
        return np.sort(hash_keys(self.values))

    @cached_property
    def sample_hashes(self) -> np.ndarray:
        return hash_keys(self.sample)


def hash_keys(values: pl.Series) -> np.ndarray:
    """Hash values by their text, so that integer and text keys can be compared."""
    return (values if values.dtype == pl.Binary else normalize_keys(values.cast(pl.String))).hash().to_numpy()


def convert_to_key(values: pl.Series) -> pl.Series | None:
    """Return a column as integers, short text or bytes, or None if it cannot be a key."""
    values = values.ext.storage() if isinstance(values.dtype, pl.Extension) else values
    if values.dtype.is_float():
        if not (values.head(SAMPLE_VALUES).fill_nan(None) % 1 == 0).all():
            return None
        values = values.fill_nan(None)
        return values.cast(pl.Int64, strict=False) if ((values % 1 == 0) & (values.abs() <= 2**53)).all() else None
    if values.dtype == pl.String:
        return None if (values.head(SAMPLE_VALUES).str.len_bytes() > MAX_KEY_BYTES).any() else values
    if values.dtype == pl.Null:
        return values.cast(pl.Int64)
    return values if values.dtype.is_integer() or values.dtype == pl.Binary else None


def list_key_columns(table: str, entity: Words, frame: pl.DataFrame, constraints: Constraints) -> list[KeyColumn]:
    words, columns = get_column_words(frame.columns), []
    for index, values in enumerate(frame):
        is_declared = constraints.primary_key == (values.name,)
        keys = convert_to_key(values)
        if keys is not None or is_declared or values.name in constraints.foreign_keys:
            keys = values.cast(pl.String) if keys is None else keys
            columns.append(KeyColumn(table, entity, words[values.name], keys, index == 0, is_declared))
    return columns


def find_contained(values: np.ndarray, sorted_keys: np.ndarray) -> np.ndarray:
    if not len(sorted_keys):
        return np.zeros(len(values), bool)
    return np.asarray(sorted_keys[np.searchsorted(sorted_keys, values).clip(max=len(sorted_keys) - 1)] == values)


@dataclass
class Containment:
    """How a sample of a column's distinct values lies in a key."""

    value_count: int
    share: float
    # The share of the key's values up to the column's largest. Small codes and counts reach only the first few.
    reach: float = 1.0
    is_significant: bool = True


def measure_containment(child: KeyColumn, parent: KeyColumn) -> Containment:
    if not (child.is_integer and parent.is_integer):
        found = find_contained(child.sample_hashes, parent.sorted_hashes)
        is_blank = (child.sample == "").to_numpy() if child.sample.dtype == pl.String else np.zeros(len(found), bool)
        found = found[found | ~is_blank]
        # Short numerals and single letters occur in unrelated columns.
        matched = child.sample.head(20)
        is_short = matched.dtype != pl.Binary and matched.cast(pl.String).str.contains(r"^(\d{0,5}|.)$").all()
        share = float(found.mean()) if len(found) else 0.0
        return Containment(len(found), share, is_significant=found.sum() > 1 and not is_short)
    values, keys = child.sample.to_numpy().astype(np.int64), parent.sorted_integers
    found = find_contained(values, keys)
    is_placeholder = ~found & ((values == 0) | (values == -1))
    values, found = values[~is_placeholder], found[~is_placeholder]
    if not found.any():
        return Containment(len(values), 0.0, 0.0, False)
    # Under the null hypothesis, a value is a key as often as the integers next to it are.
    neighbor_count = sum(int(find_contained(values + step, keys).sum()) for step in (-2, -1, 1, 2))
    density, share = (neighbor_count + 1) / (4 * len(values) + 2), float(found.mean())
    ratio = len(values) * share * math.log(share / density)
    ratio += len(values) * (1 - share) * math.log(max(1 - share, 1e-9) / (1 - density))
    reach = float(np.searchsorted(keys, values[found].max(), "right")) / len(keys)
    return Containment(len(values), share, reach, share > density and ratio > MIN_LOG_LIKELIHOOD_RATIO)


def is_alias(column: KeyColumn, key: KeyColumn) -> bool:
    """Return whether a column mostly repeats the key of its own row, as an identifier in another system may."""
    is_equal = hash_keys(column.values.head(SAMPLE_ROWS)) == hash_keys(key.values.head(SAMPLE_ROWS))
    return bool(is_equal.sum() > column.values.head(SAMPLE_ROWS).count() / 2)
