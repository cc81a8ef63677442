"""The built-in datatypes as inputs and as targets, and a custom datatype."""

import datetime as dt
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

import relflow as rf

COLORS = ("red", "green", "blue")
START = dt.datetime(2026, 1, 5)


def fit_model(data, epochs=1, **fields):
    model = rf.Model(d_model=32, n_layers=1, n_heads=2, **fields)
    return model.fit(data, max_epochs=epochs, batch_size=128, learning_rate=1e-2, verbose=False)


def compute_metrics(model, data):
    return {key.replace("/validate.", " "): value for key, value in model.validate(data, verbose=False)[0].items()}


def predict_content(model, data, name):
    return [row[name]["content"] for row in model.predict(data)["predictions"].to_pylist()]


def make_fields(**options):
    return {
        "number": rf.Number(**options),
        "quantile": rf.Quantile(**options),
        "boolean": rf.Boolean(**options),
        "category": rf.Category(topk=[2], **options),
        "enum": rf.Enum(values=("blue", "green", "red", "black"), **options),
        "set": rf.Set(**options),
        "vector": rf.Vector(n_dim=2, **options),
        "hash": rf.Hash(n_hashes=2, **options),
        "dateparts": rf.DateParts(dateparts=["hour_of_day"], **options),
        "time": rf.Time(**options),
    }


def make_values(k, noise=0.0):
    """A value of every type, each of which follows from `k`."""
    return {
        "number": 100.0 * k + noise,
        "quantile": 10.0**k + noise / 10,
        "boolean": k == 1,
        "category": 10 * k,
        "enum": COLORS[k],
        "set": [COLORS[k], "any"],
        "vector": [1000.0 + 10 * k, -10.0 * k + noise],
        "hash": f"id{k}",
        "dateparts": START + dt.timedelta(hours=8 * k),
        "time": START + dt.timedelta(days=k),
    }


def make_records(size, seed):
    rng = np.random.default_rng(seed)
    return [{"k": int(k)} | make_values(int(k), rng.normal()) for k in rng.integers(3, size=size)]


@pytest.fixture(scope="module")
def targets():
    return fit_model(make_records(600, 0), 25, k=rf.Category(p_unavailable=0.0), **make_fields(mask=True))


@pytest.fixture(scope="module")
def inputs():
    """Each record shows one field, so every type has to determine the target alone."""
    names = [name for name in make_fields() if name not in ("hash", "time")]
    rows = [
        dict.fromkeys(make_fields()) | {"y": row["k"] == 1, (name := names[index % len(names)]): row[name]}
        for index, row in enumerate(make_records(1600, 1))
    ]
    rows[0] |= {"hash": "a", "time": START}
    return fit_model(rows, 8, **make_fields(), y=rf.Boolean(mask=True))


@pytest.mark.parametrize("name", [name for name in make_fields() if name not in ("hash", "time")])
def test_an_input_determines_the_target(inputs, name):
    rows = [dict.fromkeys(make_fields()) | {name: make_values(k)[name]} for k in range(3)]
    assert inputs.predict(rows, flat=True)["y"].to_pylist() == [False, True, False]


def test_every_target_is_learned(targets):
    scores = compute_metrics(targets, make_records(200, 2))
    for name in (".category accuracy.content", ".enum accuracy.content", ".hash accuracy.content", ".set accuracy.set"):
        assert scores[name] == 1
    assert scores[".boolean auc.content"] == 1
    assert scores[".number mae.content"] < 15
    assert scores[".quantile mae.content"] < 5
    assert scores[".vector mae.content"] < 1.5
    assert scores[".dateparts mae.content.hour_of_day"] < 0.3
    assert scores[".time mae.content"] < 6 * 3600


