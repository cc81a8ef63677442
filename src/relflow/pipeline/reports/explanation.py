"""`Pipeline.explain`: the effects of columns, histories and source rows on each prediction.

Q: queries.
"""

import json
from collections.abc import Iterator, Mapping

import numpy as np
import polars as pl
import pyarrow as pa

from relflow.errors import SchemaError
from relflow.pipeline.ensemble import Ensemble
from relflow.pipeline.featurization.engine import AnchorResolver, Queries
from relflow.pipeline.featurization.store import ColumnStore
from relflow.pipeline.fitting import FittedPipeline
from relflow.pipeline.labels import TaskRows
from relflow.pipeline.ranking.explanation import explain_recommendation
from relflow.pipeline.ranking.ranker import Ranker
from relflow.pipeline.reports.counterfactuals import (
    CounterfactualPredictor,
    SourceColumn,
    StoreView,
    is_timestamp,
    list_anchors,
    list_columns,
    list_histories,
)
from relflow.pipeline.reports.row_effects import iter_searches

# Single rows are searched in this many histories, those with the highest gain.
SEARCHED_HISTORIES = 3
TEXT_COLUMNS = ("kind", "table", "column", "path", "row", "value")
EFFECT_SCHEMA = pa.schema({"query": pa.int64(), **dict.fromkeys(TEXT_COLUMNS, pa.string()), "effect": pa.float64()})


def format_row_names(store: ColumnStore, table: str, rows: np.ndarray) -> list[str]:
    """Return the primary key of each of `rows` or, if the table has none, its index."""
    return [*map(str, rows if store.tables[table].primary_key is None else store.get_keys(table).gather(rows))]


def read_known_values(store: ColumnStore, column: SourceColumn, rows: np.ndarray, cutoffs: np.ndarray) -> list[object]:
    is_time_column = column.name == store.tables[column.table].time
    rows = rows if is_time_column else store.keep_known(store.get_known_times(*column), rows, cutoffs)
    return store.get_column(*column).gather(pl.Series(rows).replace(-1, None)).to_list()


def find_typical_row(values: pl.Series, is_category: bool) -> int | None:
    """Return the index of a value that is the commonest label, or else the median."""
    frame = pl.DataFrame({"value": values}).with_row_index().drop_nulls().sort("value", maintain_order=True)
    if frame.is_empty():
        return None
    position = frame.select(pl.len().over("value")).to_series().arg_max() if is_category else len(frame) // 2
    return int(frame["index"][position or 0])


class EnsembleExplainer:
    def __init__(self, ensemble: Ensemble, rows: TaskRows, queries: Queries, trained_until: int) -> None:
        self.ensemble, self.rows, self.store, self.queries = ensemble, rows, rows.store, queries
        self.trained_until, self.columns = trained_until, list_columns(ensemble, rows)
        self.counterfactual = CounterfactualPredictor(ensemble, rows, queries)
        outputs = self.counterfactual.outputs
        # With several classes, the explained value is the probability of the predicted one.
        self.output_index, self.predictions = outputs.argmax(1), outputs.max(1)

    def measure_effects(self, view: StoreView, query_index: np.ndarray) -> np.ndarray:
        outputs = self.counterfactual.predict_view(view, query_index)
        return np.asarray(
            self.predictions[query_index] - outputs[np.arange(len(outputs)), self.output_index[query_index]]
        )

    def make_column_typical(self, column: SourceColumn, is_anchor_column: bool) -> StoreView | None:
        """Return a view in which every row has the typical value of the training period, if `column` has one."""
        store, view = self.store, StoreView(self.store)
        creation_times = store.get_creation_times(column.table)
        rows = np.flatnonzero(creation_times < self.trained_until)
        if is_timestamp(store, column):
            if not (is_anchor_column and len(rows) and column.name == store.tables[column.table].time):
                return None
            median = np.median(store.get_timestamps(*column).values[rows])
            view.timestamp_editors[column] = lambda times, before: np.minimum(median, before) + 0 * times
            return view
        encoding = store.specs[column.table].columns[column.name].encoding
        values = (
            store.get_column(*column) if encoding == "declared" else pl.Series(store.get_values(*column)).fill_nan(None)
        )
        if values.dtype.is_nested() or (index := find_typical_row(values.gather(rows), encoding == "category")) is None:
            return None
        view.donor_rows[column] = np.full(len(creation_times), rows[index])
        return view

    def iter_column_effects(self) -> Iterator[Mapping[str, object]]:
        resolver, query_index = AnchorResolver(self.store, self.queries), np.arange(len(self.queries))
        for column, anchor in self.columns.items():
            if (view := self.make_column_typical(column, anchor is not None)) is None:
                continue
            part = {"query": query_index, "kind": "column", "table": column.table, "column": column.name}
            if anchor is not None:
                values = read_known_values(self.store, column, resolver.get_rows(anchor), self.queries.cutoffs)
                part |= {"path": str(anchor), "value": [None if value is None else str(value) for value in values]}
            yield part | {"effect": self.measure_effects(view, query_index)}

    def format_rows(self, table: str, rows: np.ndarray, cutoffs: np.ndarray) -> list[str]:
        """Return as JSON each row's time and the columns that the ensemble reads."""
        names = [self.store.tables[table].time, *(column.name for column in self.columns if column.table == table)]
        columns = {
            name: read_known_values(self.store, SourceColumn(table, name), rows, cutoffs) for name in names if name
        }
        members = ({name: values[index] for name, values in columns.items()} for index in range(len(rows)))
        return [json.dumps(member, default=str, ensure_ascii=False) for member in members]

    def iter_history_effects(self) -> Iterator[Mapping[str, object]]:
        anchors = list_anchors(self.ensemble)
        for rank, history in enumerate(list_histories(self.ensemble, self.rows)):
            table = history.path.table
            for search in iter_searches(self.store, self.queries, history, anchors, self.measure_effects):
                results = [search.measure_history(), *(search.iter_row_effects() if rank < SEARCHED_HISTORIES else ())]
                for query_index, source_rows, effects in results:
                    part = {"query": query_index, "kind": "history", "table": table, "effect": effects}
                    if source_rows is not None:
                        part["kind"], part["row"] = "row", format_row_names(self.store, table, source_rows)
                        part["value"] = self.format_rows(table, source_rows, self.queries.cutoffs[query_index])
                    yield part | {"path": f"{history.anchor} < {history.path}"}


