"""The model families, by the `model_type` of their config."""

from manylora.errors import ManyLoraError
from manylora.model.families import bart, falcon, gemma, gpt, llama, qwen, t5
from manylora.model.families.family import Family
from manylora.model.spec import ModelSpec
from manylora.protocol.fields import Fields

FAMILIES: dict[str, Family] = {
    "bart": bart.BART,
    "falcon": falcon.FALCON,
    "gemma": gemma.GEMMA,
    "gemma2": gemma.GEMMA2,
    "gpt2": gpt.GPT2,
    "gpt_bigcode": gpt.GPT_BIGCODE,
    "llama": llama.LLAMA,
    "mbart": bart.BART,
    "mistral": llama.MISTRAL,
    "mixtral": llama.MIXTRAL,
    "mt5": t5.T5,
    "nemotron": llama.NEMOTRON,
    "phi3": llama.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "starcoder2": llama.STARCODER2,
    "t5": t5.T5,
}

# Options that change the arithmetic. A config that sets one is refused, unless its family has read that option.
_SHARED_OPTIONS = (
    *("quantization_config", "sliding_window", "rope_interleaved", "rope_scaling", "alibi", "add_cross_attention"),
    *("use_bidirectional_attention", "attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"),
    "apply_residual_connection_post_layernorm",
)


def parse_config(config: Fields) -> ModelSpec:
    """Returns the spec for a transformers config, or refuses by name an option that would not be applied."""
    name = config.choice("model_type", None, FAMILIES)
    spec = FAMILIES[name].parse(config)
    for key in _SHARED_OPTIONS:
        if key not in config.keys_read and config.get(key):
            raise config.refuse(key, f"manylora does not apply this option to {name} models")
    if "layer_types" not in config.keys_read and any(kind != "full_attention" for kind in config.listed("layer_types")):
        raise config.refuse("layer_types", f"the layers of {name} models are all alike")
    if spec.num_heads % spec.num_kv_heads:
        raise ManyLoraError(
            f"{config.origin}: {spec.num_heads} attention heads cannot share {spec.num_kv_heads} key/value heads evenly"
        )
    return spec
