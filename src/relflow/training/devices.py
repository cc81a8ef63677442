"""Deciding, without importing Lightning, whether a call's options need its Trainer."""

import os
from collections.abc import Mapping

import torch

# Trainer options that the plain loop implements, and those that it accepts with these values only.
PLAIN_OPTIONS = {"max_epochs", "max_steps", "max_time", "accelerator", "devices", "enable_progress_bar"}
PLAIN_VALUES: dict[str, tuple[object, ...]] = {
    "callbacks": (None, [], ()),
    "enable_checkpointing": (False,),
    "enable_model_summary": (False,),
    "logger": (False,),
    "num_nodes": (1,),
    "precision": (32, "32", "32-true"),
    "strategy": ("auto",),
}


def get_default_options() -> dict[str, object]:
    """Return one device, a GPU if there is one, or else the layout that `torchrun` has set."""
    is_launched = "TORCHELASTIC_RUN_ID" in os.environ
    device_count = int(os.environ["LOCAL_WORLD_SIZE"]) if is_launched else 1
    return {
        "accelerator": "cuda" if torch.cuda.is_available() else "cpu",
        "devices": device_count,
        "num_nodes": int(os.environ["WORLD_SIZE"]) // device_count if is_launched else 1,
    }


def find_plain_device(options: Mapping[str, object]) -> torch.device | None:
    """Return the one device for the plain loop, or None if `options` need Lightning."""
    options = get_default_options() | dict(options)
    if not all(name in PLAIN_OPTIONS or value in PLAIN_VALUES.get(name, ()) for name, value in options.items()):
        return None
    accelerator, devices = options["accelerator"], options["devices"]
    if accelerator == "cpu" or (accelerator == "auto" and not torch.accelerator.is_available()):
        return torch.device("cpu") if devices in (1, "1", "auto") else None
    if accelerator in ("cuda", "gpu", "auto") and torch.cuda.is_available():
        is_single = devices in (1, "1") or (devices == "auto" and torch.cuda.device_count() == 1)
        return torch.device("cuda", 0) if is_single else None
    return None
