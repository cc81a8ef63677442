"""Predictions as a plain table, with one row for each record or for each item of a branch."""

from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa

from relflow.encoding.flatten import FlattenedBatch
from relflow.encoding.records import get_ancestor_indices
from relflow.errors import SchemaError
from relflow.inference.results import TargetResult
from relflow.io.arrow_types import widen_offsets
from relflow.io.cursor import normalize_array
from relflow.schema.address import ROOT, Address
from relflow.schema.masks import ValueState

type Column = pa.Array | np.ndarray
# For each level from the root down: the item [R] that each output row belongs to, or -1 if it has none there.
type RowIndices = dict[Address, np.ndarray]


def get_row_indices(flattened: FlattenedBatch, level: Address, required_levels: Collection[Address] = ()) -> RowIndices:
    """Return a row for each item of `level`, and for each item of `required_levels` that has none, in source order."""
    rows = get_ancestor_indices(flattened, level)
    needs_sort = any(flattened.levels[address].slot_positions is not None for address in rows)
    for address in reversed(level.ancestors):
        if address in required_levels:
            is_childless = np.ones(flattened.levels[address].offsets[-1], bool)
            is_childless[rows[address][rows[address] >= 0]] = False
            if count := np.count_nonzero(is_childless):
                added = {name: index[is_childless] for name, index in get_ancestor_indices(flattened, address).items()}
                rows = {name: np.append(index, added.get(name, np.full(count, -1))) for name, index in rows.items()}
                needs_sort = True
    if needs_sort:
        keys = [
            index if address == ROOT else np.append(flattened.levels[address].get_source_positions(), [-1])[index]
            for address, index in rows.items()
        ]
        order = np.lexsort(keys[::-1])
        rows = {address: index[order] for address, index in rows.items()}
    return rows


def take_rows(column: Column, index: np.ndarray) -> pa.Array:
    """Gather `column` by `index`, with null where that is -1."""
    array = normalize_array(column) if isinstance(column, pa.Array) else pa.array(column)
    indices = pa.array(index, mask=index < 0)
    try:
        return array.take(indices)
    except pa.ArrowInvalid, pa.ArrowCapacityError:  # Repeating values made more than 2 GiB of strings.
        return widen_offsets(array).take(indices)


def build_item_table(
    flattened: FlattenedBatch, level: Address, retained: Mapping[str, pa.Array], columns: list[tuple[str, Column]]
) -> pa.Table:
    """Return a table with one row for each item of `level`, given `columns` with one value for each."""
    if level == ROOT:
        return assemble_table(flattened, {}, retained, columns)
    rows = get_row_indices(flattened, level)
    return assemble_table(flattened, rows, retained, [(name, take_rows(each, rows[level])) for name, each in columns])


def assemble_table(
    flattened: FlattenedBatch, rows: RowIndices, retained: Mapping[str, pa.Array], results: list[tuple[str, Column]]
) -> pa.Table:
    """Join the retained columns, the source positions and `results`. Empty `rows` means one row for each record."""
    result_names, columns = {name for name, _ in results}, []
    for address in (levels := list(rows))[1:]:
        name = "position" if address == levels[-1] else f"{address.dotted}_position"
        positions = take_rows(flattened.levels[address].get_source_positions(), rows[address])
        columns.append((f"item_{name}" if name in result_names else name, positions))
    columns += results
    # A retained column may hold the true value of a target, under the target's name.
    taken_names = {name for name, _ in columns}
    columns[:0] = [
        (f"{name}_input" if name in taken_names else name, take_rows(column, rows[ROOT]) if rows else column)
        for name, column in retained.items()
    ]
    return pa.Table.from_arrays([column for _, column in columns], [name for name, _ in columns])


def build_flat_table(
    flattened: FlattenedBatch,
    results: Mapping[Address, TargetResult],
    retained: Mapping[str, pa.Array],
    level: Address | None,
    threshold: float | None,
) -> pa.Table:
    """Return one row for each item of `level`, by default the deepest with a target. Targets above it are repeated."""
    targets = [address for address in results if level is None or level.is_within(address.parent)]
    if not targets:
        location = f" at or above {level}" if level else ""
        raise SchemaError(f"Flat output needs a target with a public result{location}.")
    target_levels = {address.parent: address for address in targets}
    level = level or max(target_levels, key=len)
    for other in target_levels:
        if other != level and not level.is_within(other):
            raise SchemaError(f'Targets lie in both {level} and {other}. Choose the rows with flat="{level}".')
    rows = {} if level == ROOT else get_row_indices(flattened, level, target_levels)
    names, columns = [results[address].leaf.name for address in targets], []
    for address, name in zip(targets, names, strict=True):
        result, stats = results[address], flattened.read_plan.field_stats[address]
        parts = result.leaf.flatten_prediction(result.members, stats.state, threshold)
        if stats.state_counts and stats.state_counts[ValueState.null]:
            parts["_null_probability"] = take_rows(result.states[:, ValueState.null], result.prediction_index)
        prefix = str(name) if names.count(name) == 1 else address.dotted
        columns += [
            (prefix + suffix, take_rows(column, rows[address.parent]) if rows else column)
            for suffix, column in parts.items()
        ]
    return assemble_table(flattened, rows, retained, columns)
