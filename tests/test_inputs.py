"""The same records in every container and Arrow layout, and errors for invalid values."""

import datetime as dt
import json
import math
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import drop_keys, fit_model, is_close, make_customers, make_model

import relflow as rf

TABLE = pa.Table.from_pylist(make_customers(12, seed=1))


def replace_column(name, convert):
    return TABLE.set_column(TABLE.column_names.index(name), name, convert(TABLE[name].combine_chunks()))


def to_numpy_scalars(row):
    return row | {"age": np.int32(row["age"]), "shop": np.str_(row["shop"]), "as_of": np.datetime64(row["as_of"])}


CONTAINERS = {
    "pandas": lambda: pd.DataFrame(TABLE.to_pylist()),
    "pandas from Arrow": TABLE.to_pandas,
    "pandas with Arrow types": lambda: TABLE.to_pandas(types_mapper=pd.ArrowDtype),
    "pandas with nullable types": lambda: TABLE.to_pandas().convert_dtypes().astype({"shop": "category"}),
    "pandas with an index": lambda: TABLE.to_pandas().set_index("age").set_index("id", drop=False, append=True),
    "pandas with a mixed column": lambda: TABLE.to_pandas().assign(note=[1, "a", [2]] * 4),
    "Polars": lambda: pl.DataFrame(TABLE).with_columns(pl.col("shop").cast(pl.Categorical)),
    "lazy Polars": lambda: pl.DataFrame(TABLE).lazy(),
    "record batch": lambda: TABLE.to_batches()[0],
    "iterator of batches": lambda: iter(TABLE.to_batches(12)),
    "iterator": lambda: iter(TABLE.to_pylist()),
    "NumPy scalars": lambda: [to_numpy_scalars(row) if row["id"] % 2 else row for row in TABLE.to_pylist()],
    "dicts with a mixed key": lambda: [row | {"note": [1, "a", {}][row["id"] % 3]} for row in TABLE.to_pylist()],
    "NaN": lambda: [row | {"income": row["income"] or math.nan} for row in TABLE.to_pylist()],
    "missing keys": lambda: [row if row["income"] else drop_keys(row, "income") for row in TABLE.to_pylist()],
    "no targets": lambda: pa.Table.from_pylist(drop_keys(TABLE.to_pylist(), "churned", "returned")),
    "no targets in dicts": lambda: drop_keys(TABLE.to_pylist(), "churned", "returned"),
    "sliced": lambda: pa.concat_tables([TABLE] * 3).combine_chunks().slice(12, 12),
    "chunked": lambda: pa.concat_tables([TABLE[:5], TABLE[5:5], TABLE[5:]]),
    "dictionary": lambda: replace_column("shop", lambda column: column.dictionary_encode()),
    "string view": lambda: replace_column("shop", lambda column: column.cast(pa.string_view())),
    "decimal": lambda: replace_column("income", lambda c: pa.array([x and Decimal(str(x)) for x in c.to_pylist()])),
    "large list": lambda: replace_column("orders", lambda column: column.cast(pa.large_list(column.type.value_type))),
    "list view": lambda: replace_column("orders", lambda c: pa.array(c.to_pylist(), pa.list_view(c.type.value_type))),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_same_predictions(fitted, container):
    assert fitted.predict(CONTAINERS[container]()).equals(fitted.predict(TABLE))


def test_paths_give_the_same_result_in_every_call(fitted, tmp_path):
    pq.write_table(TABLE, tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps(row, default=str) for row in TABLE.to_pylist()))
    for data in (tmp_path / "a.parquet", str(tmp_path / "a.jsonl"), TABLE.to_pandas()):
        assert fitted.predict(data).equals(fitted.predict(TABLE))
        assert fitted.embed(data).equals(fitted.embed(TABLE))
        assert fitted.validate(data, verbose=False) == fitted.validate(TABLE, verbose=False)


@pytest.mark.parametrize("preprocess", [None, rf.preprocess(lambda frame: frame)])
def test_late_floats_and_late_keys_are_kept(preprocess):
    data = [{"x": row % 2, "a": [{"u": 1}], "y": row % 2 == 0} for row in range(15)]
    data.append({"x": 1.7, "a": [{"u": 2.5, "late": 5}], "y": True})
    model = make_model(x=rf.Number, a=rf.Branch(u=rf.Number, late=rf.Number), y=rf.Boolean(mask=True))
    fit_model(model, data, max_epochs=1, preprocess=preprocess)
    means = [rf.Number.normalization(model, name)["mean"] for name in ("x", "a/u", "a/late")]
    assert means == pytest.approx([8.7 / 16, 17.5 / 16, 5])


