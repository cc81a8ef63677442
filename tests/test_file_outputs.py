"""Writing tables and other files."""

import csv
import datetime as dt
import errno
import json
import re
import signal
import subprocess
import sys
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pyarrow as pa
import pytest

import relflow as rf
from relflow.io.atomic import write_atomically
from relflow.io.file_writers import check_row_limit, write_tables

TABLE = pa.table(
    {
        "zip": ["02134", "2134"],
        "day": [dt.date(2024, 1, 31), dt.date(2024, 2, 3)],
        "spend": [1074.5, -12.25],
        "left": [True, False],
        "orders": [[{"total": 1.5, "note": 'a, "b"\nc'}], []],
    }
)


@pytest.mark.parametrize("suffix", ["parquet", "csv", "tsv", "xlsx"])
def test_round_trip(tmp_path, suffix):
    path = write_tables([TABLE[:0], TABLE[:1], TABLE[1:]], tmp_path / f"x.{suffix}")
    assert rf.as_table(path).to_pydict() == TABLE.to_pydict()
    assert rf.as_table(write_tables([TABLE[:0]], path)).column_names == TABLE.column_names


def test_json_form_of_each_type(tmp_path):
    cases = [
        (pa.array([dt.datetime(2024, 1, 2)], pa.timestamp("ns")), "2024-01-02T00:00:00"),
        (pa.array([[1]], pa.list_(pa.timestamp("ns", "+05:30"))), ["1970-01-01T05:30:00.000000001+05:30"]),
        (pa.array([-dt.timedelta(days=400, seconds=90.5)]), "-P400DT90.5S"),
        (pa.array([b"\xfb\xff"]), "-_8="),
        (pa.array([Decimal("1.50")]), "1.50"),
        (pa.array([uuid.UUID(int=1)]), str(uuid.UUID(int=1))),
        (pa.array([[{"y": float("nan")}, {"y": float("inf")}]]), [{"y": None}] * 2),
    ]
    table = pa.table({str(index): array for index, (array, _) in enumerate(cases)})
    expected = {str(index): value for index, (_, value) in enumerate(cases)}
    assert json.loads(write_tables([table, table], tmp_path / "x.json").read_text()) == [expected] * 2
    assert json.loads(write_tables([table], tmp_path / "x.jsonl").read_text()) == expected
    assert json.loads(write_tables([table[:0]], tmp_path / "x.json").read_text()) == []


def test_text_never_becomes_a_formula(tmp_path):
    texts = ["=1+1", " @x", "-2+3", "{=1}", "<r><t>x</t></r>", "-5"]
    table = pa.table({"=a": pa.array(texts).dictionary_encode(), "n": [-1.5] * 6, "list": [["=1"]] * 6})
    with write_tables([table], tmp_path / "x.csv").open(newline="") as file:
        text_cells, number_cells, list_cells = zip(*csv.reader(file), strict=True)
    assert text_cells == ("'=a", "'=1+1", "' @x", "'-2+3", *texts[3:])
    assert (number_cells[1], json.loads(list_cells[1])) == ("-1.5", ["=1"])
    path = write_tables([table], tmp_path / "x.xlsx")
    assert rf.as_table(path)["=a"].to_pylist() == [text.strip() for text in texts]
    with zipfile.ZipFile(path) as archive:
        assert not re.search(b"<f[ >]", archive.read("xl/worksheets/sheet1.xml"))


def test_escaped_keys_of_snapshots_read_back(tmp_path):
    events = pa.table({"user": ["-Nx1", "@bo"], "time": [dt.datetime(2024, 1, 1)] * 2})
    path = write_tables([rf.snapshots(events, entity="user", time="time", at="2024-02-01")], tmp_path / "users.csv")
    assert "'@bo" in path.read_text(encoding="utf-8")
    records = rf.nest(path, cutoff="as_of", events=rf.Related(events, on="user", time="time"))
    assert list(map(len, records["events"].to_pylist())) == [1, 1]


def test_inputs_and_earlier_results_are_kept(tmp_path):
    source = write_tables([TABLE], tmp_path / "in" / "x.parquet")
    (tmp_path / "soft.parquet").symlink_to(source)
    (tmp_path / "hard.parquet").hardlink_to(source)

    def fail_after_one_row():
        yield TABLE[:1]
        raise OSError(errno.ENOSPC, "disk")

    for name in ("in/../in/x.parquet", "soft.parquet", "hard.parquet"):
        with pytest.raises(rf.DataError, match="would overwrite"):
            write_tables([TABLE], tmp_path / name, inputs=[source])
    with pytest.raises(rf.DataError, match="inside the input directory"):
        write_tables([TABLE], tmp_path / "in" / "new" / "y.csv", inputs=[source.parent])
    with pytest.raises(OSError, match=r"Cannot write .*x.parquet: No space left"):
        write_tables(fail_after_one_row(), source)
    with pytest.raises(rf.LimitError, match="Row 0 of 'a'"):
        write_tables([pa.table({"a": ["x" * 40_000]})], source.with_suffix(".xlsx"))
    with pytest.raises(rf.DataError, match="Column 'a' has a value that only Parquet can hold"):
        write_tables([pa.table({"a": pa.array([2**40], pa.timestamp("s"))})], source.with_suffix(".csv"))
    with pytest.raises(rf.DataError, match="Parquet takes one type"):
        write_tables([pa.table({"a": [{"x": 1}]}), pa.table({"a": [{"y": 1}]})], source)
    assert rf.as_table(source) == TABLE
    assert list(source.parent.iterdir()) == [source]


def test_row_limit_applies_to_xlsx_only():
    for path, row_count in (("a.xlsx", 1_048_575), ("a.xlsx", None), ("a.csv", 10**9)):
        check_row_limit(path, row_count)
    with pytest.raises(rf.LimitError, match="1,048,575 rows"):
        check_row_limit("a.XLSX", 1_048_576)


def test_atomic_write_keeps_mode_and_link_in_every_thread(tmp_path):
    (target := tmp_path / ("n" * 250)).touch()
    target.chmod(0o640)
    (link := tmp_path / "latest").symlink_to(target)

    def write_content(content):
        with write_atomically(link) as temporary_path:
            temporary_path.write_text(content)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(write_content, [letter * 1000 for letter in "abcd"]))
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o640
    assert target.read_text() in [letter * 1000 for letter in "abcd"]
    assert set(tmp_path.iterdir()) == {link, target}


def test_sigterm_removes_the_temporary_file(tmp_path):
    (target := tmp_path / "scores.csv").write_text("earlier")
    script = (
        "import signal, sys; from relflow.io.atomic import write_atomically\n"
        "with write_atomically(sys.argv[1]) as path: path.write_text('new'); signal.raise_signal(signal.SIGTERM)"
    )
    assert subprocess.run([sys.executable, "-c", script, target], timeout=60).returncode == -signal.SIGTERM
    assert list(tmp_path.iterdir()) == [target] and target.read_text() == "earlier"
