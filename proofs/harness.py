"""Code that the proofs share: the registry, the training recipe, data conversion, metrics and checks.

A proof is a generator that takes a `Trial` and yields `Check`s. Its data is a dict of NumPy arrays:

    "x"        [N]     a root field. Masked entries are null, and a further axis makes a list, as a Vector needs.
    "items/x"  [N, L]  a field of the branch `items`
    "items"    [N, L]  optional: the item mask, true at each of the L positions that has an item

A negative control is the same dict with one entry replaced: `test | {"x": -test["x"]}`.
"""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import pyarrow as pa
from sklearn.metrics import roc_auc_score

import relflow as rf

# The only training option that differs from the defaults of `fit`.
MAX_STEPS = 1200
VALIDATION_ROWS = 512
TEST_ROWS = 2048
# Differences below this are float32 rounding error.
FLOAT32_TOLERANCE = 1e-5
# A negative control must raise the nRMSE to at least this value.
CONTROL_MIN_NRMSE = 0.85
# A check with a known limit fails when its value exceeds that limit by this factor.
KNOWN_LIMIT_TOLERANCE = 1.25

type Data = dict[str, np.ndarray]
type Sampler = Callable[[int], Data]


class Status(IntEnum):
    """The result of a check, in order of severity."""

    PASS = 0
    KNOWN_LIMIT = 1
    FAIL = 2

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")


@dataclass(frozen=True)
class Check:
    """A measured value, and the closed interval in which it passes. NaN always fails.

    `known_limit` is the recorded value of a check that the library is known to miss by exceeding `maximum`.
    """

    name: str
    value: float
    minimum: float = -math.inf
    maximum: float = math.inf
    known_limit: float | None = None

    @property
    def status(self) -> Status:
        if self.minimum <= self.value <= self.maximum:
            return Status.PASS
        if self.known_limit is not None and self.value <= self.known_limit * KNOWN_LIMIT_TOLERANCE:
            return Status.KNOWN_LIMIT
        return Status.FAIL

    def format_threshold(self) -> str:
        if math.isinf(self.minimum):
            return "no threshold" if math.isinf(self.maximum) else f"≤ {self.maximum:.3g}"
        return f"≥ {self.minimum:.3g}" if math.isinf(self.maximum) else f"{self.minimum:.3g} to {self.maximum:.3g}"


type Checks = Iterator[Check]


def at_most(name: str, value: float, maximum: float, known_limit: float | None = None) -> Check:
    return Check(name, float(value), maximum=maximum, known_limit=known_limit)


def at_least(name: str, value: float, minimum: float) -> Check:
    return Check(name, float(value), minimum=minimum)


def in_range(name: str, value: float, minimum: float, maximum: float) -> Check:
    return Check(name, float(value), minimum, maximum)


class Trial:
    """One seed of one proof: its random number generator and its fits."""

    def __init__(self, proof_id: str, seed: int) -> None:
        self.seed = seed
        self.rng = np.random.default_rng([seed, *proof_id.encode()])

    def fit(self, model: rf.Model, sample_data: Sampler, row_count: int) -> rf.Model:
        """Train on `row_count` new records, and validate on an independent sample."""
        train, validate = to_arrow_table(sample_data(row_count)), to_arrow_table(sample_data(VALIDATION_ROWS))
        return model.fit(train, validate=validate, seed=self.seed, max_steps=MAX_STEPS, verbose=False)

    def fit_statistics(self, model: rf.Model, sample_data: Sampler, row_count: int) -> rf.Model:
        """Return a copy whose vocabularies and scales include new records, with no effective weight update."""
        options = {"seed": self.seed, "max_steps": 1, "learning_rate": 1e-20, "verbose": False}
        return copy.deepcopy(model).fit(
            to_arrow_table(sample_data(row_count)), validate=to_arrow_table(sample_data(VALIDATION_ROWS)), **options
        )

    def sample_uniform(self, *shape: int) -> np.ndarray:
        """Uniform on [-1, 1]."""
        return self.rng.uniform(-1, 1, shape)

    def sample_normal(self, *shape: int) -> np.ndarray:
        return self.rng.normal(size=shape)

    def sample_bernoulli(self, rate: float, *shape: int) -> np.ndarray:
        return self.rng.random(shape) < rate

    def sample_unique_ids(self, *shape: int) -> np.ndarray:
        """Random 62-bit ids, for which collisions are negligible."""
        return self.rng.integers(2**62, size=shape)

    def sample_item_mask(self, row_count: int, min_length: int, max_length: int) -> np.ndarray:
        """Return the item mask [row_count, max_length] of lists with uniformly distributed lengths."""
        return np.arange(max_length) < self.rng.integers(min_length, max_length + 1, (row_count, 1))

    def shuffle_rows(self, values: np.ndarray) -> np.ndarray:
        return values[self.rng.permutation(len(values))]

    def shuffle_field(self, data: Data, name: str) -> Data:
        """Return `data` with the field `name` permuted across rows."""
        return data | {name: self.shuffle_rows(data[name])}

    def shuffle_items(self, data: Data, branch: str) -> Data:
        """Return `data` with the items of the top-level `branch` permuted within each record."""
        branch_arrays = {name: values for name, values in data.items() if name.split("/")[0] == branch}
        row_count, max_length = next(iter(branch_arrays.values())).shape[:2]
        order = self.rng.random((row_count, max_length)).argsort(1)
        return data | {name: values[np.arange(row_count)[:, None], order] for name, values in branch_arrays.items()}


