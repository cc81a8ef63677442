"""A small shop database and its tasks, which the pipeline's tests share."""

import datetime as dt

import numpy as np
import polars as pl

import relflow as rf

START = dt.datetime(2024, 1, 1)
DAYS = 240
CHURN = rf.Task(entity="customers", target="churned", events="orders", label=pl.len() == 0, horizon="30d")


def to_timestamps(days):
    return pl.Series(np.datetime64(START, "us") + (np.asarray(days) * 86_400).astype("timedelta64[s]"))


def make_shop(customer_count=120, seed=0):
    """Return the tables of a shop whose customers order at their own rates, and prefer one of four product groups."""
    rng, product_count = np.random.default_rng(seed), 24
    signup_days, rates = rng.uniform(0, DAYS / 3, customer_count), rng.choice([0.004, 0.12], customer_count)
    buyers = np.arange(customer_count).repeat(rng.poisson(rates * (DAYS - signup_days)))
    orders = np.arange(len(buyers)).repeat(rng.integers(1, 4, len(buyers)))
    products = buyers[orders] % 4 + 4 * rng.integers(product_count // 4, size=len(orders))
    return {
        "customers": pl.DataFrame(
            {
                "customer_id": np.arange(customer_count),
                "signed_up_at": to_timestamps(signup_days),
                "plan": rng.choice(["free", "pro"], customer_count),
            }
        ),
        "orders": pl.DataFrame(
            {
                "order_id": np.arange(len(buyers)),
                "customer_id": buyers,
                "placed_at": to_timestamps(rng.uniform(signup_days[buyers], DAYS)),
                "amount": (rng.gamma(8, 2, len(buyers)) * (1 + buyers % 4)).round(2),
                "channel": rng.choice(["web", "store"], len(buyers)),
            }
        ),
        "order_lines": pl.DataFrame(
            {"order_id": orders, "product_id": products, "quantity": rng.integers(1, 4, len(orders))}
        ),
        "products": pl.DataFrame(
            {
                "product_id": np.arange(product_count),
                "group": [f"group {index % 4}" for index in range(product_count)],
                "price": rng.uniform(1, 20, product_count).round(2),
            }
        ),
    }


def declare_shop(tables):
    return rf.Database(
        {
            "customers": rf.Table(tables["customers"], "customer_id", "signed_up_at"),
            "orders": rf.Table(tables["orders"], "order_id", "placed_at", {"customer_id": "customers"}),
            "order_lines": rf.Table(
                tables["order_lines"], None, None, {"order_id": "orders", "product_id": "products"}
            ),
            "products": rf.Table(tables["products"], "product_id", False),
        }
    )
