"""Converting a model to container content and back, with validation of its weights."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from relflow.errors import ModelFileError
from relflow.serialization.migrations import Content, could_result_from_edit
from relflow.serialization.model_state import ModelState
from relflow.version import VERSION

# An edited model has weights that no fit has created yet. A file's schema may require this many beyond those stored.
MAX_NEW_WEIGHTS = 1 << 27
# What malformed content can raise while a model is built from it.
CONTENT_ERRORS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError, MemoryError)


class AllocationLimit(TorchFunctionMode):
    """Refuses to allocate more than `max_weights` elements, since a network's sizes come from the file.

    Measuring the network on the meta device instead would import PyTorch's compiler, which takes a second.
    """

    def __init__(self, max_weights: int) -> None:
        self.remaining = max_weights

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if function in (torch.empty, torch.zeros):
            self.remaining -= torch.empty(*args, **{**kwargs, "device": "meta"}).numel()
        elif function is torch.Tensor.repeat:
            self.remaining -= args[0].numel() * torch.empty(*args[1:], device="meta").numel()
        if self.remaining < 0:
            raise ValueError("its schema describes a far larger network than its weights")
        return function(*args, **kwargs)


def dump_model(model_state: ModelState, batch_size: int | None) -> Content:
    """Return a model as data that `write_container` accepts."""
    details = {"untrained_blocks": model_state.find_untrained_blocks(), "batch_size": batch_size, "version": VERSION}
    return model_state.to_content() | details


def restore_model(content: Content, source: str | os.PathLike[str] = "The content") -> tuple[ModelState, int | None]:
    """Invert `dump_model`. Invalid content raises a `ModelFileError` that names `source`."""
    try:
        model_state = ModelState.from_content(content)
        if model_state.weights:
            with AllocationLimit(MAX_NEW_WEIGHTS + sum(block.numel() for block in model_state.weights.values())):
                model_state.network  # noqa: B018
        check_weights(model_state, content["untrained_blocks"])
        batch_size = content["batch_size"]
        if batch_size is not None and (type(batch_size) is not int or batch_size < 1):
            raise ValueError(f"its batch size is {batch_size!r}")
        model_state.version = str(content["version"])
        return model_state, batch_size
    except CONTENT_ERRORS as error:
        raise ModelFileError(f"{source} cannot be opened as a model: {error}") from error


def check_weights(model_state: ModelState, untrained_blocks: list[list[str]] | None) -> None:
    """Raise if a block is missing or misshapen and is not among the file's `untrained_blocks`."""
    weights, declared = model_state.weights, set(map(tuple, untrained_blocks or ()))
    if not weights and any(stats.is_input for stats in model_state.field_stats.values()):
        raise ValueError("it has the statistics of a fitted model, but no weights")
    for key in model_state.find_untrained_blocks():
        if key in declared or (untrained_blocks is None and could_result_from_edit(key, weights)):
            continue
        problem = "is missing"
        if key in weights:
            expected_shape = model_state.network.export_weights()[key].shape
            problem = f"has shape {list(weights[key].shape)}, not {list(expected_shape)}"
        raise ValueError(f"its weight block {key[0]!r} of {', '.join(key[1:])} {problem}")
