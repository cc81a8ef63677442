"""Code that the benchmarks share: synthetic records, schemas, timing, subprocesses and Markdown tables.

`--peer` also runs the benchmarks on relflow 0.4.0, so they use only syntax that its Python supports.
"""

import argparse
import importlib
import inspect
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa

import relflow as rf

IS_RELFLOW_0_4 = not hasattr(rf, "Time")
RESULT_FILE = "result.json"


def create_parser(description: str | None, has_peer: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if has_peer:
        help_text = "a checkout of another release, or a Python interpreter that has one, such as relflow 0.4.0"
        parser.add_argument("--peer", type=parse_peer, metavar="PATH", help=help_text)
    return parser


def parse_peer(argument: str) -> Path:
    """Return the absolute path of an interpreter, or of the directory that contains the package `relflow`."""
    path = Path(argument).absolute()  # Not resolve(): a virtual environment's interpreter is a symbolic link.
    if path.is_file():
        return path
    for directory in (path / "src", path):
        if (directory / "relflow" / "__init__.py").is_file():
            return directory
    raise argparse.ArgumentTypeError(f"{argument} is neither a Python interpreter nor a relflow source directory.")


def start_subprocess(
    function: Callable, arguments: Iterable, directory: str, peer: Path | None = None, **popen_options: object
) -> subprocess.Popen:
    """Call a benchmark's top-level `function` with JSON `arguments`, in a new process that runs in `directory`."""
    interpreter = peer if peer and peer.is_file() else sys.executable
    environment = dict(os.environ)
    if peer:
        environment["PYTHONPATH"] = str(peer) if peer.is_dir() else ""
    module_name = Path(inspect.getfile(function)).stem
    command = [interpreter, Path(__file__).absolute(), module_name, function.__name__, json.dumps(list(arguments))]
    return subprocess.Popen(command, cwd=directory, env=environment, text=True, **popen_options)


def run_in_subprocess(function: Callable, *arguments: object, peer: Path | None = None) -> dict[str, float]:
    """Return `function(*arguments)` from a new process, which has its own peak memory and temporary directory."""
    with tempfile.TemporaryDirectory() as directory:
        process = start_subprocess(
            function, arguments, directory, peer, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )
        _, error_output = process.communicate()
        if process.returncode:
            sys.exit(f"{error_output}\n{function.__name__}{arguments} exited with status {process.returncode}.")
        return json.loads(Path(directory, RESULT_FILE).read_text())


def read_memory_gigabytes(counter: str = "VmHWM", pid: int | str = "self") -> float:
    """Return a counter of /proc/PID/status in GiB: by default this process's peak resident memory. Linux only."""
    # getrusage() is unsuitable: a child process inherits its parent's ru_maxrss.
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{counter}:")[2].split()[0]) / 2**20


def measure_seconds(function: Callable, *arguments: object, **options: object) -> float:
    """Return the wall time of one call."""
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def fit_model(model: rf.Model, train: pa.Table, validate: pa.Table, **options: object) -> rf.Model:
    """Fit without console output, on any release."""
    with tempfile.TemporaryDirectory() as directory:
        # relflow 0.4.0 writes checkpoints, and its default precision of bf16 is slow on a CPU.
        defaults = {"precision": "32-true", "checkpoint_dir": directory} if IS_RELFLOW_0_4 else {"verbose": False}
        model.fit(rf.ArrowDataModule(train=train, validate=validate), enable_progress_bar=False, **defaults | options)
    return model


def generate_records(fields: dict, record_count: int, rng: np.random.Generator) -> pa.StructArray:
    """Return random records with gamma-distributed numbers, Pareto-distributed labels and log-normal list lengths."""
    columns = {}
    for name, field_type in fields.items():
        if isinstance(field_type, dict):
            max_length = field_type["length"]
            lengths = rng.lognormal(np.log(max_length / 5), 0.8, record_count).clip(1, max_length).astype(np.int32)
            items = generate_records(field_type["fields"], int(lengths.sum()), rng)
            columns[name] = pa.ListArray.from_arrays(np.r_[0, lengths.cumsum()].astype(np.int32), items)
        elif field_type == "Category":
            columns[name] = pa.array((rng.pareto(0.4, record_count) % 1000).astype(int).astype(str))
        elif field_type == "DateParts":
            columns[name] = pa.array(rng.integers(1_700_000_000, 1_730_000_000, record_count), pa.timestamp("s"))
        elif field_type == "Boolean":
            columns[name] = pa.array(rng.random(record_count) < 0.25)
        else:
            columns[name] = pa.array(rng.gamma(2, 10, record_count))
    return pa.StructArray.from_arrays(list(columns.values()), list(columns))


def declare_fields(fields: dict, target: str) -> dict:
    """Return schema nodes for `fields`, with the dotted name `target` masked.

    `fields` maps each name to a datatype's name, or to `{"length": n, "fields": {...}}` for a branch. "DateParts"
    stands for any timestamp, and the timestamp named `as_of` is the cutoff.
    """
    nodes = {}
    for name, field_type in fields.items():
        if isinstance(field_type, dict):
            children = declare_fields(field_type["fields"], target.removeprefix(f"{name}."))
            nodes[name] = rf.Branch(length=field_type["length"], overflow="tail", fields=children)
        elif field_type != "DateParts":
            nodes[name] = getattr(rf, field_type)(mask=name == target)
        elif IS_RELFLOW_0_4:  # It has no datatype for elapsed time.
            nodes[name] = rf.DateParts(dateparts=["hour_of_day", "day_of_week"])
        else:
            nodes[name] = rf.Time(cutoff=name == "as_of")
    return nodes


def read_json(path: Path) -> dict:
    return json.loads(path.read_text(encoding="utf-8"))


def print_table_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_table_header(*titles: str) -> None:
    print_table_row(*titles)
    print("|---" * len(titles) + "|", flush=True)


def main() -> None:
    """The entry point of `start_subprocess`."""
    module_name, function_name, arguments = sys.argv[1:]
    result = getattr(importlib.import_module(module_name), function_name)(*json.loads(arguments))
    if os.environ.get("LOCAL_RANK", "0") == "0":  # Distributed training runs this command once per rank.
        Path(RESULT_FILE).write_text(json.dumps(result))


if __name__ == "__main__":
    main()