def test_metrics_match_scikit_learn(targets):
    rng = np.random.default_rng(3)
    rows = [row | {"k": int(rng.integers(3))} if rng.random() < 0.4 else row for row in make_records(200, 3)]
    for row in rows[::7]:
        row["set"] = [*row["set"], "new", "new", "newer"]
    scores, predicted, truth = (
        compute_metrics(targets, rows),
        targets.predict(rows, flat=True).to_pydict(),
        pa.Table.from_pylist(rows),
    )
    truth, expected = truth.to_pydict(), {}
    for name in ("number", "quantile", "vector"):
        errors = np.array(predicted[name]) - truth[name]
        expected |= {f".{name} mae.content": abs(errors).mean(), f".{name} rmse.content": (errors**2).mean() ** 0.5}
    for name in ("category", "enum"):
        expected[f".{name} accuracy.content"] = metrics.accuracy_score(truth[name], predicted[name])
    expected[".boolean auc.content"] = metrics.roc_auc_score(truth["boolean"], predicted["boolean_probability"])
    expected[".boolean recall@0.5.content"] = metrics.recall_score(truth["boolean"], predicted["boolean"])
    labels = [*rf.Set.vocabulary(targets, "set"), "new", "newer"]
    true, positive = (
        np.array([[label in members for label in labels] for members in side["set"]]) for side in (truth, predicted)
    )
    complete = ~true[:, -1]
    for name in ("precision", "recall", "f1"):
        score = getattr(metrics, f"{name}_score")
        expected[f".set {name}.content"] = score(true[:, :-2], positive[:, :-2], average="micro")
    expected |= {
        ".set recall.all": metrics.recall_score(true, positive, average="micro"),
        ".set f1.all": metrics.f1_score(true, positive, average="micro"),
        ".set accuracy.content": 1 - metrics.hamming_loss(true[:, :-2], positive[:, :-2]),
        ".set accuracy.set": metrics.accuracy_score(true[complete], positive[complete]),
        ".set coverage.set": complete.mean(),
        ".set coverage.content": true[:, :-2].sum() / true.sum(),
        ".set targets.unavailable": true[:, -2:].sum(),
        ".set sets.complete": complete.sum(),
    }
    assert 0.3 < expected[".set accuracy.set"] < 0.95
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-3)


def test_every_type_predicts_the_same_after_loading(targets, inputs, tmp_path):
    rows = make_records(20, 4)
    for model in (targets, inputs):
        loaded = rf.Model.load(model.save(tmp_path / "model.rf"))
        assert loaded.predict(rows).equals(model.predict(rows))
        assert model.predict([]).schema == model.predict(rows).schema
    assert compute_metrics(rf.Model.load(targets.save(tmp_path / "model.rf")), rows) == compute_metrics(targets, rows)


def test_inspection(targets):
    assert rf.Enum.vocabulary(targets, "enum") == ("blue", "green", "red", "black")
    assert rf.Enum.vocabulary(rf.Model(targets.schema), "enum") == ("blue", "green", "red", "black")
    counts = rf.Enum.counts(targets, "enum")
    assert counts["black"] == 0
    assert counts["green"] == rf.Boolean.counts(targets, "boolean")[True] == rf.Set.counts(targets, "set")["green"] > 0
    training_values, statistics = (
        [row["quantile"] for row in make_records(600, 0)],
        rf.Quantile.normalization(targets, "quantile"),
    )
    assert min(training_values) <= statistics["minimum"] < 1 < 100 < statistics["maximum"] <= max(training_values)
    assert statistics["median"] == pytest.approx(np.median(training_values), abs=0.1)
    assert rf.Quantile.normalization(rf.Model(targets.schema), "quantile")["median"] is None
    with pytest.raises(ValueError, match="is a Number, not a Set"):
        rf.Set.vocabulary(targets, "number")


@pytest.mark.parametrize(
    ("name", "bad", "message"),
    [
        ("enum", "gren", "not among this Enum's values.*'green'"),
        ("enum", 3, "labels are strings"),
        ("set", [1, 2], "labels are strings"),
        ("set", [["a"]], "Set needs lists"),
        ("vector", [1.0], "needs 2 numbers, not 1"),
        ("vector", [], "needs 2 numbers, not 0"),
        ("vector", [1.0, None], "cannot hold a null"),
        ("vector", ["a", "b"], "lists of numbers"),
        ("quantile", "n/a", "needs numbers"),
        ("hash", [1], "Hash needs"),
    ],
)
def test_a_bad_value_is_named_with_its_row(inputs, name, bad, message):
    rows = make_records(4, 5)
    rows[2][name] = bad
    with pytest.raises(rf.DataError, match=f"Row 2, {name} .*{message}"):
        inputs.predict(rows)


