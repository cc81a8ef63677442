"""The optimizer, the EMA and sharded gradients against plain references, and the worker processes."""

import copy
import os
import signal

import numpy as np
import pyarrow as pa
import pytest
import torch
from conftest import fit_model, is_close, make_customer_model, make_customers, make_model
from lightning.pytorch import Callback
from torch import nn

import relflow as rf
from relflow.encoding import spill
from relflow.training import step
from relflow.training.config import Settings
from relflow.training.early_stopping import EarlyStopping
from relflow.training.optimizer import AdamW
from relflow.training.parameters import FlatParameters
from relflow.training.workers import WorkerPool, can_fork

CPU = torch.device("cpu")
needs_fork = pytest.mark.skipif(not can_fork(), reason="Worker processes need Linux with no accelerator.")


def test_adamw_equals_torch_adamw_with_clipping_and_skips_a_gradient_that_is_not_finite():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
    reference = copy.deepcopy(network)
    groups = [{"params": [each for each in reference.parameters() if each.dim() == dim]} for dim in (2, 1)]
    groups[1]["weight_decay"] = 0.0
    reference_optimizer = torch.optim.AdamW(groups, 0.05, betas=(0.9, 0.99), weight_decay=0.3)
    optimizer = AdamW(parameters := FlatParameters(network, CPU))
    optimizer.learning_rate, optimizer.weight_decay = 0.05, 0.3
    for scale in (0.01, 100.0, float("nan"), 1.0, float("inf"), 0.1):
        inputs = torch.randn(8, 3)
        (scale * network(inputs).square().mean()).backward()
        optimizer.step()
        parameters.zero_gradients()
        if np.isfinite(scale):
            (scale * reference(inputs).square().mean()).backward()
            nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
            reference_optimizer.step()
            reference_optimizer.zero_grad()
        torch.testing.assert_close(network.state_dict(), reference.state_dict(), atol=1e-5, rtol=1e-4)


def test_a_sparse_table_follows_row_wise_rmsprop():
    torch.manual_seed(0)
    table = nn.Embedding(6, 4, sparse=True)
    expected, squares, update_counts = table.weight.detach().clone(), [0.0] * 6, [0] * 6
    optimizer = AdamW(parameters := FlatParameters(table, CPU))
    optimizer.learning_rate = 0.1
    for rows in ([0, 2, 2], [2, 3], [0]):
        gradients = torch.randn(len(rows), 4)
        table(torch.tensor(rows)).backward(gradients)
        optimizer.step()
        parameters.zero_gradients()
        for row in set(rows):
            gradient = gradients[torch.tensor(rows) == row].sum(0)
            squares[row] = 0.99 * squares[row] + 0.01 * float(gradient.square().mean())
            update_counts[row] += 1
            expected[row] -= 0.1 * gradient / (squares[row] / (1 - 0.99 ** update_counts[row])) ** 0.5
    torch.testing.assert_close(table.weight.detach(), expected)


def test_the_fitted_weights_are_the_moving_average_of_the_live_ones():
    averages = {}

    class Averager(Callback):
        def on_train_batch_end(self, trainer, module, *arguments):
            fraction = 8 / (trainer.global_step + 7)
            for key, block in module.network.export_weights().items():
                averages[key] = (1 - fraction) * averages.get(key, 0) + fraction * block

    model = fit_model(make_customer_model(), make_customers(24), batch_size=5, max_epochs=2, callbacks=[Averager()])
    torch.testing.assert_close(model._model_state.weights, averages)


def test_by_default_two_long_epochs_without_a_real_gain_stop_the_fit():
    stopping, decisions = EarlyStopping(), []
    for epoch, loss in enumerate([1.0, 0.9, 0.95, 0.8, 0.7999, 0.81], 1):
        stopping.update(Settings(), {"step": 200 * epoch, "loss/validate": loss}, dict)
        decisions.append(stopping.should_stop)
    assert decisions == [False] * 5 + [True]
    assert stopping.best_entry["loss/validate"] == 0.7999


def set_core_count(monkeypatch, core_count):
    monkeypatch.setattr(step, "count_cores", lambda: core_count)
    monkeypatch.setattr(step, "MIN_SHARD_WORK", 0.01)
    monkeypatch.setattr(step, "MIN_DATASET_WORK", 0)


