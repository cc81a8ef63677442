"""The whole network: an encoder for each branch, joins between them, and a decoder for each target."""

from collections.abc import Callable, Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relflow.batching.batch import Batch, CausalScan, JoinIndices
from relflow.batching.feature_layout import FeatureLayout, WeightKey
from relflow.nn.allocator import raise_malloc_thresholds
from relflow.nn.decoder import Decoder
from relflow.nn.encoder import MESSAGE_WIDTH, Encoder, EncoderOutput
from relflow.nn.layers import FeedForward, concat_tensors, gather_rows
from relflow.nn.pooling import AttentionReducer
from relflow.nn.weight_blocks import WeightBlock, Weights, copy_overlapping_rows
from relflow.schema.address import ROOT, Address

# P: lists of a level. N: its items. S: selected positions. M: memory vectors. D: model width.

type EncoderOutputs = dict[Address, EncoderOutput]


class Network(nn.Module):
    def __init__(self, layout: FeatureLayout) -> None:
        super().__init__()
        raise_malloc_thresholds()
        self.layout, schema = layout, layout.schema
        # The arguments of the last `set_device`.
        self.placement = "cpu", False
        self.encoders = {address: Encoder(layout, level) for address, level in layout.levels.items()}
        self.decoders: dict[Address, Decoder] = {}
        for address in schema.objectives:
            self.decoders[address] = Decoder(layout, address, self.encoders[address.parent].embedders.get(address))
        self.blocks = nn.ModuleList([*self.encoders.values(), *self.decoders.values()])

    @classmethod
    def from_weights(cls, layout: FeatureLayout, weights: Mapping[WeightKey, Tensor], seed: int = 0) -> Network:
        """Build a network with each block of `weights` whose shape still fits, and initialize the rest from `seed`."""
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            torch.default_generator.manual_seed(seed)
            network = cls(layout)
            for key, parameter, span in network.iter_weight_blocks():
                if weights and key[0] == "content":
                    parameter.data[span] = 0  # Fields and features added to a trained model start with no effect.
                if key in weights:
                    copy_overlapping_rows(parameter.data[span], weights[key])
        return network.eval()

    @property
    def device(self) -> torch.device:
        return self.encoders[ROOT].dense.weight.device

    def set_device(self, device: str, compiled: bool) -> None:
        """Move to `device` and, if `compiled`, compile the feed-forward blocks, whose graph never changes."""
        self.to(device)
        self.placement = device, compiled
        for encoder in self.encoders.values():
            encoder.choose_table_gradient()
        for module in self.modules():
            if compiled and isinstance(module, FeedForward):
                module.compile(dynamic=True)

    def set_default_dropout(self, rate: float) -> None:
        """Set the dropout rate of the summaries for which the schema declares none."""
        for module in self.modules():
            if isinstance(module, AttentionReducer) and module.declared_dropout is None:
                module.dropout = rate

    def iter_weight_blocks(self) -> Iterator[WeightBlock]:
        """Yield each block once, including an embedder that an encoder and a decoder share."""
        modules: list[Encoder | Decoder] = [*self.encoders.values(), *self.decoders.values()]
        yield from {block.key: block for module in modules for block in module.iter_weight_blocks()}.values()

    def export_weights(self, of: Callable[[Tensor], Tensor | None] = Tensor.detach) -> Weights:
        """Return views of the weight blocks, or of the tensors of the same shape that `of` maps parameters to."""
        blocks = ((key, of(parameter), span) for key, parameter, span in self.iter_weight_blocks())
        return {key: tensor[span] for key, tensor, span in blocks if tensor is not None}

    def encode(self, batch: Batch) -> EncoderOutputs:
        """Embed and join the items, then encode the branches from the deepest to the root."""
        embeddings = {address: encoder.embed(batch.levels[address]) for address, encoder in self.encoders.items()}
        joined = embeddings
        if batch.joins is not None:
            for _ in range(self.layout.join_hops):
                joined = embeddings | self.exchange_messages(embeddings, joined, batch.joins)
        outputs: EncoderOutputs = {}
        for address, encoder in reversed(self.encoders.items()):
            outputs[address] = encoder.forward(joined[address], batch.levels, outputs)
        return outputs

    def exchange_messages(
        self, receivers: Mapping[Address, Tensor], senders: Mapping[Address, Tensor], joins: JoinIndices
    ) -> dict[Address, Tensor]:
        """Add to each receiving item, for each of its joins, the mean message of the matching senders."""
        messages = concat_tensors(
            [
                F.linear(senders[address], encoder.send.weight).view(-1, MESSAGE_WIDTH)
                for address, encoder in self.encoders.items()
                if encoder.level.join_sources
            ]
        ).float()
        sums = messages.new_zeros(joins.mean_weights.shape[0], MESSAGE_WIDTH).index_add_(0, joins.group_index, messages)
        means = concat_tensors(
            [sums * joins.mean_weights, *(compute_prefix_means(messages, scan) for scan in joins.scans)]
        )
        joined = {}
        for address, index in joins.gather_index.items():
            weight = self.encoders[address].receive.weight
            joined[address] = torch.addmm(
                receivers[address], means.index_select(0, index).view(-1, weight.shape[0]), weight
            )
        return joined

    def gather_memory(self, level: Address, outputs: EncoderOutputs, batch: Batch) -> Tensor | None:
        """Return what the items of each list share [P, M, D]: its summaries, and each ancestor's item and summaries.

        Summaries of a causal list, and everything computed from them, are left out.
        """
        parts, index, is_causal, width = [], None, False, self.layout.schema.d_model
        for address in (level, *reversed(level.ancestors)):
            output, layout = outputs[address], self.layout.levels[address]
            if address != level:
                parts.append(gather_rows(output.embeddings if is_causal else output.items, index).unsqueeze(1))
                if not layout.is_root:
                    index = gather_rows(batch.levels[address].parent, index)
            is_causal = is_causal or layout.branch.causal
            if layout.branch.reduction is not None and not is_causal:
                parts.append(gather_rows(output.sent.view(-1, layout.outputs, width), index))
        return concat_tensors(parts, 1) if parts else None

    def decode(self, outputs: EncoderOutputs, batch: Batch) -> dict[Address, Tensor]:
        """Return each target's hidden vectors [S, D] at its selected positions."""
        memories, hidden = {}, {}
        for address, target in batch.targets.items():
            level = self.layout.parents[address]
            if level not in memories:
                memories[level] = self.gather_memory(level, outputs, batch)
            items = gather_rows(outputs[level].items, target.item_index)
            hidden[address] = self.decoders[address].forward(items, memories[level], target.parent_index)
        return hidden

    def forward(self, batch: Batch) -> dict[Address, Tensor]:
        return self.decode(self.encode(batch), batch)

    def compute_loss(self, hidden: Mapping[Address, Tensor], batch: Batch) -> Tensor | None:
        """Return the weighted sum of the targets' losses, or None if the batch selects no position."""
        losses = [
            self.decoders[address].compute_loss(hidden[address], target) * self.layout.leaves[address].weight
            for address, target in batch.targets.items()
            if len(target.index)
        ]
        return sum(losses[1:], losses[0]) if losses else None


def compute_prefix_means(messages: Tensor, scan: CausalScan) -> Tensor:
    """Return, for each item of a causal list, the mean message of its group up to and including the item."""
    sums = messages.index_select(0, scan.message_index)
    for predecessors in scan.predecessors:
        sums = sums + F.pad(sums, (0, 0, 0, 1)).index_select(0, predecessors)
    return sums * scan.mean_weights
