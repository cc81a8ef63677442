"""Splits by time, by group and by content."""

from datetime import timedelta

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from table_helpers import (
    build_records,
    get_column,
    make_orders,
)

from relflow import tables as rf
from relflow.tables.holdout import HashSplitter, hash_rows


@pytest.fixture
def orders():
    return make_orders()


@pytest.mark.parametrize("options", [{}, {"time": "as_of"}])
def test_a_split_by_time_leaves_exactly_one_horizon(orders, options):
    records = build_records(orders)
    train, test = rf.split(records, **options)
    boundary = min(get_column(test, "as_of"))
    assert test.to_pylist() == [row for row in records.to_pylist() if row["as_of"] >= boundary]
    assert train.to_pylist() == [row for row in records.to_pylist() if row["as_of"] + timedelta(days=30) <= boundary]
    assert len(test) / len(records) == pytest.approx(0.2, abs=0.02)


def test_a_split_by_group_divides_no_group(orders):
    records = build_records(orders)
    train, test = rf.split(records, group="user", fraction=0.3, seed=1)
    assert not set(get_column(train, "user")) & set(get_column(test, "user"))
    assert len(train) + len(test) == len(records)
    assert len(test) / len(records) == pytest.approx(0.3, abs=0.02)
    assert test.equals(rf.split(records, group="user", fraction=0.3, seed=1)[1])
    assert not test.equals(rf.split(records, group="user", fraction=0.3, seed=2)[1])

    train, test = rf.split(records, group="user", time="as_of")
    assert not set(get_column(train, "user")) & set(get_column(test, "user"))
    assert max(get_column(train, "as_of")) + timedelta(days=30) <= min(get_column(test, "as_of"))


def test_a_table_with_no_roles_splits_by_content():
    train, test = (get_column(side, "n") for side in rf.split(pa.table({"n": range(50)})))
    assert len(test) == 10
    assert test == sorted(test) != list(range(40, 50))
    assert train == [n for n in range(50) if n not in test]


@pytest.mark.parametrize("options", [{}, {"group": "user"}])
def test_the_side_of_a_row_does_not_depend_on_order_or_types(orders, options):
    orders = pl.concat([orders, orders.head(50)]).with_columns(tags=pl.concat_list(pl.col("amount").cast(pl.String)))
    shuffled = orders.sample(fraction=1, shuffle=True, seed=1).cast({"user": pl.Float32}).select(orders.columns[::-1])
    expected, actual = (pl.DataFrame(rf.split(table, **options)[1]) for table in (orders, shuffled))
    assert sorted(actual.select(orders.columns).rows()) == sorted(expected.rows())


def test_hash_splitter_does_not_depend_on_chunks_and_divides_duplicates():
    rows = [{"n": index % 3, "items": [{"x": index % 2, "note": None}] * (index % 5)} for index in range(3000)]
    rows[-1]["items"][0] = {"x": 0, "note": "late"}
    table = pa.Table.from_pylist(rows)
    expected = HashSplitter(0.2).assign_records(hash_rows(table))
    splitter = HashSplitter(0.2)
    chunks = [pa.Table.from_pylist(rows[start : start + 100]) for start in range(0, 3000, 100)]
    assert np.array_equal(np.concatenate([splitter.assign_records(hash_rows(chunk)) for chunk in chunks]), expected)
    assert len(set(hash_rows(table))) == len({str(row) for row in rows})
    assert expected[::30].mean() == pytest.approx(0.2, abs=0.1)
    assert expected.mean() == pytest.approx(0.2, abs=0.02)
