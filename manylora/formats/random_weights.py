"""A model with random weights. Ranks generate their own slices, so it needs no disk space or download."""

import math

from manylora.formats.canonical import Checkpoint
from manylora.formats.described import described
from manylora.formats.detect import open_model
from manylora.model.families import parse_config
from manylora.model.spec import ENCODER, ModelSpec, TensorKey
from manylora.storage.files import Source, find_path, read_json
from manylora.storage.tensors import FLOAT_TYPES, LazyTensor, Noise

_CONFIG_FILE = "config.json"
_SHIFT_BYTES = 4 * 7919  # each tensor starts this much further into the noise, so that no two are equal


def random_model(source: Source, revision: str | None = None) -> Checkpoint:
    """Takes the shape from a config.json, or a folder or hub id with one. Other formats need their weights too."""
    path = find_path(described(source).path, "model", revision, [_CONFIG_FILE])
    if (file := path if path.suffix == ".json" and path.is_file() else path / _CONFIG_FILE).is_file():
        config = read_json(file)
        spec, dtype = parse_config(config), config.get("dtype") or config.get("torch_dtype")
    else:
        real = open_model(source, revision)
        spec, dtype = real.spec, real.dtype
    dtype = dtype if dtype in FLOAT_TYPES[1:] else "float32"
    return Checkpoint(names=(str(described(source).path),), spec=spec, tensors=_tensors(spec, dtype), dtype=dtype)


def _tensors(spec: ModelSpec, dtype: str) -> dict[TensorKey, LazyTensor]:
    tensors = {}
    for index, (key, axes) in enumerate(spec.tensors().items()):
        shape = spec.shape(axes)
        is_gain = len(shape) == 1 and key[2] == "weight"
        noise = Noise("random weights", dtype, 1 - spec.gain_offset if is_gain else 0, 1 / math.sqrt(spec.hidden_size))
        tensors[key] = LazyTensor.at(str(key), noise, dtype, index * _SHIFT_BYTES, shape)
    for name, is_shared in (("head", spec.tied_head), (f"{ENCODER}embedding", spec.encoder_layers)):
        if is_shared:
            tensors[None, name, "weight"] = tensors[None, "embedding", "weight"]
    return tensors
