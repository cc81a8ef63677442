"""Descriptions of features. They are plain data: a fit chooses them, and the pipeline's file stores them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from relflow.pipeline.featurization.paths import Anchor, HistoryPath, Link

type Operation = Literal[
    "number",  # The column itself.
    "category",  # The index of the column's label.
    "equals",  # Whether the column has the label `argument`.
    "exceeds",  # Whether the column is greater than the number `argument`.
    "product",  # The column times the column `argument`.
    "age",  # The time from the column's timestamp to the cutoff or, in a history, to the row's own time.
    "hour",  # The hour of day of the column's timestamp, or with no column of the cutoff.
    "weekday",
    "day_of_year",
    "date",
    "gap",  # The time since the previous row of the history.
    "new_day",  # Whether the row is the history's first of its day.
    "new_key",  # Whether the row is the history's first with its value of the foreign key `column`.
]
type Statistic = Literal[
    "value",  # The anchor's own value.
    "idle_time",  # The time since the anchor's newest child in any table.
    "same_row",  # Whether the anchor is the same row as `other_anchor`.
    "mean_label",  # The mean of the entity's own labels in the last `window.rows` horizons.
    "earlier_label",  # The entity's own label at `window.rows` horizons before the cutoff.
    "sum",  # With no value, this and the statistics down to `active_periods` count rows.
    "rate",  # The sum per unit of time since the first row.
    "share",  # The sum in the window over the sum in the whole history.
    "per_parent",  # The sum over the number of rows at the first `parent_depth` links of the path.
    "period_median",  # The median of the sums in the last eight windows of this length.
    "active_periods",  # How many of the last eight windows of this length have a nonzero sum.
    "mean",
    "trend",  # The mean in the window minus the mean in the whole history.
    "std",
    "min",
    "max",
    "last",  # The value of the `window.rows`-th newest row.
    "age",  # The time since the `window.rows`-th newest row, or with no window since the first.
    "span",  # The time from the first row to the newest.
    "tenure",  # The time from the anchor's creation to the newest row.
    "overdue",  # The time since the newest row over the mean gap between rows.
    "coverage",  # The share of the window's newest rows that have a child through `child_link` by the cutoff.
]


@dataclass(frozen=True)
class Value:
    """A number for each row of a table, from its own `column` or from that of its parent through `via`."""

    operation: Operation
    column: str = ""
    argument: str = ""
    via: Link | None = None

    def __str__(self) -> str:
        column = f"{self.via.columns[0]}.{self.column}" if self.via else self.column
        forms = {
            "equals": f"{column}={self.argument}",
            "exceeds": f"{column}>{self.argument}",
            "product": f"{column}*{self.argument}",
        }
        if self.operation in ("number", "category"):
            return column
        return forms.get(self.operation, f"{self.operation} of {column}" if column else self.operation)


@dataclass(frozen=True)
class Window:
    """The rows from `start` to `stop` time units before the cutoff, or the `rows` newest. By default, all of them."""

    start: int = 0
    stop: int = 0
    rows: int = 0


@dataclass(frozen=True)
class Feature:
    anchor: Anchor
    statistic: Statistic
    value: Value | None = None
    path: HistoryPath | None = None
    window: Window = Window()
    parent_depth: int = 0
    child_link: Link | None = None
    other_anchor: Anchor | None = None

    @property
    def is_categorical(self) -> bool:
        return self.value is not None and self.value.operation == "category"

    @property
    def table(self) -> str:
        """The table that the feature's value comes from."""
        if self.value is not None and self.value.via is not None:
            return str(self.value.via.parent)
        return self.path.table if self.path else self.anchor.table or self.anchor.entity_table

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns of `table` that it reads, besides keys and the row's time."""
        if self.value is None or not self.value.column:
            return ()
        return (self.value.column, self.value.argument) if self.value.operation == "product" else (self.value.column,)

    def format_name(self, format_duration: Callable[[int], str]) -> str:
        """Return a name such as `customer < orders.customer: sum(amount) in 30d`, which is unique in a pipeline."""
        statistic: str = "count" if self.statistic == "sum" and self.value is None else self.statistic
        argument = self.value or self.child_link or self.other_anchor
        text = str(argument) if statistic == "value" else f"{statistic}({argument})" if argument else statistic
        if self.path and self.parent_depth:
            text += f" by {self.path.links[self.parent_depth - 1]} at depth {self.parent_depth}"
        if self.window.start:
            text += f" in {format_duration(self.window.start)}"
            text += f" to {format_duration(self.window.stop)}" if self.window.stop else ""
        text += f" [{self.window.rows}]" if self.window.rows else ""
        return f"{self.anchor} < {self.path}: {text}" if self.path else f"{self.anchor}: {text}"
