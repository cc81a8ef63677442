"""Learned vectors as Arrow: the `representations` column, and the tables that `embed` returns."""

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from relflow.batching.batch import Batch
from relflow.datatypes.base import make_struct_array
from relflow.encoding.flatten import FlattenedBatch
from relflow.encoding.records import get_ancestor_indices
from relflow.inference.flat_output import get_row_indices
from relflow.inference.forward import ItemOffsets
from relflow.nn.network import EncoderOutputs, Network
from relflow.ragged import counts_to_offsets
from relflow.schema.address import ROOT, Address

# Vectors [V, D], and the index [V] of the item that each belongs to.
type IndexedVectors = tuple[np.ndarray, np.ndarray]


def normalize_vectors(vectors: Tensor, present: np.ndarray | None = None) -> np.ndarray:
    """Scale to unit length, or to zero where `present` is false."""
    array = F.normalize(vectors.float(), dim=-1).cpu().numpy()
    return array if present is None else np.multiply(array, present[:, None])


def to_fixed_size_lists(vectors: np.ndarray) -> pa.Array:
    list_type = pa.list_(pa.field("element", pa.float32()), vectors.shape[1])
    return pa.FixedSizeListArray.from_arrays(pa.array(vectors.ravel()), type=list_type)


def split_into_lists(values: pa.Array, list_count: int) -> pa.Array:
    """Group `values` into `list_count` lists of equal length."""
    offsets = np.arange(list_count + 1, dtype=np.int32) * (len(values) // max(list_count, 1))
    return pa.ListArray.from_arrays(offsets, values, pa.list_(pa.field("element", values.type, nullable=False)))


class ItemVectors:
    """Collects the contextual vector of every item of one branch."""

    def __init__(self, level: Address) -> None:
        self.level = level
        self.parts: list[np.ndarray] = []

    def __call__(self, outputs: EncoderOutputs, batch: Batch, item_offsets: ItemOffsets) -> None:
        self.parts.append(normalize_vectors(outputs[self.level].items))

    def to_column(self) -> pa.Array:
        return to_fixed_size_lists(np.concatenate(self.parts))


class Representations:
    """Collects the vectors of the nodes with `embed=True`."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.parts: dict[Address, list[IndexedVectors]] = {address: [] for address in network.layout.schema.embed}

    def __call__(self, outputs: EncoderOutputs, batch: Batch, item_offsets: ItemOffsets) -> None:
        for address, parts in self.parts.items():
            embed_node = self.embed_branch if address in outputs else self.embed_leaf
            vectors, item_index = embed_node(address, outputs, batch)
            parts.append((vectors, item_index + item_offsets[self.get_item_level(address)]))

    def get_item_level(self, address: Address) -> Address:
        """Return the branch whose items own a node's vectors. A branch with no reduction owns its own."""
        branch = self.network.layout.schema.branches.get(address)
        return address if branch is not None and branch.reduction is None else address.parent

    def embed_leaf(self, address: Address, outputs: EncoderOutputs, batch: Batch) -> IndexedVectors:
        network, level = self.network, address.parent
        items, level_batch = outputs[level].items, batch.levels[level]
        if address in network.decoders:
            vectors = network.decoders[address](items, network.gather_memory(level, outputs, batch), level_batch.parent)
        else:
            vectors = items + network.encoders[level].embed_field(address, level_batch)
        present = level_batch.present if level == ROOT else level_batch.nonempty_mask[level_batch.parent.cpu().numpy()]
        return normalize_vectors(vectors, present), np.arange(len(items))

    def embed_branch(self, address: Address, outputs: EncoderOutputs, batch: Batch) -> IndexedVectors:
        level_batch, summaries = batch.levels[address], outputs[address].sent
        if level_batch.routed is None:
            count, nonempty = self.network.layout.levels[address].outputs, level_batch.nonempty_mask
            return normalize_vectors(summaries, nonempty.repeat(count)), np.arange(len(nonempty)).repeat(count)
        vectors = torch.zeros(len(level_batch.routed.items), summaries.shape[1])
        vectors[level_batch.routed.present] = summaries.float().cpu()
        return normalize_vectors(vectors), level_batch.routed.items

    def to_column(self, flattened: FlattenedBatch) -> pa.Array:
        nodes = [self.build_entries(address, flattened) for address in self.parts]
        record_index = np.concatenate([index for index, _ in nodes])
        entries = pa.concat_arrays([entries for _, entries in nodes]).take(record_index.argsort(kind="stable"))
        offsets = counts_to_offsets(np.bincount(record_index, minlength=flattened.batch.num_rows)).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, entries, pa.list_(pa.field("element", entries.type)))

    def build_entries(self, address: Address, flattened: FlattenedBatch) -> tuple[np.ndarray, pa.Array]:
        """Return the record index of each of a node's vectors, and the vectors as structs, in source order."""
        vectors, item_index = (np.concatenate(part) for part in zip(*self.parts[address], strict=True))
        item_level = self.get_item_level(address)
        item_ranks = get_row_indices(flattened, item_level)[item_level].argsort()
        order = item_ranks[item_index].argsort(kind="stable")
        vectors, item_index = vectors[order], item_index[order]
        ancestors = {level: index[item_index] for level, index in get_ancestor_indices(flattened, item_level).items()}
        is_first = np.diff(ancestors[address.parent], prepend=-1) != 0
        output_index = np.arange(len(order)) - np.flatnonzero(is_first)[is_first.cumsum() - 1]
        if item_level == address != ROOT:  # A null item leaves a gap of one item's slots.
            flat_level = flattened.levels[address]
            first_ranks = np.full(len(flat_level.offsets) - 1, len(item_ranks))
            np.minimum.at(first_ranks, flat_level.parent, item_ranks)
            earlier_nulls = flat_level.get_slot_indices() - (item_ranks - first_ranks[flat_level.parent])
            output_index += earlier_nulls[item_index] * self.count_item_slots(address)
        parents = [flattened.levels[level].get_slot_indices()[ancestors[level]] for level in address.ancestors[1:]]
        path = pa.array(address.names, pa.string()).take(np.tile(np.arange(len(address.names)), len(order)))
        members = {
            "path": split_into_lists(path, len(order)),
            "parents": split_into_lists(pa.array(np.array(parents, np.int32).T.ravel()), len(order)),
            "output_index": output_index.astype(np.int32),
            "embedding": to_fixed_size_lists(vectors),
        }
        return ancestors[ROOT], make_struct_array(members, required=tuple(members))

    def count_item_slots(self, address: Address) -> int:
        levels = self.network.layout.levels
        return sum(levels[slot].outputs if slot in levels else 1 for slot in levels[address].slots)
