"""DateParts: the position of a time in repeating cycles, such as the day or the year."""

import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from pydantic import Field, field_validator
from torch import Tensor

from relflow.datatypes.scaling import Jitter
from relflow.datatypes.timestamps import DAY, TimestampState, TimestampType
from relflow.errors import suggest_name

# N: values. P: parts.


def count_days_since(days: np.ndarray, unit: str) -> np.ndarray:
    """Return the days since the start of the month (`unit="M"`) or of the year (`unit="Y"`)."""
    dates = days.view("datetime64[D]")
    return np.asarray(dates - dates.astype(f"datetime64[{unit}]")).view(np.int64)


def get_weekday(days: np.ndarray) -> np.ndarray:
    return np.asarray((days + 4) % 7)  # Sunday is 0, and 1970 began on a Thursday.


# Each part's period, and its value from whole seconds and whole days in local time.
PARTS: dict[str, tuple[int, Callable[[np.ndarray, np.ndarray], np.ndarray]]] = {
    "second_of_minute": (60, lambda seconds, days: seconds % 60),
    "minute_of_hour": (60, lambda seconds, days: seconds // 60 % 60),
    "hour_of_day": (24, lambda seconds, days: seconds // 3600 % 24),
    "day_of_week": (7, lambda seconds, days: get_weekday(days)),
    "day_of_month": (31, lambda seconds, days: count_days_since(days, "M")),
    "day_of_year": (366, lambda seconds, days: count_days_since(days, "Y")),
    "week_of_month": (6, lambda seconds, days: (count_days_since(days, "M") + 6 - get_weekday(days)) // 7),
    "week_of_year": (53, lambda seconds, days: count_days_since(days - (get_weekday(days) + 6) % 7 + 3, "Y") // 7),
    "month_of_year": (12, lambda seconds, days: days.view("datetime64[D]").astype("datetime64[M]").view(np.int64) % 12),
}


class DateParts(TimestampType):
    """Parts of a local time, each as a point on a circle. For elapsed time, use `Time`.

    An integer step counts as one unit of each part: its `day_of_week` is the step modulo 7.

    Attributes:
        dateparts: Any of `second_of_minute`, `minute_of_hour`, `hour_of_day`, `day_of_week`, `day_of_month`,
            `day_of_year`, `week_of_month`, `week_of_year` (ISO) and `month_of_year`.
        pattern: A `strptime` pattern for text that is not ISO 8601, or `"%s"` for Unix seconds.
        jitter: Training noise on the sines and cosines.
    """

    state_options = ("dateparts",)

    dateparts: tuple[str, ...] = Field(min_length=1)
    jitter: Jitter = Field(default_factory=Jitter)

    @field_validator("dateparts")
    @classmethod
    def normalize_parts(cls, parts: tuple[str, ...]) -> tuple[str, ...]:
        spellings = {name.replace("_", ""): name for name in PARTS}
        names = tuple(spellings.get(re.sub(r"[\W_]", "", part.lower()), part) for part in parts)
        for name in names:
            if name not in PARTS:
                raise ValueError(f"there is no part {name!r}.{suggest_name(name, PARTS)}")
        if len(set(names)) < len(names):
            raise ValueError("a part is repeated")
        return names

    def encode(self, values: pa.Array, state: TimestampState) -> np.ndarray:
        """Return [N, 2P]: the sines, then the cosines."""
        seconds = np.floor(super().encode(values, state)[:, 1]).astype(np.int64)
        days = seconds // DAY
        angles = np.empty((len(self.dateparts), len(seconds)), np.float32)
        for index, (period, compute_position) in enumerate(PARTS[part] for part in self.dateparts):
            position = seconds % period if state.kind == "steps" else compute_position(seconds, days)
            angles[index] = position * (2 * np.pi / period)
        return np.ascontiguousarray(np.concatenate([np.sin(angles), np.cos(angles)]).T)

    def augment_inputs(self, raw: np.ndarray, state: TimestampState, rng: np.random.Generator) -> np.ndarray:
        return self.jitter.add_noise(raw, rng)

    def n_features(self, state: TimestampState) -> int:
        return 2 * len(self.dateparts)

    n_outputs = n_features

    def get_initial_bias(self, state: TimestampState) -> float:
        return 0.5  # The cosine similarity is undefined for a zero vector.

    def loss(self, output: Tensor, answer: Tensor, state: TimestampState) -> Tensor:
        return 1 - compute_cosines(output, answer).mean(1)

    def compute_scores(self, output: Tensor, answer: Tensor, state: TimestampState) -> dict[str, Tensor]:
        cosines = dict(zip(self.dateparts, compute_cosines(output, answer).clamp(-1, 1).unbind(1), strict=True))
        losses = {f"loss.content.{part}": 1 - cosine for part, cosine in cosines.items()}
        return losses | {f"mae.content.{part}": torch.acos(cosine) for part, cosine in cosines.items()}


def compute_cosines(output: Tensor, answer: Tensor) -> Tensor:
    """Return the cosine [N, P] of the angle between each predicted part and its target."""
    return F.cosine_similarity(output.unflatten(1, (2, -1)), answer.unflatten(1, (2, -1)), dim=1)
