"""Checks of options that depend on a node's position in the tree, or on other nodes."""

from collections.abc import Mapping

from relflow.errors import SchemaError
from relflow.schema.address import ROOT, Address
from relflow.schema.nodes import Attention, Branch, Leaf, Node
from relflow.schema.query import Each

LIST_OPTIONS = ("length", "overflow", "causal", "values")


def check_options(nodes: Mapping[Address, Node], d_model: int) -> None:
    for option in LIST_OPTIONS:
        if getattr(nodes[ROOT], option):
            raise SchemaError(f"The root holds one record, so a model takes no {option}.")
    cutoffs = [address for address, node in nodes.items() if isinstance(node, Leaf) and node.is_cutoff]
    if len(cutoffs) > 1 or (cutoffs and cutoffs[0].parent != ROOT):
        raise SchemaError(f"Only one Time, at the root, may have cutoff=True, not {' and '.join(cutoffs)}.")
    for address, node in nodes.items():
        check_head_counts(node, d_model)
        if isinstance(node, Branch):
            check_branch(node)
        elif isinstance(node, Leaf) and node.is_listwise and address.parent == ROOT:
            raise SchemaError(
                f"{address} has objective='listwise', which ranks the items of a list. Move it into a Branch."
            )


def check_head_counts(node: Node, d_model: int) -> None:
    counts = [node.n_heads] if isinstance(node, Leaf) or (isinstance(node, Branch) and node.attention) else []
    if isinstance(node, Branch) and isinstance(node.reduction, Attention):
        counts.append(node.reduction.n_heads or node.n_heads)
    for count in filter(None, counts):
        if d_model % count or d_model < 2 * count:
            raise SchemaError(
                f"{node.address} has n_heads={count}, which must divide d_model={d_model} "
                "and leave at least two dimensions for each head."
            )


def check_branch(branch: Branch) -> None:
    if (branch.mask or branch.embed) and not any(isinstance(node, Leaf) and node.active for node in branch.walk()):
        raise SchemaError(f"{branch.address} has a mask or embed=True, but no active field.")
    if Each() in branch.source:
        raise SchemaError(f"The query of {branch.address} may not use [*]: a branch reads one list of objects.")
    for child in branch.fields:
        if branch.values not in (None, child.source[0]):
            raise SchemaError(
                f"{child.address} reads the key {child.source[0]!r}, but its branch has values={branch.values!r}. "
                f"Rename the field to {branch.values!r}."
            )
