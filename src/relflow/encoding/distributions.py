"""Histograms of the training inputs, which are saved with a model so that drift can be detected.

N: values. B: bins.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple, TypedDict, cast

import numpy as np

from relflow.datatypes.capabilities import BinaryType, ClassifierType, ScalarType, TemporalType
from relflow.datatypes.stats import FieldStats, StatsByAddress
from relflow.encoding import time_features
from relflow.encoding.record_sample import RecordSample
from relflow.encoding.records import EncodedColumn, EncodedRecords
from relflow.schema.address import ROOT, Address
from relflow.schema.masks import ValueState
from relflow.schema.nodes import Leaf
from relflow.schema.tree import Schema

type Quantity = Literal["number", "label", "age", "length"]

# The outer two levels bound the training range.
QUANTILE_LEVELS = (0.005, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.995)
MAX_LABEL_BINS = 12
# `predict` warns about a field with at least this many values, of which this share is outside the training range.
MIN_RANGE_VALUES, MAX_OUTSIDE_SHARE = 16, 0.9
RANGE_WARNING = "Values lie outside the training range"


class Distribution(TypedDict):
    """One node's histogram, as the JSON data of `FieldStats.distribution`."""

    quantity: Quantity
    # The sorted bin edges or, for labels, the sorted ids that have their own bins.
    points: list[float]
    # The values in each bin [B], and last the nulls.
    counts: list[int]
    record_count: int
    # The training range, over all fits.
    low: float
    high: float


class NodeValues(NamedTuple):
    quantity: Quantity
    values: np.ndarray  # [N]: finite numbers, label ids, ages in seconds or list lengths
    null_count: int


def get_distribution(stats: FieldStats) -> Distribution | None:
    return cast("Distribution | None", stats.distribution)


def get_present_values(column: EncodedColumn) -> np.ndarray:
    """Return the values [N] that are not null, for a type that encodes each value as one number."""
    if not isinstance(column.raw, np.ndarray) or column.raw.ndim != 1:
        return np.empty(0)
    return column.raw if column.states is None else column.raw[column.states == ValueState.valued]


def get_input_leaves(schema: Schema, records: EncodedRecords) -> dict[Address, Leaf]:
    return {
        address: leaf
        for address, leaf in schema.active_leaves.items()
        if address in records.levels[address.parent].columns and not schema.is_hidden(address)
    }


def compute_input_times(
    schema: Schema, records: EncodedRecords
) -> tuple[dict[Address, np.ndarray], dict[Address, np.ndarray]]:
    """Return the times of each temporal input and, if there is one, each branch's reference times."""
    timestamps = {
        address: time_features.get_timestamps(records, leaf)
        for address, leaf in get_input_leaves(schema, records).items()
        if isinstance(leaf, TemporalType)
    }
    parents = {address: level.parent for address, level in records.levels.items()}
    return timestamps, time_features.compute_reference_times(schema, timestamps, parents) if timestamps else {}


def iter_node_values(schema: Schema, records: EncodedRecords) -> Iterator[tuple[Address, NodeValues]]:
    """Yield the lengths of each list, and the values of each input that is a number, a label or a time."""
    leaves, (timestamps, reference_times) = get_input_leaves(schema, records), compute_input_times(schema, records)
    for address in schema.nodes:
        if address in records.levels and address != ROOT:
            yield address, NodeValues("length", records.levels[address].counts, 0)
        if address not in leaves or address == schema.cutoff:
            continue
        column = records.levels[address.parent].columns[address]
        quantity: Quantity
        if address in timestamps:
            quantity, values = "age", reference_times[address.parent] - timestamps[address]
        elif isinstance(leaves[address], ClassifierType | BinaryType):
            quantity, values = "label", get_present_values(column).astype(np.int64)
        elif isinstance(leaves[address], ScalarType):
            quantity, values = "number", get_present_values(column)
        else:
            continue
        values = values[np.isfinite(values)]
        padded_count = 0 if column.states is None else int(np.count_nonzero(column.states == ValueState.padded))
        yield address, NodeValues(quantity, values, len(records.levels[address.parent]) - padded_count - len(values))


def count_bins(node: NodeValues, points: list[float]) -> np.ndarray:
    """Return the number of values in each bin [B], and last of nulls."""
    if node.quantity == "label":
        # After the labels of `points` come all other known labels, and then unseen labels.
        own_bins = np.searchsorted(points, node.values)
        bins = np.where(np.isin(node.values, points), own_bins, len(points) + (node.values < 0))
    else:
        # The first bin holds the values below the first edge, and the second those equal to it.
        bins = np.searchsorted(points, node.values) + (node.values >= (points[0] if points else np.inf))
    return np.append(np.bincount(bins, minlength=len(points) + 2), node.null_count)


def choose_points(node: NodeValues) -> list[float]:
    if node.quantity == "label":
        label_ids, counts = np.unique(node.values[node.values >= 0], return_counts=True)
        return sorted(label_ids[(-counts).argsort(kind="stable")[:MAX_LABEL_BINS]].tolist())
    quantiles = np.quantile(node.values, QUANTILE_LEVELS, method="inverted_cdf") if len(node.values) else ()
    return sorted({float(quantile) for quantile in quantiles})


def update_distributions(schema: Schema, field_stats: StatsByAddress, sample: RecordSample) -> None:
    """Replace each input's histogram by that of a sample of the training records."""
    records = sample.get_records()
    for address, node in iter_node_values(schema, records):
        points, previous = choose_points(node), get_distribution(field_stats[address])
        bounds = [*points, *([previous["low"], previous["high"]] if previous and previous["points"] else [])]
        distribution = Distribution(
            quantity=node.quantity,
            points=points,
            counts=count_bins(node, points).tolist(),
            record_count=len(records),
            low=min(bounds, default=0),
            high=max(bounds, default=0),
        )
        field_stats[address].distribution = dict(distribution)


class RangeCheck:
    """Counts the numbers outside their training range over the chunks of one prediction."""

    def __init__(self, field_stats: StatsByAddress) -> None:
        self.field_stats = field_stats
        self.counts: dict[Address, tuple[int, int]] = {}

    def add(self, records: EncodedRecords) -> None:
        # A single record is no evidence, and its latency matters most.
        for level in records.levels.values() if len(records) > 1 else ():
            for address, column in level.columns.items():
                saved = get_distribution(self.field_stats[address])
                if saved and saved["quantity"] == "number" and sum(saved["counts"][:-1]) >= MIN_RANGE_VALUES:
                    values, (outside_count, total) = get_present_values(column), self.counts.get(address, (0, 0))
                    outside_count += int(np.count_nonzero((values < saved["low"]) | (values > saved["high"])))
                    self.counts[address] = outside_count, total + len(values)

    def format_warning(self) -> str:
        """Return a message about the fields that lie almost wholly outside their range, or "" if none does."""
        findings = [
            f"{outside_count / total:.0%} of {address.dotted} (trained on {saved['low']:.6g} to {saved['high']:.6g})"
            for address, (outside_count, total) in self.counts.items()
            if total >= MIN_RANGE_VALUES
            and outside_count >= MAX_OUTSIDE_SHARE * total
            and (saved := get_distribution(self.field_stats[address]))
        ]
        if not findings:
            return ""
        return f"{RANGE_WARNING}: {', '.join(findings)}. Check their units, and see detect_drift."
