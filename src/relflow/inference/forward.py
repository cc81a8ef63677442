"""Running the network over encoded records in bounded batches, on all cores."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from relflow.batching.batch import Batch
from relflow.batching.collate import Collator
from relflow.batching.device_transfer import move_to_device
from relflow.datatypes.base import Raw, to_arrow
from relflow.encoding.records import EncodedRecords, compute_batch_bounds, concat_values
from relflow.nn.decoder import Decoder, select_rows
from relflow.nn.network import EncoderOutputs, Network
from relflow.parallel import count_cores, map_in_threads
from relflow.schema.address import Address
from relflow.schema.masks import Stage

# The default number of records in a batch, and the limit on its items times the model width, on a CPU.
BATCH_SIZE = 1024
MAX_BATCH_CELLS = 1 << 21
# An accelerator multiplies both by this.
ACCELERATOR_BATCH_FACTOR = 8
# The limit on the outputs of one target that are computed at once.
MAX_OUTPUT_CELLS = 1 << 24
# Smaller batches spend their time in the interpreter, where threads only contend for the GIL.
MIN_THREADED_BATCH_CELLS = 1 << 15

# For each branch, the index of a batch's first item among the items of all records.
type ItemOffsets = dict[Address, int]
type BatchCallback = Callable[[EncoderOutputs, Batch, ItemOffsets], None]


def get_batch_factor(network: Network) -> int:
    return 1 if network.device.type == "cpu" else ACCELERATOR_BATCH_FACTOR


def get_max_batch_items(network: Network) -> int:
    return get_batch_factor(network) * MAX_BATCH_CELLS // network.layout.schema.d_model


def plan_batch_bounds(network: Network, records: EncodedRecords, batch_size: int | None) -> list[int]:
    """Return the record index at which each batch starts, and the total. No records give one empty batch."""
    if len(records) < 2:
        return [0, len(records)]
    batch_size = batch_size or get_batch_factor(network) * BATCH_SIZE
    return compute_batch_bounds(records.count_items(), batch_size, get_max_batch_items(network))


def split_records(records: EncodedRecords, bounds: list[int]) -> Iterator[tuple[ItemOffsets, EncodedRecords]]:
    offsets = dict.fromkeys(records.levels, 0)
    if len(bounds) == 2:
        yield offsets, records
        return
    for start, stop in pairwise(bounds):
        part = records.take(slice(start, stop))
        yield offsets, part
        offsets = {address: offset + len(part.levels[address]) for address, offset in offsets.items()}


def iter_batches(
    network: Network, records: EncodedRecords, batch_size: int | None
) -> Iterator[tuple[ItemOffsets, EncodedRecords]]:
    return split_records(records, plan_batch_bounds(network, records, batch_size))


def map_batches[Result](
    function: Callable[[ItemOffsets, EncodedRecords], Result],
    network: Network,
    records: EncodedRecords,
    batch_size: int | None,
) -> Iterable[Result]:
    """Apply a thread-safe `function` to each batch in inference mode, and return the results in order."""
    bounds = plan_batch_bounds(network, records, batch_size)
    batch_count, torch_thread_count = len(bounds) - 1, torch.get_num_threads()

    def apply(batch: tuple[ItemOffsets, EncodedRecords]) -> Result:
        with torch.inference_mode():
            return function(*batch)

    def apply_in_worker(batch: tuple[ItemOffsets, EncodedRecords]) -> Result:
        if torch.get_num_threads() > 1:
            torch.set_num_threads(1)
        return apply(batch)

    def iter_threaded() -> Iterator[Result]:
        try:
            yield from map_in_threads(apply_in_worker, split_records(records, bounds), thread_count=thread_count)
        finally:
            torch.set_num_threads(torch_thread_count)  # The workers also changed the default of new threads.

    if batch_count > 1 and (thread_count := min(batch_count, torch_thread_count, count_cores())) > 1:
        cell_count = sum(map(len, records.levels.values())) * network.layout.schema.d_model
        if cell_count >= batch_count * MIN_THREADED_BATCH_CELLS:
            return iter_threaded()
    return map(apply, split_records(records, bounds))


def to_network_device(network: Network, batch: Batch) -> Batch:
    device = network.device
    return batch if device.type == "cpu" else move_to_device(batch, device, pin=device.type == "cuda")


def iter_outputs(decoder: Decoder, hidden: Tensor, head_inputs: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
    """Yield a target's outputs on the host, in slices of rows if there are very many labels."""
    step, row_count = max(MAX_OUTPUT_CELLS // decoder.leaf.n_outputs(decoder.field_state), 1), hidden.shape[0]
    if row_count <= step:
        yield slice(None), decoder.compute_output(hidden, head_inputs).cpu()
        return
    for start in range(0, row_count, step):
        span = slice(start, start + step)
        yield span, decoder.compute_output(hidden[span], select_rows(head_inputs, span)).cpu()


@dataclass
class PredictionBuffer:
    """One target's predictions at its selected positions, in parts."""

    items: list[np.ndarray] = field(default_factory=list)
    states: list[np.ndarray] = field(default_factory=list)
    members: list[dict[str, object]] = field(default_factory=list)

    def extend(self, other: PredictionBuffer) -> None:
        self.items += other.items
        self.states += other.states
        self.members += other.members

    def columns(self, item_count: int, null_mask: np.ndarray | None) -> tuple[dict[str, pa.Array], np.ndarray]:
        """Return each member for all items, and each item's index among the predictions.

        Items that were not selected, or are in `null_mask`, get nulls and the index -1.
        """
        items = concat_parts(self.items)
        columns = {name: concat_parts([to_arrow(part[name]) for part in self.members]) for name in self.members[0]}
        if len(items) == item_count and null_mask is None:
            return columns, items
        prediction_index = np.full(item_count, -1)
        prediction_index[items] = np.arange(len(items))
        if null_mask is not None:
            prediction_index[null_mask] = -1
        index = pa.array(prediction_index, mask=prediction_index < 0)
        return {name: column.take(index) for name, column in columns.items()}, prediction_index


def concat_parts(parts: list[Raw]) -> Raw:
    return parts[0] if len(parts) == 1 else concat_values(parts)


class BatchResult(NamedTuple):
    predictions: dict[Address, PredictionBuffer]
    callback_arguments: tuple[EncoderOutputs, Batch, ItemOffsets] | None


def run_network(
    network: Network, records: EncodedRecords, batch_size: int | None, on_batch: BatchCallback | None = None
) -> dict[Address, PredictionBuffer]:
    """Return every prediction target's results. `on_batch` is called on this thread for each batch, in order."""
    layout = network.layout

    def predict_batch(offsets: ItemOffsets, part: EncodedRecords) -> BatchResult:
        batch = to_network_device(network, Collator(layout, part, Stage.predict).collate(with_targets=False))
        outputs, predictions = network.encode(batch), {}
        for address, hidden in network.decode(outputs, batch).items():
            decoder, target = network.decoders[address], batch.targets[address]
            content_outputs = iter_outputs(decoder, hidden, target.head_inputs)
            predictions[address] = PredictionBuffer(
                [target.index + offsets[layout.parents[address]]],
                [decoder.state_head.forward(hidden).softmax(1).cpu().numpy()],
                [decoder.leaf.decode(output, decoder.field_state) for _, output in content_outputs],
            )
        return BatchResult(predictions, None if on_batch is None else (outputs, batch, offsets))

    buffers = {address: PredictionBuffer() for address in layout.schema.decodes}
    for predictions, callback_arguments in map_batches(predict_batch, network, records, batch_size):
        for address, buffer in predictions.items():
            buffers[address].extend(buffer)
        if on_batch is not None and callback_arguments is not None:
            with torch.inference_mode():
                on_batch(*callback_arguments)
    return buffers
