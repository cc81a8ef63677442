"""Number: a quantity, on any scale."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.nn.functional as F
from pydantic import AfterValidator, Field
from torch import Tensor

from relflow.datatypes.base import BadValue, Column, Fitted, is_number, is_text, make_struct_array
from relflow.datatypes.capabilities import Featurizer, MergeableType, ScalarType, StackedFeatureType
from relflow.datatypes.number_parsing import NUMBER_PATTERN, parse_number_strings
from relflow.datatypes.reservoir import Reservoir
from relflow.datatypes.scaling import (
    EXTENSION_MARGIN,
    MAX_MAGNITUDE,
    SCALE_FEATURE_COUNT,
    UNFITTED_SCALE,
    Jitter,
    Scale,
    ScaleFeaturizer,
    fit_extension,
    fit_scale,
    stack_parameters,
)
from relflow.datatypes.stats import DatatypeState
from relflow.datatypes.target_scale import TargetScale, extend_target_scale, fit_target_scale
from relflow.errors import DataError
from relflow.schema.options import sort_unique

# N: values. B: blocks of outputs. Q: quantile levels.

QuantileLevels = Annotated[tuple[Annotated[float, Field(gt=0, lt=1)], ...], AfterValidator(sort_unique)]
# In asinh units: how far beyond the training range the asinh feature follows a value.
ASINH_MARGIN = 2.0
# In standard deviations: the range of the linear feature.
LINEAR_LIMIT = 10.0
TWEEDIE_POWER = 1.5
LOG_LINK_OBJECTIVES = ("poisson", "tweedie")
# Bounds the logarithm of a predicted mean over the training mean.
MAX_LOG_RATIO = 30.0


class NumericType(ScalarType, abstract=True):
    """A type that reads one number, and reports errors in source units."""

    accepts = (is_number, pa.types.is_duration)
    expects = "numbers (convert the column, or declare a Category if these are labels)"

    def get_parse_type(self, state: DatatypeState) -> str:
        return "number"

    def validate_values(self, values: pa.Array) -> pa.Array:
        if is_text(values.type):
            # Report the value that is not numeric, in preference to a number that is only quoted.
            is_word = ~np.asarray(pc.match_substring_regex(values, r"^[-+0-9.eE]+$").fill_null(True))
            index = is_word.argmax() if is_word.any() else np.asarray(values.is_valid()).argmax()
            raise BadValue(int(index), f"{type(self).__name__} needs {self.expects}, not text")
        return super().validate_values(values)

    def encode(self, values: pa.Array, state: DatatypeState) -> np.ndarray:
        if pa.types.is_duration(values.type):
            return np.asarray(values.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s"))
        if pa.types.is_decimal(values.type):
            values = values.cast(pa.string()).cast(pa.float64())  # A direct cast is not correctly rounded.
        return np.asarray(values.to_numpy(zero_copy_only=False), np.float64)

    def get_scorable_mask(self, raw: np.ndarray) -> np.ndarray:
        return np.isfinite(raw)

    def predict_scalar(self, output: Tensor, state: DatatypeState) -> Tensor:
        return torch.as_tensor(self.decode(output, state)["content"])

    def compute_scores(self, output: Tensor, answer: Tensor, state: DatatypeState) -> dict[str, Tensor]:
        """The last column of `answer` holds the value in source units."""
        error = (self.predict_scalar(output, state) - answer[:, -1]).clamp(-MAX_MAGNITUDE, MAX_MAGNITUDE)
        return {"mae.content": error.abs(), "rmse.content": error.square(), "bias.content": error}


def compute_distance(objective: str, predicted: Tensor, expected: Tensor) -> Tensor:
    expected = expected.to(predicted.dtype)
    if objective == "huber":
        return F.huber_loss(predicted, expected, reduction="none")
    return (predicted - expected).abs() if objective == "mae" else (predicted - expected).square()


def compute_deviance(objective: str, log_mean: Tensor, expected: Tensor) -> Tensor:
    """Return the Poisson or Tweedie unit deviance [N], which is zero where `exp(log_mean) == expected`."""
    expected = expected.to(log_mean.dtype)
    if objective == "poisson":
        return 2 * (torch.xlogy(expected, expected) - expected * log_mean - expected + log_mean.exp())
    low, high = 1 - TWEEDIE_POWER, 2 - TWEEDIE_POWER
    return 2 * (
        expected**high / (low * high) - expected * (low * log_mean).exp() / low + (high * log_mean).exp() / high
    )


@dataclass
class NumberState:
    # Fixed by the first fit that has a value, as are `count`, `mean` and `variance`.
    scale: Scale | None = None
    count: int = 0
    mean: float = 0.0
    variance: float = 1.0
    # Scales for ranges that `scale` does not cover, oldest first.
    extensions: list[Scale] = field(default_factory=list)
    target: TargetScale = field(default_factory=TargetScale)
    has_negative_values: bool = False
    _reservoir: Reservoir = field(default_factory=Reservoir, compare=False)

    def add_moments(self, count: int, mean: float, variance: float) -> None:
        """Apply Chan's parallel update. A negative `count` removes values."""
        self.count += count
        weight, shift = count / self.count, mean - self.mean
        self.variance = max((1 - weight) * (self.variance + weight * shift**2) + weight * variance, 0.0)
        self.mean += weight * shift


