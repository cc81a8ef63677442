"""The accelerator code path: what fake tensors can check without a GPU, and tests that need one."""

import datetime as dt

import numpy as np
import pytest
import torch
from conftest import is_close
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils._python_dispatch import TorchDispatchMode

import relflow as rf
from relflow.batching.collate import Collator
from relflow.batching.device_transfer import map_tensors, move_to_device
from relflow.inference import forward
from relflow.inference.predict import iter_chunks
from relflow.nn.network import Network
from relflow.training.optimizer import AdamW
from relflow.training.parameters import FlatParameters

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU.")
START = dt.datetime(2024, 1, 1)
BRANCH_OPTIONS = {
    "attention": {},
    "causal": {"causal": True, "attention": "mqa"},
    "mean": {"reduction": rf.Mean(), "attention": None},
    "routed": {"reduction": None},
}


def make_record(row):
    def make_item(index):
        return {
            "at": START - dt.timedelta(5 - index + row),
            "shop": index % 2,
            "x": np.sin(row + index),
            "tags": [{"tag": (row + tag) % 3} for tag in range(index % 3)],
            "clicked": index == 1,
        }

    items = [make_item(index) for index in range(row % 6)]
    return {"now": START, "shop": row % 4, "kind": row % 3, "items": items, "next": [row % 3], "y": row % 6 > 2}


RECORDS = [make_record(row) for row in range(96)]


def fit_model(variant="attention", compiled=False, **options):
    mask = rf.Mask(rate=0.3, reconstruct=True)
    fields = {"at": rf.Time(mask=mask), "shop": rf.Category(mask=mask), "x": rf.Number(mask=mask)}
    clicked = rf.Boolean(mask=True, objective="listwise")
    model = rf.Model.xs(
        d_model=32,
        now=rf.Time(cutoff=True),
        shop=rf.Category(size=20_000),  # A table that is sparse on a CPU.
        kind=rf.Cluster(bounds=2, mask=mask),
        items=rf.Branch(tags=rf.Branch(tag=rf.Category), clicked=clicked, **fields, **BRANCH_OPTIONS[variant]),
        next=rf.Set(mask=True, key="tag"),
        y=rf.Boolean(mask=True),
    )
    options = {"max_epochs": 2, "accelerator": "cpu", "verbose": False, "rollback": False} | options
    return (model.compile() if compiled else model).fit(RECORDS, validate=RECORDS[:24], **options)


def predict_probabilities(model):
    predictions = model.predict(RECORDS)["predictions"].to_pylist()
    return np.array([row["y"]["content"]["probability"] for row in predictions])


def collate_training_batch(model):
    records = next(iter_chunks(model._model_state, RECORDS, rf.Stage.train)).records
    return Collator(model._model_state.network.layout, records, rf.Stage.train, np.random.default_rng(0)).collate()


