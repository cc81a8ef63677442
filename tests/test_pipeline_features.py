"""Every feature that a pipeline can propose equals a plain loop, and reads nothing at or after its cutoff."""

import datetime as dt
import functools
import math
import statistics

import numpy as np
import polars as pl
import pytest
from generated_databases import START, change_future, declare_database, generate_tables
from hypothesis import given, settings
from hypothesis import strategies as st

import relflow as rf
from relflow.pipeline.featurization import engine, windows
from relflow.pipeline.featurization.candidates import FULL, CandidateBuilder
from relflow.pipeline.featurization.store import ColumnStore
from relflow.pipeline.featurization.time_axis import TimeAxis
from relflow.pipeline.labels import TaskRows

TASK = rf.Task(entity={"user": "users"}, target="y", horizon="5d", events="orders.users_id", label=pl.sum("amount"))
DAY = dt.timedelta(days=1)
SEEDS = st.integers(0, 10**6)


def make_rows(cutoff, user_count=22):
    return pl.DataFrame({"user": range(user_count)}).with_columns(as_of=pl.lit(cutoff))


def propose_features(tables, links, cutoff):
    """Return the task's rows, and all candidates with full detail for every history."""
    store = ColumnStore.create(declare_database(tables, links), TimeAxis(), {})
    rows = TaskRows(TASK, store)
    queries = rows.to_queries(make_rows(cutoff))
    store.fit_columns(int(queries.cutoffs[0]))
    builder = CandidateBuilder(store, rows.entities, queries, store.axis.measure_duration(TASK.horizon))
    features = builder.build_features()
    histories = dict.fromkeys((feature.anchor, feature.path) for feature in features if feature.path)
    detailed = [
        feature for history in list(histories)[:12] for feature in builder.iter_history_features(*history, FULL)
    ]
    return rows, list(dict.fromkeys(features + detailed))


def compute_features(rows, features, frame):
    return engine.FeatureEngine(features).compute_matrix(rows.store, rows.to_queries(frame))


@settings(max_examples=6, deadline=None, derandomize=True)
@given(SEEDS, st.integers(15, 50))
def test_no_feature_depends_on_the_future_or_on_row_order(seed, day):
    (tables, links), cutoff = generate_tables(seed), START + day * DAY
    rows, features = propose_features(tables, links, cutoff)
    changed = declare_database(change_future(tables, links, cutoff, seed), links)
    changed_rows = TaskRows(TASK, ColumnStore(changed, rows.store.specs, rows.axis))
    expected, actual = (compute_features(each, features, make_rows(cutoff)) for each in (rows, changed_rows))
    assert np.isfinite(expected).mean() > 0.2
    differing = ~((expected == actual) | (np.isnan(expected) & np.isnan(actual))).all(1)
    assert not [features[index].format_name(str) for index in np.flatnonzero(differing)][:5]
    assert len({feature.format_name(str) for feature in features}) == len(features)


def test_a_feature_does_not_depend_on_the_other_queries_or_on_caching(monkeypatch):
    rows, features = propose_features(*generate_tables(1), START + 40 * DAY)
    frame = pl.concat([make_rows(START + day * DAY, 6) for day in (45, 20, 33)])
    expected = compute_features(rows, features, frame)
    monkeypatch.setattr(engine, "SCAN_ROWS", 32)
    monkeypatch.setattr(windows, "MIN_CACHED_ROWS", 3)
    np.testing.assert_array_equal(compute_features(rows, features, frame), expected)
    for index in (7, 1, 13):
        np.testing.assert_array_equal(compute_features(rows, features, frame[index]), expected[:, [index]])


