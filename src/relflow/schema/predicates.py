"""Selecting nodes by their attributes."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from relflow.errors import SchemaError, suggest_name
from relflow.schema.address import ROOT, Address
from relflow.schema.masks import normalize_masks
from relflow.schema.nodes import Node
from relflow.schema.tree import Schema

DERIVED_ATTRIBUTES: dict[str, Callable[[Node, Schema], object]] = {
    "type": lambda node, schema: node.type,
    "parent": lambda node, schema: None if node.address == ROOT else node.address.parent,
    "children": lambda node, schema: tuple(child.address for child in getattr(node, "fields", ())),
    "ancestors": lambda node, schema: node.address.ancestors,
    "descendants": lambda node, schema: tuple(descendant.address for descendant in node.walk())[1:],
    "reconstruct": lambda node, schema: node.address in schema.objectives,
}


@dataclass(frozen=True, eq=False)
class Predicate:
    """A test of nodes. Combine tests with `&`, `|` and `~`."""

    test: Callable[[Node, Schema], bool]
    # The values that it compares with, from which a failed match suggests the nearest name.
    expected: tuple[object, ...] = ()

    def __and__(self, other: object) -> Predicate:
        second = predicate(other)
        return Predicate(lambda *args: self.test(*args) & second.test(*args), self.expected + second.expected)

    def __or__(self, other: object) -> Predicate:
        second = predicate(other)
        return Predicate(lambda *args: self.test(*args) | second.test(*args), self.expected + second.expected)

    def __invert__(self) -> Predicate:
        return Predicate(lambda *args: not self.test(*args))

    def __bool__(self) -> bool:
        raise TypeError("Combine predicates with &, | and ~, not with and, or and not.")


def predicate(test: object) -> Predicate:
    """Return a predicate from a function of a node, or from an address."""
    if isinstance(test, Predicate):
        return test
    if isinstance(test, str):
        return Predicate(lambda node, schema: node is schema.find(test))
    if not callable(test):
        raise SchemaError(f"Choose nodes with an address, rf.where(...) or a function, not {test!r}.")
    return Predicate(lambda node, schema: bool(test(node)))


class where(Predicate):
    """Test an attribute of a node. On its own, it tests that the value is `True`.

    The attribute is any option, or `name`, `address`, `type`, `parent`, `children`, `ancestors`,
    `descendants` or `reconstruct`.
    """

    attribute: str

    def __init__(self, attribute: str) -> None:
        object.__setattr__(self, "attribute", attribute)
        super().__init__(self.make_predicate(lambda value: value is True).test)

    def make_predicate(self, test: Callable[[object], object], *expected: object) -> Predicate:
        def test_node(node: Node, schema: Schema) -> bool:
            if self.attribute in DERIVED_ATTRIBUTES:
                return bool(test(DERIVED_ATTRIBUTES[self.attribute](node, schema)))
            if self.attribute in node.get_option_names():
                return bool(test(getattr(node, self.attribute)))
            if not any(self.attribute in other.get_option_names() for other in schema.nodes.values()):
                names = set(DERIVED_ATTRIBUTES).union(*(other.get_option_names() for other in schema.nodes.values()))
                raise SchemaError(f"No node has an attribute {self.attribute!r}.{suggest_name(self.attribute, names)}")
            return False

        return Predicate(test_node, expected)

    def normalize_value(self, value: object) -> object:
        """Return `value` in the form in which nodes store it."""
        if self.attribute == "mask":
            return normalize_masks(value)
        address_attributes = ("address", "parent", "children", "ancestors", "descendants")
        return Address(value) if self.attribute in address_attributes and isinstance(value, str) else value

    def __eq__(self, other: object) -> Predicate:  # type: ignore[override]
        return self.is_in([other])

    def __ne__(self, other: object) -> Predicate:  # type: ignore[override]
        return self.make_predicate(lambda value: value != self.normalize_value(other))

    def is_in(self, values: Iterable[object]) -> Predicate:
        expected = [self.normalize_value(value) for value in values]
        return self.make_predicate(lambda value: value in expected, *expected)

    def matches(self, pattern: str) -> Predicate:
        return self.make_predicate(lambda value: value is not None and re.search(pattern, str(value)), pattern)

    def contains(self, member: object) -> Predicate:
        def contains_member(value: object) -> bool:
            if isinstance(value, str):
                return isinstance(member, str) and member in value
            return isinstance(value, tuple) and (member in value or self.normalize_value(member) in value)

        return self.make_predicate(contains_member, member)

    def is_null(self) -> Predicate:
        return self.make_predicate(lambda value: value is None)

    def is_not_null(self) -> Predicate:
        return self.make_predicate(lambda value: value is not None)

    def exists(self) -> Predicate:
        return self.make_predicate(lambda value: True)


def select_nodes(
    schema: Schema, tests: Iterable[object], include_root: bool = True, required: bool = False
) -> list[Node]:
    """Return the nodes that pass every test, parents first."""
    predicates = [predicate(test) for test in tests]
    candidates = (node for address, node in schema.nodes.items() if include_root or address != ROOT)
    matches = [node for node in candidates if all(each.test(node, schema) for each in predicates)]
    if required and not matches:
        names = {str(name) for node in schema.nodes.values() for name in (node.name, node.address, node.type)}
        expected = [
            value for each in predicates for value in each.expected if isinstance(value, str) and value not in names
        ]
        raise SchemaError("No node matches." + "".join(suggest_name(value, sorted(names)) for value in expected[:3]))
    return matches
