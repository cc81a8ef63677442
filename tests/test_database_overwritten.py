"""Columns that are overwritten in place are detected, and point-in-time columns are kept."""

import datetime as dt

import numpy as np
import polars as pl
import pytest

from relflow.pipeline.databases.database import Database, Table
from relflow.pipeline.databases.overwritten import find_overwritten_columns

START, END = dt.datetime(2023, 1, 1), dt.datetime(2024, 1, 1)
CUSTOMER_COUNT = 400


def to_times(days):
    return pl.Series(np.datetime64(START, "us") + (np.asarray(days) * 86_400e6).astype("timedelta64[us]"))


def generate_shop(seed):
    """Customers whose `rate` and `budget` cause their orders, and orders with a total over simultaneous lines."""
    rng = np.random.default_rng(seed)
    signups = rng.uniform(0, 200, CUSTOMER_COUNT)
    exits = np.minimum(signups + rng.exponential(400, CUSTOMER_COUNT), 365)
    rates, budgets = rng.lognormal(2, 1, CUSTOMER_COUNT), rng.lognormal(3, 1, CUSTOMER_COUNT)
    countries = rng.choice(["de", "fr", "us"], CUSTOMER_COUNT)
    customers = pl.DataFrame(
        {
            "id": range(CUSTOMER_COUNT),
            "signup": to_times(signups),
            "rate": rates,
            "budget": budgets,
            "country": countries,
        }
    )
    buyers = np.repeat(np.arange(CUSTOMER_COUNT), rng.poisson(rates))
    orders = pl.DataFrame(
        {
            "id": range(len(buyers)),
            "customer_id": buyers,
            "placed_at": to_times(rng.uniform(signups[buyers], exits[buyers])),
            "country": countries[buyers],
            "channel": rng.choice(["web", "app", "store"], len(buyers), p=[0.6, 0.35, 0.05]),
        }
    )
    order_ids = np.repeat(np.arange(len(orders)), rng.integers(1, 4, len(orders)))
    prices = (budgets[buyers[order_ids]] * rng.uniform(0.5, 1.5, len(order_ids))).round(2)
    lines = pl.DataFrame({"order_id": order_ids, "price": prices, "quantity": rng.integers(1, 5, len(order_ids))})
    totals = lines.group_by(id="order_id").agg(total=(pl.col("price") * pl.col("quantity")).sum(), line_count=pl.len())
    return customers, orders.join(totals, on="id", maintain_order="left"), lines


def build_shop(customers, orders, lines, time="signup", **options):
    return Database(
        {
            "customers": Table(customers, "id", time, **options),
            "orders": Table(orders, "id", "placed_at", {"customer_id": "customers"}),
            "lines": Table(lines, foreign_keys={"order_id": "orders"}),
        }
    )


DAYS_IDLE = (END - pl.col("placed_at").max()).dt.total_days()
SUMMARIES = {
    "count": pl.len(),
    "sum": pl.col("total").sum().round(),
    "mean": pl.col("total").mean().round(2),
    "maximum": pl.col("total").max(),
    "difference": (pl.col("channel") == "web").sum().cast(pl.Int64) - (pl.col("channel") == "app").sum(),
    "window": (pl.col("placed_at") > END - dt.timedelta(days=90)).sum(),
    "logarithm": pl.col("total").sum().log(),
    "threshold": pl.len() >= 12,
    "share": (pl.col("channel") == "web").mean().round(3),
    "existence": (pl.col("channel") == "store").any(),
    "newest_time": pl.col("placed_at").max(),
    "newest_value": pl.col("channel").sort_by("placed_at").last(),
    "largest_child": pl.col("id").sort_by("total").last(),
    "recency": DAYS_IDLE,
    "recency_flag": DAYS_IDLE > 90,
}


