"""A schema as a YAML file."""

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from relflow.errors import SchemaError, suggest_name
from relflow.schema.dump import dump_options
from relflow.schema.masks import normalize_masks
from relflow.schema.nodes import Branch, Node, get_node_type
from relflow.schema.presets import SIZES, Preset, get_preset
from relflow.schema.tree import Schema

MAX_BYTES = 1 << 20
# With aliases expanded.
MAX_VALUES = 200_000
TAG = "tag:yaml.org,2002:"
# Unquoted values that are not text. YAML 1.1 has many more, and would misread the labels `no`, `007` and `12:30`.
SCALARS: dict[str, tuple[str, Callable[[str], object]]] = {
    "null": (r"~|null|Null|NULL|", lambda text: None),
    "bool": (r"true|True|TRUE|false|False|FALSE", lambda text: json.loads(text.lower())),
    "int": (r"[-+]?(0|[1-9][0-9]*)", int),
    "float": (r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?", float),
    "merge": (r"<<", str),
}
# Options that hold text, even if it looks like a number.
TEXT_OPTIONS = {"name", "key", "query", "values", "description", "pattern", "model", "separator", "prefix"}


class Loader(yaml.BaseLoader):
    pass


class Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar(TAG + "str", text, None if text.isprintable() else '"')


Dumper.add_representer(str, Dumper.represent_text)
for tag, (pattern, _) in SCALARS.items():
    for resolver in (Loader, Dumper):
        resolver.add_implicit_resolver(TAG + tag, re.compile(f"({pattern})$"), None)


def make_yaml_error(node: yaml.Node, reason: object) -> SchemaError:
    mark = node.start_mark
    return SchemaError(f"{mark.name}, line {mark.line + 1}, column {mark.column + 1}: {reason}")


def read_schema_yaml[Result](
    path: str | os.PathLike[str], build: Callable[..., Result], overrides: Mapping[str, object]
) -> Result:
    """Call `build` with the keywords of `Model` that a file holds. Nothing in the file is run as code."""
    if Path(path).stat().st_size > MAX_BYTES:
        raise SchemaError(f"{path} is larger than the {MAX_BYTES:,} bytes that a schema file may have.")
    try:
        with open(path, "rb") as file:
            root = yaml.compose(file, Loader)
        if root is None:
            raise SchemaError(f"{path} is empty. It needs a preset and fields.")
        count_expanded_values(root, {})
        allowed = {*Branch.model_fields, "preset", "d_model", "batch_size"} - {"address"}
        return build_from_options(
            lambda **options: build(**{**options, **overrides}), root, read_mapping(root), allowed, ""
        )
    except yaml.YAMLError as error:
        raise SchemaError(f"{path} is not valid YAML: {error}") from None
    except RecursionError:
        raise SchemaError(f"{path} is nested too deeply.") from None


def count_expanded_values(node: yaml.Node, sizes: dict[yaml.Node, int]) -> int:
    """Return the number of values under `node`, without expanding its aliases."""
    if node not in sizes:
        sizes[node] = 0
        members = [] if isinstance(node, yaml.ScalarNode) else node.value
        children = [child for pair in members for child in pair] if isinstance(node, yaml.MappingNode) else members
        sizes[node] = 1 + sum(count_expanded_values(child, sizes) for child in children)
    if not sizes[node]:
        raise make_yaml_error(node, "an alias refers to the value that holds it.")
    if sizes[node] > MAX_VALUES:
        raise make_yaml_error(node, f"this expands to more than {MAX_VALUES:,} values.")
    if node.tag.removeprefix(TAG) not in (*SCALARS, "str", "seq", "map"):
        raise make_yaml_error(node, f"the tag {node.tag!r} is not supported. Write plain values.")
    return sizes[node]


def read_mapping(node: yaml.Node) -> dict[str, yaml.Node]:
    """Return a mapping's values, including those merged by `<<`. Keys are always strings."""
    if not isinstance(node, yaml.MappingNode):
        raise make_yaml_error(node, "a mapping of names to values is needed here.")
    members: dict[str, yaml.Node] = {}
    for key, member in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise make_yaml_error(key, "a key must be a name.")
        pairs = [(key.value, member)]
        if key.tag == TAG + "merge":
            merged = member.value if isinstance(member, yaml.SequenceNode) else [member]
            pairs = [pair for mapping in merged for pair in read_mapping(mapping).items()]
        for name, child in pairs:
            if name in members:
                raise make_yaml_error(key, f"the key {name!r} appears twice. Remove one.")
            members[name] = child
    return members


def read_value(node: yaml.Node, option: str = "") -> Any:
    if isinstance(node, yaml.MappingNode):
        return {name: read_value(member, name) for name, member in read_mapping(node).items()}
    if isinstance(node, yaml.SequenceNode):
        return [read_value(member) for member in node.value]
    tag = node.tag.removeprefix(TAG)
    try:
        return (
            SCALARS[tag][1](node.value)
            if tag == "null" or (tag in SCALARS and option not in TEXT_OPTIONS)
            else node.value
        )
    except ValueError as error:
        raise make_yaml_error(node, error) from None


def read_field(node: yaml.Node, address: str) -> Node:
    options: dict[str, yaml.Node] = {"type": node} if isinstance(node, yaml.ScalarNode) else read_mapping(node)
    if "type" not in options:
        raise make_yaml_error(node, f"{address} needs a type, such as number, category or branch.")
    name = read_value(type_node := options.pop("type"))
    try:
        node_type = get_node_type(str(name))
    except SchemaError as error:
        raise make_yaml_error(type_node, f"{address}: {error}") from None
    return build_from_options(node_type, node, options, node_type.get_option_names() - {"name", "address"}, address)


def build_from_options[Result](
    build: Callable[..., Result], node: yaml.Node, options: dict[str, yaml.Node], allowed: set[str], address: str
) -> Result:
    keywords: dict[str, object] = {}
    for name, member in options.items():
        if name not in allowed:
            raise make_yaml_error(
                member, f"{address or 'The model'} has no option {name!r}.{suggest_name(name, allowed)}"
            )
        if name == "fields":
            keywords[name] = {key: read_field(child, f"{address}/{key}") for key, child in read_mapping(member).items()}
        else:
            keywords[name] = read_value(member, name)
    try:
        return build(**keywords)
    except SchemaError as error:
        error_node = next((member for name, member in options.items() if f"cannot take {name}=" in str(error)), node)
        raise make_yaml_error(error_node, f"{address}: {error}" if address else error) from None


def format_schema_yaml(schema: Schema, batch_size: int | None) -> str:
    """Return YAML with the explicit options that differ from the preset's."""
    preset = schema.preset
    header = {
        "name": schema.fields.name,
        "preset": preset.name
        if preset and preset.name in SIZES and preset == get_preset(preset.name)
        else dump_options(preset, True),
        "d_model": None if preset and preset.d_model == schema.d_model else schema.d_model,
        "batch_size": batch_size,
    }
    content = {name: option for name, option in header.items() if option is not None} | dump_node(schema.fields, preset)
    del content["type"]
    return yaml.dump(content, Dumper=Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)


def dump_node(node: Node, preset: Preset | None) -> dict[str, object]:
    defaults = preset.get_defaults(node, is_root=not node.address.names) if preset else {}
    options: dict[str, object] = {"type": node.type}
    for name, option in node.get_explicit_options().items():
        if name != "fields" and (name not in defaults or defaults[name] != option):
            options[name] = True if name == "mask" and option == normalize_masks(True) else dump_options(option, True)
    if isinstance(node, Branch):
        options["fields"] = {child.name: dump_node(child, preset) for child in node.fields}
    return options
