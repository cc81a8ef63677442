"""No record depends on anything at or after its cutoff, however its tables were stored or converted."""

import itertools
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from relflow import tables as rf
from relflow.errors import DataError, SchemaError
from relflow.tables.roles import ColumnRoles, ListRoles, drop_roles_columns
from relflow.tables.time_index import find_last_below

START = datetime(2024, 1, 1)
BERLIN = ZoneInfo("Europe/Berlin")
FORMATS = ["arrow", "polars", "pandas", "dicts", "parquet", "csv", "jsonl"]
FILE_NUMBERS = itertools.count()


def make_time(day, hour=0):
    return START + timedelta(days=day, hours=hour)


def convert_table(table, format_name, directory):
    """`table` after a round trip through an ordinary tool, which drops Arrow metadata."""
    frame, path = pl.DataFrame(table), directory / f"{next(FILE_NUMBERS)}.{format_name}"
    writers = {"parquet": frame.write_parquet, "csv": frame.write_csv, "jsonl": frame.write_ndjson}
    if format_name in writers:
        writers[format_name](path)
        return path
    return {"arrow": frame.to_arrow, "polars": frame.lazy, "pandas": frame.to_pandas, "dicts": frame.to_dicts}[
        format_name
    ]()


def nest_items(rows, cutoff, **options):
    """The items that one record at `cutoff` sees of `rows`, which all have its key."""
    related = rf.Related([{"user": 1} | row for row in rows], on="user", **options)
    return rf.nest([{"user": 1, "as_of": cutoff}], cutoff="as_of", items=related)["items"][0].as_py()


def draw_orders(first_day, last_day):
    times = st.builds(make_time, st.integers(first_day, last_day), st.sampled_from([0, 0, 18]))
    order = {"user": st.integers(0, 3), "at": times, "total": st.integers(1, 9), "refund_delay": st.integers(0, 5)}
    return st.lists(st.fixed_dictionaries(order), max_size=8)


@settings(derandomize=True, deadline=None, max_examples=20, database=None, phases=[Phase.generate])
@given(
    past=draw_orders(0, 7),
    futures=st.tuples(draw_orders(8, 12), draw_orders(8, 12)),
    cutoff_hour=st.sampled_from([0, 12]),
    formats=st.tuples(*[st.sampled_from(FORMATS)] * 2, st.sampled_from([name for name in FORMATS if name != "csv"])),
)
def test_rows_at_or_after_the_cutoff_change_nothing(tmp_path_factory, past, futures, cutoff_hour, formats):
    directory, cutoff = tmp_path_factory.mktemp("tables"), make_time(8, cutoff_hour)
    first_order = {"user": 0, "at": START, "total": 1, "refund_delay": 1}

    def build_records(future, variant):
        future = [order | {"at": max(order["at"], cutoff)} for order in future]
        orders = pl.DataFrame([first_order, *past, *future]).with_row_index("order")
        refunded_at = pl.col("at") + pl.duration(days="refund_delay")
        is_pending = refunded_at >= cutoff
        orders = orders.with_columns(
            refunded_at=refunded_at + pl.duration(hours=is_pending * variant * 30),
            refund=pl.col("total") + is_pending * variant,
        ).drop("refund_delay")
        lines = convert_table(orders.select("order", "total", at="refunded_at"), formats[0], directory)
        orders = convert_table(orders, formats[0], directory)
        snapshots = rf.snapshots(
            orders,
            entity="user",
            time="at",
            at=[make_time(day, cutoff_hour) for day in (2, 5, 6, 8)],
            horizon="3d",
            until=make_time(20),
            labels={"spend": pl.col("total").sum()},
        )
        snapshots = convert_table(snapshots, formats[1], directory)
        lines = rf.Related(lines, on="order", time="at")
        records = rf.nest(
            snapshots,
            orders=rf.Related(orders, on="user", time="at", last=3, columns=["at", "refunded_at"], lines=lines),
            recent=rf.Related(orders, on="user", time="at", within="3d", known_at={"total": "1d"}, columns=["total"]),
            earlier=rf.Related(snapshots, on="user", time="as_of"),
        )
        latest = rf.Related(orders, on="user", time="at", one=True, known_at={"refund": "refunded_at"})
        records = rf.nest(convert_table(records, formats[2], directory), latest=latest)
        assert ColumnRoles.read(records).labels == ("spend",)
        rows = records.drop_columns("spend").to_pylist()
        return [row for row in rows if datetime.fromisoformat(str(row["as_of"])) <= cutoff]

    expected = build_records(futures[0], 0)
    assert any(len(record["orders"]) for record in expected)
    assert build_records(futures[1], 1) == expected


