"""The `types=` and `objective=` options of `infer`, which replace proposals."""

from contextlib import suppress

import pyarrow as pa

from relflow.errors import DataError, SchemaError
from relflow.schema.dump import dump_options
from relflow.schema.nodes import Branch, Leaf, Node, get_node_type
from relflow.schema_inference.columns import Column
from relflow.schema_inference.proposals import propose_scalar_type
from relflow.schema_inference.string_formats import TAG_SEPARATORS, find_number_pattern

# A datatype: its class, an instance with options, or its name in a schema file.
type DatatypeSpec = type[Node] | Leaf | str

REASON = "chosen by types="
# How the cells of a CSV or xlsx column are parsed for each datatype. Other datatypes read the cells as strings.
PARSE_TYPES = {"number": "number", "quantile": "number", "category": "label", "hash": "label", "boolean": "auto"}


def resolve_datatype(name: str, spec: DatatypeSpec) -> tuple[str, dict[str, object]]:
    """Return the type name and the explicit options of `types[name]`."""
    if isinstance(spec, Leaf):
        options = dump_options(spec, exclude_unset=True)
        return spec.type, {key: value for key, value in options.items() if key not in ("type", "name")}
    if isinstance(spec, str):
        return get_node_type(spec.lower()).type, {}
    if isinstance(spec, type) and issubclass(spec, Leaf | Branch):
        return spec.type, {}
    raise SchemaError(
        f"types[{name!r}] must be a datatype such as rf.Category or rf.Number(objective='mae'), "
        f"or the class rf.Branch, not {spec!r:.80}."
    )


def get_parse_type(type_name: str) -> str:
    return PARSE_TYPES.get(type_name, "text")


def override_type(column: Column, type_name: str, options: dict[str, object]) -> None:
    """Give `column` the caller's datatype, with the options that it needs to read the values."""
    if type_name != "branch":
        column.propose_type(type_name, REASON, **infer_reading_options(column, type_name) | options)
    elif column.list_lengths is None:
        raise SchemaError(f"types[{column.dotted_path!r}] is rf.Branch, but the column does not hold lists.")
    column.is_final = True


def infer_reading_options(column: Column, type_name: str) -> dict[str, object]:
    """Return the `n_dim`, `labels`, `pattern` or `separator` that a datatype needs for `column`."""
    if column.list_lengths is not None:
        return {"n_dim": int(column.list_lengths.max(initial=1))} if type_name == "vector" else {}
    if column.values.type in (pa.string(), pa.large_string()):
        strings = column.series.drop_nulls()
        if type_name == "number":
            return {"pattern": find_number_pattern(strings)}
        if type_name == "set":
            separators = (each for each in TAG_SEPARATORS if strings.str.contains(each, literal=True).any())
            return {"separator": separator} if (separator := next(separators, None)) else {}
    # As a target with a neutral name, the column gets the proposal that follows from its values alone.
    probe = Column(column.list_path, ("",), column.values, column.record_index, error=column.error, is_target=True)
    with suppress(DataError):
        propose_scalar_type(probe, has_join=False)
    if (type_name, probe.type_name) == ("boolean", "category") and column.series.drop_nulls().n_unique() == 2:
        return {"labels": tuple(column.series.drop_nulls().unique().sort())}
    is_same_format = probe.type_name == type_name or (probe.type_name, type_name) == ("time", "dateparts")
    return probe.options if is_same_format else {}


def apply_objective(targets: list[Column], objective: str | None) -> None:
    """Set the objective of each Number target that has none. The default, "mse", predicts the mean."""
    numeric_targets = [
        column for column in targets if column.type_name == "number" and "objective" not in column.options
    ]
    if objective is not None and not numeric_targets:
        raise SchemaError(
            f"objective={objective!r} has no effect: no target is a Number without an objective of its own. "
            "Remove it, or pass types={target: rf.Number}."
        )
    for column in numeric_targets:
        column.options["objective"] = objective or "mse"
