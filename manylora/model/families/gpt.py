"""GPT-2, and GPTBigCode (StarCoder 1)."""

from dataclasses import replace

from manylora.model.families.family import ATTENTION, MLP, Family, Sizes, activation, sizes
from manylora.model.spec import ModelSpec
from manylora.protocol.fields import Fields

_NAMES = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
}


def _common(config: Fields, function: str) -> ModelSpec:
    spec = ModelSpec(
        **sizes(replace(config, aliases=_NAMES), Sizes(vocab=50257, hidden=768, layers=12, heads=12, positions=1024)),
        learned_positions=True,
        norm_epsilon=config.positive("layer_norm_epsilon", 1e-5),
        centred_norms=True,
        activation=activation(config, "activation_function", function),
        gated=False,
        biased=ATTENTION + MLP,
        tied_head=config.flag("tie_word_embeddings", True),
    )
    return spec if config.flag("scale_attn_weights", True) else spec.with_layers(attention_scale=1)


def _gpt2(config: Fields) -> ModelSpec:
    spec = _common(config, "gelu_new")
    if config.flag("scale_attn_by_inverse_layer_idx", False):
        return spec.with_layers(attention_scale=[layer.attention_scale / n for n, layer in enumerate(spec.layers, 1)])
    return spec


def _gpt_bigcode(config: Fields) -> ModelSpec:
    spec = _common(config, "gelu_pytorch_tanh")
    kv_heads = 1 if config.flag("multi_query", True) else spec.num_heads
    return replace(spec, num_kv_heads=kv_heads, qkv_groups=kv_heads)


_LAYER = "transformer.h.{layer}"
_PATHS = {
    "embedding": "transformer.wte",
    "positions": "transformer.wpe",
    "attention_norm": f"{_LAYER}.ln_1",
    **dict.fromkeys(("q", "k", "v"), f"{_LAYER}.attn.c_attn"),
    "o": f"{_LAYER}.attn.c_proj",
    "mlp_norm": f"{_LAYER}.ln_2",
    "up": f"{_LAYER}.mlp.c_fc",
    "down": f"{_LAYER}.mlp.c_proj",
    "final_norm": "transformer.ln_f",
    "head": "lm_head",
}

GPT2 = Family(_gpt2, lambda _: _PATHS, transposed=True)
GPT_BIGCODE = Family(_gpt_bigcode, lambda _: _PATHS)
