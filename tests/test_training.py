import os
import random
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
from conftest import fit_model, is_close, make_customer_model, make_customers, make_model
from lightning.pytorch import Callback
from sklearn import metrics

import relflow as rf
from relflow.training import fit

AUC = ".y/validate.auc.content"


def make_noisy_table(count, seed=0, positives=0.5):
    rng = np.random.default_rng(seed)
    x = rng.random(count)
    return pa.table({"x": x, "noise": rng.normal(size=count), "y": rng.random(count) < 2 * positives * x})


def make_flat_model(**target):
    return make_model(x=rf.Number, noise=rf.Number, y=rf.Boolean(mask=True, **target))


def test_a_default_fit_learns_and_leaves_no_file_warning_or_random_state(tmp_path, monkeypatch, capfd, recwarn):
    monkeypatch.chdir(tmp_path)
    model = rf.Model.xs(amount=rf.Number, merchant=rf.Category, disputed=rf.Boolean(mask=True))
    rng = random.Random(0)
    data = [{"amount": x % 50, "merchant": "ab"[x % 2], "disputed": rng.random() < x % 50 / 50} for x in range(200)]
    before = torch.get_rng_state(), random.getstate()
    assert model.fit(data) is model
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    out, err = capfd.readouterr()
    assert re.match(r"Records: 1[67]\d to train, [2-4]\d to validate \(held out at random\)", out)
    assert len(out.splitlines()) == 4 and "Kept epoch" in out.splitlines()[-1]
    assert (err, os.listdir(), list(recwarn)) == ("", [], [])
    requests = [{"amount": amount, "merchant": "a"} for amount in (5, 45)]
    assert model.predict(requests, flat=True)["disputed"].to_pylist() == [False, True]


