"""Counting how often training presents each label, with no work in a step beyond counting record visits."""

import numpy as np

from relflow.datatypes.capabilities import CountingType
from relflow.encoding.records import EncodedRecords, take_values
from relflow.encoding.spill import RecordStore
from relflow.schema.masks import ValueState
from relflow.serialization.model_state import ModelState
from relflow.training.distributed import DistributedContext


class LabelCounter:
    def __init__(self, store: RecordStore, model_state: ModelState) -> None:
        self.store, self.model_state = store, model_state
        self.visit_counts = np.zeros(store.record_count, np.int32)
        self.leaves = [leaf for leaf in model_state.schema.active_leaves.values() if isinstance(leaf, CountingType)]

    def add_visits(self, record_indices: np.ndarray) -> None:
        self.visit_counts[record_indices] += 1

    def flush_counts(self, context: DistributedContext) -> None:
        """Add the labels of every process's visits to the field statistics, and reset the visits."""
        gains = [np.zeros_like(counts) for counts in self.copy_counts()]
        offsets = self.store.block_offsets
        for block in range(len(offsets) - 1) if self.leaves else ():
            visits = self.visit_counts[offsets[block] : offsets[block + 1]]
            if visits.any():
                records = self.store.load_blocks([block])
                for visit_count in np.unique(visits[visits > 0]).tolist():
                    rows = np.flatnonzero(visits == visit_count)
                    counts = self.count_labels(records if len(rows) == len(visits) else records.take(rows))
                    gains = [gain + visit_count * count for gain, count in zip(gains, counts, strict=True)]
        self.visit_counts[:] = 0
        columns = zip(self.copy_counts(), *context.all_gather_object(gains), strict=True)
        self.set_counts([np.sum(column, 0) for column in columns])

    def count_labels(self, records: EncodedRecords) -> list[np.ndarray]:
        """Return each leaf's label counts in `records`. The statistics end unchanged."""
        saved_counts = self.copy_counts()
        self.set_counts([np.zeros_like(counts) for counts in saved_counts])
        for leaf in self.leaves:
            column = records.levels[leaf.address.parent].columns.get(leaf.address)
            if column is not None and column.raw is not None:
                rows = slice(None) if column.states is None else np.flatnonzero(column.states == ValueState.valued)
                leaf.update_counts(take_values(column.raw, rows), self.model_state.field_stats[leaf.address].state)
        counts = self.copy_counts()
        self.set_counts(saved_counts)
        return counts

    def copy_counts(self) -> list[np.ndarray]:
        return [leaf.get_counts(self.model_state.field_stats[leaf.address].state).copy() for leaf in self.leaves]

    def set_counts(self, counts: list[np.ndarray]) -> None:
        for leaf, values in zip(self.leaves, counts, strict=True):
            leaf.set_counts(values, self.model_state.field_stats[leaf.address].state)
