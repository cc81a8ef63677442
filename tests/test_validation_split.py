"""The validation split that a fit makes, and what may be learned from each side."""

import datetime as dt
import random

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import START, fit_model, make_model

import relflow as rf
from relflow.encoding import spill

ROWS = [
    {"id": index, "family": index // 4, "x": index % 7, "y": index % 2 == 0, "as_of": START + dt.timedelta(days=index)}
    for index in range(120)
]


def make_id_model(**fields):
    return make_model(id=rf.Category, y=rf.Boolean(mask=True), **fields)


def get_trained_ids(data, model=None, **options):
    """Return the vocabulary, after checking that training presented exactly its labels."""
    counts = rf.Category.counts(fit_model(model or make_id_model(), data, **{"max_epochs": 1} | options), "id")
    assert all(counts.values())
    return set(counts)


def test_a_cutoff_holds_out_the_newest_records():
    assert get_trained_ids(ROWS[::-1], make_id_model(as_of=rf.Time(cutoff=True))) == set(range(102))


def test_the_cutoff_and_horizon_of_snapshots_apply_without_a_time_field(tmp_path):
    events = pl.DataFrame({"user": [1] * 120, "at": [row["as_of"] for row in ROWS]})
    labels = {"y": pl.col("at").min().dt.day() % 2 == 0}
    table = pl.DataFrame(rf.snapshots(events, entity="user", time="at", every="1d", horizon="10d", labels=labels))
    table = table.sort("as_of").with_row_index("id")
    table.write_parquet(tmp_path / "snapshots.parquet")
    expected = set(range(len(table) - round(0.15 * len(table)) - 9))
    assert get_trained_ids(table) == get_trained_ids(tmp_path / "snapshots.parquet") == expected


def test_no_group_is_on_both_sides():
    ids = get_trained_ids(ROWS, group="family")
    assert 80 <= len(ids) == 4 * len({index // 4 for index in ids}) < 120
    with pytest.raises(rf.DataError, match="two groups"):
        get_trained_ids([row | {"family": 0} for row in ROWS], group="family")


def test_a_record_keeps_its_side_in_any_order_format_epoch_and_later_fit(tmp_path, monkeypatch):
    model, rng = make_id_model(), random.Random(0)
    expected = get_trained_ids(ROWS, model, group=None)
    assert 90 < len(expected) < 115 and get_trained_ids(ROWS, seed=1) != expected
    assert get_trained_ids(lambda: rng.sample(ROWS, len(ROWS)), max_epochs=3) == expected
    assert get_trained_ids(ROWS[:90]) == {index for index in expected if index < 90}
    model.extend(x=rf.Number)
    assert get_trained_ids(ROWS, rf.Model.load(model.save(tmp_path / "model.rf"))) == expected
    monkeypatch.setattr(spill, "MEMORY_BYTES", 0)
    pq.write_table(pa.Table.from_pylist(ROWS[::-1]), tmp_path / "rows.parquet")
    assert get_trained_ids(tmp_path / "rows.parquet") == expected


def test_duplicate_records_fall_on_both_sides():
    model = fit_model(make_id_model(), [ROWS[0], ROWS[1]] * 100, max_epochs=1)
    assert all(70 < count < 98 for count in rf.Category.counts(model, "id").values())


def test_records_of_zero_weight_are_left_out():
    kept = [row | {"w": 1} for row in ROWS]
    excluded = [row | {"id": -1, "x": 1e9, "w": 0} for row in ROWS]
    first, second = (fit_model(make_id_model(x=rf.Number), data, weight="w") for data in (kept, excluded + kept))
    assert first.predict(ROWS).equals(second.predict(ROWS))


@pytest.mark.parametrize("name", ["x", "as_of"])
@pytest.mark.parametrize("row", [50, 119])
def test_an_error_names_the_row_in_the_source(name, row):
    data = [each | {name: "oops"} if index == row else each for index, each in enumerate(ROWS)]
    model = make_id_model(x=rf.Number, as_of=rf.Time(cutoff=name == "as_of"))
    with pytest.raises(rf.DataError, match=f"Row {row}.*oops"):
        fit_model(model, data)


def test_given_validation_records_are_trained_on_only_by_refit():
    assert get_trained_ids(ROWS[:90], validate=ROWS[90:]) == set(range(90))
    assert get_trained_ids(ROWS[:90], validate=ROWS[90:], refit=True) == set(range(120))
    assert get_trained_ids(ROWS, refit=True) == set(range(120))
