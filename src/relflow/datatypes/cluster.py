"""Cluster: a label represented by its soft assignment to a few latent groups."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Annotated, ClassVar

import numpy as np
import pyarrow as pa
import torch
from pydantic import Field, ValidatorFunctionWrapHandler, field_validator
from torch import Tensor

from relflow.datatypes.base import BadValue, Column, EditableModel, FieldSnapshot, make_struct_array
from relflow.datatypes.capabilities import CustomEmbedderType, CustomHeadType
from relflow.datatypes.categorical import CategoricalType
from relflow.datatypes.cluster_adaptation import assign_columns, compute_centroids, find_partition
from relflow.datatypes.cluster_modules import OFFSET_GAIN, ClusterEmbedding, ClusterHead
from relflow.datatypes.labels import Label
from relflow.datatypes.vocabulary import VocabularyState
from relflow.errors import SchemaError
from relflow.schema.options import Count, Probability
from relflow.schema.tree import Schema

# A cluster id, or a probability for each column.
type Assignment = int | Sequence[float] | np.ndarray

BALANCE_WEIGHT = 0.01
# L2 coefficient on each label's assignment-logit offset.
OFFSET_L2_WEIGHT = 0.003
# No regrouping before this step: Adam's first updates all have one size, which resembles groups.
MIN_REGROUP_STEPS = 64
# In regrouping, a label's weight grows with its training count up to this.
FULL_WEIGHT_COUNT = 16
# Below this relative variance, labels are not split, and a merge loses nothing.
MIN_RELATIVE_VARIANCE = 0.02
# Groups are accepted only if their probabilities of some column differ by this factor, which noise does not reach.
MIN_PROBABILITY_RATIO = 3.0


@dataclass
class ClusterState(VocabularyState):
    # Embedding weights set before the first fit. A model that has weights counts as fitted, so they are kept here.
    initial_weights: dict[str, np.ndarray] = field(default_factory=dict)
    reads_own_item: bool = False


class Cluster(CategoricalType, CustomEmbedderType, CustomHeadType):
    """A label, such as a merchant, that is represented by its probabilities of a few learned groups.

    Attributes:
        bounds: The number of clusters, or `(lower, upper)` to let training choose. Also spelled `n_clusters`.
        p_unavailable: The probability that training replaces an input label with the unknown label.
        ema_decay: The decay of the moving averages of cluster usage and of its distance from the bounds.
        revive_temperature: After this many epochs, clusters are revived only every second epoch, and so on.
            Zero never revives any.
        key: Fields with the same key are joined. The default is the field's name.
    """

    state_type = ClusterState
    state_options = ("bounds",)
    option_aliases: ClassVar[Mapping[str, str]] = {"n_clusters": "bounds"}
    conditions_on_item = False
    weights_state_loss = False

    bounds: tuple[Count, Annotated[Count, Field(le=1024)]]
    ema_decay: Probability = 0.99
    revive_temperature: Annotated[float, Field(strict=True, ge=0)] = 10.0

    @field_validator("bounds", mode="wrap")
    @classmethod
    def normalize_bounds(cls, bounds: object, validate: ValidatorFunctionWrapHandler) -> tuple[int, int]:
        lower, upper = validate((bounds, bounds) if isinstance(bounds, int) else bounds)
        if lower > upper:
            raise ValueError("the lower bound exceeds the upper")
        return lower, upper

    @property
    def n_clusters(self) -> tuple[int, int]:
        return self.bounds

    def reads_own_item(self, state: ClusterState) -> bool:
        return state.reads_own_item

    def warn_about_schema(self, schema: Schema) -> None:
        if self.address not in schema.objectives:
            logging.getLogger("relflow").warning(
                "%s has no reconstructing mask, so its clusters are never regrouped. "
                "Give it mask=rf.Mask(rate=0.15, reconstruct=True).",
                self.address,
            )

    def build_embedder(self, width: int, state: ClusterState) -> ClusterEmbedding:
        embedding = ClusterEmbedding(self.n_labels(state), self.bounds, width)
        embedding.load_weights(state.initial_weights)
        return embedding

    def get_embedder_inputs(self, raw: np.ndarray, state: ClusterState) -> tuple[Tensor, ...]:
        return (torch.tensor(raw),)

    def build_head(self, width: int, state: ClusterState, embedder: ClusterEmbedding | None) -> ClusterHead:
        embedding = embedder or self.build_embedder(width, state)
        return ClusterHead(embedding, self.get_initial_bias(state), is_input=embedder is not None)

    def n_outputs(self, state: VocabularyState) -> int:
        return super().n_outputs(state) + self.bounds[1]

    def loss(self, output: Tensor, answer: Tensor, state: VocabularyState) -> Tensor:
        return super().loss(output[:, : -self.bounds[1]], answer, state)

    def decode(self, output: Tensor, state: ClusterState) -> dict[str, Column]:
        probability, cluster_id = output[:, -self.bounds[1] :].max(1)
        cluster = {"value": cluster_id.int(), "probability": probability}
        label = self.decode_best_label(output[:, : -self.bounds[1]], state)
        return {
            "cluster": make_struct_array(cluster, required=("value", "probability")),
            "content": make_struct_array(label, required=("probability",)),
        }

    def flatten_prediction(
        self, members: Mapping[str, pa.Array], state: VocabularyState, threshold: float | None
    ) -> dict[str, pa.Array]:
        cluster_id, probability = members["cluster"].flatten()
        columns = super().flatten_prediction(members, state, threshold)
        return columns | {"_cluster": cluster_id, "_cluster_probability": probability}

    def compute_auxiliary_metrics(self, head: ClusterHead, answer: Tensor) -> dict[str, Tensor]:
        embedding, (lower, upper) = head.embedding, self.bounds
        usage, committed_count = embedding.compute_assignments(answer).mean(0), (embedding.gate == 0).sum()
        with torch.no_grad():
            embedding.usage.lerp_(usage, 1 - self.ema_decay)
            entropy = compute_entropy(embedding.usage)
            embedding.adherence.lerp_((entropy.exp() - entropy.exp().clamp(lower, upper)).abs(), 1 - self.ema_decay)
        imbalance = (committed_count.log() - compute_entropy(usage)).clamp(min=0)
        offset_norm = (OFFSET_GAIN * embedding.offsets.index_select(0, answer)).square().sum(1).mean()
        return {
            "loss.cluster": BALANCE_WEIGHT * (1 + embedding.adherence[0]) * imbalance + OFFSET_L2_WEIGHT * offset_norm,
            "cluster.active": (embedding.usage > 0.1 / upper).sum(),
            "cluster.committed": committed_count,
            "cluster.usage_entropy": entropy,
            "cluster.adherence": embedding.adherence[0].clone(),
        }

    @torch.no_grad()
    def update_heads(self, heads: Sequence[ClusterHead], epoch: int, steps: int, state: ClusterState) -> None:
        """If the labels' vectors form separated groups, give each group its own column."""
        embedding, (lower, upper) = heads[0].embedding, self.bounds
        assignments = embedding.compute_assignments().cpu().double()
        min_variance = MIN_RELATIVE_VARIANCE * assignments.mean(0).square().sum()
        if steps < MIN_REGROUP_STEPS or assignments.var(0, correction=0).sum() < min_variance:
            return
        committed_count = int((embedding.gate == 0).sum())
        weights = torch.from_numpy(state.label_counts.clip(1, FULL_WEIGHT_COUNT) / FULL_WEIGHT_COUNT)
        may_revive = self.revive_temperature and epoch % (1 + epoch // self.revive_temperature) == 0
        vectors = heads[0].compute_label_vectors()
        partition = find_partition(vectors, weights, lower, upper if may_revive else committed_count)
        if partition is None:
            return
        centroids = compute_centroids(assignments, weights, partition.group_index)[0]
        if not (centroids.amax(0) > MIN_PROBABILITY_RATIO * centroids.amin(0)).any():
            return
        columns = assign_columns(centroids)
        if len(columns) == committed_count and torch.equal(columns[partition.group_index], assignments.argmax(1)):
            return
        if len(columns) >= committed_count or partition.within_variance_ratio < MIN_RELATIVE_VARIANCE:
            for head in heads:
                head.regroup_labels(partition.group_index, weights, columns)

    def load_embedder(self, model: EditableModel, snapshot: FieldSnapshot) -> ClusterEmbedding:
        """Build a detached copy of this field's embedder from `snapshot`."""
        with torch.random.fork_rng(devices=[]):
            embedding = self.build_embedder(model.schema.d_model, snapshot.state)
        embedding.load_weights(snapshot.embedder_weights)
        return embedding.requires_grad_(False)

    @classmethod
    def assignments(cls, model: EditableModel, address: str) -> dict[Label, dict[str, int | tuple[float, ...]]]:
        """Return each label's most probable `cluster`, and its `probabilities` over all columns."""
        leaf = cls.get_leaf(model, address)
        rows = leaf.load_embedder(model, model._get_field_snapshot(leaf.address)).compute_assignments().tolist()
        pairs = zip(cls.vocabulary(model, address), rows, strict=False)
        return {label: {"cluster": row.index(max(row)), "probabilities": tuple(row)} for label, row in pairs}

    @classmethod
    def status(cls, model: EditableModel, address: str) -> dict[str, tuple[float, ...]]:
        """Return the `committed` columns, and the moving average of each column's `usage`."""
        leaf = cls.get_leaf(model, address)
        embedding = leaf.load_embedder(model, model._get_field_snapshot(leaf.address))
        committed = np.flatnonzero(embedding.gate == 0).tolist()
        return {"committed": tuple(committed), "usage": tuple(embedding.usage.tolist())}

    @classmethod
    def assign(cls, model: EditableModel, address: str, label: Label, assignment: Assignment) -> int:
        """Give a label, known or new, a cluster id or a probability for each column. Return the label's id."""
        leaf = cls.get_leaf(model, address)
        snapshot, ids = leaf.apply_assignments(model, [(label, assignment)])
        model._set_field_snapshot(leaf.address, snapshot)
        return ids[0]

    @classmethod
    @contextmanager
    def override[ModelType: EditableModel](
        cls, model: ModelType, address: str, assignments: Mapping[Label, Assignment]
    ) -> Iterator[ModelType]:
        """Apply `assignments` until the `with` block ends."""
        leaf = cls.get_leaf(model, address)
        snapshot, _ = leaf.apply_assignments(model, list(assignments.items()))
        with model._override_field_snapshot(leaf.address, snapshot):
            yield model

    def apply_assignments(
        self, model: EditableModel, pairs: list[tuple[Label, Assignment]]
    ) -> tuple[FieldSnapshot, list[int]]:
        """Return this field's snapshot with each (label, assignment) pair applied, and the ids of the labels."""
        snapshot = model._get_field_snapshot(self.address)
        ids = [self.add_label(label, snapshot.state) for label, _ in pairs]
        embedding = self.load_embedder(model, snapshot)
        for label_id, (label, assignment) in zip(ids, pairs, strict=True):
            embedding.set_assignment(label_id, self.parse_assignment(label, assignment))
        weights = {name: tensor.detach() for name, tensor in embedding.get_weights().items()}
        if snapshot.embedder_weights:
            return FieldSnapshot(snapshot.state, weights), ids
        names = ("base_logits", "unavailable", "gate")
        snapshot.state.initial_weights = {name: weights[name].numpy() for name in names}
        return snapshot, ids

    def add_label(self, label: Label, state: ClusterState) -> int:
        """Return the id of `label`, after adding it to the vocabulary if it is new."""
        try:
            values = self.validate_values(pa.array([label], from_pandas=True))
            if self.encode(values, state)[0] < 0:
                self.learn(values, state)
        except (BadValue, pa.ArrowException, OverflowError) as error:
            reason = getattr(error, "reason", error)
            raise SchemaError(f"{label!r} cannot be a label of {self.address}: {reason}.") from None
        return int(self.encode(values, state)[0])

    def parse_assignment(self, label: Label, assignment: Assignment) -> Tensor:
        upper, array = self.bounds[1], np.zeros(0)
        with suppress(ValueError):  # NumPy refuses a ragged list.
            array = np.asarray(assignment)
        if array.shape == () and array.dtype.kind in "iu":
            array = (np.arange(upper) == array).astype(float)
        if array.shape == (upper,) and array.dtype.kind in "iuf" and array.min() >= 0 and abs(array.sum() - 1) < 1e-4:
            return torch.tensor(array).float()
        raise SchemaError(
            f"{self.address} cannot assign {label!r} to {assignment!r}. Give a cluster id from 0 to {upper - 1}, "
            f"or {upper} probabilities that are not negative and sum to one."
        )


def compute_entropy(probabilities: Tensor) -> Tensor:
    return -(probabilities * probabilities.clamp(min=1e-9).log()).sum()
