"""Writes a model for transformers."""

import math
import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from manylora.errors import ManyLoraError
from manylora.formats.hf.multimodal import PROCESSOR_FILES, VISION, published_name
from manylora.formats.hf.stacks import StoredStack
from manylora.formats.merged import Merged
from manylora.formats.rescaled.evidence import as_config_fields
from manylora.formats.sites import Site, constants_of, sites_of
from manylora.model.families import FAMILIES, MULTIMODAL, parse_config
from manylora.model.spec import ENCODER
from manylora.protocol.fields import Fields
from manylora.storage.tensors import FLOAT_TYPES, LazyTensor
from manylora.storage.writing import Progress, Streamed, write_json, write_safetensors

_SHARD_BYTES = 5 * 10**9


class HfWriter:
    def __init__(self, merged: Merged, dtype: str, shards: int | None) -> None:
        self._merged = merged
        self._kept = {part: own for part, own in merged.model.unserved.items() if _are_floats(own)}
        self._config = _config(merged, dtype, is_text_only=VISION in merged.model.unserved.keys() - self._kept.keys())
        self._tensors = {published_name(name, self._config["model_type"]): t for name, t in _tensors(merged).items()}
        self._tensors |= {tensor.name: _copied(tensor) for own in self._kept.values() for tensor in own}
        self.size = sum(tensor.size for tensor in self._tensors.values())
        self._shards = shards or min(math.ceil(self.size / _SHARD_BYTES), len(self._tensors))
        if self._shards > len(self._tensors):
            raise ManyLoraError(f"the model has {len(self._tensors)} tensors, which cannot fill {shards} shards")

    def write(self, folder: Path, progress: Progress) -> list[str]:
        write_json(folder / "config.json", self._config)
        for name in ("generation_config.json", *(PROCESSOR_FILES if VISION in self._kept else ())):
            if (source := self._merged.model.folder) and (source / name).exists():
                shutil.copyfile(source / name, folder / name)
        self._write_weights(folder, progress)
        return [
            f"The output has the source's {part}, unchanged."
            if part in self._kept
            else f"The output goes without the source's {part}, whose quantised weights manylora does not read."
            for part in self._merged.model.unserved
        ]

    def _write_weights(self, folder: Path, progress: Progress) -> None:
        if self._shards == 1:
            write_safetensors(folder / "model.safetensors", self._tensors, progress)
            return
        files, shard, done = {}, 0, 0
        for index, (name, tensor) in enumerate(self._tensors.items()):
            is_full = done * self._shards >= shard * self.size
            if is_full or len(self._tensors) - index == self._shards - shard:  # no shard may stay empty
                shard += 1
            files[name], done = f"model-{shard:05}-of-{self._shards:05}.safetensors", done + tensor.size
        for file in dict.fromkeys(files.values()):
            own = {name: tensor for name, tensor in self._tensors.items() if files[name] == file}
            write_safetensors(folder / file, own, progress)
        index_values = {"metadata": {"total_size": self.size}, "weight_map": files}
        write_json(folder / "model.safetensors.index.json", index_values)


def _are_floats(tensors: list[LazyTensor]) -> bool:
    return all(tensor.dtype in FLOAT_TYPES for tensor in tensors)


def _copied(tensor: LazyTensor) -> Streamed:
    """Returns a tensor of any shape, as it is."""

    def pieces(own: LazyTensor) -> Iterator[Tensor]:
        if len(own.shape) > 2:
            for index in range(own.shape[0]):
                yield from pieces(own.item(index))
        elif all(own.shape):
            yield from Streamed.copying(own if own.shape else replace(own, shape=(1,), strides=(1,)), None).bands()

    return Streamed(tensor.shape, tensor.dtype, partial(pieces, tensor))


def _config(merged: Merged, dtype: str, *, is_text_only: bool) -> dict[str, Any]:
    spec, model = merged.spec, merged.model
    config = {key: value for key, value in (model.config or {}).items() if key not in ("_name_or_path", "auto_map")}
    types, tie = {"dtype": dtype, "torch_dtype": dtype}, {"tie_word_embeddings": spec.tied_head}
    if config.get("model_type") in MULTIMODAL:
        text = {"model_type": spec.family, **config["text_config"], "vocab_size": spec.vocab_size} | types | tie
        config = text if is_text_only else config | {"text_config": text} | types | tie
    else:
        config |= {"vocab_size": spec.vocab_size} | types | (tie if spec.tied_head != model.spec.tied_head else {})
    config |= as_config_fields(model.rescaling)
    if not model.config or parse_config(Fields(config, "config.json")) != spec:
        untied = " with an untied head" if spec.tied_head != model.spec.tied_head else ""
        raise ManyLoraError(
            f"no model of transformers' has exactly the options of {model.names[0]}{untied}; "
            "manylora can serve it as it is"
        )
    return config