type ProofFunction = Callable[[Trial], Checks]


@dataclass(frozen=True)
class Proof:
    id: str
    title: str
    reference_result: str
    seed_count: int
    run: ProofFunction

    @property
    def module_name(self) -> str:
        return self.run.__module__.rpartition(".")[2]

    def matches_name(self, name: str) -> bool:
        return name.upper() == self.id or name == self.module_name


PROOFS: dict[str, Proof] = {}


def register_proof(
    proof_id: str, title: str, reference_result: str, seed_count: int = 1
) -> Callable[[ProofFunction], ProofFunction]:
    """Return a decorator that registers a proof. `reference_result` is the result that relflow 0.4.0 recorded."""

    def add_to_registry(function: ProofFunction) -> ProofFunction:
        if proof_id in PROOFS:
            raise ValueError(f"proof_id {proof_id} is already registered, for {PROOFS[proof_id].title!r}.")
        PROOFS[proof_id] = Proof(proof_id, title, reference_result, seed_count, function)
        return function

    return add_to_registry


def to_arrow_table(data: Data) -> pa.Table:
    return pa.table(to_arrow_columns(data, np.ones(len(next(iter(data.values()))), bool)))


def to_arrow_columns(data: Data, item_mask: np.ndarray) -> dict[str, pa.Array]:
    """Return the Arrow columns of one nesting level, at the positions where `item_mask` is true."""
    result = {}
    for name in dict.fromkeys(path.split("/")[0] for path in data):
        descendants = {path.removeprefix(f"{name}/"): data[path] for path in data if path.startswith(f"{name}/")}
        if descendants:
            shape = next(iter(descendants.values())).shape[: item_mask.ndim + 1]
            items = data.get(name, np.ones(shape, bool)) & item_mask[..., None]
            fields = to_arrow_columns(descendants, items)
            offsets = np.append(0, items.sum(-1)[item_mask].cumsum()).astype(np.int32)
            result[name] = pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays(fields.values(), list(fields)))
        else:
            values = data[name][item_mask]
            result[name] = pa.array(values.tolist() if values.ndim > 1 else values)
    return result


def rotate_items(data: Data, name: str) -> Data:
    """Return `data` with the field `name` rotated by one item. Every list must have the maximum length."""
    return data | {name: np.roll(data[name], 1, axis=1)}


def declare_mse_target(mask: bool | rf.Mask | list[rf.Mask] = True) -> rf.Number:
    """Return a numeric target with a squared error loss, to match the nRMSE metric."""
    return rf.Number(mask=mask, objective="mse")


def predict(model: rf.Model, data: Data, column: str = "y") -> np.ndarray:
    """One column of flat output: a value for each record, or for each item if the target lies in a branch."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Some proofs use unseen labels or untrained targets.
        return model.predict(to_arrow_table(data), flat=True)[column].to_numpy()


def compute_rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def compute_nrmse(predicted: np.ndarray, expected: np.ndarray) -> float:
    """Return the RMSE divided by the standard deviation of `expected`: 0 is exact, and the best constant scores 1."""
    return compute_rms(predicted - expected) / float(expected.std())


def score_nrmse(model: rf.Model, data: Data, target: str = "y") -> float:
    """Return the nRMSE of a target that is predicted at every position."""
    branch, _, name = target.rpartition("/")
    expected = data[target][data[branch]] if branch in data else data[target].ravel()
    return compute_nrmse(predict(model, data, name), expected)


def score_selected_nrmse(model: rf.Model, data: Data, target: str, selector: str) -> float:
    """Return the nRMSE of `target` at the positions where `selector` is true."""
    branch, _, name = target.rpartition("/")
    item_mask = data.get(branch, np.ones_like(data[selector]))
    is_selected = data[selector][item_mask]
    return compute_nrmse(predict(model, data, name)[is_selected], data[target][item_mask][is_selected])


def score_accuracy(model: rf.Model, data: Data, target: str = "y") -> float:
    return float(np.mean(predict(model, data, target) == data[target]))


def score_auc(model: rf.Model, data: Data, target: str = "y") -> float:
    return float(roc_auc_score(data[target], predict(model, data, f"{target}_probability")))


def compute_max_difference(model: rf.Model, first: Data, second: Data, column: str = "y") -> float:
    """Return the maximum absolute difference between the predictions for two versions of the same records."""
    return float(np.nanmax(np.abs(predict(model, first, column) - predict(model, second, column))))
