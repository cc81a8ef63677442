"""Which fields are joined on equal keys, and within which scope."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from typing import Literal, NamedTuple

from relflow.datatypes.capabilities import JoinKeyType
from relflow.schema.address import ROOT, Address
from relflow.schema.tree import Schema

# "direct" compares a receiver with the one sender value on its own path.
# "all" aggregates every matching sender, and "causal" those up to the receiver's position.
type JoinKind = Literal["direct", "all", "causal"]


class JoinSource(NamedTuple):
    """The sending side of one or more joins."""

    sender: Address
    scope: Address
    kind: JoinKind


class Join(NamedTuple):
    """Values of `receiver` are matched with equal values of `sender` within one item of the branch `scope`."""

    receiver: Address
    sender: Address
    scope: Address
    kind: JoinKind

    @property
    def source(self) -> JoinSource:
        return JoinSource(self.sender, self.scope, self.kind)

    def get_weight_key(self, role: str) -> tuple[str, ...]:
        return role, self.receiver, self.sender, self.scope


def get_key_name(leaf: JoinKeyType) -> str:
    return str(leaf.key or leaf.name)


def plan_joins(schema: Schema, leaves: Sequence[JoinKeyType]) -> list[Join]:
    """Return the joins between all pairs of `leaves` that share a key name."""
    fields_by_key = defaultdict(list)
    for leaf in leaves:
        fields_by_key[get_key_name(leaf)].append(leaf.address)
    pairs = [pair for fields in fields_by_key.values() for pair in product(fields, fields)]
    joins = [join for pair in pairs for join in plan_pair_joins(schema, *pair)]
    wildcards = [leaf.address for leaf in leaves if leaf.matches_any_key]
    wildcard_joins = [join for pair in product(wildcards, wildcards) for join in plan_pair_joins(schema, *pair)]
    return list(dict.fromkeys([*joins, *(join for join in wildcard_joins if join.kind == "direct")]))


def plan_pair_joins(schema: Schema, receiver: Address, sender: Address) -> list[Join]:
    """Return the joins from one field to another. An item of a causal list sends only to later items of that list."""
    level, sender_level = receiver.parent, sender.parent
    if level == sender_level:
        joins = [Join(receiver, sender, level, "direct")] if receiver != sender else []
        if level != ROOT and not schema.branches[level].causal:
            joins.append(Join(receiver, sender, level.parent, "all"))
        elif level != ROOT and receiver == sender:
            joins.append(Join(receiver, sender, level.parent, "causal"))
        if level.parent != ROOT and not has_causal_branch(schema, ROOT, level):
            joins.append(Join(receiver, sender, ROOT, "all"))
        return joins
    if level.is_within(sender_level):
        return [Join(receiver, sender, sender_level, "direct")]
    scope = level if sender_level.is_within(level) else ROOT
    return [] if has_causal_branch(schema, scope, sender_level) else [Join(receiver, sender, scope, "all")]


def has_causal_branch(schema: Schema, ancestor: Address, descendant: Address) -> bool:
    """Return whether a branch below `ancestor`, down to and including `descendant`, is causal."""
    path = (*descendant.ancestors, descendant)
    return any(schema.branches[address].causal for address in path[path.index(ancestor) + 1 :])


def is_junction_table(level: Address, joins: Sequence[Join]) -> bool:
    """Return whether a branch's `joins` connect two other branches by different fields, which takes two hops."""
    outward = [join for join in joins if join.kind == "all" and join.sender.parent != level]
    sender_levels, receivers = {join.sender.parent for join in outward}, {join.receiver for join in outward}
    return level != ROOT and len(sender_levels) > 1 and len(receivers) > 1
