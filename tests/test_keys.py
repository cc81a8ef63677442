"""Join keys match by value, whatever their data types."""

import unicodedata
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import polars as pl
import pyarrow as pa
import pytest

import relflow as rf
from relflow.errors import DataError
from relflow.tables.keys import find_key_rows, to_key_series

IDS = [UUID(int=0xAB << 100), UUID(int=2)]
TIMES = [datetime(2024, 1, 1, tzinfo=UTC), datetime(2024, 1, 2, tzinfo=UTC)]


def make_decimals(values, dtype):
    return pa.array([value and Decimal(value) for value in values], dtype)


@pytest.mark.parametrize(
    ("values", "keys", "expected"),
    [
        (pa.array([2**63 + 1, 1, None], pa.uint64()), pa.array([-1, 1], pa.int8()), [-1, 1, -1]),
        (pa.array([1.0, 1.5, float("nan")]), pa.array([2, 1]), [1, -1, -1]),
        (make_decimals(["7.00", "7.10"], pa.decimal128(9, 2)), pa.array([7]), [0, -1]),
        (make_decimals(["1.10", "10"], pa.decimal32(9, 2)), make_decimals(["10", "1.1"], pa.decimal128(38, 9)), [1, 0]),
        (make_decimals([10**30 + 1], pa.decimal128(38)), make_decimals([10**30, 10**30 + 1], pa.decimal128(31)), [1]),
        (make_decimals([10**50 + 1, "0", None], pa.decimal256(70, 9)), pa.array([0, None]), [-1, 0, -1]),
        (make_decimals([10**50 + 1, None], pa.decimal256(70)), make_decimals([None, 10**50 + 1], None), [1, -1]),
        (pa.array([0.1, 1e-7]), make_decimals(["0.0000001", "0.1"], pa.decimal128(20, 8)), [1, 0]),
        (pa.array([str(IDS[0]).upper(), "x"]), pa.array([key.bytes for key in IDS], pa.uuid()), [0, -1]),
        (pa.array([unicodedata.normalize("NFD", "São\u00a0Paulo"), "m²"]), pa.array(["m2", "São Paulo"]), [1, -1]),
        (pa.array(TIMES, pa.timestamp("ns", "+05:30")), pa.array(TIMES[::-1], pa.timestamp("s", "UTC")), [1, 0]),
        (pa.array([date(2024, 1, 2)]), pa.array(["2024-01-01", "2024-01-02"]), [1]),
        (pa.nulls(2), pa.array(["a"]).dictionary_encode(), [-1, -1]),
    ],
)
def test_keys_match_by_value(values, keys, expected):
    assert find_key_rows(to_key_series(values), to_key_series(keys)).tolist() == expected


@pytest.mark.parametrize(
    ("values", "keys", "message"),
    [
        (["1"], [1], "never match"),
        ([datetime(2024, 1, 1)], TIMES, "never match"),
        ([2.0**60], [2**60], "cannot hold exactly"),
        ([1], [1, 1], "not unique"),
    ],
)
def test_incomparable_keys_are_an_error(values, keys, message):
    with pytest.raises(DataError, match=message):
        find_key_rows(pl.Series(values), pl.Series(keys))


def test_wide_decimal_groups_stay_distinct_in_a_split():
    keys = pa.array([Decimal(10**30 + index % 5) for index in range(20)], pa.decimal128(38, 0))
    train, test = rf.split(pa.table({"key": keys}), group="key")
    assert (len(set(train["key"].to_pylist())), len(set(test["key"].to_pylist()))) == (4, 1)
