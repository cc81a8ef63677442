"""The re-rankers: gradient-boosted trees, and a `Model` with a listwise target in its `candidates` branch.

Q: queries. P: pairs. F: features.
"""

import math
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import pyarrow as pa

from relflow.datatypes.boolean import Boolean
from relflow.datatypes.category import Category
from relflow.datatypes.number import Number
from relflow.inference.predict import iter_chunks, predict_chunk
from relflow.model import Model
from relflow.parallel import count_cores
from relflow.pipeline.ranking.candidates import Candidates
from relflow.pipeline.ranking.pair_features import Columns
from relflow.pipeline.ranking.training_rows import LabelledCandidates
from relflow.pipeline.trees import COMMON, Parameters, TreeModels, make_dataset, train_booster
from relflow.ragged import counts_to_offsets
from relflow.schema.masks import Stage
from relflow.schema.nodes import Branch, Mean, Node

BRANCH, TARGET = "candidates", "relevant"
# On validation data, a weighted log loss ranked as well as LambdaRank, in half the time.
BOOSTING: Parameters = {
    "objective": "binary",
    "metric": "ndcg",
    "learning_rate": 0.12,
    "feature_fraction": 0.4,
    "max_bin": 63,
    "bin_construct_sample_cnt": 20_000,
}
MAX_TREES = 140
MAX_EPOCHS, MAX_TRAINING_PAIRS, MIN_LOSS_GAIN = 10, 1_200_000, 0.004
VALIDATION_ROWS, PREDICTION_ROWS = 1000, 128

# The labels of each categorical feature, whose values are indices into them.
type Vocabularies = Mapping[str, Sequence[str]]


def build_matrix(candidates: Candidates) -> np.ndarray:
    """Return the features [F, P] of the pairs, followed by those of their queries."""
    shared = (values[candidates.queries] for values in candidates.query_features.values())
    return np.stack([*candidates.pair_features.values(), *shared])


def fit_trees(
    parts: Sequence[LabelledCandidates],
    vocabularies: Vocabularies,
    top_k: int,
    seed: int,
    deadline: float,
    tree_count: int,
) -> TreeModels:
    """Train on the first of `parts`, and stop early on the second if there is one."""
    train = parts[0].candidates
    parameters = {
        **COMMON,
        **BOOSTING,
        "eval_at": [top_k],
        "num_leaves": int(np.clip(len(train.items) // 4000, 7, 63)),
        "min_data_in_leaf": int(np.clip(len(train.items) // 500, 2, 100)),
        "seed": seed % 2**31,
        "num_threads": max(count_cores() // 2, 1),
    }
    is_categorical = [name in vocabularies for name in (*train.pair_features, *train.query_features)]
    datasets = [
        make_dataset(build_matrix(part.candidates), part.is_relevant, is_categorical, parameters).set_group(
            np.bincount(part.candidates.queries)
        )
        for part in parts
    ]
    # A hit adds less to the average precision of a query with a long label.
    datasets[0].set_weight(np.minimum(parts[0].label_lengths, top_k)[train.queries] ** -0.5)
    validation = datasets[1].set_reference(datasets[0]) if len(parts) > 1 else None
    return TreeModels([train_booster(parameters, datasets[0], validation, tree_count, deadline).model_to_string()])


def predict_trees(trees: TreeModels, candidates: Candidates) -> np.ndarray:
    """Return each pair's log-odds [P]."""
    threads = count_cores() if len(candidates.items) > 1000 else 1
    return np.asarray(trees.boosters[0].predict(build_matrix(candidates).T, raw_score=True, num_threads=threads))


def build_records(
    candidates: Candidates, vocabularies: Vocabularies, extra_columns: Mapping[str, pa.Array] = {}
) -> dict[str, pa.Array]:
    """Return the columns of the network's records. `extra_columns` [P] join the items of the branch."""

    def convert_columns(columns: Columns) -> dict[str, pa.Array]:
        arrays = {name: pa.array(values, from_pandas=True) for name, values in columns.items()}
        for name in arrays.keys() & vocabularies.keys():
            arrays[name] = pa.array(vocabularies[name], pa.string()).take(arrays[name].cast(pa.int32()))
        return arrays

    members = convert_columns(candidates.pair_features) | dict(extra_columns)
    offsets = counts_to_offsets(np.bincount(candidates.queries, minlength=candidates.query_count))
    items = pa.StructArray.from_arrays(list(members.values()), list(members))
    return convert_columns(candidates.query_features) | {BRANCH: pa.LargeListArray.from_arrays(offsets, items)}


def build_network(candidates: Candidates, vocabularies: Vocabularies, top_k: int) -> Model:
    def build_fields(columns: Columns) -> dict[str, Node]:
        return {name: Category(p_unavailable=0.01) if name in vocabularies else Number() for name in columns}

    target = Boolean(mask=True, objective="listwise", topk=(top_k,), ffnx=2)  # type: ignore[arg-type]
    # Without attention there are no position encodings, so a score does not depend on the order of the candidates.
    branch = Branch(fields=build_fields(candidates.pair_features) | {TARGET: target}, attention=None, reduction=Mean())
    fields = build_fields(candidates.query_features) | {BRANCH: branch}
    return Model(fields=fields, d_model=48, n_layers=0, n_heads=4, ffnx=4)


def fit_network(
    model: Model,
    parts: Sequence[LabelledCandidates],
    vocabularies: Vocabularies,
    seed: int,
    deadline: float,
    verbose: bool,
    *,
    is_refit: bool,
) -> None:
    """Train on the first of `parts` and stop early on the second or, for a refit, continue for one epoch."""
    tables = [
        pa.table(build_records(part.candidates, vocabularies, {TARGET: pa.array(part.is_relevant)})) for part in parts
    ]
    train, validation = tables[0], tables[1][:VALIDATION_ROWS] if len(tables) > 1 else tables[0][-64:]
    options: dict[str, Any] = {
        "batch_size": int(np.clip(len(train) // 48, 8, 64)),
        "max_epochs": 1 if is_refit else int(np.clip(MAX_TRAINING_PAIRS // len(parts[0].is_relevant), 1, MAX_EPOCHS)),
        "learning_rate": 5e-3,
        "weight_decay": 0.02,
        "patience": 2,
        "min_delta": MIN_LOSS_GAIN,
    }
    if math.isfinite(deadline):
        options["max_time"] = timedelta(seconds=max(deadline - time.monotonic(), 0.01))
    model.fit(train, validate=validation, seed=seed, verbose=False, enable_progress_bar=verbose, **options)


def predict_network(model: Model, candidates: Candidates, vocabularies: Vocabularies) -> np.ndarray:
    """Return each pair's log-probability [P] within its query."""
    # `Model.predict` would warn about features that grow with time, which the caller can do nothing about.
    model_state = model._prepare_inference()
    chunks = iter_chunks(model_state, pa.table(build_records(candidates, vocabularies)), Stage.predict)
    tables = [predict_chunk(model_state, chunk, PREDICTION_ROWS, flat=f"/{BRANCH}") for chunk in chunks]
    return np.asarray(np.log(np.maximum(pa.concat_tables(tables)[f"{TARGET}_probability"].to_numpy(), 1e-30)))
