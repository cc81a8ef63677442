"""Time `nest` on synthetic events, at a tenth of a size and at that size. Exits with 1 if a limit is exceeded.

    python benchmarks/nest.py [--events 10000000]

Peak memory is read from /proc, so this needs Linux.
"""

import statistics
import sys
import time

import numpy as np
import pyarrow as pa
from common import create_parser, read_memory_gigabytes, run_in_subprocess

import relflow as rf

MICROSECONDS_PER_DAY = 86_400_000_000
MAX_SECONDS, MAX_GIGABYTES, MAX_TIME_RATIO = 30, 4, 12


def measure_nest(event_count: int, snapshot_count: int, entity_count: int) -> dict[str, float]:
    """Return the median seconds of three calls, the peak memory including the inputs, and the output's item count."""
    rng = np.random.default_rng(0)
    timestamp_type, year = pa.timestamp("us", "UTC"), 365 * MICROSECONDS_PER_DAY
    orders = pa.table(
        {
            "customer": rng.integers(entity_count, size=event_count),
            "ordered_at": pa.array(rng.integers(2 * year, size=event_count), timestamp_type),
            "amount": rng.lognormal(size=event_count),
            "product": pa.array([f"product-{i}" for i in range(1000)]).take(rng.integers(1000, size=event_count)),
        }
    )
    cutoffs = pa.array(rng.integers(year, 2 * year, size=snapshot_count), timestamp_type)
    root = pa.table({"customer": rng.integers(entity_count, size=snapshot_count), "as_of": cutoffs})
    related = rf.Related(orders, on="customer", time="ordered_at", within="365d", last=64)
    durations = []
    for _ in range(3):
        start = time.perf_counter()
        item_count = len(rf.nest(root, cutoff="as_of", orders=related)["orders"].chunk(0).values)
        durations.append(time.perf_counter() - start)
    return {"seconds": statistics.median(durations), "gigabytes": read_memory_gigabytes(), "items": item_count}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--events", type=int, default=10_000_000)
    parser.add_argument("--snapshots", type=int, default=100_000)
    parser.add_argument("--entities", type=int, default=50_000)
    arguments = parser.parse_args()
    results = []
    for event_count in (arguments.events // 10, arguments.events):
        results.append(result := run_in_subprocess(measure_nest, event_count, arguments.snapshots, arguments.entities))
        print(f"{event_count:>12,} events", "{items:>12,} items {seconds:6.2f} s {gigabytes:5.2f} GB".format(**result))
    small, large = results
    time_ratio = large["seconds"] / small["seconds"]
    print(f"Ten times the events took {time_ratio:.1f} times as long.")
    sys.exit(large["seconds"] > MAX_SECONDS or large["gigabytes"] > MAX_GIGABYTES or time_ratio > MAX_TIME_RATIO)


if __name__ == "__main__":
    main()
