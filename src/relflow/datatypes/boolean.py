"""Boolean: true or false."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.nn.functional as F
from pydantic import AfterValidator, Field, StrictFloat, StrictInt, StrictStr, field_validator, model_validator
from torch import Tensor

from relflow.datatypes import listwise
from relflow.datatypes.base import BadValue, Column, Fitted, compute_class_weights, is_text, make_struct_array
from relflow.datatypes.capabilities import BinaryType, CountingType, Featurizer, MergeableType, StackedFeatureType
from relflow.datatypes.labels import normalize_unicode
from relflow.datatypes.metrics import compute_auc, compute_threshold_metrics, compute_weighted_mean
from relflow.errors import DataError
from relflow.schema.options import Count, Probability, sort_unique

BooleanLabel = StrictInt | StrictFloat | StrictStr
Thresholds = Annotated[
    tuple[Probability, ...], Field(min_length=1), AfterValidator(lambda values: tuple(dict.fromkeys(values)))
]


@dataclass
class BooleanState:
    # False and true values in the training data of all fits, and in all training batches.
    label_counts: np.ndarray = field(default_factory=lambda: np.zeros(2, np.int64))
    presented_counts: np.ndarray = field(default_factory=lambda: np.zeros(2, np.int64))


class Boolean(BinaryType, CountingType, StackedFeatureType, MergeableType):
    """A true or false value. The predicted probability is that of true, and is calibrated.

    Attributes:
        labels: The false and the true value of a column that is not Boolean, such as `(0, 1)` or `("no", "yes")`.
        decision_threshold: The probability from which flat output is true. `predict(threshold=)` overrides it.
        threshold: One or more probabilities at which to report decision metrics. It affects no output.
        objective: `"listwise"` trains a softmax over the items of each list, whose probabilities then sum to 1.
        topk: For `"listwise"`: each k at which MAP, NDCG and recall are reported. The default is 10.
    """

    accepts = (pa.types.is_boolean,)
    expects = 'true or false (for other values, name the false and the true one: labels=(0, 1) or ("no", "yes"))'
    loss_is_nll = True
    state_type = BooleanState
    output_options = ("objective",)
    target_options = ("objective", "topk", "threshold", "decision_threshold")

    labels: tuple[BooleanLabel, BooleanLabel] | None = None
    decision_threshold: Probability = 0.5
    threshold: Probability | Thresholds = 0.5
    objective: Literal["pointwise", "listwise"] = "pointwise"
    topk: Annotated[tuple[Count, ...], AfterValidator(sort_unique)] = ()

    @field_validator("labels")
    @classmethod
    def check_labels(cls, labels: tuple[BooleanLabel, ...] | None) -> tuple[BooleanLabel, ...] | None:
        if labels and (
            isinstance(labels[0], str) != isinstance(labels[1], str)
            or normalize_label(labels[0]) == normalize_label(labels[1])
        ):
            raise ValueError("the labels must be two different strings or two different numbers")
        return labels

    @model_validator(mode="after")
    def check_metric_options(self) -> Self:
        if self.topk and not self.is_listwise:
            raise ValueError('topk needs objective="listwise"')
        if self.threshold != 0.5 and self.is_listwise:
            raise ValueError('threshold has no effect with objective="listwise"')
        return self

    @property
    def is_listwise(self) -> bool:
        return self.objective == "listwise"

    def inherit_state(self, old: Self, state: BooleanState) -> BooleanState | None:
        """Keep the state when labels are renamed, unless a false label becomes the true one or the reverse."""
        pairs = zip(self.labels or (0, 1), reversed(old.labels or (0, 1)), strict=True)
        return None if any(normalize_label(label) == normalize_label(opposite) for label, opposite in pairs) else state

    def get_parse_type(self, state: BooleanState) -> str:
        return "boolean" if self.labels is None else "text" if isinstance(self.labels[0], str) else "number"

    def validate_values(self, values: pa.Array) -> pa.Array:
        if self.labels is None or pa.types.is_boolean(values.type):
            return super().validate_values(values)
        if pa.types.is_nested(values.type):
            raise BadValue(0, f"this Boolean needs one of {self.labels}, not {values.type}")
        encoded = values.dictionary_encode()
        truth_values: dict[object, bool | None] = {"": None} if is_text(values.type) else {}
        truth_values |= {normalize_label(self.labels[0]): False, normalize_label(self.labels[1]): True}
        labels = [normalize_label(label) for label in encoded.dictionary.to_pylist()]
        for code, label in enumerate(labels):
            if label not in truth_values:
                raise BadValue(pc.index(encoded.indices, code).as_py(), f"this Boolean needs one of {self.labels}")
        return pa.array([truth_values[label] for label in labels], pa.bool_()).take(encoded.indices)

    def learn(self, values: pa.Array, state: BooleanState) -> None:
        state.label_counts += (values.false_count, values.true_count)

    def merge_state(self, state: BooleanState, other: BooleanState, base: BooleanState) -> None:
        state.label_counts += other.label_counts - base.label_counts

    def encode(self, values: pa.Array, state: BooleanState) -> np.ndarray:
        return np.asarray(values.to_numpy(zero_copy_only=False))

    def n_features(self, state: BooleanState) -> int:
        return 1

    @classmethod
    def build_featurizer(cls, states: Sequence[BooleanState]) -> Featurizer:
        return write_signs

    def n_outputs(self, state: BooleanState) -> int:
        return 1

    def get_initial_bias(self, state: BooleanState) -> float:
        false_count, true_count = state.label_counts
        return math.log((true_count + 1) / (false_count + 1))

    def encode_target(self, raw: np.ndarray, state: BooleanState) -> Tensor:
        return torch.from_numpy(raw.astype(np.float32))

    def loss(self, output: Tensor, answer: Tensor, state: BooleanState) -> Tensor:
        if self.is_listwise:
            return listwise.compute_listwise_loss(output, answer)
        # Class weights shift the optimal logit by the log of their ratio. Adding that shift keeps `output` calibrated.
        false_weight, true_weight = map(float, compute_class_weights(state.label_counts))
        logits = output[:, 0] + math.log(true_weight / false_weight)
        weights = false_weight + (true_weight - false_weight) * answer
        return F.binary_cross_entropy_with_logits(logits, answer, reduction="none") * weights

    def compute_probabilities(self, output: Tensor) -> Tensor:
        return listwise.compute_log_probabilities(output).exp() if self.is_listwise else output[:, 0].sigmoid()

    def compute_surprise(self, output: Tensor, answer: Tensor, state: BooleanState) -> Tensor:
        if self.is_listwise:
            return F.binary_cross_entropy(self.compute_probabilities(output), answer, reduction="none")
        return super().compute_surprise(output, answer, state)

    def compute_scores(self, output: Tensor, answer: Tensor, state: BooleanState) -> dict[str, Tensor]:
        ranking = listwise.compute_ranking_scores(output, answer, self.topk or (10,)) if self.is_listwise else {}
        return {"probability": self.compute_probabilities(output), "truth": answer} | ranking

    def get_thresholds(self) -> tuple[float, ...]:
        return self.threshold if isinstance(self.threshold, tuple) else (self.threshold,)

    def compute_metrics(
        self, scores: Mapping[str, np.ndarray], weights: np.ndarray, state: BooleanState
    ) -> dict[str, float]:
        probabilities, labels = scores["probability"], scores["truth"] > 0
        metrics = {"auc.content": compute_auc(labels, probabilities, weights)}
        if self.is_listwise:
            return metrics | {name: compute_weighted_mean(scores[name], weights) for name in scores if "@" in name}
        for threshold in self.get_thresholds():
            for name, value in compute_threshold_metrics(labels, probabilities, weights, threshold).items():
                metrics[f"{name}@{threshold}.content"] = value
        return metrics

    def decode(self, output: Tensor, state: BooleanState) -> dict[str, Column]:
        members = {"probability": self.compute_probabilities(output)}
        return {"content": make_struct_array(members, required=("probability",))}

    def flatten_prediction(
        self, members: Mapping[str, pa.Array], state: BooleanState, threshold: float | None
    ) -> dict[str, pa.Array]:
        (probability,) = members["content"].flatten()
        is_true = pc.greater_equal(probability, self.decision_threshold if threshold is None else threshold)
        predicted = is_true if self.labels is None else pa.array(self.labels).take(is_true.cast(pa.int8()))
        return {"": predicted, "_probability": probability}

    def update_counts(self, raw: np.ndarray, state: BooleanState) -> None:
        state.presented_counts += np.bincount(raw, minlength=2)

    def get_counts(self, state: BooleanState) -> np.ndarray:
        return state.presented_counts

    def set_counts(self, counts: np.ndarray, state: BooleanState) -> None:
        state.presented_counts = counts

    def check_target(self, state: BooleanState) -> None:
        if min(state.label_counts) == 0:
            label = (self.labels or (False, True))[int(state.label_counts[1] > 0)]
            raise DataError(f"Every training value of the target {self.address} is {label!r}; it needs both classes.")

    def describe_target(self, state: BooleanState) -> str:
        return f"{state.label_counts[1] / state.label_counts.sum():.1%} true"

    @classmethod
    def counts(cls, model: Fitted, address: str) -> dict[bool, int]:
        """Return how often training has presented each value, masked or not, summed over epochs."""
        false_count, true_count = cls.get_state(model, address).presented_counts
        return {False: int(false_count), True: int(true_count)}


def write_signs(values: np.ndarray, output: np.ndarray) -> None:
    np.subtract(values * np.float32(2), 1, out=output[:, 0])


def normalize_label(label: object) -> object:
    return normalize_unicode(label).strip().casefold() if isinstance(label, str) else label
