"""Real processes on the CPU. They start slowly, so each launch runs many scenarios. This file is their script."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from lightning.pytorch import Callback

import relflow as rf
from relflow.datatypes.stats import dump_field_stats
from relflow.encoding import spill
from relflow.serialization import container
from relflow.training import sharding

RANK = int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", 0)))
ROWS = 193  # Batches of 32 leave the second process an empty last one.


def make_records(count=ROWS, start=0):
    ids, x = np.arange(start, start + count), np.random.default_rng(start).normal(size=count)
    items = [[{"x": value}] * (1 + row % 3) for row, value in enumerate(x)]
    # Only even rows ask for `rare`, so the second process never has that target.
    return pa.table({"id": ids, "items": items, "y": x > 0, "rare": x, "ask": ids % 2 == 0, "kind": ids % 5})


def make_rare_target():
    return rf.Number(mask=rf.Mask(query="ask", reconstruct=True))


def make_model(**fields):
    return rf.Model.xs(id=rf.Category, items=rf.Branch(x=rf.Number), y=rf.Boolean(mask=True), **fields)


class BatchRecorder(Callback):
    """Records the ids that this process trained on, batch by batch, and its last weights."""

    def __init__(self, prefix):
        self.prefix, self.ids = prefix, []

    def on_train_batch_end(self, trainer, module, outputs, task, index):
        self.ids.append(task.records.levels["/"].columns["/id"].raw.tolist())

    def on_train_end(self, trainer, module):
        weights = sum(float(weight.detach().double().abs().sum()) for weight in module.parameters())
        Path(f"{self.prefix}-{trainer.global_rank}.json").write_text(json.dumps([self.ids, weights]))


class InterruptAtStep(Callback):
    def on_train_batch_end(self, trainer, module, outputs, task, index):
        if trainer.is_global_zero and trainer.global_step == 6:
            os.killpg(0, signal.SIGINT)  # As a terminal does. The test gives each run a process group of its own.


def fit_and_save(name, model, data, **options):
    options = {"validate": make_records(41, 5000), "max_epochs": 2, "batch_size": 32, "verbose": False} | options
    model.fit(data, callbacks=[BatchRecorder(name), *options.pop("callbacks", [])], **options)
    model.save(f"{name}-{RANK}.rf")
    return model


def capture_error(call):
    with pytest.raises(ValueError) as caught:
        call()
    return f"{type(caught.value).__name__}: {caught.value}"


def run_basic_scenario(**options):
    fit_and_save(
        "first", make_model(), make_records(), devices=1, num_nodes=1, max_epochs=1
    )  # Before the processes meet.
    model = fit_and_save(
        "plain",
        make_model(rare=make_rare_target(), kind=rf.Cluster(bounds=(2, 4), mask=True)),
        "train.parquet",
        **options,
    )
    results = {"metrics": model.validate(make_records(41, 5000), verbose=False, **options)[0]}
    model.predict(make_records(), retain="id", flat=True, callbacks=rf.Writer("scores"), return_predictions=False)
    bad = [*make_records().to_pylist(), {"id": 0, "items": [{"x": "oops"}], "y": True}]
    results["error"] = capture_error(lambda: make_model().fit(bad, **options))
    return results


def run_scenarios(**options):
    results = run_basic_scenario(**options)
    fit_and_save(
        "rare_only",
        rf.Model.xs(id=rf.Category, items=rf.Branch(x=rf.Number), rare=make_rare_target()),
        make_records(),
        **options,
    )

    # Each process would be given other records by this source, and its labels outgrow dense tables.
    sizes, own = iter([100, 17_000]), 100_000 * RANK
    model = make_model(copy=rf.Category(query="also", mask=True))

    def read_growing_source():
        return (table := make_records(next(sizes), own)).append_column("also", table["id"])

    validation = make_records(41).append_column("also", make_records(41)["id"])
    fit_and_save(
        "growing",
        model,
        read_growing_source,
        validate=validation,
        batch_size=4096,
        accumulate_grad_batches=2,
        **options,
    )

    spill.MEMORY_BYTES, spill.BLOCK_BYTES = 1000, 500
    for name, epochs, directory in (("uninterrupted", 3, None), ("partial", 1, "saved"), ("resumed", 3, "saved")):
        fit_and_save(
            name, make_model(), make_records(), validate=None, max_epochs=epochs, checkpoint_dir=directory, **options
        )
    if RANK == 0:  # One process may go on alone.
        fit_and_save("alone", make_model(), make_records(), devices=1, num_nodes=1, max_epochs=1)
    fit_and_save("interrupted", make_model(), make_records(), callbacks=[InterruptAtStep()], max_epochs=50, **options)
    return results


def make_mixed_records(count=300):
    """The second half has labels, magnitudes, nulls and list lengths that the first half lacks."""
    rng, start = np.random.default_rng(0), datetime(2024, 1, 1)
    return [
        {
            "id": row,
            "as_of": start + timedelta(days=row),
            "shop": f"shop {row // 40 + row % 3}",
            "tags": [f"tag {row // 30}", f"tag {9 - row % 7}"],
            "size": ["small", "large"][row % 2],
            "amount": None if row == count - 1 else rng.normal() * (1 + row) + row,
            "vector": rng.normal(row, size=2).tolist(),
            "items": [{"at": start + timedelta(days=row - age), "x": age} for age in range(3 + row // 100, 0, -1)],
            "weight": row % 5 * (row > 9),
            "y": row % 3 == 0,
        }
        for row in range(count)
    ]


class LearningNumber(rf.Number):
    def learn(self, values, state):
        super().learn(values, state)


def make_mixed_model(has_cutoff=False, amount_type=rf.Number):
    return rf.Model.xs(
        id=rf.Category,
        as_of=rf.Time(cutoff=True) if has_cutoff else rf.DateParts(dateparts=["day_of_week"]),
        shop=rf.Category,
        tags=rf.Set,
        size=rf.Enum(values=["large", "small"]),
        amount=amount_type,
        rank=rf.Quantile(query="amount"),
        vector=rf.Vector(n_dim=2),
        items=rf.Branch(at=rf.Time, x=rf.Number),
        y=rf.Boolean(mask=True),
    )


# For each way to split: the arguments of `make_mixed_model`, and those of `fit`.
SHARDED_FITS = {
    "content": ({}, {}),
    "group": ({}, {"group": "shop"}),
    "cutoff": ({"has_cutoff": True}, {}),
    "given": ({}, {"validate": "mixed"}),
    "unmergeable": ({"amount_type": LearningNumber}, {}),
}


def fit_mixed_model(name, data="mixed", **options):
    """Return the model, and the ids that this process read from the training source."""
    read_ids = []

    @rf.preprocess(scope="partition")
    def record_ids(frame, strata):
        read_ids.extend(frame["id"] if strata == "train" else [])
        return frame

    model_options, fit_options = SHARDED_FITS[name]
    options = {"validate": None, "weight": "weight", "max_epochs": 1, "batch_size": 128} | fit_options | options
    return make_mixed_model(**model_options).fit(data, preprocess=record_ids, verbose=False, **options), read_ids


def run_sharded_scenario(**options):
    results = {}
    spill.MEMORY_BYTES, sharding.MIN_SHARD_ROWS = 20_000, 1
    for name in SHARDED_FITS:
        model, results[name] = fit_mixed_model(name, callbacks=[BatchRecorder(name)], **options)
        model.save(f"{name}-{RANK}.rf")
    for name, epochs, directory in (("uninterrupted", 2, None), ("partial", 1, "saved"), ("resumed", 2, "saved")):
        model, _ = fit_mixed_model("content", max_epochs=epochs, checkpoint_dir=directory, **options)
        model.save(f"{name}-{RANK}.rf")
    results["error"] = capture_error(lambda: fit_mixed_model("content", "faulty.parquet", **options))
    Path(f"sharded-{RANK}.json").write_text(json.dumps(results))


def write_mixed_sources(directory):
    records = make_mixed_records()
    (directory / "mixed").mkdir()
    for index, rows in enumerate((records[:70], records[70:220], records[220:])):
        pq.write_table(pa.Table.from_pylist(rows), directory / "mixed" / f"{index}.parquet", row_group_size=50)
    records[251]["size"] = "medium"
    pq.write_table(pa.Table.from_pylist(records), directory / "faulty.parquet")


def flatten_stats(value, path=""):
    """Yield each scalar of dumped statistics with its path."""
    if isinstance(value, pa.Array | np.ndarray):
        value = value.tolist()
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten_stats(member, f"{path}.{key}")
    elif not path.endswith("typical_loss"):
        yield path, value


def check_sharded_scenario(directory):
    first, second = (json.loads((directory / f"sharded-{rank}.json").read_text()) for rank in (0, 1))
    assert first["error"] == second["error"] and first["error"].startswith("DataError: Row 251")
    for name in SHARDED_FITS:
        boundary = 300 if name == "unmergeable" else 150
        assert (first[name], second[name]) == (list(range(boundary)), list(range(boundary, 300)))
        model, (expected, _) = load_common_model(directory, name), fit_mixed_model(name)
        # These include how often training presented each label, so they also test the ids in the encoded records.
        actual_stats, expected_stats = (
            dict(flatten_stats(dump_field_stats(each.field_stats))) for each in (model, expected)
        )
        assert actual_stats == pytest.approx(expected_stats)
        first_ids, second_ids = (np.concatenate(batches) for batches in read_batch_ids(directory, name))
        assert len(first_ids) - len(second_ids) in (0, 1)
    resumed, uninterrupted = (load_common_model(directory, name) for name in ("resumed", "uninterrupted"))
    records = make_mixed_records()
    assert resumed.predict(records, preprocess=()) == uninterrupted.predict(records, preprocess=())


def run_spawn_scenario(**options):
    fit_and_save(
        "interrupted",
        make_model(rare=make_rare_target()),
        "train.parquet",
        callbacks=[InterruptAtStep()],
        max_epochs=50,
        **options,
    )


def launch_processes(directory, scenario, environments=({},)):
    pq.write_table(make_records(), directory / "train.parquet", row_group_size=50)
    variables = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    variables["RES_OPTIONS"] = "attempts:0"  # PyTorch's rendezvous would ask DNS for the name of 127.0.0.1.
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, scenario], cwd=directory, env=variables | environment, start_new_session=True
        )
        for environment in environments
    ]
    try:
        assert [process.wait(240) for process in processes] == [0] * len(processes)
        # Under devices=2 the second process may outlive the first.
        for _ in range(600):
            if (directory / "results-0.json").exists() == (directory / "results-1.json").exists():
                break
            time.sleep(0.1)
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def read_batch_ids(directory, name):
    """Each process's batches of ids, once their weights are known to agree."""
    (first, weights), (second, others) = (
        json.loads((directory / f"{name}-{rank}.json").read_text()) for rank in (0, 1)
    )
    assert weights == others and len(first) == len(second)
    return first, second


