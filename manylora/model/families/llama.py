"""Llama, and the families that differ from it by a few options. SmolLM2 is a Llama."""

from dataclasses import replace

from manylora.model.families.family import ATTENTION, MLP, Family, Sizes, activation, biases, optional, sizes
from manylora.model.families.layers import with_rotary, with_windows
from manylora.model.spec import ModelSpec
from manylora.protocol.fields import Fields

LAYER = "model.layers.{layer}"
PATHS = {
    "embedding": "model.embed_tokens",
    "attention_norm": f"{LAYER}.input_layernorm",
    **{module: f"{LAYER}.self_attn.{module}_proj" for module in ATTENTION},
    "mlp_norm": f"{LAYER}.post_attention_layernorm",
    **{module: f"{LAYER}.mlp.{module}_proj" for module in MLP},
    "final_norm": "model.norm",
    "head": "lm_head",
}
HEAD_NORMS = {norm: f"{LAYER}.self_attn.{norm}" for norm in ("q_norm", "k_norm")}
EXPERTS = {f"expert_{module}": f"{LAYER}.mlp.experts.{{expert}}.{module}_proj" for module in MLP}


def llama_like(config: Fields, default: Sizes, epsilon: float = 1e-6, *, tied: bool = False) -> ModelSpec:
    """Returns a spec with RMSNorm and a gated MLP, and as yet no biases and no positions."""
    return ModelSpec(
        **sizes(config, default),
        norm_epsilon=config.positive("rms_norm_eps", epsilon),
        activation=activation(config, "hidden_act", "silu"),
        tied_head=config.flag("tie_word_embeddings", tied),
    )


def _biases(config: Fields) -> tuple[str, ...]:
    return biases(config, "attention_bias", ATTENTION) + biases(config, "mlp_bias", MLP)


def _llama(config: Fields) -> ModelSpec:
    spec = llama_like(config, Sizes(vocab=32000, hidden=4096, ffn=11008, layers=32, heads=32, positions=2048))
    return replace(with_rotary(config, spec), biased=_biases(config))


def _granite(config: Fields) -> ModelSpec:
    return replace(
        _llama(config).with_layers(attention_scale=config.positive("attention_multiplier", 1)),
        embedding_scale=config.positive("embedding_multiplier", 1),
        branch_scale=config.positive("residual_multiplier", 1),
        logit_scale=1 / config.positive("logits_scaling", 1),
    )


def _granite4(config: Fields) -> ModelSpec:
    """Reads the dense models among Granite's hybrids. Their only MLP is the one that would be the shared expert."""
    kinds = config.listed("layer_types")
    if not kinds or any(kind not in ("attention", "full_attention") for kind in kinds):
        raise config.refuse("layer_types", "manylora does not compute Mamba layers, so all must be attention")
    if optional(config, "num_local_experts", 8):
        raise config.refuse("num_local_experts", "manylora does not compute Granite's experts; expected 0")
    spec = replace(_granite(config), biased=biases(config, "attention_bias", ATTENTION))
    spec = replace(spec, ffn_size=config.integer("shared_intermediate_size", 1024))
    has_rotary = config.choice("position_embedding_type", "nope", ["rope", "nope"]) == "rope"
    return spec if has_rotary else spec.with_layers(rotary=None)


def _smollm3(config: Fields) -> ModelSpec:
    default = Sizes(vocab=128256, hidden=2048, ffn=11008, layers=36, heads=16, kv_heads=4, positions=32768)
    spec = replace(with_rotary(config, llama_like(config, default, tied=True), 2e6), biased=_biases(config))
    interval = config.integer("no_rope_layer_interval", 4)
    # Despite the field's name, a layer with 1 has rotary positions.
    turns = config.listed("no_rope_layers") or [int(n % interval > 0) for n in range(1, spec.num_layers + 1)]
    if len(turns) < spec.num_layers or any(each not in (0, 1) for each in turns):
        raise config.refuse("no_rope_layers", f"expected 0 or 1 for each of the {spec.num_layers} layers")
    spec = spec.with_layers(rotary=[spec.layers[0].rotary if each else None for each in turns[: spec.num_layers]])
    may_slide = config.flag("use_sliding_window", False)
    return with_windows(config, spec, 0, lambda layer: may_slide and not turns[layer])


def _phi3(config: Fields) -> ModelSpec:
    spec = llama_like(config, Sizes(vocab=32064, hidden=3072, ffn=8192, layers=32, heads=32, positions=4096), 1e-5)
    return with_windows(config, with_rotary(config, spec, fraction=1), 0)


def _nemotron(config: Fields) -> ModelSpec:
    spec = ModelSpec(
        **sizes(config, Sizes(vocab=256000, hidden=6144, ffn=24576, layers=32, heads=48, positions=4096)),
        norm_epsilon=config.positive("norm_eps", 1e-5),
        centred_norms=True,
        gain_offset=1,
        activation=activation(config, "hidden_act", "relu2"),
        gated=False,
        biased=_biases(config),
        tied_head=config.flag("tie_word_embeddings", False),
    )
    return with_rotary(config, spec, fraction=0.5)


def _starcoder2(config: Fields) -> ModelSpec:
    spec = ModelSpec(
        **sizes(config, Sizes(vocab=49152, hidden=3072, ffn=12288, layers=30, heads=24, kv_heads=2, positions=4096)),
        norm_epsilon=config.positive("norm_epsilon", 1e-5),
        centred_norms=True,
        activation=activation(config, "hidden_act", "gelu_pytorch_tanh"),
        gated=False,
        biased=biases(config, "use_bias", ATTENTION + MLP, True),
        tied_head=config.flag("tie_word_embeddings", True),
    )
    return with_windows(config, with_rotary(config, spec), 0)


_FUSED = {
    **dict.fromkeys(("q", "k", "v"), f"{LAYER}.self_attn.qkv_proj"),
    **dict.fromkeys(("gate", "up"), f"{LAYER}.mlp.gate_up_proj"),
}
_SHARED_MLP = {
    **dict.fromkeys(("gate", "up"), f"{LAYER}.shared_mlp.input_linear"),
    "down": f"{LAYER}.shared_mlp.output_linear",
}

LLAMA = Family(_llama, lambda _: PATHS)
GRANITE = Family(_granite, lambda _: PATHS)
GRANITE4 = Family(_granite4, lambda _: PATHS | _SHARED_MLP)
SMOLLM3 = Family(_smollm3, lambda _: PATHS)
PHI3 = Family(_phi3, lambda _: PATHS | _FUSED)
NEMOTRON = Family(_nemotron, lambda _: PATHS)
STARCODER2 = Family(_starcoder2, lambda _: PATHS | {"up": f"{LAYER}.mlp.c_fc", "down": f"{LAYER}.mlp.c_proj"})
