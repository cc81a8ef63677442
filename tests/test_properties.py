"""Properties that hold for every schema and record."""

import datetime as dt
import random

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from conftest import START, fit_model, is_close, make_model
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import relflow as rf
from relflow.batching.collate import Collator
from relflow.encoding.records import take_values
from relflow.inference.predict import iter_chunks

pytestmark = pytest.mark.filterwarnings("ignore:Training never saw")


def make_settings(count):
    # Every example is a fit, which is too slow to shrink.
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def draw_label(rng):
    return rng.choice("abc")


def draw_time(rng):
    return START + dt.timedelta(hours=rng.randrange(2000))


# Each datatype, with a source of its values. Labels share a key, so that they are joined.
TYPES = {
    "number": (rf.Number(), lambda rng: rng.gauss(0, 1)),
    "quantile": (rf.Quantile(), lambda rng: rng.gauss(0, 1)),
    "boolean": (rf.Boolean(), lambda rng: rng.random() < 0.5),
    "category": (rf.Category(key="k"), draw_label),
    "enum": (rf.Enum(values=("a", "b", "c"), key="k"), draw_label),
    "hash": (rf.Hash(key="k"), draw_label),
    "cluster": (rf.Cluster(bounds=(2, 2), key="k"), draw_label),
    "set": (rf.Set(), lambda rng: rng.sample("abc", rng.randrange(3))),
    "vector": (rf.Vector(n_dim=2), lambda rng: [rng.random(), rng.random()]),
    "time": (rf.Time(future=True), draw_time),
    "dateparts": (rf.DateParts(dateparts=["day_of_week", "hour_of_day"]), draw_time),
}
FIXED = [
    rf.Mask(query=query, skip=skip, reconstruct=reconstruct, dropout=False)
    for query in (None, "hide")
    for skip in (False, True)
    for reconstruct in (False, True)
]
SAMPLED = [
    rf.Mask(rate=0.5),
    rf.Mask(rate=0.5, skip=True),
    rf.Mask(rate=0.5, reconstruct=True),
    rf.Mask(query="hide", rate=0.5, skip=True, reconstruct=True),
    rf.Mask(query="hide"),
]


def make_all_leaves(mask=False):
    return {name: leaf.replace(mask=mask) for name, (leaf, _) in TYPES.items()}


@st.composite
def draw_branch_options(draw, depth=0, causal=False):
    """The keywords of a model or of a branch. Each level has a target of its own, `y`."""
    masks = st.lists(st.sampled_from(FIXED[4:] + SAMPLED), max_size=2)
    options = {
        "attention": draw(st.sampled_from(["mha", "gqa", "mqa", None])),
        "n_layers": draw(st.sampled_from([1, 0, 2])),
        "reduction": draw(st.sampled_from([rf.Attention(), rf.Attention(n_outputs=2, n_layers=2), rf.Mean(), None])),
        "mask": draw(masks)[:1] if depth else (),
        "embed": draw(st.booleans()),
        "y": rf.Number(mask=True, pooling=draw(st.sampled_from(["query", "mean"]))),
    }
    for name in dict.fromkeys(["time", "category", *draw(st.lists(st.sampled_from(list(TYPES)), max_size=2))]):
        options[name] = TYPES[name][0].replace(mask=draw(masks), embed=draw(st.booleans()))
    if depth == 0:
        options["time"] = options["time"].replace(cutoff=draw(st.booleans()), future=False)
    elif causal or draw(st.booleans()):
        options["time"] = options["time"].replace(future=not causal)
        options["causal"] = causal or draw(st.booleans())
    else:
        options |= {"length": 2, "overflow": draw(st.sampled_from(["head", "tail"]))}
    for name in "ab"[: draw(st.integers(1, 2)) if depth == 0 else draw(st.integers(0, 2 - depth))]:
        options[name] = rf.Branch(**draw(draw_branch_options(depth + 1)))
    return options


def draw_value(leaf, rng):
    return None if rng.random() < 0.15 else TYPES[leaf.type][1](rng)


def draw_item(branch, rng):
    """A record or an item, with null values, null lists, empty lists and null items."""
    result = {"hide": rng.random() < 0.4}
    for child in branch.fields:
        if isinstance(child, rf.Branch):
            items = [None if rng.random() < 0.1 else draw_item(child, rng) for _ in range(rng.randrange(5))]
            result[child.name] = None if rng.random() < 0.1 else items
        else:
            result[child.name] = draw_value(child, rng)
    return result


def fit_on_random_records(keywords, seed):
    model, rng = make_model(**keywords), random.Random(seed)
    data = [draw_item(model.schema.fields, rng) for _ in range(18)]
    data[0]["time"] = None  # Prediction accepts a null cutoff only if training had one.
    return (
        fit_model(model, data, max_epochs=1, batch_size=6),
        [draw_item(model.schema.fields, rng) for _ in range(6)],
        rng,
    )


def redraw_hidden_values(record, branch, rng, hidden=False):
    """The record with other values wherever a policy hides them from a prediction."""

    def is_hidden(node):
        fixed = [mask for mask in node.mask if not mask.dropout and mask.rate is None]
        return any(mask.query is None or record["hide"] for mask in fixed)

    if record is None:
        return None
    changed, hidden = dict(record), hidden or is_hidden(branch)
    for child in branch.fields:
        if isinstance(child, rf.Branch):
            changed[child.name] = record[child.name] and [
                redraw_hidden_values(i, child, rng, hidden) for i in record[child.name]
            ]
        elif hidden or is_hidden(child):
            changed[child.name] = draw_value(child, rng)
    return changed


