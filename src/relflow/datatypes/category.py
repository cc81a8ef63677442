"""Category: one label from a vocabulary that grows in training."""

from typing import Annotated

import numpy as np
from pydantic import AfterValidator, Field
from torch import Tensor

from relflow.datatypes.base import Column, make_struct_array
from relflow.datatypes.capabilities import EmbeddingTableType
from relflow.datatypes.categorical import CategoricalType
from relflow.datatypes.vocabulary import CaseFoldingType, VocabularyState, make_candidate_lists
from relflow.schema.options import Count, Probability, sort_unique

# A vocabulary this small, whose labels all occur this often, is unlikely to meet a new label.
MAX_CLOSED_LABELS, MIN_CLOSED_COUNT = 64, 100


class EmbeddedLabelType(CategoricalType, CaseFoldingType, EmbeddingTableType, abstract=True):
    """A label with its own embedding, whose prediction lists the top candidates."""

    target_options = ("topk",)

    topk: Annotated[tuple[Annotated[int, Field(strict=True, gt=1)], ...], AfterValidator(sort_unique)] = ()

    def n_embedding_rows(self, state: VocabularyState) -> int:
        return self.n_labels(state)

    def get_embedding_rows(self, raw: np.ndarray, state: VocabularyState) -> np.ndarray:
        return raw

    def get_top_k_sizes(self) -> tuple[int, ...]:
        return self.topk

    def decode(self, output: Tensor, state: VocabularyState) -> dict[str, Column]:
        k = min(max(self.topk, default=0), self.n_labels(state))
        top = output.softmax(1).topk(k) if k else output.topk(0)
        names = self.get_label_names(top.indices.flatten().numpy(), state)
        candidates = make_candidate_lists(names, top.values.flatten(), np.arange(len(output) + 1) * k)
        members = self.decode_best_label(output, state) | {"topk": candidates}
        return {"content": make_struct_array(members, required=("probability", "topk"))}


class Category(EmbeddedLabelType):
    """A label, such as a merchant or a country. An unknown label has no embedding, but still joins exactly.

    Attributes:
        p_unavailable: The probability that training replaces an input label with the unknown label. The default is
            0.1, or 0.01 for up to 64 labels that each occur at least 100 times.
        strip: Remove the spaces around strings.
        cased: `False` matches strings in lower case.
        topk: Each k at which top-k accuracy is reported. Each prediction lists the largest k candidates.
        size: Rows to reserve in the embedding table. It does not limit the vocabulary.
        key: Fields with the same key are joined. The default is the field's name.
    """

    p_unavailable: Probability | None = None  # type: ignore[assignment]
    size: Annotated[Count, Field(le=100_000_000)] | None = None

    def n_embedding_rows(self, state: VocabularyState) -> int:
        return max(self.n_labels(state), self.size or 0)

    def get_unknown_rate(self, state: VocabularyState) -> float:
        if self.p_unavailable is not None:
            return self.p_unavailable
        counts = state.label_counts
        return 0.01 if 0 < len(counts) <= MAX_CLOSED_LABELS and np.minimum.reduce(counts) >= MIN_CLOSED_COUNT else 0.1
