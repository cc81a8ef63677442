"""Optional interfaces of a datatype. The core tests for these, and never for a concrete type."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa
from pydantic import model_validator
from torch import Tensor, nn

from relflow.datatypes.base import Datatype, Raw
from relflow.datatypes.labels import Label
from relflow.datatypes.stats import DatatypeState
from relflow.schema.address import Address
from relflow.schema.options import Flag
from relflow.schema.tree import Schema
from relflow.time_parsing import split_words

# N: values. K: features of a value. O: outputs. S: sampled classes. D: model width. F: fields.

BIRTH_WORDS = frozenset({"birth", "birthdate", "birthday", "born", "dob"})

# Fills float32 features [F, K, N] from encoded values [F, N]. Either array may be a strided view.
# It must be thread-safe, and must not modify the values.
type Featurizer = Callable[[np.ndarray, np.ndarray], None]
# A datatype's own `DatatypeModule`, which the core passes back to it.
type OwnModule = Any


class StackedFeatureType(Datatype, abstract=True):
    """An input encoded as one number. A branch's fields with equal `n_features` are featurized in one pass."""

    @classmethod
    @abstractmethod
    def build_featurizer(cls, states: Sequence[DatatypeState]) -> Featurizer:
        """Return the featurizer of the fields with these states. It is built once per network."""

    def compute_features(self, raw: Raw, state: DatatypeState) -> np.ndarray:
        features = np.empty((self.n_features(state), len(raw)), np.float32)
        self.build_featurizer([state])(raw[None], features[None])
        return features.T


class TemporalType(Datatype, abstract=True):
    """A point in time, from which the core derives ages, gaps and pooling windows. Times are Unix seconds.

    For a target, the core appends the reference time, or NaN, to the outputs as a last float64 column.

    Attributes:
        cutoff: Marks the root field that holds the record's reference time.
        future: Allows times after the cutoff.
        sort_key: Whether the field may order the items of its list. By default, all but future times and birth dates.
    """

    cutoff: Flag = False
    future: Flag = False
    sort_key: Flag | None = None

    @model_validator(mode="after")
    def check_future(self) -> Self:
        if self.cutoff and self.future:
            raise ValueError("cutoff=True and future=True cannot be combined")
        return self

    @property
    def is_cutoff(self) -> bool:
        return self.cutoff

    @property
    def is_sort_key(self) -> bool:
        if self.sort_key is not None:
            return self.sort_key
        return not self.future and BIRTH_WORDS.isdisjoint(split_words(str(self.name)))

    @abstractmethod
    def get_timestamps(self, raw: Raw) -> np.ndarray:
        """Return the time [N] of each encoded value."""

    @abstractmethod
    def shift_timestamps(self, raw: Raw, seconds: np.ndarray) -> Raw:
        """Return the encoded values, each moved by `seconds` [N]."""

    @abstractmethod
    def compute_time_features(
        self, raw: Raw, reference: np.ndarray, gaps: np.ndarray | None, state: DatatypeState
    ) -> np.ndarray:
        """Return features [N, K] from reference times [N] and gaps [N], which are NaN for a list's first item."""

    @abstractmethod
    def get_age_rank(self, features: np.ndarray) -> np.ndarray:
        """Return each age's rank [N] in training, from -0.5 to 0.5, given transposed features [K, N]."""

    @abstractmethod
    def get_scaled_age(self, features: np.ndarray) -> np.ndarray:
        """Return each age [N] on a scale of unit variance, given transposed features [K, N]."""

    def update_age_stats(
        self, timestamps: np.ndarray, reference: np.ndarray, gaps: np.ndarray, state: DatatypeState
    ) -> None:
        """Update `state` from one training chunk, after `learn`. All three arrays [N] may hold NaN."""

    def has_time_zone(self, state: DatatypeState) -> bool | None:
        """Return whether the training values had a time zone, or None if they had no time of day."""
        return None

    def get_time_zone(self, state: DatatypeState) -> str | None:
        """Return the zone of the training values, whose calendar durations follow."""
        return None

    def has_steps(self, state: DatatypeState) -> bool | None:
        """Return whether the training values were integer steps, which count as seconds. None if unknown."""
        return None

    def get_zoned_mask(self, values: pa.Array) -> np.ndarray:
        """Return which source values [N] have a time zone."""
        return np.zeros(len(values), bool)


