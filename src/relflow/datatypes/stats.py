"""The statistics of a schema node, and how they are copied, saved and loaded."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, get_args, get_origin

import numpy as np

from relflow.schema.address import Address
from relflow.schema.nodes import Leaf, Node
from relflow.schema.tree import Schema

# A datatype's own state: an instance of its `state_type`. It is opaque to the core.
# Its members are JSON data, NumPy arrays, Arrow arrays and, in a dataclass, dataclasses or lists or dicts of them.
# Members whose names start with an underscore are caches, and are neither copied nor saved.
type DatatypeState = Any
# A state or statistics as plain data.
type StateDump = dict[str, Any]


@dataclass
class FieldStats:
    """The statistics that fits have collected for one branch or leaf."""

    state: DatatypeState = field(default_factory=dict)
    # Whether a fit has used the leaf as an input. Until then, prediction does not read it.
    is_input: bool = False
    # Whether training data held a null or absent value. None until a fit has read the node.
    has_nulls: bool | None = None
    # For a leaf: the number of training values in each `ValueState`.
    state_counts: list[int] | None = None
    # For a branch: the mean list length in its first fit, and the maximum in any fit.
    typical_length: float | None = None
    max_length: int | None = None
    # For a target: the content loss on validation data.
    typical_loss: float | None = None
    # For an input or a branch: its histogram in the last fit, as JSON data. See `encoding.distributions`.
    distribution: dict[str, object] | None = None


type StatsByAddress = dict[Address, FieldStats]


def get_state_type(node: Node) -> type:
    return node.state_type if isinstance(node, Leaf) else dict


def dump_state(state: DatatypeState) -> StateDump:
    """Copy a state into a dict, without its caches."""
    members = {member.name: getattr(state, member.name) for member in fields(state)} if is_dataclass(state) else state
    return {name: dump_member(value) for name, value in members.items() if not name.startswith("_")}


def dump_member(value: object) -> object:
    """Copy a member as plain data. Arrow arrays are immutable, so they are shared."""
    if is_dataclass(value):
        return dump_state(value)
    if isinstance(value, dict):
        return {key: dump_member(member) for key, member in value.items()}
    if isinstance(value, list):
        return [dump_member(member) for member in value]
    return value.copy() if isinstance(value, np.ndarray) else value


def load_state(annotation: Any, content: Any) -> DatatypeState:
    """Invert `dump_state`, by the annotations of dataclasses, and of their optional, list and dict members."""
    if content is None:
        return None
    if isinstance(annotation, type) and is_dataclass(annotation):
        annotations = {member.name: member.type for member in fields(annotation)}
        return annotation(**{name: load_state(annotations.get(name), value) for name, value in content.items()})
    member_type = next(filter(is_dataclass, get_args(annotation)), None)
    if member_type is None:
        return content
    if get_origin(annotation) is list:
        return [load_state(member_type, member) for member in content]
    if get_origin(annotation) is dict:
        return {key: load_state(member_type, member) for key, member in content.items()}
    return load_state(member_type, content)


def copy_state(state: DatatypeState) -> DatatypeState:
    return load_state(type(state), dump_state(state))


def copy_field_stats(field_stats: StatsByAddress) -> StatsByAddress:
    return {
        address: replace(stats, state=copy_state(stats.state), state_counts=copy.copy(stats.state_counts))
        for address, stats in field_stats.items()
    }


def dump_field_stats(field_stats: StatsByAddress) -> dict[Address, StateDump]:
    return {address: vars(stats) | {"state": dump_state(stats.state)} for address, stats in field_stats.items()}


def load_field_stats(schema: Schema, content: Mapping[Address, StateDump]) -> StatsByAddress:
    return {
        address: FieldStats(**content[address] | {"state": load_state(get_state_type(node), content[address]["state"])})
        for address, node in schema.nodes.items()
    }
