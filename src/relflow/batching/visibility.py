"""Applying masks: the state of every input value in a batch, and the reference times of the visible timestamps."""

import numpy as np

from relflow.batching.feature_layout import FeatureLayout
from relflow.datatypes.base import Datatype, Raw
from relflow.encoding.masking import EMPTY_SELECTION, ExtraMasks, Flags, MaskSelection, resolve_masks
from relflow.encoding.records import EncodedColumn, EncodedRecords
from relflow.encoding.time_features import compute_reference_times
from relflow.schema.address import Address
from relflow.schema.masks import Stage, ValueState

# N: items of a level.

MASKED, OMITTED = np.uint8(ValueState.masked), np.uint8(ValueState.padded)


def broadcast_mask(flags: Flags, size: int) -> np.ndarray:
    return np.full(size, flags) if isinstance(flags, bool) else flags


class Visibility:
    """What the network may read of a batch. `rng` draws the sampled masks.

    Attributes:
        selections: Each node's mask selection.
        parent_indices: For each branch, the list [N] of each item.
        values: The encoded values [N] of each input that may have a visible one, including the hidden ones.
        states: The `ValueState` [N] after masking of each input that may have a value that is not visible.
        timestamps: For each temporal input in `values`, its times [N], which are NaN where not visible.
        reference_times: For each branch, the time [N] that ages count from. Empty without temporal fields.
    """

    def __init__(
        self,
        layout: FeatureLayout,
        records: EncodedRecords,
        stage: Stage,
        rng: np.random.Generator | None = None,
        extra: ExtraMasks | None = None,
    ) -> None:
        self.layout = layout
        self.selections = resolve_masks(layout.schema, stage, records.levels, rng, extra)
        self.parent_indices = {address: items.parent for address, items in records.levels.items()}
        self.values: dict[Address, Raw] = {}
        self.states: dict[Address, np.ndarray] = {}
        for level_address, level in layout.levels.items():
            columns, item_count = records.levels[level_address].columns, len(self.parent_indices[level_address])
            for address, leaf, _, _ in level.inputs.values():
                column, selection = columns.get(address), self.selections[address]
                if selection is EMPTY_SELECTION and column is not None and leaf.active:
                    values, states = column.raw, column.states
                else:
                    values, states = apply_selection(leaf, column, selection, item_count)
                if values is not None:
                    self.values[address] = values
                if states is not None:
                    self.states[address] = states
        self.timestamps: dict[Address, np.ndarray] = {}
        for address, temporal in layout.temporal_leaves.items():
            if address in self.values:
                times, states = temporal.get_timestamps(self.values[address]), self.states.get(address)
                self.timestamps[address] = times if states is None else np.where(states, np.nan, times)
        self.reference_times = (
            compute_reference_times(layout.schema, self.timestamps, self.parent_indices)
            if layout.temporal_leaves
            else {}
        )

    def get_ancestor_index(self, level: Address, ancestor: Address) -> np.ndarray:
        """Return the item [N] of the branch `ancestor` that contains each item of `level`, which may be the same."""
        index, parent = self.parent_indices[level], self.layout.parents[level]
        if level == ancestor:
            return np.arange(len(index))
        return index if parent == ancestor else self.get_ancestor_index(parent, ancestor)[index]

    def get_present_mask(self, address: Address) -> np.ndarray | None:
        """Return which values [N] of an input are not omitted, or None if none is omitted."""
        return self.states[address] != OMITTED if address in self.states else None


def apply_selection(
    leaf: Datatype, column: EncodedColumn | None, selection: MaskSelection, item_count: int
) -> tuple[Raw | None, np.ndarray | None]:
    """Return a column's values, or None if all are hidden, and its states. Unread values are omitted or masked."""
    if not leaf.active or selection.skipped is True:
        return None, np.full(item_count, OMITTED)
    states: np.ndarray | None
    if column is None:
        values, states = None, np.where(broadcast_mask(selection.masked, item_count), MASKED, OMITTED)
    else:
        values, states = None if selection.masked is True else column.raw, column.states
        if selection.masked is not False:
            states = np.zeros(item_count, np.uint8) if states is None else states
            states = np.where(selection.masked & (states != OMITTED), MASKED, states)
    if selection.skipped is not False:
        states = np.where(selection.skipped, OMITTED, 0 if states is None else states)
    return values, states
