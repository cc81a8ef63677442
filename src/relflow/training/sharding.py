"""Reading a Parquet source in several processes, each of which encodes one contiguous range of its rows.

The processes choose one validation split from the keys of all records, learn from their own training records, and merge
their statistics in rank order. So labels get the ids that a single process would give them.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate, product
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa

from relflow.datatypes.base import Datatype, Raw
from relflow.datatypes.capabilities import MergeableType, MergeConflictError, TemporalType
from relflow.datatypes.stats import DatatypeState, FieldStats, copy_state
from relflow.encoding.dataset import BufferedReading, DatasetEncoder, EncodedDataset, MaskedChunk
from relflow.encoding.list_rules import ListRules
from relflow.encoding.records import EncodedRecords
from relflow.encoding.spill import RecordQueue
from relflow.encoding.statistics import NodeCounts, StatisticsPass
from relflow.encoding.validation_split import SplitKeys, ValidationSplitter
from relflow.errors import DataError
from relflow.io.processors import Processor
from relflow.io.readers import CHUNK_ROWS, count_parquet_rows
from relflow.io.sources import Part, open_if_external
from relflow.io.streams import FileStream
from relflow.schema.address import ROOT, Address
from relflow.tables.roles import ColumnRoles
from relflow.tables.timestamps import Timestamps
from relflow.training.distributed import DistributedContext
from relflow.training.workers import is_built_in

# Rank 0 then has the first chunk that a single process would have, and that chunk fixes some statistics.
MIN_SHARD_ROWS = CHUNK_ROWS
# After these, rank 0 reads the whole source. Only then can a `DataError` give the source's first faulty row.
FALLBACK_ERRORS = (DataError, MergeConflictError)

type States = dict[Address, DatatypeState]
type IdConverters = Mapping[Address, Callable[[Raw], Raw]]


class Transfer(NamedTuple):
    source: int
    destination: int
    record_count: int


def open_shard(source: object, processors: Sequence[Processor], context: DistributedContext) -> FileStream | None:
    """Return this process's rows of `source`, or None unless every process finds the same Parquet files."""
    if context.world_size == 1:
        return None
    row_counts, byte_counts = [], []
    is_partitionable = all(
        processor.scope == "partition" and "encoding_context" not in processor.parameters for processor in processors
    )
    try:
        stream = open_if_external(source) if is_partitionable else None
        if isinstance(stream, FileStream) and all(file.format == "parquet" for file in stream.files):
            row_counts = list(map(count_parquet_rows, stream.files))
            byte_counts = [file.filesystem.get_file_info(file.path).size for file in stream.files]
    except ValueError, OSError:
        stream = None  # The files may exist for rank 0 alone, which raises the error again if they do not.
    is_shared = all(each == (row_counts, byte_counts) for each in context.all_gather_object((row_counts, byte_counts)))
    if not (is_shared and isinstance(stream, FileStream) and sum(row_counts) >= MIN_SHARD_ROWS * context.world_size):
        return None
    start, stop = (sum(row_counts) * rank // context.world_size for rank in (context.rank, context.rank + 1))
    shard = copy.copy(stream)
    shard.row_ranges = [range(start - offset, stop - offset) for offset in accumulate(row_counts[:-1], initial=0)]
    return shard


def can_merge_state(leaf: Datatype) -> bool:
    """Whether `leaf` learns nothing, or has a `merge_state` below which no subclass overrides its learning."""
    if not isinstance(leaf, MergeableType):
        return type(leaf).learn is Datatype.learn and not isinstance(leaf, TemporalType)
    for base in type(leaf).__mro__:
        if "merge_state" in vars(base) or is_built_in(base):
            return True
        if vars(base).keys() & {"learn", "encode", "update_age_stats"}:
            break
    return False


class ShardEncoder:
    """Encodes this process's shard. Every process must make the same calls, and all raise the same errors."""

    def __init__(self, encoder: DatasetEncoder, context: DistributedContext) -> None:
        self.encoder, self.context, self.read_plan = encoder, context, encoder.read_plan

    def encode_for_evaluation(self, parts: Iterable[Part], dataset: EncodedDataset) -> None:
        encoder, local = self.encoder, EncodedDataset(dataset.stage, queue := RecordQueue())
        self.context.run_on_all_ranks(lambda: encoder.add_for_evaluation(parts, local))
        self.merge_totals()
        self.balance_records(local, queue, {}, dataset)

    def encode_for_training(
        self,
        parts: Iterable[Part],
        scan: StatisticsPass,
        splitter: ValidationSplitter | None,
        train: EncodedDataset,
        validation: EncodedDataset,
    ) -> None:
        """Leave in `scan` the statistics of all shards. Without a `splitter`, every record is trained on."""
        encoder = self.encoder
        if splitter:
            train_chunks, validation_chunks = self.split_chunks(parts, splitter)
        else:
            train_chunks = ((chunk, np.ones(len(chunk.table), bool)) for chunk in encoder.iter_chunks(parts))
            validation_chunks = iter(())
        local = EncodedDataset(train.stage, queue := RecordQueue())
        base = self.share_first_chunk(scan, train_chunks, local)
        self.context.run_on_all_ranks(lambda: encoder.add_chunks(scan, train_chunks, local))
        converters = self.merge_states(base)
        self.balance_records(local, queue, converters, train)
        local = EncodedDataset(validation.stage, queue := RecordQueue())
        self.context.run_on_all_ranks(lambda: encoder.add_chunks(scan, validation_chunks, local))
        self.balance_records(local, queue, {}, validation)
        self.merge_totals()
        self.merge_counts(scan, converters)

    def split_chunks(self, parts: Iterable[Part], splitter: ValidationSplitter) -> list[Iterator[MaskedChunk]]:
        """Return the training rows and the validation rows of this shard, by the rule for the whole source."""
        context, reading = self.context, BufferedReading(self.encoder, splitter.group, can_spill=True)
        context.run_on_all_ranks(lambda: reading.read_parts(parts))
        if not all(context.all_gather_object(self.encoder.record_count)):
            raise MergeConflictError  # A preprocessor removed a whole shard.
        self.merge_roles()
        shard_keys = context.run_on_all_ranks(lambda: reading.get_split_keys()[:3])
        offsets = list(accumulate((record_count for record_count, _, _ in shard_keys), initial=0))

        def read_times() -> Timestamps | None:
            times = [each for each in context.run_on_all_ranks(reading.read_times) if each is not None]
            if len({(each.zone, each.unix_unit, each.numbers is None) for each in times if len(each.values)}) > 1:
                raise MergeConflictError
            largest = max(times, key=lambda each: len(each.values), default=None)
            return (
                replace(largest, values=np.concatenate([each.values for each in times]))
                if largest is not None
                else None
            )

        def read_hashes() -> np.ndarray:
            return np.concatenate(context.run_on_all_ranks(reading.read_hashes))

        if not offsets[-1]:
            raise DataError("Every record's weight is zero.")
        group_tables = [groups for _, _, groups in shard_keys if groups is not None]
        groups = pa.concat_tables(group_tables, promote_options="permissive") if group_tables else None
        masks = splitter.assign_records(SplitKeys(offsets[-1], self.encoder.roles, groups, read_times, read_hashes))
        return [reading.iter_selected(mask[offsets[context.rank] : offsets[context.rank + 1]]) for mask in masks]

    def share_first_chunk(self, scan: StatisticsPass, chunks: Iterator[MaskedChunk], train: EncodedDataset) -> States:
        """Start every process from the states that rank 0 learns from its first training records, and return them.

        Those records fix what later ones do not revise, such as a field's time zone and a list's order.
        """

        def learn_first_chunk() -> States:
            while not train.record_count and (chunk := next(chunks, None)):
                self.encoder.add_chunks(scan, [chunk], train)
            return {address: copy_state(state) for address, state in self.get_states().items()}

        states = self.context.run_on_rank_zero(learn_first_chunk)
        if self.context.rank:
            self.set_states({address: copy_state(state) for address, state in states.items()})
        return states

    def get_states(self) -> States:
        addresses = [*self.read_plan.leaves, *(address for address in self.read_plan.levels if address != ROOT)]
        return {address: self.read_plan.field_stats[address].state for address in addresses}

    def set_states(self, states: States) -> None:
        for address, state in states.items():
            stats = self.read_plan.field_stats[address]
            stats.state = state
            if plan := self.read_plan.levels.get(address):
                plan.rules = ListRules.from_stats(stats)

    def merge_states(self, base: States) -> IdConverters:
        """Replace this process's states by the merged ones, and return what converts the records that it encoded."""
        own_states, converters = self.get_states(), {}
        merged, *others = self.context.all_gather_object(own_states)
        for address in merged:
            leaf = self.read_plan.leaves.get(address)
            if leaf is None:
                merged[address] = merge_branch_states([each[address] for each in (merged, *others)])
            elif isinstance(leaf, MergeableType):
                for other in others:
                    leaf.merge_state(merged[address], other[address], base[address])
                if converter := leaf.make_id_converter(own_states[address], merged[address]):
                    converters[address] = converter
        self.set_states(merged)
        return converters

    def merge_roles(self) -> None:
        self.encoder.roles = reduce(ColumnRoles.merge, self.context.all_gather_object(self.encoder.roles))

    def merge_totals(self) -> None:
        """Give the encoder the counts and the content hashes of the whole source."""
        encoder = self.encoder
        totals = encoder.record_count, encoder.zero_weight_count, np.concatenate(encoder.hashes)
        record_counts, zero_weight_counts, hashes = zip(*self.context.all_gather_object(totals), strict=True)
        encoder.record_count, encoder.zero_weight_count = sum(record_counts), sum(zero_weight_counts)
        encoder.hashes = list(hashes)
        encoder.check_not_empty()
        self.context.run_on_all_ranks(encoder.input_plan.projection.check_found)

    def merge_counts(self, scan: StatisticsPass, converters: IdConverters) -> None:
        self.merge_roles()
        scan.roles = self.encoder.roles
        for records in scan.sample.parts:
            convert_ids(records, converters)
        shards = self.context.all_gather_object((scan.records, scan.counts, scan.training_counts, scan.sample))
        scan.records, scan.counts, scan.training_counts, scan.sample = shards[0]
        for record_count, counts, training_counts, sample in shards[1:]:
            scan.records += record_count
            add_node_counts(scan.counts, counts)
            add_node_counts(scan.training_counts, training_counts)
            scan.sample.merge_sample(sample)

    def balance_records(
        self, local: EncodedDataset, queue: RecordQueue, converters: IdConverters, dataset: EncodedDataset
    ) -> None:
        """Move the records of `local` into `dataset`, and even out the numbers that the processes hold."""
        context = self.context
        record_counts, weights = zip(*context.all_gather_object((local.record_count, local.total_weight)), strict=True)
        dataset.record_count, dataset.total_weight = sum(record_counts), sum(weights)
        if 0 < dataset.record_count < context.world_size:
            raise MergeConflictError  # A process with no records could not build its empty batches.
        for source, destination, remaining in plan_transfers(record_counts):
            while remaining and context.rank in (source, destination):
                if context.rank == source:
                    context.send_object(records := convert_ids(queue.pop_records(remaining), converters), destination)
                else:
                    dataset.store.add(records := cast("EncodedRecords", context.receive_object(source)))
                remaining -= len(records)
        while queue.record_count:
            dataset.store.add(convert_ids(queue.pop_records(queue.record_count), converters))


def plan_transfers(record_counts: Sequence[int]) -> list[Transfer]:
    """Return transfers after which rank `r` has as many records as if record `i` went to rank `i % world_size`."""
    size, transfers = len(record_counts), []
    surpluses = [count - len(range(rank, sum(record_counts), size)) for rank, count in enumerate(record_counts)]
    for source, destination in product(range(size), repeat=2):
        if (count := min(surpluses[source], -surpluses[destination])) > 0:
            transfers.append(Transfer(source, destination, count))
            surpluses[source] -= count
            surpluses[destination] += count
    return transfers


def merge_branch_states(states: list[DatatypeState]) -> DatatypeState:
    stats = [FieldStats(state) for state in states]
    shard_rules = list(map(ListRules.from_stats, stats))
    is_daily = all(rules.is_daily for rules in shard_rules)
    merged, *others = (replace(rules, is_daily=is_daily) for rules in shard_rules)
    if any(rules != merged for rules in others):
        raise MergeConflictError
    if merged != shard_rules[0]:
        merged.save_to(stats[0])
    return stats[0].state


def add_node_counts(totals: NodeCounts, node_counts: NodeCounts) -> None:
    for address, counts in node_counts.items():
        longest = max(totals[address]["longest"], counts["longest"])
        totals[address].update(counts)
        totals[address]["longest"] = longest


def convert_ids(records: EncodedRecords, converters: IdConverters) -> EncodedRecords:
    for address, converter in converters.items():
        column = records.levels[address.parent].columns[address]
        if column.raw is not None:
            column.raw = converter(column.raw)
    return records