@pytest.mark.parametrize(
    "options",
    [
        {"values": ()},
        {"values": "abc"},
        {"values": (1, "a")},
        {"values": (1, True)},
        {"values": (1, 1)},
        {"values": (2**70,)},
        {"values": (float("nan"),)},
        {"values": ("a", "A"), "cased": False},
    ],
)
def test_enum_rejects_bad_values(options):
    with pytest.raises(rf.SchemaError, match="values"):
        rf.Enum(**options)


def test_enum_labels_keep_their_type(tmp_path):
    rows = [{"a": k % 2, "y": (b"\xff", b"\x00")[k % 2]} for k in range(200)]
    model = fit_model(rows, 16, a=rf.Enum(values=[1, 0]), y=rf.Enum(values=(b"\x00", b"\xff"), mask=True))
    loaded = rf.Model.load(model.save(tmp_path / "model.rf"))
    assert loaded.predict([{"a": 0.0}, {"a": 1}], flat=True)["y"].to_pylist() == [b"\xff", b"\x00"]


def predict_probabilities(model, name, cells):
    rows = [dict.fromkeys(make_fields()) | {name: cell} for cell in cells]
    return model.predict(rows, flat=True)["y_probability"].to_numpy()


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.lists(st.lists(st.sampled_from([*COLORS, "any", "new", "newer", None]), max_size=5), min_size=1, max_size=4))
def test_a_set_is_its_distinct_members(inputs, sets):
    canonical = [sorted({"new" if label == "newer" else label for label in labels if label}) for labels in sets]
    alone = [predict_probabilities(inputs, "set", [labels])[0] for labels in canonical]
    assert predict_probabilities(inputs, "set", sets) == pytest.approx(alone, abs=1e-5)


def test_special_values(inputs):
    scalar, listed, unknown, empty, null = predict_probabilities(inputs, "set", ["red", ["red"], ["new"], [], None])
    assert scalar == pytest.approx(listed, rel=1e-4)
    assert len({unknown, empty, null}) == 3
    nan, infinite, huge = predict_probabilities(inputs, "vector", [[np.nan, 1.0], [1.0, np.inf], [1e38, -1e38]])
    assert nan == pytest.approx(infinite, rel=1e-4)
    assert np.isfinite(huge)
    above, far = predict_probabilities(inputs, "quantile", [200.0, 1e300])
    assert above == pytest.approx(far, rel=1e-4)


def test_set_output_and_growth():
    rows = [{"a": [k % 2], "y": [k % 2, 7]} for k in range(300)]
    model = fit_model(rows, 10, a=rf.Set, y=rf.Set(mask=True))
    assert [label["value"] for label in predict_content(model, rows[:1], "y")[0]] == ["0", "7", "1"]
    model.update("y", threshold=0.5)
    assert [label["value"] for label in predict_content(model, rows[:1], "y")[0]] == ["0", "7"]
    model.fit([{"a": [2], "y": [2]}] * 5, max_steps=1, learning_rate=1e-6, verbose=False)
    assert rf.Set.vocabulary(model, "y") == (0, 7, 1, 2)
    assert [Counter(labels)[7] for labels in model.predict(rows[:2], flat=True)["y"].to_pylist()] == [1, 1]


