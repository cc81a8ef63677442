"""Reading a data module's splits into encoded datasets.

In a distributed fit, each process reads its own shard of a Parquet source (see `sharding`). Rank 0 alone reads any
other source and scatters the records, so that shards are disjoint even if each reading yields other records.
"""

import copy
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from relflow.datatypes.base import Datatype
from relflow.datatypes.stats import StatsByAddress, copy_field_stats
from relflow.encoding.dataset import DatasetEncoder, EncodedDataset
from relflow.encoding.read_plan import ReadPlan
from relflow.encoding.record_keys import compute_digest
from relflow.encoding.spill import RecordStore
from relflow.encoding.statistics import StatisticsPass
from relflow.encoding.validation_split import ValidationSplitter
from relflow.errors import DataError
from relflow.io.datamodules import ArrowDataModule
from relflow.io.sources import Part, is_dynamic_source, slice_part
from relflow.io.streams import FileStream
from relflow.schema.masks import Stage
from relflow.serialization.model_state import ModelState
from relflow.training import console
from relflow.training.config import Settings
from relflow.training.distributed import DistributedContext, ShardingStore
from relflow.training.sharding import FALLBACK_ERRORS, ShardEncoder, can_merge_state, open_shard

# A function source may be endless, so one reading takes at most this many records.
MAX_DYNAMIC_RECORDS = 10_000_000
# Where limits cut a reading short, its length may differ on resuming, so this many records identify it.
DIGEST_PREFIX_RECORDS = 64


@dataclass
class TrainingData:
    """One reading of the training source. It is never modified, so several fits can share it."""

    field_stats: StatsByAddress
    train: EncodedDataset
    validation: EncodedDataset | None
    summary: str
    # Digests of the training source and of a fixed validation source. Empty unless the fit writes checkpoints.
    digest: str
    validation_digest: str = ""


class ReadingResult(NamedTuple):
    """What rank 0 sends to the other processes after a reading."""

    totals: dict[Stage, tuple[int, float]]
    digest: str
    field_stats: StatsByAddress | None = None
    field_summary: str = ""
    split_method: str = ""
    zero_weight_count: int = 0


class PartCursor:
    """A position in a function source, from which the next epoch continues if a limit ended the last one."""

    def __init__(self) -> None:
        self.remaining: Iterator[Part] = iter(())
        self.is_truncated = False

    def iter_parts(self, restarted: Iterator[Part], max_records: int, max_seconds: float) -> Iterator[Part]:
        first = next(self.remaining, None)
        self.remaining = filter(len, restarted) if first is None else chain([first], self.remaining)
        deadline, self.is_truncated = time.monotonic() + max_seconds, True
        for part in self.remaining:
            if len(part) > max_records:
                self.remaining = chain([slice_part(part, max_records, len(part))], self.remaining)
                part = slice_part(part, 0, max_records)
            yield part
            max_records -= len(part)
            if not max_records or time.monotonic() > deadline:
                return
        self.is_truncated = False


