"""Measure records per second in training and prediction for each datatype, over whole calls.

    python benchmarks/datatypes.py [TYPE ...] [--peer PATH]

A record has eight input fields of the datatype, a list of up to sixteen items with two more, and a target of that
datatype. With --peer, each cell also gives the speedup over that release.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from common import create_parser, fit_model, measure_seconds, print_table_header, print_table_row, run_in_subprocess

import relflow as rf

BATCH_SIZE = 128
VOCABULARY = np.array([f"word{index}" for index in range(200)])
TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
INPUT_NAMES = [f"x{index}" for index in range(8)]


def generate_lists(rng: np.random.Generator, size: int, max_length: int, generate_items: Callable) -> pa.ListArray:
    offsets = np.append(0, rng.integers(1, max_length + 1, size).cumsum()).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, generate_items(offsets[-1]))


def generate_labels(rng: np.random.Generator, size: int, label_count: int = 200) -> pa.Array:
    return pa.array(VOCABULARY[:label_count]).take(rng.integers(label_count, size=size))


def generate_timestamps(rng: np.random.Generator, size: int) -> pa.Array:
    return pa.array(rng.integers(1_700_000_000, 1_800_000_000, size), pa.timestamp("s"))


# datatype name: (options, function that generates a column)
WORKLOADS = {
    "Number": ({}, lambda rng, size: pa.array(rng.normal(size=size))),
    "Quantile": ({}, lambda rng, size: pa.array(rng.lognormal(size=size))),
    "Boolean": ({}, lambda rng, size: pa.array(rng.random(size) < 0.3)),
    "Category": ({}, generate_labels),
    "Enum": ({"values": tuple(VOCABULARY[:10].tolist())}, lambda rng, size: generate_labels(rng, size, 10)),
    "Cluster": ({"bounds": 8}, generate_labels),
    "Set": ({}, lambda rng, size: generate_lists(rng, size, 5, lambda count: generate_labels(rng, count, 50))),
    "Hash": ({}, lambda rng, size: pa.array(rng.integers(1_000_000, size=size))),
    "DateParts": ({"dateparts": ["day_of_week", "hour_of_day"]}, generate_timestamps),
    "Time": ({}, generate_timestamps),
    "Vector": ({"n_dim": 16}, lambda rng, size: pa.FixedSizeListArray.from_arrays(rng.random(size * 16, "f"), 16)),
    "Text": ({"model": TEXT_ENCODER, "encoder_pooling": "mean"}, generate_labels),
}


def generate_table(type_name: str, record_count: int) -> pa.Table:
    rng, generate_column = np.random.default_rng(record_count), WORKLOADS[type_name][1]

    def generate_events(count: int) -> pa.StructArray:
        return pa.StructArray.from_arrays([generate_column(rng, count) for _ in "ab"], ["a", "b"])

    events = generate_lists(rng, record_count, 16, generate_events)
    columns = {name: generate_column(rng, record_count) for name in [*INPUT_NAMES, "y"]}
    return pa.table({**columns, "events": events, "flag": rng.random(record_count) < 0.5})


def build_model(type_name: str) -> rf.Model:
    datatype, options = getattr(rf, type_name), WORKLOADS[type_name][0]
    events = rf.Branch(length=16, a=datatype(**options), b=datatype(**options))
    inputs = {name: datatype(**options) for name in INPUT_NAMES}
    # Some datatypes have no prediction output, so every model also has a Boolean target.
    return rf.Model.xs(**inputs, events=events, y=datatype(mask=True, **options), flag=rf.Boolean(mask=True))


def measure_rate(type_name: str, process_table: Callable[[pa.Table], object], target_seconds: float) -> float:
    """Return records per second, growing the table until one call takes about `target_seconds`."""
    record_count = BATCH_SIZE
    while (seconds := measure_seconds(process_table, generate_table(type_name, record_count))) < 0.7 * target_seconds:
        record_count = BATCH_SIZE * int(np.ceil(record_count * min(target_seconds / seconds, 8) / BATCH_SIZE))
    return record_count / seconds


def measure_datatype(type_name: str, seconds: float) -> dict[str, float]:
    if not hasattr(rf, type_name):  # relflow 0.4.0 has no Time.
        return {}
    warm_up_table = generate_table(type_name, BATCH_SIZE)

    def fit_epoch(table: pa.Table) -> rf.Model:
        return fit_model(build_model(type_name), table, warm_up_table[:16], max_epochs=1, batch_size=BATCH_SIZE)

    model = fit_epoch(warm_up_table)  # Excludes imports and downloads from the measurements.
    model.predict(warm_up_table)
    return {
        "train": measure_rate(type_name, fit_epoch, seconds),
        "predict": measure_rate(type_name, lambda table: model.predict(table, batch_size=1024), seconds),
    }


def main() -> None:
    parser = create_parser(__doc__, has_peer=True)
    parser.add_argument("types", nargs="*", choices=WORKLOADS, help="default: all")
    parser.add_argument("--seconds", type=float, default=2.0, help="duration of one measurement (default: 2)")
    arguments = parser.parse_args()
    print_table_header("Datatype", "Training, records/s", "Prediction, records/s")
    for type_name in arguments.types or WORKLOADS:
        call = measure_datatype, type_name, arguments.seconds
        rates = run_in_subprocess(*call)
        peer_rates = run_in_subprocess(*call, peer=arguments.peer) if arguments.peer else {}
        speedups = {name: f" ({rates[name] / rate:.2f}x)" for name, rate in peer_rates.items()}
        print_table_row(type_name, *(f"{rate:,.0f}{speedups.get(name, '')}" for name, rate in rates.items()))


if __name__ == "__main__":
    main()
