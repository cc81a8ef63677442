"""The question that a pipeline answers."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

import polars as pl
import yaml
from pydantic import BeforeValidator, Field, model_validator

from relflow.errors import SchemaError, suggest_name
from relflow.pipeline.databases.database import Database
from relflow.pipeline.expressions import dump_expression, load_expression
from relflow.pipeline.featurization.paths import Link
from relflow.schema.options import Count, Flag, Options
from relflow.schema.yaml_io import Loader, count_expanded_values, read_value
from relflow.tables.durations import parse_duration
from relflow.tables.labels import parse_expression

CUTOFF = "as_of"
EXPRESSION_OPTIONS = ("label", "where")

type Metric = Literal["auc", "log_loss", "accuracy", "mae", "rmse", "poisson", "tweedie"]
Duration = Annotated[str, BeforeValidator(lambda value: parse_duration(value, "duration"))]


class Task(Options):
    """What to predict, for which entities, and how far ahead.

    Attributes:
        entity: A table's name, or `{column of the label table: table}`, which may have several entries.
        target: The name of the predicted column.
        horizon: How far past `as_of` a label looks, such as `"30d"`.
        events: The table of the entity's events, or `"table.foreign_key"` if two of its keys lead to the entity.
        label: A Polars expression or SQL text that reduces the events in `[as_of, as_of + horizon)` to one value.
        where: A Polars expression or SQL text over the entity's columns and `as_of`, which selects the population.
        active_within: Keep only entities with an event in this long before `as_of`.
        every: The step between training cutoffs. The default is the horizon, or less when the data is short.
        metric: Sets the loss. By default, numbers get their mean and classes their probabilities.
        items: For a ranking, the table whose keys are ranked.
        top_k: For a ranking, the most keys in a list.
        exclude_seen: For a ranking, leave out the items that the entity has had before.
    """

    entity: str | Annotated[dict[str, str], Field(min_length=1)]
    target: Annotated[str, Field(min_length=1)]
    horizon: Duration
    events: str | None = None
    label: pl.Expr | str | None = None
    where: pl.Expr | str | None = None
    active_within: Duration | None = None
    every: Duration | None = None
    metric: Metric | None = None
    items: str | None = None
    top_k: Annotated[Count, Field(le=1000)] = 10
    exclude_seen: Flag = False

    def __init__(self, entity: object = None, target: object = None, horizon: object = None, **options: object) -> None:
        required = {"entity": entity, "target": target, "horizon": horizon}
        super().__init__(**{name: value for name, value in required.items() if value is not None}, **options)

    @model_validator(mode="after")
    def check_options(self) -> Self:
        for option in ("label", "active_within", "items"):
            if getattr(self, option) is not None and self.events is None:
                raise ValueError(f"{option} needs events, the table of the entity's events")
        if self.items is None and (self.top_k != 10 or self.exclude_seen):
            raise ValueError("top_k and exclude_seen apply to a ranking, which needs items")
        if self.items is not None and (self.label is not None or self.metric is not None):
            raise ValueError("a ranking takes neither label nor metric: its label is the list of items in the horizon")
        if isinstance(self.entity, dict) and len(self.entity) > 1 and (self.events or self.where is not None):
            raise ValueError("events and where need a single entity table. With several, pass labels to fit")
        if self.target == CUTOFF:
            raise ValueError(f"the target cannot be named {CUTOFF!r}, which is the cutoff column")
        for option in EXPRESSION_OPTIONS:
            if (expression := getattr(self, option)) is not None:
                parse_expression(expression, option)
                dump_expression(expression, option)
        return self

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> Self:
        """Read a task from a YAML file with the constructor's keywords, in which expressions are SQL text."""
        try:
            with Path(path).open("rb") as file:
                root = yaml.compose(file, Loader)
        except (yaml.YAMLError, RecursionError) as error:
            raise SchemaError(f"{path} is not valid YAML: {error}") from None
        if not isinstance(root, yaml.MappingNode):
            raise SchemaError(f"{path} must hold lines of the form `option: value`, such as `entity: customers`.")
        count_expanded_values(root, {})
        try:
            return cls(**read_value(root))
        except SchemaError as error:
            raise SchemaError(f"{path}: {error}") from None

    def dump_options(self) -> dict[str, object]:
        options = {name: getattr(self, name) for name in type(self).model_fields}
        return options | {name: dump_expression(options[name], name) for name in EXPRESSION_OPTIONS}

    @classmethod
    def load_options(cls, dump: Mapping[str, dict[str, str] | str | None]) -> Self:
        return cls(**{**dump, **{name: load_expression(dump[name]) for name in EXPRESSION_OPTIONS}})

    def get_entity_tables(self, database: Database) -> dict[str, str]:
        """Return the table of each key column of the label table."""
        for name in [self.entity] if isinstance(self.entity, str) else self.entity.values():
            check_keyed_table(database, name, "entity")
        entities = self.entity
        if isinstance(entities, str):
            entities = {str(database.tables[entities].primary_key): entities}
        if clashing := entities.keys() & {CUTOFF, self.target, f"{self.target}_probability", f"{self.target}_scores"}:
            raise SchemaError(f"The entity column {clashing.pop()!r} has the name of an output. Rename one of them.")
        return entities

    def find_event_link(self, database: Database) -> Link:
        """Return the foreign key from `events` to the entity."""
        (entity,), events = self.get_entity_tables(database).values(), str(self.events)
        table, _, column = (events, "", "") if events in database.tables else events.rpartition(".")
        if table not in database.tables:
            raise SchemaError(f"events={events!r} is not a table.{suggest_name(table or events, database.tables)}")
        keys = [key for key, parent in database.tables[table].foreign_keys.items() if parent == entity]
        if column and column not in keys:
            raise SchemaError(f"events={events!r} names no foreign key to {entity!r}. Those of {table!r} are {keys}.")
        if not column and len(keys) != 1:
            fix = f'Name one, as in events="{table}.{keys[0]}".' if keys else "Declare one in its foreign_keys."
            raise SchemaError(f"The events {table!r} have {len(keys)} foreign keys to the entity {entity!r}. {fix}")
        return Link(table, (column or keys[0],), entity)


def check_keyed_table(database: Database, name: str, option: str) -> None:
    if name not in database.tables:
        hint = suggest_name(name, database.tables) or f" The tables are {list(database.tables)}."
        raise SchemaError(f"The task's {option} {name!r} is not a table of the database.{hint}")
    if database.tables[name].primary_key is None:
        raise SchemaError(f"The task's {option} table {name!r} has no primary key. Declare its primary_key.")
