"""Scoring Spark DataFrames with a model or a pipeline (extra `spark`)."""

import functools
import os
import pickle
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
lazy from pyspark import Broadcast
lazy from pyspark.sql import Column, DataFrame, functions, types
lazy from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema

from relflow.datatypes.capabilities import TemporalType
from relflow.errors import DataError, SchemaError, import_extra
from relflow.model import Model
from relflow.pipeline.databases.columns import is_timestamp
from relflow.pipeline.featurization.store import ColumnStore
from relflow.pipeline.partitioning import Route, plan_routes
from relflow.pipeline.pipeline import Pipeline
from relflow.pipeline.task import CUTOFF
from relflow.serialization.container import read_container_kind
from relflow.tables.keys import normalize_keys
from relflow.tables.timestamps import MISSING_TIME, Moment

PARTITION, KEY, ROWS = "__partition", "__key", "__rows"
# This many of each table's newest rows are collected to check that `at` is not far past the data.
NEWEST_ROW_COUNT = 100_000


class SharedValue[T]:
    """A value that each Python worker of an executor unpickles once."""

    def __init__(self, frame: DataFrame, value: T) -> None:
        self.key, self.broadcast = uuid.uuid4(), frame.sparkSession.sparkContext.broadcast(pickle.dumps(value))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SharedValue) and self.key == other.key

    @functools.lru_cache(maxsize=2)  # noqa: B019
    def load(self) -> T:
        broadcast: Broadcast[bytes] = self.broadcast
        value: T = pickle.loads(broadcast.value)
        return value


# A pipeline, with its broadcast tables and an empty table for each of the others.
type SharedPipeline = SharedValue[tuple[Pipeline, dict[str, pa.Table]]]


def predict(
    model: Model | Pipeline | str | os.PathLike[str],
    data: DataFrame | Mapping[str, DataFrame],
    *,
    rows: DataFrame | None = None,
    at: Moment | None = None,
    partitions: int | None = None,
    **options: Any,
) -> DataFrame:
    """Return the DataFrame of what `model.predict` gives, in no particular order.

    Args:
        model: A fitted `Model` or `Pipeline`, or the path of one.
        data: For a model, its records. For a pipeline, its tables by name.
        rows: For a pipeline, the entity's keys and `as_of` of the rows to score.
        at: For a pipeline without `rows`, the time at which to score the task's population.
        partitions: For a pipeline, into how many groups to divide the entities. One group must fit in memory.
        **options: For a model, the options of `predict`, such as `flat` and `retain`.
    """
    import_extra("pyspark", "spark")
    if partitions is not None and (type(partitions) is not int or partitions < 1):
        raise SchemaError(f"partitions must be a positive integer, not {partitions!r}.")
    if not isinstance(model, Model | Pipeline):
        model = Pipeline.load(model) if read_container_kind(model) == "pipeline" else Model.load(model)
    if isinstance(model, Model):
        if isinstance(data, Mapping) or (rows, at, partitions) != (None, None, None):
            raise SchemaError("A Model scores one DataFrame of records. rows, at and partitions are for a Pipeline.")
        return predict_records(model, data, options)
    if not isinstance(data, Mapping) or options or (rows is None) == (at is None):
        raise SchemaError("A Pipeline takes a dict of DataFrames by table name, and exactly one of rows= and at=.")
    return predict_entities(model, data, rows, at, partitions)


def to_naive_type(dtype: types.DataType) -> types.DataType:
    if isinstance(dtype, types.StructType):
        return types.StructType([types.StructField(field.name, to_naive_type(field.dataType)) for field in dtype])
    if isinstance(dtype, types.ArrayType):
        return types.ArrayType(to_naive_type(dtype.elementType))
    return types.TimestampNTZType() if isinstance(dtype, types.TimestampType) else dtype


def get_column(frame: DataFrame, name: str) -> Column:
    return frame["`" + name.replace("`", "``") + "`"]


def to_naive_times(frame: DataFrame) -> DataFrame:
    """Spark reads a time with no zone in the session's zone. Give such times back as they were written."""
    columns = (
        get_column(frame, field.name).cast(to_naive_type(field.dataType)).alias(field.name) for field in frame.schema
    )
    return frame.select(*columns)


def get_empty_table(frame: DataFrame) -> pa.Table:
    return to_arrow_schema(frame.schema, timezone="UTC").empty_table()


def get_output_schemas(example: pa.Table) -> tuple[types.StructType, pa.Schema]:
    """Return the Spark schema of predictions like `example`, and the Arrow schema in which Spark takes them."""
    schema = from_arrow_schema(example.schema, prefer_timestamp_ntz=True).toNullable()
    return schema, to_arrow_schema(schema, timezone="UTC")


