import io
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import fit_model, is_close, make_customers, make_model

import relflow as rf

STATES = ["valued", "null", "padded", "masked", "other"]


def test_nested_output_has_the_documented_type(fitted, records):
    def make_required_fields(**members):
        return [pa.field(name, dtype, nullable=False) for name, dtype in members.items()]

    def make_result_type(**extra_members):
        state = pa.struct(make_required_fields(**dict.fromkeys(STATES, pa.float32())))
        content = pa.field("content", pa.struct(make_required_fields(probability=pa.float32())))
        return pa.struct(
            [*make_required_fields(state=state), content, *make_required_fields(inferred=pa.bool_(), **extra_members)]
        )

    orders = pa.list_(
        pa.field("element", pa.struct(make_required_fields(returned=make_result_type(position=pa.int32()))))
    )
    table = fitted.predict(records, retain="id")
    assert table.schema == pa.schema(
        {
            "inputs": pa.struct({"id": pa.int64()}),
            "predictions": pa.struct([pa.field("orders", orders), *make_required_fields(churned=make_result_type())]),
        }
    )
    assert table.schema.metadata == {b"relflow.model_version": rf.__version__.encode()}
    state = table["predictions"][0]["churned"]["state"].as_py()
    assert sum(state.values()) == pytest.approx(1) and state["valued"] > 0.99


def test_lists_keep_their_shape_and_items_their_source_position(fitted, records):
    order = records[0]["orders"][0]
    sources = [None, [], [None], [order, None], [order, order, order, None, order]]
    table = fitted.predict([records[0] | {"orders": orders} for orders in sources])
    results = [row["orders"] for row in table["predictions"].to_pylist()]
    positions = [items and [item and item["returned"]["position"] for item in items] for items in results]
    assert positions == [None, [], [None], [0, None], [2, None, 4]]
    pq.write_table(table, buffer := io.BytesIO())
    assert pq.read_table(buffer).to_pylist() == table.to_pylist()


def test_records_with_only_targets_are_predicted():
    model = make_model(a=rf.Branch(y=rf.Number(mask=True)), z=rf.Number(mask=True))
    fit_model(model, [{"a": [{"y": 1.0}, {"y": 5.0}], "z": float(row)} for row in range(4)])
    assert model.predict({"a": [{}, {}]}, flat=True)["position"].to_pylist() == [0, 1]
    model.delete("a")
    assert len(model.predict([{}, {}, {}])) == len(model.predict(pa.table({"id": [1, 2, 3]}))) == 3


def test_retained_columns_are_unchanged_and_uncut(fitted, records):
    table = pa.Table.from_pylist(records).set_column(0, "id", pa.array(range(12), pa.uint8()))
    assert fitted.predict(table, retain="*")["inputs"].equals(table.to_struct_array())
    kept = fitted.predict(records, retain=("orders", "id"))["inputs"].to_pylist()
    assert kept == [{"orders": row["orders"], "id": row["id"]} for row in records]
    with pytest.raises(rf.DataError, match=r"no column 'idd'\. Did you mean 'id'"):
        fitted.predict(records, retain="idd")
    with pytest.raises(rf.SchemaError, match="twice"):
        fitted.predict(records, retain=["id", "id"])


@pytest.mark.parametrize(
    "column",
    [pa.array([bytes(16)] * 12, pa.uuid()), pa.array([1] * 12, pa.bool8()), pa.array(["a"] * 12, pa.string_view())],
    ids=lambda column: str(column.type),
)
def test_retained_extension_and_view_columns_are_unchanged(fitted, records, column):
    table = pa.Table.from_pylist(records).append_column("key", column)
    assert fitted.predict(table, retain="key", flat="/")["key"].combine_chunks() == column
    assert fitted.predict(table, retain="key", flat=True)["key"].null_count == 0


def test_flat_output_agrees_with_nested(fitted, records):
    expected = [
        {
            "id": row["inputs"]["id"],
            "churned_input": row["inputs"]["churned"],
            "position": order["returned"]["position"],
            "returned": order["returned"]["content"]["probability"] >= 0.5,
            "returned_probability": order["returned"]["content"]["probability"],
            "churned": row["predictions"]["churned"]["content"]["probability"] >= 0.5,
            "churned_probability": row["predictions"]["churned"]["content"]["probability"],
        }
        for row in fitted.predict(records, retain=["id", "churned"]).to_pylist()
        for order in row["predictions"]["orders"]
    ]
    assert fitted.predict(records, retain=["id", "churned"], flat=True).to_pylist() == expected


def test_threshold_sets_the_flat_boolean(fitted, records):
    probabilities = fitted.predict(records, flat="/")["churned_probability"].to_pylist()
    third = sorted(probabilities)[2]
    table = fitted.predict(records, flat="/", threshold=third)
    assert table.to_pydict() == {"churned": [p >= third for p in probabilities], "churned_probability": probabilities}
    with pytest.raises(rf.SchemaError, match="threshold"):
        fitted.predict(records, flat=True, threshold=50)


