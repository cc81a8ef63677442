"""Occlusion attributions: a record is predicted again without each of its fields and items."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from relflow.batching.collate import Collator
from relflow.batching.visibility import broadcast_mask
from relflow.datatypes.capabilities import BinaryType, ClassifierType, ScalarType
from relflow.encoding.flatten import FlattenedBatch
from relflow.encoding.masking import MaskSelection, resolve_masks
from relflow.encoding.records import get_ancestor_indices
from relflow.errors import DataError, LimitError, SchemaError
from relflow.evaluation.inputs import get_source_positions, get_visible_inputs
from relflow.inference.forward import get_max_batch_items, to_network_device
from relflow.inference.predict import Chunk, iter_chunks
from relflow.nn.decoder import select_rows
from relflow.schema.address import ROOT, Address
from relflow.schema.masks import Stage
from relflow.serialization.model_state import ModelState

MAX_RECORD_ITEMS = 100_000
# One round of the search in a long list passes about this many items through the network, in at least 16 groups.
SEARCH_ROUND_ITEMS, MIN_SEARCH_GROUPS = 65_536, 16
EXPLANATION_SCHEMA = pa.schema(
    {
        "kind": pa.string(),
        "field": pa.string(),
        "position": pa.list_(pa.int32()),
        "value": pa.string(),
        "effect": pa.float64(),
    }
)

type ItemPosition = int | Sequence[int] | None


class Occlusion(NamedTuple):
    """A node and the items in which it is skipped, with their description in the result."""

    address: Address
    items: int | slice | np.ndarray = slice(None)
    kind: str = "field"
    position: list[int] | None = None
    value: str | None = None


class OcclusionExplainer:
    """Measures how the prediction of `target` at `item`, in a chunk of one record, changes under occlusions."""

    def __init__(self, model_state: ModelState, chunk: Chunk, target: Address, item: int) -> None:
        self.network, self.records, self.target, self.item = model_state.network, chunk.records, target, item
        self.item_count, self.decoder = int(chunk.records.count_items()[0]), model_state.network.decoders[target]
        self.full_output = self.compute_outputs([Occlusion(ROOT, slice(0))])

    @torch.inference_mode()
    def compute_outputs(self, occlusions: Sequence[Occlusion]) -> Tensor:
        """Return the target's outputs for one copy of the record under each occlusion."""
        levels, copy_count = self.records.levels, len(occlusions)
        is_skipped: dict[Address, np.ndarray] = {}
        for copy_index, (address, items, *_) in enumerate(occlusions):
            if address not in is_skipped:
                is_skipped[address] = np.zeros((copy_count, len(levels.get(address, levels[address.parent]))), bool)
            is_skipped[address][copy_index, items] = True
        masks = {address: MaskSelection(skipped=flags.ravel()) for address, flags in is_skipped.items()}
        copies = self.records.take(np.zeros(copy_count, np.int64))
        collator = Collator(self.network.layout, copies, Stage.predict, extra=masks)
        batch = to_network_device(self.network, collator.collate(with_targets=False))
        target, hidden = batch.targets[self.target], self.network(batch)[self.target]
        items = np.arange(copy_count) * len(levels[self.target.parent]) + self.item
        rows, leaf = torch.from_numpy(target.index.searchsorted(items)), self.decoder.leaf
        if isinstance(leaf, BinaryType) and leaf.is_listwise:
            # An item's probability depends on the outputs of its whole list.
            output = self.decoder.compute_output(hidden, target.head_inputs).cpu()
            scores = leaf.compute_scores(output, torch.zeros(len(output)), self.decoder.field_state)
            return scores["probability"][rows, None].double().logit()
        return self.decoder.compute_output(select_rows(hidden, rows), select_rows(target.head_inputs, rows)).cpu()

    def compute_explained_values(self, output: Tensor) -> np.ndarray:
        """Return the quantity whose change is the effect, up to a constant."""
        leaf, state = self.decoder.leaf, self.decoder.field_state
        if isinstance(leaf, BinaryType):
            # Measured from the nearer of 0 and 1, so that effects on a probability near 1 do not round to zero.
            sign = -1 if self.full_output[0, 0] > 0 else 1
            return (sign * (sign * output[:, 0].double()).sigmoid()).numpy()
        if isinstance(leaf, ClassifierType):
            label_count = leaf.n_labels(state)
            return output[:, :label_count].double().softmax(1)[:, self.full_output[0, :label_count].argmax()].numpy()
        if isinstance(leaf, ScalarType):
            return leaf.predict_scalar(output, state).numpy()
        return -np.asarray((output - self.full_output).norm(dim=1))

    def compute_effects(self, occlusions: Sequence[Occlusion]) -> np.ndarray:
        step = max(get_max_batch_items(self.network) // self.item_count, 1)
        outputs = (self.compute_outputs(occlusions[start : start + step]) for start in range(0, len(occlusions), step))
        occluded = np.concatenate([np.empty(0), *map(self.compute_explained_values, outputs)])
        return np.subtract(self.compute_explained_values(self.full_output), occluded)

    def search_items(self, address: Address, items: np.ndarray) -> np.ndarray:
        """Return the `items` to occlude singly. Each round keeps the strongest quarter of the groups of a long list."""
        group_count = max(SEARCH_ROUND_ITEMS // self.item_count, MIN_SEARCH_GROUPS)
        while len(items) > group_count:
            groups = np.array_split(items, group_count)
            effects = self.compute_effects([Occlusion(address, group) for group in groups])
            items = np.concatenate(
                [groups[index] for index in sorted(np.abs(effects).argsort()[-(group_count // 4) :])]
            )
        return items


def resolve_target(model_state: ModelState, target: str | None) -> Address:
    targets = model_state.schema.decodes
    matches = targets if target is None else [model_state.schema.find(target).address]
    if len(matches) != 1 or matches[0] not in targets:
        choices = ", ".join(repr(address.dotted) for address in targets) or "none, so give a field mask=True"
        raise SchemaError(f"Choose what to explain with target=. This model predicts {choices}.")
    return matches[0]


def resolve_item(model_state: ModelState, chunk: Chunk, target: Address, item: ItemPosition) -> int:
    """Return the index, in the level of `target`, of the predicted item at the source position `item`."""
    flags = resolve_masks(model_state.schema, Stage.predict, chunk.records.levels)[target].reconstructed
    predicted_items = np.flatnonzero(broadcast_mask(flags, len(chunk.records.levels[target.parent])))
    positions = get_source_positions(chunk.flattened, target.parent, predicted_items).to_pylist()
    if not positions:
        raise DataError(f"This record requests no prediction of {target}.", field=target.dotted)
    position = positions[0] if item is None and len(positions) == 1 else np.atleast_1d(np.array(item)).tolist()
    if position not in positions:
        hint = "omit item=" if target.parent == ROOT else f"choose a position, such as item={positions[-1]}"
        raise DataError(f"This record has no prediction of {target} at item={item!r}: {hint}.", field=target.dotted)
    return int(predicted_items[positions.index(position)])


def read_source_value(flattened: FlattenedBatch, address: Address, item: int) -> object:
    return flattened.levels[address.parent].values[address][0][item].as_py()


def iter_occlusions(model_state: ModelState, chunk: Chunk, explainer: OcclusionExplainer) -> Iterator[Occlusion]:
    flattened, inputs, target = chunk.flattened, get_visible_inputs(model_state), explainer.target
    ancestors = get_ancestor_indices(flattened, target.parent)
    target_path = {level: int(items[explainer.item]) for level, items in ancestors.items()}
    for address in inputs:
        # Skipping the cutoff would change every age, which is no effect of its value.
        if address.parent in target_path and address not in (target, model_state.schema.cutoff):
            item = target_path[address.parent]
            position = get_source_positions(flattened, address.parent, np.array([item]))[0].as_py()
            value = read_source_value(flattened, address, item)
            yield Occlusion(address, item, "field", position, None if value is None else str(value))
        if address.parent != ROOT:
            yield Occlusion(address)
    for level in model_state.schema.branches:
        if level == ROOT or not any(address.is_within(level) for address in inputs):
            continue
        if level not in target_path:
            yield Occlusion(level, kind="branch")
        other_items = np.setdiff1d(np.arange(len(chunk.records.levels[level])), target_path.get(level, -1))
        items, leaves = explainer.search_items(level, other_items), [each for each in inputs if each.parent == level]
        for item, position in zip(items, get_source_positions(flattened, level, items).to_pylist(), strict=True):
            members = {address.names[-1]: read_source_value(flattened, address, item) for address in leaves}
            yield Occlusion(level, item, "item", position, json.dumps(members, default=str, ensure_ascii=False))


def explain_prediction(
    model_state: ModelState, record: object, target: str | None, item: ItemPosition, preprocess: object
) -> pa.Table:
    address, chunks = resolve_target(model_state, target), iter_chunks(model_state, record, Stage.predict, preprocess)
    chunk = next(chunks)
    if len(chunk.records) != 1 or next(chunks, None):
        raise DataError("explain takes exactly one record, such as a dict or table.slice(row, 1).")
    if (item_count := chunk.records.count_items()[0] - 1) > MAX_RECORD_ITEMS:
        raise LimitError(
            f"This record has {item_count:,} items, and explain takes {MAX_RECORD_ITEMS:,}. Give its lists a length."
        )
    explainer = OcclusionExplainer(model_state, chunk, address, resolve_item(model_state, chunk, address, item))
    occlusions = list(iter_occlusions(model_state, chunk, explainer))
    effects = explainer.compute_effects(occlusions)
    rows = [
        occlusion._asdict() | {"field": occlusion.address.dotted, "effect": effect}
        for occlusion, effect in zip(occlusions, effects, strict=True)
    ]
    return pa.Table.from_pylist(rows, EXPLANATION_SCHEMA).take((-np.abs(effects)).argsort(kind="stable"))
