"""The result of `infer`, and its forms as schema nodes, Python code and YAML."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import yaml

from relflow.errors import SchemaError
from relflow.model import Model
from relflow.schema.nodes import Node, get_node_type
from relflow.schema_inference.columns import Column, iter_columns


class Inference:
    """A proposed schema.

    Attributes:
        fields: The root's children, for `rf.Model.xs(fields=...)`.
        reasons: Why each field has its type, by its dotted name.
        left_out: Why each other column is not a field.
        records: How many records were profiled.
        group: The id column that repeats across records, for `Model.fit(group=...)`, or None.
    """

    def __init__(self, roots: Sequence[Column], record_count: int, group: str | None = None) -> None:
        self._roots, self.records, self.group = roots, record_count, group
        self.fields = build_nodes(roots)
        self.reasons = {column.dotted_path: column.reason for column in iter_columns(roots) if column.type_name}
        self.left_out = {column.dotted_path: column.reason for column in iter_columns(roots) if not column.type_name}

    def model(self, **options: Any) -> Model:
        """Return an untrained `xs` model with these fields. `options` are those of `Model.xs`."""
        model: Model = Model.xs(fields=self.fields, **options)
        return model

    def to_python(self) -> str:
        """Return code that builds the model, with the reasons as comments."""
        node_types = {get_node_type(column.type_name) for column in iter_columns(self._roots) if column.type_name}
        imports = sorted(
            f"from {each.__module__} import {each.__name__}" for each in node_types if not is_built_in(each)
        )
        body = format_python_lines(self._roots, depth=1)
        return "\n".join(["import relflow as rf", *imports, "", "model = rf.Model.xs(fields={", *body, "})", ""])

    def to_yaml(self) -> str:
        """Return a file for `rf.Model.from_yaml`, with the reasons as comments."""
        return "\n".join(["preset: xs", "fields:", *format_yaml_lines(self._roots, depth=1), ""])

    def __repr__(self) -> str:
        rows = [
            (
                escape_unprintable(column.dotted_path),
                get_node_type(column.type_name).__name__ if column.type_name else "left out",
                escape_unprintable(column.reason),
            )
            for column in iter_columns(self._roots)
        ]
        width = min(max((len(name) for name, _, _ in rows), default=0), 40)
        lines = [f"  {name:{width}}  {type_name:8}  {reason}" for name, type_name, reason in rows]
        if self.group:
            lines.append(f"Values of {self.group!r} repeat across records: validate with group={self.group!r}.")
        return "\n".join([f"Inferred from {self.records:,} records:", *lines])


def get_node_options(column: Column) -> dict[str, object]:
    """Return the proposed options, with the query of a struct's member."""
    if len(column.member_path) == 1:
        return column.options
    steps = (
        f".{step}" if re.fullmatch(r"[^\W\d_]\w*", step) else f"[{json.dumps(step)}]" for step in column.member_path
    )
    return {"query": "".join(steps).removeprefix(".")} | column.options


def build_nodes(columns: Sequence[Column]) -> dict[str, Node]:
    nodes: dict[str, Node] = {}
    for column in columns:
        if column.type_name:
            if column.name in nodes:
                raise SchemaError(f"{column.dotted_path!r} names both a column and a struct's member. Rename one.")
            children = {"fields": build_nodes(column.children)} if column.children else {}
            constructor: Callable[..., Node] = get_node_type(column.type_name)
            nodes[column.name] = constructor(**get_node_options(column), **children)
    return nodes


def is_built_in(node_type: type[Node]) -> bool:
    return node_type.__module__.startswith("relflow.")


def escape_unprintable(text: str) -> str:
    """Escape text from the data, so that it can neither end a comment nor send terminal control codes."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def format_python_lines(columns: Sequence[Column], depth: int) -> Iterator[str]:
    indent = "    " * depth
    for column in columns:
        reason = escape_unprintable(column.reason)
        if not column.type_name:
            yield f"{indent}# Left out {column.name!r}: {reason}"
            continue
        arguments = [f"{key}={value!r}" for key, value in get_node_options(column).items()]
        node_type = get_node_type(column.type_name)
        constructor = f"{'rf.' * is_built_in(node_type)}{node_type.__name__}"
        if column.children:
            yield f"{indent}{column.name!r}: {constructor}({', '.join([*arguments, 'fields={'])}  # {reason}"
            yield from format_python_lines(column.children, depth + 1)
            yield indent + "}),"
        else:
            yield f"{indent}{column.name!r}: {constructor}({', '.join(arguments)}),  # {reason}"


def format_yaml_lines(columns: Sequence[Column], depth: int) -> Iterator[str]:
    indent = "  " * depth
    for column in columns:
        reason, options = escape_unprintable(column.reason), {"type": column.type_name} | get_node_options(column)
        if not column.type_name:
            yield f"{indent}# Left out {column.name!r}: {reason}"
        elif column.children:
            yield f"{indent}{format_yaml_value(column.name)}:  # {reason}"
            yield from (f"{indent}  {key}: {format_yaml_value(value)}" for key, value in options.items())
            yield f"{indent}  fields:"
            yield from format_yaml_lines(column.children, depth + 2)
        else:
            yield f"{indent}{format_yaml_value(column.name)}: {format_yaml_value(options)}  # {reason}"


def format_yaml_value(value: object) -> str:
    """Format a value in YAML's flow style, on one line."""
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{key}: {format_yaml_value(member)}' for key, member in value.items())}}}"
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(format_yaml_value, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    if re.fullmatch("[A-Za-z][A-Za-z0-9_]*", value) and yaml.safe_load(value) == value:
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=1 << 30).strip()
