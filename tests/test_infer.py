"""`rf.infer` and `rf.fit`: field types, sources, errors and exports."""

import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import make_customers
from inference_data import (
    FOLDED,
    QUICK_FIT,
    ROW_COUNT,
    TARGET_MASK,
    describe_field,
    get_child,
    make_records,
    make_table,
    sample_dates,
    sample_values,
)

import relflow as rf
from relflow.schema_inference import proposals, sampling

# Targets


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("t", sample_values([True, False, None]), ("boolean", {})),
        ("t", sample_values([0, 1]), ("boolean", {"labels": (0, 1)})),
        ("t", sample_values([0.0, 1.0, float("nan")]), ("boolean", {"labels": (0, 1)})),
        ("t", sample_values(["Yes", "No", ""]), ("boolean", {"labels": ("No", "Yes")})),
        ("t", sample_values([1007, 42]), ("category", {})),
        ("t", sample_values(["007", "7", "12"]), ("category", {})),
        ("t", sample_values([0, 1, 2]), ("number", {"objective": "mse"})),
        ("t", sample_values([0.5, 1.5]), ("number", {"objective": "mse"})),
        ("paid", sample_values([0, 1, 2]), ("number", {"objective": "mse"})),
        ("label_count", sample_values([0, 1, 2]), ("number", {"objective": "mse"})),
        ("label", sample_values([0, 1, 2]), ("category", {})),
        ("CoverType", sample_values(range(30)), ("category", {})),
        ("class_index", sample_values([1.0, 2.0, 3.0]), ("category", {})),
        ("t", sample_dates("%Y-%m-%d"), ("time", {})),
        ("t", sample_values(["a;b", "b", "a", "c;a", "b;c"]), ("set", {"separator": ";"})),
        ("t", sample_values([["a"], ["a", "b"], []]), ("set", {})),
        ("t", sample_values([[0.5, 1.5], [2.5, 0.5]]), ("vector", {"n_dim": 2})),
    ],
)
def test_target_type_follows_values_and_name(name, values, expected):
    type_name, options = describe_field(rf.infer(make_table(**{name: values}), target=name).fields[name])
    assert options.pop("mask") == TARGET_MASK
    assert (type_name, options) == expected


def test_objective_applies_to_numeric_targets_only():
    assert rf.fit(make_table(), target="x", objective="mae", **QUICK_FIT).schema.find("x").objective == "mae"
    with pytest.raises(rf.SchemaError, match="objective='mae' has no effect"):
        rf.infer(make_table(), target="y", objective="mae")
    with pytest.raises(rf.SchemaError, match="objective"):
        rf.infer(make_table(), target="x", objective="median")


@pytest.mark.parametrize("target", ["orders.lines.quantity", "orders/lines/quantity", "/orders/lines/quantity"])
def test_target_inside_a_list_is_found_by_any_path_syntax(target):
    assert rf.infer(make_customers(40), target=target).model().schema.objectives == ["/orders/lines/quantity"]


# Inputs


