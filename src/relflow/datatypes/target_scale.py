"""The transformations between a numeric target's values and the network's outputs."""

from dataclasses import dataclass, field, replace

import numpy as np

from relflow.datatypes.scaling import CLIP_LIMIT, Scale, apply_asinh_scale

# Quantiles are learned on a scale that is linear within this many spreads and logarithmic beyond.
LINEAR_SPREADS = 3.0
# On that scale, an interval with no training value is shortened if it is longer than MAX_GAP: both ends keep
# GAP_MARGIN, and the rest takes COMPRESSED_GAP. Any increasing transformation preserves quantiles.
MAX_GAP, GAP_MARGIN, COMPRESSED_GAP = 3.0, 1.0, 0.1
# Extreme values are outliers unless they are at least this many, and this fraction of the sample.
MIN_EXTREME_COUNT, MIN_EXTREME_FRACTION = 3, 0.001
# In asinh units: how far the limit lies beyond the extreme values.
LIMIT_MARGIN = 3.0
# In asinh units, about 1e15 spreads. A value beyond it is a sentinel, such as a float32 fill value, even if it recurs.
SENTINEL_LIMIT = 35.0


@dataclass(frozen=True)
class TargetScale:
    """Means are learned in standard deviations from `mean`, and quantiles on a compressed asinh scale."""

    center: float = 0.0
    spread: float = 1.0
    mean: float = 0.0
    std: float = 1.0
    # Targets are clipped to these magnitudes, in standard deviations and in asinh units.
    std_limit: float = 100.0
    asinh_limit: float = CLIP_LIMIT
    # The ends of the shortened intervals, and the signed length removed between zero and each end.
    gap_ends: list[float] = field(default_factory=lambda: [0.0])
    gap_shifts: list[float] = field(default_factory=lambda: [0.0])
    # Whether predictions are clipped at zero.
    is_nonnegative: bool = False
    # A fit on a new range adds a block of outputs. The blocks are summed with these factors.
    quantile_gains: list[float] = field(default_factory=lambda: [1.0])
    mean_gains: list[float] = field(default_factory=lambda: [1.0])

    def standardize_values(self, values: np.ndarray) -> np.ndarray:
        limit = self.std_limit * self.std
        return np.asarray(np.clip(values - self.mean, -limit, limit) / self.std)

    def apply_asinh(self, values: np.ndarray) -> np.ndarray:
        return apply_asinh_scale(values, self.center, LINEAR_SPREADS * self.spread)

    def encode_quantiles(self, values: np.ndarray) -> np.ndarray:
        scaled = LINEAR_SPREADS * self.apply_asinh(values).clip(-self.asinh_limit, self.asinh_limit)
        return np.asarray(scaled - np.interp(scaled, self.gap_ends, self.gap_shifts))

    def decode_quantiles(self, outputs: np.ndarray) -> np.ndarray:
        shifts = np.interp(outputs, np.subtract(self.gap_ends, self.gap_shifts), self.gap_shifts)
        scaled = np.clip((outputs + shifts) / LINEAR_SPREADS, -self.asinh_limit, self.asinh_limit)
        return self.clip_predictions(self.center + LINEAR_SPREADS * self.spread * np.sinh(scaled))

    def clip_predictions(self, values: np.ndarray) -> np.ndarray:
        return np.maximum(values, 0.0) if self.is_nonnegative else values


def fit_target_scale(sample: np.ndarray, scale: Scale) -> TargetScale:
    """Fit the transformations to the finite values from which `scale` was fitted."""
    target = TargetScale(center=scale.center, spread=scale.spread)
    inliers = remove_outliers(sample, scale)
    target = replace(target, mean=float(inliers.mean()), std=float(inliers.std()) or scale.std)
    target = widen_limits(target, inliers)
    points = np.unique(target.encode_quantiles(inliers))
    gap_index = np.flatnonzero(np.diff(points) > MAX_GAP)
    if not len(gap_index):
        return target
    starts, stops = points[gap_index] + GAP_MARGIN, points[gap_index + 1] - GAP_MARGIN
    removed = stops - starts - COMPRESSED_GAP
    ends = np.column_stack([starts, stops]).ravel()
    shifts = np.column_stack([removed.cumsum() - removed, removed.cumsum()]).ravel()
    return replace(target, gap_ends=ends.tolist(), gap_shifts=(shifts - np.interp(0, ends, shifts)).tolist())


def extend_target_scale(target: TargetScale, sample: np.ndarray, extension: Scale) -> TargetScale:
    """Add a block of outputs whose gains suit the range of `extension`. Its weights start at zero."""
    values = sample[extension.get_in_range_mask(sample) & (np.abs(target.apply_asinh(sample)) < SENTINEL_LIMIT)]
    if not len(values):
        return target
    target = widen_limits(target, values)
    quantile_gain, mean_gain = (
        max(float(np.square(encoded).mean()) ** 0.5, 1.0)
        for encoded in (target.encode_quantiles(values), target.standardize_values(values))
    )
    return replace(
        target, quantile_gains=[*target.quantile_gains, quantile_gain], mean_gains=[*target.mean_gains, mean_gain]
    )


def remove_outliers(sample: np.ndarray, scale: Scale) -> np.ndarray:
    """Drop sentinels and isolated extreme values, such as one 1e9 among prices. A recurring magnitude is kept."""
    magnitudes = np.abs(apply_asinh_scale(sample, scale.center, scale.spread))
    sample, magnitudes = sample[magnitudes < SENTINEL_LIMIT], magnitudes[magnitudes < SENTINEL_LIMIT]
    rank = min(max(MIN_EXTREME_COUNT, int(MIN_EXTREME_FRACTION * len(sample))), len(sample))
    return np.asarray(sample[magnitudes < max(CLIP_LIMIT, np.sort(magnitudes)[-rank] + LIMIT_MARGIN)])


def widen_limits(target: TargetScale, values: np.ndarray) -> TargetScale:
    """Return `target` with limits that clip none of `values`."""
    return replace(
        target,
        std_limit=max(target.std_limit, float(np.abs(values - target.mean).max()) / target.std),
        asinh_limit=max(target.asinh_limit, float(np.abs(target.apply_asinh(values)).max()) + 1),
    )
