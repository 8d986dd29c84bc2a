"""Qwen 2 (with 2.5) and 3."""

from dataclasses import replace

from manylora.model.families.family import ATTENTION, Family, Sizes, biases
from manylora.model.families.layers import with_rotary, with_windows
from manylora.model.families.llama import LAYER, PATHS, llama_like
from manylora.model.spec import ModelSpec
from manylora.protocol.fields import Fields

_DEFAULTS = Sizes(vocab=151936, hidden=4096, ffn=22016, layers=32, heads=32, kv_heads=32, positions=32768)


def _qwen2(config: Fields, head_size: int = 0) -> ModelSpec:
    spec = with_rotary(config, llama_like(config, replace(_DEFAULTS, head_size=head_size)))
    spec = replace(spec, biased=("q", "k", "v"))
    # The window's fields are read even if it is off, since a field that is set and unread is refused.
    first_sliding = config.integer("max_window_layers", 28, low=0)
    sliding = with_windows(config, spec, 4096, lambda layer: layer >= first_sliding)
    return sliding if config.flag("use_sliding_window", False) else spec


def _qwen3(config: Fields) -> ModelSpec:
    return replace(_qwen2(config, 128), biased=biases(config, "attention_bias", ATTENTION), head_norms=True)


QWEN2 = Family(_qwen2, lambda _: PATHS)
QWEN3 = Family(_qwen3, lambda _: PATHS | {norm: f"{LAYER}.self_attn.{norm}" for norm in ("q_norm", "k_norm")})
