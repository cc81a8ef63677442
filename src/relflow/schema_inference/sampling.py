"""A bounded sample of the records of a whole source."""

import heapq
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from relflow.io.projection import AllColumns
from relflow.io.sources import Part, as_table, get_column_names, is_dynamic_source, iter_parts, open_source
from relflow.io.streams import Stream

SAMPLE_SIZE = 50_000
# Records are sampled in runs, which keeps row counters and adjacent repeats of an id detectable.
BLOCK_SIZE = 500
# A callable source may never end.
MAX_CALLABLE_RECORDS = 1_000_000


def sample_records(data: object, parse_types: dict[str, str]) -> Part:
    """Return about `SAMPLE_SIZE` records from all over `data`, in source order. A smaller source is returned whole."""
    source = open_source(data)
    if isinstance(source, Stream):
        blocks = sample_blocks(iter_parts(source, AllColumns(parse_types)), is_dynamic_source(data))
        if all(isinstance(block, Sequence) for block in blocks):
            return [record for block in blocks for record in block]
        return as_table(lambda: blocks)
    if len(source) <= SAMPLE_SIZE:
        return source
    starts = np.linspace(0, len(source) - BLOCK_SIZE, SAMPLE_SIZE // BLOCK_SIZE, dtype=int)
    return take_records(source, (starts[:, None] + np.arange(BLOCK_SIZE)).ravel())


def sample_blocks(parts: Iterator[Part], may_be_endless: bool) -> list[Part]:
    """Reservoir-sample blocks of records. A part that first populates a column always contributes a block."""
    rng = np.random.default_rng(0)
    reservoir: list[tuple[float, int, Part]] = []  # A min-heap of (priority, source position, block).
    seen_columns: set[str] = set()
    position = record_count = read_count = 0
    for part in parts:
        new_columns = get_populated_columns(part) - seen_columns
        seen_columns |= new_columns
        for start in range(0, len(part), BLOCK_SIZE):
            priority, position = rng.random() + bool(new_columns and start == 0), position + 1
            if record_count >= SAMPLE_SIZE and priority < reservoir[0][0]:
                continue
            # `take` copies, so the block does not keep the buffers of its part alive.
            block = take_records(part, np.arange(start, min(start + BLOCK_SIZE, len(part))))
            heapq.heappush(reservoir, (priority, position, block))
            record_count += len(block)
            while record_count - len(reservoir[0][2]) >= SAMPLE_SIZE:
                record_count -= len(heapq.heappop(reservoir)[2])
        read_count += len(part)
        if may_be_endless and read_count >= MAX_CALLABLE_RECORDS:
            break
    return [block for _, _, block in sorted(reservoir, key=lambda entry: entry[1])]


def get_populated_columns(part: Part) -> set[str]:
    if isinstance(part, pa.Table):
        columns = zip(part.column_names, part.columns, strict=True)
        return {name for name, values in columns if values.null_count < len(values)}
    return set(get_column_names(part))


def take_records(part: Part, indices: np.ndarray) -> Part:
    if isinstance(part, Sequence):
        return [part[index] for index in indices]
    # Arrow has no `take` kernel for view types, which `as_table` converts.
    return (as_table(part) if isinstance(part, pa.Table) else part).take(indices)
