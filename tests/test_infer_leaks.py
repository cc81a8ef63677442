"""`rf.infer`: copies of a target, groups and time."""

import datetime as dt
import warnings

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from conftest import make_customers
from inference_data import (
    QUICK_FIT,
    ROW_COUNT,
    START,
    make_orders,
    make_snapshots,
    make_table,
    sample_dates,
    sample_values,
)

import relflow as rf

# Leaks


@pytest.mark.parametrize(
    ("target", "make_copy"),
    [
        ("y", lambda y: np.where(y, "gone", "here")),
        ("y", lambda y: np.where(y, 1.0, np.nan)),
        ("y", np.logical_not),
        ("x", lambda x: -100 * x),
        ("x", np.exp),
    ],
)
def test_one_to_one_copy_of_a_target_is_left_out(target, make_copy):
    table = make_table(copy=make_copy(make_table()[target].to_numpy()))
    with pytest.warns(UserWarning, match="Left out 'copy'.*one-to-one"):
        assert "copy" not in rf.infer(table, target=target).fields
    assert "copy" in rf.infer(table, target=target, types={"copy": rf.Hash}).fields


def test_cutoff_is_never_left_out_as_a_copy():
    cutoffs = [START + dt.timedelta(days=row) for row in range(ROW_COUNT)]
    table = make_table(as_of=cutoffs, due=[cutoff + dt.timedelta(days=30) for cutoff in cutoffs])
    assert rf.infer(table, target="due").model().schema.cutoff == "/as_of"


def test_only_feature_of_a_regression_is_not_a_copy():
    with pytest.warns(UserWarning, match="'x' alone predicts"):
        assert "x" in rf.infer([{"x": row / 7, "y": row * 2.5} for row in range(50)], target="y").fields


def test_near_perfect_predictor_is_kept_with_a_warning():
    table = make_table(leak=make_table()["x"].to_numpy() / 10 + make_table()["y"].to_numpy())
    with pytest.warns(UserWarning, match="'leak' alone predicts") as caught:
        assert "leak" in rf.infer(table, target="y").fields
    assert len(caught) == 1


def test_noisy_predictor_and_unrelated_distinct_values_are_not_leaks():
    noise = np.random.default_rng(2).normal(0, 0.5, ROW_COUNT)
    with warnings.catch_warnings(action="error"):
        inference = rf.infer(make_table(noisy=make_table()["y"].to_numpy() + noise), target=["x", "y"])
    assert "leak" not in inference.reasons["noisy"]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"customer_id": sample_values(range(40))}, "customer_id"),
        ({"order_id": [0, *range(ROW_COUNT - 1)], "customer_id": sample_values(range(40))}, "customer_id"),
        ({"order_id": range(ROW_COUNT)}, None),
        ({"store_id": sample_values(range(3))}, None),
        ({"coupon_id": sample_values([*range(30), *[None] * 30])}, None),
        ({"customer_id": sample_values(range(40)), "as_of": sample_dates("%Y-%m-%d")}, None),
        ({"customer_id": sample_values(range(40)), "as_of": [START] * ROW_COUNT}, "customer_id"),
    ],
)
def test_repeated_id_is_the_group_unless_the_cutoff_varies(columns, expected):
    assert rf.infer(make_table(**columns), target="y").group == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, "customer_id"), ({"group": "region"}, "region"), ({"validate": [{}]}, None)],
)
def test_fit_groups_by_a_repeated_id_unless_told_how_to_validate(monkeypatch, options, expected):
    monkeypatch.setattr(rf.Model, "fit", lambda self, data, **fit_options: fit_options)
    table = make_table(customer_id=sample_values(range(40)), region=sample_values("abc"))
    assert rf.fit(table, target="y", verbose=False, **options).get("group") == expected


# Time


@pytest.mark.parametrize("convert", [pa.table, pl.DataFrame, pa.Table.to_pandas, pa.Table.to_pylist])
def test_roles_reach_the_schema(convert):
    records = rf.nest(make_snapshots(), orders=rf.Related(make_orders(), on="customer", time="at"))
    inference = rf.infer(convert(records), target="churned")
    assert set(inference.left_out) == {"customer", "spend"}
    assert list(inference.fields) == ["as_of", "churned", "orders"]
    assert inference.model().schema.cutoff == "/as_of"


