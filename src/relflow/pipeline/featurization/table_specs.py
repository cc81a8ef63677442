"""What a fit learns about each table: how its columns are encoded, and how its rows are dated."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import polars as pl

from relflow.pipeline.featurization.paths import Link
from relflow.tables.keys import find_key_rows, normalize_keys

MAX_LABELS = 250
# A string column with more labels than `MAX_LABELS`, of which this share is distinct, is free text or an id.
FREE_TEXT_DISTINCT_SHARE = 0.5

type Encoding = Literal["number", "category", "timestamp", "length", "declared"]


@dataclass(frozen=True)
class ColumnSpec:
    """`labels` are a category's most frequent values, as text. A `declared` column goes to the network as it is."""

    encoding: Encoding
    family: str
    labels: tuple[str, ...] = ()
    # For a number with many values: its upper quartile, as text. The share above it is robust to outliers.
    threshold: str = ""


@dataclass
class TableSpec:
    """A row with no time dates from its first child in `dated_by`. `excluded` gives why a column is left out."""

    columns: dict[str, ColumnSpec] = field(default_factory=dict)
    dated_by: list[Link] = field(default_factory=list)
    excluded: dict[str, str] = field(default_factory=dict)


def get_type_family(dtype: pl.DataType) -> str:
    """Name the group of types among which a column may vary between training and prediction."""
    if dtype.is_numeric():
        return "numbers"
    if isinstance(dtype, pl.Datetime | pl.Date):
        return "timestamps"
    names = {pl.String: "text", pl.Boolean: "Booleans", pl.Duration: "durations", pl.List: "lists", pl.Array: "lists"}
    return names.get(dtype.base_type(), str(dtype.base_type()))


def format_labels(values: pl.Series) -> pl.Series:
    """Return categorical values as text that is the same for 1 and 1.0, and in every Unicode form."""
    if values.dtype == pl.Binary:
        return values.bin.encode("hex")
    if values.dtype.is_float() or values.dtype.is_decimal():
        return values.cast(pl.Float64).fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    return values.cast(pl.String).str.normalize("NFC")


def find_label_indices(values: pl.Series, labels: tuple[str, ...]) -> np.ndarray:
    """Return each value's index in `labels`, or -1. Case and padding are ignored unless that merges two labels."""
    text, known = format_labels(values), pl.Series(labels, dtype=pl.String)
    folded_text, folded_known = (normalize_keys(part).str.strip_chars().str.to_lowercase() for part in (text, known))
    is_foldable = folded_known.n_unique() == len(known)
    return find_key_rows(folded_text, folded_known) if is_foldable else find_key_rows(text, known)


def infer_column_spec(values: pl.Series, declared_type: str | None) -> ColumnSpec | None:
    """Choose the encoding of a column from its training `values`. Return None if it holds nothing usable."""
    family = get_type_family(values.dtype)
    if declared_type not in (None, "number", "quantile", "boolean", "category", "enum", "cluster", "hash", "time"):
        return ColumnSpec("declared", family)
    if values.null_count() == len(values):
        return None
    if family == "timestamps":
        return ColumnSpec("timestamp", family)
    is_category = declared_type in ("category", "enum", "cluster", "hash")
    if is_category or (family == "text" and declared_type not in ("number", "quantile")):
        counts = values.drop_nulls().rename("label").value_counts()
        if is_category or len(counts) <= max(MAX_LABELS, FREE_TEXT_DISTINCT_SHARE * values.count()):
            frequent = counts.sort("count", "label", descending=[True, False])["label"].head(MAX_LABELS)
            labels = format_labels(frequent).drop_nulls().unique(maintain_order=True)
            return ColumnSpec("category", family, tuple(labels))
        return ColumnSpec("length", family)
    if family == "lists":
        return ColumnSpec("length", family)
    if family == "numbers":
        numbers = values.cast(pl.Float64)
        quartile = numbers.filter(numbers.is_finite()).quantile(0.75, "lower")
        return ColumnSpec("number", family, threshold="" if quartile is None else f"{quartile:.4g}")
    return ColumnSpec("number", family) if family in ("Booleans", "durations", "Time", "text") else None
