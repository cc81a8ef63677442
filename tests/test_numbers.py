"""Number and Quantile: objectives, ranges and later fits."""

import copy
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import mean_tweedie_deviance

import relflow as rf
from relflow.datatypes.number import compute_deviance
from relflow.datatypes.reservoir import Reservoir


def fit_model(data, epochs, **fields):
    return fit_again(rf.Model.xs(d_model=16, **fields), data, epochs)


def fit_again(model, data, epochs, **options):
    defaults = {"batch_size": 128, "learning_rate": 0.02, "rollback": False, "verbose": False}
    return model.fit(data, max_epochs=epochs, **defaults | options)


def predict_column(model, data, name):
    return model.predict(data, flat=True)[name].to_numpy()


def fit_state(leaf, *samples):
    state = leaf.state_type()
    for sample in samples:
        leaf.learn(pa.array(sample, pa.float64()), state)
        leaf.settle(state)
    return state


def test_mean_objectives_are_unbiased_and_never_negative():
    rng = np.random.default_rng(0)
    x = rng.random(1000)
    spend = (rng.random(1000) < np.maximum(x - 0.4, 0)) * rng.gamma(2, 25, 1000)
    objectives = ("mse", "poisson", "tweedie")
    table = pa.table({"x": x} | dict.fromkeys(objectives, spend))
    targets = {name: rf.Number(mask=True, objective=name, quantiles=(0.1,)) for name in objectives}
    model = fit_model(table, 8, x=rf.Number, **targets)
    predictions, metrics = model.predict(table, flat=True), model.validate(table, verbose=False)[0]
    for name in objectives:
        forecast = predictions[name].to_numpy()
        assert min(forecast.min(), predictions[f"{name}_q10"].to_numpy().min()) >= 0
        assert forecast.mean() == pytest.approx(spend.mean(), rel=0.15)
        assert forecast[x > 0.8].mean() > 5 * forecast[x < 0.3].mean()
        assert metrics[f".{name}/validate.bias.content"] == pytest.approx((forecast - spend).mean(), abs=1e-3)


@pytest.mark.parametrize(("objective", "power"), [("poisson", 1), ("tweedie", 1.5)])
def test_deviance_matches_scikit_learn(objective, power):
    expected, mean = torch.tensor([0.0, 0.5, 3.0]), torch.tensor([0.2, 0.5, 1.0])
    deviance = compute_deviance(objective, mean.log(), expected).mean()
    assert deviance == pytest.approx(mean_tweedie_deviance(expected, mean, power=power), rel=1e-5)


@pytest.mark.parametrize(("values", "message"), [([1, 2, -3, 4], "Row 2, y.*needs 0 or more"), ([0] * 4, "positive")])
def test_poisson_rejects_negative_or_all_zero_targets(values, message):
    table = pa.table({"x": range(4), "y": values})
    model = rf.Model.xs(x=rf.Number, y=rf.Number(mask=True, objective="poisson"))
    with pytest.raises(rf.DataError, match=message):
        model.fit(table, validate=table, verbose=False)


def test_large_training_values_are_reachable_and_one_outlier_is_not_learned():
    x = np.random.default_rng(0).random(400)
    bimodal, outlier = np.where(x > 0.8, 1e7, 1 + x), np.where(np.arange(400) == 7, 1e200, x)
    table = pa.table({"x": x, "median": bimodal, "mean": bimodal, "outlier": outlier})
    targets = {"median": rf.Number(mask=True), "mean": rf.Number(mask=True, objective="mse")}
    model = fit_model(table, 25, x=rf.Number, outlier=rf.Number(mask=True), **targets)
    low, high = model.predict([{"x": 0.3}, {"x": 0.95}], flat=True).to_pylist()
    assert (high["median"], high["mean"]) == pytest.approx((1e7, 1e7), rel=0.3)
    assert (low["median"], low["outlier"], high["outlier"]) == pytest.approx((1.3, 0.3, 0.95), abs=0.2)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.floats(-1e12, 1e12).map(lambda value: round(value, 2)), min_size=1, max_size=8))
