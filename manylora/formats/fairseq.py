"""Reads the translation model of TensorRT-LLM's language adapter example, which has an adapter for every language.

The folder is either fairseq's (config.ini and model.pt) or the output of TensorRT-LLM's converter (encoder/ and
decoder/).
"""

import configparser
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from manylora.errors import ManyLoraError, show, some
from manylora.formats.adapterhub import bottleneck_of
from manylora.formats.candidate import Candidate
from manylora.formats.canonical import Adapter, Changes, Checkpoint
from manylora.formats.hf.tensor_names import name_tensors
from manylora.formats.sites import unwrapped
from manylora.model.families import parse_config
from manylora.model.spec import ModelSpec
from manylora.protocol.fields import Fields
from manylora.storage.containers import open_tensors
from manylora.storage.files import MAX_JSON_BYTES, read_json, reading
from manylora.storage.tensors import LazyTensor, commonest_type

_SIDES = ("encoder", "decoder")
_START_AND_END = 2  # the token that both starts and ends a translation
_FIRST_POSITION = 2  # fairseq numbers positions from its padding token's id plus 1
_LANGUAGE = re.compile(r"(?:en|de)coder\.layers\.\d+\.adapter\.(.+)\.fc[12]\.(?:weight|bias)")
_FLAG = re.compile(r"(no|has|is)_.*|.*normalize_before|layernorm_embedding|rescale_before_lm_head")
_CONVERTED_NAMES = {
    r"^transformer\.vocab_embedding": "embed_tokens",
    r"^transformer\.position_embedding": "embed_positions",
    r"^transformer\.ln_f": "layer_norm",
    r"^transformer\.": "",
    r"^lm_head": "output_projection",
    r"\.(self_)?attention_layernorm": ".self_attn_layer_norm",
    r"\.cross_attention_layernorm": ".encoder_attn_layer_norm",
    r"\.mlp_layernorm": ".final_layer_norm",
    r"\.(self_)?attention\.": ".self_attn.",
    r"\.cross_attention\.": ".encoder_attn.",
    r"\.dense\.": ".out_proj.",
    r"\.fc\.": ".fc1.",
    r"\.proj\.": ".fc2.",
}


def recognises(candidate: Candidate) -> bool:
    folder = candidate.path
    return (folder / "config.ini").is_file() or all((folder / side / "config.json").is_file() for side in _SIDES)


def open_fairseq(candidate: Candidate) -> Checkpoint:
    folder = candidate.folder
    sides, found, languages = (_read_source if (folder / "config.ini").exists() else _read_converted)(folder)
    spec = _spec(sides, found)
    for side in _SIDES:
        found.setdefault(f"{side}.embed_positions.weight", _sinusoids(spec))
    if head := found.pop("decoder.output_projection.weight", None):
        found["lm_head.weight"] = head
    adapters = {language: _take_language(folder, found, spec, language) for language in languages}
    tensors = name_tensors(folder, spec, [replace(tensor, name=name) for name, tensor in found.items()])
    return Checkpoint(
        folder=folder,
        names=(str(folder),),
        spec=spec,
        tensors=tensors,
        dtype=commonest_type(tensors.values()),
        eos_token_ids=(_START_AND_END,),
        languages=adapters,
        format="fairseq",
    )


