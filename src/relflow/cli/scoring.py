"""The commands `predict` and `serve`."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Option

import relflow as rf
from relflow.cli import options as shared
from relflow.cli.inputs import Reader, list_database_paths, list_input_paths
from relflow.cli.options import DATABASE_FORMS, import_modules, import_processors, reject_options, split_ids
from relflow.cli.outputs import track_rows, write_or_print
from relflow.errors import SchemaError
lazy from relflow.io.file_writers import check_output, check_row_limit
lazy from relflow.io.sources import count_source_rows
lazy from relflow.serialization.container import read_container_kind
lazy from relflow.serving.bound_pipeline import BoundPipeline


class Selection(NamedTuple):
    """The values of `--rows`, `--at` and `--ids`."""

    rows: str | None
    at: str | None
    ids: list[str] | None


def is_pipeline_file(path: Path) -> bool:
    return read_container_kind(path) == "pipeline"


def open_pipeline(
    path: Path, data: list[str], reader: Reader, selection: Selection, output: Path | None
) -> tuple[rf.Pipeline, dict[str, Any]]:
    """Check `output`, and return the pipeline with the arguments for its `predict` or `explain`."""
    if selection.rows:
        reject_options("with --rows, which has its own keys and as_of", at=selection.at, ids=selection.ids)
    database, rows = reader.open_database(data), reader.open_optional(selection.rows)
    if output:
        check_output(output, [*list_database_paths(data[0], with_directory=True), *list_input_paths(path, rows)])
        check_row_limit(output, count_source_rows(rows))
    bound = BoundPipeline(rf.Pipeline.load(path), database)
    ids = bound.parse_ids(split_ids(selection.ids)) if selection.ids else None
    return bound.pipeline, {"database": bound.database, "rows": rows, "at": bound.parse_time(selection.at), "ids": ids}


def run_predict(
    model: shared.SavedFile,
    data: shared.Data,
    output: shared.TableOutput = None,
    at: shared.At = None,
    ids: shared.Ids = None,
    rows: Annotated[
        str | None,
        Option(help="For a pipeline: a file of entity keys and as_of. For a model: a branch, for a row per item."),
    ] = None,
    keep: shared.Retain = None,
    nested: Annotated[bool, Option("--nested", help="Give nested predictions instead of plain columns.")] = False,
    threshold: Annotated[float | None, Option(help="The probability from which a Boolean is true.")] = None,
    encoding: shared.Encoding = None,
    sheet: shared.Sheet = None,
    preprocess: shared.Preprocess = None,
    imports: shared.Imports = None,
) -> None:
    """Score a database with a saved pipeline, or records with a saved model."""
    import_modules(imports)
    reader = Reader(encoding, sheet)
    if is_pipeline_file(model):
        reject_options("to a pipeline", keep=keep, nested=nested or None, threshold=threshold, preprocess=preprocess)
        pipeline, arguments = open_pipeline(model, data, reader, Selection(rows, at, ids), output)
        write_or_print(track_rows([pipeline.predict(**arguments)], "Predicted"), output)
        return
    reject_options("to a model", at=at, ids=ids)
    if nested and (rows or threshold is not None):
        raise SchemaError("--rows and --threshold shape flat output, so they cannot be combined with --nested.")
    records = reader.open_records(data)
    if output:
        check_output(output, list_input_paths(records, model))
        if not preprocess and not rows:  # Either can change the number of rows.
            check_row_limit(output, count_source_rows(records))
    tables = rf.Model.load(model).predict_batches(
        records, import_processors(preprocess), keep, flat=rows or not nested, threshold=threshold
    )
    write_or_print(track_rows(tables, "Predicted"), output, ".jsonl" if nested else ".csv")


def run_serve(
    model: shared.SavedFile,
    database: Annotated[str | None, Option(help=f"For a pipeline: {DATABASE_FORMS}.")] = None,
    reload_interval: Annotated[float | None, Option(metavar="SECONDS", help="Read the database this often.")] = None,
    host: Annotated[str | None, Option(help="The address to listen on.")] = None,
    port: Annotated[int | None, Option(help="The port to listen on.")] = None,
    workers: Annotated[int | None, Option(help="The number of worker processes.")] = None,
    retain: shared.Retain = None,
    flat: Annotated[bool, Option("--flat", help="Answer with plain columns.")] = False,
    encoding: shared.Encoding = None,
    sheet: shared.Sheet = None,
    preprocess: shared.Preprocess = None,
    imports: shared.Imports = None,
) -> None:
    """Answer predictions over HTTP. Set RELFLOW_TOKEN to require a token."""
    rf.Deployment(
        checkpoint=model,
        database=database,
        reload_interval=reload_interval,
        host=host,
        port=port,
        workers=workers,
        retain=retain,
        flat=flat or None,
        encoding=encoding,
        sheet=sheet,
        preprocess=preprocess,
        imports=imports,
    ).serve()
