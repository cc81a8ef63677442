"""Fits and scoring jobs that are killed or interrupted. This file is also the script of the killed processes."""

import itertools
import os
import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from lightning.pytorch import Callback

import relflow as rf
from relflow.serialization import container

IDS = np.arange(120)
TABLE = pa.table({"id": IDS % 40, "x": np.sin(IDS), "y": np.sin(IDS) > 0, "z": IDS % 3})


def run_fit(data=TABLE, **options):
    masked = rf.Category(mask=rf.Mask(rate=0.3, reconstruct=True))
    model = rf.Model.xs(d_model=16, dropout=0.2, id=rf.Category, x=rf.Number, y=rf.Boolean(mask=True), z=masked)
    return model.fit(data, **{"max_epochs": 4, "batch_size": 32, "verbose": False, "rollback": False} | options)


def assert_same_model(first, second):
    assert first._model_state.weights.keys() == second._model_state.weights.keys()
    assert all(
        torch.equal(block, second._model_state.weights[key]) for key, block in first._model_state.weights.items()
    )
    assert rf.Category.counts(first, "id") == rf.Category.counts(second, "id")
    assert [entry["loss/validate"] for entry in first.history] == [entry["loss/validate"] for entry in second.history]


class SignalAtStep(Callback):
    """Sends this process a signal at a step, and counts the steps that it saw."""

    def __init__(self, step=None, number=signal.SIGINT):
        self.step, self.number, self.batch_count = step, number, 0

    def on_train_batch_end(self, trainer, *_):
        self.batch_count += 1
        if trainer.global_step == self.step:
            signal.raise_signal(self.number)


def kill_while_writing():
    """The second checkpoint is written but not yet in place."""
    calls = itertools.count()
    # Each write syncs its file, then its directory.
    os.fsync = lambda _: next(calls) == 2 and signal.raise_signal(signal.SIGKILL)
    run_fit(checkpoint_dir="writing")


def kill_while_scoring():
    def iter_batches():
        yield from (TABLE, TABLE)
        signal.raise_signal(signal.SIGKILL)

    run_fit(max_epochs=1).predict(iter_batches, callbacks=rf.Writer("scores"), return_predictions=False)


JOBS = {
    "early": lambda: run_fit(checkpoint_dir="early", callbacks=SignalAtStep(2, signal.SIGKILL)),
    "twice": lambda: run_fit(checkpoint_dir="twice", callbacks=SignalAtStep(6, signal.SIGKILL)),
    "again": lambda: run_fit(checkpoint_dir="twice", callbacks=SignalAtStep(15, signal.SIGKILL)),
    "writing": kill_while_writing,
    "scoring": kill_while_scoring,
    "terminated": lambda: run_fit(checkpoint_dir="terminated", callbacks=SignalAtStep(10, signal.SIGTERM)),
}


@pytest.fixture(scope="module")
def uninterrupted():
    return run_fit()


def test_killed_jobs(uninterrupted, tmp_path):
    (scores := tmp_path / "scores").mkdir()
    pq.write_table(TABLE, scores / "rank-0.parquet")
    process = subprocess.run([sys.executable, __file__], cwd=tmp_path, stdout=subprocess.PIPE, timeout=240, check=True)
    assert [int(code) for code in process.stdout.split()] == [-signal.SIGKILL] * 5 + [128 + signal.SIGTERM]
    assert len(list((tmp_path / "writing").iterdir())) == 2
    for directory, steps in {"early": 16, "twice": 4, "writing": 12, "terminated": 8}.items():
        assert_same_model(
            run_fit(checkpoint_dir=tmp_path / directory, callbacks=(counter := SignalAtStep())), uninterrupted
        )
        assert counter.batch_count == steps
        assert [file.name for file in (tmp_path / directory).iterdir()] == ["checkpoint.rf"]

    assert sorted(file.suffix for file in scores.iterdir()) == [".parquet", ".partial"]
    assert pq.read_table(scores / "rank-0.parquet") == TABLE
    uninterrupted.predict(TABLE, callbacks=rf.Writer(scores), return_predictions=False)
    assert [file.name for file in scores.iterdir()] == ["rank-0.parquet"]


def test_a_finished_fit_is_returned_or_taken_further(uninterrupted, tmp_path):
    first = run_fit(checkpoint_dir=tmp_path, max_epochs=2)
    assert_same_model(run_fit(checkpoint_dir=tmp_path, max_epochs=2, callbacks=(counter := SignalAtStep())), first)
    assert counter.batch_count == 0
    assert_same_model(run_fit(checkpoint_dir=tmp_path), uninterrupted)


