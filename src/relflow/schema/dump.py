"""Nodes and options to and from JSON data."""

from typing import Any

from pydantic import BaseModel

from relflow.schema.nodes import Branch, Node, get_node_type

type OptionsDump = dict[str, Any]


def dump_options(value: object, exclude_unset: bool) -> Any:
    """Return `value` as JSON data."""
    if isinstance(value, BaseModel):
        dump: OptionsDump = {"type": value.type} if hasattr(value, "type") else {}
        if isinstance(value, Node):
            dump["name"] = value.name
        for name in type(value).model_fields:
            if name != "address" and (name in value.model_fields_set or not exclude_unset):
                dump[name] = dump_options(getattr(value, name), exclude_unset)
        if isinstance(value, Branch) and "overflow" in dump and not value.has_explicit_overflow:
            dump["overflow"] = None  # So that it is still a default after loading.
        return dump
    if isinstance(value, tuple | list):
        return [dump_options(member, exclude_unset) for member in value]
    return {"hex": value.hex()} if isinstance(value, bytes) else value


def load_node(dump: OptionsDump) -> Node:
    options = {key: value for key, value in dump.items() if key not in ("type", "name")}
    if dump["type"] == "branch":
        options["fields"] = tuple(load_node(child) for child in dump["fields"])
    return get_node_type(dump["type"])(**options).model_copy(update={"name": dump["name"]})
