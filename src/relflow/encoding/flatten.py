"""An Arrow batch to ragged columns: for each branch, its kept items, concatenated in the order that the model reads."""

from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from relflow.datatypes.base import BadValue, Datatype
from relflow.datatypes.capabilities import TemporalType
from relflow.datatypes.stats import copy_state
from relflow.encoding.columns import encode_column
from relflow.encoding.list_rules import ListRulesLearner, sort_by_time
from relflow.encoding.masking import Flags, get_mask_plan
from relflow.encoding.read_plan import BranchPlan, ReadPlan
from relflow.encoding.records import (
    EncodedColumn,
    count_record_items,
    get_ancestor_indices,
    get_record_indices,
    offsets_to_parent_index,
)
from relflow.encoding.time_features import get_column_times
from relflow.errors import DataError, LimitError
from relflow.io.cursor import Cursor, ListRanges, PathError, get_null_mask, to_entry_lists
from relflow.io.python_to_arrow import make_data_error
from relflow.ragged import concat_ranges, counts_to_offsets
from relflow.schema.address import ROOT, Address
from relflow.schema.masks import Stage
from relflow.schema.nodes import Branch
from relflow.schema.query import Path, Span, parse_query

# P: items of the parent branch. S: slots, which are kept items including null ones. N: items that are not null.


@dataclass
class FlattenedLevel:
    """One branch's items, and their positions in the source."""

    offsets: np.ndarray  # [P + 1] into the items
    slots: np.ndarray  # [P + 1] into the slots
    null_lists: np.ndarray | None = None  # [P]
    null_slots: np.ndarray | None = None  # [S]
    skipped: np.ndarray | int = 0  # [P]: the source index of each list's first slot
    slot_positions: np.ndarray | None = None  # [S]: source indices less `skipped`, if slots were sorted or filtered
    cut: int = 0  # The number of source items that were dropped.
    values: dict[Address, tuple[pa.Array, np.ndarray | None]] = field(default_factory=dict)  # [N], and which are absent
    selectors: dict[str, np.ndarray] = field(default_factory=dict)  # [N]
    encoded: dict[Address, EncodedColumn] = field(default_factory=dict)  # Time columns that sorting has encoded.

    @property
    def parent(self) -> np.ndarray:
        return offsets_to_parent_index(self.offsets)

    def select_items(self, slot_values: np.ndarray) -> np.ndarray:
        return slot_values if self.null_slots is None else slot_values[~self.null_slots]

    def get_slot_order(self) -> np.ndarray:
        """Return the slots [S] in source order."""
        if self.slot_positions is None:
            return np.arange(self.slots[-1])
        return np.lexsort((self.slot_positions, offsets_to_parent_index(self.slots)))

    def get_slot_indices(self) -> np.ndarray:
        """Return each item's index [N] among its list's slots, in source order."""
        ranks = np.arange(self.slots[-1]) if self.slot_positions is None else self.get_slot_order().argsort()
        return np.asarray(self.select_items(ranks) - self.slots[self.parent])

    def get_source_positions(self) -> np.ndarray:
        """Return each item's index [N] in its source list."""
        skipped = self.skipped if isinstance(self.skipped, int) else self.skipped[self.parent]
        positions = self.get_slot_indices() if self.slot_positions is None else self.select_items(self.slot_positions)
        return np.asarray(positions + skipped, np.int32)


