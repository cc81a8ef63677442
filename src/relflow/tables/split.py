"""Dividing records into a training table and a test table."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from relflow.errors import SchemaError
from relflow.tables.durations import Duration, parse_duration
from relflow.tables.hashing import hash_rows
from relflow.tables.holdout import choose_holdout
from relflow.tables.input_table import InputTable
from relflow.tables.roles import DEFAULT_CUTOFF
from relflow.tables.time_index import as_column_names


def split(
    data: object,
    /,
    *,
    time: str | None = None,
    group: str | Sequence[str] | None = None,
    horizon: Duration | None = None,
    fraction: float = 0.2,
    seed: int = 0,
) -> tuple[pa.Table, pa.Table]:
    """Divide rows into (train, test), each in its original order. A row's side does not depend on that order.

    With neither `time` nor `group`, split by the cutoff that the table remembers, or else by a column `as_of`, or else
    by the remembered entity, or else by a hash of each row's content.

    Args:
        data: Any source of data.
        time: Test on the newest rows by this column.
        group: Test on whole groups, by this column or these columns.
        horizon: The gap to leave in a split by time. By default, the horizon that the table remembers.
        fraction: The share of rows to test on, as nearly as whole moments and groups allow.
        seed: Decides which groups or rows are chosen.
    """
    group_names = [] if group is None else as_column_names(group, "group")
    source = InputTable(data, "the table to split", group_names, [time])
    table, roles = source.table, source.roles
    if time is None and not group_names:
        time = roles.cutoff or (DEFAULT_CUTOFF if DEFAULT_CUTOFF in table.column_names else None)
        group_names = [] if time else list(roles.entity)
    if time is None and horizon is not None:
        raise SchemaError("horizon= is the gap in a split by time. Pass time= too.")
    times = None if time is None else source.read_times(time)
    sides = choose_holdout(
        table.num_rows,
        times=times,
        groups=source.select(group_names) if group_names else None,
        row_hashes=None if time or group_names else hash_rows(table),
        horizon=roles.horizon if horizon is None else parse_duration(horizon, "horizon"),
        zone=roles.zone if times and times.zone else None,
        fraction=fraction,
        seed=seed,
    )
    # Unlike `take`, `filter` works chunk by chunk, so a column may hold over 2 GiB of strings.
    train, test = (roles.attach(table.filter(np.bincount(rows, minlength=table.num_rows) > 0)) for rows in sides)
    return train, test
