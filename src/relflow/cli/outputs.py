"""Writing a command's tables and reports."""

import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

import typer
lazy import pyarrow as pa
lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TimeElapsedColumn

lazy from relflow.io.file_writers import write_tables

REPORT_SUFFIXES = (".html", ".htm")


class Report(Protocol):
    def save(self, path: Path) -> object: ...


def track_rows(tables: Iterable[pa.Table], label: str) -> Iterator[pa.Table]:
    """Yield `tables` and then print their row count. A terminal also shows a progress bar."""
    row_count = 0
    for table in show_progress(tables, label) if sys.stderr.isatty() else tables:
        row_count += len(table)
        yield table
    typer.echo(f"{label}: {row_count:,} rows.", err=True)


def show_progress(tables: Iterable[pa.Table], label: str) -> Iterator[pa.Table]:
    columns = (label, BarColumn(), "{task.completed:,} rows", TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task("", total=None)
        for table in tables:
            progress.advance(task, len(table))
            yield table


def write_or_print(tables: Iterable[pa.Table], output: Path | None, printed_suffix: str = ".csv") -> None:
    if output:
        write_tables(tables, output)
        return
    # The result is spooled, so that a bad record late in the data prints no partial result.
    with tempfile.TemporaryDirectory() as directory:
        path = write_tables(tables, Path(directory, f"output{printed_suffix}"))
        with path.open("rb") as file:
            shutil.copyfileobj(file, sys.stdout.buffer)


def print_report(report: Report, output: Path | None) -> None:
    typer.echo(str(report))
    if output:
        report.save(output)
        typer.echo(f"Wrote {output}.")
