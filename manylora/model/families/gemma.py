"""Gemma 1, 2 and 3."""

from dataclasses import replace

from manylora.model.families.family import ATTENTION, Family, Sizes, activation, biases, optional, sizes
from manylora.model.families.layers import layers_of_type, with_rotary, with_windows
from manylora.model.families.llama import HEAD_NORMS, LAYER, PATHS
from manylora.model.families.rotary import with_scaling
from manylora.model.spec import ModelSpec
from manylora.protocol.fields import Fields, number


def _common(config: Fields, defaults: Sizes, function: str) -> ModelSpec:
    fields = sizes(config, replace(defaults, head_size=256))
    return ModelSpec(
        **fields,
        embedding_scale=fields["hidden_size"] ** 0.5,
        norm_epsilon=config.positive("rms_norm_eps", 1e-6),
        gain_offset=1,
        activation=function,
        biased=biases(config, "attention_bias", ATTENTION),
        tied_head=config.flag("tie_word_embeddings", True),
    )


def _gemma(config: Fields) -> ModelSpec:
    function = activation(config, "hidden_act", "gelu")  # the released configs say gelu, and mean its tanh form
    default = Sizes(vocab=256000, hidden=3072, ffn=24576, layers=28, heads=16, kv_heads=16, positions=8192)
    return with_rotary(config, _common(config, default, "gelu_tanh" if function == "gelu" else function))


def _cap(config: Fields, key: str, default: float) -> float:
    return number(config.label(key), optional(config, key, default), 0)


def _with_output_norms(config: Fields, vocab: int, positions: int, logit_cap: float) -> ModelSpec:
    default = Sizes(vocab=vocab, hidden=2304, ffn=9216, layers=26, heads=8, kv_heads=4, positions=positions)
    spec = _common(config, default, activation(config, "hidden_activation", "gelu_pytorch_tanh"))
    spec = spec.with_layers(attention_scale=config.positive("query_pre_attn_scalar", 256) ** -0.5)
    return replace(spec, output_norms=True, logit_soft_cap=_cap(config, "final_logit_softcapping", logit_cap))


def _gemma2(config: Fields) -> ModelSpec:
    spec = with_rotary(config, _with_output_norms(config, 256000, 8192, 30))
    spec = with_windows(config, spec, 4096, lambda layer: layer % 2 == 0)
    return replace(spec, attention_soft_cap=_cap(config, "attn_logit_softcapping", 50))


def _gemma3(config: Fields) -> ModelSpec:
    """Sliding layers have rotary frequencies of their own, which `rope_scaling` leaves alone."""
    spec = replace(_with_output_norms(config, 262208, 131072, 0), head_norms=True)
    period = config.integer("sliding_window_pattern", 6)
    sliding = layers_of_type(config, spec, "sliding_attention", lambda layer: (layer + 1) % period > 0)
    by_type = config.section("rope_parameters")
    if by_type.values.keys() - {"full_attention", "sliding_attention"}:
        raise config.refuse("rope_parameters", "expected a section for full_attention and one for sliding_attention")
    scaling = {**by_type.section("full_attention").values, **config.section("rope_scaling").values}
    far = with_rotary(with_scaling(config, scaling), spec, 1e6)
    base = config.positive("rope_local_base_freq", 1e4)
    near = with_rotary(with_scaling(config, by_type.section("sliding_attention").values, rope_theta=base), spec)
    spec = spec.with_layers(rotary=[(near if each else far).layers[0].rotary for each in sliding])
    return with_windows(config, spec, 4096, sliding.__getitem__)


_MORE_NORMS = {
    "attention_output_norm": f"{LAYER}.post_attention_layernorm",
    "mlp_norm": f"{LAYER}.pre_feedforward_layernorm",
    "mlp_output_norm": f"{LAYER}.post_feedforward_layernorm",
}

GEMMA = Family(_gemma, lambda _: PATHS)
GEMMA2 = Family(_gemma2, lambda _: PATHS | _MORE_NORMS)
GEMMA3 = Family(_gemma3, lambda _: PATHS | _MORE_NORMS | HEAD_NORMS)
