"""Vector: a list of numbers of fixed length, such as an embedding."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from pydantic import Field
from torch import Tensor

from relflow.datatypes.base import BadValue, Column, is_list, is_number
from relflow.datatypes.capabilities import MergeableType
from relflow.datatypes.reservoir import Reservoir
from relflow.datatypes.scaling import MAX_EXTENSIONS, Jitter, needs_extension
from relflow.schema.options import Count

# N: values. K: dimensions. B: scales.

SAMPLE_SIZE = 4096
# Standardized values are clipped to this many spreads.
CLIP_LIMIT = 100
# Inputs are clipped to the range of the sample, but to no fewer spreads than this.
MIN_INPUT_LIMIT = 6
# A vector with more dimensions is scaled down, so that its total variance is that of this many.
MAX_TOTAL_VARIANCE = 8


@dataclass
class VectorScale:
    # The median [K] of a sample of vectors, and their typical root mean square distance from it.
    center: np.ndarray | None = None
    spread: float = 1.0
    input_limit: float = CLIP_LIMIT  # In spreads.
    # The factor of this scale's block of outputs: its sample's distance from the first scale, in that one's spreads.
    gain: float = 1.0

    def standardize_vectors(self, raw: np.ndarray) -> np.ndarray:
        return np.asarray((raw if self.center is None else raw - self.center) / self.spread)

    def fit_sample(self, sample: np.ndarray) -> None:
        self.center = np.median(sample, 0)
        squares = np.square(sample - self.center).mean(1)
        self.spread = float(np.median(squares[squares > 0])) ** 0.5 if squares.any() else 1.0
        self.input_limit = float(np.abs(self.standardize_vectors(sample)).max().clip(MIN_INPUT_LIMIT, CLIP_LIMIT))


@dataclass
class VectorState(VectorScale):
    """The scale of the first fit, and one for each later range. Each adds K features and K outputs."""

    extensions: list[VectorScale] = field(default_factory=list)
    _reservoir: Reservoir = field(default_factory=lambda: Reservoir(SAMPLE_SIZE), compare=False)

    @property
    def scales(self) -> list[VectorScale]:
        return [self, *self.extensions]

    @property
    def max_gain(self) -> float:
        return max(scale.gain for scale in self.scales)

    def extend_scales(self, sample: np.ndarray) -> None:
        """Add a scale for the vectors that every existing scale would clip, if there are enough."""
        outside = sample
        for scale in self.scales:
            outside = outside[(np.abs(scale.standardize_vectors(outside)) > scale.input_limit).any(1)]
        if needs_extension(len(outside), len(sample)) and len(self.extensions) < MAX_EXTENSIONS:
            distance = float(np.median(np.square(self.standardize_vectors(outside)).mean(1))) ** 0.5
            self.extensions.append(extension := VectorScale(gain=max(distance, 1.0)))
            extension.fit_sample(outside)


class DenseType(MergeableType, abstract=True):
    """A value that is encoded as a vector [K]. All dimensions share one spread, which keeps distances in proportion."""

    state_type = VectorState
    output_options = target_options = ("objective",)
    input_options = ("jitter",)

    objective: Literal["l2", "l1"] = "l2"
    jitter: Jitter = Field(default_factory=Jitter)

    def find_unused_options(self, is_input: bool, is_target: bool) -> dict[str, str]:
        is_normalized = self.jitter.get_explicit_options().get("normalize")
        unused = {"jitter.normalize": "the noise of vectors is in source units"} if is_normalized else {}
        return super().find_unused_options(is_input, is_target) | unused

    def get_content_mask(self, raw: np.ndarray) -> np.ndarray:
        return np.asarray(np.isfinite(raw).all(1))

    def learn(self, values: pa.Array, state: VectorState) -> None:
        raw = self.encode(values, state)
        state._reservoir.add_rows(raw[self.get_content_mask(raw)])

    def merge_state(self, state: VectorState, other: VectorState, base: VectorState) -> None:
        state._reservoir.merge_sample(other._reservoir)

    def keep_scales(self, state: VectorState) -> None:
        if state.center is not None:
            state._reservoir.pop_rows()

    def settle(self, state: VectorState) -> None:
        if len(sample := state._reservoir.pop_rows().astype(np.float64)):
            if state.center is None:
                state.fit_sample(sample)
            else:
                state.extend_scales(sample)

    def combine_outputs(self, output: Tensor, state: VectorState) -> Tensor:
        """Sum the blocks of outputs [N, B * K] to standardized vectors [N, K]."""
        total, *blocks = output.chunk(len(state.scales), 1)
        for scale, block in zip(state.extensions, blocks, strict=True):
            total = total + scale.gain * block
        return total

    def decode_vectors(self, output: Tensor, state: VectorState) -> Tensor:
        center = torch.as_tensor(0.0 if state.center is None else state.center)
        return self.combine_outputs(output, state).double() * state.spread + center

    def augment_inputs(self, raw: np.ndarray, state: VectorState, rng: np.random.Generator) -> np.ndarray:
        return self.jitter.add_noise(raw, rng)

    def compute_features(self, raw: np.ndarray, state: VectorState) -> np.ndarray:
        blocks = [scale.standardize_vectors(raw).clip(-scale.input_limit, scale.input_limit) for scale in state.scales]
        return np.asarray(np.concatenate(blocks, 1) * min(1, MAX_TOTAL_VARIANCE / raw.shape[1]) ** 0.5)

    def n_outputs(self, state: VectorState) -> int:
        return max(self.n_features(state), 1)

    def encode_target(self, raw: np.ndarray, state: VectorState) -> Tensor:
        """Return [N, 2, K]: the standardized vectors, and the vectors in source units."""
        limit = CLIP_LIMIT * state.max_gain
        return torch.from_numpy(
            np.stack([state.standardize_vectors(raw).clip(-limit, limit), raw], 1, dtype=np.float32)
        )

    def loss(self, output: Tensor, answer: Tensor, state: VectorState) -> Tensor:
        error = (self.combine_outputs(output, state) - answer[:, 0]) / state.max_gain
        return (error.square() if self.objective == "l2" else error.abs()).mean(1)

    def compute_scores(self, output: Tensor, answer: Tensor, state: VectorState) -> dict[str, Tensor]:
        error = self.decode_vectors(output, state) - answer[:, 1]
        return {"mae.content": error.abs().mean(1), "rmse.content": error.square().mean(1)}


class Vector(DenseType):
    """A list of exactly `n_dim` numbers. One that holds NaN or an infinity takes the state `other`.

    Attributes:
        n_dim: The length of the list.
        objective: `"l2"` predicts the mean of each dimension, and `"l1"` its median.
        jitter: Training noise on visible inputs, in source units.
    """

    accepts = (lambda dtype: is_list(dtype) and (is_number(dtype.value_type) or pa.types.is_null(dtype.value_type)),)
    expects = "lists of numbers"
    state_options = ("n_dim",)

    n_dim: Annotated[Count, Field(le=65_536)]

    def encode(self, values: pa.Array, state: VectorState) -> np.ndarray:
        lengths, elements = pc.list_value_length(values).to_numpy(), values.flatten()
        if len(invalid := np.flatnonzero(lengths != self.n_dim)):
            raise BadValue(int(invalid[0]), f"this Vector needs {self.n_dim} numbers, not {lengths[invalid[0]]}")
        if elements.null_count:
            index = pc.index(elements.is_null(), True).as_py() // self.n_dim
            raise BadValue(index, "a Vector cannot hold a null (fill it, or make the whole value null)")
        return np.asarray(elements.cast(pa.float32(), safe=False)).reshape(-1, self.n_dim)

    def n_features(self, state: VectorState) -> int:
        return self.n_dim * len(state.scales)

    def decode(self, output: Tensor, state: VectorState) -> dict[str, Column]:
        elements = pa.array(self.decode_vectors(output, state).float().nan_to_num().flatten().numpy())
        dtype = pa.list_(pa.field("element", pa.float32()), self.n_dim)
        return {"content": pa.FixedSizeListArray.from_arrays(elements, type=dtype)}
