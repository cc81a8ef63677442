"""Cutoffs, the time order of lists, and history limits, checked at the level of predictions."""

import copy
import datetime as dt
import random

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from conftest import START, fit_model, is_close, make_model
from hypothesis import given, settings
from hypothesis import strategies as st

import relflow as rf
from relflow.inference.predict import iter_chunks


def make_time(days):
    return START + dt.timedelta(days=days)


def make_item(number):
    return {"at": make_time(number), "x": float(number % 7), "y": number % 3 == 0}


def make_record(days):
    return {"items": [None if number is None else make_item(number) for number in days]}


def fit_on_days(days, **options):
    model = make_model(items=rf.Branch(at=rf.Time, x=rf.Number, y=rf.Boolean(mask=True), **options))
    return fit_model(model, [make_record(number + row for number in days) for row in range(8)], max_epochs=1)


def predict_by_day(model, days):
    """Return each kept item's probability by its day, after checking that all outputs are in source order."""
    record = make_record(days)
    table, (nested,) = model.predict(record, flat=True), model.predict(record)["predictions"].to_pylist()
    positions, probabilities = table["position"].to_pylist(), table["y_probability"].to_pylist()
    assert positions == sorted(positions) == model.embed(record, at="items")["position"].to_pylist()
    actual = [(item["y"]["position"], item["y"]["content"]["probability"]) for item in nested["items"] if item]
    assert actual == list(zip(positions, probabilities, strict=True))
    return {days[position]: probability for position, probability in actual}


@pytest.mark.parametrize("training_days", [range(5), range(5, 0, -1)], ids=["ascending", "descending"])
def test_lists_are_sorted_into_the_training_order(training_days, tmp_path):
    model = fit_on_days(training_days)
    expected = predict_by_day(model, [1, 2, 4, 8])
    model.update("items/at", name="when", query="at")
    model = rf.Model.load(model.save(tmp_path / "m.rf"))
    for days in ([8, 4, 2, 1], [4, None, 1, 8, 2]):
        assert is_close(predict_by_day(model, days), expected, 1e-6)


def test_unsorted_training_lists_keep_their_order():
    model = fit_on_days([3, 1, 4, 0, 2])
    assert not is_close(predict_by_day(model, [1, 2, 4]), predict_by_day(model, [4, 2, 1]), 1e-6)


@pytest.mark.parametrize("training_days", [range(5), range(5, 0, -1), [3, 1, 4, 0, 2]], ids=str)
def test_causal_list_reads_no_later_time_in_any_order(training_days):
    model = fit_on_days(training_days, causal=True)
    expected = predict_by_day(model, [1, 2])
    for days in ([1, 2, 9], [9, 2, 1], [2, 8, None, 9, 1]):
        actual = predict_by_day(model, days)
        assert is_close({number: actual[number] for number in expected}, expected)
    assert not is_close(predict_by_day(model, [2])[2], expected[2], 1e-6)


def test_newest_first_causal_list_with_hidden_times_is_rejected():
    model = make_model(items=rf.Branch(causal=True, at=rf.Time(mask=True), x=rf.Number))
    with pytest.raises(rf.DataError, match="oldest first"):
        fit_model(model, [make_record([4, 3, 2, 1])] * 8)


def test_representations_of_a_sorted_list_are_in_source_order():
    model = fit_on_days(range(5), embed=True, reduction=None)
    model.update("items/x", embed=True)

    def get_vectors(days):
        (entries,) = model.predict(make_record(days))["representations"].to_pylist()
        leaf_entries = [entry for entry in entries if entry["path"] == ["items", "x"]]
        slot_entries = [entry for entry in entries if entry["path"] == ["items"]]
        assert [entry["parents"] for entry in leaf_entries] == [[index] for index, n in enumerate(days) if n]
        slots = {f"{days[entry['output_index'] // 3]}/{entry['output_index'] % 3}": entry for entry in slot_entries}
        return {days[entry["parents"][0]]: entry["embedding"] for entry in leaf_entries} | {
            key: entry["embedding"] for key, entry in slots.items()
        }

    assert is_close(get_vectors([4, None, 1, 2]), get_vectors([1, 2, 4]))


