"""Arrow IPC streams as request and response bodies.

N: the length of an array.
"""

import struct

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relflow.errors import DataError
from relflow.serving.responses import HttpError
from relflow.serving.settings import Settings


def parse_arrow_body(body: bytes, settings: Settings) -> pa.Table:
    try:
        byte_count = value_count = 0
        for message in pa.ipc.MessageReader.open_stream(body):
            message_bytes, message_values = read_declared_size(message)
            byte_count, value_count = byte_count + message_bytes, value_count + message_values
            settings.check_limit("max_body_bytes", max(byte_count, value_count), "The decompressed size")
        reader, batches, row_count, expanded_bytes = pa.ipc.open_stream(body), [], 0, 0.0
        for batch in reader:
            settings.check_limit("max_records", row_count := row_count + len(batch), "The number of records")
            batch.validate(full=True)
            expanded_bytes += max(batch.nbytes, estimate_value_bytes(batch.to_struct_array(), settings, 1).sum())
            settings.check_limit("max_body_bytes", expanded_bytes, "The size with dictionaries and views expanded")
            batches.append(batch)
        return pa.Table.from_batches(batches, reader.schema)
    except (pa.ArrowException, OSError, UnicodeError, struct.error) as error:
        raise HttpError(400, f"The body is not a valid Arrow IPC stream: {str(error).splitlines()[0]}") from None


def read_declared_size(message: pa.Message) -> tuple[int, int]:
    """Return the bytes that reading `message` would allocate, and its number of values.

    PyArrow reports neither before it allocates, so this reads the FlatBuffers tables of Arrow's Message.fbs.
    """
    if message.metadata_version < pa.ipc.MetadataVersion.V5:  # Earlier versions declare compression elsewhere.
        raise HttpError(400, "The stream is in the format from before Arrow 1.0. Write it with metadata version V5.")
    if message.type not in ("record batch", "dictionary"):
        return 0, 0
    metadata = message.metadata

    def read_integer(code: str, offset: int) -> int:
        return int(struct.unpack_from(code, metadata, offset)[0])

    def find_member(table: int, index: int) -> int:
        vtable = table - read_integer("<i", table)
        offset = read_integer("<H", vtable + 4 + 2 * index) if 4 + 2 * index < read_integer("<H", vtable) else 0
        return offset and table + offset + read_integer("<I", table + offset)

    def read_pairs(vector: int) -> list[tuple[int, ...]]:
        count = vector and read_integer("<I", vector)
        return [struct.unpack_from("<qq", metadata, vector + 4 + 16 * index) for index in range(count)]

    batch = find_member(read_integer("<I", 0), 2)
    batch = find_member(batch, 1) if message.type == "dictionary" else batch
    nodes, buffers = read_pairs(find_member(batch, 1)), read_pairs(find_member(batch, 2))
    is_compressed = bool(find_member(batch, 3))
    lengths = [
        max(length, struct.unpack_from("<q", message.body, offset)[0]) if is_compressed else length
        for offset, length in buffers
        if length
    ]
    return sum(map(abs, lengths)), sum(abs(count) for count, _ in nodes)


def estimate_value_bytes(array: pa.Array, settings: Settings, depth: int) -> np.ndarray:
    """Return the approximate size [N] of each value once dictionaries and views are expanded."""
    if isinstance(array, pa.ExtensionArray):
        return estimate_value_bytes(array.storage, settings, depth)
    if isinstance(array, pa.DictionaryArray):
        indices = array.indices.fill_null(0).to_numpy()
        return np.asarray(np.append(estimate_value_bytes(array.dictionary, settings, depth), 0)[indices])
    if array.type in (pa.string_view(), pa.binary_view()) and len(array):
        return np.frombuffer(array.buffers()[1], np.uint32, 4 * len(array))[::4] + 1.0
    if array.type in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        return np.asarray(pc.binary_length(array).fill_null(0).to_numpy() + 1.0)
    if not array.type.num_fields or not len(array):
        return np.full(len(array), 1.0 + array.nbytes // max(len(array), 1))
    settings.check_limit("max_depth", depth, "The nesting depth")
    if isinstance(array, pa.StructArray):
        # Reading the names also checks that they are UTF-8, which `validate` does not.
        members = map(array.field, range(len(array.type.names)))
        return sum((estimate_value_bytes(member, settings, depth + 1) for member in members), np.zeros(len(array)))
    if isinstance(array, pa.UnionArray | pa.RunEndEncodedArray):
        raise DataError(f"A column has the type {array.type}, which cannot be served. Cast it to a plain type.")
    is_fixed_size = isinstance(array, pa.FixedSizeListArray)
    offsets = np.arange(len(array) + 1) * array.type.list_size if is_fixed_size else array.offsets.to_numpy()
    is_view = isinstance(array, pa.ListViewArray | pa.LargeListViewArray)
    starts, stops = (offsets, offsets + array.sizes.to_numpy()) if is_view else (offsets[:-1], offsets[1:])
    prefix_sums = np.append(0, estimate_value_bytes(array.values, settings, depth + 1).cumsum())
    return np.asarray(prefix_sums[stops] - prefix_sums[starts] + 1)


def encode_arrow_stream(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())
