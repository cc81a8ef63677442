"""Declaring a database, reading it from each kind of source, and saving its declarations."""

import datetime as dt
import gzip
import json
import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile
import traceback
from contextlib import closing
from pathlib import Path

import duckdb
import polars as pl
import pytest

import relflow as rf
from relflow.pipeline.databases.database import Database, Table, as_database

PASSWORD = "s3cret-phrase"
# No name reveals a key, so only the constraints can. The names need quoting.
SHOP_SQL = """
CREATE TABLE "my ""people"";--" ("Badge" INTEGER PRIMARY KEY, "select" TEXT, joined TIMESTAMP);
CREATE TABLE visits (
    who INTEGER REFERENCES "my ""people"";--" ("Badge"), step INTEGER, cost NUMERIC(8, 2), "at" TIMESTAMP,
    PRIMARY KEY (who, step)
);
INSERT INTO "my ""people"";--" VALUES (1, '02134', '2024-01-01 09:00:00'), (2, '10001', '2024-01-05 09:00:00');
INSERT INTO visits VALUES
    (1, 1, 2.5, '2024-02-01 10:00:00'), (1, 2, NULL, '2024-02-03 10:00:00'), (2, 1, 4, '2024-03-01 10:00:00');
"""
PEOPLE = 'my "people";--'


def make_frames():
    customers = pl.DataFrame({"id": [1, 2], "zip": ["02134", "10001"], "note": ["a", "b"]})
    times = ["2024-01-01 10:00:00", "2024-02-01 10:00:00", "2024-03-01 10:00:00"]
    orders = pl.DataFrame({"customer_id": [1, 2, 2], "placed_at": times, "total": [1.5, 2.0, 3.0]})
    return {"customers": customers, "orders": orders}


@pytest.fixture
def shop_directory(tmp_path):
    directory = tmp_path / "shop"
    directory.mkdir()
    for name, frame in make_frames().items():
        frame.write_csv(directory / f"{name}.csv")
    return directory


def assert_is_sql_shop(database):
    people, visits = database.tables[PEOPLE], database.tables["visits"]
    assert (people.primary_key, people.time) == ("Badge", "joined")
    assert (visits.primary_key, visits.time, visits.foreign_keys) == (None, "at", {"who": PEOPLE})
    assert people.read()["select"].to_list() == ["02134", "10001"]
    assert visits.read().row(0) == (1, 1, 2.5, dt.datetime(2024, 2, 1, 10))


def assert_sql_source_works(source, tmp_path):
    database = Database.infer(source)
    assert_is_sql_shop(database)
    assert "declared constraint" in str(database)
    assert_is_sql_shop(Database.from_schema(database.dump_schema(), source))
    database.to_yaml(tmp_path / "shop.yaml")
    assert_is_sql_shop(as_database(tmp_path / "shop.yaml"))
    with pytest.raises(rf.DataError, match="visit"):
        Database({"visit": source}).tables["visit"].read()


def test_read_normalizes_columns_and_caches():
    frame = make_frames()["orders"].with_columns(kind=pl.lit("a", pl.Categorical), step=1)
    table = Table(frame, time="step", future=["placed_at"], ignore=["total"], types={"customer_id": rf.Category})
    assert table.read().schema == {
        "customer_id": pl.Int64,
        "placed_at": pl.Datetime("us"),
        "kind": pl.String,
        "step": pl.Int32,
    }
    assert table.read() is table.read()
    assert isinstance(table.types["customer_id"], rf.Category)


@pytest.mark.parametrize(
    ("customer_options", "order_options", "message"),
    [
        ({}, {"time": "placed"}, r"'orders' has no column 'placed'.*Did you mean 'placed_at'"),
        ({}, {"foreign_keys": {"customer_id": "customer"}}, "Did you mean 'customers'"),
        ({}, {"foreign_keys": {"customer_id": "customers"}}, "has no primary key"),
        ({"primary_key": ["id", "zip"]}, {}, "must be one column name"),
        ({"primary_key": "id", "ignore": ["id"]}, {}, "ignore lists 'id'"),
        ({"known_at": {"note": "3d"}}, {}, "needs a time column"),
        ({"types": {"zip": int}}, {}, "must be a datatype"),
    ],
)
def test_invalid_declaration_is_rejected(customer_options, order_options, message):
    customers, orders = make_frames().values()
    with pytest.raises(rf.SchemaError, match=message):
        Database({"customers": Table(customers, **customer_options), "orders": Table(orders, **order_options)})


