"""Time: a timestamp as elapsed time."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from relflow.datatypes.base import Column
from relflow.datatypes.capabilities import ScalarType, TemporalType
from relflow.datatypes.reservoir import Reservoir
from relflow.datatypes.scaling import (
    PIECEWISE_LINEAR_BINS,
    SCALE_FEATURE_COUNT,
    UNFITTED_SCALE,
    Scale,
    fit_extension,
    fit_scale,
)
from relflow.datatypes.timestamps import DAY, MAX_SECONDS, MIN_SECONDS, TimestampState, TimestampType
from relflow.schema.options import Flag

# Features, in order: sines and cosines of the time of day and of week; unless the field is the cutoff, the age,
# the gap and a flag for a list's first item; the trend, if enabled; and each extension.
WEEKLY_FREQUENCIES = np.array([[7], [14], [1], [2]], np.float32) * np.float32(2 * np.pi)
AGE_START = 2 * len(WEEKLY_FREQUENCIES)
GAP_START = AGE_START + SCALE_FEATURE_COUNT
FIRST_ITEM_INDEX = GAP_START + SCALE_FEATURE_COUNT
# Bounds a predicted age, in asinh units.
MAX_SCALED_AGE = 40

type Quantity = Literal["age", "gap", "trend"]


@dataclass
class ScaleExtension:
    quantity: Quantity
    scale: Scale


@dataclass
class TimeState(TimestampState):
    # The median of the first training times. Trends count from it, as do ages in a record with no visible time.
    origin: float | None = None
    scales: dict[Quantity, Scale] = field(default_factory=dict)
    extensions: list[ScaleExtension] = field(default_factory=list)
    _reservoirs: dict[Quantity, Reservoir] = field(default_factory=lambda: defaultdict(Reservoir), compare=False)


class Time(TimestampType, TemporalType, ScalarType):
    """A time, as its age at the record's cutoff, its gap to the previous item, and its position in the day and week.

    With no cutoff, ages count from the record's latest visible time. As a target, it predicts a time.

    Attributes:
        cutoff: Marks the root field that holds the record's reference time.
        future: Allows times after the cutoff, such as a due date that is known in advance.
        sort_key: `True` makes this the field that orders its list, and `False` says that it is unrelated to the order.
        trend: Also reads the absolute time, within the range of the training times.
        pattern: A `strptime` pattern for text that is not ISO 8601, `"%s"` for Unix seconds, or `"excel"`.
    """

    state_type = TimeState
    state_options = ("cutoff", "trend")

    trend: Flag = False

    def get_timestamps(self, raw: np.ndarray) -> np.ndarray:
        return raw[:, 0]

    def shift_timestamps(self, raw: np.ndarray, seconds: np.ndarray) -> np.ndarray:
        return np.asarray(raw + seconds[:, None])

    def get_age_rank(self, features: np.ndarray) -> np.ndarray:
        total = np.add.reduce(features[AGE_START : AGE_START + PIECEWISE_LINEAR_BINS])
        return np.asarray(total / PIECEWISE_LINEAR_BINS)

    def get_scaled_age(self, features: np.ndarray) -> np.ndarray:
        return features[AGE_START + PIECEWISE_LINEAR_BINS, :]

    def has_time_zone(self, state: TimeState) -> bool | None:
        return state.zone is not None if state.kind == "timestamp" else None

    def get_time_zone(self, state: TimeState) -> str | None:
        return state.zone

    def has_steps(self, state: TimeState) -> bool | None:
        return None if state.kind is None else state.kind == "steps"

    def learn(self, values: pa.Array, state: TimeState) -> None:  # type: ignore[override]
        super().learn(values, state)
        if state.origin is None:
            state.origin = float(np.median(self.encode(values, state)[:, 0]))

    def update_age_stats(
        self, timestamps: np.ndarray, reference: np.ndarray, gaps: np.ndarray, state: TimeState
    ) -> None:
        origin = state.origin or 0.0
        state._reservoirs["age"].add_finite_values(np.where(np.isnan(reference), origin, reference) - timestamps)
        state._reservoirs["gap"].add_finite_values(gaps)
        if self.trend:
            state._reservoirs["trend"].add_finite_values(timestamps - origin)

    def merge_state(self, state: TimeState, other: TimeState, base: TimeState) -> None:  # type: ignore[override]
        super().merge_state(state, other, base)
        for quantity, reservoir in other._reservoirs.items():
            state._reservoirs[quantity].merge_sample(reservoir)

    def keep_scales(self, state: TimeState) -> None:
        for quantity in state.scales:
            state._reservoirs.pop(quantity, None)

    def settle(self, state: TimeState) -> None:
        for quantity, reservoir in state._reservoirs.items():
            sample = reservoir.pop_rows()
            if quantity not in state.scales:
                if scale := fit_scale(sample, is_duration=quantity != "trend"):
                    state.scales[quantity] = scale
            elif quantity == "trend" or not self.cutoff:
                extensions = [extension.scale for extension in state.extensions if extension.quantity == quantity]
                if scale := fit_extension(sample, [state.scales[quantity], *extensions]):
                    state.extensions.append(ScaleExtension(quantity, scale))

    def n_features(self, state: TimeState) -> int:
        base_count = AGE_START if self.cutoff else FIRST_ITEM_INDEX + 1
        return base_count + SCALE_FEATURE_COUNT * (self.trend + len(state.extensions))

    def compute_time_features(
        self, raw: np.ndarray, reference: np.ndarray, gaps: np.ndarray | None, state: TimeState
    ) -> np.ndarray:
        features = np.zeros((self.n_features(state), len(raw)), np.float32)
        if state.kind != "steps":
            weeks = raw[:, 1] / (7 * DAY)
            angles = WEEKLY_FREQUENCIES * (weeks - np.floor(weeks)).astype(np.float32)
            np.sin(angles, out=features[: len(WEEKLY_FREQUENCIES)])
            np.cos(angles, out=features[len(WEEKLY_FREQUENCIES) : AGE_START])
        # Each quantity's first feature and values.
        quantities: dict[Quantity, tuple[int, np.ndarray]] = {}
        start = len(features) - SCALE_FEATURE_COUNT * len(state.extensions)
        if not self.cutoff:
            quantities["age"] = AGE_START, reference - raw[:, 0]
            if gaps is not None:
                features[FIRST_ITEM_INDEX] = is_first = np.isnan(gaps)
                quantities["gap"] = GAP_START, np.where(is_first, 0, gaps)
        if self.trend:
            quantities["trend"] = start - SCALE_FEATURE_COUNT, raw[:, 0] - (state.origin or 0.0)
        # With no margin, an age beyond those of training reads as the oldest one.
        for quantity, (first, values) in quantities.items():
            state.scales.get(quantity, UNFITTED_SCALE).featurizer.write_features(values[None], features[None, first:])
        for extension in state.extensions:
            if extension.quantity in quantities:
                values = quantities[extension.quantity][1]
                extension.scale.extension_featurizer.write_features(values[None], features[None, start:])
            start += SCALE_FEATURE_COUNT
        return features.T

    def n_outputs(self, state: TimeState) -> int:
        return 1

    def encode_target(self, raw: np.ndarray, state: TimeState) -> Tensor:
        return torch.tensor(raw[:, 0])

    def get_reference_times(self, output: Tensor, state: TimeState) -> Tensor:
        return output[:, 1].nan_to_num(state.origin or 0.0)

    def loss(self, output: Tensor, answer: Tensor, state: TimeState) -> Tensor:
        scale = state.scales.get("age", UNFITTED_SCALE)
        scaled_age = ((self.get_reference_times(output, state) - answer) / scale.spread).asinh()
        return (output[:, 0] - (scaled_age - scale.asinh_mean) / scale.asinh_std).abs().float()

    def predict_scalar(self, output: Tensor, state: TimeState) -> Tensor:
        scale = state.scales.get("age", UNFITTED_SCALE)
        scaled_age = (output[:, 0] * scale.asinh_std + scale.asinh_mean).clamp(-MAX_SCALED_AGE, MAX_SCALED_AGE)
        times = self.get_reference_times(output, state) - scale.spread * scaled_age.sinh()
        return (
            times.clamp(-(2**62), 2**62) if state.kind == "steps" else times.clamp(MIN_SECONDS, MAX_SECONDS - 2 * DAY)
        )

    def compute_scores(self, output: Tensor, answer: Tensor, state: TimeState) -> dict[str, Tensor]:
        error = self.predict_scalar(output, state) - answer
        return {"mae.content": error.abs(), "rmse.content": error.square()}

    def decode(self, output: Tensor, state: TimeState) -> dict[str, Column]:
        times = self.predict_scalar(output, state).numpy()
        if state.kind == "steps":
            return {"content": times.round().astype(np.int64)}
        zone = "UTC" if state.kind == "unix" else state.zone
        return {"content": pa.array((times * 1e6).astype(np.int64), pa.timestamp("us", zone))}

    def flatten_prediction(
        self, members: Mapping[str, pa.Array], state: TimeState, threshold: float | None
    ) -> dict[str, pa.Array]:
        times = members["content"]
        return {"": pc.round_temporal(times, unit="day").cast(pa.date32()) if state.kind == "date" else times}
