"""Ranking tasks through `rf.Pipeline`: labels, outputs, new items, files, reports and explanations."""

import datetime as dt

import numpy as np
import polars as pl
import pytest
from shop import START, declare_shop, make_shop

import relflow as rf
from relflow.errors import DataError, SchemaError, UnknownIdError

TOP_K = 5
CUTOFF = START + dt.timedelta(days=150)


def make_task(**options):
    defaults = {"events": "orders", "items": "products", "top_k": TOP_K, "every": "30d"}
    return rf.Task("customers", "products", "30d", **defaults | options)


def list_purchases(tables, start=START, end=dt.datetime.max):
    """Return the set of products of each customer in a period."""
    lines = tables["order_lines"].join(tables["orders"], "order_id")
    purchases = {customer: set() for customer in tables["customers"]["customer_id"]}
    for line in lines.iter_rows(named=True):
        if start <= line["placed_at"] < end:
            purchases[line["customer_id"]].add(line["product_id"])
    return purchases


def build_labels(tables, cutoffs):
    rows = [
        {"customer_id": customer, "as_of": cutoff, "products": sorted(products)}
        for cutoff in cutoffs
        for customer, products in list_purchases(tables, cutoff, cutoff + dt.timedelta(days=30)).items()
    ]
    return pl.DataFrame(rows, schema_overrides={"products": pl.List(pl.Int64)})


def predict_lists(pipeline, tables, **options):
    output = pipeline.predict(declare_shop(tables), **options)
    return dict(zip(output["customer_id"].to_pylist(), output["products"].to_pylist(), strict=True))


@pytest.fixture(scope="module")
def tables():
    return make_shop()


@pytest.fixture(scope="module")
def pipeline(tables):
    return rf.Pipeline(make_task()).fit(declare_shop(tables), verbose=False)


@pytest.mark.parametrize("members", [["trees", "network"], ["trees"], ["network"]])
def test_lists_hold_distinct_keys_of_the_preferred_group(pipeline, tables, members):
    output = pl.DataFrame(pipeline.predict(declare_shop(tables), members=members))
    assert output.schema["products"] == pl.List(pl.Int64)
    assert output["products"].list.n_unique().to_list() == [TOP_K] * len(tables["customers"])
    assert output["products_scores"].equals(output["products_scores"].list.sort(descending=True))
    purchases = list_purchases(tables)
    active = output.filter(pl.Series([len(purchases[customer]) > 2 for customer in output["customer_id"]]))
    pairs = active.explode("products")
    assert (pairs["products"] % 4 == pairs["customer_id"] % 4).mean() > 0.9


def test_entity_without_history_gets_the_popular_items(pipeline, tables):
    bestsellers = [7, 2]
    order_ids = tables["orders"].sort("placed_at")["order_id"]
    extra_lines = [
        pl.DataFrame({"order_id": order_ids.tail(400 >> rank), "product_id": product, "quantity": 1})
        for rank, product in enumerate(bestsellers)
    ]
    newcomer = tables["customers"].head(1).with_columns(customer_id=pl.lit(999, pl.Int64))
    changed = tables | {
        "customers": pl.concat([tables["customers"], newcomer]),
        "order_lines": pl.concat([tables["order_lines"], *extra_lines], how="vertical_relaxed"),
    }
    assert predict_lists(pipeline, changed, ids=[999])[999][:2] == bestsellers


def test_item_added_after_training_is_recommended_by_its_attributes(pipeline, tables):
    added = pl.DataFrame({"product_id": [100], "group": ["group 2"], "price": [9.0]})
    # With the group's other products withdrawn but for three, the new one has room in a list of five.
    products = tables["products"].filter(~pl.col("product_id").is_in([2, 6, 10]))
    changed = tables | {"products": pl.concat([products, added])}
    customers = [customer for customer, listed in predict_lists(pipeline, changed).items() if 100 in listed]
    assert len(customers) >= 10
    assert np.mean(np.array(customers) % 4 == 2) > 0.8
    assert not any(100 in listed for listed in predict_lists(pipeline, changed, at=CUTOFF).values())


