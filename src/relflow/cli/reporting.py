"""The commands `evaluate` and `explain`."""

from typing import Annotated

from typer import Option

import relflow as rf
from relflow.cli import options as shared
from relflow.cli.inputs import Reader, list_database_paths, list_input_paths
from relflow.cli.options import import_modules, import_processors, reject_options
from relflow.cli.outputs import REPORT_SUFFIXES, print_report, write_or_print
from relflow.cli.scoring import Selection, is_pipeline_file, open_pipeline
lazy from relflow.io.file_writers import check_output


def run_evaluate(
    model: shared.SavedFile,
    data: shared.Data,
    output: shared.ReportOutput = None,
    by: Annotated[str | None, Option(help="A column to slice the metrics by.")] = None,
    labels: shared.Labels = None,
    encoding: shared.Encoding = None,
    sheet: shared.Sheet = None,
    preprocess: shared.Preprocess = None,
    imports: shared.Imports = None,
) -> None:
    """Print the metrics of a saved pipeline on a database, or of a saved model on labelled records."""
    import_modules(imports)
    reader = Reader(encoding, sheet)
    if is_pipeline_file(model):
        reject_options("to a pipeline", preprocess=preprocess)
        database, label_rows = reader.open_database(data), reader.open_optional(labels)
        if output:
            inputs = [*list_database_paths(data[0], with_directory=False), *list_input_paths(model, label_rows)]
            check_output(output, inputs, REPORT_SUFFIXES)
        print_report(rf.Pipeline.load(model).evaluate(database, label_rows, by), output)
        return
    reject_options("to a model", labels=labels)
    records = reader.open_records(data)
    if output:
        check_output(output, list_input_paths(records, model), REPORT_SUFFIXES)
    print_report(rf.Model.load(model).evaluate(records, by, preprocess=import_processors(preprocess)), output)


def run_explain(
    model: shared.SavedFile,
    data: shared.Data,
    output: shared.TableOutput = None,
    at: shared.At = None,
    ids: shared.Ids = None,
    rows: Annotated[str | None, Option(metavar="FILE", help="For a pipeline: entity keys and as_of.")] = None,
    target: Annotated[str | None, Option(help="For a model with several targets: the one to explain.")] = None,
    encoding: shared.Encoding = None,
    sheet: shared.Sheet = None,
    preprocess: shared.Preprocess = None,
    imports: shared.Imports = None,
) -> None:
    """List the inputs that moved a pipeline's predictions, or a model's prediction for one record."""
    import_modules(imports)
    reader = Reader(encoding, sheet)
    if is_pipeline_file(model):
        reject_options("to a pipeline", target=target, preprocess=preprocess)
        pipeline, arguments = open_pipeline(model, data, reader, Selection(rows, at, ids), output)
        write_or_print([pipeline.explain(**arguments)], output)
        return
    reject_options("to a model", at=at, ids=ids, rows=rows)
    record = reader.open_records(data)
    if output:
        check_output(output, list_input_paths(record, model))
    write_or_print([rf.Model.load(model).explain(record, target, preprocess=import_processors(preprocess))], output)
