"""Measure the wall time and peak memory of `rf.Pipeline` on a synthetic shop, at a tenth of a size and at that size.

    python benchmarks/pipeline_scale.py [--events 20000000] [--label-rows 500000]
    python benchmarks/pipeline_scale.py --ranking [--items 100000]

The database has customers, products and orders (the events). Each customer has a label row at each of five cutoffs,
so there are 100,000 customers by default; the last cutoff validates. The label is churn in the next 30 days. With
--ranking it is the products ordered in that window (rows with none are dropped), and the top 10 are predicted.

`fit` and `predict` each run in a subprocess, and their times include reading the Parquet files. `predict` scores every
customer. The latency is the median of `predict(database, ids=[one id])` in that process afterwards. Linux only.
"""

import statistics
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
from common import (
    create_parser,
    measure_seconds,
    print_table_header,
    print_table_row,
    read_memory_gigabytes,
    run_in_subprocess,
)

import relflow as rf

END_TIME = datetime(2026, 1, 1)
HISTORY_DAYS, HORIZON_DAYS, CUTOFF_COUNT = 730, 30, 5
CATEGORY_COUNT = 50
LATENCY_SAMPLE_COUNT = 31


def generate_orders(
    event_count: int, customer_count: int, prices: np.ndarray, rng: np.random.Generator
) -> pl.DataFrame:
    """Return orders sorted by time. Customers differ in order rate, last active day and preferred products."""
    order_rates = rng.lognormal(0, 1, customer_count)
    active_days = np.minimum(rng.uniform(0.5, 3, customer_count), 1) * HISTORY_DAYS
    customer_ids = rng.choice(customer_count, event_count, p=order_rates / order_rates.sum())
    # Log-uniform ranks approximate a Zipf distribution. Half of the orders offset the rank by the customer's favorite.
    ranks = (len(prices) ** rng.random(event_count)).astype(np.int64) - 1
    favorites = rng.integers(len(prices), size=customer_count)
    product_ids = (ranks + favorites[customer_ids] * (rng.random(event_count) < 0.5)) % len(prices)
    offsets = (rng.random(event_count) * active_days[customer_ids] * 86_400e6).astype("timedelta64[us]")
    quantities = rng.geometric(0.5, event_count)
    columns = {
        "customer_id": customer_ids,
        "product_id": product_ids,
        "ordered_at": np.datetime64(END_TIME - timedelta(HISTORY_DAYS), "us") + offsets,
        "quantity": quantities,
        "amount": quantities * prices[product_ids],
    }
    return pl.DataFrame(columns).sort("ordered_at").with_row_index("order_id")


def build_labels(customers: pl.DataFrame, orders: pl.DataFrame, cutoff: datetime, is_ranking: bool) -> pl.DataFrame:
    window = orders.filter(pl.col("ordered_at").is_between(cutoff, cutoff + timedelta(HORIZON_DAYS), closed="left"))
    purchases = window.group_by("customer_id").agg(label=pl.col("product_id").unique().sort())
    rows = customers.select("customer_id", as_of=cutoff).join(purchases, "customer_id", "left", maintain_order="left")
    return rows.drop_nulls("label") if is_ranking else rows.with_columns(pl.col("label").is_null())


def write_database(directory: str, event_count: int, customer_count: int, item_count: int, is_ranking: bool) -> dict:
    rng = np.random.default_rng(0)
    prices = rng.lognormal(2, 1, item_count)
    categories = rng.integers(CATEGORY_COUNT, size=item_count).astype(str)
    regions = rng.choice(["north", "east", "south", "west"], customer_count)
    customers = pl.DataFrame({"customer_id": np.arange(customer_count), "region": regions})
    orders = generate_orders(event_count, customer_count, prices, rng)
    cutoffs = [END_TIME - timedelta(HORIZON_DAYS * index) for index in range(CUTOFF_COUNT, 0, -1)]
    labels = [build_labels(customers, orders, cutoff, is_ranking) for cutoff in cutoffs]
    frames = {
        "customers": customers,
        "products": pl.DataFrame({"product_id": np.arange(item_count), "category": categories, "price": prices}),
        "orders": orders,
        "train": pl.concat(labels[:-1]),
        "validate": labels[-1],
    }
    for name, frame in frames.items():
        frame.write_parquet(Path(directory, f"{name}.parquet"))
    return {"label_rows": sum(map(len, labels))}


def read_table(directory: str, name: str) -> pl.DataFrame:
    return pl.read_parquet(Path(directory, f"{name}.parquet"))


def read_database(directory: str) -> rf.Database:
    foreign_keys = {"customer_id": "customers", "product_id": "products"}
    tables = {
        "customers": rf.Table(read_table(directory, "customers"), primary_key="customer_id", time=False),
        "products": rf.Table(read_table(directory, "products"), primary_key="product_id", time=False),
        "orders": rf.Table(read_table(directory, "orders"), "order_id", time="ordered_at", foreign_keys=foreign_keys),
    }
    return rf.Database(tables)


def measure_fit(directory: str, is_ranking: bool) -> dict[str, float]:
    options = {"items": "products", "events": "orders", "top_k": 10} if is_ranking else {"metric": "auc"}
    pipeline = rf.Pipeline(rf.Task({"customer_id": "customers"}, "label", f"{HORIZON_DAYS}d", **options))
    start = time.perf_counter()
    labels, validate = read_table(directory, "train"), read_table(directory, "validate")
    pipeline.fit(read_database(directory), labels, validate, verbose=False)
    result = {"seconds": time.perf_counter() - start, "gigabytes": read_memory_gigabytes()}
    pipeline.save(Path(directory, "pipeline.rf"))
    return result


def measure_predict(directory: str, customer_count: int) -> dict[str, float]:
    pipeline = rf.Pipeline.load(Path(directory, "pipeline.rf"))
    start = time.perf_counter()
    database = read_database(directory)
    row_count = len(pipeline.predict(database, ids=list(range(customer_count))))
    result = {"seconds": time.perf_counter() - start, "gigabytes": read_memory_gigabytes()}
    if row_count != customer_count:
        raise RuntimeError(f"predict returned {row_count} rows for {customer_count} ids.")
    ids = np.random.default_rng(0).integers(customer_count, size=LATENCY_SAMPLE_COUNT).tolist()
    latencies = [measure_seconds(pipeline.predict, database, ids=[customer_id]) for customer_id in ids]
    return result | {"latency": statistics.median(latencies)}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--events", type=int, default=20_000_000)
    parser.add_argument("--label-rows", type=int, default=500_000)
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument("--ranking", action="store_true")
    arguments = parser.parse_args()
    size_titles = ("Events", "Entities", "Items", "Label rows")
    print_table_header(*size_titles, "fit, s", "fit, GB", "predict, s", "predict, GB", "One id, ms")
    for divisor in (10, 1):
        sizes = [size // divisor for size in (arguments.events, arguments.label_rows // CUTOFF_COUNT, arguments.items)]
        with tempfile.TemporaryDirectory() as directory:
            label_rows = run_in_subprocess(write_database, directory, *sizes, arguments.ranking)["label_rows"]
            fit = run_in_subprocess(measure_fit, directory, arguments.ranking)
            predict = run_in_subprocess(measure_predict, directory, sizes[1])
        print_table_row(
            *(f"{size:,}" for size in (*sizes, label_rows)),
            *(f"{result[name]:.2f}" for result in (fit, predict) for name in ("seconds", "gigabytes")),
            f"{1000 * predict['latency']:.1f}",
        )


if __name__ == "__main__":
    main()
