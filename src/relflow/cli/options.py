"""The arguments and options that several commands share, and their parsing."""

import csv
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from relflow.errors import SchemaError, import_object
lazy from relflow.io.processors import Processor
lazy from relflow.pipeline.progress import parse_time_limit

DATABASE_FORMS = "a directory, a YAML file, a DuckDB or SQLite file, or a PostgreSQL URI"

Data = Annotated[
    list[str], Argument(help=f"Data files, a directory or a glob. For a pipeline, a database: {DATABASE_FORMS}.")
]
SavedFile = Annotated[Path, Argument(help="A model or pipeline file.")]
TableOutput = Annotated[Path | None, Option("--output", "-o", help="The file to write. Default: print.")]
ReportOutput = Annotated[Path | None, Option("--output", "-o", help="Also write the report as an HTML page.")]
Encoding = Annotated[str | None, Option(help="The encoding of text files, such as cp1252. Default: UTF-8.")]
Sheet = Annotated[str | None, Option(help="The worksheet to read from xlsx files.")]

Target = Annotated[list[str] | None, Option(help="A column to predict, such as churned or orders.refunded.")]
Cutoff = Annotated[str | None, Option(help="The column that holds each record's cutoff time.")]
Ignore = Annotated[list[str] | None, Option(help="A column to leave out.")]
Objective = Annotated[str | None, Option(help="The loss of numeric targets: mse, mae, poisson or tweedie.")]
Types = Annotated[list[str] | None, Option("--types", "--type", metavar="COLUMN=TYPE", help="Such as zip=category.")]
Preprocess = Annotated[list[str] | None, Option(metavar="MODULE:NAME", help="A preprocessor, or none if it has run.")]
Imports = Annotated[list[str] | None, Option("--import", metavar="MODULE", help="A module with your own datatypes.")]
Retain = Annotated[list[str] | None, Option("--keep", "--retain", help="A column to copy to the output, or '*'.")]

Labels = Annotated[str | None, Option(metavar="FILE", help="For a pipeline: entity keys, as_of and the target.")]
At = Annotated[str | None, Option(metavar="TIME", help="For a pipeline: the cutoff. Default: the end of the data.")]
Ids = Annotated[list[str] | None, Option("--ids", "--id", help="For a pipeline: keys to score, separated by commas.")]
Seed = Annotated[int | None, Option(help="The seed of sampling, initial weights and shuffling.")]
MaxTime = Annotated[str | None, Option(metavar="DURATION", help="The time limit of training, such as 90s or 10m.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print no progress.")]


def drop_unset(**options: object) -> dict[str, object]:
    """Return the options that the user gave, so that the library's defaults apply to the others."""
    return {name: value for name, value in options.items() if value is not None}


def reject_options(context: str, **options: object) -> None:
    """Raise if one of `options` was given."""
    for name in drop_unset(**options):
        raise SchemaError(f"--{name.replace('_', '-')} does not apply {context}. Remove it.")


def import_modules(names: list[str] | None) -> None:
    for name in names or ():
        import_object(name)


def import_processors(paths: list[str] | None) -> list[Processor] | None:
    return [import_object(path) for path in paths if path != "none"] if paths else None


def parse_types(assignments: list[str] | None) -> dict[str, str] | None:
    types = {}
    for assignment in assignments or ():
        column, _, datatype = assignment.rpartition("=")
        if not column or not datatype:
            raise SchemaError(f"--types takes COLUMN=TYPE, such as zip=category, not {assignment!r}.")
        types[column] = datatype
    return types or None


def split_ids(values: list[str]) -> list[str]:
    """Split each value as a line of CSV, in which a key that contains a comma is quoted."""
    try:
        return [key for row in csv.reader(values, skipinitialspace=True) for key in row or [""]]
    except csv.Error:
        raise SchemaError("--ids takes keys on one line, separated by commas. For a file, use --rows.") from None


def parse_max_time(text: str | None) -> float | None:
    """Return seconds from a number of seconds or a duration."""
    return None if text is None else parse_time_limit(float(text) if text.replace(".", "", 1).isdecimal() else text)
