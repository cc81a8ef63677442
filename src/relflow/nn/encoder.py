"""One branch's encoder: from fields to item vectors, through attention, to the outputs that its parent receives."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from relflow.batching.batch import InputBatch, LevelBatch
from relflow.batching.feature_layout import FEATURE_STATES, FeatureLayout, LevelLayout
from relflow.batching.packing import PackingPlan
from relflow.datatypes.capabilities import DatatypeModule
from relflow.nn.attention import SelfAttention, build_attention_biases
from relflow.nn.layers import BlockEmbedding, FeedForward, concat_tensors, gather_rows
from relflow.nn.pooling import AttentionReducer, MeanPool
from relflow.nn.weight_blocks import EMBEDDER_PREFIX, WeightBlock, iter_named_blocks
from relflow.schema.address import Address
from relflow.schema.nodes import Attention

# P: lists. N: items. T: tokens. D: model width. O: outputs of the reduction.

MESSAGE_WIDTH = 16
# Multiplies the zero-initialized label embeddings, which raises their effective learning rate.
EMBEDDING_GAIN = 1.5
# Larger tables get sparse gradients, so that the cost of a step depends only on the rows that it reads.
# An accelerator has a higher limit, since coalescing a sparse gradient makes the host wait for it.
MAX_DENSE_ROWS = 16_384
MAX_DENSE_ACCELERATOR_CELLS = 1 << 26


class EncoderOutput(NamedTuple):
    embeddings: Tensor  # [N, D]: the items before attention, without the outputs of causal branches
    items: Tensor  # [N, D]
    sent: Tensor  # the summaries [P * O, D] or, without a reduction, the routed slots


class Encoder(nn.Module):
    def __init__(self, layout: FeatureLayout, level: LevelLayout) -> None:
        super().__init__()
        branch, width = level.branch, layout.schema.d_model
        self.level = level
        self.causal_children = [child for child in level.children if layout.levels[child].contains_causal]
        self.noncausal_children = [child for child in level.children if child not in self.causal_children]
        self.dense = BlockEmbedding(level.dense_sizes, width)
        for field in level.inputs.values():
            block = self.dense.weight[field.content_span]
            if len(block) and not layout.schema.is_hidden(field.address):
                nn.init.normal_(block, std=0.5 * (len(block) * len(level.inputs)) ** -0.5)
        if branch.attention:
            nn.init.normal_(self.dense.weight[level.spans["position", level.address].start], std=0.5)
        self.table = BlockEmbedding(level.table_sizes, width, first=1)
        self.choose_table_gradient()
        self.embedders: dict[Address, DatatypeModule] = {
            address: level.inputs[address].leaf.build_embedder(width, level.inputs[address].state)
            for address in level.custom_inputs
        }
        self.send = BlockEmbedding({("send", *source[:2]): MESSAGE_WIDTH for source in level.join_sources}, width)
        nn.init.normal_(self.send.weight, std=width**-0.5)
        self.receive = BlockEmbedding(
            {join.get_weight_key("receive"): MESSAGE_WIDTH for join in level.received_joins}, width
        )
        # A branch with attention and n_layers=0 keeps one feed-forward block.
        block_count = max(branch.n_layers, 1) if branch.attention else 0
        self.feed_forward_blocks = [FeedForward(width, branch.ffnx, branch.dropout) for _ in range(block_count)]
        self.attention_blocks = [
            SelfAttention(width, branch.n_heads, str(branch.attention), branch.causal, branch.dropout)
            for _ in range(level.attention_layer_count)
        ]
        # Iterating over the plain containers above is faster than over a ModuleList, which only registers them.
        self.blocks = nn.ModuleList([*self.embedders.values(), *self.feed_forward_blocks, *self.attention_blocks])
        self.reducer: AttentionReducer | MeanPool | None = None
        if isinstance(branch.reduction, Attention):
            typical_length = layout.field_stats[level.address].typical_length or 1.0
            self.reducer = AttentionReducer(level, branch.reduction, width, typical_length)
        elif branch.reduction is not None:
            self.reducer = MeanPool()

    def choose_table_gradient(self) -> None:
        """Make the embedding table's gradient sparse or dense, by its size and its device."""
        weight = self.table.weight
        self.table.sparse = (
            len(weight) > MAX_DENSE_ROWS + 1 if weight.is_cpu else weight.numel() > MAX_DENSE_ACCELERATOR_CELLS
        )

    def iter_weight_blocks(self) -> Iterator[WeightBlock]:
        address = self.level.address
        for matrix in (self.dense, self.table, self.send, self.receive):
            yield from matrix.iter_weight_blocks()
        for field_address, embedder in self.embedders.items():
            yield from iter_named_blocks(EMBEDDER_PREFIX, field_address, embedder.get_weights())
        for index, block in enumerate(self.feed_forward_blocks):
            yield from iter_named_blocks(f"encoder.feed_forward_blocks.{index}.", address, block.get_weights())
        for index, attention in enumerate(self.attention_blocks):
            yield from iter_named_blocks(f"encoder.attention_blocks.{index}.", address, attention.get_weights())
        if isinstance(self.reducer, AttentionReducer):
            yield from self.reducer.iter_weight_blocks(address)

    def embed(self, batch: LevelBatch) -> Tensor:
        """Return the sum [N, D] of each item's field embeddings."""
        inputs, weight = batch.inputs, self.dense.weight
        features = inputs.features
        weight = (
            weight[: features.shape[0]] if inputs.weight_rows is None else weight.index_select(0, inputs.weight_rows)
        )
        if inputs.table_rows is None:
            x = torch.mm(features.t(), weight)
        else:
            x = torch.addmm(self.table.sum_rows(inputs.table_rows), features.t(), weight, beta=EMBEDDING_GAIN)
        for address in inputs.embedder_inputs:
            x = self.add_custom_embeddings(x, address, inputs)
        return x

    def add_custom_embeddings(self, x: Tensor, address: Address, inputs: InputBatch) -> Tensor:
        item_index, arguments = inputs.embedder_inputs[address]
        return x.index_add(0, item_index, self.embedders[address](*arguments).to(x.dtype))

    def embed_field(self, address: Address, batch: LevelBatch) -> Tensor:
        """Return one field's embeddings [N, D], which are zero where it is omitted."""
        level, inputs, weight = self.level, batch.inputs, self.dense.weight
        span = level.inputs[address].content_span if address in level.inputs else slice(0, 0)
        x = inputs.features[span].t() @ weight[span]
        if inputs.weight_rows is not None and address in level.inputs:
            first_row = level.first_state_rows[address]
            bounds = inputs.state_rows.searchsorted([first_row, first_row + len(FEATURE_STATES) - 1])
            span = slice(*(bounds + len(level.fixed_rows)).tolist())
            x = x + inputs.features[span].t() @ weight.index_select(0, inputs.weight_rows[span])
        if inputs.table_rows is not None and address in level.table_columns:
            rows = inputs.table_rows[:, level.table_columns[address], None].contiguous()
            x = x + EMBEDDING_GAIN * self.table.sum_rows(rows)
        return self.add_custom_embeddings(x, address, inputs) if address in inputs.embedder_inputs else x

    def forward(
        self, x: Tensor, batches: Mapping[Address, LevelBatch], outputs: Mapping[Address, EncoderOutput]
    ) -> EncoderOutput:
        """Encode item embeddings [N, D], given the `outputs` of the child branches."""
        level = self.level
        batch = batches[level.address]
        tokens, reducer = batch.tokens, self.reducer
        for child in self.noncausal_children:
            x = x + self.aggregate_child(outputs[child].sent, batches[child])
        embeddings = x
        for child in self.causal_children:
            x = x + self.aggregate_child(outputs[child].sent, batches[child])
        if batch.slot_weights is not None:
            x = x * batch.slot_weights
        if level.token_children:
            x = gather_rows(torch.cat([*(outputs[child].sent for child in level.token_children), x]), tokens.order)
        x = self.apply_layers(x, tokens.packing)
        items = gather_rows(x, tokens.item_index)
        sent = self.route_slots(items, batch, outputs) if reducer is None else reducer.forward(x, batch)
        return EncoderOutput(embeddings, items, sent)

    def apply_layers(self, x: Tensor, packing: PackingPlan | None) -> Tensor:
        """Apply the blocks to tokens [T, D], which stay packed from the first attention layer to the last."""
        if not self.feed_forward_blocks:
            return x
        mixed: Tensor = self.feed_forward_blocks[0](x)
        if packing is None:
            return mixed
        x, biases = gather_rows(mixed, packing.token_index), build_attention_biases(packing)
        for index, attention in enumerate(self.attention_blocks):
            x = attention.forward(self.feed_forward_blocks[index](x) if index else x, packing.buckets, biases)
        return gather_rows(x, packing.cell_index)

    def aggregate_child(self, sent: Tensor, child: LevelBatch) -> Tensor:
        """Reduce a child branch's outputs to one vector [N, D] for each item of this level."""
        item_count, routed = child.tokens.list_count, child.routed
        if routed is None:
            return sent if sent.shape[0] == item_count else sent.unflatten(0, (item_count, -1)).sum(1)
        sums = sent.new_zeros(item_count, sent.shape[1]).index_add_(0, routed.parent_index, sent)
        return sums * routed.mean_weights if self.level.branch.attention else sums

    def route_slots(self, items: Tensor, batch: LevelBatch, outputs: Mapping[Address, EncoderOutput]) -> Tensor:
        """Return each present slot: a field's embedding or a child's output, plus its item's vector."""
        assert batch.routed is not None
        slots = [outputs[name].sent if name in outputs else self.embed_field(name, batch) for name in self.level.slots]
        routed = concat_tensors(slots or [items[:0]]).index_select(0, batch.routed.order)
        return routed + items.index_select(0, batch.routed.item_index) if self.level.branch.attention else routed
