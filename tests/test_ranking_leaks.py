"""A ranking reads only the rows before `as_of`, and its vectorised parts agree with plain loops."""

import datetime as dt

import numpy as np
import polars as pl
import pytest
from generated_databases import START, change_future, declare_database, generate_tables
from hypothesis import given, settings
from hypothesis import strategies as st

import relflow as rf
from relflow.pipeline.featurization.store import ColumnStore
from relflow.pipeline.featurization.time_axis import TimeAxis
from relflow.pipeline.labels import TaskRows
from relflow.pipeline.ranking.interactions import Events
from relflow.pipeline.ranking.pair_history import PairHistory
from relflow.pipeline.ranking.pairs import select_top


def make_task(exclude_seen):
    return rf.Task(
        "users", "next", "5d", events="orders", items="items", top_k=3, exclude_seen=exclude_seen, every="5d"
    )


@pytest.mark.parametrize(("seed", "exclude_seen"), [(0, False), (1, True)])
def test_future_rows_and_row_order_change_nothing(seed, exclude_seen):
    tables, links = generate_tables(seed)
    database = declare_database(tables, links)
    pipeline = rf.Pipeline(make_task(exclude_seen)).fit(database, refit=False, verbose=False)
    for day in (1, 4, 17, 40):
        cutoff = START + dt.timedelta(days=day)
        rows = pl.DataFrame({"id": [*range(22)] * 2, "as_of": [cutoff] * 22 + [cutoff - dt.timedelta(hours=7)] * 22})
        changed = declare_database(change_future(tables, links, cutoff, day), links)
        assert pipeline.build_records(changed, rows).equals(pipeline.build_records(database, rows))
        assert pipeline.predict(changed, rows).equals(pipeline.predict(database, rows))
    # The same changes before the cutoff do show.
    changed = declare_database(change_future(tables, links, cutoff - dt.timedelta(days=9), 0), links)
    assert not pipeline.predict(changed, rows).equals(pipeline.predict(database, rows))


@pytest.mark.parametrize("exclude_seen", [False, True])
def test_built_labels_match_a_loop(exclude_seen):
    tables, links = generate_tables(2)
    task, cutoff = make_task(exclude_seen), START + dt.timedelta(days=12)
    rows = TaskRows(task, ColumnStore.create(declare_database(tables, links), TimeAxis(), {}))
    labels = rows.build_labels(np.array([rows.axis.parse_moment(cutoff, "at")]), seed=0)
    lines = tables["lines"].join(tables["orders"], left_on="orders_id", right_on="id")
    lines = lines.filter(pl.col("items_id").is_in(tables["items"]["id"].implode()))
    assert labels["next"].list.len().sum() > 5
    for user, _, listed in labels.iter_rows():
        own = [(line["at"], line["items_id"]) for line in lines.iter_rows(named=True) if line["users_id"] == user]
        expected = {item for time, item in own if cutoff <= time < cutoff + dt.timedelta(days=5)}
        assert sorted(listed) == sorted(expected - {item for time, item in own if exclude_seen and time < cutoff})


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.integers(0, 90), st.integers(1, 6))
def test_select_top_matches_a_loop(seed, width, limit):
    scores = np.random.default_rng(seed).integers(-5, 12, (4, width)).astype(np.float32)
    ranked = select_top(scores, np.arange(width), limit)
    for query, row in enumerate(scores):
        expected = sorted(np.flatnonzero(row > 0), key=lambda item, row=row: -row[item])[:limit]
        assert ranked.items[ranked.queries == query].tolist() == expected
        assert ranked.ranks[ranked.queries == query].tolist() == list(range(len(expected)))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 19), st.integers(0, 3)), max_size=30))
def test_pair_features_match_a_loop(events):
    queries, times, items = np.array(sorted(events), int).reshape(-1, 3).T
    history = PairHistory(Events(queries, items, times, np.arange(len(events))), np.full(3, 20), period=5)
    features, pairs = history.compute_pair_features(), sorted({(query, item) for query, _, item in events})
    assert list(zip(history.queries, history.items, strict=True)) == pairs
    for index, (query, item) in enumerate(pairs):
        visits = sorted({time for owner, time, _ in events if owner == query}, reverse=True)
        lags = [lag for lag, time in enumerate(visits) if (query, time, item) in events]
        share = sum(0.5 ** (lag / 8) for lag in lags) / (sum(0.5 ** (lag / 8) for lag in range(len(visits))) + 0.5)
        assert features["visits"][index] == len(lags)
        assert features["visits since last event"][index] == lags[0]
        assert features["age of first event"][index] == pytest.approx((19 - visits[lags[-1]]) / 5)
        assert features["share of visits, half-life 8"][index] == pytest.approx(share, rel=1e-5)
