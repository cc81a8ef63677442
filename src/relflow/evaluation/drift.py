"""Drift: how far the inputs of new records are from the histograms that a fit saved.

B: bins.
"""

import numpy as np
import pyarrow as pa

from relflow.encoding.distributions import count_bins, get_distribution, iter_node_values
from relflow.encoding.records import EncodedRecords
from relflow.errors import DataError
from relflow.inference.predict import iter_chunks
from relflow.schema.address import Address
from relflow.schema.masks import Stage
from relflow.serialization.model_state import ModelState

MIN_DRIFT_SCORE = 0.15
DRIFT_SCHEMA = pa.schema({"field": pa.string(), "score": pa.float64(), "drifted": pa.bool_(), "quantity": pa.string()})


def compare_histograms(
    expected: np.ndarray, actual: np.ndarray, expected_records: int, actual_records: int
) -> tuple[float, bool]:
    """Return the total variation distance of two histograms [B], and whether it is large and beyond sampling noise."""
    if not expected.sum() or not actual.sum():
        return 0.0, False
    distance = float(np.abs(expected / expected.sum() - actual / actual.sum()).sum() / 2)
    # The items of one record are not independent, so a sample's size is at most its number of records.
    inverse_size = 1 / min(expected.sum(), expected_records) + 1 / min(actual.sum(), actual_records)
    # The distance is at most half the square root of the chi-squared statistic over the size. The Wilson-Hilferty
    # formula gives that statistic's 99.9th percentile.
    degrees = max(int(np.count_nonzero(expected)) - 1, 1)
    chi_squared = degrees * (1 - 2 / (9 * degrees) + 3.09 * (2 / (9 * degrees)) ** 0.5) ** 3
    return distance, bool(distance > max(MIN_DRIFT_SCORE, (chi_squared * inverse_size) ** 0.5 / 2))


class DriftAccumulator:
    """Histograms of all the records added so far, in constant memory."""

    def __init__(self, model_state: ModelState) -> None:
        self.schema, self.record_count = model_state.schema, 0
        self.distributions = {
            address: saved for address, stats in model_state.field_stats.items() if (saved := get_distribution(stats))
        }
        self.counts: dict[Address, np.ndarray] = {}

    def add(self, records: EncodedRecords) -> None:
        self.record_count += len(records)
        for address, node in iter_node_values(self.schema, records):
            if (saved := self.distributions.get(address)) and saved["quantity"] == node.quantity:
                self.counts[address] = self.counts.get(address, 0) + count_bins(node, saved["points"])

    def to_table(self) -> pa.Table:
        """Return `field`, `score`, `drifted` and `quantity`, by descending score."""
        rows = []
        for address, actual in self.counts.items():
            saved = self.distributions[address]
            expected, sizes = np.array(saved["counts"]), (saved["record_count"], self.record_count)
            expected_nulls, actual_nulls = (np.array([counts[:-1].sum(), counts[-1]]) for counts in (expected, actual))
            scores, flags = zip(
                compare_histograms(expected[:-1], actual[:-1], *sizes),
                compare_histograms(expected_nulls, actual_nulls, *sizes),
                strict=True,
            )
            rows.append(
                {"field": address.dotted, "score": max(scores), "drifted": any(flags), "quantity": saved["quantity"]}
            )
        return pa.Table.from_pylist(rows, DRIFT_SCHEMA).sort_by([("score", "descending")])


def detect_drift(model_state: ModelState, data: object, preprocess: object) -> pa.Table:
    accumulator = DriftAccumulator(model_state)
    if not accumulator.distributions:
        raise RuntimeError(
            "This model has no saved input distributions to compare with. Either it comes from a format 1 file "
            "(release 1.0.0), and fitting it again saves them, or none of its inputs is a number, label, time or list."
        )
    for chunk in iter_chunks(model_state, data, Stage.predict, preprocess):
        accumulator.add(chunk.records)
    if not accumulator.record_count:
        raise DataError("detect_drift needs at least one record, and data is empty.")
    return accumulator.to_table()
