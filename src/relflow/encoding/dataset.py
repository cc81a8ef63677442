"""Encoded datasets, which exist apart from any fit, and the encoder that makes them from a source's parts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from relflow.datatypes.base import BadValue
from relflow.datatypes.capabilities import TemporalType
from relflow.encoding.encode import encode_batch
from relflow.encoding.flatten import FlattenedBatch
from relflow.encoding.read_plan import ReadPlan
from relflow.encoding.record_keys import hash_records, read_cutoff_times, read_weights
from relflow.encoding.records import EncodedRecords
from relflow.encoding.spill import RecordStore, TableBuffer
from relflow.encoding.statistics import StatisticsPass
from relflow.encoding.validation_split import SplitKeys, ValidationSplitter
from relflow.errors import DataError
from relflow.io.arrow_types import to_standard_layout
from relflow.io.sources import Part, read_columns, to_batch
from relflow.schema.address import ROOT
from relflow.schema.masks import Stage, ValueState
from relflow.tables.hashing import mix_bits
from relflow.tables.roles import ColumnRoles
from relflow.tables.timestamps import Timestamps

# In the root's state: the addresses of the fields whose content hash chooses the validation split.
SPLIT_FIELDS_KEY = "split_fields"


@dataclass
class EncodedDataset:
    """The records of one stage. The totals cover all processes, while `store` holds the share of this one."""

    stage: Stage
    store: RecordStore
    record_count: int = 0
    total_weight: float = 0.0

    @property
    def mean_weight(self) -> float:
        return self.total_weight / self.record_count

    def add_records(self, records: EncodedRecords, weights: np.ndarray | None) -> None:
        records.weights = weights
        self.record_count += len(records)
        self.total_weight += len(records) if weights is None else float(weights.sum(dtype=np.float64))
        self.store.add(records)


class Chunk(NamedTuple):
    """The projected columns of consecutive records, the first of which is row `start` of its source."""

    table: pa.Table
    start: int
    weights: np.ndarray | None


# A chunk, and which of its rows to encode.
type MaskedChunk = tuple[Chunk, np.ndarray]


class DatasetEncoder:
    """Encodes one reading of a source. With `keeps_hashes`, it also collects a content hash of each record."""

    def __init__(self, read_plan: ReadPlan, weight: str | None, keeps_hashes: bool = False) -> None:
        self.read_plan, self.weight, self.keeps_hashes = read_plan, weight, keeps_hashes
        # Converts source parts and tracks which keys they had. `read_plan` sees only the converted tables.
        self.input_plan = ReadPlan(read_plan.schema, read_plan.field_stats, read_plan.stage)
        self.roles = ColumnRoles()
        self.record_count = self.zero_weight_count = 0
        self.hashes = [np.empty(0, np.uint64)]

    def iter_chunks(self, parts: Iterable[Part], visit: Callable[[Part, int], None] | None = None) -> Iterator[Chunk]:
        """Project each part. `visit` is also given the part, with all its columns, and its first row number."""
        start = 0
        for part in parts:
            self.roles = self.roles.merge(ColumnRoles.read(part, follow_renames=True))
            table = pa.Table.from_batches([to_batch(part, self.input_plan.projection, start)])
            if isinstance(part, pa.Table) and table.num_columns:
                table = table.replace_schema_metadata(part.schema.metadata)
            chunk = Chunk(table, start, read_weights(part, self.weight, start) if self.weight else None)
            self.record_count += len(table)
            self.zero_weight_count += 0 if chunk.weights is None else int((chunk.weights == 0).sum())
            if self.keeps_hashes:
                hashes = hash_records(self.flatten_source(chunk))
                self.hashes.append(
                    hashes if chunk.weights is None else mix_bits(hashes + chunk.weights.view(np.uint32))
                )
            if visit:
                visit(part, start)
            yield chunk
            start += len(table)

    def flatten_chunk(self, chunk: Chunk) -> FlattenedBatch:
        return FlattenedBatch(
            to_batch(chunk.table, self.read_plan.projection, chunk.start), self.read_plan, chunk.start
        )

    def flatten_source(self, chunk: Chunk) -> FlattenedBatch:
        """Flatten without the learned list order and history limits, so that the result is the same in every fit."""
        return FlattenedBatch(
            to_batch(chunk.table, self.read_plan.projection, chunk.start), self.source_plan, chunk.start
        )

    @cached_property
    def source_plan(self) -> ReadPlan:
        schema, field_stats = self.read_plan.schema, self.read_plan.field_stats
        branch_stats = {address: replace(field_stats[address], state={}) for address in schema.branches}
        return ReadPlan(schema, {**field_stats, **branch_stats}, self.read_plan.stage)

    def check_not_empty(self) -> None:
        if not self.record_count:
            stage = self.read_plan.stage
            raise DataError(
                "There are no records to train on." if stage == Stage.train else f"The {stage} split has no records."
            )
        if self.zero_weight_count == self.record_count:
            raise DataError(f"Every record's weight in {self.weight!r} is zero.", field=self.weight)

    def encode_for_evaluation(self, parts: Iterable[Part], dataset: EncodedDataset) -> None:
        """Encode every record with the existing statistics."""
        self.add_for_evaluation(parts, dataset)
        self.check_not_empty()
        self.input_plan.projection.check_found()

    def add_for_evaluation(self, parts: Iterable[Part], dataset: EncodedDataset) -> None:
        for chunk in self.iter_chunks(parts):
            dataset.add_records(encode_batch(self.flatten_chunk(chunk)), chunk.weights)

    def encode_for_training(
        self, sources: Iterable[Iterable[Part]], scan: StatisticsPass, train: EncodedDataset
    ) -> None:
        """Learn statistics from the records of nonzero weight, and encode them."""
        for parts in sources:
            for chunk in self.iter_chunks(parts):
                self.add_rows(scan, chunk, np.ones(len(chunk.table), bool), train)
        self.check_not_empty()
        self.input_plan.projection.check_found()

    def encode_with_holdout(
        self,
        parts: Iterable[Part],
        scan: StatisticsPass,
        splitter: ValidationSplitter,
        train: EncodedDataset,
        validation: EncodedDataset | None,
        can_spill: bool,
    ) -> None:
        """Split the records of nonzero weight, learn statistics from the training side alone, and encode both sides."""
        reading = BufferedReading(self, splitter.group, can_spill)
        reading.read_parts(parts)
        self.check_not_empty()
        keys = reading.get_split_keys()
        for dataset, is_selected in zip((train, validation), splitter.assign_records(keys), strict=True):
            if dataset is not None:
                self.add_chunks(scan, reading.iter_selected(is_selected), dataset)
        self.input_plan.projection.check_found()

    def add_chunks(self, scan: StatisticsPass, chunks: Iterable[MaskedChunk], dataset: EncodedDataset) -> None:
        for chunk, row_mask in chunks:
            self.add_rows(scan, chunk, row_mask, dataset)

    def add_rows(self, scan: StatisticsPass, chunk: Chunk, row_mask: np.ndarray, dataset: EncodedDataset) -> None:
        """Encode the rows of nonzero weight in `row_mask` into `dataset`."""
        row_mask = row_mask if chunk.weights is None else row_mask & (chunk.weights > 0)
        if not row_mask.any():
            return
        scan.roles, learn = self.roles, dataset.stage == Stage.train
        try:
            records = scan.add(filter_rows(chunk.table, row_mask), chunk.start, learn=learn)
        except DataError as subset_error:
            try:
                scan.add(chunk.table, chunk.start, learn=learn)
            except DataError as source_error:
                raise source_error from None  # The same fault, with its row number in the source.
            raise subset_error
        count_infinities(records, scan)
        dataset.add_records(records, None if chunk.weights is None else chunk.weights[row_mask])


class BufferedReading:
    """A source's chunks, kept until the validation split is known, with the columns that choose that split."""

    def __init__(self, encoder: DatasetEncoder, group: Sequence[str], can_spill: bool) -> None:
        self.encoder, self.group = encoder, group
        self.tables = TableBuffer(can_spill)
        self.starts: list[int] = []
        self.weights: list[np.ndarray | None] = []
        self.group_tables: list[pa.Table] = []
        self.cutoff_tables: list[pa.Table] = []
        self.is_weighted = np.empty(0, bool)

    def add_key_columns(self, part: Part, start: int) -> None:
        if self.group:
            self.group_tables.append(pa.table(read_columns(part, self.group, start)))
        name = self.encoder.roles.cutoff
        cutoffs = read_columns(part, [name], start)[name] if name else pa.nulls(len(part))
        self.cutoff_tables.append(pa.table({"cutoff": cutoffs}))

    def read_parts(self, parts: Iterable[Part]) -> None:
        for chunk in self.encoder.iter_chunks(parts, self.add_key_columns):
            self.tables.append(chunk.table)
            self.starts.append(chunk.start)
            self.weights.append(chunk.weights)

    def iter_selected(self, is_selected: np.ndarray) -> Iterator[MaskedChunk]:
        """`is_selected` has one entry for each record of nonzero weight."""
        row_mask = self.is_weighted.copy()
        row_mask[self.is_weighted] = is_selected
        for chunk in self if is_selected.any() else ():
            yield chunk, row_mask[chunk.start : chunk.start + len(chunk.table)]

    def __iter__(self) -> Iterator[Chunk]:
        return map(Chunk, self.tables, self.starts, self.weights, strict=True)

    def get_split_keys(self) -> SplitKeys:
        """Return the keys of the records of nonzero weight."""
        weights = [values for values in self.weights if values is not None]
        self.is_weighted = np.concatenate(weights) > 0 if weights else np.ones(self.encoder.record_count, bool)
        groups = self.concat_weighted_rows(self.group_tables) if self.group else None
        return SplitKeys(int(self.is_weighted.sum()), self.encoder.roles, groups, self.read_times, self.read_hashes)

    def concat_weighted_rows(self, tables: list[pa.Table]) -> pa.Table:
        return filter_rows(pa.concat_tables(tables, promote_options="permissive"), self.is_weighted)

    def read_times(self) -> Timestamps | None:
        read_plan, roles = self.encoder.read_plan, self.encoder.roles
        leaf = read_plan.leaves.get(read_plan.schema.cutoff) if read_plan.schema.cutoff else None
        if isinstance(leaf, TemporalType) and not (roles.cutoff and (roles.horizon or "").endswith("i")):
            times = np.concatenate([self.read_chunk_times(chunk, leaf) for chunk in self])
            return Timestamps(leaf.address.dotted, times[self.is_weighted])
        if roles.cutoff:
            return Timestamps.from_column(self.concat_weighted_rows(self.cutoff_tables)["cutoff"], roles.cutoff)
        return None

    def read_chunk_times(self, chunk: Chunk, leaf: TemporalType) -> np.ndarray:
        flattened = self.encoder.flatten_source(chunk)
        try:
            return read_cutoff_times(flattened, leaf)
        except BadValue as error:
            raise flattened.make_value_error(leaf, flattened.levels[ROOT].values[leaf.address][0], error) from None

    def read_hashes(self) -> np.ndarray:
        """Hash the fields that the model's first split hashed, so that adding a field moves no record."""
        read_plan = self.encoder.read_plan
        root_state = read_plan.field_stats[ROOT].state
        addresses = [name for name in read_plan.leaves if name in root_state.get(SPLIT_FIELDS_KEY, ())]
        addresses = addresses or list(read_plan.leaves)
        root_state[SPLIT_FIELDS_KEY] = list(map(str, addresses))
        hashes = np.concatenate([hash_records(self.encoder.flatten_source(chunk), set(addresses)) for chunk in self])
        return hashes[self.is_weighted]


def count_infinities(records: EncodedRecords, scan: StatisticsPass) -> None:
    for level in records.levels.values():
        for address, column in level.columns.items():
            if isinstance(column.raw, np.ndarray) and column.raw.ndim == 1 and column.raw.dtype.kind == "f":
                is_valued = True if column.states is None else column.states == ValueState.valued
                scan.counts[address]["infinite"] += int(np.count_nonzero(np.isinf(column.raw) & is_valued))


def filter_rows(table: pa.Table, row_mask: np.ndarray) -> pa.Table:
    if row_mask.all():
        return table
    rows = np.flatnonzero(row_mask)
    if len(rows) and rows[-1] - rows[0] + 1 == len(rows):
        return table.slice(rows[0], len(rows))
    # Arrow has no `take` for view and run-end layouts.
    columns = [to_standard_layout(column.combine_chunks()).take(rows) for column in table.columns]
    return pa.table(columns, table.column_names, metadata=table.schema.metadata)