@pytest.mark.parametrize("make_data", [make_table, make_records])
@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("children", sample_values([0, 1]), ("number", {})),
        ("store_id", sample_values([3, 11, 12]), ("category", {})),
        ("paid", sample_values([3, 11, 12]), ("number", {})),
        ("postal", sample_values(["02134", "2134", "10001"]), ("category", {})),
        ("postal", sample_values(["94107", "10001", "60601"]), ("category", {})),
        ("price", sample_values(["12.50", "1,074.79", " "]), ("number", {"pattern": "1,234.5"})),
        ("price", sample_values(["12,50 €", "1.074,79 €"]), ("number", {"pattern": "1.234,5€"})),
        ("quantity", sample_values(["3", "12", "7"]), ("number", {"pattern": "1,234.5"})),
        ("genres", sample_values(["a|b", "b", "c|a", "b|c", "a|b|c"]), ("set", {"separator": "|"})),
        ("city", sample_values(["Lyon, FR", "Nice, FR", "Bonn, DE", "Köln, DE"]), ("category", FOLDED)),
        ("name", sample_values([f"{a}, {b}" for a in "ABC" for b in "XYZ"]), ("category", FOLDED)),
        ("joined", sample_dates("%d/%m/%Y"), ("time", {"pattern": "%d/%m/%Y", "trend": True})),
        ("created_at", sample_values([1_700_000_000_000, 1_710_000_000_000]), ("time", {"trend": True})),
        ("date_key", sample_dates("%Y-%m-%d"), ("time", {"trend": True})),
        ("part_id", sample_values(["1207", "1208", "31", "A12"]), ("category", FOLDED)),
        ("revenue", sample_values([1_700_000_000, 1_710_000_000]), ("number", {})),
        ("wait_time", sample_values([5, 1_710_000_000]), ("number", {})),
        ("plan", sample_values("abc"), ("category", FOLDED)),
        ("point", sample_values([[0.5, 1.5], None]), ("vector", {"n_dim": 2})),
        ("prices", sample_values([[0.5, 1.5], [2.5]]), ("branch", {"values": "value", "n_layers": 0})),
        ("pairs", sample_values([[1, 2], [3, 4]]), ("branch", {"values": "value", "n_layers": 0})),
        ("reply", sample_values([f"we will call you back in {day} days" for day in range(60)]), ("category", FOLDED)),
    ],
)
def test_input_type_follows_values_and_name(make_data, name, values, expected):
    assert describe_field(rf.infer(make_data(**{name: values}), target="y").fields[name]) == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pa.array(sample_values("abc")).dictionary_encode(), "category"),
        (pa.array([[0.5, 1.5]] * ROW_COUNT, pa.list_(pa.float32(), 2)), "vector"),
        (pa.array(sample_values([0.5, 1.5]), pa.float32()).cast(pa.float16()), "number"),
        (pa.array(sample_values([1, 2])).cast(pa.decimal256(50, 2)), "number"),
        (pa.array(sample_values([uuid.UUID(int=index).bytes for index in range(3)]), pa.uuid()), "category"),
        (pa.array(range(ROW_COUNT), pa.timestamp("ns", "+05:30")), "time"),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_arrow_type_is_profiled(values, expected):
    assert rf.infer(make_table(column=values), target="y").fields["column"].type == expected


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("n", range(1000, 1000 + ROW_COUNT), "row id"),
        ("email", [f"user{row}@example.com" for row in range(ROW_COUNT)], "row id"),
        ("customerId", sample_values(range(40)), "too few to learn"),
        ("empty", pa.nulls(ROW_COUNT, pa.string()), "always null"),
        ("nan", [float("nan")] * ROW_COUNT, "always null"),
        ("lists", [[]] * ROW_COUNT, "no readable values"),
        ("Unnamed: 0", [row * row for row in range(ROW_COUNT)], "pandas index"),
    ],
)
def test_column_is_left_out_with_a_reason(name, values, reason):
    inference = rf.infer(make_table(**{name: values}), target="y")
    assert list(inference.fields) == ["x", "y"]
    assert reason in inference.left_out[name]
    assert inference.left_out[name] in str(inference)


@pytest.mark.parametrize("index_name", [None, "row"])
def test_pandas_index_is_not_an_input(index_name, tmp_path):
    frame = make_table().to_pandas().sample(frac=0.3, random_state=0).rename_axis(index_name)
    frame.to_parquet(tmp_path / "sample.parquet")
    for data in (frame, tmp_path / "sample.parquet", pa.Table.from_pandas(frame), frame.reset_index(names="index")):
        assert list(rf.infer(data, target="y").fields) == ["x", "y"]


def test_rare_ids_that_match_within_a_record_are_hashed():
    visits = [[{"device": f"d{row}", "n": 1}, {"device": f"d{row + row % 2}", "n": 2}] for row in range(0, 600, 3)]
    assert get_child(rf.infer(make_table(visits=visits), target="y").fields["visits"], "device").type == "hash"


def test_list_of_unique_ids_is_kept_for_its_length():
    accounts = [[f"a{row}-{index}" for index in range(row % 4)] for row in range(ROW_COUNT)]
    assert get_child(rf.infer(make_table(accounts=accounts), target="y").fields["accounts"], "value").type == "hash"


