"""Cluster: regrouping, assignments and predictions."""

import copy
import math

import numpy as np
import pyarrow as pa
import pytest
from lightning.pytorch import Callback

import relflow as rf
from relflow.datatypes import categorical

SAMPLED_MASK = rf.Mask(rate=0.3, reconstruct=True)
FIT_OPTIONS = {"verbose": False, "batch_size": 32}


def make_shops(count=640, seed=0, first=0, groups=3):
    """24 shops, whose group sets the level of their sales."""
    rng = np.random.default_rng(seed)
    shop = first + rng.permutation(count) % 24
    return pa.table({"shop": shop, "sales": 4.0 * (shop % groups) + rng.normal(0, 0.1, count)})


def make_model(**options):
    options = {"bounds": (2, 6), "mask": SAMPLED_MASK} | options
    return rf.Model.xs(d_model=32, shop=rf.Cluster(**options), sales=rf.Number(mask=True))


def fit_model(model, data=None, **options):
    return model.fit(
        make_shops() if data is None else data, **(FIT_OPTIONS | {"max_epochs": 8, "rollback": False} | options)
    )


def get_partition(model):
    assignments = rf.Cluster.assignments(model, "shop")
    clusters = {each["cluster"] for each in assignments.values()}
    return {
        frozenset(label for label in assignments if assignments[label]["cluster"] == cluster) for cluster in clusters
    }


def get_committed_columns(model):
    return rf.Cluster.status(model, "shop")["committed"]


def predict_sales(model, shop):
    return model.predict({"shop": shop}, flat=True)["sales"][0].as_py()


def get_probabilities(model, label):
    return rf.Cluster.assignments(model, "shop")[label]["probabilities"]


@pytest.fixture(scope="module")
def trained():
    return fit_model(make_model())


@pytest.fixture
def model(trained):
    return copy.deepcopy(trained)


def test_bounds_have_two_spellings():
    assert rf.Cluster(bounds=4).n_clusters == (4, 4)
    assert rf.Cluster(n_clusters=[2, 5]).bounds == (2, 5)
    model = make_model()
    model.update(rf.where("n_clusters") == (2, 6), n_clusters=3)
    assert model.schema.find("shop").bounds == (3, 3)
    with pytest.raises(rf.SchemaError, match="both bounds and n_clusters"):
        rf.Cluster(bounds=2, n_clusters=2)
    schema = model.schema
    assert rf.Schema.model_validate_json(schema.model_dump_json()) == schema


@pytest.mark.parametrize("bounds", [0, (3, 2), (0, 2), True, 2.0, "4", (1, 2, 3), 5000, None])
def test_bad_bounds_are_rejected(bounds):
    with pytest.raises(rf.SchemaError, match="bounds"):
        rf.Cluster(bounds=bounds)


def test_revival_recovers_the_groups(trained):
    assert get_partition(trained) == {frozenset(range(group, 24, 3)) for group in range(3)}
    usage = rf.Cluster.status(trained, "shop")["usage"]
    assert [usage[column] for column in get_committed_columns(trained)] == pytest.approx([1 / 3] * 3, abs=0.1)
    assert [predict_sales(trained, shop) for shop in range(3)] == pytest.approx([0, 4, 8], abs=0.7)


@pytest.mark.parametrize("options", [{"revive_temperature": 0}, {"mask": False}])
def test_nothing_is_revived_without_a_schedule_or_a_mask(options, caplog):
    model = fit_model(make_model(**options))
    assert get_committed_columns(model) == (0, 1)
    assert ("never regrouped" in caplog.text) == ("mask" in options)


@pytest.mark.parametrize("seed", [0, 6])
def test_noise_adds_no_clusters(seed):
    data = make_shops(seed=2 * seed)
    model = fit_model(make_model(), data.set_column(1, "sales", make_shops(seed=2 * seed + 1)["sales"]), seed=seed)
    assert len(get_committed_columns(model)) == 2


