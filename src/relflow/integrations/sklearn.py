"""scikit-learn estimators that take frames with nested columns, or arrays of numbers."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from relflow.datatypes.number import Number
from relflow.errors import DataError, SchemaError
from relflow.io.sources import as_table
from relflow.model import Model
from relflow.pipeline.network import OBJECTIVES, build_target_field, predict_network
from relflow.pipeline.target import TargetEncoding
from relflow.schema_inference.infer import infer

TARGET, WEIGHT = "__target__", "__weight__"
METRICS = {objective: metric for metric, objective in OBJECTIVES.items()}


def is_table(data: object) -> bool:
    """Whether `data` is a frame with named columns, an Arrow table or a list of dicts, as opposed to an array."""
    is_records = isinstance(data, Sequence) and len(data) > 0 and isinstance(data[0], Mapping)
    if is_records or isinstance(data, pa.Table | pl.LazyFrame):
        return True
    return any(isinstance(name, str) for name in getattr(data, "columns", ()))


def to_builtin(value: object) -> object:
    """Convert a NumPy scalar, such as those of a parameter grid from `np.arange`, to its Python type."""
    return value.item() if isinstance(value, np.generic) else value


class NestedEstimator(BaseEstimator):
    def __init__(
        self,
        *,
        max_epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        cutoff: str | None = None,
        ignore: str | Sequence[str] = (),
        types: Mapping[str, object] | None = None,
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool = False,
    ) -> None:
        self.max_epochs, self.batch_size, self.learning_rate = max_epochs, batch_size, learning_rate
        self.cutoff, self.ignore, self.types = cutoff, ignore, types
        self.random_state, self.verbose = random_state, verbose

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _read_records(self, X: object, reset: bool) -> pa.Table:
        """Return `X` as a table. An array's columns get the names of training, or else `x0`, `x1` and so on."""
        if reset:
            self.is_array_input_ = not is_table(X)
        if is_table(X) and not self.is_array_input_:
            # As in scikit-learn, a pandas index is not a feature.
            records = as_table(X.reset_index(drop=True) if hasattr(X, "reset_index") else X)
            if reset:
                validate_data(self, records, skip_check_array=True)
            return records
        array = validate_data(self, X, reset=reset, dtype="numeric", ensure_all_finite="allow-nan")
        names = getattr(self, "feature_names_in_", [f"x{index}" for index in range(array.shape[1])])
        return pa.table(dict(zip(names, array.T.astype(np.float64), strict=True)))

    def _fit_records(self, records: pa.Table, labels: np.ndarray, sample_weight: ArrayLike | None) -> Self:
        check_consistent_length(range(records.num_rows), labels)
        names, records = records.column_names, records.append_column(TARGET, pa.array(labels))
        target_field, group = build_target_field(self.target_), None
        if self.is_array_input_ and not (self.cutoff or self.ignore or self.types):
            self.model_ = Model.xs(fields={**dict.fromkeys(names, Number), TARGET: target_field})
        else:
            types = {**(self.types or {}), TARGET: target_field}
            inference = infer(records, target=TARGET, cutoff=self.cutoff, ignore=self.ignore, types=types)  # type: ignore[arg-type]
            self.model_, group = inference.model(), inference.group
        if sample_weight is not None:
            weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
            if weights.shape != labels.shape:
                raise DataError(f"sample_weight has shape {weights.shape}, not {labels.shape}.")
            records = records.append_column(WEIGHT, pa.array(weights))
        seed = to_builtin(self.random_state)
        self.model_.fit(
            records,
            max_epochs=to_builtin(self.max_epochs),
            batch_size=to_builtin(self.batch_size),
            learning_rate=to_builtin(self.learning_rate),
            weight=None if sample_weight is None else WEIGHT,
            group=group,
            seed=seed if isinstance(seed, int) else int(check_random_state(seed).randint(2**31)),
            verbose=self.verbose,
        )
        return self

    def _predict_outputs(self, X: object) -> np.ndarray:
        check_is_fitted(self, "model_")
        return predict_network(self.model_, self._read_records(X, reset=False), TARGET, self.target_)


def read_labels(y: ArrayLike | None, dtype: type | None) -> np.ndarray:
    if y is None:
        raise DataError("fit requires y to be passed, but the target y is None.")
    return np.asarray(column_or_1d(check_array(y, ensure_2d=False, dtype=dtype, input_name="y"), warn=True))


class Classifier(ClassifierMixin, NestedEstimator):
    """A classifier on an inferred schema. After `fit`, `model_` is the `rf.Model`.

    `cutoff`, `ignore` and `types` are those of `rf.infer`, `random_state` is the seed, and the other parameters are
    those of `Model.fit`.
    """

    def fit(self, X: object, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        records, labels = self._read_records(X, reset=True), read_labels(y, None)
        check_classification_targets(labels)
        self.classes_, indices = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise DataError(f"y has one class, {self.classes_[0]!r}. A classifier needs at least two.")
        self.target_ = TargetEncoding(TARGET, "log_loss", pa.array(range(len(self.classes_))))
        return self._fit_records(records, indices, sample_weight)

    def predict_proba(self, X: object) -> np.ndarray:
        """Return the probability of each of `classes_`."""
        outputs = self._predict_outputs(X)
        return np.hstack([1 - outputs, outputs]) if self.target_.is_binary else outputs / outputs.sum(1, keepdims=True)

    def predict(self, X: object) -> np.ndarray:
        indices = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[indices])


class Regressor(RegressorMixin, NestedEstimator):
    """A regressor on an inferred schema, with the parameters of `Classifier`.

    `objective` is `"mse"` for the mean, `"mae"` for the median, `"poisson"` or `"tweedie"`.
    """

    def __init__(
        self,
        *,
        objective: str = "mse",
        max_epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        cutoff: str | None = None,
        ignore: str | Sequence[str] = (),
        types: Mapping[str, object] | None = None,
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool = False,
    ) -> None:
        super().__init__(
            max_epochs=max_epochs,
            batch_size=batch_size,
            learning_rate=learning_rate,
            cutoff=cutoff,
            ignore=ignore,
            types=types,
            random_state=random_state,
            verbose=verbose,
        )
        self.objective = objective

    def fit(self, X: object, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        if self.objective not in METRICS:
            raise SchemaError(f"objective={self.objective!r} must be one of {list(METRICS)}.")
        records, labels = self._read_records(X, reset=True), read_labels(y, np.float64)
        self.target_ = TargetEncoding(TARGET, METRICS[self.objective])  # type: ignore[arg-type]
        return self._fit_records(records, labels, sample_weight)

    def predict(self, X: object) -> np.ndarray:
        return self._predict_outputs(X)[:, 0]
