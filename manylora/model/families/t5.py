"""T5, with 1.1, Flan and mT5."""

from manylora.model.families.family import MAX_HEAD_SIZE, MAX_LAYERS, MAX_VOCAB_SIZE, Family, activation_named
from manylora.model.spec import LayerSpec, ModelSpec
from manylora.protocol.fields import Fields, integer

_MAX_POSITIONS = 8192  # T5 has no limit of its own, but the encoder's buffers must hold a whole source


def _parse(config: Fields) -> ModelSpec:
    is_mt5 = config.get("model_type") == "mt5"
    hidden = config.integer("d_model", 512)
    heads = config.integer("num_heads", 6 if is_mt5 else 8)
    encoder_layers = config.integer("num_layers", 8 if is_mt5 else 6, high=MAX_LAYERS)
    decoder_layers = config.integer("num_decoder_layers", encoder_layers, high=MAX_LAYERS)
    kind = str(config.get("feed_forward_proj", "gated-gelu" if is_mt5 else "relu"))
    function = config.get("dense_act_fn", "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"))
    # transformers 5 marks every T5 as tied. An untied one (T5 1.1, Flan) shows in `scale_decoder_outputs: false`.
    is_tied = not is_mt5 and config.flag("scale_decoder_outputs", config.flag("tie_word_embeddings", True))
    buckets = config.integer("relative_attention_num_buckets", 32, low=4, high=2**16)
    return ModelSpec(
        family=config.get("model_type"),
        vocab_size=config.integer("vocab_size", 250112 if is_mt5 else 32128, high=MAX_VOCAB_SIZE),
        hidden_size=hidden,
        ffn_size=config.integer("d_ff", 1024 if is_mt5 else 2048),
        layers=LayerSpec(attention_scale=1).as_encoder_and_decoder(encoder_layers, decoder_layers),
        start_token=integer(config.label("decoder_start_token_id"), config.get("decoder_start_token_id", 0), 0),
        num_heads=heads,
        num_kv_heads=heads,
        head_size=config.integer("d_kv", 64, high=MAX_HEAD_SIZE),
        max_positions=_MAX_POSITIONS,
        tied_head=is_tied,
        head_scale=hidden**-0.5 if is_tied else 1,
        position_buckets=buckets,
        position_reach=config.integer("relative_attention_max_distance", 128, low=buckets // 2 + 1, high=2**20),
        norm_epsilon=config.positive("layer_norm_epsilon", 1e-6),
        activation=activation_named(config.label("feed_forward_proj"), function),
        gated=config.flag("is_gated_act", kind.startswith("gated-")),
    )


def _paths(spec: ModelSpec) -> dict[str, str]:
    block = "{side}.block.{layer}.layer"
    inputs = {"gate": "wi_0", "up": "wi_1"} if spec.gated else {"up": "wi"}
    mlp = {name: f"DenseReluDense.{own}" for name, own in (inputs | {"down": "wo"}).items()}
    mlp["mlp_norm"] = "layer_norm"
    return {
        "embedding": "{side}.embed_tokens",
        "position_bias": "{side}.block.0.layer.0.SelfAttention.relative_attention_bias",
        "attention_norm": f"{block}.0.layer_norm",
        **{name: f"{block}.0.SelfAttention.{name}" for name in "qkvo"},
        "cross_norm": f"{block}.1.layer_norm",
        **{f"cross_{name}": f"{block}.1.EncDecAttention.{name}" for name in "qkvo"},
        **{name: f"{block}.2.{path}" for name, path in mlp.items()},
        **{f"encoder_{name}": f"{block}.1.{path}" for name, path in mlp.items()},
        "final_norm": "{side}.final_layer_norm",
        "head": "lm_head",
    }


T5 = Family(_parse, _paths)
