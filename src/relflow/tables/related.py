"""The declaration of one join for `nest`."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Literal, NamedTuple

from relflow.errors import SchemaError, suggest_name
from relflow.tables.durations import Duration, parse_duration
from relflow.tables.time_index import as_column_names

OPTION_NAMES = ("time", "within", "last", "known_at", "future", "columns", "one", "aggregates")
STATISTICS = ("count", "recency", "sum", "mean", "std", "min", "max")


class Aggregate(NamedTuple):
    statistic: str
    column: str | None
    window: str | None


def parse_aggregate(name: str, given: str | Sequence[Duration | None], has_time: bool) -> Aggregate:
    statistic, column, window = [*([given] if isinstance(given, str) else given), None, None, None][:3]
    option = f"aggregates[{name!r}]={given!r}"
    if statistic not in STATISTICS or not isinstance(column, str | None):
        raise SchemaError(f"{option} must be (statistic, column, window), with a statistic among {STATISTICS}.")
    if (column is None and statistic not in ("count", "recency")) or (column and statistic == "recency"):
        raise SchemaError(f'{option}: "recency" takes no column, and all other statistics but "count" need one.')
    if (window is not None or statistic == "recency") and not has_time:
        raise SchemaError(f"{option} needs time=, the column that says when each row happened.")
    return Aggregate(str(statistic), column, None if window is None else parse_duration(window, option))


class Related:
    """A table whose rows belong to those of another, for `nest`.

    Args:
        table: Any source of data.
        on: The key: a column, several, or `{parent's column: this table's column}`. `[]` joins by time alone.
        time: The column that says when each row happened: only rows before the cutoff are kept. `False` declares
            that the rows never change.
        within: Keep only rows at most this long before the cutoff, such as `"365d"`.
        last: Keep only this many of the newest rows.
        known_at: `{column: when}` hides a column until a time held in another column, or a duration after `time`.
        future: Timestamp columns that are known in advance, such as a due date. Others are null until they are past.
        columns: The columns to keep. By default, all but the key.
        one: Put the one matching row's columns on the parent, as `<name>_<column>`. With `time`, the newest values.
        aggregates: `{name: (statistic, column, window)}` adds `<list's name>_<name>` to the parent, computed from all
            rows before the cutoff, whatever `last` and `within`. The column and the window may be left out.
        **children: Tables related to this one, by the name of the list that each becomes.
    """

    def __init__(
        self,
        table: object,
        /,
        on: str | Sequence[str] | Mapping[str, str],
        *,
        time: str | Literal[False] | None = None,
        within: Duration | None = None,
        last: int | None = None,
        known_at: Mapping[str, Duration] | None = None,
        future: str | Sequence[str] = (),
        columns: Sequence[str] | None = None,
        one: bool = False,
        aggregates: Mapping[str, str | Sequence[Duration | None]] | None = None,
        **children: Related,
    ) -> None:
        check_related(children, OPTION_NAMES)
        if not (time is None or time is False or isinstance(time, str)):
            raise SchemaError(f"time={time!r} must be a column name, or False for a table that never changes.")
        if within is not None and not time:
            raise SchemaError("within= needs time=, the column that says when each row happened.")
        if last is not None and (isinstance(last, bool) or not isinstance(last, Integral) or last < 1 or one):
            raise SchemaError(f"last={last!r} must be a positive integer, and cannot be combined with one=True.")
        if not isinstance(known_at, Mapping | None):
            raise SchemaError(f"known_at={known_at!r} must map columns to times, as in {{'refund': 'refunded_at'}}.")
        has_keys = not (isinstance(on, list | tuple | Mapping) and not on)
        if not (has_keys or time):
            raise SchemaError(f"on={on!r} joins by time alone, which needs time=. Pass it, or name a key column.")
        self.table = table
        self.parent_keys = as_column_names(on, "on") if has_keys else []
        self.keys = as_column_names(on.values(), "on") if isinstance(on, Mapping) and on else self.parent_keys
        self.time = time or None
        self.is_static = time is False
        self.within = None if within is None else parse_duration(within, "within")
        self.last = None if last is None else int(last)
        self.known_at = dict(known_at or {})
        self.future = as_column_names(future, "future") if future else []
        self.columns = None if columns is None else as_column_names(columns, "columns")
        self.one = one
        if not isinstance(aggregates, Mapping | None):
            raise SchemaError(
                f"aggregates={aggregates!r} must be a dict such as {{'spend': ('sum', 'amount', '30d')}}."
            )
        self.aggregates = {name: parse_aggregate(name, given, bool(time)) for name, given in (aggregates or {}).items()}
        self.children = children
        if conflicts := self.known_at.keys() & {*self.keys, time}:
            raise SchemaError(
                f"known_at cannot hide {conflicts.pop()!r}, which decides whether a row is listed at all. "
                "Pass the time at which it became known as time=."
            )
        if time in self.future:
            raise SchemaError(
                f"future cannot name {time!r}, the time column: only rows before the cutoff are kept. "
                "Pass the time at which each row was written as time=, or time=False."
            )


def check_related(keywords: Mapping[str, object], option_names: Sequence[str]) -> None:
    """Raise `SchemaError` for a keyword argument that is not a `Related`, such as a misspelt option."""
    for name, value in keywords.items():
        if not isinstance(value, Related):
            advice = suggest_name(name, option_names) or f" To join a table, write {name}=Related(table, on=...)."
            raise SchemaError(f"{name!r} is neither an option nor a Related.{advice}")
