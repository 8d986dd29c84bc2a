"""The model families, by the `model_type` of their config."""

from manylora.errors import ManyLoraError
from manylora.model.families import bart, falcon, gemma, gpt, gpt_oss, llama, mistral, qwen, t5
from manylora.model.families.family import Family
from manylora.model.spec import ModelSpec
from manylora.protocol.fields import Fields

FAMILIES: dict[str, Family] = {
    "bart": bart.BART,
    "falcon": falcon.FALCON,
    "gemma": gemma.GEMMA,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "gpt2": gpt.GPT2,
    "gpt_bigcode": gpt.GPT_BIGCODE,
    "gpt_oss": gpt_oss.GPT_OSS,
    "granite": llama.GRANITE,
    "granitemoehybrid": llama.GRANITE4,
    "llama": llama.LLAMA,
    "m2m_100": bart.M2M100,
    "marian": bart.MARIAN,
    "mbart": bart.BART,
    "ministral": mistral.MISTRAL,
    "ministral3": mistral.MINISTRAL3,
    "mistral": mistral.MISTRAL,
    "mixtral": mistral.MIXTRAL,
    "mt5": t5.T5,
    "nemotron": llama.NEMOTRON,
    "phi3": llama.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen2_moe": qwen.QWEN2_MOE,
    "qwen3": qwen.QWEN3,
    "qwen3_5_moe_text": qwen.QWEN3_5_MOE,
    "qwen3_5_text": qwen.QWEN3_5,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_next": qwen.QWEN3_NEXT,
    "smollm3": llama.SMOLLM3,
    "starcoder2": llama.STARCODER2,
    "t5": t5.T5,
}

# Multimodal classes, of which the text model is served. Each has the type that its `text_config` has by default.
MULTIMODAL = {
    "gemma3": "gemma3_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}

# Types that are easily taken for one of the above, with what sets them apart.
_REFUSED = {
    "gemma3n": "Gemma 3n's per-layer embeddings, parallel residual streams and shared KV",
    "gemma4": "Gemma 4's per-layer embeddings, shared KV and two sizes of head",
    "granitemoe": "Granite's experts",
    "granitemoeshared": "Granite's experts",
    "phimoe": "Phi's experts",
    "phi4_multimodal": "Phi-4-multimodal",
}

# Options that change the arithmetic. A config that sets one is refused, unless its family has read that option.
_SHARED_OPTIONS = (
    *("quantization_config", "sliding_window", "rope_interleaved", "rope_scaling", "alibi", "add_cross_attention"),
    *("use_bidirectional_attention", "attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"),
    "apply_residual_connection_post_layernorm",
)


def text_config(config: Fields) -> Fields:
    """Returns the config of a multimodal checkpoint's text model. Any other config is returned as it is."""
    if reason := _REFUSED.get(str(config.get("model_type")).removesuffix("_text")):
        raise config.refuse("model_type", f"manylora does not compute {reason}")
    name = config.choice("model_type", None, [*FAMILIES, *MULTIMODAL])
    if name not in MULTIMODAL:
        return config
    if not (text := config.section("text_config")).values:
        raise config.refuse("text_config", "expected the config of the text model")
    if text.get("final_logit_softcapping"):
        raise text.refuse("final_logit_softcapping", "transformers applies it in the text-only class, but not here")
    values = {"model_type": MULTIMODAL[name], **text.values}
    # transformers 4 reads the inner tie flag, and 5 the outer. A head that the files hold is used in either case.
    for key in ("tie_word_embeddings", "quantization_config"):
        values[key] = config.values.get(key) or text.get(key, config.values.get(key))
    values["is_causal"] = config.flag("is_causal", True) and text.flag("is_causal", True)
    return Fields(values, text.origin, keys_read=config.keys_read)


def parse_config(config: Fields) -> ModelSpec:
    """Returns the spec for a transformers config, or refuses by name an option that would not be applied."""
    config = text_config(config)
    name = config.choice("model_type", None, FAMILIES)
    spec = FAMILIES[name].parse(config)
    for key in _SHARED_OPTIONS:
        if key not in config.keys_read and config.get(key):
            raise config.refuse(key, f"manylora does not apply this option to {name} models")
    if not config.flag("is_causal", True) and not spec.encoder_layers:
        raise config.refuse("is_causal", "manylora serves only decoders whose tokens cannot see later ones")
    if "layer_types" not in config.keys_read and any(kind != "full_attention" for kind in config.listed("layer_types")):
        raise config.refuse("layer_types", f"the layers of {name} models are all alike")
    if spec.num_heads % spec.num_kv_heads:
        raise ManyLoraError(
            f"{config.origin}: {spec.num_heads} attention heads cannot share {spec.num_kv_heads} key/value heads evenly"
        )
    return spec
