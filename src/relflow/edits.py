"""Editing a model's schema. An edit keeps all learned state that it does not name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from relflow.datatypes.base import Datatype, FieldSnapshot, has_changed_options
from relflow.datatypes.capabilities import JoinKeyType
from relflow.datatypes.stats import copy_state
from relflow.encoding.list_rules import ListRules
from relflow.errors import SchemaError, suggest_name
from relflow.nn.weight_blocks import EMBEDDER_PREFIX, HEAD_PREFIX
from relflow.schema.address import ROOT, Address
from relflow.schema.nodes import Branch, Leaf, Node, name_children
from relflow.schema.predicates import select_nodes
from relflow.schema.tree import Schema
from relflow.serialization.model_state import ModelState


def rebuild_schema(schema: Schema, transform: Callable[[Node], Node | None]) -> Schema:
    """Apply `transform` to each node, children first. A node for which it returns None is dropped."""

    def visit_node(node: Node) -> Node | None:
        if isinstance(node, Branch):
            children = tuple(child for child in map(visit_node, node.fields) if child is not None)
            node = node.model_copy(update={"fields": children})
        result = transform(node)
        if isinstance(result, Branch) and not result.fields:
            raise SchemaError(f"That would leave {node.address} with no field. Delete the branch itself.")
        return result.replace() if isinstance(result, Branch) else result  # Validates that names are distinct.

    root = visit_node(schema.fields)
    if not isinstance(root, Branch):
        raise SchemaError("The root cannot be deleted.")
    return Schema(root, schema.d_model, schema.preset)


def discard_learned_state(model_state: ModelState, addresses: set[Address], prefix: str = "") -> ModelState:
    """Drop the statistics and weights of some nodes or, with a `prefix`, only their weights whose names have it."""
    weights = {
        key: block
        for key, block in model_state.weights.items()
        if addresses.isdisjoint(key[1:3]) or not key[0].startswith(prefix)
    }
    field_stats = {
        address: stats for address, stats in model_state.field_stats.items() if prefix or address not in addresses
    }
    return replace(model_state, field_stats=field_stats, weights=weights)


def get_field_snapshot(model_state: ModelState, address: Address) -> FieldSnapshot:
    weights = {
        key[0].removeprefix(EMBEDDER_PREFIX): block
        for key, block in model_state.weights.items()
        if key[1] == address and key[0].startswith(EMBEDDER_PREFIX)
    }
    return FieldSnapshot(copy_state(model_state.field_stats[address].state), weights)


def apply_field_snapshot(model_state: ModelState, address: Address, snapshot: FieldSnapshot) -> ModelState:
    stats = replace(model_state.field_stats[address], state=snapshot.state)
    weights = {(EMBEDDER_PREFIX + name, address): block for name, block in snapshot.embedder_weights.items()}
    return replace(
        model_state, field_stats=model_state.field_stats | {address: stats}, weights=model_state.weights | weights
    )


def update_nodes(
    model_state: ModelState, tests: Sequence[object], include_root: bool, values: Mapping[str, object], strict: bool
) -> ModelState:
    old_schema = model_state.schema
    nodes = select_nodes(old_schema, tests, include_root, required=True)
    validate_option_names(nodes, values, strict)
    changes_by_address = {
        node.address: {name: value for name, value in values.items() if name in node.get_option_names()}
        for node in nodes
    }
    join_keys = [leaf.key or leaf.name for leaf in old_schema.requests.values() if isinstance(leaf, JoinKeyType)]

    def update_node(node: Node) -> Node:
        changes = changes_by_address.get(node.address, {})
        if "name" in changes and isinstance(node, JoinKeyType) and node.key is None and join_keys.count(node.name) > 1:
            changes = {"key": node.name} | changes  # Keeps the join with the fields that share its old name.
        for child in node.fields if isinstance(node, Branch) and node.values else ():
            if "name" in changes_by_address.get(child.address, ()) and not child.query:
                changes = {"values": child.name} | changes  # `values` holds the name of the child.
        if changes.get("length", 0) is None:
            changes = {"overflow": None} | changes
        return node.replace(**changes) if changes else node

    schema = rebuild_schema(old_schema, update_node)
    new_addresses: dict[str, Address] = dict(zip(old_schema.nodes, schema.nodes, strict=True))
    for address in changes_by_address:
        model_state = inherit_node_state(model_state, old_schema.nodes[address], schema.nodes[new_addresses[address]])
    field_stats = {new_addresses[address]: stats for address, stats in model_state.field_stats.items()}
    weights = {
        (key[0], *(new_addresses[name] for name in key[1:])): block for key, block in model_state.weights.items()
    }
    return replace(model_state, schema=schema, field_stats=field_stats, weights=weights)


def validate_option_names(nodes: Sequence[Node], values: Mapping[str, object], strict: bool) -> None:
    if not values:
        raise SchemaError("update needs at least one option to set.")
    for name in values:
        if name in ("type", "d_model", "fields", "address"):
            raise SchemaError(f"{name} cannot be changed. Use delete and extend, or build a new model.")
        lacking = [node for node in nodes if name not in node.get_option_names()]
        if lacking and (strict or len(lacking) == len(nodes)):
            hint = suggest_name(name, lacking[0].get_option_names()) or " Narrow the selection, or pass strict=False."
            raise SchemaError(f"{lacking[0].address} has no option {name!r}.{hint}")


def inherit_node_state(model_state: ModelState, old: Node, new: Node) -> ModelState:
    """Keep the learned state that is still valid once the leaf `old` becomes `new`, under the old addresses."""
    if not (isinstance(old, Datatype) and isinstance(new, Datatype)):
        return model_state
    address = old.address
    if (state := new.inherit_state(old, model_state.field_stats[address].state)) is None:
        model_state = discard_learned_state(model_state, {address})
    else:
        model_state = apply_field_snapshot(model_state, address, FieldSnapshot(state, {}))
    if has_changed_options(new, old, new.output_options):
        model_state = discard_learned_state(model_state, {address}, HEAD_PREFIX)
    parent_stats = replace(model_state.field_stats[address.parent])
    if (rules := ListRules.from_stats(parent_stats)).time_field == old.name:
        replace(rules, time_field=new.name).save_to(parent_stats)
    return replace(model_state, field_stats=model_state.field_stats | {address.parent: parent_stats})


def extend_branch(
    model_state: ModelState,
    tests: Sequence[object],
    fields: Mapping[str, object] | None,
    children: Mapping[str, object],
) -> ModelState:
    nodes = select_nodes(model_state.schema, tests or [ROOT], True, required=True)
    addresses = [node.address for node in nodes if isinstance(node, Branch)]
    if len(addresses) != 1:
        raise SchemaError(f"extend needs exactly one branch, but matched {', '.join(node.address for node in nodes)}.")
    added = name_children(fields, children)

    def extend_node(node: Node) -> Node:
        is_selected = node.address == addresses[0]
        return node.replace(fields=(*node.fields, *added)) if is_selected and isinstance(node, Branch) else node

    return replace(model_state, schema=rebuild_schema(model_state.schema, extend_node))


def delete_nodes(model_state: ModelState, tests: Sequence[object]) -> ModelState:
    nodes = select_nodes(model_state.schema, tests, isinstance(tests[0], str), required=True)
    deleted = {descendant.address for node in nodes for descendant in node.walk()}
    schema = rebuild_schema(model_state.schema, lambda node: None if node.address in deleted else node)
    return replace(discard_learned_state(model_state, deleted), schema=schema)


def reset_nodes(model_state: ModelState, tests: Sequence[object], include_root: bool, descendants: bool) -> ModelState:
    if not tests:
        raise SchemaError('reset needs a selection. To discard everything, use reset("/", descendants=True).')
    nodes = select_nodes(model_state.schema, tests, include_root, required=True)
    subtrees = (node.walk() if descendants or isinstance(node, Leaf) else [node] for node in nodes)
    return discard_learned_state(model_state, {node.address for subtree in subtrees for node in subtree})
