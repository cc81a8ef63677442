"""Uncommon Arrow, pandas and NumPy types."""

import datetime as dt
import enum
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import relflow as rf
from relflow.io import arrow_types
from relflow.io.cursor import normalize_array, to_entry_lists

ID = uuid.UUID(int=7)
INSTANT = dt.datetime(2024, 1, 1, tzinfo=dt.UTC)
Plan = enum.Enum("Plan", {"BASIC": "basic"})
# An array of one value and one null, and the Python form of that value.
LEAVES = {
    "uuid": (pa.array([ID, None]), str(ID)),
    "json": (pa.array(["{}", None], pa.json_()), "{}"),
    "bool8": (pa.array([1, None], pa.int8()).cast(pa.bool8()), True),
    "view": (pa.array([["a"], None], pa.list_view(pa.string_view())), ["a"]),
    "half float": (pa.array([1.5, None], pa.float16()), 1.5),
    "half-hour offset": (pa.array([INSTANT, None], pa.timestamp("ns", "+05:30")), INSTANT),
    "other offset": (pa.array([INSTANT, None], pa.timestamp("s", "-03:30")), INSTANT),
    "decimal32": (pa.array([Decimal(7), None], pa.decimal32(5, 0)), 7),
    "decimal256": (pa.array([Decimal(7), None], pa.decimal256(76, 38)), 7),
    "long decimal": (pa.array([Decimal(10**50), None], pa.decimal256(60, 0)), str(10**50)),
}


@pytest.mark.parametrize("name", LEAVES)
def test_as_table_gives_types_that_polars_reads_at_every_depth(name):
    leaf, expected = LEAVES[name]
    items = pa.StructArray.from_arrays([leaf], ["v"])
    lists = pa.ListArray.from_arrays([0, 0, 2, 2], items, mask=pa.array([False, False, True]))
    frame = pl.DataFrame(rf.as_table(pa.table({"leaf": leaf, "items": lists[1:]})))
    assert frame.to_dict(as_series=False) == {
        "leaf": [expected, None],
        "items": [[{"v": expected}, {"v": None}], None],
    }


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (pd.DataFrame({"a": pd.arrays.SparseArray([0.0, 2.0], fill_value=0.0)}), [0, 2]),
        (pd.DataFrame({"a": pd.period_range("2024-01", periods=1, freq="M")}), [dt.datetime(2024, 1, 1)]),
        (pl.DataFrame({"a": pl.Series([2**100], dtype=pl.Int128)}), [2**100]),
        ([{"a": np.timedelta64(2, "D")}, {"a": np.timedelta64("NaT", "s")}], [dt.timedelta(days=2), None]),
        ([{"a": np.datetime64("2024-01-01T05")}], [dt.datetime(2024, 1, 1, 5)]),
        ([{"a": ID}, {"a": str(ID)}], [str(ID)] * 2),
        ([{"a": [{"id": ID, "plan": Plan.BASIC}]}], [[{"id": str(ID), "plan": "basic"}]]),
    ],
)
def test_frame_and_python_types(data, expected):
    assert rf.as_table(data)["a"].to_pylist() == expected


def test_large_chunks_are_combined_with_64_bit_offsets(monkeypatch):
    monkeypatch.setattr(arrow_types, "MAX_32_BIT_OFFSET", 1)
    chunks = pa.chunked_array([[[{"note": "a"}], None], [[{"note": "b"}]]])
    combined = arrow_types.combine_chunks(chunks)
    assert combined.type == pa.large_list(pa.struct({"note": pa.large_string()}))
    assert combined.to_pylist() == chunks.to_pylist()


def test_repeated_chunk_counts_once_for_each_occurrence(monkeypatch):
    monkeypatch.setattr(arrow_types, "MAX_32_BIT_OFFSET", 1000)
    assert arrow_types.combine_chunks(pa.chunked_array([pa.array(["a" * 400])] * 3)).type == pa.large_string()


def test_sliced_map_and_struct_become_entry_lists():
    rows = [{"x": "p"}, None, {"x": "q", "y": "r"}, {"y": None}]
    expected = [None, [{"key": "x", "value": "q"}, {"key": "y", "value": "r"}], []]
    for dtype in (pa.map_(pa.string(), pa.string_view()), pa.struct({"x": pa.string_view(), "y": pa.string()})):
        array = normalize_array(pa.array(rows, dtype)[1:])
        assert to_entry_lists(array).to_pylist() == expected
