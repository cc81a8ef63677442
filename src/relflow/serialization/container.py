"""The file format: safetensors, with versioned JSON and a checksum. Reading a file runs no code."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from relflow.errors import ModelFileError
from relflow.io.atomic import write_atomically
from relflow.serialization.migrations import CURRENT_FORMAT, Content, upgrade_content

type FilePath = str | os.PathLike[str]

MAX_BYTES = 32 << 30
# For each kind of container: how to use a file that was opened as another kind.
USAGE_HINTS = {
    "model": "Open it with rf.Model.load.",
    "pipeline": "Open it with rf.Pipeline.load.",
    "checkpoint": "To resume, fit again with its directory as checkpoint_dir.",
}


def write_container(path: FilePath, kind: str, content: Mapping[str, object]) -> None:
    """Write JSON data that may also hold tensors, NumPy and Arrow arrays, and dicts with tuples for keys."""
    tensors: dict[str, Tensor] = {}
    text = json.dumps(pack_value(content, tensors))
    metadata = {
        "relflow": kind,
        "format": str(CURRENT_FORMAT),
        "content": text,
        "sha256": compute_checksum(text, tensors),
    }
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(tensors, metadata))
        if temporary_path.stat().st_size > MAX_BYTES:
            raise ModelFileError(f"{path} would be larger than the limit of {MAX_BYTES >> 30} GB.")


@contextmanager
def open_container(path: FilePath, description: str) -> Iterator[safetensors.safe_open]:
    if not os.path.isfile(path):
        raise ModelFileError(f"{path} is not a file. Check the path.")
    if os.path.getsize(path) > MAX_BYTES:
        raise ModelFileError(f"{path} is larger than the limit of {MAX_BYTES >> 30} GB.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except (safetensors.SafetensorError, OSError, RuntimeError) as error:
        raise ModelFileError(f"{path} is cut short, or is not a relflow {description} ({error}).") from error


def read_metadata(path: FilePath, key: str) -> str:
    """Return one entry of a container's header, without reading its tensors."""
    with open_container(path, "model or pipeline") as file:
        metadata: dict[str, str] = file.metadata() or {}
    if not metadata.keys() >= {"relflow", key}:
        raise ModelFileError(f"{path} is not a relflow model or pipeline.")
    return metadata[key]


def read_container_kind(path: FilePath) -> str:
    """Return `"model"`, `"pipeline"` or `"checkpoint"`."""
    return read_metadata(path, "relflow")


def read_container(path: FilePath, kind: str) -> Content:
    """Return the content of a file of the given `kind`, upgraded to the current format."""
    with open_container(path, kind) as file:
        metadata = file.metadata() or {}
        format_version = validate_header(path, metadata, kind)
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    if compute_checksum(metadata.get("content", ""), tensors) != metadata.get("sha256"):
        raise ModelFileError(f"{path} was altered or damaged: its checksum does not match.")
    try:
        content: Content = unpack_value(json.loads(metadata["content"]), tensors)
        upgrade_content(content, format_version)
        return content
    except (ValueError, TypeError, AttributeError, LookupError, RuntimeError, OSError, pa.ArrowException) as error:
        raise ModelFileError(f"{path} is damaged: its content cannot be read ({error!r}).") from error


def validate_header(path: FilePath, metadata: Mapping[str, str], kind: str) -> int:
    """Return the format version, or raise if the file cannot be read as `kind`."""
    actual_kind = metadata.get("relflow", "")
    if actual_kind != kind and actual_kind in USAGE_HINTS:
        raise ModelFileError(f"{path} is a {actual_kind}, not a {kind}. {USAGE_HINTS[actual_kind]}")
    if actual_kind != kind or not re.fullmatch("[1-9][0-9]{0,8}", metadata.get("format", "")):
        raise ModelFileError(f"{path} is not a relflow {kind}.")
    format_version = int(metadata["format"])
    if format_version > CURRENT_FORMAT:
        raise ModelFileError(
            f"{path} has format {format_version}, which is newer than this version reads. Upgrade relflow."
        )
    if format_version < CURRENT_FORMAT and kind == "checkpoint":
        raise ModelFileError(
            f"{path} is a checkpoint from an earlier relflow version. "
            "Finish the fit with that version, or pass a new checkpoint_dir."
        )
    return format_version


def compute_checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data if tensor.numel() else b"")
    return digest.hexdigest()


def pack_value(value: object, tensors: dict[str, Tensor]) -> object:
    """Return `value` as JSON data. Its arrays are added to `tensors` and replaced by references."""

    def store_tensor(tag: str, tensor: Tensor) -> dict[str, str]:
        name = str(len(tensors))
        tensors[name] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        return {tag: name}

    if isinstance(value, Tensor):
        return store_tensor("tensor", value)
    if isinstance(value, np.ndarray):
        return store_tensor("numpy", torch.tensor(value))
    if isinstance(value, pa.Array):
        sink, batch = pa.BufferOutputStream(), pa.record_batch([value], ["values"])
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        return store_tensor("arrow", torch.tensor(np.frombuffer(sink.getvalue(), np.uint8)))
    if isinstance(value, Mapping):
        return {"pairs": [[pack_value(key, tensors), pack_value(member, tensors)] for key, member in value.items()]}
    if isinstance(value, list | tuple):
        return [pack_value(member, tensors) for member in value]
    return value.item() if isinstance(value, np.generic) else value


def unpack_value(value: object, tensors: Mapping[str, Tensor]) -> Any:
    """Invert `pack_value`."""
    if isinstance(value, list):
        return [unpack_value(member, tensors) for member in value]
    if not isinstance(value, dict):
        return value
    ((tag, payload),) = value.items()
    if tag == "pairs":
        return {tuple(key) if isinstance(key, list) else key: unpack_value(member, tensors) for key, member in payload}
    if tag == "arrow":
        array = pa.ipc.open_stream(tensors[payload].numpy().tobytes()).read_all().column(0).combine_chunks()
        array.validate(full=True)
        return array
    return tensors[payload].numpy() if tag == "numpy" else tensors[payload]
