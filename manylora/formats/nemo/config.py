"""Builds a spec from model_config.yaml. NeMo names no family, so the nearest one is chosen from the fields."""

import re
from dataclasses import replace
from typing import Any

import yaml

from manylora.errors import ManyLoraError, show
from manylora.formats.meta.reader import SCALING
from manylora.model.families import parse_config
from manylora.model.families.family import MAX_EXPERTS, MAX_LAYERS
from manylora.model.families.rotary import parse_rotary
from manylora.model.spec import ModelSpec
from manylora.protocol.fields import Fields, integer
from manylora.storage.archives import Member
from manylora.storage.files import refuse_pointer

CONFIG_FILE = "model_config.yaml"
MAX_CONFIG_BYTES = 1 << 20
_REFERENCE = re.compile(r"\$\{(?:\.|model\.)?(\w+)\}")
_FLOAT = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$")
_ACTIVATIONS = {"gelu": "gelu", "squared-relu": "relu2", "relu": "relu"}
_GATED = {
    fast + name: ours
    for name, ours in (("swiglu", "silu"), ("geglu", "gelu"), ("reglu", "relu"))
    for fast in ("", "fast-")
}
_IN_SPEC = {"gelu_pytorch_tanh": "gelu_tanh", "relu2": "relu_squared"}
# Options that change the arithmetic, each with the only value that manylora supports.
_FIXED = {
    **dict.fromkeys(("megatron_legacy", "headscale", "rotary_interleaved", "qk_layernorm"), False),
    **dict.fromkeys(("apply_residual_connection_post_layernorm", "multi_latent_attention"), False),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "query_pre_attn_scalar"), None),
    **dict.fromkeys(("softmax_scale", "moe_router_topk_scaling_factor", "moe_expert_capacity_factor"), None),
    "transformer_block_type": "pre_ln",
    "attention_type": "multihead",
    "normalize_attention_scores": True,
    "moe_router_score_function": "softmax",
    "moe_layer_freq": 1,
}
_CLASSES = {"gpt_bigcode": "GPTBigCode"}


class _Loader(yaml.SafeLoader):
    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Does nothing, so that merge keys fail. OmegaConf writes none, and nested ones grow exponentially."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _FLOAT, list("-+0123456789"))


def read_config(member: Member) -> Fields:
    refuse_pointer(data := member.read(MAX_CONFIG_BYTES), member.label)
    try:
        values = yaml.load(data, _Loader)
    except Exception as error:  # besides its own errors, PyYAML lets through those of the values that it builds
        raise ManyLoraError(f"{member.label} is not plain YAML: {' '.join(str(error).split())[:200]}") from None
    for key in ("cfg", "model"):  # as Lightning and the launcher's recipes wrap it
        values = values[key] if isinstance(values, dict) and isinstance(values.get(key), dict) else values
    if not isinstance(values, dict):
        raise ManyLoraError(f"{member.label} holds {show(values)}; expected NeMo's fields")

    def resolved(value: Any) -> Any:
        for _ in range(8):
            if isinstance(value, str) and (found := _REFERENCE.fullmatch(value)):
                value = values.get(found[1], value)
        return float(value) if isinstance(value, str) and _FLOAT.match(value) else value

    return Fields({key: resolved(value) for key, value in values.items()}, member.label)


def gain_offset(config: Fields) -> int:
    return int(config.get("normalization") == "layernorm1p" or config.flag("layernorm_zero_centered_gamma", False))


