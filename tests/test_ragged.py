"""Vectorized ragged-array routines, compared with plain loops."""

import functools
import math
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
from conftest import fit_model, make_model
from hypothesis import example, given, settings
from hypothesis import strategies as st

import relflow as rf
from relflow.batching import packing
from relflow.batching.batch import TokenBatch
from relflow.batching.collate import Collator
from relflow.batching.feature_layout import FeatureLayout
from relflow.batching.key_matching import KeyMatcher
from relflow.batching.position_encoding import POSITION_FEATURES, SINGLETON_FEATURES, write_position_features
from relflow.datatypes.stats import FieldStats, get_state_type
from relflow.encoding import time_features
from relflow.encoding.flatten import FlattenedBatch
from relflow.encoding.read_plan import ReadPlan
from relflow.encoding.records import EncodedRecords
from relflow.inference.predict import iter_chunks
from relflow.io.sources import to_batch
from relflow.nn.attention import SelfAttention, build_attention_biases
from relflow.nn.layers import BlockEmbedding, gather_rows, normalize_rms
from relflow.nn.pooling import compute_weighted_sums
from relflow.ragged import counts_to_offsets

quick = settings(max_examples=30, derandomize=True, deadline=None)
assert_close = functools.partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


def make_nullable(strategy):
    return st.one_of(strategy, strategy, st.none())


def make_lists(strategy, max_size=5):
    return st.lists(strategy, max_size=max_size)


def flatten_lists(nested):
    """Return the lists' offsets, the list index of each member, and the concatenated members."""
    counts = np.array([len(members) for members in nested], np.int64)
    return counts_to_offsets(counts), np.arange(len(nested)).repeat(counts), [x for members in nested for x in members]


BOUNDS = st.none() | st.integers(-4, 4)
ITEMS = st.fixed_dictionaries({"v": make_nullable(make_lists(make_nullable(st.integers(0, 99)), 3))})
ARROW_SCHEMA = pa.schema({"a": pa.list_(pa.struct({"v": pa.list_(pa.int64())}))})


@settings(quick, max_examples=100)
@given(
    make_lists(make_nullable(make_lists(make_nullable(ITEMS)))),
    BOUNDS,
    BOUNDS,
    st.integers(-3, 3),
    st.integers(1, 5),
    st.booleans(),
)
def test_queries_and_length_limits(rows, start, stop, index, length, tail):
    query = f"a[{'' if start is None else start}:{'' if stop is None else stop}]"
    branch = rf.Branch(
        query=query, length=length, overflow="tail" if tail else "head", x=rf.Number(query=f"v[{index}]")
    )
    schema = make_model(a=branch).schema
    expected = []
    for items in rows:
        kept = list(enumerate(items or []))[start:stop]
        kept = [(position, item["v"] or []) for position, item in (kept[-length:] if tail else kept[:length]) if item]
        expected.append([(position, v[index] if -len(v) <= index < len(v) else "absent") for position, v in kept])
    offsets, _, pairs = flatten_lists(expected)
    read_plan = ReadPlan(schema, create_field_stats(schema), rf.Stage.train)
    dicts = [{"a": items} for items in rows]
    for part in (dicts, pa.Table.from_pylist([{"a": [{"v": [7]}]}, *dicts], ARROW_SCHEMA)[1:]):
        level = FlattenedBatch(to_batch(part, read_plan.projection), read_plan).levels["/a"]
        values, absent = level.values["/a/x"]
        actual = ["absent" if absent is not None and absent[row] else x for row, x in enumerate(values.to_pylist())]
        assert level.offsets.tolist() == offsets.tolist()
        assert list(zip(level.get_source_positions().tolist(), actual, strict=True)) == pairs


def create_field_stats(schema, **members):
    return {address: FieldStats(get_state_type(node)(), **members) for address, node in schema.nodes.items()}


@functools.cache
def fit_join_model():
    """Fit a model with one key at the root, in a list, in a list within it, in a second list and in a causal one."""
    k = rf.Category
    model = make_model(
        k=k, a=rf.Branch(k=k, b=rf.Branch(k=k)), c=rf.Branch(k=k), d=rf.Branch(k=k, causal=True), y=rf.Number(mask=True)
    )
    items = [{"k": 0, "b": [{"k": 1}, {"k": 0}]}, {"k": 1, "b": []}]
    records = [{"k": row % 2, "a": items[: row % 3], "c": items, "d": 3 * items, "y": row} for row in range(8)]
    return fit_model(model, records)