def test_length_on_an_ascending_list_requires_overflow():
    with pytest.raises(rf.DataError, match=r"Row 0, items has 5 items.*overflow='tail'"):
        fit_on_days(range(5), length=1)
    model = fit_on_days(range(5), length=5)
    with pytest.raises(rf.DataError, match="overflow='tail'"):
        model.predict(make_record(range(6)))
    for overflow, expected in (("tail", [4, 6, 3, 5, 2]), ("head", [4, 1, 3, 5, 2])):
        model.update("items", overflow=overflow)
        assert list(predict_by_day(model, [4, 6, 1, 3, 5, 2])) == expected


@pytest.mark.parametrize("causal", [False, True])
def test_length_on_a_descending_list_keeps_the_newest(causal):
    assert list(predict_by_day(fit_on_days(range(5, 0, -1), length=2, causal=causal), [1, 3, 2])) == [3, 2]


def test_random_overflow_draws_windows_in_training_and_keeps_the_tail_otherwise():
    model = fit_on_days(range(5), length=2, overflow="random")
    assert list(predict_by_day(model, range(5))) == [3, 4]
    assert model.field_stats["/items"].max_length == 2
    records = next(iter_chunks(model._model_state, [make_record(range(5))] * 40, rf.Stage.train)).records

    def get_windows(rng):
        values = records.crop_lists(model.schema, rng).levels["/items"].columns["/items/x"].raw
        return set(map(tuple, values.reshape(40, 2).tolist()))

    assert get_windows(np.random.default_rng(0)) == {(0, 1), (1, 2), (2, 3), (3, 4)}
    assert get_windows(None) == {(3, 4)}


def make_order_record(order_day, shipped_day=None, row=0):
    order = {"placed": order_day and make_time(order_day), "shipped": shipped_day and make_time(shipped_day)}
    return {
        "as_of": make_time(10),
        "orders": [{"placed": make_time(1), "shipped": make_time(2)}, order],
        "y": float(row),
    }


def make_order_model(**options):
    orders = rf.Branch(placed=rf.Time(**options), shipped=rf.Time(**options))
    return make_model(as_of=rf.Time(cutoff=True), orders=orders, y=rf.Number(mask=True))


@pytest.fixture(scope="module")
def order_model():
    return fit_model(make_order_model(), [make_order_record(3 + row, 5 + row, row) for row in range(8)], max_epochs=1)


@pytest.mark.parametrize("times", [(11, None), (11, 12), (None, 12)])
def test_item_after_the_cutoff_is_rejected(order_model, times):
    data = [make_order_record(3, 4), make_order_record(*times, row=1)]
    for call in (order_model.predict, order_model.evaluate, lambda data: fit_model(make_order_model(), data)):
        with pytest.raises(rf.DataError, match=r"Row 1, orders\[1\].* after the record's cutoff.*future=True"):
            call(data)


def test_later_time_of_a_known_item_is_null_unless_declared_future(order_model):
    data = [make_order_record(10, shipped) for shipped in (None, 11, 30, 10)]
    unshipped, *late, at_cutoff = (order_model.predict(record) for record in data)
    assert late == [unshipped] * 2 and at_cutoff != unshipped
    model = copy.deepcopy(order_model)
    model.update(rf.where("parent") == "/orders", future=True)
    assert model.predict(data[1]) != unshipped and len(model.predict(make_order_record(11, 12))) == 1