def test_flat_output_has_source_labels_and_quantiles_and_requires_one_path():
    data = [{"a": [{"y": ["no", "yes"][row % 2]}], "b": [{"y": float(row)}]} for row in range(8)]
    a, b = rf.Boolean(mask=True, labels=("no", "yes")), rf.Number(mask=True, quantiles=(0.1, 0.9))
    model = fit_model(make_model(a=rf.Branch(y=a), b=rf.Branch(y=b)), data, max_epochs=1)
    assert model.predict(data, flat="a", threshold=0)["y"].to_pylist() == ["yes"] * 8
    assert model.predict(data, flat="b").column_names == ["position", "y", "y_q10", "y_q90"]
    with pytest.raises(rf.SchemaError, match="Choose the rows"):
        model.predict(data, flat=True)


def test_representations_are_numbered_by_node_parent_and_output():
    inner = rf.Branch(reduction=None, embed=True, u=rf.Number, y=rf.Boolean(mask=True))
    outer = rf.Branch(embed=True, a=rf.Number(embed=True), l=inner)
    model = make_model(embed=True, reduction=rf.Attention(n_outputs=2), x=rf.Number(embed=True), o=outer)
    fit_model(model, [{"x": row, "o": [{"a": row, "l": [{"u": row, "y": row > 3}]}]} for row in range(8)])
    lists = [None, [], [None], [None, {"a": 1, "l": [None, {"u": 1}]}]]
    table = model.predict([{"x": 1, "o": o} for o in lists])
    actual = [
        [(v["path"], v["parents"], v["output_index"], round(float(np.linalg.norm(v["embedding"])), 4)) for v in row]
        for row in table["representations"].to_pylist()
    ]
    top = [([], [], 0, 1), ([], [], 1, 1), (["x"], [], 0, 1)]
    assert actual[:3] == [[*top, (["o"], [], 0, 0)]] * 3
    assert actual[3] == [
        *top,
        (["o"], [], 0, 1),
        (["o", "a"], [1], 0, 1),
        (["o", "l"], [1], 2, 1),
        (["o", "l"], [1], 3, 0),
    ]
    assert is_close(model.predict([{"x": 1, "o": o} for o in lists], batch_size=1), table)


def test_embed_returns_unit_vectors_for_records_and_items(fitted, records):
    data = make_customers(60, seed=2)
    table = fitted.embed(data, retain="churned")
    vectors, churned = np.array(table["embedding"].to_pylist()), np.array(table["churned"])
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
    assert (churned[(vectors @ vectors.T - 2 * np.eye(60)).argmax(1)] == churned).mean() > 0.7
    lines = fitted.embed(records, at="orders/lines", retain="id").drop_columns("embedding").to_pylist()
    assert lines == [
        {"id": row["id"], "orders_position": position, "position": line}
        for row in records
        for position, order in list(enumerate(row["orders"]))[-3:]
        for line in range(len(order["lines"]))
    ]
    with pytest.raises(rf.SchemaError, match="Name its branch"):
        fitted.embed(records, at="orders/amount")


def test_long_input_is_returned_in_ordered_bounded_parts(fitted, records):
    table = pa.Table.from_pylist(records).take(np.arange(20_004) % 12)
    parts = list(fitted.predict_batches(table, retain="id", flat="/"))
    assert len(parts) > 1
    assert is_close(pa.concat_tables(parts)[-12:], fitted.predict(records, retain="id", flat="/"))


def test_data_module_samples_only_in_training(fitted, records):
    module = rf.ArrowDataModule(predict=records, sample=0.3, shuffle=True, drop_last=True, retain=["id"])
    assert fitted.predict(module, batch_size=5).equals(fitted.predict(records, retain="id", batch_size=5))


def test_unfitted_model_raises(fitted, records):
    for call in ("predict", "embed", "validate"):
        with pytest.raises(RuntimeError, match="not been fitted"):
            getattr(rf.Model(fitted.schema), call)(records)


@rf.preprocess
def add_years(frame, *, years, strata):
    return frame.with_columns(pl.col("age") + years, stage=pl.lit(str(strata)))


def test_preprocessors_run_in_order_with_their_arguments(fitted, records):
    split_first_two_rows = rf.preprocess(lambda frame: (frame[row] for row in range(2)))
    table = fitted.predict(records, preprocess=[add_years.partial(years=30), split_first_two_rows], retain="stage")
    expected = [row | {"age": row["age"] + 30, "stage": "predict"} for row in records[:2]]
    assert is_close(table, fitted.predict(expected, retain="stage"))
    assert fitted.predict(records, preprocess=rf.preprocess(lambda frame: None)).equals(fitted.predict([]))


def test_preprocessor_annotations_are_not_evaluated(fitted, records):
    if TYPE_CHECKING:
        from polars import DataFrame

    @rf.preprocess
    def keep_head(frame: DataFrame, *, count: int) -> DataFrame:
        return frame.head(count)

    assert len(fitted.predict(records, preprocess=keep_head.partial(count=2))) == 2