def test_quantile_targets_decode_to_recurring_training_values(values):
    sample = np.repeat(values, 3)
    target = fit_state(rf.Number(), sample).target
    tolerance = 1e-5 * (abs(target.center) + target.spread)
    assert target.decode_quantiles(target.encode_quantiles(sample)) == pytest.approx(sample, rel=1e-4, abs=tolerance)


@pytest.mark.parametrize("values", [[9.96921e36] * 9, [-1e308, 0.0, 1e308], [1.0] * 9 + [9.96921e36] * 9])
def test_extreme_values_give_finite_features_and_targets(values):
    leaf, raw = rf.Number(), np.array([*values, 0.0])
    state = fit_state(leaf, values)
    assert np.isfinite(leaf.compute_features(raw, state)).all()
    assert leaf.encode_target(raw, state).isfinite().all()


def test_recurring_fill_values_do_not_change_the_target_scale():
    clean = [1.0, 2.0, 3.0] * 30
    filled = clean + [9.96921e36] * 9
    for samples in ([filled], [clean, filled]):
        target = fit_state(rf.Number(), *samples).target
        assert (target.mean, target.mean_gains) == (2, [1])


def make_table(offset):
    x = offset + np.arange(300) % 10
    return pa.table({"number": x, "flag": x % 10 > 4, "median": 2 * x, "mean": 2 * x, "rank": 2 * x})


@pytest.fixture(scope="module")
def first_fit():
    fields = {
        "number": rf.Number,
        "flag": rf.Boolean(mask=True),
        "median": rf.Number(mask=True),
        "mean": rf.Number(mask=True, objective="mse"),
        "rank": rf.Quantile(mask=True),
    }
    return fit_model(make_table(0), 4, **fields)


def test_a_later_fit_learns_a_new_range(first_fit, tmp_path):
    shifted = make_table(100)
    model = rf.Model.load(
        fit_again(copy.deepcopy(first_fit), shifted, 10, batch_size=32, learning_rate=0.005).save(tmp_path / "model.rf")
    )
    assert model.validate(shifted, verbose=False)[0][".flag/validate.auc.content"] > 0.95
    for name in ("median", "mean", "rank"):
        assert predict_column(model, shifted, name).mean() == pytest.approx(209, rel=0.1)


def test_extending_a_scale_does_not_move_predictions(first_fit):
    table = make_table(0)
    model = fit_again(copy.deepcopy(first_fit), make_table(1000), 1, learning_rate=1e-12)
    assert len(rf.Number.get_state(model, "mean").extensions) == 1
    for name in ("flag_probability", "median", "mean", "rank"):
        assert predict_column(model, table, name) == pytest.approx(predict_column(first_fit, table, name), abs=1e-3)


def test_scales_are_kept_by_a_frozen_fit_and_by_data_in_range(first_fit):
    frozen = copy.deepcopy(first_fit)
    frozen.extend(extra=rf.Number(mask=True))
    fit_again(frozen, make_table(1000).append_column("extra", make_table(0)["mean"]), 1, freeze=True)
    for model in (frozen, fit_again(copy.deepcopy(first_fit), make_table(0), 1)):
        assert rf.Number.get_state(model, "mean") == rf.Number.get_state(first_fit, "mean")
        assert rf.Quantile.get_state(model, "rank").range_starts == [0]


@pytest.mark.parametrize("leaf", [rf.Number(), rf.Quantile()], ids=type)
@pytest.mark.parametrize("offset", [-1000, 1000])
def test_an_extension_appends_features_that_resolve_the_new_range(leaf, offset):
    old, new = np.arange(10.0), offset + np.arange(10.0)
    before, after = fit_state(leaf, old), fit_state(leaf, old, new)
    values, feature_count = np.concatenate([old, new]), leaf.n_features(before)
    features = leaf.compute_features(values, after)
    assert np.array_equal(features[:, :feature_count], leaf.compute_features(values, before))
    assert len(np.unique(features[10:, feature_count:], axis=0)) == 10


