"""What serving a model and serving a pipeline share: grouping requests, isolating failures and encoding results."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import polars as pl
import pyarrow as pa
from pydantic import BaseModel

from relflow.errors import DataError, suggest_name
from relflow.inference.predict import concat_tables
from relflow.io.file_writers import encode_json, iter_rows
from relflow.io.processors import Processor, apply_processors
from relflow.serving.metrics import Metrics
from relflow.serving.responses import JSON, Response, convert_exception
from relflow.serving.settings import Settings

# Rows become Python objects about this many Arrow bytes at a time, which bounds memory and releases the GIL.
JSON_SLICE_BYTES = 1 << 16
MIN_ROWS_TO_SLICE = 8
# A Polars panic is not an `Exception`, and must not stop the queue either.
REQUEST_ERRORS = (Exception, pl.exceptions.PanicException)

type Row = dict[str, object]


@dataclass(eq=False, slots=True)
class Job:
    """One request, from its body to its response."""

    body: bytes
    content_type: str
    query: list[tuple[str, str]]
    # What follows /predict/ in the path of a GET request.
    path_id: str | None = None
    # The parsed input: dicts, ids or an Arrow table.
    records: Any = None
    # Whether the response is one object instead of an array.
    is_single: bool = False
    # For a model: the output layout, and the columns to copy into it.
    flat: bool | str = False
    retained: dict[str, pa.Array] = field(default_factory=dict)
    # For a pipeline: whether `records` are rows with their own cutoffs, or else ids to score at `at`.
    has_rows: bool = False
    at: str | None = None
    response: Response = field(init=False)

    def get_parameter(self, name: str) -> str | None:
        """Return the query parameter `name`, and reject any other."""
        for other, _ in self.query:
            if other != name:
                hint = suggest_name(other[:80], [name])
                raise DataError(f"The only query parameter is {name}, not {other!r:.80}.{hint}")
        return self.query[-1][1] if self.query else None


@dataclass
class Hooks:
    """The user's code that runs on each request."""

    preprocessors: Sequence[Processor] = ()
    postprocessors: Sequence[Processor] = ()
    request_model: type[BaseModel] | None = None
    response_model: type[BaseModel] | None = None


class Scorer(ABC):
    """Gives jobs their responses. Jobs of one group share a prediction call, and nothing else."""

    metrics: Metrics
    content_types: tuple[str, ...] = (JSON,)
    has_id_route = False

    def __init__(self, settings: Settings, hooks: Hooks, version: str) -> None:
        self.settings, self.hooks, self.version = settings, hooks, version
        self.has_processors = bool(hooks.preprocessors or hooks.postprocessors)

    @abstractmethod
    def parse_request(self, job: Job) -> Hashable:
        """Fill in the job's input, and return the key of its group."""

    @abstractmethod
    def predict_group(self, jobs: Sequence[Job]) -> pa.Table:
        """Predict the concatenated records of `jobs`."""

    @abstractmethod
    def build_response(self, job: Job, table: pa.Table, start: int) -> Response:
        """Encode the part of the group's `table` for `job`, whose first record has the index `start`."""

    def is_cost_bounded(self, jobs: Sequence[Job]) -> bool:
        """Return whether the size of the bodies bounds the time that scoring `jobs` takes."""
        return False

    def score_jobs(self, jobs: Sequence[Job]) -> None:
        groups: dict[Hashable, list[Job]] = {}
        for job in jobs:
            try:
                groups.setdefault(self.parse_request(job), []).append(job)
            except REQUEST_ERRORS as error:
                job.response = convert_exception(error)
        pending = list(groups.values())
        while pending:
            group = pending.pop()
            bounds = [0, *accumulate(len(job.records) for job in group)]
            try:
                table = self.predict_group(group)
            except REQUEST_ERRORS as error:
                if len(group) == 1:
                    group[0].response = convert_exception(error)
                elif isinstance(error, DataError) and error.row is not None and 0 <= error.row < bounds[-1]:
                    # The failing job is retried alone, so that its error counts rows from its own first record.
                    pending += [[group.pop(bisect_right(bounds, error.row) - 1)], group]
                else:
                    pending += [group[: len(group) // 2], group[len(group) // 2 :]]
                continue
            for job, start in zip(group, bounds, strict=False):
                try:
                    job.response = self.build_response(job, table, start)
                except REQUEST_ERRORS as error:
                    job.response = convert_exception(error)

    def apply_postprocessors(self, table: pa.Table) -> pa.Table:
        if not self.hooks.postprocessors or not len(table):
            return table
        return concat_checked(apply_processors(self.hooks.postprocessors, table), len(table))

    def iter_row_slices(self, table: pa.Table) -> Iterator[list[Row]]:
        row_count = len(table)
        step = row_count if row_count < MIN_ROWS_TO_SLICE else row_count * JSON_SLICE_BYTES // (table.nbytes + 1)
        for start in range(0, row_count, step := max(step, 1)):
            part = table if step >= row_count else table.slice(start, step)
            if self.has_processors:  # Their columns may have any type, such as nanosecond timestamps.
                yield [dict(zip(part.column_names, values, strict=True)) for values in iter_rows([part])]
            else:
                yield part.to_pylist()

    def encode_rows(self, slices: Iterator[list[Row]], *, as_object: bool) -> Response:
        """Return the rows as a JSON array or, with `as_object`, the only row."""
        if response_model := self.hooks.response_model:
            slices = (
                [response_model.model_validate(row).model_dump(mode="json", by_alias=True) for row in rows]
                for rows in slices
            )
        parts = [encode_json(rows)[1:-1] for rows in slices]
        return Response(200, parts[0] if as_object else b"[%b]" % b",".join(parts))


def concat_checked(tables: list[pa.Table], expected_rows: int) -> pa.Table:
    """Concatenate the output of processors, which must have as many rows as their input."""
    if (row_count := sum(map(len, tables))) != expected_rows:
        raise RuntimeError(f"A served processor must keep every row, but returned {row_count} for {expected_rows}.")
    return concat_tables(tables)