def test_item_appears_only_from_its_first_event(pipeline, tables):
    lines = tables["order_lines"].join(tables["orders"], "order_id")
    lines = lines.filter((pl.col("product_id") != 0) | (pl.col("placed_at") >= CUTOFF))
    products = tables["products"].filter(~pl.col("product_id").is_in([4, 8]))
    changed = tables | {"order_lines": lines[tables["order_lines"].columns], "products": products}
    assert not any(0 in listed for listed in predict_lists(pipeline, changed, at=CUTOFF).values())
    assert any(0 in listed for listed in predict_lists(pipeline, changed).values())


def test_rows_keep_their_order_and_do_not_affect_each_other(pipeline, tables):
    database, rng = declare_shop(tables), np.random.default_rng(0)
    cutoffs = [START + dt.timedelta(hours=int(hours)) for hours in rng.integers(2400, 2500, 12)]
    rows = pl.DataFrame({"customer_id": rng.integers(120, size=12), "as_of": cutoffs})
    together = pipeline.predict(database, rows, members=["trees"])
    assert pl.DataFrame(together)[rows.columns].equals(rows)
    alone = [pipeline.predict(database, row, members=["trees"]).to_pylist()[0] for row in rows.iter_slices(1)]
    assert together.to_pylist() == alone
    assert pipeline.predict(database, rows.clear()).schema == together.schema


def test_saved_pipeline_predicts_the_same(pipeline, tables, tmp_path):
    loaded = rf.Pipeline.load(pipeline.save(tmp_path / "ranking.rf"))
    assert loaded.predict(declare_shop(tables)).equals(pipeline.predict(declare_shop(tables)))


def test_network_is_a_model_of_the_built_records(pipeline, tables):
    database, ids = declare_shop(tables), [4, 0, 3]
    records = pipeline.build_records(database, ids=ids)
    items = pl.DataFrame(records).select("customer_id", "candidates").explode("candidates").unnest("candidates")
    probabilities = pipeline.model.predict(records, flat="/candidates")["relevant_probability"]
    best = items.with_columns(probability=pl.Series(probabilities)).sort("probability").group_by("customer_id").last()
    expected = predict_lists(pipeline, tables, ids=ids, members=["network"])
    assert dict(best["customer_id", "key"].iter_rows()) == {
        customer: listed[0] for customer, listed in expected.items()
    }


def test_exclude_seen_with_given_labels_and_text_keys(tables):
    as_text = pl.format("sku {}", "product_id").alias("product_id")
    renamed = tables | {name: tables[name].with_columns(as_text) for name in ("products", "order_lines")}
    labels = build_labels(tables, [START + dt.timedelta(days=days) for days in (40, 70, 100)])
    labels = labels.with_columns(pl.col("products").list.eval(pl.format("sku {}", pl.element())))
    task = make_task(events="order_lines", exclude_seen=True, top_k=30)
    pipeline = rf.Pipeline(task).fit(declare_shop(renamed), labels, refit=False, max_time=20, verbose=False)
    seen, keys = list_purchases(renamed, end=CUTOFF), set(renamed["products"]["product_id"])
    for customer, listed in predict_lists(pipeline, renamed, at=CUTOFF).items():
        assert sorted(listed) == sorted(keys - seen[customer])


@pytest.mark.parametrize(
    ("label", "message"),
    [(pl.lit(3), "needs a list of keys"), (pl.lit([500, 501]), "such as 500, is a key of the items 'products'")],
)
def test_unusable_labels_are_refused(tables, label, message):
    labels = build_labels(tables, [START + dt.timedelta(days=90), CUTOFF]).with_columns(products=label)
    with pytest.raises(DataError, match=message):
        rf.Pipeline(make_task()).fit(declare_shop(tables), labels, verbose=False)


@pytest.mark.parametrize(
    ("items", "message"), [("product", "not a table"), ("order_lines", "no primary key"), ("customers", "Declare one")]
)
def test_unusable_items_are_refused(tables, items, message):
    with pytest.raises(SchemaError, match=message):
        rf.Pipeline(make_task(items=items)).fit(declare_shop(tables), verbose=False)