def test_nested_results_round_trip_through_parquet(tmp_path):
    rows = [{"items": [row, None, row | {"hide": False}]} for row in (r | {"hide": True} for r in make_records(30, 6))]
    rows += [{"items": None}, {"items": []}]
    model = fit_model(rows, items=rf.Branch(k=rf.Category, **make_fields(mask=rf.Mask(query="hide", reconstruct=True))))
    table = model.predict(rows)
    pq.write_table(table, tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == table.to_pylist()
    flat = model.predict(rows, flat=True)
    for name in ("vector", "set", "quantile", "enum"):
        assert flat[name].is_null().to_pylist() == [False, True] * 30


def test_hashes_compare_ids_that_training_never_saw():
    def make_pairs(size, seed):
        rng = np.random.default_rng(seed)
        left, same = rng.integers(-(2**30), 2**30, size), rng.random(size) < 0.5
        return pa.table({"left": left, "right": np.where(same, left, left + 1), "same": same})

    model, unseen = (
        fit_model(make_pairs(1000, 0), 5, left=rf.Hash, right=rf.Hash, same=rf.Boolean(mask=True)),
        make_pairs(500, 1),
    )
    assert compute_metrics(model, unseen)[".same auc.content"] >= 0.99
    narrow = unseen.set_column(0, "left", unseen["left"].cast(pa.int32()))
    assert model.predict(narrow).equals(model.predict(unseen))


def test_hashes_never_change():
    # Saved models depend on these buckets.
    leaf = rf.Hash(n_hashes=2, n_buckets=1000)
    assert leaf.encode_target(leaf.encode(pa.array(["a", "-1"]), leaf.state_type()), None).tolist() == [
        [182, 782],
        [115, 790],
    ]


def test_number_quantiles_cover_uneven_noise():
    def make_table(size, seed):
        rng = np.random.default_rng(seed)
        x = rng.uniform(0, 1, size)
        return pa.table({"x": x, "y": 5 * x + (0.2 + 2 * x) * rng.normal(size=size)})

    model, test_table = (
        fit_model(make_table(6000, 0), 5, x=rf.Number, y=rf.Number(mask=True, quantiles=(0.1, 0.5, 0.9))),
        make_table(4000, 1),
    )
    predicted, x, y = model.predict(test_table, flat=True), test_table["x"].to_numpy(), test_table["y"].to_numpy()
    low, middle, high = (predicted[f"y_q{level}"].to_numpy() for level in (10, 50, 90))
    assert (low <= middle).all()
    assert (middle <= high).all()
    assert 0.77 <= ((low <= y) & (y <= high)).mean() <= 0.83
    assert (high - low)[x > 0.8].mean() > 3 * (high - low)[x < 0.2].mean()


class Bearing(rf.Datatype):
    """A direction in degrees."""

    accepts = (pa.types.is_integer, pa.types.is_floating)
    expects = "degrees"

    def encode(self, values, state):
        radians = np.deg2rad(values.to_numpy())
        return np.stack([np.sin(radians), np.cos(radians)], 1).astype(np.float32)

    def n_features(self, state):
        return 2

    def n_outputs(self, state):
        return 2

    def loss(self, output, answer, state):
        return (output - answer).square().sum(1)

    def decode(self, output, state):
        return {"content": torch.atan2(output[:, 0], output[:, 1]).rad2deg() % 360}


def test_a_custom_datatype(tmp_path):
    rows = [{"legs": [{"out": out, "back": (out + 180) % 360}]} for out in range(360)]
    model = fit_model(rows, 20, legs=rf.Branch(out=Bearing, back=Bearing(mask=True)))
    loaded = rf.Model.load(model.save(tmp_path / "model.rf"))
    assert loaded.predict(rows).equals(model.predict(rows))
    back = loaded.predict(rows, flat=True)["back"].to_numpy()
    assert abs((back - np.arange(360)) % 360 - 180).mean() < 10
    with pytest.raises(rf.DataError, match=r"legs\[0\].out.*Bearing needs degrees"):
        loaded.predict({"legs": [{"out": "north"}]})


@pytest.mark.parametrize(("labels", "rate"), [(3, 0.01), (30, 0.1)])
def test_a_few_common_labels_have_a_lower_unknown_rate(labels, rate):
    table = pa.table({"k": np.arange(600) % labels, "y": np.arange(600) % labels * 1.0})

    def fit_and_predict(**options):
        model = rf.Model.xs(d_model=16, k=rf.Category(**options), y=rf.Number(mask=True))
        return model.fit(table, max_epochs=1, verbose=False).predict(table, flat=True)["y"]

    assert fit_and_predict() == fit_and_predict(p_unavailable=rate) != fit_and_predict(p_unavailable=0.11 - rate)
