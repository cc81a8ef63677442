"""The ensemble's network, which is an ordinary `Model` on the pipeline's records.

Q: rows. K: outputs.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import numpy as np
import pyarrow as pa

from relflow.datatypes.base import Datatype
from relflow.datatypes.boolean import Boolean
from relflow.datatypes.enum import Enum
from relflow.datatypes.number import Number
from relflow.io.projection import ParseTypes
from relflow.io.streams import CHUNK_ROWS, Stream
from relflow.model import Model
from relflow.pipeline.target import TargetEncoding
from relflow.schema.nodes import Node

OBJECTIVES = {"mae": "mae", "rmse": "mse", "poisson": "poisson", "tweedie": "tweedie"}
MAX_EPOCHS, MAX_TRAINING_RECORDS = 12, 1_000_000


class RecordStream(Stream):
    """The records of some rows, built a chunk at a time."""

    def __init__(self, build: Callable[[np.ndarray], pa.Table], rows: np.ndarray) -> None:
        self.build, self.rows = build, rows

    def read(self, parse_types: ParseTypes) -> Iterator[pa.Table]:
        for start in range(0, len(self.rows), CHUNK_ROWS):
            yield self.build(self.rows[start : start + CHUNK_ROWS])


def build_target_field(target: TargetEncoding) -> Datatype:
    """Return the field that predicts a number, a Boolean as 0 or 1, or the index of a class."""
    if target.classes is None:
        return Number(mask=True, objective=OBJECTIVES[target.metric])  # type: ignore[arg-type]
    if target.is_binary:
        return Boolean(mask=True, labels=(0, 1))  # type: ignore[arg-type]
    return Enum(mask=True, values=tuple(range(target.output_count)), topk=(target.output_count,))  # type: ignore[arg-type]


def build_network(fields: Mapping[str, Node], name: str, target: TargetEncoding) -> Model:
    model: Model = Model.xs(fields={**fields, name: build_target_field(target)}, n_layers=0)
    return model


def fit_network(
    model: Model,
    train: RecordStream,
    validation: RecordStream,
    seed: int,
    deadline: float,
    verbose: bool,
    *,
    is_refit: bool = False,
) -> None:
    """Train with early stopping or, for a refit, continue for one epoch whatever the validation loss."""
    row_count = len(train.rows)
    options: dict[str, Any] = {
        "batch_size": int(np.clip(2 ** round(math.log2(row_count / 100)), 32, 512)),
        "max_epochs": 1
        if is_refit
        else int(np.clip(MAX_TRAINING_RECORDS // row_count, 2, max(MAX_EPOCHS, 40_000 // row_count))),
        "patience": max(2, min(8000 // row_count, 20)),
    }
    if math.isfinite(deadline):
        options["max_time"] = timedelta(seconds=max(deadline - time.monotonic(), 0.01))
    model.fit(train, validate=validation, seed=seed, verbose=False, enable_progress_bar=verbose, **options)


def predict_network(model: Model, records: object, name: str, target: TargetEncoding) -> np.ndarray:
    """Return the predictions [Q, K]."""
    if target.output_count == 1:
        column = f"{name}_probability" if target.is_binary else name
        return np.asarray(model.predict(records, flat=True)[column].to_numpy()[:, None], np.float64)
    content = model.predict(records)["predictions"].combine_chunks().field(name).field("content")
    classes, probabilities = content.field("topk").flatten().flatten()
    order = classes.cast(pa.int64()).to_numpy().reshape(-1, target.output_count).argsort(1)
    return np.take_along_axis(probabilities.to_numpy().reshape(order.shape), order, 1).astype(np.float64)
