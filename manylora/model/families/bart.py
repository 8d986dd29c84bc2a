"""BART and mBART. fairseq's models have the same tensor names, and are read as this family."""

from dataclasses import replace

from manylora.errors import ManyLoraError
from manylora.model.families.family import ATTENTION, MAX_LAYERS, MLP, Family, Sizes, activation, sizes
from manylora.model.spec import ModelSpec
from manylora.protocol.fields import Fields, integer

_NAMES = {"intermediate_size": "decoder_ffn_dim", "num_attention_heads": "decoder_attention_heads"}
_LINEARS = (*ATTENTION, *(f"cross_{name}" for name in ATTENTION), *MLP)


def _bart(config: Fields) -> ModelSpec:
    for key, default in (("ffn_dim", 4096), ("attention_heads", 16)):
        if (own := config.integer(f"encoder_{key}", default)) != (other := config.integer(f"decoder_{key}", default)):
            raise ManyLoraError(
                f"{config.origin}: encoder_{key} is {own} and decoder_{key} is {other}; they must be equal"
            )
    encoder_layers, decoder_layers = (
        config.integer(f"{side}_layers", 12, high=MAX_LAYERS // 2) for side in ("encoder", "decoder")
    )
    values = {**config.values, "num_hidden_layers": encoder_layers + decoder_layers}
    named = replace(config, values=values, aliases=_NAMES | {"hidden_size": "d_model"})
    fields = sizes(named, Sizes(vocab=50265, hidden=1024, layers=24, heads=16, positions=1024, ffn=4096))
    fields["layers"] = fields["layers"][0].as_encoder_and_decoder(encoder_layers, decoder_layers)
    is_mbart = config.get("model_type") == "mbart"
    start = config.get("decoder_start_token_id", config.get("bos_token_id", 0) if is_mbart else 2)
    return ModelSpec(
        **fields,
        start_token=integer(config.label("decoder_start_token_id"), start, 0),
        tied_head=config.flag("tie_word_embeddings", True),
        biased=(*_LINEARS, "head"),
        embedding_scale=fields["hidden_size"] ** 0.5 if config.flag("scale_embedding", False) else 1,
        learned_positions=True,
        position_offset=2,
        norm_epsilon=1e-5,
        centred_norms=True,
        post_norms=not is_mbart,
        embedding_norm=True,
        final_norm=is_mbart,
        activation=activation(config, "activation_function", "gelu"),
        gated=False,
    )


_LAYER = "model.{side}.layers.{layer}"
_PROJECTIONS = {"q": "q_proj", "k": "k_proj", "v": "v_proj", "o": "out_proj"}
_PATHS = {
    "embedding": "model.{side}.embed_tokens",
    "positions": "model.{side}.embed_positions",
    "embedding_norm": "model.{side}.layernorm_embedding",
    **{name: f"{_LAYER}.self_attn.{path}" for name, path in _PROJECTIONS.items()},
    "attention_norm": f"{_LAYER}.self_attn_layer_norm",
    **{f"cross_{name}": f"{_LAYER}.encoder_attn.{path}" for name, path in _PROJECTIONS.items()},
    "cross_norm": f"{_LAYER}.encoder_attn_layer_norm",
    "up": f"{_LAYER}.fc1",
    "down": f"{_LAYER}.fc2",
    "mlp_norm": f"{_LAYER}.final_layer_norm",
    "language_norm": f"{_LAYER}.adapter_layer_norm",
    "final_norm": "model.{side}.layer_norm",
    "head": "lm_head",
}

BART = Family(_bart, lambda _: _PATHS)
