"""`Database.infer` on generated databases that follow common naming conventions."""

import datetime as dt

import numpy as np
import polars as pl
import pytest

from relflow.pipeline.databases.database import Database

START = np.datetime64("2020-01-01", "s")
DAY = 86_400

# Each table is (row count, columns). A column is `name:generator`, which also states what must be inferred:
#   pk, pk=text, pk=sparse   the primary key          >table, >table=unique, >table=few   a foreign key
#   time, time=unix|text|compact   the time column    future   a scheduled time
#   1-9   integers in a range                         Other generators are defined in `generate_column`.
SCHEMAS = {
    "camel_case": {
        "Categories": (8, "CategoryID:pk CategoryName:name"),
        "Customers": (90, "CustomerID:pk=text CompanyName:name City:label"),
        "Employees": (9, "EmployeeID:pk LastName:name BirthDate:birth HireDate:time ReportsTo:>Employees=few"),
        "Shippers": (3, "ShipperID:pk CompanyName:name"),
        "Products": (77, "ProductID:pk CategoryID:>Categories UnitsInStock:0-70 UnitsOnOrder:0-77 ReorderLevel:0-8"),
        "Orders": (
            800,
            "OrderID:pk CustomerID:>Customers EmployeeID:>Employees ShippedDate:outcome OrderDate:time "
            "RequiredDate:future ShipVia:>Shippers",
        ),
        "Order Details": (2000, "OrderID:>Orders ProductID:>Products Quantity:1-77 Discount:0-1"),
    },
    "roles": {
        "Employee": (8, "EmployeeId:pk ReportsTo:>Employee=few BirthDate:birth"),
        "Customer": (59, "CustomerId:pk Email:name SupportRepId:>Employee"),
        "MediaType": (5, "MediaTypeId:pk Name:name"),
        "Track": (300, "TrackId:pk Name:name MediaTypeId:>MediaType Milliseconds:1-300"),
        "Playlist": (18, "PlaylistId:pk Name:name"),
        "PlaylistTrack": (500, "PlaylistId:>Playlist TrackId:>Track"),
        "Invoice": (400, "InvoiceId:pk CustomerId:>Customer InvoiceDate:time=text"),
        "InvoiceLine": (390, "InvoiceLineId:pk InvoiceId:>Invoice=unique TrackId:>Track Quantity:1-1"),
    },
    "load_times": {
        "language": (6, "language_id:pk name:name last_update:load"),
        "film": (100, "film_id:pk language_id:>language=few original_language_id:>language length:46-100"),
        "film_text": (100, "film_id:>film=unique title:name"),
        "address": (60, "address_id:pk address:name"),
        "staff": (2, "staff_id:pk address_id:>address store_id:>store"),
        "store": (2, "store_id:pk manager_staff_id:>staff=unique"),
        "customer": (50, "customer_id:pk address_id:>address=unique active:0-1 create_date:load last_update:load"),
        "rental": (900, "rental_id:pk rental_date:time customer_id:>customer return_date:outcome last_update:load"),
        "payment": (900, "payment_id:pk rental_id:>rental=unique staff_id:>staff payment_date:time"),
    },
    "prefixed_columns": {
        "nation": (25, "n_nationkey:pk n_name:name"),
        "supplier": (40, "s_suppkey:pk s_name:name s_nationkey:>nation"),
        "customer": (150, "c_custkey:pk c_name:name c_nationkey:>nation"),
        "part": (200, "p_partkey:pk p_size:1-50"),
        "partsupp": (800, "ps_partkey:>part ps_suppkey:>supplier ps_availqty:1-200"),
        "orders": (500, "o_orderkey:pk=sparse o_custkey:>customer o_orderdate:time o_shippriority:0-0"),
        "lineitem": (
            2000,
            "l_orderkey:>orders l_partkey:>part l_suppkey:>supplier l_linenumber:1-7 l_quantity:1-50 "
            "l_commitdate:future l_shipdate:time",
        ),
    },
    "affixed_tables": {
        "shop_customers_dataset": (300, "customer_id:pk=text customer_unique_id:name customer_zip_code:10-99"),
        "shop_orders_dataset": (
            300,
            "order_id:pk=text customer_id:>shop_customers_dataset=unique order_approved_at:outcome "
            "order_purchase_timestamp:time order_estimated_delivery_date:future",
        ),
        "shop_order_items_dataset": (500, "order_id:>shop_orders_dataset order_item_id:1-4"),
        "shop_order_reviews_dataset": (
            200,
            "review_id:pk=text order_id:>shop_orders_dataset=unique review_creation_date:time "
            "review_answer_timestamp:outcome",
        ),
    },
    "small_integers": {
        "aisles": (23, "aisle_id:pk aisle:name"),
        "products": (500, "product_id:pk product_name:name aisle_id:>aisles"),
        "orders": (1000, "order_id:pk user_id:1-90 order_number:1-60 order_hour:0-23 days_since_prior_order:1-30"),
        "order_products__prior": (3000, "order_id:>orders product_id:>products add_to_cart_order:1-40 reordered:0-1"),
    },
    "unix_times": {
        "movies": (200, "movieId:pk=sparse title:name"),
        "links": (200, "movieId:>movies=unique imdbId:serial"),
        "ratings": (2000, "userId:1-60 movieId:>movies rating:1-5 timestamp:time=unix"),
        "articles": (100, "article_id:pk=sparse product_type_no:1-100"),
        "transactions_train": (1000, "t_dat:time=compact article_id:>articles sales_channel_id:1-2"),
    },
    "id_everywhere": {
        "users": (200, "id:pk email:name date_of_birth:birth updated_at:outcome created_at:time referred_by:>users"),
        "companies": (40, "id:pk num_users:1-200 last_seen:outcome"),
        "statuses": (4, "id:pk name:name"),
        "people": (30, "id:pk=text company_id:>companies"),
        "tickets": (
            600,
            "id:pk assignee_id:>users status_id:>statuses person_id:>people priority:1-4 parent_id:>tickets=few "
            "closed_at:outcome inserted_at:time due_at:future",
        ),
        "transfers": (500, "id:pk from_user_id:>users user_id_to:>users comp_id:>companies amount:1-200 ts:time=unix"),
    },
    "natural_keys": {
        "airports": (20, "iata:pk=text city:name"),
        "studies": (100, "nct_id:pk=sparse start_date:time"),
        "outcomes": (300, "id:pk nct_id:>studies date:time"),
        "cards": (80, "pan:pk=sparse tier:1-3"),
        "charges": (500, "pan:>cards origin:>airports destination:>airports occurred:time"),
        "customers": (50, "customerid:pk customername:name"),
        "sales": (400, "saleid:pk customerid:>customers paid:1-50 saledate:time"),
    },
}