class KeyedType(Datatype, abstract=True):
    """A value whose labels can be compared with those of other fields.

    Attributes:
        key: Fields with the same key hold the same kind of label. The default is the field's name.
    """

    key: str | None = None

    @abstractmethod
    def get_copyable_labels(self, raw: Raw, state: DatatypeState) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each label that the values hold, the ascending index of its value and its int64 hash."""


class JoinKeyType(KeyedType, abstract=True):
    """A value that is joined to equal values within its record, in the fields with the same `key`."""

    # Whether two such fields on one path are compared even if their keys differ.
    matches_any_key: ClassVar[bool] = False

    @abstractmethod
    def compute_join_keys(self, raw: Raw, state: DatatypeState) -> np.ndarray:
        """Return nonzero int64 hashes [N] that are equal for equal values, in any field, seen in training or not."""

    def get_copyable_labels(self, raw: Raw, state: DatatypeState) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(len(raw)), self.compute_join_keys(raw, state)


class LabeledType(Datatype, abstract=True):
    """A value encoded as ids in a vocabulary."""

    @abstractmethod
    def n_labels(self, state: DatatypeState) -> int:
        """Return the vocabulary size."""

    @abstractmethod
    def get_labels(self, state: DatatypeState) -> list[Label]:
        """Return the labels in the order of their ids."""

    @abstractmethod
    def get_label_names(self, ids: np.ndarray, state: DatatypeState) -> pa.Array:
        """Return the labels of `ids` as text."""


class ClassifierType(LabeledType, abstract=True):
    """One label, encoded as its id [N], which is negative if unknown. The first `n_labels` outputs are logits."""

    def get_top_k_sizes(self) -> tuple[int, ...]:
        """Return each k for which top-k accuracy is reported."""
        return ()

    def uses_sampled_softmax(self, state: DatatypeState) -> bool:
        """Return whether a training step computes only the outputs that `sample_negatives` selects."""
        return False

    def sample_negatives(self, answer: Tensor, state: DatatypeState, rng: np.random.Generator) -> tuple[Tensor, ...]:
        """Return the class ids [S] to compute, their logit offsets [S], and `answer` as indices into those ids."""
        raise NotImplementedError


class BinaryType(Datatype, abstract=True):
    """A target whose one output is a logit, and whose encoded target is 0.0 or 1.0."""

    def get_thresholds(self) -> tuple[float, ...]:
        """Return the probabilities at which decision metrics are reported."""
        return (0.5,)

    def compute_surprise(self, output: Tensor, answer: Tensor, state: DatatypeState) -> Tensor:
        return nn.functional.binary_cross_entropy_with_logits(output[:, 0], answer, reduction="none")

    def compute_scores(self, output: Tensor, answer: Tensor, state: DatatypeState) -> dict[str, Tensor]:
        return {"probability": output[:, 0].sigmoid(), "truth": answer}


class ScalarType(Datatype, abstract=True):
    """A target whose prediction is one number."""

    @abstractmethod
    def predict_scalar(self, output: Tensor, state: DatatypeState) -> Tensor:
        """Return the prediction [N] in source units."""

    def compute_interval_scores(self, output: Tensor, answer: Tensor, state: DatatypeState) -> dict[str, Tensor]:
        """Return the scores [N] of prediction intervals, for evaluation reports."""
        return {}

    def compute_baseline_scores(self, answer: Tensor, state: DatatypeState) -> dict[str, Tensor]:
        """Return the scores [N] for which a better constant baseline exists than the initial bias."""
        return {}


class CountingType(Datatype, abstract=True):
    """Counts how often training presents each class. The core sums the counts across processes."""

    @abstractmethod
    def update_counts(self, raw: Raw, state: DatatypeState) -> None:
        """Count the values of one training batch, masked ones included."""

    @abstractmethod
    def get_counts(self, state: DatatypeState) -> np.ndarray:
        """Return the count of each class."""

    @abstractmethod
    def set_counts(self, counts: np.ndarray, state: DatatypeState) -> None:
        """Replace the counts with an array of the same shape."""


class EmbeddingTableType(Datatype, abstract=True):
    """An input with rows in its branch's embedding table."""

    @abstractmethod
    def n_embedding_rows(self, state: DatatypeState) -> int:
        """Return the number of rows. Rows are initialized to zero, and may be added between epochs."""

    @abstractmethod
    def get_embedding_rows(self, raw: Raw, state: DatatypeState) -> np.ndarray:
        """Return each value's row index [N]. A negative index adds nothing."""


