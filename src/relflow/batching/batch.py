"""One masked batch: the tensors that the network reads, and the NumPy arrays that stay on the host."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from relflow.batching.packing import PackingPlan
from relflow.schema.address import Address

# P: lists of a level. N: its items. K: features. L: embedding lookups. S: selected positions.
# T: tokens, which are the items and the outputs of the level's `token_children`.


@dataclass
class InputBatch:
    """The values and states of one level's fields."""

    features: Tensor  # [K, N]
    # The row of the dense weights for each feature [K], or None if there is no state feature.
    weight_rows: Tensor | None
    state_rows: np.ndarray  # the last entries of `weight_rows`, which are those of state features, ascending
    table_rows: Tensor | None  # [N, L]
    # For each field with its own embedder: the visible items and the embedder's arguments.
    embedder_inputs: dict[Address, tuple[Tensor, tuple[Tensor, ...]]]


@dataclass
class TokenBatch:
    """The sequences of one level, for attention and pooling."""

    count: int  # T
    list_count: int  # P
    is_singleton: bool  # whether each list is exactly one present token
    list_starts: Tensor  # [P]
    parent_index: Tensor  # [T]: the list of each token
    present: Tensor | None  # [T]: 1.0 for present tokens and 0.0 for absent ones, or None if all are present
    pooling_features: Tensor  # [K, T]: position encodings, then each time field's age rank and visibility
    packing: PackingPlan | None  # None without attention layers or tokens
    order: Tensor | None  # [T]: sorts the children's outputs and the items by item. None if they are sorted.
    item_index: Tensor | None  # [N]: the token of each item, or None if the tokens are the items


@dataclass
class RoutedSlots:
    """The outputs of a branch with no reduction: a slot for each field of each item, and its children's outputs."""

    order: Tensor  # selects the present slots, which are concatenated field by field, and sorts them by item
    item_index: Tensor  # the item of each present slot
    parent_index: Tensor  # the list of each present slot
    mean_weights: Tensor  # [P, 1]: the reciprocal of each list's number of present slots
    items: np.ndarray  # the item of every slot, sorted
    present: np.ndarray  # whether each of those slots is present


@dataclass
class LevelBatch:
    inputs: InputBatch
    tokens: TokenBatch
    parent: Tensor  # [N]: the list of each item
    present: np.ndarray | None  # [N]: whether an item has any field that is not omitted. None if all have.
    nonempty_mask: np.ndarray  # [P]: whether a list has a present item
    length_scale: Tensor | None = None  # [P, 1]: rescales the sums of lists above the item limit
    slot_weights: Tensor | None = None  # [N, 1]: without attention, the reciprocal of each item's number of slots
    routed: RoutedSlots | None = None


@dataclass
class CausalScan:
    """The prefix means of one causal join source's messages, within each group of equal keys."""

    message_index: Tensor  # [N]
    # For step s of a Hillis-Steele scan: the item [N] that is 2**s earlier in the same group, or N if there is none.
    predecessors: list[Tensor]
    mean_weights: Tensor  # [N, 1]


@dataclass
class JoinIndices:
    """Which group each message is averaged into, and which means each item receives."""

    group_index: Tensor  # the group of each message, by level, item and source
    mean_weights: Tensor  # [groups, 1]: the reciprocal of each group's size
    scans: list[CausalScan]
    gather_index: dict[Address, Tensor]  # by item and join: an index into the group means followed by the scans


@dataclass
class LossInputs:
    """The arguments of a datatype's loss, for the scored positions. They keep enough precision as float32."""

    values: Tensor
    head_inputs: Tensor | None


@dataclass
class TargetBatch:
    """The selected positions of one target, and their true values where those were read."""

    index: np.ndarray  # [S]: the selected items
    item_index: Tensor | None  # `index`, or None if every item is selected
    parent_index: Tensor | None  # [S]: the list of each position, or None if position i is in list i
    # [S, X], float64, on the host: what the outputs depend on besides the hidden vectors. It is a temporal target's
    # reference time, a listwise target's list index, or the ids and then the counts of the labels to copy.
    head_inputs: Tensor | None = None
    states: Tensor | None = None  # [S]
    weights: Tensor | None = None  # [S]
    scored_index: Tensor | None = None  # the positions whose content is scored, or None if all are
    encoded_values: Tensor | None = None  # for the scored positions; on the host if float64
    sampled_classes: tuple[Tensor, Tensor] | None = None  # for sampled softmax: class ids and logit offsets
    loss_inputs: LossInputs | None = None


@dataclass
class Batch:
    size: int
    levels: dict[Address, LevelBatch]
    joins: JoinIndices | None
    targets: dict[Address, TargetBatch]
