"""An adapter as a trainer hands it over. The engine and the client check it alike."""

import sys
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

from manylora.errors import ManyLoraError, show

UPLOAD_PATH = "/manylora/v1/adapter"  # takes a safetensors file by PUT, and the adapter's name in the query
CONFIG_KEY = "adapter_config"  # in that file's metadata: the text of adapter_config.json
SAFETENSORS_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def config_as_json(config: Any) -> dict[str, Any]:
    """Returns the fields of PEFT's LoraConfig, or of a dict, as adapter_config.json would have them."""
    values = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(values, Mapping):
        raise ManyLoraError(
            f"config is {show(config)}; tensors need PEFT's LoraConfig, or a dict with r and lora_alpha"
        )
    return {
        key: list(value) if isinstance(value, set | tuple) else value.value if isinstance(value, Enum) else value
        for key, value in values.items()
    }


def bytes_of(tensors: Mapping[Any, Any]) -> Iterator[tuple[str, memoryview]]:
    """Checks a trainer's tensors, and yields each one's name and row-major bytes."""
    for name, tensor in tensors.items():
        if not isinstance(name, str) or str(getattr(tensor, "layout", "")) != "torch.strided" or tensor.is_meta:
            raise ManyLoraError(f"the tensors have {show(name)}: {show(tensor)}; expected names and dense tensors")
        if hasattr(tensor, "full_tensor"):
            raise ManyLoraError(f"{show(name)} is sharded over a trainer's processes; gather it with full_tensor()")
        byte = sys.modules["torch"].uint8  # the caller has imported torch, which a client does not otherwise need
        yield name, tensor.contiguous().view(-1).view(byte).numpy(force=True).data
