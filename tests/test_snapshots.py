"""Snapshots: their cutoffs, population and labels."""

from datetime import date, datetime, timedelta

import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from table_helpers import (
    CUSTOMERS,
    EVENTS,
    QUICK,
    TIMESTAMP,
    draw_rows,
    get_column,
    keys,
    make_chunked_table,
    make_day,
    make_orders,
    nullable_days,
    snapshot_events,
)

from relflow import tables as rf
from relflow.errors import DataError, SchemaError
from relflow.tables.roles import drop_roles_columns


@pytest.fixture
def orders():
    return make_orders()


@QUICK
@given(
    events=draw_rows(user=keys, at=nullable_days, n=st.integers(0, 9)),
    every=st.integers(1, 3),
    horizon=st.integers(1, 3),
)
def test_snapshots_equal_a_plain_loop(events, every, horizon):
    events = [{"user": 7, "at": make_day(0), "n": 1}, *events, {"user": 8, "at": make_day(8), "n": 1}]
    expected = []
    for cutoff in range(0, 8 - horizon + 1, every):
        for user in (0, 1, 2, 7, 8):
            matches = sorted((e for e in events if e["user"] == user and e["at"]), key=lambda e: e["at"])
            window = [e["n"] for e in matches if make_day(cutoff) <= e["at"] < make_day(cutoff + horizon)]
            if matches and matches[0]["at"] < make_day(cutoff):
                labels = {"churned": not window, "total": sum(window), "top": max(window, default=None), "all": window}
                expected.append({"user": user, "as_of": make_day(cutoff), **labels})

    n = pl.col("n")
    actual = rf.snapshots(
        make_chunked_table(events, user=pa.int64(), at=TIMESTAMP, n=pa.int64()),
        entity="user",
        time="at",
        start=make_day(0),
        every=f"{every}d",
        horizon=timedelta(days=horizon),
        labels={"churned": pl.len() == 0, "total": n.sum(), "top": n.max(), "all": n.implode()},
    )
    assert get_column(actual, "as_of") == [row["as_of"] for row in expected]
    assert sorted(drop_roles_columns(actual).to_pylist(), key=lambda row: (row["as_of"], row["user"])) == expected


def test_monthly_cutoffs_and_the_end_of_the_data():
    events = pa.table({"user": ["a", "a"], "on": [date(2024, 1, 15), date(2024, 3, 31)]})
    options = {"entity": "user", "time": "on", "every": "1mo", "horizon": "1mo", "labels": {"n": pl.len()}}
    actual = drop_roles_columns(rf.snapshots(events, **options))
    assert actual.to_pylist() == [{"user": "a", "as_of": datetime(2024, 2, 1), "n": 0}]
    assert get_column(rf.snapshots(events, until="2024-04-01", **options), "n") == [0, 1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [(3, 2), (1, 2), (3, 6), (1, 6), (2, 6)]),
        ({"where": "plan = 'paid'"}, [(1, 2), (1, 6), (2, 6)]),
        ({"where": ~(pl.col("left") < pl.col("as_of")).fill_null(False)}, [(3, 2), (1, 2), (1, 6), (2, 6)]),
        ({"active_within": "2d"}, [(1, 2)]),
        ({"created_at": False, "where": pl.col("id") == 2}, [(2, 2), (2, 6)]),
        ({"where": "plan = 'other'"}, []),
    ],
)
def test_population_of_snapshots(options, expected):
    snapshots = rf.snapshots(
        EVENTS,
        entity={"id": "user"},
        time="placed",
        entities=CUSTOMERS,
        at=[make_day(6), make_day(2)],
        horizon="4d",
        until=make_day(10),
        labels={"count": "count(*)"},
        **{"created_at": "joined"} | options,
    )
    assert drop_roles_columns(snapshots).to_pylist() == [
        {"id": key, "as_of": make_day(day), "count": (key, day) == (1, 6)} for key, day in expected
    ]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"entities": CUSTOMERS, "entity": {"id": "user"}}, DataError, "may not have existed.*created_at="),
        ({"entities": EVENTS}, DataError, "Row 1 of the table of entities repeats"),
        ({"created_at": "joined"}, SchemaError, "entities="),
        ({"where": pl.col("user") + 1}, SchemaError, "true or false"),
        ({"where": "usr > 1"}, SchemaError, "Did you mean 'user'"),
        ({"at": make_day(1)}, SchemaError, "no effect"),
        ({"at": make_day(1), "every": None, "labels": {"n": pl.len()}}, SchemaError, "Remove labels="),
        ({"at": [make_day(9)], "every": None, "labels": {"n": pl.len()}}, DataError, "runs past the end"),
    ],
)
def test_snapshot_errors_name_their_cause(options, error, message):
    with pytest.raises(error, match=message):
        snapshot_events(**options)


def test_snapshots_do_not_depend_on_the_chunk_size(orders, monkeypatch):
    labels = {"largest": pl.col("amount").max(), "amounts": pl.col("amount").implode()}
    options = {"entity": "user", "time": "at", "every": "30d", "horizon": "60d", "active_within": "40d"}
    expected = rf.snapshots(orders, labels=labels, **options)
    monkeypatch.setattr("relflow.tables.time_index.CHUNK_ROWS", 50)
    assert rf.snapshots(orders, labels=labels, **options).equals(expected)
