"""Reductions: from the tokens of each list to a few summary vectors."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relflow.batching.batch import LevelBatch, TokenBatch
from relflow.batching.feature_layout import LevelLayout
from relflow.batching.position_encoding import POOLING_POSITION_ROWS
from relflow.nn.layers import BlockEmbedding, FeedForward, apply_dropout
from relflow.nn.weight_blocks import WeightBlock, iter_named_blocks
from relflow.schema.address import Address
from relflow.schema.nodes import Attention, Branch

# P: lists. T: tokens. D: model width. O: outputs. H: heads. G: weightings of the tokens.

AGE_WINDOW_COUNT = 3
# Scores are clipped to this magnitude, so that the softmax needs no per-list maximum.
SCORE_LIMIT = 15.0
# Multiplies the parameters of position and age biases, which raises their effective learning rate.
BIAS_GAIN = 8.0
# Sums saturate at this multiple of a typical list's, so that a few very long lists do not dominate training.
SATURATION_RATIO = 8.0


def compute_weighted_sums(x: Tensor, weights: Tensor, tokens: TokenBatch) -> tuple[Tensor, Tensor]:
    """For weights [G, T], return each list's sums of its present tokens [G, P, D] and of their weights [G, P, 1]."""
    group_count, list_count = weights.shape[0], tokens.list_count
    weights = weights.float() if tokens.present is None else weights * tokens.present
    if list_count == 1:
        return torch.mm(weights, x).unsqueeze(1), weights.sum(1).view(-1, 1, 1)
    weight_sums = weights.new_zeros(group_count, list_count).index_add_(1, tokens.parent_index, weights).unsqueeze(2)
    if not tokens.count:
        return weight_sums.expand(-1, -1, x.shape[1]), weight_sums
    x = x.float()
    token_index, groups = torch.arange(tokens.count, device=x.device), torch.arange(group_count, device=x.device)
    bag_starts = torch.add(tokens.list_starts, groups.unsqueeze(1), alpha=tokens.count).view(-1)
    sums = F.embedding_bag(
        token_index.expand(group_count, -1).reshape(-1),
        x.detach(),
        bag_starts,
        mode="sum",
        per_sample_weights=weights.reshape(-1),
    )
    if x.requires_grad:
        bag_index = torch.add(tokens.parent_index.unsqueeze(1), groups, alpha=list_count)
        sums = AttachTokenGradient.apply(sums, x, weights.detach(), bag_index)
    return sums.view(group_count, list_count, -1), weight_sums


class AttachTokenGradient(torch.autograd.Function):
    """Passes on `sums`, and gives `x` its gradient as a second `embedding_bag`, whose own backward pass sorts."""

    @staticmethod
    def forward(context: Any, sums: Tensor, x: Tensor, weights: Tensor, bag_index: Tensor) -> Tensor:
        context.save_for_backward(weights, bag_index)
        return sums.view_as(sums)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (weights, bag_index), gradient = context.saved_tensors, gradient.contiguous()
        return gradient, F.embedding_bag(bag_index, gradient, mode="sum", per_sample_weights=weights.t()), None, None


class MeanPool(nn.Module):
    def forward(self, x: Tensor, batch: LevelBatch) -> Tensor:
        sums, counts = compute_weighted_sums(x, x.new_ones(1, batch.tokens.count), batch.tokens)
        return (sums / counts.clamp(min=1)).squeeze(0)


class AgeWindows(nn.Module):
    """The pooling parameters of one time field: an age bias for each head, and soft thresholds on age."""

    def __init__(self, head_count: int) -> None:
        super().__init__()
        self.decays = nn.Parameter(torch.linspace(0, -0.75, head_count))
        # Ages are centred training ranks, so the windows start at about the most recent 8%, 25% and 55%.
        self.thresholds = nn.Parameter(torch.tensor([-0.42, -0.25, 0.05]))
        self.sharpness = nn.Parameter(torch.full((AGE_WINDOW_COUNT,), 0.4))

    def get_weights(self) -> dict[str, Tensor]:
        return {"decays": self.decays, "spans": self.thresholds, "sharpness": self.sharpness}

    def compute_gates(self, age_ranks: Tensor) -> Tensor:
        """Return how far each token is inside each window [AGE_WINDOW_COUNT, T], from 0 to 1."""
        slopes = (BIAS_GAIN * self.sharpness).exp().unsqueeze(1)
        return ((self.thresholds.unsqueeze(1) - age_ranks) * slopes).sigmoid()


