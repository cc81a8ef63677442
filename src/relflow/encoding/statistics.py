"""One pass over training data: encoding it, and collecting the statistics from which the network is built."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from relflow.encoding.distributions import update_distributions
from relflow.encoding.encode import encode_batch
from relflow.encoding.flatten import FlattenedBatch
from relflow.encoding.list_rules import MIN_ORDERED_PAIRS, ListRulesLearner
from relflow.encoding.read_plan import ReadPlan
from relflow.encoding.record_sample import RecordSample
from relflow.encoding.records import EncodedRecords
from relflow.encoding.time_checks import check_comparable_times
from relflow.encoding.time_features import compute_gaps, compute_reference_times, get_timestamps
from relflow.errors import DataError, SchemaError
from relflow.io.sources import Part, to_batch
from relflow.schema.address import ROOT, Address
from relflow.schema.masks import ValueState
from relflow.tables.roles import ColumnRoles

# For a branch: "lists", "items", "cut", "longest" and "nulls". For a leaf: each `ValueState`, and "hidden_times".
type NodeCounts = defaultdict[Address, Counter[str | ValueState]]


def make_node_counts() -> NodeCounts:
    return defaultdict(Counter)


@dataclass
class StatisticsPass:
    """Encodes the parts of a training split, and updates `read_plan.field_stats` from them."""

    read_plan: ReadPlan
    freeze: bool = False
    roles: ColumnRoles = field(default_factory=ColumnRoles)
    records: int = 0
    # Of all records, and of those added with `learn=True`.
    counts: NodeCounts = field(default_factory=make_node_counts)
    training_counts: NodeCounts = field(default_factory=make_node_counts)

    def __post_init__(self) -> None:
        self.rules_learner = ListRulesLearner(self.roles)
        self.sample = RecordSample()

    def add(self, part: Part, start: int, *, learn: bool) -> EncodedRecords:
        """Encode `part`, whose first row is `start`. Without `learn` it is validated and counted, but not learned."""
        self.rules_learner.roles = self.roles
        batch = to_batch(part, self.read_plan.projection, start)
        flattened = FlattenedBatch(batch, self.read_plan, start, self.rules_learner if learn else None)
        hidden_time_counts: Counter[Address] = Counter()
        records = encode_batch(flattened, learn, hidden_time_counts)
        self.records += len(records)
        add_counts(self.counts, flattened, records)
        for address, count in hidden_time_counts.items():
            self.counts[address]["hidden_times"] += count
        if learn:
            add_counts(self.training_counts, flattened, records)
            self.update_time_stats(records)
            self.sample.add(records.crop_lists(self.read_plan.schema, None))
        return records

    def update_time_stats(self, records: EncodedRecords) -> None:
        schema, leaves = self.read_plan.schema, self.read_plan.temporal_leaves
        if not leaves:
            return
        times = {leaf.address: get_timestamps(records, leaf) for leaf in leaves}
        parents = {address: level.parent for address, level in records.levels.items()}
        visible_times = {address: values for address, values in times.items() if not schema.is_hidden(address)}
        references = compute_reference_times(schema, visible_times, parents)
        for leaf in leaves:
            address, values = leaf.address, times[leaf.address]
            if not np.isnan(values).all():
                reference = np.full(len(values), np.nan) if leaf.is_cutoff else references[address.parent]
                gaps = compute_gaps(values, parents[address.parent])
                leaf.update_age_stats(values, reference, gaps, self.read_plan.field_stats[address].state)
                self.training_counts[address].update(rising=int((gaps > 0).sum()), falling=int((gaps < 0).sum()))

    def finalize(self) -> None:
        """Complete the statistics, and raise if the data cannot be trained on."""
        if not self.records:
            raise DataError("There are no records to train on.")
        self.check_labels()
        self.finalize_branches()
        self.finalize_leaves()
        self.check_targets()
        check_comparable_times(self.read_plan)
        self.check_causal_order()
        update_distributions(self.read_plan.schema, self.read_plan.field_stats, self.sample)

    def finalize_branches(self) -> None:
        for address, plan in self.read_plan.levels.items():
            if not plan.is_read:
                continue
            counts, stats = self.training_counts[address], self.read_plan.field_stats[address]
            stats.has_nulls = stats.has_nulls or self.counts[address]["nulls"] > 0
            if counts["items"]:
                # Lists with overflow="random" are counted before they are cut.
                longest = min(counts["longest"], plan.branch.length or counts["longest"])
                mean_length = min(counts["items"] / counts["lists"], longest)
                stats.typical_length = stats.typical_length or max(float(mean_length), 1.0)
                stats.max_length = max(stats.max_length or 0, longest)
            if plan.rules.last and self.counts[address]["longest"] > plan.rules.last:
                plan.rules.last = None  # The lists were extended after `nest` built them.
                plan.rules.save_to(stats)

    def finalize_leaves(self) -> None:
        for address, leaf in self.read_plan.leaves.items():
            counts, stats = self.counts[address], self.read_plan.field_stats[address]
            if self.freeze:
                leaf.keep_scales(stats.state)
            leaf.settle(stats.state)
            state_counts = [self.training_counts[address][state] * (state != ValueState.padded) for state in ValueState]
            stats.state_counts = np.add(stats.state_counts or 0, state_counts).tolist()
            stats.has_nulls = stats.has_nulls or counts[ValueState.null] + counts[ValueState.padded] > 0
            masks = self.read_plan.schema.get_masks(address)
            stats.is_input = stats.is_input or not any(mask.skip and mask.unconditional for _, mask in masks)

    def check_targets(self) -> None:
        objectives = self.read_plan.schema.objectives
        observed = [address for address in objectives if self.training_counts[address][ValueState.valued]]
        for address in objectives:
            leaf = self.read_plan.leaves[address]
            is_supervised = any(mask.reconstruct and mask.unconditional for mask in leaf.mask)
            if address not in observed and (is_supervised or not observed):
                raise DataError(f"The target {address} has no value in any training record.", field=address.dotted)
            if is_supervised:
                leaf.check_target(self.read_plan.field_stats[address].state)

    def check_labels(self) -> None:
        """Raise if an input reads a label column of `snapshots`, or anything inside one."""
        schema = self.read_plan.schema
        for address, leaf in self.read_plan.leaves.items():
            column = schema.get_full_path(address.parent, leaf.source)[0]
            if column in self.roles.labels and not schema.is_hidden(address):
                raise SchemaError(
                    f"{address} reads {column!r}, which is a label of these snapshots and comes from the future. "
                    "Remove the field, or make it a target with mask=True."
                )

    def check_causal_order(self) -> None:
        """Raise for a causal list that is newest first and cannot be sorted, since its times are hidden."""
        for address, plan in self.read_plan.levels.items():
            if address == ROOT or not plan.branch.causal or plan.rules.time_field in plan.time_leaves:
                continue
            pairs = [self.training_counts[leaf.address] for leaf, _ in plan.leaves]
            is_ascending = any(counts["rising"] > 9 * counts["falling"] for counts in pairs)
            is_descending = any(counts["falling"] > 9 * counts["rising"] + MIN_ORDERED_PAIRS for counts in pairs)
            if is_descending and not is_ascending:
                raise DataError(
                    f"{address} is causal, but its items are newest first, so each would read later ones. "
                    "Sort each list oldest first.",
                    field=address.dotted,
                )


def add_counts(node_counts: NodeCounts, flattened: FlattenedBatch, records: EncodedRecords) -> None:
    for address, level in records.levels.items():
        flat_level, counts = flattened.levels[address], node_counts[address]
        null_count = 0 if flat_level.null_lists is None else int(flat_level.null_lists.sum())
        counts.update({"lists": len(level.counts), "items": len(level), "cut": flat_level.cut, "nulls": null_count})
        counts["longest"] = max(counts["longest"], int(level.counts.max(initial=0)))
        for leaf_address, column in level.columns.items():
            state_counts = [len(level)] if column.states is None else np.bincount(column.states).tolist()
            node_counts[leaf_address].update(dict(zip(ValueState, state_counts, strict=False)))
