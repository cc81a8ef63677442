"""Which tables of a fitted pipeline can be partitioned by entity without changing any prediction."""

from collections import defaultdict

import numpy as np
import polars as pl

from relflow.pipeline.ensemble import Ensemble
from relflow.pipeline.featurization.paths import Anchor, HistoryPath, Link
from relflow.pipeline.labels import TaskRows
from relflow.pipeline.task import CUTOFF
from relflow.tables.labels import parse_expression

# The links from the entity down to a table, or None if other entities' rows of that table are read.
type Route = tuple[Link, ...] | None


class RoutePlanner:
    """Collects every way in which each table is read. Only the declarations of `rows.store` are used."""

    def __init__(self, rows: TaskRows) -> None:
        self.store, self.routes = rows.store, defaultdict[str, set[Route]](set)

    def add_table(self, table: str, route: Route) -> None:
        """Add a table, with the parents from which its undated rows take their time."""
        if route not in self.routes[table]:
            self.routes[table].add(route)
            for link in () if self.store.tables[table].time else self.store.graph.parent_links[table]:
                if self.store.is_dated(str(link.parent)):
                    self.add_parent(link, route)

    def add_parent(self, link: Link, route: Route) -> None:
        self.add_table(link.parent or link.table, route[:-1] if route and route[-1] == link else None)

    def add_child(self, link: Link, route: Route) -> Route:
        """Add the children along `link`, with their own children if those date them. Return their route."""
        route = None if route is None else (*route, link)
        self.add_table(link.table, route)
        for dating_link in self.store.specs[link.table].dated_by:
            self.add_child(dating_link, route)
        return route

    def add_path(self, anchor: Anchor, path: HistoryPath | None, via: list[Link]) -> Route:
        """Add the tables on the way to a history, and the parents `via` which its rows are read. Return its route."""
        route: Route = ()
        for step in anchor.steps:
            if step.to_newest_child:
                route = self.add_child(step.link, route)
            else:
                self.add_parent(step.link, None)
                route = None
        for link in path.links if path else ():
            route = self.add_child(link, route)
        for link in via:
            self.add_parent(link, route)
        return route


def plan_routes(rows: TaskRows, predictor: object) -> dict[str, Route]:
    """Return the route of each table that prediction reads."""
    planner, graph, entity = RoutePlanner(rows), rows.store.graph, next(iter(rows.entities.values()))
    where, cutoffs = rows.task.where, pl.Series(rows.axis.to_arrow(np.zeros(0, np.int64)))
    columns = {**rows.store.tables[entity].read().schema, CUTOFF: cutoffs.dtype}
    is_row_wise = where is None or parse_expression(where, "where").meta.is_row_separable(schema=columns)
    if not isinstance(predictor, Ensemble) or len(rows.entities) > 1 or not is_row_wise:
        # A ranking, a second entity column and a `where` that aggregates all read other entities' rows.
        return dict.fromkeys(rows.store.tables)
    planner.add_table(entity, ())
    for link in [*rows.store.specs[entity].dated_by, *([rows.event_link] if rows.task.events else [])]:
        planner.add_child(link, ())
    for feature in predictor.feature_set.features:
        value, via = feature.value, []
        if value is not None and value.operation == "new_key":
            via = [link for link in graph.parent_links[feature.table] if link.columns == (value.column,)]
        route = planner.add_path(feature.anchor, feature.path, [value.via] if value and value.via else via)
        children = graph.child_links[feature.anchor.table] if feature.statistic == "idle_time" else []
        for link in [feature.child_link] if feature.child_link else children:
            planner.add_child(link, route)
        if feature.other_anchor is not None:
            planner.add_path(feature.other_anchor, None, [])
    routes = {table: next(iter(found)) if len(found) == 1 else None for table, found in planner.routes.items()}
    # Rows are assigned to partitions along their route, so every table on it must be partitioned along it too.
    while broken := [table for table, route in routes.items() if route and routes[str(route[-1].parent)] != route[:-1]]:
        routes |= dict.fromkeys(broken)
    return routes