@pytest.mark.parametrize("extreme", [1e39, 1e200, math.inf, 10**400], ids=["1e39", "1e200", "inf", "huge integer"])
def test_one_extreme_number_does_not_prevent_learning(extreme):
    data = [{"x": row / 10, "y": row >= 50, "z": row / 10} for row in range(100)]
    data[70] |= {"x": extreme, "z": extreme}
    model = fit_model(make_model(x=rf.Number, y=rf.Boolean(mask=True), z=rf.Number(mask=True)), data, max_epochs=10)
    table = model.predict([*data, {"x": -extreme}], flat=True)
    assert np.isfinite(table["z"]).all() and np.isfinite(table["y_probability"]).all()
    assert np.mean(np.array(table["y"])[:100] == (np.arange(100) >= 50)) > 0.85
    assert table["z"][90].as_py() - table["z"][10].as_py() > 4


@pytest.mark.parametrize("classes", [(1007, 42), ("007", "7"), (1.5, 2.5), (b"\xff", b"a"), (True, False)])
def test_labels_match_and_are_returned_in_their_own_type(classes):
    data = [{"x": row % 2, "y": classes[row % 2]} for row in range(16)]
    model = fit_model(make_model(x=rf.Category, y=rf.Category(mask=True)), data, max_epochs=20, learning_rate=0.03)
    predictions = model.predict([{"x": 0.0}, {"x": 1.0}], flat=True)["y"].to_pylist()
    assert [(prediction, type(prediction)) for prediction in predictions] == [(label, type(label)) for label in classes]
    with pytest.raises(rf.DataError, match="Row 1, x is '1'"):
        model.predict([{"x": 1}, {"x": "1"}])


@pytest.mark.parametrize(
    ("update", "message"),
    [
        ({"age": "n/a"}, "Row 731, age is 'n/a'"),
        ({"age": True}, "Row 731, age is True"),
        ({"age": [1]}, r"Row 731, age is \[1\]"),
        ({"orders": "oops"}, "Row 731, orders is 'oops': it must be a list"),
        ({"orders": [3]}, r"Row 731, orders\[0\] is 3"),
        ({"as_of": "now"}, "Row 731, as_of is 'now'"),
        ({"as_of": "2024-02-30"}, "Row 731, as_of is '2024-02-30'"),
        ({"as_of": "01/02/2024"}, "Row 731, as_of is '01/02/2024'"),
    ],
)
def test_invalid_value_error_names_its_row(fitted, records, update, message):
    data = [records[0]] * 731 + [records[0] | update, records[1]]
    for container in (list, pd.DataFrame):
        with pytest.raises(rf.DataError, match=message) as captured:
            fitted.predict(container(data))
        assert captured.value.row == 731


def test_invalid_nested_value_error_names_its_source_path(fitted, records):
    order = records[0]["orders"][0]
    invalid = order | {"lines": [None, {"sku": 1, "quantity": "two"}]}
    with pytest.raises(rf.DataError, match=r"Row 1, orders\[4\].lines\[1\].quantity is 'two'"):
        fitted.predict([records[0], records[0] | {"orders": [order] * 4 + [invalid]}])


@pytest.mark.parametrize("data", [5, [5], [None], "nowhere.parquet"])
def test_invalid_source_is_refused(fitted, data):
    with pytest.raises(rf.DataError):
        fitted.predict(data)


def test_an_empty_time_is_null(fitted, records):
    order = next(record["orders"][0] for record in records if record["orders"])
    empty, null = (fitted.predict(records[0] | {"orders": [order | {"placed": time}]}) for time in ("", None))
    assert empty.equals(null)


def test_one_instant_gives_one_prediction():
    noon = dt.datetime(2024, 3, 1, 12, tzinfo=ZoneInfo("Asia/Tokyo"))
    data = [{"t": noon + dt.timedelta(hours=5 * row), "y": row % 2 == 0} for row in range(16)]
    model = fit_model(make_model(t=rf.Time, y=rf.Boolean(mask=True)), data)
    spellings = [noon, noon.astimezone(dt.UTC), "2024-03-01T03:00:00Z", "2024-02-29T22:00:00-05:00"]
    *rows, later = model.predict([{"t": t} for t in [*spellings, "2024-03-01T12:00:00Z"]]).to_pylist()
    assert all(is_close(row, rows[0]) for row in rows) and not is_close(later, rows[0])


@pytest.mark.parametrize(
    ("labels", "message"),
    [([None] * 4, "no value"), ([True, None] * 2, "both classes"), ([0, 1] * 2, "labels="), ([], "no records")],
)
def test_degenerate_labels_are_refused(labels, message):
    with pytest.raises(rf.DataError, match=message):
        fit_model(make_model(x=rf.Number, y=rf.Boolean(mask=True)), [{"x": 1, "y": label} for label in labels])


