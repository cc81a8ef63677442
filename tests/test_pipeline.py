"""`Task` and `Pipeline`, from tables to predictions."""

import datetime as dt
import pickle

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from conftest import is_close
from generated_databases import START, change_future, declare_database, generate_tables
from shop import CHURN, declare_shop, make_shop

import relflow as rf

TABLES = make_shop()
SHOP = declare_shop(TABLES)
JULY = dt.datetime(2024, 7, 15)
MONTH = dt.timedelta(days=30)


def fit_pipeline(task, database=SHOP, **options):
    return rf.Pipeline(task).fit(database, **({"verbose": False, "refit": False} | options))


def make_task(**options):
    return rf.Task(**({"entity": "customers", "target": "y", "horizon": "30d", "events": "orders"} | options))


def select_orders(start, stop, customer=None):
    orders = TABLES["orders"].filter(pl.col("placed_at").is_between(start, stop, closed="left"))
    return orders if customer is None else orders.filter(customer_id=customer)


def make_labels(cutoffs, compute_label):
    rows = [(key, cutoff) for cutoff in cutoffs for key in range(120)]
    return [
        {"customer_id": key, "as_of": cutoff, "y": compute_label(select_orders(cutoff, cutoff + MONTH, key))}
        for key, cutoff in rows
    ]


@pytest.fixture(scope="module")
def churn():
    return fit_pipeline(CHURN, refit=True)


def test_each_member_learns_churn(churn):
    buyers = select_orders(JULY, JULY + MONTH)["customer_id"]
    for members in (["trees", "network"], ["trees"], ["network"]):
        output = pl.DataFrame(churn.predict(SHOP, at=JULY, members=members))
        assert output.columns == ["customer_id", "as_of", "churned", "churned_probability"]
        assert (output["churned"] != output["customer_id"].is_in(buyers.implode())).mean() > 0.85


def test_rows_ids_and_the_population_agree(churn):
    population = churn.predict(SHOP, at=JULY)
    assert population["customer_id"].to_pylist() == list(range(120))
    assert is_close(churn.predict(SHOP, at="2024-07-15", ids=[42, 7, 42]), population.take([42, 7, 42]))
    rows = [{"customer_id": 9, "as_of": JULY}, {"customer_id": 999, "as_of": JULY}, {"customer_id": 2, "as_of": JULY}]
    scored = churn.predict(SHOP, rows)
    assert is_close(scored.take([0, 2]), population.take([9, 2]))
    assert 0 < scored["churned_probability"][1].as_py() < 1
    assert churn.predict(SHOP, ids=[]).schema == population.schema
    assert churn.predict(SHOP)["as_of"][0].as_py() > TABLES["orders"]["placed_at"].max()


def test_the_model_reads_the_built_records(churn):
    records = churn.build_records(SHOP, at=JULY)
    assert any(pa.types.is_large_list(field.type) for field in records.schema)
    expected = churn.predict(SHOP, at=JULY, members=["network"])["churned_probability"].to_pylist()
    assert is_close(churn.model.predict(records, flat=True)["churned_probability"].to_pylist(), expected)


