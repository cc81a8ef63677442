"""The sequence structure of each level: present items, token order, position encodings and routed slots."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from relflow.batching.batch import LevelBatch, RoutedSlots, TokenBatch
from relflow.batching.feature_layout import FeatureLayout, LevelLayout
from relflow.batching.features import LevelFeatures
from relflow.batching.packing import PackingPlan
from relflow.batching.position_encoding import (
    POOLING_POSITION_ROWS,
    POSITION_FEATURES,
    SINGLETON_FEATURES,
    write_position_features,
)
from relflow.batching.visibility import Visibility
from relflow.schema.address import Address

# P: lists. N: items. T: tokens.


class Slots(NamedTuple):
    """Vectors that belong to the items of a level."""

    item_index: np.ndarray
    present_mask: np.ndarray


def concat_slots(parts: list[Slots]) -> Slots:
    return Slots(*map(np.concatenate, zip(*parts, strict=True)))


def compute_mean_weights(counts: np.ndarray) -> Tensor:
    return torch.from_numpy(1 / np.maximum(counts, 1, dtype=np.float32)[:, None])


class SequenceBuilder:
    """Builds the levels of one batch. Children must be added before their parents."""

    def __init__(self, layout: FeatureLayout, visibility: Visibility) -> None:
        self.layout, self.visibility = layout, visibility
        self.levels: dict[Address, LevelBatch] = {}
        # The vectors that each branch sends to its parent.
        self.outputs: dict[Address, Slots] = {}

    def add_level(self, level: LevelLayout, offsets: np.ndarray, features: LevelFeatures) -> None:
        address, branch = level.address, level.branch
        parent_index, present_mask = self.visibility.parent_indices[address], self.find_present_items(level, features)
        item_count, list_count = len(parent_index), len(offsets) - 1
        if branch.attention:
            positions = features.matrix[level.spans["position", address]]
        else:
            positions = np.zeros((POSITION_FEATURES, item_count), np.float32)
        if level.is_root and present_mask is None and not branch.causal:
            positions[:] = SINGLETON_FEATURES
        else:
            write_position_features(offsets, parent_index, present_mask, branch.causal, positions)
        tokens = self.build_tokens(level, offsets, present_mask, self.compute_pooling_features(features, positions))
        lengths = (
            offsets[1:] - offsets[:-1] if present_mask is None else np.bincount(parent_index, present_mask, list_count)
        )
        batch = LevelBatch(features.to_batch(), tokens, torch.from_numpy(parent_index), present_mask, lengths > 0)
        self.levels[address] = batch
        if not level.is_root:
            limit = self.layout.get_item_limit(address, self.layout.parents[address])
            if item_count > limit and lengths.max() > limit:
                batch.length_scale = limit * compute_mean_weights(np.maximum(lengths, limit))
            if branch.reduction is not None:
                output_index = np.arange(list_count).repeat(level.outputs)
                self.outputs[address] = Slots(output_index, batch.nonempty_mask[output_index])
        if branch.attention is None or branch.reduction is None:
            self.add_slots(level, batch)

    def find_present_items(self, level: LevelLayout, features: LevelFeatures) -> np.ndarray | None:
        """Return which items [N] have a present field or a nonempty child list, or None if all have."""
        if features.omitted_mask is None:
            return None
        present_mask = ~features.omitted_mask
        for child in level.children:
            present_mask |= self.levels[child].nonempty_mask
        return None if present_mask.all() else present_mask

    def compute_pooling_features(self, features: LevelFeatures, positions: np.ndarray) -> np.ndarray:
        level, first_time_row = features.level, len(POOLING_POSITION_ROWS)
        matrix = np.empty((first_time_row + 2 * len(level.times), features.item_count), np.float32)
        positions.take(POOLING_POSITION_ROWS, 0, matrix[:first_time_row], mode="clip")
        for index, address in enumerate(level.times):
            row = first_time_row + 2 * index
            matrix[row] = self.layout.temporal_leaves[address].get_age_rank(features.get_content(address))
            matrix[row + 1] = features.visible_masks.get(address, True)
        return matrix

    def build_tokens(
        self, level: LevelLayout, offsets: np.ndarray, present_mask: np.ndarray | None, pooling_features: np.ndarray
    ) -> TokenBatch:
        parent_index, causal = self.visibility.parent_indices[level.address], level.branch.causal
        order = item_tokens = None
        if level.token_children:
            item_count = len(parent_index)
            items = Slots(np.arange(item_count), np.ones(item_count, bool) if present_mask is None else present_mask)
            slots = concat_slots([*(self.outputs[child] for child in level.token_children), items])
            order = slots.item_index.argsort(kind="stable")  # Each item follows its children's outputs.
            item_index, item_stops = slots.item_index[order], np.bincount(slots.item_index).cumsum()
            parent_index, pooling_features = parent_index[item_index], pooling_features.take(item_index, 1)
            present_mask = None if slots.present_mask.all() else slots.present_mask[order]
            offsets, item_tokens = item_index.searchsorted(offsets), torch.from_numpy(item_stops - 1)
            positions = np.zeros((POSITION_FEATURES, len(order)), np.float32)
            write_position_features(offsets, parent_index, present_mask, causal, positions)
            pooling_features[: len(POOLING_POSITION_ROWS)] = positions[POOLING_POSITION_ROWS]
        token_count, starts = len(parent_index), offsets[:-1]
        is_singleton = level.is_root and token_count == len(starts) and present_mask is None
        needs_packing = level.attention_layer_count and token_count
        return TokenBatch(
            token_count,
            len(starts),
            is_singleton,
            torch.from_numpy(starts),
            torch.from_numpy(parent_index),
            None if present_mask is None else torch.from_numpy(present_mask.astype(np.float32)),
            torch.from_numpy(pooling_features),
            PackingPlan.from_lengths(offsets[1:] - starts, present_mask, causal) if needs_packing else None,
            None if order is None or item_count == 1 else torch.from_numpy(order),
            item_tokens,
        )

    def get_field_slots(self, level: LevelLayout, address: Address) -> Slots:
        item_count = len(self.visibility.parent_indices[level.address])
        present_mask = self.visibility.get_present_mask(address)
        return Slots(
            np.arange(item_count),
            np.full(item_count, address in level.inputs) if present_mask is None else present_mask,
        )

    def add_slots(self, level: LevelLayout, batch: LevelBatch) -> None:
        """Set the slot weights of a level without attention, and the routed slots of one without a reduction."""
        parent_index = self.visibility.parent_indices[level.address]
        parts = [
            self.outputs[name] if name in self.levels else self.get_field_slots(level, name) for name in level.slots
        ]
        item_index, present_mask = concat_slots([*parts, Slots(np.zeros(0, np.int64), np.zeros(0, bool))])
        if level.branch.attention is None:
            batch.slot_weights = compute_mean_weights(np.bincount(item_index, present_mask, len(parent_index)))
        if level.branch.reduction is None:
            order = item_index.argsort(kind="stable")
            present_slots = order[present_mask[order]]
            slot_lists = parent_index[item_index[present_slots]]
            self.outputs[level.address] = Slots(slot_lists, np.ones(len(slot_lists), bool))
            batch.routed = RoutedSlots(
                torch.from_numpy(present_slots),
                torch.from_numpy(item_index[present_slots]),
                torch.from_numpy(slot_lists),
                compute_mean_weights(np.bincount(slot_lists, minlength=len(batch.nonempty_mask))),
                item_index[order],
                present_mask[order],
            )