def check_hidden_values(model, data, rng):
    """Prediction does not even read hidden values. Training and validation do, so their batches are checked too."""
    assert model.predict([redraw_hidden_values(row, model.schema.fields, rng) for row in data]).equals(
        model.predict(data)
    )
    network = model._model_state.network

    def compute_outputs(records, stage):
        collator = Collator(network.layout, records, stage, np.random.default_rng(0))
        collator.stage = rf.Stage.validate  # The stage's masks, without the noise that training adds to inputs.
        return collator.selections, network(collator.collate())

    for stage in (rf.Stage.train, rf.Stage.validate):
        records = next(iter_chunks(model._model_state, data, stage)).records
        selections, before = compute_outputs(records, stage)
        for items in records.levels.values():
            for address, column in items.columns.items():
                hidden = selections[address].masked | selections[address].skipped
                rows = np.where(hidden, np.roll(np.arange(len(items)), 1), np.arange(len(items)))
                column.raw, column.states = take_values(column.raw, rows), take_values(column.states, rows)
        _, after = compute_outputs(records, stage)
        assert all(torch.equal(before[address], after[address]) for address in before)


@pytest.mark.parametrize("mask", FIXED + SAMPLED, ids=lambda mask: str(mask.model_dump(exclude_defaults=True)))
def test_hidden_value_changes_nothing_for_any_policy_or_datatype(mask):
    target, joined = rf.Number(mask=True), rf.Category(key="k")
    inner = rf.Branch(mask=mask, **make_all_leaves())
    outer = rf.Branch(**make_all_leaves(mask), seen=joined, at=rf.Time(future=True), y=target, inner=inner)
    check_hidden_values(
        *fit_on_random_records({"time": rf.Time(cutoff=True, mask=mask), "seen": joined, "a": outer, "y": target}, 0)
    )


@pytest.mark.parametrize("name", TYPES)
def test_visible_value_of_any_datatype_affects_predictions_and_survives_saving(name, tmp_path):
    leaf = TYPES[name][0].replace(mask=rf.Mask(query="hide", reconstruct=True))
    model, data, rng = fit_on_random_records({"a": rf.Branch(x=leaf), "y": rf.Number(mask=True)}, 1)
    other = [
        row | {"a": row["a"] and [i and i | {"x": i["x"] if i["x"] is None else TYPES[name][1](rng)} for i in row["a"]]}
        for row in data
    ]
    assert not is_close(model.predict(other), model.predict(data))
    assert rf.Model.load(model.save(tmp_path / "m.rf")).predict(data).equals(model.predict(data))


@make_settings(10)
@given(draw_branch_options(), st.integers(0, 1000))
def test_result_depends_only_on_the_visible_values_of_its_record(keywords, seed):
    model, data, rng = fit_on_random_records(keywords, seed)
    check_hidden_values(model, data, rng)
    batch_result = model.predict(data)
    batch_result.validate(full=True)
    assert is_close(pa.concat_tables(model.predict(row) for row in data), batch_result)
    assert is_close(model.predict(data[::-1], batch_size=4).to_pylist()[::-1], batch_result.to_pylist())
    table = pa.concat_tables([pa.Table.from_pylist(data * 2)])[6:]
    for container in (table, table.to_pandas(), pd.DataFrame(data), pl.DataFrame(table)):
        assert model.predict(container).equals(batch_result)
    assert model.predict([]).schema == batch_result.schema


@make_settings(8)
@given(draw_branch_options(), draw_branch_options(depth=1, causal=True), st.booleans(), st.integers(0, 1000))
def test_appending_to_a_causal_branch_changes_no_earlier_prediction(keywords, causal, nested, seed):
    events = rf.Branch(**causal)
    if nested:
        events = rf.Branch(category=TYPES["category"][0], time=rf.Time(future=True), events=events)
    # With no cutoff, since the causal list's random times would be after it.
    model, data, rng = fit_on_random_records(
        keywords | {"events": events, "time": keywords["time"].replace(cutoff=False)}, seed
    )
    branch = model.schema.branches["/events/events" if nested else "/events"]
    later = [[draw_item(branch, rng) for _ in range(5)] for _ in data]
    for items in later:
        for index, each in enumerate(items):
            each["time"] = each["time"] and START + dt.timedelta(days=9 * index + rng.randrange(9))

    def predict_prefix(count):
        lists = [items[:count] for items in later]
        lists = [[{"category": "a", "time": START, "events": items}] for items in lists] if nested else lists
        rows = model.predict([row | {"events": items} for row, items in zip(data, lists, strict=True)])
        predictions = [row["events"] for row in rows["predictions"].to_pylist()]
        return [row[0]["events"] for row in predictions] if nested else predictions

    full_predictions = predict_prefix(5)
    for count in (1, 3):
        assert is_close(predict_prefix(count), [items[:count] for items in full_predictions])


def test_later_item_affects_predictions_without_causal():
    model, _, rng = fit_on_random_records({"a": rf.Branch(number=rf.Number, y=rf.Number(mask=True))}, 0)
    items = [draw_item(model.schema.branches["/a"], rng) for _ in range(3)]
    assert not is_close(model.predict({"a": items}, flat=True)[:1], model.predict({"a": items[:1]}, flat=True))
