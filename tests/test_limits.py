"""Stated limits, long lists, big vocabularies, and fuzzing. It is also the script run under a memory cap."""

import copy
import json
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import safetensors.torch
from hypothesis import given, settings
from hypothesis import strategies as st

import relflow as rf
from relflow.schema import query, tree
from relflow.serialization import container

HEADROOM = 3 << 30
MAX_RECORD_ITEMS = 524_288  # For the xs preset.


def make_fuzz_settings(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


def make_list_table(lengths):
    values = np.random.default_rng(0).normal(size=sum(lengths))
    items = pa.StructArray.from_arrays([pa.array(values)], ["x"])
    rows = np.arange(len(lengths))
    return pa.table(
        {"items": pa.ListArray.from_arrays(np.cumsum([0, *lengths]), items), "c": rows % 3, "y": rows % 2 > 0}
    )


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    model = rf.Model.xs(items=rf.Branch(x=rf.Number), c=rf.Category, y=rf.Boolean(mask=True))
    return model.fit(make_list_table([3] * 64), max_epochs=4, verbose=False).save(
        tmp_path_factory.mktemp("model") / "model.rf"
    )


def write_modified_copy(model_path, change):
    """A copy with other content and a checksum to match."""
    content = container.read_container(model_path, "model")
    change(content)
    container.write_container(other := model_path.with_name("other.rf"), "model", content)
    return other


def check_limits_under_memory_cap(model_path):
    model = rf.Model.load(model_path)
    assert not {"lightning", "torch._dynamo"} & sys.modules.keys()
    # Above what is mapped already, since a CUDA build of PyTorch maps far more than a CPU one.
    cap = 1024 * int(Path("/proc/self/status").read_text().partition("VmData:")[2].split()[0]) + HEADROOM
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))

    probabilities = model.predict(make_list_table([5] * 63 + [MAX_RECORD_ITEMS]), flat=True)["y_probability"].to_numpy()
    assert np.isfinite(probabilities).all()
    assert np.allclose(
        probabilities[:63], model.predict(make_list_table([5] * 63), flat=True)["y_probability"], atol=1e-5
    )
    with pytest.raises(rf.LimitError, match=f"Row 1 .* {MAX_RECORD_ITEMS:,}"):
        model.predict(make_list_table([1, MAX_RECORD_ITEMS + 1]))

    branch = rf.Number()
    with pytest.raises(rf.SchemaError, match="deep"):
        for _ in range(tree.MAX_DEPTH + 1):
            branch = rf.Branch(below=branch)
        rf.Model.xs(top=branch)
    with pytest.raises(rf.SchemaError, match=f"{tree.MAX_FIELDS:,}"):
        rf.Model.xs(fields={f"f{number}": rf.Number for number in range(tree.MAX_FIELDS + 1)})

    with (huge := model_path.with_name("huge.rf")).open("wb") as sparse_file:
        sparse_file.truncate(container.MAX_BYTES + 1)
    with pytest.raises(rf.ModelFileError, match="limit"):
        rf.Model.load(huge)
    huge.unlink()
    for change in (
        lambda content: content["schema"].update(d_model=tree.MAX_WIDTH),
        lambda content: content["schema"]["fields"]["fields"][1].update(size=100_000_000),
    ):
        with pytest.raises(rf.ModelFileError, match="far larger"):
            rf.Model.load(write_modified_copy(model_path, change))


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the cap.")
def test_limits_under_a_memory_cap(model_path):
    subprocess.run([sys.executable, __file__, model_path], check=True, timeout=240)


def test_pooling_reads_both_ends_of_a_long_list(model_path):
    def embed_with_spike(spike_index):
        items = [{"x": 3.0 * (index == spike_index)} for index in range(1000)]
        return rf.Model.load(model_path).embed({"items": items, "c": 0})["embedding"][0].as_py()

    assert embed_with_spike(0) != embed_with_spike(None) != embed_with_spike(999)


def test_huge_record_trains_in_its_own_batch():
    model = rf.Model.xs(items=rf.Branch(x=rf.Number), y=rf.Boolean(mask=True))
    data = rf.ArrowDataModule(
        train=make_list_table([2] * 10 + [40_000] + [2] * 10), validate=make_list_table([2] * 4), shuffle=False
    )
    assert model.fit(data, max_epochs=1, verbose=False).history[-1]["step"] == 3