def make_keyed_items(max_size=3, **children):
    # The label 2 is not in the vocabulary, and must still match.
    members = {name: make_lists(child, max_size) for name, child in children.items()}
    return st.fixed_dictionaries({"k": make_nullable(st.integers(0, 2))} | members)


RECORDS = st.lists(
    make_keyed_items(a=make_keyed_items(b=make_keyed_items()), c=make_keyed_items(), d=make_keyed_items()),
    min_size=1,
    max_size=4,
)


def encode_records(data):
    return next(iter_chunks(fit_join_model()._model_state, data, rf.Stage.predict)).records


def to_python(records):
    return [
        (
            level.offsets.tolist(),
            [None if c.states is not None and c.states[row] else c.raw[row] for row in range(len(level))],
        )
        for level in records.levels.values()
        for c in level.columns.values()
    ]


@quick
@given(RECORDS, RECORDS, st.data())
def test_take_and_concat(first, second, draws):
    data, records = first + second, EncodedRecords.concat([encode_records(first), encode_records(second)])
    rows = draws.draw(make_lists(st.integers(0, len(data) - 1)))
    assert to_python(records.take(np.array(rows, np.int64))) == to_python(encode_records([data[row] for row in rows]))
    assert to_python(records.take(slice(1, len(data)))) == to_python(encode_records(data[1:]))
    sizes = [1 + sum(1 + len(item["b"]) for item in row["a"]) + len(row["c"]) + len(row["d"]) for row in data]
    assert records.count_items().tolist() == sizes


def list_labels(data, address):
    """Return each label of a field, with the indices that lead to its item."""
    items = [((row,), record) for row, record in enumerate(data)]
    for name in address.parent.names:
        items = [((*path, index), item) for path, parent in items for index, item in enumerate(parent[name])]
    return [(path, item["k"]) for path, item in items]


def find_matches(data, join):
    """Return, for each receiving item, the indices of the sending items with its label."""
    depth, senders = len(join.scope.names) + 1, list_labels(data, join.sender)
    return [
        [
            index
            for index, (sender_path, sender_label) in enumerate(senders)
            if label is not None and sender_label == label and sender_path[:depth] == path[:depth]
            if join.kind != "causal" or sender_path <= path
        ]
        for path, label in list_labels(data, join.receiver)
    ]


@quick
@given(RECORDS)
@example([{"k": 0, "a": [], "c": [], "d": [{"k": k} for k in (0, 1, 0, 0, None, 0, 0, 1, 0)]}])
@torch.no_grad()
def test_join_counts_and_means(data):
    network = fit_join_model()._model_state.network
    batch = Collator(network.layout, encode_records(data), rf.Stage.predict).collate(with_targets=False)
    embeddings = {address: encoder.embed(batch.levels[address]) for address, encoder in network.encoders.items()}
    actual = network.exchange_messages(embeddings, embeddings, batch.joins)
    for address, level in network.layout.levels.items():
        expected = embeddings[address].clone()
        for join in level.joins:
            matches = find_matches(data, join)
            counts = np.array([max(len(senders) - (join.receiver == join.sender), 0) for senders in matches])
            features = batch.levels[address].inputs.features[level.spans[join.get_weight_key("match")]].numpy()
            assert features[0].tolist() == (counts > 0).tolist()
            if join.kind == "direct":
                continue
            assert features[1] == pytest.approx(np.log1p(counts))
            weights = network.export_weights()
            messages = embeddings[join.sender.parent] @ weights["send", join.sender, join.scope].T
            for row, senders in enumerate(matches):
                if senders:
                    expected[row] += messages[senders].mean(0) @ weights[join.get_weight_key("receive")]
        assert_close(actual[address], expected)


TIMES = make_nullable(st.integers(0, 9).map(float))