@dataclass
class DataReader:
    """Reading training data updates the statistics of `model_state`."""

    model_state: ModelState
    module: ArrowDataModule
    settings: Settings
    # For `refit`: train on the validation records too.
    trains_on_all: bool = False
    # Bounds on one reading of a function source, derived from `max_steps` and `max_time`.
    max_records: int = MAX_DYNAMIC_RECORDS
    max_seconds: float = math.inf
    context: DistributedContext = field(default_factory=DistributedContext)

    def __post_init__(self) -> None:
        self.seed = self.settings.seed if self.module.seed is None else self.module.seed
        self.splitter = ValidationSplitter(self.settings.group_columns, self.settings.seed)
        self.cursor = PartCursor()
        # Only the first reading of a fit may extend numeric scales.
        self.keeps_scales = self.settings.freeze

    def is_dynamic(self, stage: Stage) -> bool:
        return stage in self.module.splits and is_dynamic_source(self.module.splits[stage])

    def iter_parts(self, stage: Stage, read_plan: ReadPlan, shard: FileStream | None = None) -> Iterator[Part]:
        settings = self.settings
        parse_types = dict.fromkeys(settings.group_columns, "label") | (
            {settings.weight: "number"} if settings.weight else {}
        )
        source, processors = shard or self.module.get_split(stage), self.module.processors[stage] or ()
        parts = read_plan.iter_parts(source, processors, parse_types | read_plan.parse_types)
        if not self.is_dynamic(stage):
            return parts
        max_records = self.module.loader_options[stage].epoch_size or MAX_DYNAMIC_RECORDS
        if stage == Stage.train:
            return self.cursor.iter_parts(parts, min(max_records, self.max_records), self.max_seconds)
        return PartCursor().iter_parts(parts, max_records, math.inf)

    def make_dataset(self, stage: Stage) -> EncodedDataset:
        is_sender = self.context.rank == 0 and self.context.world_size > 1
        return EncodedDataset(stage, ShardingStore(self.context, stage) if is_sender else RecordStore())

    def make_encoder(self, stage: Stage, field_stats: StatsByAddress | None = None) -> DatasetEncoder:
        read_plan = ReadPlan(self.model_state.schema, field_stats or self.model_state.field_stats, stage)
        return DatasetEncoder(read_plan, self.settings.weight, keeps_hashes=self.settings.checkpoint_dir is not None)

    def open_shard(self, stage: Stage) -> FileStream | None:
        return open_shard(self.module.splits.get(stage), self.module.processors[stage] or (), self.context)

    def read_evaluation_data(self, stage: Stage) -> tuple[EncodedDataset, str]:
        """Return the encoded split and its digest."""

        def encode_split(shard: FileStream | None = None) -> ReadingResult:
            encoder = self.make_encoder(stage)
            parts = self.iter_parts(stage, encoder.input_plan, shard)
            (ShardEncoder(encoder, self.context) if shard else encoder).encode_for_evaluation(parts, dataset)
            digest = "" if self.is_dynamic(stage) else compute_digest(np.concatenate(encoder.hashes), True)
            return ReadingResult(get_totals([dataset]), digest)

        result, dataset = None, EncodedDataset(stage, RecordStore())
        if shard := self.open_shard(stage):
            with suppress(*FALLBACK_ERRORS):
                result = encode_split(shard)
        if result is None:
            dataset = self.make_dataset(stage)
            result = self.context.run_on_rank_zero(encode_split, {stage: dataset.store})
        close_datasets([dataset], result)
        return dataset, result.digest

    def read_training_data(self, previous: TrainingData | None = None) -> TrainingData:
        """Read the training source. Validation records that were held out of a `previous` reading are kept."""
        train, holdout = EncodedDataset(Stage.train, RecordStore()), EncodedDataset(Stage.validate, RecordStore())
        if (result := self.encode_training_shards(train, holdout)) is None:
            train, holdout = self.make_dataset(Stage.train), self.make_dataset(Stage.validate)
            result = self.context.run_on_rank_zero(
                lambda: self.encode_training_split(train, None if previous else holdout),
                {Stage.train: train.store, Stage.validate: holdout.store},
            )
        close_datasets([train, holdout], result)
        if result.field_stats:
            self.model_state.field_stats = result.field_stats
        validation, validation_digest = (
            previous.validation if previous else holdout if holdout.record_count else None,
            "",
        )
        if Stage.validate in self.module.splits and not self.trains_on_all:
            validation, validation_digest = self.read_evaluation_data(Stage.validate)
        summary = console.format_record_counts(
            train.record_count,
            validation.record_count if validation else 0,
            result.split_method,
            result.zero_weight_count,
        )
        return TrainingData(
            self.model_state.field_stats,
            train,
            validation,
            summary + result.field_summary,
            result.digest,
            validation_digest,
        )

    def encode_training_shards(self, train: EncodedDataset, holdout: EncodedDataset) -> ReadingResult | None:
        """Read the training source on all processes. None means that rank 0 must read it, and changes no statistics."""
        has_validation, leaves = Stage.validate in self.module.splits, self.model_state.schema.active_leaves.values()
        can_merge = all(can_merge_state(leaf) for leaf in leaves if isinstance(leaf, Datatype))
        if not can_merge or (has_validation and self.trains_on_all) or not (shard := self.open_shard(Stage.train)):
            return None
        encoder = self.make_encoder(Stage.train, copy_field_stats(self.model_state.field_stats))
        scan = StatisticsPass(encoder.read_plan, freeze=self.keeps_scales)
        splitter = None if has_validation or self.trains_on_all else copy.copy(self.splitter)
        parts = self.iter_parts(Stage.train, encoder.input_plan, shard)
        try:
            ShardEncoder(encoder, self.context).encode_for_training(parts, scan, splitter, train, holdout)
        except FALLBACK_ERRORS:
            return None
        self.splitter = splitter or self.splitter
        return self.context.run_on_rank_zero(lambda: self.finalize_reading(encoder, scan, train, holdout))

    def encode_training_split(self, train: EncodedDataset, holdout: EncodedDataset | None) -> ReadingResult:
        encoder = self.make_encoder(Stage.train)
        scan = StatisticsPass(encoder.read_plan, freeze=self.keeps_scales)
        parts = self.iter_parts(Stage.train, encoder.input_plan)
        if Stage.validate in self.module.splits and self.trains_on_all:
            encoder.encode_for_training([parts, self.iter_parts(Stage.validate, encoder.input_plan)], scan, train)
        elif Stage.validate in self.module.splits or self.trains_on_all:
            encoder.encode_for_training([parts], scan, train)
        else:
            can_spill = not isinstance(self.module.get_split(Stage.train), pa.Table)
            encoder.encode_with_holdout(parts, scan, self.splitter, train, holdout, can_spill)
        return self.finalize_reading(encoder, scan, train, holdout)

    def finalize_reading(
        self, encoder: DatasetEncoder, scan: StatisticsPass, train: EncodedDataset, holdout: EncodedDataset | None
    ) -> ReadingResult:
        if not train.record_count:
            raise DataError("The source yielded only records that are held out for validation. Pass validate= to fit.")
        scan.finalize()
        self.keeps_scales = True
        hashes = np.concatenate(encoder.hashes)[: DIGEST_PREFIX_RECORDS if self.cursor.is_truncated else None]
        return ReadingResult(
            get_totals([train] if holdout is None else [train, holdout]),
            compute_digest(hashes, is_ordered=not self.is_dynamic(Stage.train)),
            copy_field_stats(encoder.read_plan.field_stats) if self.context.world_size > 1 else None,
            console.format_field_summary(scan) if self.settings.verbose else "",
            self.splitter.method or "",
            encoder.zero_weight_count,
        )


def get_totals(datasets: list[EncodedDataset]) -> dict[Stage, tuple[int, float]]:
    return {dataset.stage: (dataset.record_count, dataset.total_weight) for dataset in datasets}


def close_datasets(datasets: list[EncodedDataset], result: ReadingResult) -> None:
    for dataset in datasets:
        dataset.record_count, dataset.total_weight = result.totals.get(dataset.stage, (0, 0.0))
        if dataset.record_count:
            dataset.store.close()
