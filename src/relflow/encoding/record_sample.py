"""A uniform random sample of encoded records, of bounded size, from any number of chunks."""

import numpy as np

from relflow.encoding.records import EncodedRecords

MAX_SAMPLE_RECORDS, MAX_SAMPLE_ITEMS = 2_000, 100_000
# This many records are kept even if they hold more than `MAX_SAMPLE_ITEMS` items.
MIN_SAMPLE_RECORDS = 16


class RecordSample:
    """Gives each record a random priority and keeps the lowest, so any prefix of `get_records` is a uniform sample."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.parts: list[EncodedRecords] = []
        self.priorities, self.item_counts = np.empty(0), np.empty(0, np.int64)
        # The lowest priority that has been rejected.
        self.priority_limit = 1.0

    def add(self, records: EncodedRecords) -> None:
        priorities = self.rng.random(len(records))
        rows = np.flatnonzero(priorities < self.priority_limit)
        rows = rows[priorities[rows].argsort()[: MAX_SAMPLE_RECORDS + 1]]
        if len(rows) or not self.parts:
            self.parts.append(records.take(rows))
            self.priorities = np.concatenate([self.priorities, priorities[rows]])
            self.item_counts = np.concatenate([self.item_counts, self.parts[-1].count_items()])
        if len(self.priorities) > 2 * MAX_SAMPLE_RECORDS or self.item_counts.sum() > 2 * MAX_SAMPLE_ITEMS:
            self.get_records()

    def merge_sample(self, other: RecordSample) -> None:
        """Add a sample of other records."""
        if other.parts:
            self.priority_limit = min(self.priority_limit, other.priority_limit)
            records = EncodedRecords.concat(self.parts + other.parts)
            priorities = np.concatenate([self.priorities, other.priorities])
            rows = np.flatnonzero(priorities <= self.priority_limit)
            self.parts, self.priorities = [records.take(rows)], priorities[rows]
            self.item_counts = self.parts[0].count_items()

    def get_records(self) -> EncodedRecords:
        """Return the sample in random order. `add` must have been called."""
        order = self.priorities.argsort()
        fitting_count = self.item_counts[order].cumsum().searchsorted(MAX_SAMPLE_ITEMS)
        kept, rejected = np.split(order, [np.clip(fitting_count, MIN_SAMPLE_RECORDS, MAX_SAMPLE_RECORDS)])
        self.priority_limit = self.priorities[rejected].min(initial=self.priority_limit)
        self.parts = [EncodedRecords.concat(self.parts).take(kept)]
        self.priorities, self.item_counts = self.priorities[kept], self.item_counts[kept]
        return self.parts[0]
