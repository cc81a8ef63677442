"""Ordinary tables to nested records, with nothing from the future in them."""

from relflow.tables.nest import nest
from relflow.tables.related import Related
from relflow.tables.snapshots import snapshots
from relflow.tables.split import split
from relflow.tables.yaml_spec import from_yaml, list_yaml_inputs

__all__ = ["Related", "from_yaml", "list_yaml_inputs", "nest", "snapshots", "split"]
