"""The listwise objective: a softmax over the items of each list."""

import math
import random

import pytest
from conftest import fit_model, make_model

import relflow as rf


def make_queries(count, seed):
    """Return records whose relevant candidates have the highest prices. Some have none, or no candidates."""
    rng, records = random.Random(seed), []
    for _ in range(count):
        prices = [rng.random() for _ in range(rng.randrange(9))]
        relevant = sorted(prices, reverse=True)[: rng.choice([0, 1, 1, 2])]
        records.append({"candidates": [{"price": price, "clicked": price in relevant} for price in prices]})
    return records


def make_ranker(**options):
    clicked = rf.Boolean(mask=True, objective="listwise", topk=(1, 3))
    return make_model(candidates=rf.Branch(price=rf.Number, clicked=clicked, **options))


def predict_probabilities(model, records, **options):
    rows = model.predict(records, **options)["predictions"].to_pylist()
    return [[item["clicked"]["content"]["probability"] for item in row["candidates"]] for row in rows]


@pytest.fixture(scope="module")
def ranker():
    return fit_model(make_ranker(n_layers=0), make_queries(200, 0), max_epochs=6, learning_rate=0.01)


def test_a_ranker_learns_the_order(ranker):
    assert ranker.validate(make_queries(60, 1), verbose=False)[0][".candidates.clicked/validate.ndcg@3.content"] > 0.9


def test_probabilities_sum_to_one_in_each_list_for_any_batch_size(ranker):
    records = make_queries(12, 2)
    lists = predict_probabilities(ranker, records)
    for record, probabilities, alone in zip(
        records, lists, predict_probabilities(ranker, records, batch_size=1), strict=True
    ):
        assert sum(probabilities) == pytest.approx(min(len(record["candidates"]), 1), abs=1e-5)
        assert probabilities == pytest.approx(alone, abs=1e-5)


@pytest.mark.parametrize("k", [1, 3])
def test_ranking_metrics_match_a_plain_loop(ranker, k):
    rng, records = random.Random(0), make_queries(40, 3)
    for item in (item for record in records for item in record["candidates"]):
        item["clicked"] = rng.choice([True, False, False, None])
    scores = {"map": [], "ndcg": [], "recall": []}
    for record, probabilities in zip(records, predict_probabilities(ranker, records), strict=True):
        ranked = sorted(zip(probabilities, record["candidates"], strict=True), key=lambda pair: -pair[0])
        labels = [item["clicked"] for _, item in ranked if item["clicked"] is not None]
        if ideal_count := min(k, sum(labels)):
            hit_ranks = [rank for rank, label in enumerate(labels[:k], 1) if label]
            ideal_gain = sum(1 / math.log2(rank + 1) for rank in range(1, ideal_count + 1))
            scores["map"].append(sum(hits / rank for hits, rank in enumerate(hit_ranks, 1)) / ideal_count)
            scores["ndcg"].append(sum(1 / math.log2(rank + 1) for rank in hit_ranks) / ideal_gain)
            scores["recall"].append(len(hit_ranks) / sum(labels))
    (metrics,) = ranker.validate(records, batch_size=7, verbose=False)
    for name, values in scores.items():
        assert metrics[f".candidates.clicked/validate.{name}@{k}.content"] == pytest.approx(sum(values) / len(values))


def test_a_listwise_target_at_the_root_is_refused():
    with pytest.raises(rf.SchemaError, match="listwise"):
        make_model(x=rf.Number, y=rf.Boolean(mask=True, objective="listwise"))
