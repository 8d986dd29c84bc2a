"""BART, mBART, M2M100 (which NLLB is too) and Marian. fairseq's models have BART's tensor names, and are read as it."""

from dataclasses import replace

from manylora.errors import ManyLoraError
from manylora.model.families.family import ATTENTION, MAX_LAYERS, MLP, Family, Sizes, activation, sizes
from manylora.model.spec import ModelSpec, Sinusoids
from manylora.protocol.fields import Fields

_NAMES = {"intermediate_size": "decoder_ffn_dim", "num_attention_heads": "decoder_attention_heads"}
_LINEARS = (*ATTENTION, *(f"cross_{name}" for name in ATTENTION), *MLP)


def _common(config: Fields, vocab: int, start: int) -> ModelSpec:
    """Returns a model with pre-norms and no positions. `vocab` and `start` apply where the config is silent."""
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
    fields = sizes(named, Sizes(vocab=vocab, hidden=1024, layers=24, heads=16, positions=1024, ffn=4096))
    fields["layers"] = fields["layers"][0].as_encoder_and_decoder(encoder_layers, decoder_layers)
    is_m2m100 = config.get("model_type") == "m2m_100"
    return ModelSpec(
        **fields,
        start_token=config.integer("decoder_start_token_id", start, low=0),
        tied_head=config.flag("tie_word_embeddings", True),
        biased=(*_LINEARS, "head"),
        embedding_scale=fields["hidden_size"] ** 0.5 if config.flag("scale_embedding", is_m2m100) else 1,
        norm_epsilon=1e-5,
        centred_norms=True,
        activation=activation(config, "activation_function", "relu" if is_m2m100 else "gelu"),
        gated=False,
    )


def _bart(config: Fields) -> ModelSpec:
    is_mbart = config.get("model_type") == "mbart"
    return replace(
        _common(config, 50265, config.get("bos_token_id", 0) if is_mbart else 2),
        learned_positions=True,
        position_offset=2,
        post_norms=not is_mbart,
        embedding_norm=True,
        final_norm=is_mbart,
    )


def _half_width(config: Fields, spec: ModelSpec) -> int:
    if spec.hidden_size % 2 or spec.hidden_size < 4:
        raise config.refuse("d_model", "expected an even number from 4 up, for the sines and cosines of positions")
    return spec.hidden_size // 2


def _m2m100(config: Fields) -> ModelSpec:
    spec, pad = _common(config, 128112, 2), config.integer("pad_token_id", 1, low=0)
    sinusoids = Sinusoids(steps=_half_width(config, spec) - 1, first_position=pad + 1, skipped_token=pad)
    return replace(spec, sinusoids=sinusoids, biased=_LINEARS, final_norm=True)


def _marian(config: Fields) -> ModelSpec:
    spec = _common(config, 58101, 58100)
    if (config.get("decoder_vocab_size") or spec.vocab_size) != spec.vocab_size:
        raise config.refuse("decoder_vocab_size", f"manylora needs it to equal vocab_size, {spec.vocab_size}")
    sinusoids = Sinusoids(steps=_half_width(config, spec))
    return replace(spec, sinusoids=sinusoids, learned_positions=True, post_norms=True, final_norm=False)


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
M2M100 = Family(_m2m100, lambda _: _PATHS)
MARIAN = Family(_marian, lambda _: _PATHS)
