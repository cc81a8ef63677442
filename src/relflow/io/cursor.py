"""Following query paths through Arrow arrays, by index arithmetic: no column is copied until a leaf is read."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relflow.datatypes.base import is_list, is_text
from relflow.errors import suggest_name
from relflow.io.arrow_types import decode_dictionaries, to_standard_layout
from relflow.ragged import concat_ranges, counts_to_offsets
from relflow.schema.query import Each, Path, Span, Step


class PathError(Exception):
    """A query step that does not match the type of the data. The caller adds the field's address."""


def get_null_mask(array: pa.Array) -> np.ndarray:
    return np.asarray(array.is_null())


# The most common types, which need no conversion.
PLAIN_TYPE_IDS = {
    dtype.id for dtype in (pa.float64(), pa.int64(), pa.string(), pa.large_string(), pa.bool_(), pa.timestamp("s"))
}


def normalize_array(array: pa.Array) -> pa.Array:
    """The same values with no dictionary, view or extension type at any depth."""
    return array if array.type.id in PLAIN_TYPE_IDS else decode_dictionaries(to_standard_layout(array))


def to_entry_lists(array: pa.Array) -> pa.Array:
    """A map, or a struct with one member for each key, as lists of struct<key, value> without the null values.

    Other arrays are returned unchanged.
    """
    if pa.types.is_map(array.type):
        offsets = array.offsets.to_numpy().astype(np.int64)
        counts = np.diff(offsets) * ~get_null_mask(array)
        keys, values = array.values.take(concat_ranges(offsets[:-1], counts)).flatten()
        parent_index = np.arange(len(array)).repeat(counts)
    elif pa.types.is_struct(array.type):
        members = array.flatten()
        member_rows = [np.flatnonzero(~get_null_mask(member)) for member in members]
        key_index = np.arange(len(members)).repeat([len(rows) for rows in member_rows])
        keys = pa.array(array.type.names, pa.string()).take(key_index)
        tables = [pa.table({"value": member.take(rows)}) for member, rows in zip(members, member_rows, strict=True)]
        try:
            combined = pa.concat_tables([pa.table({"value": pa.nulls(0)}), *tables], promote_options="permissive")
        except pa.ArrowException as error:
            raise PathError(f"the values of an object that is read as entries must have one type ({error})") from None
        values = combined["value"].combine_chunks()
        parent_index = np.concatenate([np.empty(0, np.int64), *member_rows])
    else:
        return array
    order = np.flatnonzero(~get_null_mask(values))
    order = order[np.argsort(parent_index[order], kind="stable")]
    offsets = counts_to_offsets(np.bincount(parent_index[order], minlength=len(array)))
    entries = pa.StructArray.from_arrays([keys, values], ["key", "value"]).take(order)
    return pa.LargeListArray.from_arrays(offsets, entries, mask=array.is_null())


@dataclass
class ListRanges:
    """N lists, each a range of `elements`."""

    elements: pa.Array
    starts: np.ndarray
    counts: np.ndarray
    # Where each range begins in its source list, and which lists are null or absent.
    skipped: np.ndarray | int
    missing: np.ndarray | None

    def apply_span(self, span: Span) -> ListRanges:
        def resolve_bound(bound: int | None, default: np.ndarray | int) -> np.ndarray | int:
            if bound is None:
                return default
            return np.minimum(bound, self.counts) if bound >= 0 else np.maximum(self.counts + bound, 0)

        first = resolve_bound(span.start, 0)
        counts = np.maximum(resolve_bound(span.stop, self.counts) - first, 0)
        return ListRanges(self.elements, self.starts + first, counts, self.skipped + first, self.missing)

    def get_elements(self) -> Cursor:
        """A cursor over the concatenated elements."""
        if not self.counts.any():
            return Cursor(self.elements.slice(0, 0))
        ends = self.starts + self.counts
        if (self.starts[1:] == ends[:-1]).all():
            return Cursor(self.elements.slice(self.starts[0], ends[-1] - self.starts[0]))
        index = concat_ranges(self.starts, self.counts)
        first = index.min()  # A sliced list array still holds the elements of the whole array.
        return Cursor(self.elements.slice(first, index.max() + 1 - first), index - first)