class DatatypeModule(nn.Module):
    """An embedder or an output head that a datatype builds."""

    def get_weights(self) -> Mapping[str, Tensor]:
        """Return the parameters and saved buffers by name. The names are stored in model files."""
        raise NotImplementedError

    def get_embedder(self) -> DatatypeModule | None:
        """For a head: return the embedder that it uses. Its weights keep one key, be the field an input or not."""
        return None


class CustomEmbedderType(Datatype, abstract=True):
    """An input with its own embedding module."""

    @abstractmethod
    def build_embedder(self, width: int, state: DatatypeState) -> DatatypeModule:
        """Return a module from the tensors of `get_embedder_inputs` to vectors [N, D]."""

    @abstractmethod
    def get_embedder_inputs(self, raw: Raw, state: DatatypeState) -> tuple[Tensor, ...]:
        """Return the arguments of the embedder."""


class CopySource(NamedTuple):
    """The visible values of an input from which a target copies labels.

    A target copies the values in its own group, which is an item of the two fields' lowest common branch.
    """

    leaf: KeyedType
    state: DatatypeState
    raw: Raw
    value_groups: np.ndarray  # One for each value, ascending.
    target_groups: np.ndarray  # One for each target.


class LabelCopyingType(KeyedType, abstract=True):
    """A target whose outputs favor the labels that visible inputs with the same `key` hold."""

    def copies_labels(self, state: DatatypeState) -> bool:
        return True

    def find_copy_sources(self, schema: Schema, state: DatatypeState) -> list[Address]:
        """Return the inputs to copy from. Inside a causal list, only those on the target's path or below its item."""
        level = self.address.parent
        is_causal = any(schema.branches[branch].causal for branch in self.address.ancestors)
        return [
            address
            for address, leaf in schema.active_leaves.items()
            if isinstance(leaf, KeyedType)
            and (leaf.key or leaf.name) == (self.key or self.name)
            and address != self.address
            and not schema.is_hidden(address)
            and (not is_causal or level.is_within(address.parent) or address.is_within(level))
            and self.copies_labels(state)
        ]

    @abstractmethod
    def find_copy_candidates(
        self, sources: Sequence[CopySource], target_count: int, state: DatatypeState
    ) -> tuple[Tensor, Tensor]:
        """Return the last two arguments of the copy layer, each with one row for each target."""

    @abstractmethod
    def build_copy_layer(self, width: int, state: DatatypeState) -> DatatypeModule:
        """Return a module from outputs [N, O], context [N, D] and the candidates to new outputs [N, O]."""


class CustomHeadType(Datatype, abstract=True):
    """A target with its own output head, which may add a loss and be updated between epochs."""

    @abstractmethod
    def build_head(self, width: int, state: DatatypeState, embedder: OwnModule) -> DatatypeModule:
        """Return a module from context [N, D] to outputs [N, O]. `embedder` is None unless the field is an input."""

    def compute_auxiliary_metrics(self, head: OwnModule, answer: Tensor) -> dict[str, Tensor]:
        """Return scalars to log for a training step. Those named `loss...` are also minimized."""
        return {}

    def update_heads(self, heads: Sequence[OwnModule], epoch: int, steps: int, state: DatatypeState) -> None:
        """Update the EMA head and the live head alike, before validation, after an epoch that had target values."""

    def warn_about_schema(self, schema: Schema) -> None:
        """Log a warning if a new model's schema would leave the head untrained."""


class MergeConflictError(Exception):
    """Raised by `merge_state` if two processes interpreted their values differently. Rank 0 then reads all records."""


class MergeableType(Datatype, abstract=True):
    """A type whose state can be learned in several processes, each from its own shard of the training records."""

    def merge_state(self, state: DatatypeState, other: DatatypeState, base: DatatypeState) -> None:
        """Add to `state` what `other` learned since it was copied from `base`. Called before `settle`."""
        raise NotImplementedError

    def make_id_converter(self, state: DatatypeState, merged: DatatypeState) -> Callable[[Raw], Raw] | None:
        """Return a function from values encoded with `state` to those of `merged`, or None if they are equal."""
        return None
