"""The base of the types that hold one label of a vocabulary, and classification over that vocabulary."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from relflow.datatypes.base import Column
from relflow.datatypes.capabilities import ClassifierType, JoinKeyType
from relflow.datatypes.labels import LABEL_FAMILIES
from relflow.datatypes.metrics import compute_top_k_hits, compute_weighted_mean
from relflow.datatypes.vocabulary import VocabularyState, VocabularyType
from relflow.errors import DataError

# With more labels than this, a training step uses sampled softmax: its own targets and some sampled negatives.
MAX_FULL_SOFTMAX_LABELS = 16_384
NEGATIVE_SAMPLE_COUNT = 256


class CategoricalType(JoinKeyType, VocabularyType, ClassifierType, abstract=True):
    """One label of a vocabulary. As a target, its first outputs are the logits of the known labels."""

    accepts = tuple(LABEL_FAMILIES.values())
    expects = "strings, numbers, Booleans, bytes or dates"

    def compute_join_keys(self, raw: np.ndarray, state: VocabularyState) -> np.ndarray:
        return self.get_label_hashes(raw, state)

    def get_unknown_rate(self, state: VocabularyState) -> float:
        return self.p_unavailable

    def augment_inputs(self, raw: np.ndarray, state: VocabularyState, rng: np.random.Generator) -> np.ndarray:
        rate = self.get_unknown_rate(state)
        return np.where(rng.random(len(raw), np.float32) < rate, -1, raw) if rate else raw

    def n_outputs(self, state: VocabularyState) -> int:
        return max(self.n_labels(state), 1)

    def get_initial_bias(self, state: VocabularyState) -> np.ndarray | float:
        if not self.n_labels(state):
            return 0.0
        return np.asarray(np.log((state.label_counts + 1) / (state.label_counts + 1).sum()))

    def get_scorable_mask(self, raw: np.ndarray) -> np.ndarray:
        return raw >= 0

    def uses_sampled_softmax(self, state: VocabularyState) -> bool:
        return self.n_labels(state) > MAX_FULL_SOFTMAX_LABELS

    def sample_negatives(self, answer: Tensor, state: VocabularyState, rng: np.random.Generator) -> tuple[Tensor, ...]:
        label_count = self.n_labels(state)
        positives, inverse = np.unique(answer.numpy(), return_inverse=True)
        negatives = np.setdiff1d(rng.integers(label_count, size=NEGATIVE_SAMPLE_COUNT), positives)
        # The offset corrects for the sampling rate, so that the softmax denominator is unbiased.
        offsets = np.zeros(len(positives) + len(negatives), np.float32)
        offsets[len(positives) :] = np.log(max(label_count - len(positives), 1) / max(len(negatives), 1))
        return tuple(torch.from_numpy(array) for array in (np.concatenate([positives, negatives]), offsets, inverse))

    def loss(self, output: Tensor, answer: Tensor, state: VocabularyState) -> Tensor:
        return F.cross_entropy(output, answer, reduction="none")

    def compute_scores(self, output: Tensor, answer: Tensor, state: VocabularyState) -> dict[str, Tensor]:
        logits = output[:, : max(self.n_labels(state), 1)]
        return {
            "accuracy.content": logits.argmax(1) == answer,
            **{f"accuracy.top{k}": compute_top_k_hits(logits, answer, k) for k in self.get_top_k_sizes()},
            "nll.content": F.cross_entropy(logits, answer, reduction="none"),
        }

    def compute_metrics(
        self, scores: Mapping[str, np.ndarray], weights: np.ndarray, state: VocabularyState
    ) -> dict[str, float]:
        is_correct = scores["accuracy.content"]  # NaN where the target is an unknown label.
        is_known = ~np.isnan(is_correct)
        # With no known target, these two are reported as NaN.
        scores = {**scores, "accuracy.content": is_correct, "nll.content": scores["nll.content"]}
        return super().compute_metrics(scores, weights, state) | {
            "accuracy.all": compute_weighted_mean(np.nan_to_num(is_correct), weights),
            "coverage.content": compute_weighted_mean(is_known.astype(np.float64), weights),
            "targets.known": float(is_known.sum()),
            "targets.unavailable": float((~is_known).sum()),
            "vocabulary.size": float(self.n_labels(state)),
        }

    def decode_best_label(self, logits: Tensor, state: VocabularyState) -> dict[str, Column]:
        probability, ids = logits.softmax(1).max(1)
        return {
            "value": self.get_label_names(ids.numpy(), state),
            "probability": probability * bool(self.n_labels(state)),
        }

    def flatten_prediction(
        self, members: Mapping[str, pa.Array], state: VocabularyState, threshold: float | None
    ) -> dict[str, pa.Array]:
        names, probability, *_ = members["content"].flatten()
        return {"": self.restore_label_type(names, state), "_probability": probability}

    def check_target(self, state: VocabularyState) -> None:
        if np.count_nonzero(state.label_counts) < 2:
            label = self.get_labels(state)[state.label_counts.argmax()]
            raise DataError(f"Every training value of the target {self.address} is {label!r}; it needs two classes.")

    def describe_target(self, state: VocabularyState) -> str:
        return (
            f"{self.n_labels(state):,} labels, the commonest {state.label_counts.max() / state.label_counts.sum():.1%}"
        )
