"""Prometheus metrics. With several workers, prometheus_client sums them through files."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from relflow.encoding.records import EncodedRecords
from relflow.evaluation.drift import DriftAccumulator
from relflow.inference.predict import Chunk, count_unseen
from relflow.schema.masks import Stage, ValueState
from relflow.serialization.model_state import ModelState
from relflow.serving.responses import ERROR_DESCRIPTIONS

LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)
FIELD_COUNTERS = {
    "values": "Values read, nulls included",
    "nulls": "Null values",
    "unseen": "Labels unseen in training",
}
# Scored chunks are counted together, since counting costs nearly as much for one record as for hundreds.
MAX_BUFFERED_CHUNKS, MAX_BUFFERED_ITEMS = 128, 1 << 15


class Metrics(Collector):
    """The metrics of every server. Subclasses add those of a model or a pipeline."""

    def __init__(self, model_state: ModelState) -> None:
        self.model_state, self.registry = model_state, CollectorRegistry()
        requests = self.make_counter("requests", "Prediction requests answered", "status")
        self.requests = {status: requests.labels(status) for status in (200, *ERROR_DESCRIPTIONS)}
        self.latency = Histogram(
            "relflow_request_seconds", "Time to answer", buckets=LATENCY_BUCKETS, registry=self.registry
        )
        self.records = self.make_counter("records", "Records scored")
        self.batches = self.make_counter("batches", "Batches of requests scored")
        self.drift_score = self.make_gauge("field_drift_score", "Distance from the training distribution", "field")
        self.drifted = self.make_gauge("field_drifted", "1 if the drift score is significant", "field")

    def make_counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"relflow_{name}", description, labels, registry=self.registry)

    def make_gauge(self, name: str, description: str, *labels: str) -> Gauge:
        return Gauge(f"relflow_{name}", description, labels, registry=self.registry, multiprocess_mode="mostrecent")

    def count_response(self, status: int, seconds: float) -> None:
        self.requests[status].inc()
        self.latency.observe(seconds)

    def count_batch(self, record_count: int) -> None:
        self.batches.inc()
        self.records.inc(record_count)

    def publish_drift(self, drift: pa.Table) -> None:
        """Set the drift gauges from a table in the format of `Model.detect_drift`."""
        addresses = {address.dotted: address for address in self.model_state.schema.nodes}
        for row in drift.to_pylist():
            self.drift_score.labels(addresses[row["field"]]).set(row["score"])
            self.drifted.labels(addresses[row["field"]]).set(row["drifted"])

    def flush(self) -> None:
        """Count whatever is buffered."""

    def collect(self) -> Iterable[Metric]:
        self.flush()
        is_multiprocess = "PROMETHEUS_MULTIPROC_DIR" in os.environ
        families = list((MultiProcessCollector(None) if is_multiprocess else self.registry).collect())
        for family in families:
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
        return [*families, *iter_share_gauges(families)]


class ModelMetrics(Metrics):
    """Adds counts and drift for each input field."""

    def __init__(self, model_state: ModelState, drift_window: int) -> None:
        super().__init__(model_state)
        self.field_counters = {
            name: self.make_counter(f"field_{name}", description, "field")
            for name, description in FIELD_COUNTERS.items()
        }
        for address in model_state.network.layout.get_read_plan(Stage.predict).leaves:
            for counter in self.field_counters.values():
                counter.labels(address)
        self.drift, self.drift_window, self.min_drift_records = DriftAccumulator(model_state), drift_window, 1
        self.buffer: list[Chunk] = []
        self.buffered_item_count = 0
        self.lock = threading.Lock()

    def add_chunks(self, chunks: Sequence[Chunk], item_count: int) -> None:
        self.count_batch(sum(len(chunk.records) for chunk in chunks))
        with self.lock:
            self.buffer += chunks
            self.buffered_item_count += item_count
        if len(self.buffer) >= MAX_BUFFERED_CHUNKS or self.buffered_item_count >= MAX_BUFFERED_ITEMS:
            self.flush()

    def flush(self) -> None:
        with self.lock:
            chunks, self.buffer, self.buffered_item_count = self.buffer, [], 0
            if chunks := [chunk for chunk in chunks if len(chunk.records)]:
                merged = chunks[0]._replace(records=EncodedRecords.concat([chunk.records for chunk in chunks]))
                self.count_fields(merged)
                self.update_drift(merged.records)

    def count_fields(self, chunk: Chunk) -> None:
        for level in chunk.records.levels.values():
            for address, column in level.columns.items():
                self.field_counters["values"].labels(address).inc(len(level))
                if column.states is not None:
                    null_count = int(np.count_nonzero(column.states == ValueState.null))
                    self.field_counters["nulls"].labels(address).inc(null_count)
        for address, (unseen_count, _) in count_unseen(chunk).items():
            self.field_counters["unseen"].labels(address).inc(unseen_count)

    def update_drift(self, records: EncodedRecords) -> None:
        self.drift.add(records)
        if self.drift.record_count >= self.min_drift_records:
            self.publish_drift(self.drift.to_table())
        if self.drift.record_count >= self.drift_window:
            # The gauges keep this window's scores until the next window has a tenth of its records.
            self.drift, self.min_drift_records = DriftAccumulator(self.model_state), self.drift_window // 10


class PipelineMetrics(Metrics):
    """Adds the age of the data and the failed reloads."""

    def __init__(self, model_state: ModelState) -> None:
        super().__init__(model_state)
        self.load_time = self.make_gauge("data_loaded_timestamp_seconds", "When the database was last read")
        self.reload_failures = self.make_counter("reload_failures", "Reloads that failed and kept the earlier data")


def iter_share_gauges(families: Sequence[Metric]) -> Iterator[Metric]:
    """Yield each field's nulls and unseen labels as shares of its values."""
    counts = {
        family.name.removeprefix("relflow_field_"): {sample.labels["field"]: sample.value for sample in family.samples}
        for family in families
        if family.name.startswith("relflow_field_")
    }
    for name in ("nulls", "unseen") if "values" in counts else ():
        gauge = GaugeMetricFamily(
            f"relflow_field_{name}_share", f"{FIELD_COUNTERS[name]}, as a share", labels=["field"]
        )
        for field, count in counts[name].items():
            gauge.add_metric([field], count / max(counts["values"].get(field, 0), 1))
        yield gauge
