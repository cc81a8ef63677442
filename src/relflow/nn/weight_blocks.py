"""Named blocks of weights. The names are part of the model file format, so changing one needs a migration."""

from collections.abc import Iterator, Mapping
from types import EllipsisType
from typing import NamedTuple

from torch import Tensor

from relflow.batching.feature_layout import WeightKey
from relflow.schema.address import Address

type Weights = dict[WeightKey, Tensor]

EMBEDDER_PREFIX = "embedder."
HEAD_PREFIX = "decoder.head."
# Every decoder has this block.
DECODER_STATE_BIAS = "decoder.state.bias"


class WeightBlock(NamedTuple):
    """The rows `span` of a parameter or buffer, saved under `key`."""

    key: WeightKey
    tensor: Tensor
    span: slice | EllipsisType = ...


def iter_named_blocks(prefix: str, address: Address, weights: Mapping[str, Tensor]) -> Iterator[WeightBlock]:
    return (WeightBlock((prefix + name, address), tensor) for name, tensor in weights.items())


def copy_overlapping_rows(block: Tensor, saved: Tensor) -> None:
    """Copy `saved` into `block`, which may have a different number of rows, as a vocabulary can."""
    if saved.shape == block.shape:
        block.copy_(saved)
    elif saved.dim() == block.dim() and saved.shape[1:] == block.shape[1:]:
        row_count = min(len(saved), len(block))
        block[:row_count] = saved[:row_count]
