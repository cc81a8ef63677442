import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors
import safetensors.torch
import torch
from conftest import fit_model, is_close, make_customer_model, make_model

import relflow as rf
from relflow.serialization import container


@pytest.fixture
def path(fitted, tmp_path):
    return fitted.save(tmp_path / "model.rf")


def test_moved_file_loads_the_same_model(fitted, records, path, tmp_path):
    assert os.listdir(tmp_path) == ["model.rf"]
    (tmp_path / "elsewhere").mkdir()
    loaded = rf.Model.load(shutil.move(path, tmp_path / "elsewhere" / "other.bin"))
    assert loaded.predict(records).equals(fitted.predict(records))
    assert (loaded.schema, loaded.preset) == (fitted.schema, fitted.preset) and is_close(
        loaded.history, fitted.history, 0
    )
    assert rf.Boolean.counts(loaded, "churned") == rf.Boolean.counts(fitted, "churned")
    assert rf.Category.vocabulary(loaded, "orders/lines/sku") == rf.Category.vocabulary(fitted, "orders/lines/sku")


def test_loaded_model_trains_like_the_saved_one(model, records, path):
    assert fit_model(rf.Model.load(path), records).predict(records).equals(fit_model(model, records).predict(records))


def test_unfitted_model_keeps_its_schema(tmp_path):
    model = make_customer_model(batch_size=7)
    loaded = rf.Model.load(model.save(str(tmp_path / "m.rf")))
    assert (loaded.schema, loaded.batch_size) == (model.schema, 7)


def test_new_process_predicts_without_importing_lightning(fitted, records, path):
    script = (
        "import datetime, sys, relflow as rf\n"
        f"print(rf.Model.load(sys.argv[1]).predict({records[0]!r}).to_pylist())\n"
        "assert not {'lightning', 'fastapi'} & sys.modules.keys()"
    )
    process = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True)
    assert process.stdout.strip() == str(fitted.predict(records[0]).to_pylist())


def test_failed_save_keeps_the_previous_file(model, path, monkeypatch):
    def write_half(self, data):
        with open(self, "wb") as file:
            file.write(data[: len(data) // 2])
        raise OSError("No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(type(path), "write_bytes", write_half)
    with pytest.raises((OSError, ValueError), match="No space"):
        model.save(path)
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


def increment_format(data):
    return data.replace(b'"format":"2"', b'"format":"3"')


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda data: data[:-100], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "altered"),
        (lambda data: data.replace(b"tail", b"head"), "altered"),
        (increment_format, "newer"),
        (lambda data: pickle.dumps({"weights": [1.0]}), "not a relflow model"),
        (lambda data: safetensors.torch.save({"weight": torch.zeros(2)}), "not a relflow model"),
    ],
)
def test_corrupt_file_error_names_the_file_and_the_cause(path, corrupt, cause):
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(rf.ModelFileError, match=f"model.rf.*{cause}"):
        rf.Model.load(path)


def test_threads_save_concurrently(fitted, records, tmp_path):
    paths = [tmp_path / f"{index % 3}.rf" for index in range(8)]
    with ThreadPoolExecutor(8) as pool:
        saved_paths = set(pool.map(fitted.save, paths))
    assert set(tmp_path.iterdir()) == saved_paths
    assert all(rf.Model.load(path).predict(records).equals(fitted.predict(records)) for path in saved_paths)


def test_output_metadata_has_the_version_that_saved_the_model(path, records):
    container.write_container(path, "model", container.read_container(path, "model") | {"version": "1.2.3"})
    model = rf.Model.load(path)
    assert model.version == "1.2.3"
    for flat in (False, True):
        assert model.predict(records, flat=flat).schema.metadata == {b"relflow.model_version": b"1.2.3"}


def test_model_and_pipeline_files_are_not_interchangeable(path, tmp_path):
    container.write_container(pipeline_path := tmp_path / "pipeline.rf", "pipeline", {})
    assert [container.read_container_kind(each) for each in (path, pipeline_path)] == ["model", "pipeline"]
    with pytest.raises(rf.ModelFileError, match=r"is a pipeline, not a model\. .*Pipeline\.load"):
        rf.Model.load(pipeline_path)
    with pytest.raises(rf.ModelFileError, match=r"is a model, not a pipeline\. .*Model\.load"):
        container.read_container(path, "pipeline")


def test_saved_model_applies_the_decimal_mark_of_its_training_file(tmp_path):
    (training_file := tmp_path / "train.tsv").write_text("x\ty\n" + "".join(f"{n}.100,5\t{n}\n" for n in range(1, 10)))
    (ambiguous_file := tmp_path / "new.tsv").write_text("x\tid\n2.500\t1\n7.100\t2\n")
    model = fit_model(make_model(x=rf.Number, y=rf.Number(mask=True)), training_file, max_epochs=1)
    loaded = rf.Model.load(model.save(tmp_path / "m.rf"))
    assert loaded.predict(ambiguous_file).equals(model.predict([{"x": 2500}, {"x": 7100}]))


def test_missing_file_error_names_the_file(tmp_path):
    with pytest.raises(rf.ModelFileError, match=r"absent\.rf"):
        rf.Model.load(tmp_path / "absent.rf")


def test_custom_type_cannot_take_the_name_of_an_unimported_built_in_type():
    script = "import relflow as rf\nclass Vector(rf.Datatype): pass"
    assert "'vector' is taken" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