def _spec(sides: list[Fields], found: dict[str, LazyTensor]) -> ModelSpec:
    """Builds the spec from the encoder's and the decoder's fields, which have the names that the converter uses."""
    encoder, decoder = sides
    for key in encoder.values.keys() & decoder.values.keys() - {"num_hidden_layers", "residual_scaling"}:
        if encoder.get(key) != decoder.get(key):
            raise decoder.refuse(key, f"the encoder's is {show(encoder.get(key))}, and the two must be equal")
    for key, needed in (
        ("layernorm_type", 0),
        ("gated_act", False),
        ("has_position_embedding", True),
        ("q_scaling", 1),
    ):
        if decoder.get(key, needed) != needed:
            raise decoder.refuse(key, f"manylora serves this model only with {needed}")
    if decoder.get("relative_attention") or decoder.get("rescale_before_lm_head"):
        raise ManyLoraError(f"{decoder.origin} is of a T5 model; give manylora the files that it was converted from")
    as_bart: dict[str, Any] = {
        "model_type": "bart",
        "d_model": decoder.integer("hidden_size"),
        "vocab_size": decoder.integer("vocab_size"),
        "max_position_embeddings": decoder.integer("max_position_embeddings"),
        "activation_function": decoder.get("hidden_act"),
        "scale_embedding": decoder.flag("has_embedding_scale", True),
        "head_dim": decoder.get("head_size"),
    }
    for name, side in zip(_SIDES, sides, strict=True):
        as_bart[f"{name}_layers"] = side.integer("num_hidden_layers")
        as_bart[f"{name}_ffn_dim"] = side.integer("intermediate_size")
        as_bart[f"{name}_attention_heads"] = side.integer("num_attention_heads")
    spec = parse_config(Fields(as_bart, decoder.origin))
    scales = [side.positive("residual_scaling", 1) for side in sides for _ in range(side.integer("num_hidden_layers"))]
    return replace(
        spec.with_layers(residual_scale=scales),
        start_token=_START_AND_END,
        biased=tuple(name for name in spec.biased if name != "head"),
        position_offset=0,
        norm_epsilon=decoder.positive("norm_epsilon", 1e-5),
        post_norms=decoder.integer("layernorm_position", low=0, high=1) == 1,
        embedding_norm=decoder.flag("has_embedding_layernorm", "decoder.layernorm_embedding.weight" in found),
        final_norm=decoder.flag("has_model_final_layernorm", "decoder.layer_norm.weight" in found),
        language_norm="decoder.layers.0.adapter_layer_norm.weight" in found,
    )


def _sinusoids(spec: ModelSpec) -> LazyTensor:
    half = spec.hidden_size // 2
    frequencies = torch.exp(torch.arange(half) * -(math.log(10000) / max(half - 1, 1)))
    angles = (torch.arange(spec.max_positions) + _FIRST_POSITION)[:, None] * frequencies
    table = torch.nn.functional.pad(torch.cat([angles.sin(), angles.cos()], 1), (0, spec.hidden_size % 2))
    return LazyTensor.holding("positions", "fairseq's sinusoids", table)


def _take_language(folder: Path, found: dict[str, LazyTensor], spec: ModelSpec, language: str) -> Adapter:
    bottlenecks = []
    for layer in range(spec.num_layers):
        side, number = ("encoder", layer) if layer < spec.encoder_layers else ("decoder", layer - spec.encoder_layers)
        stem = f"{side}.layers.{number}.adapter.{language}"
        keys = [f"{stem}.{part}.{kind}" for part in ("fc1", "fc2") for kind in ("weight", "bias")]
        needed = [*keys, f"{side}.layers.{number}.adapter_layer_norm.weight"]
        if missing := [key for key in needed if key not in found]:
            raise ManyLoraError(f"{folder}: the language {show(language)} lacks {some(missing)}")
        tensors = [found.pop(key) for key in keys]
        bottlenecks.append(bottleneck_of((layer, "language"), tensors, spec.hidden_size, spec.activation, 1))
    return Adapter(changes=Changes(vocab_size=spec.vocab_size, bottlenecks=tuple(bottlenecks)))


