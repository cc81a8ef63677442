"""The interface of a datatype, for the built-in ones and for users' own."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from relflow.datatypes.metrics import compute_weighted_mean
from relflow.datatypes.stats import DatatypeState, StatsByAddress
from relflow.errors import SchemaError
from relflow.schema.address import Address
from relflow.schema.nodes import Leaf
from relflow.schema.tree import Schema

# N: values. K: features of a value. O: outputs of a prediction. D: model width.

# Compact values, one for each row, as `encode` returns them: a NumPy array [N, ...] or an Arrow array [N].
type Raw = Any
type Column = Tensor | np.ndarray | pa.Array


class Fitted(Protocol):
    """The part of a model that inspection methods read."""

    @property
    def schema(self) -> Schema: ...

    @property
    def field_stats(self) -> StatsByAddress: ...


class FieldSnapshot(NamedTuple):
    """A copy of one field's state, and its embedder's weights by name. There are no weights before a fit."""

    state: DatatypeState
    embedder_weights: Mapping[str, Tensor]


class EditableModel(Fitted, Protocol):
    """The part of a model through which a datatype edits one of its fields."""

    def _get_field_snapshot(self, address: Address) -> FieldSnapshot: ...

    def _set_field_snapshot(self, address: Address, snapshot: FieldSnapshot) -> None: ...

    def _override_field_snapshot(self, address: Address, snapshot: FieldSnapshot) -> AbstractContextManager[None]: ...


class BadValue(Exception):
    """Raised by a datatype for one of its values. The core adds the field, the row and the value."""

    def __init__(self, index: int, reason: str) -> None:
        self.index = index
        self.reason = reason


class Datatype(Leaf, abstract=True):
    """A type of value. Methods see present values only, as flat rows.

    Nulls, masks, nesting, weighting, saving and output structure belong to the core. An input needs `accepts`,
    `encode` and `n_features`. A target also needs `n_outputs`, `loss` and `decode`. Further behavior
    comes from the interfaces in `relflow.datatypes.capabilities`.
    """

    # Predicates on the Arrow types that it reads, and their description for error messages.
    accepts: ClassVar[tuple[Callable[[pa.DataType], bool], ...]] = ()
    expects: ClassVar[str] = "another type"
    # Options that change the meaning of what was learned: editing one resets the field.
    state_options: ClassVar[tuple[str, ...]] = ()
    # Options that change the meaning of the outputs: editing one resets the field's last layer.
    output_options: ClassVar[tuple[str, ...]] = ()
    # Whether `loss` is a negative log-likelihood, as opposed to a distance.
    loss_is_nll: ClassVar[bool] = False
    # Whether the decoder's query depends on the target's own item.
    conditions_on_item: ClassVar[bool] = True
    # Whether the loss of the value's state is weighted by class frequency.
    weights_state_loss: ClassVar[bool] = True

    # Editing

    def inherit_state(self, old: Self, state: DatatypeState) -> DatatypeState:
        """Return the state to keep when an edit turns `old` into this field, or None to reset the field."""
        return None if has_changed_options(self, old, self.state_options) else state

    # Reading

    def get_parse_type(self, state: DatatypeState) -> str:
        """Return how text files are parsed: "number", "integer", "boolean", "time", "label", "text", "list", "auto"."""
        return "auto"

    def validate_values(self, values: pa.Array) -> pa.Array:
        """Raise `BadValue` for values of the wrong type. A null in the result counts as missing."""
        if not any(test(values.type) for test in self.accepts):
            raise BadValue(0, f"{type(self).__name__} needs {self.expects}, not {values.type}")
        return values

    def learn(self, values: pa.Array, state: DatatypeState) -> None:
        """Update the state from one chunk of training values. Every fit calls this before it trains."""

    def keep_scales(self, state: DatatypeState) -> None:
        """Prevent `settle` from extending the scales of earlier fits. Called before it if `freeze=True`."""

    def settle(self, state: DatatypeState) -> None:
        """Finalize the state after the last chunk."""

    def encode(self, values: pa.Array, state: DatatypeState) -> Raw:
        """Return a NumPy array [N, ...] or an Arrow array [N]. It may rely on `learn`, but not on `settle`."""
        raise NotImplementedError

    def get_content_mask(self, raw: Raw) -> np.ndarray | None:
        """Return which values [N] have content, or None if all do. The others take the state `other`."""
        return None

    # As an input

    def augment_inputs(self, raw: Raw, state: DatatypeState, rng: np.random.Generator) -> Raw:
        """Add training noise to a copy of the inputs."""
        return raw

    def n_features(self, state: DatatypeState) -> int:
        return 0

    def compute_features(self, raw: Raw, state: DatatypeState) -> np.ndarray:
        """Return features [N, K], ideally centered and of unit variance."""
        return np.asarray(raw)

    # As a target

    def reads_own_item(self, state: DatatypeState) -> bool:
        """Return whether the decoder gets its item's vector, which holds the sibling fields, beside ancestor memory."""
        return True

    def n_outputs(self, state: DatatypeState) -> int:
        raise SchemaError(f"{self.address} cannot be a target: {type(self).__name__} does not define n_outputs.")

    def get_initial_bias(self, state: DatatypeState) -> np.ndarray | float:
        """Return the outputs [O] before training."""
        return 0.0

    def encode_target(self, raw: Raw, state: DatatypeState) -> Tensor:
        """Return the targets [N, ...] that `loss` receives as `answer`."""
        return torch.tensor(raw)

    def get_scorable_mask(self, raw: Raw) -> np.ndarray | None:
        """Return which values [N] have a loss, or None if all do."""
        return None

    def loss(self, output: Tensor, answer: Tensor, state: DatatypeState) -> Tensor:
        """Return the loss [N] of outputs [N, O]."""
        raise NotImplementedError

    def compute_surprise(self, output: Tensor, answer: Tensor, state: DatatypeState) -> Tensor:
        """Return the anomaly score [N]. The core divides a distance by its mean on validation data."""
        return self.loss(output, answer, state)

    def compute_scores(self, output: Tensor, answer: Tensor, state: DatatypeState) -> dict[str, Tensor]:
        """Return further scores [N] of each prediction. NaN excludes a row from the mean."""
        return {}

    def compute_metrics(
        self, scores: Mapping[str, np.ndarray], weights: np.ndarray, state: DatatypeState
    ) -> dict[str, float]:
        """Return metrics from the scores of a whole pass. Scores named `rmse...` are squared errors."""
        means = {name: compute_weighted_mean(values, weights) for name, values in scores.items()}
        return {name: mean**0.5 if name.startswith("rmse") else mean for name, mean in means.items()}

    def get_headline_metric(self, state: DatatypeState) -> str | None:
        """Return the metric to print during training, or None for the first of AUC, accuracy and MAE."""
        return None

    def decode(self, output: Tensor, state: DatatypeState) -> dict[str, Column]:
        """Return the members of a prediction, such as `content`, as tensors, NumPy arrays or Arrow arrays [N]."""
        return {}

    def flatten_prediction(
        self, members: Mapping[str, pa.Array], state: DatatypeState, threshold: float | None
    ) -> dict[str, pa.Array]:
        """Return the columns of flat output by name suffix. `threshold` is the one passed to `predict`, if any."""
        return {"" if name == "content" else f"_{name}": column for name, column in members.items()}

    # During training

    def check_target(self, state: DatatypeState) -> None:
        """Raise a `DataError` if the values passed to `learn` cannot train an unconditional target."""

    def describe_target(self, state: DatatypeState) -> str:
        """Return a short description of a target's values, for the data summary."""
        return ""

    @classmethod
    def get_state(cls, model: Fitted | Mapping[str, DatatypeState], address: str) -> DatatypeState:
        """Return the state of a field of this type, in a model or in a preprocessor's `encoding_context`."""
        if isinstance(model, Mapping):
            return model["/" + address.lstrip("/")]
        return model.field_stats[cls.get_leaf(model, address).address].state

    @classmethod
    def get_leaf(cls, model: Fitted, address: str) -> Self:
        leaf = model.schema.find(address)
        if not isinstance(leaf, cls):
            raise SchemaError(f"{leaf.address} is a {type(leaf).__name__}, not a {cls.__name__}.")
        return leaf


