"""Falcon: 7B (one KV head, one norm), 40B and 180B (groups of heads, two norms) and RW (ALiBi, sequential)."""

from dataclasses import replace

from manylora.model.families.family import ATTENTION, MLP, Family, Sizes, activation, biases, sizes
from manylora.model.families.layers import with_rotary
from manylora.model.spec import ModelSpec
from manylora.protocol.fields import Fields

_NAMES = {"hidden_size": "n_embed", "intermediate_size": "ffn_hidden_size"}


def _falcon(config: Fields) -> ModelSpec:
    fields = sizes(
        replace(config, aliases=_NAMES), Sizes(vocab=65024, hidden=4544, layers=32, heads=71, positions=2048)
    )
    is_new = config.flag("new_decoder_architecture", False)
    parallel = config.flag("parallel_attn", True)
    if is_new and not parallel:
        raise config.refuse("parallel_attn", "the new decoder architecture is always parallel")
    kv_heads = 1 if config.flag("multi_query", True) else fields["num_heads"]
    if is_new:
        kv_heads = config.integer("num_kv_heads", fields["num_heads"])
    most_norms = 2 if is_new else 1
    fields["num_kv_heads"] = kv_heads
    spec = ModelSpec(
        **fields,
        alibi=config.flag("alibi", False),
        qkv_groups=kv_heads,
        norm_epsilon=config.positive("layer_norm_epsilon", 1e-5),
        centred_norms=True,
        parallel=parallel,
        shared_norm=parallel and config.integer("num_ln_in_parallel_attn", most_norms, high=most_norms) == 1,
        activation=activation(config, "activation", "gelu"),
        gated=False,
        biased=biases(config, "bias", ATTENTION + MLP),
        tied_head=config.flag("tie_word_embeddings", True),
    )
    return spec if spec.alibi else with_rotary(config, spec)


def _paths(spec: ModelSpec) -> dict[str, str]:
    layer = "transformer.h.{layer}"
    two_in_parallel = spec.parallel and not spec.shared_norm
    return {
        "embedding": "transformer.word_embeddings",
        "attention_norm": f"{layer}.ln_attn" if two_in_parallel else f"{layer}.input_layernorm",
        **dict.fromkeys(("q", "k", "v"), f"{layer}.self_attention.query_key_value"),
        "o": f"{layer}.self_attention.dense",
        "mlp_norm": f"{layer}.ln_mlp" if two_in_parallel else f"{layer}.post_attention_layernorm",
        "up": f"{layer}.mlp.dense_h_to_4h",
        "down": f"{layer}.mlp.dense_4h_to_h",
        "final_norm": "transformer.ln_f",
        "head": "lm_head",
    }


FALCON = Family(_falcon, _paths)
