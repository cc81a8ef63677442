"""Text: free text, read by a frozen pretrained encoder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Annotated, Self

import numpy as np
import pyarrow as pa
from pydantic import Field

from relflow.datatypes.base import is_text
from relflow.datatypes.capabilities import MergeConflictError
from relflow.datatypes.text_encoder import (
    EmbeddingSettings,
    Pooling,
    TextEncoder,
    load_encoder,
    read_embedding_settings,
    resolve_revision,
)
from relflow.datatypes.vector import DenseType, VectorState
from relflow.errors import SchemaError, import_extra
from relflow.schema.options import Count


@dataclass
class TextState(VectorState):
    # Of the first fit's encoder: its weights and vocabulary, its tokenizer's behavior, and its configuration.
    fingerprint: str | None = None
    tokenizer_fingerprint: str | None = None
    settings: EmbeddingSettings = field(default_factory=EmbeddingSettings)
    # The hub commit of `Text.model`, so that later changes to the repository do not affect the model.
    revision: str | None = None


class Text(DenseType):
    """A string, as the vector that a Hugging Face encoder gives it. As a target it predicts that vector, not text.

    Attributes:
        model: A hub name or a directory. The model file records this encoder's fingerprint, and not its weights.
        max_length: The maximum number of tokens to read of a string.
        encoder_pooling: `"mean"`, `"max"`, `"cls"`, `"lasttoken"` or `"pooler"`. The default is the encoder's own.
        prefix: Text to put before each string, such as `"query: "`. The default is the encoder's default prompt.
        encoder_batch_size: Strings in one pass through the encoder.
        objective: `"l2"` or `"l1"`.
        jitter: Training noise on visible vectors.
    """

    accepts = (is_text,)
    expects = "strings"
    state_type = TextState
    state_options = ("prefix",)

    model: Annotated[str, Field(min_length=1)] = "sentence-transformers/all-MiniLM-L6-v2"
    max_length: Annotated[Count, Field(gt=2)] = 128
    encoder_pooling: Pooling | None = None
    prefix: str | None = None
    encoder_batch_size: Count = 32

    def model_post_init(self, context: object) -> None:
        if not find_spec("transformers"):  # Importing it takes seconds, so that is deferred to the first string.
            import_extra("transformers", "text")

    def inherit_state(self, old: Self, state: TextState) -> TextState | None:
        has_same_pooling = self.encoder_pooling in (old.encoder_pooling, state.settings.pooling)
        if not has_same_pooling or super().inherit_state(old, state) is None:
            return None
        return state if self.model == old.model else replace(state, revision=None)

    def get_parse_type(self, state: TextState) -> str:
        return "text"

    @contextmanager
    def translate_load_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise SchemaError(
                f"{self.address} cannot load the encoder {self.model!r}. It must be a hub name or a directory, "
                f"with safetensors weights and no code of its own. {error}"
            ) from error

    def get_source(self, state: TextState) -> tuple[str, str | None]:
        """Return the encoder's directory and None, or its hub name and revision."""
        if os.path.isdir(self.model):
            return os.path.abspath(self.model), None
        return self.model, state.revision or resolve_revision(self.model)

    def get_encoder(self, state: TextState) -> TextEncoder:
        with self.translate_load_errors():
            return load_encoder(*self.get_source(state))

    def learn(self, values: pa.Array, state: TextState) -> None:  # type: ignore[override]
        if state.fingerprint is None:
            encoder, (name, state.revision) = self.get_encoder(state), self.get_source(state)
            with self.translate_load_errors():
                settings = read_embedding_settings(name, state.revision, self.encoder_pooling)
            state.settings = settings if self.prefix is None else replace(settings, prefix=self.prefix)
            state.fingerprint, state.tokenizer_fingerprint = encoder.fingerprint, encoder.tokenizer_fingerprint
        super().learn(values, state)

    def merge_state(self, state: TextState, other: TextState, base: TextState) -> None:  # type: ignore[override]
        if other.fingerprint not in (None, state.fingerprint):
            raise MergeConflictError
        super().merge_state(state, other, base)

    def encode(self, values: pa.Array, state: TextState) -> np.ndarray:
        encoder, encoded = self.get_encoder(state), values.dictionary_encode()
        has_same_weights = state.fingerprint in (None, encoder.fingerprint)
        if not has_same_weights or state.tokenizer_fingerprint not in (None, encoder.tokenizer_fingerprint):
            raise SchemaError(
                f"{self.address} was trained with a different encoder from the one at {self.model!r}: its "
                f"{'tokenizer settings' if has_same_weights else 'weights or vocabulary'} differ. "
                "Set the right one with update(..., model=...), or reset the field and fit again."
            )
        if state.settings.pooling == "pooler" and not encoder.has_pooler:
            raise SchemaError(f'{self.address}: {self.model!r} has no trained pooler. Use encoder_pooling="mean".')
        strings = encoded.dictionary.to_pylist()
        vectors = encoder.embed_strings(strings, state.settings, self.max_length, self.encoder_batch_size)
        return np.asarray(vectors[encoded.indices.to_numpy()])

    def n_features(self, state: TextState) -> int:
        return 0 if state.center is None else len(state.center) * len(state.scales)