@pytest.mark.parametrize("container", ["dicts", "struct", "map"])
def test_object_keyed_by_ids_is_a_list_of_entries(container):
    cards = [{f"card{row}-{index}": {"limit": row * 1.5} for index in range(row % 3)} for row in range(ROW_COUNT)]
    map_type = pa.map_(pa.string(), pa.struct({"limit": pa.float64()}))
    records = make_records(cards=cards)
    if container != "dicts":
        maps = pa.array([list(each.items()) for each in cards], map_type)
        records = make_table(cards=maps if container == "map" else cards)
    model = rf.fit(records, target="y", **QUICK_FIT)
    assert [address.dotted for address in model.schema.requests] == ["x", "y", "cards.value.limit"]
    requests = [{"x": 0.0, "cards": {name: {"limit": limit}}} for name, limit in (("a", 1), ("b", 1), ("a", 250))]
    first, renamed, changed = model.predict(requests, flat=True)["y_probability"].to_pylist()
    assert first == pytest.approx(renamed, abs=1e-6)
    assert first != changed


@pytest.mark.parametrize("make_data", [make_table, make_records])
def test_sparse_object_with_named_keys_stays_a_struct(make_data):
    details = [{"abcdefghijklmnop"[row % 16]: row / 3} for row in range(ROW_COUNT)]
    assert "details.p" in rf.infer(make_data(details=details), target="y").fields


@pytest.mark.parametrize("is_installed", [True, False])
def test_free_text_needs_its_extra(monkeypatch, is_installed):
    monkeypatch.setattr(proposals, "find_spec", lambda name: is_installed)
    notes = [f"the parcel came {row * (row % 2)} days after it was due" for row in range(ROW_COUNT)]
    inference = rf.infer(make_table(note=notes), target="y")
    assert inference.fields["note"].type == "text" if is_installed else "extra" in inference.left_out["note"]


@pytest.mark.parametrize("convert", [str, float])
def test_numbers_with_one_word_are_never_labels(convert):
    records = make_records(spend=["n/a" if row == 73 else convert(row + 0.5) for row in range(ROW_COUNT)])
    with pytest.warns(UserWarning, match="Row 73.*n/a"):
        assert "spend" in rf.infer(records, target="y").left_out
    with pytest.raises(rf.DataError, match=r"Row 73.*n/a"):
        rf.infer(records, target="spend")


def test_strings_predict_like_the_numbers_and_lists_that_they_encode():
    prices = [f"{row}.5" if row % 2 else row + 0.5 for row in range(ROW_COUNT)]
    records = make_records(price=prices, tags=sample_values(["a, b", "b", "c, a", "b, c", "a"]))
    model = rf.fit(records, target="y", **QUICK_FIT)
    requests = [("1,020.50", "b,a"), (1020.5, ["a", "b"]), (20.5, ["a", "b"]), (1020.5, ["c"])]
    encoded, plain, *others = (
        model.predict({"x": 0.0, "price": price, "tags": tags}, flat=True)["y_probability"] for price, tags in requests
    )
    assert encoded == plain
    assert plain not in others


def test_member_of_mixed_types_does_not_affect_its_siblings():
    members = [{"size": row * 1.5, "extra": {"a": 1} if row == 7 else row % 4} for row in range(ROW_COUNT)]
    records = make_records(home=members, rooms=[[member, member] for member in members])
    with pytest.warns(UserWarning, match="another type"):
        model = rf.fit(records, target="y", **QUICK_FIT)
    assert [address.dotted for address in model.schema.requests] == ["x", "y", "home.size", "rooms.size"]


def test_labels_match_in_any_case_unless_case_distinguishes_them():
    inference = rf.infer(make_table(plan=sample_values(["Basic", "Pro"]), grade=sample_values("aAb")), target="y")
    assert describe_field(inference.fields["plan"]) == ("category", FOLDED)
    assert describe_field(inference.fields["grade"]) == ("category", {})


# The `types` option


