"""Measure training, batch prediction and single-record prediction, optionally against another release.

    python benchmarks/speed.py [--peer PATH] [--repeats 3] [TASK_DIRECTORY ...]

It runs three generated workloads and the packaged flights, then each task directory, and prints a Markdown table.
A task directory contains train.parquet and a task.json with `target` (a dotted name) and `fields`, which maps each
name to a datatype's name or to `{"length": n, "fields": {...}}`.

Each measurement runs in its own process and covers whole calls, with encoding and output. With --peer the two
releases run alternately. Cells are medians over the repeats, with the speedup over the peer in parentheses, and the
last row has the geometric means of the speedups. Peak memory is read from /proc, so this needs Linux.
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import (
    create_parser,
    declare_fields,
    fit_model,
    generate_records,
    measure_seconds,
    print_table_header,
    print_table_row,
    read_json,
    read_memory_gigabytes,
    run_in_subprocess,
)

import relflow as rf

RECORD_COUNT = 16_000
WARM_UP_RECORD_COUNT = 256
RATE_NAMES = ("train", "predict", "single_record")


def describe_arrow_type(dtype: pa.DataType) -> dict | str:
    """Return the entry of `fields` for an Arrow type."""
    if pa.types.is_list(dtype) or pa.types.is_large_list(dtype):
        return {"length": 64, "fields": {field.name: describe_arrow_type(field.type) for field in dtype.value_type}}
    if pa.types.is_temporal(dtype):
        return "DateParts"
    if pa.types.is_integer(dtype) or pa.types.is_floating(dtype):
        return "Number"
    return "Boolean" if pa.types.is_boolean(dtype) else "Category"


def write_workloads(output_directory: Path) -> list[Path]:
    """Write the built-in workloads as task directories, and return their paths."""
    event = {"at": "DateParts", "amount": "Number", "location": "Category"}
    line = {"product": "Category", "count": "Number", "price": "Number"}
    basket = event | {"lines": {"length": 16, "fields": line}}
    workloads = {
        "table": ({f"x{i}": "Number" if i % 3 else "Category" for i in range(20)} | {"y": "Boolean"}, "y"),
        "events": ({"events": {"length": 48, "fields": event | {"y": "Boolean"}}}, "events.y"),
        "baskets": ({"baskets": {"length": 48, "fields": basket}, "y": "Boolean"}, "y"),
    }
    rng = np.random.default_rng(0)
    tables = {
        name: pa.Table.from_struct_array(generate_records(fields, RECORD_COUNT, rng))
        for name, (fields, _) in workloads.items()
    }
    tables["flights"] = rf.datasets.flights().drop_columns("tailnum").replace_schema_metadata()
    workloads["flights"] = (
        {field.name: describe_arrow_type(field.type) for field in tables["flights"].schema},
        "delayed",
    )
    for name, (fields, target) in workloads.items():
        (output_directory / name).mkdir()
        (output_directory / name / "task.json").write_text(json.dumps({"fields": fields, "target": target}))
        pq.write_table(tables[name], output_directory / name / "train.parquet")
    return [output_directory / name for name in workloads]


def measure_throughput(run_epochs: Callable[[pa.Table, int], None], records: pa.Table, min_seconds: float) -> float:
    """Return records per second, growing the input of `run_epochs(records, epoch_count)` until it takes min_seconds."""
    record_count = WARM_UP_RECORD_COUNT
    while True:
        subset, epoch_count = records.slice(0, record_count), max(record_count // len(records), 1)
        seconds = measure_seconds(run_epochs, subset, epoch_count)
        if seconds > min_seconds:
            return len(subset) * epoch_count / seconds
        record_count = int(record_count * max(2, 1.3 * min_seconds / seconds))


def measure_workload(directory: str, min_seconds: float, fit_options: dict) -> dict[str, float]:
    """Return each of RATE_NAMES in records per second, and the peak memory."""
    config = read_json(Path(directory, "task.json"))
    records = pq.read_table(Path(directory, "train.parquet"))
    records = records.take(np.random.default_rng(0).permutation(len(records))[:RECORD_COUNT])
    model = None

    def train_epochs(subset: pa.Table, epoch_count: int) -> None:
        nonlocal model
        model = rf.Model.xs(fields=declare_fields(config["fields"], config["target"]))
        fit_model(model, subset, records.slice(0, 16), max_epochs=epoch_count, early_stopping=False, **fit_options)

    def predict_epochs(subset: pa.Table, epoch_count: int) -> None:
        for _ in range(epoch_count):
            model.predict(subset, batch_size=fit_options["batch_size"])

    train_epochs(records.slice(0, WARM_UP_RECORD_COUNT), 1)  # Excludes import time from the measurements.
    train_rate = measure_throughput(train_epochs, records, min_seconds)
    if fit_options["accelerator"] == "cuda":
        model.to("cuda")
    predict_rate = measure_throughput(predict_epochs, records, min_seconds)
    latency = statistics.median(measure_seconds(model.predict, [row]) for row in records.slice(0, 100).to_pylist())
    rates = dict(zip(RATE_NAMES, (train_rate, predict_rate, 1 / latency), strict=True))
    return rates | {"gigabytes": read_memory_gigabytes()}


def measure_releases(directory: Path, arguments: argparse.Namespace) -> list[dict[str, float]]:
    """Return the median measurements of the current release, followed by those of the peer if there is one."""
    peers = [None, arguments.peer] if arguments.peer else [None]
    fit_options = {"accelerator": arguments.device, "batch_size": arguments.batch_size}
    if arguments.precision:
        fit_options["precision"] = arguments.precision
    call = measure_workload, str(directory.absolute()), arguments.seconds, fit_options
    rounds = [[run_in_subprocess(*call, peer=peer) for peer in peers] for _ in range(arguments.repeats)]
    return [
        {name: statistics.median(run[name] for run in runs) for name in runs[0]} for runs in zip(*rounds, strict=True)
    ]


def main() -> None:
    parser = create_parser(__doc__, has_peer=True)
    parser.add_argument("directories", nargs="*", type=Path, metavar="TASK_DIRECTORY")
    parser.add_argument("--repeats", type=int, default=1, help="runs of each release on each workload (default: 1)")
    parser.add_argument("--seconds", type=float, default=4.0, help="minimum duration of a measurement (default: 4)")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--precision", help="the training precision, such as bf16-mixed")
    parser.add_argument("--tasks-only", action="store_true", help="skip the built-in workloads")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error(f"--repeats must be at least 1, but is {arguments.repeats}.")
    speedups = []

    memory_title = "Peak GB: ours, the peer's" if arguments.peer else "Peak GB"
    print_table_header("Workload", "Training, records/s", "Prediction, records/s", "One record, ms", memory_title)
    with tempfile.TemporaryDirectory() as workload_directory:
        workloads = [] if arguments.tasks_only else write_workloads(Path(workload_directory))
        for directory in [*workloads, *arguments.directories]:
            results = measure_releases(directory, arguments)
            rates = results[0]
            cells = [f"{rates['train']:,.0f}", f"{rates['predict']:,.0f}", f"{1000 / rates['single_record']:.2f}"]
            if arguments.peer:
                speedups.append([rates[name] / results[1][name] for name in RATE_NAMES])
                cells = [f"{cell} ({speedup:.2f}x)" for cell, speedup in zip(cells, speedups[-1], strict=True)]
            print_table_row(directory.name, *cells, ", ".join(f"{result['gigabytes']:.2f}" for result in results))
    if speedups:
        means = (statistics.geometric_mean(column) for column in zip(*speedups, strict=True))
        print_table_row("Geometric mean", *(f"{mean:.2f}x" for mean in means), "")


if __name__ == "__main__":
    main()
