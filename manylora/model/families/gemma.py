"""Gemma 1 and 2."""

from dataclasses import replace

from manylora.model.families.family import ATTENTION, Family, Sizes, activation, biases, optional, sizes
from manylora.model.families.layers import with_rotary, with_windows
from manylora.model.families.llama import LAYER, PATHS
from manylora.model.spec import ModelSpec
from manylora.protocol.fields import Fields, number


def _common(config: Fields, defaults: Sizes, function: str) -> ModelSpec:
    fields = sizes(config, replace(defaults, head_size=256))
    spec = ModelSpec(
        **fields,
        embedding_scale=fields["hidden_size"] ** 0.5,
        norm_epsilon=config.positive("rms_norm_eps", 1e-6),
        gain_offset=1,
        activation=function,
        biased=biases(config, "attention_bias", ATTENTION),
        tied_head=config.flag("tie_word_embeddings", True),
    )
    return with_rotary(config, spec)


def _gemma(config: Fields) -> ModelSpec:
    function = activation(config, "hidden_act", "gelu")  # the released configs say gelu, and mean its tanh form
    return _common(
        config,
        Sizes(vocab=256000, hidden=3072, ffn=24576, layers=28, heads=16, kv_heads=16, positions=8192),
        "gelu_tanh" if function == "gelu" else function,
    )


def _gemma2(config: Fields) -> ModelSpec:
    def cap(key: str, default: float) -> float:
        return number(config.label(key), optional(config, key, default), 0)

    function = activation(config, "hidden_activation", "gelu_pytorch_tanh")
    spec = _common(
        config, Sizes(vocab=256000, hidden=2304, ffn=9216, layers=26, heads=8, kv_heads=4, positions=8192), function
    )
    spec = with_windows(config, spec, 4096, lambda layer: layer % 2 == 0)
    return replace(
        spec.with_layers(attention_scale=config.positive("query_pre_attn_scalar", 256) ** -0.5),
        output_norms=True,
        attention_soft_cap=cap("attn_logit_softcapping", 50),
        logit_soft_cap=cap("final_logit_softcapping", 30),
    )


_MORE_NORMS = {
    "attention_output_norm": f"{LAYER}.post_attention_layernorm",
    "mlp_norm": f"{LAYER}.pre_feedforward_layernorm",
    "mlp_output_norm": f"{LAYER}.post_feedforward_layernorm",
}

GEMMA = Family(_gemma, lambda _: PATHS)
GEMMA2 = Family(_gemma2, lambda _: PATHS | _MORE_NORMS)
