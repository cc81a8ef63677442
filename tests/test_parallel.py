"""The core count and the ordered thread map."""

import itertools
import os
import threading

import pytest

from relflow import parallel
from relflow.parallel import count_cores, map_in_threads


@pytest.mark.parametrize(("value", "expected"), [("", 8), ("3", 3), ("3,2", 3), ("64", 8), ("0", 8), ("auto", 8)])
def test_core_count_respects_affinity_and_omp_num_threads(monkeypatch, value, expected):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)
    monkeypatch.setattr(parallel, "CPU_QUOTA_PATH", "")
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert count_cores() == expected


@pytest.mark.parametrize(("quota", "expected"), [("max", 8), ("250000", 3), ("50000", 1), ("1600000", 8)])
def test_core_count_respects_a_cgroup_quota(monkeypatch, tmp_path, quota, expected):
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)
    monkeypatch.setattr(parallel, "CPU_QUOTA_PATH", str(tmp_path / "cpu.max"))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert count_cores() == expected


def test_results_keep_input_order_when_calls_finish_in_reverse():
    second_finished = threading.Event()

    def double_value(value):
        if value == 0:
            assert second_finished.wait(10)
        second_finished.set()
        return 2 * value

    assert list(map_in_threads(double_value, range(5), thread_count=2)) == [0, 2, 4, 6, 8]


def test_an_endless_input_is_read_at_most_max_pending_ahead():
    counter = itertools.count()
    results = map_in_threads(str, counter, thread_count=2, max_pending=3)
    assert next(results) == "0"
    results.close()
    assert next(counter) == 3


def test_an_exception_is_raised_at_the_position_of_its_item():
    results = map_in_threads(int, ["1", "x", "3"], thread_count=2)
    assert next(results) == 1
    with pytest.raises(ValueError, match="'x'"):
        next(results)