def generate_keys(table, row_count, kind):
    numbers = np.arange(1, row_count + 1)
    if kind == "text":
        return pl.Series([f"{table[-12:]}-{number:x}" for number in numbers])
    return pl.Series(numbers * 97 + 1000 * len(table) if kind == "sparse" else numbers)


def generate_column(schema, table, name, generator, seconds, rng):
    row_count = len(seconds)
    kind, _, option = generator.partition("=")
    if kind == "pk":
        return generate_keys(table, row_count, option)
    if kind.startswith(">"):
        parent_count, parent_columns = schema[kind[1:]]
        key_kind = next(column for column in parent_columns.split() if ":pk" in column).partition("=")[2]
        keys = generate_keys(kind[1:], parent_count, key_kind)
        if option == "unique":
            return keys[rng.permutation(parent_count)[:row_count]]
        return keys[rng.integers(2 if option == "few" else parent_count, size=row_count)]
    if kind[0].isdigit():
        low, high = map(int, kind.split("-"))
        return pl.Series(rng.integers(low, high + 1, row_count))
    if kind in ("name", "label", "serial"):
        values = [f"{table} {name} {index % 5 if kind == 'label' else index}" for index in range(row_count)]
        return pl.Series(np.arange(row_count) * 13 + 100_000 if kind == "serial" else values)
    offsets = {
        "time": seconds,
        "future": seconds + 14 * DAY,
        "outcome": seconds + rng.integers(DAY, 9 * DAY, row_count),
        "birth": seconds - 10_000 * DAY,
        "load": np.full(row_count, 400 * DAY),
    }
    times = pl.Series((START + offsets[kind].astype("timedelta64[s]")).astype("datetime64[us]"))
    if option == "compact":
        return times.dt.strftime("%Y%m%d").cast(pl.Int64)
    return {"": times, "unix": times.dt.epoch("s"), "text": times.dt.strftime("%Y-%m-%d %H:%M:%S")}[option]


def generate_frames(schema, seed):
    rng, frames = np.random.default_rng(seed), {}
    for table, (row_count, columns) in schema.items():
        seconds = np.sort(rng.integers(0, 365 * DAY, row_count))
        generators = dict(column.split(":") for column in columns.split())
        frames[table] = pl.DataFrame(
            {name: generate_column(schema, table, name, kind, seconds, rng) for name, kind in generators.items()}
        )
    return frames


