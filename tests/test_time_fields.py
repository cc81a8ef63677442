"""Time and DateParts: input formats, zones and trends."""

import copy
import datetime as dt
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest

import relflow as rf

UNIX_START = 1_700_000_000
START = dt.datetime.fromtimestamp(UNIX_START, dt.UTC)
NAIVE_START = START.replace(tzinfo=None)


def encode_times(leaf, training_values, values):
    state = leaf.state_type()
    leaf.learn(leaf.validate_values(pa.array(training_values)), state)
    return leaf.encode(leaf.validate_values(pa.array(values)), state).tolist()


def fit_model(model, data, epochs, **options):
    return model.fit(data, max_epochs=epochs, verbose=False, **{"learning_rate": 0.02, "batch_size": 64} | options)


@pytest.mark.parametrize("leaf", [rf.Time(), rf.DateParts(dateparts=["hour_of_day", "day_of_year"])], ids=type)
@pytest.mark.parametrize("training_value", [UNIX_START, UNIX_START * 1000, str(UNIX_START), float(UNIX_START)])
def test_unix_time_in_any_unit_equals_its_timestamp(leaf, training_value):
    expected = encode_times(leaf, [START], [START])
    tokyo_time = START.astimezone(ZoneInfo("Asia/Tokyo"))
    for value in (UNIX_START, UNIX_START * 10**9, str(UNIX_START * 1000), START, START.isoformat(), tokyo_time):
        assert encode_times(leaf, [training_value], [value]) == expected


def test_a_pattern_decides_how_integers_are_read():
    assert encode_times(rf.Time(pattern="%s"), [5], [5, -5]) == [[5, 5], [-5, -5]]
    expected = encode_times(rf.Time(), [dt.date(2024, 1, 31)], [dt.date(2024, 1, 31)])
    assert encode_times(rf.Time(pattern="%Y%m%d"), [20240131], [20240131]) == expected
    assert encode_times(rf.Time(), ["20240131"], ["20240131"]) == expected


def test_date_parts_of_steps_repeat_with_their_period():
    first, second, next_week = encode_times(rf.DateParts(dateparts=["day_of_week"]), [1], [1, 2, 8])
    assert first == next_week != second


@pytest.mark.parametrize(
    ("leaf", "training_value", "values", "index", "message"),
    [
        (rf.Time(), 5, [1.0, 1.5], 1, "must be an integer"),
        (rf.Time(), 5, ["1", "2024-01-01"], 1, "trained on integer steps"),
        (rf.Time(), 5, [START], 0, "trained on integer steps"),
        (rf.Time(), START, [UNIX_START], 0, "trained on timestamps"),
        (rf.Time(pattern="%s"), 5, [UNIX_START, UNIX_START * 1000], 1, "check its unit"),
        (rf.Time(), START, ["2024-02-28", "2024-02-30"], 1, "real date"),
        (rf.Time(), NAIVE_START, ["2024-02-01T12:00Z", "2024-02-01T12:00+09:00"], 1, "no zone"),
        (rf.Time(), NAIVE_START, [START.astimezone(ZoneInfo("Asia/Tokyo"))], 0, "no zone"),
    ],
)
def test_an_ambiguous_or_invalid_time_is_rejected(leaf, training_value, values, index, message):
    with pytest.raises(rf.BadValue) as error:
        encode_times(leaf, [training_value], values)
    assert error.value.index == index and message in error.value.reason


@pytest.mark.parametrize("training_value", ["2024-01-01T00:00+05:30", START.astimezone(ZoneInfo("Asia/Kolkata"))])
def test_one_instant_has_one_encoding_in_the_training_zone(training_value):
    spellings = ["2024-02-01T12:00+05:30", "2024-02-01T06:30Z", "2024-02-01 12:00"]
    instant = dt.datetime(2024, 2, 1, 6, 30, tzinfo=dt.UTC).timestamp()
    assert encode_times(rf.Time(), [training_value], spellings) == [[instant, instant + 19_800]] * 3


def test_steps_give_ages_and_are_predicted_as_integers():
    records = [
        {"now": now, "events": [{"cycle": now - age}], "due": now + 5 * age}
        for now in range(100, 200)
        for age in (2, 20)
    ]
    fields = {"now": rf.Time(cutoff=True), "events": rf.Branch(cycle=rf.Time), "due": rf.Time(mask=True)}
    model = fit_model(rf.Model.xs(d_model=16, **fields), records, 15)
    due = model.predict([{"now": 900, "events": [{"cycle": 900 - age}]} for age in (2, 20)], flat=True)["due"]
    assert due.type == pa.int64() and due.to_numpy() - 900 == pytest.approx([10, 100], rel=0.3)


def test_a_trend_is_learned_and_extended_by_a_later_fit(tmp_path):
    def make_table(first_day):
        days = np.arange(200)
        return pa.table({"day": pa.array(first_day + days, pa.int32()).cast(pa.date32()), "y": days > 120})

    def compute_auc(model, table):
        return model.validate(table, verbose=False)[0][".y/validate.auc.content"]

    old, new = make_table(19_000), make_table(20_000)
    model = fit_model(rf.Model.xs(d_model=16, day=rf.Time(trend=True), y=rf.Boolean(mask=True)), old, 5)
    assert compute_auc(model, old) > 0.95 and compute_auc(model, new) < 0.7
    untrained = fit_model(copy.deepcopy(model), new, 1, learning_rate=1e-12)
    before, after = (each.predict(old, flat=True)["y_probability"].to_numpy() for each in (model, untrained))
    assert after == pytest.approx(before, abs=1e-4)
    assert compute_auc(rf.Model.load(fit_model(model, new, 8).save(tmp_path / "model.rf")), new) > 0.95
