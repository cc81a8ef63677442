"""Anomaly scores: how unlikely each value is when it is masked and predicted from the rest of its record."""

import numpy as np
import pyarrow as pa
from torch import Tensor

from relflow.datatypes.base import Datatype, make_struct_array
from relflow.datatypes.stats import DatatypeState
from relflow.encoding.records import get_record_indices
from relflow.evaluation.inputs import get_source_positions, iter_labeled_chunks
from relflow.evaluation.scoring import Scores, score_each_value
from relflow.inference.flat_output import build_item_table
from relflow.inference.predict import Chunk, Retain
from relflow.ragged import counts_to_offsets
from relflow.schema.address import ROOT, Address
from relflow.serialization.model_state import ModelState


def score_surprise(leaf: Datatype, output: Tensor, expected: Tensor, state: DatatypeState) -> dict[str, Tensor]:
    return {"surprise.content": leaf.compute_surprise(output, expected, state)}


def sum_surprise(model_state: ModelState, address: Address, scores: Scores) -> np.ndarray:
    """Return the surprise of each value's state plus that of its content, given the scores of `score_surprise`."""
    leaf, stats = model_state.network.layout.leaves[address], model_state.field_stats[address]
    content = scores.get("surprise.content", scores["surprise.state"] * np.nan).astype(np.float64)
    if not leaf.loss_is_nll and stats.typical_loss is not None:
        content /= max(stats.typical_loss, 1e-6)
    # Content that cannot be scored, such as an unseen label, gets the Laplace estimate for a count of zero.
    unseen_surprise = np.log(np.sum(stats.state_counts or 0) + 2)
    content = np.where(np.isnan(content), unseen_surprise * scores["is_valued"], content)
    return np.asarray(scores["surprise.state"] + content)


def score_anomalies(model_state: ModelState, data: object, preprocess: object, retain: Retain) -> list[pa.Table]:
    chunks = iter_labeled_chunks(model_state, data, preprocess, retain)
    return [build_anomaly_table(model_state, chunk) for chunk in chunks]


def build_anomaly_table(model_state: ModelState, chunk: Chunk) -> pa.Table:
    scores = score_each_value(model_state.network, chunk.records, score_surprise, include_sampled=True)
    record_parts, value_parts = [], []
    for address in model_state.schema.objectives:
        items = scores[address]["item"] if address in scores else np.empty(0, np.int64)
        members = {
            "field": pa.repeat(address.dotted, len(items)),
            "position": get_source_positions(chunk.flattened, address.parent, items),
            "surprise": sum_surprise(model_state, address, scores[address]) if len(items) else np.empty(0),
        }
        value_parts.append(make_struct_array(members))
        record_parts.append(get_record_indices(chunk.records, address.parent)[items])
    record_index, values = np.concatenate(record_parts), pa.concat_arrays(value_parts)
    surprise, record_count = values.field("surprise").to_numpy(), len(chunk.records)
    offsets = counts_to_offsets(np.bincount(record_index, minlength=record_count)).astype(np.int32)
    columns = [
        ("surprise", pa.array(np.bincount(record_index, surprise, record_count), pa.float64())),
        ("values", pa.ListArray.from_arrays(offsets, values.take(np.lexsort((-surprise, record_index))))),
    ]
    return build_item_table(chunk.flattened, ROOT, chunk.retained, columns)
