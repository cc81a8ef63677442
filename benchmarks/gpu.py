"""Check a GPU's predictions against the CPU's, then measure its training and prediction rates.

    python benchmarks/gpu.py [--peer PATH] [--runners gpu cpu peer]

The presets xs and md run on short and long histories: on the GPU, on two CPU threads and, with --peer, with another
release on the same GPU. Rates cover whole calls, with encoding and output. The last table compares the accuracy and
the duration of a default fit, since the GPU's default batch is larger than the CPU's.
"""

import os
import sys
import time

import numpy as np
import pyarrow as pa
import torch
from common import (
    create_parser,
    declare_fields,
    fit_model,
    generate_records,
    print_table_header,
    print_table_row,
    run_in_subprocess,
)
from speed import measure_throughput

import relflow as rf

PRESETS = ("xs", "md")
# The maximum list length and the number of records. Mean lengths are about 9 and 66.
HISTORIES = {"short": (32, 100_000), "long": (256, 50_000)}
TEST_RECORD_COUNT = 10_000
MAX_PROBABILITY_ERROR = 1e-3
# The device, and the batch size. For this release, these are the defaults for that many records.
RUNNERS = {"gpu": ("cuda", 2048), "cpu": ("cpu", 128), "peer": ("cuda", 256)}


def describe_fields(max_length: int) -> dict:
    event = {"at": "DateParts", "amount": "Number", "location": "Category"}
    return {"segment": "Category", "events": {"length": max_length, "fields": event}, "y": "Boolean"}


def generate_labeled_records(max_length: int, record_count: int) -> pa.Table:
    """Return records whose label is a noisy function of the amounts at the commonest location."""
    rng = np.random.default_rng(0)
    table = pa.Table.from_struct_array(generate_records(describe_fields(max_length), record_count, rng))
    events = table["events"].combine_chunks()
    is_common = events.values.field("location").to_numpy(zero_copy_only=False) == "0"
    deviations = (events.values.field("amount").to_numpy() - 20) * is_common
    signal = np.add.reduceat(deviations, events.offsets.to_numpy()[:-1])
    labels = 2 * signal / signal.std() + rng.logistic(size=record_count) > 1
    return table.drop_columns("y").append_column("y", pa.array(labels))


def create_model(preset: str, max_length: int) -> rf.Model:
    return getattr(rf.Model, preset)(fields=declare_fields(describe_fields(max_length), "y"))


def measure_prediction_error() -> dict[str, float]:
    """Return the largest difference between a GPU's probabilities and the CPU's, over presets and histories."""
    errors = []
    for preset, (max_length, _) in zip(PRESETS, HISTORIES.values(), strict=True):
        records = generate_labeled_records(max_length, 2000)
        model = create_model(preset, max_length).fit(records, max_epochs=3, accelerator="cuda", verbose=False)
        cpu, gpu = (model.to(device).predict(records[:300], flat=True)["y_probability"] for device in ("cpu", "cuda"))
        errors.append(float(np.abs(cpu.to_numpy() - gpu.to_numpy()).max()))
    return {"error": max(errors)}


def measure_rates(preset: str, max_length: int, records: pa.Table, runner: str, min_seconds: float) -> list[float]:
    """Return the training and prediction rates in records per second."""
    (device, batch_size), model = RUNNERS[runner], None

    def train_epochs(subset: pa.Table, epoch_count: int) -> None:
        nonlocal model
        options = {"max_epochs": epoch_count, "batch_size": batch_size, "accelerator": device, "early_stopping": False}
        model = fit_model(create_model(preset, max_length), subset, records.slice(0, 16), **options)

    def predict_epochs(subset: pa.Table, epoch_count: int) -> None:
        for _ in range(epoch_count):
            model.predict(subset, batch_size=batch_size)

    train_epochs(records.slice(0, 64), 1)  # Excludes imports and the device's initialization.
    train_rate = measure_throughput(train_epochs, records, min_seconds)
    model.to(device)
    return [train_rate, measure_throughput(predict_epochs, records, min_seconds / 2)]


def measure_runner(runner: str, min_seconds: float) -> dict[str, list[float]]:
    rates = {}
    for history, (max_length, record_count) in HISTORIES.items():
        records = generate_labeled_records(max_length, record_count)
        for preset in PRESETS:
            rates[f"{preset}, {history}"] = measure_rates(preset, max_length, records, runner, min_seconds)
    return rates


def measure_default_fit(device: str) -> dict[str, float]:
    max_length, record_count = HISTORIES["short"]
    records = generate_labeled_records(max_length, record_count + TEST_RECORD_COUNT)
    create_model("xs", max_length).fit(records[:256], max_steps=1, accelerator=device, verbose=False)
    start = time.perf_counter()
    model = create_model("xs", max_length).fit(records[:record_count], accelerator=device, verbose=False)
    seconds = time.perf_counter() - start
    (metrics,) = model.test(records[record_count:], accelerator=device, verbose=False)
    return {"seconds": seconds, "epochs": len(model.history), "auc": metrics[".y/test.auc.content"]}


def run_on(runner: str, *call: object, peer: object = None) -> dict:
    """Run a call in a subprocess, which has two threads for the CPU runner and all cores otherwise."""
    os.environ["OMP_NUM_THREADS"] = os.environ["POLARS_MAX_THREADS"] = "2" if runner == "cpu" else str(os.cpu_count())
    return run_in_subprocess(*call, peer=peer if runner == "peer" else None)


def main() -> None:
    parser = create_parser(__doc__, has_peer=True)
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, default=list(RUNNERS))
    parser.add_argument("--seconds", type=float, default=4.0, help="minimum duration of a measurement (default: 4)")
    arguments = parser.parse_args()
    runners = [runner for runner in arguments.runners if runner != "peer" or arguments.peer]
    if "gpu" in runners:
        if not torch.cuda.is_available():
            sys.exit("PyTorch finds no CUDA device. Pass --runners cpu for the CPU's rates alone.")
        error = run_on("gpu", measure_prediction_error)["error"]
        print(f"{torch.cuda.get_device_name()}: probabilities differ from the CPU's by at most {error:.1e}.\n")
        if not error <= MAX_PROBABILITY_ERROR:
            sys.exit(f"The difference exceeds {MAX_PROBABILITY_ERROR}.")

    print_table_header("Preset, history", "Runner", "Training, records/s", "Prediction, records/s")
    for runner in runners:
        for name, rates in run_on(runner, measure_runner, runner, arguments.seconds, peer=arguments.peer).items():
            print_table_row(name, runner, *(f"{rate:,.0f}" for rate in rates))
    print()
    print_table_header("Default fit of xs, short", "Seconds", "Epochs", "Test AUC")
    for runner in runners:
        if runner != "peer":
            result = run_on(runner, measure_default_fit, RUNNERS[runner][0])
            print_table_row(runner, f"{result['seconds']:.1f}", result["epochs"], f"{result['auc']:.4f}")


if __name__ == "__main__":
    main()