def test_entities_rank_each_other_on_integer_steps():
    rng = np.random.default_rng(0)
    senders = rng.integers(30, size=900)
    recipients = (senders + rng.integers(1, 3, 900)) % 30
    messages = pl.DataFrame({"sender": senders, "recipient": recipients, "step": np.arange(900) // 20})
    database = rf.Database(
        {
            "users": rf.Table(pl.DataFrame({"user": range(30)}), "user", False),
            "messages": rf.Table(messages, None, "step", {"sender": "users", "recipient": "users"}),
        }
    )
    task = rf.Task("users", "contacts", "10i", events="messages.sender", items="users", top_k=2, every="10i")
    pipeline = rf.Pipeline(task).fit(database, refit=False, verbose=False)
    lists = pipeline.predict(database)["contacts"].to_pylist()
    assert [set(listed) for listed in lists] == [{(user + 1) % 30, (user + 2) % 30} for user in range(30)]
    assert pipeline.predict(database, at=0, ids=[3])["contacts"].to_pylist() == [[]]


def test_item_key_on_a_parent_of_the_events(tables):
    lines = tables["order_lines"].join(tables["orders"], "order_id")
    variants = pl.DataFrame({"variant_id": range(100, 148), "product_id": [*range(24)] * 2})
    sales = lines.select(
        "customer_id", "placed_at", variant_id=100 + pl.col("product_id") + 24 * (pl.col("quantity") % 2)
    )
    database = rf.Database(
        {
            "customers": rf.Table(tables["customers"], "customer_id", "signed_up_at"),
            "products": rf.Table(tables["products"], "product_id", False),
            "variants": rf.Table(variants, "variant_id", False, {"product_id": "products"}),
            "sales": rf.Table(sales, None, "placed_at", {"customer_id": "customers", "variant_id": "variants"}),
        }
    )
    fitted = rf.Pipeline(make_task(events="sales")).fit(database, refit=False, verbose=False)
    pairs = pl.DataFrame(fitted.predict(database, ids=sales["customer_id"].unique())).explode("products")
    assert (pairs["products"] % 4 == pairs["customer_id"] % 4).mean() > 0.8


def test_evaluate_matches_a_loop(pipeline, tables):
    labels, database = build_labels(tables, [CUTOFF]), declare_shop(tables)
    with pytest.warns(UserWarning):
        report = pipeline.evaluate(database, labels)
    lists, seen = predict_lists(pipeline, tables, at=CUTOFF), list_purchases(tables, end=CUTOFF)
    precisions = {"": [], " repeats": [], " new items": []}
    for customer, _, label in labels.iter_rows():
        parts = [set(label), set(label) & seen[customer], set(label) - seen[customer]]
        for values, relevant in zip(precisions.values(), parts, strict=True):
            ranks = [rank for rank, item in enumerate(lists[customer], 1) if item in relevant]
            if relevant:
                values.append(sum(hits / rank for hits, rank in enumerate(ranks, 1)) / min(len(relevant), TOP_K))
    for suffix, values in precisions.items():
        assert report["products"][f"map@{TOP_K}{suffix}"] == pytest.approx(np.mean(values))


def test_explanation_names_past_events_of_the_entity(pipeline, tables):
    database, purchases = declare_shop(tables), list_purchases(tables, end=CUTOFF)
    customer = next(customer for customer, products in purchases.items() if len(products) == 1)
    item = predict_lists(pipeline, tables, at=CUTOFF)[customer][1]
    explanation = pl.DataFrame(pipeline.explain(database, at=CUTOFF, ids=[customer], item=item))
    lines = tables["order_lines"].with_row_index().join(tables["orders"], "order_id")
    own = lines.filter(pl.col("customer_id") == customer, pl.col("placed_at") < CUTOFF)
    assert sorted(explanation["row"].cast(pl.Int64)) == sorted(own["index"])
    assert set(explanation["recommended"]) == {item}
    assert (explanation["effect"] > 0).all()
    with pytest.raises(UnknownIdError, match="The item 777 is not a candidate"):
        pipeline.explain(database, at=CUTOFF, ids=[customer], item=777)
