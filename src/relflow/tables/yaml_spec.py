"""Tables, joins and snapshots described in a YAML file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import pyarrow as pa
import yaml
from pydantic import BaseModel, ValidationError, model_validator

from relflow.errors import DataError, SchemaError, suggest_name
from relflow.io.streams import source
from relflow.schema.yaml_io import Loader, count_expanded_values, read_value
from relflow.tables.labels import parse_expression
from relflow.tables.nest import nest
from relflow.tables.related import OPTION_NAMES, Related
from relflow.tables.snapshots import snapshots

type ColumnOrFalse = str | Literal[False] | None
type TextOrInteger = int | str


class Section(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    """A column or table may be named by a number, such as 2024."""


class JoinSection(Section):
    table: str | None = None
    on: str | list[str] | dict[str, str]
    time: ColumnOrFalse = None
    within: TextOrInteger | None = None
    last: int | None = None
    known_at: dict[str, TextOrInteger] | None = None
    future: str | list[str] = []
    columns: list[str] | None = None
    one: bool = False
    aggregates: dict[str, str | list[TextOrInteger | None]] | None = None
    related: dict[str, JoinSection] = {}


class SnapshotsSection(Section):
    table: str
    entity: str | list[str] | dict[str, str]
    time: str
    every: TextOrInteger | None = None
    horizon: TextOrInteger | None = None
    labels: dict[str, str] = {}
    start: TextOrInteger | None = None
    until: TextOrInteger | None = None
    at: TextOrInteger | list[TextOrInteger] | None = None
    entities: str | None = None
    created_at: ColumnOrFalse = None
    where: str | None = None
    active_within: TextOrInteger | None = None


class FileSection(Section):
    path: Path
    encoding: str | None = None
    sheet: str | None = None

    @model_validator(mode="before")
    @classmethod
    def expand_path(cls, value: object) -> object:
        return {"path": value} if isinstance(value, str) else value


class TablesSpec(Section):
    tables: dict[str, FileSection]
    root: str | None = None
    snapshots: SnapshotsSection | None = None
    cutoff: ColumnOrFalse = None
    related: dict[str, JoinSection] = {}

    def open_table(self, name: str) -> object:
        if name not in self.tables:
            raise SchemaError(f"{name!r} is not listed under tables.{suggest_name(name, self.tables)}")
        file = self.tables[name]
        if not file.path.exists():
            raise DataError(f"The table {name!r} is at {file.path}, which does not exist.")
        return source(file.path, encoding=file.encoding, sheet=file.sheet)


def from_yaml(path: str | os.PathLike[str]) -> pa.Table:
    """Build the records that a YAML file describes."""
    spec = _read_spec(Path(path))
    related = _build_related(spec.related, spec, f"{path}: ")
    if spec.root is not None and spec.snapshots is None:
        with _prefix_errors(f"{path}: root"):
            root = spec.open_table(spec.root)
    elif spec.snapshots is not None and spec.root is None:
        root = _build_snapshots(spec.snapshots, spec, f"{path}: snapshots")
    else:
        raise SchemaError(f"{path} needs exactly one of root and snapshots, to say what each record is.")
    with _prefix_errors(str(path)):
        return nest(root, cutoff=spec.cutoff, **related)


def list_yaml_inputs(path: str | os.PathLike[str]) -> list[Path]:
    """The YAML file and every table that it lists: the files that output must not replace."""
    return [Path(path).resolve(), *(file.path.resolve() for file in _read_spec(Path(path)).tables.values())]


def _read_spec(path: Path) -> TablesSpec:
    try:
        with path.open("rb") as file:
            root = yaml.compose(file, Loader)
        if root is not None:
            count_expanded_values(root, {})
        spec = TablesSpec.model_validate(None if root is None else read_value(root))
    except yaml.YAMLError as error:
        raise SchemaError(f"{path} is not valid YAML: {error}") from error
    except ValidationError as error:
        lines = []
        for problem in error.errors():
            location, message = [str(part) for part in problem["loc"]], problem["msg"]
            if problem["type"] == "extra_forbidden":
                sections: dict[str, type[Section]] = {
                    "tables": FileSection,
                    "snapshots": SnapshotsSection,
                    "related": JoinSection,
                }
                section = TablesSpec if len(location) == 1 else sections[location[0]]
                message = f"Unknown option.{suggest_name(location[-1], section.model_fields)}"
            elif problem["type"] == "model_type":
                message = "Expected lines of the form `option: value`."
            lines.append(f"{path}: {'.'.join(location) or 'top level'}: {message}")
        raise SchemaError("\n".join(lines)) from error
    for table in spec.tables.values():
        table.path = path.parent / table.path
    return spec


def _build_snapshots(section: SnapshotsSection, spec: TablesSpec, location: str) -> pa.Table:
    labels = {}
    for name, sql in section.labels.items():
        with _prefix_errors(f"{location}.labels.{name}"):
            labels[name] = parse_expression(sql, "The label")
    with _prefix_errors(location):
        entities = None if section.entities is None else spec.open_table(section.entities)
        options = section.model_dump(exclude={"table", "labels", "entities"})
        return snapshots(spec.open_table(section.table), labels=labels, entities=entities, **options)


def _build_related(sections: dict[str, JoinSection], spec: TablesSpec, prefix: str) -> dict[str, Related]:
    related = {}
    for name, section in sections.items():
        location = f"{prefix}related.{name}"
        children = _build_related(section.related, spec, f"{location}.")
        with _prefix_errors(location):
            if name in ("cutoff", "on", *OPTION_NAMES):
                raise SchemaError(f"{name!r} is the name of an option. Give the list another name.")
            options = section.model_dump(exclude={"table", "related"})
            options.update(children)
            related[name] = Related(spec.open_table(section.table or name), **options)
    return related


@contextmanager
def _prefix_errors(location: str) -> Iterator[None]:
    """Start the message of an error with its `location` in the file."""
    try:
        yield
    except (SchemaError, DataError) as error:
        error.args = (f"{location}: {error}",)
        raise
