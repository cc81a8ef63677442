"""How a task's labels become numbers, and predictions become output columns.

Q: rows. K: outputs, which are one probability, one number, or a probability for each class.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from relflow.datatypes.metrics import compute_auc
from relflow.errors import DataError, LimitError, SchemaError
from relflow.pipeline.task import Metric, Task
from relflow.tables.keys import find_key_rows, normalize_keys

CLASS_METRICS = ("auc", "log_loss", "accuracy")
MAX_CLASSES = 1000
MIN_PROBABILITY = 1e-7
# A blend's weight is pulled to one half as if that had been best on this many validation rows.
BLEND_PRIOR_ROWS = 1000


@dataclass
class TargetEncoding:
    """`classes` are a classification's labels in their own type, sorted, so that of two the second is the positive."""

    name: str
    metric: Metric
    classes: pa.Array | None = None
    is_nonnegative: bool = False

    @classmethod
    def fit(cls, task: Task, labels: pl.Series) -> TargetEncoding:
        name, is_numeric = task.target, labels.dtype.is_numeric()
        if labels.dtype.is_nested():
            raise SchemaError(f"The label {name!r} holds {labels.dtype}. To rank a list of keys, give the task items=.")
        if labels.n_unique() < 2:
            raise DataError(
                f"Every training label of {name!r} is {labels[0]!r}, so there is nothing to learn.", field=name
            )
        if task.metric in CLASS_METRICS or (task.metric is None and not is_numeric and not labels.dtype.is_temporal()):
            classes = normalize_keys(labels).unique().sort()
            if len(classes) > MAX_CLASSES:
                raise LimitError(f"The label {name!r} has {len(classes):,} classes, over the limit of {MAX_CLASSES:,}.")
            if task.metric == "auc" and len(classes) > 2:
                raise SchemaError(f'metric="auc" needs two classes, and {name!r} has {len(classes)}. Use "log_loss".')
            return cls(name, task.metric or "log_loss", classes.to_arrow())
        if not is_numeric and labels.dtype != pl.Boolean:
            raise SchemaError(f"The label {name!r} holds {labels.dtype}, and a regression needs numbers. Convert it.")
        is_nonnegative = bool((labels.cast(pl.Float64) >= 0).all())
        if task.metric in ("poisson", "tweedie") and not is_nonnegative:
            raise DataError(f"metric={task.metric!r} needs labels of 0 or more, and {name!r} has {labels.min()!r}.")
        return cls(name, task.metric or "rmse", None, is_nonnegative)

    @property
    def is_binary(self) -> bool:
        return self.classes is not None and len(self.classes) == 2

    @property
    def output_count(self) -> int:
        return 1 if self.classes is None or self.is_binary else len(self.classes)

    def encode(self, labels: pl.Series) -> np.ndarray:
        """Return numbers, or class indices with -1 for a class that training did not have."""
        if self.classes is not None:
            return find_key_rows(labels, pl.Series(self.classes))
        numbers = labels.cast(pl.Float64, strict=False).to_numpy()
        if not (is_finite := np.isfinite(numbers)).all():
            row = int(is_finite.argmin())
            raise DataError(
                f"The label {self.name!r} is {labels[row]!r} in row {row}. It must be a finite number.", row=row
            )
        return numbers

    def compute_losses(self, expected: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Return the loss [Q] of `predicted` [Q, K] under the metric, which for classes is the log loss."""
        first = predicted[:, 0]
        if self.classes is not None:
            likelihood = (
                np.where(expected == 1, first, 1 - first)
                if self.is_binary
                else predicted[np.arange(len(first)), expected]
            )
            return -np.log(np.maximum(likelihood * (expected >= 0), MIN_PROBABILITY))
        if self.metric in ("mae", "rmse"):
            return np.abs(first - expected) ** (1 if self.metric == "mae" else 2)
        mean = np.maximum(first, MIN_PROBABILITY)
        if self.metric == "poisson":
            ratio = np.maximum(expected, MIN_PROBABILITY) / mean
            return np.asarray(2 * (expected * np.log(ratio) + mean - expected))
        return np.asarray(4 * (np.sqrt(expected) - np.sqrt(mean)) ** 2 / np.sqrt(mean))  # The deviance at power 1.5.

    def compute_error(self, expected: np.ndarray, predicted: np.ndarray) -> float:
        """Return what validation minimizes: one minus the AUC if that is the metric, and else the mean loss."""
        if self.metric == "auc" and np.ptp(expected) > 0:
            return 1 - compute_auc(expected == 1, predicted[:, 0], np.ones(len(expected)))
        return float(self.compute_losses(expected, predicted).mean())

    @property
    def error_name(self) -> str:
        names = {"auc": "AUC", "mae": "MAE", "rmse": "RMSE", "poisson": "deviance", "tweedie": "deviance"}
        return names.get(self.metric, "log loss")

    def format_error(self, error: float) -> str:
        return f"{1 - error if self.metric == 'auc' else error**0.5 if self.metric == 'rmse' else error:.4g}"

    def choose_weight(self, expected: np.ndarray, first: np.ndarray, second: np.ndarray) -> float:
        """Return the weight of `first` in the best blend of two predictions [Q, K] of the validation labels."""

        def compute_blend_error(weight: float) -> float:
            return self.compute_error(expected, weight * first + (1 - weight) * second)

        best = min(np.linspace(0, 1, 11).tolist(), key=compute_blend_error)
        shrunk = float((best * len(expected) + 0.5 * BLEND_PRIOR_ROWS) / (len(expected) + BLEND_PRIOR_ROWS))
        # A far worse model, as after a short time limit, must not get weight from the prior.
        return shrunk if compute_blend_error(shrunk) <= 1.02 * compute_blend_error(best) else best

    def build_columns(self, predicted: np.ndarray) -> dict[str, pa.Array]:
        """Return the output columns for `predicted` [Q, K], as in a model's flat output."""
        if self.classes is None:
            return {self.name: pa.array(predicted[:, 0])}
        index = (predicted[:, 0] >= 0.5).astype(np.int64) if self.is_binary else predicted.argmax(1)
        probability = predicted.max(1).astype(np.float32)
        return {self.name: self.classes.take(index), f"{self.name}_probability": pa.array(probability)}
