"""Label equality in every label type, Set targets, and decision thresholds."""

import unicodedata
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score

import relflow as rf
from relflow.datatypes.capabilities import CopySource
from relflow.datatypes.metrics import compute_ranking_metrics

CITY = "São Paulo"
NFD_CITY = unicodedata.normalize("NFD", CITY)


def fit_model(data, epochs, **fields):
    model = rf.Model.xs(d_model=16, **fields)
    return model.fit(data, max_epochs=epochs, batch_size=64, learning_rate=0.02, verbose=False)


def learn_state(leaf, *chunks):
    state = leaf.state_type()
    for chunk in chunks:
        leaf.learn(pa.array(chunk), state)
    return state


@pytest.mark.parametrize(
    "leaf", [rf.Category(), rf.Enum(values=(NFD_CITY, "Bern")), rf.Cluster(bounds=2), rf.Hash(), rf.Set()], ids=type
)
def test_labels_match_across_unicode_forms(leaf):
    state = learn_state(leaf, [NFD_CITY, "Bern", CITY])
    raw = leaf.encode(pa.array([CITY, NFD_CITY, CITY.replace(" ", "\u00a0"), "Bern"]), state)
    *cities, other = raw.tolist()
    assert cities == [cities[0]] * 3 and other != cities[0]
    assert leaf.get_copyable_labels(raw, state)[1][0] == rf.Hash().encode(pa.array([CITY]), rf.Hash.state_type())[0]
    if not isinstance(leaf, rf.Hash):
        assert leaf.get_labels(state) == [NFD_CITY, "Bern"]


@pytest.mark.parametrize(
    "labels",
    [
        pa.array([uuid.UUID(int=index).bytes for index in range(2)], pa.uuid()),
        pa.array([Decimal(10**30), Decimal(10**30 + 1)], pa.decimal128(38, 0)),
        pa.array([Decimal(f"{10**45}.{digit}") for digit in "12"], pa.decimal256(60, 3)),
    ],
    ids=lambda labels: str(labels.type),
)
def test_uuids_and_wide_decimals_stay_distinct_labels(labels, tmp_path):
    column = labels.take(np.arange(160) % 2)
    table = pa.table({"source": column, "id": column, "y": column})
    model = fit_model(table, 10, source=rf.Category, id=rf.Hash, y=rf.Category(mask=True))
    predicted = rf.Model.load(model.save(tmp_path / "model.rf")).predict(table[:2], flat=True)["y"].to_pylist()
    assert list(map(str, predicted)) == list(map(str, labels.to_pylist()))


@pytest.mark.parametrize(
    ("first", "later", "expected_type"),
    [
        (pa.array([1], pa.int8()), [300], pa.int64()),
        (pa.array([1], pa.int8()), [2.0], pa.int8()),
        ([1], [1.5], pa.float64()),
        ([-1], pa.array([2**64 - 1], pa.uint64()), pa.decimal128(20, 0)),
        ([Decimal("1.50")], [2], pa.decimal128(3, 2)),
    ],
)
def test_numeric_labels_are_widened_only_to_fit(first, later, expected_type):
    leaf, first, later = rf.Category(), pa.array(first), pa.array(later)
    state = learn_state(leaf, first, later)
    assert state.labels.type == expected_type and leaf.get_labels(state) == first.to_pylist() + later.to_pylist()
    state._ids = None
    assert [leaf.encode(values, state)[0] for values in (first, later)] == [0, 1]


def test_equal_numbers_have_one_hash_in_every_type():
    columns = [pa.array([7, 0.1]), pa.array([7, 0.1], pa.float32()), pa.array([Decimal("7.00"), Decimal("0.10")])]
    assert len({tuple(rf.Hash().encode(column, rf.Hash.state_type())) for column in columns}) == 1


def test_a_separator_splits_a_string_into_a_set():
    leaf = rf.Set(separator="|")
    state = learn_state(leaf, ["red | blue", ""])
    assert leaf.encode(pa.array(["blue|red|red", "|", "blue"]), state).to_pylist() == [[0, 1], [], [1]]
    assert leaf.encode(pa.array([["blue"]]), state).to_pylist() == [[1]]


