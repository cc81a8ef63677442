"""Equality joins on ids that do not occur in the training data."""

from functools import partial

import numpy as np

import relflow as rf
from proofs.harness import (
    CONTROL_MIN_NRMSE,
    TEST_ROWS,
    Checks,
    Data,
    Trial,
    at_least,
    at_most,
    declare_mse_target,
    in_range,
    register_proof,
    rotate_items,
    score_auc,
    score_nrmse,
    score_selected_nrmse,
)

SELECTED_TARGET_MASK = rf.Mask(query="ask", skip=True, reconstruct=True)


@register_proof("P021", "Equality of two unseen ids", "AUC 0.999")
def learn_id_equality(trial: Trial) -> Checks:
    def sample_data(row_count: int) -> Data:
        left, equal = trial.sample_unique_ids(row_count), trial.sample_bernoulli(0.5, row_count)
        return {"left": left, "right": np.where(equal, left, trial.sample_unique_ids(row_count)), "y": equal}

    model = trial.fit(rf.Model.xs(left=rf.Hash, right=rf.Hash, y=rf.Boolean(mask=True)), sample_data, 4096)
    test = sample_data(TEST_ROWS)
    yield at_least("AUC", score_auc(model, test), 0.999)
    yield in_range("AUC with ids shuffled", score_auc(model, trial.shuffle_field(test, "right")), 0.4, 0.6)


@register_proof("P028", "Intersection of two id lists", "fails: AUC 0.56", seed_count=3)
def learn_list_intersection(trial: Trial) -> Checks:
    def sample_data(row_count: int, matched: bool = True) -> Data:
        left = trial.sample_unique_ids(row_count, 5)
        right = trial.sample_unique_ids(row_count, 5)
        shared = trial.sample_bernoulli(0.5, row_count)
        right[:, 0] = np.where(shared & matched, left[:, 0], right[:, 0])
        data = {
            "left": trial.sample_item_mask(row_count, 2, 5),
            "left/id": left,
            "right": trial.sample_item_mask(row_count, 2, 5),
            "right/id": right,
        }
        return trial.shuffle_items(trial.shuffle_items(data, "left"), "right") | {"y": shared}

    model = rf.Model.xs(left=rf.Branch(id=rf.Hash), right=rf.Branch(id=rf.Hash), y=rf.Boolean(mask=True))
    model = trial.fit(model, sample_data, 3072)
    yield at_least("AUC", score_auc(model, sample_data(TEST_ROWS)), 0.99)
    yield in_range("AUC with the match removed", score_auc(model, sample_data(TEST_ROWS, matched=False)), 0.4, 0.6)


def sample_sources_and_queries(trial: Trial, row_count: int, source_ids: np.ndarray, query_ids: np.ndarray) -> Data:
    is_query = np.tile([False, False, True, True], (row_count, 1))
    values = {"items/id": np.hstack([source_ids, query_ids]), "items/y": np.tile(trial.sample_uniform(row_count, 2), 2)}
    return values | {"items/role": np.where(is_query, "query", "source"), "items/ask": is_query}


def build_single_list_model() -> rf.Model:
    return rf.Model.xs(items=rf.Branch(id=rf.Hash, role=rf.Category, y=declare_mse_target(SELECTED_TARGET_MASK)))


@register_proof("P024", "Copy by position, ignoring random ids", "0.008")
def copy_by_position(trial: Trial) -> Checks:
    def sample_data(row_count: int) -> Data:
        return sample_sources_and_queries(
            trial, row_count, trial.sample_unique_ids(row_count, 2), trial.sample_unique_ids(row_count, 2)
        )

    model = trial.fit(build_single_list_model(), sample_data, 2048)
    test = sample_data(TEST_ROWS)
    swapped = test | {"items/y": test["items/y"][:, [1, 0, 2, 3]]}
    yield at_most("nRMSE", score_selected_nrmse(model, test, "items/y", "items/ask"), 0.008)
    yield at_least("sources swapped", score_selected_nrmse(model, swapped, "items/y", "items/ask"), CONTROL_MIN_NRMSE)


