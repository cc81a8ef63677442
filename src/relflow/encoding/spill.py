"""Containers that hold records in memory while they are small, and in a temporary file once they are not."""

import mmap
import pickle
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple, cast

import numpy as np
import pyarrow as pa

from relflow.encoding.records import EncodedRecords
from relflow.ragged import counts_to_offsets

MEMORY_BYTES = 512 << 20
# A spilled store is shuffled by loading many small blocks from all over the file into one buffer.
BUFFER_BYTES = 96 << 20
BLOCK_BYTES = BUFFER_BYTES // 256
BLOCK_ROWS = 256


class SpillFile:
    """Byte strings in a file with no name, which no other program can open and which a killed process cannot leave."""

    def __init__(self) -> None:
        self.file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.offsets = [0]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def append(self, content: bytes | pa.Buffer) -> None:
        self.offsets.append(self.offsets[-1] + self.file.write(content))
        self.file.flush()

    def read(self, index: int) -> bytes:
        # Forked processes share one file position, so `seek` would race.
        with mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ) as view:
            return view[self.offsets[index] : self.offsets[index + 1]]


class TableBuffer:
    """Arrow tables that can be iterated repeatedly, in the order in which they were appended."""

    def __init__(self, can_spill: bool = True) -> None:
        self.can_spill = can_spill
        self.tables: list[pa.Table] = []
        self.file: SpillFile | None = None
        self.byte_count = 0

    def append(self, table: pa.Table) -> None:
        self.byte_count += table.nbytes if self.can_spill else 0
        if self.byte_count <= MEMORY_BYTES // 4:
            self.tables.append(table)
            return
        self.file = self.file or SpillFile()
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        self.file.append(sink.getvalue())

    def __iter__(self) -> Iterator[pa.Table]:
        yield from self.tables
        if self.file is not None:
            yield from (pa.ipc.open_stream(self.file.read(index)).read_all() for index in range(len(self.file)))


class BatchIndices(NamedTuple):
    """The `rows` of one batch, counted in the concatenation of `blocks`."""

    blocks: tuple[int, ...]
    rows: np.ndarray


class RecordStore:
    """Encoded records in blocks. A store that fits in memory has one block."""

    def __init__(self) -> None:
        self.pending: list[EncodedRecords] = []
        self.byte_count = self.record_count = 0
        self.file: SpillFile | None = None
        self.block_item_counts: list[np.ndarray] = []
        self.buffers: dict[tuple[int, ...], EncodedRecords] = {}
        self.lock = threading.Lock()

    def add(self, records: EncodedRecords) -> None:
        self.pending.append(records)
        self.byte_count += records.nbytes
        self.record_count += len(records)
        if self.byte_count > MEMORY_BYTES and sum(map(len, self.pending)) >= self.count_block_rows():
            self.spill_pending()

    def count_rows(self, byte_count: int) -> int:
        """Return how many records of average size fit in `byte_count` bytes, and at least 1."""
        return max(byte_count * self.record_count // max(self.byte_count, 1), 1)

    def count_block_rows(self) -> int:
        return min(self.count_rows(BLOCK_BYTES), BLOCK_ROWS)

    def spill_pending(self) -> None:
        self.file = self.file or SpillFile()
        block_rows = self.count_block_rows()
        while self.pending:
            part_count = int(np.cumsum([len(part) for part in self.pending[:block_rows]]).searchsorted(block_rows)) + 1
            records, self.pending = EncodedRecords.concat(self.pending[:part_count]), self.pending[part_count:]
            for start in range(0, len(records), block_rows):
                block = records.take(np.arange(start, min(start + block_rows, len(records))))
                self.block_item_counts.append(block.count_items().astype(np.int32))
                self.file.append(pickle.dumps(block, protocol=5))

    def close(self) -> None:
        """Index the records. None can be added afterwards."""
        if self.file is None:
            self.buffers[0,] = records = EncodedRecords.concat(self.pending)
            self.pending, self.block_item_counts = [], [records.count_items()]
        else:
            self.spill_pending()
        self.block_offsets = counts_to_offsets(np.array([len(counts) for counts in self.block_item_counts]))
        self.item_counts = np.concatenate(self.block_item_counts)

    def take(self, indices: BatchIndices) -> EncodedRecords:
        return self.load_buffer(indices.blocks).take(indices.rows)

    def load_buffer(self, blocks: tuple[int, ...]) -> EncodedRecords:
        with self.lock:
            if blocks not in self.buffers:
                # Keep the previous buffer, from which other threads may still take batches.
                self.buffers = dict(list(self.buffers.items())[-1:])
                self.buffers[blocks] = self.load_blocks(blocks)
            return self.buffers[blocks]

    def load_blocks(self, blocks: Sequence[int]) -> EncodedRecords:
        if self.file is None:
            return self.buffers[0,]
        return EncodedRecords.concat([pickle.loads(self.file.read(block)) for block in blocks])


class RecordQueue(RecordStore):
    """Holds chunks of encoded records, first in first out, until they can be moved to a store."""

    def __init__(self) -> None:
        super().__init__()
        self.chunks: deque[EncodedRecords | int] = deque()  # An integer is an index into `file`.

    def add(self, records: EncodedRecords) -> None:
        self.byte_count += records.nbytes
        self.record_count += len(records)
        if self.byte_count <= MEMORY_BYTES:
            self.chunks.append(records)
            return
        self.file = self.file or SpillFile()
        self.chunks.append(len(self.file))
        self.file.append(pickle.dumps(records, protocol=5))

    def pop_records(self, max_count: int) -> EncodedRecords:
        """Remove and return the first chunk, or its first `max_count` records."""
        chunk = self.chunks.popleft()
        if isinstance(chunk, int):
            assert self.file is not None
            chunk = pickle.loads(self.file.read(chunk))
        records = cast("EncodedRecords", chunk)
        if len(records) > max_count:
            self.chunks.appendleft(records.take(np.arange(max_count, len(records))))
            records = records.take(np.arange(max_count))
        self.record_count -= len(records)
        return records
