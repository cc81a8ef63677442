"""A pipeline's `evaluate`, `importance`, `explain` and `backtest`, compared with plain predictions."""

import datetime as dt
import json
import warnings
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from evaluation_models import MARKUP, ParsedPage, get_metrics
from shop import CHURN, declare_shop, make_shop
from sklearn import metrics

import relflow as rf
from relflow.pipeline.reports import backtest

TABLES = make_shop()
SHOP = declare_shop(TABLES)
MONTH = dt.timedelta(days=30)
TRAINING_CUTOFFS = [dt.datetime(2024, 3, 22) + dt.timedelta(days=10 * index) for index in range(8)]
JULY = dt.datetime(2024, 7, 15)
# The mean amount of an order depends on the customer, and nothing but earlier amounts reveals it well.
BASKET = rf.Task("customers", "basket", "30d", events="orders", label=pl.mean("amount"))


def make_labels(task, cutoffs):
    frames = []
    for cutoff in cutoffs:
        orders = TABLES["orders"].filter(pl.col("placed_at").is_between(cutoff, cutoff + MONTH, closed="left"))
        labels = orders.group_by("customer_id").agg(churned=False, basket=pl.mean("amount"))
        customers = TABLES["customers"].filter(pl.col("signed_up_at") < cutoff).select("customer_id", as_of=cutoff)
        frames.append(customers.join(labels, "customer_id", "left").with_columns(pl.col("churned").fill_null(True)))
    return pl.concat(frames).select("customer_id", "as_of", task.target).drop_nulls()


@pytest.fixture(scope="module", autouse=True)
def limit_epochs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("relflow.pipeline.network.MAX_TRAINING_RECORDS", 2000)
        yield


def fit_until_july(task):
    return rf.Pipeline(task).fit(SHOP, make_labels(task, TRAINING_CUTOFFS), refit=False, verbose=False)


@pytest.fixture(scope="module")
def churn():
    return fit_until_july(CHURN)


@pytest.fixture(scope="module")
def basket():
    return fit_until_july(BASKET)


def test_metrics_and_baselines_equal_scikit_learns(churn, basket, tmp_path):
    labels = make_labels(CHURN, [JULY])
    report, probabilities = churn.evaluate(SHOP, labels), churn.predict(SHOP, labels)["churned_probability"]
    assert report["churned"]["auc"] == pytest.approx(metrics.roc_auc_score(labels["churned"], probabilities), abs=1e-4)
    assert report["churned"]["log_loss"] == pytest.approx(metrics.log_loss(labels["churned"], probabilities), abs=1e-4)
    assert get_metrics(report, "churned", "baseline")["auc"] == 0.5
    assert get_metrics(report, "churned", "feature_baseline")["auc"] > 0.8
    threshold = report.choose_threshold(recall=0.9)
    assert 0.9 <= metrics.recall_score(labels["churned"], np.array(probabilities) >= threshold) < 1

    labels = make_labels(BASKET, [JULY])
    report = rf.Pipeline.load(basket.save(tmp_path / "basket.rf")).evaluate(TABLES, labels)
    errors = np.array(basket.predict(SHOP, labels)["basket"]) - labels["basket"].to_numpy()
    expected = {"mae": np.abs(errors).mean(), "rmse": np.sqrt(np.square(errors).mean()), "bias": errors.mean()}
    assert report["basket"] == pytest.approx(expected, abs=1e-4)
    constant, feature = (get_metrics(report, "basket", column)["rmse"] for column in ("baseline", "feature_baseline"))
    assert feature < constant / 1.3 and constant == pytest.approx(labels["basket"].std(ddof=0), rel=0.05)
    assert "amount" in str(report).partition("best single feature")[2]


def test_default_labels_are_complete_horizons_after_training(churn):
    report = churn.evaluate(SHOP, by="as_of")
    cutoffs = sorted({dt.datetime.fromisoformat(name) for name in report.slices["slice"].to_pylist()})
    assert TRAINING_CUTOFFS[-1] + MONTH <= cutoffs[0] and cutoffs[-1] + MONTH <= TABLES["orders"]["placed_at"].max()
    assert report["churned"] == pytest.approx(churn.evaluate(SHOP, make_labels(CHURN, cutoffs))["churned"])


