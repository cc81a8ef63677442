"""The positions that each target is decoded at, and their true values."""

import numpy as np
import torch
from torch import Tensor

from relflow.batching.batch import LossInputs, TargetBatch
from relflow.batching.feature_layout import FeatureLayout
from relflow.batching.visibility import OMITTED, Visibility, broadcast_mask
from relflow.datatypes.capabilities import ClassifierType, CopySource, LabelCopyingType
from relflow.encoding.records import EncodedColumn, EncodedRecords, take_values
from relflow.schema.address import ROOT, Address

# N: items of the target's level. S: selected positions. C: copy candidates of each.


def select_positions(
    layout: FeatureLayout, visibility: Visibility, address: Address, column: EncodedColumn | None = None
) -> TargetBatch:
    """Return the positions that masks reconstruct, except those where `column`, if given, is absent."""
    level, is_selected = layout.parents[address], visibility.selections[address].reconstructed
    parent_index = visibility.parent_indices[level]
    if column is not None and column.states is not None:
        is_selected = is_selected & (column.states != OMITTED)
    if is_selected is True:
        index = np.arange(len(parent_index))
        target = TargetBatch(index, None, None if level == ROOT else torch.from_numpy(parent_index))
    else:
        index = broadcast_mask(is_selected, len(parent_index)).nonzero()[0]
        target = TargetBatch(index, torch.from_numpy(index), torch.from_numpy(parent_index[index]))
    if address in layout.temporal_leaves:
        target.head_inputs = torch.from_numpy(visibility.reference_times[level][index, None])
    elif layout.leaves[address].is_listwise:
        target.head_inputs = torch.from_numpy(parent_index[index, None].astype(np.float64))
    elif address in layout.copy_sources:
        target.head_inputs = find_copy_candidates(layout, visibility, address, index)
    return target


def find_copy_candidates(layout: FeatureLayout, visibility: Visibility, address: Address, index: np.ndarray) -> Tensor:
    """Return the ids and then the counts [S, 2 * C] of the visible labels that the items `index` can copy."""
    level, leaf, sources = layout.parents[address], layout.leaves[address], []
    assert isinstance(leaf, LabelCopyingType)
    for name in filter(visibility.values.__contains__, layout.copy_sources[address]):
        source_level, states = layout.parents[name], visibility.states.get(name)
        _, source_leaf, source_state, _ = layout.levels[source_level].inputs[name]
        scope = next(branch for branch in reversed(address.ancestors) if name.is_within(branch))
        rows = slice(None) if states is None else (states == 0).nonzero()[0]
        value_groups = visibility.get_ancestor_index(source_level, scope)[rows]
        if len(value_groups):
            values, target_groups = (
                take_values(visibility.values[name], rows),
                visibility.get_ancestor_index(level, scope),
            )
            sources.append(CopySource(source_leaf, source_state, values, value_groups, target_groups[index]))
    ids, counts = leaf.find_copy_candidates(sources, len(index), layout.field_stats[address].state)
    return torch.cat([ids.double(), counts.double()], 1)


def build_target(
    layout: FeatureLayout,
    records: EncodedRecords,
    visibility: Visibility,
    address: Address,
    rng: np.random.Generator | None,
) -> TargetBatch:
    """Return a target's positions with their true values. With `rng`, a large softmax is sampled."""
    level, leaf, state = layout.parents[address], layout.leaves[address], layout.field_stats[address].state
    column = records.levels[level].columns.get(address)
    target = select_positions(layout, visibility, address, column)
    if column is None:
        return target
    index = target.index
    states = np.zeros(len(index), np.int64) if column.states is None else column.states[index].astype(np.int64)
    target.states, is_scored = torch.from_numpy(states), states == 0
    if records.weights is not None:
        target.weights = torch.from_numpy(records.weights[visibility.get_ancestor_index(level, ROOT)[index]])
    if column.raw is not None and (is_scorable := leaf.get_scorable_mask(column.raw)) is not None:
        is_scored &= is_scorable[index]
    scored_index = is_scored.nonzero()[0]
    if len(scored_index) < len(index):
        target.scored_index = torch.from_numpy(scored_index)
    if not len(scored_index):
        return target
    values = take_values(column.raw, index[scored_index])
    target.encoded_values = leaf.encode_target(values, state)
    if rng is not None and isinstance(leaf, ClassifierType) and leaf.uses_sampled_softmax(state):
        class_ids, logit_offsets, target.encoded_values = leaf.sample_negatives(target.encoded_values, state, rng)
        target.sampled_classes = class_ids, logit_offsets
    if temporal := layout.temporal_leaves.get(address):
        # Unix times lose minutes in float32, so the loss gets times relative to the reference.
        reference = visibility.reference_times[level][index[scored_index]]
        origin = np.nan_to_num(reference)
        relative_values = leaf.encode_target(temporal.shift_timestamps(values, -origin), state)
        target.loss_inputs = LossInputs(relative_values, torch.from_numpy((reference - origin)[:, None]))
    else:
        head_inputs = None if target.head_inputs is None else target.head_inputs[scored_index]
        target.loss_inputs = LossInputs(target.encoded_values, head_inputs)
    return target
