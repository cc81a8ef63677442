"""Directories, globs, partitions, table formats and DuckDB queries."""

import datetime as dt
import json
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from conftest import fit_model, make_model

import relflow as rf
from relflow.io.file_writers import write_tables
from relflow.io.processors import iter_processed_parts
from relflow.io.projection import ROLES_COLUMN, ROLES_METADATA_KEY, ColumnProjection
from relflow.io.sources import concat_parts, count_source_rows, is_text_source
from relflow.schema.masks import Stage


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_text(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with pa.output_stream(path) as stream:
        stream.write(text.encode())


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_directory_glob_and_list_give_one_result(suffix):
    paths = [f"lake/zip={code}/day={day}/part.{suffix}" for code, day in (("007", 1), ("a%2Fb", 2))]
    write_tables([pa.table({"n": [1], "note": [None], "item": [{"a": 1}]})], paths[0])
    write_tables([pa.table({"note": ["x"], "n": [1.5], "item": [{"b": 2}], "added": [True]})], paths[1])
    for name in ("_SUCCESS", "README.md", ".part.crc", f"_temporary/part.{suffix}"):
        write_text(f"lake/{name}", "not data")
    expected = [
        {"n": 1.0, "note": None, "item": {"a": 1, "b": None}, "added": None, "zip": "007", "day": 1},
        {"n": 1.5, "note": "x", "item": {"a": None, "b": 2}, "added": True, "zip": "a/b", "day": 2},
    ]
    for location in ("lake", "./lake/", f"lake/**/*.{suffix}", "lake/*", paths, Path("lake").absolute().as_uri()):
        assert rf.as_table(location).to_pylist() == expected
    assert count_source_rows("lake") == (2 if suffix == "parquet" else None)
    assert is_text_source(paths) == (suffix == "csv")


def test_text_files_share_types_but_keep_their_own_formats():
    write_text("sales/a.csv.gz", "zip,total,day\n10001,1.5,2024-01-31\n")
    write_text("sales/b.csv", "ZIP;total;day\n02134;2,5;13/02/2024\n")
    write_text("sales/c.tsv.zst", "zip\ttotal\tday\n3\t4\t01/02/2024\n")
    write_text("sales/d.csv", "")
    assert rf.as_table("sales").to_pydict() == {
        "zip": ["10001", "02134", "3"],
        "total": [1.5, 2.5, 4],
        "day": [dt.date(2024, 1, 31), dt.date(2024, 2, 13), dt.date(2024, 2, 1)],
    }


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("b.csv.zip", "no supported suffix"),
        ("000000_0", "no supported suffix"),
        ("_b.csv", "leading underscore"),
        ("_2023/b.csv", "leading underscore"),
        ("b.json", "mixes .csv and .json"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
    ],
)
def test_no_data_file_is_skipped_silently(name, message):
    write_text("sales/a.csv", "n\n1\n")
    write_text(f"sales/{name}", "n\n2\n")
    with pytest.raises(rf.DataError, match=message):
        rf.as_table("sales")


def test_broken_symbolic_link_is_not_skipped():
    write_text("sales/a.csv", "n\n1\n")
    Path("sales/b.csv").symlink_to("absent.csv")
    for location in ("sales", "sales/*.csv"):
        with pytest.raises(rf.DataError, match=r"b\.csv cannot be opened"):
            rf.as_table(location)


def test_later_file_with_no_header_is_rejected():
    write_text("towns/a.csv", "name,town\nAl,Rome\n")
    write_text("towns/b.csv", "Bo,Oslo\nCy,Lima\n")
    with pytest.raises(rf.DataError, match=r"b\.csv, line 1.*Add a header row"):
        rf.as_table("towns")


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_column_that_one_file_lacks_is_null_only_if_training_had_nulls(suffix):
    model = make_model(spend=rf.Number, coupon=rf.Category, left=rf.Boolean(mask=True))
    records = [{"spend": index, "coupon": "a" if index % 3 else None, "left": index > 4} for index in range(10)]
    fit_model(model, records, max_epochs=1)
    write_tables([pa.table({"spend": [1], "coupon": ["a"], "id": [1]})], f"lake/a.{suffix}")
    write_tables([pa.table({"spend": [2]})], second_path := f"lake/b.{suffix}")
    assert model.predict("lake") == model.predict([{"spend": 1, "coupon": "a"}, {"spend": 2, "coupon": None}])
    for columns, message in (({"coupon": ["a"]}, "'spend'"), ({"spend": [2], "cupon": ["a"]}, "'coupon'.*'cupon'")):
        write_tables([pa.table(columns)], second_path)
        with pytest.raises(rf.DataError, match=rf"b\.{suffix} has no column {message}"):
            model.predict("lake")


def test_conflicting_types_name_the_column_and_the_file():
    write_tables([pa.table({"n": [1], "id": [1]})], "lake/a.parquet")
    write_tables([pa.table({"n": [2], "id": ["x"]})], "lake/b.parquet")
    with pytest.raises(rf.DataError, match=r"'id' has type string in lake/b.parquet"):
        rf.as_table("lake")
    parts = iter_processed_parts("lake", ColumnProjection(), (), {"n": "number"}, {})
    assert concat_parts(parts).to_pydict() == {"n": [1, 2]}


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_file_with_none_of_the_selected_columns_keeps_its_rows(suffix):
    write_tables([pa.table({"a": [1, 2], "c": [0, 0]})], f"lake/day=1/part.{suffix}")
    write_tables([pa.table({"b": [3], "c": [0]})], f"lake/day=2/part.{suffix}")
    for name, expected in (("day", [1, 1, 2]), ("b", [None, None, 3])):
        assert concat_parts(rf.source("lake").read({name: "integer"}))[name].to_pylist() == expected


