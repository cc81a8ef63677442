"""Random databases with cycles, self-references, ties, nulls, dangling keys and values that arrive late."""

import datetime as dt

import numpy as np
import polars as pl

import relflow as rf

START = dt.datetime(2024, 1, 1, 1)  # Not midnight, which would mark a column as holding dates.
DAYS = 60
# Each table's row count, and whether it has a primary key and a time column.
TABLES = {
    "users": (20, True, True),
    "items": (8, True, False),
    "orders": (160, True, True),
    "lines": (240, False, False),
    "events": (200, False, True),
}
REQUIRED_LINKS = [("orders", "users"), ("lines", "orders"), ("lines", "items"), ("events", "users")]
OPTIONAL_LINKS = [
    ("users", "users"),
    ("users", "orders"),
    ("orders", "orders"),
    ("events", "orders"),
    ("items", "items"),
]


def make_times(rng, count, first_day, last_day):
    """Return times on a grid of six hours, so that many are equal and some equal a cutoff."""
    return pl.Series(
        [START + dt.timedelta(hours=6 * int(step)) for step in rng.integers(4 * first_day, 4 * last_day, count)],
        dtype=pl.Datetime("us"),
    )


def add_nulls(rng, values, share=0.1):
    return pl.Series(values).set(pl.Series(rng.random(len(values)) < share), None)


def make_rows(rng, name, links, count, first_id=0, first_day=0, last_day=DAYS):
    _, has_key, has_time = TABLES[name]
    columns = {"id": pl.Series(np.arange(first_id, first_id + count))} if has_key else {}
    if has_time:
        columns["at"] = make_times(rng, count, first_day, last_day)
    for parent in (parent for child, parent in links if child == name):
        columns[f"{parent}_id"] = add_nulls(rng, rng.integers(TABLES[parent][0] + 2, size=count), 0.03)
    columns["amount"] = add_nulls(rng, rng.normal(10, 5, count).round(1))
    columns["kind"] = add_nulls(rng, rng.choice(["a", "b", "c"], count))
    if name in ("orders", "events"):
        columns["closed_at"] = add_nulls(rng, columns["at"] + (make_times(rng, count, 0, 9) - START), 0.3)
        columns["refund"] = pl.Series(rng.integers(5, size=count))
    return pl.DataFrame(columns)


def generate_tables(seed):
    """Return the tables by name, and their links as (child, parent)."""
    rng = np.random.default_rng(seed)
    links = REQUIRED_LINKS + [link for link in OPTIONAL_LINKS if rng.random() < 0.6]
    tables = {name: make_rows(rng, name, links, count) for name, (count, _, _) in TABLES.items()}
    # Most users exist early, and a few only after the usual cutoffs.
    tables["users"] = tables["users"].with_columns(
        at=pl.concat([make_times(rng, 16, 0, 5), make_times(rng, 4, 20, DAYS)])
    )
    return tables, links


def declare_database(tables, links):
    return rf.Database(
        {
            name: rf.Table(
                tables[name],
                primary_key="id" if has_key else None,
                time="at" if has_time else False if name == "items" else None,
                foreign_keys={f"{parent}_id": parent for child, parent in links if child == name},
                known_at={"refund": "closed_at"} if "refund" in tables[name].columns else {},
            )
            for name, (_, has_key, has_time) in TABLES.items()
        }
    )


def change_future(tables, links, cutoff, seed):
    """Delete, change and add rows and late values at or after `cutoff`, and shuffle every table."""
    rng, changed = np.random.default_rng(seed), {}
    first_day = (cutoff - START).days
    for name, frame in tables.items():
        if name == "lines":
            is_future = (
                frame["orders_id"]
                .is_in(tables["orders"].filter(pl.col("at") >= cutoff)["id"].implode())
                .fill_null(False)
            )
            other = make_rows(rng, name, links, is_future.sum()).with_columns(frame.filter(is_future)["orders_id"])
            frame = pl.concat([frame.filter(~is_future), other, other.head(5)])
        elif TABLES[name][2]:
            future = frame.filter(pl.col("at") >= cutoff)
            other = make_rows(rng, name, links, len(future), first_day=first_day).with_columns(
                amount=pl.col("amount") * 1e17
            )
            other = other.with_columns(future["id"]) if TABLES[name][1] else other
            added = make_rows(rng, name, links, 9, first_id=len(frame), first_day=first_day)
            frame = pl.concat([frame.filter(pl.col("at") < cutoff), other.filter(rng.random(len(other)) < 0.6), added])
        if "refund" in frame.columns:
            is_open = (pl.col("closed_at") >= cutoff).fill_null(True)
            closing = add_nulls(rng, make_times(rng, len(frame), DAYS, DAYS + 9), 0.5)
            frame = frame.with_columns(
                refund=pl.when(is_open).then(pl.Series(rng.integers(99, size=len(frame)))).otherwise("refund"),
                closed_at=pl.when(is_open).then(closing).otherwise("closed_at"),
            )
        changed[name] = frame[rng.permutation(len(frame))]
    return changed
