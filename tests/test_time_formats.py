"""Times in less common formats obey cutoffs and order lists as timestamps do."""

from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import relflow as rf

CUTOFF, EARLIER, LATER = datetime(2024, 3, 10, 12), datetime(2024, 3, 1, 5), datetime(2024, 5, 1, 5)
QUICK_FIT = {"max_epochs": 1, "verbose": False}


def nest_columns(columns, cutoff=CUTOFF, **options):
    table = pa.table(columns)
    related = rf.Related(table.append_column("user", [[1] * len(table)]), on="user", **options)
    return rf.nest([{"user": 1, "as_of": cutoff}], cutoff="as_of", items=related)["items"][0].as_py()


@pytest.mark.parametrize(
    ("name", "past", "future"),
    [
        ("paid", "01/02/2024", "02/05/2024"),
        ("paid_date", 20240301, 20240524),
        ("paid_date", 0, 99991231),
        ("Paid Date", 45350, 45500),
        ("time_closed", 1_700_000_000, 1_720_000_000),
        ("closed_at_ms", 1_700_000_000_000, 1_720_000_000_000),
    ],
)
def test_later_time_is_hidden_in_any_format(name, past, future):
    items = nest_columns({"at": [EARLIER] * 2, name: [past, future]}, time="at")
    assert [item[name] for item in items] == [past, None]
    with pytest.raises(rf.DataError, match="reveal the future"):
        nest_columns({name: [past, future]})


@pytest.mark.parametrize(("name", "value"), [("spend_to_date", 45500), ("wait_time", 45500), ("order_id", 20240524)])
def test_number_that_only_resembles_a_date_is_kept(name, value):
    assert nest_columns({"at": [EARLIER], name: [value]}, time="at")[0][name] == value


@pytest.mark.parametrize(
    "column",
    [
        pa.array([[("paid", LATER)]], pa.map_(pa.string(), pa.timestamp("us"))),
        pa.array([[LATER]], pa.list_(pa.timestamp("us"), 1)),
    ],
)
def test_later_time_inside_a_map_or_fixed_size_list_is_an_error(column):
    with pytest.raises(rf.DataError, match="reveal the future"):
        nest_columns({"at": [EARLIER], "history": column}, time="at")


def test_later_step_is_hidden_or_refused():
    items = nest_columns({"cycle": [1, 2], "failed_at": [3, 9], "load": [9, 9]}, cutoff=5, time="cycle")
    assert [(item["failed_at"], item["load"]) for item in items] == [(3, 9), (None, 9)]
    with pytest.raises(rf.DataError, match="reveal the future"):
        nest_columns({"cycle": [1, 7]}, cutoff=5)


def test_local_midnights_stored_in_utc_are_dates():
    zone = ZoneInfo("Asia/Kolkata")
    days = [datetime(2024, 3, day, tzinfo=zone).astimezone(UTC) for day in (9, 10)]
    assert nest_columns({"day": days}, CUTOFF.replace(tzinfo=zone), time="day") == [{"day": days[0]}]


def test_compact_dates_follow_the_calendar():
    items = nest_columns({"day": [20240227, 20240229, 20240310]}, time="day", within="11d")
    assert items == [{"day": 20240229}]


def test_numeric_dates_are_inferred_and_predict_as_dates(tmp_path):
    index = np.arange(40)
    frame = pl.DataFrame(
        {"Order Date": 45000 + index * 7 % 40, "shipped_on": 20240101 + index % 28, "y": index % 3 == 0}
    )
    model = rf.fit(frame, target="y", **QUICK_FIT)
    frame[:1].write_csv(path := tmp_path / "request.csv")
    expected = model.predict({"Order Date": date(2023, 3, 15), "shipped_on": date(2024, 1, 1)})
    assert model.predict(frame[:1]).equals(expected)
    assert model.predict(path).equals(expected)
    with pytest.raises(rf.DataError, match="Excel date serial"):
        model.predict({"Order Date": 1e12, "shipped_on": 20240101})


def test_target_in_a_list_with_integer_steps_is_causal():
    rng = np.random.default_rng(0)
    records = [{"runs": [{"cycle": step, "failed": bool(rng.random() < 0.5)} for step in range(4)]} for _ in range(20)]
    schema = rf.infer(records, target="runs.failed").model().schema
    assert schema.find("runs").causal
    assert isinstance(schema.find("runs.cycle"), rf.Time)


@pytest.mark.parametrize(
    ("name", "field", "has_event_time"),
    [("released", rf.Time, True), ("birth_date", rf.Time, False), ("released", rf.Time(sort_key=False), False)],
)
def test_causal_list_is_not_sorted_by_an_unrelated_time(name, field, has_event_time):
    rng = np.random.default_rng(0)

    def make_item(day):
        old_date = date(int(rng.integers(1950, 2000)), 1, 1)
        return {name: old_date, "at": datetime(2024, 1, 1 + day, 5), "x": rng.random(), "y": rng.random() < 0.5}

    fields = {name: field, "x": rf.Number, "y": rf.Boolean(mask=True)} | ({"at": rf.Time} if has_event_time else {})
    model = rf.Model.xs(as_of=rf.Time(cutoff=True), items=rf.Branch(causal=True, fields=fields))
    records = [{"as_of": CUTOFF, "items": [make_item(int(day)) for day in rng.permutation(5)]} for _ in range(19)]
    model.fit(records, max_steps=10, learning_rate=0.05, verbose=False)

    def predict_first_item(items):
        return model.predict({"as_of": CUTOFF, "items": items}, flat=True)["y_probability"][0].as_py()

    items = [make_item(0), make_item(1) | {name: date(1949, 1, 1)}]
    assert predict_first_item(items) == pytest.approx(predict_first_item(items[:1]), abs=1e-6)


def test_durations_are_numbers_of_seconds():
    index = np.arange(40)
    waits = pl.Series([None if row == 3 else timedelta(seconds=row % 9 + 0.5) for row in range(40)])
    frame = pl.DataFrame({"wait": waits, "y": index % 2 == 0})
    model = rf.fit(frame, target="y", **QUICK_FIT)
    expected = model.predict(frame.with_columns(pl.col("wait").dt.total_milliseconds() / 1000))
    for data in (frame, frame.to_pandas(), frame.to_dicts()):
        assert model.predict(data).equals(expected)
    assert model.predict({"wait": np.timedelta64(500, "ms")}).equals(expected[:1])
