"""Scoring the records in a request with a model."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import chain

import numpy as np
import polars as pl
import pyarrow as pa
from pydantic import BaseModel, ValidationError

from relflow.datatypes.base import make_struct_array
from relflow.errors import DataError
from relflow.inference import predict
from relflow.io.cursor import normalize_array
from relflow.io.processors import preprocess_in_order
from relflow.io.projection import is_roles_column
from relflow.io.python_to_arrow import check_records
from relflow.io.sources import check_column, get_column_names, read_columns
from relflow.model import Model
from relflow.schema.address import ROOT
from relflow.schema.masks import Stage
from relflow.serving.arrow_format import encode_arrow_stream, parse_arrow_body
from relflow.serving.json_format import parse_json_body
from relflow.serving.metrics import ModelMetrics
from relflow.serving.responses import ARROW, JSON, Response
from relflow.serving.scorer import Hooks, Job, Row, Scorer, concat_checked
from relflow.serving.settings import Settings

# The temporary column that gives the record of each row of flat output.
RECORD_INDEX = "relflow.record"
FLAT_VALUES = {"": True, "true": True, "1": True, "false": False, "0": False}


class ModelScorer(Scorer):
    metrics: ModelMetrics
    content_types = (JSON, ARROW)

    def __init__(self, model: Model, settings: Settings, hooks: Hooks, version: str) -> None:
        super().__init__(settings, hooks, version)
        self.model_state = model._prepare_inference()
        self.read_plan = self.model_state.network.layout.get_read_plan(Stage.predict)
        self.metrics = ModelMetrics(self.model_state, settings.drift_window)
        self.has_hooks = bool(self.has_processors or hooks.request_model or hooks.response_model)
        self.has_item_targets = any(target.parent != ROOT for target in self.model_state.schema.decodes)
        self.retains_all = settings.retain == ("*",)
        # Predicting no records gives the result's types, and fails at startup if a setting is invalid.
        retain = () if self.retains_all else settings.retain
        self.result_schema = model.predict([], (), retain=retain, flat=settings.flat).schema

    def is_cost_bounded(self, jobs: Sequence[Job]) -> bool:
        return not self.has_hooks and all(job.content_type == JSON for job in jobs)

    def parse_request(self, job: Job) -> Hashable:
        flat = job.get_parameter("flat")
        job.flat = self.settings.flat if flat is None else FLAT_VALUES.get(flat.lower(), flat)
        if job.content_type == JSON:
            self.parse_json_records(job)
        else:
            job.records = parse_arrow_body(job.body, self.settings)
        if self.hooks.preprocessors:
            job.records = self.apply_preprocessors(job.records) if len(job.records) else []
        if self.settings.retain and not self.echoes_retained(job):
            job.retained = read_columns(job.records, self.list_retained_names(job.records))
        # Tables share a batch only with others of the same types, so that no column is promoted.
        return job.flat, None if isinstance(job.records, list) else job.records.schema

    def parse_json_records(self, job: Job) -> None:
        settings = self.settings
        parsed = parse_json_body(job.body, settings, keeps_all_keys=bool(settings.retain or self.has_processors))
        if not isinstance(parsed, dict | list):
            raise DataError("The body must be a JSON object, or an array of objects.")
        job.is_single = isinstance(parsed, dict)
        job.records = [parsed] if job.is_single else parsed
        if not job.is_single:
            settings.check_limit("max_records", len(parsed), "The number of records")
            check_records(job.records, 0)  # `iter_chunks` would open a list of strings as files.
        if self.hooks.request_model:
            job.records = list(iter_validated(job.records, self.hooks.request_model))
        if settings.retain and self.has_processors:
            check_integer_range(job.records, get_column_names(job.records) if self.retains_all else settings.retain)

    def apply_preprocessors(self, records: list[Row] | pa.Table) -> pa.Table:
        states = {address: stats.state for address, stats in self.model_state.field_stats.items()}
        context = {"strata": Stage.predict, "schema": self.model_state.schema, "encoding_context": states}
        try:
            tables = preprocess_in_order(self.hooks.preprocessors, records, self.read_plan.projection, context)
        except pl.exceptions.PolarsError as error:
            raise DataError(f"The records cannot be preprocessed: {str(error).splitlines()[0]}") from None
        if tables and not tables[0].num_columns:
            raise DataError("Row 0 has no fields to preprocess.", row=0)
        return concat_checked(tables, len(records))

    def echoes_retained(self, job: Job) -> bool:
        """Return whether retained values bypass Arrow, whose integers have at most 64 bits."""
        return job.content_type == JSON and not self.has_processors

    def list_retained_names(self, records: list[Row] | pa.Table) -> Sequence[str]:
        column_names = get_column_names(records)
        if self.retains_all:
            return [name for name in column_names if not is_roles_column(name)]
        for name in self.settings.retain if len(records) else ():
            check_column(name, column_names, column_names)
        return self.settings.retain

    def predict_group(self, jobs: Sequence[Job]) -> pa.Table:
        settings, flat, parts = self.settings, jobs[0].flat, [job.records for job in jobs]
        records = list(chain.from_iterable(parts)) if isinstance(parts[0], list) else pa.concat_tables(parts)
        chunks, item_count = [], 0
        for chunk in predict.iter_chunks(self.model_state, records, Stage.predict, ()):
            item_count += sum(map(len, chunk.records.levels.values())) - len(chunk.records)
            settings.check_limit("max_items", item_count, "The number of list items")
            if item_count > settings.max_record_items and len(chunk.records):
                counts = chunk.records.count_items() - 1
                row = chunk.flattened.start + int(counts.argmax())
                settings.check_limit("max_record_items", counts.max(), f"The number of list items in row {row}", row)
            if self.has_item_rows(flat):
                chunk.retained[RECORD_INDEX] = pa.array(np.arange(len(chunk.records)) + chunk.flattened.start)
            chunks.append(chunk)
        tables = [
            predict.predict_chunk(self.model_state, chunk, settings.max_batch_size, flat, settings.threshold)
            for chunk in chunks
        ]
        self.metrics.add_chunks(chunks, item_count + len(records))
        return predict.concat_tables(tables)

    def has_item_rows(self, flat: bool | str) -> bool:
        """Return whether a record may have any number of result rows, as opposed to exactly one."""
        if flat and isinstance(flat, str):
            return predict.find_branch(self.model_state, flat) != ROOT
        return bool(flat) and self.has_item_targets

    def build_response(self, job: Job, table: pa.Table, start: int) -> Response:
        record_count, record_indices = len(job.records), None
        if self.has_item_rows(job.flat):
            indices = table[RECORD_INDEX].to_numpy() - start
            first, stop = indices.searchsorted([0, record_count])
            table, record_indices = table.drop_columns(RECORD_INDEX).slice(first, stop - first), indices[first:stop]
        elif len(table) > record_count:
            table = table.slice(start, record_count)
        if job.retained:
            table = prepend_retained(table, job, record_indices)
        table = self.apply_postprocessors(table)
        if job.content_type == ARROW:
            metadata = {predict.VERSION_KEY: self.model_state.version}
            return Response(200, encode_arrow_stream(table.replace_schema_metadata(metadata)), ARROW)
        slices = self.iter_row_slices(table)
        if self.settings.retain and self.echoes_retained(job) and (names := self.list_retained_names(job.records)):
            records = job.records if record_indices is None else [job.records[index] for index in record_indices]
            slices = iter_echoed_rows(slices, iter(records), names, table.column_names if job.flat else None)
        return self.encode_rows(slices, as_object=job.is_single and record_indices is None)


def get_flat_name(name: str, result_names: Sequence[str]) -> str:
    return f"{name}_input" if name in result_names else name


def prepend_retained(table: pa.Table, job: Job, record_indices: np.ndarray | None) -> pa.Table:
    """Add the job's retained columns to its results, in the layout of `Model.predict`."""
    if not job.flat:
        return table.add_column(0, "inputs", make_struct_array(job.retained))
    columns = [normalize_array(column) for column in job.retained.values()]
    columns = columns if record_indices is None else [column.take(record_indices) for column in columns]
    names = [get_flat_name(name, table.column_names) for name in job.retained]
    return pa.table([*columns, *table.columns], [*names, *table.column_names])


