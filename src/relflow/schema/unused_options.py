"""Options that were set, but cannot affect a schema as it stands. A later edit may put them to use."""

from collections.abc import Iterator
from functools import reduce

from relflow.schema.address import ROOT
from relflow.schema.masks import Stage
from relflow.schema.nodes import Attention, Branch, Node
from relflow.schema.tree import Schema


def describe_unused_options(schema: Schema) -> Iterator[str]:
    """Yield a message for each option without effect, unless it has its default or its preset's value."""
    targets = set(schema.objectives)
    unused = {address: find_unused_branch_options(branch) for address, branch in schema.branches.items()}
    for address, leaf in schema.active_leaves.items():
        unused[address] = leaf.find_unused_options(not schema.is_hidden(address, Stage.train), address in targets)
    for address, reasons in unused.items():
        node = schema.nodes[address]
        for option, reason in reasons.items():
            if "." in option or has_custom_value(schema, node, option):
                value = reduce(getattr, option.split("."), node)
                yield f"{option}={value!r} has no effect on {address}, since {reason}. Remove the option."


def find_unused_branch_options(branch: Branch) -> dict[str, str]:
    if branch.attention:
        return {}
    reduction = branch.reduction if isinstance(branch.reduction, Attention) else None
    options = ["n_layers", "ffnx"]
    # The reduction falls back on these two options, and decoders on the root's `n_heads`.
    if branch.address != ROOT and (reduction is None or reduction.n_heads is not None):
        options.append("n_heads")
    if reduction is None or reduction.dropout is not None:
        options.append("dropout")
    return dict.fromkeys(options, "it has attention=None")


def has_custom_value(schema: Schema, node: Node, option: str) -> bool:
    if option not in node.model_fields_set:
        return False
    default = type(node).model_fields[option].get_default(call_default_factory=True)
    preset_options = schema.preset.get_defaults(node, node.address == ROOT) if schema.preset else {}
    return getattr(node, option) not in (default, preset_options.get(option, default))
