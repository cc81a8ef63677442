"""Small tables and Hypothesis strategies for the tests of `relflow.tables`."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pyarrow as pa
from hypothesis import settings
from hypothesis import strategies as st

from relflow import tables as rf

TIMESTAMP = pa.timestamp("us")


SECOND = timedelta(seconds=1)


QUICK = settings(derandomize=True, deadline=None, max_examples=100, database=None)


def make_day(n):
    """An hour after midnight, since a row at midnight is taken to be dated by its day alone."""
    return datetime(2024, 1, 1, 1) + timedelta(days=n)


def get_column(table, name):
    return table[name].to_pylist()


def get_item_values(table, branch, field):
    return [[item[field] for item in items] for items in get_column(table, branch)]


def draw_rows(**fields):
    return st.lists(st.fixed_dictionaries(fields), max_size=14)


def make_chunked_table(records, **types):
    """A table of two chunks, one of them a slice."""
    table = pa.Table.from_pylist(records, pa.schema(types))
    return pa.concat_tables([table[:2], table[2:]])


keys = st.sampled_from([0, 1, 2, None])


days = st.integers(0, 8).map(make_day)


nullable_days = st.sampled_from([*map(make_day, range(9)), None])


limits = st.none() | st.integers(1, 4)


def make_orders():
    rng = np.random.default_rng(0)
    times = [make_day(int(n)) for n in rng.integers(0, 360, 400)]
    return pl.DataFrame({"user": rng.integers(0, 30, 400), "at": times, "amount": rng.integers(1, 99, 400)})


def build_records(orders):
    labels = {"churned": pl.len() == 0, "spend": pl.col("amount").sum()}
    snapshots = rf.snapshots(orders, entity="user", time="at", every="10d", horizon="30d", labels=labels)
    return rf.nest(snapshots, orders=rf.Related(orders, on="user", time="at"))


ROOT = pa.table({"user": [1, 2], "as_of": [make_day(1), make_day(2)]})


EVENTS = pa.table({"user": [1, 1], "placed": [make_day(0), make_day(9)], "amount": [1, 2]})


def nest_events(root=ROOT, events=EVENTS, cutoff="as_of", **options):
    return rf.nest(root, cutoff=cutoff, events=rf.Related(events, **{"on": "user", "time": "placed"} | options))


def snapshot_events(**options):
    return rf.snapshots(EVENTS, **{"entity": "user", "time": "placed", "every": "1d", "horizon": "1d"} | options)


CUSTOMERS = pa.table(
    {
        "id": [3, 1, 2, None],
        "joined": [make_day(0), make_day(0), make_day(4), make_day(0)],
        "left": [make_day(5), None, None, None],
        "plan": ["free", "paid", "paid", "paid"],
    }
)