def has_changed_options(new: Datatype, old: Datatype, options: tuple[str, ...]) -> bool:
    return any(getattr(new, name) != getattr(old, name) for name in options)


def compute_class_weights(counts: np.ndarray) -> np.ndarray:
    """Return inverse square root frequency weights, normalized to a mean of one over the counted values."""
    smoothed = np.asarray(counts, np.float64) + 1
    weights = smoothed**-0.5
    return np.asarray(weights * smoothed.sum() / (weights * smoothed).sum(), np.float32)


def make_struct_array(
    members: Mapping[str, Column], required: tuple[str, ...] = (), mask: pa.Array | None = None
) -> pa.Array:
    """Return a struct array of columns, of which the `required` ones are declared not null."""
    arrays = [to_arrow(column) for column in members.values()]
    fields = [pa.field(name, array.type, name not in required) for name, array in zip(members, arrays, strict=True)]
    return pa.StructArray.from_arrays(arrays, fields=fields, mask=mask)


def to_arrow(column: Column) -> pa.Array:
    return column if isinstance(column, pa.Array) else pa.array(np.asarray(column))


def is_text(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_string(dtype) or pa.types.is_large_string(dtype))


def is_number(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_floating(dtype) or pa.types.is_integer(dtype) or pa.types.is_decimal(dtype))


def is_list(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_list(dtype) or pa.types.is_large_list(dtype) or pa.types.is_fixed_size_list(dtype))
