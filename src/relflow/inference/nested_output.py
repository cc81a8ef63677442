"""Predictions as a struct array with the shape of the schema."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from relflow.datatypes.base import make_struct_array
from relflow.encoding.flatten import FlattenedBatch, FlattenedLevel
from relflow.encoding.records import EncodedRecords
from relflow.inference.results import TargetResult
from relflow.schema.address import ROOT, Address
from relflow.schema.masks import ValueState

STATE_TYPE = pa.struct([pa.field(state.name, pa.float32(), nullable=False) for state in ValueState])
ONE_HOT_STATES = np.eye(len(ValueState), dtype=np.float32)


def build_predictions(
    flattened: FlattenedBatch, records: EncodedRecords, results: Mapping[Address, TargetResult], level: Address = ROOT
) -> pa.Array | None:
    """Return one struct for each item of the branch `level`, or None if no target below it has a result."""
    members, leaf_names = {}, []
    for child in flattened.read_plan.schema.branches[level].fields:
        if child.address in results:
            members[str(child.name)] = build_result(flattened, records, child.address, results[child.address])
            leaf_names.append(str(child.name))
        elif child.address in flattened.levels:
            items = build_predictions(flattened, records, results, child.address)
            if items is not None:
                members[str(child.name)] = build_lists(flattened.levels[child.address], items)
    return make_struct_array(members, required=tuple(leaf_names)) if members else None


def build_result(
    flattened: FlattenedBatch, records: EncodedRecords, address: Address, result: TargetResult
) -> pa.Array:
    level, states, is_inferred = address.parent, result.states, result.prediction_index >= 0
    if np.count_nonzero(is_inferred) < len(is_inferred):
        # Where nothing was predicted, the state is the one that was read.
        column = records.levels[level].columns.get(address)
        observed = ValueState.padded if column is None else 0 if column.states is None else column.states
        states = ONE_HOT_STATES[np.zeros(len(is_inferred), np.int64) + observed]
        states[is_inferred] = result.states[result.prediction_index[is_inferred]]
    probabilities, size = pa.array(states.T.ravel()), len(states)
    columns = [probabilities.slice(index * size, size) for index in range(STATE_TYPE.num_fields)]
    state = pa.StructArray.from_arrays(columns, type=STATE_TYPE)
    members = {"state": state, **result.members, "inferred": is_inferred}
    if level != ROOT:
        members["position"] = flattened.levels[level].get_source_positions()
    return make_struct_array(members, ("state", "inferred", "position"))


def build_lists(level: FlattenedLevel, items: pa.Array) -> pa.Array:
    """Group `items` into lists in source order, restoring null lists and null items."""
    if level.null_slots is not None:
        items = items.take(pa.array((~level.null_slots).cumsum() - 1, mask=level.null_slots))
    if level.slot_positions is not None:
        items = items.take(level.get_slot_order())
    mask = None if level.null_lists is None else pa.array(level.null_lists)
    list_type = pa.list_(pa.field("element", items.type))
    return pa.ListArray.from_arrays(level.slots.astype(np.int32), items, list_type, mask=mask)