def load_common_model(directory, name):
    """The model of a fit, once both processes are known to have saved the same one."""
    first, second = (container.read_container(directory / f"{name}-{rank}.rf", "model") for rank in (0, 1))
    assert compute_checksum(first) == compute_checksum(second)
    return rf.Model.load(directory / f"{name}-0.rf")


def compute_checksum(content):
    tensors = {}
    return container.compute_checksum(json.dumps(container.pack_value(content, tensors)), tensors)


def check_basic_scenario(directory):
    results, other = (json.loads((directory / f"results-{rank}.json").read_text()) for rank in (0, 1))
    assert json.dumps(results) == json.dumps(other)
    assert results["error"].startswith("DataError") and f"Row {ROWS}" in results["error"] and "oops" in results["error"]

    first, second = read_batch_ids(directory, "plain")
    assert second[3] == [] and sorted(np.concatenate(first[:4] + second[:4])) == list(range(ROWS))
    assert set(np.concatenate(first)).isdisjoint(np.concatenate(second))
    model = load_common_model(directory, "plain")
    assert rf.Category.counts(model, "id") == dict.fromkeys(range(ROWS), 2)
    assert sum(rf.Boolean.counts(model, "y").values()) == 2 * ROWS
    alone = model.validate(make_records(41, 5000), verbose=False)[0]
    assert results["metrics"] == pytest.approx(alone, rel=1e-4, abs=1e-6, nan_ok=True)
    assert pq.read_table(directory / "scores")["id"].to_pylist() == list(range(ROWS))


