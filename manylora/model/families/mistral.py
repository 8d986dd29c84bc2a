"""Mistral, Mixtral and the two Ministrals. The text model of a Mistral 3 is a Mistral or a Ministral 3."""

from dataclasses import replace

from manylora.model.families.family import Family, Sizes
from manylora.model.families.layers import scaled_by_default, with_experts, with_rotary, with_windows
from manylora.model.families.llama import LAYER, PATHS, llama_like
from manylora.model.families.rotary import scaling_of, with_scaling
from manylora.model.spec import ModelSpec
from manylora.protocol.fields import Fields, number

_DEFAULTS = Sizes(vocab=32000, hidden=4096, ffn=14336, layers=32, heads=32, kv_heads=8, positions=131072)
_ORIGINAL, _GROWTH = "original_max_position_embeddings", "llama_4_scaling_beta"
_YARN = {"type": "yarn", "rope_theta": 1e6, "factor": 16, _ORIGINAL: 16384, "mscale": 1, "mscale_all_dim": 1}


def _mistral(config: Fields) -> ModelSpec:
    # transformers takes a Mistral that lists its layers' types for a Ministral, so one function reads both.
    return with_windows(config, with_rotary(config, llama_like(config, _DEFAULTS)), 4096, lambda _: True)


def _mixtral(config: Fields) -> ModelSpec:
    spec = with_windows(config, with_rotary(config, llama_like(config, _DEFAULTS, 1e-5), 1e6), 0)
    return with_experts(config, spec, 8, 2, spec.ffn_size)


def _ministral3(config: Fields) -> ModelSpec:
    spec = llama_like(config, replace(_DEFAULTS, vocab=131072, layers=34, head_size=128, positions=262144), 1e-5)
    scaling = scaling_of(scaled_by_default(config, _YARN | {_GROWTH: 0.1}))
    plain = {key: value for key, value in scaling.values.items() if key not in (_GROWTH, "max_position_embeddings")}
    spec = with_windows(config, with_rotary(with_scaling(config, plain), spec), 0)
    assert spec.layers[0].rotary is not None
    growth, period = number(scaling.label(_GROWTH), scaling.get(_GROWTH), 0), scaling.integer(_ORIGINAL)
    return spec.with_layers(rotary=replace(spec.layers[0].rotary, query_growth=growth, growth_period=period))


_EXPERTS = {
    "router": f"{LAYER}.block_sparse_moe.gate",
    "expert_gate": f"{LAYER}.block_sparse_moe.experts.{{expert}}.w1",
    "expert_down": f"{LAYER}.block_sparse_moe.experts.{{expert}}.w2",
    "expert_up": f"{LAYER}.block_sparse_moe.experts.{{expert}}.w3",
}

MISTRAL = Family(_mistral, lambda _: PATHS)
MIXTRAL = Family(_mixtral, lambda _: PATHS | _EXPERTS)
MINISTRAL3 = Family(_ministral3, lambda _: PATHS)
