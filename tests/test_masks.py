import math

import polars as pl
import pyarrow as pa
import pytest
from conftest import drop_keys, fit_model, is_close, make_model

import relflow as rf

SELECTED = rf.Mask(query="routing.hide", reconstruct=True)


def make_accounts(count=12):
    def make_payment(row, position):
        amount = float(row + 3 * position)
        return {"amount": amount, "merchant": "ab"[row % 2], "disputed": amount > 8, "routing": {"hide": position == 1}}

    return [{"trxns": [make_payment(row, position) for position in range(3)]} for row in range(count)]


def make_payment_model(amount=False, branch=False, root=False):
    fields = {"amount": rf.Number(mask=amount), "merchant": rf.Category, "disputed": rf.Boolean(mask=True)}
    return make_model(trxns=rf.Branch(mask=branch, **fields), mask=root)


def replace_item_values(data, **values):
    return [{"trxns": [item | values for item in row["trxns"]]} for row in data]


@pytest.fixture(scope="module")
def selector_model():
    return fit_model(make_payment_model(SELECTED), make_accounts())


def test_mask_shorthands_are_normalized():
    assert rf.Number(mask=True).mask == (rf.Mask(skip=True, dropout=False, reconstruct=True),)
    assert rf.Number(mask=[0.2, rf.Mask(rate=0.2), 0.0, False]).mask == (rf.Mask(rate=0.2, dropout=True),)
    assert rf.Number(mask=1.0).mask == (rf.Mask(),)


@pytest.mark.parametrize("mask", [None, 1, 1.5, -0.1, "all", {"dropout": True, "reconstruct": True}])
def test_invalid_policies_are_rejected(mask):
    with pytest.raises(rf.SchemaError, match="mask"):
        rf.Number(mask=mask)


@pytest.mark.parametrize(
    ("mask", "seen_in_training", "seen_in_validation", "seen_in_prediction", "target"),
    [
        (False, True, True, True, False),
        (True, False, False, False, True),
        (1.0, False, True, True, False),
        (rf.Mask(skip=True), False, True, True, False),
        (rf.Mask(skip=True, dropout=False), False, False, False, False),
        (rf.Mask(reconstruct=True), False, False, False, True),
        (rf.Mask(rate=0.999999, reconstruct=True), False, False, True, True),
    ],
)
def test_policy_applies_in_the_documented_stages(
    mask, seen_in_training, seen_in_validation, seen_in_prediction, target
):
    data = make_accounts()
    # The same amounts in other records, so that both fits learn the same scale.
    permuted = [
        {"trxns": [a | {"amount": b["amount"]} for a, b in zip(row["trxns"], other["trxns"], strict=True)]}
        for row, other in zip(data, data[::-1], strict=True)
    ]
    model = fit_model(make_payment_model(mask), data)
    if not target:
        assert is_close(model.history, fit_model(make_payment_model(mask), permuted).history) != seen_in_training
    first, second = (model.validate(rows, verbose=False)[0] for rows in (data, permuted))
    key = ".trxns.disputed/validate.loss.content"
    assert (first[key] != second[key]) == seen_in_validation
    assert (".trxns.amount/validate.mae.content" in first) == target
    assert is_close(model.predict(data), model.predict(permuted)) != seen_in_prediction
    assert ("amount" in model.predict(data, flat=True).column_names) == (target and not seen_in_prediction)


def test_only_selected_positions_are_inferred(selector_model):
    items = selector_model.predict(make_accounts(1))["predictions"][0]["trxns"].as_py()
    assert [item["amount"]["inferred"] for item in items] == [False, True, False]
    assert [item["amount"]["content"] is None for item in items] == [True, False, True]
    assert all(item["disputed"]["inferred"] for item in items)


@pytest.mark.parametrize("placeholder", [None, 1e9, "unknown"])
def test_placeholder_is_neither_read_nor_validated(selector_model, placeholder):
    data = make_accounts(2)
    data[1]["trxns"][1] |= {"amount": placeholder, "disputed": placeholder}
    assert selector_model.predict(data).equals(selector_model.predict(make_accounts(2)))


@pytest.mark.parametrize("container", [list, pa.Table.from_pylist])
def test_only_unconditional_targets_may_be_omitted(selector_model, container):
    assert selector_model.predict(container(drop_keys(make_accounts(), "disputed"))).equals(
        selector_model.predict(make_accounts())
    )
    for name in ("amount", "routing"):
        with pytest.raises(rf.DataError, match=name):
            selector_model.predict(container(drop_keys(make_accounts(), name)))


def test_target_with_a_query_requires_its_column():
    model = make_model(x=rf.Number, y=rf.Boolean(query="was", mask=True, nullable=False))
    fit_model(model, [{"x": row, "was": row > 3} for row in range(8)], max_epochs=1)
    assert model.predict({"x": 1, "was": None}).equals(model.predict({"x": 1, "was": True}))
    with pytest.raises(rf.DataError, match="was"):
        model.predict({"x": 1})


