"""One target's decoder: from the vectors on its path to its state logits and its datatype's outputs."""

from collections.abc import Iterator
from typing import overload

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relflow.batching.batch import TargetBatch
from relflow.batching.feature_layout import FeatureLayout
from relflow.datatypes.base import compute_class_weights
from relflow.datatypes.capabilities import ClassifierType, CustomHeadType, DatatypeModule, LabelCopyingType
from relflow.nn.layers import FeedForward, apply_dropout, gather_rows, make_zero_linear
from relflow.nn.weight_blocks import DECODER_STATE_BIAS, EMBEDDER_PREFIX, HEAD_PREFIX, WeightBlock, iter_named_blocks
from relflow.schema.address import Address
from relflow.schema.masks import ValueState

# S: selected positions. P: their lists. M: memory vectors. D: model width. H: heads. O: outputs.

# The pseudo-count of each state in the initial bias. A state that never occurs then adds almost no loss.
STATE_PSEUDO_COUNT = 1e-3


class LinearHead(nn.Embedding, DatatypeModule):
    """A linear layer with its bias as the last weight column, so that sampled rows get sparse gradients."""

    def __init__(self, width: int, output_count: int, initial_bias: np.ndarray | float, sparse: bool) -> None:
        super().__init__(output_count, width + 1, sparse=sparse, _weight=torch.zeros(output_count, width + 1))
        self.weight.data[:, -1] = torch.as_tensor(initial_bias)

    def get_weights(self) -> dict[str, Tensor]:
        return {"weight": self.weight}

    def forward(self, x: Tensor, sampled_classes: tuple[Tensor, Tensor] | None = None) -> Tensor:
        rows = self.weight if sampled_classes is None else super().forward(sampled_classes[0])
        weight, bias = rows.split_with_sizes([x.shape[1], 1], 1)
        return F.linear(x, weight, bias.squeeze(1) if sampled_classes is None else bias.squeeze(1) + sampled_classes[1])


