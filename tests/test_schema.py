"""Schemas: presets, addresses, queries and validation."""

import numpy as np
import pyarrow as pa
import pytest
from conftest import fit_model, is_close, make_customer_model, make_model

import relflow as rf


@pytest.mark.parametrize(
    ("name", "width", "layers", "heads", "outputs"),
    [
        ("xs", 64, (1, 1), 2, (1, 1)),
        ("sm", 128, (2, 1), 4, (2, 2)),
        ("md", 256, (3, 2), 8, (4, 4)),
        ("lg", 384, (4, 2), 8, (8, 4)),
        ("xl", 512, (6, 3), 8, (16, 8)),
    ],
)
def test_presets_fill_every_depth(name, width, layers, heads, outputs):
    model = getattr(rf.Model, name)(a=rf.Branch(b=rf.Branch(x=rf.Number)))
    root, deep = model.schema.fields, model.schema.branches["/a/b"]
    assert (model.preset.name, model.schema.d_model) == (name, width)
    assert (root.n_layers, deep.n_layers) == layers
    assert {node.n_heads for node in model.select()} == {heads}
    assert (root.reduction.n_outputs, deep.reduction.n_outputs) == outputs


def test_an_explicit_option_overrides_the_preset_on_its_node_only():
    schema = rf.Model.sm(a=rf.Branch(reduction=rf.Attention(), attention=None, b=rf.Branch(x=rf.Number))).schema
    assert schema.branch_outputs == {"/": 2, "/a": 1, "/a/b": 2}
    assert [branch.attention for branch in schema.branches.values()] == ["mha", None, "mha"]


def test_a_custom_preset():
    branch = rf.presets.BranchDefaults(n_layers=2, n_heads=2)
    preset = rf.presets.Preset(name="custom", d_model=8, root=branch, branch=branch, leaf=rf.presets.LeafDefaults())

    class CustomModel(rf.Model):
        custom = rf.presets.factory(preset)

    model = CustomModel.custom(x=rf.Number)
    model.extend(a=rf.Branch(x=rf.Number))
    assert (type(model), model.schema.d_model, model.schema.branches["/a"].n_layers) == (CustomModel, 8, 2)


def test_a_name_is_no_part_of_an_address_and_a_definition_is_reusable():
    items = rf.Branch(length=16, sku=rf.Category(size=8192))
    schema = rf.Model(name="customer", d_model=128, n_layers=3, n_heads=8, bought=items, seen=items).schema
    assert list(schema.requests) == ["/bought/sku", "/seen/sku"]
    assert (schema.fields.name, items.name) == ("customer", None)
    bought = schema.branches["/bought"]
    assert (bought.n_layers, bought.n_heads, bought.overflow) == (1, 4, "head")


def test_a_full_sized_model_reads_times_as_text_and_reserves_rows_without_a_cap():
    lines = rf.Branch(length=16, sku=rf.Category(size=2), quantity=rf.Number)
    booked_at = rf.DateParts(dateparts=["day_of_month", "day_of_week", "hour_of_day"])
    orders = rf.Branch(length=64, overflow="tail", embed=True, booked_at=booked_at, line_items=lines)
    model = rf.Model(name="customer", d_model=128, n_layers=3, n_heads=8, orders=orders, churned=rf.Boolean(mask=True))
    order = {"booked_at": "2026-05-21T10:00:00", "line_items": [{"sku": sku, "quantity": 2} for sku in "abc"]}
    fit_model(model, [{"orders": [order] * row, "churned": row < 2} for row in range(4)], max_epochs=1)
    assert rf.Category.vocabulary(model, rf.Address("orders", "line_items", "sku")) == ("a", "b", "c")
    assert len(model.predict({"orders": [order]})["representations"][0][0]["embedding"]) == 128


def test_addresses():
    assert rf.Address() == "/"
    assert rf.Address("a", "b") == rf.Address("a/b") == rf.Address("/a/b") == "/a/b"
    with pytest.raises(rf.SchemaError):
        rf.Address(1)


def test_derived_schema_properties():
    schema = make_model(
        off=rf.Number(active=False, mask=True),
        a=rf.Branch(
            length=3,
            reduction=None,
            x=rf.Number(mask=rf.Mask(rate=0.2, reconstruct=True), embed=True),
            b=rf.Branch(reduction=rf.Attention(n_outputs=2), y=rf.Boolean(mask=True)),
        ),
        c=rf.Branch(reduction=None, z=rf.Number(description="  ")),
    ).schema
    assert (schema.objectives, schema.decodes, schema.embed) == (["/a/x", "/a/b/y"], ["/a/b/y"], ["/a/x"])
    assert set(schema.requests) - set(schema.active_leaves) == {"/off"}
    assert schema.branch_outputs == {"/": 1, "/a": 9, "/a/b": 2, "/c": None}
    assert schema.requests["/c/z"].description is None


