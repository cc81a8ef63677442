"""Text, on a real encoder."""

import json
import re
import shutil
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

import relflow as rf
from relflow.datatypes.text_encoder import EmbeddingSettings, TextEncoder

FOOD = ["pizza", "soup", "bread", "salad", "cheese", "noodles", "cake", "rice", "steak", "pancakes", "curry", "tacos"]
TRANSPORT = ["bus", "train", "taxi", "ferry", "tram", "plane", "truck", "subway", "bicycle", "van", "boat", "scooter"]
TEMPLATES = ["the {} was late", "I liked the {}", "we paid for the {}", "a complaint about the {}"]
UNSEEN = {
    "my lasagne tasted of nothing": True,
    "delicious dumplings and sushi": True,
    "an omelette with mushrooms": True,
    "too much salt in this stew": True,
    "our flight got cancelled": False,
    "that motorcycle needs new tyres": False,
    "railway carriages are crowded": False,
    "stuck on a motorway in my car": False,
}
REQUESTS = [{"note": note} for note in UNSEEN]
ROWS = [
    {"note": template.format(word), "food": word in FOOD} for template, word in product(TEMPLATES, FOOD + TRANSPORT)
] * 3


@pytest.fixture(scope="module")
def directory():
    try:
        files = ["config.json", "tokenizer*", "vocab.txt", "special*", "model.safetensors"]
        return snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=files)
    except OSError as error:
        pytest.skip(f"The encoder cannot be fetched: {error}")


@pytest.fixture(scope="module")
def model(directory):
    return rf.Model.xs(note=rf.Text, food=rf.Boolean(mask=True)).fit(ROWS, max_epochs=10, verbose=False)


@pytest.fixture
def loaded(model, tmp_path):
    return rf.Model.load(model.save(tmp_path / "model.rf"))


def predict_probabilities(model, rows=REQUESTS):
    return model.predict(rows, flat=True)["food_probability"].to_numpy()


def test_predictions_generalize_to_new_wordings(model, loaded):
    assert model.predict(REQUESTS, flat=True)["food"].to_pylist() == list(UNSEEN.values())
    assert loaded.predict(REQUESTS).equals(model.predict(REQUESTS))


def test_each_string_is_encoded_once(model, monkeypatch):
    encoded, embed_batch = [], TextEncoder.embed_batch

    def record_batch(self, strings, *options):
        encoded.extend(strings)
        return embed_batch(self, strings, *options)

    monkeypatch.setattr(TextEncoder, "embed_batch", record_batch)
    rows = [{"note": note} for note in ["", "tea", None, "tea", "long " * 2000, ROWS[0]["note"]]]
    assert np.isfinite([predict_probabilities(model, rows), predict_probabilities(model, rows)]).all()
    assert encoded == ["", "tea", "long " * 2000]


def test_another_directory_with_the_same_encoder_gives_each_record_its_result(model, loaded, directory):
    loaded.update("note", model=directory)
    assert [predict_probabilities(loaded, row)[0] for row in REQUESTS] == pytest.approx(
        predict_probabilities(model), abs=1e-4
    )


def test_a_different_or_missing_encoder_is_rejected(loaded, directory, tmp_path):
    other = shutil.copytree(directory, tmp_path / "other")
    weights = load_file(other / "model.safetensors")
    weights["embeddings.LayerNorm.bias"] = weights["embeddings.LayerNorm.bias"] + 0.1
    save_file(weights, other / "changed", {"format": "pt"})
    (other / "changed").replace(other / "model.safetensors")
    loaded.update("note", model=str(other))
    with pytest.raises(ValueError, match="/note was trained with a different encoder"):
        loaded.predict(REQUESTS)
    loaded.update("note", model=str(tmp_path))
    with pytest.raises(ValueError, match="/note cannot load the encoder"):
        loaded.predict(REQUESTS)


def test_different_tokenizer_settings_are_rejected(loaded, directory, tmp_path):
    cased = shutil.copytree(directory, tmp_path / "cased")
    for name, key in (("tokenizer_config.json", "do_lower_case"), ("tokenizer.json", "lowercase")):
        text = (cased / name).read_text(encoding="utf-8")
        (cased / name).write_text(re.sub(f'"{key}": ?true', f'"{key}": false', text), encoding="utf-8")
    loaded.update("note", model=str(cased))
    with pytest.raises(rf.SchemaError, match=r"different encoder.*tokenizer settings"):
        loaded.predict(REQUESTS)


def test_smaller_tokenizer_limit_is_rejected(loaded, directory, tmp_path):
    config_path = shutil.copytree(directory, tmp_path / "short") / "tokenizer_config.json"
    config = re.sub(r'"model_max_length": ?[0-9]+', '"model_max_length": 6', config_path.read_text(encoding="utf-8"))
    config_path.write_text(config, encoding="utf-8")
    loaded.update("note", model=str(config_path.parent))
    with pytest.raises(rf.SchemaError, match=r"different encoder.*tokenizer settings"):
        loaded.predict(REQUESTS)


def test_the_hub_revision_and_settings_are_saved(loaded, directory):
    state = rf.Text.get_state(loaded, "note")
    assert (state.revision, state.settings) == (Path(directory).name, EmbeddingSettings("mean", normalize=True))


def test_pooling_normalization_and_prefix_follow_the_encoder_configuration(directory, tmp_path):
    def encode_text(text, **options):
        leaf, state = rf.Text(**options), rf.Text.state_type()
        leaf.learn(pa.array([text]), state)
        return leaf.encode(pa.array([text]), state)[0]

    ignore = shutil.ignore_patterns("modules.json", "1_Pooling", "*sentence*")
    name = str(shutil.copytree(directory, tmp_path / "encoder", ignore=ignore))
    unnormalized = encode_text("query: tea", model=name, encoder_pooling="cls")
    files = {
        "modules.json": [{"type": "models.Pooling", "path": "pooling"}, {"type": "models.Normalize", "path": "2"}],
        "config_sentence_transformers.json": {"prompts": {"query": "query: "}, "default_prompt_name": "query"},
        "pooling/config.json": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
    }
    Path(name, "pooling").mkdir()
    for filename, content in files.items():
        Path(name, filename).write_text(json.dumps(content))
    norm = np.linalg.norm(unnormalized)
    assert norm > 2 and encode_text("tea", model=name) == pytest.approx(unnormalized / norm, abs=1e-6)
    assert encode_text("query: tea", model=name, prefix="") == pytest.approx(unnormalized / norm, abs=1e-6)


def test_a_target_learns_the_vector(directory):
    rows = [{"food": food, "note": "pizza" if food else "bus"} for food in (True, False) * 100]
    model = rf.Model.xs(food=rf.Boolean, note=rf.Text(mask=True)).fit(rows, max_epochs=20, verbose=False)
    swapped = [row | {"food": not row["food"]} for row in rows]
    error, swapped_error = (
        model.validate(data, verbose=False)[0][".note/validate.rmse.content"] for data in (rows, swapped)
    )
    assert error < swapped_error / 2


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match='"text" extra'):
        rf.Text()
