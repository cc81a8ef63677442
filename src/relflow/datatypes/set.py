"""Set: any number of labels, in no order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.nn.functional as F
from pydantic import AfterValidator, BeforeValidator, Field
from torch import Tensor, nn

from relflow.datatypes.base import BadValue, Column, is_list, is_text
from relflow.datatypes.capabilities import CopySource, CustomEmbedderType, DatatypeModule, LabelCopyingType
from relflow.datatypes.label_copying import CopyLayer, find_copy_candidates
from relflow.datatypes.labels import LABEL_FAMILIES, get_label_family
from relflow.datatypes.metrics import compute_ranking_metrics, compute_weighted_mean, compute_weighted_ratio
from relflow.datatypes.vocabulary import CaseFoldingType, VocabularyState, make_candidate_lists
from relflow.errors import DataError
from relflow.schema.options import Count, Probability, sort_unique

# N: sets. M: their members, end to end. V: known labels. D: model width. A set is encoded as an Arrow list of ids.

# Embeddings start at zero. This factor lets them reach a useful size in few steps.
EMBEDDING_GAIN = 8.0
# Above this many labels, a target with no `topk` reports metrics at DEFAULT_TOP_K, and lists a limited number.
LARGE_VOCABULARY, DEFAULT_TOP_K = 1000, 10
# The loss is the mean over labels, but is divided by at most this many, so that it does not vanish.
MAX_LOSS_DIVISOR = 64
TopK = Annotated[
    tuple[Count, ...], BeforeValidator(lambda k: (k,) if isinstance(k, int) else k), AfterValidator(sort_unique)
]


@dataclass
class SetState(VocabularyState):
    set_count: int = 0
    copies_labels: bool = True
    # The labels that nested output lists for a large vocabulary, with no `topk` or `threshold`. None lists all.
    output_limit: int | None = 100
    # The hashes of the labels, and their sort order.
    _sorted_hashes: tuple[np.ndarray, np.ndarray] | None = None


class SetEmbedding(DatatypeModule):
    """The mean of the known members' embeddings, plus a marker if any member is unknown."""

    def __init__(self, label_count: int, width: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.zeros(label_count, width))
        self.marker = nn.Parameter(torch.zeros(width))

    def get_weights(self) -> dict[str, Tensor]:
        return {"table": self.table, "marker": self.marker}

    def forward(self, ids: Tensor, set_index: Tensor, weights: Tensor, has_unknown: Tensor) -> Tensor:
        vectors = self.table.index_select(0, ids) * weights  # [M, D]
        return EMBEDDING_GAIN * (has_unknown * self.marker).index_add(0, set_index, vectors)


