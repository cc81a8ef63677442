import copy

import pytest
import torch
from conftest import drop_keys, fit_model, is_close, make_customer_model, make_customers, make_model

import relflow as rf

NUMBER = rf.where("type") == "number"


@pytest.mark.parametrize(
    ("test", "expected"),
    [
        ("orders.amount", "/orders/amount"),
        (rf.where("address") == "orders/amount", "/orders/amount"),
        (rf.where("name").is_in(["age", "shop"]), "/age /shop /orders/shop"),
        (NUMBER & (rf.where("parent") != "/"), "/orders/amount /orders/lines/quantity"),
        (rf.where("ancestors").contains("/orders/lines") & ~NUMBER, "/orders/lines/sku"),
        (rf.where("descendants").contains("/orders/amount"), "/ /orders"),
        (rf.where("reconstruct") | rf.where("cutoff"), "/as_of /orders/returned /churned"),
        (rf.where("mask") == True, "/orders/returned /churned"),  # noqa: E712
        (rf.where("name").matches("^a"), "/as_of /age /orders/amount"),
        (rf.where("length").is_not_null(), "/orders"),
        (rf.where("length").is_null(), "/ /orders/lines"),
        (rf.where("reduction").exists() & (lambda node: node.name == "lines"), "/orders/lines"),
    ],
)
def test_select_matches_the_expected_nodes(fitted, test, expected):
    assert [node.address for node in fitted.select(test)] == expected.split()


def test_invalid_selection_is_rejected(fitted):
    with pytest.raises(rf.SchemaError, match="Did you mean 'embed'"):
        fitted.select(rf.where("embd"))
    with pytest.raises(TypeError, match="Combine predicates"):
        fitted.select(not rf.where("embed"))


@pytest.mark.parametrize(
    ("address", "option", "new_value", "old_value"),
    [
        ("churned", "mask", False, True),
        ("churned", "active", False, True),
        ("age", "active", False, True),
        ("orders/shop", "mask", rf.Mask(skip=True, dropout=False), False),
        ("orders", "length", None, 3),
        ("orders", "reduction", rf.Mean(), rf.Attention()),
        ("orders", "attention", None, "mha"),
    ],
)
def test_restoring_an_option_restores_predictions(model, records, tmp_path, address, option, new_value, old_value):
    before = model.predict(records)
    model.update(address, **{option: new_value})
    assert not is_close(model.predict(records), before)
    model = rf.Model.load(model.save(tmp_path / "m.rf"))
    model.update(address, **{option: old_value}, **({"overflow": "tail"} if option == "length" else {}))
    assert model.predict(records).equals(before)


def test_inactive_target_keeps_its_decoder_through_a_fit(model, records):
    before = model.predict(records)
    model.update("churned", active=False)
    fit_model(model, drop_keys(records, "churned"), learning_rate=1e-9, max_epochs=1)
    model.update("churned", active=True)
    assert is_close(model.predict(records), before)


def test_rename_keeps_weights_vocabulary_and_joins(model, records):
    before, labels = model.predict(records, flat=True), rf.Category.vocabulary(model, "orders/shop")
    model.update("orders/shop", name="store", query="shop")
    model.update("orders", name="purchases")
    renamed = [drop_keys(row, "orders") | {"purchases": row["orders"]} for row in records]
    assert model.predict(renamed, flat=True).equals(before)
    assert rf.Category.vocabulary(model, "purchases/store") == labels


@pytest.mark.parametrize("at", ["/", "orders", "orders/lines"])
@pytest.mark.parametrize(
    "child",
    [
        rf.Number,
        rf.Category(key="shop"),
        rf.Time,
        rf.Branch(shop=rf.Category),
        rf.Branch(reduction=None, causal=True, x=rf.Number),
    ],
)
def test_extend_changes_no_prediction(model, records, at, child):
    before = model.predict(records)
    model.extend(at, new=child)
    assert is_close(model.predict(records), before, 1e-5)


def test_added_input_is_read_after_the_next_fit(model, records):
    model.extend(hint=rf.Number)
    fit_model(model, [row | {"hint": float(row["churned"])} for row in records], learning_rate=0.01)
    assert not model.predict(records[0] | {"hint": 0}).equals(model.predict(records[0] | {"hint": 1}))


def test_untrained_target_is_null(model, records):
    model.extend(plan=rf.Category(mask=True), refunded=rf.Boolean(mask=True))
    with pytest.warns(UserWarning, match="/plan, /refunded has not been trained"):
        table, (row,) = model.predict(records, flat="/"), model.predict(records[0])["predictions"].to_pylist()
    assert [table[name].null_count for name in ("plan", "refunded", "refunded_probability")] == [12] * 3
    assert table["churned"].null_count == 0
    assert (row["refunded"]["content"], row["refunded"]["inferred"]) == (None, False)


def test_target_with_a_reset_head_is_null():
    data = [{"x": row, "y": float(row)} for row in range(8)]
    model = fit_model(make_model(x=rf.Number, y=rf.Number(mask=True)), data, max_epochs=1)
    model.update("y", quantiles=(0.1, 0.9))
    with pytest.warns(UserWarning, match="/y has not been trained"):
        assert model.predict(data, flat=True)["y"].null_count == 8


