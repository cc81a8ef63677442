"""Detecting inputs and mask selectors that read a target's source."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

from relflow.errors import SchemaError
from relflow.schema.address import Address
from relflow.schema.masks import Mask
from relflow.schema.nodes import Branch, Leaf, Node
from relflow.schema.query import Path, parse_query, paths_overlap


class BoundTree(Protocol):
    """The part of `Schema` that its checks read."""

    @property
    def nodes(self) -> Mapping[Address, Node]: ...

    @property
    def objectives(self) -> list[Address]: ...

    def get_masks(self, address: Address) -> Iterator[tuple[Address, Mask]]: ...

    def is_hidden(self, address: Address) -> bool: ...

    def get_full_path(self, branch: Address, last: Path) -> Path: ...


class Reader(NamedTuple):
    address: Address
    path: Path
    is_selector: bool


def check_leakage(schema: BoundTree) -> None:
    """Raise a `SchemaError` if an input or a mask's selector reads a value that the model has to predict."""
    readers: dict[Path, list[Reader]] = defaultdict(list)
    for address, node in schema.nodes.items():
        branch = address if isinstance(node, Branch) else address.parent
        queries = [(parse_query(mask.query), True) for mask in node.mask if mask.query]
        if isinstance(node, Leaf) and not schema.is_hidden(address):
            queries.append((node.source, False))
        for query, is_selector in queries:
            path = schema.get_full_path(branch, query)
            readers[get_member_names(path)].append(Reader(address, path, is_selector))
    for target in schema.objectives:
        path = schema.get_full_path(target.parent, schema.nodes[target].source)
        for reader in readers[get_member_names(path)]:
            if paths_overlap(path, reader.path) and (reader.is_selector or not is_masked_with(schema, target, reader)):
                raise SchemaError(
                    f"{'A mask on ' if reader.is_selector else ''}{reader.address} reads the same source as the target "
                    f"{target}, which would leak its value. Remove it, or hide both with one mask on their branch."
                )


def get_member_names(path: Path) -> Path:
    return tuple(step for step in path if isinstance(step, str))


def is_masked_with(schema: BoundTree, target: Address, reader: Reader) -> bool:
    """Return whether every mask that selects `target` for reconstruction also hides `reader`."""
    sibling_masks = schema.nodes[reader.address].mask if reader.address.parent == target.parent else ()
    return all(
        reader.address.is_within(owner) or (owner == target and mask.rate is None and mask in sibling_masks)
        for owner, mask in schema.get_masks(target)
        if mask.reconstruct
    )
