"""Data modules: a source for each stage, with its preprocessors and its options for sampling and loading."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

from pydantic import Field

from relflow.errors import SchemaError, suggest_name
from relflow.io.processors import Preprocessor, Processor, validate_processors
from relflow.io.sources import Source
from relflow.io.streams import QueryStream
from relflow.schema.masks import Stage
from relflow.schema.options import Count, Flag, Options


class LoaderOptions(Options):
    """How one split is read. Sampling, shuffling and dropping apply to training alone."""

    display_name = "A data module"

    shuffle: Flag | None = None
    shuffle_rows: Count | None = None
    sample: Annotated[float, Field(gt=0, le=1)] = 1.0
    epoch_size: Count | None = None
    drop_last: Flag = False
    num_workers: Annotated[int, Field(ge=0, le=64)] = 0
    prefetch_factor: Count = 2
    pin_memory: Flag = True
    retain: str | Sequence[str] = ()


SAMPLING_OPTIONS = ("shuffle", "shuffle_rows", "sample", "epoch_size", "drop_last")


class ArrowDataModule:
    """A source for each of training, validation, testing and prediction. Each may be anything that `Model.fit` takes.

    Every option but `seed` takes one value, or a mapping from split to value.

    Args:
        preprocessor: One or more `@rf.preprocess` functions, run in order.
        seed: The random seed of shuffling, sampling and masks. The default is the seed of the fit.
        shuffle: `False` keeps training records in order.
        shuffle_rows: The size of the shuffle buffer in records, when the data does not fit in memory.
        sample: The probability that a training record is used in an epoch.
        epoch_size: The most training records in an epoch. A mapping may also cap the validate and test splits.
        drop_last: Drop a short last training batch.
        num_workers: Threads that prepare batches ahead.
        prefetch_factor: Batches that each worker prefetches.
        pin_memory: Copy batches to a GPU through pinned memory.
        retain: Columns to copy into predictions.
    """

    def __init__(
        self,
        *,
        train: Source = None,
        validate: Source = None,
        test: Source = None,
        predict: Source = None,
        preprocessor: object = None,
        seed: int | None = None,
        **options: object,
    ) -> None:
        sources = zip(Stage, (train, validate, test, predict), strict=True)
        self.splits = {stage: self.open_split(data, stage) for stage, data in sources if data is not None}
        if not self.splits:
            raise SchemaError("A data module needs at least one of train, validate, test and predict.")
        if seed is not None and (type(seed) is not int or seed < 0):
            raise SchemaError(f"seed must be a whole number, 0 or more, not {seed!r}.")
        self.seed = seed
        self.loader_options: dict[Stage, LoaderOptions] = {}
        self.processors: dict[Stage, tuple[Processor, ...] | None] = {}
        for stage in Stage:
            stage_options: dict[str, Any] = {name: get_split_value(value, stage) for name, value in options.items()}
            for name in SAMPLING_OPTIONS if stage != Stage.train else ():
                is_per_split = isinstance(options.get(name), Mapping)
                is_allowed = is_per_split and name == "epoch_size" and stage != Stage.predict
                if not is_allowed and stage_options.pop(name, None) and is_per_split:
                    raise SchemaError(f"{name} applies to training only: {stage} keeps every record, in order.")
            self.loader_options[stage] = LoaderOptions(
                **{name: value for name, value in stage_options.items() if value is not None}
            )
            stage_processors = get_split_value(preprocessor, stage)
            self.processors[stage] = (
                None if stage_processors is None else validate_processors(stage_processors, Preprocessor)
            )

    def open_split(self, data: Source, stage: Stage) -> Source:
        return list(data) if isinstance(data, Iterator) and not hasattr(data, "schema") else data

    def get_split(self, stage: Stage) -> Source:
        if stage not in self.splits:
            raise SchemaError(f"This data module has no {stage} split; it has {' and '.join(self.splits)}.")
        return self.splits[stage]


def get_split_value(value: object, stage: Stage) -> object:
    """The entry for `stage` if `value` is a mapping from split to value, and otherwise `value`."""
    if not isinstance(value, Mapping):
        return value
    for name in value.keys() - set(Stage):
        raise SchemaError(f"There is no split {name!r}.{suggest_name(str(name), Stage)}")
    return value.get(stage)


class PolarsDataModule(ArrowDataModule):
    """A data module of Polars frames, eager or lazy."""


class CustomDataModule(ArrowDataModule):
    """A data module of iterable datasets that yield dicts."""


class SyntheticDataModule(ArrowDataModule):
    """A data module of functions that each return a new iterable of dicts."""


class DuckDBDataModule(ArrowDataModule):
    """A data module of DuckDB queries (extra `duckdb`). Each split is one SELECT.

    Args:
        database: A database file. The queries cannot change it.
        parameters: A mapping from split to the values of that query's placeholders.
        config: DuckDB settings.
    """

    def __init__(
        self,
        *,
        database: str | os.PathLike[str] = ":memory:",
        parameters: object = None,
        config: Mapping[str, object] | None = None,
        **options: Any,
    ) -> None:
        self.database, self.parameters, self.config = database, parameters, config
        super().__init__(**options)

    def open_split(self, data: Source, stage: Stage) -> Source:
        if not isinstance(data, str):
            return super().open_split(data, stage)
        return QueryStream(data, self.database, get_split_value(self.parameters, stage), self.config)


def as_datamodule(data: Source, stage: Stage) -> ArrowDataModule:
    return data if isinstance(data, ArrowDataModule) else ArrowDataModule(**{stage.value: data})