@needs_fork
@pytest.mark.parametrize("label_count", [20, 17_000], ids=["dense", "sparse"])
def test_shard_gradients_sum_to_the_batch_gradient(label_count, monkeypatch):
    index = np.arange(max(label_count, 50))
    table = pa.table({"id": index % label_count, "x": np.sin(index), "y": index % 3 == 0, "w": 1 + index % 4})
    options = {"validate": table[:40], "weight": "w", "batch_size": 17, "max_steps": 5}
    # SGD, unlike AdamW, is sensitive to the scale of the gradient.
    options["optimizer"] = lambda network: torch.optim.SGD(network.parameters(), 0.5)
    models = []
    for core_count in (1, 3):
        set_core_count(monkeypatch, core_count)
        model = make_model(dropout=0.0, id=rf.Category(p_unavailable=0.0), x=rf.Number, y=rf.Boolean(mask=True))
        models.append(fit_model(model, table, **options))
    torch.testing.assert_close(models[0]._model_state.weights, models[1]._model_state.weights, atol=1e-5, rtol=1e-4)
    assert is_close(models[0].history, models[1].history)
    assert rf.Category.counts(models[0], "id") == rf.Category.counts(models[1], "id")


@needs_fork
def test_a_sharded_fit_is_reproducible_resumable_and_leaves_no_process(monkeypatch, tmp_path):
    set_core_count(monkeypatch, 2)
    process_ids, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: process_ids.append(fork()) or process_ids[-1])
    data = make_customers(30)

    def predict_after_fit(**options):
        model = make_customer_model(dropout=0.3, shop=rf.Cluster(bounds=2, mask=rf.Mask(rate=0.5, reconstruct=True)))
        return fit_model(model, data, batch_size=10, **{"max_epochs": 2} | options).predict(data)

    predict_after_fit(checkpoint_dir=tmp_path, max_epochs=1)
    assert predict_after_fit().equals(predict_after_fit(checkpoint_dir=tmp_path, callbacks=[Callback()]))
    assert process_ids
    for process_id in process_ids:
        with pytest.raises(ChildProcessError):
            os.waitpid(process_id, os.WNOHANG)


@needs_fork
@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: signal.raise_signal(signal.SIGKILL), "was killed")],
)
def test_a_failed_worker_raises_an_error(function, message):
    pool = WorkerPool(lambda index, request: index and function())
    with pytest.raises(RuntimeError, match=message):
        pool.run_requests([None, None])
    pool.close()


@needs_fork
def test_workers_share_the_shuffle_buffer_that_the_parent_loads(monkeypatch):
    set_core_count(monkeypatch, 3)
    for name, value in {"MEMORY_BYTES": 100, "BLOCK_BYTES": 100, "BUFFER_BYTES": 400}.items():
        monkeypatch.setattr(spill, name, value)
    parent_id, load_blocks, buffers = os.getpid(), spill.RecordStore.load_blocks, set()

    def load_in_parent(store, blocks):
        assert os.getpid() == parent_id
        buffers.add(tuple(blocks))
        return load_blocks(store, blocks)

    monkeypatch.setattr(spill.RecordStore, "load_blocks", load_in_parent)
    table = pa.table({"x": np.arange(60.0), "y": np.arange(60) % 2 == 0})
    fit_model(make_model(x=rf.Number, y=rf.Boolean(mask=True)), table, validate=table[:2], batch_size=9, max_epochs=1)
    assert sum(len(blocks) > 1 for blocks in buffers) > 1


@needs_fork
def test_a_users_datatype_runs_in_the_calling_process(monkeypatch):
    set_core_count(monkeypatch, 2)
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("A worker was forked."))

    class Length(rf.Number):
        pass

    table = pa.table({"x": np.arange(30.0), "y": np.arange(30) % 2 == 0})
    assert fit_model(make_model(x=Length, y=rf.Boolean(mask=True)), table, max_steps=1).history


@needs_fork
def test_a_worker_survives_ctrl_c_and_uses_one_thread():
    def interrupt_worker(index, request):
        if index:
            signal.raise_signal(signal.SIGINT)
        return torch.get_num_threads()

    pool, thread_count = WorkerPool(interrupt_worker), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert pool.run_requests([None, None]) == [2, 1]
    finally:
        torch.set_num_threads(thread_count)
        pool.close()


@pytest.mark.parametrize("metric", ["ndcg@10.content", "map@5.content", "auc.content"])
def test_ranking_metrics_are_maximized(metric):
    assert Settings(monitor=f".y/validate.{metric}").is_maximizing
