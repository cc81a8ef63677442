"""Invalid or unusual input that must not give a wrong result without an error."""

import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import fit_model, make_model

import relflow as rf

ROWS = [{"x": row % 7, "y": row % 7 > 3} for row in range(40)]


def make_flat_model():
    return make_model(x=rf.Number, y=rf.Boolean(mask=True))


def test_list_far_longer_than_training_lists_has_a_bounded_prediction():
    rng = random.Random(0)

    def make_record(count):
        items = [{"at": "2024-01-01", "shop": "a", "x": rng.random()} for _ in range(count)]
        return {"as_of": "2024-02-01", "shop": "a", "items": items, "y": count + rng.random()}

    items = rf.Branch(at=rf.Time, shop=rf.Category, x=rf.Number)
    model = make_model(as_of=rf.Time(cutoff=True), shop=rf.Category, items=items, y=rf.Number(mask=True))
    fit_model(
        model, [make_record(rng.randrange(3, 9)) for _ in range(200)], max_epochs=12, batch_size=16, learning_rate=0.01
    )
    short, typical, long, huge = model.predict([make_record(n) for n in (3, 8, 1000, 20_000)], flat=True)[
        "y"
    ].to_pylist()
    assert typical - short > 2 and abs(huge - long) < 1 and huge < 25


def test_checkpoint_from_other_initial_weights_is_rejected(tmp_path):
    options = {"checkpoint_dir": tmp_path, "verbose": False}
    first = make_flat_model().fit(ROWS, max_epochs=1, **options)
    with pytest.raises(rf.SchemaError, match="other weights"):
        fit_model(make_flat_model(), ROWS[:30], seed=3).fit(ROWS, max_epochs=2, **options)
    uninterrupted = make_flat_model().fit(ROWS, max_epochs=2, verbose=False)
    assert first.fit(ROWS, max_epochs=2, **options).predict(ROWS) == uninterrupted.predict(ROWS)


def test_freezing_all_weights_is_rejected():
    with pytest.raises(rf.SchemaError, match="nothing to train"):
        fit_model(fit_model(make_flat_model(), ROWS), ROWS, freeze=True)


