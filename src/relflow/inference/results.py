"""The network's outputs, aligned with the items that they belong to."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from relflow.datatypes.base import Datatype
from relflow.encoding.flatten import FlattenedBatch
from relflow.inference.forward import PredictionBuffer, concat_parts
from relflow.schema.address import ROOT, Address

# N: items of the target's branch. S: positions that were predicted.


class TargetResult(NamedTuple):
    leaf: Datatype
    members: dict[str, pa.Array]  # [N] each, and null where nothing was predicted
    states: np.ndarray  # [S, states]: probabilities
    prediction_index: np.ndarray  # [N]: each item's index in S, or -1


def collect_results(
    flattened: FlattenedBatch, buffers: Mapping[Address, PredictionBuffer], untrained: Collection[Address]
) -> dict[Address, TargetResult]:
    """Return the targets that have a public result. An `untrained` target is predicted nowhere."""
    results = {}
    for address, buffer in buffers.items():
        leaf, level = flattened.read_plan.schema.requests[address], address.parent
        if buffer.members[0] and isinstance(leaf, Datatype):
            size = int(flattened.levels[level].offsets[-1])
            excluded = flattened.null_root_mask if level == ROOT else None
            members, index = buffer.columns(size, np.ones(size, bool) if address in untrained else excluded)
            results[address] = TargetResult(leaf, members, concat_parts(buffer.states), index)
    return results