class Number(NumericType, StackedFeatureType, MergeableType):
    """A quantity. It needs no scaling, and predictions are in source units.

    Attributes:
        objective: `"mae"` predicts the median, `"mse"` the mean, and `"huber"` a value in between. `"poisson"` and
            `"tweedie"` predict the mean of counts and of amounts with many zeros; both need values of 0 or more.
        quantiles: Levels such as `(0.1, 0.5, 0.9)` to predict beside `content`. They never cross.
        jitter: Training noise on visible inputs.
        pattern: For numbers held as strings: the number 1234.5 in their format, such as `"$1,234.5"`.
    """

    state_type = NumberState
    output_options = target_options = ("objective", "quantiles")
    input_options = ("jitter",)

    objective: Literal["mae", "mse", "huber", "poisson", "tweedie"] = "mae"
    quantiles: QuantileLevels = ()
    jitter: Jitter = Field(default_factory=Jitter)
    pattern: Annotated[str, Field(pattern=NUMBER_PATTERN)] | None = None

    def validate_values(self, values: pa.Array) -> pa.Array:
        if self.pattern and is_text(values.type):
            return parse_number_strings(values, self.pattern)
        return super().validate_values(values)

    def learn(self, values: pa.Array, state: NumberState) -> None:
        raw = self.encode(values, state)
        if (is_negative := np.isfinite(raw) & (raw < 0)).any():
            if self.objective in LOG_LINK_OBJECTIVES:
                raise BadValue(int(is_negative.argmax()), f'objective={self.objective!r} needs 0 or more (use "mse")')
            state.has_negative_values = True
        raw = raw[np.isfinite(raw)].clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
        state._reservoir.add_rows(raw)
        if state.scale is None and len(raw):
            state.add_moments(len(raw), float(raw.mean()), float(raw.var()))

    def merge_state(self, state: NumberState, other: NumberState, base: NumberState) -> None:
        state.has_negative_values |= other.has_negative_values
        state._reservoir.merge_sample(other._reservoir)
        if other.count > base.count:
            state.add_moments(other.count, other.mean, other.variance)
            state.add_moments(-base.count, base.mean, base.variance)

    def keep_scales(self, state: NumberState) -> None:
        if state.scale is not None:
            state._reservoir.pop_rows()

    def settle(self, state: NumberState) -> None:
        sample, previous_scale = state._reservoir.pop_rows(), state.scale
        state.scale = previous_scale or fit_scale(sample)
        if state.scale is None:
            return
        if previous_scale is None:
            state.target = replace(fit_target_scale(sample, state.scale), is_nonnegative=True)
        if state.has_negative_values:
            state.target = replace(state.target, is_nonnegative=False)
        if extension := fit_extension(sample, [state.scale, *state.extensions]):
            state.extensions.append(extension)
            if previous_scale is not None:
                state.target = extend_target_scale(state.target, sample, extension)

    def check_target(self, state: NumberState) -> None:
        if self.objective in LOG_LINK_OBJECTIVES and state.target.mean <= 0:
            raise DataError(f"{self.address} has objective={self.objective!r}, which needs a positive training mean.")

    def augment_inputs(self, raw: np.ndarray, state: NumberState, rng: np.random.Generator) -> np.ndarray:
        scale = state.scale if state.scale and self.jitter.normalize else UNFITTED_SCALE
        return self.jitter.add_noise(raw, rng, scale.mean, scale.std)

    def n_features(self, state: NumberState) -> int:
        return SCALE_FEATURE_COUNT * (1 + len(state.extensions)) + 1

    @classmethod
    def build_featurizer(cls, states: Sequence[NumberState]) -> Featurizer:
        scales = [state.scale or UNFITTED_SCALE for state in states]
        base = ScaleFeaturizer(scales, ASINH_MARGIN)
        extensions = [
            ScaleFeaturizer(group, EXTENSION_MARGIN)
            for group in zip(*(state.extensions for state in states), strict=True)
        ]
        mean, std = stack_parameters([(scale.mean, scale.std) for scale in scales], np.float64)
        lower, upper = -LINEAR_LIMIT * std, LINEAR_LIMIT * std

        def write_features(values: np.ndarray, output: np.ndarray) -> None:
            base.write_features(values, output)
            # A sum over a list needs a feature that is linear in the value.
            output[:, SCALE_FEATURE_COUNT] = np.minimum(np.maximum(values - mean, lower), upper) / std
            for index, extension in enumerate(extensions, 1):
                extension.write_features(values, output[:, index * SCALE_FEATURE_COUNT + 1 :])

        return write_features

    @property
    def levels(self) -> tuple[float, ...]:
        """The quantile levels of the first outputs. With `"mae"`, `content` is one; otherwise it is the last output."""
        return sort_unique((*self.quantiles, 0.5)) if self.objective == "mae" else self.quantiles

    def n_outputs(self, state: NumberState) -> int:
        return (len(self.levels) + (self.objective != "mae")) * len(state.target.mean_gains)

    def get_initial_bias(self, state: NumberState) -> np.ndarray:
        bias = np.zeros(self.n_outputs(state))
        bias[: len(self.levels)] = [0.55 * np.log(level / (1 - level)) for level in self.levels]  # Unit logistic.
        return bias

    def combine_outputs(self, output: Tensor, target: TargetScale) -> tuple[Tensor, Tensor]:
        """Sum the B blocks of outputs, and return the quantiles [N, Q] and the mean [N] on their own scales."""
        first, *others = output.chunk(len(target.mean_gains), 1)
        quantiles, mean = first[:, : len(self.levels)], first[:, -1]
        mean_gains = target.quantile_gains if self.objective in LOG_LINK_OBJECTIVES else target.mean_gains
        for index, block in enumerate(others, 1):
            quantiles = quantiles + target.quantile_gains[index] * block[:, : len(self.levels)]
            mean = mean + mean_gains[index] * block[:, -1]
        return quantiles, mean.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO) if self.objective in LOG_LINK_OBJECTIVES else mean

    def encode_target(self, raw: np.ndarray, state: NumberState) -> Tensor:
        """Return [N, 3]: the target of the quantiles, the target of the mean, and the value in source units."""
        target = state.target
        mean_target = target.standardize_values(raw)
        if self.objective in LOG_LINK_OBJECTIVES:
            mean_target = np.maximum(1 + mean_target * target.std / (target.mean or 1.0), 0)
        return torch.from_numpy(np.stack([target.encode_quantiles(raw), mean_target, raw], 1))

    def loss(self, output: Tensor, answer: Tensor, state: NumberState) -> Tensor:
        quantiles, mean = self.combine_outputs(output, state.target)
        if self.objective == "mae":
            total = output.new_zeros(())
        elif self.objective in LOG_LINK_OBJECTIVES:
            total = compute_deviance(self.objective, mean, answer[:, 1])
        else:
            gain = state.target.mean_gains[-1]
            total = compute_distance(self.objective, mean / gain, answer[:, 1] / gain)
        for column, level in enumerate(levels := self.levels):
            error = answer[:, 0].float() - quantiles[:, column]
            total = total + 2 * torch.maximum(level * error, (level - 1) * error) / len(levels)
        return total

    def decode(self, output: Tensor, state: NumberState) -> dict[str, Column]:
        target = state.target
        quantile_outputs, mean = (part.numpy().astype(np.float64) for part in self.combine_outputs(output, target))
        quantiles = dict(zip(self.levels, target.decode_quantiles(np.sort(quantile_outputs, 1).T), strict=True))
        if self.objective == "mae":
            content = quantiles[0.5]
        elif self.objective in LOG_LINK_OBJECTIVES:
            content = target.mean * np.exp(mean)
        else:
            content = target.clip_predictions(target.mean + target.std * mean)
        if not self.quantiles:
            return {"content": content}
        members = {f"{level:g}": quantiles[level] for level in self.quantiles}
        return {"content": content, "quantiles": make_struct_array(members)}

    def compute_interval_scores(self, output: Tensor, answer: Tensor, state: NumberState) -> dict[str, Tensor]:
        if len(self.quantiles) < 2:
            return {}
        low, *_, high = (torch.tensor(np.asarray(each)) for each in self.decode(output, state)["quantiles"].flatten())
        name = f"interval_{100 * (self.quantiles[-1] - self.quantiles[0]):.3g}"
        return {f"{name}_coverage": (low <= answer[:, -1]) & (answer[:, -1] <= high), f"{name}_width": high - low}

    def compute_baseline_scores(self, answer: Tensor, state: NumberState) -> dict[str, Tensor]:
        """For every objective, the median is the baseline of MAE, and the mean that of RMSE and bias."""
        error = (state.target.mean - answer[:, -1]).clamp(-MAX_MAGNITUDE, MAX_MAGNITUDE)
        median_error = state.target.center - answer[:, -1]
        return {"mae.content": median_error.abs(), "rmse.content": error.square(), "bias.content": error}

    def flatten_prediction(
        self, members: Mapping[str, pa.Array], state: NumberState, threshold: float | None
    ) -> dict[str, pa.Array]:
        columns = zip(self.quantiles, members["quantiles"].flatten() if self.quantiles else [], strict=True)
        return {"": members["content"]} | {f"_q{100 * level:g}": column for level, column in columns}

    @classmethod
    def normalization(cls, model: Fitted, address: str) -> dict[str, float]:
        """Return the count, mean, variance and standard deviation of the values of this field's first fit."""
        state = cls.get_state(model, address)
        return {"mean": state.mean, "variance": state.variance, "std": state.variance**0.5, "count": state.count}