def _tensors(merged: Merged) -> dict[str, Streamed]:
    spec, keys, tensors = merged.spec, set(merged.keys), {}
    has_stacks = FAMILIES[spec.family].interleaves_experts  # transformers reads such experts in no other form
    for site in sites_of(spec).values():
        if has_stacks and "." in site.name:
            continue
        for kind in ("weight", "bias"):
            if (key := (site.layer, site.name, kind)) not in keys or (key[1:] == ("head", "weight") and spec.tied_head):
                continue
            shape, rows = site.shape if kind == "weight" else site.shape[:1], partial(_fused, merged, site, kind)
            if FAMILIES[spec.family].transposed and site.layer is not None and len(shape) == 2:
                shape, rows = shape[::-1], partial(_transposed, merged, site, kind)
            tensors[f"{site.path}.{kind}"] = Streamed(shape, merged.dtype(key), rows)
    for site in constants_of(spec).values():
        shape = (site.shape[0], 1, *site.columns) if site.columns else site.shape  # a matrix is a Conv1d's
        dtype = merged.dtype((site.layer, site.name, "weight"))
        tensors[site.path] = Streamed(shape, dtype, partial(_fused, merged, site, "weight"))
    for layer, modules in product(range(spec.num_layers if has_stacks else 0), [("gate", "up"), ("down",)]):
        for kind, suffix in (("weight", ""), ("bias", "_bias")):
            stack = StoredStack(layer, modules, suffix)
            outputs, inputs = stack.matrix_shape(spec)
            shape = (spec.num_experts, outputs) if suffix else (spec.num_experts, inputs, outputs)
            dtype = merged.dtype((layer, f"{modules[0]}.0", kind))
            tensors[stack.name] = Streamed(shape, dtype, partial(_interleaved, merged, stack, kind))
    return _with_shared_table(merged, tensors) if spec.encoder_layers else tensors


def _interleaved(merged: Merged, stack: StoredStack, kind: str) -> Iterator[Tensor]:
    """Yields each expert's weight or bias with its outputs last, where those of the modules alternate."""
    for suffix in merged.spec.expert_suffixes:
        parts = [torch.cat([*merged.stream((stack.layer, name + suffix, kind))]).float() for name in stack.modules]
        yield torch.stack(parts, 1).flatten(0, 1).movedim(0, -1)


def _with_shared_table(merged: Merged, tensors: dict[str, Streamed]) -> dict[str, Streamed]:
    """Renames an encoder-decoder's embedding to `shared`, and BART's head bias to `final_logits_bias`."""
    base, table = merged.model.tensors, f"{ENCODER}embedding"
    if base[None, table, "weight"] == base[None, "embedding", "weight"] and not merged.is_like_embedding(table):
        raise ManyLoraError("the encoder's embed_tokens and the decoder's would differ, and transformers shares them")
    sides = [name for name in tensors if name.endswith("embed_tokens.weight")]
    tensors[re.sub(r"(en|de)coder\.embed_tokens", "shared", sides[0])] = tensors[sides[0]]
    if bias := tensors.pop("lm_head.bias", None):
        tensors["final_logits_bias"] = replace(bias, shape=(1, *bias.shape))
    is_shared = merged.spec.tied_head and merged.is_like_embedding(table)
    return {name: tensor for name, tensor in tensors.items() if name not in sides or not is_shared}


def _fused(merged: Merged, site: Site, kind: str) -> Iterator[Tensor]:
    groups = site.groups if len(site.modules) > 1 else 1
    for group in range(groups):
        for module, size in zip(site.modules, site.sizes, strict=True):
            yield from merged.stream((*module, kind), range(group * size // groups, (group + 1) * size // groups))


def _transposed(merged: Merged, site: Site, kind: str) -> Iterator[Tensor]:
    yield torch.cat([band.float() for band in _fused(merged, site, kind)]).T