class Decoder(nn.Module):
    state_weights: Tensor
    head: DatatypeModule

    def __init__(self, layout: FeatureLayout, address: Address, embedder: DatatypeModule | None) -> None:
        super().__init__()
        leaf, stats, width = layout.leaves[address], layout.field_stats[address], layout.schema.d_model
        root_head_count = layout.schema.fields.n_heads
        head_count = leaf.n_heads or (root_head_count if width % root_head_count == 0 else 1)
        self.reads_own_item = leaf.reads_own_item(stats.state)
        self.leaf, self.field_state, self.head_count = leaf, stats.state, head_count
        uses_query = leaf.pooling == "query"
        self.keys = make_zero_linear(width, head_count) if uses_query else None
        self.query = make_zero_linear(width, head_count) if uses_query and leaf.conditions_on_item else None
        self.feed_forward = FeedForward(width, leaf.ffnx, leaf.dropout)
        state_counts = np.asarray(stats.state_counts or [1, 0, 0, 0, 0], np.float64)
        self.is_always_valued = not state_counts[1:].any()
        self.state_head = make_zero_linear(width, len(ValueState), bias=True)
        smoothed_counts = state_counts + STATE_PSEUDO_COUNT
        self.state_head.bias.data[:] = torch.from_numpy(np.log(smoothed_counts / smoothed_counts.sum()))
        state_weights = compute_class_weights(state_counts if leaf.weights_state_loss else np.ones_like(state_counts))
        self.register_buffer("state_weights", torch.from_numpy(state_weights), persistent=False)
        if isinstance(leaf, CustomHeadType):
            self.head = leaf.build_head(width, stats.state, embedder)
        else:
            is_sparse = isinstance(leaf, ClassifierType) and leaf.uses_sampled_softmax(stats.state)
            self.head = LinearHead(width, leaf.n_outputs(stats.state), leaf.get_initial_bias(stats.state), is_sparse)
        self.copy_layer: DatatypeModule | None = None
        if isinstance(leaf, LabelCopyingType) and address in layout.copy_sources:
            self.copy_layer = leaf.build_copy_layer(width, stats.state)

    def iter_weight_blocks(self) -> Iterator[WeightBlock]:
        address = self.leaf.address
        for name, layer in {"decoder.keys.weight": self.keys, "decoder.query.weight": self.query}.items():
            if layer is not None:
                yield WeightBlock((name, address), layer.weight)
        yield from iter_named_blocks("decoder.feed_forward.", address, self.feed_forward.get_weights())
        yield WeightBlock(("decoder.state.weight", address), self.state_head.weight)
        yield WeightBlock((DECODER_STATE_BIAS, address), self.state_head.bias)
        yield from iter_named_blocks(HEAD_PREFIX, address, self.head.get_weights())
        if self.copy_layer is not None:
            yield from iter_named_blocks("decoder.copy.", address, self.copy_layer.get_weights())
        if (embedder := self.head.get_embedder()) is not None:
            yield from iter_named_blocks(EMBEDDER_PREFIX, address, embedder.get_weights())

    def forward(self, items: Tensor, memory: Tensor | None, parent_index: Tensor | None) -> Tensor:
        """Return the hidden vector [S, D] of each position, from its item [S, D] and its list's memory [P, M, D]."""
        if memory is not None:
            items = self.add_memory(items, memory, parent_index)
        hidden: Tensor = self.feed_forward(apply_dropout(items, self.leaf.dropout, self.training))
        return hidden

    def add_memory(self, items: Tensor, memory: Tensor, parent_index: Tensor | None) -> Tensor:
        (list_count, vector_count, width), keys, query = memory.shape, self.keys, self.query
        if keys is None:
            sums = gather_rows(memory.sum(1), parent_index)
            return (items + sums) / (1 + vector_count) if self.reads_own_item else sums / vector_count
        head_shape = self.head_count, width // self.head_count
        if vector_count == 1:
            context = memory.view(list_count, *head_shape)
        else:
            attention = F.linear(memory, keys.weight).softmax(1).unsqueeze(3)
            context = (memory.view(list_count, vector_count, *head_shape) * attention).sum(1)
        context = gather_rows(context, parent_index)  # [S, H, D / H]
        if query is not None:
            context = context * F.linear(items, query.weight).sigmoid().unsqueeze(2)
        return items + context.flatten(1) if self.reads_own_item else context.flatten(1)

    def compute_output(self, hidden: Tensor, head_inputs: Tensor | None) -> Tensor:
        """Return the datatype's outputs [S, O]. With a reference time or list index, they are float64 on the host."""
        output: Tensor = self.head(hidden).float()
        if head_inputs is None:
            return output
        if self.copy_layer is None:
            return torch.cat([output.cpu().double(), head_inputs], 1)
        return self.apply_head_inputs(output, hidden, head_inputs.to(hidden.device, torch.float32))

    def apply_head_inputs(self, output: Tensor, hidden: Tensor, head_inputs: Tensor) -> Tensor:
        if self.copy_layer is None:
            return torch.cat([output, head_inputs], 1)
        ids, counts = head_inputs.chunk(2, 1)
        adjusted: Tensor = self.copy_layer(output, hidden, ids.long(), counts)
        return adjusted

    def compute_state_losses(self, logits: Tensor, states: Tensor) -> Tensor:
        # Adding the log class weights cancels their effect on the optimum, so `logits` stay calibrated.
        return F.cross_entropy(logits.float() + self.state_weights.log(), states, self.state_weights, reduction="none")

    def compute_loss(self, hidden: Tensor, target: TargetBatch) -> Tensor:
        """Return the mean state loss plus, if any position has content to score, the mean content loss."""
        assert target.states is not None
        inputs, weights, losses = target.loss_inputs, target.weights, []
        # If no other state has occurred, the initial state bias is already optimal.
        if not self.is_always_valued or target.scored_index is not None or inputs is None:
            losses.append(average_losses(self.compute_state_losses(self.state_head(hidden), target.states), weights))
        if inputs is not None:
            hidden, weights = gather_rows(hidden, target.scored_index), select_rows(weights, target.scored_index)
            sampled = () if target.sampled_classes is None else (target.sampled_classes,)
            output = self.head(hidden, *sampled).float()
            if inputs.head_inputs is not None:
                output = self.apply_head_inputs(output, hidden, inputs.head_inputs.float())
            losses.append(average_losses(self.leaf.loss(output, inputs.values, self.field_state), weights))
        return sum(losses[1:], losses[0])


@overload
def select_rows(tensor: Tensor, index: Tensor | slice | None) -> Tensor: ...
@overload
def select_rows(tensor: None, index: Tensor | slice | None) -> None: ...
def select_rows(tensor: Tensor | None, index: Tensor | slice | None) -> Tensor | None:
    """Return rows of an optional tensor, which may be on the host while `index` is on a device."""
    if tensor is None or index is None:
        return tensor
    return tensor[index] if isinstance(index, slice) else tensor.index_select(0, index.to(tensor.device))


def average_losses(losses: Tensor, weights: Tensor | None) -> Tensor:
    return (losses if weights is None else losses * weights).mean()
