"""Featurization: from one level's visible values to its dense features, embedding lookups and embedder inputs."""

import numpy as np
import torch
from torch import Tensor

from relflow.batching.batch import InputBatch
from relflow.batching.feature_layout import FEATURE_STATES, FieldStack, InputField, LevelLayout
from relflow.batching.visibility import OMITTED, Visibility
from relflow.datatypes.base import Datatype, Raw
from relflow.datatypes.capabilities import TemporalType
from relflow.encoding.records import take_values
from relflow.encoding.time_features import compute_gaps
from relflow.schema.address import Address

# N: items. K: features. F: fields. L: embedding lookups.

STATE_CODES = np.array(FEATURE_STATES, np.uint8)[:, None]
NO_ROWS = np.zeros(0, np.int64)


class LevelFeatures:
    """Featurizes one level. With `rng`, the values are augmented first.

    Attributes:
        matrix: Features [K, N]. The rows of position encodings and joins are left at zero, for the caller to write.
        omitted_mask: Which items [N] have only omitted fields, or None if no item has.
    """

    def __init__(self, level: LevelLayout, visibility: Visibility, rng: np.random.Generator | None) -> None:
        self.level, self.visibility = level, visibility
        self.item_count = len(visibility.parent_indices[level.address])
        self.values: dict[Address, Raw] = visibility.values
        if rng is not None:
            self.values = {
                address: leaf.augment_inputs(visibility.values[address], state, rng)
                for address, leaf, state, _ in level.inputs.values()
                if address in visibility.values
            }
        self.state_rows, self.omitted_mask = NO_ROWS, None if level.inputs else np.ones(self.item_count, bool)
        self.visible_masks: dict[Address, np.ndarray] = {}
        state_features = self.encode_states()
        self.matrix = np.zeros((len(level.fixed_rows) + len(self.state_rows), self.item_count), np.float32)
        if state_features is not None:
            self.matrix[len(level.fixed_rows) :] = state_features
        for stack in level.stacks:
            self.write_stack(stack)
        for field in level.unstacked_inputs:
            if field.address in self.values and field.content_span.stop > field.content_span.start:
                self.write_field(field)

    def encode_states(self) -> np.ndarray | None:
        """Return the one-hot features of the states that occur, and set `state_rows` and the masks."""
        level, all_states = self.level, self.visibility.states
        addresses = [address for address in level.inputs if address in all_states]
        if not addresses:
            return None
        states = np.array([all_states[address] for address in addresses])  # [F, N]
        self.visible_masks = dict(zip(addresses, states == 0, strict=True))
        if len(addresses) == len(level.inputs):
            self.omitted_mask = (states == OMITTED).all(0)
        # Without attention, an item is the mean of its present slots, so an omitted one has no feature.
        one_hot = states[:, None] == (STATE_CODES if level.branch.attention else STATE_CODES[:-1])
        field_index, state_index = one_hot.any(2).nonzero()
        self.state_rows = (
            np.array([level.first_state_rows[address] for address in addresses])[field_index] + state_index
        )
        state_features: np.ndarray = one_hot[field_index, state_index]
        return state_features

    def write_stack(self, stack: FieldStack) -> None:
        addresses = stack.addresses
        values = [self.values.get(address) for address in addresses]
        if (filler := next((column for column in values if column is not None), None)) is None:
            return
        features = self.matrix[stack.span].reshape(len(addresses), stack.width, self.item_count)
        stack.featurize(np.array([filler if column is None else column for column in values]), features)
        if not self.visible_masks.keys().isdisjoint(addresses):
            all_visible = np.ones(self.item_count, bool)
            clear_hidden(features, np.array([self.visible_masks.get(name, all_visible) for name in addresses])[:, None])

    def write_field(self, field: InputField[Datatype]) -> None:
        address, leaf, state, span = field
        visibility, level = self.visibility, self.level
        if address in visibility.timestamps and isinstance(leaf, TemporalType):
            has_gaps = level.branch.attention and not level.is_root
            parent_index, reference = (
                visibility.parent_indices[level.address],
                visibility.reference_times[level.address],
            )
            gaps = compute_gaps(visibility.timestamps[address], parent_index) if has_gaps else None
            self.matrix[span] = leaf.compute_time_features(self.values[address], reference, gaps, state).T
        else:
            self.matrix[span] = leaf.compute_features(self.values[address], state).T
        if address in self.visible_masks:
            clear_hidden(self.matrix[span], self.visible_masks[address])

    def get_content(self, address: Address) -> np.ndarray:
        return self.matrix[self.level.inputs[address].content_span]

    def compute_table_rows(self) -> Tensor:
        """Return the embedding table rows [N, L]. Hidden and unknown values get row 0."""
        ids = np.empty((len(self.level.table_columns), self.item_count), np.int64)
        for column, address in enumerate(self.level.table_columns):
            _, leaf, state, _ = self.level.inputs[address]
            ids[column] = leaf.get_embedding_rows(self.values[address], state) if address in self.values else -1
            if address in self.visible_masks:
                ids[column] |= self.visible_masks[address].view(np.int8) - 1
        return torch.from_numpy(np.multiply((ids + self.level.first_table_rows).T, (ids >= 0).T, order="C"))

    def compute_embedder_inputs(self, address: Address) -> tuple[Tensor, tuple[Tensor, ...]]:
        _, leaf, state, _ = self.level.inputs[address]
        is_visible = self.visible_masks.get(address)
        index = np.arange(self.item_count) if is_visible is None else is_visible.nonzero()[0]
        return torch.from_numpy(index), leaf.get_embedder_inputs(take_values(self.values[address], index), state)

    def to_batch(self) -> InputBatch:
        level, state_rows = self.level, self.state_rows
        return InputBatch(
            torch.from_numpy(self.matrix),
            torch.from_numpy(np.concatenate([level.fixed_rows, state_rows])) if len(state_rows) else None,
            state_rows,
            self.compute_table_rows() if level.table_columns else None,
            {name: self.compute_embedder_inputs(name) for name in level.custom_inputs if name in self.values},
        )


def clear_hidden(features: np.ndarray, visible_mask: np.ndarray) -> None:
    """Zero float32 features where `visible_mask` is false. Multiplying their bits as integers also clears NaN."""
    bits = features.view(np.int32)
    bits *= visible_mask.astype(np.int32)
