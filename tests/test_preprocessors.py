"""Preprocessors on streams and in requests, and their saved descriptions."""

import itertools
import json

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relflow as rf
from relflow.io import processors
from relflow.io.projection import ColumnProjection
from relflow.io.sources import concat_parts

TABLE = pa.table({"x": [index * 7 % 9000 for index in range(20_000)]})
FUNCTIONS = {
    "filter": lambda frame: frame.filter(pl.col("x") % 2 == 0),
    "rank": lambda frame: frame.select(pl.col("x").rank()),
    "scale by maximum": lambda frame: frame.select(pl.col("x") / pl.col("x").max()),
    "deduplicate": lambda frame: frame.unique(maintain_order=True),
    "sort": lambda frame: frame.sort("x"),
}


def iter_outputs(data, function, **options):
    return processors.iter_processed_parts(data, ColumnProjection(), [rf.preprocess(function, **options)], None, {})


@pytest.mark.parametrize("buffer_rows", [100, 100_000])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_file_gives_the_result_of_the_table(name, buffer_rows, tmp_path, monkeypatch):
    monkeypatch.setattr(processors, "BUFFER_ROWS", buffer_rows)
    pq.write_table(TABLE, path := tmp_path / "rows.parquet")
    assert concat_parts(iter_outputs(path, FUNCTIONS[name])) == FUNCTIONS[name](pl.DataFrame(TABLE)).to_arrow()


def test_endless_source_needs_a_row_wise_function_or_a_scope(monkeypatch):
    monkeypatch.setattr(processors, "BUFFER_ROWS", 100)

    def repeat_rows():
        return itertools.repeat(TABLE[:60])

    assert len(next(iter_outputs(repeat_rows, FUNCTIONS["filter"]))) == 30
    assert len(next(iter_outputs(repeat_rows, FUNCTIONS["rank"], scope="partition"))) == 60
    with pytest.raises(rf.SchemaError, match='scope="dataset"'):
        next(iter_outputs(repeat_rows, FUNCTIONS["rank"]))


@pytest.mark.parametrize("function", [FUNCTIONS["sort"], pl.DataFrame.reverse, pl.DataFrame.clone])
@pytest.mark.parametrize("values", [[1, 3, 2], [3, 1], [1, 3, 2, 1], [0, 2, 1, 9]])
def test_request_keeps_its_order(function, values):
    records = [{"x": value} for value in values]
    outputs = processors.preprocess_in_order(
        [rf.preprocess(lambda frame: function(frame))], records, ColumnProjection(), {}
    )
    assert concat_parts(outputs).to_pylist() == records


def test_description_identifies_the_arguments():
    @rf.preprocess
    def convert_prices(frame, *, rates, digits=2, strata=None):
        return frame

    expected = {"name": "convert_prices", "arguments": {"rates": {"1": ["a", "b"]}, "digits": 2}}
    assert convert_prices.partial(rates={1: {"b", "a"}}).to_dict() == expected
    assert convert_prices.partial(rates={1: ("a", "b")}, digits=2).to_dict() == expected
    frames = [pl.DataFrame({"rate": [rate]}) for rate in (1.0, 1.0, 2.0)]
    first, same, other = (json.dumps(convert_prices.partial(rates=frame).to_dict()) for frame in frames)
    assert first == same != other
