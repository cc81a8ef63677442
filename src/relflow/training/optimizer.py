"""The default optimizer, and optimizer state as named blocks that survive vocabulary growth."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from relflow.batching.feature_layout import WeightKey
from relflow.nn.network import Network
from relflow.nn.weight_blocks import copy_overlapping_rows
from relflow.training.parameters import FlatParameters

BETAS = (0.9, 0.99)
EPSILON = 1e-8
WARMUP_STEPS = 30
MAX_GRADIENT_NORM = 1.0

type OptimizerBlocks = dict[WeightKey, dict[str, object]]


class AdamW:
    """AdamW with gradient clipping, which skips a step whose gradient is not finite. Only matrices are decayed.

    Sparse tables use RMSprop on the rows that have a gradient. This is no `torch.optim.Optimizer`, whose constructor
    imports `torch._dynamo`.
    """

    def __init__(self, parameters: FlatParameters) -> None:
        self.parameters = parameters
        self.learning_rate = self.weight_decay = 0.0
        self.exp_avg, self.exp_avg_sq = parameters.allocate_flat(), parameters.allocate_flat()
        # One step count for the matrices and one for the vectors, since each call of `adamw` increments its own.
        self.step_counts = [parameters.values.new_zeros(()) for _ in range(2)]
        views = zip(parameters.split_flat(self.exp_avg), parameters.split_flat(self.exp_avg_sq), strict=True)
        self.state: dict[Tensor, dict[str, Tensor]] = {
            parameter: {"exp_avg": mean, "exp_avg_sq": square, "step": self.step_counts[parameter.dim() < 2]}
            for parameter, (mean, square) in zip(parameters.dense, views, strict=True)
        }
        # [rows, 2]: each row's running mean square, and the bias correction of that mean.
        self.state |= {table: {"row_moments": table.new_zeros(len(table), 2)} for table in parameters.sparse}

    @torch.no_grad()
    def step(self) -> None:
        parameters = self.parameters
        norm = torch.linalg.vector_norm(parameters.gradient)
        gradient_scale, is_not_finite = (norm / MAX_GRADIENT_NORM).clamp(min=1), (norm * 0).nan_to_num(1)
        spans = slice(0, parameters.matrix_size), slice(parameters.matrix_size, len(parameters.values))
        for span, step_count, weight_decay in zip(spans, self.step_counts, (self.weight_decay, 0.0), strict=True):
            if span.start < span.stop:
                adamw(
                    [parameters.values[span]],
                    [parameters.gradient[span]],
                    [self.exp_avg[span]],
                    [self.exp_avg_sq[span]],
                    [],
                    [step_count],
                    fused=True,
                    grad_scale=gradient_scale,
                    found_inf=is_not_finite,
                    amsgrad=False,
                    beta1=BETAS[0],
                    beta2=BETAS[1],
                    lr=self.learning_rate,
                    weight_decay=weight_decay,
                    eps=EPSILON,
                    maximize=False,
                )
        for table in parameters.sparse:
            if table.grad is not None:
                self.update_rows(table, table.grad.coalesce(), gradient_scale.nan_to_num(1))

    def update_rows(self, table: Tensor, gradient: Tensor, gradient_scale: Tensor) -> None:
        """There is no momentum, which would go stale between a row's rare updates."""
        rows, values = gradient.indices()[0], gradient.values().nan_to_num(0, 0, 0) / gradient_scale
        moments = self.state[table]["row_moments"]
        observed = torch.stack([values.square().mean(1), torch.ones_like(values[:, 0])], 1)
        moments[rows] = updated = torch.lerp(moments[rows], observed, 1 - BETAS[1])
        scale = (updated[:, :1] / updated[:, 1:]).sqrt() + EPSILON
        table.index_add_(0, rows, values / scale, alpha=-self.learning_rate)


def export_optimizer_state(optimizer: AdamW | torch.optim.Optimizer, network: Network) -> OptimizerBlocks:
    blocks: OptimizerBlocks = {}
    for key, parameter, span in network.iter_weight_blocks():
        blocks[key] = {
            name: value[span] if isinstance(value, Tensor) and value.shape[:1] == parameter.shape[:1] else value
            for name, value in optimizer.state.get(parameter, {}).items()
        }
    return blocks


def restore_optimizer_state(
    optimizer: AdamW | torch.optim.Optimizer, network: Network, blocks: Mapping[WeightKey, Mapping[str, object]]
) -> None:
    for key, parameter, span in network.iter_weight_blocks():
        for name, value in blocks.get(key, {}).items():
            state = optimizer.state[parameter]
            if isinstance(optimizer, AdamW) and name not in state:
                continue  # The table has grown large enough for sparse updates.
            if not isinstance(value, Tensor):
                state[name] = value  # type: ignore[assignment]
            elif value.dim():
                if name not in state:
                    state[name] = parameter.new_zeros(len(parameter), *value.shape[1:])
                copy_overlapping_rows(state[name][span], value)
            else:
                state.setdefault(name, torch.empty_like(value, device=parameter.device)).copy_(value)
