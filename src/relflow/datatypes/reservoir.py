"""A uniform sample of bounded size from a stream of arrays."""

import numpy as np


class Reservoir:
    """Keeps the `capacity` rows with the smallest random priorities. The sample does not depend on chunk sizes."""

    def __init__(self, capacity: int = 32_768, seed: int = 0) -> None:
        self.capacity = capacity
        self.rows = np.empty(0)
        self._priorities = np.empty(0)
        self._rng = np.random.default_rng(seed)

    def add_rows(self, rows: np.ndarray) -> None:
        self.add_candidates(rows, self._rng.random(len(rows)))

    def merge_sample(self, other: Reservoir) -> None:
        if len(other.rows):
            self.add_candidates(other.rows, other._priorities)

    def add_candidates(self, rows: np.ndarray, priorities: np.ndarray) -> None:
        if len(self.rows) == self.capacity:
            is_candidate = priorities < self._priorities.max()
            rows, priorities = rows[is_candidate], priorities[is_candidate]
        if len(self.rows):
            rows, priorities = np.concatenate([self.rows, rows]), np.concatenate([self._priorities, priorities])
        if len(rows) > self.capacity:
            kept = np.sort(np.argpartition(priorities, self.capacity)[: self.capacity])
            rows, priorities = rows[kept], priorities[kept]
        self.rows, self._priorities = rows, priorities

    def add_finite_values(self, values: np.ndarray) -> None:
        self.add_rows(values[np.isfinite(values)])

    def pop_rows(self) -> np.ndarray:
        """Return the sample, and start a new one."""
        rows, self.rows, self._priorities = self.rows, np.empty(0), np.empty(0)
        return rows