@pytest.mark.parametrize(
    ("keys", "message"), [([1, 2, 1], "repeats the value 1 in row 2"), ([1, None], "null in row 1")]
)
def test_invalid_primary_key_is_rejected(keys, message):
    database = Database({"customers": Table(pl.DataFrame({"id": keys}), "id")})
    with pytest.raises(rf.DataError, match=f"'customers'.*{message}"):
        database.tables["customers"].read()


def test_directory_holds_files_and_partitioned_subdirectories(shop_directory):
    (shop_directory / "orders.csv").unlink()
    (shop_directory / "README.txt").write_text("An export of the shop.")
    customers = shop_directory / "customers.csv"
    customers.with_suffix(".csv.gz").write_bytes(gzip.compress(customers.read_bytes()))
    customers.unlink()
    (shop_directory / "manifest.json").write_text('{"version": 1}')
    make_frames()["orders"].write_parquet(shop_directory / "orders", partition_by="customer_id")
    database = Database.infer(shop_directory)
    assert list(database.tables) == ["customers", "orders"]
    assert database.tables["orders"].foreign_keys == {"customer_id": "customers"}


def test_text_among_the_numbers_of_a_key_is_read(shop_directory):
    (shop_directory / "orders.csv").write_text("customer_id,total\n1,5\n2,6\nguest,7\n1,8\n")
    orders = Database.infer(shop_directory).tables["orders"]
    assert orders.read()["customer_id"].to_list() == [1, 2, None, 1]


def test_saved_schema_parses_text_as_in_training(shop_directory):
    text = json.dumps(Database.infer(shop_directory).dump_schema())
    assert "02134" not in text and shop_directory.name not in text
    (shop_directory / "customers.csv").write_text("id,zip,note\n2,10001,\n")
    (shop_directory / "orders.csv").write_text("customer_id,placed_at,total\n")
    tables = Database.from_schema(json.loads(text), shop_directory).tables
    assert tables["customers"].read().rows() == [(2, "10001", None)]
    assert tables["orders"].read().schema == {
        "customer_id": pl.Int64,
        "placed_at": pl.Datetime("us"),
        "total": pl.Float64,
    }


def test_saved_schema_rejects_missing_table_and_changed_type():
    frames = make_frames()
    schema = Database.infer(frames).dump_schema()
    with pytest.raises(rf.DataError, match=r"no table 'orders'.*Did you mean 'order'"):
        Database.from_schema(schema, {"customers": frames["customers"], "order": frames["orders"]})
    frames["orders"] = frames["orders"].with_columns(total=pl.lit("high"))
    with pytest.raises(rf.DataError, match=r"'orders'.*'total' has type String.*number"):
        Database.from_schema(schema, frames).tables["orders"].read()


def test_saved_schema_reuses_rows_that_are_read(shop_directory):
    database = Database.infer(shop_directory)
    schema = database.dump_schema()
    schema["tables"]["customers"]["ignore"].append("note")
    shutil.rmtree(shop_directory)
    assert Database.from_schema(schema, database).tables["customers"].read().columns == ["id", "zip"]


def test_yaml_is_editable_and_relocatable(shop_directory, tmp_path):
    text = Database.infer(shop_directory).to_yaml(shop_directory / "shop.yaml")
    assert "customer_id: customers  # its name matches customers.id" in text
    moved = shop_directory.rename(tmp_path / "moved")
    (moved / "shop.yaml").write_text(text + "    known_at: {total: 2d}\n")
    orders = Database.from_yaml(moved / "shop.yaml").tables["orders"]
    assert (orders.known_at, orders.time, len(orders.read())) == ({"total": "2d"}, "placed_at", 3)
    (moved / "shop.yaml").write_text(text + "    ignored: [total]\n")
    with pytest.raises(rf.SchemaError, match=r"line \d+.*Did you mean 'ignore'"):
        Database.from_yaml(moved / "shop.yaml")


