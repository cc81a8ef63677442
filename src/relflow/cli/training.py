"""The commands `fit` and `backtest`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import relflow as rf
from relflow.cli import options as shared
from relflow.cli.inputs import Reader, list_database_paths, list_input_paths
from relflow.cli.options import (
    DATABASE_FORMS,
    drop_unset,
    import_modules,
    import_processors,
    parse_max_time,
    parse_types,
    reject_options,
)
from relflow.cli.outputs import REPORT_SUFFIXES, print_report
from relflow.errors import SchemaError
lazy from relflow.io.file_writers import check_output
lazy from relflow.pipeline.databases.database import get_yaml_path


def run_fit(
    data: shared.Data,
    output: Annotated[Path, Option("--output", "-o", help="The file to write, such as model.rf.")],
    task: Annotated[Path | None, Option(help="A YAML task. Fits a pipeline on a database.")] = None,
    labels: shared.Labels = None,
    target: shared.Target = None,
    schema: Annotated[Path | None, Option(help="A YAML schema, in place of --target.")] = None,
    cutoff: shared.Cutoff = None,
    ignore: shared.Ignore = None,
    types: shared.Types = None,
    objective: shared.Objective = None,
    validate: Annotated[list[str] | None, Option(help="Validation data. Default: hold some out.")] = None,
    weight: Annotated[str | None, Option(help="The column of record weights.")] = None,
    group: Annotated[list[str] | None, Option(help="A column whose groups the validation split keeps whole.")] = None,
    seed: shared.Seed = None,
    max_time: shared.MaxTime = None,
    max_minutes: Annotated[float | None, Option(min=0.01, help="--max-time in minutes.")] = None,
    max_epochs: Annotated[int | None, Option(min=1, help="The maximum number of epochs.")] = None,
    batch_size: Annotated[int | None, Option(help="The number of records in a step.")] = None,
    learning_rate: Annotated[float | None, Option(help="The optimizer's learning rate.")] = None,
    refit: Annotated[bool | None, Option(help="Finish on the validation data too. Default: only with --task.")] = None,
    checkpoint_dir: Annotated[Path | None, Option(help="Save progress in this directory, and resume from it.")] = None,
    quiet: shared.Quiet = False,
    encoding: shared.Encoding = None,
    sheet: shared.Sheet = None,
    preprocess: shared.Preprocess = None,
    imports: shared.Imports = None,
) -> None:
    """Train a pipeline on a database, or a model on records, and save it."""
    if sum(map(bool, (task, target, schema))) != 1:
        raise SchemaError("Give one of --task FILE for a database, or --target COLUMN or --schema FILE for records.")
    if max_time and max_minutes:
        raise SchemaError("--max-time and --max-minutes set one limit. Remove one.")
    import_modules(imports)
    reader, seconds = Reader(encoding, sheet), max_minutes * 60 if max_minutes else parse_max_time(max_time)
    validation = reader.open_optional(validate)
    options: dict[str, Any] = drop_unset(validate=validation, seed=seed, refit=refit, verbose=not quiet)
    options |= drop_unset(max_time=seconds and {"seconds": seconds})
    inference = drop_unset(target=target, cutoff=cutoff, ignore=ignore, types=parse_types(types), objective=objective)
    training = drop_unset(weight=weight, group=group, max_epochs=max_epochs, checkpoint_dir=checkpoint_dir)
    training |= drop_unset(batch_size=batch_size, learning_rate=learning_rate, preprocess=import_processors(preprocess))
    if task:
        reject_options("with --task", **inference, **training)
        database, label_rows = reader.open_database(data), reader.open_optional(labels)
        inputs = [*list_database_paths(data[0], with_directory=False), *list_input_paths(task, label_rows, validation)]
        check_output(output, inputs, suffixes=None)
        rf.Pipeline(rf.Task.from_yaml(task)).fit(database, label_rows, **options).save(output)
    else:
        reject_options("without --task", labels=labels)
        reject_options("with --schema", **(inference if schema else {}))
        records = reader.open_records(data)
        check_output(output, list_input_paths(records, validation, schema), suffixes=None)
        options |= training | inference
        (rf.Model.from_yaml(schema).fit(records, **options) if schema else rf.fit(records, **options)).save(output)
    if not quiet:
        typer.echo(f"Wrote {output}.")


def run_backtest(
    task: Annotated[Path, Argument(help="A YAML task, or a pipeline file whose task to use.")],
    database: Annotated[str, Argument(help=f"The database: {DATABASE_FORMS}.")],
    cutoffs: Annotated[int | None, Option(min=1, help="The number of rolling cutoffs. Default: 3.")] = None,
    labels: shared.Labels = None,
    output: shared.ReportOutput = None,
    seed: shared.Seed = None,
    max_time: shared.MaxTime = None,
    quiet: shared.Quiet = False,
    encoding: shared.Encoding = None,
    sheet: shared.Sheet = None,
    imports: shared.Imports = None,
) -> None:
    """Refit a pipeline at rolling cutoffs, and score each fit on the horizon that follows."""
    import_modules(imports)
    reader = Reader(encoding, sheet)
    label_rows = reader.open_optional(labels)
    if output:
        inputs = [*list_database_paths(database, with_directory=False), *list_input_paths(task, label_rows)]
        check_output(output, inputs, REPORT_SUFFIXES)
    pipeline = rf.Pipeline(rf.Task.from_yaml(task)) if get_yaml_path(task) else rf.Pipeline.load(task)
    options: dict[str, Any] = drop_unset(cutoffs=cutoffs, seed=seed, max_time=parse_max_time(max_time))
    report = pipeline.backtest(reader.open_database([database]), labels=label_rows, verbose=not quiet, **options)
    print_report(report, output)