def test_saved_model_requires_its_preprocessors(model, records, tmp_path):
    fit_model(model, records, preprocess=add_years.partial(years=1), max_epochs=1)
    loaded = rf.Model.load(model.save(tmp_path / "m.rf"))
    for call in (loaded.predict, loaded.embed, loaded.validate, loaded.fit):
        with pytest.raises(rf.SchemaError, match="preprocessed by add_years"):
            call(records)
    processed = [row | {"age": row["age"] + 1} for row in records]
    assert loaded.predict(processed, preprocess=()).equals(
        loaded.predict(records, preprocess=add_years.partial(years=1))
    )


def test_preprocessors_must_match_the_saved_names_and_arguments(model, records, tmp_path):
    saved, keep_all = add_years.partial(years=1), rf.preprocess(lambda frame: frame)
    loaded = rf.Model.load(fit_model(model, records, preprocess=saved, max_epochs=1).save(tmp_path / "m.rf"))
    for wrong in (add_years.partial(years=2), keep_all, [saved, saved]):
        with pytest.raises(rf.SchemaError, match=r"partial\(years=1\), not by"):
            loaded.predict(records, preprocess=wrong)
    assert loaded.predict(records, preprocess=[keep_all, saved]).equals(loaded.predict(records, preprocess=saved))
    module = rf.ArrowDataModule(train=records, predict=records, preprocessor={"train": saved, "predict": keep_all})
    assert loaded.predict(module).equals(loaded.predict(records, preprocess=()))


def test_datamodule_keyword_equals_the_first_argument(model, records):
    module = rf.ArrowDataModule(train=records, validate=records, test=records, predict=records)
    assert model.trainer is None or model.trainer.global_step > 2
    assert model.fit(datamodule=module, max_steps=2, verbose=False).trainer.global_step == 2
    assert model.predict(datamodule=module, devices=1, accelerator="cpu").equals(model.predict(records))
    for call in (model.validate, model.test):
        assert is_close(call(datamodule=module, verbose=False), call(records, verbose=False))


def test_flat_output_keeps_predictions_of_parents_without_items(model, records):
    model.update("orders/lines/quantity", mask=True)
    fit_model(model, records, max_epochs=1)
    order, line = records[0]["orders"][0], {"sku": 1}
    order_lists = [[], [order | {"lines": []}, order | {"lines": [line, line]}], None]
    data = [records[0] | {"id": index, "orders": orders} for index, orders in enumerate(order_lists)]
    table = model.predict(data, flat=True, retain="id")
    assert table.select(["id", "orders_position", "position"]).to_pydict() == {
        "id": [0, 1, 1, 1, 2],
        "orders_position": [None, 0, 1, 1, None],
        "position": [None, None, 0, 1, None],
    }
    assert table["churned_probability"] == model.predict(data, flat="/")["churned_probability"].take(table["id"])
    assert table["returned"].is_valid() == table["orders_position"].is_valid()
    assert table["quantity"].is_valid() == table["position"].is_valid()


def test_flat_output_has_the_null_probability_of_a_target_that_had_nulls():
    data = [{"x": row % 2, "y": None if row % 2 else float(row), "z": float(row)} for row in range(16)]
    model = fit_model(make_model(x=rf.Number, y=rf.Number(mask=True), z=rf.Number(mask=True)), data, max_epochs=1)
    table = model.predict(data, flat=True)
    assert table.column_names == ["y", "y_null_probability", "z"]
    expected = [row["y"]["state"]["null"] for row in model.predict(data)["predictions"].to_pylist()]
    assert table["y_null_probability"].to_pylist() == expected


def test_postprocessor_reshapes_the_table(fitted, records):
    @rf.postprocess
    def keep_riskiest(frame, *, count=2):
        return frame.sort("churned_probability", descending=True).head(count)

    unprocessed = fitted.predict(records, flat="/", retain="id")
    top = fitted.predict(records, flat="/", retain="id", postprocess=keep_riskiest.partial(count=3))
    assert top.to_pylist() == unprocessed.sort_by([("churned_probability", "descending")])[:3].to_pylist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preprocess": lambda frame: frame}, "@rf.preprocess"),
        ({"preprocess": add_years}, "needs a value for 'years'"),
        ({"preprocess": rf.preprocess(lambda frame: frame.to_pandas())}, "must return a Polars frame"),
        ({"postprocess": add_years.partial(years=1)}, "@rf.postprocess"),
        ({"postprocess": rf.postprocess(lambda frame: None)}, "must return a Polars frame"),
        ({"batch_size": 0}, "batch_size"),
        ({"threshold": 0.9}, "flat=True"),
        ({"devices": 2}, "devices must be 1"),
        ({"accelerator": "abacus"}, "no abacus device"),
        ({"datamodule": rf.ArrowDataModule(predict=[])}, "either"),
        ({"flat": "order"}, "Did you mean '/orders'"),
    ],
)
def test_invalid_predict_options_are_rejected(fitted, records, options, message):
    with pytest.raises(ValueError, match=message):
        fitted.predict(records, **options)
