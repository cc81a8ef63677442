"""The metrics that training logs. Each value's scores are kept, so results depend on neither batches nor processes."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from relflow.batching.batch import Batch
from relflow.datatypes.metrics import compute_weighted_mean
from relflow.evaluation.scoring import (
    PartialScores,
    Scores,
    compute_content_scores,
    concat_scores,
    score_target,
    select_scores,
)
from relflow.nn.network import Network
from relflow.schema.address import Address


class MetricAccumulator:
    def __init__(self) -> None:
        self.parts: dict[Address, list[Scores]] = defaultdict(list)

    def add(self, network: Network, hidden: Mapping[Address, Tensor], batch: Batch) -> None:
        for address, target in batch.targets.items():
            if len(target.index):
                scores = score_target(network.decoders[address], hidden[address], target, compute_content_scores)
                del scores["surprise.state"]
                self.parts[address].append(scores)

    def compute_metrics(self, network: Network, stage: str) -> dict[str, float]:
        """Return `loss/<stage>` and each target's `.<address>/<stage>.<metric>`, or nothing if no value was scored."""
        metrics: dict[str, float] = {}
        total_loss = 0.0
        for address in filter(self.parts.get, network.decoders):
            scores, decoder = concat_scores(self.parts[address]), network.decoders[address]
            weights, is_valued = scores.pop("weight"), scores.pop("is_valued")
            means = {
                name: compute_weighted_mean(scores.pop(name), weights) for name in ("loss.state", "accuracy.state")
            }
            content_scores = PartialScores(int(is_valued.sum()), select_scores(scores, is_valued))
            means["loss.content"] = compute_weighted_mean(content_scores["loss.content"], weights[is_valued])
            means |= decoder.leaf.compute_metrics(content_scores, weights[is_valued], decoder.field_state)
            metrics |= {f".{address.dotted}/{stage}.{name}": value for name, value in means.items()}
            total_loss += decoder.leaf.weight * float(np.nansum([means["loss.state"], means["loss.content"]]))
        return {f"loss/{stage}": total_loss, **dict(sorted(metrics.items()))} if metrics else {}