def test_a_saved_pipeline_predicts_alike_from_any_source(churn, tmp_path):
    for name, frame in TABLES.items():
        frame.write_csv(tmp_path / f"{name}.csv")
    path = churn.save(tmp_path / "saved" / "churn.rf")
    assert str(tmp_path).encode() not in path.read_bytes()
    expected = churn.predict(SHOP, at=JULY)
    for pipeline in (rf.Pipeline.load(path), pickle.loads(pickle.dumps(churn))):
        for source in (SHOP, TABLES, tmp_path):
            assert is_close(pipeline.predict(source, at=JULY), expected)
    with pytest.raises(rf.ModelFileError, match=r"Pipeline\.load"):
        rf.Model.load(path)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"ids": [5, 999]}, "no row with the key 999"),
        ({}, {"ids": [5], "at": "2023-01-01"}, "key 5 before 2023-01-01"),
        ({}, {"at": "2031-01-01"}, "far past the newest row"),
        ({}, {"at": "2024-07-15T00:00:00Z"}, "time zone"),
        ({}, {"rows": [{"customer": 1, "as_of": JULY}]}, "Did you mean 'customer'"),
        ({}, {"rows": [{"customer_id": 1, "as_of": None}]}, "null in row 0"),
        ({}, {"rows": [], "at": JULY}, "cannot be combined"),
        ({"orders": None}, {}, "no table 'orders'"),
        ({"orders": TABLES["orders"].with_columns(amount=pl.lit("high"))}, {}, "amount"),
        ({"orders": TABLES["orders"].drop("amount")}, {}, "no column 'amount'"),
    ],
)
def test_a_bad_request_is_refused(churn, changes, options, message):
    tables = {name: frame for name, frame in (TABLES | changes).items() if frame is not None}
    with pytest.raises(ValueError, match=message):
        churn.predict(tables, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"entity": "customer"}, "Did you mean 'customers'"),
        ({"events": "products"}, "0 foreign keys"),
        ({"label": None}, "has no label"),
        ({"label": pl.col("amount")}, "a value for each event"),
        ({"label": pl.sum("amout")}, "Did you mean 'amount'"),
        ({"label": pl.len() >= 0}, "nothing to learn"),
        ({"label": pl.col("amount").map_batches(abs).sum()}, "calls a Python function"),
        ({"horizon": "3y"}, "span less than the horizon"),
        ({"horizon": "soon"}, "horizon"),
        ({"metric": "auc"}, "needs two classes"),
        ({"where": "plan"}, "true or false"),
        ({"target": "customer_id"}, "name of an output"),
    ],
)
def test_a_bad_task_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit_pipeline(make_task(**({"label": pl.len()} | options)))


def test_a_sql_task_forecasts_the_mean_of_its_population(tmp_path):
    (tmp_path / "task.yaml").write_text(
        "entity: customers\ntarget: amount\nhorizon: 30d\nevents: orders\nlabel: coalesce(sum(amount), 0)\n"
        "where: plan = 'pro'\nactive_within: 60d\n"
    )
    output = pl.DataFrame(fit_pipeline(rf.Task.from_yaml(tmp_path / "task.yaml")).predict(SHOP, at=JULY))
    active = set(select_orders(JULY - 2 * MONTH, JULY)["customer_id"])
    assert set(output["customer_id"]) == active & set(TABLES["customers"].filter(plan="pro")["customer_id"])
    spent = select_orders(JULY, JULY + MONTH).filter(pl.col("customer_id").is_in(output["customer_id"].implode()))
    assert output["amount"].min() >= 0
    assert output["amount"].sum() == pytest.approx(spent["amount"].sum(), rel=0.25)


def test_given_labels_keep_their_type_and_their_order_changes_nothing():
    def classify_orders(orders):
        return 1007 if orders.is_empty() else 42 if orders["amount"].mean() > 40 else -3

    labels = make_labels([JULY - 3 * MONTH, JULY - 2 * MONTH, JULY - MONTH], classify_orders)
    task = rf.Task("customers", "y", "30d", metric="accuracy")
    first, second = (fit_pipeline(task, labels=each).predict(SHOP, at=JULY) for each in (labels, labels[::-1]))
    assert first.equals(second)
    expected = [row["y"] for row in make_labels([JULY], classify_orders)]
    assert np.mean(np.array(first["y"]) == expected) > 0.7


def test_an_overwritten_column_is_left_out_and_max_time_ends_the_fit():
    totals = TABLES["orders"].group_by("customer_id").agg(last_order_at=pl.max("placed_at"), order_count=pl.len())
    tables = TABLES | {"customers": TABLES["customers"].join(totals, on="customer_id", how="left")}
    with pytest.warns(UserWarning, match="Leaving out customers"):
        pipeline = fit_pipeline(CHURN, tables, max_time=1e-6)
    assert set(pipeline.excluded_columns) == {("customers", "last_order_at"), ("customers", "order_count")}
    assert len(pipeline.model.history) == 1
    assert pipeline.predict(TABLES, at=JULY).equals(pipeline.predict(tables, at=JULY))


@pytest.mark.parametrize("seed", [0, 3])
def test_no_prediction_depends_on_the_future_or_on_row_order(seed):
    tables, links = generate_tables(seed)
    task = rf.Task("users", "orders", "5d", events="orders.users_id", label=pl.sum("amount"), active_within="20d")
    pipeline = fit_pipeline(task, declare_database(tables, links))
    for day in (21, 35, 48):
        cutoff = START + dt.timedelta(days=day)
        expected = pipeline.predict(tables, at=cutoff)
        assert len(set(expected["orders"].to_pylist())) > 5
        assert pipeline.predict(change_future(tables, links, cutoff, day), at=cutoff).equals(expected)
