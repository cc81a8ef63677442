"""The packaged demo data is consistent, and its records hold nothing from the future."""

from datetime import timedelta

import polars as pl
import pytest

from relflow import datasets
from relflow.tables.roles import ColumnRoles


@pytest.fixture(scope="module")
def raw():
    return {name: pl.DataFrame(table) for name, table in datasets.tables().items()}


@pytest.fixture(scope="module")
def records():
    return datasets.flights()


def test_times_are_instants_that_agree_with_the_delays(raw):
    flights = raw["flights"].drop_nulls()
    assert flights.schema["arrived_at"] == pl.Datetime("us", "America/New_York")
    assert flights["scheduled_at"].dt.month().n_unique() == 12
    assert (flights["departed_at"] - flights["scheduled_at"]).dt.total_minutes().equals(flights["dep_delay"])
    assert (flights["arrived_at"] - flights["departed_at"]).dt.total_minutes().is_between(30, 13 * 60).all()
    assert set(flights["carrier"]) <= set(raw["airlines"]["carrier"])
    assert set(raw["planes"]["tailnum"]) <= set(raw["flights"]["tailnum"])


def test_records_see_only_the_past(records):
    frame = pl.DataFrame(records)
    assert 20_000 <= len(frame) <= 30_000
    assert 0.15 < frame["delayed"].mean() < 0.3
    assert ColumnRoles.read(records).cutoff == "as_of"
    for branch in ("history", "departures"):
        items = frame.select("as_of", branch).explode(branch).unnest(branch)
        assert len(items) > 3 * len(frame)
        assert (items["departed_at"] < items["as_of"]).all()


def test_arrival_delays_show_only_once_the_aircraft_has_landed(raw, records):
    items = pl.DataFrame(records).select("tailnum", "as_of", "history").explode("history").unnest("history")
    expected = raw["flights"].select("tailnum", "departed_at", "dest", "arrived_at", actual="arr_delay")
    items = items.join(expected, on=["tailnum", "departed_at", "dest"])
    landed, flying = (
        items.filter(pl.col("arrived_at") < pl.col("as_of")),
        items.filter(pl.col.arrived_at >= pl.col.as_of),
    )
    assert landed["arr_delay"].equals(landed["actual"])
    assert flying["arr_delay"].null_count() == len(flying) > 0


def test_the_cutoff_is_an_hour_before_the_scheduled_departure(raw, records):
    departed = raw["flights"].drop_nulls("departed_at")
    assert records["as_of"].to_pylist() == [time - timedelta(hours=1) for time in departed["scheduled_at"]]
    assert records["delayed"].to_pylist() == [delay >= 15 for delay in departed["dep_delay"]]