def test_a_default_fit_imports_neither_lightning_nor_dynamo():
    script = """
import sys, relflow as rf
rows = [{"x": index, "y": index % 2 == 0} for index in range(40)]
model = rf.Model.xs(x=rf.Number, y=rf.Boolean(mask=True))
model.fit(rows, max_epochs=1, max_steps=5, max_time={"minutes": 1}, accelerator="cpu", devices="auto").test(rows)
assert not {"lightning", "torch._dynamo"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_the_summary_counts_cut_items_nulls_and_infinities(capfd):
    data = make_customers(40)
    data[0]["churned"], data[2]["age"], data[39]["age"] = None, float("inf"), float("-inf")
    fit_model(make_customer_model(), data, max_epochs=1)
    assert capfd.readouterr() == ("", "")
    fit_model(make_customer_model(), data, max_epochs=1, verbose=True, enable_progress_bar=False)
    output, cut_count = capfd.readouterr().out, sum(len(row["orders"][:-3]) for row in data)
    for text in (
        "34 to train, 6 to validate (held out by time)",
        f"{cut_count} items cut",
        "1 null",
        "/income 25.0%",
    ):
        assert text in output
    assert "Infinite or unusable values: 2 in /age" in output


def test_the_plain_loop_and_lightning_give_the_same_model():
    data = make_customers(40)
    plain, driven = (
        fit_model(make_customer_model(), data, batch_size=9, callbacks=each) for each in ([], [Callback()])
    )
    assert plain.predict(data).equals(driven.predict(data)) and is_close(plain.history, driven.history, 0)
    assert is_close(plain.test(data, verbose=False), plain.test(data, verbose=False, callbacks=[Callback()]), 0)


def test_a_fit_restores_global_state_and_ignores_the_callers_grad_mode():
    def get_state():
        return torch.are_deterministic_algorithms_enabled(), torch.get_num_threads(), dict(os.environ)

    expected, data = get_state(), make_noisy_table(40)
    first = fit_model(make_flat_model(), data, deterministic=True)
    assert get_state() == expected
    with torch.inference_mode():
        assert fit_model(make_flat_model(), data).predict(data).equals(first.predict(data))


def test_fits_that_share_encoded_data_equal_fits_that_encode_their_own():
    data, options = make_noisy_table(60), {"max_epochs": 2, "verbose": False}
    state, module = make_flat_model()._model_state, rf.ArrowDataModule(train=data)
    encoded = fit.encode_data(state, module, options)
    for rate in (0.01, 0.1):
        shared, own = (
            fit.run_fit(state, module, options | {"learning_rate": rate}, False, each) for each in (encoded, None)
        )
        assert is_close(shared.model_state.history, own.model_state.history, 0)
        assert shared.trainer.global_step == 4


def test_a_seed_makes_a_fit_reproducible():
    data = make_customers(40)
    first, again, other = (fit_model(make_customer_model(), data, seed=seed, max_epochs=2) for seed in (1, 1, 2))
    assert first.predict(data).equals(again.predict(data)) and is_close(first.history, again.history, 0)
    assert not first.predict(data).equals(other.predict(data))


@pytest.mark.parametrize(("monitor", "best"), [(AUC, max), ("loss/validate", min)])
def test_the_best_weights_are_kept(monitor, best):
    validation = make_noisy_table(200, seed=1)
    model = fit_model(
        make_flat_model(),
        make_noisy_table(64),
        validate=validation,
        monitor=monitor,
        rollback=True,
        max_epochs=60,
        patience=4,
    )
    scores = [entry[monitor] for entry in model.history]
    assert len(scores) == scores.index(best(scores)) + 5
    assert model.validate(validation, verbose=False)[0][monitor] == pytest.approx(best(scores), abs=1e-6)


@pytest.mark.parametrize("weight", [None, "w"])
def test_metrics_equal_those_computed_from_predictions(weight):
    rng = np.random.default_rng(0)
    data = make_noisy_table(300)
    data = pa.table(data.to_pydict() | {"w": rng.random(300), "c": rng.integers(3, size=300), "z": rng.random(300)})
    model = make_flat_model(threshold=[0.5, 0.3])
    model.extend(c=rf.Category(mask=True), z=rf.Number(mask=True))
    (actual,) = fit_model(model, data, max_epochs=2).test(data, weight=weight, batch_size=64, verbose=False)
    table, by = model.predict(data, flat=True), {"sample_weight": weight and data[weight].to_numpy()}
    y, probability = np.array(data["y"]), np.array(table["y_probability"])
    expected = {
        ".y/test.auc.content": metrics.roc_auc_score(y, probability, **by),
        ".y/test.accuracy@0.5.content": metrics.accuracy_score(y, probability >= 0.5, **by),
        ".y/test.precision@0.3.content": metrics.precision_score(y, probability >= 0.3, **by),
        ".y/test.recall@0.3.content": metrics.recall_score(y, probability >= 0.3, **by),
        ".y/test.specificity@0.5.content": metrics.recall_score(~y, probability < 0.5, **by),
        ".c/test.accuracy.content": metrics.accuracy_score(np.array(data["c"]), np.array(table["c"]), **by),
        ".z/test.mae.content": metrics.mean_absolute_error(np.array(data["z"]), np.array(table["z"]), **by),
        ".z/test.rmse.content": metrics.root_mean_squared_error(np.array(data["z"]), np.array(table["z"]), **by),
    }
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-4)


def test_weights_decide_between_records_that_disagree():
    data = [{"x": row % 2, "y": (row % 2 == 0) == (row < 8), "w": 9 if row < 8 else 1} for row in range(16)]
    model = fit_model(
        make_model(x=rf.Number, y=rf.Boolean(mask=True)), data, weight="w", max_epochs=60, learning_rate=0.01
    )
    assert model.predict(data[:2], flat=True)["y_probability"].to_pylist() == pytest.approx([0.9, 0.1], abs=0.06)
    with pytest.raises(rf.DataError, match="Row 16, w is -1"):
        fit_model(model, [*data, data[0] | {"w": -1}], weight="w")


def test_rare_positives_and_rare_nulls_are_calibrated():
    data = make_noisy_table(20_000, positives=0.01)
    data = data.set_column(2, "y", pa.array(np.array(data["y"]), mask=np.arange(20_000) % 20 == 0))
    model = make_flat_model().fit(data, max_epochs=2, batch_size=256, learning_rate=0.005, verbose=False)
    results = model.predict(make_noisy_table(2000, seed=1)).flatten().flatten().flatten()
    assert 0.007 < np.mean(results["predictions.y.content.probability"]) < 0.014
    assert 0.035 < np.mean(results["predictions.y.state.null"]) < 0.065


def test_trainer_options_pass_through_and_counts_grow_with_epochs():
    class StepCounter(Callback):
        count = 0

        def on_train_batch_end(self, *arguments):
            self.count += 1

    data, steps = make_noisy_table(40), StepCounter()
    module = rf.ArrowDataModule(train=data, validate=make_noisy_table(20, seed=1), test=make_noisy_table(10, seed=2))
    model = fit_model(make_flat_model(), module, batch_size=10, max_epochs=3, val_check_interval=2, callbacks=[steps])
    assert (steps.count, len(model.history)) == (12, 6)
    assert rf.Boolean.counts(model, "y") == {label: 3 * data["y"].to_pylist().count(label) for label in (False, True)}
    assert model.test(module, verbose=False) == model.test(make_noisy_table(10, seed=2), verbose=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_epoch": 1}, "Did you mean 'max_epochs'"),
        ({"max_epochs": 0}, "max_epochs"),
        ({"learning_rate": -1}, "learning_rate"),
        ({"monitor": "y/validate.auc"}, f"Did you mean '{AUC}'"),
        ({"max_time": 5}, "max_time=5"),
        ({"optimizer": lambda network: None, "weight_decay": 0.1}, "no effect with optimizer="),
        ({"checkpoint_every_n_steps": 5}, "needs a checkpoint_dir"),
        ({"weight": "nois"}, "no column 'nois'"),
    ],
)
def test_invalid_fit_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit_model(make_flat_model(), make_noisy_table(40), **options)


def test_a_fit_needs_a_target():
    with pytest.raises(rf.SchemaError, match="no target"):
        fit_model(make_model(x=rf.Number(mask=0.1)), make_noisy_table(40))
