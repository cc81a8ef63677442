"""Scoring on a real local Spark equals local prediction."""

import datetime as dt
import os
import shutil
import sys

import polars as pl
import pyarrow as pa
import pytest
from conftest import is_close
from shop import CHURN, declare_shop, make_shop

import relflow as rf
from relflow.integrations.spark import predict

pyspark = pytest.importorskip("pyspark.sql")
pytestmark = pytest.mark.skipif(not (shutil.which("java") or os.environ.get("JAVA_HOME")), reason="needs Java")


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1", SPARK_LOCAL_HOSTNAME="localhost")
    settings = {
        "spark.master": "local[1]",
        "spark.ui.enabled": "false",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
        "spark.sql.shuffle.partitions": "1",
        "spark.sql.session.timeZone": "Asia/Tokyo",
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("spark")),
    }
    session = pyspark.SparkSession.builder.config(map=settings).getOrCreate()
    yield session
    session.stop()


def make_irregular_shop():
    """Return a shop whose keys match by value only, and whose orders have dates but for the first one."""
    tables = make_shop(60)
    customer_id, order_time = pl.col("customer_id"), pl.col("placed_at")
    tables["customers"] = tables["customers"].with_columns(customer_id=pl.format("caf\u00e9 {}", customer_id))
    tables["orders"] = tables["orders"].with_columns(
        customer_id=pl.format("cafe\u0301 {}", customer_id),
        placed_at=pl.when(order_time == order_time.min()).then(order_time).otherwise(order_time.dt.truncate("1d")),
    )
    tables["order_lines"] = tables["order_lines"].with_columns(order_id=pl.format("{}.0", "order_id"))
    return tables


def test_spark_equals_local_prediction(spark, fitted, records, tmp_path):
    """One test, so that one process of a parallel run starts the JVM."""
    table = pa.Table.from_pylist(records)
    frame = spark.createDataFrame(table).repartition(3)
    for options in ({"retain": "id"}, {"retain": "id", "flat": True}):
        scored = predict(fitted.save(tmp_path / "model.rf"), frame, **options).toArrow().to_pylist()
        assert is_close(
            sorted(scored, key=lambda row: row.get("inputs", row)["id"]), fitted.predict(table, **options).to_pylist()
        )

    tables, at = make_irregular_shop(), dt.datetime(2024, 7, 15)
    pipeline = rf.Pipeline(CHURN).fit(declare_shop(tables), refit=False, verbose=False)
    frames = {name: spark.createDataFrame(frame.to_arrow()) for name, frame in tables.items()}
    scored = predict(pipeline, frames, at=at, partitions=3).toArrow().sort_by("customer_id")
    assert is_close(scored, pipeline.predict(tables, at=at))
    with pytest.raises(rf.DataError, match="far past"):
        predict(pipeline, frames, at="2030-01-01")
    ids = ["caf\u00e9 3", "caf\u00e9 5", "unknown"]
    rows = pl.DataFrame({"customer_id": ids, "as_of": [at, dt.datetime(2024, 5, 1, 3), at]})
    scored = predict(pipeline, frames, rows=spark.createDataFrame(rows.to_arrow()), partitions=2)
    assert is_close(scored.toArrow().sort_by("customer_id"), pipeline.predict(tables, rows))
