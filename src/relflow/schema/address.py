"""The path of a node in the schema."""

from functools import lru_cache
from typing import Self

from relflow.errors import SchemaError


class Address(str):
    """The path of a node from the root: `Address("a", "b") == Address("a/b") == "/a/b"`.

    Addresses follow schema names, never queries. As in a JSON pointer, a `/` inside a name is
    written `~1` and a `~` is written `~0`.
    """

    __slots__ = ()

    def __new__(cls, *parts: str) -> Self:
        if not all(isinstance(part, str) for part in parts):
            raise SchemaError(f"An address is made of strings, not {parts!r}.")
        return super().__new__(cls, "/" + "/".join(step for part in parts for step in part.split("/") if step))

    def get_child(self, name: str) -> Address:
        return Address(self, name.replace("~", "~0").replace("/", "~1"))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(step.replace("~1", "/").replace("~0", "~") for step in self.split("/") if step)

    @property
    def parent(self) -> Address:
        return get_parent_address(self)

    @property
    def ancestors(self) -> tuple[Address, ...]:
        """The enclosing branches, root first."""
        return () if self == "/" else (*self.parent.ancestors, self.parent)

    @property
    def dotted(self) -> str:
        return ".".join(self.names)

    def is_within(self, other: str) -> bool:
        """Return whether this is `other` or one of its descendants."""
        return other in ("/", self) or self.startswith(other + "/")


@lru_cache(maxsize=65_536)
def get_parent_address(address: str) -> Address:
    return Address(address.rpartition("/")[0])


ROOT = Address()