class DeviceCheck(TorchDispatchMode):
    """Refuses float64, and CPU tensors other than scalars, which the meta device would accept."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = []
        map_tensors((args, kwargs), tensors.append)
        assert all(tensor.dtype != torch.float64 and (tensor.is_meta or not tensor.dim()) for tensor in tensors), (
            function
        )
        # The fused optimizer kernel, which only updates its arguments, has no meta implementation.
        return None if "fused_adamw" in str(function) else function(*args, **kwargs or {})


@pytest.mark.parametrize("variant", BRANCH_OPTIONS)
def test_a_step_stays_on_its_device_and_reads_no_value(variant):
    """Meta tensors have no values, so any read that would make the host wait for a GPU raises an error."""
    model, device = fit_model(variant, max_steps=1), torch.device("meta")
    network = Network.from_weights(model._model_state.network.layout, {}).train()
    network.set_device("meta", False)
    parameters, batch = FlatParameters(network, device), move_to_device(collate_training_batch(model), device)
    optimizer, updated = AdamW(parameters), []
    for parameter in parameters.dense:
        parameter.register_post_accumulate_grad_hook(updated.append)
    with DeviceCheck():
        network.compute_loss(network(batch), batch).backward()
        optimizer.step()
    assert len(updated) > len(parameters.dense) / 2 and not parameters.sparse


def test_a_batch_moves_in_one_buffer_and_keeps_its_loss():
    model = fit_model("causal")
    network, batch = model._model_state.network, collate_training_batch(model)
    moved, tensors = move_to_device(batch, torch.device("cpu")), []
    map_tensors(moved, tensors.append)
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.dtype != torch.float64}) == 1
    torch.testing.assert_close(network.compute_loss(network(moved), moved), network.compute_loss(network(batch), batch))


@pytest.mark.parametrize("variant", BRANCH_OPTIONS)
def test_mixed_precision_stays_near_full_precision(variant):
    mixed, full = (predict_probabilities(fit_model(variant, precision=name)) for name in ("bf16-mixed", "32-true"))
    assert 0 < np.abs(mixed - full).max() < 0.05


def test_cudnn_attention_is_disabled_only_during_a_fit():
    settings = []
    callback = LambdaCallback(on_train_batch_start=lambda *_: settings.append(torch.backends.cuda.cudnn_sdp_enabled()))
    fit_model(max_steps=1, callbacks=callback)
    assert settings == [False] and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("device", ["cuda:99", torch.bfloat16])
def test_a_missing_device_is_refused_and_the_model_still_predicts(model, records, device):
    with pytest.raises(rf.SchemaError, match=f"no {device} device"):
        model.to(device)
    assert len(model.predict(records)) == len(records)


def test_threaded_prediction_matches_serial_prediction(model, records, monkeypatch):
    expected, thread_counts = (model.predict(records, batch_size=2), model.embed(records, batch_size=2)), []
    map_in_threads = forward.map_in_threads

    def record_thread_count(function, items, thread_count):
        thread_counts.append(thread_count)
        return map_in_threads(function, items, thread_count=thread_count)

    monkeypatch.setattr(forward, "map_in_threads", record_thread_count)
    monkeypatch.setattr(forward, "MIN_THREADED_BATCH_CELLS", 0)
    monkeypatch.setattr(forward, "count_cores", lambda: 3)
    torch.set_num_threads(3)
    try:
        assert (model.predict(records, batch_size=2), model.embed(records, batch_size=2)) == expected
        assert thread_counts == [3, 3] and torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)


def test_compiling_changes_no_result():
    graphs = []

    def run_graph(graph, inputs):
        """Skip code generation, which takes longer than all the other tests here."""
        graphs.append(graph)
        return graph.forward

    def fit_and_predict(model):
        return predict_probabilities(model.fit(RECORDS, max_steps=3, accelerator="cpu", verbose=False))

    eager, compiled = (rf.Model.xs(d_model=16, shop=rf.Category, y=rf.Boolean(mask=True)) for _ in range(2))
    with torch.compiler.set_stance(force_backend=run_graph):
        probabilities = fit_and_predict(compiled.compile())
    assert graphs and np.allclose(probabilities, fit_and_predict(eager), atol=1e-4)


@requires_gpu
@pytest.mark.parametrize("variant", BRANCH_OPTIONS)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_gpu_learns_and_predicts_as_the_cpu_does(variant, precision):
    model = fit_model(variant, accelerator="cuda", precision=precision, max_epochs=30)
    assert model.history[-1][".y/validate.auc.content"] > 0.8
    expected = model.predict(RECORDS), model.surprise(RECORDS)
    model.to("cuda")
    assert all(map(is_close, (model.predict(RECORDS), model.surprise(RECORDS)), expected, [2e-3] * 2, strict=True))


@requires_gpu
def test_a_fit_uses_the_gpu_by_default(model, records):
    settings = []
    callback = LambdaCallback(
        on_train_start=lambda trainer, module: settings.extend([module.device.type, trainer.precision])
    )
    model.fit(records, max_steps=1, callbacks=callback, verbose=False)
    assert settings == ["cuda", "32-true"]


@requires_gpu
def test_a_gpu_step_does_not_wait_for_the_device():
    checked_steps = []

    def forbid_synchronization(trainer, module, task, index):
        if index:  # An epoch's first step reads a loss, to set the epoch's regularization.
            checked_steps.append(index)
            torch.cuda.set_sync_debug_mode("error")

    def allow_synchronization(*_):
        torch.cuda.set_sync_debug_mode("default")

    callback = LambdaCallback(on_train_batch_start=forbid_synchronization, on_train_batch_end=allow_synchronization)
    try:
        fit_model(accelerator="cuda", batch_size=24, callbacks=callback)
    finally:
        allow_synchronization()
    assert checked_steps == [1, 2, 3] * 2


@requires_gpu
@pytest.mark.parametrize("accelerator", ["cpu", "cuda"])
def test_a_fit_restores_the_random_state_of_a_gpu(accelerator):
    torch.cuda.manual_seed(7)
    expected = torch.cuda.get_rng_state()
    fit_model(accelerator=accelerator)
    assert torch.equal(torch.cuda.get_rng_state(), expected)


@requires_gpu
def test_compiling_changes_no_result_on_a_gpu():
    model = fit_model().to("cuda")
    assert np.allclose(predict_probabilities(model), predict_probabilities(model.compile()), atol=1e-3)