def test_a_decision_threshold_is_saved_and_predict_overrides_it(tmp_path):
    records = [{"x": 0, "y": index % 4 == 0} for index in range(64)]
    model = fit_model(records, 1, x=rf.Number, y=rf.Boolean(mask=True, threshold=0.01))
    assert model.predict(records[0], flat=True)["y"].to_pylist() == [False]
    model.update("y", decision_threshold=0.05)
    model = rf.Model.load(model.save(tmp_path / "model.rf"))
    assert model.predict(records[0], flat=True)["y"].to_pylist() == [True]
    assert model.predict(records[0], flat=True, threshold=0.9)["y"].to_pylist() == [False]


def test_a_set_target_copies_labels_from_inputs_with_its_key(tmp_path):
    def make_records(count, seed):
        baskets = np.random.default_rng(seed).zipf(1.2, size=(count, 6)) % 300
        return [{"tags": ids[:3], "orders": [{"sku": sku} for sku in ids[3:]], "y": ids} for ids in baskets.tolist()]

    fields = {"tags": rf.Set(key="sku"), "orders": rf.Branch(sku=rf.Category)}
    model = fit_model(make_records(600, 0), 3, **fields, y=rf.Set(mask=True, key="sku", topk=10))
    model, records = rf.Model.load(model.save(tmp_path / "model.rf")), make_records(100, 1)
    predictions = model.predict(records, flat=True).to_pydict()
    recalls = [len({*top} & {*row["y"]}) / len({*row["y"]}) for top, row in zip(predictions["y"], records, strict=True)]
    assert np.mean(recalls) >= 0.95
    assert model.validate(records, verbose=False)[0][".y/validate.recall@10.content"] == pytest.approx(np.mean(recalls))
    assert all(len(row) == 10 and row == sorted(row, reverse=True) for row in predictions["y_probability"])


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.lists(st.lists(st.integers(0, 6), max_size=5), min_size=1, max_size=4))
def test_copy_candidates_match_a_loop(groups):
    target, source, vocabulary = rf.Set(), rf.Category(), [4, 0, 2, 1]
    source_state = learn_state(source, [6, 1])
    raw = source.encode(pa.array([label for group in groups for label in group], pa.int64()), source_state)
    value_groups, target_groups = np.arange(len(groups)).repeat([*map(len, groups)]), np.arange(len(groups)).repeat(2)
    sources = [CopySource(source, source_state, raw, value_groups, target_groups)]
    ids, counts = target.find_copy_candidates(sources, len(target_groups), learn_state(target, vocabulary))
    expected = [[groups[group].count(label) for label in vocabulary] for group in target_groups]
    assert torch.zeros(len(ids), len(vocabulary)).scatter_add(1, ids, counts).tolist() == expected


def test_a_causal_target_copies_from_no_other_list():
    fields = {
        "orders": rf.Branch(causal=True, sku=rf.Set(mask=True), lines=rf.Branch(sku=rf.Category)),
        "returns": rf.Branch(sku=rf.Category),
        "sku": rf.Category,
    }
    schema = rf.Model.xs(**fields).schema
    assert schema.find("orders/sku").find_copy_sources(schema, rf.Set.state_type()) == ["/orders/lines/sku", "/sku"]


def test_a_large_vocabulary_has_bounded_output_and_a_ranking_metric():
    leaf = rf.Set()
    state, logits = learn_state(leaf, range(50_000)), -1 - torch.arange(50_000.0).repeat(2, 1)
    logits[1, -150:] = 1
    first, second = leaf.decode(logits, state)["content"].to_pylist()
    assert [member["value"] for member in first] == [str(label) for label in range(100)] and len(second) == 150
    answer = leaf.encode_target(leaf.encode(pa.array([[3, 40, -1], [0]]), state), state)
    scores = leaf.compute_scores(logits, answer, state)[leaf.get_headline_metric(state)]
    assert scores.tolist() == pytest.approx([1 / 3, 0])


def test_ranking_metrics_match_their_definitions():
    is_hit = np.array([[False, True, True, False, True], [False] * 5])
    metrics = compute_ranking_metrics(is_hit, np.array([3, 0]), k=4)
    expected = {"map": (1 / 2 + 2 / 3) / 3, "recall": 2 / 3, "ndcg": ndcg_score(is_hit[:1], [[5, 4, 3, 2, 1]], k=4)}
    assert {name: values[0] for name, values in metrics.items()} == pytest.approx(expected)
    assert all(np.isnan(values[1]) for values in metrics.values())
