"""Adapters that a training loop hands over: as tensors, or as the bytes of a safetensors file."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

from manylora.errors import ManyLoraError
from manylora.formats.canonical import Adapter, Checkpoint
from manylora.formats.peft.reader import make_adapter
from manylora.protocol.fields import Fields
from manylora.protocol.uploads import CONFIG_KEY, bytes_of, config_as_json
from manylora.storage.archives import Member
from manylora.storage.containers import open_safetensors
from manylora.storage.files import parse_json
from manylora.storage.identity import File
from manylora.storage.tensors import LazyTensor, dtype_name


def open_tensors_in_memory(tensors: Mapping[str, Any], config: Any, model: Checkpoint) -> Adapter:
    """Makes an adapter from tensors under PEFT's keys. They are copied at once, so training may go on."""
    fields = Fields({"peft_type": "LORA"} | config_as_json(config), "config")
    is_upload = all(isinstance(tensor, LazyTensor) for tensor in tensors.values())
    return make_adapter(dict(tensors) if is_upload else _snapshot(tensors), fields, model)


def open_upload(handle: BinaryIO) -> tuple[dict[str, LazyTensor], Mapping[str, Any]]:
    """Returns the tensors and the config in a `memory_file` that holds safetensors."""
    file = _keep(handle)
    tensors, metadata = open_safetensors(Member(file.path, file, 0, file.size))
    if CONFIG_KEY not in metadata:
        raise ManyLoraError(f"the upload's metadata lacks {CONFIG_KEY}; expected adapter_config.json's text there")
    return tensors, parse_json(metadata[CONFIG_KEY].encode(errors="replace"), f"the upload's {CONFIG_KEY}").values


@contextlib.contextmanager
def memory_file() -> Iterator[BinaryIO]:
    """Yields an unnamed file in memory. Ranks read it like any file, also after an eviction, a restart or sleep."""
    try:
        with os.fdopen(os.memfd_create("adapter"), "wb") as handle:
            yield handle
    except OSError as error:
        raise ManyLoraError(
            f"cannot keep another adapter in memory ({error}); remove some, or raise `ulimit -n`"
        ) from None


def _keep(handle: BinaryIO) -> File:
    """Returns the written file, which lasts as long as its tensors."""
    handle.flush()
    descriptor = os.dup(handle.fileno())
    file = File.opened_as(f"/proc/{os.getpid()}/fd/{descriptor}", descriptor)
    file.own(descriptor)
    return file


def _snapshot(tensors: Mapping[str, Any]) -> dict[str, LazyTensor]:
    offsets, size = {}, 0
    with memory_file() as handle:
        for name, values in bytes_of(tensors):
            offsets[name] = size
            size += handle.write(values)
        file = _keep(handle)
    return {name: LazyTensor.at(name, file, dtype_name(t.dtype), offsets[name], t.shape) for name, t in tensors.items()}