def test_yaml_preserves_any_name_and_option(tmp_path):
    names = ["null", "no", "007", "a: b #c", "line\nbreak", "größe 😀"]
    frames = {"true": pl.DataFrame({name: ["2024-01-01"] for name in names})}
    table = Table(
        frames["true"], "007", "null", {"no": "true"}, future=names[3:5], types={names[5]: rf.Category(cased=False)}
    )
    database = Database({"true": table})
    database.to_yaml(tmp_path / "names.yaml")
    assert Database.from_yaml(tmp_path / "names.yaml", frames).dump_schema() == database.dump_schema()
    with pytest.raises(rf.SchemaError, match="has no source"):
        Database.from_yaml(tmp_path / "names.yaml")


def test_sqlite_file_is_read(tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop #1.db")) as connection:
        connection.executescript(SHOP_SQL + "UPDATE visits SET cost = '' WHERE cost IS NULL;")
    assert_sql_source_works(tmp_path / "shop #1.db", tmp_path)


def test_duckdb_file_is_read(tmp_path):
    with duckdb.connect(tmp_path / "shop.db") as connection:
        connection.execute(SHOP_SQL + "CREATE SCHEMA staging; CREATE TABLE staging.extra AS SELECT 7 AS value;")
    assert_sql_source_works(tmp_path / "shop.db", tmp_path)
    assert Database.infer(tmp_path / "shop.db").tables["staging.extra"].read().item() == 7


@pytest.fixture(scope="module")
def postgres_address():
    """Start a PostgreSQL server on loopback, and yield its `host:port/database`."""
    driver = pytest.importorskip("adbc_driver_postgresql.dbapi")
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if initdb is None:
        pytest.skip("PostgreSQL is not installed.")
    binaries = Path(initdb).resolve().parent
    user = "nobody" if os.geteuid() == 0 else None  # The server refuses to run as root.
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "password").write_text(PASSWORD)
        if user:
            shutil.chown(directory, user)

        def run_program(name, *arguments):
            command = [binaries / name, "-D", "data", *arguments]
            subprocess.run(command, cwd=directory, user=user, check=True, capture_output=True, timeout=60)

        run_program("initdb", "-U", "shop", "-A", "password", "--pwfile=password", "-E", "UTF8", "--no-locale", "-N")
        options = f"-h 127.0.0.1 -p {port} -F -c unix_socket_directories="
        run_program("pg_ctl", "-o", options, "-l", "server.log", "start")
        try:
            address = f"127.0.0.1:{port}/postgres"
            extra_sql = (
                "CREATE TYPE mood AS ENUM ('calm'); CREATE DOMAIN price AS numeric(6, 2);"
                "CREATE TABLE typed AS SELECT '00000000-0000-0000-0000-000000000001'::uuid AS a, 'calm'::mood AS b, "
                "1.25::price AS c, 9007199254740993::numeric(20, 0) AS d, '2024-01-01 00:00+02'::timestamptz AS e;"
            )
            uri = f"postgresql://shop:{PASSWORD}@{address}"
            with driver.connect(uri, autocommit=True) as connection, connection.cursor() as cursor:
                cursor.executescript(SHOP_SQL + extra_sql)
            yield address
        finally:
            run_program("pg_ctl", "-m", "immediate", "stop")


def test_postgres_is_read_without_storing_its_password(postgres_address, tmp_path, monkeypatch):
    uri = f"postgresql://shop:{PASSWORD}@{postgres_address}"
    database = Database.infer(uri)
    assert PASSWORD not in f"{database} {database.to_yaml()} {database.dump_schema()} {vars(database.tables['visits'])}"
    assert database.tables["typed"].read().row(0) == (
        "00000000-0000-0000-0000-000000000001",
        "calm",
        1.25,
        9007199254740993,
        dt.datetime(2023, 12, 31, 22, tzinfo=dt.UTC),
    )
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    assert_sql_source_works(uri, tmp_path)


@pytest.mark.parametrize(
    "template", ["shop:wrong-phrase@{}", "shop:wrong%zzphrase@{}", "shop@{}?password=wrong-phrase"]
)
def test_postgres_error_omits_the_password(postgres_address, template):
    with pytest.raises(rf.DataError, match="Cannot read the PostgreSQL database") as caught:
        Database.infer("postgresql://" + template.format(postgres_address))
    assert "phrase" not in "".join(traceback.format_exception(caught.value))
