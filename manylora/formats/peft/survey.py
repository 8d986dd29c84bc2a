"""Works out what PEFT's keys say without a base model, to describe an adapter or to convert it without one."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from manylora.errors import ManyLoraError
from manylora.formats.peft.keys import split_key
from manylora.formats.sites import model_path, unwrapped
from manylora.formats.stored import Entry
from manylora.model.spec import Module
from manylora.storage.tensors import LazyTensor

_IN_LAYER = re.compile(
    r"(layers|h)\.(?P<layer>\d{1,9})\.(?P<block>\w+)(\.experts\.(?P<expert>\d{1,9}))?\.(?P<name>\w+)"
)
_ATTENTION = {
    **{f"{name}_proj": name for name in ("q", "k", "v", "o", "qkv")},
    "query_key_value": "qkv",
    "c_attn": "qkv",
    "dense": "o",
    "c_proj": "o",
}
_MLP = {
    **{f"{name}_proj": name for name in ("gate", "up", "down", "gate_up")},
    "c_fc": "up",
    "c_proj": "down",
    "dense_h_to_4h": "up",
    "dense_4h_to_h": "down",
    "w1": "gate",
    "w3": "up",
    "w2": "down",
    "gate": "router",
    "router": "router",
}
_BLOCKS = {**dict.fromkeys(("self_attn", "attn", "self_attention"), _ATTENTION), "mlp": _MLP, "block_sparse_moe": _MLP}
UNGATED_NAMES = ("c_fc", "dense_h_to_4h")  # Nemotron's MLP has no gate either, but it has Llama's names
END_NAMES = {"embed_tokens": "embedding", "wte": "embedding", "word_embeddings": "embedding", "lm_head": "head"}


@dataclass(frozen=True)
class SavedPair:
    path: str  # in transformers' model
    module: Module
    a: LazyTensor
    b: LazyTensor


def _module(path: str) -> Module:
    if found := _IN_LAYER.fullmatch(unwrapped(path)):
        name = _BLOCKS.get(found["block"], {}).get(found["name"], "")
        return int(found["layer"]), f"{name}.{int(found['expert'])}" if name and found["expert"] else name
    layer = re.search(r"\.(\d{1,9})\.", path)
    return int(layer[1]) if layer else None, END_NAMES.get(unwrapped(path), "")


def survey(tensors: dict[str, LazyTensor]) -> tuple[list[SavedPair], list[LazyTensor]]:
    """Returns the pairs of LoRA factors, and all the other tensors."""
    halves: dict[str, dict[str, LazyTensor]] = {}
    for name, tensor in tensors.items():
        path, role = split_key(name)
        if role in ("A", "B") and len(tensor.shape) == 2:
            halves.setdefault(model_path(path), {}).setdefault(role, tensor)
    pairs = [SavedPair(path, _module(path), own["A"], own["B"]) for path, own in halves.items() if len(own) == 2]
    paired = {tensor.name for pair in pairs for tensor in (pair.a, pair.b)}
    return pairs, [tensor for tensor in tensors.values() if tensor.name not in paired]


def entries_of(pairs: list[SavedPair], scale: Callable[[str, int], float | None]) -> list[Entry]:
    entries = []
    for pair in pairs:
        name, rank, known = pair.path.removesuffix(".base_layer").rpartition(".")[2], pair.a.shape[0], None
        with suppress(ManyLoraError, ZeroDivisionError):  # the rank of stacked experts depends on the base
            known = scale(pair.path, rank)
        entries.append(Entry(name, pair.module, rank, known))
    return entries
