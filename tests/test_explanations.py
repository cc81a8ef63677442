"""`Model.importance`, `explain` and `surprise`, compared with plain calls of `predict`."""

import json

import numpy as np
import pyarrow as pa
import pytest
from evaluation_models import (
    MARKUP,
    fit_fraud_model,
    fit_multitarget_model,
    fit_nested_model,
    make_accounts,
    make_nested_orders,
    predict_probabilities,
)
from sklearn.metrics import roc_auc_score

import relflow as rf
from relflow.evaluation import importance


def remove_event(record, position):
    return record | {"events": [event for index, event in enumerate(record["events"]) if index != position]}


def compute_importances(model, data):
    return dict(zip(*model.importance(data).to_pydict().values(), strict=True))


def explain_items(model, record, **options):
    return [row for row in model.explain(record, **options).to_pylist() if row["kind"] == "item"]


@pytest.mark.parametrize("is_screened", [False, True])
def test_the_deciding_field_ranks_first(monkeypatch, is_screened):
    if is_screened:  # Treat the model as a wide one, whose fields share passes.
        monkeypatch.setattr(importance, "SCREENING_PASSES", 2)
        monkeypatch.setattr(importance, "REFINED_NODES", 1)
    importances = compute_importances(fit_fraud_model(), make_accounts(300, 1))
    assert set(list(importances)[:2]) == {"events.amount", "events"}
    noise_fields = ["as_of", "age", "shop", "events.noise", "events.at"]
    assert max(abs(importances[name]) for name in noise_fields) < importances["events.amount"] / 20


def test_importance_reaches_nested_lists():
    importances = compute_importances(fit_nested_model(), make_nested_orders(200, 1))
    assert sorted(importances) == ["orders.lines", "orders.lines.price"]
    assert min(importances.values()) > 0.1


def test_a_wide_model_needs_no_pass_for_each_field(monkeypatch):
    inputs = np.random.default_rng(0).normal(size=(120, 2000))
    columns = {f"x{index}": values for index, values in enumerate(inputs)}
    table = pa.table(columns | {"y": 2 * inputs[77] + inputs[3]})
    model = rf.Model.xs(**dict.fromkeys(columns, rf.Number), y=rf.Number(mask=True))
    model.fit(table, max_steps=25, verbose=False)
    calls, score_records = [], importance.score_records
    monkeypatch.setattr(importance, "score_records", lambda *arguments: calls.append(1) or score_records(*arguments))
    importances = compute_importances(model, table)
    assert list(importances)[:2] == ["x77", "x3"] and importances.keys() == columns.keys()
    assert len(calls) <= 25


def test_the_deciding_event_ranks_first_and_matters_more_than_a_random_one():
    model, records = fit_fraud_model(), [record for record in make_accounts(80, 2) if record["fraud"]]
    explanations = [model.explain(record).to_pylist() for record in records]
    positions = [next(row["position"][0] for row in rows if row["kind"] == "item") for rows in explanations]
    assert np.mean(np.equal(positions, [record["fraud_index"] for record in records])) >= 0.95
    assert all(next(row["field"] for row in rows if row["kind"] == "field") == "events.amount" for rows in explanations)
    original, rng = predict_probabilities(model, records), np.random.default_rng(0)
    random_positions = [rng.integers(len(record["events"])) for record in records]
    ranked, random = (
        predict_probabilities(model, [*map(remove_event, records, each, strict=True)])
        for each in (positions, random_positions)
    )
    assert np.mean(original - ranked) > 3 * np.mean(np.abs(original - random))


def test_an_items_effect_equals_that_of_deleting_it():
    model, record = fit_fraud_model(), make_accounts(2, 3)[1]
    record["events"].insert(1, None)
    items = explain_items(model, record)
    assert len(items) == len(record["events"]) - 1
    for row in items:
        (position,) = row["position"]
        original, reduced = predict_probabilities(model, [record, remove_event(record, position)])
        assert row["effect"] == pytest.approx(original - reduced, abs=1e-5)
        assert json.loads(row["value"])["amount"] == record["events"][position]["amount"]


def test_a_long_list_is_searched():
    record = make_accounts(2, 4, event_count=400)[1]
    items = explain_items(fit_fraud_model(), record)
    assert len(items) < 400 and items[0]["position"] == [record["fraud_index"]]


