"""A copy mechanism: a learned logit bonus for the labels that a record's inputs hold."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relflow.datatypes.capabilities import CopySource, DatatypeModule
from relflow.ragged import concat_ranges

# S: targets. V: labels. C: candidates of the target that has the most. D: model width.

# Multiplies the biases, which must move by several logits in few steps.
BIAS_GAIN = 32.0


class CopyLayer(DatatypeModule):
    """From the context: a shift of all logits, a bonus for candidates, and a bonus for their log counts."""

    def __init__(self, width: int, label_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(3, width))
        self.bias = nn.Parameter(torch.tensor([0.0, math.log(max(label_count, 1)) / 2 / BIAS_GAIN, 0.0]))

    def get_weights(self) -> dict[str, Tensor]:
        return {"weight": self.weight, "bias": self.bias}

    def forward(self, logits: Tensor, context: Tensor, ids: Tensor, counts: Tensor) -> Tensor:
        """Return `logits` [S, V] adjusted for candidate `ids` [S, C], whose `counts` [S, C] are 0 in the padding."""
        shift, bonus, slope = F.linear(context, self.weight, BIAS_GAIN * self.bias).float().chunk(3, 1)
        return (logits + shift).scatter_add(1, ids, (counts > 0) * (bonus + slope * counts.clamp(min=1).log()))


def find_copy_candidates(
    sources: Sequence[CopySource], label_hashes: np.ndarray, label_order: np.ndarray, target_count: int
) -> tuple[Tensor, Tensor]:
    """Return the ids [S, C] and the counts [S, C] of the known labels that each target's sources hold.

    `label_order` sorts `label_hashes` [V].
    """
    label_count, pairs = len(label_hashes), [np.zeros(0, np.int64)]
    for source in sources if label_count else ():
        value_index, hashes = source.leaf.get_copyable_labels(source.raw, source.state)
        ids = label_order[np.minimum(label_hashes.searchsorted(hashes, sorter=label_order), label_count - 1)]
        is_known = label_hashes[ids] == hashes
        ids, groups = ids[is_known], source.value_groups[value_index[is_known]]
        starts = groups.searchsorted(source.target_groups)
        lengths = groups.searchsorted(source.target_groups, "right") - starts
        pairs.append(np.arange(target_count).repeat(lengths) * label_count + ids[concat_ranges(starts, lengths)])
    distinct_pairs, counts = np.unique(np.concatenate(pairs), return_counts=True)
    rows, ids = distinct_pairs // max(label_count, 1), distinct_pairs % max(label_count, 1)
    columns = np.arange(len(rows)) - rows.searchsorted(rows)
    shape = target_count, columns.max(initial=0) + 1
    padded_ids, padded_counts = np.zeros(shape, np.int64), np.zeros(shape, np.float32)
    padded_ids[rows, columns], padded_counts[rows, columns] = ids, counts
    return torch.from_numpy(padded_ids), torch.from_numpy(padded_counts)
