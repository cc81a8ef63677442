"""The complete child rows of a sample of parents, and their aggregates, to detect overwritten columns.

P: sampled parent rows. N: their child rows, sorted by parent and then by time.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
import polars as pl

from relflow.pipeline.databases.columns import is_timestamp
from relflow.pipeline.databases.table import Table
from relflow.pipeline.databases.time_inference import DAY_SECONDS

MAX_CLASSES = 20
MAX_CHILD_COLUMNS = 24
MAX_PRODUCT_FACTORS = 4
WINDOW_DAYS = (7, 14, 28, 30, 60, 90, 180, 365)


@dataclass
class Aggregates:
    """Sums [P, K] over each parent's rows, of which a lifetime total may be a linear combination."""

    description: str
    sums: np.ndarray
    # Sums of squares [P, K], which estimate the variance of `sums` if rows arrive as a Poisson process.
    variances: np.ndarray
    # The summand of each parent's first row [P], for a sum of a column.
    first_values: np.ndarray | None = None
    # The same sums [P, K] over the earlier half of the rows.
    early_sums: np.ndarray | None = None
    # For an ungrouped sum: the same sum [P] over a random half of each parent's days.
    half_sums: np.ndarray | None = None

    @cached_property
    def ranks(self) -> np.ndarray:
        return compute_ranks(self.sums[:, 0])


@dataclass
class History:
    """The child rows [N] of the first `parent_count` sampled parents."""

    label: str
    table: Table
    frame: pl.DataFrame
    parent_index: np.ndarray
    times: np.ndarray
    parent_count: int

    def __post_init__(self) -> None:
        self.counts = np.bincount(self.parent_index, minlength=self.parent_count)
        self.has_rows = self.counts > 0
        # For a parent without rows, these are indices of another parent's rows.
        self.last_rows = self.counts.cumsum() - 1
        self.first_rows = (self.last_rows - self.counts + 1).clip(max=len(self.times) - 1)
        self.first_times = np.where(self.has_rows, self.times[self.first_rows], np.nan)
        self.last_times = np.where(self.has_rows, self.times[self.last_rows], np.nan)

    def sum_by_parent(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.parent_index, values, self.parent_count)

    def sum_by_class(self, values: np.ndarray, classes: np.ndarray) -> np.ndarray:
        width = int(classes.max()) + 1
        return np.bincount(self.parent_index * width + classes, values, self.parent_count * width).reshape(-1, width)

    @cached_property
    def codes(self) -> dict[str, np.ndarray]:
        """Each column's values as hashes, keys first."""
        names = [name for name, dtype in self.frame.schema.items() if not (dtype.is_nested() or is_timestamp(dtype))]
        names.sort(key=lambda name: name not in self.table.key_columns)
        return {name: encode_values(self.frame[name]) for name in names[:MAX_CHILD_COLUMNS]}

    @cached_property
    def classes(self) -> dict[str, np.ndarray]:
        """The class index of each row, for each column with few distinct values."""
        found = {}
        for name, codes in self.codes.items():
            if len(np.unique(codes[:2000])) <= MAX_CLASSES and 1 < len(distinct := np.unique(codes)) <= MAX_CLASSES:
                found[name] = np.searchsorted(distinct, codes)
        return found

    @cached_property
    def class_counts(self) -> dict[str, np.ndarray]:
        """The number [P, K] of rows of each class."""
        return {name: self.sum_by_class(np.ones(len(classes)), classes) for name, classes in self.classes.items()}

    @cached_property
    def numbers(self) -> dict[str, np.ndarray]:
        """The columns that hold measurements, with NaN for null."""
        skipped = {*self.table.key_columns, self.table.time}
        skipped |= {name for name, datatype in self.table.types.items() if datatype.type == "category"}
        names = [name for name in self.codes if name not in skipped and self.frame[name].dtype.is_numeric()]
        return {name: convert_to_numbers(self.frame[name]) for name in names}

    @cached_property
    def distinct_counts(self) -> dict[str, np.ndarray]:
        """The number [P] of distinct values of each foreign key, and of days."""
        columns = {name: codes for name, codes in self.codes.items() if name in self.table.foreign_keys}
        columns["days"] = self.times // DAY_SECONDS
        rows = {name: pl.DataFrame({"p": self.parent_index, "v": codes}).unique() for name, codes in columns.items()}
        return {name: np.bincount(pairs["p"].to_numpy(), minlength=self.parent_count) for name, pairs in rows.items()}

    @cached_property
    def aggregates(self) -> list[Aggregates]:
        """Counts and sums: of all rows, by class, and by age at the end of the data."""
        ages = (self.times.max() - self.times) / DAY_SECONDS
        groupings = {"": np.zeros(len(ages), int), " in a recent window": np.searchsorted(WINDOW_DAYS, ages)}
        groupings |= {f", by {name}": classes for name, classes in self.classes.items()}
        summands = {name: np.nan_to_num(values) for name, values in self.numbers.items()}
        for left, right in combinations(list(summands)[:MAX_PRODUCT_FACTORS], 2):
            summands[f"{left} * {right}"] = summands[left] * summands[right]
        is_early = self.times <= np.median(self.times)
        is_in_half = pl.Series(self.times // DAY_SECONDS + self.parent_index * 1e6).hash().to_numpy() % 2 == 0
        found = []
        for suffix, classes in groupings.items():
            for name, values in {"": np.ones(len(ages)), **summands}.items():
                if suffix and name and (name not in self.numbers or name in self.classes):
                    continue
                description = f"the sum of {name} in" if name else "the number of rows of"
                sums = self.sum_by_class(values, classes)
                variances = self.sum_by_class(values**2, classes) if name else sums
                aggregates = Aggregates(f"{description} {self.label}{suffix}", sums, variances)
                aggregates.first_values = values[self.first_rows] if name else None
                aggregates.early_sums = self.sum_by_class(values * is_early, classes)
                aggregates.half_sums = None if suffix else self.sum_by_parent(values * is_in_half)
                found.append(aggregates)
        for name, counts in self.distinct_counts.items():
            found.append(Aggregates(f"the number of distinct {name} in {self.label}", counts[:, None], counts[:, None]))
        return found


def convert_to_numbers(values: pl.Series) -> np.ndarray:
    numbers = values.cast(pl.Float64).to_numpy()
    return np.where(np.abs(numbers) < 1e50, numbers, np.nan)


def encode_values(values: pl.Series) -> np.ndarray:
    """Hash values so that equal numbers of different types have equal hashes."""
    values = values.ext.storage() if isinstance(values.dtype, pl.Extension) else values
    if values.dtype.is_float() and not (values.head(100) % 1 == 0).all():
        return values.cast(pl.Float64).hash().to_numpy()
    is_number = values.dtype.is_numeric() or values.dtype == pl.Boolean
    return (values.cast(pl.Int64, strict=False) if is_number else values).hash().to_numpy()


def compute_ranks(values: np.ndarray) -> np.ndarray:
    return pl.Series(values).rank().to_numpy()