@pytest.mark.parametrize("time", ["signup", False])
def test_summaries_of_later_rows_are_detected(time):
    customers, orders, lines = generate_shop(seed=0)
    summaries = orders.group_by("customer_id").agg(**SUMMARIES)
    # An inner join, since nulls for customers without orders would reveal every summary by themselves.
    customers = customers.join(summaries, left_on="id", right_on="customer_id")
    found = find_overwritten_columns(build_shop(customers, orders, lines, time))
    assert set(found) == {("customers", name) for name in SUMMARIES}
    assert found["customers", "count"] == "tracks the number of rows of orders"


@pytest.mark.parametrize("seed", range(3))
def test_point_in_time_columns_are_kept(seed):
    assert find_overwritten_columns(build_shop(*generate_shop(seed))) == {}


def test_total_of_grandchildren_is_detected():
    customers, orders, lines = generate_shop(seed=0)
    spend = orders.group_by(id="customer_id").agg(spend=pl.sum("total"))
    database = build_shop(customers.join(spend, on="id"), orders.drop("total"), lines)
    assert find_overwritten_columns(database) == {
        ("customers", "spend"): "tracks the sum of price * quantity in lines (through orders)"
    }


def test_declared_columns_are_exempt():
    customers, orders, lines = generate_shop(seed=0)
    summaries = orders.group_by(id="customer_id").agg(count=pl.len(), seen=pl.max("placed_at"), due=pl.max("placed_at"))
    customers = customers.join(summaries, on="id", how="left")
    assert not find_overwritten_columns(
        build_shop(customers, orders, lines, known_at={"count": "seen"}, future=["due"])
    )


def test_changing_columns_of_an_event_table_are_detected():
    customers, orders, lines = generate_shop(seed=0)
    is_refunded, later = pl.col("id") % 7 == 0, pl.col("placed_at").dt.offset_by("3d")
    orders = orders.with_columns(
        updated_at=later,
        refunded_at=pl.when(is_refunded).then(later),
        refund=pl.when(is_refunded).then("total"),
        status=pl.when(later > END - dt.timedelta(days=10)).then(pl.lit("pending")).otherwise(pl.lit("done")),
    )
    found = find_overwritten_columns(build_shop(customers, orders, lines))
    assert set(found) == {("orders", "updated_at"), ("orders", "refund"), ("orders", "status")}


def test_agreed_terms_that_later_rows_fulfil_are_kept():
    rng = np.random.default_rng(0)
    starts, terms, fees = rng.uniform(0, 360, 300), rng.integers(2, 6, 300), rng.integers(10, 90, 300)
    loans = pl.DataFrame({"id": range(300), "start": to_times(starts), "term": terms, "fee": fees, "sum": terms * fees})
    loan_ids = np.repeat(np.arange(300), terms)
    days = starts[loan_ids] + 7 * np.concatenate([np.arange(1, term + 1) for term in terms])
    payments = pl.DataFrame({"loan_id": loan_ids, "paid_at": to_times(days), "amount": fees[loan_ids]})
    payments = Table(payments.filter(days < 365), time="paid_at", foreign_keys={"loan_id": "loans"})
    assert find_overwritten_columns(Database({"loans": Table(loans, "id", "start"), "payments": payments})) == {}


def test_label_that_causes_inactivity_is_kept():
    customers, orders, lines = generate_shop(seed=0)
    customers = customers.with_columns(
        signup=pl.lit(START), plan=pl.Series(["trial", "paid", "guest"]).gather(np.arange(CUSTOMER_COUNT) % 3)
    )
    is_early = pl.col("placed_at") < START + dt.timedelta(days=150)
    plan_index = pl.col("customer_id") % 3
    paid_orders = pl.when(plan_index == 1).then(pl.lit(END) - pl.duration(hours="id")).otherwise("placed_at")
    orders = orders.filter((plan_index == 1) | ((plan_index == 0) & is_early)).with_columns(placed_at=paid_orders)
    assert find_overwritten_columns(build_shop(customers, orders, lines)) == {}
