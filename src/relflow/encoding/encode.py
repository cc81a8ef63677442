"""A flattened batch to encoded records, with errors that name the row."""

from collections import Counter

from relflow.datatypes.base import BadValue
from relflow.encoding.columns import encode_column
from relflow.encoding.flatten import FlattenedBatch
from relflow.encoding.masking import resolve_masks
from relflow.encoding.records import EncodedLevel, EncodedRecords
from relflow.encoding.time_checks import check_record_zones, enforce_cutoff
from relflow.schema.address import Address
from relflow.schema.masks import Stage


def encode_batch(
    flattened: FlattenedBatch, learn: bool = False, hidden_time_counts: Counter[Address] | None = None
) -> EncodedRecords:
    """Encode every column that was read.

    Args:
        flattened: The records.
        learn: Update vocabularies and scales from the values first.
        hidden_time_counts: Receives, by leaf, the number of times that became null for being after the cutoff.
    """
    read_plan = flattened.read_plan
    selections = resolve_masks(read_plan.schema, Stage.predict, flattened.levels)
    is_predicting, levels = read_plan.stage == Stage.predict, {}
    for level_address, level in flattened.levels.items():
        columns = {}
        for address, (values, absent) in level.values.items():
            if address in level.encoded:
                columns[address] = level.encoded[address]
                continue
            leaf, (masked, skipped, _) = read_plan.leaves[address], selections[address]
            # At prediction a hidden value is a placeholder, which is neither read nor validated.
            unread = is_predicting and masked | skipped
            try:
                columns[address] = encode_column(leaf, read_plan.field_stats[address], values, absent, unread, learn)
            except BadValue as error:
                raise flattened.make_value_error(leaf, values, error) from None
        levels[level_address] = EncodedLevel(level.offsets, columns, level.selectors)
    records = EncodedRecords(levels)
    if len(read_plan.temporal_leaves) > 1:
        check_record_zones(flattened, selections)
    if read_plan.cutoff:
        enforce_cutoff(flattened, records, read_plan.cutoff, selections, hidden_time_counts)
    return records