@pytest.mark.parametrize(
    ("values", "datatype", "expected"),
    [
        (sample_values([1, 2, 3]), rf.Category, ("category", {})),
        (range(ROW_COUNT), "number", ("number", {})),
        (sample_values([0, 1]), rf.Boolean, ("boolean", {"labels": (0, 1)})),
        (sample_values([2, 1]), rf.Boolean, ("boolean", {"labels": (1, 2)})),
        (sample_values("abc"), rf.Hash(n_hashes=2), ("hash", {"n_hashes": 2})),
        (sample_dates("%d/%m/%Y"), rf.DateParts(dateparts=["day_of_week"]), None),
        (sample_values([[1, 2], [3, 4]]), rf.Vector, ("vector", {"n_dim": 2})),
        (sample_values([["a"], ["a", "b"]]), rf.Set, ("set", {})),
        (sample_values([[0.5, 1.5]]), rf.Branch, ("branch", {"values": "value", "n_layers": 0})),
    ],
)
def test_types_overrides_the_proposal(values, datatype, expected):
    field = rf.infer(make_table(column=values), target="y", types={"column": datatype}).fields["column"]
    assert describe_field(field) == expected if expected else field.pattern == "%d/%m/%Y"


def test_types_reaches_nested_columns_and_targets_and_is_exported(tmp_path):
    types = {"orders.lines.quantity": rf.Quantile, "age": rf.Number(objective="mae", quantiles=[0.9])}
    inference = rf.infer(make_customers(40), target="age", types=types)
    schema = inference.model().schema
    assert isinstance(schema.find("orders.lines.quantity"), rf.Quantile)
    assert (schema.find("age").objective, schema.objectives) == ("mae", ["/age"])
    assert_exports_match(inference, tmp_path)


def test_types_guides_csv_parsing(tmp_path):
    sizes = ["XL" if row == 9 else str(36 + row % 5) for row in range(ROW_COUNT)]
    pl.DataFrame(make_table(size=sizes)).write_csv(tmp_path / "records.csv")
    model = rf.fit(tmp_path / "records.csv", target="y", types={"size": rf.Category}, **QUICK_FIT)
    assert model.schema.find("size").type == "category"


# Sources and sampling


def test_every_container_gives_one_schema():
    records = make_customers(60)
    table = pa.Table.from_pylist(records)
    sources = [table, pd.DataFrame(records), table.to_pandas(), pl.DataFrame(table).lazy(), iter(records)]
    sources += [pa.table(pl.DataFrame(table)), rf.ArrowDataModule(train=table), lambda: [table[:30], table[30:]]]
    expected = rf.infer(records, target="churned").to_yaml()
    assert {rf.infer(source, target="churned").to_yaml() for source in sources} == {expected}


def test_endless_source_is_sampled_up_to_a_limit(monkeypatch):
    def generate_tables():
        while True:
            yield table

    table = pa.concat_tables([make_table()] * 50)
    monkeypatch.setattr(sampling, "MAX_CALLABLE_RECORDS", 100_000)
    assert 50_000 <= rf.infer(generate_tables, ignore="y").records < 50_500


def test_sample_covers_every_part_of_the_source(tmp_path):
    table = pa.table({"x": np.random.default_rng(0).random(120_000), "y": ["no"] * 100_000 + ["yes"] * 20_000})
    pq.write_table(table, tmp_path / "part-0.parquet")
    pq.write_table(pa.table({"x": [0.5], "y": ["no"], "added": [1.5]}), tmp_path / "part-1.parquet")
    for source in (table, tmp_path):
        inference = rf.infer(source, target="y")
        assert 50_000 <= inference.records < 50_500
        assert inference.fields["y"].type == "boolean"
    assert "added" in inference.fields


