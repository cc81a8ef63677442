"""Inputs that reveal a target, and ids that would be shared between training and validation records."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import polars as pl

from relflow.datatypes.base import BadValue
from relflow.datatypes.number_parsing import parse_number_strings
from relflow.schema_inference.columns import Column

ORDERED_TYPES = ("number", "quantile", "time")
COMPARABLE_TYPES = (*ORDERED_TYPES, "boolean", "category", "enum", "hash", "text")
# With fewer labeled rows than this, a perfect match may be a coincidence.
MIN_ROW_COUNT = 30
# A group column needs enough groups, none of them dominant, for a split of about the requested size.
MIN_GROUP_COUNT = 10
MAX_GROUP_FRACTION = 0.2


def exclude_target_copies(inputs: Sequence[Column], targets: Sequence[Column]) -> list[str]:
    """Leave out each one-to-one copy of a target, and note each input that predicts one almost perfectly.

    Returns:
        A warning for each such input.
    """
    messages = []
    for target in targets:
        for column in inputs:
            if not (column.is_input and is_comparable(column, target)) or column.is_final:
                continue
            rows = pl.DataFrame({"input": read_values(column), "target": read_values(target)}).drop_nulls("target")
            if len(rows) < MIN_ROW_COUNT or rows["target"].n_unique() < 2:
                continue
            is_ordered = column.type_name in ORDERED_TYPES and target.type_name in ORDERED_TYPES
            # A regression on a single feature, such as y = 2 * x, has nothing else to learn from.
            is_sole_feature = is_ordered and len(inputs) == 1 and not rows["input"].equals(rows["target"])
            # Such as a cancellation date, which is present exactly where the label is true.
            null_flags = rows.with_columns(pl.col("input").is_null())
            is_presence_copy = len(inputs) > 1 and is_one_to_one(null_flags, is_ordered=False)
            if is_presence_copy or (is_one_to_one(rows, is_ordered) and not is_sole_feature):
                column.exclude_from_schema(f"a one-to-one copy of the target {target.dotted_path!r}")
                messages.append(
                    f"Left out {column.dotted_path!r}: it is {column.reason}. To keep it, name it in types=."
                )
            elif is_near_perfect_predictor(rows, target.type_name in ORDERED_TYPES):
                finding = f"alone predicts {target.dotted_path!r} almost perfectly"
                column.reason += f"; it {finding}, so it may be a leak"
                messages.append(f"{column.dotted_path!r} {finding}. If that is a leak, name it in ignore=.")
    return messages


def read_values(column: Column) -> pl.Series:
    """Return a column's values, with numerals parsed so that they sort as numbers."""
    if column.type_name == "number" and column.series.dtype == pl.String and (pattern := column.options.get("pattern")):
        with suppress(BadValue):  # The fit reports it, with its row.
            return pl.Series(parse_number_strings(column.values, str(pattern)))
    return column.series


def is_comparable(column: Column, target: Column) -> bool:
    """Whether two columns hold scalars of the same rows."""
    return column.list_path == target.list_path and all(
        each.type_name in COMPARABLE_TYPES and not each.error for each in (column, target)
    )


def is_one_to_one(rows: pl.DataFrame, is_ordered: bool) -> bool:
    """Whether the `input` and `target` columns determine each other. A null input counts as a value."""
    pair_count = rows.n_unique()
    if not pair_count == rows["input"].n_unique() == rows["target"].n_unique():
        return False
    if pair_count <= len(rows) / 2:
        return True
    # Any two columns of distinct values pair up, so those must be equal, or in the same or the reverse order.
    if not is_ordered:
        return rows["input"].equals(rows["target"])
    ordered = rows.sort("input")["target"]
    return ordered.is_sorted() or ordered.is_sorted(descending=True)


def is_near_perfect_predictor(rows: pl.DataFrame, is_target_ordered: bool) -> bool:
    """Whether rows that are adjacent in the order of `input` nearly always agree on `target`."""
    ordered = rows.sample(fraction=1, shuffle=True, seed=0).sort("input", maintain_order=True)
    ranks = ordered["target"].rank().to_numpy()
    # Each disagreement between neighbors is compared with its expectation under independence.
    if is_target_ordered:
        return bool(np.square(np.diff(ranks)).mean() < 0.02 * 2 * ranks.var())
    frequencies = np.unique(ranks, return_counts=True)[1] / len(ranks)
    return bool((np.diff(ranks) != 0).mean() < 0.1 * (1 - np.square(frequencies).sum()))


def find_group_column(roots: Sequence[Column]) -> str | None:
    """Return the top-level id column whose values repeat across records, unless they are learned as a Category."""
    best_name, best_score = None, (False, 0)
    for column in roots:
        is_id = column.is_identifier or (column.has_id_name and column.type_name is None)
        if not is_id or column.is_target or column.error or len(column.member_path) > 1 or not len(column.values):
            continue
        sizes = column.series.alias("id").value_counts(name="size")["size"].to_numpy()
        row_count = len(column.values)
        if MIN_GROUP_COUNT <= len(sizes) < row_count and sizes.max() <= MAX_GROUP_FRACTION * row_count:
            # Prefer an id that commonly repeats to a row id with a few duplicates, then the finer grouping.
            score = (len(sizes) <= 0.9 * row_count, len(sizes))
            if score > best_score:
                best_name, best_score = column.name, score
    return best_name