@quick
@given(make_lists(st.tuples(st.integers(0, 2), make_lists(st.tuples(st.integers(0, 2), TIMES)))))
def test_recency_of_matches(rows):
    """The key 0 stands for a value that is not visible."""
    schema = make_model(k=rf.Hash, a=rf.Branch(k=rf.Hash, t=rf.Time)).schema
    layout = FeatureLayout(schema, create_field_stats(schema, is_input=True))
    _, parent_index, items = flatten_lists([members for _, members in rows])
    keys = {"/k": np.array([key for key, _ in rows], np.int64), "/a/k": np.array([key for key, _ in items], np.int64)}
    times, actual = np.array([time for _, time in items], float), np.empty((3, len(rows)), np.float32)
    matcher = KeyMatcher(layout, keys, lambda level, _: parent_index if level == "/a" else np.arange(len(rows)))
    ages = np.nan_to_num(10 - times).astype(np.float32)
    matcher.write_recency_features(layout.levels["/"].joins[0], times, ages, actual)
    for (root_key, members), features in zip(rows, actual.T, strict=True):
        matched = {time for key, time in members if key == root_key != 0 and time is not None}
        expected = [10 - max(matched), min(matched) - 10, np.log1p(len(matched))] if matched else [0, 0, 0]
        assert features == pytest.approx(expected)


@quick
@given(make_lists(st.tuples(TIMES, TIMES, make_lists(TIMES))), st.booleans())
def test_reference_times_and_gaps(rows, causal):
    schema = make_model(cutoff=rf.Time(cutoff=True), t=rf.Time, a=rf.Branch(t=rf.Time, causal=causal)).schema
    references, gaps = [], []
    for cutoff, root_time, times in rows:
        for index, time in enumerate(times):
            visible = [t for t in [root_time, *(times[: index + 1] if causal else times)] if t is not None]
            references.append(max(visible, default=None) if cutoff is None else cutoff)
            earlier = [t for t in times[:index] if t is not None]
            gaps.append(time - earlier[-1] if earlier and time is not None else None)
    _, parent_index, times = flatten_lists([row[2] for row in rows])
    columns = {"cutoff": [row[0] for row in rows], "t": [row[1] for row in rows], "a/t": times}
    timestamps = {rf.Address(name): np.array(column, float) for name, column in columns.items()}
    actual = time_features.compute_reference_times(schema, timestamps, {"/": np.arange(len(rows)), "/a": parent_index})
    np.testing.assert_array_equal(actual["/a"], np.array(references, float))
    np.testing.assert_array_equal(time_features.compute_gaps(timestamps["/a/t"], parent_index), np.array(gaps, float))


def encode_positions(nested, causal):
    offsets, parent_index, flags = flatten_lists(nested)
    features = np.zeros((POSITION_FEATURES, len(flags)), np.float32)
    write_position_features(offsets, parent_index, None if all(flags) else np.array(flags), causal, features)
    return np.split(features, offsets[1:-1], 1)


@quick
@given(make_lists(make_lists(st.booleans())), st.booleans())
def test_position_encodings(nested, causal):
    """A token is encoded as in a list of only the present tokens, which ends at that token if causal."""
    for flags, features in zip(nested, encode_positions(nested, causal), strict=False):
        for rank, index in enumerate(np.flatnonzero(flags)):
            count = rank + 1 if causal else sum(flags)
            (expected,) = encode_positions([[True] * count], causal)
            assert features[:, index] == pytest.approx(expected[:, rank])
            assert len({tuple(column) for column in expected.T}) == count
    np.testing.assert_array_equal(encode_positions([[True]], False)[0], SINGLETON_FEATURES)


MAX_LENGTH = packing.MAX_SEGMENT_LENGTH
LENGTHS = make_lists(st.integers(0, 9) | st.sampled_from([MAX_LENGTH, MAX_LENGTH + 3]), 6)


def make_tokens(lengths, has_absent):
    torch.manual_seed(0)
    is_present = np.random.default_rng(0).random(sum(lengths)) < (0.7 if has_absent else 1)
    return torch.randn(sum(lengths), 16, requires_grad=True), is_present, counts_to_offsets(np.array(lengths, np.int64))


def assert_same_gradients(actual, expected, inputs):
    gradients = [
        torch.autograd.grad(output.sin().sum(), inputs, materialize_grads=True) for output in (actual, expected)
    ]
    assert_close(actual, expected)
    assert_close(*gradients, atol=1e-3)


@quick
@given(st.lists(st.integers(1, 12) | st.integers(1, MAX_LENGTH), min_size=1, max_size=200))
def test_packed_segments_do_not_overlap_or_cross_windows(lengths):
    buckets, first_cells, first_columns = packing.pack_segments(np.array(lengths))
    widths = [width for window_count, width in buckets for _ in range(window_count)]
    window_widths = dict(zip(np.cumsum([0, *widths]), widths, strict=False))
    cells = [cell for first, length in zip(first_cells, lengths, strict=True) for cell in range(first, first + length)]
    assert len(set(cells)) == sum(lengths)
    for first_cell, column, length in zip(first_cells, first_columns, lengths, strict=True):
        assert column + length <= window_widths[first_cell - column]
    assert sum(widths) <= 2 * sum(lengths) + max(lengths)


