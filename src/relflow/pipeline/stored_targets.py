"""Detecting a column of the entity's table that stores the label, and so would predict it from itself."""

import numpy as np
import polars as pl

from relflow.pipeline.databases.database import Database
from relflow.pipeline.task import Task

# A copy of the label must agree with it on this many rows that do not have its most frequent value.
MIN_MINORITY_ROWS = 10
KNOWN_AT_HINT = "To use its earlier values, declare when they become known with known_at"


def list_undelayed_columns(database: Database, name: str) -> list[str]:
    """Return the columns that are visible together with their row, apart from its primary key and times."""
    table = database.tables[name]
    exempt = {table.primary_key, *table.time_columns, *table.known_at}
    return [column for column in table.read().columns if column not in exempt]


def find_target_columns(task: Task, database: Database) -> dict[tuple[str, str], str]:
    """Return `{(table, column): reason}` for the columns of the entity's tables that are named like the target."""
    return {
        (name, column): f"has the name of the target. {KNOWN_AT_HINT}"
        for name in task.get_entity_tables(database).values()
        for column in list_undelayed_columns(database, name)
        if column.casefold() == task.target.casefold()
    }


def find_label_copies(database: Database, name: str, rows: np.ndarray, labels: pl.Series) -> dict[tuple[str, str], str]:
    """Return `{(table, column): reason}` for the columns that equal `labels` at their entity `rows`, -1 if unknown."""
    table, labels = database.tables[name], labels.filter(rows >= 0)
    if labels.dtype.is_nested() or len(labels) - max(labels.unique_counts(), default=0) < MIN_MINORITY_ROWS:
        return {}
    columns = (table.read()[column] for column in list_undelayed_columns(database, name))
    return {
        (name, values.name): f"equals the label in every training row. {KNOWN_AT_HINT}"
        for values in columns
        if values.name not in table.foreign_keys and have_equal_values(values.gather(rows[rows >= 0]), labels)
    }


def have_equal_values(values: pl.Series, labels: pl.Series) -> bool:
    if all(side.dtype.is_numeric() or side.dtype == pl.Boolean for side in (values, labels)):
        return values.cast(pl.Float32).equals(labels.cast(pl.Float32))
    return values.dtype == labels.dtype and values.equals(labels)