def test_rows_of_the_training_period_are_never_scored_silently(churn):
    older = declare_shop(TABLES | {"orders": TABLES["orders"].filter(pl.col("placed_at") < JULY)})
    with pytest.raises(rf.DataError, match=r"labels up to 2024-06-30.*backtest"):
        churn.evaluate(older)
    with pytest.warns(UserWarning, match="120 of 240 rows have an as_of before 2024-06-30"):
        report = churn.evaluate(SHOP, make_labels(CHURN, [dt.datetime(2024, 6, 29), JULY]))
    assert "120 of 240 rows" in str(report)
    with pytest.warns(UserWarning, match="the fit may have seen them"):
        churn.importance(older, make_labels(CHURN, TRAINING_CUTOFFS[-1:]))


def test_slices_come_from_the_labels_or_the_entity_table(churn):
    labels = make_labels(CHURN, [JULY]).with_columns(group=pl.when(pl.col("customer_id") < 20).then(pl.lit(MARKUP)))
    reports = {by: churn.evaluate(SHOP, labels, by) for by in ("group", "plan")}
    counts = {by: {row["slice"]: row["count"] for row in each.slices.to_pylist()} for by, each in reports.items()}
    assert counts == {
        "group": {MARKUP: 20, "(null)": 100},
        "plan": dict(TABLES["customers"]["plan"].value_counts().rows()),
    }
    page = ParsedPage(reports["group"]._repr_html_())
    assert MARKUP in page.text and "Importance" in page.text and page.image_titles == ["ROC curve", "Calibration"]


def test_importance_names_the_deciding_column(basket):
    rows = basket.importance(SHOP, make_labels(BASKET, [JULY])).to_pylist()
    importances = {(row["table"], row["column"]): row["importance"] for row in rows}
    assert set(list(importances)[:2]) == {("orders", "amount"), ("orders", None)}
    assert abs(importances.get(("orders", "channel"), 0)) < importances["orders", "amount"] / 20


def test_predict_warns_about_changed_units_but_not_about_a_later_cutoff(basket):
    with warnings.catch_warnings(action="error"):
        basket.predict(SHOP)
    cents = TABLES | {"orders": TABLES["orders"].with_columns(pl.col("amount") * 100)}
    with pytest.warns(UserWarning, match="outside the training range.*amount"):
        basket.predict(cents)


def predict_basket(pipeline, tables, row):
    return pipeline.predict(tables, at=row["as_of"], ids=[row["customer_id"]])["basket"][0].as_py()


