"""The batches of one pass over an encoded dataset. Each depends only on its indices and its seed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch

from relflow.batching.batch import Batch
from relflow.batching.collate import Collator
from relflow.batching.device_transfer import move_to_device
from relflow.batching.feature_layout import FeatureLayout
from relflow.encoding import spill
from relflow.encoding.dataset import EncodedDataset
from relflow.encoding.records import EncodedRecords, compute_batch_bounds
from relflow.encoding.spill import BatchIndices
from relflow.io.datamodules import LoaderOptions
from relflow.parallel import map_in_threads
from relflow.ragged import concat_ranges
from relflow.schema.masks import Stage

type Seed = tuple[int, ...]


@dataclass
class BatchSampler:
    """Divides this process's share of `dataset` into batches of at most `batch_size` records and `max_items` items."""

    dataset: EncodedDataset
    layout: FeatureLayout
    options: LoaderOptions
    batch_size: int
    max_items: int
    device: torch.device
    rank: int = 0
    world_size: int = 1

    def plan_epoch(self, seed: Seed) -> list[BatchTask]:
        store, options, is_training = self.dataset.store, self.options, self.dataset.stage == Stage.train
        seed = (*seed, list(Stage).index(self.dataset.stage), self.rank)
        rng = np.random.default_rng(seed)
        shuffles = is_training and options.shuffle is not False
        remaining = len(range(self.rank, options.epoch_size or self.dataset.record_count, self.world_size))
        block_count = len(store.block_offsets) - 1
        blocks = rng.permutation(block_count) if shuffles else np.arange(block_count)
        buffer_rows = options.shuffle_rows or store.count_rows(spill.BUFFER_BYTES)
        # Buffers have equal sizes, so that the last is shuffled as well as the others.
        buffer_count = min(max(-(-store.record_count // buffer_rows), 1), block_count)
        tasks: list[BatchTask] = []
        for group in np.array_split(blocks, buffer_count):
            starts = store.block_offsets[group]
            record_indices = concat_ranges(starts, store.block_offsets[group + 1] - starts)
            rows = rng.permutation(len(record_indices)) if shuffles else np.arange(len(record_indices))
            if is_training and options.sample < 1:
                rows = rows[rng.random(len(rows)) < options.sample]
            rows = rows[:remaining]
            remaining -= len(rows)
            record_indices, block_key = record_indices[rows], tuple(group.tolist())
            bounds = compute_batch_bounds(store.item_counts[record_indices], self.batch_size, self.max_items)
            for start, stop in pairwise(bounds):
                indices = BatchIndices(block_key, rows[start:stop])
                tasks.append(BatchTask(self, indices, (*seed, len(tasks) + 1), record_indices[start:stop]))
        is_last_short = len(tasks) > 1 and len(tasks[-1].record_indices) < self.batch_size
        return tasks[:-1] if options.drop_last and is_last_short else tasks

    def pad_epoch(self, tasks: list[BatchTask], batch_count: int) -> list[BatchTask]:
        """Append empty batches up to `batch_count`, so that every process takes the same number of steps."""
        no_rows = np.empty(0, np.int64)
        indices = BatchIndices(tasks[-1].indices.blocks if tasks else (0,), no_rows)
        return tasks + [BatchTask(self, indices, (0,), no_rows)] * (batch_count - len(tasks))

    def take_records(self, indices: BatchIndices) -> EncodedRecords:
        records = self.dataset.store.take(indices)
        if records.weights is not None:
            records.weights = records.weights / np.float32(self.dataset.mean_weight)
        return records

    def collate_records(self, records: EncodedRecords, seed: Seed) -> Batch:
        stage, rng = self.dataset.stage, np.random.default_rng(seed)
        records = records.crop_lists(self.layout.schema, rng if stage == Stage.train else None)
        batch = Collator(self.layout, records, stage, rng).collate()
        if self.device.type != "cpu":
            batch = move_to_device(batch, self.device, self.options.pin_memory and self.device.type == "cuda")
        return batch


@dataclass(eq=False)
class BatchTask:
    """One batch, which is gathered and collated on first use. Lightning callbacks receive it as their `batch`."""

    sampler: BatchSampler
    indices: BatchIndices
    seed: Seed
    record_indices: np.ndarray  # Into the whole store, whereas `indices.rows` count within a buffer.

    @cached_property
    def records(self) -> EncodedRecords:
        return self.sampler.take_records(self.indices)

    @cached_property
    def batch(self) -> Batch:
        return self.sampler.collate_records(self.records, self.seed)

    def split_shards(self, shard_count: int) -> list[BatchIndices]:
        """Return up to `shard_count` nonempty shards, with about equal numbers of records and of items."""
        order = np.argsort(-self.sampler.dataset.store.item_counts[self.record_indices], kind="stable")
        # Shards take records in the order 0, 1, ..., 1, 0, 0, 1, ..., so that none always gets the larger one.
        phase = np.arange(len(order)) % (2 * shard_count)
        shards = np.minimum(phase, 2 * shard_count - 1 - phase)
        rows = self.indices.rows[order]
        return [
            BatchIndices(self.indices.blocks, rows[shards == index]) for index in range(min(shard_count, len(rows)))
        ]


@dataclass
class EpochLoader:
    """Iterates over `tasks`, while `thread_count` threads collate those from `first_index` on."""

    tasks: list[BatchTask]
    thread_count: int = 0
    prefetch_factor: int = 2
    first_index: int = 0

    def __len__(self) -> int:
        return len(self.tasks)

    def __iter__(self) -> Iterator[BatchTask]:
        # Each task is copied, so that `tasks` keeps no collated batch alive.
        copies = (BatchTask(task.sampler, task.indices, task.seed, task.record_indices) for task in self.tasks)
        if not self.thread_count:
            return copies
        max_pending = self.thread_count * self.prefetch_factor + 1
        return map_in_threads(self.prefetch, enumerate(copies), thread_count=self.thread_count, max_pending=max_pending)

    def prefetch(self, numbered_task: tuple[int, BatchTask]) -> BatchTask:
        index, task = numbered_task
        if index >= self.first_index:
            _ = task.batch
        return task