def test_clusters_with_one_vector_merge(model):
    used, unused = (
        rf.Cluster.assignments(model, "shop")[0]["cluster"],
        min({*range(6)} - {*get_committed_columns(model)}),
    )
    projection = model._model_state.weights["embedder.projection", "/shop"]
    projection[unused] = projection[used]
    for shop in range(0, 24, 3):
        rf.Cluster.assign(model, "shop", shop, unused if shop % 2 else used)
    assert len(get_committed_columns(model)) == 4
    fit_model(model, max_epochs=4, learning_rate=1e-5)
    assert len(get_committed_columns(model)) == len(get_partition(model)) == 3


def test_a_resumed_fit_equals_an_uninterrupted_one(tmp_path):
    # A GPU adds in no fixed order, so only the CPU repeats itself exactly.
    fit_model(make_model(), max_epochs=3, checkpoint_dir=tmp_path, accelerator="cpu")
    resumed, uninterrupted = (
        fit_model(make_model(), checkpoint_dir=directory, accelerator="cpu") for directory in (tmp_path, None)
    )
    assert rf.Cluster.assignments(resumed, "shop") == rf.Cluster.assignments(uninterrupted, "shop")


def test_growth_keeps_learned_assignments(model):
    before, unknown = rf.Cluster.assignments(model, "shop"), predict_sales(model, 999)
    fit_model(model, make_shops(first=12), max_epochs=1, learning_rate=1e-12)
    assert rf.Cluster.vocabulary(model, "shop")[:24] == tuple(before)
    assert len(rf.Cluster.vocabulary(model, "shop")) == 36
    assert all(
        get_probabilities(model, shop) == pytest.approx(before[shop]["probabilities"], abs=1e-5) for shop in before
    )
    assert predict_sales(model, 999) == pytest.approx(unknown, abs=1e-3)


def test_a_frozen_field_is_not_regrouped():
    model = fit_model(make_model(), max_epochs=3)
    before = rf.Cluster.assignments(model, "shop")
    model.extend(again=rf.Number(mask=True))
    fit_model(model, make_shops().append_column("again", make_shops()["sales"]), max_epochs=4, freeze=True)
    assert rf.Cluster.assignments(model, "shop") == before


def test_assign_is_saved_and_changes_one_label(model, tmp_path):
    before, unknown = rf.Cluster.assignments(model, "shop"), predict_sales(model, 999)
    assert rf.Cluster.assign(model, "shop", 100, before[2]["cluster"]) == 24
    assert rf.Cluster.assign(model, "shop", 101, [0, 0, 0.25, 0, 0, 0.75]) == 25
    model = rf.Model.load(model.save(tmp_path / "model.rf"))
    assert predict_sales(model, 100) == pytest.approx(8, abs=1.5)
    assert get_probabilities(model, 101) == pytest.approx([0, 0, 0.25, 0, 0, 0.75], abs=1e-6)
    assert all(
        get_probabilities(model, shop) == pytest.approx(before[shop]["probabilities"], abs=1e-6) for shop in before
    )
    assert predict_sales(model, 999) == pytest.approx(unknown, abs=1e-4)


def test_assign_before_training_initializes_the_assignment(tmp_path):
    model = make_model()
    assert rf.Cluster.assign(model, "shop", 7, 4) == 0
    with pytest.raises(RuntimeError, match="not been fitted"):
        predict_sales(model, 7)
    model = fit_model(rf.Model.load(model.save(tmp_path / "model.rf")), max_epochs=1)
    assert get_probabilities(model, 7)[4] == pytest.approx(1)


@pytest.mark.parametrize(
    ("label", "assignment"),
    [(50, bad) for bad in (6, -1, True, 1.0, "1", [1], [0.5] * 6, [2, -1, 0, 0, 0, 0], [math.nan] * 6, [1, [2]])]
    + [(bad, 0) for bad in (None, "text", math.nan, [1], object())],
)
def test_a_bad_assignment_changes_nothing(trained, label, assignment):
    before = rf.Cluster.assignments(trained, "shop")
    with pytest.raises(rf.SchemaError, match="/shop"):
        rf.Cluster.assign(trained, "shop", label, assignment)
    assert rf.Cluster.assignments(trained, "shop") == before