def test_effects_in_a_batch_equal_those_of_editing_the_database(basket):
    first, second = TABLES["orders"]["customer_id"].value_counts().sort("count", "customer_id")["customer_id"][-2:]
    rows = pl.DataFrame({"customer_id": [first, second, first], "as_of": [JULY, JULY, JULY - MONTH]})
    explanation = pl.DataFrame(basket.explain(SHOP, rows))
    parts = explanation.partition_by("customer_id", "as_of")
    assert [part.row(0)[:2] for part in parts] == rows.rows()
    for part in parts:
        assert part["effect"].abs().is_sorted(descending=True)
        own = part.filter(path="customer_id < orders.customer_id")
        for row in pl.concat([own.filter(kind="row")[:2], own.filter(kind="history")]).to_dicts():
            is_removed = (
                pl.col("order_id") == int(row["row"]) if row["row"] else pl.col("customer_id") == row["customer_id"]
            )
            reduced = TABLES | {"orders": TABLES["orders"].remove(is_removed)}
            expected = predict_basket(basket, SHOP, row) - predict_basket(basket, reduced, row)
            assert row["effect"] == pytest.approx(expected, abs=1e-3) and expected != 0
    row = explanation.filter(kind="column", column="amount").row(0, named=True)
    amounts = TABLES["orders"].filter(pl.col("placed_at") < TRAINING_CUTOFFS[-1] + MONTH)["amount"]
    typical = TABLES | {"orders": TABLES["orders"].with_columns(amount=amounts.sort()[len(amounts) // 2])}
    assert row["effect"] == pytest.approx(
        predict_basket(basket, SHOP, row) - predict_basket(basket, typical, row), abs=1e-3
    )


def test_the_search_finds_an_old_decisive_row(basket):
    times = pl.datetime_range(dt.datetime(2024, 4, 1, 1), dt.datetime(2024, 7, 1), "1d", eager=True)
    orders = pl.DataFrame(
        {"order_id": np.arange(len(times)) + 10**6, "customer_id": np.full(len(times), 0), "placed_at": times}
    )
    orders = orders.with_columns(
        amount=pl.when(order_id=10**6 + 17).then(4000.0).otherwise(16.0), channel=pl.lit("web")
    )
    tables = TABLES | {"orders": pl.concat([TABLES["orders"].remove(customer_id=0), orders])}
    rows = pl.DataFrame(basket.explain(tables, at=JULY, ids=[0])).filter(kind="row", table="orders")
    assert len(rows) < len(orders) / 2 and rows["row"][0] == str(10**6 + 17)
    assert rows["effect"][0] > 0 and json.loads(rows["value"][0])["amount"] == 4000


@pytest.fixture
def fitted_labels(monkeypatch):
    """The training labels of each of a backtest's fits."""
    frames, fit_pipeline = [], backtest.fit_pipeline

    def record_fit(task, database, labels, validate, run):
        frames.append(labels)
        return fit_pipeline(task, database, labels, validate, replace(run, refit=False))

    monkeypatch.setattr(backtest, "fit_pipeline", record_fit)
    return frames


def test_a_backtest_fits_only_on_labels_complete_by_each_cutoff(fitted_labels, tmp_path):
    pipeline = rf.Pipeline(CHURN)
    report = pipeline.backtest(SHOP, cutoffs=2, verbose=False)
    scores = pl.DataFrame(report.scores).filter(metric="auc")
    assert scores["cutoff"].to_list() == [dt.datetime(2024, 6, 28), dt.datetime(2024, 7, 28)]
    assert [frame["as_of"].max() + MONTH for frame in fitted_labels] == scores["cutoff"].to_list()[::-1]
    assert scores["value"].min() > 0.85 and report["churned"]["auc"] > 0.85 and scores["count"].to_list() == [120, 120]
    assert "AUC by cutoff" in str(report)
    assert "AUC at each cutoff" in ParsedPage(report.save(tmp_path / "backtest.html").read_text()).image_titles
    with pytest.raises(RuntimeError, match="not been fitted"):
        pipeline.predict(SHOP)


def test_a_backtest_takes_labels_and_times_while_classes_appear(fitted_labels):
    cutoffs = [*TRAINING_CUTOFFS, JULY]
    is_new_class = (pl.col("as_of") >= cutoffs[2]) & (pl.col("customer_id") < 9)
    status = pl.when(is_new_class).then(pl.lit("added")).when("churned").then(pl.lit("lost")).otherwise(pl.lit("kept"))
    labels = make_labels(CHURN, cutoffs).with_columns(status=status)
    report = rf.Pipeline(rf.Task("customers", "status", "30d")).backtest(
        SHOP, [cutoffs[4], "2024-07-01"], labels, verbose=False
    )
    assert [frame["as_of"].max() for frame in fitted_labels] == [cutoffs[7], cutoffs[1]]
    scores = pl.DataFrame(report.scores).filter(metric="accuracy")
    assert scores["count"].to_list() == [480, 120] and scores["value"].min() > 0.75
    assert set(report.confusions["truth"].to_pylist()) == {"added", "lost", "kept"}


def test_invalid_calls_name_the_fix(churn):
    labels = make_labels(CHURN, [JULY])
    for call, message in [
        (lambda: churn.evaluate(SHOP, labels, by="plans"), "Did you mean 'plan'"),
        (lambda: churn.importance(SHOP, labels[:1]), "at least two"),
        (lambda: churn.explain(SHOP, ids=[999]), "no row with the key 999"),
        (lambda: churn.explain(SHOP, ids=[1], item=3), "no ranking"),
        (lambda: churn.backtest(SHOP, 0), "count of 1 or more"),
        (lambda: churn.backtest(SHOP, "2024-06-01"), "list of times"),
        (lambda: churn.backtest(SHOP, 12), "Cannot backtest at the cutoff 2023-.*fewer"),
        (lambda: churn.backtest(SHOP, ["2024-08-15"]), "labels are incomplete"),
        (lambda: churn.backtest(SHOP, 2, labels), "too few distinct times"),
        (lambda: rf.Pipeline(rf.Task("customers", "y", "30d")).backtest(SHOP), "Pass labels="),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert not churn.explain(SHOP, ids=[]).num_rows