def parse(config: Fields, vocab_size: int, *, renormalize_router: bool) -> tuple[ModelSpec, dict[str, Any] | None]:
    """Returns the spec, and transformers' config if one of its families is exactly this model."""
    for key, applied in _FIXED.items():
        if config.get(key, applied) != applied:
            raise config.refuse(key, "manylora does not apply this option")
    if "gemma2" in str(config.get("name")):
        raise config.refuse("name", "Gemma 2 is read only from transformers' files")
    hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    layers, kv_heads = config.integer("num_layers", high=MAX_LAYERS), config.integer("num_query_groups", heads)
    head_size, ffn = config.integer("kv_channels", hidden // heads), config.integer("ffn_hidden_size", 4 * hidden)
    positions = config.integer("max_position_embeddings", config.get("encoder_seq_length"))
    kind = config.choice("activation", "gelu", _ACTIVATIONS | _GATED)
    function = (_ACTIVATIONS | _GATED)[kind]
    if function == "gelu" and config.flag("openai_gelu", False):
        function = "gelu_pytorch_tanh"
    is_centred = config.choice("normalization", "layernorm", ("layernorm", "layernorm1p", "rmsnorm")) != "rmsnorm"
    is_learned = config.choice("position_embedding_type", "learned_absolute", ("learned_absolute", "rope")) != "rope"
    has_bias, window, experts = config.flag("bias", True), _window(config), _experts(config, renormalize_router)
    epsilon, scales_input = config.positive("layernorm_epsilon", 1e-5), config.flag("apply_embedding_scaling", False)
    rotary = {} if is_learned else _rotary(config)

    theirs: dict[str, Any] = {"rms_norm_eps": epsilon, "hidden_act": function, "head_dim": head_size}
    biases = {"attention_bias": has_bias, "mlp_bias": has_bias}
    if config.get("mcore_customization_config") or "falcon" in str(config.get("name")):
        family, theirs = "falcon", _falcon(config, kv_heads)
        theirs |= {"layer_norm_epsilon": epsilon, "activation": function, "bias": has_bias, "ffn_hidden_size": ffn}
    elif is_learned:
        family, theirs = "gpt_bigcode", {"layer_norm_epsilon": epsilon, "activation_function": function}
        theirs |= {"multi_query": kv_heads == 1, "n_inner": ffn}
    elif experts:
        family, theirs = "mixtral", theirs | experts | {"sliding_window": window or None}
    elif is_centred and (gain_offset(config) or kind != "gelu" or "partial_rotary_factor" in rotary):
        family, theirs = "nemotron", {"norm_eps": epsilon, "hidden_act": function, "head_dim": head_size} | biases
        theirs["partial_rotary_factor"] = 1.0
    elif is_centred:
        family, theirs = "starcoder2", {"norm_epsilon": epsilon, "hidden_act": function, "head_dim": head_size}
        theirs |= {"use_bias": has_bias, "sliding_window": window or None}
    elif scales_input:
        family = "gemma"
    elif window:
        family, theirs = "mistral", theirs | {"sliding_window": window}
    elif config.flag("qkv_bias", False) and not has_bias:
        family = "qwen2"
    else:
        family, theirs = "llama", theirs | biases
    if family in ("falcon", "gpt_bigcode") and (kind in _GATED or experts or (is_learned and family == "falcon")):
        raise config.refuse("activation", "Falcon and learned positions are read only with a plain, ungated MLP")
    if experts and (has_bias or kind not in _GATED):
        raise config.refuse("num_moe_experts", "experts must be gated, and have no bias")

    theirs |= {
        "architectures": [f"{_CLASSES.get(family, family.capitalize())}ForCausalLM"],
        "model_type": family,
        "vocab_size": vocab_size,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "max_position_embeddings": positions,
        "tie_word_embeddings": config.flag("share_embeddings_and_output_weights", True),
        **({} if family in ("falcon", "gpt_bigcode") else {"intermediate_size": ffn, "num_key_value_heads": kv_heads}),
        **{key: value for key, value in rotary.items() if key != "partial_rotary_factor" or family == "nemotron"},
    }
    nearest = parse_config(Fields(theirs, config.origin))
    if heads % kv_heads:
        raise config.refuse("num_query_groups", f"{heads} attention heads cannot share that many evenly")
    rotary_spec = None
    if not is_learned:
        rotary_spec, positions = parse_rotary(Fields(rotary, config.origin), head_size, positions, 1e4, 1)
    linears = ("q", "k", "v", "o", "gate", "up", "down")
    biased = linears if has_bias else ("q", "k", "v") if config.flag("qkv_bias", False) else ()
    spec = replace(
        nearest.with_layers(attention_scale=head_size**-0.5, rotary=rotary_spec, window=window),
        num_kv_heads=kv_heads,
        qkv_groups=kv_heads if family in ("falcon", "gpt_bigcode") else 1,
        head_size=head_size,
        max_positions=positions,
        biased=biased,
        embedding_scale=hidden**0.5 if scales_input else 1,
        centred_norms=is_centred,
        activation=_IN_SPEC.get(function, function),
        gated=kind in _GATED,
    )
    return spec, theirs if spec == nearest else None


def _window(config: Fields) -> int:
    window = config.listed("window_size") or [0]
    if window[1:] not in ([], [0]):
        raise config.refuse("window_size", "expected [tokens to the left, 0]")
    return max(integer(config.label("window_size"), window[0], -1), 0)


def _experts(config: Fields, renormalize_router: bool) -> dict[str, int]:
    if not (count := config.integer("num_moe_experts", 0, low=0, high=MAX_EXPERTS)):
        return {}
    config.choice("moe_router_load_balancing_type", "none", ("none", "aux_loss", "seq_aux_loss"))
    if config.flag("moe_router_pre_softmax", False) and not renormalize_router:
        raise config.refuse(
            "moe_router_pre_softmax",
            "manylora always renormalises the chosen experts' weights. If this is Mixtral as NeMo imported it, that is "
            "right: give --renormalize-router (in Python, Described(path, renormalize_router=True))",
        )
    return {"num_local_experts": count, "num_experts_per_tok": config.integer("moe_router_topk", 2, high=count)}


def _rotary(config: Fields) -> dict[str, Any]:
    fields: dict[str, Any] = {"rope_theta": config.positive("rotary_base", 1e4)}
    if (fraction := config.positive("rotary_percentage", 1)) != 1:
        fields["partial_rotary_factor"] = fraction
    if (factor := config.positive("seq_len_interpolation_factor", 1)) != 1:
        fields["rope_scaling"] = {"rope_type": "linear", "factor": factor}
    if config.flag("scale_positional_embedding", False):
        if factor != 1:
            raise config.refuse("seq_len_interpolation_factor", "it cannot be combined with scale_positional_embedding")
        fields["rope_scaling"] = SCALING | {"factor": config.positive("scale_factor", 8)}
    return fields


def _falcon(config: Fields, kv_heads: int) -> dict[str, Any]:
    own = config.section("mcore_customization_config")
    is_new = own.flag("new_decoder_architecture", False)
    return {
        "new_decoder_architecture": is_new,
        "parallel_attn": is_new or own.flag("parallel_attention", False),
        "multi_query": kv_heads == 1,
        "num_kv_heads": kv_heads,
    }
