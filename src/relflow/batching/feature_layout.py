"""The layout of the network's inputs, computed once from a schema and its statistics."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from relflow.batching.join_layout import Join, get_key_name, is_junction_table, plan_joins
from relflow.batching.position_encoding import POSITION_FEATURES
from relflow.datatypes.base import Datatype
from relflow.datatypes.capabilities import (
    CustomEmbedderType,
    EmbeddingTableType,
    Featurizer,
    JoinKeyType,
    LabelCopyingType,
    StackedFeatureType,
    TemporalType,
)
from relflow.datatypes.stats import DatatypeState, StatsByAddress
from relflow.encoding.read_plan import ReadPlan
from relflow.schema.address import ROOT, Address
from relflow.schema.masks import Stage, ValueState
from relflow.schema.nodes import Attention, Branch, Leaf
from relflow.schema.tree import Schema

# A block of weights is keyed by its role and its nodes' addresses, so that it survives schema edits.
type WeightKey = tuple[str, ...]

# The one-hot state features of a field, in the order of their weight rows. `padded` stands for any omitted value.
FEATURE_STATES = (ValueState.null, ValueState.masked, ValueState.other, ValueState.padded)
MATCH_FEATURES = 3
RECENCY_FEATURES = 3
# Counts and sums grow with a list up to this multiple of the longest training list, and are rescaled beyond it.
MAX_LENGTH_RATIO = 2


def compute_spans(sizes: Mapping[WeightKey, int], first: int = 0) -> dict[WeightKey, slice]:
    """Return the rows of each block when the blocks are concatenated, starting at row `first`."""
    bounds = pairwise(accumulate(sizes.values(), initial=first))
    return {key: slice(*pair) for key, pair in zip(sizes, bounds, strict=True)}


class InputField[LeafType: Datatype](NamedTuple):
    """A leaf that the network reads, with its datatype's state and its rows in the level's feature matrix."""

    address: Address
    leaf: LeafType
    state: DatatypeState
    content_span: slice


class FieldStack:
    """Fields of one type that are featurized in one pass. Their content rows are adjacent."""

    def __init__(self, fields: list[InputField[StackedFeatureType]]) -> None:
        self.fields, self.addresses = fields, [field.address for field in fields]
        self.span = slice(fields[0].content_span.start, fields[-1].content_span.stop)
        self.width = fields[0].content_span.stop - self.span.start

    @cached_property
    def featurize(self) -> Featurizer:
        return self.fields[0].leaf.build_featurizer([field.state for field in self.fields])


def is_stackable(leaf: Datatype) -> bool:
    """Return whether the type's featurizer applies. A subclass that overrides `compute_features` opts out."""
    return type(leaf).compute_features is StackedFeatureType.compute_features


class LevelLayout:
    """The inputs of one branch.

    The dense weight matrix starts with the rows for content, position encodings and joins, which every batch uses.
    They are followed by each field's state rows, of which a batch uses only those that occur in it.
    """

    def __init__(
        self, branch: Branch, inputs: Mapping[Address, list[Datatype]], stats: StatsByAddress, joins: Sequence[Join]
    ) -> None:
        self.branch, self.address, self.is_root = branch, branch.address, branch.address == ROOT
        leaves = inputs[self.address]
        self.joins = [join for join in joins if join.receiver.parent == self.address]
        self.received_joins = [join for join in self.joins if join.kind != "direct"]
        sent_joins = [join for join in joins if join.kind != "direct" and join.sender.parent == self.address]
        self.join_sources = list(dict.fromkeys(join.source for join in sent_joins))

        widths = {leaf.address: leaf.n_features(stats[leaf.address].state) for leaf in leaves}
        stacks: dict[tuple[type, int], list[Address]] = defaultdict(list)
        for leaf in filter(is_stackable, leaves):
            stacks[type(leaf), widths[leaf.address]].append(leaf.address)
        unstacked = [leaf.address for leaf in leaves if not is_stackable(leaf)]
        sizes: dict[WeightKey, int] = {("content", name): widths[name] for name in chain(*stacks.values(), unstacked)}
        if branch.attention:
            sizes["position", self.address] = POSITION_FEATURES
        for join in self.joins:
            sizes[join.get_weight_key("match")] = 1 if join.kind == "direct" else MATCH_FEATURES
            if join.kind == "all" and any(map(is_item_time, inputs[join.sender.parent])):
                sizes[join.get_weight_key("recency")] = RECENCY_FEATURES
        self.fixed_rows = np.arange(sum(sizes.values()))
        self.dense_sizes = sizes | {("state", leaf.address): len(FEATURE_STATES) for leaf in leaves}
        self.spans = compute_spans(self.dense_sizes)
        self.first_state_rows = {leaf.address: self.spans["state", leaf.address].start for leaf in leaves}

        self.inputs: dict[Address, InputField[Any]] = {
            leaf.address: InputField(leaf.address, leaf, stats[leaf.address].state, self.spans["content", leaf.address])
            for leaf in leaves
        }
        self.stacks = [FieldStack([self.inputs[name] for name in names]) for names in stacks.values()]
        self.unstacked_inputs = [self.inputs[name] for name in unstacked]
        self.times = [leaf.address for leaf in leaves if is_item_time(leaf)]
        self.custom_inputs = [leaf.address for leaf in leaves if isinstance(leaf, CustomEmbedderType)]
        self.table_sizes: dict[WeightKey, int] = {
            ("embedding", leaf.address): row_count
            for leaf in leaves
            if isinstance(leaf, EmbeddingTableType) and (row_count := leaf.n_embedding_rows(stats[leaf.address].state))
        }
        # Each embedded field's column among the lookups, and its first table row. Row 0 is the zero vector.
        table_spans = compute_spans(self.table_sizes, first=1)
        self.table_columns = {Address(key[1]): column for column, key in enumerate(table_spans)}
        self.first_table_rows = np.array([span.start for span in table_spans.values()], np.int64)[:, None]

        branches = [child for child in branch.fields if isinstance(child, Branch)]
        self.children = [child.address for child in branches]
        # The child branches whose outputs are tokens beside the items: unreduced ones and, at the root, all.
        attends_to_all = self.is_root and branch.attention is not None
        self.token_children = [child.address for child in branches if attends_to_all or child.reduction is None]
        # The children that each give an item one slot, or one per output, when the branch has no reduction.
        self.slots = [child.address for child in branch.fields if not isinstance(child, Leaf) or child.active]
        self.outputs = branch.reduction.n_outputs if isinstance(branch.reduction, Attention) else 1
        self.attention_layer_count = branch.n_layers if branch.attention else 0
        self.contains_causal = any(isinstance(node, Branch) and node.causal for node in branch.walk())