class Set(CaseFoldingType, CustomEmbedderType, LabelCopyingType):
    """A list of labels, such as tags. Repeats and nulls are dropped, and a single label is a set of one.

    Attributes:
        topk: Each k at which MAP, NDCG and recall are reported. Predictions list the largest k labels, best first.
        threshold: List only the labels with at least this probability.
        key: As a target, it can copy labels from the inputs with the same key. The default is the field's name.
        separator: Splits a string such as `"red|blue"` into labels.
        p_unavailable: The probability that training replaces a member of an input with the unknown label.
        strip: Remove the spaces around strings.
        cased: `False` matches strings in lower case.
    """

    accepts = (
        lambda dtype: get_label_family(dtype.value_type if is_list(dtype) else dtype) in {*LABEL_FAMILIES, "null"},
    )
    expects = "lists of strings, numbers, Booleans, bytes or dates"
    state_type = SetState

    target_options = ("topk", "threshold")

    topk: TopK = ()
    threshold: Probability | None = None
    separator: Annotated[str, Field(min_length=1)] | None = None

    def get_parse_type(self, state: VocabularyState) -> str:
        return "text" if self.separator else "list"

    def read_members(self, values: pa.Array, state: SetState) -> tuple[np.ndarray, pa.Array]:
        """Return the index [M] of each label's set, and the labels."""
        if self.separator and is_text(values.type):
            set_index, labels = flatten_lists(pc.split_pattern(values, self.separator))
            labels = pc.utf8_trim_whitespace(labels)
            labels = pc.if_else(pc.equal(labels, ""), None, labels)
        else:
            set_index, labels = flatten_lists(values) if is_list(values.type) else (np.arange(len(values)), values)
        is_present = ~np.asarray(labels.is_null(nan_is_null=True))
        set_index, labels = set_index[is_present], labels.filter(is_present)
        try:
            if len(labels):
                self.factorize_values(labels[:1], state)
        except BadValue as error:
            raise BadValue(int(set_index[0]), error.reason) from None
        return set_index, labels

    def learn(self, values: pa.Array, state: SetState) -> None:  # type: ignore[override]
        state.set_count += len(values)
        state._sorted_hashes = None
        if len(labels := self.read_members(values, state)[1]):
            super().learn(labels, state)

    def merge_state(self, state: SetState, other: SetState, base: SetState) -> None:  # type: ignore[override]
        state.set_count += other.set_count - base.set_count
        state._sorted_hashes = None
        super().merge_state(state, other, base)

    def make_id_converter(
        self, state: VocabularyState, merged: VocabularyState
    ) -> Callable[[pa.Array], pa.Array] | None:
        if (convert_ids := super().make_id_converter(state, merged)) is None:
            return None

        def convert_sets(raw: pa.Array) -> pa.Array:
            set_index, members = flatten_lists(raw)
            ids = convert_ids(members.to_numpy())
            return build_lists(set_index, ids[np.lexsort((ids, set_index))], len(raw))

        return convert_sets

    def encode(self, values: pa.Array, state: SetState) -> pa.Array:  # type: ignore[override]
        set_index, labels = self.read_members(values, state)
        ids = super().encode(labels, state) if len(labels) else set_index
        ids = ids[np.lexsort((ids, set_index))]
        is_first = (np.diff(set_index, prepend=-1) != 0) | (np.diff(ids, prepend=0) != 0)
        return build_lists(set_index[is_first], ids[is_first], len(values))

    def augment_inputs(self, raw: pa.Array, state: SetState, rng: np.random.Generator) -> pa.Array:
        set_index, ids = flatten_lists(raw)
        return build_lists(set_index, np.where(rng.random(len(ids)) < self.p_unavailable, -1, ids), len(raw))

    def build_embedder(self, width: int, state: SetState) -> SetEmbedding:
        return SetEmbedding(self.n_labels(state), width)

    def get_embedder_inputs(self, raw: pa.Array, state: SetState) -> tuple[Tensor, ...]:
        set_index, ids, unknown_counts = split_known_members(raw)
        weights = (1 / np.bincount(set_index)[set_index, None]).astype(np.float32)
        has_unknown = (unknown_counts[:, None] > 0).astype(np.float32)
        return tuple(map(torch.from_numpy, (ids, set_index, weights, has_unknown)))

    def get_copyable_labels(self, raw: pa.Array, state: SetState) -> tuple[np.ndarray, np.ndarray]:
        set_index, ids = flatten_lists(raw)
        return set_index, self.get_label_hashes(ids.to_numpy(), state)

    def copies_labels(self, state: SetState) -> bool:
        return state.copies_labels

    def build_copy_layer(self, width: int, state: SetState) -> CopyLayer:
        return CopyLayer(width, self.n_labels(state))

    def find_copy_candidates(
        self, sources: Sequence[CopySource], target_count: int, state: SetState
    ) -> tuple[Tensor, Tensor]:
        if state._sorted_hashes is None:
            hashes = self.get_label_hashes(np.arange(self.n_labels(state)), state)
            state._sorted_hashes = hashes, hashes.argsort()
        return find_copy_candidates(sources, *state._sorted_hashes, target_count)

    def n_outputs(self, state: SetState) -> int:
        return max(self.n_labels(state), 1)

    def get_initial_bias(self, state: SetState) -> np.ndarray:
        counts = np.minimum(state.label_counts if self.n_labels(state) else 0, state.set_count)
        return np.asarray(np.log((counts + 0.5) / (state.set_count - counts + 0.5)))

    def encode_target(self, raw: pa.Array, state: SetState) -> Tensor:
        """Return each set's known ids, padded with -1, and in the last column its number of unknown members."""
        set_index, ids, unknown_counts = split_known_members(raw)
        columns = np.arange(len(ids)) - set_index.searchsorted(set_index)
        encoded = np.full((len(raw), columns.max(initial=0) + 2), -1)
        encoded[set_index, columns], encoded[:, -1] = ids, unknown_counts
        return torch.from_numpy(encoded)

    def compute_surprise(self, output: Tensor, answer: Tensor, state: SetState) -> Tensor:
        """Return the binary cross-entropy [N], summed over all labels."""
        ids = answer[:, :-1]
        return F.softplus(output).sum(1) - (output.gather(1, ids.clamp(min=0)) * (ids >= 0)).sum(1)

    def loss(self, output: Tensor, answer: Tensor, state: SetState) -> Tensor:
        return self.compute_surprise(output, answer, state) / min(output.shape[1], MAX_LOSS_DIVISOR)

    def get_top_k_sizes(self, state: SetState) -> tuple[int, ...]:
        return self.topk or ((DEFAULT_TOP_K,) if self.n_labels(state) > LARGE_VOCABULARY else ())

    def compute_scores(self, output: Tensor, answer: Tensor, state: SetState) -> dict[str, Tensor]:
        ids, unknown_counts = answer[:, :-1], answer[:, -1]
        scores = {
            "predicted": (output >= 0).sum(1),
            "hits": ((output.gather(1, ids.clamp(min=0)) >= 0) & (ids >= 0)).sum(1),
            "known": (ids >= 0).sum(1),
            "unknown": unknown_counts,
        }
        if sizes := self.get_top_k_sizes(state):
            top_ids = output.topk(min(sizes[-1], output.shape[1])).indices
            row_starts = torch.arange(len(output))[:, None] * output.shape[1]
            is_hit = np.isin(row_starts + top_ids, (row_starts + ids)[ids >= 0])
            for k in sizes:
                metrics = compute_ranking_metrics(is_hit, (scores["known"] + unknown_counts).numpy(), k)
                scores |= {f"{name}@{k}.content": torch.from_numpy(values) for name, values in metrics.items()}
        return scores

    def compute_metrics(
        self, scores: Mapping[str, np.ndarray], weights: np.ndarray, state: SetState
    ) -> dict[str, float]:
        predicted, hits, known, unknown = (
            scores[name].astype(np.float64) for name in ("predicted", "hits", "known", "unknown")
        )
        errors, is_complete, label_count = predicted + known - 2 * hits, unknown == 0, self.n_labels(state)
        ratios: dict[str, tuple[np.ndarray, np.ndarray | float]] = {
            "coverage.content": (known, known + unknown),
            "coverage.set": (is_complete, 1.0),
            "accuracy.content": (label_count - errors, label_count),
            "accuracy.set": (is_complete & (errors == 0), is_complete),
            "precision.content": (hits, predicted),
            "recall.content": (hits, known),
            "f1.content": (2 * hits, predicted + known),
            "recall.all": (hits, known + unknown),
            "f1.all": (2 * hits, predicted + known + unknown),
        }
        return {
            "vocabulary.size": float(label_count),
            "targets.known": float(known.sum()),
            "targets.unavailable": float(unknown.sum()),
            "sets.valued": float(len(weights)),
            "sets.complete": float(is_complete.sum()),
            **{name: compute_weighted_ratio(*terms, weights) for name, terms in ratios.items()},
            **{name: compute_weighted_mean(values, weights) for name, values in scores.items() if "@" in name},
        }

    def get_headline_metric(self, state: SetState) -> str:
        sizes = self.get_top_k_sizes(state)
        return f"recall@{sizes[-1]}.content" if sizes else "f1.content"

    def decode(self, output: Tensor, state: SetState) -> dict[str, Column]:
        logits, limit = output[:, : self.n_labels(state)], max(self.topk, default=None)
        if limit is None and self.threshold is None and logits.shape[1] > LARGE_VOCABULARY:
            limit = state.output_limit
        ids = torch.arange(logits.shape[1]).expand_as(logits)
        if limit is not None:
            # The default limit never drops a label that is more likely than not.
            limit = limit if self.topk else int((logits >= 0).sum(1).numpy().max(initial=limit))
            ranks = torch.arange(min(limit, logits.shape[1]))
            logits, ids = logits.topk(len(ranks))
        probabilities = logits.sigmoid()
        is_listed = probabilities >= (self.threshold or 0)
        if limit is not None and not self.topk:
            is_listed = (logits >= 0) | (ranks < (state.output_limit or 0))
        names, offsets = self.get_label_names(ids[is_listed].numpy(), state), np.append(0, is_listed.sum(1).cumsum(0))
        return {"content": make_candidate_lists(names, probabilities[is_listed], offsets)}

    def flatten_prediction(
        self, members: Mapping[str, pa.Array], state: SetState, threshold: float | None
    ) -> dict[str, pa.Array]:
        content = members["content"]
        set_index, candidates = flatten_lists(content)
        cutoff = next(value for value in (self.threshold, threshold, 0 if self.topk else 0.5) if value is not None)
        is_kept = candidates.field("probability").to_numpy() >= cutoff
        names, probabilities = candidates.filter(is_kept).flatten()
        columns = {"": self.restore_label_type(names, state), "_probability": probabilities}
        return {
            suffix: build_lists(set_index[is_kept], column, len(content), content.is_null())
            for suffix, column in columns.items()
        }

    def update_counts(self, raw: pa.Array, state: VocabularyState) -> None:
        super().update_counts(raw.flatten().to_numpy(), state)

    def check_target(self, state: SetState) -> None:
        if not self.n_labels(state):
            raise DataError(f"Every training value of the target {self.address} is empty; it needs a label.")

    def describe_target(self, state: SetState) -> str:
        return f"{self.n_labels(state):,} labels"


def flatten_lists(lists: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Return the index [M] of each member's list, and the members."""
    return np.arange(len(lists)).repeat(pc.list_value_length(lists).fill_null(0).to_numpy()), lists.flatten()


def build_lists(list_index: np.ndarray, members: Column, count: int, null_mask: pa.Array | None = None) -> pa.Array:
    return pa.LargeListArray.from_arrays(list_index.searchsorted(np.arange(count + 1)), members, mask=null_mask)


def split_known_members(raw: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the set index and the id of each known member, and the number [N] of unknown members in each set."""
    set_index, members = flatten_lists(raw)
    is_known = (ids := members.to_numpy()) >= 0
    return set_index[is_known], ids[is_known], np.bincount(set_index[~is_known], minlength=len(raw))
