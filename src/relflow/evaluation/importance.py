"""Permutation importance: the rise in loss when a field's values are shuffled among the records.

Shuffling keeps values within the training distribution. Skipping a field would not, unless training dropped it.

R: records of the sample. N: items of a level.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from relflow.batching.visibility import broadcast_mask
from relflow.encoding.distributions import compute_input_times
from relflow.encoding.masking import resolve_masks
from relflow.encoding.record_sample import MAX_SAMPLE_ITEMS, MAX_SAMPLE_RECORDS, RecordSample
from relflow.encoding.records import EncodedColumn, EncodedLevel, EncodedRecords, get_record_indices, take_values
from relflow.errors import DataError
from relflow.evaluation.anomaly import score_surprise, sum_surprise
from relflow.evaluation.inputs import get_visible_inputs, iter_labeled_chunks
from relflow.evaluation.scoring import score_records
from relflow.schema.address import ROOT, Address
from relflow.schema.masks import Stage
from relflow.serialization.model_state import ModelState

# A small sample is shuffled up to this many times.
MAX_REPEATS = 5
# A pass costs time in proportion to the fields, so the number of passes is bounded. A wide model's nodes share
# `SCREENING_PASSES` passes, and then the strongest `REFINED_NODES` get a pass each.
SCREENING_PASSES, REFINED_NODES = 12, 12
MIN_SCREENING_RECORDS = 16


def choose_donors(candidates: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Return a permutation of `size` indices that moves each of `candidates` to another one, and no other index."""
    donors, cycle = np.arange(size), rng.permutation(candidates)
    donors[cycle] = np.roll(cycle, 1)
    return donors


class PermutationTest:
    """Shuffles nodes in a sample of records, and measures the change in each record's loss."""

    def __init__(self, model_state: ModelState, records: EncodedRecords) -> None:
        self.model_state, self.records, self.rng = model_state, records, np.random.default_rng(0)
        self.schema, self.layout = model_state.schema, model_state.network.layout
        self.targets = self.schema.decodes or self.schema.objectives
        # A model that only reconstructs is scored on one draw of its masks.
        stage = Stage.predict if self.schema.decodes else Stage.test
        self.selections = resolve_masks(self.schema, stage, records.levels, self.rng)
        self.reference_times = compute_input_times(self.schema, records)[1].get(ROOT, np.zeros(len(records)))
        self.base_losses = self.compute_losses(records)

    def list_nodes(self) -> list[Address]:
        """Return the nodes to shuffle. A list that holds a target is left out, since its true values would move too."""
        inputs, branches = get_visible_inputs(self.model_state), self.schema.branches
        nodes = {node for address in inputs for node in (address, *address.ancestors)}
        nodes -= {ancestor for target in self.targets for ancestor in target.ancestors}
        # In this order, each shuffle finds the items and the reference times that it reads unchanged.
        order = [*(node for node in self.schema.nodes if node not in branches), *reversed(branches)]
        return sorted((node for node in order if node in nodes), key=lambda node: node == self.schema.cutoff)

    def compute_losses(self, records: EncodedRecords) -> np.ndarray:
        """Return losses [R] whose mean is the weighted sum of each target's mean surprise."""
        losses, masks = np.zeros(len(records)), {address: self.selections[address] for address in self.targets}
        for address, scores in score_records(self.model_state.network, records, score_surprise, masks).items():
            if len(scores["item"]):
                record_index = get_record_indices(records, address.parent)[scores["item"]]
                totals = np.bincount(record_index, sum_surprise(self.model_state, address, scores), len(records))
                losses += totals * (self.layout.leaves[address].weight * len(records) / len(record_index))
        return losses

    def shuffle_node(self, records: EncodedRecords, address: Address, span: slice) -> None:
        """In place, give each item of the records in `span` another item's value, or list, of the node `address`."""
        levels, record_index = records.levels, get_record_indices(records, address.parent)
        candidates = items = np.arange(len(record_index))
        if address not in levels:
            masked, skipped, _ = self.selections[address]
            candidates = np.flatnonzero(~broadcast_mask(masked | skipped, len(items)))
        is_in_span = (span.start <= record_index) & (record_index < span.stop)
        donors = np.where(is_in_span, choose_donors(candidates, len(items), self.rng), items)
        # Times keep their age, so that no record receives events from its future.
        shifts = self.reference_times[record_index] - self.reference_times[record_index[donors]]
        temporal_leaves, time_shifts = self.layout.temporal_leaves, {}
        if address in levels:
            relative = {name: Address(name.removeprefix(address.parent)) for name in levels if name.is_within(address)}
            parents = {ROOT: EncodedLevel(np.arange(len(items) + 1), {}, {})}
            moved = EncodedRecords(parents | {short: levels[name] for name, short in relative.items()}).take(donors)
            levels |= {name: moved.levels[short] for name, short in relative.items()}
            for name in (name for name in temporal_leaves if name.is_within(address)):
                time_shifts[name] = shifts[get_record_indices(moved, relative[name.parent])]
        else:
            columns = levels[address.parent].columns
            raw, states = columns[address].raw, columns[address].states
            columns[address] = EncodedColumn(take_values(raw, donors), take_values(states, donors))
            if address == self.schema.cutoff:
                for name in temporal_leaves.keys() - {address}:
                    time_shifts[name] = -shifts[get_record_indices(records, name.parent)]
            elif address in temporal_leaves and (address.parent != ROOT or self.schema.cutoff):
                time_shifts[address] = shifts
        for name, shift in time_shifts.items():
            if (column := levels[name.parent].columns.get(name)) and column.raw is not None:
                shifted = temporal_leaves[name].shift_timestamps(column.raw, np.nan_to_num(shift))
                levels[name.parent].columns[name] = EncodedColumn(shifted, column.states)

    def run_pass(self, spans: Mapping[Address, slice]) -> np.ndarray:
        """Shuffle each node in its own span of records, and return the change in the losses [R]."""
        levels = {
            address: replace(level, columns=dict(level.columns)) for address, level in self.records.levels.items()
        }
        shuffled = EncodedRecords(levels)
        for address, span in spans.items():
            self.shuffle_node(shuffled, address, span)
        return np.subtract(self.compute_losses(shuffled), self.base_losses)

    def measure_changes(self, nodes: Sequence[Address], trial_count: int) -> dict[Address, np.ndarray]:
        """Return for each node the changes in the losses of `trial_count` records, which repeat if there are fewer."""
        record_count, changes = len(self.records), []
        for first_trial in range(0, len(nodes) * trial_count, record_count):
            starts = np.arange(len(nodes)) * trial_count - first_trial
            indices = np.flatnonzero((starts < record_count) & (starts + trial_count > 0)).tolist()
            changes.append(self.run_pass({nodes[i]: slice(starts[i], starts[i] + trial_count) for i in indices}))
        trials = np.concatenate([np.empty(0), *changes])
        return {node: trials[index * trial_count :][:trial_count] for index, node in enumerate(nodes)}


