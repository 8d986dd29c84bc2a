"""A tiny model of each decoder family, with a LoRA on all its linear modules."""

import copy

import torch
from tiny import VOCAB, load_base, make_adapter, save_model
from transformers import AutoConfig

COMMON = {"vocab_size": VOCAB, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 6}
COMMON |= {"bos_token_id": None, "eos_token_id": 2, "pad_token_id": None, "max_position_embeddings": 128}
GROUPED = {"num_key_value_heads": 3, "intermediate_size": 68}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.7, 2.5], "long_factor": [9.0] * 3, "rope_theta": 500.0}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 8, "rope_theta": 500.0}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
SHARED = {"shared_expert_intermediate_size": 36}
HYBRID = GROUPED | {"num_hidden_layers": 3, "full_attention_interval": 2, "head_dim": 16}
HYBRID |= {
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 12,
}
VARIANTS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 7, "head_dim": 10},
    "mixtral": GROUPED | {"num_local_experts": 3, "sliding_window": 9},
    "gemma": GROUPED | {"head_dim": 16},
    "gemma2": GROUPED
    | {
        "head_dim": 16,
        "sliding_window": 7,
        "query_pre_attn_scalar": 9,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gpt_bigcode": {"n_inner": 68},
    "gpt_bigcode with all heads": {"multi_query": False, "scale_attn_weights": False},
    "starcoder2": GROUPED | {"sliding_window": 7},
    "nemotron": GROUPED | {"attention_bias": True},
    "falcon 7b": {},
    "falcon 40b": {"new_decoder_architecture": True, "num_kv_heads": 3},
    "falcon 11b": {"new_decoder_architecture": True, "num_kv_heads": 2, "num_ln_in_parallel_attn": 1},
    "falcon rw": {"alibi": True, "multi_query": False, "parallel_attn": False, "bias": True},
    "qwen2": GROUPED | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": GROUPED | {"head_dim": 12, "tie_word_embeddings": True},
    "phi3": GROUPED | {"sliding_window": 7, "original_max_position_embeddings": 128},
    "phi3 long": GROUPED
    | {
        "max_position_embeddings": 999,
        "original_max_position_embeddings": 128,
        "rope_parameters": LONGROPE | {"partial_rotary_factor": 0.75},
    },
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gemma3_text": GROUPED
    | {
        "num_hidden_layers": 4,
        "head_dim": 16,
        "sliding_window": 7,
        "sliding_window_pattern": 3,
        "query_pre_attn_scalar": 9,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "rope_local_base_freq": 50.0,
    },
    "ministral": GROUPED
    | {"head_dim": 10, "sliding_window": 7, "layer_types": ["full_attention", "sliding_attention"]},
    "ministral3": GROUPED | {"head_dim": 12, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}},
    "granite": GROUPED
    | {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 0.7},
    "granitemoehybrid": GROUPED
    | {"layer_types": ["attention"] * 2, "num_local_experts": 0, "shared_intermediate_size": 44, "mamba_n_heads": 4}
    | {"position_embedding_type": "rope", "attention_multiplier": 0.2, "residual_multiplier": 0.6},
    "smollm3": GROUPED | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 7},
    # Phi-4-mini's shape: a tied head, and three quarters of a head turn. Phi-4 itself is a plain phi3.
    "phi3 4 mini": GROUPED
    | {"tie_word_embeddings": True, "partial_rotary_factor": 0.75, "original_max_position_embeddings": 128},
    "qwen2_moe": GROUPED | EXPERTS | SHARED | {"num_hidden_layers": 3, "mlp_only_layers": [1]},
    "qwen3_moe": GROUPED | EXPERTS | {"head_dim": 12, "norm_topk_prob": True},
    # These experts are wide enough for TP 2 to cut each one, where it deals the others out whole.
    "qwen3_moe wide": GROUPED | EXPERTS | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 520},
    "gpt_oss": GROUPED
    | {"head_dim": 12, "sliding_window": 7, "num_local_experts": 5, "num_experts_per_tok": 2, "rope_parameters": YARN},
    "qwen3_next": HYBRID | EXPERTS | SHARED | {"mlp_only_layers": [2]},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | EXPERTS | SHARED,
}


# With the text models of MULTIMODAL, these are the families that came after Qwen 3.
NEWER = ["ministral", "granite", "granitemoehybrid", "smollm3", "qwen2_moe", "qwen3_moe", "gpt_oss", "qwen3_next"]
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"image_size": 8, "patch_size": 4}
_QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "patch_size": 2}
_QWEN_TOWER |= {"num_position_embeddings": 4, "out_hidden_size": 48}
# By class: the variant that is its text model, and the rest of its config.
MULTIMODAL = {
    "gemma3": ("gemma3_text", {"vision_config": _TOWER, "mm_tokens_per_image": 4}),
    "mistral3": ("ministral3", {"vision_config": _TOWER | {"model_type": "pixtral"}, "image_token_index": VOCAB}),
    "qwen3_5": ("qwen3_5_text", {"vision_config": _QWEN_TOWER}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": _QWEN_TOWER}),
}


def config_of(variant, **changes):
    """Returns the config of a variant or of a multimodal class. `changes` are to the text model."""
    if variant in MULTIMODAL:
        text, rest = MULTIMODAL[variant]
        return AutoConfig.for_model(variant, text_config=config_of(text, **changes).to_dict(), **copy.deepcopy(rest))
    return AutoConfig.for_model(variant.split()[0], **copy.deepcopy(COMMON | VARIANTS[variant] | changes))


def everywhere(model):
    """Returns LoraConfig's options for all the linears of a text model's layers, and all its stacks of experts."""
    base = load_base(model)
    linears = [name for name, each in base.named_modules() if isinstance(each, torch.nn.Linear)]
    stacks = [name for name, each in base.named_parameters() if ".experts." in name and each.dim() == 3]
    in_text = [name for name in linears if ".layers." in name and "vis" not in name]
    # When PEFT loads an adapter that targets gate_proj and up_proj, it doubles this rank. So it is doubled beforehand.
    doubled = {"rank_pattern": {r".*\.gate_up_proj": 8}, "alpha_pattern": {r".*\.gate_up_proj": 16}}
    return {"target_modules": in_text} | ({"target_parameters": stacks} | doubled if stacks else {})


def build(root, variant, **options):
    model = save_model(root / "model", config_of(variant), **options)
    return model, make_adapter(root / "all", model, target_modules="all-linear", fan_in_fan_out=variant == "gpt2")
