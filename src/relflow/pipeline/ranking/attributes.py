"""Item attributes as partitions of the catalogue into groups.

I: items.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from relflow.pipeline.featurization.table_specs import format_labels
from relflow.pipeline.ranking.interactions import Catalogue

MAX_ATTRIBUTES, BIN_COUNT = 8, 8


@dataclass(frozen=True)
class ItemAttribute:
    """Groups items by their value of a column or, with `edges`, by the bin that contains it."""

    column: str
    edges: tuple[float, ...] = ()

    def compute_groups(self, catalogue: Catalogue) -> np.ndarray:
        """Return each item's group [I], or -1. Groups are numbered in order of first appearance."""
        if self.edges:
            numbers = catalogue.store.get_values(catalogue.table, self.column)[catalogue.rows]
            values = pl.Series(np.where(np.isnan(numbers), np.nan, np.searchsorted(self.edges, numbers))).fill_nan(None)
        else:
            values = format_labels(catalogue.store.get_column(catalogue.table, self.column).gather(catalogue.rows))
        first_index = pl.col("index").min().over("value").rank("dense").cast(pl.Int32) - 1
        groups = pl.when(pl.col("value").is_not_null()).then(first_index).otherwise(-1)
        return values.to_frame("value").with_row_index().select(groups).to_series().to_numpy()


def choose_attributes(catalogue: Catalogue, before: int) -> list[ItemAttribute]:
    """Choose the columns that split the items that exist `before` a time into groups of several."""
    store, table = catalogue.store, catalogue.table
    item_count = int(catalogue.start_times.searchsorted(before))
    specs = store.specs[table].columns
    attributes = [ItemAttribute(link.columns[0]) for link in store.graph.parent_links[table]]
    attributes += [ItemAttribute(name) for name, spec in specs.items() if spec.encoding == "category"]
    for name in (name for name, spec in specs.items() if spec.encoding == "number"):
        values = store.get_values(table, name)[catalogue.rows[:item_count]]
        if len(values := values[~np.isnan(values)]):
            edges = np.unique(np.quantile(values, np.arange(1, BIN_COUNT) / BIN_COUNT, method="lower"))
            attributes.append(ItemAttribute(name, tuple(edges.tolist())))
    return [
        attribute
        for attribute in attributes
        # A group must be known as soon as its item is.
        if store.get_known_times(table, attribute.column) is None
        and 0 < attribute.compute_groups(catalogue)[:item_count].max(initial=0) < item_count / 2
    ][:MAX_ATTRIBUTES]