def build_effect_table(part: Mapping[str, object]) -> pa.Table:
    """Return the columns of `EFFECT_SCHEMA`, given arrays, one text for all rows, or nothing for null."""
    row_count = len(pa.array(part["query"]))
    values = (part.get(name) for name in EFFECT_SCHEMA.names)
    return pa.table(
        [[each] * row_count if isinstance(each, str | None) else each for each in values], schema=EFFECT_SCHEMA
    )


def explain_ensemble(ensemble: Ensemble, rows: TaskRows, queries: Queries, trained_until: int) -> pa.Table:
    if not len(queries):
        return EFFECT_SCHEMA.empty_table()
    explainer = EnsembleExplainer(ensemble, rows, queries, trained_until)
    parts = map(build_effect_table, [*explainer.iter_column_effects(), *explainer.iter_history_effects()])
    table = pa.concat_tables([EFFECT_SCHEMA.empty_table(), *parts])
    return table.take(np.lexsort((-np.abs(table["effect"].to_numpy()), table["query"].to_numpy())))


def explain_ranker(ranker: Ranker, rows: TaskRows, queries: Queries, item: object) -> pa.Table:
    parts = []
    for index in range(len(queries)):
        table = explain_recommendation(ranker, rows, queries.take(slice(index, index + 1)), item)
        source_tables, source_rows, names = (
            np.asarray(table["table"]),
            table["row"].to_numpy(),
            np.empty(len(table), object),
        )
        for name in set(source_tables):
            names[source_tables == name] = format_row_names(rows.store, name, source_rows[source_tables == name])
        table = table.set_column(table.schema.get_field_index("row"), "row", pa.array(names, pa.string()))
        parts.append(table.append_column("query", pa.repeat(index, len(table))))
    return pa.concat_tables(parts) if parts else EFFECT_SCHEMA.empty_table()


def explain_predictions(
    fitted: FittedPipeline, rows: TaskRows, keys: pl.DataFrame, queries: Queries, item: object
) -> pa.Table:
    """Return the effects on each of `queries`, strongest first, each beside its row of `keys`."""
    if isinstance(fitted.predictor, Ranker):
        effects = explain_ranker(fitted.predictor, rows, queries, item)
    elif item is not None:
        raise SchemaError("item= names a ranked item, but this task is no ranking.")
    else:
        effects = explain_ensemble(fitted.predictor, rows, queries, fitted.trained_until)
    query_index, effects = effects["query"].to_numpy(), effects.drop_columns("query")
    key_columns = {
        f"entity_{column.name}" if column.name in effects.schema.names else column.name: column.to_arrow()
        for column in keys[query_index]
    }
    return pa.table(key_columns | dict(zip(effects.schema.names, effects.columns, strict=True)))