@dataclass
class Cursor:
    """N positions in an array. `absent` marks those that do not exist, such as members of a null struct."""

    array: pa.Array
    index: np.ndarray | None = None
    absent: np.ndarray | None = None
    spans: tuple[Span, ...] = ()

    def __len__(self) -> int:
        return len(self.array if self.index is None else self.index)

    def gather_values(self, values: np.ndarray) -> np.ndarray:
        return values if self.index is None else values[self.index]

    def select_rows(self, rows: np.ndarray) -> Cursor:
        return Cursor(self.array, rows if self.index is None else self.index[rows])

    def get_missing_mask(self) -> np.ndarray | None:
        """Which positions are null or absent, or None if none is."""
        if not self.array.null_count:
            return self.absent
        nulls = self.gather_values(get_null_mask(self.array))
        return nulls if self.absent is None else nulls | self.absent

    def follow_path(self, path: Path) -> Cursor:
        cursor = self
        for index, step in enumerate(path):
            if isinstance(step, Each):
                return cursor.map_elements(path[index + 1 :])
            cursor = cursor.follow_step(step)
        return cursor

    def follow_step(self, step: Step) -> Cursor:
        dtype = self.array.type
        if isinstance(dtype, pa.BaseExtensionType):
            return replace(self, array=self.array.storage).follow_step(step)
        if isinstance(dtype, pa.StructType) and isinstance(step, str) and not self.spans:
            if (field_index := dtype.get_field_index(step)) < 0:
                if step in dtype.names:
                    raise PathError(f"the data has {step!r} twice. Rename or drop one")
                raise PathError(f"the data has no {step!r}.{suggest_name(step, dtype.names)}")
            return Cursor(self.array.field(field_index), self.index, self.get_missing_mask())
        if isinstance(step, Span):
            return replace(self, spans=(*self.spans, step))
        if self.array.null_count == len(self.array):  # pandas gives an all-null column the type float64.
            return Cursor(pa.nulls(len(self)), None, np.ones(len(self), bool))
        if pa.types.is_map(dtype):
            return self.look_up_key(step)
        if type(step) is not int:
            raise PathError(f"the step {step!r} does not fit data of type {dtype}")
        lists = self.get_list_ranges().apply_span(Span(step, step + 1 or None))
        elements = lists.get_elements()
        if not len(elements):
            return Cursor(pa.nulls(len(self), elements.array.type), None, np.ones(len(self), bool))
        element_index = np.maximum(lists.counts.cumsum() - 1, 0)
        return replace(elements.select_rows(element_index), absent=lists.counts == 0)

    def look_up_key(self, key: Step) -> Cursor:
        maps = normalize_array(self.array)
        matches_key_type = (
            is_text if isinstance(key, str) else pa.types.is_boolean if isinstance(key, bool) else pa.types.is_integer
        )
        if not matches_key_type(maps.type.key_type):
            raise PathError(f"the key {key!r} does not fit a map with keys of type {maps.type.key_type}")
        matches = replace(self, array=pc.map_lookup(maps, pa.scalar(key, maps.type.key_type), "all"))
        if (matches.get_list_ranges().counts > 1).any():
            raise PathError(f"a map holds the key {key!r} twice")
        return matches.follow_step(0)

    def map_elements(self, rest: Path) -> Cursor:
        lists = self.get_list_ranges()
        mask = None if lists.missing is None else pa.array(lists.missing)
        elements = lists.get_elements().follow_path(rest).read()
        return Cursor(
            pa.LargeListArray.from_arrays(counts_to_offsets(lists.counts), elements, mask=mask), None, self.absent
        )

    def get_list_ranges(self) -> ListRanges:
        array, dtype = self.array, self.array.type
        if array.null_count == len(array):
            empty = np.zeros(len(self), np.int64)
            return ListRanges(
                pa.nulls(0, getattr(dtype, "value_type", None)), empty, empty, 0, np.ones(len(self), bool)
            )
        if isinstance(dtype, pa.BaseExtensionType):
            return replace(self, array=array.storage).get_list_ranges()
        if pa.types.is_fixed_size_list(dtype):
            starts = (np.arange(len(array)) + array.offset) * dtype.list_size
            counts = np.full(len(array), dtype.list_size)
        elif is_list(dtype):
            offsets = array.offsets.to_numpy().astype(np.int64, copy=False)
            starts, counts = offsets[:-1], offsets[1:] - offsets[:-1]
        elif pa.types.is_list_view(dtype) or pa.types.is_large_list_view(dtype):
            starts, counts = (part.to_numpy().astype(np.int64) for part in (array.offsets, array.sizes))
        else:
            raise PathError(f"it must be a list, not {dtype}")
        missing = self.get_missing_mask()
        counts = self.gather_values(counts) if missing is None else self.gather_values(counts) * ~missing
        lists = ListRanges(array.values, self.gather_values(starts), counts, 0, missing)
        for span in self.spans:
            lists = lists.apply_span(span)
        return lists

    def read(self) -> pa.Array:
        """The values, with nulls at absent positions."""
        if self.spans:
            return self.map_elements(()).array
        values = normalize_array(self.array)
        if self.absent is not None:
            return values.take(pa.array(self.gather_values(np.arange(len(values))), mask=self.absent))
        return values if self.index is None else values.take(self.index)
