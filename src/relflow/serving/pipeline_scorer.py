"""Scoring the ids in a request with a pipeline, and reloading its database."""

import gc
import threading
from collections.abc import Hashable, Sequence
from itertools import chain

import pyarrow as pa

from relflow.errors import DataError, suggest_name
from relflow.io.python_to_arrow import check_records
from relflow.pipeline.pipeline import Pipeline
from relflow.serving.bound_pipeline import BoundPipeline, apply_text_options
from relflow.serving.json_format import parse_json_body
from relflow.serving.metrics import PipelineMetrics
from relflow.serving.responses import Response, logger
from relflow.serving.scorer import REQUEST_ERRORS, Hooks, Job, Scorer
from relflow.serving.settings import Settings

SELECTORS = ("id", "ids", "rows")


class PipelineScorer(Scorer):
    metrics: PipelineMetrics
    has_id_route = True

    def __init__(self, pipeline: Pipeline, database: object, settings: Settings, hooks: Hooks, version: str) -> None:
        super().__init__(settings, hooks, version)
        self.pipeline, self.database_source, self.reload_lock = pipeline, database, threading.Lock()
        self.metrics = PipelineMetrics(pipeline.model._model_state)
        self.load_database()

    def load_database(self) -> None:
        """Read and index the database, and only then replace the data that requests use."""
        database = apply_text_options(self.database_source, self.settings.encoding, self.settings.sheet)
        bound = BoundPipeline(self.pipeline, database)
        result_schema, drift = bound.warm_up().schema, bound.detect_drift()
        self.bound, self.result_schema = bound, result_schema
        self.metrics.load_time.set_to_current_time()
        if drift is not None:
            self.metrics.publish_drift(drift)

    def reload_database(self) -> bool:
        """Return whether the database was reloaded. A failure is logged, and leaves the earlier data in use."""
        with self.reload_lock:
            try:
                self.load_database()
            except REQUEST_ERRORS:
                self.metrics.reload_failures.inc()
                logger.exception("The database could not be reloaded, so the earlier data is still served.")
                return False
            collect_garbage()
        return True

    def parse_request(self, job: Job) -> Hashable:
        query_at = job.get_parameter("at")
        body = (
            parse_json_body(job.body, self.settings, keeps_all_keys=True)
            if job.path_id is None
            else {"id": job.path_id}
        )
        if not isinstance(body, dict):
            raise DataError('The body must be a JSON object, such as {"ids": [17, 42]}.')
        for key in body.keys() - {*SELECTORS, "at"}:
            hint = suggest_name(key[:80], SELECTORS) or " It takes id, ids or rows, and at."
            raise DataError(f"The body has the unknown key {key!r:.80}.{hint}", field=key[:80])
        if len(selectors := body.keys() - {"at"}) != 1:
            raise DataError("The body needs exactly one of the keys id, ids and rows.")
        selector, at = selectors.pop(), body.get("at", query_at)
        if at is not None and (type(at) not in (str, int) or selector == "rows"):
            raise DataError("at must be one time, and cannot be combined with rows, which have as_of.", field="at")
        job.at, job.is_single = None if at is None else str(at), selector == "id"
        values = [body["id"]] if job.is_single else body[selector]
        if not isinstance(values, list):
            raise DataError(f"{selector} must be an array.", field=selector)
        self.settings.check_limit("max_records", len(values), f"The number of {selector}")
        if selector == "rows":
            check_records(values, 0)  # The pipeline would open a list of strings as files.
            job.records, job.has_rows = values, True
            return job
        for row, value in enumerate(values):
            if type(value) not in (str, int, float):
                raise DataError(f"The id {value!r:.80} must be a string or a number.", field=selector, row=row)
        job.records = self.bound.parse_ids(values)
        return job.at

    def predict_group(self, jobs: Sequence[Job]) -> pa.Table:
        values = list(chain.from_iterable(job.records for job in jobs))
        if not values:
            return self.result_schema.empty_table()
        table = self.bound.predict(values) if jobs[0].has_rows else self.bound.predict(at=jobs[0].at, ids=values)
        self.metrics.count_batch(len(values))
        return table

    def build_response(self, job: Job, table: pa.Table, start: int) -> Response:
        table = self.apply_postprocessors(table.slice(start, len(job.records)))
        return self.encode_rows(self.iter_row_slices(table), as_object=job.is_single)


def collect_garbage() -> None:
    """Free a replaced database, whose indices form reference cycles and may have been frozen at startup."""
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()
    gc.collect()
    if was_frozen:
        gc.freeze()
