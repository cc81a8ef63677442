"""Scoring the targets of encoded records. Training logs, reports and anomaly scores share this loop.

S: selected positions of a target.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from relflow.batching.batch import TargetBatch
from relflow.batching.collate import Collator
from relflow.datatypes.base import Datatype
from relflow.datatypes.stats import DatatypeState
from relflow.encoding.masking import ExtraMasks, MaskSelection
from relflow.encoding.records import EncodedRecords, get_record_indices
from relflow.inference.forward import ItemOffsets, iter_outputs, map_batches, to_network_device
from relflow.nn.decoder import Decoder, select_rows
from relflow.nn.network import Network
from relflow.ragged import counts_to_offsets
from relflow.schema.address import Address
from relflow.schema.masks import Stage, ValueState
from relflow.schema.tree import Schema

# A sampled mask is replaced by this many passes, each of which masks every eighth item of a record.
MASK_PASS_COUNT = 8

# Named scores [S], which are NaN where a position has no content to score.
type Scores = dict[str, np.ndarray]
# Computes named scores from a target's leaf, outputs, encoded true values and state.
type ContentScorer = Callable[[Datatype, Tensor, Tensor, DatatypeState], Mapping[str, Tensor]]


class PartialScores(dict[str, np.ndarray]):
    """Scores in which a missing name, which no position had the content to compute, reads as NaN."""

    def __init__(self, size: int, scores: Scores) -> None:
        super().__init__(scores)
        self.size = size

    def __missing__(self, name: str) -> np.ndarray:
        return np.full(self.size, np.nan, np.float32)


def concat_scores(parts: Sequence[Scores]) -> Scores:
    names = dict.fromkeys(name for part in parts for name in part)
    padded = [PartialScores(len(part["is_valued"]), part) for part in parts]
    return {name: np.concatenate([part[name] for part in padded]) for name in names}


def select_scores(scores: Scores, rows: np.ndarray) -> Scores:
    selected = {name: values[rows] for name, values in scores.items()}
    return PartialScores(np.arange(scores.size)[rows].size, selected) if isinstance(scores, PartialScores) else selected


def compute_content_scores(leaf: Datatype, output: Tensor, expected: Tensor, state: DatatypeState) -> dict[str, Tensor]:
    """Return the loss and the datatype's own scores."""
    return {"loss.content": leaf.loss(output, expected, state), **leaf.compute_scores(output, expected, state)}


@torch.no_grad()
def score_target(decoder: Decoder, hidden: Tensor, target: TargetBatch, scorer: ContentScorer) -> Scores:
    """Return the scores of one batch's value states, and those that `scorer` computes for their content."""
    assert target.states is not None
    logits, size = decoder.state_head(hidden).float(), len(hidden)
    state_scores = {
        "weight": torch.ones(size) if target.weights is None else target.weights,
        "is_valued": target.states == ValueState.valued,
        "loss.state": decoder.compute_state_losses(logits, target.states),
        "accuracy.state": (logits.argmax(1) == target.states).float(),
        "surprise.state": F.cross_entropy(logits, target.states, reduction="none"),
    }
    scores = {name: values.cpu().numpy() for name, values in state_scores.items()}
    if (expected := target.encoded_values) is None:
        return scores
    if target.sampled_classes is not None:
        expected = target.sampled_classes[0][expected]
    scored_rows = np.arange(size) if target.scored_index is None else target.scored_index.cpu().numpy()
    head_inputs = select_rows(target.head_inputs, target.scored_index)
    for span, output in iter_outputs(decoder, select_rows(hidden, target.scored_index), head_inputs):
        for name, values in scorer(decoder.leaf, output, expected[span].cpu(), decoder.field_state).items():
            dtype = np.float32 if values.dtype in (torch.float32, torch.bool) else np.float64
            scores.setdefault(name, np.full(size, np.nan, dtype))[scored_rows[span]] = values.numpy()
    return scores


def score_records(
    network: Network, records: EncodedRecords, scorer: ContentScorer, masks: ExtraMasks
) -> dict[Address, Scores]:
    """Score each target under the masks of prediction plus `masks`. `item` is each position's index in its level."""

    def score_batch(item_offsets: ItemOffsets, part: EncodedRecords) -> dict[Address, Scores]:
        part_masks = {}
        for address, selection in masks.items():
            level = address if address in item_offsets else address.parent
            span = slice(item_offsets[level], item_offsets[level] + len(part.levels[level]))
            part_masks[address] = MaskSelection(*(each if isinstance(each, bool) else each[span] for each in selection))
        batch = to_network_device(network, Collator(network.layout, part, Stage.predict, extra=part_masks).collate())
        return {
            address: score_target(network.decoders[address], hidden, batch.targets[address], scorer)
            | {"item": batch.targets[address].index + item_offsets[address.parent]}
            for address, hidden in network(batch).items()
        }

    return merge_targets(network.layout.schema, list(map_batches(score_batch, network, records, None)))


def merge_targets(schema: Schema, parts: Sequence[Mapping[Address, Scores]]) -> dict[Address, Scores]:
    """Concatenate the scores of each target that any of `parts` has."""
    grouped = {address: [part[address] for part in parts if address in part] for address in schema.objectives}
    return {address: concat_scores(group) for address, group in grouped.items() if group}


def iter_mask_passes(schema: Schema, records: EncodedRecords) -> Iterator[ExtraMasks]:
    """Yield selections that together cover all that the sampled masks can select, the deepest nodes' first."""
    for address, node in reversed(schema.nodes.items()):
        level = address if address in schema.branches else address.parent
        sampled_masks = [mask for mask in node.mask if mask.reconstruct and mask.rate is not None]
        if not sampled_masks or not any(target.is_within(address) for target in schema.objectives):
            continue
        record_index = get_record_indices(records, level)
        first_items = counts_to_offsets(np.bincount(record_index))[record_index]
        pass_index = (np.arange(len(record_index)) - first_items) % MASK_PASS_COUNT
        for mask in sampled_masks:
            is_eligible = records.levels[level].selectors[mask.query] if mask.query else pass_index >= 0
            for index in np.unique(pass_index[is_eligible]):
                flags = is_eligible & (pass_index == index)
                yield {address: MaskSelection(not mask.skip and flags, mask.skip and flags, flags)}


def score_each_value(
    network: Network, records: EncodedRecords, scorer: ContentScorer, include_sampled: bool
) -> dict[Address, Scores]:
    """Score once each value that prediction requests and, with `include_sampled`, each that training can mask."""
    schema = network.layout.schema
    passes: list[ExtraMasks] = [{}] if schema.decodes else []
    passes += iter_mask_passes(schema, records) if include_sampled else ()
    merged = merge_targets(schema, [score_records(network, records, scorer, masks) for masks in passes])
    return {
        address: select_scores(scores, np.unique(scores["item"], return_index=True)[1])
        for address, scores in merged.items()
    }
