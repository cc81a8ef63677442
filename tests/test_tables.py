"""Records from tables: compared with plain loops, and checked on the inputs that commonly leak."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from table_helpers import (
    EVENTS,
    QUICK,
    ROOT,
    SECOND,
    TIMESTAMP,
    build_records,
    days,
    draw_rows,
    get_column,
    get_item_values,
    keys,
    limits,
    make_chunked_table,
    make_day,
    make_orders,
    nest_events,
    nullable_days,
    snapshot_events,
)

from relflow import tables as rf
from relflow.errors import DataError, LimitError, SchemaError
from relflow.tables.roles import ColumnRoles, ListRoles, drop_roles_columns


@pytest.fixture
def orders():
    return make_orders()


@QUICK
@given(
    roots=draw_rows(user=keys, as_of=days),
    orders=draw_rows(buyer=keys, order=keys, at=nullable_days, refund=st.integers(0, 99), settled=nullable_days),
    lines=draw_rows(order=keys, at=nullable_days, n=st.integers(0, 99)),
    timed=st.booleans(),
    within=limits,
    last=limits,
    last_lines=limits,
)
def test_nest_equals_a_plain_loop(roots, orders, lines, timed, within, last, last_lines):
    def get_lines(order):
        matches = [line for line in lines if line["order"] == order["order"] is not None and line["at"]]
        return sorted(matches, key=lambda line: line["at"])

    def get_time(order):
        return order["at"] if timed else min((line["at"] for line in get_lines(order)), default=None)

    expected = []
    for root in roots:
        cutoff = root["as_of"]
        begin = cutoff - timedelta(days=within) if timed and within else datetime.min
        matches = [
            o
            for o in orders
            if o["buyer"] == root["user"] is not None and get_time(o) and begin <= get_time(o) < cutoff
        ]
        items = []
        for order in sorted(matches, key=get_time)[-(last or 99) :]:
            item = {name: order[name] for name in ("order", "at", "refund", "settled")}
            if not (order["settled"] and order["settled"] < cutoff):
                item |= {"refund": None, "settled": None}
            seen = [{"at": line["at"], "n": line["n"]} for line in get_lines(order) if line["at"] < cutoff]
            items.append(item | {"lines": seen[-(last_lines or 99) :]})
        expected.append(root | {"orders": items})

    records = rf.nest(
        make_chunked_table(roots, user=pa.int8(), as_of=TIMESTAMP),
        cutoff="as_of",
        orders=rf.Related(
            make_chunked_table(
                orders, buyer=pa.uint64(), order=pa.int32(), at=TIMESTAMP, refund=pa.int64(), settled=TIMESTAMP
            ),
            on={"user": "buyer"},
            time="at" if timed else None,
            within=f"{within}d" if timed and within else None,
            last=last,
            known_at={"refund": "settled"},
            lines=rf.Related(
                make_chunked_table(lines, order=pa.int64(), at=TIMESTAMP, n=pa.int64()),
                on="order",
                time="at",
                last=last_lines,
            ),
        ),
    )
    records.validate(full=True)
    assert drop_roles_columns(records).to_pylist() == expected


def test_an_event_is_history_or_label_and_never_both():
    times = [make_day(10) - SECOND, make_day(10), make_day(10) + SECOND, make_day(20)]
    events = pa.table({"user": [1] * 4, "at": times, "n": [0, 1, 2, 3]})
    labels = {"window": pl.col("n").implode(), "wait": (pl.col("at").max() - pl.col("as_of").first())}
    snapshots = rf.snapshots(
        events, entity="user", time="at", start=make_day(10), every="10d", horizon="10d", labels=labels
    )
    records = rf.nest(snapshots, cutoff="as_of", events=rf.Related(events, on="user", time="at"))
    assert get_item_values(records, "events", "n") == [[0]]
    assert get_column(records, "window") == [[1, 2]]
    assert get_column(records, "wait") == [SECOND]


def test_later_rows_and_entities_change_no_earlier_record(orders):
    newcomer = pl.DataFrame({"user": [99], "at": [make_day(250)], "amount": [1]})
    early, full = (
        build_records(orders.filter(pl.col("at") < make_day(200))),
        build_records(pl.concat([orders, newcomer])),
    )
    assert 99 in get_column(full, "user")
    assert 0 < len(early) < len(full)
    assert full[: len(early)].equals(early)
    assert get_column(full, "as_of")[len(early)] > get_column(early, "as_of")[-1]


def test_scoring_records_equal_training_records(orders):
    training = build_records(orders)
    moment = get_column(training, "as_of")[-1]
    today = rf.snapshots(orders, entity="user", time="at", at=moment.isoformat())
    scoring = rf.nest(today, orders=rf.Related(orders, on="user", time="at"))
    expected = drop_roles_columns(training[-len(scoring) :]).drop_columns(["churned", "spend"])
    assert drop_roles_columns(scoring).equals(expected)


def test_an_untimed_row_appears_with_its_first_timed_descendant():
    root = pa.table({"user": [1, 1, 1], "as_of": [make_day(150), make_day(0), make_day(150)]})
    uses = rf.Related(pa.table({"card": [5], "at": [make_day(70)]}), on="card", time="at")
    cards = rf.Related(pa.table({"account": [3, 4], "card": [5, 6]}), on="account", uses=uses)
    accounts = rf.Related(pa.table({"user": [1, 1], "account": [4, 3]}), on="user", cards=cards)
    tags = rf.Related(pa.table({"user": [1], "tag": ["gold"]}), on="user")
    records = rf.nest(root, cutoff="as_of", accounts=accounts, tags=tags)
    june = [{"account": 3, "cards": [{"card": 5, "uses": [{"at": make_day(70)}]}]}]
    assert get_column(records, "accounts") == [june, [], june]
    assert get_item_values(records, "tags", "tag") == [["gold"]] * 3


@pytest.mark.parametrize("cutoff", [datetime(2024, 1, 1, 10, tzinfo=ZoneInfo("Asia/Tokyo")), "2024-01-01T10:00+09:00"])
def test_zones_compare_as_instants_and_never_with_naive_times(cutoff):
    instant = make_day(0).replace(tzinfo=UTC)
    events = pa.table({"user": [1, 1], "at": pa.array([instant - SECOND, instant], pa.timestamp("ns", "UTC"))})
    related = rf.Related(events, on="user", time="at")
    records = rf.nest([{"user": 1, "as_of": cutoff}], cutoff="as_of", events=related)
    assert get_item_values(records, "events", "at") == [[instant - SECOND]]
    with pytest.raises(DataError, match=r"'at' of events has a time zone.*'as_of' of the root table has none"):
        rf.nest([{"user": 1, "as_of": make_day(0)}], cutoff="as_of", events=related)
    with pytest.raises(DataError, match="at= has none"):
        rf.snapshots(events, entity="user", time="at", at=make_day(3))


def test_an_outcome_is_null_until_its_delay_has_passed():
    root = pa.table({"user": [1, 1], "as_of": [make_day(30), make_day(30) + SECOND]})
    loans = pa.table({"user": [1], "at": [make_day(0)], "late": [True], "collector": [4]})
    collector = rf.Related([{"collector": 4, "name": "north"}], on="collector", one=True)
    related = rf.Related(loans, on="user", time="at", known_at={"late": "30d", "collector": "30d"}, by=collector)
    records = rf.nest(root, cutoff="as_of", loans=related)
    assert get_item_values(records, "loans", "late") == [[None], [True]]
    assert get_item_values(records, "loans", "by_name") == [[None], ["north"]]


def test_an_untimed_row_waits_for_the_key_to_its_children():
    uses = rf.Related([{"card": 5, "at": make_day(0)}], on="card", time="at")
    links = rf.Related(
        [{"user": 1, "card": 5, "linked": make_day(2)}], on="user", known_at={"card": "linked"}, uses=uses
    )
    records = rf.nest([{"user": 1, "as_of": make_day(n)} for n in (1, 3)], cutoff="as_of", links=links)
    assert get_item_values(records, "links", "card") == [[], [5]]


def test_one_row_lookups():
    lines = pa.table({"user": [1, 1], "sku": ["b", "z"]})
    product = rf.Related(pa.table({"sku": ["a", "b"], "kind": ["tea", "jam"]}), on="sku", one=True)
    prices = pa.table({"sku": ["b"] * 3, "from": [make_day(9), make_day(1), make_day(3)], "eur": [9, 1, 3]})
    price = rf.Related(prices, on="sku", time="from", one=True, columns=["eur"])
    related = rf.Related(lines, on="user", product=product, price=price)
    assert get_column(rf.nest([{"user": 1, "as_of": make_day(5)}], cutoff="as_of", lines=related), "lines") == [
        [{"sku": "b", "product_kind": "jam", "price_eur": 3}, {"sku": "z", "product_kind": None, "price_eur": None}]
    ]
    with pytest.raises(DataError, match=r"row 1 repeats the key \{'sku': 'b'\}"):
        rf.nest(lines, price=rf.Related(prices, on="sku", one=True))


def test_plain_join_on_several_keys_of_other_types():
    root = pd.DataFrame({"shop": pd.Categorical(["x", "y", "x", "x"]), "id": [1.0, 1.0, None, 1.5]})
    items = pl.LazyFrame({"shop": ["y", "x", "x", "x"], "id": [1, 1, None, 1], "n": [0, 1, 2, 3]})
    records = rf.nest(root, items=rf.Related(items, on=["shop", "id"]))
    assert get_item_values(records, "items", "n") == [[1, 3], [0], [], []]
    assert ColumnRoles.read(records) == ColumnRoles()


def test_ties_keep_the_order_of_a_large_table():
    rng = np.random.default_rng(0)
    users, ticks = rng.integers(3, size=200_000), rng.integers(4, size=200_000)
    events = pa.table({"user": users, "at": pa.array(ticks + 1, TIMESTAMP), "n": np.arange(len(users))})
    records = rf.nest(pa.table({"user": [0, 1, 2]}), cutoff=False, events=rf.Related(events, on="user", time="at"))
    assert np.array_equal(records["events"].chunk(0).flatten().field("n"), np.lexsort((ticks, users)))


def test_last_never_expands_a_long_history():
    # Pairing every cutoff with every event would make ten billion rows.
    size = 100_000
    events = pa.table(
        {"user": np.zeros(size, int), "at": pa.array(np.arange(size) + 1, TIMESTAMP), "n": np.arange(size)}
    )
    records = rf.nest(events, cutoff="at", past=rf.Related(events, on="user", time="at", last=1))
    assert get_item_values(records[-2:], "past", "n") == [[size - 3], [size - 2]]
    with pytest.raises(LimitError, match=r"past would have 4,999,950,000 rows.*last="):
        rf.nest(events, cutoff="at", past=rf.Related(events, on="user", time="at"))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nest_events(time="plced"), SchemaError, "events has no column 'plced'. Did you mean 'placed'"),
        (lambda: nest_events(cutoff="asof"), SchemaError, "Did you mean 'as_of'"),
        (lambda: nest_events(withn="3d"), SchemaError, "Did you mean 'within'"),
        (lambda: nest_events(within="3 days"), SchemaError, "within='3 days' is not a positive duration"),
        (lambda: nest_events(within="3d", cutoff=False), SchemaError, "need a cutoff"),
        (lambda: nest_events(within="3d", time=None), SchemaError, "needs time="),
        (lambda: nest_events(within="9999999999d"), SchemaError, "limit of 1,000 years"),
        (lambda: nest_events(last=0), SchemaError, "last=0"),
        (lambda: nest_events(known_at={"amont": "3d"}), SchemaError, "Did you mean 'amount'"),
        (lambda: nest_events(known_at={"placed": "3d"}), SchemaError, "cannot hide 'placed'"),
        (lambda: nest_events(time="amount"), DataError, "'amount' of events holds integer steps, not times"),
        (lambda: nest_events(root=[{"user": "1", "as_of": make_day(0)}]), DataError, "never match"),
        (lambda: nest_events(root=[{"user": 1, "as_of": t} for t in ("2024-01-01", "")]), DataError, "null in row 1"),
        (
            lambda: nest_events(root=[{"user": 1, "as_of": t} for t in ("2024-01-01", "now")]),
            DataError,
            "'now' in row 1",
        ),
        (lambda: nest_events(root=nest_events()), SchemaError, "would replace its parent's column 'events'"),
        (
            lambda: snapshot_events(labels={"big": pl.col("amount") > 1}),
            SchemaError,
            "'big' gives a value for each event",
        ),
        (lambda: snapshot_events(labels={"sum": pl.col("amont").sum()}), SchemaError, "Did you mean 'amount'"),
        (lambda: snapshot_events(labels={"n": len}), SchemaError, "must be a Polars expression or SQL"),
        (lambda: snapshot_events(labels={"user": pl.len()}), SchemaError, "different names"),
        (lambda: snapshot_events(labels={"n": pl.len()}, horizon=None), SchemaError, "needs horizon="),
        (lambda: snapshot_events(horizon="30d"), DataError, "No cutoff"),
        (lambda: snapshot_events(every="1ms"), LimitError, "over 1,000,000 cutoffs"),
        (lambda: rf.split(ROOT, time="as_of", horizon="2d"), DataError, "leaves nothing to train on"),
        (lambda: rf.split([{"at": make_day(0)}] * 3, time="at"), DataError, "same time"),
        (lambda: rf.split(EVENTS, group="user"), DataError, "same user"),
        (lambda: rf.split(EVENTS[:1]), DataError, "at least 2 rows"),
        (lambda: rf.split(EVENTS, fraction=20), SchemaError, "between 0 and 1"),
    ],
)
def test_errors_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_roles_survive_nest_split_and_parquet(orders, tmp_path):
    pq.write_table(rf.split(build_records(orders))[0], tmp_path / "train.parquet")
    train = pq.read_table(tmp_path / "train.parquet")
    assert ColumnRoles.read(train) == ColumnRoles(
        "as_of", ("user",), "30d", ("churned", "spend"), lists=(ListRoles(("orders",), "at"),)
    )
    assert ColumnRoles.read(train.drop_columns(["as_of", "spend", "orders"])) == ColumnRoles(
        None, ("user",), "30d", ("churned",)
    )


@pytest.mark.parametrize(
    ("root_keys", "item_keys", "expected"),
    [
        (["1.1", "1.10"], ["1.10", "1.1"], [[1], [0]]),
        (["12E3", "120E2"], ["120E2"], [[], [0]]),
        (["02134", "2134"], ["2134"], [[], [0]]),
        (["2134", "10001"], ["02134", "10001"], [[], [1]]),
        (["1", "2"], ["2.0", "", "1.0"], [[2], [0]]),
        (["2024-01-31", "2024-02-01"], ["31.01.2024"], [[0], []]),
        (pa.array(["7", "x"]), ["7"], [[0], []]),
        (pa.array([1.5, 2.0]), ["2", "1.50"], [[1], [0]]),
    ],
)
def test_key_types_are_settled_over_both_text_files(root_keys, item_keys, expected, tmp_path):
    def write_keys(name, header, keys):
        (tmp_path / name).write_text(header + "".join(f"\n{key},{index}" for index, key in enumerate(keys)))
        return tmp_path / name

    root = write_keys("root.csv", "key,x", root_keys) if isinstance(root_keys, list) else pa.table({"key": root_keys})
    items = rf.Related(write_keys("items.csv", "KEY,Index", item_keys), on="key", columns=["index"])
    assert get_item_values(rf.nest(root, items=items), "items", "index") == expected


def test_items_have_64_bit_offsets_at_every_depth():
    notes = pa.table({"user": [1], "note": ["a"], "tags": [[{"name": "b"}]]})
    item_type = rf.nest(ROOT, cutoff="as_of", notes=rf.Related(notes, on="user"))["notes"].type.value_type
    assert [field.type for field in item_type] == [
        pa.large_string(),
        pa.large_list(pa.struct({"name": pa.large_string()})),
    ]


@pytest.mark.parametrize(
    ("root_keys", "item_keys"),
    [
        (pa.array([Decimal(10**50), Decimal(1)], pa.decimal256(60, 2)), pa.array([Decimal(2), Decimal(1)])),
        (
            pa.array([Decimal(10**30), Decimal(10**30 + 1)]),
            pa.array([Decimal(1), Decimal(10**30 + 1)], pa.decimal256(50)),
        ),
        (pa.array([b"a" * 16, b"b" * 16], pa.uuid()), pa.array([b"c" * 16, b"b" * 16], pa.uuid())),
        (pa.array([1, 2], pa.timestamp("ns", "+05:30")), pa.array([3, 2], pa.timestamp("ns", "UTC"))),
        (pa.array(["Koln", "K\u00f6ln"]), pa.array(["Bonn", "Ko\u0308ln"])),
    ],
)
def test_nest_and_split_accept_any_key_type(root_keys, item_keys):
    items = rf.Related(pa.table({"key": item_keys, "n": [0, 1]}), on="key")
    records = rf.nest(pa.table({"key": root_keys}), items=items)
    assert get_item_values(records, "items", "n") == [[], [1]]
    assert [len(side) for side in rf.split(records)] == [1, 1]


def test_integer_keys_match_text_with_and_without_a_decimal_point(tmp_path):
    (path := tmp_path / "events.csv").write_text("user,amount\n1,10\n2.0,20\n02,30\n")
    records = rf.nest(pa.table({"user": [1, 2]}), events=rf.Related(path, on="user"))
    assert get_item_values(records, "events", "amount") == [[10], [20]]
