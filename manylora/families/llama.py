"""Llama 1 to 3, and models of its shape such as SmolLM2."""

from manylora.families.family import MAX_HEAD_SIZE, MAX_LAYERS, MAX_VOCAB_SIZE, Family, activation
from manylora.families.rotary import parse_rotary
from manylora.fields import Fields, integer
from manylora.spec import ModelSpec


def _parse(config: Fields) -> ModelSpec:
    for key in ("rope_interleaved", "sliding_window"):
        if config.get(key):
            raise config.refuse(key, "Llama models have no such option")
    hidden_size, num_heads = config.integer("hidden_size", 4096), config.integer("num_attention_heads", 32)
    head_size = integer(config.label("head_dim"), config.get("head_dim", hidden_size // num_heads), 2, MAX_HEAD_SIZE)
    rotary, max_positions = parse_rotary(config, head_size, config.integer("max_position_embeddings", 2048))
    return ModelSpec(
        family="llama",
        vocab_size=config.integer("vocab_size", 32000, high=MAX_VOCAB_SIZE),
        hidden_size=hidden_size,
        ffn_size=config.integer("intermediate_size", 11008),
        num_layers=config.integer("num_hidden_layers", 32, high=MAX_LAYERS),
        num_heads=num_heads,
        num_kv_heads=config.integer("num_key_value_heads", num_heads),
        head_size=head_size,
        max_positions=max_positions,
        norm_epsilon=config.positive("rms_norm_eps", 1e-6),
        activation=activation(config, "hidden_act", "silu"),
        rotary=rotary,
        biased=("q", "k", "v", "o") * config.flag("attention_bias", False)
        + ("gate", "up", "down") * config.flag("mlp_bias", False),
        tied_head=config.flag("tie_word_embeddings", False),
    )


LLAMA = Family(
    _parse,
    paths={
        "embedding": "model.embed_tokens",
        "attention_norm": "model.layers.{layer}.input_layernorm",
        **{module: f"model.layers.{{layer}}.self_attn.{module}_proj" for module in ("q", "k", "v", "o")},
        "mlp_norm": "model.layers.{layer}.post_attention_layernorm",
        **{module: f"model.layers.{{layer}}.mlp.{module}_proj" for module in ("gate", "up", "down")},
        "final_norm": "model.norm",
        "head": "lm_head",
    },
    buffers=("rotary_emb.inv_freq",),
)