def test_writer_rejects_the_input_directory(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    with pytest.raises(rf.DataError, match="inside the input directory"):
        fit_model(make_flat_model(), ROWS).predict(tmp_path, callbacks=rf.Writer(tmp_path / "scores"))


def test_record_mixing_zoned_and_naive_times_is_rejected():
    def make_record(cutoff="", item="", y=0):
        return {"as_of": f"2024-01-02T10:00{cutoff}", "items": [{"at": f"2024-01-01T10:00{item}"}], "y": y}

    model = make_model(as_of=rf.Time(cutoff=True), items=rf.Branch(at=rf.Time), y=rf.Number(mask=True))
    fit_model(model, [make_record(y=row) for row in range(8)])
    assert len(set(model.predict([make_record(), make_record("Z", "+00:00")], flat=True)["y"].to_pylist())) == 1
    with pytest.raises(rf.DataError, match="Row 1 mixes"):
        model.predict([make_record(), make_record("Z")])


def test_csv_accounting_zero_is_parsed_and_trailing_note_is_rejected(tmp_path):
    (file := tmp_path / "spend.csv").write_text("id,spend,n\na,$5.50,1\nb, $-   ,2\n")
    assert rf.as_table(file)["spend"].to_pylist() == [5.5, 0]
    file.write_text(file.read_text() + "Exported on 2024-01-01,,\n")
    with pytest.raises(rf.DataError, match=r"line 4.*note"):
        rf.as_table(file)


@pytest.fixture(scope="module")
def timed_model_and_record():
    rows = [{"as_of": "2024-02-01", "items": [{"at": f"2024-01-1{row['x']}"}], "y": row["y"]} for row in ROWS]
    return fit_model(
        make_model(as_of=rf.Time(cutoff=True), items=rf.Branch(at=rf.Time), y=rf.Boolean(mask=True)), rows
    ), rows[0]


def test_null_cutoff_is_rejected_if_training_had_none(timed_model_and_record):
    model, record = timed_model_and_record
    with pytest.raises(rf.DataError, match=r"Row 1, as_of .* cutoff"):
        model.predict([record, record | {"as_of": None}])


def test_explanation_excludes_the_cutoff(timed_model_and_record):
    model, record = timed_model_and_record
    assert set(model.explain(record)["field"].to_pylist()) == {"items", "items.at"}


def test_partitioned_directory_keeps_its_key_column(tmp_path):
    table = pa.Table.from_pylist(ROWS).append_column("id", pa.array(range(len(ROWS))))
    pq.write_to_dataset(table, tmp_path, partition_cols=["x"])
    model = fit_model(make_flat_model(), tmp_path)
    actual, expected = (model.predict(data, flat=True, retain="id").sort_by("id") for data in (tmp_path, table))
    assert actual["y_probability"].to_pylist() == pytest.approx(expected["y_probability"].to_pylist(), abs=1e-5)


def test_fit_rejects_the_tuple_returned_by_split():
    with pytest.raises(rf.DataError, match="tuple of tables"):
        make_flat_model().fit(rf.split(pa.Table.from_pylist(ROWS), group="x"))


def test_partition_key_keeps_leading_zeros(tmp_path):
    codes = ["007", "7", "010", None] * 10
    pq.write_to_dataset(pa.Table.from_pylist(ROWS).append_column("zip", pa.array(codes)), tmp_path, ["zip"])
    actual = fit_model(make_flat_model(), ROWS).predict(tmp_path, flat=True, retain="zip")["zip"]
    assert sorted(actual.to_pylist(), key=str) == sorted(codes, key=str)


def test_enum_keeps_its_weights_when_labels_are_added(tmp_path):
    rows = [{"plan": plan, "tier": plan} for plan in ("free", "pro") * 20]
    model = make_model(plan=rf.Enum(values=("free", "pro")), tier=rf.Enum(values=("free", "pro"), mask=True))
    before = fit_model(model, rows, max_epochs=5).predict(rows, flat=True)
    model.update("plan", values=("free", "pro", "team"))
    assert rf.Model.load(model.save(tmp_path / "model.rf")).predict(rows, flat=True).equals(before)
    model.update("tier", values=("free", "pro", "team"))
    assert model.predict(rows, flat=True)["tier"] == before["tier"]
    fit_model(model, [*rows, {"plan": "team", "tier": "team"}])
    assert rf.Enum.vocabulary(model, "tier") == ("free", "pro", "team")


def test_boolean_is_reset_only_when_its_labels_are_swapped():
    model = fit_model(make_flat_model(), ROWS)
    before = model.predict(ROWS, flat=True)["y_probability"]
    model.update("y", labels=("stay", "churn"))
    assert model.predict(ROWS, flat=True)["y_probability"] == before
    model.update("y", labels=("churn", "stay"))
    with pytest.warns(UserWarning, match="not been trained"):
        model.predict(ROWS)


@pytest.mark.parametrize("call", ["surprise", "evaluate", "importance"])
def test_scoring_requires_target_values(call):
    with pytest.raises(rf.DataError, match="has no y"):
        getattr(fit_model(make_flat_model(), ROWS), call)([{"x": 1}, {"x": 6}])


def test_writer_keeps_unrelated_files(tmp_path):
    (other := tmp_path / "rank-history.parquet").write_text("mine")
    fit_model(make_flat_model(), ROWS).predict(ROWS, callbacks=rf.Writer(tmp_path))
    assert other.read_text() == "mine"


def test_invalid_options_name_the_fix(tmp_path):
    for max_time in (60, "5m"):
        with pytest.raises(rf.SchemaError, match="timedelta"):
            fit_model(make_flat_model(), ROWS, max_time=max_time)
    with pytest.raises(rf.SchemaError, match=r"validate\.auc\.content"):
        fit_model(make_flat_model(), ROWS, monitor="auc")
    with pytest.raises(IsADirectoryError, match="name of a file"):
        fit_model(make_flat_model(), ROWS).save(tmp_path)
