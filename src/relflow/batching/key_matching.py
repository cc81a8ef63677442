"""Exact matches between visible join keys: their features, and the indices for exchanging messages."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch

from relflow.batching.batch import CausalScan, JoinIndices
from relflow.batching.feature_layout import RECENCY_FEATURES, FeatureLayout
from relflow.batching.join_layout import Join, JoinSource
from relflow.schema.address import Address

# N: items of a level. Keys are 64-bit hashes [N], and 0 where the value is not visible.
# A group is a pair of a key and an item of the scope. Group 0 holds the hidden keys, and has size 0.

# The 64-bit golden ratio, which mixes a scope item's index into a key.
SCOPE_MULTIPLIER = np.int64(0x9E3779B97F4A7C15 - 2**64)

type FieldScope = tuple[Address, Address]


class KeyMatcher:
    """Groups the equal keys of one batch."""

    def __init__(
        self,
        layout: FeatureLayout,
        keys: Mapping[Address, np.ndarray],
        get_ancestor_index: Callable[[Address, Address], np.ndarray],
    ) -> None:
        self.layout, self.keys, self.get_ancestor_index = layout, keys, get_ancestor_index
        self.group_ids: dict[FieldScope, np.ndarray] = {}
        self.group_sizes: dict[FieldScope, np.ndarray] = {}
        self.match_tables: dict[tuple[Address, Address, bool], np.ndarray] = {}
        self.recency_tables: dict[FieldScope, np.ndarray] = {}
        for (_, scope), fields in layout.key_groups.items():
            self.assign_groups(fields, scope)

    def get_scope_index(self, address: Address, scope: Address) -> np.ndarray:
        """Return the item [N] of the branch `scope` that contains each value of the field `address`."""
        return self.get_ancestor_index(self.layout.parents[address], scope)

    def assign_groups(self, fields: Iterable[Address], scope: Address) -> None:
        parts = {
            name: (self.keys[name] + self.get_scope_index(name, scope) * SCOPE_MULTIPLIER) * (self.keys[name] != 0)
            for name in fields
        }
        # Unsigned, so that the hidden keys sort first.
        scoped_keys = np.concatenate([np.zeros(1, np.int64), *parts.values()]).view(np.uint64)
        order, ids = scoped_keys.argsort(), np.zeros(len(scoped_keys), np.int64)
        sorted_keys = scoped_keys[order]
        ids[order[1:]] = (sorted_keys[1:] != sorted_keys[:-1]).cumsum()
        group_count, start = ids[order[-1]] + 1, 1
        for name, part in parts.items():
            self.group_ids[name, scope] = field_ids = ids[start : start + len(part)]
            self.group_sizes[name, scope] = sizes = np.bincount(field_ids, minlength=group_count).astype(np.float32)
            sizes[0], start = 0, start + len(part)

    def write_match_features(self, join: Join, out: np.ndarray) -> None:
        """Write whether any other value matches and, unless the join is direct, their log count and their fraction."""
        receiver, sender, scope, kind = join
        if kind == "all":
            table_key = sender, scope, receiver == sender
            if table_key not in self.match_tables:
                sizes = self.group_sizes[sender, scope]
                scope_index = np.zeros(len(sizes), np.int64)
                scope_index[self.group_ids[sender, scope]] = self.get_scope_index(sender, scope)
                totals = np.maximum(np.bincount(scope_index, sizes), 1, dtype=np.float32)[scope_index]
                self.match_tables[table_key] = self.compute_match_features(join, sizes, totals)
            self.match_tables[table_key].take(self.group_ids[receiver, scope], 1, out, mode="clip")
            return
        keys, scope_index = self.keys[receiver], self.get_scope_index(receiver, scope)
        if kind == "direct":
            out[0] = (keys == self.keys[sender][scope_index]) & (keys != 0)
        else:
            counts = rank_within_groups(self.group_ids[receiver, scope])[1] * (keys != 0)
            totals = rank_within_groups(np.where(keys != 0, scope_index, -1))[1]
            out[:] = self.compute_match_features(join, counts, totals)

    def compute_match_features(self, join: Join, counts: np.ndarray, totals: np.ndarray) -> np.ndarray:
        """Return the features [MATCH_FEATURES, ...] for `counts` matches among `totals` visible senders."""
        other_counts = np.maximum(counts - 1, 0) if join.receiver == join.sender else counts
        limit = self.layout.get_item_limit(self.layout.parents[join.sender], join.scope)
        scaled_counts = (
            other_counts if len(self.keys[join.sender]) <= limit else other_counts * np.minimum(limit / totals, 1)
        )
        return np.array([np.sign(other_counts), np.log1p(scaled_counts), counts / totals], np.float32)

    def write_recency_features(self, join: Join, timestamps: np.ndarray, ages: np.ndarray, out: np.ndarray) -> None:
        """Write the matches' minimum age, their negated maximum age and the log count of their distinct times."""
        source = join.sender, join.scope
        if source not in self.recency_tables:
            ids = self.group_ids[source] * ~np.isnan(timestamps)
            table = np.full((RECENCY_FEATURES, len(self.group_sizes[source])), np.inf, np.float32)
            np.minimum.at(table[0], ids, ages)
            np.minimum.at(table[1], ids, -ages)
            events = np.sort(ids << 32 | np.fmax(timestamps, -1e15).astype(np.int64) & 0xFFFFFFFF)
            duplicate_ids = (events[1:] == events[:-1]) * (events[1:] >> 32)
            counts = np.bincount(ids, minlength=table.shape[1]) - np.bincount(duplicate_ids, minlength=table.shape[1])
            counts[0] = 0
            limit = self.layout.get_item_limit(self.layout.parents[join.sender], join.scope)
            table[2] = np.log1p(np.minimum(counts, limit, dtype=np.float32))
            self.recency_tables[source] = np.where(counts > 0, table, np.float32(0))
        self.recency_tables[source].take(self.group_ids[join.receiver, join.scope], 1, out, mode="clip")

    def compute_join_indices(self) -> JoinIndices:
        levels = self.layout.levels.values()
        # The first row of each source in the table of means: all groups, then the items of each causal source.
        first_rows: dict[JoinSource, int] = {}
        sizes, row_count = [], 0
        for level in levels:
            for source in level.join_sources:
                sizes.append(self.group_sizes[source[:2]])
                first_rows[source], row_count = row_count, row_count + len(sizes[-1])
        group_indices, scans, scan_rows, message_count = [], [], {}, 0
        for level in levels:
            if sources := level.join_sources:
                group_indices.append(
                    interleave_columns([self.group_ids[each[:2]] + first_rows[each] for each in sources])
                )
                for column, source in enumerate(sources):
                    if source.kind == "causal":
                        ids = self.group_ids[source[:2]]
                        items = np.arange(len(ids))
                        scans.append(plan_causal_scan(ids, message_count + items * len(sources) + column))
                        scan_rows[source], row_count = row_count + items, row_count + len(ids)
                message_count += len(group_indices[-1])
        gather_index = {}
        for level in levels:
            if rows := [
                scan_rows[join.source]
                if join.kind == "causal"
                else self.group_ids[join.receiver, join.scope] + first_rows[join.source]
                for join in level.received_joins
            ]:
                gather_index[level.address] = torch.from_numpy(interleave_columns(rows))
        # An empty group's sum is zero, but the hidden keys' is not.
        all_sizes = np.concatenate(sizes)[:, None]
        mean_weights = torch.from_numpy((all_sizes > 0) / np.maximum(all_sizes, 1))
        return JoinIndices(torch.from_numpy(np.concatenate(group_indices)), mean_weights, scans, gather_index)


def interleave_columns(columns: list[np.ndarray]) -> np.ndarray:
    return columns[0] if len(columns) == 1 else np.array(columns).T.ravel()


def rank_within_groups(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a stable order by id, and each value's 1-based rank among the values with its id."""
    order, ranks = ids.argsort(kind="stable"), np.empty(len(ids), np.int64)
    ranks[order] = np.arange(1, len(ids) + 1) - ids[order].searchsorted(ids[order])
    return order, ranks


def plan_causal_scan(ids: np.ndarray, message_index: np.ndarray) -> CausalScan:
    """Plan a segmented scan. Unlike differences of one cumulative sum, it is exact across groups in float32."""
    (order, ranks), item_count = rank_within_groups(ids), len(ids)
    previous = np.full(item_count + 1, item_count)
    previous[order[1:]] = order[:-1]
    previous[:-1][(ranks == 1) | (ids == 0)] = item_count
    predecessors = []
    while (previous != item_count).any():
        predecessors.append(torch.from_numpy(previous[:-1]))
        previous = previous[previous]
    mean_weights = ((ids != 0) / ranks).astype(np.float32)[:, None]
    return CausalScan(torch.from_numpy(message_index), predecessors, torch.from_numpy(mean_weights))
