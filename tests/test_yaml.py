"""Schemas as YAML files."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import relflow as rf


@pytest.fixture(scope="module")
def read_yaml(tmp_path_factory):
    path = tmp_path_factory.mktemp("schemas") / "model.yaml"

    def load_model(text, **overrides):
        path.write_text(text, encoding="utf-8")
        return rf.Model.from_yaml(path, **overrides)

    return load_model


@pytest.mark.parametrize("sizes", [{"preset": "sm"}, {"d_model": 48, "n_layers": 2, "n_heads": 6, "name": "shop"}])
def test_every_type_round_trips(sizes, tmp_path):
    model = rf.Model(
        **sizes,
        batch_size=7,
        reduction=rf.Mean(),
        at=rf.Time(cutoff=True),
        churned=rf.Boolean(mask=True, labels=("no", "yes"), threshold=(0.2, 0.5)),
        orders=rf.Branch(
            length=5,
            overflow="tail",
            attention=None,
            reduction=None,
            mask=[0.1, rf.Mask(query="hide", reconstruct=True)],
            total=rf.Number(quantiles=(0.1, 0.9), jitter=rf.Jitter(add=1e-7), query="price.total"),
            rank=rf.Quantile(objective="huber"),
            shop=rf.Category(topk=[2], key="1"),
            code=rf.Enum(values=(b"\xff", b"1")),
            tags=rf.Set(threshold=0.5),
            card=rf.Hash(n_hashes=2),
            note=rf.Text(max_length=16),
            day=rf.DateParts(dateparts=["day_of_week"]),
            lines=rf.Branch(reduction=rf.Attention(n_outputs=3), photo=rf.Vector(n_dim=4)),
        ),
    )
    text = model.to_yaml(tmp_path / "model.yaml")
    loaded = rf.Model.from_yaml(tmp_path / "model.yaml")
    assert loaded.schema == model.schema
    assert loaded.batch_size == 7
    assert loaded.to_yaml() == text == (tmp_path / "model.yaml").read_text()


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.lists(st.text(min_size=1), min_size=1, max_size=3, unique=True))
@example(["on", "no", "1", "1e3", "007", "null", "~", "<<", "true", "type", "fields", "a: b", "\x85", "€", ".5"])
def test_any_name_or_label_round_trips(read_yaml, names):
    model = rf.Model.xs(fields={name: rf.Enum(values=names) for name in names})
    assert read_yaml(model.to_yaml()).schema == model.schema


def test_handwritten_yaml_with_aliases_and_ambiguous_scalars(read_yaml):
    text = """
    preset: xs
    n_layers: 3
    dropout: 1e-1
    fields:
      on: &shared {type: category, key: 1}
      1: {<<: *shared, mask: 0.5}
      no: {type: enum, values: [yes, no, 007, 12:30, 2026-01-01]}
      null: number
    """
    fields = {
        "on": rf.Category(key="1"),
        "1": rf.Category(key="1", mask=0.5),
        "no": rf.Enum(values=("yes", "no", "007", "12:30", "2026-01-01")),
        "null": rf.Number,
    }
    assert read_yaml(text).schema == rf.Model.xs(n_layers=3, dropout=0.1, fields=fields).schema
    assert (
        read_yaml(text, preset="sm", n_layers=1, dropout=None).schema == rf.Model.sm(n_layers=1, fields=fields).schema
    )


NESTED_ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fields:\n  a: number\n  a: set", "line 4, column 3: the key 'a' appears twice"),
        ("fields:\n  a: &a {type: set}\n  b: {<<: *a, type: hash}", "line 4.*'type' appears twice"),
        ("fields:\n  a: numbr", "line 3, column 6: /a: .*Did you mean 'number'"),
        ("fields:\n  a: {mask: true}", "line 3.*/a needs a type"),
        ("fields:\n  a:\n    type: set\n    maks: true", "line 5.*/a has no option 'maks'. Did you mean 'mask'"),
        ("fields:\n  a: {type: branch, fields: {b: {type: vector,\n    n_dim: -1}}}", "line 4.*/a/b: .*n_dim=-1"),
        ("fields:\n  a: {type: set, name: b}", "line 3.*no option 'name'"),
        ("n_layer: 2\nfields: {a: set}", "line 2.*Did you mean 'n_layers'"),
        ("fields: [a, b]", "line 2.*a mapping"),
        ("fields: &f\n  a: {type: branch, fields: *f}", "line 2.*an alias refers to"),
        ("fields: !!python/name:int ''", "line 2.*is not supported"),
        ("fields: {a: set", "not valid YAML"),
        ("", "at least one field"),
        pytest.param(NESTED_ALIASES, "expands to more than", id="aliases"),
        pytest.param("a: " + "[" * 600, "nested too deeply", id="depth"),
        pytest.param("#" * 2**20, "larger than", id="size"),
    ],
)
def test_an_error_is_reported_with_its_position(read_yaml, text, message):
    with pytest.raises(rf.SchemaError, match=f"model.yaml.*{message}"):
        read_yaml("preset: xs\n" + text)