@register_proof("P025", "Self-join on unseen ids", "0.100")
def copy_by_id(trial: Trial) -> Checks:
    def sample_data(row_count: int, rotate: int = 0) -> Data:
        ids = trial.sample_unique_ids(row_count, 2)
        return trial.shuffle_items(sample_sources_and_queries(trial, row_count, ids, np.roll(ids, rotate, 1)), "items")

    model = trial.fit(build_single_list_model(), sample_data, 2048)
    yield at_most("nRMSE", score_selected_nrmse(model, sample_data(TEST_ROWS), "items/y", "items/ask"), 0.100)
    yield at_least(
        "ids rotated",
        score_selected_nrmse(model, sample_data(TEST_ROWS, rotate=1), "items/y", "items/ask"),
        CONTROL_MIN_NRMSE,
    )


def sample_lookups(trial: Trial, row_count: int, sizes: tuple[int, ...], linked: bool = False) -> Data:
    """Return sources and 2 queries that each reference one: by id or, if `linked`, by an alias in a link list."""
    shape = row_count, max(sizes)
    item_mask = np.arange(max(sizes)) < trial.rng.choice(sizes, (row_count, 1))
    ids = trial.sample_unique_ids(*shape)
    aliases = trial.sample_unique_ids(*shape)
    values = trial.sample_uniform(*shape)
    data = trial.shuffle_items({"sources": item_mask, "sources/id": ids, "sources/x": values}, "sources")
    if linked:
        data |= trial.shuffle_items({"links": item_mask, "links/alias": aliases, "links/id": ids}, "links")
    names = {"queries/alias": aliases[:, :2]} if linked else {"queries/id": ids[:, :2]}
    return data | names | {"queries/y": values[:, :2]}


def build_sibling_model(**options: object) -> rf.Model:
    sources = rf.Branch(id=rf.Hash, x=rf.Number, **options)
    queries = rf.Branch(id=rf.Hash, y=declare_mse_target(), **options)
    return rf.Model.xs(sources=sources, queries=queries)


def check_lookup(
    trial: Trial, model: rf.Model, sizes: tuple[int, ...], row_count: int, threshold: float, linked: bool = False
) -> Checks:
    trial.fit(model, partial(sample_lookups, trial, sizes=sizes, linked=linked), row_count)
    for size in sizes:
        yield at_most(
            f"nRMSE, lists of {size}",
            score_nrmse(model, sample_lookups(trial, TEST_ROWS, (size,), linked), "queries/y"),
            threshold,
        )
    mismatched = rotate_items(
        sample_lookups(trial, TEST_ROWS, sizes, linked), "queries/alias" if linked else "queries/id"
    )
    yield at_least("ids rotated", score_nrmse(model, mismatched, "queries/y"), CONTROL_MIN_NRMSE)


@register_proof("P037", "Join to a pooled sibling list on unseen ids", "0.73; 0.120 only with no reduction")
def learn_pooled_lookup(trial: Trial) -> Checks:
    return check_lookup(trial, build_sibling_model(), (2,), 2048, 0.120)


@register_proof("P075", "Join on unseen ids, lists of 2 to 16", "fails: 0.73, 0.87, 0.94, 0.97", seed_count=3)
def learn_lookup(trial: Trial) -> Checks:
    return check_lookup(trial, build_sibling_model(reduction=None), (2, 4, 8, 16), 4096, 0.10)


@register_proof("P075L", "Two-hop join on unseen ids", "fails: 0.69, 0.87", seed_count=3)
def learn_linked_lookup(trial: Trial) -> Checks:
    model = rf.Model.xs(
        sources=rf.Branch(id=rf.Hash, x=rf.Number, reduction=None),
        links=rf.Branch(alias=rf.Hash, id=rf.Hash, reduction=None),
        queries=rf.Branch(alias=rf.Hash, y=declare_mse_target(), reduction=None),
    )
    return check_lookup(trial, model, (2, 4), 4096, 0.10, linked=True)