def make_events(time_type, seed=0):
    rng = random.Random(seed)
    hours = [rng.randrange(24 * 120) for _ in range(150)]
    times = {
        "timestamp": [START + dt.timedelta(hours=hour) for hour in hours],
        "date": [make_time(hour // 24).date() for hour in hours],
        "steps": [hour // 24 for hour in hours],
    }
    return pa.table({"id": [row % 4 for row in range(150)], "at": times[time_type], "x": list(map(float, hours))})


def make_roots(time_type):
    days = [40 + 10 * row for row in range(8)]
    cutoffs = days if time_type == "steps" else [make_time(number + 0.5) for number in days]
    return pa.table({"id": [row % 4 for row in range(8)], "as_of": cutoffs, "y": list(map(float, days))})


def nest_events(time_type, **options):
    events = rf.Related(make_events(time_type), on="id", time="at", **options)
    return rf.nest(make_roots(time_type), cutoff="as_of", events=events)


@pytest.mark.parametrize(
    ("time_type", "limit"),
    [
        ("timestamp", {"last": 2}),
        ("timestamp", {"within": "1mo"}),
        ("date", {"within": "9d", "last": 4}),
        ("steps", {"within": 12}),
    ],
    ids=str,
)
def test_saved_model_applies_the_history_limit_of_its_training_records(time_type, limit, tmp_path):
    model = make_model(as_of=rf.Time(cutoff=True), events=rf.Branch(at=rf.Time, x=rf.Number), y=rf.Number(mask=True))
    limited, unlimited = nest_events(time_type, **limit), nest_events(time_type)
    model = rf.Model.load(fit_model(model, limited, max_epochs=1).save(tmp_path / "m.rf"))
    assert len(model.embed(unlimited, at="events")) == len(limited["events"].combine_chunks().flatten())
    assert is_close(model.predict(unlimited), model.predict(limited), 1e-6)
    fit_model(model, unlimited, max_epochs=1)
    assert len(model.embed(unlimited, at="events")) == len(unlimited["events"].combine_chunks().flatten())


def test_history_limit_that_cannot_be_applied_is_compared():
    model = make_model(events=rf.Branch(x=rf.Number), y=rf.Number(mask=True))
    limited = nest_events("timestamp", within="20d")
    assert len(fit_model(model, limited, max_epochs=1).predict(limited)) == 8
    with pytest.raises(rf.DataError, match=r"trained on lists built with .*within='20d'"):
        model.predict(nest_events("timestamp"))


def make_snapshots(events):
    labels = {"count": pl.len(), "total": pl.col("x").sum()}
    return rf.snapshots(events, entity="id", time="at", every="20d", horizon="20d", labels=labels)


@pytest.mark.parametrize("mask", [False, 0.5, rf.Mask(rate=0.5, reconstruct=True)], ids=str)
def test_snapshot_label_is_never_an_input(mask):
    model = make_model(id=rf.Category, amount=rf.Number(query="total", mask=mask), count=rf.Number(mask=True))
    with pytest.raises(rf.SchemaError, match="'total', which is a label"):
        fit_model(model, make_snapshots(make_events("timestamp")).to_pylist())


CONVERSIONS = {
    "polars": lambda table: pl.DataFrame(table).filter(pl.col("id") >= 0).to_arrow(),
    "pandas": lambda table: pa.Table.from_pandas(table.to_pandas(), preserve_index=False),
    "dicts": lambda table: pa.Table.from_pylist(table.to_pylist()),
    "reversed": lambda table: table.take(np.arange(len(table))[::-1]),
}
CUTOFF = make_time(70)


def build_records(snapshots, events, conversions=((), ()), **options):
    for name in conversions[0]:
        snapshots, events = CONVERSIONS[name](snapshots), CONVERSIONS[name](events)
    records = rf.nest(snapshots, events=rf.Related(events, on="id", time="at", **options))
    for name in conversions[1]:
        records = CONVERSIONS[name](records)
    return records


def add_closing_times(events):
    return pl.DataFrame(events).with_columns(closed=pl.col("at") + pl.duration(days=15)).to_arrow()


@pytest.fixture(scope="module")
def inferred_model():
    events = add_closing_times(make_events("timestamp"))
    records = build_records(make_snapshots(events), events)
    return rf.fit(records, target="count", validate=records, max_epochs=2, verbose=False)


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(
    st.tuples(*[st.lists(st.sampled_from(list(CONVERSIONS)), max_size=2)] * 2),
    st.sampled_from([{}, {"last": 3}, {"within": "30d"}]),
    st.integers(1, 100),
)
def test_rows_at_or_after_the_cutoff_change_no_prediction(inferred_model, conversions, options, seed):
    def predict_at_cutoff(events):
        snapshots = rf.snapshots(events, entity="id", time="at", at=CUTOFF)
        records = build_records(snapshots, events, conversions, **options)
        return inferred_model.predict(records, flat=True, retain="id").sort_by("id")

    events = pl.DataFrame(add_closing_times(make_events("timestamp")))
    past = events.filter(pl.col("at") < CUTOFF)
    other_future = pl.DataFrame(add_closing_times(make_events("timestamp", seed))).with_columns(
        pl.col("at").clip(CUTOFF), pl.col("id") + seed % 3
    )
    is_open = pl.col("closed") >= CUTOFF
    postponed = past.with_columns(pl.col("closed") + pl.duration(days=is_open.cast(int) * seed))
    expected = predict_at_cutoff(events.to_arrow())
    assert predict_at_cutoff(pl.concat([other_future, postponed]).to_arrow()).equals(expected)
    assert not predict_at_cutoff(events.with_columns(pl.col("x") / 2).to_arrow()).equals(expected)