class PlainDatabase:
    """The reference: rows as dicts, and each statistic as a loop over them."""

    def __init__(self, tables, cutoff):
        self.rows, self.cutoff = {name: frame.to_dicts() for name, frame in tables.items()}, cutoff

    @functools.cache  # noqa: B019
    def list_history(self, links, key):
        """Return (time, row) for the orders along `links` below the row `key`, oldest first."""
        history = []
        for row in self.rows[links[0].table]:
            if row[links[0].columns[0]] == key and row["at"] < self.cutoff:
                below = self.list_history(links[1:], row["id"]) if links[1:] else [(row["at"], row)]
                history += [(max(time, row["at"]), descendant) for time, descendant in below]
        return sorted(history, key=lambda pair: (pair[0], pair[1]["at"], pair[1]["id"]))

    def read_value(self, value, history, index):
        time, row = history[index]
        earlier, cell = history[:index], row.get(value.column)
        if value.column == "refund" and not (row["closed_at"] and row["closed_at"] <= time):
            cell = None
        match value.operation:
            case "equals":
                return float(cell == value.argument)
            case "exceeds":
                return None if cell is None else float(cell > float(value.argument))
            case "gap":
                return (time - earlier[-1][0]) / DAY if earlier else None
            case "new_day":
                return float(all(other.date() != time.date() for other, _ in earlier))
        return cell

    def compute_feature(self, feature, user):
        history, window = self.list_history(feature.path.links, user["id"]), feature.window
        ages = [(self.cutoff - time) / DAY for time, _ in history]
        values = [self.read_value(feature.value, history, index) if feature.value else 1 for index in range(len(ages))]

        def select(start=0, stop=0, rows=0):
            pairs = list(zip(ages, values, strict=True))[-rows:]
            return [v for age, v in pairs if v is not None and stop / 864e8 < age <= (start / 864e8 or math.inf)]

        selected, everything = select(window.start, window.stop, window.rows), select()
        periods = [sum(select((lag + 1) * window.start, lag * window.start)) for lag in range(8)]
        formulas = {
            "sum": lambda: sum(selected),
            "mean": lambda: statistics.fmean(selected),
            "std": lambda: statistics.pstdev(selected),
            "min": lambda: min(selected),
            "max": lambda: max(selected),
            "last": lambda: values[-window.rows],
            "age": lambda: ages[-window.rows],
            "span": lambda: ages[0] - ages[-1],
            "tenure": lambda: (history[-1][0] - user["at"]) / DAY,
            "rate": lambda: sum(everything) / (ages[0] + window.start / 864e8),
            "share": lambda: sum(selected) / sum(everything),
            "trend": lambda: statistics.fmean(selected) - statistics.fmean(everything),
            "overdue": lambda: ages[-1] * (len(ages) - 1) / (ages[0] - ages[-1]),
            "period_median": lambda: statistics.median(periods),
            "active_periods": lambda: sum(total != 0 for total in periods),
            "per_parent": lambda: (
                sum(everything) / len(self.list_history(feature.path.links[: feature.parent_depth], user["id"]))
            ),
            "coverage": lambda: statistics.fmean(
                any(
                    child[feature.child_link.columns[0]] == row["id"] and child["at"] < self.cutoff
                    for child in self.rows[feature.child_link.table]
                )
                for (_, row), age in zip(history, ages, strict=True)
                if window.stop / 864e8 < age <= (window.start / 864e8 or math.inf)
            ),
        }
        try:
            result = formulas[feature.statistic]()
        except ValueError, IndexError, ZeroDivisionError:
            result = None
        return math.nan if result is None else result


def has_plain_reference(feature):
    path, value = feature.path, feature.value
    if not path or feature.anchor.steps or path.time_column or any(link.table != "orders" for link in path.links):
        return False
    if feature.child_link and feature.child_link.table == "lines":
        return False
    return not value or (not value.via and value.operation in ("number", "equals", "exceeds", "gap", "new_day"))


@settings(max_examples=3, deadline=None, derandomize=True)
@given(SEEDS, st.integers(25, 55))
def test_aggregates_equal_a_plain_loop(seed, day):
    (tables, links), cutoff = generate_tables(seed), START + day * DAY
    rows, features = propose_features(tables, links, cutoff)
    features, plain = list(filter(has_plain_reference, features)), PlainDatabase(tables, cutoff)
    assert len({feature.statistic for feature in features}) >= 15
    matrix = compute_features(rows, features, make_rows(cutoff, 6))
    for feature, actual in zip(features, matrix, strict=True):
        expected = [plain.compute_feature(feature, user) for user in plain.rows["users"][:6]]
        assert actual.tolist() == pytest.approx(expected, rel=1e-4, abs=1e-4, nan_ok=True), feature.format_name(str)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(SEEDS)
def test_aggregates_of_a_join_equal_a_plain_loop(seed):
    orders, rng = generate_tables(seed)[0]["orders"].drop("closed_at"), np.random.default_rng(seed)
    roots = pl.DataFrame(
        {"users_id": rng.integers(24, size=12), "as_of": [START + int(day) * DAY for day in rng.integers(70, size=12)]}
    )
    formulas = {"count": len, "sum": sum, "mean": statistics.fmean, "std": statistics.pstdev, "min": min, "max": max}
    aggregates = {f"{name} {window}": (name, "amount", window) for name in formulas for window in ("10d", None)}
    aggregates |= {"rows": "count", "idle": "recency", "a": ("mean", "kind=a")}
    related = rf.Related(orders, on="users_id", time="at", last=1, aggregates=aggregates)
    for record in rf.nest(roots, cutoff="as_of", orders=related).to_pylist():
        history = orders.filter(pl.col("at") < record["as_of"], users_id=record["users_id"]).to_dicts()
        assert record["orders_rows"] == len(history)
        assert record["orders_idle"] == (
            min((record["as_of"] - row["at"]) / DAY for row in history) if history else None
        )
        assert record["orders_a"] == (
            pytest.approx(statistics.fmean(row["kind"] == "a" for row in history)) if history else None
        )
        for window, start in (("10d", record["as_of"] - 10 * DAY), (None, START)):
            amounts = [row["amount"] for row in history if row["at"] >= start and row["amount"] is not None]
            for name, formula in formulas.items():
                expected = pytest.approx(formula(amounts), abs=1e-5) if amounts or name in ("count", "sum") else None
                assert record[f"orders_{name} {window}"] == expected


def test_a_join_refuses_to_aggregate_a_value_that_arrives_later():
    orders = generate_tables(0)[0]["orders"]
    related = rf.Related(
        orders, on="users_id", time="at", known_at={"refund": "closed_at"}, aggregates={"r": ("sum", "refund")}
    )
    with pytest.raises(rf.SchemaError, match="'refund', whose values become known after their rows"):
        rf.nest(pl.DataFrame({"users_id": [1], "as_of": [START]}), cutoff="as_of", orders=related)