def _read_source(folder: Path) -> tuple[list[Fields], dict[str, LazyTensor], list[str]]:
    """Reads fairseq's files. They do not order the languages, so these are sorted, as the converter's list is."""
    sections = _read_ini(folder / "config.ini")
    file = folder / ("model.safetensors" if (folder / "model.safetensors").exists() else "model.pt")
    found = {}
    for key, tensor in open_tensors(file).items():
        name = unwrapped(key).replace(".mlp.fc", ".fc").replace("embed_tokens.weight_", "embed_tokens.weight")
        if not name.endswith((".version", "._float_tensor")):
            found[name] = tensor
    languages = sorted({match[1] for name in found if (match := _LANGUAGE.fullmatch(name))})
    sides = []
    for side in _SIDES:
        own = sections.section(side)
        if own.integer("adapter_langs", len(languages), low=0) != len(languages):
            raise own.refuse("adapter_langs", f"{file.name} holds {len(languages)} languages: {some(languages)}")
        own.choice("layernorm_type", "LayerNorm", ["LayerNorm"])
        values = {
            "num_hidden_layers": own.integer(f"{side}_layers"),
            "num_attention_heads": own.integer(f"{side}_attention_heads"),
            "hidden_size": own.integer(f"{side}_embed_dim"),
            "intermediate_size": own.integer(f"{side}_ffn_embed_dim"),
            "max_position_embeddings": own.integer("max_source_positions", 1024, high=2**16),
            "has_position_embedding": not own.flag("no_token_positional_embeddings", False),
            "has_embedding_scale": not own.flag("no_scale_embedding", False),
            "layernorm_position": int(not own.flag(f"{side}_normalize_before", False)),
            "hidden_act": own.get("activation_fn", "relu"),
            "head_size": own.get("d_kv"),
            "norm_epsilon": own.get("layer_norm_epsilon"),
            "gated_act": own.get("is_gated_act"),
            "has_embedding_layernorm": own.get("layernorm_embedding"),
            **{key: own.get(key) for key in ("vocab_size", "q_scaling", "residual_scaling", "rescale_before_lm_head")},
            "has_model_final_layernorm": own.get("has_model_final_layernorm"),
        }
        sides.append(Fields({key: value for key, value in values.items() if value is not None}, own.origin))
    return sides, found, languages


def _read_ini(file: Path) -> Fields:
    def typed(key: str, text: str) -> object:
        if _FLAG.fullmatch(key):
            return parser.BOOLEAN_STATES.get(text.lower(), text)
        for kind in (int, float):
            try:
                return kind(text)
            except ValueError:
                continue
        return None if text == "None" else text

    parser = configparser.ConfigParser(interpolation=None)
    with reading(file), file.open("rb") as handle:
        data = handle.read(MAX_JSON_BYTES)
    try:
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        parser.read_file(data.decode(encoding).splitlines(), file.name)
    except (configparser.Error, UnicodeError) as error:
        raise ManyLoraError(f"{file} is not a valid INI file: {' '.join(str(error).split())[:200]}") from None
    return Fields({name: {key: typed(key, text) for key, text in parser[name].items()} for name in parser}, str(file))


def _read_converted(folder: Path) -> tuple[list[Fields], dict[str, LazyTensor], list[str]]:
    sides, found = [], dict[str, LazyTensor]()
    configs = [read_json(folder / side / "config.json") for side in _SIDES]
    languages = [str(name) for name in configs[0].section("language_adapter_config").listed("language_list")]
    for side, config in zip(_SIDES, configs, strict=True):
        config.choice("model_type", "language_adapter", ["language_adapter", "nmt"])
        if config.section("mapping").integer("world_size", 1) > 1:
            raise config.refuse("mapping", "convert it for one rank, or give the source; manylora shards it by itself")
        if config.section("language_adapter_config").listed("language_list") != languages:
            raise config.refuse("language_adapter_config", "expected the same language_list as the encoder's")
        own_only = ("architecture", "language_adapter_config", "logits_dtype")
        sides.append(Fields({key: value for key, value in config.values.items() if key not in own_only}, config.origin))
        for name, tensor in open_tensors(folder / side / "rank0.safetensors").items():
            for pattern, replacement in _CONVERTED_NAMES.items():
                name = re.sub(pattern, replacement, name)
            found |= _unstacked(f"{side}.{name.replace('.mlp.fc', '.fc')}", tensor, languages)
    return sides, found, languages


def _unstacked(name: str, tensor: LazyTensor, languages: list[str]) -> dict[str, LazyTensor]:
    rows = tensor.shape[0] if tensor.shape else 0
    if ".qkv." in name and rows and not rows % 3:
        parts = zip("qkv", tensor.unfuse([rows // 3] * 3, 1), strict=True)
        return {name.replace(".qkv.", f".{kind}_proj."): part for kind, part in parts}
    if ".adapter.layers." in name and rows == len(languages):
        return {name.replace(".adapter.layers.", f".adapter.{own}."): tensor.item(i) for i, own in enumerate(languages)}
    return {name: tensor}
