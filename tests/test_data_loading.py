"""Sampling, spilled data, function sources and the options of Lightning's Trainer."""

import itertools
import re

import numpy as np
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
import torch
from conftest import fit_sum_model, make_sum_records
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger

import relflow as rf
from relflow.encoding import spill


def get_label_counts(model):
    return rf.Category.counts(model, "id")


class BatchRecorder(Callback):
    """The ids and targets of each training batch."""

    def __init__(self):
        self.ids, self.targets, self.losses = [], [], []

    def on_train_batch_end(self, trainer, module, outputs, step, index):
        columns = step.records.levels["/"].columns
        self.ids.append(columns["/id"].raw.tolist())
        self.targets.append(columns["/y"].raw)
        self.losses.append((float(trainer.callback_metrics["loss/train"]), float(outputs["loss"])))


TABLE, VALIDATION_TABLE = make_sum_records(200), make_sum_records(64, 1000)


def test_sampling_applies_to_training_only():
    def collect_training_ids(**options):
        batches, data = (
            BatchRecorder(),
            rf.ArrowDataModule(train=TABLE, validate=VALIDATION_TABLE, predict=TABLE, **options),
        )
        fitted = fit_sum_model(data, callbacks=[batches])
        assert fitted.predict(data, flat=True, retain="id")["id"] == TABLE["id"]
        return [*itertools.chain(*batches.ids)]

    assert collect_training_ids(shuffle=False) == list(range(200))
    assert (
        sorted(shuffled := collect_training_ids(seed=1)) == list(range(200)) != shuffled != collect_training_ids(seed=2)
    )
    assert 70 < len(set(collect_training_ids(sample=0.5))) < 130
    assert len(set(collect_training_ids(epoch_size=50))) == 50
    assert len(collect_training_ids(drop_last=True)) == 192


def test_a_spilled_file_sorted_by_label_is_shuffled_and_learned(tmp_path, monkeypatch):
    for name, size in {"MEMORY_BYTES": 20_000, "BUFFER_BYTES": 50_000, "BLOCK_BYTES": 500}.items():
        monkeypatch.setattr(spill, name, size)
    pq.write_table(make_sum_records(4000).sort_by("y"), tmp_path / "sorted.parquet", row_group_size=500)
    batches, loads, read_block = BatchRecorder(), [], spill.SpillFile.read
    monkeypatch.setattr(spill.SpillFile, "read", lambda self, block: loads.append(block) or read_block(self, block))
    data = rf.ArrowDataModule(train=tmp_path / "sorted.parquet", validate=VALIDATION_TABLE, num_workers=2)
    fitted = fit_sum_model(data, callbacks=[batches], batch_size=64)
    assert len(set(loads)) > 100
    assert set(get_label_counts(fitted).values()) == {1} and len(get_label_counts(fitted)) == 4000
    assert all(0.1 < targets.mean() < 0.9 for targets in batches.targets if len(targets) == 64)
    assert fitted.history[-1][".y/validate.auc.content"] > 0.95


def test_endless_source_continues_where_the_last_epoch_stopped():
    def generate_endless_batches():
        return (make_sum_records(70, start) for start in itertools.count(0, 70))

    data = rf.SyntheticDataModule(
        train=generate_endless_batches, validate=generate_endless_batches, epoch_size={"train": 100, "validate": 50}
    )
    assert get_label_counts(fit_sum_model(data, max_epochs=3)) == dict.fromkeys(range(300), 1)
    assert fit_sum_model(generate_endless_batches, max_epochs=None, max_steps=5).history[-1]["step"] == 5
    assert fit_sum_model(generate_endless_batches, max_epochs=None, max_time={"seconds": 0.2}).history