def test_history_limit_and_future_times_reach_the_schema():
    orders = make_orders().with_columns(due=pl.col("at") + dt.timedelta(days=60))
    records = rf.nest(make_snapshots(), orders=rf.Related(orders, on="customer", time="at", last=3, future=["due"]))
    schema = rf.fit(records, target="spend", **QUICK_FIT).schema
    assert (schema.find("orders").length, schema.find("orders").overflow) == (3, "tail")
    assert (schema.find("orders.at").future, schema.find("orders.due").future) == (False, True)


def test_integer_steps_of_nested_records_are_times():
    readings = [{"engine": engine, "cycle": cycle, "heat": cycle / 3} for engine in range(4) for cycle in range(20)]
    roots = [{"engine": row % 4, "now": 5 + row // 4, "y": row % 3 == 0} for row in range(40)]
    records = rf.nest(roots, cutoff="now", history=rf.Related(readings, on="engine", time="cycle"))
    schema = rf.fit(records, target="y", **QUICK_FIT).schema
    assert (schema.cutoff, schema.find("history.cycle").type) == ("/now", "time")


def test_cutoff_is_inferred_only_if_no_item_is_later():
    records = [{"seen" if key == "as_of" else key: value for key, value in row.items()} for row in make_customers(60)]
    records = [row | {"day": row["seen"].date() - dt.timedelta(days=400)} for row in records]
    assert rf.infer(records, target="churned").model().schema.cutoff == "/seen"
    assert rf.infer(records, target="churned", cutoff="day").model().schema.cutoff == "/day"
    assert rf.infer(records, target="churned", ignore="seen").model().schema.cutoff is None
    records = [row | {"day": row["seen"].date()} for row in records]
    assert "day" in rf.infer(records, target="churned", cutoff="seen").left_out


@pytest.mark.filterwarnings("ignore:.*alone predicts")
@pytest.mark.parametrize("name", ["opened", "as_of"])
def test_only_date_teaches_a_trend(name):
    records = [{name: START + dt.timedelta(days=7 * week), "y": week >= 70} for week in range(ROW_COUNT)]
    model = rf.fit(records, target="y", max_epochs=8, learning_rate=0.01, verbose=False)
    assert model.predict([records[20], records[150]], flat=True)["y"].to_pylist() == [False, True]


def test_cutoff_with_an_offset_is_compared_as_an_instant():
    def make_record(item_time):
        return {"seen": "2024-01-02T05:00:00+05:30", "visits": [{"at": item_time}], "y": True}

    assert rf.infer([make_record("2024-01-01T23:00:00Z")], target="y").model().schema.cutoff == "/seen"
    assert rf.infer([make_record("2024-01-01T23:45:00Z")], target="y").model().schema.cutoff is None


@pytest.mark.filterwarnings("ignore:.*alone predicts")
def test_lists_are_causal_for_an_item_target_without_a_cutoff():
    def get_causal_lists(target, **options):
        schema = rf.infer(records, target=target, **options).model().schema
        return {address.dotted for address, branch in schema.branches.items() if branch.causal}

    records = [
        row | {"signups": [{"at": START - dt.timedelta(days=900)}], "refunds": [{"at": row["as_of"]}]}
        for row in make_customers(40)
    ]
    assert get_causal_lists("orders.returned", ignore="as_of") == {"orders", "refunds"}
    assert get_causal_lists("orders.lines.quantity", ignore="as_of") == {"orders", "refunds"}
    assert get_causal_lists("orders.returned") == get_causal_lists("churned", ignore="as_of") == set()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"target": "churned"}, (0, 0)),
        ({"target": "orders.returned"}, (1, 0)),
        ({"target": "orders.lines.quantity"}, (0, 1)),
        ({"target": "orders.lines.quantity", "ignore": "as_of"}, (1, 1)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*alone predicts")
def test_only_lists_that_a_target_reads_have_attention(options, expected):
    schema = rf.infer(make_customers(40), **options).model().schema
    assert (schema.find("orders").n_layers, schema.find("orders.lines").n_layers) == expected