def test_a_target_in_a_branch_is_explained_by_position():
    model = fit_nested_model()
    first, second = ({"lines": [{"price": price} for price in prices]} for prices in ([0.3], [0.1, -0.9]))
    items = explain_items(model, {"orders": [first, None, second]}, item=2)
    effects = {tuple(row["position"]): row["effect"] for row in items}
    assert effects.keys() == {(0,), (0, 0), (2, 0), (2, 1)}
    records = [{"orders": [first, order]} for order in (second, {"lines": second["lines"][:1]})]
    _, original, _, reduced = predict_probabilities(model, records, "late")
    assert effects[2, 1] == pytest.approx(original - reduced, abs=1e-5)


def test_effects_on_numbers_and_labels_have_a_sign():
    model = fit_multitarget_model()
    (high,), (low,) = (model.explain({MARKUP: x}, "size").to_pylist() for x in (1.5, -1.5))
    assert high["effect"] > 0 > low["effect"] and high["value"] == "1.5"
    assert model.explain({MARKUP: 1.5}, "kind")["effect"][0].as_py() > 0


def make_lines(count, seed, is_anomalous=False):
    """Return points near one line for each group or, if `is_anomalous`, with `y` shuffled."""
    rng = np.random.default_rng(seed)
    group, x = rng.integers(4, size=count), rng.uniform(-2, 2, count)
    slopes, intercepts = np.array([0.7, -0.8, 1.2, -1.3]), np.array([-0.5, 0.5, -0.3, 0.3])
    y = slopes[group] * x + intercepts[group] + rng.normal(0, 0.1, count)
    return pa.table({"group": group, "x": x, "y": rng.permutation(y) if is_anomalous else y})


def test_surprise_finds_values_that_contradict_their_context():
    mask = rf.Mask(rate=0.3, reconstruct=True)
    model = rf.Model.xs(group=rf.Category, x=rf.Number(mask=mask), y=rf.Number(mask=mask))
    model.fit(make_lines(4096, 0), max_steps=250, verbose=False)
    scores = model.surprise(pa.concat_tables([make_lines(1000, 1), make_lines(1000, 2, is_anomalous=True)]))
    assert roc_auc_score(np.arange(2000) >= 1000, scores["surprise"]) >= 0.93
    assert model.evaluate(make_lines(200, 3))["y"]["mae"] < 0.3
    assert compute_importances(model, make_lines(200, 3)).keys() == {"group", "x", "y"}


def test_surprise_scores_each_eligible_value_once_in_any_batch():
    model, records = fit_nested_model(), make_nested_orders(12, 5)
    records[0]["orders"] = [{"lines": [{"price": index / 9, "ask": True} for index in range(19)], "late": True}]
    for record, row in zip(records, model.surprise(records, retain="id").to_pylist(), strict=True):
        orders = {index: order for index, order in enumerate(record["orders"]) if order}
        expected = [("orders.late", [index]) for index in orders]
        for index, order in orders.items():
            expected += [("orders.lines.price", [index, j]) for j, line in enumerate(order["lines"]) if line["ask"]]
        scores = [value["surprise"] for value in row["values"]]
        assert sorted((value["field"], value["position"]) for value in row["values"]) == expected
        assert scores == sorted(scores, reverse=True) and row["id"] == record["id"]
        assert row["surprise"] == pytest.approx(sum(scores))
        assert row["surprise"] == pytest.approx(model.surprise(record)["surprise"][0].as_py(), rel=1e-4)
    assert model.surprise([]).schema == model.surprise(records).schema


def test_surprise_is_the_log_loss_and_rises_for_unseen_nulls_and_labels():
    model, record = fit_multitarget_model(), {MARKUP: 1.5, "flag": True, "kind": "<img src=k4>", "size": 2.1}
    changes = [{}, {"flag": False}, {"kind": "new"}, {"size": None}]
    original, flipped, unseen, null = model.surprise([record | change for change in changes])["surprise"].to_pylist()
    (probability,) = predict_probabilities(model, record, "flag")
    assert flipped - original == pytest.approx(np.log(probability / (1 - probability)), abs=1e-4)
    assert min(unseen, null) > original + 4


def test_invalid_calls_name_the_fix():
    model, nested_model, records = fit_fraud_model(), fit_nested_model(), make_accounts(4, 7)
    for call, message in [
        (lambda: model.importance([record | {"fraud": None} for record in records]), "labeled records"),
        (lambda: model.importance(records[0]), "at least two"),
        (lambda: model.explain(records), "exactly one record"),
        (lambda: model.explain(records[0], "age"), "predicts 'fraud'"),
        (lambda: fit_multitarget_model().explain({MARKUP: 1.0}), "target="),
        (lambda: nested_model.explain({"orders": [{"lines": []}] * 2}), "choose a position"),
        (lambda: nested_model.explain({"orders": []}), "requests no prediction"),
        (lambda: nested_model.explain({"orders": [{"lines": []}] * 100_001}), "takes 100,000"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