@pytest.fixture(scope="module")
def orders():
    rng = np.random.default_rng(0)
    times = [make_time(0, int(hour)) for hour in rng.integers(2400, size=60)]
    return pl.DataFrame({"user": rng.integers(5, size=60), "at": times, "total": rng.integers(1, 9, 60)})


@pytest.fixture(scope="module")
def snapshots(orders):
    labels = {"churned": pl.len() == 0, "spend": pl.col("total").sum()}
    return rf.snapshots(orders, entity="user", time="at", every="10d", horizon="20d", labels=labels)


@pytest.mark.parametrize("format_name", FORMATS)
def test_roles_survive_conversion(snapshots, format_name, tmp_path):
    train, test = rf.split(convert_table(snapshots, format_name, tmp_path))
    assert ColumnRoles.read(train) == ColumnRoles("as_of", ("user",), "20d", ("churned", "spend"))
    assert [len(train), len(test)] == [len(side) for side in rf.split(snapshots)]


def test_roles_are_read_from_frames_and_merged_by_joins(orders, snapshots):
    assert (
        ColumnRoles.read(snapshots.to_pandas())
        == ColumnRoles.read(snapshots.to_pylist())
        == ColumnRoles.read(snapshots)
    )
    assert ColumnRoles.read(snapshots.select(["as_of", "spend"])).labels == ("spend",)
    other = rf.snapshots(orders, entity="user", time="at", every="10d", horizon="1mo", labels={"count": "count(*)"})
    roles = ColumnRoles.read(pl.DataFrame(snapshots).join(pl.DataFrame(other), on=["user", "as_of"]).to_arrow())
    assert (roles.horizon, sorted(roles.labels)) == ("1mo", ["churned", "count", "spend"])


def test_roles_record_history_limits_and_future_columns(orders, snapshots):
    orders = orders.with_columns(due=pl.col("at") + timedelta(days=30))
    history = rf.Related(orders, on="user", time="at", last=2, within="9d", future="due")
    user = rf.Related({"user": 1}, on="user", one=True, history=history)
    roles = ColumnRoles.read(rf.nest(snapshots, profile=user))
    assert roles.lists == (ListRoles(("profile_history",), "at", 2, "9d"),)
    assert roles.future == (("profile_history", "due"),)


def test_a_lost_cutoff_is_an_error(orders, snapshots):
    frame = pl.DataFrame(snapshots)
    for root in (frame.select("user", "as_of"), frame.with_columns(day="as_of").drop("as_of")):
        for time in ("at", None):
            with pytest.raises(SchemaError, match="cutoff=False"):
                rf.nest(root, orders=rf.Related(orders, on="user", time=time))
    records = rf.nest(frame.head(1), cutoff=False, orders=rf.Related(orders, on="user", time="at"))
    assert len(records["orders"][0]) == (orders["user"] == frame["user"][0]).sum()
    assert len(rf.nest(frame.clear(), orders=rf.Related(orders, on="user", time="at", within="9d"))) == 0


def test_an_untimed_table_with_later_timestamps_is_an_error():
    rows = [{"at": make_time(1, 5), "total": 1}, {"at": make_time(9, 5), "total": 2}]
    with pytest.raises(DataError, match=r"Row 1 of items would reveal the future: its 'at'.*time=False"):
        nest_items(rows, make_time(5), columns=["total"])
    assert nest_items(rows, make_time(10)) == nest_items(rows, make_time(5), future=["at"]) == rows
    assert nest_items(rows, make_time(5), time=False) == [rows[0], {"at": None, "total": 2}]


