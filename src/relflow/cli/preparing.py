"""The commands `infer` and `nest`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import relflow as rf
from relflow.cli import options as shared
from relflow.cli.inputs import Reader, list_database_paths, list_input_paths
from relflow.cli.options import drop_unset, import_processors, parse_types, reject_options
from relflow.cli.outputs import track_rows
from relflow.errors import SchemaError
lazy from relflow.io.atomic import write_atomically
lazy from relflow.io.file_writers import check_output, write_tables
lazy from relflow.pipeline.databases.database import as_database
lazy from relflow.pipeline.databases.sources import list_directory_tables
lazy from relflow.tables import from_yaml, list_yaml_inputs

YAML_SUFFIXES = (".yaml", ".yml")


def run_infer(
    data: shared.Data,
    target: shared.Target = None,
    cutoff: shared.Cutoff = None,
    ignore: shared.Ignore = None,
    types: shared.Types = None,
    objective: shared.Objective = None,
    output: Annotated[Path | None, Option("--output", "-o", help="A .yaml or .py file. Default: print.")] = None,
    python: Annotated[bool, Option("--python", help="Print a schema as Python instead of YAML.")] = False,
    database: Annotated[
        bool | None, Option("--database/--records", help="How to read a directory. Default: by its files' columns.")
    ] = None,
    encoding: shared.Encoding = None,
    sheet: shared.Sheet = None,
    preprocess: shared.Preprocess = None,
) -> None:
    """Propose a database's keys and time columns, or a schema for records, with reasons."""
    reader, as_python = Reader(encoding, sheet), python or bool(output and output.suffix.lower() == ".py")
    options = drop_unset(target=target, cutoff=cutoff, ignore=ignore, types=parse_types(types), objective=objective)
    options |= drop_unset(preprocess=import_processors(preprocess))
    if database or (database is None and not options and not as_python and reader.is_database(data)):
        reject_options("to a database", **options, python=python or None)
        if output:
            check_output(output, list_database_paths(data[0], with_directory=False), YAML_SUFFIXES)
        inferred = as_database(reader.open_database(data))
        for name, path in list_directory_tables(Path(data[0])).items() if Path(data[0]).is_dir() else ():
            inferred.tables[name].source = path  # YAML can name a path, but not a stream with an encoding.
        text = inferred.to_yaml(output)
        typer.echo(f"{inferred}\nWrote {output}." if output else text.rstrip())
        return
    records = reader.open_records(data)
    if output:
        modules = [Path(str(sys.modules[path.partition(":")[0]].__file__)) for path in preprocess or () if ":" in path]
        check_output(output, list_input_paths(records, *modules), (".py",) if python else (*YAML_SUFFIXES, ".py"))
    inference = rf.infer(records, **options)  # type: ignore[arg-type]
    text = inference.to_python() if as_python else inference.to_yaml()
    if output:
        with write_atomically(output) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")
    typer.echo(f"{inference}\nWrote {output}." if output else text.rstrip())


def run_nest(
    spec: Annotated[Path, Argument(help="A YAML file of tables and joins.")],
    output: Annotated[Path, Option("--output", "-o", help="The file of records to write.")],
    test: Annotated[Path | None, Option(help="Write a fifth, the newest if there is a cutoff, to this file.")] = None,
) -> None:
    """Build nested records from ordinary tables."""
    paths = [output, test] if test else [output]
    if test and test.resolve() == output.resolve():
        raise SchemaError(f"--test and --output both name {output}. Give two files.")
    for path in paths:
        check_output(path, list_yaml_inputs(spec))
    (records,) = track_rows(map(from_yaml, [spec]), "Nested")
    for table, path in zip(rf.split(records) if test else [records], paths, strict=True):
        typer.echo(f"Wrote {len(table):,} records to {write_tables([table], path)}.", err=True)
