"""The roles of a table's columns follow renames, and pass to no other column."""

import polars as pl
import pytest
from table_helpers import build_records, make_orders

import relflow as rf
from relflow.tables.roles import ColumnRoles


@pytest.fixture(scope="module")
def records():
    return pl.DataFrame(build_records(make_orders()))


@pytest.mark.parametrize("convert", [pl.DataFrame.lazy, pl.DataFrame.to_pandas, pl.DataFrame.to_dicts])
def test_renamed_label_is_not_an_inferred_input(records, convert):
    renamed = records.rename({"spend": "revenue", "as_of": "moment", "churned": "left"})
    inference = rf.infer(convert(renamed), target="left")
    assert set(inference.fields) == {"moment", "left", "orders"}
    assert inference.model().schema.cutoff == "/moment"


def test_split_keeps_its_gap_after_a_rename(records):
    expected = [len(side) for side in rf.split(records)]
    assert sum(expected) < len(records)
    assert [len(side) for side in rf.split(records.rename({"as_of": "moment"}))] == expected


def test_renamed_labels_of_earlier_snapshots_stay_hidden(records):
    snapshots = pl.DataFrame(rf.nest(records.drop("orders")))

    def read_history(table, label):
        nested = rf.nest(snapshots, past=rf.Related(table, on="user", time="as_of"))
        return [[item[label] for item in items] for items in nested["past"].to_pylist()]

    expected = read_history(snapshots, "spend")
    assert None in expected[-1]
    assert read_history(snapshots.drop("churned").rename({"spend": "earlier_spend"}), "earlier_spend") == expected


def test_ambiguous_rename_is_an_error(records):
    with pytest.raises(rf.DataError, match=r"\['revenue'\] where it had the labels \['spend'\]"):
        rf.split(records.drop("orders").rename({"spend": "revenue"}))


def test_column_added_after_dropping_a_label_takes_no_role(records):
    table = records.drop("orders", "spend").with_columns(order_count=records["orders"].list.len()).to_arrow()
    assert ColumnRoles.read(table, follow_renames=True).labels == ("churned",)
    # With no roles column, the roles come from Arrow metadata, and positions prove nothing.
    table = rf.nest(table).select(["user", "as_of", "order_count"])
    assert ColumnRoles.read(table, follow_renames=True).labels == ()
