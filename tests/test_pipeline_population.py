"""Which entities of an undated table get a label at a cutoff."""

import numpy as np
import polars as pl
import pytest

import relflow as rf
from relflow.pipeline.featurization.store import ColumnStore
from relflow.pipeline.featurization.time_axis import TimeAxis
from relflow.pipeline.labels import TaskRows


@pytest.mark.parametrize(("customer_count", "labelled_count"), [(10, 4), (20, 20)])
def test_table_derived_from_events_has_no_label_before_the_first_event(customer_count, labelled_count):
    orders = pl.DataFrame({"customer_id": range(10), "step": range(10)})
    database = rf.Database(
        {
            "customers": rf.Table(pl.DataFrame({"customer_id": range(customer_count)}), "customer_id", False),
            "orders": rf.Table(orders, None, "step", {"customer_id": "customers"}),
        }
    )
    task = rf.Task("customers", "churned", "3i", events="orders", label=pl.len() == 0)
    rows = TaskRows(task, ColumnStore.create(database, TimeAxis(is_calendar=False), {}))
    assert rows.build_labels(np.array([4]), seed=0)["customer_id"].to_list() == list(range(labelled_count))
    assert len(rows.select_population(4)) == customer_count
