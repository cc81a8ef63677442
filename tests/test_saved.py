"""Models that released versions saved must keep their predictions. Never regenerate the files in `saved*/`."""

import datetime as dt
import json
from pathlib import Path

import pytest
import torch
from conftest import is_close

import relflow as rf
from relflow.serialization import container

SAVED = Path(__file__).parent / "saved"
DIRECTORIES = sorted(SAVED.iterdir())
FEED_FORWARD_BIAS = ("encoder.feed_forward_blocks.1.up.bias", "/orders")


def flatten_values(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value.timestamp() if isinstance(value, dt.datetime) else value}
    members = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: leaf for key, member in members for name, leaf in flatten_values(member, f"{path}/{key}").items()}


def read_json(directory, name):
    return json.loads((directory / f"{name}.json").read_text())


@pytest.mark.filterwarnings("ignore:.*trained")
@pytest.mark.parametrize("directory", DIRECTORIES, ids=lambda directory: directory.name)
def test_a_released_model_predicts_as_before_and_after_saving_again(directory, tmp_path):
    records, model = read_json(directory, "records"), rf.Model.load(directory / "model.rf")
    predictions = model.predict(records)
    actual, expected = flatten_values(predictions.to_pylist()), flatten_values(read_json(directory, "predictions"))
    has_untrained_target = directory.name == "format1_edited"
    assert bool(model._model_state.find_untrained_blocks()) == has_untrained_target
    if has_untrained_target:
        assert {row["flag"]["content"] for row in predictions["predictions"].to_pylist()} == {None}
        actual, expected = ({path: each[path] for path in each if "/flag/" not in path} for each in (actual, expected))
    assert actual == {
        path: pytest.approx(leaf, rel=1e-7, abs=1e-4) if isinstance(leaf, float) else leaf
        for path, leaf in expected.items()
    }
    assert rf.Model.load(model.save(tmp_path / "model.rf")).predict(records).equals(predictions)


def test_a_released_model_trained_on_items_after_the_cutoff_allows_them():
    def get_future_flags(name):
        leaves = rf.Model.load(SAVED / name / "model.rf").schema.requests.values()
        return {leaf.future for leaf in leaves if isinstance(leaf, rf.Time) and not leaf.cutoff}

    assert True in get_future_flags("format1_after_cutoff")
    assert get_future_flags("format1") == {False}


def test_a_released_model_trains_further_with_its_statistics():
    records, model = read_json(SAVED / "format1_causal", "records"), rf.Model.load(SAVED / "format1_causal/model.rf")
    before = sum(rf.Boolean.counts(model, "y").values())
    model.fit(records, validate=records, max_epochs=1, verbose=False)
    assert before > 0 and sum(rf.Boolean.counts(model, "y").values()) == before + len(records)


def test_a_released_model_of_every_type_trains_further():
    model = rf.Model.load(SAVED / "format1/model.rf")
    assert len({leaf.type for leaf in model.schema.requests.values()}) >= 11
    model.fit(read_json(SAVED / "format1", "records") * 2, max_epochs=1, verbose=False)
    assert [entry["epoch"] for entry in model.history] == [1] and model.history[0]["loss/train"] > 0


@pytest.mark.parametrize("directory", DIRECTORIES, ids=lambda directory: directory.name)
def test_every_parameter_and_saved_buffer_has_a_weight_key(directory):
    network = rf.Model.load(directory / "model.rf")._model_state.network
    keyed = {id(block.tensor) for block in network.iter_weight_blocks()}
    # An empty matrix, or an embedding table with only its zero row, holds no block.
    tensors = [tensor for tensor in network.state_dict(keep_vars=True).values() if tensor.any()]
    assert tensors and {id(tensor) for tensor in tensors} <= keyed


@pytest.mark.parametrize("format1", [False, True])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda weights: weights.pop(FEED_FORWARD_BIAS), "feed_forward_blocks.1.up.bias' of /orders is missing"),
        (lambda weights: weights.pop(("content", "/orders/price")), "'content' of /orders/price is missing"),
        (lambda weights: weights.update({("state", "/tags"): torch.zeros(3, 8)}), r"shape \[3, 8\], not \[4, 8\]"),
        (lambda weights: weights.clear(), "no weights"),
    ],
)
def test_a_missing_or_misshapen_block_is_rejected(damage, message, format1, tmp_path):
    source = SAVED / "format1_layers/model.rf"
    content = container.read_container(source if format1 else rf.Model.load(source).save(tmp_path / "new.rf"), "model")
    damage(content["weights"])
    container.write_container(tmp_path / "damaged.rf", "model", content)
    with pytest.raises(rf.ModelFileError, match=f"damaged.rf.*{message}"):
        rf.Model.load(tmp_path / "damaged.rf")


def test_an_entire_layer_may_be_missing_only_if_the_file_lists_it_as_untrained(tmp_path):
    model = rf.Model.load(SAVED / "format1_layers/model.rf")
    model.update("orders", n_layers=3)
    content = container.read_container(model.save(tmp_path / "edited.rf"), "model")
    assert rf.Model.load(tmp_path / "edited.rf").schema == model.schema
    container.write_container(tmp_path / "damaged.rf", "model", content | {"untrained_blocks": []})
    with pytest.raises(rf.ModelFileError, match=r"feed_forward_blocks\.2.* is missing"):
        rf.Model.load(tmp_path / "damaged.rf")


@pytest.mark.parametrize("path", sorted(SAVED.parent.glob("saved_pipelines/*/*.rf")), ids=lambda path: path.stem)
def test_a_released_pipeline_predicts_as_before(path):
    predictions = rf.Pipeline.load(path).predict(path.parent / "shop", at="2024-07-15")
    assert is_close(predictions, rf.as_table(path.with_suffix(".parquet")), 1e-4)
