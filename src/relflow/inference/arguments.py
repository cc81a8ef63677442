"""Validating the arguments that several methods of `Model` share."""

import copy
from numbers import Integral

import torch

from relflow.errors import SchemaError
from relflow.inference.preprocessing import resolve_preprocessors
from relflow.io.datamodules import ArrowDataModule, as_datamodule
from relflow.io.sources import Source
from relflow.schema.masks import Stage
from relflow.serialization.model_state import ModelState


def make_datamodule(model_state: ModelState, data: Source, stage: Stage, preprocess: object) -> ArrowDataModule:
    """Return a copy of a call's data module, with the preprocessors to use."""
    module = copy.copy(as_datamodule(data, stage))
    module.get_split(stage)
    processors = resolve_preprocessors(model_state, preprocess, stage, module)
    module.splits = dict(module.splits)
    module.processors = {
        other: (module.processors[other] or ()) if preprocess is None else processors for other in Stage
    }
    return module


def choose_source(data: Source, datamodule: Source) -> Source:
    if (data is None) == (datamodule is None):
        raise SchemaError("Pass the records either as the first argument or as datamodule=.")
    return datamodule if data is None else data


def resolve_device(device: str | torch.device) -> str:
    """Return the full name of a device or a Lightning accelerator, or raise if this machine lacks it."""
    if device in ("auto", "gpu"):
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        device = accelerator or ("cpu" if device == "auto" else "cuda")
    try:
        return str(torch.empty(0, device=device).device)
    except (AssertionError, RuntimeError, TypeError) as error:
        raise SchemaError(f"This machine has no {device} device. Name one it has, such as 'cpu'.") from error


def validate_batch_size(batch_size: object) -> int | None:
    if batch_size is None:
        return None
    if isinstance(batch_size, Integral) and not isinstance(batch_size, bool) and int(batch_size) > 0:
        return int(batch_size)
    raise SchemaError(f"batch_size must be a positive integer, not {batch_size!r}.")