@pytest.mark.parametrize("added_count", [50, 17_000], ids=["dense", "turning sparse"])
def test_growth_keeps_ids_rows_counts_and_optimizer_state(added_count):
    class StateRecorder(Callback):
        def record_state(self, trainer, module):
            content = module.run.step.export_state()
            moments = {key: state["exp_avg"] for key, state in content["optimizer"].items() if "exp_avg" in state}
            snapshots.append(
                [{key: block.clone() for key, block in part.items()} for part in (content["weights"], moments)]
            )

        on_train_epoch_start = on_train_epoch_end = record_state

    snapshots, calls = [], iter([TABLE, pa.concat_tables([make_sum_records(added_count, 200), TABLE])])
    fitted = fit_sum_model(
        lambda: next(calls), validate=VALIDATION_TABLE, max_epochs=2, batch_size=4096, callbacks=[StateRecorder()]
    )
    assert rf.Category.vocabulary(fitted, "id") == tuple(range(200 + added_count))
    assert get_label_counts(fitted) == dict.fromkeys(range(200), 2) | dict.fromkeys(range(200, 200 + added_count), 1)
    (weights, moments), (new_weights, new_moments) = snapshots[1:3]
    (resized_key,) = [key for key in weights if weights[key].shape != new_weights[key].shape]
    assert all(torch.equal(block, new_weights[key][: len(block)]) for key, block in weights.items())
    assert set(moments) - set(new_moments) == (set() if added_count == 50 else {resized_key})
    assert all(torch.equal(moments[key], block[: len(moments[key])]) for key, block in new_moments.items())
    assert not torch.equal(snapshots[3][0][resized_key][200:], new_weights[resized_key][200:])


@pytest.mark.parametrize(
    ("options", "expected_checks"),
    [
        ({"max_epochs": 2}, [(1, 7), (2, 14)]),
        ({"max_epochs": None, "max_steps": 9}, [(1, 7), (2, 9)]),
        ({"max_steps": 2}, [(1, 2)]),
        ({"max_epochs": None, "max_time": {"microseconds": 1}}, [(1, 1)]),
        ({"val_check_interval": 3}, [(1, 3), (1, 6)]),
        ({"max_epochs": 4, "check_val_every_n_epoch": 2}, [(2, 14), (4, 28)]),
        ({"max_epochs": 2, "accumulate_grad_batches": 3}, [(1, 3), (2, 6)]),
        ({"max_epochs": 2, "limit_train_batches": 2}, [(1, 2), (2, 4)]),
        ({"num_sanity_val_steps": 1, "precision": "bf16-mixed", "gradient_clip_val": 0.5}, [(1, 7)]),
        ({"max_epochs": 9, "callbacks": [EarlyStopping("loss/validate", min_delta=9, patience=1)]}, [(1, 7), (2, 14)]),
    ],
)
def test_trainer_options(options, expected_checks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    history = fit_sum_model(TABLE, validate=VALIDATION_TABLE, **options).history
    assert [(entry["epoch"], entry["step"]) for entry in history] == expected_checks
    assert np.isfinite(history[-1]["loss/validate"]) and not list(tmp_path.iterdir())


def test_gradients_are_clipped():
    def compute_prediction_spread(**options):
        sgd = {"optimizer": lambda network: torch.optim.SGD(network.parameters(), 0.1), "max_steps": 3}
        return np.std(
            fit_sum_model(TABLE, validate=VALIDATION_TABLE, **sgd, **options).predict(VALIDATION_TABLE, flat=True)[
                "y_probability"
            ]
        )

    assert compute_prediction_spread(gradient_clip_val=1e-6) < compute_prediction_spread() / 100
    with pytest.raises(rf.SchemaError, match="bf16-mixed"):
        fit_sum_model(TABLE, precision="16-mixed")


def test_loggers_and_callbacks_get_training_metrics(tmp_path):
    batches = BatchRecorder()
    fit_sum_model(
        TABLE, validate=VALIDATION_TABLE, logger=CSVLogger(tmp_path), log_every_n_steps=2, callbacks=[batches]
    )
    log = rf.as_table(next(tmp_path.rglob("metrics.csv"))).to_pylist()
    assert [row["step"] for row in log if row[".y/train.auc.content"] is not None] == [1, 3, 5]
    assert [row["step"] for row in log if row["loss/validate"] is not None] == [6]
    assert all(logged == pytest.approx(true, rel=1e-4) for logged, true in batches.losses)


def test_an_mlflow_logger_gets_the_parameters_and_valid_metric_names():
    class RecordingLogger(MLFlowLogger):
        name, version, save_dir, experiment = "test", "0", None, None

        def __init__(self):
            self.parameters, self.metrics = {}, {}

        def log_hyperparams(self, parameters):
            self.parameters |= parameters

        def log_metrics(self, metrics, step=None):
            self.metrics |= metrics

        def finalize(self, status):
            pass

    fit_sum_model(TABLE, logger=(logger := RecordingLogger()), seed=3)
    expected = {"seed": 3, "batch_size": 32, "learning_rate": 0.002, "max_epochs": 1}
    assert logger.parameters.items() >= expected.items()
    assert ".y/validate.accuracy_at_0.5.content" in logger.metrics
    assert all(re.fullmatch(r"[\w/. -]+", name) for name in logger.metrics)
