"""Keys, times and labels in the forms that real databases have."""

import datetime as dt
import uuid

import numpy as np
import polars as pl
import pytest

import relflow as rf
from relflow.pipeline.featurization.table_specs import find_label_indices

START = dt.datetime(2023, 1, 1)


def make_gym():
    rng = np.random.default_rng(0)
    members = {
        "member_id": range(1, 31),
        "joined_at": [START - dt.timedelta(hours=int(hours)) for hours in rng.integers(1, 999, 30)],
        "plan": ["web", "gold"] * 15,
    }
    visits = {
        "visit_id": range(300),
        "member_id": rng.integers(1, 31, 300),
        "created_at": [START + dt.timedelta(minutes=int(minutes)) for minutes in rng.integers(400_000, size=300)],
        "fee": rng.gamma(2, 5, 300),
    }
    return {"members": pl.DataFrame(members), "visits": pl.DataFrame(visits)}


def write_directory(frames, directory):
    for name, frame in frames.items():
        frame.write_csv(directory / f"{name}.csv")
    return directory


def read_visits(frames, source):
    """Read the visits of `source` under the declarations that a fit on `frames` would save."""
    return rf.Database.from_schema(rf.Database.infer(frames).dump_schema(), source).tables["visits"].read()


@pytest.mark.parametrize("float_tables", [["visits"], ["members"], ["members", "visits"]])
def test_integer_keys_written_as_floats_match(tmp_path, float_tables):
    frames = make_gym()
    floats = {name: frames[name].cast({"member_id": pl.Float64}) for name in float_tables}
    assert read_visits(frames, write_directory(frames | floats, tmp_path)).equals(frames["visits"])


def test_float_foreign_key_matches_text_primary_key():
    parents = rf.Table(pl.DataFrame({"id": ["17", "C2"]}), "id")
    children = rf.Table(pl.DataFrame({"parent": [17.0, None]}), foreign_keys={"parent": "parents"})
    database = rf.Database({"parents": parents, "children": children})
    assert database.tables["children"].read()["parent"].to_list() == ["17", None]


def test_incomparable_foreign_key_names_its_table_and_a_value():
    frames = make_gym()
    with pytest.raises(rf.DataError, match=r"'visits' refers to 'members'.*'M1'"):
        read_visits(frames, frames | {"visits": frames["visits"].with_columns(member_id=pl.lit("M1"))})


def test_labels_ignore_case_unless_that_merges_them():
    values = pl.Series(["WEB", " web", "Gold", "other"])
    assert find_label_indices(values, ("gold", "web")).tolist() == [1, 1, 0, -1]
    assert find_label_indices(values, ("web", "WEB")).tolist() == [1, -1, -1, -1]


@pytest.mark.parametrize(
    ("column", "periods", "last_dates"),
    [
        ("yearID", [2023, 2024], ["2023-12-31", "2024-12-31"]),
        ("month", [202312, 202402], ["2023-12-31", "2024-02-29"]),
        ("billing_period", ["2023-12", "2024-02"], ["2023-12-31", "2024-02-29"]),
        ("quarter", ["2023-Q4", "2024-Q1"], ["2023-12-31", "2024-03-31"]),
    ],
)
def test_child_table_is_dated_by_the_end_of_its_period(tmp_path, column, periods, last_dates):
    frames = make_gym() | {"totals": pl.DataFrame({"member_id": [1, 2] * 10, column: periods * 10})}
    for source in (frames, write_directory(frames, tmp_path)):
        database = rf.Database.infer(source)
        assert database.tables["totals"].time == column
        for opened in (database, rf.Database.from_schema(database.dump_schema(), tmp_path)):
            assert opened.tables["totals"].read()[column].cast(pl.Date).cast(pl.String).to_list() == last_dates * 10


def test_year_that_repeats_the_time_of_a_parent_does_not_date_rows():
    frames = make_gym()
    frames["scores"] = pl.concat([frames["visits"].select("visit_id", year=pl.col("created_at").dt.year())] * 2)
    assert rf.Database.infer(frames).tables["scores"].time is None


