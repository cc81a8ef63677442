"""Quantile: a quantity, read and predicted by its rank among the training values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from relflow.datatypes.base import Column, Fitted
from relflow.datatypes.capabilities import MergeableType
from relflow.datatypes.number import NumericType, compute_distance
from relflow.datatypes.reservoir import Reservoir
from relflow.datatypes.scaling import MAX_EXTENSIONS, MAX_MAGNITUDE, PIECEWISE_LINEAR_BINS, needs_extension

KNOT_LEVELS = np.linspace(0, 1, 1025)
BIN_STARTS = np.arange(PIECEWISE_LINEAR_BINS, dtype=np.float32)[:, None]
BIN_MEANS = 1 - (BIN_STARTS + 0.5) / PIECEWISE_LINEAR_BINS
# A centered percentile times this has unit variance.
UNIT_VARIANCE_FACTOR = 12**0.5
# The ranks between two ranges, in which predictions stay at the older range's end. Outputs may overshoot that far.
RANGE_GAP = 0.5


@dataclass
class QuantileState:
    # Values in ascending order, and their ranks. The first fit has ranks 0 to 1.
    knots: np.ndarray | None = None
    knot_ranks: np.ndarray = field(default_factory=KNOT_LEVELS.copy)
    # Each range that a fit adds takes ranks from its start to one more, and has its own features.
    range_starts: list[float] = field(default_factory=lambda: [0.0])
    # Of the first fit's values.
    count: int = 0
    minimum: float | None = None
    maximum: float | None = None
    _reservoir: Reservoir = field(default_factory=Reservoir, compare=False)
    _midranks: tuple[np.ndarray, np.ndarray] | None = None


class Quantile(NumericType, MergeableType):
    """A quantity as its percentile in training. Predictions are single values in source units, within that range.

    Attributes:
        objective: `"mae"`, `"mse"` or `"huber"`, measured on percentiles.
    """

    state_type = QuantileState
    output_options = target_options = ("objective",)

    objective: Literal["mae", "mse", "huber"] = "mae"

    def encode(self, values: pa.Array, state: QuantileState) -> np.ndarray:
        raw = super().encode(values, state)
        return np.where(np.isfinite(raw), raw.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE), np.nan)

    def get_content_mask(self, raw: np.ndarray) -> np.ndarray:
        return np.isfinite(raw)

    def learn(self, values: pa.Array, state: QuantileState) -> None:
        raw = self.encode(values, state)
        raw = raw[np.isfinite(raw)]
        state._reservoir.add_rows(raw)
        if len(raw) and state.knots is None:
            state.minimum = float(raw.min(initial=np.inf if state.minimum is None else state.minimum))
            state.maximum = float(raw.max(initial=-np.inf if state.maximum is None else state.maximum))
            state.count += len(raw)

    def merge_state(self, state: QuantileState, other: QuantileState, base: QuantileState) -> None:
        state._reservoir.merge_sample(other._reservoir)
        state.count += other.count - base.count
        bounds = [bound for each in (state, other) for bound in (each.minimum, each.maximum) if bound is not None]
        state.minimum, state.maximum = min(bounds, default=None), max(bounds, default=None)

    def keep_scales(self, state: QuantileState) -> None:
        if state.knots is not None:
            state._reservoir.pop_rows()

    def settle(self, state: QuantileState) -> None:
        if not len(sample := state._reservoir.pop_rows()):
            return
        state._midranks = None
        if state.knots is None:
            state.knots = np.quantile(sample, KNOT_LEVELS, method="nearest")
            state.knots[[0, -1]] = state.minimum, state.maximum  # The sample may lack the extremes.
            return
        for end, outside in ((0, sample[sample < state.knots[0]]), (-1, sample[sample > state.knots[-1]])):
            if needs_extension(len(outside), len(sample)) and len(state.range_starts) <= MAX_EXTENSIONS:
                direction = 1 if end else -1
                gap_end = state.knot_ranks[end] + direction * RANGE_GAP
                start = gap_end + direction / PIECEWISE_LINEAR_BINS - (direction < 0)
                knots = np.quantile(outside, KNOT_LEVELS, method="nearest")
                ranks = np.concatenate([state.knot_ranks, [gap_end], start + KNOT_LEVELS])
                order = ranks.argsort()
                state.knots = np.concatenate([state.knots, [state.knots[end]], knots])[order]
                state.knot_ranks = ranks[order]
                state.range_starts.append(float(start))

    def compute_ranks(self, raw: np.ndarray, state: QuantileState) -> np.ndarray:
        """Return ranks [N]. A value that is repeated in training takes the middle of the ranks that it covers."""
        if state.knots is None:
            return np.full(len(raw), 0.5)
        if state._midranks is None:
            # A gap's knot repeats the end of a range, and must not move that value's rank.
            in_range = np.any([abs(state.knot_ranks - start - 0.5) <= 0.5 for start in state.range_starts], 0)
            values, inverse, counts = np.unique(state.knots[in_range], return_inverse=True, return_counts=True)
            state._midranks = values, np.bincount(inverse, state.knot_ranks[in_range]) / counts
        values, ranks = state._midranks
        return np.asarray(np.interp(raw, values, ranks, left=state.knot_ranks[0], right=state.knot_ranks[-1]))

    def n_features(self, state: QuantileState) -> int:
        return PIECEWISE_LINEAR_BINS * len(state.range_starts)

    def compute_features(self, raw: np.ndarray, state: QuantileState) -> np.ndarray:
        percentiles = (self.compute_ranks(raw, state) - np.array(state.range_starts)[:, None]).astype(np.float32)
        bins: np.ndarray = (PIECEWISE_LINEAR_BINS * percentiles[:, None] - BIN_STARTS).clip(0, 1) - BIN_MEANS
        return bins.reshape(self.n_features(state), len(raw)).T

    def n_outputs(self, state: QuantileState) -> int:
        return 1

    def encode_target(self, raw: np.ndarray, state: QuantileState) -> Tensor:
        return torch.from_numpy(np.stack([(self.compute_ranks(raw, state) - 0.5) * UNIT_VARIANCE_FACTOR, raw], 1))

    def loss(self, output: Tensor, answer: Tensor, state: QuantileState) -> Tensor:
        return compute_distance(self.objective, output[:, 0], answer[:, 0])

    def decode(self, output: Tensor, state: QuantileState) -> dict[str, Column]:
        knots = np.zeros(len(KNOT_LEVELS)) if state.knots is None else state.knots
        return {"content": np.interp(output[:, 0].numpy() / UNIT_VARIANCE_FACTOR + 0.5, state.knot_ranks, knots)}

    @classmethod
    def normalization(cls, model: Fitted | Mapping[str, QuantileState], address: str) -> dict[str, float | None]:
        """Return the count, minimum, median and maximum of the first fit's values. Before a fit, three are None."""
        state = cls.get_state(model, address)
        median = None if state.knots is None else float(np.interp(0.5, state.knot_ranks, state.knots))
        return {"count": state.count, "minimum": state.minimum, "median": median, "maximum": state.maximum}