def is_item_time(leaf: Datatype) -> bool:
    return isinstance(leaf, TemporalType) and leaf.address.parent != ROOT


class FeatureLayout:
    """The layout of every branch, which batches and the network both follow."""

    def __init__(self, schema: Schema, field_stats: StatsByAddress) -> None:
        self.schema, self.field_stats = schema, field_stats
        self.read_plans: dict[Stage, ReadPlan] = {}
        self.parents = {address: address.parent for address in schema.nodes}
        self.leaves = {address: leaf for address, leaf in schema.nodes.items() if isinstance(leaf, Datatype)}
        self.temporal_leaves = {
            address: leaf for address, leaf in self.leaves.items() if isinstance(leaf, TemporalType)
        }
        inputs = {
            address: [
                leaf for leaf in branch.fields if isinstance(leaf, Datatype) and field_stats[leaf.address].is_input
            ]
            for address, branch in schema.branches.items()
        }
        attended = chain.from_iterable(
            leaves for address, leaves in inputs.items() if schema.branches[address].attention
        )
        key_leaves = {leaf.address: leaf for leaf in attended if isinstance(leaf, JoinKeyType)}
        joins = plan_joins(schema, list(key_leaves.values()))
        self.levels = {
            address: LevelLayout(branch, inputs, field_stats, joins) for address, branch in schema.branches.items()
        }
        self.join_leaves = {name: key_leaves[name] for join in joins for name in (join.receiver, join.sender)}
        # For each key name and scope: the fields whose values are numbered together.
        self.key_groups: dict[tuple[str, Address], dict[Address, None]] = defaultdict(dict)
        for join in joins:
            if join.kind != "direct":
                self.key_groups[get_key_name(key_leaves[join.sender]), join.scope] |= {
                    join.receiver: None,
                    join.sender: None,
                }
        self.copy_sources = {
            address: sources
            for address in schema.objectives
            if isinstance(leaf := self.leaves[address], LabelCopyingType)
            and (sources := leaf.find_copy_sources(schema, field_stats[address].state))
        }
        self.join_hops = 2 if any(is_junction_table(name, level.joins) for name, level in self.levels.items()) else 1

    def get_read_plan(self, stage: Stage) -> ReadPlan:
        if stage not in self.read_plans:
            self.read_plans[stage] = ReadPlan(self.schema, self.field_stats, stage)
        return self.read_plans[stage]

    def get_item_limit(self, level: Address, scope: Address) -> float:
        """Return how many items of the branch `level`, within one item of `scope`, are counted without rescaling."""
        max_length, parent = self.field_stats[level].max_length or math.inf, self.parents[level]
        return max_length * (MAX_LENGTH_RATIO if parent == scope else self.get_item_limit(parent, scope))
