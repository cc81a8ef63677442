"""Measure scalability on synthetic records. Exits with 1 if the subcommand's target is missed.

    python benchmarks/scale.py stream             # fit one epoch and score 5 million records from Parquet
    python benchmarks/scale.py long               # score one record of 100,000 items with 63 short ones
    python benchmarks/scale.py labels             # a training step with 1 million labels, against 100
    python benchmarks/scale.py wide --peer PATH   # train on 500 fields; the target applies to relflow 0.4.0
    python benchmarks/scale.py processes          # two single-threaded processes against one
    python benchmarks/scale.py startup            # 2 million records to the first step, on two processes and on one

--size replaces the number in the comment, or the record count of `processes`. Each measurement runs in its own
process. Peak memory is read from /proc, so this needs Linux.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from common import IS_RELFLOW_0_4, create_parser, fit_model, measure_seconds, read_memory_gigabytes, run_in_subprocess

import relflow as rf

FIT_OPTIONS = {"enable_progress_bar": False, "accelerator": "cpu", "verbose": False}
ROWS_PER_FILE, IN_MEMORY_ROWS = 100_000, 500_000
AUC_METRIC = ".y/validate.auc.content"


def generate_event_records(record_count: int, seed: int = 0, lengths: list[int] | None = None) -> pa.Table:
    """Return records of about 20 items. The target is the sign of their mean amount plus noise."""
    rng = np.random.default_rng(seed)
    item_counts = rng.poisson(19, record_count) + 1 if lengths is None else np.array(lengths)
    offsets = np.concatenate([[0], item_counts.cumsum()])
    amounts = rng.normal(size=offsets[-1])
    items = pa.StructArray.from_arrays([amounts, rng.integers(1000, size=len(amounts))], ["amount", "shop"])
    signal = np.add.reduceat(amounts, offsets[:-1]) / item_counts + rng.normal(0, 0.1, record_count)
    return pa.table({"items": pa.ListArray.from_arrays(offsets, items), "y": signal > 0})


def build_event_model() -> rf.Model:
    return rf.Model.xs(items=rf.Branch(amount=rf.Number, shop=rf.Category), y=rf.Boolean(mask=True))


def measure_step_seconds(model: rf.Model, train: pa.Table, validate: pa.Table, **options: object) -> np.ndarray:
    """Return the intervals between the ends of training steps, which include collation."""
    from lightning.pytorch import Callback

    class StepTimer(Callback):
        def on_train_batch_end(self, *_: object) -> None:
            end_times.append(time.perf_counter())

    end_times = []
    fit_model(model, train, validate, callbacks=[StepTimer()], log_every_n_steps=10**9, accelerator="cpu", **options)
    return np.diff(end_times)


# Measurements. Each runs in its own process and temporary working directory.


def measure_fit_and_score(record_count: int, parquet_directory: str | None) -> dict[str, float]:
    """Fit and score the files in `parquet_directory`, or an in-memory table if it is None."""
    build_event_model().fit(generate_event_records(256), max_epochs=1, **FIT_OPTIONS)  # Excludes import time.
    data, model = parquet_directory or generate_event_records(record_count), build_event_model()
    validate = generate_event_records(2000, seed=10**6)
    fit_seconds = measure_seconds(model.fit, data, validate=validate, max_epochs=1, batch_size=512, **FIT_OPTIONS)
    writer = rf.Writer("scores")
    score_seconds = measure_seconds(model.predict, data, flat=True, callbacks=writer, return_predictions=False)
    assert pq.read_metadata("scores/rank-0.parquet").num_rows == record_count
    durations = {"fit": fit_seconds, "score": score_seconds, "total": fit_seconds + score_seconds}
    rates = {f"{name} records/s": record_count / seconds for name, seconds in durations.items()}
    return rates | {"GB": read_memory_gigabytes(), "auc": model.history[-1][AUC_METRIC]}


def measure_long_record(item_count: int) -> dict[str, float]:
    model = build_event_model().fit(generate_event_records(512), max_epochs=1, **FIT_OPTIONS)
    records = generate_event_records(64, lengths=[20] * 63 + [item_count])
    return {"seconds": measure_seconds(model.predict, records), "GB": read_memory_gigabytes()}


def measure_label_step(label_count: int, row_count: int, role: str) -> dict[str, float]:
    rng = np.random.default_rng(0)
    ids = rng.permutation(row_count) % label_count
    table = pa.table({"id": ids, "x": rng.normal(size=row_count), "y": rng.random(row_count) < 0.5})
    model = rf.Model.xs(id=rf.Category(mask=role == "target"), x=rf.Number, y=rf.Boolean(mask=True))
    durations = measure_step_seconds(model, table, table[:16], batch_size=128, max_steps=300)
    return {"ms": 1000 * statistics.median(durations[len(durations) // 4 :])}


def measure_wide_training(field_count: int) -> dict[str, float]:
    """Train on `field_count` inputs, half Number and half Category."""
    rng, batch_size, number_count = np.random.default_rng(0), 128, field_count // 2
    row_count = batch_size * (6 if IS_RELFLOW_0_4 else 60)
    numbers = {f"n{index}": rng.normal(size=row_count) for index in range(number_count)}
    labels = {f"c{index}": rng.integers(20, size=row_count).astype(str) for index in range(field_count - number_count)}
    table = pa.table(numbers | labels | {"y": numbers["n0"] > 0})
    inputs = {name: rf.Number() for name in numbers} | {name: rf.Category() for name in labels}
    model = rf.Model.xs(fields=inputs | {"y": rf.Boolean(mask=True)})
    durations = measure_step_seconds(model, table, table[:16], batch_size=batch_size, max_epochs=1)
    return {"records/s": batch_size / statistics.median(durations)}


def measure_distributed_training(record_count: int, devices: int) -> dict[str, float]:
    model, batch_size = build_event_model(), 512
    train, validate = generate_event_records(record_count), generate_event_records(10_000, seed=1)
    durations = measure_step_seconds(model, train, validate, batch_size=batch_size, max_epochs=1, devices=devices)
    return {"records/s": batch_size * devices / durations.mean(), "auc": model.history[-1][AUC_METRIC]}


def measure_first_step(parquet_directory: str, devices: int) -> dict[str, float]:
    """Time reading, splitting and encoding, from when the processes have met to the start of the first step."""
    from lightning.pytorch import Callback, Trainer

    class StartupTimer(Callback):
        def setup(self, trainer: Trainer, *_: object, **__: object) -> None:
            trainer.strategy.barrier()
            self.start_times = time.perf_counter(), time.process_time()

        def on_train_batch_start(self, trainer: Trainer, *_: object) -> None:
            elapsed = torch.tensor(np.subtract((time.perf_counter(), time.process_time()), self.start_times))
            if devices > 1:
                torch.distributed.all_reduce(elapsed, torch.distributed.ReduceOp.MAX)
            result["seconds"], result["CPU seconds of the slowest rank"] = elapsed.tolist()

    result = {}
    pa.set_cpu_count(1)
    options = {"max_steps": 1, "limit_val_batches": 1, "devices": devices, "callbacks": [StartupTimer()]}
    build_event_model().fit(parquet_directory, **options, **FIT_OPTIONS)
    return result


def run_measurement(function: Callable, *arguments: object, peer: Path | None = None) -> dict[str, float]:
    result = run_in_subprocess(function, *arguments, peer=peer)
    print(f"{function.__name__}{arguments}: " + ", ".join(f"{name} {value:,.3f}" for name, value in result.items()))
    return result


# Subcommands. Each returns whether its target was met.


def write_event_files(directory: str, record_count: int) -> None:
    for file_index, start in enumerate(range(0, record_count, ROWS_PER_FILE)):
        records = generate_event_records(min(ROWS_PER_FILE, record_count - start), file_index)
        pq.write_table(records, Path(directory, f"{file_index:05}.parquet"))


def check_streaming(size: int = 5_000_000) -> bool:
    with tempfile.TemporaryDirectory() as directory:
        write_event_files(directory, size)
        streamed = run_measurement(measure_fit_and_score, size, directory)
    in_memory = run_measurement(measure_fit_and_score, min(size, IN_MEMORY_ROWS), None)
    ratio = streamed["total records/s"] / in_memory["total records/s"]
    print(f"{streamed['GB']:.2f} GB (target: under 2), at {ratio:.0%} of the in-memory rate (target: 70%)")
    return streamed["GB"] < 2 and ratio >= 0.7


def check_long_record(size: int = 100_000) -> bool:
    result = run_measurement(measure_long_record, size)
    print(f"{result['seconds']:.2f} s (target: under 5) and {result['GB']:.2f} GB (target: under 2)")
    return result["seconds"] < 5 and result["GB"] < 2


def check_large_vocabulary(size: int = 1_000_000) -> bool:
    ratios, row_count = [], max(size, 40_000)
    for role in ("input", "target"):
        large, small = (run_measurement(measure_label_step, count, row_count, role)["ms"] for count in (size, 100))
        ratios.append(large / small)
        print(f"As the {role}: {ratios[-1]:.2f} times the step with 100 labels (target: at most 1.5)")
    return max(ratios) <= 1.5


def check_wide_schema(size: int = 500, peer: Path | None = None) -> bool:
    rate = run_measurement(measure_wide_training, size)["records/s"]
    if peer is None:
        print("Pass --peer to compare with another release.")
        return True
    speedup = rate / run_measurement(measure_wide_training, size, peer=peer)["records/s"]
    print(f"{speedup:.1f} times the peer (target: 20 times relflow 0.4.0)")
    return speedup >= 20


def check_distributed_training(size: int = 300_000) -> bool:
    os.environ["OMP_NUM_THREADS"] = "1"  # Inherited by the subprocesses.
    single, distributed = (run_measurement(measure_distributed_training, size, devices) for devices in (1, 2))
    speedup, auc_change = distributed["records/s"] / single["records/s"], distributed["auc"] - single["auc"]
    print(f"{speedup:.2f} times one process (target: 1.6), with AUC {auc_change:+.4f} (target: at least -0.005)")
    return speedup >= 1.6 and auc_change >= -0.005


def check_distributed_startup(size: int = 2_000_000) -> bool:
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as directory:
        write_event_files(directory, size)
        single, distributed = (run_measurement(measure_first_step, directory, devices) for devices in (1, 2))
    speedup, cpu_speedup = (single[name] / distributed[name] for name in single)
    print(f"{speedup:.2f} times as soon as one process (target: 1.6), and {cpu_speedup:.2f} times by CPU time")
    return speedup >= 1.6


SUBCOMMANDS = {
    "stream": check_streaming,
    "long": check_long_record,
    "labels": check_large_vocabulary,
    "wide": check_wide_schema,
    "processes": check_distributed_training,
    "startup": check_distributed_startup,
}


def main() -> None:
    parser = create_parser(__doc__, has_peer=True)
    parser.add_argument("subcommand", choices=SUBCOMMANDS)
    parser.add_argument("--size", type=int)
    options = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}
    subcommand = options.pop("subcommand")
    if "peer" in options and subcommand != "wide":
        parser.error(f"--peer applies only to the subcommand wide, not to {subcommand}.")
    sys.exit(0 if SUBCOMMANDS[subcommand](**options) else 1)


if __name__ == "__main__":
    main()
