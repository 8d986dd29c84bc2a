"""Llama, and the families that differ from it by a few options. SmolLM2 is a Llama."""

from dataclasses import replace

from manylora.model.families.family import ATTENTION, MAX_EXPERTS, MLP, Family, Sizes, activation, biases, sizes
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


def llama_like(config: Fields, default: Sizes, epsilon: float = 1e-6) -> ModelSpec:
    """Returns a spec with RMSNorm and a gated MLP, and as yet no biases and no positions."""
    return ModelSpec(
        **sizes(config, default),
        norm_epsilon=config.positive("rms_norm_eps", epsilon),
        activation=activation(config, "hidden_act", "silu"),
        tied_head=config.flag("tie_word_embeddings", False),
    )


def _biases(config: Fields) -> tuple[str, ...]:
    return biases(config, "attention_bias", ATTENTION) + biases(config, "mlp_bias", MLP)


def _llama(config: Fields) -> ModelSpec:
    spec = llama_like(config, Sizes(vocab=32000, hidden=4096, ffn=11008, layers=32, heads=32, positions=2048))
    return replace(with_rotary(config, spec), biased=_biases(config))


def _mistral(config: Fields, theta: float = 1e4, epsilon: float = 1e-6, window: int = 4096) -> ModelSpec:
    default = Sizes(vocab=32000, hidden=4096, ffn=14336, layers=32, heads=32, kv_heads=8, positions=131072)
    return with_windows(config, with_rotary(config, llama_like(config, default, epsilon), theta), window)


def _mixtral(config: Fields) -> ModelSpec:
    experts = config.integer("num_local_experts", config.get("num_experts", 8), high=MAX_EXPERTS)
    spec = _mistral(config, theta=1e6, epsilon=1e-5, window=0).with_layers(mlp="experts")
    return replace(spec, num_experts=experts, experts_per_token=config.integer("num_experts_per_tok", 2, high=experts))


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


_EXPERTS = {
    "router": f"{LAYER}.block_sparse_moe.gate",
    **{ours: f"{LAYER}.block_sparse_moe.experts.{{expert}}.w{n}" for ours, n in (("gate", 1), ("down", 2), ("up", 3))},
}
_FUSED = {
    **dict.fromkeys(("q", "k", "v"), f"{LAYER}.self_attn.qkv_proj"),
    **dict.fromkeys(("gate", "up"), f"{LAYER}.mlp.gate_up_proj"),
}

LLAMA = Family(_llama, lambda _: PATHS)
MISTRAL = Family(_mistral, lambda _: PATHS)
MIXTRAL = Family(_mixtral, lambda _: PATHS | _EXPERTS)
PHI3 = Family(_phi3, lambda _: PATHS | _FUSED)
NEMOTRON = Family(_nemotron, lambda _: PATHS)
STARCODER2 = Family(_starcoder2, lambda _: PATHS | {"up": f"{LAYER}.mlp.c_fc", "down": f"{LAYER}.mlp.c_proj"})
