"""`Model.evaluate` and its report, compared with scikit-learn's metrics of plain predictions."""

import copy
import datetime as dt
import os
import shutil
import subprocess

import numpy as np
import pyarrow as pa
import pytest
from evaluation_models import (
    MARKUP,
    START,
    ParsedPage,
    fit_fraud_model,
    fit_multitarget_model,
    fit_nested_model,
    get_metrics,
    make_accounts,
    make_multitarget_table,
    make_nested_orders,
    predict_probabilities,
)
from sklearn import metrics
from sklearn.calibration import calibration_curve

import relflow as rf

TRAIN, TEST = make_multitarget_table(600, 0), make_multitarget_table(500, 1)


@pytest.fixture(scope="module")
def report():
    return fit_multitarget_model().evaluate(TEST, by="region")


@pytest.fixture(scope="module")
def flag_predictions():
    labeled = TEST.drop_null()
    return np.array(labeled["flag"]), predict_probabilities(fit_multitarget_model(), labeled, "flag")


def test_boolean_metrics_equal_scikit_learns(report, flag_predictions):
    labels, probabilities = flag_predictions
    training_labels = np.array(TRAIN["flag"].drop_null())
    constant = np.full(len(labels), (training_labels.sum() + 1) / (len(training_labels) + 2))
    for column, predicted in (("value", probabilities), ("baseline", constant)):
        actual = get_metrics(report, "flag", column)
        assert actual["auc"] == pytest.approx(metrics.roc_auc_score(labels, predicted), abs=1e-4)
        assert actual["average_precision"] == pytest.approx(
            metrics.average_precision_score(labels, predicted), abs=1e-4
        )
        assert actual["log_loss"] == pytest.approx(metrics.log_loss(labels, predicted), abs=1e-5)
        assert actual["brier"] == pytest.approx(metrics.brier_score_loss(labels, predicted), abs=1e-5)
    observed, predicted = calibration_curve(labels, probabilities, n_bins=10, strategy="quantile")
    np.testing.assert_allclose(report.calibration["observed"], observed, atol=1e-5)
    calibration_error = np.average(np.abs(observed - predicted), weights=report.calibration["count"])
    assert report["flag"]["calibration_error"] == pytest.approx(calibration_error, abs=1e-5)
    for row in report.thresholds.to_pylist():
        predicted = probabilities >= row["threshold"]
        assert row["recall"] == pytest.approx(metrics.recall_score(labels, predicted))
        precision = metrics.precision_score(labels, predicted, zero_division=np.nan)
        assert row["precision"] == pytest.approx(precision, nan_ok=True)


def test_class_metrics_equal_scikit_learns(report):
    model, labels = fit_multitarget_model(), TEST["kind"].to_pylist()
    predicted, classes = model.predict(TEST, flat=True)["kind"].to_pylist(), sorted(set(labels))
    assert report["kind"]["accuracy"] == pytest.approx(metrics.accuracy_score(labels, predicted))
    commonest = max(classes, key=TRAIN["kind"].to_pylist().count)
    assert get_metrics(report, "kind", "baseline")["accuracy"] == pytest.approx(labels.count(commonest) / 500)
    matrix = metrics.confusion_matrix(labels, predicted)
    expected = {(classes[i], classes[j]): count for (i, j), count in np.ndenumerate(matrix) if count}
    assert {(row["truth"], row["predicted"]): row["count"] for row in report.confusions.to_pylist()} == expected
    with model.override("kind", topk=[3]):
        rankings = [row["kind"]["content"]["topk"] for row in model.predict(TEST)["predictions"].to_pylist()]
    hits = [label in [entry["value"] for entry in ranking] for label, ranking in zip(labels, rankings, strict=True)]
    assert report["kind"]["top_3"] == pytest.approx(np.mean(hits))


def test_number_metrics_equal_scikit_learns(report):
    output, sizes = fit_multitarget_model().predict(TEST, flat=True).to_pydict(), np.array(TEST["size"])
    assert report["size"]["mae"] == pytest.approx(metrics.mean_absolute_error(sizes, output["size"]), rel=1e-5)
    assert report["size"]["rmse"] == pytest.approx(metrics.root_mean_squared_error(sizes, output["size"]), rel=1e-5)
    assert report["size"]["bias"] == pytest.approx(np.mean(output["size"] - sizes), abs=1e-5)
    is_covered = (output["size_q10"] <= sizes) & (sizes <= output["size_q90"])
    assert report["size"]["interval_80_coverage"] == pytest.approx(is_covered.mean())
    baseline = get_metrics(report, "size", "baseline")
    assert baseline["mae"] == pytest.approx(np.abs(sizes - np.median(TRAIN["size"])).mean(), rel=0.01)
    assert baseline["rmse"] == pytest.approx(np.sqrt(np.square(sizes - np.mean(TRAIN["size"])).mean()), rel=0.01)


