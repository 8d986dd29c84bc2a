"""gpt-oss: attention sinks, alternating windows, and experts with biases and a clamped activation."""

from dataclasses import replace

from manylora.model.families.family import ATTENTION, MLP, Family, Sizes, biases
from manylora.model.families.layers import scaled_by_default, with_experts, with_rotary, with_windows
from manylora.model.families.llama import EXPERTS, LAYER, PATHS, llama_like
from manylora.model.spec import ModelSpec
from manylora.protocol.fields import Fields

_DEFAULTS = Sizes(vocab=201088, hidden=2880, ffn=2880, layers=36, heads=64, kv_heads=8, head_size=64, positions=131072)
_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


def _parse(config: Fields) -> ModelSpec:
    for key, value in (("swiglu_alpha", 1.702), ("swiglu_limit", 7)):
        if config.get(key, value) != value:
            raise config.refuse(key, f"manylora's kernels have {value}")
    spec = with_rotary(scaled_by_default(config, _YARN), llama_like(config, _DEFAULTS, 1e-5), 150000)
    spec = with_windows(config, spec, 128, lambda layer: layer % 2 == 0)
    return replace(
        with_experts(config, spec, 128, 4, spec.ffn_size),
        activation="clamped_swiglu",
        attention_sinks=True,
        biased=(*biases(config, "attention_bias", ATTENTION, True), *MLP, "router"),
    )


_PATHS = PATHS | EXPERTS | {"router": f"{LAYER}.mlp.router", "sinks": f"{LAYER}.self_attn.sinks"}

GPT_OSS = Family(_parse, lambda _: _PATHS, interleaves_experts=True)
