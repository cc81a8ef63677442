"""What the evaluation calls need to know about a model's inputs."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from relflow.encoding.flatten import FlattenedBatch
from relflow.encoding.records import get_ancestor_indices
from relflow.errors import SchemaError
from relflow.inference.embeddings import split_into_lists
from relflow.inference.predict import Chunk, Retain, iter_chunks
from relflow.schema.address import ROOT, Address
from relflow.schema.masks import Stage
from relflow.serialization.model_state import ModelState


def iter_labeled_chunks(
    model_state: ModelState, data: object, preprocess: object, retain: Retain = ()
) -> Iterator[Chunk]:
    """Read and encode `data` with the true values of its targets."""
    if not model_state.schema.objectives:
        raise SchemaError("This model has no target to score. Give a field mask=True, or a mask with reconstruct=True.")
    return iter_chunks(model_state, data, Stage.test, preprocess, retain)


def get_visible_inputs(model_state: ModelState) -> list[Address]:
    levels = model_state.network.layout.levels.values()
    return [address for level in levels for address in level.inputs if not model_state.schema.is_hidden(address)]


def get_source_positions(flattened: FlattenedBatch, level: Address, items: np.ndarray) -> pa.Array:
    """For each of `items` of the branch `level`, return its index in each enclosing source list, outermost first."""
    positions = [
        flattened.levels[address].get_source_positions()[ancestors[items]]
        for address, ancestors in get_ancestor_indices(flattened, level).items()
        if address != ROOT
    ]
    return split_into_lists(pa.array(np.array(positions, np.int32).T.ravel()), len(items))