class FlattenedBatch:
    """The branches of a batch of records. Errors count rows from `start`. A `learner` updates the list rules."""

    def __init__(
        self, batch: pa.RecordBatch, read_plan: ReadPlan, start: int = 0, learner: ListRulesLearner | None = None
    ) -> None:
        self.batch, self.read_plan, self.start, self.learner = batch, read_plan, start, learner
        self.levels: dict[Address, FlattenedLevel] = {}
        self.slot_count = 0
        offsets, root = np.arange(batch.num_rows + 1), read_plan.levels[ROOT]
        self.root_cursor = self.follow_path(Cursor(batch.to_struct_array()), root.source, ROOT)
        self.null_root_mask = self.root_cursor.get_missing_mask()  # Rows for which the root's query gives null.
        self.read_items(root, self.root_cursor, FlattenedLevel(offsets, offsets))
        if self.slot_count > read_plan.max_record_items:
            self.check_item_limit()

    def follow_path(self, cursor: Cursor, path: Path, address: Address) -> Cursor:
        try:
            return cursor.follow_step(path[0]) if len(path) == 1 else cursor.follow_path(path)
        except PathError as error:
            raise self.make_path_error(address, error) from None

    def read_values(self, cursor: Cursor, path: Path, address: Address) -> tuple[pa.Array, np.ndarray | None]:
        try:
            cursor = cursor.follow_step(path[0]) if len(path) == 1 else cursor.follow_path(path)
            return cursor.read(), cursor.absent
        except PathError as error:
            raise self.make_path_error(address, error) from None

    def read_items(self, plan: BranchPlan, cursor: Cursor, level: FlattenedLevel) -> None:
        address = plan.branch.address
        self.levels[address] = level
        for query, owner in self.read_plan.selectors[address].items():
            level.selectors[query] = self.read_selector(cursor, query, owner, address)
        for leaf, path in plan.leaves:
            level.values[leaf.address] = self.read_values(cursor, path, leaf.address)
        for child in plan.children:
            self.read_lists(child, cursor)

    def read_lists(self, plan: BranchPlan, parent: Cursor) -> None:
        branch, rules = plan.branch, plan.rules
        lists = self.find_lists(plan, parent)
        offsets = counts_to_offsets(lists.counts)
        source_count = int(offsets[-1])
        level, cursor = FlattenedLevel(offsets, offsets, lists.missing, skipped=lists.skipped), lists.get_elements()
        self.levels[branch.address] = level
        order = None  # The kept slots, if they are not a range of each source list.
        if self.learner and plan.is_read:
            self.learn_rules(plan, cursor, self.learner)
        if source_count and rules.time_field in plan.time_leaves:
            order, lists = self.arrange_by_time(plan, cursor, lists)
        kept = self.limit_length(plan, lists) if branch.length or rules.last else lists
        if order is not None or kept is not lists:
            slots = counts_to_offsets(kept.counts)
            level = FlattenedLevel(slots, slots, kept.missing, skipped=kept.skipped, cut=source_count - int(slots[-1]))
            if order is None:
                cursor = kept.get_elements()
            else:
                order = order[concat_ranges(kept.starts, kept.counts)]
                level.skipped, level.slot_positions = lists.skipped, order - offsets[level.parent]
                cursor = cursor.select_rows(order)
        if (null_slots := cursor.get_missing_mask()) is not None and null_slots.any():
            level.null_slots, level.offsets = null_slots, counts_to_offsets(~null_slots)[level.slots]
            level.encoded, cursor = {}, cursor.select_rows(np.flatnonzero(~null_slots))
        self.slot_count += int(level.slots[-1])
        self.read_items(plan, cursor, level)

    def find_lists(self, plan: BranchPlan, parent: Cursor) -> ListRanges:
        branch = plan.branch
        cursor = (
            self.follow_path(parent, plan.source, branch.address) if plan.is_read else Cursor(pa.nulls(len(parent)))
        )
        if plan.reads_entries and isinstance(cursor.array, pa.StructArray | pa.MapArray):
            try:
                cursor = Cursor(to_entry_lists(cursor.read()))
            except PathError as error:
                raise self.make_path_error(branch.address, error) from None
        try:
            lists = cursor.get_list_ranges()
        except PathError:
            raise self.make_list_error(branch, cursor.read(), "a branch needs a list of objects") from None
        if branch.values:
            lists.elements = pa.StructArray.from_arrays([lists.elements], [branch.values])
        elif not isinstance(lists.elements, pa.StructArray | pa.NullArray):
            reason = "a branch needs a list of objects (for plain values, name their field with values=)"
            raise self.make_list_error(branch, cursor.read(), reason)
        return lists

    def learn_rules(self, plan: BranchPlan, cursor: Cursor, learner: ListRulesLearner) -> None:
        address, rules = plan.branch.address, plan.rules
        list_roles = self.read_plan.find_list_roles(address, learner.roles)
        rules.last, rules.within = (list_roles.last, list_roles.within) if list_roles else (None, None)
        leaves = {name: leaf for name, leaf in plan.time_leaves.items() if leaf.is_sort_key}
        leaves = {name: leaf for name, leaf in leaves.items() if leaf.sort_key} or leaves
        if list_roles and list_roles.time:  # The items are in the order of this column, even if the schema omits it.
            leaves = {name: leaf for name, leaf in leaves.items() if leaf.source == (list_roles.time,)}
        if rules.order and rules.time_field in leaves:
            leaves = {rules.time_field: leaves[rules.time_field]} if rules.within else {}
        times = {name: self.read_times(cursor, leaf) for name, leaf in leaves.items()}
        learner.update_rules(rules, address, list_roles, times, self.levels[address].parent)
        if rules.within and rules.time_field in times:
            leaf = leaves[rules.time_field]
            values, _ = self.read_values(cursor, leaf.source, leaf.address)
            learner.update_calendar(rules, times[rules.time_field], getattr(values.type, "tz", None))
        rules.save_to(self.read_plan.field_stats[address])

    def arrange_by_time(
        self, plan: BranchPlan, cursor: Cursor, lists: ListRanges
    ) -> tuple[np.ndarray | None, ListRanges]:
        """Sort the slots and apply `within`. Return the kept slots and ranges into them, or None and `lists`."""
        branch, rules, read_plan = plan.branch, plan.rules, self.read_plan
        is_sorted = branch.causal or rules.order is not None
        applies_within = rules.within and read_plan.stage != Stage.train and read_plan.can_apply_within(plan)
        if not (is_sorted or applies_within):
            return None, lists
        times = self.read_times(cursor, plan.time_leaves[str(rules.time_field)])
        parent_index, order, counts = self.levels[branch.address].parent, None, lists.counts
        if is_sorted:
            # A causal list is read oldest first, whatever the order of the training lists.
            descending = rules.order == "descending"
            order = sort_by_time(times, parent_index, descending and not branch.causal, descending and branch.causal)
        if applies_within and read_plan.cutoff:
            cutoffs = self.read_times(self.root_cursor, read_plan.cutoff)[get_record_indices(self, branch.address)]
            if (is_expired := rules.get_expired_mask(times, cutoffs)).any():
                order = np.flatnonzero(~is_expired) if order is None else order[~is_expired[order]]
                counts = np.bincount(parent_index[order], minlength=len(counts))
        return order, lists if order is None else replace(lists, starts=counts_to_offsets(counts)[:-1], counts=counts)

    def read_times(self, cursor: Cursor, leaf: TemporalType) -> np.ndarray:
        """Return the times of all source slots, with NaN where a value is null or hidden from prediction."""
        address, level = leaf.address, self.levels[leaf.address.parent]
        if address in level.encoded:
            return get_column_times(level.encoded[address], leaf)
        values, absent = self.read_values(cursor, leaf.source, address)
        stats, hidden, learn = self.read_plan.field_stats[address], self.read_hidden_mask(cursor, address), False
        if self.learner:  # `encode` may rely on `learn`, but the saved state must learn from the kept items only.
            stats, learn = replace(stats, state=copy_state(stats.state)), True
        try:
            column = encode_column(leaf, stats, values, absent, hidden, learn)
        except BadValue as error:
            raise self.make_value_error(leaf, values, error) from None
        if hidden is False and not learn:
            level.encoded[address] = column
        return get_column_times(column, leaf)

    def read_hidden_mask(self, cursor: Cursor, address: Address) -> Flags:
        """Return which source slots have the leaf at `address` hidden by a selector at prediction."""
        hidden: Flags = False
        for owner, _, mask in get_mask_plan(self.read_plan.schema, Stage.predict).variable:
            if mask.query and address.is_within(owner.address):
                if owner.address in (address, address.parent):
                    # `read_selector` validates the selectors of the kept items later.
                    flags, _ = self.read_values(cursor, parse_query(mask.query), owner.address)
                    is_boolean = pa.types.is_boolean(flags.type)
                    hidden |= np.asarray(flags.fill_null(False)) if is_boolean else np.ones(len(flags), bool)
                else:
                    ancestor_index = get_ancestor_indices(self, address.parent)[owner.address]
                    hidden |= self.levels[owner.address].selectors[mask.query][ancestor_index]
        return hidden

    def limit_length(self, plan: BranchPlan, lists: ListRanges) -> ListRanges:
        """Apply the history limit `last`, and then the branch's `length`."""
        branch, rules, is_training = plan.branch, plan.rules, self.read_plan.stage == Stage.train
        longest = int(np.maximum.reduce(lists.counts, initial=0))
        is_resorted = branch.causal and rules.time_field in plan.time_leaves
        is_reversed = rules.order == "descending" and is_resorted
        if rules.last and longest > rules.last and plan.has_plain_source and not is_training:
            is_newest_first = rules.order == "descending" and not is_reversed
            lists = lists.apply_span(Span(None, rules.last) if is_newest_first else Span(-rules.last, None))
            longest = rules.last
        if branch.length is None or longest <= branch.length:
            return lists
        if branch.overflow == "error":
            raise self.make_length_error(branch, lists.counts, " with overflow='error'.")
        is_oldest_first = rules.order == "ascending" or (is_resorted and not is_reversed)
        if is_oldest_first and not branch.has_explicit_overflow:
            advice = (
                ", and its items are in ascending time order. "
                "Give the branch overflow='tail' to keep the newest, or overflow='head' to keep the oldest."
            )
            raise self.make_length_error(branch, lists.counts, advice)
        if branch.overflow == "random" and is_training:
            return lists  # `EncodedRecords.crop_lists` draws a window for each batch.
        keeps_head = (branch.overflow == "head") != is_reversed
        return lists.apply_span(Span(None, branch.length) if keeps_head else Span(-branch.length, None))

    def read_selector(self, cursor: Cursor, query: str, owner: Address, level: Address) -> np.ndarray:
        values, _ = self.read_values(cursor, parse_query(query), owner)
        if len(values) and (not pa.types.is_boolean(values.type) or values.null_count):
            index = next(index for index, value in enumerate(values.to_pylist()) if not isinstance(value, bool))
            reason = f"the mask on {owner} needs true or false for every record"
            raise self.make_item_error(level, query, values, index, reason)
        return np.asarray(values.cast(pa.bool_()))

    def check_item_limit(self) -> None:
        counts, limit = count_record_items(self) - 1, self.read_plan.max_record_items
        if counts.max() > limit:
            row = self.start + int(counts.argmax())
            message = f"Row {row} has {counts.max():,} items, and this model's limit is {limit:,} for one record."
            raise LimitError(f"{message} Give its branches a length.", row=row)

    def locate_item(self, level: Address, index: int, member: str) -> tuple[int, str]:
        """Return the row, and a path such as `orders[2].price`, of a member of one item."""
        while level != ROOT:
            flat_level, branch = self.levels[level], self.read_plan.schema.branches[level]
            member = f"{branch.name}[{flat_level.get_source_positions()[index]}].{member}"
            level, index = level.parent, int(flat_level.parent[index])
        return self.start + index, member

    def make_item_error(self, level: Address, member: str, values: pa.Array, index: int, reason: str) -> DataError:
        return make_data_error(lambda _: self.locate_item(level, index, member), index, values[index].as_py(), reason)

    def make_value_error(self, leaf: Datatype, values: pa.Array, error: BadValue) -> DataError:
        return self.make_item_error(leaf.address.parent, str(leaf.name), values, error.index, error.reason)

    def make_list_error(self, branch: Branch, values: pa.Array, reason: str) -> DataError:
        index = int(get_null_mask(values).argmin())
        return self.make_item_error(branch.address.parent, str(branch.name), values, index, reason)

    def make_length_error(self, branch: Branch, counts: np.ndarray, suffix: str) -> DataError:
        row, path = self.locate_item(branch.address.parent, int(counts.argmax()), str(branch.name))
        message = f"Row {row}, {path} has {counts.max():,} items, which is more than length={branch.length}{suffix}"
        return DataError(message, field=path, row=row)

    def make_path_error(self, address: Address, error: PathError) -> DataError:
        query = self.read_plan.schema.nodes[address].query
        reason = str(error) if str(error).endswith((".", "?")) else f"{error}."
        return DataError(
            f"Cannot read {address}{f' (query {query!r})' if query else ''}: {reason}", field=address.dotted
        )
