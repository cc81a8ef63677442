"""Records, a fitted model and comparisons that the tests share."""

import copy
import datetime as dt
import os
import random
import signal

import numpy as np
import pyarrow as pa
import pytest
import torch

import relflow as rf

# The hub client raises OverflowError for a timeout above about two million seconds, which some environments set.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"
torch.set_num_threads(1)
# A background job inherits SIGINT as ignored, and the Ctrl-C tests need it to raise KeyboardInterrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

START = dt.datetime(2024, 1, 1)


def make_customers(count, seed=0):
    """Customers who churn when their orders are small, with orders that come back when they are large."""
    rng = random.Random(seed)

    def make_order(as_of, scale):
        amount = round(rng.uniform(0, scale), 2)
        return {
            "placed": as_of - dt.timedelta(hours=rng.randrange(1, 2000)),
            "amount": amount,
            "shop": rng.choice("abcd"),
            "lines": [{"sku": rng.randrange(6), "quantity": rng.randrange(1, 4)} for _ in range(rng.randrange(3))],
            "returned": amount > 30,
        }

    def make_customer(index):
        as_of, churned = START + dt.timedelta(days=index), rng.random() < 0.5
        return {
            "id": index,
            "as_of": as_of,
            "age": rng.randrange(18, 80),
            "income": None if index % 4 == 1 else round(rng.uniform(10, 90), 1),
            "shop": rng.choice("abcd"),
            "orders": [make_order(as_of, 20 if churned else 100) for _ in range(rng.randrange(1, 5))],
            "churned": churned,
        }

    return [make_customer(index) for index in range(count)]


def make_model(**keywords):
    return rf.Model.xs(**({"d_model": 16} | keywords))


def make_customer_model(**keywords):
    fields = {
        "as_of": rf.Time(cutoff=True),
        "age": rf.Number,
        "income": rf.Number,
        "shop": rf.Category,
        "orders": rf.Branch(
            length=3,
            overflow="tail",
            placed=rf.Time,
            amount=rf.Number,
            shop=rf.Category,
            lines=rf.Branch(sku=rf.Category, quantity=rf.Number),
            returned=rf.Boolean(mask=True),
        ),
        "churned": rf.Boolean(mask=True),
    }
    return make_model(**(fields | keywords))


def fit_model(model, data, **options):
    """A short fit. The fewer its epochs, the higher its learning rate, since the first 30 steps are warm-up."""
    defaults = {"max_epochs": 4, "rollback": False, "verbose": False}
    if "optimizer" not in options:
        defaults["learning_rate"] = min(0.2, max(0.03, 0.8 / (options.get("max_epochs") or 4)))
    return model.fit(data, **(defaults | options))


def make_sum_records(count, start=0):
    """Records whose target is the sign of their items' sum."""
    rng = np.random.default_rng(start)
    values = rng.normal(size=(count, 3))
    items = pa.StructArray.from_arrays([pa.array(values.ravel())], ["x"])
    lists = pa.ListArray.from_arrays(np.arange(count + 1) * 3, items)
    return pa.table({"id": np.arange(start, start + count), "items": lists, "y": values.sum(1) > 0})


def fit_sum_model(data, **options):
    model = rf.Model.xs(id=rf.Category, items=rf.Branch(x=rf.Number), y=rf.Boolean(mask=True))
    return model.fit(data, **{"max_epochs": 1, "batch_size": 32, "verbose": False} | options)


def is_close(first, second, tolerance=2e-4):
    """Whether two results are equal, but for rounding."""
    if isinstance(first, pa.Table):
        return is_close(first.to_pylist(), second.to_pylist(), tolerance)
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(is_close(first[key], second[key], tolerance) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(is_close(a, b, tolerance) for a, b in zip(first, second, strict=True))
    if isinstance(first, float) and isinstance(second, float):
        return first == pytest.approx(second, rel=tolerance, abs=tolerance, nan_ok=True)
    if isinstance(first, dt.datetime) and isinstance(second, dt.datetime):
        return abs(first - second) <= dt.timedelta(days=1000 * tolerance)
    return first == second


def drop_keys(value, *names):
    """Records with some keys left out, at every depth."""
    if isinstance(value, dict):
        return {key: drop_keys(member, *names) for key, member in value.items() if key not in names}
    return [drop_keys(member, *names) for member in value] if isinstance(value, list) else value


@pytest.fixture
def records():
    return make_customers(12, seed=1)


@pytest.fixture(scope="session")
def fitted():
    """Shared by all tests, so never to be edited. `model` is a copy."""
    return fit_model(make_customer_model(), make_customers(240), max_epochs=8, learning_rate=0.01)


@pytest.fixture
def model(fitted):
    return copy.deepcopy(fitted)