@pytest.mark.parametrize("pattern", ["%m/%d/%Y %H:%M", "%d.%m.%Y %H:%M", "%d %b %Y %H:%M"])
def test_text_times_in_frames_date_their_rows(pattern):
    frames = make_gym()
    visits = frames["visits"].with_columns(pl.col("created_at").dt.strftime(pattern))
    table = rf.Database.infer(frames | {"visits": visits}).tables["visits"]
    assert table.time == "created_at"
    assert table.read().equals(frames["visits"])


def test_invalid_time_among_text_times_is_an_error():
    frames = make_gym()
    times = frames["visits"]["created_at"].cast(pl.String).scatter(200, "2023-02-30 10:00:00")
    with pytest.raises(rf.DataError, match=r"visits.*2023-02-30"):
        rf.Database.infer(frames | {"visits": frames["visits"].with_columns(times)})


def test_day_counter_beside_timestamps_is_rejected_by_the_fit():
    frames = make_gym() | {"usage": pl.DataFrame({"member_id": [1, 2] * 50, "day": range(100)})}
    with pytest.raises(rf.DataError, match=r"'day' of table 'usage' holds integer steps"):
        rf.Pipeline(rf.Task("members", "count", "30d", events="visits", label="count(*)")).fit(frames, verbose=False)


def test_subdirectory_is_a_table_only_if_it_holds_parts_or_partitions(tmp_path):
    frames = make_gym()
    for name in ("visits/2023", "visits/2024", "reports/churn", "reports/top10"):
        (tmp_path / name).mkdir(parents=True)
        frames["visits"].write_csv(tmp_path / name / "part.csv")
    assert list(rf.Database.infer(tmp_path).tables) == ["visits"]


def fit_pipeline(task, frames, **options):
    return rf.Pipeline(task).fit(frames, **({"refit": False, "max_time": 0.05, "verbose": False} | options))


def test_event_entity_does_not_read_its_stored_label():
    frames = make_gym()
    is_fraud = np.random.default_rng(1).random(300) < 0.3
    frames["visits"] = frames["visits"].with_columns(fraud=is_fraud, chargeback=is_fraud.astype(int))
    task, labels = rf.Task("visits", "fraud", "1d"), frames["visits"].select("visit_id", "fraud", as_of="created_at")
    with pytest.raises(rf.DataError, match="exists before its as_of"):
        fit_pipeline(task, frames, labels=labels)
    with pytest.warns(UserWarning, match="Leaving out visits"):
        pipeline = fit_pipeline(task, frames, labels=labels.with_columns(pl.col("as_of").dt.offset_by("1s")))
    assert pipeline.excluded_columns.keys() == {("visits", "fraud"), ("visits", "chargeback")}


@pytest.mark.parametrize(("as_of", "horizon"), [(5, 1), (START.replace(tzinfo=dt.UTC), "1d")])
def test_undated_database_takes_the_time_axis_of_its_labels(as_of, horizon):
    keys = [uuid.UUID(int=7919**9 * index) for index in range(1, 31)] if horizon == 1 else range(1, 31)
    members = make_gym()["members"].select("plan", member_id=pl.Series(map(str, keys)))
    labels = members.select("member_id", as_of=pl.lit(as_of), spend=(pl.col("plan") == "web") * 9.0)
    pipeline = fit_pipeline(rf.Task("members", "spend", horizon), {"members": members}, labels=labels)
    expected = pipeline.predict({"members": members}, rows=labels)
    recased = members.with_columns(pl.col("plan").str.to_uppercase())
    assert pipeline.predict({"members": recased}, at=as_of, ids=keys).equals(expected)
    assert pipeline.build_records({"members": recased}, labels).equals(
        pipeline.build_records({"members": members}, labels)
    )


def test_entity_with_a_null_time_exists_from_its_first_event():
    frames = make_gym()
    frames["members"] = frames["members"].with_columns(joined_at=pl.when(pl.col("member_id") > 3).then("joined_at"))
    pipeline = fit_pipeline(rf.Task("members", "count", "30d", events="visits", label="count(*)", every="60d"), frames)
    first_time = frames["visits"].filter(member_id=1)["created_at"].min()
    assert 1 not in pipeline.predict(frames, at=first_time)["member_id"].to_pylist()
    assert 1 in pipeline.predict(frames, at=first_time + dt.timedelta(seconds=1))["member_id"].to_pylist()