@pytest.mark.parametrize(
    "convert_time",
    [
        lambda time: time,
        datetime.date,
        datetime.isoformat,
        lambda time: time.strftime("%d.%m.%Y %H:%M"),
        lambda time: time.replace(tzinfo=BERLIN),
        lambda time: int(time.replace(tzinfo=UTC).timestamp() * 1000),
    ],
)
def test_later_timestamps_in_an_item_are_hidden(convert_time):
    past, future = convert_time(make_time(2, 5)), convert_time(make_time(5, 12))
    row = {"at": make_time(1, 5), "paid_at": past, "refunded_at": future, "due_at": future, "id": 1_900_000_000}
    items = nest_items([row | {"details": {"closed_at": future, "n": 1}}], make_time(5, 12), time="at", future="due_at")
    assert items == [row | {"refunded_at": None, "details": {"closed_at": None, "n": 1}}]


def test_an_embedded_list_with_later_items_is_an_error():
    rows = [{"at": make_time(1, 5), "shipments": [{"at": make_time(2, 5)}, {"at": make_time(7, 5)}]}]
    with pytest.raises(DataError, match=r"'shipments\.at'.*as a Related table"):
        nest_items(rows, make_time(5), time="at")
    assert nest_items(rows, make_time(8), time="at") == rows


@pytest.mark.parametrize("zone", [None, BERLIN])
@pytest.mark.parametrize("format_name", ["arrow", "csv", "jsonl"])
def test_a_row_dated_by_day_is_visible_once_the_day_has_ended(zone, format_name, tmp_path):
    days = pa.table({"day": [make_time(day).replace(tzinfo=zone) for day in range(3)], "sales": [0, 1, 2]})
    root = [{"as_of": make_time(day, hour).replace(tzinfo=zone)} for day, hour in [(1, 0), (1, 23), (2, 0)]]
    related = rf.Related(convert_table(days, format_name, tmp_path), on=[], time="day", within="1d", columns=["sales"])
    assert rf.nest(root, cutoff="as_of", days=related)["days"].to_pylist() == [[{"sales": n}] for n in (0, 0, 1)]


def test_midnight_among_exact_times_is_exact():
    rows = [{"at": make_time(0, 7)}, {"at": make_time(0)}, {"at": make_time(1)}]
    assert nest_items(rows, make_time(1, 1), time="at") == [rows[1], rows[0], rows[2]]
    assert nest_items(rows, make_time(1, 1), time="at", within="1d") == [rows[0], rows[2]]
    items = nest_items([row | {"n": 1} for row in rows], make_time(1, 1), time="at", known_at={"n": "1d"})
    assert [item["n"] for item in items] == [1, None, None]


def test_a_date_on_the_day_of_the_cutoff_is_in_the_label_window():
    events = [{"user": 1, "day": date(2024, 1, day)} for day in (1, 2, 9)]
    options = {"entity": "user", "time": "day", "horizon": "1d", "labels": {"count": pl.len()}}
    records = rf.nest(
        rf.snapshots(events, at=[make_time(1, 12)], **options), past=rf.Related(events, "user", time="day")
    )
    assert (records["count"][0].as_py(), len(records["past"][0])) == (1, 1)


def test_labels_of_earlier_snapshots_appear_when_their_horizon_closes(snapshots):
    earlier = rf.Related(snapshots, on="user", time="as_of")
    records = rf.nest(snapshots, earlier=earlier, last=rf.Related(snapshots, on="user", time="as_of", one=True))
    spend = {(row["user"], row["as_of"]): row["spend"] for row in snapshots.to_pylist()}
    for record in records.to_pylist():
        closed = record["as_of"] - timedelta(days=20)
        assert record["last_spend"] == spend.get((record["user"], closed))
        for item in record["earlier"]:
            assert item["spend"] == (spend[record["user"], item["as_of"]] if item["as_of"] <= closed else None)


