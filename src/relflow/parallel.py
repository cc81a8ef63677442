"""The number of usable CPU cores, and an ordered map on a thread pool."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from functools import cache
lazy from concurrent.futures import Future, ThreadPoolExecutor

# A container's CPU limit under cgroup v2: the microseconds that it may use, or "max", and their period.
CPU_QUOTA_PATH = "/sys/fs/cgroup/cpu.max"


@cache
def read_cpu_quota(path: str) -> int | None:
    """Return the quota in cores, rounded up, or None if there is none."""
    try:
        with open(path, "rb") as file:
            quota, period = map(int, file.read().split())
    except OSError, ValueError:
        return None
    return -(-quota // period)


def count_cores() -> int:
    """Return the number of CPUs in this process's affinity mask, capped by its CPU quota and by `OMP_NUM_THREADS`."""
    available = os.process_cpu_count() or 1
    available = min(available, read_cpu_quota(CPU_QUOTA_PATH) or available)
    # OpenMP allows a comma-separated list, with one value per nesting level.
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(available, int(requested)) if requested.isdecimal() and int(requested) > 0 else available


def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    thread_count: int | None = None,
    max_pending: int | None = None,
) -> Generator[Result]:
    """Yield `function(item)` for each item, in input order.

    `items` is consumed on the calling thread. An exception is raised at the position of its item,
    and closing the generator cancels the calls that have not started.

    Args:
        function: Must be thread-safe.
        items: May be lazy or endless.
        thread_count: Defaults to `count_cores()`. With 0, or with 1 and no `max_pending`, the calls
            run on the calling thread.
        max_pending: The most items submitted and not yet yielded. Defaults to `2 * thread_count`.
    """
    thread_count = count_cores() if thread_count is None else thread_count
    if thread_count == 0 or (thread_count == 1 and max_pending is None):
        yield from map(function, items)
        return
    max_pending = max_pending or 2 * thread_count
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(thread_count, thread_name_prefix="relflow")
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= max_pending:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
