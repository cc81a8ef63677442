"""Validating a record's times against its cutoff and against each other's time zones."""

from collections import Counter

import numpy as np

from relflow.datatypes.base import BadValue
from relflow.datatypes.capabilities import TemporalType
from relflow.encoding.columns import split_by_type
from relflow.encoding.flatten import FlattenedBatch
from relflow.encoding.masking import Selections
from relflow.encoding.read_plan import ReadPlan
from relflow.encoding.records import EncodedColumn, EncodedRecords, get_record_indices
from relflow.encoding.time_features import get_timestamps
from relflow.errors import DataError
from relflow.schema.address import ROOT, Address
from relflow.schema.masks import Stage, ValueState


def check_comparable_times(read_plan: ReadPlan) -> None:
    """Raise if two temporal fields cannot be compared: only one has a time zone, or only one counts steps."""
    states = [(leaf, read_plan.field_stats[leaf.address].state) for leaf in read_plan.temporal_leaves]
    fields = {leaf.has_steps(state): leaf.address for leaf, state in states}
    if True in fields and False in fields:
        raise DataError(
            f"{fields[True]} holds integer steps and {fields[False]} holds times, so they cannot be compared. "
            "Convert one to the type of the other, or declare one a Number."
        )
    fields = {leaf.has_time_zone(state): leaf.address for leaf, state in states}
    if True in fields and False in fields:
        raise DataError(
            f"{fields[True]} has a time zone and {fields[False]} has none, so the time between them is unknown. "
            f"Give {fields[False]} the zone in which it was recorded."
        )


def check_record_zones(flattened: FlattenedBatch, selections: Selections) -> None:
    """Raise if a record has both zoned and naive values in the fields that were trained with no time zone."""
    read_plan, parts, has_zoned_values = flattened.read_plan, [], False
    for leaf in read_plan.temporal_leaves:
        address = leaf.address
        if leaf.has_time_zone(read_plan.field_stats[address].state) is False:
            masked, skipped, _ = selections[address]
            values, _ = flattened.levels[address.parent].values[address]
            for rows, part in split_by_type(values, read_plan.stage == Stage.predict and masked | skipped):
                parts.append((address, rows, is_zoned := leaf.get_zoned_mask(part)))
                has_zoned_values |= bool(np.count_nonzero(is_zoned))
    seen = np.zeros((2, flattened.batch.num_rows), bool)  # Whether each record has a naive value, and a zoned one.
    for address, rows, is_zoned in parts if has_zoned_values else ():
        record_index = get_record_indices(flattened, address.parent)
        seen[is_zoned.astype(int), record_index if rows is None else record_index[rows]] = True
        if (is_mixed := seen.all(0)).any():
            row = flattened.start + int(is_mixed.argmax())
            message = f"Row {row} mixes times with and without a zone, at {address}. Give all a zone, or none."
            raise DataError(message, field=address.dotted, row=row)


def enforce_cutoff(
    flattened: FlattenedBatch,
    records: EncodedRecords,
    cutoff: TemporalType,
    selections: Selections,
    hidden_time_counts: Counter[Address] | None,
) -> None:
    """Raise for an item whose visible times are all after the cutoff, and set any other later time to null.

    Times in a field with `future=True` may be after the cutoff.
    """
    check_null_cutoffs(flattened, records, cutoff)
    cutoffs = get_visible_times(records, cutoff, selections)
    for address, plan in flattened.read_plan.levels.items():
        if address == ROOT or not plan.time_leaves:
            continue
        item_cutoffs, leaves = cutoffs[get_record_indices(records, address)], plan.time_leaves.values()
        times = [get_visible_times(records, leaf, selections) for leaf in leaves]
        for leaf, leaf_times in zip(leaves, times, strict=True):
            if leaf.future or not (late_count := int(np.count_nonzero(is_late := leaf_times > item_cutoffs))):
                continue
            if (is_future_item := is_late & (np.fmin.reduce(times) > item_cutoffs)).any():
                check_comparable_times(flattened.read_plan)
                reason = (
                    f"it is after the record's cutoff {cutoff.name!r}, so the item was not known then. "
                    "Remove such items, or declare the field with rf.Time(future=True) if it is known in advance"
                )
                raise make_leaf_error(flattened, leaf, int(is_future_item.argmax()), reason)
            column = records.levels[address].columns[leaf.address]
            states = np.where(is_late, ValueState.null, ValueState.valued if column.states is None else column.states)
            records.levels[address].columns[leaf.address] = EncodedColumn(column.raw, states.astype(np.uint8))
            if hidden_time_counts is not None:
                hidden_time_counts[leaf.address] += late_count


def check_null_cutoffs(flattened: FlattenedBatch, records: EncodedRecords, cutoff: TemporalType) -> None:
    read_plan, states = flattened.read_plan, records.levels[ROOT].columns[cutoff.address].states
    if states is None or cutoff.mask or read_plan.stage == Stage.train:
        return
    if read_plan.field_stats[cutoff.address].has_nulls is False and states.any():
        reason = "ages count from this cutoff, and every training record had one"
        raise make_leaf_error(flattened, cutoff, int(states.argmax()), reason)


def get_visible_times(records: EncodedRecords, leaf: TemporalType, selections: Selections) -> np.ndarray:
    times, (masked, skipped, _) = get_timestamps(records, leaf), selections[leaf.address]
    return times if masked is False and skipped is False else np.where(masked | skipped, np.nan, times)


def make_leaf_error(flattened: FlattenedBatch, leaf: TemporalType, index: int, reason: str) -> DataError:
    values, _ = flattened.levels[leaf.address.parent].values[leaf.address]
    return flattened.make_value_error(leaf, values, BadValue(index, reason))
