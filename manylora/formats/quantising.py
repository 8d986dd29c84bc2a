"""Applies the options `quantization` and `kv_cache_dtype` to a model. Nothing is read until a rank loads it."""

from dataclasses import replace

from manylora.errors import ManyLoraError
from manylora.formats.canonical import Checkpoint
from manylora.model.spec import modules_of
from manylora.model.weight_format import ROUTERS, WeightFormat
from manylora.protocol.options import Options
from manylora.storage.quantised import source_of
from manylora.storage.rounding import rounded

_GROUP_SIZE = 32
_INT8, _INT4 = WeightFormat("int8", "float16"), WeightFormat("int4", "float16")
_ROUNDED_TO = {"w8a16": _INT8, "w8a8": _INT8, "w4a16": _INT4, "w4a8": _INT4, "fp8": WeightFormat("fp8")}
# The modes that a checkpoint's own codes can run in. The first is what they run in by default.
_MODES = {"int8": ("w8a16", "w8a8"), "int4": ("w4a16", "w4a8"), "fp8": ("w8a16", "fp8"), "table4": ("w4a16",)}


def as_served(model: Checkpoint, options: Options) -> Checkpoint:
    """Returns the model that the ranks load. Adapters are still read against the one that was given."""
    if options.kv_cache_dtype == "fp8" and model.kv_scales:
        scales = [model.kv_scales.get(layer, (1.0, 1.0)) for layer in range(model.spec.num_layers)]
        model = replace(model, spec=model.spec.with_layers(kv_scales=scales))
    mode = options.quantization
    if mode is None:
        return model
    if own := {source.format.codes for tensor in model.tensors.values() if (source := source_of(tensor))}:
        if not any(mode in _MODES[codes] for codes in own):
            modes = " or ".join(dict.fromkeys(f'"{each}"' for codes in sorted(own) for each in _MODES[codes]))
            raise ManyLoraError(
                f'quantization is "{mode}", but the checkpoint is already quantised, and is never requantised; '
                f"leave that out, or give {modes}"
            )
        return model
    return _quantised(model, _ROUNDED_TO[mode])


def _quantised(model: Checkpoint, format: WeightFormat) -> Checkpoint:
    """Rounds the layers' linears. Beside integers, the head gets 8 bits, since 4 there cost much of the quality."""
    tensors, head = dict(model.tensors), model.tensors[None, "head", "weight"]
    modules = modules_of(model.spec)  # a convolution is none of them
    for key, tensor in model.tensors.items():
        if key[0] is not None and len(tensor.shape) == 2 and key[:2] in modules and key[1] not in ROUTERS:
            tensors[key] = rounded(tensor, format, _GROUP_SIZE if format.is_integer else None)
        elif tensor == head and format.is_integer:  # and any embedding that is tied to it
            tensors[key] = rounded(tensor, _INT8, _GROUP_SIZE)
    return replace(model, tensors=tensors)
