"""The base of the types that keep a growing vocabulary of labels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relflow.datatypes.base import BadValue, Column, Fitted, Raw, is_text, make_struct_array
from relflow.datatypes.capabilities import CountingType, LabeledType, MergeableType
from relflow.datatypes.labels import (
    Label,
    append_labels,
    factorize_labels,
    get_label_family,
    hash_label,
    normalize_unicode,
    to_python_labels,
)
from relflow.schema.options import Flag, Probability


@dataclass
class VocabularyState:
    # In the order of their ids. A string keeps the Unicode form in which training first met it.
    labels: pa.Array | None = None
    # Each label's occurrences in the training data of all fits, and in all training batches.
    label_counts: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    presented_counts: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    normalizes_unicode: bool = True
    # By id: match keys, their hashes followed by a zero, and labels as text.
    _ids: dict[Label, int] | None = None
    _hashes: np.ndarray | None = None
    _names: pa.Array | None = None


class VocabularyType(LabeledType, CountingType, MergeableType, abstract=True):
    """Labels numbered in order of first occurrence. An unknown label is encoded as its hash, which is negative."""

    loss_is_nll = True
    state_type = VocabularyState

    p_unavailable: Probability = 0.01

    def get_parse_type(self, state: VocabularyState) -> str:
        if state.labels is None:
            return "label"
        dtype = state.labels.type
        if pa.types.is_integer(dtype) or (pa.types.is_decimal(dtype) and dtype.scale == 0 and dtype.precision < 19):
            return "integer"
        if pa.types.is_decimal(dtype):
            return "text"  # Parsing as float would lose digits.
        return {"numbers": "number", "Booleans": "boolean", "dates": "time"}.get(get_label_family(dtype), "text")

    def fold_strings(self, labels: list[Label]) -> list[Label]:
        """Return the forms in which string labels are stored."""
        return labels

    def factorize_values(self, values: pa.Array, state: VocabularyState) -> tuple[np.ndarray, list[Label]]:
        """Return the index [N] of each value among the distinct labels, and those labels in their stored form."""
        dtype = values.type if state.labels is None else state.labels.type
        family = get_label_family(dtype)
        if dtype != values.type and get_label_family(values.type) != family:
            values = convert_labels(values, dtype)
        codes, labels = factorize_labels(values)
        return codes, self.fold_strings(labels) if family == "strings" else labels

    def get_label_ids(self, state: VocabularyState) -> dict[Label, int]:
        """Return the id of each match key."""
        if state._ids is None:
            keys = [] if state.labels is None else get_match_keys(to_python_labels(state.labels), state)
            state._ids = {key: label_id for label_id, key in enumerate(keys)}
        return state._ids

    def get_label_hashes(self, ids: np.ndarray, state: VocabularyState) -> np.ndarray:
        """Return the hashes of encoded labels, known or not. The id -1 stays -1."""
        if state._hashes is None:
            state._hashes = np.array([*map(hash_label, self.get_label_ids(state)), 0], np.int64)
        return np.where(ids < 0, ids, state._hashes[np.maximum(ids, -1)])

    def get_labels(self, state: VocabularyState) -> list[Label]:
        return [] if state.labels is None else state.labels.to_pylist()

    def n_labels(self, state: VocabularyState) -> int:
        return len(state.label_counts)

    def learn(self, values: pa.Array, state: VocabularyState) -> None:
        codes, labels = self.factorize_values(values, state)
        self.add_labels(labels, np.bincount(codes), values.type, state)

    def add_labels(self, labels: list[Label], counts: np.ndarray, dtype: pa.DataType, state: VocabularyState) -> None:
        """Add `counts` to those of `labels`, which were read from `dtype`. New labels get the next ids."""
        ids, keys, new_labels = self.get_label_ids(state), get_match_keys(labels, state), []
        for key, label in zip(keys, labels, strict=True):
            if key not in ids:
                ids[key] = len(ids)
                new_labels.append(label)
        if new_labels:
            state.labels = append_labels(state.labels, new_labels, dtype)
            state.label_counts = np.pad(state.label_counts, (0, len(new_labels)))
            state.presented_counts = np.pad(state.presented_counts, (0, len(new_labels)))
            state._hashes = state._names = None
        np.add.at(state.label_counts, [ids[key] for key in keys], counts)

    def merge_state(self, state: VocabularyState, other: VocabularyState, base: VocabularyState) -> None:
        if other.labels is not None:
            counts = other.label_counts.copy()
            counts[: len(base.label_counts)] -= base.label_counts
            self.add_labels(to_python_labels(other.labels), counts, other.labels.type, state)

    def make_id_converter(self, state: VocabularyState, merged: VocabularyState) -> Callable[[Raw], Raw] | None:
        merged_ids = self.get_label_ids(merged)
        ids = np.array([merged_ids[key] for key in self.get_label_ids(state)], np.int64)
        return None if np.array_equal(ids, np.arange(len(ids))) else ids.take

    def encode(self, values: pa.Array, state: VocabularyState) -> Raw:
        codes, labels = self.factorize_values(values, state)
        ids, keys = self.get_label_ids(state), get_match_keys(labels, state)
        return np.array([ids[key] if key in ids else hash_label(key) for key in keys], np.int64)[codes]

    def update_counts(self, raw: Raw, state: VocabularyState) -> None:
        np.add.at(state.presented_counts, raw[raw >= 0], 1)

    def get_counts(self, state: VocabularyState) -> np.ndarray:
        return state.presented_counts

    def set_counts(self, counts: np.ndarray, state: VocabularyState) -> None:
        state.presented_counts = counts

    def get_label_names(self, ids: np.ndarray, state: VocabularyState) -> pa.Array:
        if state._names is None:
            state._names = pa.array([str(label) for label in self.get_labels(state)], pa.large_string())
        return state._names.take(ids) if len(state._names) else pa.nulls(len(ids), pa.large_string())

    def restore_label_type(self, names: pa.Array, state: VocabularyState) -> pa.Array:
        """Convert the result of `get_label_names` to the labels' own type."""
        if state.labels is None:
            return names
        if is_text(state.labels.type):
            return names.cast(state.labels.type)
        return state.labels.take(pc.index_in(names, self.get_label_names(np.arange(len(state.labels)), state)))

    @classmethod
    def vocabulary(cls, model: Fitted | Mapping[str, VocabularyState], address: str) -> tuple[Label, ...]:
        """Return the known labels, in their own type and in the order of their ids."""
        labels = cls.get_state(model, address).labels
        return () if labels is None else tuple(labels.to_pylist())

    @classmethod
    def counts(cls, model: Fitted, address: str) -> dict[Label, int]:
        """Return how often training has presented each label, masked or not, summed over epochs."""
        counts = cls.get_state(model, address).presented_counts
        return dict(zip(cls.vocabulary(model, address), map(int, counts), strict=True))


