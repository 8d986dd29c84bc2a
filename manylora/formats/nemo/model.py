"""Reads a NeMo base model: Megatron's tensor names, fused rows, padded vocabulary and tokenizer."""

import re
from dataclasses import replace
from pathlib import Path

from manylora.errors import ManyLoraError, show, some
from manylora.formats.canonical import Checkpoint
from manylora.formats.derived import shifted
from manylora.formats.described import Described
from manylora.formats.nemo.config import CONFIG_FILE, gain_offset, parse
from manylora.formats.nemo.weights import Weights, join_halves
from manylora.formats.tokenizer_files import TokenizerFiles
from manylora.formats.vocabularies import count_tokens, from_gpt2_files, from_model_file, open_tokenizer, special_ids
from manylora.model.spec import ModelSpec, TensorKey
from manylora.protocol.fields import Fields
from manylora.storage.archives import Member
from manylora.storage.tensors import LazyTensor, commonest_type

# For each of our names: Megatron-core's, then the legacy ones.
_NAMES = {
    "embedding": ("embedding.word_embeddings",),
    "positions": ("embedding.position_embeddings",),
    "attention_norm": ("self_attention.linear_qkv.layer_norm", "input_layernorm"),
    "qkv": ("self_attention.linear_qkv", "self_attention.query_key_value"),
    "o": ("self_attention.linear_proj", "self_attention.dense"),
    "mlp_norm": (
        "mlp.linear_fc1.layer_norm",
        "pre_mlp_layernorm",
        "post_attention_layernorm",
        "post_self_attn_layernorm",
    ),
    "gate_up": ("mlp.linear_fc1", "mlp.dense_h_to_4h"),
    "up": ("mlp.dense_h_to_4h_2",),
    "down": ("mlp.linear_fc2", "mlp.dense_4h_to_h"),
    "router": ("mlp.router",),
    "final_norm": ("final_layernorm",),
    "head": ("output_layer", "word_embeddings"),
}
_OURS = {theirs: ours for ours, names in _NAMES.items() for theirs in names}
_KEY = re.compile(r"(mlp\.experts\.local_experts(?P<expert>\.\d+)\.)?(?P<path>.*)[._](?P<kind>weight|bias)")
_BY_CONFIG = f"{CONFIG_FILE} calls for {{}}"
_MOST_PADDING = 8192


def read_model(
    path: Path, members: dict[str, Member], config: Fields, weights: Weights, facts: Described
) -> Checkpoint:
    spec, _ = parse(config, 1, renormalize_router=facts.renormalize_router)
    tensors = _name_tensors(path, weights, spec)
    embedding, head = ((None, name, "weight") for name in ("embedding", "head"))
    if spec.tied_head and embedding in tensors:
        tensors.setdefault(head, tensors[embedding])
    expected = spec.tensors()
    if missing := [key for key in expected if key not in tensors]:
        names = (f"{name} {kind}{'' if layer is None else f' of layer {layer}'}" for layer, name, kind in missing)
        raise ManyLoraError(f"{path}: {CONFIG_FILE} calls for tensors that the weights lack: {some(names)}")
    if unused := [tensor.name for key, tensor in tensors.items() if key not in expected]:
        raise ManyLoraError(f"{path}: the weights hold tensors that {CONFIG_FILE} has no use for: {some(unused)}")
    padded = replace(spec, vocab_size=max((*tensors[embedding].shape, 1)[0], 1))
    for key, axes in expected.items():
        tensors[key].require(padded.shape(axes), _BY_CONFIG)
        if len(axes) == 1 and key[1].endswith("norm") and key[2] == "weight":
            tensors[key] = shifted(tensors[key], gain_offset(config) - spec.gain_offset)

    own = config.section("tokenizer")
    tokenizer = open_tokenizer(facts.tokenizer) if facts.tokenizer else _tokenizer(path, members, own, spec)
    size = _vocab_size(config, tokenizer, tensors[embedding], tensors[head])
    tensors |= {key: tensors[key].rows(0, size) for key in (embedding, head)}
    spec, theirs = parse(config, size, renormalize_router=facts.renormalize_router)
    special = special_ids(tokenizer)
    padding = padded.vocab_size - size
    return Checkpoint(
        names=(str(facts), str(path)),
        spec=spec,
        tensors=tensors,
        dtype=commonest_type(tensors.values()),
        eos_token_ids=tuple(special.get("eos_token_id", ())),
        config=theirs and {"bos_token_id": None, "eos_token_id": None} | theirs | special,
        tokenizer=tokenizer,
        tokenizer_name=str(own.get("type")) if own.get("library") == "huggingface" and own.get("type") else None,
        format="nemo",
        notes=(f"The last {padding} rows of its vocabulary are padding.",) if padding > 0 else (),
    )


