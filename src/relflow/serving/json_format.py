"""JSON request bodies, parsed within the server's limits."""

import math

from pydantic_core import from_json

from relflow.serving.responses import HttpError
from relflow.serving.settings import Settings


def parse_json_body(body: bytes, settings: Settings, *, keeps_all_keys: bool = False) -> object:
    """Parse `body`. With `keeps_all_keys`, also limit its size as a table that has a column for every key."""
    # These counts are upper bounds, since they include the contents of strings. They precede any allocation.
    container_count = body.count(b"{") + body.count(b"[")
    value_count = container_count + body.count(b",")
    settings.check_limit("max_values", value_count, "The number of values")
    try:
        parsed: object = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        settings.check_limit("max_depth", math.inf if "recursion limit" in str(error) else 0, "The nesting depth")
        raise HttpError(400, f"The body is not valid JSON: {error}.") from None
    if container_count > settings.max_depth or container_count * value_count > settings.max_body_bytes:
        check_levels(parsed if isinstance(parsed, list) else [parsed], settings, keeps_all_keys)
    return parsed


def check_levels(values: list[object], settings: Settings, keeps_all_keys: bool) -> None:
    depth = 0
    while containers := [value for value in values if type(value) is dict or type(value) is list]:
        settings.check_limit("max_depth", depth := depth + 1, "The nesting depth")
        if keeps_all_keys:  # A table has a cell for every key in every object, however few of the objects have it.
            objects = [value for value in containers if type(value) is dict]
            settings.check_limit("max_body_bytes", len(objects) * len(set().union(*objects)), "The size as a table")
        values = [member for value in containers for member in (value.values() if type(value) is dict else value)]