def test_negative_values_in_any_fit_allow_negative_predictions():
    leaf, output = rf.Number(objective="mse"), torch.tensor([[-5.0]])
    assert leaf.decode(output, fit_state(leaf, [0, 1, 2]))["content"] == 0
    assert leaf.decode(output, fit_state(leaf, [0, 1, 2], [-1, 1]))["content"] < 0


def test_stacked_features_equal_those_of_each_field():
    leaf, values = rf.Number(), np.random.default_rng(0).normal(size=(3, 50)) * [[1], [100], [1e6]]
    states = [fit_state(leaf, row, row + 50 * row.std()) for row in values]
    features = np.empty((3, leaf.n_features(states[0]), 50), np.float32)
    leaf.build_featurizer(states)(values, features)
    for row, state, stacked in zip(values, states, features, strict=True):
        assert np.array_equal(leaf.compute_features(row, state).T, stacked)


@pytest.mark.parametrize(
    ("pattern", "strings"),
    [("$1,234.5", ["$1,074.79", "-$3", " 12.5", ""]), ("1.234,5 €", ["1.074,79 €", "-3", "12,5€", " "])],
)
def test_a_pattern_reads_formatted_strings(pattern, strings):
    leaf = rf.Number(pattern=pattern)
    assert leaf.validate_values(pa.array(strings)).to_pylist() == [1074.79, -3, 12.5, None]
    with pytest.raises(rf.BadValue) as error:
        leaf.validate_values(pa.array(["1", "1,23.4,5"]))
    assert error.value.index == 1


def test_a_wide_decimal_is_read_as_the_nearest_float():
    values = pa.array([Decimal(10**45), Decimal("0.1")], pa.decimal256(60, 5))
    assert rf.Number().encode(values, None).tolist() == [1e45, 0.1]


def test_a_reservoir_sample_is_uniform_and_independent_of_chunking():
    samples = []
    for chunk_count in (1, 37):
        reservoir = Reservoir(capacity=500)
        for chunk in np.array_split(np.arange(20_000), chunk_count):
            reservoir.add_rows(chunk)
        samples.append(reservoir.pop_rows().tolist())
    assert samples[0] == samples[1] and len(set(samples[0])) == 500
    assert np.mean(samples[0]) == pytest.approx(10_000, rel=0.08)


def test_later_fit_learns_shifted_vectors_without_moving_predictions(tmp_path):
    noise = np.random.default_rng(0).normal(size=(200, 2))

    def make_records(shift):
        return [{"source": (row + shift).tolist(), "copy": (row + shift).tolist(), "y": row[0] > 0} for row in noise]

    def predict_columns(model):
        table = model.predict(shifted, flat=True)
        return np.array(table["copy"].to_pylist()), table["y_probability"].to_numpy()

    model = rf.Model.xs(source=rf.Vector(n_dim=2), copy=rf.Vector(n_dim=2, mask=True), y=rf.Boolean(mask=True))
    model.fit(make_records(0), max_epochs=2, verbose=False)
    shifted = make_records(5000)
    before = predict_columns(model)
    model.fit(shifted, max_steps=1, learning_rate=1e-12, verbose=False)
    for actual, expected in zip(predict_columns(model), before, strict=True):
        assert actual == pytest.approx(expected, abs=1e-4)
    model.fit(shifted, max_epochs=20, early_stopping=False, verbose=False)
    copies, probabilities = predict_columns(rf.Model.load(model.save(tmp_path / "model.rf")))
    assert copies.mean() == pytest.approx(5000, rel=0.05)
    assert ((probabilities > 0.5) == (noise[:, 0] > 0)).mean() > 0.8
