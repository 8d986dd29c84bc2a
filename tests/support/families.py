"""A tiny model of each decoder family, with a LoRA on all its linear modules."""

from tiny import VOCAB, make_adapter, save_model
from transformers import AutoConfig

COMMON = {"vocab_size": VOCAB, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 6}
COMMON |= {"bos_token_id": None, "eos_token_id": 2, "pad_token_id": None, "max_position_embeddings": 128}
GROUPED = {"num_key_value_heads": 3, "intermediate_size": 68}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.7, 2.5], "long_factor": [9.0] * 3, "rope_theta": 500.0}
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
}


def build(root, variant, **options):
    model = save_model(
        root / "model", AutoConfig.for_model(variant.split()[0], **COMMON | VARIANTS[variant]), **options
    )
    return model, make_adapter(root / "all", model, target_modules="all-linear", fan_in_fan_out=variant == "gpt2")
