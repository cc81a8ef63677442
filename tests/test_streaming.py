"""Training and prediction on streamed sources, data module options, and `Writer`."""

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
import torch
from conftest import fit_sum_model, make_sum_records

import relflow as rf

TABLE, VALIDATION_TABLE = make_sum_records(200), make_sum_records(64, 1000)


@pytest.fixture(scope="module")
def model():
    return fit_sum_model(TABLE, validate=VALIDATION_TABLE)


@pytest.fixture
def input_directory(tmp_path):
    for name, part in (("a/0.parquet", TABLE[:70]), ("a/1.parquet", TABLE[70:90]), ("b/0.parquet", TABLE[90:])):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(part, tmp_path / "in" / name, row_group_size=16)
    (tmp_path / "in" / "_SUCCESS").touch()
    return tmp_path / "in"


def have_equal_predictions(first, second):
    return np.allclose(first["y_probability"], second["y_probability"], atol=1e-5) and first["id"] == second["id"]


def test_every_source_trains_and_predicts_alike(model, input_directory):
    class DictDataset(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(TABLE.to_pylist())

    pytest.importorskip("duckdb")
    query, values = "SELECT * FROM read_parquet(?) ORDER BY id", [f"{input_directory}/*/*.parquet"]
    sources = [
        input_directory,
        f"{input_directory}/**/*.parquet",
        rf.source(input_directory, match=r"\d\.parquet"),
        rf.source(input_directory.as_uri()),
        rf.source(str(input_directory), filesystem=pyarrow.fs.LocalFileSystem()),
        ds.dataset(input_directory),
        lambda: iter(TABLE.to_batches(48)),
        rf.CustomDataModule(train=DictDataset(), predict=DictDataset(), num_workers=2),
        rf.DuckDBDataModule(train=query, predict=query, parameters={"train": values, "predict": values}),
    ]
    expected = model.predict(TABLE, flat=True, retain="id")
    for source in sources:
        assert have_equal_predictions(
            fit_sum_model(source, validate=VALIDATION_TABLE).predict(source, flat=True, retain="id"), expected
        ), source


def test_source_reads_partitions_and_other_formats(tmp_path):
    ds.write_dataset(TABLE.drop("items"), tmp_path, format="ipc", partitioning=["y"], partitioning_flavor="hive")
    assert sorted(rf.as_table(rf.source(tmp_path, partitioning="hive"))["id"].to_pylist()) == list(range(200))
    with pytest.raises(rf.DataError, match="absent"):
        rf.source(tmp_path / "absent", partitioning="hive")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample": {"predict": 0.5}}, "training only"),
        ({"epoch_size": {"predict": 5}}, "training only"),
        ({"sample": {"trian": 0.5}}, "Did you mean 'train'"),
        ({"shufle": True}, "Did you mean 'shuffle'"),
        ({"seed": -1}, "seed"),
        ({"persistent_workers": True}, "persistent_workers"),
    ],
)
def test_invalid_data_module_options(options, message):
    with pytest.raises(rf.SchemaError, match=message):
        rf.ArrowDataModule(train=TABLE, **options)


def test_writer_keeps_order_and_replaces_only_complete_results(model, input_directory, tmp_path):
    output_directory = tmp_path / "scores"

    def write_predictions(data):
        return model.predict(
            data, flat=True, retain="id", callbacks=rf.Writer(output_directory), return_predictions=False
        )

    assert write_predictions(input_directory) is None
    assert have_equal_predictions(pq.read_table(output_directory), model.predict(TABLE, flat=True, retain="id"))
    with pytest.raises(rf.DataError):
        write_predictions(TABLE.drop("items"))
    assert len(pq.read_table(output_directory)) == 200
    (output_directory / ".rank-0.parquet.0.partial").touch()
    write_predictions(TABLE[:0])
    assert [file.name for file in output_directory.iterdir()] == ["rank-0.parquet"] and not len(
        pq.read_table(output_directory)
    )
    with pytest.raises(rf.DataError):
        write_predictions(lambda: [TABLE, TABLE.drop("items")])
    assert [file.name for file in output_directory.iterdir()] == ["rank-0.parquet"]
    write_predictions(lambda: [TABLE, TABLE.set_column(0, "id", pa.nulls(200))])
    assert pq.read_table(output_directory)["id"].null_count == 200
    pq.write_table(TABLE, other_file := output_directory / "rank-7.parquet")
    write_predictions(TABLE)
    assert pq.read_table(other_file) == TABLE
    with pytest.raises(rf.DataError, match="input"):
        write_predictions(output_directory)
