"""A pipeline bound to one database, for callers whose ids and times are text: the server and the command line."""

import copy
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from relflow.errors import DataError, SchemaError, UnknownIdError
from relflow.io.streams import source
from relflow.pipeline.databases.database import Database, get_yaml_path
from relflow.pipeline.databases.sources import list_directory_tables
from relflow.pipeline.featurization.engine import Queries
from relflow.pipeline.pipeline import Pipeline

# The number of entities whose features are compared with those of training.
DRIFT_SAMPLE_SIZE = 512


def apply_text_options(database: object, encoding: str | None, sheet: str | None) -> object:
    """Return a database source whose files are read with `encoding` and `sheet`."""
    if encoding is None and sheet is None:
        return database

    def open_file(path: object) -> object:
        if not isinstance(path, Path):
            return path
        return source(path, encoding=encoding, sheet=sheet if path.suffix.lower() == ".xlsx" else None)

    if yaml_path := get_yaml_path(database):
        declared = Database.from_yaml(yaml_path)
        for table in declared.tables.values():
            table.source = open_file(table.source)
        return declared
    if not isinstance(database, str | os.PathLike) or not os.path.isdir(database):
        raise SchemaError(
            "encoding and sheet apply only to a database that is a directory or a YAML file. Remove them."
        )
    return {name: open_file(path) for name, path in list_directory_tables(Path(database)).items()}


def convert_keys(ids: Sequence[object], dtype: pl.DataType) -> pl.Series:
    """Convert ids to values that compare with keys of `dtype`. An id that can equal no such key becomes null."""
    text = pl.Series([str(value) for value in ids], dtype=pl.String)
    if dtype.is_integer() and any("." in value for value in text):
        text = text.str.replace(r"\.0*$", "")
    # Key matching itself compares text with dates, UUIDs and decimals.
    return text.cast(dtype, strict=False) if dtype.is_integer() or dtype.is_float() else text


class BoundPipeline:
    """A copy of `pipeline` that keeps the indices of one database. Tables are read from `database` on first use."""

    def __init__(self, pipeline: Pipeline, database: object) -> None:
        if isinstance(database, Database):  # Its tables cache their rows, which may be stale.
            database = {name: table.source for name, table in database.tables.items()}
        self.pipeline, self.fitted = copy.copy(pipeline), pipeline._get_fitted()
        self.database = Database.from_schema(self.fitted.database_schema, database)
        self.task_rows = self.pipeline._open_database(self.database)

    def parse_ids(self, ids: Sequence[object]) -> list[object]:
        """Return `ids` in the type of the entity table's keys."""
        if len(self.task_rows.entities) > 1:
            columns = [*self.task_rows.entities, "as_of"]
            raise SchemaError(f"This task has several entity columns, so it takes rows with {columns}, not ids.")
        ((column, table),) = self.task_rows.entities.items()
        keys = convert_keys(ids, self.task_rows.store.get_keys(table).dtype).to_list()
        if None in keys:
            row = keys.index(None)
            raise UnknownIdError(
                f"The table {table!r} has no row with the key {ids[row]!r:.80}.", field=column, row=row
            )
        return keys

    def parse_time(self, at: str | None) -> str | int | None:
        """Return `at` as an integer if it is digits and the database's times are steps or Unix time."""
        is_numeric_axis = not self.fitted.axis.is_calendar or self.fitted.axis.unix_unit
        is_int64 = at is not None and re.fullmatch(r"-?[0-9]{1,19}", at) and abs(int(at)) < 2**63
        return int(str(at)) if is_numeric_axis and is_int64 else at

    def predict(self, rows: object = None, at: str | None = None, ids: Sequence[object] | None = None) -> pa.Table:
        return self.pipeline.predict(self.database, rows, self.parse_time(at), ids)

    def warm_up(self) -> pa.Table:
        """Read every table, build the indices and score one row, whose result is returned."""
        task_rows, store = self.task_rows, self.task_rows.store
        for table in store.tables.values():
            table.read()
        for name in task_rows.entities.values():
            if store.get_keys(name).is_empty():
                raise DataError(f"The entity table {name!r} has no rows. Check the database.")
        is_dated = any(table.time for table in store.tables.values())
        cutoffs = np.array([task_rows.end_of_data if is_dated else self.fitted.trained_until])
        return self.predict(task_rows.to_frame(Queries(dict.fromkeys(task_rows.entities, np.array([0])), cutoffs)))

    def detect_drift(self) -> pa.Table | None:
        """Compare a sample of the population with training. None if it is empty or no distributions were saved."""
        with suppress(DataError, SchemaError, RuntimeError):
            population = self.task_rows.select_population(self.task_rows.end_of_data)
            sample = population.take(slice(None, None, len(population) // DRIFT_SAMPLE_SIZE + 1))
            records = self.pipeline.build_records(self.database, self.task_rows.to_frame(sample))
            return self.pipeline.model.detect_drift(records)
        return None