def test_an_unseen_label_counts_as_an_error():
    model, records = fit_multitarget_model(), make_multitarget_table(40, 3).to_pylist()
    accuracy = model.evaluate(records)["kind"]["accuracy"]
    actual = model.evaluate(records + [record | {"kind": "new"} for record in records])["kind"]
    assert (actual["coverage"], actual["accuracy"]) == (0.5, pytest.approx(accuracy / 2))


def test_an_interval_has_the_binomial_width(report):
    accuracy, low, high = (get_metrics(report, "kind", column)["accuracy"] for column in ("value", "low", "high"))
    assert low < accuracy < high
    assert high - low == pytest.approx(2 * 1.96 * np.sqrt(accuracy * (1 - accuracy) / 500), rel=0.2)


def test_intervals_resample_records_and_not_items():
    def measure_width(copy_count):
        records = [record | {"orders": record["orders"][:1] * copy_count} for record in make_nested_orders(300, 1)]
        report = fit_nested_model().evaluate(records)
        return get_metrics(report, "orders.late", "high")["brier"] - get_metrics(report, "orders.late", "low")["brier"]

    assert measure_width(16) > measure_width(1) / 2  # Independent items would give a quarter.


def test_a_slice_equals_an_evaluation_of_its_records(report):
    north = fit_multitarget_model().evaluate([record for record in TEST.to_pylist() if record["region"] == "north"])
    values = [row["value"] for row in report.slices.to_pylist() if row["slice"] == "north"]
    assert values == pytest.approx(north.metrics["value"].to_pylist(), rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([*range(50), *[None] * 10], {f"{i} to {i + 9}": 10 for i in range(0, 50, 10)} | {"(null)": 10}),
        ([*"abcdefghijkl"] * 4 + [*"mnopqrstuvwx"], dict.fromkeys("abcdefghijkl", 4) | {"(others)": 12}),
        ([None] * 60, {"(null)": 60}),
    ],
)
def test_slices_are_few_and_hold_every_record(values, expected):
    records = [record | {"group": value} for record, value in zip(make_accounts(60, 1), values, strict=True)]
    slices = fit_fraud_model().evaluate(records, by="group").slices
    assert {row["slice"]: row["count"] for row in slices.to_pylist()} == expected


def test_one_class_leaves_auc_undefined(tmp_path):
    report = fit_fraud_model().evaluate(make_accounts(1, 1))
    assert np.isnan(report["fraud"]["auc"])
    assert "n/a" in report.save(tmp_path / "one.html").read_text()
    with pytest.raises(rf.DataError, match="both true and false"):
        report.choose_threshold(recall=0.5)


@pytest.mark.parametrize(("false_positive_cost", "false_negative_cost"), [(1, 1), (1, 9), (4, 1), (1e6, 1), (1, 1e6)])
def test_the_threshold_for_costs_is_the_cheapest(report, flag_predictions, false_positive_cost, false_negative_cost):
    labels, probabilities = flag_predictions

    def compute_cost(threshold):
        predicted = probabilities >= threshold
        return false_positive_cost * (predicted & ~labels).sum() + false_negative_cost * (~predicted & labels).sum()

    threshold = report.choose_threshold(
        false_positive_cost=false_positive_cost, false_negative_cost=false_negative_cost
    )
    assert compute_cost(threshold) == min(map(compute_cost, [*probabilities, 1]))


def test_a_saved_threshold_gives_the_requested_precision_or_recall(report, flag_predictions):
    (labels, probabilities), model = flag_predictions, copy.deepcopy(fit_multitarget_model())
    precisions, recalls, _ = metrics.precision_recall_curve(labels, probabilities)

    def predict_flags(**goal):
        model.update("flag", decision_threshold=report.choose_threshold("flag", **goal))
        return np.array(model.predict(TEST.drop_null(), flat=True)["flag"])

    predicted = predict_flags(precision=0.7)
    assert metrics.precision_score(labels, predicted) >= 0.7
    assert metrics.recall_score(labels, predicted) == recalls[precisions >= 0.7].max()
    assert metrics.recall_score(labels, predict_flags(recall=0.9)) == recalls[recalls >= 0.9].min()


def test_the_text_shows_labels_literally(report):
    text = str(report)
    assert f"{report['flag']['auc']:.3f}" in text
    assert "[/b]" in text and "<img src=k" in text and "\x1b" not in text


def check_page(html):
    page = ParsedPage(html)
    assert "scriptran" not in page.text and "script" not in [tag for tag, _ in page.tags]
    assert page.text.count(MARKUP) >= 4  # The title, a slice, an importance and the schema.
    assert page.image_titles == ["ROC curve", "Calibration", "Learning curves"]
    assert all(attributes["src"].startswith("data:") for _, attributes in page.tags if "src" in attributes)


