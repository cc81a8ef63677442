"""Building blocks: stacked weight matrices, embedding lookups, RMS normalization and the gated feed-forward block."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relflow.batching.feature_layout import WeightKey, compute_spans
from relflow.nn.weight_blocks import WeightBlock

# T: tokens. N: items. L: lookups per item. D: model width.

# Added before RMS normalization, so that a row of zeros has a nonzero norm. A tensor is faster than a Python scalar.
NORM_OFFSET = torch.tensor(3e-3)
# For fewer lookups, the fixed cost of `embedding_bag` exceeds that of a gather and a sum.
MIN_BAG_LOOKUPS = 128


class BlockEmbedding(nn.Embedding):
    """One matrix made of named blocks of rows, so that one product or lookup serves every field of a level."""

    def __init__(self, sizes: Mapping[WeightKey, int], width: int, first: int = 0) -> None:
        row_count = first + sum(sizes.values())
        super().__init__(row_count, width, _weight=torch.zeros(row_count, width))
        self.spans = compute_spans(sizes, first)

    def iter_weight_blocks(self, prefix: str = "") -> Iterator[WeightBlock]:
        return (WeightBlock((prefix + key[0], *key[1:]), self.weight, span) for key, span in self.spans.items())

    def sum_rows(self, rows: Tensor) -> Tensor:
        """Return the sum [N, D] of the rows [N, L]. Row 0 gets no gradient, so it stays zero."""
        if not torch.is_grad_enabled():
            weight = self.weight.detach()
            is_small = rows.numel() < MIN_BAG_LOOKUPS
            return F.embedding(rows, weight).sum(1) if is_small else F.embedding_bag(rows, weight, mode="sum")
        sums: Tensor = SumRows.apply(self.weight, rows, self.sparse)
        return sums


class SumRows(torch.autograd.Function):
    """`embedding_bag` with `padding_idx=0`, whose own backward pass is much slower."""

    @staticmethod
    def forward(context: Any, table: Tensor, rows: Tensor, sparse: bool) -> Tensor:
        context.rows, context.shape, context.sparse = rows, table.shape, sparse
        return F.embedding_bag(rows, table.detach(), mode="sum")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        rows = context.rows.flatten()
        row_gradients = gradient[:, None].expand(*context.rows.shape, -1).flatten(0, 1)
        if context.sparse:
            row_gradients = row_gradients * (rows > 0)[:, None]
            return torch.sparse_coo_tensor(rows[None], row_gradients, context.shape, check_invariants=False), None, None
        table_gradient = gradient.new_zeros(context.shape).index_add_(0, rows, row_gradients)
        table_gradient[0].zero_()
        return table_gradient, None, None


def make_zero_linear(in_features: int, out_features: int, bias: bool = False) -> nn.Linear:
    """Return a zero-initialized layer, so that adding it to a model changes no output until it is trained."""
    layer = nn.Linear(in_features, out_features, bias=bias)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def normalize_rms(x: Tensor) -> Tensor:
    """Scale each row of `x` [T, D] to a mean square of one."""
    row_count, width = x.shape
    if x.is_cpu and row_count:
        # `rms_norm` has no fused CPU kernel. This private one computes the same, and saves over 3% of a step.
        return torch._weight_norm(x + NORM_OFFSET, x.new_full((row_count, 1), width**0.5))
    return F.rms_norm(x + NORM_OFFSET, (width,), eps=1e-20)


def apply_dropout(x: Tensor, rate: float | None, training: bool) -> Tensor:
    return F.dropout(x, rate) if rate and training else x


def concat_tensors(parts: list[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def gather_rows(x: Tensor, index: Tensor | None) -> Tensor:
    return x if index is None else x.index_select(0, index)


class FeedForward(nn.Module):
    """A pre-normalized residual SwiGLU block with `multiplier * width` hidden units, gates included."""

    def __init__(self, width: int, multiplier: int, dropout: float | None) -> None:
        super().__init__()
        gate_count = (multiplier * width + 1) // 2
        self.up = nn.Linear(width, 2 * gate_count)
        self.down = make_zero_linear(gate_count, width)
        self.dropout = dropout

    def get_weights(self) -> dict[str, Tensor]:
        return {"up.weight": self.up.weight, "up.bias": self.up.bias, "down.weight": self.down.weight}

    def forward(self, x: Tensor) -> Tensor:
        up = self.up
        gates, values = F.linear(normalize_rms(x), up.weight, up.bias).chunk(2, 1)
        hidden = apply_dropout(F.silu(gates) * values, self.dropout, self.training)
        return torch.addmm(x, hidden, self.down.weight.t())
