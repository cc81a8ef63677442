"""No accepted option is without effect."""

import copy
import functools

import pytest
from conftest import fit_model, is_close, make_customer_model, make_customers

import relflow as rf

DATA = make_customers(24)

BRANCH = [
    {"attention": "gqa"},
    {"attention": "mqa"},
    {"attention": None},
    {"n_layers": 0},
    {"n_layers": 2},
    {"n_heads": 2},
    {"ffnx": 3},
    {"dropout": 0.5},
    {"reduction": rf.Mean()},
    {"reduction": None},
    {"reduction": rf.Attention(n_outputs=2)},
    {"reduction": rf.Attention(n_layers=2)},
    {"reduction": rf.Attention(n_heads=2)},
    {"reduction": rf.Attention(dropout=0.5)},
    {"reduction": rf.Attention(position=False)},
    {"mask": 0.5},
    {"embed": True},
]
LIST = [{"length": 2}, {"overflow": "head"}, {"causal": True}, {"query": "orders[1:]"}]
TARGET = [{"weight": 9.0}, {"pooling": "mean"}, {"n_heads": 8}, {"ffnx": 3}, {"dropout": 0.5}, {"embed": True}]
INPUT = [{"active": False}, {"mask": 0.5}, {"query": "id"}, {"embed": True}]
CASES = [
    *[("orders", options) for options in BRANCH + LIST],
    *[("/", options) for options in BRANCH],
    *[("churned", options) for options in TARGET],
    *[("age", options) for options in INPUT],
    ("shop", {"key": "other"}),
    ("shop", {"p_unavailable": 0.9}),
    ("as_of", {"cutoff": False}),
]


@functools.cache
def fit_initial_model():
    model = make_customer_model()
    model.delete("orders/lines")
    model.update(rf.where("type") == "branch", n_heads=4)
    return fit_model(model, DATA, max_epochs=1, batch_size=5)


def predict_after_fit(address=None, options=None, **settings):
    """Every fit starts from the same trained weights, so an option that only shifts random draws changes nothing."""
    model = copy.deepcopy(fit_initial_model())
    if address:
        model.update(address, **options)
    return fit_model(model, DATA, **({"max_epochs": 1, "batch_size": 8} | settings)).predict(DATA[:6])


predict_baseline = functools.cache(predict_after_fit)


def test_an_option_that_is_only_a_label_changes_nothing():
    assert predict_after_fit("orders", {"description": "Past orders"}).equals(predict_baseline())


@pytest.mark.parametrize(("address", "options"), CASES, ids=str)
def test_a_schema_option_changes_the_result(address, options):
    assert not is_close(predict_after_fit(address, options), predict_baseline(), 1e-5)


@pytest.mark.parametrize(
    "settings",
    [{"seed": 1}, {"batch_size": 7}, {"learning_rate": 0.01}, {"weight_decay": 2.0}, {"max_steps": 2}],
    ids=str,
)
def test_a_fit_option_changes_the_result(settings):
    assert not is_close(predict_after_fit(**settings), predict_baseline())


def test_every_shared_option_is_covered():
    covered = {name for _, options in CASES for name in options}
    # Labels, and options that affect what is read or that belong to a datatype: those have tests of their own.
    others = {"name", "address", "description", "fields", "values", "nullable", "objective"}
    shared = rf.Number.model_fields.keys() & rf.Boolean.model_fields.keys()
    assert shared | rf.Branch.model_fields.keys() <= covered | others


def test_a_models_batch_size_is_the_default_of_a_fit():
    assert fit_model(make_customer_model(batch_size=5), DATA, max_epochs=1).history[0]["step"] == 4


def test_stopping_options():
    def count_epochs(**options):
        return len(fit_model(make_customer_model(), DATA, max_epochs=4, min_delta=9.0, **options).history)

    assert (count_epochs(patience=1), count_epochs(patience=2), count_epochs(patience=1, early_stopping=False)) == (
        2,
        3,
        4,
    )
