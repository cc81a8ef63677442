"""A model as a text tree of its fields, roles and sizes."""

from collections.abc import Iterator

from relflow.datatypes.capabilities import LabeledType
from relflow.schema.nodes import Branch, Node
from relflow.serialization.model_state import ModelState


def escape_control_characters(value: object) -> str:
    """Return `value` as text with escape sequences for control characters, which a terminal would interpret."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(value))


def describe_node(model_state: ModelState, node: Node) -> list[str]:
    schema, address = model_state.schema, node.address
    if isinstance(node, Branch):
        return ["list", f"at most {node.length:,} items" if node.length else "any length"]
    has_role = {
        "inactive": address not in schema.active_leaves,
        "cutoff": address == schema.cutoff,
        "input": not schema.is_hidden(address),
        "target" if address in schema.decodes else "reconstructed in training": address in schema.objectives,
    }
    roles = [role for role in has_role if has_role[role]] or ["hidden"]
    label_count = node.n_labels(model_state.field_stats[address].state) if isinstance(node, LabeledType) else 0
    return [type(node).__name__, *roles, *([f"{label_count:,} labels"] if label_count else [])]


def iter_tree_rows(model_state: ModelState, branch: Branch, indent: str) -> Iterator[tuple[str, str]]:
    """Yield the indented name and the description of each descendant of `branch`."""
    for child in branch.fields:
        is_last = child is branch.fields[-1]
        name = f"{indent}{'└─' if is_last else '├─'} {escape_control_characters(child.name)}"
        yield name, ", ".join(describe_node(model_state, child))
        if isinstance(child, Branch):
            yield from iter_tree_rows(model_state, child, indent + ("   " if is_last else "│  "))


def format_model_tree(model_state: ModelState) -> str:
    root, weight_count = model_state.schema.fields, sum(block.numel() for block in model_state.weights.values())
    title = f"Model {root.name!r}" if root.name else "Model"
    size = f"{weight_count:,} weights" if weight_count else "not fitted"
    header = f"{title}: width {model_state.schema.d_model}, {size}"
    rows = list(iter_tree_rows(model_state, root, ""))
    name_width = max(len(name) for name, _ in rows)
    return "\n".join([header, *(f"{name:{name_width}}  {description}" for name, description in rows)])