def test_a_schema_round_trips_through_json():
    schema = make_customer_model(name="n", x=rf.Number(mask=(0.1, rf.Mask(query="h", reconstruct=True)))).schema
    assert (
        rf.Model(rf.Schema.model_validate_json(schema.model_dump_json())).schema
        == schema
        != make_customer_model().schema
    )


@pytest.mark.parametrize("overflow", [None, "head", "random"])
def test_a_default_overflow_stays_distinct_from_an_explicit_one(overflow):
    model = make_model(a=rf.Branch(length=3, overflow=overflow, x=rf.Number))
    model.update("a", length=4)
    branch = rf.Schema.model_validate_json(model.schema.model_dump_json()).find("a")
    assert (branch.overflow, branch.has_explicit_overflow) == (overflow or "head", overflow is not None)


def test_any_string_names_a_field(tmp_path):
    names = ["items", "training", "a.b", "a/b", "~0", "Unit Price (€)", "length", "name", "fields", "self", "^.*$"]
    data = [dict.fromkeys(names, row) | {"type": row % 2 == 0} for row in range(8)]
    model = fit_model(make_model(**dict.fromkeys(names, rf.Number), type=rf.Boolean(mask=True)), data, max_epochs=1)
    assert [leaf.name for leaf in model.schema.requests.values()] == [*names, "type"]
    assert rf.Model.load(model.save(tmp_path / "m")).predict(pa.Table.from_pylist(data)).equals(model.predict(data))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rf.Model(x=rf.Number), "d_model, n_layers, n_heads"),
        (lambda: make_model(), "at least one field"),
        (lambda: make_model(x=rf.Number, atention=None), "Did you mean 'attention'"),
        (lambda: make_model(x="number"), "no option 'x'. A field takes a type"),
        (lambda: make_model(x=rf.Number, length=3), "no length"),
        (lambda: make_model(x=rf.Number, batch_size=0), "batch_size"),
        (lambda: make_model(fields={"x": rf.Number}, x=rf.Number), "twice"),
        (lambda: make_model(fields={"x": float}), "must be a field"),
        (lambda: rf.Model(make_model(x=rf.Number).schema, embed=True), "either one Schema"),
        (lambda: make_model(a=rf.Branch(n_heads=6, x=rf.Number)), "/a has n_heads=6"),
        (lambda: make_model(a=rf.Branch(embed=True, x=rf.Number(active=False))), "no active field"),
        (lambda: make_model(a=rf.Branch(query="a[*].b", x=rf.Number)), r"may not use \[\*\]"),
        (lambda: make_model(a=rf.Branch(values="v", x=rf.Number)), "/a/x reads the key 'x'"),
        (lambda: make_model(a=rf.Branch(t=rf.Time(cutoff=True))), "at the root"),
        (lambda: rf.Branch(n_heads=3, x=rf.Number), "even"),
        (lambda: rf.Branch(length=True, x=rf.Number), "length"),
        (lambda: rf.Branch(overflow="tail", x=rf.Number), "needs a length"),
        (lambda: rf.Branch(dropout=1.0, x=rf.Number), "dropout"),
        (lambda: rf.Number(n_bands=4), "no option 'n_bands'"),
        (lambda: rf.Number(name="x"), "named by its keyword"),
        (lambda: rf.Number(weight=0), "weight"),
        (lambda: rf.Boolean(threshold=[]), "threshold"),
        (lambda: rf.Boolean(topk=[5]), "topk needs"),
        (lambda: rf.Boolean(objective="listwise", threshold=0.2), "no effect"),
        (lambda: make_model(y=rf.Boolean(mask=True, objective="listwise")), "Move it into a Branch"),
        (lambda: rf.Quantile(objective="poisson"), "objective"),
        (lambda: rf.Number(pattern="#,###"), "pattern"),
        (lambda: rf.Time(cutoff=True, future=True), "cannot be combined"),
        (lambda: rf.Enum(values=(1, 2), cased=False), "apply to strings only"),
    ],
)
def test_invalid_options_are_rejected(build, message):
    with pytest.raises(rf.SchemaError, match=message):
        build()


@pytest.mark.parametrize("query", ["$.a", "[*]", "[0]", "a[]", "a[?b]", "a..b", "a.*", "a | b", "a['b']", "_id", ""])
def test_malformed_queries_are_rejected(query):
    with pytest.raises(rf.SchemaError, match="query"):
        rf.Number(query=query)