@quick
@given(LENGTHS.filter(any), st.booleans(), st.sampled_from(["mha", "gqa", "mqa"]), st.booleans())
@example([3, 3], True, "mha", True)
@example([5, 5], True, "mha", False)
@example([1, 0, 1], False, "mha", False)
@example([2, 5, 7] * 10, True, "mha", False)
@example([2 * MAX_LENGTH + 1, *[2, 5] * 40], True, "gqa", True)
def test_packed_attention_and_its_gradient(lengths, has_absent, mode, causal):
    x, is_present, offsets = make_tokens(lengths, has_absent)
    plan = packing.PackingPlan.from_lengths(np.array(lengths), is_present if has_absent else None, causal)
    layer = SelfAttention(16, 4, mode, causal, None)
    torch.nn.init.normal_(layer.output.weight, std=0.3)
    cells = layer(gather_rows(x, plan.token_index), plan.buckets, build_attention_biases(plan))
    expected = []
    for start, stop in pairwise(offsets):
        for first in range(start, stop, MAX_LENGTH):
            segment = x[first + np.flatnonzero(is_present[first : min(first + MAX_LENGTH, stop)])]
            normalized = F.rms_norm(segment + 3e-3, (16,))
            queries, keys, values = layer.qkv(normalized).unflatten(1, (-1, 4)).split(layer.head_counts, 1)
            heads = []
            for head in range(4):
                key_head = head * keys.shape[1] // 4
                scores = queries[:, head] @ keys[:, key_head].T / 2
                scores = scores + torch.full_like(scores, -math.inf if causal else 0).triu(1)
                heads.append(scores.softmax(1) @ values[:, key_head])
            expected.append(segment + layer.output(torch.cat(heads, 1)))
    assert_same_gradients(gather_rows(cells, plan.cell_index)[is_present], torch.cat(expected), [x, layer.qkv.weight])


@quick
@given(LENGTHS.filter(any), st.booleans())
@example([3], True)
def test_weighted_sums_and_their_gradient(lengths, has_absent):
    x, is_present, offsets = make_tokens(lengths, has_absent)
    weights, parent_index = torch.rand(3, len(x), requires_grad=True), np.arange(len(lengths)).repeat(lengths)
    tokens = TokenBatch(
        count=len(x),
        list_count=len(lengths),
        is_singleton=False,
        list_starts=torch.from_numpy(offsets[:-1]),
        parent_index=torch.from_numpy(parent_index),
        present=torch.from_numpy(is_present).float() if has_absent else None,
        **dict.fromkeys(["pooling_features", "packing", "order", "item_index"]),
    )
    expected = []
    for start, stop in pairwise(offsets):
        rows = start + np.flatnonzero(is_present[start:stop])
        expected.append(weights[:, rows] @ F.pad(x[rows], (0, 1), value=1))
    assert_same_gradients(
        torch.cat(compute_weighted_sums(x, weights, tokens), 2), torch.stack(expected, 1), [x, weights]
    )


@pytest.mark.parametrize("sparse", [False, True])
def test_embedding_sums_and_their_gradient(sparse):
    torch.manual_seed(0)
    table, rows = BlockEmbedding({("embedding", "/a"): 4}, 8, first=1), torch.randint(5, (30, 3))
    table.sparse = sparse
    torch.nn.init.normal_(table.weight[1:])
    actual, expected = table.sum_rows(rows), F.embedding(rows, table.weight, padding_idx=0).sum(1)
    assert_close(actual, expected)
    (gradient,), (expected_gradient,) = (torch.autograd.grad(y.sin().sum(), table.weight) for y in (actual, expected))
    assert gradient.is_sparse == sparse
    assert_close(gradient.to_dense(), expected_gradient)


def test_rms_normalization_and_its_gradient():
    torch.manual_seed(0)
    x = torch.cat([torch.randn(5, 16), torch.zeros(1, 16)]).requires_grad_()
    shifted = x + 3e-3
    assert_same_gradients(normalize_rms(x), shifted / shifted.square().mean(1, keepdim=True).sqrt(), [x])