def test_one_takes_the_newest_known_value_within_its_window():
    scores = [
        {"user": 1, "at": make_time(day, 1), "written": make_time(lag, 1), "score": day}
        for day, lag in [(0, 0), (1, 9), (2, 9)]
    ]
    root = [{"user": 1, "as_of": make_time(day)} for day in (3, 5, 10)]
    latest = rf.Related(scores, on="user", time="at", within="4d", one=True, known_at={"score": "written"})
    records = rf.nest(root, cutoff="as_of", latest=latest)
    assert records["latest_score"].to_pylist() == [0, None, None]
    assert records["latest_at"].to_pylist() == [make_time(2, 1), make_time(2, 1), None]


@pytest.mark.parametrize("size", [0, 1, 16, 37])
def test_find_last_below_equals_a_plain_loop(size):
    rng = np.random.default_rng(size)
    values, stops, bounds = rng.integers(30, size=size), rng.integers(size + 1, size=300), rng.integers(9, size=300)
    expected = [
        max((i for i in range(stop) if values[i] < bound), default=-1)
        for stop, bound in zip(stops, bounds, strict=True)
    ]
    assert find_last_below(values, stops, bounds).tolist() == expected


@pytest.mark.parametrize("format_name", ["arrow", "jsonl"])
def test_durations_follow_the_local_calendar(format_name, tmp_path):
    first = datetime(2024, 1, 20, 0, 30, tzinfo=BERLIN)
    events = [{"user": 1, "at": first + timedelta(days=day)} for day in range(120)]
    snapshots = rf.snapshots(events, entity="user", time="at", every="1mo", horizon="1mo", labels={"count": pl.len()})
    assert snapshots["count"].to_pylist() == [29, 31, 30]
    events = convert_table(pa.Table.from_pylist(events), format_name, tmp_path)
    records = rf.nest(
        convert_table(snapshots, format_name, tmp_path), past=rf.Related(events, "user", time="at", within="1mo")
    )
    assert [len(items) for items in records["past"]] == [12, 29, 31]


def test_integer_steps():
    readings = [{"engine": 1, "cycle": cycle} for cycle in (30, 2, 10, 19, 9)]
    snapshots = rf.snapshots(readings, entity="engine", time="cycle", every=10, horizon=10, labels={"count": pl.len()})
    records = rf.nest(snapshots, past=rf.Related(readings, on="engine", time="cycle", within=8))
    assert drop_roles_columns(records).to_pylist() == [
        {"engine": 1, "as_of": 10, "count": 2, "past": [{"cycle": 2}, {"cycle": 9}]},
        {"engine": 1, "as_of": 20, "count": 0, "past": [{"cycle": 19}]},
    ]
    assert [side["as_of"].to_pylist() for side in rf.split(records)] == [[10], [20]]
    with pytest.raises(SchemaError, match=r"within='8d' does not suit.*number of steps"):
        rf.nest(snapshots, past=rf.Related(readings, on="engine", time="cycle", within="8d"))


@pytest.mark.parametrize("units_per_second", [1, 1.0, 10**3, 10**6, 10**9])
@pytest.mark.parametrize("cutoff", [1_700_000_000, datetime.fromtimestamp(1_700_000_000, BERLIN)])
def test_unix_time_in_any_unit(units_per_second, cutoff):
    rows = [{"at": (1_700_000_000 + seconds) * units_per_second} for seconds in (-61, -60, -1, 0)]
    assert nest_items(rows, cutoff, time="at", within="1m") == rows[1:3]


def test_fixed_offset_zones_and_nanoseconds(tmp_path):
    times = pa.array([make_time(day, 1) for day in range(5)]).cast(pa.timestamp("ns", "+05:30"))
    pq.write_table(pa.table({"user": [1] * 5, "at": times}), path := tmp_path / "events.parquet")
    labels = {"hour": pl.col("at").dt.hour().max()}
    snapshots = rf.snapshots(path, entity="user", time="at", every="1d", horizon="1d", labels=labels)
    records = rf.nest(snapshots, past=rf.Related(path, on="user", time="at"))
    assert [time.hour for time in records["as_of"].to_pylist()] == [0, 0, 0]
    assert records["hour"].to_pylist() == [6, 6, 6]
    assert records.to_pandas()["past"][0][0]["at"] == make_time(0, 1).replace(tzinfo=UTC)
