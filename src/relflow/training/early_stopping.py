"""Tracking the monitored metric: the best weights, and early stopping."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from relflow.errors import SchemaError, suggest_name
from relflow.nn.weight_blocks import Weights
from relflow.training.config import Settings
from relflow.training.console import join_entries

# With the default `patience`, a gain below this fraction of the monitored value does not prolong the fit.
MIN_RELATIVE_GAIN = 0.003
# The default `patience` spans about this many steps, and at least `MIN_STALE_VALIDATIONS` validations.
STALE_STEPS = 300
MIN_STALE_VALIDATIONS = 2


@dataclass
class EarlyStopping:
    """Values are negated for a maximized metric, so that lower is always better."""

    best_value: float = math.inf
    best_entry: dict[str, float] = field(default_factory=dict)
    best_weights: Weights = field(default_factory=dict)
    # The value at the last gain that was large enough to reset `stale_count`.
    reference_value: float = math.inf
    stale_count: int = 0
    last_step: int = 0
    should_stop: bool = False

    def update(self, settings: Settings, entry: dict[str, float], copy_weights: Callable[[], Weights]) -> None:
        """Take in the history `entry` of one validation."""
        step = int(entry["step"])
        default_limit = max(MIN_STALE_VALIDATIONS, round(STALE_STEPS / max(step - self.last_step, 6)))
        self.last_step = step
        value = entry.get(settings.monitor, math.nan) * (-1 if settings.is_maximizing else 1)
        if value < self.best_value - settings.min_delta:
            self.best_value, self.best_entry, self.best_weights = value, entry, copy_weights()
        min_gain = max(settings.min_delta, 0 if settings.patience else MIN_RELATIVE_GAIN * abs(value))
        if value < self.reference_value - min_gain:
            self.reference_value, self.stale_count = value, 0
        elif self.best_entry:
            self.stale_count += 1
            self.should_stop = settings.early_stopping and self.stale_count >= (settings.patience or default_limit)


def check_monitor(monitor: str, metrics: Mapping[str, float]) -> None:
    if metrics and monitor not in metrics:
        names = [name for name in metrics if monitor in name] or list(metrics)
        hint = suggest_name(monitor, metrics) or f" Try {join_entries(names)}."
        raise SchemaError(f"There is no metric {monitor!r} to monitor.{hint}")