def _name_tensors(path: Path, weights: Weights, spec: ModelSpec) -> dict[TensorKey, LazyTensor]:
    tensors: dict[TensorKey, LazyTensor] = {}
    for (layer, name), shards in weights.shards.items():
        key = _KEY.fullmatch(name)
        if not key or not (ours := _OURS.get(f"mlp.{key['path']}" if key["expert"] else key["path"])):
            raise ManyLoraError(f"{path}: the weights hold {show(shards[0].name)}, which {CONFIG_FILE} has no use for")
        kind = key["kind"]
        if ours == "qkv":
            sizes = [spec.axis_size(axis) for axis in ("q", "kv", "kv")]
            shape = (sum(sizes), spec.hidden_size) if kind == "weight" else (sum(sizes),)
            fused = LazyTensor.joining(shards, 0).require(shape, _BY_CONFIG)
            parts = dict(zip("qkv", fused.unfuse(sizes, spec.num_kv_heads), strict=True))
        elif ours == "gate_up" and spec.gated and (layer, f"mlp.dense_h_to_4h_2.{kind}") not in weights.shards:
            parts = dict(zip(("gate", "up"), join_halves(shards), strict=True))
        elif ours in ("gate_up", "up", "embedding", "head"):
            parts = {spec.mlp_inputs[0] if ours == "gate_up" else ours: LazyTensor.joining(shards, 0)}
        else:
            parts = {ours: LazyTensor.joining(shards, 1) if ours in ("o", "down") and kind == "weight" else shards[0]}
        for module, part in parts.items():
            if tensors.setdefault((layer, module + (key["expert"] or ""), kind), part) is not part:
                raise ManyLoraError(f"{part.label} repeats another tensor of the checkpoint")
    return tensors


def _tokenizer(path: Path, members: dict[str, Member], own: Fields, spec: ModelSpec) -> TokenizerFiles | None:
    def read(*keys: str) -> bytes | None:
        names = (Path(str(own.get(key)).removeprefix("nemo:")).name for key in keys if own.get(key))
        return next((members[name].read() for name in names if name in members), None)

    if own.get("library") in ("huggingface", "tiktoken"):
        return None
    if model := read("model", "tokenizer_model"):
        return from_model_file(path, model, adds_bos=not spec.centred_norms)  # as each family does in transformers
    vocabulary, merges = read("vocab_file"), read("merge_file", "merges_file")
    return from_gpt2_files(path, vocabulary, merges) if vocabulary and merges else None


def _vocab_size(config: Fields, tokenizer: TokenizerFiles | None, *tables: LazyTensor) -> int:
    """Returns the size without padding: the tokenizer's if it rounds up to the rows, else up to the last used row."""
    rows, unit = tables[0].shape[0], config.integer("make_vocab_size_divisible_by", 128)
    known = config.integer("override_vocab_size", count_tokens(tokenizer) if tokenizer else 0, low=0)
    sizes = {config.integer("tensor_model_parallel_size", 1), 1, 2, 4, 8}  # training's TP may not be the config's
    if any(rows == known + -known % (unit * tp) for tp in sizes):
        return known
    last = range(max(rows - _MOST_PADDING, 0), rows)
    used = (tables[0].read(last).any(1) | tables[1].read(last).any(1)).nonzero()
    return max(last.start + 1 + int(used[-1]), min(known, rows)) if len(used) else rows
