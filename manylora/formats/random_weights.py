"""A model with random weights. Ranks generate their own slices, so it needs no disk space or download."""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from manylora.errors import ManyLoraError
from manylora.formats.canonical import Checkpoint
from manylora.formats.described import described
from manylora.formats.detect import open_model
from manylora.formats.hf.reader import has_weights, stated_dtype
from manylora.formats.quantised.choice import SETTINGS_FILES, method_of
from manylora.formats.quantised.method import Form, Method
from manylora.formats.sites import sites_of
from manylora.model.families import parse_config
from manylora.model.spec import ENCODER, ModelSpec, Module, TensorKey, stack_of
from manylora.storage.files import Source, find_path, read_json
from manylora.storage.random_codes import RandomCodes
from manylora.storage.tensors import LazyTensor, Noise

_CONFIG_FILE = "config.json"
_EVEN_TABLE = tuple(map(float, range(-8, 8)))
_SHIFT_BYTES = 4 * 7919  # each tensor starts this much further into the noise, so that no two are equal


def random_model(source: Source, revision: str | None = None) -> Checkpoint:
    """Takes the shape from a config.json, or a folder or hub id with one. Other formats need their weights too."""
    path, method = _find_config(source, revision), None
    if (file := path if path.suffix == ".json" and path.is_file() else path / _CONFIG_FILE).is_file():
        config = read_json(file)
        method = method_of(file.parent, config)
        spec, dtype = parse_config(config), stated_dtype(config)
    else:
        real = open_model(source, revision)
        spec, dtype = real.spec, real.dtype
    tensors = _tensors(spec, dtype)
    quantised = _quantised(tensors, spec, method, dtype) if method else {}
    return Checkpoint(
        names=(str(described(source).path),),
        spec=spec,
        tensors=tensors | quantised,
        dtype=dtype,
        quantisation=method.name if method and quantised else None,
    )


def model_to_size(source: Source, revision: str | None = None) -> Checkpoint:
    """Like `random_model`, but returns a quantised model itself if its weights are here. They show its exact forms."""
    model = random_model(source, revision)
    if model.quantisation and (path := _find_config(source, revision)).is_dir() and has_weights(path):
        with suppress(ManyLoraError):  # as when only some shards are here
            return open_model(path)
    return model


def _find_config(source: Source, revision: str | None) -> Path:
    return find_path(described(source).path, "model", revision, [_CONFIG_FILE, *SETTINGS_FILES])


def _quantised(
    tensors: dict[TensorKey, LazyTensor], spec: ModelSpec, method: Method, dtype: str
) -> dict[TensorKey, LazyTensor]:
    """Returns those of the matrices that the method would quantise, in the forms that it would give them."""
    quantised = {}
    forms: dict[Module, Form | None] = {}  # the first expert's holds for all of its layer
    for site in sites_of(spec).values():
        is_linear = bool(site.columns) if site.layer is not None else site.name == "head" and not spec.tied_head
        if (stack := (site.layer, stack_of(site.name))) not in forms:
            forms[stack] = method.form(site, dtype) if is_linear else None
        if not (form := forms[stack]):
            continue
        format = replace(form.format, table=_EVEN_TABLE) if form.format.codes == "table4" else form.format
        for module in site.modules:
            noise = tensors[*module, "weight"]
            rows, columns = noise.shape
            size, deviation = form.group_size or columns, 1 / math.sqrt(spec.hidden_size)
            start = noise.offset // noise.itemsize
            codes = RandomCodes(noise.source.path, (rows, columns), format, size, form.is_shuffled, start, deviation)
            quantised[*module, "weight"] = codes.view(noise.name)
    return quantised


def _deviation(spec: ModelSpec, name: str) -> float:
    if spec.delta_net and name.startswith("convolution"):
        return 1 / math.sqrt(spec.delta_net.taps)
    if name == "embedding" and spec.num_experts and not spec.tied_head:
        # Otherwise attention soon makes all of a sequence's tokens alike, and they choose the same few experts.
        return math.sqrt(2 * spec.num_layers)
    return 1 / math.sqrt(spec.hidden_size)


def _tensors(spec: ModelSpec, dtype: str) -> dict[TensorKey, LazyTensor]:
    tensors, sizes = {}, spec.axis_sizes()
    for index, (key, axes) in enumerate(spec.tensors().items()):
        is_gain = key[1].endswith("norm") and key[2] == "weight"
        mean = 1 - spec.gain_offset_of(key[1]) if is_gain else 0
        noise = Noise("random weights", dtype, mean, _deviation(spec, key[1]))
        tensors[key] = LazyTensor.at(str(key), noise, dtype, index * _SHIFT_BYTES, [sizes[axis] for axis in axes])
    for name, is_shared in (("head", spec.tied_head), (f"{ENCODER}embedding", spec.encoder_layers)):
        if is_shared:
            tensors[None, name, "weight"] = tensors[None, "embedding", "weight"]
    return tensors
