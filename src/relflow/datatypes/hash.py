"""Hash: an id of which only equality matters."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from relflow.datatypes.base import is_text
from relflow.datatypes.capabilities import JoinKeyType
from relflow.datatypes.labels import LABEL_FAMILIES, factorize_labels, hash_label, normalize_unicode
from relflow.schema.options import Count, Multiple

# N: values. H: hashes of each value. B: buckets.

BITS_PER_HASH = 8


@dataclass
class HashState:
    normalizes_unicode: bool = True


class Hash(JoinKeyType):
    """An id, such as a device or a card. Nothing is stored or learned about any one id, so new ids work like old ones.

    Attributes:
        n_hashes: Independent hashes of each id. Each gives eight input bits and, in a target, one bucket.
        n_buckets: The classes that a target predicts for each hash.
        key: Fields with the same key are joined. The default is the field's name.
    """

    accepts = tuple(LABEL_FAMILIES.values())
    expects = "strings, numbers, Booleans, bytes or dates"
    state_type = HashState
    state_options = ("n_hashes",)
    output_options = target_options = ("n_buckets",)
    loss_is_nll = True
    matches_any_key = True

    n_hashes: Multiple = 1
    n_buckets: Annotated[Count, Field(gt=1, le=65_536)] = 4

    def get_parse_type(self, state: HashState) -> str:
        return "text"

    def encode(self, values: pa.Array, state: HashState) -> np.ndarray:
        codes, labels = factorize_labels(values)
        keys = map(normalize_unicode, labels) if is_text(values.type) and state.normalizes_unicode else labels  # type: ignore[arg-type]
        return np.asarray(np.fromiter(map(hash_label, keys), np.int64, len(labels))[codes])

    def compute_join_keys(self, raw: np.ndarray, state: HashState) -> np.ndarray:
        return raw

    def compute_hashes(self, raw: np.ndarray) -> np.ndarray:
        """Return the first outputs [N, H] of SplitMix64, seeded with each encoded value."""
        bits = raw.view(np.uint64)[:, None] + np.arange(1, self.n_hashes + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
        return np.asarray(bits ^ bits >> 31)

    def augment_inputs(self, raw: np.ndarray, state: HashState, rng: np.random.Generator) -> np.ndarray:
        # A salt for each batch prevents memorizing ids. It depends on the seed of `rng` only, so all fields share it.
        return np.asarray(raw ^ rng.bit_generator.seed_seq.generate_state(1, np.uint64).view(np.int64))

    def n_features(self, state: HashState) -> int:
        return self.n_hashes * BITS_PER_HASH

    def compute_features(self, raw: np.ndarray, state: HashState) -> np.ndarray:
        return np.asarray(np.unpackbits(self.compute_hashes(raw).astype(np.uint8), axis=1) - np.float32(0.5))

    def n_outputs(self, state: HashState) -> int:
        return self.n_hashes * self.n_buckets

    def encode_target(self, raw: np.ndarray, state: HashState) -> Tensor:
        return torch.from_numpy((self.compute_hashes(raw) % self.n_buckets).astype(np.int64))

    def get_logits(self, output: Tensor) -> Tensor:
        return output.reshape(len(output), self.n_buckets, self.n_hashes)  # [N, B, H]

    def loss(self, output: Tensor, answer: Tensor, state: HashState) -> Tensor:
        return F.cross_entropy(self.get_logits(output), answer, reduction="none").mean(1)

    def compute_scores(self, output: Tensor, answer: Tensor, state: HashState) -> dict[str, Tensor]:
        return {"accuracy.content": (self.get_logits(output).argmax(1) == answer).float().mean(1)}
