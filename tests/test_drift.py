"""`Model.detect_drift`, drift in reports, and the warning of `predict` about values outside the training range."""

import datetime as dt
import warnings
from pathlib import Path

import pytest
from evaluation_models import ParsedPage, fit_fraud_model, make_accounts

import relflow as rf


def change_events(record, name, convert):
    return record | {"events": [event | {name: convert(event[name])} for event in record["events"]]}


def convert_to_cents(record):
    return change_events(record, "amount", lambda amount: 100 * amount)


def find_drifted_fields(model, records):
    return [row["field"] for row in model.detect_drift(records).to_pylist() if row["drifted"]]


@pytest.mark.parametrize("count", [1, 5, 30, 500])
def test_new_records_from_the_training_distribution_have_no_drift(count):
    records = make_accounts(count, count)
    drift = fit_fraud_model().detect_drift(records)
    assert set(drift["field"].to_pylist()) == {"age", "shop", "events", "events.amount", "events.noise", "events.at"}
    assert not any(drift["drifted"].to_pylist())


@pytest.mark.parametrize(
    ("field", "change_record"),
    [
        ("events.amount", convert_to_cents),
        ("age", lambda record: record | {"age": record["age"] + 1}),
        ("age", lambda record: record | {"age": None if record["fraud"] else record["age"]}),
        ("shop", lambda record: record | {"shop": "s0"}),
        ("shop", lambda record: record | {"shop": record["shop"].upper()}),
        ("events.at", lambda record: change_events(record, "at", lambda time: time - dt.timedelta(days=3))),
        ("events", lambda record: record | {"events": record["events"] * 2}),
    ],
)
def test_only_the_changed_field_drifts(field, change_record):
    assert find_drifted_fields(fit_fraud_model(), [*map(change_record, make_accounts(300, 1))]) == [field]


def test_a_later_period_is_no_drift():
    year = dt.timedelta(days=365)
    records = [change_events(record, "at", lambda time: time + year) for record in make_accounts(300, 1)]
    assert not find_drifted_fields(fit_fraud_model(), [each | {"as_of": each["as_of"] + year} for each in records])


def test_distributions_survive_saving_and_renaming(tmp_path):
    model, records = fit_fraud_model(), [*map(convert_to_cents, make_accounts(100, 1))]
    loaded = rf.Model.load(model.save(tmp_path / "model.rf"))
    assert loaded.detect_drift(records).equals(model.detect_drift(records))
    loaded.update("age", name="years")
    assert "years" in find_drifted_fields(loaded, [record | {"age": 50.0, "years": 50.0} for record in records])


def test_a_report_shows_drift():
    records = make_accounts(100, 1)
    assert "Drift" not in str(fit_fraud_model().evaluate(records))
    report = fit_fraud_model().evaluate([*map(convert_to_cents, records)])
    assert report.drift["field"][0].as_py() == "events.amount" and "events.amount" in str(report)
    assert "Drift from the training data" in ParsedPage(report._repr_html_()).text


def test_predict_warns_about_a_batch_outside_the_training_range():
    model, records = fit_fraud_model(), make_accounts(40, 1)
    with pytest.warns(UserWarning, match=r"outside the training range: 9\d% of events.amount \(trained on 0.0"):
        model.predict([*map(convert_to_cents, records)])
    with warnings.catch_warnings(action="error"):
        model.predict([*records, *map(convert_to_cents, records[:10])])
        model.predict(convert_to_cents(make_accounts(1, 1, event_count=50)[0]))


def test_drift_needs_saved_distributions_and_records():
    with pytest.raises(RuntimeError, match="format 1"):
        rf.Model.load(Path(__file__).parent / "saved" / "format1" / "model.rf").detect_drift([])
    with pytest.raises(rf.DataError, match="at least one record"):
        fit_fraud_model().detect_drift([])
