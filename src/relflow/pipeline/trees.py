"""Gradient-boosted trees: screening the candidate features, and the ensemble's tree models.

F: features. Q: rows. K: outputs. Feature matrices are [F, Q].
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
lazy import lightgbm

from relflow.parallel import count_cores, map_in_threads
from relflow.pipeline.target import TargetEncoding

type Parameters = Mapping[str, object]

COMMON: Parameters = {
    "verbosity": -1,
    "deterministic": True,
    "force_col_wise": True,
    "lambda_l2": 20,
    "cat_smooth": 50,
    "cat_l2": 50,
    "max_cat_threshold": 8,
    "feature_pre_filter": False,
}
SCREENING: Parameters = {
    "learning_rate": 0.1,
    "num_leaves": 12,
    "feature_fraction": 0.15,
    "max_bin": 31,
    "bagging_fraction": 0.5,
    "bagging_freq": 1,
    "bin_construct_sample_cnt": 2000,
}
SCREENING_TREES = 120
BOOSTING: Parameters = {
    "bagging_freq": 1,
    "max_bin": 63,
    "bin_construct_sample_cnt": 20_000,
}
# A shallow model and a deep, randomized one make different errors.
VARIANTS: tuple[Parameters, ...] = (
    {"num_leaves": 7, "learning_rate": 0.06, "feature_fraction": 0.25},
    {"num_leaves": 31, "learning_rate": 0.035, "feature_fraction": 0.4, "extra_trees": True, "reg_sqrt": True},
)
BAGGING_FRACTION, MAX_ROWS_PER_TREE = 0.7, 100_000
MAX_TREES, EARLY_STOPPING_ROUNDS = 800, 60
OBJECTIVES = {"mae": "l1", "rmse": "l2", "poisson": "poisson", "tweedie": "tweedie"}


def get_parameters(target: TargetEncoding, row_count: int, seed: int, threads: int) -> dict[str, object]:
    objective = OBJECTIVES.get(target.metric, "binary" if target.is_binary else "multiclass")
    leaf_size = int(np.clip(row_count // 30, 2, 40))
    own = {"objective": objective, "num_class": target.output_count, "min_data_in_leaf": leaf_size}
    own |= {"metric": "auc"} if target.metric == "auc" else {}
    return {**COMMON, **own, "seed": seed % 2**31, "num_threads": threads}


def train_booster(
    parameters: Parameters,
    train: lightgbm.Dataset,
    validation: lightgbm.Dataset | None,
    tree_count: int,
    deadline: float,
) -> lightgbm.Booster:
    """Add trees until `tree_count`, the monotonic time `deadline`, or `validation` stops improving. Keep the best."""
    booster = lightgbm.Booster(dict(parameters), train)
    if validation is not None:
        booster.add_valid(validation, "validation")
    best_loss, best_count = np.inf, 0
    for count in range(1, tree_count + 1):
        is_finished = booster.update()
        if validation is None:
            best_count = count
        elif count % 5 == 0 or count == 1:
            _, _, score, is_higher_better = booster.eval_valid()[0][:4]
            if (loss := -score if is_higher_better else score) < best_loss:
                best_loss, best_count = loss, count
        if is_finished or count - best_count >= EARLY_STOPPING_ROUNDS or time.monotonic() > deadline:
            break
    return lightgbm.Booster(model_str=booster.model_to_string(num_iteration=best_count))


def make_dataset(
    matrix: np.ndarray, labels: np.ndarray, is_categorical: Sequence[bool], parameters: Parameters
) -> lightgbm.Dataset:
    categorical = np.flatnonzero(is_categorical).tolist()
    return lightgbm.Dataset(matrix.T, labels, categorical_feature=categorical, params=dict(parameters))


def screen_features(
    matrix: np.ndarray,
    labels: np.ndarray,
    is_categorical: Sequence[bool],
    target: TargetEncoding,
    seed: int,
    deadline: float,
) -> np.ndarray:
    """Return each feature's total split gain [F] in a quick model. A copy of an earlier feature gains nothing."""
    distinct = np.array(list({values.tobytes(): index for index, values in reversed(list(enumerate(matrix)))}.values()))
    distinct.sort()
    parameters = {**get_parameters(target, len(labels), seed, count_cores()), **SCREENING}
    train = make_dataset(matrix[distinct], labels, np.take(is_categorical, distinct).tolist(), parameters)
    booster = train_booster(parameters, train, None, max(SCREENING_TREES // target.output_count, 5), deadline)
    gains = np.zeros(len(matrix))
    gains[distinct] = booster.feature_importance("gain")
    return gains


@dataclass
class TreeModels:
    """LightGBM models in their text form, whose predictions are averaged with `weights`, or else equally."""

    texts: list[str]
    weights: list[float] | None = None

    @cached_property
    def boosters(self) -> list[lightgbm.Booster]:
        return [lightgbm.Booster(model_str=text) for text in self.texts]

    def to_arrow(self) -> pa.Array:
        """Return the models in a form that a file stores outside its size-limited header."""
        return pa.StructArray.from_arrays(
            [pa.array(self.texts, pa.large_string()), pa.array(self.weights or [1.0] * len(self.texts))],
            ["text", "weight"],
        )

    @classmethod
    def from_arrow(cls, models: pa.Array) -> TreeModels:
        return cls(*(column.to_pylist() for column in models.flatten()))

    @classmethod
    def fit(
        cls,
        matrix: np.ndarray,
        labels: np.ndarray,
        train_count: int,
        is_categorical: Sequence[bool],
        target: TargetEncoding,
        seed: int,
        deadline: float,
        tree_counts: Sequence[int] = (),
    ) -> TreeModels:
        """Train the variants on the first `train_count` rows, and stop early on the rest if there are any."""
        # Small data gains more from training them side by side. On large data, each would hold a copy of the features.
        concurrency = min(count_cores(), len(VARIANTS)) if train_count <= MAX_ROWS_PER_TREE else 1
        shared = {**get_parameters(target, train_count, seed, count_cores() // concurrency), **BOOSTING}
        shared["bagging_fraction"] = min(BAGGING_FRACTION, MAX_ROWS_PER_TREE / train_count)

        def train_variant(index: int) -> str:
            parameters = {**shared, **VARIANTS[index]}
            # A square root keeps the median, but no other statistic.
            parameters["reg_sqrt"] = target.metric == "mae" and parameters.get("reg_sqrt", False)
            train, validation = (
                make_dataset(matrix[:, :train_count], labels[:train_count], is_categorical, shared),
                None,
            )
            if train_count < len(labels):
                validation = train.create_valid(matrix[:, train_count:].T, labels[train_count:], params=shared)
            now, waiting = time.monotonic(), len(VARIANTS) - index if concurrency == 1 else 1
            tree_count = tree_counts[index] if tree_counts else MAX_TREES
            booster = train_booster(parameters, train, validation, tree_count, now + (deadline - now) / waiting)
            return str(booster.model_to_string())

        return cls(list(map_in_threads(train_variant, range(len(VARIANTS)), thread_count=concurrency)))

    def predict_each(self, matrix: np.ndarray) -> list[np.ndarray]:
        """Return each model's predictions [Q, K]."""
        threads = count_cores() if matrix.shape[1] > 1000 else 1
        return [
            np.reshape(booster.predict(matrix.T, num_threads=threads), (matrix.shape[1], -1))
            for booster in self.boosters
        ]

    def predict(self, matrix: np.ndarray) -> np.ndarray:
        return np.asarray(np.average(self.predict_each(matrix), axis=0, weights=self.weights))