class CaseFoldingType(VocabularyType, abstract=True):
    """A vocabulary whose strings can be matched without surrounding spaces or letter case."""

    state_options = ("strip", "cased")

    strip: Flag = False
    cased: Flag = True

    def fold_strings(self, labels: list[Label]) -> list[Label]:
        labels = [str(label).strip() for label in labels] if self.strip else labels
        return labels if self.cased else [str(label).lower() for label in labels]


def get_match_keys(labels: list[Label], state: VocabularyState) -> list[Label]:
    """Return the forms in which `labels`, which are of one family, are compared."""
    if state.normalizes_unicode and labels and isinstance(labels[0], str):
        return list(map(normalize_unicode, labels))  # type: ignore[arg-type]
    return labels


def convert_labels(values: pa.Array, dtype: pa.DataType) -> pa.Array:
    """Convert values of another family to `dtype`. JSON and CSV hold dates and decimals as text."""
    reason = f"this field's labels are {get_label_family(dtype)}, not {get_label_family(values.type)}"
    try:
        if pa.types.is_date(dtype):
            return values.cast(pa.date32())
        if pa.types.is_decimal(dtype) and is_text(values.type):
            return values.cast(pa.decimal256(76, dtype.scale))
    except pa.ArrowException:
        raise BadValue(0, reason) from None
    raise BadValue(0, reason)


def make_candidate_lists(names: pa.Array, probabilities: Column, offsets: np.ndarray) -> pa.Array:
    """Return lists of labels with their probabilities."""
    members = make_struct_array({"value": names, "probability": probabilities}, required=("value", "probability"))
    return pa.ListArray.from_arrays(offsets.astype(np.int32), members, pa.list_(pa.field("element", members.type)))
