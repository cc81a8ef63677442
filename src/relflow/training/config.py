"""The options of a fit, and their defaults."""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import nn

from relflow.errors import SchemaError
from relflow.schema.options import Count, Flag, Options

# These apply at the highest risk of overfitting.
MAX_WEIGHT_DECAY = 0.5
MAX_SUMMARY_DROPOUT = 0.2
MAX_GPU_BATCH_SIZE = 2048
MIN_GPU_STEPS_PER_EPOCH = 24
MAXIMIZED_METRICS = ("auc", "accuracy", "precision", "recall", "specificity", "f1", "coverage", "map@", "ndcg@")


class Settings(Options):
    """Options of `Model.fit`. Any other keyword goes to Lightning's `Trainer`.

    Attributes:
        seed: Seeds the validation split, the initial weights, shuffling and masks.
        batch_size: Records in a step, on each device. The default depends on the record count and the device.
        learning_rate: AdamW's learning rate after the warm-up. The default depends on `d_model`.
        weight_decay: AdamW's decay, for matrices and embeddings. The default depends on the risk of overfitting.
        early_stopping: Stop once `monitor` has not improved for `patience` validations.
        rollback: End with the weights of the best validation, not the last.
        monitor: The metric that selects the best weights, such as `".churned/validate.auc.content"`.
        mode: `"min"` or `"max"`. The default depends on the name of `monitor`.
        patience: The default is 2, or more when an epoch has few steps, and ignores gains of under 0.3%.
        min_delta: The smallest change of `monitor` that counts as an improvement.
        weight: A column of record weights, for losses and metrics.
        group: One or more columns whose groups stay whole when the fit makes its own validation split.
        refit: Afterwards, train again on training and validation records, for the best number of epochs.
        freeze: Keep every weight and numeric scale that earlier fits trained, and train only what is new.
        checkpoint_dir: Write a checkpoint to this directory after every epoch, and resume from it.
        checkpoint_every_n_steps: Also write a checkpoint within an epoch, at this interval of optimizer steps.
        optimizer: A function from the network to a PyTorch optimizer, in place of AdamW.
        verbose: Print the data summary, the progress bar and the result.
    """

    display_name = "Training"

    seed: Annotated[int, Field(strict=True, ge=0)] = 0
    batch_size: Count | None = None
    learning_rate: Annotated[float, Field(gt=0)] | None = None
    weight_decay: Annotated[float, Field(ge=0)] | None = None
    early_stopping: Flag = True
    rollback: Flag = True
    monitor: str = "loss/validate"
    mode: Literal["min", "max"] | None = None
    patience: Count | None = None
    min_delta: Annotated[float, Field(ge=0)] = 0.0
    weight: str | None = None
    group: str | tuple[str, ...] | None = None
    refit: Flag = False
    freeze: Flag = False
    checkpoint_dir: str | os.PathLike[str] | None = None
    checkpoint_every_n_steps: Count | None = None
    optimizer: Callable[[nn.Module], torch.optim.Optimizer] | None = None
    verbose: Flag = True

    @model_validator(mode="after")
    def check_combinations(self) -> Self:
        if self.optimizer and (self.learning_rate, self.weight_decay) != (None, None):
            raise ValueError(
                "learning_rate and weight_decay have no effect with optimizer=. Set them in that optimizer"
            )
        if self.checkpoint_every_n_steps and self.checkpoint_dir is None:
            raise ValueError("checkpoint_every_n_steps needs a checkpoint_dir")
        return self

    @property
    def group_columns(self) -> tuple[str, ...]:
        return (self.group,) if isinstance(self.group, str) else self.group or ()

    @property
    def is_maximizing(self) -> bool:
        metric_name = self.monitor.rpartition("validate.")[2]
        return self.mode == "max" or (self.mode is None and metric_name.startswith(MAXIMIZED_METRICS))


@dataclass(frozen=True)
class Limits:
    """The limits of a fit. With `max_epochs=None`, that limit depends on the number of steps in an epoch."""

    max_epochs: float | None = None
    max_steps: float = math.inf
    max_seconds: float = math.inf

    @classmethod
    def from_options(cls, max_epochs: object, max_steps: object, max_time: object) -> Limits:
        epochs, steps = parse_limit("max_epochs", max_epochs), parse_limit("max_steps", max_steps) or math.inf
        seconds = math.inf if max_time is None else parse_max_time(max_time)
        return cls(epochs or (math.inf if min(steps, seconds) < math.inf else None), steps, seconds)


def parse_limit(name: str, value: object) -> float | None:
    """As in Lightning, -1 means no limit."""
    if value is None:
        return None
    if type(value) is not int or (value < 1 and value != -1):
        raise SchemaError(f"{name} must be a positive integer, not {value!r}.")
    return math.inf if value == -1 else value


def parse_max_time(max_time: object) -> float:
    """Return seconds, from any form that Lightning's `max_time` takes."""
    duration = max_time
    if isinstance(duration, str) and re.fullmatch(r"\d+(:\d+){3}", duration.strip()):
        duration = dict(zip(("days", "hours", "minutes", "seconds"), map(int, duration.split(":")), strict=True))
    try:
        duration = timedelta(**duration) if isinstance(duration, dict) else duration
    except TypeError:
        duration = None
    if not isinstance(duration, timedelta) or duration <= timedelta(0):
        raise SchemaError(
            f'max_time={max_time!r} must be a positive timedelta, a dict such as {{"minutes": 5}}, or "DD:HH:MM:SS".'
        )
    return duration.total_seconds()


def choose_batch_size(record_count: int, device_type: str) -> int:
    """Small datasets get small batches, so that an epoch still has several steps."""
    size = 512 if record_count > 500_000 else 128 if record_count >= 4096 else 64 if record_count >= 512 else 32
    while device_type != "cpu" and size < MAX_GPU_BATCH_SIZE and record_count >= 2 * size * MIN_GPU_STEPS_PER_EPOCH:
        size *= 2
    return size


def choose_learning_rate(d_model: int, batch_multiple: float) -> float:
    """`batch_multiple` is the device's default batch size over the CPU's."""
    return 2e-3 * math.pow(min(1.0, 64 / d_model), 0.75) * math.sqrt(min(batch_multiple, 8))


def choose_max_epochs(steps_per_epoch: int) -> int:
    return min(max(30, 4000 // max(steps_per_epoch, 1)), 300)


def estimate_overfitting_risk(unexplained_fraction: float, steps_per_epoch: int) -> float:
    """Return 0 to 1. The risk is high for few, noisy labels. Exact targets only lose precision to dropout."""
    return min(1.0, unexplained_fraction / 0.6) * min(1.0, 400 / max(steps_per_epoch, 1))