@pytest.mark.parametrize("convention", SCHEMAS)
def test_keys_and_times_are_inferred(convention):
    schema = SCHEMAS[convention]
    database = Database.infer(generate_frames(schema, seed=0))
    actual, expected = {}, {}
    for name, table in database.tables.items():
        kinds = dict(column.partition("=")[0].split(":") for column in schema[name][1].split())
        actual[name] = (table.primary_key, table.time or None, table.foreign_keys, list(table.future))
        expected[name] = (
            next((column for column, kind in kinds.items() if kind == "pk"), None),
            next((column for column, kind in kinds.items() if kind == "time"), None),
            {column: kind[1:] for column, kind in kinds.items() if kind.startswith(">")},
            [column for column, kind in kinds.items() if kind == "future"],
        )
        if table.time:
            assert table.read()[table.time].dt.year().unique().to_list() == [2020]
    assert actual == expected


def test_undated_rows_inherit_time_only_from_dated_parents():
    tables = Database.infer(generate_frames(SCHEMAS["camel_case"], seed=0)).tables
    assert tables["Order Details"].time is None
    assert tables["Products"].time is False


def test_repeated_integer_codes_are_categories():
    tables = Database.infer(generate_frames(SCHEMAS["small_integers"], seed=0)).tables
    assert {name: datatype.type for name, datatype in tables["orders"].types.items()} == {"user_id": "category"}


def make_orders(customer_ids):
    times = [dt.datetime(2020, 1, 1) + dt.timedelta(days=index) for index in range(len(customer_ids))]
    return pl.DataFrame({"order_id": range(len(times)), "customer_id": customer_ids, "placed_at": times})


@pytest.mark.parametrize(
    ("keys", "references"),
    [([1, 2, 3], [1.0, None, 3.0, 3.0]), (["1", "2", "C3"], [1, 2, 2, 1]), ([1, 2, 3], ["1", "guest", "3", "3"])],
)
def test_keys_match_by_value(keys, references):
    database = Database.infer({"customers": pl.DataFrame({"id": keys}), "orders": make_orders(references)})
    assert database.tables["orders"].foreign_keys == {"customer_id": "customers"}
    assert database.tables["orders"].read()["customer_id"][0] == keys[0]


def test_summary_of_children_does_not_date_an_entity():
    orders = make_orders([index % 20 for index in range(200)])
    summaries = orders.group_by("customer_id").agg(seen=pl.max("placed_at"), last_order_id=pl.max("order_id"))
    customers = Database.infer({"customers": summaries, "orders": orders}).tables["customers"]
    assert (customers.time, customers.foreign_keys) == (False, {"last_order_id": "orders"})


def test_end_date_is_future_only_if_it_is_not_postponed():
    starts = pl.datetime_range(dt.datetime(2020, 1, 1), dt.datetime(2020, 12, 31), "1d", eager=True)
    fixed = pl.DataFrame({"id": range(len(starts)), "start_date": starts, "end_date": starts.dt.offset_by("30d")})
    renewed = fixed.with_columns(end_date=pl.when(pl.col("id") % 2 == 0).then("end_date").otherwise(pl.max("end_date")))
    assert Database.infer({"contracts": fixed}).tables["contracts"].future == ("end_date",)
    assert Database.infer({"contracts": renewed}).tables["contracts"].future == ()


def test_printed_database_gives_reasons():
    customers = pl.DataFrame({"customer_id": [1, 2, 2]})
    text = str(Database.infer({"customers": customers, "orders": make_orders([1, 2, 2])}))
    assert "customer_id has nulls or repeated values" in text
    assert "time: placed_at" in text


def test_empty_tables_are_inferred():
    orders = make_orders([1, 2])
    tables = Database.infer({"customers": pl.DataFrame({"id": [1, 2]}), "orders": orders.clear()}).tables
    assert (tables["orders"].foreign_keys, tables["orders"].time) == ({"customer_id": "customers"}, "placed_at")


def test_integer_steps_date_a_database_without_timestamps():
    visits = pl.DataFrame({"store_id": [1, 2] * 20, "day": range(40), "week_no": [day // 7 for day in range(40)]})
    tables = Database.infer({"stores": pl.DataFrame({"id": [1, 2], "year": [1990, 2001]}), "visits": visits}).tables
    assert (tables["visits"].time, tables["stores"].time, tables["visits"].types) == ("day", False, {})
