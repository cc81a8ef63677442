"""Opening the records and databases that a command names."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from relflow.errors import SchemaError
lazy from relflow.io.sources import get_column_names, iter_parts, list_source_files
lazy from relflow.io.streams import Stream, source
lazy from relflow.pipeline.databases.database import Database, get_yaml_path
lazy from relflow.pipeline.databases.sources import SqlTable, list_directory_tables, open_sql_database
lazy from relflow.serving.bound_pipeline import apply_text_options


class Reader(NamedTuple):
    """Opens sources with the command's `--encoding` and `--sheet`."""

    encoding: str | None
    sheet: str | None

    def open_records(self, locations: list[str]) -> Stream:
        return source(locations, encoding=self.encoding, sheet=self.sheet)

    def open_optional(self, location: str | list[str] | None) -> Stream | None:
        """Open a secondary input, to which `--sheet` applies only if it is a workbook."""
        if not location:
            return None
        locations = [location] if isinstance(location, str) else location
        has_sheets = all(each.lower().endswith(".xlsx") or os.path.isdir(each) for each in locations)
        return source(locations, encoding=self.encoding, sheet=self.sheet if has_sheets else None)

    def open_database(self, locations: list[str]) -> object:
        if len(locations) > 1:
            raise SchemaError(f"A pipeline reads one database, not {len(locations)} paths. Name their directory.")
        return apply_text_options(locations[0], self.encoding, self.sheet)

    def is_database(self, locations: list[str]) -> bool:
        """Return whether `locations` name several tables, as opposed to the parts of one."""
        if len(locations) > 1:
            return False
        if not os.path.isdir(location := locations[0]):
            return bool(get_yaml_path(location) or open_sql_database(location))
        paths = list_directory_tables(Path(location))
        if len({re.sub(r"[=\d].*", "", name) for name in paths}) < 2:
            return False
        streams = filter(None, (self.open_optional(str(path)) for path in paths.values()))
        column_sets = [
            {name.casefold() for name in get_column_names(next(iter_parts(stream), []))} for stream in streams
        ]
        return set().union(*column_sets) not in column_sets


def list_input_paths(*sources: object) -> list[Path]:
    """Return the local paths that `sources` read. Each is a path, an opened source or None."""
    return [
        path for each in sources if each for path in ([each] if isinstance(each, Path) else list_source_files(each))
    ]


def list_database_paths(location: str, *, with_directory: bool) -> list[Path]:
    """Return the local paths of a database. A data file written to its directory would become one of its tables."""
    table_sources: Iterable[object] = ()
    if os.path.isdir(location) and not with_directory:
        return [Path(str(path)) for path in list_directory_tables(Path(location)).values()]
    if get_yaml_path(location):
        table_sources = [table.source for table in Database.from_yaml(location).tables.values()]
    locations = [
        getattr(each.database, "location", "") if isinstance(each, SqlTable) else each for each in table_sources
    ]
    return [Path(each) for each in (location, *locations) if isinstance(each, str | Path) and os.path.exists(each)]