def rename_key(value, name, misspelling):
    if isinstance(value, dict):
        return {
            misspelling if key == name else key: rename_key(member, name, misspelling) for key, member in value.items()
        }
    return [rename_key(member, name, misspelling) for member in value] if isinstance(value, list) else value


@pytest.mark.parametrize(("name", "misspelling"), [("income", "incom"), ("orders", "Orders"), ("amount", "amuont")])
def test_a_misspelling_is_an_error_that_suggests_the_name(fitted, records, name, misspelling):
    invalid = rename_key(records[0], name, misspelling)
    for data in (invalid, [*records, invalid], pa.Table.from_pylist([invalid])):
        with pytest.raises(rf.DataError, match=f"{name}.*{misspelling}"):
            fitted.predict(data)
    with pytest.raises(rf.DataError, match=f"{name}.*{misspelling}"):
        fit_model(rf.Model(fitted.schema), rename_key(records, name, misspelling))


@pytest.mark.parametrize("name", ["age", "orders", "amount"])
def test_a_key_that_training_always_had_is_required(fitted, records, name):
    for data in (drop_keys(records[0], name), [records[1], drop_keys(records[0], name)]):
        with pytest.raises(rf.DataError, match=f"has no .*{name}"):
            fitted.predict(data)


@pytest.mark.parametrize("name", ["income", "lines", "quantity"])
def test_a_key_that_no_training_record_has_is_an_error(fitted, model, records, name):
    with pytest.raises(rf.DataError, match=f"{name}, nor has any other"):
        fit_model(rf.Model(fitted.schema), drop_keys(records, name))
    assert fit_model(model, drop_keys(records, name), max_epochs=1).history


def test_validation_needs_its_labels(fitted, records):
    with pytest.raises(rf.DataError, match="no churned, nor has any other"):
        fitted.validate(drop_keys(records, "churned"))


def test_a_sparse_key_may_resemble_an_undeclared_one_in_training():
    data = [{"lag_11": 1, "y": row > 1} | ({"lag_10": row} if row else {}) for row in range(4)]
    model = fit_model(make_model(lag_10=rf.Number, y=rf.Boolean(mask=True)), data, max_epochs=1)
    assert rf.Number.normalization(model, "lag_10")["count"] == 3


def test_a_column_of_nulls_is_null_whatever_its_type(fitted, records):
    frame = pd.DataFrame([records[0] | {"orders": math.nan, "shop": math.nan}])
    assert fitted.predict(frame).equals(fitted.predict(records[0] | {"orders": None, "shop": None}))


def test_slice_of_a_null_list_does_not_depend_on_other_records():
    data = [{"tags": ["a", "b"] if row % 2 else None, "y": row % 2 == 0} for row in range(8)]
    model = fit_model(make_model(tags=rf.Set(query="tags[1:]"), y=rf.Boolean(mask=True)), data)
    assert is_close(model.predict(pa.Table.from_pylist(data[:1])), model.predict(data)[:1])


def test_every_key_of_a_query_is_required():
    model = make_model(x=rf.Number(query="s.x"), y=rf.Boolean(mask=True))
    fit_model(model, [{"s": {"x": row}, "y": row > 1} for row in range(4)], max_epochs=1)
    assert len(model.predict([{"s": None}, {"s": {"x": None}}])) == 2
    for record in ({}, {"s": {}}):
        with pytest.raises(rf.DataError, match="has no s"):
            model.predict(record)


def test_a_table_needs_even_the_columns_that_had_nulls(fitted):
    with pytest.raises(rf.DataError, match="no column 'income'"):
        fitted.predict(TABLE.drop_columns("income"))


def test_nullable_false_refuses_a_null(model, records):
    model.update("income", nullable=False)
    with pytest.raises(rf.DataError, match="Row 1, income is None"):
        model.predict(records)


def test_mostly_unseen_labels_give_one_warning(fitted, records):
    with pytest.warns(UserWarning, match="75% of /shop") as captured:
        table = fitted.predict([row | {"shop": "new"} if row["id"] % 4 else row for row in records])
    assert (len(captured), len(table)) == (1, 12)


@pytest.mark.parametrize("empty", [[], TABLE[:0], TABLE[:0].to_pandas(), pl.DataFrame(TABLE[:0]), pd.DataFrame()])
def test_no_rows_give_an_empty_table_with_the_full_schema(fitted, empty):
    for options in ({}, {"flat": True}):
        assert fitted.predict(empty, **options).equals(fitted.predict(TABLE, **options)[:0])
    assert fitted.embed(empty, at="orders").equals(fitted.embed(TABLE, at="orders")[:0])
