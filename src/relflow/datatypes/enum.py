"""Enum: one label from a declared list."""

from collections.abc import Mapping
from typing import Self

import numpy as np
import pyarrow as pa
from pydantic import Field, field_validator, model_validator

from relflow.datatypes.base import BadValue, Fitted, has_changed_options
from relflow.datatypes.category import EmbeddedLabelType
from relflow.datatypes.labels import Label
from relflow.datatypes.vocabulary import VocabularyState, get_match_keys
from relflow.errors import find_nearest_name


class Enum(EmbeddedLabelType):
    """A label from a closed list. Any other label is an error, in every stage. It has the options of `Category`.

    Attributes:
        values: The labels, all of one type: Booleans, integers, floats, strings or bytes. Ids follow their order.
    """

    values: tuple[object, ...] = Field(min_length=1)

    @field_validator("values")
    @classmethod
    def normalize_values(cls, declared: tuple[object, ...]) -> tuple[object, ...]:
        values = tuple(map(normalize_value, declared))
        value_type, *other_types = set(map(type, values))
        if other_types or value_type not in (bool, int, float, str, bytes):
            raise ValueError("the labels must be all Booleans, all integers, all floats, all strings or all bytes")
        limit = 2**63 if value_type is int else np.inf
        if not all(abs(value) < limit for value in values if isinstance(value, int | float)):
            raise ValueError("numbers must be finite, and integers must fit 64 bits")
        return values

    @model_validator(mode="after")
    def check_values(self) -> Self:
        if (self.strip or not self.cased) and not isinstance(self.values[0], str):
            raise ValueError("strip and cased apply to strings only")
        if len(set(self.get_declared_labels())) < len(self.values):
            raise ValueError("a label is repeated in values, once strip and cased are applied")
        return self

    def get_declared_labels(self) -> list[Label]:
        labels: list[Label] = list(self.values)  # type: ignore[arg-type]
        return self.fold_strings(labels) if isinstance(labels[0], str) else labels

    def fill_vocabulary(self, state: VocabularyState) -> VocabularyState:
        """Add the declared labels that `state` lacks, which needs no data."""
        if added_count := len(self.values) - len(state.label_counts):
            labels = self.get_declared_labels()
            # Labels that differ only in Unicode form were declared as distinct, so they are matched exactly.
            state.normalizes_unicode &= len(set(get_match_keys(labels, state))) == len(labels)
            state.labels, state._ids, state._hashes, state._names = pa.array(labels), None, None, None
            state.presented_counts = np.pad(state.presented_counts, (0, added_count))
            state.label_counts = np.pad(state.label_counts, (0, added_count))
        return state

    def inherit_state(self, old: Self, state: VocabularyState) -> VocabularyState | None:
        """Keep the state if labels are only appended, since the other labels keep their ids."""
        has_same_prefix = repr(self.values[: len(old.values)]) == repr(old.values)  # 1 == True, but not by `repr`.
        if has_changed_options(self, old, self.state_options) or not has_same_prefix:
            return None
        return self.fill_vocabulary(VocabularyState(**vars(state)))

    def get_parse_type(self, state: VocabularyState) -> str:
        return super().get_parse_type(self.fill_vocabulary(state))

    def n_labels(self, state: VocabularyState) -> int:
        return super().n_labels(self.fill_vocabulary(state))

    def factorize_values(self, values: pa.Array, state: VocabularyState) -> tuple[np.ndarray, list[Label]]:
        codes, labels = super().factorize_values(values, self.fill_vocabulary(state))
        ids = self.get_label_ids(state)
        for code, key in enumerate(get_match_keys(labels, state)):
            if key not in ids:
                match = find_nearest_name(str(key), ids)
                fix = f"change it to {match!r}" if match else "declare a Category"
                raise BadValue(int((codes == code).argmax()), f"it is not among this Enum's values (add it, or {fix})")
        return codes, labels

    @classmethod
    def get_state(cls, model: Fitted | Mapping[str, VocabularyState], address: str) -> VocabularyState:
        state: VocabularyState = super().get_state(model, address)
        return state if isinstance(model, Mapping) else cls.get_leaf(model, address).fill_vocabulary(state)


def normalize_value(value: object) -> object:
    if isinstance(value, Mapping) and value.keys() == {"hex"}:  # A schema dump holds bytes in this form.
        return bytes.fromhex(str(value["hex"]))
    return value.item() if isinstance(value, np.generic) else value
