"""Writes a model for transformers."""

import math
import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from manylora.errors import ManyLoraError
from manylora.formats.merged import Merged
from manylora.formats.rescaled.evidence import as_config_fields
from manylora.formats.sites import Site, sites_of
from manylora.model.families import FAMILIES, parse_config
from manylora.model.spec import ENCODER
from manylora.protocol.fields import Fields
from manylora.storage.writing import Progress, Streamed, write_json, write_safetensors

_SHARD_BYTES = 5 * 10**9


class HfWriter:
    def __init__(self, merged: Merged, dtype: str, shards: int | None) -> None:
        self._merged = merged
        self._config = _config(merged, dtype)
        self._tensors = _tensors(merged)
        self.size = sum(tensor.size for tensor in self._tensors.values())
        self._shards = shards or min(math.ceil(self.size / _SHARD_BYTES), len(self._tensors))
        if self._shards > len(self._tensors):
            raise ManyLoraError(f"the model has {len(self._tensors)} tensors, which cannot fill {shards} shards")

    def write(self, folder: Path, progress: Progress) -> list[str]:
        write_json(folder / "config.json", self._config)
        if (source := self._merged.model.folder) and (source / "generation_config.json").exists():
            shutil.copyfile(source / "generation_config.json", folder / "generation_config.json")
        if self._shards == 1:
            write_safetensors(folder / "model.safetensors", self._tensors, progress)
            return []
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
        return []


def _config(merged: Merged, dtype: str) -> dict[str, Any]:
    spec, model = merged.spec, merged.model
    config = {key: value for key, value in (model.config or {}).items() if key not in ("_name_or_path", "auto_map")}
    config |= {"vocab_size": spec.vocab_size, "dtype": dtype, "torch_dtype": dtype} | as_config_fields(model.rescaling)
    if spec.tied_head != model.spec.tied_head:
        config["tie_word_embeddings"] = False
    if not model.config or parse_config(Fields(config, "config.json")) != spec:
        untied = " with an untied head" if spec.tied_head != model.spec.tied_head else ""
        raise ManyLoraError(
            f"no model of transformers' has exactly the options of {model.names[0]}{untied}; "
            "manylora can serve it as it is"
        )
    return config


def _tensors(merged: Merged) -> dict[str, Streamed]:
    spec, keys, tensors = merged.spec, set(merged.keys), {}
    for site in sites_of(spec).values():
        for kind in ("weight", "bias"):
            if (key := (site.layer, site.name, kind)) not in keys or (key[1:] == ("head", "weight") and spec.tied_head):
                continue
            shape, rows = site.shape if kind == "weight" else site.shape[:1], partial(_fused, merged, site, kind)
            if FAMILIES[spec.family].transposed and site.layer is not None and len(shape) == 2:
                shape, rows = shape[::-1], partial(_transposed, merged, site, kind)
            tensors[f"{site.path}.{kind}"] = Streamed(shape, merged.dtype(key), rows)
    return _with_shared_table(merged, tensors) if spec.encoder_layers else tensors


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
