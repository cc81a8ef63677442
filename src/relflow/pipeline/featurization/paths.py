"""Paths along foreign keys: to single rows (anchors) and to lists of rows (histories)."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

MAX_ANCHOR_DEPTH = 2
MAX_HISTORY_DEPTH = 3
MAX_PATHS_PER_TABLE = 48


@dataclass(frozen=True)
class Link:
    """The foreign key `table.columns` to `parent`. With no parent, rows that share the columns' values are a group."""

    table: str
    columns: tuple[str, ...]
    parent: str | None

    def __str__(self) -> str:
        return f"{self.table}.{'+'.join(self.columns)}"


@dataclass(frozen=True)
class Step:
    """One hop to a single row: up a link to the parent, or down it to the newest child."""

    link: Link
    to_newest_child: bool = False


@dataclass(frozen=True)
class Anchor:
    """The row that `steps` reach from the entity in the label table's `column`."""

    column: str
    entity_table: str
    steps: tuple[Step, ...] = ()

    @property
    def table(self) -> str | None:
        """The table of the row, or None for a group."""
        if not self.steps:
            return self.entity_table
        return self.steps[-1].link.table if self.steps[-1].to_newest_child else self.steps[-1].link.parent

    @property
    def depth(self) -> int:
        return sum(not step.to_newest_child for step in self.steps)

    def extend(self, *steps: Step) -> Anchor:
        return Anchor(self.column, self.entity_table, (*self.steps, *steps))

    def __str__(self) -> str:
        hops = (
            f"newest {step.link.table}" if step.to_newest_child else "+".join(step.link.columns) for step in self.steps
        )
        return " > ".join([self.column, *hops])


@dataclass(frozen=True)
class HistoryPath:
    """The descendants of an anchor along `links`. With `time_column`, each dates from when that column is known."""

    links: tuple[Link, ...]
    time_column: str | None = None

    @property
    def table(self) -> str:
        return self.links[-1].table

    def __str__(self) -> str:
        return " < ".join(map(str, self.links)) + (f" by {self.time_column}" if self.time_column else "")


class LinkGraph:
    """The foreign keys of a database, by child and by parent."""

    def __init__(self, foreign_keys: Mapping[str, Mapping[str, str]]) -> None:
        self.parent_links = {
            table: [Link(table, (column,), keys[column]) for column in sorted(keys)]
            for table, keys in sorted(foreign_keys.items())
        }
        self.child_links: dict[str | None, list[Link]] = {table: [] for table in foreign_keys}
        for links in self.parent_links.values():
            for link in links:
                self.child_links[link.parent].append(link)

    def iter_anchors(self, entity: Anchor) -> Iterator[Anchor]:
        """Yield the entity, its ancestors, and the other parents of its newest children, nearest first."""
        level = [entity]
        for _ in range(MAX_ANCHOR_DEPTH + 1):
            yield from level
            parents = [anchor.extend(Step(link)) for anchor in level for link in self.parent_links[str(anchor.table)]]
            if level == [entity]:
                others = {
                    link.parent: entity.extend(Step(child, to_newest_child=True), Step(link))
                    for child in self.child_links[entity.table]
                    for link in self.parent_links[child.table]
                    if link.parent != entity.table
                }
                parents += others.values()
            level = parents[:MAX_PATHS_PER_TABLE]