def test_source_options_use_the_same_reader():
    write_text("sales/2024/export", "zip;total\n02134;1,5\n")
    expected = {"zip": ["02134"], "total": [1.5]}
    assert rf.as_table(rf.source("sales", format="csv")).to_pydict() == expected
    for partitioning in (["year"], ds.partitioning(pa.schema({"year": pa.int16()}))):
        table = rf.as_table(rf.source("sales", format="csv", partitioning=partitioning))
        assert table.to_pydict() == expected | {"year": [2024]}
    schema = pa.schema({"total": pa.float32(), "zip": pa.int32()})
    assert rf.as_table(rf.source("sales", format="csv", schema=schema)) == pa.table([[1.5], [2134]], schema=schema)
    write_tables([pa.table(expected)], "other/day=1/a.parquet")
    assert rf.as_table(rf.source("other", format=ds.ParquetFileFormat())).to_pydict() == expected | {"day": [1]}


def test_int96_timestamps_and_pandas_index():
    table = pa.table({"at": [dt.datetime(9999, 12, 31), dt.datetime(1, 1, 1)], "__index_level_0__": [5, 9]})
    pq.write_table(table, "spark.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert rf.as_table("spark.parquet") == table.select(["at"])


def test_metadata_is_kept():
    table = pa.table({"n": [1], "a.b": [2], "a": [{"b": 3}]}, metadata={"cutoff": "day"})
    assert rf.as_table(write_tables([table], "x.parquet")).equals(table, check_metadata=True)
    assert next(iter(rf.source("x.parquet").read({"a.b": "auto"}))).to_pydict() == {"a.b": [2]}
    for open_writer in (pa.ipc.new_file, pa.ipc.new_stream):
        with open_writer("x.arrow", table.schema) as writer:
            writer.write(table)
        assert rf.as_table("x.arrow").equals(table, check_metadata=True)


def test_roles_in_metadata_keep_the_unselected_columns():
    table = pa.table({"n": [1], "as_of": [2]}, metadata={ROLES_METADATA_KEY: '{"cutoff": "as_of"}'})
    assert list(rf.source(write_tables([table], "x.parquet")).read({"n": "number"})) == [table]


def test_delta_table_gives_its_current_rows():
    deltalake = pytest.importorskip("deltalake")
    deltalake.write_deltalake("delta", pa.table({"id": [1], "day": ["a"]}), partition_by="day")
    deltalake.write_deltalake("delta", pa.table({"id": [2, 3, 4], "day": list("abc")}), mode="overwrite")
    table = rf.as_table("delta")
    assert table.sort_by("id").to_pydict() == {"id": [2, 3, 4], "day": list("abc")}
    assert rf.as_table("delta") == table
    for location in ("delta/*/*.parquet", "delta/day=a", "."):
        with pytest.raises(rf.DataError, match="is a Delta table"):
            rf.as_table(location)


def test_duckdb_query_runs_beside_an_open_connection_and_cannot_write():
    duckdb = pytest.importorskip("duckdb")

    def run_query(sql):
        return rf.as_table(rf.DuckDBDataModule(database="shop.duckdb", train=sql).get_split(Stage.train)).to_pylist()

    with duckdb.connect("shop.duckdb") as connection:
        connection.execute("CREATE TABLE sales AS SELECT 1 id, 'tea' item, 2.5::DOUBLE total")
        pivot = "PIVOT sales ON item USING sum(total)"
        assert run_query(pivot) == run_query(f"WITH p AS ({pivot}) FROM p;") == [{"id": 1, "tea": 2.5}]
        for sql in ("DROP TABLE sales", "FROM sales; FROM sales", f"COPY ({pivot}) TO 'out.csv'"):
            with pytest.raises(rf.SchemaError, match="exactly one SELECT"):
                run_query(sql)
        with pytest.raises((rf.SchemaError, rf.DataError)):
            run_query(f"CREATE OR REPLACE TABLE sales AS {pivot}")
        assert connection.sql("SELECT item FROM sales").fetchall() == [("tea",)]


@pytest.mark.parametrize("preprocessors", [(), (rf.preprocess(lambda frame: frame.select("n")),)])
def test_roles_column_passes_through_every_source(preprocessors):
    roles = "roles:" + json.dumps({"cutoff": "as_of"})
    table = pa.table({"n": [1, 2], "as_of": [3, 4], ROLES_COLUMN: pa.array([roles] * 2).dictionary_encode()})
    sources = [write_tables([table], f"x.{suffix}") for suffix in ("parquet", "csv", "jsonl", "xlsx")]
    sources += [pl.DataFrame(table).lazy(), table.to_pandas(), table.to_pylist(), ds.dataset(table)]
    for data in sources:
        parts = iter_processed_parts(data, ColumnProjection(), preprocessors, {"n": "number"}, {})
        result = concat_parts(parts)
        assert result[ROLES_COLUMN].to_pylist() == [roles] * 2
        assert ("as_of" in result.column_names) == (not preprocessors)