@pytest.mark.parametrize("make_copy", [copy.copy, copy.deepcopy])
def test_copy_made_inside_an_override_is_not_locked(model, records, tmp_path, make_copy):
    with model.override("age", active=False):
        clone, expected = make_copy(model), model.predict(records)
        clone.update("income", description="Edited in the copy.")
        assert rf.Model.load(clone.save(tmp_path / "m.rf")).predict(records).equals(expected)
    assert model.schema.requests["/age"].active and not model.schema.requests["/income"].description


def test_delete_discards_a_subtree(model, records):
    model.delete("orders/lines")
    assert "/orders/lines/sku" not in model.schema.requests
    assert len(model.predict(drop_keys(records, "lines"))) == 12
    model.extend("orders", lines=rf.Branch(sku=rf.Category))
    assert rf.Category.vocabulary(model, "orders/lines/sku") == ()


def test_reset_discards_only_the_selected_nodes(model, records):
    scale = rf.Number.normalization(model, "age")
    model.reset("orders/amount")
    fit_model(model, records, max_epochs=1)
    assert rf.Number.normalization(model, "age") == scale
    assert rf.Number.normalization(model, "orders/amount")["count"] == sum(len(r["orders"][-3:]) for r in records)
    model.reset("/", descendants=True)
    assert fit_model(model, records).predict(records).equals(fit_model(make_customer_model(), records).predict(records))


def test_override_ends_with_its_block(model, records, tmp_path):
    before = model.predict(records)
    with pytest.raises(KeyError), model.override("orders/amount", active=False):
        assert not is_close(model.predict(drop_keys(records, "amount")), before)
        for call in (lambda: model.save(tmp_path / "m.rf"), lambda: model.delete("age")):
            with pytest.raises(RuntimeError, match="an override is open"):
                call()
        raise KeyError
    assert model.predict(records).equals(before)


def test_override_keeps_the_weights_of_a_fit(model, records):
    schema = model.schema
    with model.override("churned", weight=5.0):
        trained_predictions = fit_model(model, records, max_epochs=1).predict(records)
    assert model.schema == schema and model.predict(records).equals(trained_predictions)


def test_non_strict_update_skips_nodes_without_the_option(model):
    model.update(rf.where("parent") == "/", strict=False, p_unavailable=0.3)
    assert [node.address for node in model.select(rf.where("p_unavailable") == 0.3)] == ["/shop"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model: model.update("incom", active=False), "Did you mean '/income'"),
        (lambda model: model.delete(rf.where("name") == "incom"), "No node matches. Did you mean 'income'"),
        (lambda model: model.update("age"), "at least one option"),
        (lambda model: model.update("age", activ=False), "Did you mean 'active'"),
        (lambda model: model.update(rf.where("parent") == "/", length=2), "strict=False"),
        (lambda model: model.update("age", type="category"), "cannot be changed"),
        (lambda model: model.update("age", name="income"), "twice"),
        (lambda model: model.update("age", query="churned"), "same source"),
        (lambda model: model.update(NUMBER, n_heads=6), "n_heads=6"),
        (lambda model: model.extend(age=rf.Number), "twice"),
        (lambda model: model.extend(rf.where("type") == "branch", x=rf.Number), "exactly one branch"),
        (lambda model: model.delete("/"), "root"),
        (lambda model: model.delete(rf.where("parent") == "/orders/lines"), "no field"),
        (lambda model: model.reset(), "needs a selection"),
        (lambda model: model.fit([{"age": "old"}], verbose=False), "age"),
    ],
)
def test_failed_edit_changes_nothing(fitted, model, records, edit, message):
    with pytest.raises(ValueError, match=message):
        edit(model)
    assert model.schema == fitted.schema and model.predict(records).equals(fitted.predict(records))


@pytest.mark.parametrize("freeze", [False, True])
def test_pretrain_save_load_extend_and_fine_tune(tmp_path, freeze):
    sampled_mask = rf.Mask(rate=0.3, reconstruct=True)
    model = make_model(orders=rf.Branch(amount=rf.Number(mask=sampled_mask), shop=rf.Category(mask=sampled_mask)))
    data = make_customers(200)
    model = rf.Model.load(fit_model(model, data, max_epochs=2, learning_rate=0.005).save(tmp_path / "m.rf"))
    labels, vectors = rf.Category.vocabulary(model, "orders/shop"), model.embed(data[1:], at="orders")
    model.update(rf.where("reconstruct"), mask=False)
    model.extend(churned=rf.Boolean(mask=True))
    data[0]["orders"][0]["shop"] = "new"
    fit_model(model, data, freeze=freeze, max_epochs=8, learning_rate=0.01)
    assert rf.Category.vocabulary(model, "orders/shop") == (*labels, "new")
    assert is_close(model.embed(data[1:], at="orders"), vectors) == freeze
    assert model.validate(make_customers(100, seed=3), verbose=False)[0][".churned/validate.auc.content"] > 0.85


def test_edit_during_a_fit_is_rejected(model, records):
    def make_optimizer(network):
        with pytest.raises(RuntimeError, match="a fit is running"):
            model.delete("age")
        return torch.optim.SGD(network.parameters(), lr=0.1)

    before = model.predict(records)
    assert not is_close(fit_model(model, records, optimizer=make_optimizer, max_epochs=1).predict(records), before)
