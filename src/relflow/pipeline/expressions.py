"""Polars expressions as text for a pipeline's file, which must hold no code."""

import io
import json

import polars as pl

from relflow.errors import SchemaError

# Variants of a serialized expression that carry a pickled function, or name a library to load.
EXECUTABLE_VARIANTS = ("anonymous", "callback", "ffi", "plugin", "python", "subplan", "object", "udf")


def contains_code(node: object, in_literal: bool = False) -> bool:
    """Whether serialized JSON has an executable variant, or raw bytes anywhere but in a literal."""
    if isinstance(node, dict):
        return any(
            any(word in key.lower() for word in EXECUTABLE_VARIANTS)
            or contains_code(member, in_literal or key == "Literal")
            for key, member in node.items()
        )
    if isinstance(node, list):
        is_bytes = len(node) > 8 and all(isinstance(member, int) for member in node)
        return not in_literal if is_bytes else any(contains_code(member, in_literal) for member in node)
    return False


def dump_expression(expression: pl.Expr | str | None, option: str) -> dict[str, str] | str | None:
    """Return SQL text as it is, and an expression as `{"polars": its JSON}`."""
    if not isinstance(expression, pl.Expr):
        return expression
    try:
        text = expression.meta.serialize(format="json")
    except pl.exceptions.PolarsError, ImportError:
        text = None
    if text is None or contains_code(json.loads(text)):
        raise SchemaError(
            f"{option} calls a Python function, which a pipeline's file cannot hold. Use Polars' own operations or "
            "SQL text, or compute the labels yourself and pass them to fit."
        )
    return {"polars": text}


def load_expression(dump: dict[str, str] | str | None) -> pl.Expr | str | None:
    if not isinstance(dump, dict):
        return dump
    if contains_code(json.loads(dump["polars"])):
        raise ValueError("one of its expressions holds code")
    return pl.Expr.deserialize(io.StringIO(dump["polars"]), format="json")