@pytest.mark.parametrize(
    "fields",
    [
        {"x": rf.Number(query="y"), "y": rf.Number(mask=True)},
        {"x": rf.Number(query='["y"]'), "y": rf.Number(mask=rf.Mask(rate=0.1, reconstruct=True))},
        {"x": rf.Number(query="a[-1].y"), "a": rf.Branch(y=rf.Number(mask=True))},
        {"x": rf.Number(query="a[0]"), "a": rf.Branch(values="y", y=rf.Number(mask=True))},
        {"b": rf.Branch(query="a[:2]", y=rf.Number), "y": rf.Number(query="a[-1].y", mask=True)},
        {"x": rf.Number(mask=rf.Mask(query="y", dropout=False)), "y": rf.Boolean(mask=True)},
    ],
)
def test_nothing_may_read_the_source_of_a_target(fields):
    with pytest.raises(rf.SchemaError, match="same source as the target"):
        make_model(**fields)


def test_a_history_may_exclude_its_target():
    model = make_model(past=rf.Branch(query="a[:-1]", y=rf.Number), y=rf.Number(query="a[-1].y", mask=True))
    fit_model(model, [{"a": [{"y": row}, {"y": row + 1}]} for row in range(8)])
    first, second, third = model.predict([{"a": [{"y": a}, {"y": b}]} for a, b in [(1, 2), (1, 7), (6, 2)]]).to_pylist()
    assert is_close(first, second) and not is_close(first, third)


def test_queries_reach_structs_lists_and_maps():
    def make_nested_record(row):
        return {"body": {"s": {"a-b": row}, "l": [0, 9, row * 2], "m": {7: row % 3}, "y": row > 3}}

    def make_plain_record(row):
        return {"a": row, "b": row * 2, "c": row % 3, "y": row > 3}

    queried = make_model(
        query="body",
        a=rf.Number(query='s["a-b"]'),
        b=rf.Number(query="l[1:][-1]"),
        c=rf.Number(query="m[7]"),
        y=rf.Boolean(mask=True),
    )
    direct = make_model(a=rf.Number, b=rf.Number, c=rf.Number, y=rf.Boolean(mask=True))
    first, second = [*map(make_nested_record, range(8))], [*map(make_plain_record, range(8))]
    assert fit_model(queried, first).predict(first).equals(fit_model(direct, second).predict(second))
    assert queried.predict({"body": None})["predictions"][0]["y"]["inferred"].as_py() is False


@pytest.mark.parametrize(("query", "message"), [("s.b", "has no 'b'"), ("s[0]", "list"), ("s[1:].a", "does not fit")])
def test_a_query_that_does_not_fit_the_data(query, message):
    table = pa.table({"s": [{"a": 1}, {"a": 2}], "y": [True, False]})
    with pytest.raises(rf.DataError, match=f"/x .*{message}"):
        fit_model(make_model(x=rf.Number(query=query), y=rf.Boolean(mask=True)), table)


def test_a_list_of_plain_values_reads_like_a_list_of_objects():
    plain = [{"a": [[row, None], [], [1.5]], "y": row > 3} for row in range(8)]
    objects = [row | {"a": [{"b": [{"x": x} for x in inner]} for inner in row["a"]]} for row in plain]
    first = make_model(a=rf.Branch(values="b", b=rf.Branch(values="x", x=rf.Number)), y=rf.Boolean(mask=True))
    expected = fit_model(make_model(a=rf.Branch(b=rf.Branch(x=rf.Number)), y=rf.Boolean(mask=True)), objects).predict(
        objects
    )
    assert fit_model(first, plain).predict(pa.Table.from_pylist(plain)).equals(expected)
    first.update("a/b/x", name="z")
    assert first.predict(plain).equals(expected)


def test_overflow_error_names_the_row(model, records):
    model.update("orders", overflow="error")
    records = [row | {"orders": row["orders"][:1] * (4 if row["id"] == 5 else 3)} for row in records]
    assert len(model.predict(records[:5])) == 5
    with pytest.raises(rf.DataError, match="Row 5, orders has 4 items"):
        model.predict(records)


def test_a_plain_mean_loses_the_count_and_attention_keeps_it():
    data = [{"a": [{"x": 1.0}] * (1 + row % 4), "y": float(row % 4)} for row in range(16)]
    for reduction, distinct in ((rf.Mean(), False), (rf.Attention(), True)):
        model = make_model(a=rf.Branch(attention=None, reduction=reduction, x=rf.Number), y=rf.Number(mask=True))
        one, _, _, four = fit_model(model, data).predict(data[:4]).to_pylist()
        assert is_close(one, four) != distinct


def test_options_accept_numpy_scalars():
    assert rf.Branch(length=np.int64(3), causal=np.True_, x=rf.Number) == rf.Branch(length=3, causal=True, x=rf.Number)
    assert rf.Mask(rate=np.float32(0.5)).rate == 0.5
    with pytest.raises(rf.SchemaError, match="A data module cannot take num_workers=-1"):
        rf.ArrowDataModule(train=[{"x": 1}], num_workers=np.int64(-1))