def check_scenarios(directory):
    check_basic_scenario(directory)
    assert np.isfinite(load_common_model(directory, "rare_only").history[-1]["loss/train"])
    read_batch_ids(directory, "growing")
    counts = rf.Category.counts(load_common_model(directory, "growing"), "id")
    assert counts == dict.fromkeys(range(100), 2) | dict.fromkeys(range(100, 17_000), 1)

    assert load_common_model(directory, "resumed").predict(make_records()) == load_common_model(
        directory, "uninterrupted"
    ).predict(make_records())
    assert len(read_batch_ids(directory, "resumed")[0]) * 3 == len(read_batch_ids(directory, "uninterrupted")[0]) * 2
    assert set(rf.Category.counts(rf.Model.load(directory / "alone-0.rf"), "id").values()) == {1}


def test_two_devices(tmp_path):
    launch_processes(tmp_path, "devices")
    check_scenarios(tmp_path)
    assert 1 < len(load_common_model(tmp_path, "interrupted").history) < 5


def test_two_nodes_in_the_environment_of_torchrun(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_mixed_sources(tmp_path)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # The variables that torchrun sets on two nodes. Its launchers would double the start-up time.
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": "2"}
    common |= {"LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    launch_processes(tmp_path, "torchrun", [common | {"RANK": rank, "GROUP_RANK": rank} for rank in "01"])
    check_basic_scenario(tmp_path)
    check_sharded_scenario(tmp_path)


def test_spawned_processes_return_the_model_after_ctrl_c(tmp_path):
    launch_processes(tmp_path, "spawn")
    first, second = read_batch_ids(tmp_path, "interrupted")
    assert sorted(np.concatenate(first[:4] + second[:4])) == list(range(ROWS))
    model = rf.Model.load(tmp_path / "interrupted-0.rf")
    assert 1 < len(model.history) < 5 and len(model.predict(make_records())) == ROWS
    assert sum(rf.Category.counts(model, "id").values()) == sum(map(len, first + second))


if __name__ == "__main__":
    if sys.argv[1] == "spawn":
        run_spawn_scenario(devices=2, strategy="ddp_spawn", accelerator="cpu")
    else:
        is_launched = sys.argv[1] == "torchrun"
        results = run_basic_scenario(accelerator="cpu") if is_launched else run_scenarios(accelerator="cpu", devices=2)
        if is_launched:
            run_sharded_scenario(accelerator="cpu")
        Path(f"results-{RANK}.json").write_text(json.dumps(results))