@pytest.mark.parametrize("selector", [None, 1, [True], "yes"])
def test_selector_must_be_boolean(selector_model, selector):
    data = make_accounts(3)
    data[2]["trxns"][1]["routing"]["hide"] = selector
    with pytest.raises(rf.DataError, match=r"Row 2, trxns\[1\].routing.hide .* true or false"):
        selector_model.predict(data)


def test_skipped_item_equals_an_absent_item():
    model = make_model(
        trxns=rf.Branch(mask=rf.Mask(query="routing.hide", skip=True, dropout=False), amount=rf.Number),
        y=rf.Number(mask=True),
    )
    data = [row | {"y": float(index)} for index, row in enumerate(make_accounts())]
    shorter = [{"trxns": row["trxns"][::2]} for row in data]
    assert is_close(fit_model(model, data).predict(data), model.predict(shorter))
    model.update("trxns", mask=rf.Mask(query="routing.hide", dropout=False))
    assert not is_close(model.predict(data), model.predict(shorter))


@pytest.mark.parametrize("owner", ["branch", "root"])
def test_reconstructing_policy_applies_to_all_descendants(owner):
    model = fit_model(
        make_payment_model(**{owner: rf.Mask(query="hide", reconstruct=True)}),
        data_with_selector := add_root_selector(make_accounts()),
    )
    assert model.schema.decodes == ["/trxns/amount", "/trxns/merchant", "/trxns/disputed"]
    table = model.predict(data_with_selector[:2], flat=True).to_pydict()
    expected = [False, True, False] * 2 if owner == "branch" else [False] * 3 + [True] * 3
    assert [amount is not None for amount in table["amount"]] == expected
    assert [merchant is not None for merchant in table["merchant"]] == expected


def add_root_selector(data):
    return [
        {"hide": index % 2 == 1, "trxns": [item | item["routing"] for item in row["trxns"]]}
        for index, row in enumerate(data)
    ]


def test_skip_takes_precedence_and_keeps_the_objective():
    model, data = fit_model(make_payment_model((rf.Mask(rate=0.3), SELECTED)), make_accounts()), make_accounts()
    masked = model.predict(data)
    model.update("trxns/amount", mask=rf.Mask(query="routing.hide", skip=True, reconstruct=True))
    skipped = model.predict(data)
    model.update("trxns/amount", mask=(SELECTED, rf.Mask(query="routing.hide", skip=True, dropout=False)))
    assert model.predict(data).equals(skipped) and not is_close(skipped, masked)


def test_sampling_follows_the_rate_and_the_stage():
    model = make_model(x=rf.Number, c=rf.Category(mask=rf.Mask(rate=0.25, reconstruct=True)))
    data = [{"x": row, "c": row % 3} for row in range(2000)]
    fit_model(model, data[:12], max_epochs=1)
    first, again = (model.validate(data, verbose=False)[0] for _ in range(2))
    assert first == again and abs(first[".c/validate.targets.known"] - 500) < 4 * math.sqrt(375)
    assert model.test(data, verbose=False)[0]["loss/test"] != first["loss/validate"]
    with pytest.raises(rf.SchemaError, match="nothing to predict"):
        model.predict(data)


def test_sample_does_not_depend_on_the_masks_of_other_fields():
    sampled = rf.Mask(rate=0.25, reconstruct=True)
    data = [{"a": row % 5, "b": row % 3, "c": row % 3} for row in range(2000)]
    model = make_model(a=rf.Number, b=rf.Category(mask=sampled), c=rf.Category(mask=sampled))
    fit_model(model, data[:12], max_epochs=1)

    def count_selected():
        (metrics,) = model.validate(data, verbose=False)
        return [metrics[f".{name}/validate.targets.known"] for name in "bc"]

    expected = count_selected()
    model.update("a", mask=rf.Mask(rate=0.5, dropout=False))
    assert count_selected() == expected and expected[0] != expected[1]


def test_preprocessor_can_derive_a_selector():
    @rf.preprocess
    def select_unverified(frame):
        unverified = pl.element().struct.field("verified").fill_null(False).not_()
        return frame.with_columns(trxns=pl.col("trxns").list.eval(pl.element().struct.with_fields(ask=unverified)))

    data = replace_item_values(make_accounts(6), verified=True) + replace_item_values(make_accounts(6), verified=None)
    model = make_payment_model(rf.Mask(query="ask", reconstruct=True))
    fit_model(model, rf.ArrowDataModule(train=data, preprocessor=select_unverified), max_epochs=1)
    amounts = model.predict(data, preprocess=select_unverified, flat=True)["amount"]
    assert amounts.is_valid().to_pylist() == [False] * 18 + [True] * 18
