"""A network's trainable parameters as one flat tensor, so that an update or an exchange is a single operation."""

import mmap
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from relflow.errors import SchemaError
from relflow.nn.network import Network
from relflow.nn.weight_blocks import Weights

# Each parameter starts at a multiple of this many elements, which is one cache line.
ALIGNMENT = 16

# For each sparse table that has a gradient, by its index: row indices [1, R] and their gradients [R, D].
type SparseGradients = dict[int, tuple[np.ndarray, np.ndarray]]


def allocate_zeros(size: int, device: torch.device, is_shared: bool) -> Tensor:
    """Return float32 zeros. If `is_shared`, forked processes see each other's writes."""
    if is_shared and size:
        return torch.frombuffer(mmap.mmap(-1, 4 * size), dtype=torch.float32)
    return torch.zeros(size, dtype=torch.float32, device=device)


class FlatParameters:
    """Makes the dense parameters of `network` views of `values`, and their gradients views of `gradient`.

    Matrices come first, up to `matrix_size`. Tables with sparse gradients stay apart, in `sparse`.
    """

    def __init__(self, network: nn.Module, device: torch.device, is_shared: bool = False) -> None:
        self.device, self.is_shared = device, is_shared
        tables = {module.weight for module in network.modules() if isinstance(module, nn.Embedding) and module.sparse}
        trainable = [parameter for parameter in network.parameters() if parameter.requires_grad and parameter.numel()]
        self.sparse = [parameter for parameter in trainable if parameter in tables]
        self.dense = sorted((each for each in trainable if each not in tables), key=lambda each: each.dim() < 2)
        sizes = [-(-parameter.numel() // ALIGNMENT) * ALIGNMENT for parameter in self.dense]
        self.offsets: list[int] = np.cumsum([0, *sizes]).tolist()
        self.matrix_size = self.offsets[sum(parameter.dim() > 1 for parameter in self.dense)]
        self.values = self.flatten_tensors(self.dense)
        for table in self.sparse if is_shared else ():
            table.data = allocate_zeros(table.numel(), device, True).view_as(table).copy_(table.data)
        self.bind_gradient(self.allocate_flat())

    def allocate_flat(self, is_shared: bool = False) -> Tensor:
        return allocate_zeros(self.offsets[-1], self.device, is_shared)

    def split_flat(self, flat: Tensor) -> list[Tensor]:
        """Return one view of `flat` for each dense parameter."""
        pairs = zip(self.offsets, self.dense, strict=False)
        return [flat[start : start + parameter.numel()].view(parameter.shape) for start, parameter in pairs]

    def flatten_tensors(self, parameters: Sequence[Tensor]) -> Tensor:
        """Move `parameters`, which have the shapes of `dense`, into a new flat tensor, and return it."""
        flat = self.allocate_flat(self.is_shared)
        for parameter, view in zip(parameters, self.split_flat(flat), strict=True):
            parameter.data = view.copy_(parameter.data)
        return flat

    def bind_gradient(self, gradient: Tensor) -> None:
        """Make backward passes accumulate into the flat tensor `gradient`."""
        self.gradient = gradient
        self.gradient_views = self.split_flat(gradient)
        self.zero_gradients()

    def zero_gradients(self) -> None:
        self.gradient.zero_()
        for parameter, view in zip(self.dense, self.gradient_views, strict=True):
            if parameter.grad is not view:  # A callback or a custom optimizer may have set it to None.
                parameter.grad = view
        for table in self.sparse:
            table.grad = None

    def pop_sparse_gradients(self) -> SparseGradients:
        gradients = {}
        for index, table in enumerate(self.sparse):
            if table.grad is not None:
                gradient, table.grad = table.grad.coalesce(), None
                gradients[index] = gradient.indices().cpu().numpy(), gradient.values().cpu().numpy()
        return gradients

    def add_sparse_gradients(self, gradients: SparseGradients, scale: float = 1.0) -> None:
        for index, (rows, values) in gradients.items():
            table = self.sparse[index]
            gradient = torch.sparse_coo_tensor(
                torch.from_numpy(rows), torch.from_numpy(values) * scale, table.shape, check_invariants=False
            ).to(table.device)
            table.grad = gradient if table.grad is None else table.grad + gradient


def freeze_weights(network: Network, frozen: Weights) -> list[tuple[Tensor, slice, Tensor]]:
    """Disable the gradients of wholly frozen parameters, and return the frozen rows of the others with their values."""
    frozen_rows, trainable = [], set()
    for key, parameter, span in network.iter_weight_blocks() if frozen else ():
        block = torch.atleast_1d(parameter.data[span])
        is_compatible = key in frozen and frozen[key].shape[1:] == block.shape[1:]
        row_count = min(len(torch.atleast_1d(frozen[key])), len(block)) if is_compatible else 0
        start = span.start if isinstance(span, slice) else 0
        if row_count:
            frozen_rows.append((parameter, slice(start, start + row_count), block[:row_count].clone()))
        if row_count < len(block):
            trainable.add(parameter)
    if frozen and not trainable:
        raise SchemaError("freeze=True leaves nothing to train: earlier fits trained every weight. Leave it out.")
    for parameter, _, _ in frozen_rows:
        parameter.requires_grad_(parameter.requires_grad and parameter in trainable)
    return [rows for rows in frozen_rows if rows[0] in trainable]
