"""Robust scales fitted to a sample of a quantity, and the input features that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated

import numpy as np
from pydantic import Field

from relflow.schema.options import Flag, Options

# F: fields. N: values.

PIECEWISE_LINEAR_BINS = 8
# A scale's features: the piecewise linear encoding, then the standardized asinh value.
SCALE_FEATURE_COUNT = PIECEWISE_LINEAR_BINS + 1
# In asinh units, about 80,000 spreads from the center. Values beyond it do not affect a scale.
CLIP_LIMIT = 12.0
# Values are clipped to this magnitude before they are squared or subtracted.
MAX_MAGNITUDE = 1e150
# Distances from the center, in spreads, are clipped to this so that they fit in float32.
MAX_DISTANCE = 1e30

# A fit adds a scale to a field if this fraction and this number of its values lie outside every existing scale.
MIN_EXTENSION_FRACTION = 0.05
MIN_EXTENSION_COUNT = 5
MAX_EXTENSIONS = 8
EXTENSION_MARGIN = 0.5


class Jitter(Options):
    """Training noise: a value becomes `v * (1 + multiply * t1) + add * t2`, with `t` triangular on [-1, 1].

    With `normalize`, a Number is perturbed in standard deviations from its mean, otherwise in source units.
    """

    add: Annotated[float, Field(ge=0)] = 0.0
    multiply: Annotated[float, Field(ge=0)] = 0.0
    normalize: Flag = True

    def add_noise(self, values: np.ndarray, rng: np.random.Generator, mean: float = 0, std: float = 1) -> np.ndarray:
        if not self.add and not self.multiply:
            return values
        factor, shift = rng.triangular(-1, 0, 1, (2, *values.shape))
        noisy: np.ndarray = (values - mean) * (1 + self.multiply * factor) + mean + self.add * std * shift
        return noisy.astype(values.dtype)


@dataclass(frozen=True)
class Scale:
    """The distribution of a quantity. The defaults describe a field that has no training value."""

    center: float = 0.0
    spread: float = 1.0
    # In source units, without the values beyond `CLIP_LIMIT`.
    mean: float = 0.0
    std: float = 1.0
    # In asinh units.
    asinh_min: float = -CLIP_LIMIT
    asinh_max: float = CLIP_LIMIT
    asinh_mean: float = 0.0
    asinh_std: float = 1.0
    # The start, the slope and the mean feature value of each bin.
    bins: list[list[float]] = field(default_factory=lambda: [[0.0] * PIECEWISE_LINEAR_BINS] * 3)

    @cached_property
    def featurizer(self) -> ScaleFeaturizer:
        """The featurizer of this scale alone, with no margin."""
        return ScaleFeaturizer([self], margin=0.0)

    @cached_property
    def extension_featurizer(self) -> ScaleFeaturizer:
        return ScaleFeaturizer([self], EXTENSION_MARGIN)

    def get_in_range_mask(self, values: np.ndarray) -> np.ndarray:
        scaled = apply_asinh_scale(values, self.center, self.spread)
        return (scaled >= self.asinh_min) & (scaled <= self.asinh_max)


UNFITTED_SCALE = Scale()


class ScaleFeaturizer:
    """Computes the features of F scales in one pass. The last feature is clipped at `margin` beyond the range."""

    def __init__(self, scales: Sequence[Scale], margin: float) -> None:
        self.center, self.spread = stack_parameters([(scale.center, scale.spread) for scale in scales], np.float64)
        self.lower, self.upper, self.mean, self.std = stack_parameters(
            [(each.asinh_min - margin, each.asinh_max + margin, each.asinh_mean, each.asinh_std) for each in scales],
            np.float32,
        )
        self.bin_starts, self.bin_slopes, self.bin_means = stack_parameters([each.bins for each in scales], np.float32)

    def write_features(self, values: np.ndarray, output: np.ndarray) -> None:
        """Fill the first `SCALE_FEATURE_COUNT` features of `output` [F, any, N] from `values` [F, N]."""
        scaled = apply_asinh_scale(values, self.center, self.spread)
        bins = output[:, :PIECEWISE_LINEAR_BINS]
        np.subtract(scaled[:, None], self.bin_starts, out=bins)
        bins *= self.bin_slopes
        np.maximum(bins, 0, out=bins)
        np.minimum(bins, 1, out=bins)
        bins -= self.bin_means
        np.maximum(scaled, self.lower, out=scaled)
        np.minimum(scaled, self.upper, out=scaled)
        scaled -= self.mean
        np.divide(scaled, self.std, out=output[:, PIECEWISE_LINEAR_BINS])


def stack_parameters(parameters: Sequence[Sequence[object]], dtype: type[np.floating]) -> np.ndarray:
    """Convert P parameters for each of F fields to an array [P, F, ..., 1] that broadcasts over values."""
    return np.ascontiguousarray(np.array(parameters, dtype).swapaxes(0, 1)[..., None])


def apply_asinh_scale(values: np.ndarray, center: float | np.ndarray, spread: float | np.ndarray) -> np.ndarray:
    """Return float32 values on a scale that is linear within `spread` of `center`, and logarithmic beyond."""
    limit = spread * MAX_DISTANCE
    distances: np.ndarray = values - center
    distances = np.maximum(distances, -limit)
    distances = np.minimum(distances, limit)
    scaled: np.ndarray = np.arcsinh((distances / spread).astype(np.float32))
    return scaled


def fit_scale(sample: np.ndarray, is_duration: bool = False) -> Scale | None:
    """Fit a scale to finite values, if there are any. A duration is centered on zero, so its scale is logarithmic."""
    if not len(sample):
        return None
    center = 0.0 if is_duration else float(np.quantile(sample, 0.5, method="lower"))
    distances = np.abs(sample - center)
    distances = distances[distances > 0]
    spread = float(np.quantile(distances, 0.05 if is_duration else 0.68, method="lower")) if len(distances) else 1.0
    scaled = apply_asinh_scale(sample, center, spread).astype(np.float64)
    inliers = scaled if is_duration else scaled[np.abs(scaled) < CLIP_LIMIT]
    levels = np.linspace(0, 1, PIECEWISE_LINEAR_BINS + 1)
    edges = np.unique(np.quantile(inliers, levels, method="nearest").astype(np.float32))
    # Repeated values leave fewer edges. The remaining bins have a slope of zero.
    slopes = np.zeros(PIECEWISE_LINEAR_BINS)
    slopes[: len(edges) - 1] = 1 / np.maximum(np.diff(edges), 1e-6)
    starts = np.resize(edges, PIECEWISE_LINEAR_BINS)
    bin_means = np.clip((scaled - starts[:, None]) * slopes[:, None], 0, 1).mean(1)
    linear = np.sinh(inliers)
    return Scale(
        center=center,
        spread=spread,
        mean=center + spread * float(linear.mean()),
        std=spread * (float(linear.std()) or 1.0),
        asinh_min=float(edges[0]),
        asinh_max=float(edges[-1]),
        asinh_mean=float(inliers.mean()),
        asinh_std=float(inliers.std()) or 1.0,
        bins=[starts.tolist(), slopes.tolist(), bin_means.tolist()],
    )


def fit_extension(sample: np.ndarray, scales: Sequence[Scale]) -> Scale | None:
    """Fit a scale to the values outside all of `scales`, if there are enough.

    An extension's features follow the existing ones and start with zero weights, so it changes no prediction.
    """
    outside = sample
    for scale in scales:
        outside = outside[~scale.get_in_range_mask(outside)]
    return fit_scale(outside) if needs_extension(len(outside), len(sample)) and len(scales) <= MAX_EXTENSIONS else None


def needs_extension(outside_count: int, sample_size: int) -> bool:
    return outside_count >= max(MIN_EXTENSION_FRACTION * sample_size, MIN_EXTENSION_COUNT)