def test_an_override_is_undone_and_blocks_changes(model, tmp_path):
    before = rf.Cluster.assignments(model, "shop")
    with pytest.raises(KeyError), rf.Cluster.override(model, "shop", {0: before[2]["cluster"], 100: 0}):
        assert predict_sales(model, 0) > 6
        for change in (
            lambda: model.save(tmp_path / "model.rf"),
            lambda: model.update("sales", weight=2.0),
            lambda: rf.Cluster.assign(model, "shop", 1, 0),
            lambda: fit_model(model),
        ):
            with pytest.raises(RuntimeError, match="override"):
                change()
        raise KeyError
    assert rf.Cluster.assignments(model, "shop") == before
    assert predict_sales(model, 0) < 1


def test_training_reports_its_clusters_and_blocks_assign(model):
    logged = {}

    class MetricRecorder(Callback):
        def on_train_batch_end(self, trainer, *_):
            logged.update(trainer.callback_metrics)
            with pytest.raises(RuntimeError, match="fit is running"):
                rf.Cluster.assign(model, "shop", 1, 0)

    fit_model(model, max_steps=3, callbacks=[MetricRecorder()], log_every_n_steps=1)
    assert logged[".shop/train.cluster.committed"] == logged[".shop/train.cluster.active"] == 3
    assert logged[".shop/train.cluster.usage_entropy"] == pytest.approx(math.log(3), abs=0.1)
    assert logged[".shop/train.cluster.adherence"] < 1e-3
    assert logged[".shop/train.loss.cluster"] > 0


@pytest.mark.parametrize("full_softmax", [categorical.MAX_FULL_SOFTMAX_LABELS, 4])
def test_predictions_and_metrics_agree(full_softmax, monkeypatch):
    monkeypatch.setattr(categorical, "MAX_FULL_SOFTMAX_LABELS", full_softmax)
    data = make_shops(groups=24).filter(pa.compute.field("shop") < 6)
    model = rf.Model.xs(d_model=32, shop=rf.Cluster(bounds=6, mask=True), sales=rf.Number)
    fit_model(model, data, max_epochs=15, learning_rate=0.02)
    test = make_shops(48, seed=2, groups=24)
    is_correct = np.equal(model.predict(test, flat=True)["shop"], test["shop"])
    metrics = {name.partition("validate.")[2]: value for name, value in model.validate(test, **FIT_OPTIONS)[0].items()}
    assert (metrics["targets.known"], metrics["targets.unavailable"], metrics["coverage.content"]) == (12, 36, 0.25)
    assert metrics["accuracy.all"] == pytest.approx(is_correct.mean())
    assert metrics["accuracy.content"] == pytest.approx(is_correct.sum() / 12) and is_correct.sum() > 8
    assert metrics["loss.content"] == pytest.approx(metrics["nll.content"])
    assert math.isnan(model.validate(make_shops(24, first=50), **FIT_OPTIONS)[0][".shop/validate.nll.content"])

    # A target's assignments are still there once it has been trained as an input too.
    before = get_probabilities(model, 0)
    model.update("shop", mask=SAMPLED_MASK)
    assert get_probabilities(fit_model(model, data, max_steps=2, learning_rate=1e-12), 0) == pytest.approx(
        before, abs=1e-5
    )


def test_the_prediction_struct(model):
    model.update("shop", mask=True)
    column = model.predict(make_shops(4))["predictions"]
    assert "cluster: struct<value: int32 not null, probability: float not null>" in str(column.type)
    assert "content: struct<value: large_string, probability: float not null>" in str(column.type)
    row = model.predict(make_shops(1), flat=True).to_pylist()[0]
    assert row["shop"] in range(24) and row["shop_cluster"] in get_committed_columns(model)
    assert 1 / 24 <= row["shop_probability"] < 1 / 3 <= row["shop_cluster_probability"] <= 1