def test_a_resumed_fit_validates_at_the_same_steps(tmp_path):
    options = {"val_check_interval": 3, "check_val_every_n_epoch": None, "rollback": True}
    run_fit(checkpoint_dir=tmp_path, callbacks=SignalAtStep(6), **options)
    assert_same_model(run_fit(checkpoint_dir=tmp_path, **options), run_fit(**options))


@pytest.mark.parametrize(
    "options", [{}, {"val_check_interval": 2, "accumulate_grad_batches": 1}], ids=["plain", "lightning"]
)
def test_a_checkpoint_within_an_epoch_loses_at_most_its_interval(options, tmp_path):
    options = options | {"checkpoint_dir": tmp_path / "run", "checkpoint_every_n_steps": 3, "batch_size": 25}
    expected = run_fit(**options | {"checkpoint_dir": tmp_path / "other"})
    run_fit(**options, max_steps=7)
    assert (
        container.read_container(tmp_path / "run" / "checkpoint.rf", "checkpoint")["state"]["step"]["step_count"] == 6
    )
    assert_same_model(run_fit(**options), expected)


def test_a_growing_source_resumes(tmp_path):
    def make_daily_source(first):
        numbers = itertools.count(first)
        return lambda: TABLE.set_column(0, "id", pa.array(IDS % 40 + 10 * next(numbers)))

    run_fit(make_daily_source(0), validate=TABLE, checkpoint_dir=tmp_path, max_epochs=2)
    with pytest.raises(rf.SchemaError, match="other data"):
        run_fit(make_daily_source(7), validate=TABLE, checkpoint_dir=tmp_path)
    # A resumed source must start with the records of an earlier epoch.
    numbers = iter([0, 1, 1, 3])
    expected = run_fit(lambda: make_daily_source(next(numbers))(), validate=TABLE)
    numbers = iter([1, 3])
    resumed = run_fit(lambda: make_daily_source(next(numbers))(), validate=TABLE, checkpoint_dir=tmp_path)
    assert_same_model(resumed, expected)


def test_a_checkpoint_of_other_labels_or_other_validation_data_is_refused(tmp_path):
    run_fit(validate=TABLE, checkpoint_dir=tmp_path, max_epochs=1)
    relabelled = TABLE.set_column(3, "z", pa.array(2 - IDS % 3))  # The same ids, for other labels.
    for data, validate in ((relabelled, relabelled), (TABLE, TABLE[:60])):
        with pytest.raises(rf.SchemaError, match="other data"):
            run_fit(data, validate=validate, checkpoint_dir=tmp_path)


def test_a_checkpoint_of_another_fit_is_refused_and_kept(tmp_path):
    run_fit(checkpoint_dir=tmp_path, max_epochs=1)
    before = (file := tmp_path / "checkpoint.rf").read_bytes()
    with pytest.raises(rf.SchemaError, match="has seed=0, not 1"):
        run_fit(checkpoint_dir=tmp_path, seed=1)
    with pytest.raises(rf.SchemaError, match="other data"):
        run_fit(TABLE.set_column(1, "x", pa.array(np.cos(IDS))), checkpoint_dir=tmp_path)
    assert file.read_bytes() == before
    file.write_bytes(before[:-9])
    with pytest.raises(rf.ModelFileError, match="cut short"):
        run_fit(checkpoint_dir=tmp_path)


def test_ctrl_c_keeps_the_best_model_so_far(capsys):
    handler = signal.getsignal(signal.SIGINT)
    expected = run_fit(max_epochs=2, rollback=True).predict(TABLE)
    assert run_fit(callbacks=SignalAtStep(10), rollback=True, verbose=True).predict(TABLE) == expected
    calls = itertools.count()
    interrupted = run_fit(lambda: TABLE if next(calls) < 2 else signal.raise_signal(signal.SIGINT), rollback=True)
    assert interrupted.predict(TABLE) == expected
    assert "Interrupted" in capsys.readouterr().out and signal.getsignal(signal.SIGINT) is handler
    with pytest.raises(KeyboardInterrupt):
        run_fit(lambda: signal.raise_signal(signal.SIGINT))


if __name__ == "__main__":
    import multiprocessing

    import relflow.training.lightning_trainer  # Imported once, before the jobs fork.

    for job in JOBS.values():
        process = multiprocessing.get_context("fork").Process(target=job)
        process.start()
        process.join()
        print(process.exitcode, flush=True)