def predict_records(model: Model, frame: DataFrame, options: dict[str, Any]) -> DataFrame:
    times = [(leaf, model.field_stats[name].state) for name, leaf in model.schema.requests.items()]
    if not any(isinstance(leaf, TemporalType) and leaf.has_time_zone(state) for leaf, state in times):
        frame = to_naive_times(frame)
    schema, arrow_schema = get_output_schemas(model.predict(get_empty_table(frame), **options))
    shared = SharedValue(frame, model)

    def score_batches(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            yield from shared.load().predict(pa.table(batch), **options).cast(arrow_schema).to_batches()

    return frame.mapInArrow(score_batches, schema)


def compute_routing_key(frame: DataFrame, name: str) -> Column:
    """Return a number that is equal for keys that a pipeline matches, such as 17 and "17.0". It may collide."""
    keys, dtype = get_column(frame, name), frame.schema[name].dataType
    if isinstance(dtype, types.NumericType):
        return keys.cast("double")
    if not isinstance(dtype, types.StringType):
        return functions.xxhash64(keys).cast("double")

    def normalize_text(values: pa.Array) -> pa.Array:
        return normalize_keys(pl.Series(values)).str.strip_chars().to_arrow().cast(pa.string())

    text = functions.arrow_udf(normalize_text, "string")(keys)
    return functions.coalesce(text.try_cast("double"), functions.xxhash64(text).cast("double"))


class Partitioner:
    """Assigns the rows of each table to the partitions of their entities.

    A collision of routing keys copies a row to another partition, where it belongs to no entity.
    """

    def __init__(
        self, frames: Mapping[str, DataFrame], store: ColumnStore, routes: Mapping[str, Route], count: int
    ) -> None:
        self.frames, self.store, self.routes, self.count = frames, store, routes, count

    def get_primary_key(self, table: str) -> str:
        return str(self.store.tables[table].primary_key)

    def partition_table(self, name: str) -> DataFrame:
        if route := self.routes[name]:
            return self.partition_children(self.frames[name], route[-1].columns[0], str(route[-1].parent))
        return self.partition_children(self.frames[name], self.get_primary_key(name), name)

    def partition_children(self, frame: DataFrame, column: str, parent: str) -> DataFrame:
        """Add to each row the partition of the row of `parent` that `column` refers to."""
        primary_key = self.get_primary_key(parent)
        dtypes = {frame.schema[column].dataType, self.frames[parent].schema[primary_key].dataType} - {types.NullType()}
        if len(dtypes) > 1 and not all(isinstance(dtype, types.NumericType | types.StringType) for dtype in dtypes):
            raise DataError(
                f"Column {column!r} and the key {parent}.{primary_key} have the types "
                f"{sorted(dtype.simpleString() for dtype in dtypes)}. Cast them to one type.",
                field=column,
            )
        frame = frame.withColumn(KEY, compute_routing_key(frame, column))
        if not self.routes[parent]:
            return frame.withColumn(PARTITION, functions.pmod(functions.hash(KEY), functions.lit(self.count))).drop(KEY)
        parents = self.partition_table(parent)
        parents = parents.select(compute_routing_key(parents, primary_key).alias(KEY), PARTITION).distinct()
        return frame.join(parents, KEY).drop(KEY)


def pack_partitions(frame: DataFrame, name: str) -> DataFrame:
    """Return one row for each partition of a table, with all its rows as Arrow IPC."""

    def pack_rows(table: pa.Table) -> pa.Table:
        content = pl.DataFrame(table.drop_columns(PARTITION)).write_ipc(None).getvalue()
        return pa.table({PARTITION: table[PARTITION][:1], "name": [name], "content": [content]})

    return frame.groupBy(PARTITION).applyInArrow(pack_rows, f"{PARTITION} int, name string, content binary")


def collect_first_exact_rows(frame: DataFrame, name: str, shared: SharedPipeline) -> pl.DataFrame:
    """Return the rows that hold each timestamp column's first time of day.

    Until that time the column is read as dates, so every partition needs these rows to read it as the whole table does.
    """

    def select_rows(table: pa.Table) -> pa.Table:
        pipeline, tables = shared.load()
        store, rows = pipeline._open_database(tables | {name: table}).store, set[int]()
        for column in (column.name for column in store.tables[name].read() if is_timestamp(column.dtype)):
            times = store.get_timestamps(name, column).values
            exact_rows = np.flatnonzero((times == store.get_passing_times(name, column)) & (times != MISSING_TIME))
            if len(exact_rows):
                rows.add(int(exact_rows[times[exact_rows].argmin()]))
        return table.take(pa.array(sorted(rows), pa.int64()))

    def select_batches(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            yield from select_rows(pa.table(batch)).to_batches()

    return pl.DataFrame(select_rows(frame.mapInArrow(select_batches, frame.schema).toArrow()))


def check_recent(pipeline: Pipeline, frames: Mapping[str, DataFrame], store: ColumnStore, cutoff: int) -> None:
    """Refuse a cutoff far past the data, as local prediction does. Spark cannot order times that are text."""
    times = {name: table.time for name, table in store.tables.items() if table.time}
    if not any(isinstance(frames[name].schema[time].dataType, types.StringType) for name, time in times.items()):
        tables = {name: get_empty_table(frame) for name, frame in frames.items()}
        for name, time in times.items():
            tables[name] = frames[name].orderBy(get_column(frames[name], time).desc()).limit(NEWEST_ROW_COUNT).toArrow()
        pipeline._open_database(tables).check_recent(cutoff)


def predict_entities(
    pipeline: Pipeline,
    frames: Mapping[str, DataFrame],
    rows: DataFrame | None,
    at: Moment | None,
    partitions: int | None,
) -> DataFrame:
    fitted = pipeline._get_fitted()
    if missing := fitted.specs.keys() - frames.keys():
        raise DataError(f"The data has no table {min(missing)!r}, which training used. It has {list(frames)}.")
    convert = to_naive_times if fitted.axis.zone is None else lambda frame: frame
    frames = {name: convert(frames[name]) for name in fitted.specs}
    tables = {name: get_empty_table(frame) for name, frame in frames.items()}
    task_rows = pipeline._open_database(tables)
    if rows is None and len(task_rows.entities) > 1:
        raise SchemaError("A task with several entity columns has no population. Pass the rows to score as rows=.")
    routes, (column, entity) = plan_routes(task_rows, fitted.predictor), next(iter(task_rows.entities.items()))
    count = partitions or 4 * frames[entity].sparkSession.sparkContext.defaultParallelism
    partitioner = Partitioner(frames, task_rows.store, routes, count)

    # Without `rows`, each partition scores those of the population's keys that it is given.
    keys = get_column(frames[entity], partitioner.get_primary_key(entity))
    requests = frames[entity].select(keys.alias(column)) if rows is None else convert(rows)
    example = pl.DataFrame(get_empty_table(requests))
    if rows is None:
        example = example.with_columns(pl.Series(CUTOFF, fitted.axis.to_arrow(np.empty(0, np.int64))))
    schema, arrow_schema = get_output_schemas(pipeline.predict(tables, example))
    if (cutoff := None if at is None else fitted.axis.parse_moment(at, "at")) is not None:
        check_recent(pipeline, frames, task_rows.store, cutoff)

    partitioned = {name: route for name, route in routes.items() if route is not None}
    packed = [pack_partitions(partitioner.partition_table(name), name) for name in partitioned]
    packed.append(pack_partitions(partitioner.partition_children(requests, column, entity), ROWS))
    tables |= {name: frames[name].toArrow() for name in routes if name not in partitioned}
    shared, exact_rows = SharedValue(requests, (pipeline, tables)), {}
    primary_keys = {name: task_rows.store.tables[name].primary_key for name in partitioned}
    for name, route in partitioned.items():
        if "time" in fitted.database_schema["tables"][name]["columns"].values():
            extra = collect_first_exact_rows(frames[name], name, shared)
            # With a null foreign key, the rows join no entity's history.
            exact_rows[name] = extra.with_columns(extra[link.columns[0]].clear(len(extra)) for link in route[-1:])

    def score_partition(table: pa.Table) -> pa.Table:
        own = {part["name"]: pl.read_ipc(part["content"]) for part in table.to_pylist()}
        if (requested := own.pop(ROWS, None)) is None:
            return arrow_schema.empty_table()
        for name in own.keys() & exact_rows.keys():
            key, extra = primary_keys[name], exact_rows[name]
            extra = extra.join(own[name], key, "anti") if key else extra
            own[name] = pl.concat([own[name], extra], how="diagonal_relaxed")
        local_pipeline, shared_tables = shared.load()
        database = local_pipeline._open_database(shared_tables | own)
        if cutoff is not None:
            population = database.to_frame(database.select_population(cutoff))
            requested = population.join(requested, on=column, how="semi")
        return local_pipeline.predict(database.store.database, requested).cast(arrow_schema)

    return functools.reduce(DataFrame.union, packed).groupBy(PARTITION).applyInArrow(score_partition, schema)