def iter_echoed_rows(
    slices: Iterator[list[Row]], records: Iterator[Row], names: Sequence[str], flat_names: Sequence[str] | None
) -> Iterator[list[Row]]:
    """Like `prepend_retained`, for rows as dicts. `records` has one record for each row."""
    keys = names if flat_names is None else [get_flat_name(name, flat_names) for name in names]
    for rows in slices:
        retained = [dict(zip(keys, map(next(records).get, names), strict=True)) for _ in rows]
        yield [
            ({"inputs": values} if flat_names is None else values) | row
            for values, row in zip(retained, rows, strict=True)
        ]


def check_integer_range(records: list[Row], names: Sequence[str]) -> None:
    """Reject a retained integer that conversion to Arrow would round."""
    for row, record in enumerate(records):
        for name in names:
            if type(value := record.get(name)) is int and not -(2**63) <= value < 2**64:
                message = f"Row {row}, {name} is an integer of over 64 bits, which processors cannot hold."
                raise DataError(f"{message} Send it as a string.", field=name, row=row)


def iter_validated(records: list[Row], request_model: type[BaseModel]) -> Iterator[Row]:
    for row, record in enumerate(records):
        try:
            yield request_model.model_validate(record).model_dump()
        except ValidationError as error:
            detail = error.errors()[0]
            path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in detail["loc"])[1:]
            raise DataError(f"Row {row}{path and ', '}{path}: {detail['msg']}.", field=path or None, row=row) from None
