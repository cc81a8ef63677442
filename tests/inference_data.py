"""Tables and helpers for the tests of `rf.infer`."""

import datetime as dt

import numpy as np
import polars as pl
import pyarrow as pa

import relflow as rf

ROW_COUNT = 200
START = dt.datetime(2024, 1, 1)
QUICK_FIT = {"max_epochs": 1, "verbose": False}
TARGET_MASK = rf.Number(mask=True).mask
FOLDED = {"strip": True, "cased": False}


def make_table(**columns):
    """Return a table with the input `x`, the independent Boolean `y`, and `columns`."""
    rng = np.random.default_rng(0)
    return pa.table({"x": rng.normal(size=ROW_COUNT), "y": rng.random(ROW_COUNT) < 0.5} | columns)


def make_records(**columns):
    """Return `make_table` as dicts, with values that Arrow need not be able to hold."""
    rows = enumerate(make_table().to_pylist())
    return [record | {name: values[row] for name, values in columns.items()} for row, record in rows]


def sample_values(values):
    return [values[index] for index in np.random.default_rng(1).integers(len(values), size=ROW_COUNT)]


def sample_dates(pattern):
    return sample_values([(START + dt.timedelta(days=day)).strftime(pattern) for day in range(90)])


def describe_field(field):
    """Return a field's type and the options that were set, apart from a branch's children."""
    return field.type, {name: getattr(field, name) for name in field.model_fields_set - {"fields", "name"}}


def get_child(branch, name):
    return next(child for child in branch.fields if child.name == name)


def make_orders():
    rng = np.random.default_rng(0)
    times = [START + dt.timedelta(days=int(day), hours=5) for day in rng.integers(200, size=300)]
    return pl.DataFrame({"customer": rng.integers(30, size=300), "at": times, "total": rng.random(300)})


def make_snapshots():
    labels = {"churned": pl.len() == 0, "spend": pl.col("total").sum()}
    return rf.snapshots(make_orders(), entity="customer", time="at", every="30d", horizon="30d", labels=labels)
