"""Self-attention within lists that are packed into windows."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relflow.batching.packing import Bucket, PackingPlan
from relflow.nn.layers import apply_dropout, concat_tensors, make_zero_linear, normalize_rms

# M: cells of all windows. W: windows of a bucket. L: their width. H: heads. D: model width.

# On a CPU, batched matrix products are faster than the fused attention kernel for many narrow windows.
UNFUSED_WIDTHS = range(4, 25)
MIN_UNFUSED_WINDOWS = 16


def split_buckets(cells: Tensor, buckets: list[Bucket]) -> list[Tensor]:
    return [cells] if len(buckets) == 1 else list(cells.split([count * width for count, width in buckets]))


def build_attention_biases(plan: PackingPlan) -> list[Tensor | None]:
    """Return each bucket's additive mask, broadcastable to [W, H, L, L], or None if it needs none."""
    if plan.key_starts is None or plan.key_stops is None:
        return [None if plan.key_bias is None else plan.key_bias.view(-1, 1, 1, plan.buckets[0].width)]
    biases: list[Tensor | None] = []
    first_cell = 0
    for window_count, width in plan.buckets:
        cells = slice(first_cell, first_cell := first_cell + window_count * width)
        blocked = torch.full((width + 1, width), -torch.inf, device=plan.key_starts.device)
        # Row i of the lower triangle blocks the columns before i, and row i of the upper one those from i on.
        bias = blocked.tril(-1).index_select(0, plan.key_starts[cells])
        bias = bias.add_(blocked.triu().index_select(0, plan.key_stops[cells])).view(window_count, 1, width, width)
        biases.append(bias if plan.key_bias is None else bias.add_(plan.key_bias[cells].view(-1, 1, 1, width)))
    return biases


class SelfAttention(nn.Module):
    """A pre-normalized residual block of multi-head, grouped-query or multi-query attention."""

    def __init__(self, width: int, head_count: int, mode: str, causal: bool, dropout: float | None) -> None:
        super().__init__()
        key_head_count = {"mha": head_count, "gqa": head_count // 2, "mqa": 1}[mode]
        self.head_counts, self.head_width = (head_count, key_head_count, key_head_count), width // head_count
        self.is_grouped, self.causal, self.dropout = key_head_count < head_count, causal, dropout
        self.qkv = nn.Linear(width, sum(self.head_counts) * self.head_width, bias=False)
        self.output = make_zero_linear(width, width)

    def get_weights(self) -> dict[str, Tensor]:
        return {"qkv.weight": self.qkv.weight, "output.weight": self.output.weight}

    def forward(self, cells: Tensor, buckets: list[Bucket], biases: list[Tensor | None]) -> Tensor:
        normalized = normalize_rms(cells)
        if buckets[0].width == 1 and not self.is_grouped:
            # A token that attends only to itself needs no query or key.
            attended = F.linear(normalized, self.qkv.weight[-cells.shape[1] :])
        else:
            projections = split_buckets(F.linear(normalized, self.qkv.weight), buckets)
            attended = concat_tensors(list(map(self.attend_bucket, projections, buckets, biases, strict=True)))
        return torch.addmm(cells, apply_dropout(attended, self.dropout, self.training), self.output.weight.t())

    def attend_bucket(self, projections: Tensor, bucket: Bucket, bias: Tensor | None) -> Tensor:
        """Map one bucket's queries, keys and values [W * L, ...] to its outputs [W * L, D]."""
        heads = projections.view(*bucket, -1, self.head_width).split_with_sizes(self.head_counts, 2)
        queries, keys, values = [part.transpose(1, 2) for part in heads]
        prefers_unfused = bucket.width in UNFUSED_WIDTHS and bucket.window_count >= MIN_UNFUSED_WINDOWS
        if prefers_unfused and bias is not None and bias.is_cpu and not self.is_grouped:
            attended = torch.add(bias, queries @ keys.mT, alpha=self.head_width**-0.5).softmax(3) @ values
        else:
            attended = F.scaled_dot_product_attention(
                queries, keys, values, bias, is_causal=self.causal and bias is None, enable_gqa=self.is_grouped
            )
        return attended.transpose(1, 2).reshape(projections.shape[0], -1)
