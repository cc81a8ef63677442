"""Who will not order in the next 30 days? From two raw tables to today's scores, with no features to write."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl

import relflow as rf

# Generated data: each customer orders at a pace of their own until they leave, and returns goods before they do.
rng = np.random.default_rng(0)
customers = pl.DataFrame({"customer_id": range(400), "plan": rng.choice(["basic", "plus"], 400)})
rows = []
for customer in customers["customer_id"]:
    last_day, days = rng.uniform(60, 700), rng.exponential(rng.uniform(5, 20), 100).cumsum()
    for day in days[days < min(last_day, 365)]:
        returned = rng.random() < (0.6 if last_day - day < 40 else 0.05)
        rows.append((customer, datetime(2024, 1, 1) + timedelta(days=day), rng.lognormal(3, 0.5), bool(returned)))
orders = pl.DataFrame(rows, schema=["customer_id", "placed_at", "total", "returned"], orient="row")

database = rf.Database(
    {
        "customers": rf.Table(customers, primary_key="customer_id"),
        # Whether an order was returned is known only a week after it was placed.
        "orders": rf.Table(
            orders, time="placed_at", foreign_keys={"customer_id": "customers"}, known_at={"returned": "7d"}
        ),
    }
)
task = rf.Task("customers", "churned", "30d", events="orders", label=pl.len() == 0, active_within="30d")
pipeline = rf.Pipeline(task).fit(database)

print("Recent customers who are most likely to leave:")
print(pl.DataFrame(pipeline.predict(database)).sort("churned_probability", descending=True).head(5))