def test_step_updates_only_the_used_rows_of_a_large_vocabulary():
    def train_weights(steps):
        model = rf.Model.xs(d_model=16, user=rf.Category(p_unavailable=0.0), item=rf.Category(mask=True))
        data = rf.ArrowDataModule(train=table, validate=table[:4], shuffle=False)
        return model.fit(data, max_steps=steps, batch_size=32, rollback=False, verbose=False)._model_state.weights

    ids = np.tile(np.arange(20_000), 5)
    table = pa.table({"user": ids, "item": ids})
    before, after = train_weights(3), train_weights(4)
    changed_rows = {
        key[-1]: int((before[key] != after[key]).any(1).sum()) for key in before if len(before[key]) >= 20_000
    }
    assert 0 < changed_rows["/user"] <= 32 and 32 <= changed_rows["/item"] < 400


QUERY_TOKENS = [
    "a",
    "b",
    "é",
    ".",
    "[",
    "]",
    '"',
    "\\",
    "*",
    ":",
    "-",
    "0",
    "7",
    "9" * 19,
    "true",
    "u",
    "d800",
    " ",
    "\0",
]


@make_fuzz_settings(400)
@given(st.lists(st.sampled_from([*QUERY_TOKENS, "[*]", "[1:]", '["k"]', ".c"]), max_size=9).map("".join) | st.text())
def test_any_query_is_parsed_or_rejected(text):
    try:
        steps = query.parse_query(text)
    except rf.SchemaError as error:
        assert "query" in str(error)
    else:
        assert isinstance(steps[0], str) and query.parse_query(text + "[0]") == (*steps, 0)


@pytest.mark.parametrize("text", ["a" * 10**7, "a" + "[0]" * 40, '["' + "\\\\" * 500, "a" + "[" * 1000], ids=len)
def test_long_queries_are_rejected(text):
    with pytest.raises(rf.SchemaError, match="query"):
        rf.Number(query=text)


@make_fuzz_settings(60)
@given(data=st.data())
def test_corrupt_file_is_rejected_or_predicts_identically(model_path, data):
    raw = bytearray(model_path.read_bytes())
    start = data.draw(st.integers(0, 300) | st.integers(0, len(raw) - 1))
    raw[start : start + data.draw(st.sampled_from([0, 1, 8, len(raw)]))] = data.draw(st.binary(max_size=8))
    (other := model_path.with_name("damaged.rf")).write_bytes(raw)
    try:
        model = rf.Model.load(other)
    except rf.ModelFileError as error:
        assert "damaged.rf" in str(error)
    else:
        assert model.predict(make_list_table([2])) == rf.Model.load(model_path).predict(make_list_table([2]))


INVALID_VALUES = [
    None,
    True,
    -1,
    0,
    3,
    10**30,
    1e308,
    "",
    "x",
    [],
    [[]],
    {},
    {"pairs": []},
    {"tensor": "0"},
    {"arrow": "0"},
]


def iter_list_positions(value):
    """Every list in JSON data, with each of its positions."""
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    for index, member in enumerate(members):
        yield from [(value, index)] if isinstance(value, list) else ()
        yield from iter_list_positions(member)


@make_fuzz_settings(150)
@given(data=st.data())
def test_any_content_with_a_valid_checksum_is_loaded_or_rejected(model_path, data):
    tensors = {}
    content = container.pack_value(container.read_container(model_path, "model"), tensors)
    parent_list, index = data.draw(
        st.sampled_from(list(iter_list_positions(data.draw(st.sampled_from(content["pairs"])))))
    )
    parent_list[index : index + 1] = copy.deepcopy(data.draw(st.lists(st.sampled_from(INVALID_VALUES), max_size=1)))
    text = json.dumps(content)
    metadata = {"relflow": "model", "format": "2", "content": text, "sha256": container.compute_checksum(text, tensors)}
    safetensors.torch.save_file(tensors, other := model_path.with_name("mutated.rf"), metadata)
    try:
        model = rf.Model.load(other)
    except rf.ModelFileError as error:
        assert "mutated.rf" in str(error)
    else:
        assert isinstance(model.schema, rf.Schema)


if __name__ == "__main__":
    check_limits_under_memory_cap(Path(sys.argv[1]))
