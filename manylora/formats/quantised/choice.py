"""Finds a checkpoint's settings of quantisation, and the method that reads it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from manylora.formats.quantised.awq import Awq
from manylora.formats.quantised.bitsandbytes import Bitsandbytes
from manylora.formats.quantised.compressed_tensors import CompressedTensors
from manylora.formats.quantised.fp8 import FbgemmFp8, Fp8
from manylora.formats.quantised.gptq import Gptq
from manylora.formats.quantised.method import Method
from manylora.formats.quantised.modelopt import ModelOpt
from manylora.formats.quantised.mxfp4 import Mxfp4
from manylora.protocol.fields import Fields
from manylora.storage.files import read_json

_METHODS: dict[str, Callable[[Fields], Method]] = {
    "awq": Awq,
    "bitsandbytes": Bitsandbytes,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": FbgemmFp8,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}
_KEYS = ("quantization_config", "compression_config")  # the second is compressed-tensors' old one
SETTINGS_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}  # for a config that has no key


def method_of(folder: Path, config: Fields) -> Method | None:
    """Returns the model's method, or None if it is not quantised. Call this before `parse_config`, which checks it."""
    levels = (config, config.section("text_config"))
    found: list[tuple[Fields, str | None]] = [(at.section(key), None) for at in levels for key in _KEYS if at.get(key)]
    found = found or [
        (read_json(folder / name), own) for name, own in SETTINGS_FILES.items() if (folder / name).exists()
    ]
    if not found:
        return None
    settings, default = found[0]
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):  # old releases of transformers name no method
        default = "bitsandbytes"
    return _METHODS[settings.choice("quant_method", default, _METHODS)](settings)


def without_quantisation(config: Fields) -> dict[str, Any]:
    """Returns the config of the dequantised model."""
    values = {key: value for key, value in config.values.items() if key not in _KEYS}
    text = config.section("text_config")
    return values | {"text_config": without_quantisation(text)} if text.values else values
