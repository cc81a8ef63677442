"""The embedding and the output head of a Cluster."""

from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relflow.datatypes.capabilities import DatatypeModule
from relflow.datatypes.cluster_adaptation import compute_centroids

# N: values. V: labels. K: columns, as many as the upper bound. G: groups. D: model width.

# Multiplies the learned logit offsets, so that Adam can move a label between columns within a few epochs.
OFFSET_GAIN = 32.0
# The logits of an inactive column, of the spare column beside a single cluster, and of a probability of zero.
INACTIVE_LOGIT, SPARE_LOGIT, MIN_LOGIT = -1e4, -3.0, -30.0
# The probability that regrouping gives a label's own column. The remainder keeps its gradient nonzero.
REGROUP_PROBABILITY = 0.9
# Scales the reconstruction gradient of an input's assignments, because reconstruction also separates labels by noise.
RECONSTRUCTION_GRADIENT_SCALE = 0.05


class ClusterEmbedding(DatatypeModule):
    """Each label's soft assignment to columns, and each column's vector."""

    base_logits: Tensor
    gate: Tensor
    usage: Tensor
    adherence: Tensor

    def __init__(self, label_count: int, bounds: tuple[int, int], width: int) -> None:
        super().__init__()
        lower, upper = bounds
        # A label's logits [V, K] are those of its last regrouping plus a learned offset.
        self.register_buffer("base_logits", torch.zeros(max(label_count, 1), upper))
        self.offsets = nn.Parameter(torch.zeros_like(self.base_logits))
        self.unavailable = nn.Parameter(torch.zeros(upper))
        self.projection = nn.Parameter(0.5 * torch.randn(upper, width))
        is_committed = torch.arange(upper) < lower
        self.register_buffer("gate", torch.where(is_committed, 0, INACTIVE_LOGIT))  # [K], added to all logits
        self.gate[1:2].clamp_(min=SPARE_LOGIT)  # With a single column, labels could not differ.
        self.register_buffer("usage", is_committed / lower)
        self.register_buffer("adherence", torch.zeros(1))

    def get_weights(self) -> dict[str, Tensor]:
        return {
            "base_logits": self.base_logits,
            "offsets": self.offsets,
            "unavailable": self.unavailable,
            "projection": self.projection,
            "gate": self.gate,
            "usage": self.usage,
            "adherence": self.adherence,
        }

    def load_weights(self, blocks: Mapping[str, Tensor | np.ndarray]) -> None:
        for name, block in blocks.items():
            self.get_weights()[name].data[: len(block)] = torch.as_tensor(block)

    def compute_assignments(self, ids: Tensor | None = None) -> Tensor:
        """Return the probabilities [N, K] of `ids`, or of all labels. A negative id has the unavailable assignment."""
        if ids is None:
            logits = self.base_logits + OFFSET_GAIN * self.offsets
        else:
            rows = ids.clamp(min=0)
            logits = self.base_logits[rows] + OFFSET_GAIN * self.offsets.index_select(0, rows)
            logits = logits.where(ids[:, None] >= 0, OFFSET_GAIN * self.unavailable)
        return (logits + self.gate).softmax(1)

    def forward(self, ids: Tensor) -> Tensor:
        return self.compute_assignments(ids) @ self.projection

    @torch.no_grad()
    def set_assignment(self, label_id: int, probabilities: Tensor) -> None:
        """Set one label's `probabilities` [K] and commit the columns that they use, without changing other labels."""
        is_activated = (probabilities > 0) & (self.gate != 0)
        self.base_logits += self.gate.clamp(min=MIN_LOGIT) * is_activated
        self.unavailable.add_(self.gate.clamp(min=MIN_LOGIT) * is_activated / OFFSET_GAIN)
        self.gate[is_activated] = 0
        self.base_logits[label_id], self.offsets[label_id] = probabilities.log().clamp(min=MIN_LOGIT), 0


class ClusterHead(DatatypeModule):
    """Outputs label logits [V], each its assignment's mix of the column logits, then cluster probabilities [K]."""

    prior: Tensor

    def __init__(self, embedding: ClusterEmbedding, prior: np.ndarray | float, is_input: bool) -> None:
        super().__init__()
        self.embedding, self.is_input = embedding, is_input
        column_count, width = embedding.projection.shape
        self.weight = nn.Parameter(torch.randn(column_count, width) / width**0.5)
        self.register_buffer("prior", torch.tensor(prior).float().view(-1), persistent=False)

    def get_weights(self) -> dict[str, Tensor]:
        return {"weight": self.weight}

    def get_embedder(self) -> ClusterEmbedding:
        return self.embedding

    def forward(self, context: Tensor, sampled_classes: tuple[Tensor, ...] | None = None) -> Tensor:
        assignments = self.embedding.compute_assignments(None if sampled_classes is None else sampled_classes[0])
        prior = self.prior if sampled_classes is None else self.prior[sampled_classes[0]] + sampled_classes[1]
        if self.is_input:
            assignments = assignments.detach().lerp(assignments, RECONSTRUCTION_GRADIENT_SCALE)
        logits = F.linear(F.linear(context, self.weight), assignments, prior)
        return torch.cat([logits, logits.detach().softmax(1) @ assignments.detach()], 1)

    def compute_label_vectors(self) -> Tensor:
        """Return the vectors [V, D] through which the assignments affect the network."""
        columns = self.embedding.projection if self.is_input else self.weight
        return (self.embedding.compute_assignments() @ columns).cpu().double()

    def regroup_labels(self, group_index: Tensor, weights: Tensor, columns: Tensor) -> None:
        """Give each group one of `columns` [G], so that its labels [V] get the mean of their previous vectors."""
        embedding, device = self.embedding, self.weight.device
        mixing, sizes = compute_centroids(embedding.compute_assignments().cpu().double(), weights, group_index)
        mixing = ((mixing - (1 - REGROUP_PROBABILITY) * mixing.mean(0)) / REGROUP_PROBABILITY).float().to(device)
        assignments = REGROUP_PROBABILITY * F.one_hot(group_index) + (1 - REGROUP_PROBABILITY) / len(columns)
        for vectors in (embedding.projection, self.weight):
            vectors[columns] = mixing @ vectors
        embedding.base_logits.zero_()[:, columns] = assignments.log().to(device)
        embedding.offsets.zero_()
        embedding.usage.zero_()[columns] = (sizes / sizes.sum()).float().to(device)
        embedding.unavailable[columns] = embedding.usage[columns].log() / OFFSET_GAIN
        embedding.gate.fill_(INACTIVE_LOGIT)[columns] = 0