def rank_fields(model_state: ModelState, records: EncodedRecords) -> pa.Table:
    """Return `field` and `importance`, largest first, given a sample of labeled `records` in random order."""
    test = PermutationTest(model_state, records)
    repeats = min(MAX_SAMPLE_RECORDS // len(records), MAX_SAMPLE_ITEMS // records.count_items().sum(), MAX_REPEATS) or 1
    nodes, trial_count = test.list_nodes(), int(repeats) * len(records)
    changes: dict[Address, np.ndarray] = {}
    if len(nodes) > SCREENING_PASSES + REFINED_NODES:
        changes = test.measure_changes(nodes, max(SCREENING_PASSES * trial_count // len(nodes), MIN_SCREENING_RECORDS))
        # Absolute changes show which nodes the model uses from far fewer records than their mean does.
        nodes = sorted(nodes, key=lambda node: -np.abs(changes[node]).mean())[:REFINED_NODES]
    changes |= test.measure_changes(nodes, trial_count)
    columns = {
        "field": pa.array([node.dotted for node in changes], pa.string()),
        "importance": pa.array([values.mean() for values in changes.values()], pa.float64()),
    }
    return pa.table(columns).sort_by([("importance", "descending")])


def compute_importance(model_state: ModelState, data: object, preprocess: object) -> pa.Table:
    sample = RecordSample()
    for chunk in iter_labeled_chunks(model_state, data, preprocess):
        sample.add(chunk.records)
    records, targets = sample.get_records(), model_state.schema.decodes or model_state.schema.objectives
    if len(records) < 2:
        raise DataError("importance shuffles records, so it needs at least two. For one record, use explain.")
    if all(records.levels[address.parent].columns[address].raw is None for address in targets):
        raise DataError(f"data holds no value of {', '.join(targets)}. Pass labeled records.")
    return rank_fields(model_state, records)
