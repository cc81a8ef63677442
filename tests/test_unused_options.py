"""A new model reports each option that cannot affect it."""

import warnings

import pytest

import relflow as rf


@pytest.mark.parametrize(
    ("field", "option"),
    [
        (rf.Number(quantiles=(0.1, 0.9)), "quantiles"),
        (rf.Number(weight=2.0), "weight"),
        (rf.Category(topk=(3,)), "topk"),
        (rf.Boolean(decision_threshold=0.2), "decision_threshold"),
        (rf.Number(mask=True, jitter=rf.Jitter(add=0.1)), "jitter"),
        (rf.Vector(n_dim=2, jitter=rf.Jitter(add=0.1, normalize=True)), "jitter.normalize"),
        (rf.Branch(attention=None, n_layers=3, x=rf.Number), "n_layers"),
        (rf.Branch(attention=None, reduction=rf.Mean(), dropout=0.1, x=rf.Number), "dropout"),
    ],
)
def test_unused_option_is_reported(field, option):
    with pytest.warns(UserWarning, match=f"^{option}=.* has no effect on /field") as caught:
        rf.Model.xs(field=field, amount=rf.Number)
    assert [warning.filename for warning in caught] == [__file__]


def test_presets_edits_and_branch_masks_cause_no_report(tmp_path):
    with warnings.catch_warnings(action="error"):
        model = rf.Model.md(
            plain=rf.Branch(attention=None, x=rf.Number),
            masked=rf.Branch(mask=rf.Mask(rate=0.2, reconstruct=True), x=rf.Number(weight=2.0)),
        )
        model.to_yaml(tmp_path / "schema.yaml")
        assert rf.Model.from_yaml(tmp_path / "schema.yaml").schema == model.schema
        model.update("masked", mask=False)
        rf.Model(model.schema)
        rf.Model(d_model=8, n_heads=2, attention=None, x=rf.Number)
