"""Adapters that a training loop hands over as tensors."""

import os
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Any

import torch

from manylora.errors import ManyLoraError, show
from manylora.formats.canonical import Adapter, Checkpoint
from manylora.formats.peft.reader import make_adapter
from manylora.protocol.fields import Fields
from manylora.storage.identity import File
from manylora.storage.tensors import LazyTensor, dtype_name


def open_tensors_in_memory(tensors: Mapping[str, Any], config: Any, model: Checkpoint) -> Adapter:
    """Makes an adapter from tensors under PEFT's keys. They are copied at once, so training may go on."""
    values = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(values, Mapping):
        raise ManyLoraError(
            f"config is {show(config)}; tensors need PEFT's LoraConfig, or a dict with r and lora_alpha"
        )
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor) or tensor.is_meta or tensor.is_sparse:
            raise ManyLoraError(f"the tensors have {show(name)}: {show(tensor)}; expected names and dense tensors")
    fields = Fields({"peft_type": "LORA"} | {key: _as_in_json(value) for key, value in values.items()}, "config")
    return make_adapter(_snapshot(tensors), fields, model)


def _as_in_json(value: Any) -> Any:
    return list(value) if isinstance(value, set | tuple) else value.value if isinstance(value, Enum) else value


def _snapshot(tensors: Mapping[str, torch.Tensor]) -> dict[str, LazyTensor]:
    """Copies tensors to an unnamed file in memory, which ranks read like any file, also after eviction or restart."""
    offsets, size = {}, 0
    try:
        descriptor = os.memfd_create("adapter")
        with open(descriptor, "wb", closefd=False) as handle:
            for name, tensor in tensors.items():
                offsets[name] = size
                size += handle.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    except OSError as error:
        raise ManyLoraError(
            f"cannot keep another adapter in memory ({error}); remove some, or raise `ulimit -n`"
        ) from None
    file = File.opened_as(Path(f"/proc/{os.getpid()}/fd/{descriptor}"), descriptor)
    file.own(descriptor)  # so the file lasts as long as its tensors
    return {name: LazyTensor.at(name, file, dtype_name(t.dtype), offsets[name], t.shape) for name, t in tensors.items()}