# Errors


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "churnd"}, "Did you mean 'churned'"),
        ({"target": "orders"}, "such as 'orders.placed'"),
        ({"target": "churned", "ignore": "incom"}, "Did you mean 'income'"),
        ({"target": "orders.returned", "ignore": "orders"}, "both a target and ignored"),
        ({"target": "churned", "cutoff": "shop"}, "column of times"),
        ({"target": "churned", "types": {"agee": rf.Number}}, "Did you mean 'age'"),
        ({"target": "churned", "types": {"age": float}}, "must be a datatype"),
        ({"target": "churned", "types": {"age": rf.Branch}}, "does not hold lists"),
        ({"target": "churned", "types": {"age": rf.Number}, "ignore": "age"}, "both in types= and ignored"),
        ({"target": "age", "ignore": ["as_of", "income", "shop", "orders", "churned"]}, "No column is left"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        rf.infer(make_customers(40), **options)


def test_empty_data_is_refused():
    with pytest.raises(rf.DataError, match="no records"):
        rf.fit([], target="y")


# Exports and `rf.fit`


def assert_exports_match(inference, directory):
    namespace = {}
    exec(inference.to_python(), namespace)
    (directory / "schema.yaml").write_text(inference.to_yaml(), encoding="utf-8")
    assert namespace["model"].schema == rf.Model.from_yaml(directory / "schema.yaml").schema == inference.model().schema


def test_any_column_name_is_escaped_in_python_and_yaml(tmp_path):
    names = ["a\n): raise", "x: {y}  # z", "on", "null", "12", "é😀\u2028\x85", "'\"\\", "fields", "type", "a.b"]
    noise = np.random.default_rng(3).normal(size=ROW_COUNT).tolist()
    table = make_table(**dict.fromkeys(names, noise), **{"gone\nraise": [None] * ROW_COUNT})
    table = table.append_column("s", pa.array([dict.fromkeys(names, 1.5) | {"l": [[1.5], []]}] * ROW_COUNT))
    inference = rf.infer(table, target="y")
    assert_exports_match(inference, tmp_path)
    assert set(names) < set(inference.fields)
    assert len(inference.model().fit(table, **QUICK_FIT).predict(table)) == ROW_COUNT


def test_fit_learns_from_structs_and_lists_of_scalars():
    rng = np.random.default_rng(0)
    tag_lists = [list(rng.choice(list("abcdef"), 2)) for _ in range(400)]
    records = [
        {"tags": tags, "home": {"zip code": "01", "size": size}, "y": "yes" if "a" in tags or size > 1 else "no"}
        for tags, size in zip(tag_lists, rng.normal(size=400), strict=True)
    ]
    model = rf.fit(iter(records), target="y", max_epochs=12, learning_rate=0.01, verbose=False)
    predicted = model.predict(records, flat=True)["y"].to_pylist()
    assert np.mean([label == record["y"] for label, record in zip(predicted, records, strict=True)]) > 0.93


def test_fit_leaves_out_weight_and_group_columns(capsys):
    table = make_table(w=sample_values([1.0, 2.0]), g=sample_values("abcdefgh"))
    model = rf.fit(table, target="y", weight="w", group="g", max_epochs=1)
    assert list(model.schema.requests) == ["/x", "/y"]
    assert capsys.readouterr().out.count("left out  ignored") == 2


def test_fit_infers_from_preprocessed_data():
    @rf.preprocess
    def add_square(frame):
        return frame.with_columns(square=pl.col("x") ** 2)

    model = rf.fit(make_table(), target="y", ignore="x", preprocess=add_square, **QUICK_FIT)
    assert list(model.schema.requests) == ["/y", "/square"]


def test_copies_by_presence_or_as_numerals_are_left_out():
    prices = np.random.default_rng(0).gamma(2, 20, 60)
    records = [
        {"x": index % 7, "price": price, "quoted": str(price), "left": index % 3 == 0}
        | {"refund": None if index % 3 else index + 0.5}
        for index, price in enumerate(prices.tolist())
    ]
    with pytest.warns(UserWarning, match="one-to-one copy"):
        assert set(rf.infer(records, target=["price", "left"]).fields) == {"x", "price", "left"}


def test_quoted_nan_is_a_null_number():
    records = [{"x": str(index % 9 + 0.5) if index % 7 else "NaN", "y": index % 2 == 0} for index in range(40)]
    assert isinstance(rf.infer(records, target="y").fields["x"], rf.Number)


def test_repeating_index_of_concatenated_frames_is_left_out(tmp_path):
    frame = make_table().to_pandas()
    frame.set_axis(frame.index % 50).to_csv(tmp_path / "records.csv")
    assert set(rf.infer(tmp_path / "records.csv", target="y").fields) == {"x", "y"}
