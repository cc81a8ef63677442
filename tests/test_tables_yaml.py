"""Records described in a YAML file."""

import pyarrow.parquet as pq
import pytest
from table_helpers import (
    CUSTOMERS,
    EVENTS,
    build_records,
    get_column,
    get_item_values,
    make_day,
    make_orders,
)

from relflow import tables as rf
from relflow.errors import DataError, SchemaError
from relflow.tables.roles import ColumnRoles


@pytest.fixture
def orders():
    return make_orders()


SPEC = """
tables:
  orders: data/orders.parquet
snapshots:
  table: orders
  entity: user
  time: at
  every: 10d
  horizon: 30d
  labels:
    churned: count(*) = 0
    spend: coalesce(sum(amount), 0)
related:
  orders: {on: user, time: at}
"""


@pytest.fixture
def spec(orders, tmp_path):
    (tmp_path / "data").mkdir()
    orders.write_parquet(tmp_path / "data" / "orders.parquet")
    (tmp_path / "spec.yaml").write_text(SPEC)
    return tmp_path / "spec.yaml"


def test_yaml_builds_what_python_builds(orders, spec):
    records = rf.from_yaml(spec)
    assert records.to_pylist() == build_records(orders).to_pylist()
    assert ColumnRoles.read(records) == ColumnRoles.read(build_records(orders))
    assert rf.list_yaml_inputs(spec) == [spec.resolve(), (spec.parent / "data" / "orders.parquet").resolve()]


def test_yaml_joins_csv_files(tmp_path):
    (tmp_path / "users.csv").write_text("user,seen\n1,2024-01-05\n2,2024-01-05\n")
    (tmp_path / "visits.csv").write_text("who,at,page\n1,2024-01-04 10:00:00,home\n1,2024-01-06 10:00:00,cart\n")
    (tmp_path / "spec.yaml").write_text(
        "tables: {users: users.csv, visits: visits.csv}\nroot: users\ncutoff: seen\n"
        "related: {past: {table: visits, on: {user: who}, time: at, last: 3}}"
    )
    assert get_item_values(rf.from_yaml(tmp_path / "spec.yaml"), "past", "page") == [["home"], []]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("time: at}", "tme: at}", r"spec.yaml: related.orders.tme: Unknown option. Did you mean 'time'"),
        ("time: at}", "time: at, within: soon}", r"spec.yaml: related.orders: within='soon'"),
        ("time: at}", "time: att}", r"spec.yaml: orders has no column 'att'"),
        ("time: at}", "time: at", r"(?s)spec.yaml is not valid YAML.*line 14"),
        ("count(*) = 0", "count(*) =", r"spec.yaml: snapshots.labels.churned: "),
        ("table: orders", "table: order", r"spec.yaml: snapshots: 'order' is not listed.*'orders'"),
        ("data/", "", r"orders.parquet, which does not exist"),
        ("related:", "root: orders\nrelated:", "exactly one of root and snapshots"),
        (SPEC, "", "top level"),
    ],
)
def test_yaml_errors_give_their_location(spec, old, new, message):
    spec.write_text(SPEC.replace(old, new))
    with pytest.raises((SchemaError, DataError), match=message):
        rf.from_yaml(spec)


def test_yaml_has_the_options_of_python(tmp_path):
    pq.write_table(CUSTOMERS, tmp_path / "customers.parquet")
    pq.write_table(EVENTS, tmp_path / "events.parquet")
    (tmp_path / "spec.yaml").write_text(
        "tables: {customers: customers.parquet, events: events.parquet}\n"
        "snapshots: {table: events, entity: {id: user}, time: placed, at: [2024-01-03], entities: customers,\n"
        "  created_at: joined, where: plan = 'free'}\n"
        "related: {customers: {on: id, one: true, time: false, future: [left]}, events: {on: [], time: placed}}"
    )
    records = rf.from_yaml(tmp_path / "spec.yaml")
    assert get_column(records, "customers_left") == [make_day(5)]
    assert get_item_values(records, "events", "amount") == [[1]]


def test_yaml_gives_the_encoding_of_a_file(tmp_path):
    (tmp_path / "shops.csv").write_text("city,size\nKöln,1\n", encoding="cp1252")
    (tmp_path / "spec.yaml").write_text("tables: {shops: {path: shops.csv, encoding: cp1252}}\nroot: shops")
    assert rf.from_yaml(tmp_path / "spec.yaml").to_pylist() == [{"city": "Köln", "size": 1}]