class AttentionPool(nn.Module):
    """One pooling layer: softmax heads give weighted means, and sigmoid gates give sums and counts."""

    squared_typical_length: Tensor

    def __init__(self, level: LevelLayout, reduction: Attention, width: int, typical_length: float) -> None:
        super().__init__()
        head_count = reduction.n_heads or level.branch.n_heads
        self.output_count, self.softmax_count = reduction.n_outputs, reduction.n_outputs * head_count
        self.register_buffer("squared_typical_length", torch.tensor(typical_length**2), persistent=False)
        # One score for each softmax, and one for the gate.
        self.score = nn.Linear(width, self.softmax_count + 1, bias=False)
        position_shape = len(POOLING_POSITION_ROWS), self.softmax_count + 1
        self.position_bias = nn.Parameter(torch.zeros(position_shape)) if reduction.position else None
        # Each head is initialized to select its own slice of the pooled vector.
        slices = torch.eye(width).unflatten(1, (head_count, -1)).transpose(0, 1)
        self.values = nn.Parameter(slices.repeat(reduction.n_outputs, 1, 1))  # [O * H, D, D / H]
        self.age_windows = {time: AgeWindows(self.softmax_count) for time in level.times}
        self.age_window_modules = nn.ModuleList(self.age_windows.values())
        gate_counts = {("totals", level.address): 1} | {
            ("window_totals", time): AGE_WINDOW_COUNT for time in level.times
        }
        # The number of root tokens is constant, unless a branch routes its slots there.
        has_routed_child = any(isinstance(child, Branch) and child.reduction is None for child in level.branch.fields)
        self.totals: BlockEmbedding | None = None
        if not level.is_root or has_routed_child:
            self.totals = BlockEmbedding({key: count * (width + 2) for key, count in gate_counts.items()}, width)

    def iter_weight_blocks(self, prefix: str, address: Address) -> Iterator[WeightBlock]:
        yield from iter_named_blocks(prefix, address, {"values": self.values, "score.weight": self.score.weight})
        if self.position_bias is not None:
            yield WeightBlock((f"{prefix}position_bias", address), self.position_bias)
        for time, windows in self.age_windows.items():
            yield from iter_named_blocks(f"{prefix}windows.", time, windows.get_weights())
        if self.totals is not None:
            yield from self.totals.iter_weight_blocks(prefix)

    def forward(self, x: Tensor, batch: LevelBatch) -> Tensor:
        """Return the summaries [P * O, D] of tokens [T, D]."""
        tokens, totals, width = batch.tokens, self.totals, x.shape[1]
        if tokens.is_singleton and totals is None:
            return torch.bmm(x.expand(self.softmax_count, -1, -1), self.values).transpose(0, 1).reshape(-1, width)
        features, position_bias = tokens.pooling_features, self.position_bias
        scores = torch.mm(self.score.weight, x.t())
        if position_bias is not None:
            positions = features[: len(POOLING_POSITION_ROWS)] if self.age_windows else features
            scores = torch.addmm(scores, position_bias.t(), positions, alpha=BIAS_GAIN)
        scores, gate_scores = scores.float().split_with_sizes([self.softmax_count, 1])
        if totals is None:
            return self.project_means(*compute_weighted_sums(x, compute_clipped_exp(scores), tokens))
        gate = gate_scores.sigmoid()
        gates = [gate + gate]
        for index, windows in enumerate(self.age_windows.values()):
            row = len(POOLING_POSITION_ROWS) + 2 * index
            age_ranks, is_visible = features[row], features[row + 1]
            scores = torch.addr(scores, windows.decays, age_ranks, alpha=BIAS_GAIN)
            gates.append(windows.compute_gates(age_ranks) * (is_visible * gates[0]))
        all_sums, weight_sums = compute_weighted_sums(x, torch.cat([compute_clipped_exp(scores), *gates]), tokens)
        sizes = [self.softmax_count, all_sums.shape[0] - self.softmax_count]
        (head_sums, sums), (normalizers, counts) = all_sums.split_with_sizes(sizes), weight_sums.split_with_sizes(sizes)
        if batch.length_scale is not None:
            sums, counts = sums * batch.length_scale, counts * batch.length_scale
        scale = torch.addcmul(self.squared_typical_length, counts, counts, value=SATURATION_RATIO**-2).rsqrt()
        amounts = torch.cat([sums * scale, counts * scale, counts.log1p()], 2).transpose(0, 1).flatten(1)
        means = self.project_means(head_sums, normalizers)
        if self.output_count == 1:
            return torch.addmm(means, amounts, totals.weight)
        return (means.view(-1, self.output_count, width) + torch.mm(amounts, totals.weight).unsqueeze(1)).view(
            -1, width
        )

    def project_means(self, sums: Tensor, normalizers: Tensor) -> Tensor:
        """Map each head's weighted sum [O * H, P, D] to its slice of the summaries [P * O, D]."""
        heads = torch.bmm(sums, self.values) / normalizers.clamp(min=1e-12)
        return heads.transpose(0, 1).reshape(-1, sums.shape[2])


def compute_clipped_exp(scores: Tensor) -> Tensor:
    return F.hardtanh(scores, -SCORE_LIMIT, SCORE_LIMIT).exp()


class AttentionReducer(nn.Module):
    """Pooling layers, each after the first applied to the tokens' residuals from the summaries so far."""

    def __init__(self, level: LevelLayout, reduction: Attention, width: int, typical_length: float) -> None:
        super().__init__()
        self.pools = [AttentionPool(level, reduction, width, typical_length) for _ in range(reduction.n_layers)]
        self.feed_forward_blocks = [FeedForward(width, 1, None) for _ in range(reduction.n_layers - 1)]
        self.blocks = nn.ModuleList([*self.pools, *self.feed_forward_blocks])
        self.declared_dropout = level.branch.dropout if reduction.dropout is None else reduction.dropout
        self.dropout = self.declared_dropout

    def iter_weight_blocks(self, address: Address) -> Iterator[WeightBlock]:
        for index, pool in enumerate(self.pools):
            yield from pool.iter_weight_blocks(f"pooling.layers.{index}.", address)
        for index, block in enumerate(self.feed_forward_blocks):
            yield from iter_named_blocks(f"pooling.feed_forward_blocks.{index}.", address, block.get_weights())

    def forward(self, x: Tensor, batch: LevelBatch) -> Tensor:
        summaries = self.pools[0].forward(x, batch)
        for block, pool in zip(self.feed_forward_blocks, self.pools[1:], strict=True):
            means = summaries.view(-1, pool.output_count, x.shape[1]).mean(1)
            summaries = summaries + pool.forward(block(x - means.index_select(0, batch.tokens.parent_index)), batch)
        return apply_dropout(summaries, self.dropout, self.training)