def test_a_notebook_gets_escaped_html(report):
    check_page(report._repr_html_())


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_opens_in_a_browser(report, tmp_path):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    command = ["chromium", *flags.split(), "--disable-component-update", "--disable-sync", "--dump-dom"]
    command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command += [f"--user-data-dir={tmp_path / 'profile'}", report.save(tmp_path / "report.html").as_uri()]
    check_page(subprocess.run(command, capture_output=True, check=True, text=True, timeout=90).stdout)


def test_a_model_prints_as_a_tree():
    model = fit_fraud_model()
    lines = [" ".join(line.split()) for line in repr(model).splitlines()]
    assert lines[3:6] == [
        "├─ shop Category, input, 4 labels",
        "├─ events list, any length",
        "│ ├─ amount Number, input",
    ]
    assert lines[-1] == "└─ fraud Boolean, target"
    assert "weights" in lines[0] and "not fitted" in repr(rf.Model(model.schema))


class Fraction(rf.Datatype):
    accepts = (pa.types.is_floating,)

    def encode(self, values, state):
        return np.array(values, np.float32)[:, None]

    def n_outputs(self, state):
        return 1

    def loss(self, output, answer, state):
        return (output - answer).square().sum(1)


def test_every_type_of_target_is_evaluated_explained_and_scored():
    targets = {
        "enum": (rf.Enum(values=("a", "b"), mask=True), lambda x: "ab"[x > 0]),
        "cluster": (rf.Cluster(bounds=2, mask=True), lambda x: "ab"[x > 0]),
        "quantile": (rf.Quantile(mask=True), lambda x: x**3),
        "tags": (rf.Set(mask=True), lambda x: ["a", "bc"[x > 0]]),
        "vector": (rf.Vector(n_dim=2, mask=True), lambda x: [x, -x]),
        "time": (rf.Time(mask=True), lambda x: START + dt.timedelta(days=x)),
        "custom": (Fraction(mask=True), lambda x: x / 2),
    }
    inputs = np.random.default_rng(0).normal(size=200).tolist()
    records = [{"x": x} | {name: make_value(x) for name, (_, make_value) in targets.items()} for x in inputs]
    model = rf.Model.xs(x=rf.Number, **{name: leaf for name, (leaf, _) in targets.items()})
    report = model.fit(records, max_steps=80, verbose=False).evaluate(records)
    text = str(report)
    for name in targets:
        metric = "log_loss" if name in ("enum", "cluster") else "loss"
        assert report[name][metric] < get_metrics(report, name, "baseline")[metric], name
        assert f"{name}: 200 values" in text
        assert model.explain({"x": -1.5}, name)["effect"][0].as_py() != 0
    assert {value["field"] for value in model.surprise(records[0])["values"][0].as_py()} == targets.keys()
    assert report.importance["importance"][0].as_py() > 1


def test_a_listwise_target_gets_ranking_metrics_and_exact_effects():
    scores = np.random.default_rng(0).normal(size=(200, 4)).tolist()
    records = [{"offers": [{"score": score, "won": score == max(row)} for score in row]} for row in scores]
    model = rf.Model.xs(offers=rf.Branch(score=rf.Number, won=rf.Boolean(mask=True, objective="listwise")))
    report = model.fit(records, max_steps=30, verbose=False).evaluate(records)
    assert report["offers.won"]["map@10"] > 0.8 > get_metrics(report, "offers.won", "baseline")["map@10"]
    assert not report.thresholds.num_rows and "MAP@10" in str(report)
    offers = [{"score": score} for score in (0.5, 0.6, -1.0)]
    explanation = model.explain({"offers": offers}, item=0).to_pylist()
    (effect,) = (row["effect"] for row in explanation if row["kind"] == "item" and row["position"] == [1])
    probabilities = predict_probabilities(model, [{"offers": offers}, {"offers": offers[::2]}], "won")
    assert effect == pytest.approx(probabilities[0] - probabilities[3], abs=1e-5)


def test_invalid_calls_name_the_fix(report):
    model, records = fit_fraud_model(), make_accounts(4, 7)
    for call, message in [
        (lambda: model.evaluate(records, by="shops"), "Did you mean 'shop'"),
        (lambda: model.evaluate(records, by="events"), "scalar values"),
        (lambda: model.evaluate([record | {"fraud": None} for record in records]), "labeled records"),
        (lambda: model.evaluate([]), "labeled records"),
        (lambda: report.choose_threshold(), "Pass either both"),
        (lambda: report.choose_threshold(false_positive_cost=1, recall=0.5), "Pass either both"),
        (lambda: report.choose_threshold(precision=80), "at most 1"),
        (lambda: report.choose_threshold("size", recall=0.5), r"has \['flag'\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(RuntimeError, match="not been fitted"):
        rf.Model(model.schema).evaluate(records)
