"""The settings, time budget and messages of one fit of a pipeline."""

import math
import time
from dataclasses import dataclass, field
from datetime import timedelta

from relflow.errors import SchemaError
from relflow.tables.durations import estimate_duration, parse_duration
lazy from relflow.training.config import parse_max_time

type TimeLimit = float | timedelta | dict[str, float] | str | None


def parse_time_limit(max_time: TimeLimit) -> float:
    """Return seconds from seconds, a timedelta or its keywords, a duration such as "5m", or "DD:HH:MM:SS"."""
    try:
        if isinstance(max_time, str) and ":" not in max_time:
            seconds = estimate_duration(parse_duration(max_time, "max_time")) / 1e6
        else:
            seconds = (
                math.inf
                if max_time is None
                else max_time
                if isinstance(max_time, int | float)
                else parse_max_time(max_time)
            )
    except SchemaError:
        seconds = math.nan
    if not seconds > 0:
        raise SchemaError(f'max_time={max_time!r} must be a positive time, such as 300 (seconds), "5m" or a timedelta.')
    return seconds


@dataclass
class FitRun:
    seed: int
    refit: bool
    verbose: bool
    time_limit: float
    start_time: float = field(default_factory=time.monotonic)

    def get_deadline(self, share: float) -> float:
        """Return the monotonic time at which `share` of the remaining time will have passed."""
        now = time.monotonic()
        return now + share * (self.start_time + self.time_limit - now)

    def print_progress(self, message: str) -> None:
        if self.verbose:
            print(f"[{time.monotonic() - self.start_time:5.1f} s] {message}", flush=True)
