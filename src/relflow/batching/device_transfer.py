"""Moving a batch to a device in one copy."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from itertools import accumulate

import torch
from torch import Tensor

from relflow.batching.batch import Batch

# Each tensor starts at a multiple of this many bytes, as vectorized kernels require.
ALIGNMENT = 256


def map_tensors[Value](value: Value, function: Callable[[Tensor], Tensor]) -> Value:
    """Return a copy of nested dataclasses, dicts, lists and tuples with `function` applied to each tensor."""
    mapped: object = value
    if isinstance(value, Tensor):
        mapped = function(value)
    elif isinstance(value, dict):
        mapped = {key: map_tensors(member, function) for key, member in value.items()}
    elif isinstance(value, list | tuple) and type(value) in (list, tuple):
        mapped = type(value)(map_tensors(member, function) for member in value)
    elif is_dataclass(value) and not isinstance(value, type):
        mapped = type(value)(*(map_tensors(getattr(value, field.name), function) for field in fields(value)))
    return mapped  # type: ignore[return-value]


def move_to_device(batch: Batch, device: torch.device, pin: bool = False) -> Batch:
    """Copy a batch's tensors to `device` through one buffer. With `pin`, the host does not wait for the copy.

    float64 is converted to float32, since not every device supports it. The float64 tensors that metrics
    and predictions use, which are head inputs and encoded target values, stay on the host.
    """
    sources: dict[int, Tensor] = {}
    map_tensors(batch, lambda tensor: sources.setdefault(id(tensor), tensor))
    tensors = [tensor.float() if tensor.dtype == torch.float64 else tensor for tensor in sources.values()]
    starts = list(accumulate((-(-tensor.nbytes // ALIGNMENT) * ALIGNMENT for tensor in tensors), initial=0))
    buffer = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=pin)
    buffer_bytes = buffer.numpy()
    for tensor, start in zip(tensors, starts, strict=False):
        array = tensor.numpy()
        buffer_bytes[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
    buffer = buffer.to(device, non_blocking=pin)
    copies = {
        key: buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for key, tensor, start in zip(sources, tensors, starts, strict=False)
    }
    moved = map_tensors(batch, lambda tensor: copies[id(tensor)])
    for address, target in batch.targets.items():
        moved.targets[address].head_inputs = target.head_inputs
        if target.encoded_values is not None and target.encoded_values.dtype == torch.float64:
            moved.targets[address].encoded_values = target.encoded_values
    return moved
