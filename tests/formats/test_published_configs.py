"""Configs as their makers spell them, with fewer layers, against the models that transformers builds from them."""

import json
import math

import pytest
import torch
from transformers import AutoConfig, AutoModel

from manylora.formats.random_weights import random_model


def sized(hidden, ffn, heads, kv_heads, vocab=None, positions=None):
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
    values = zip((*names, "max_position_embeddings"), (hidden, ffn, heads, kv_heads, vocab, positions), strict=True)
    return {"num_hidden_layers": 12} | {name: value for name, value in values if value}


GEMMA = {"model_type": "gemma3_text", "sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
MISTRAL = {"model_type": "mistral", "head_dim": 128, "rms_norm_eps": 1e-5, "sliding_window": None}
YARN = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0}
MINISTRAL_YARN = YARN | {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16384, "rope_theta": 1e6}
MINISTRAL_YARN |= {"llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0}
NO_WINDOW = {"use_sliding_window": False, "sliding_window": None}
QWEN3_5_ROTARY = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
CONFIGS = {
    "Gemma 3 1B": sized(1152, 6912, 4, 1, 262144, 32768)
    | GEMMA
    | {"rope_scaling": None, "sliding_window": 512, "sliding_window_pattern": 6, "rope_local_base_freq": 10000},
    "Gemma 3 4B": {"model_type": "gemma3", "text_config": sized(2560, 10240, None, None) | GEMMA},
    "Gemma 3 27B": {
        "model_type": "gemma3",
        "text_config": sized(5376, 21504, 32, 16) | GEMMA | {"head_dim": 128, "query_pre_attn_scalar": 168},
    },
    "Ministral 8B": sized(4096, 12288, 32, 8, 131072, 32768)
    | MISTRAL
    | {"rope_theta": 1e8, "sliding_window": 32768, "layer_types": ["full_attention", *["sliding_attention"] * 3] * 3},
    "Ministral 3": {
        "model_type": "mistral3",
        "quantization_config": {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        "text_config": sized(3072, 9216, 32, 8, 131072, 262144)
        | MISTRAL
        | {"model_type": "ministral3", "rope_parameters": MINISTRAL_YARN, "tie_word_embeddings": True},
    },
    "Mistral Small 3.1": {
        "model_type": "mistral3",
        "text_config": sized(5120, 32768, 32, 8, 131072, 131072) | MISTRAL | {"rope_theta": 1e9},
    },
    "Granite 3.3": sized(4096, 12800, 32, 8, 49159, 131072)
    | {"model_type": "granite", "attention_multiplier": 0.0078125, "rope_scaling": None, "rope_theta": 1e7},
    "SmolLM3": sized(2048, 11008, 16, 4, 128256, 65536)
    | NO_WINDOW
    | {"model_type": "smollm3", "no_rope_layers": [1, 1, 1, 0] * 3, "rope_theta": 5e6, "pretraining_tp": 2},
    "Phi-4": sized(5120, 17920, 40, 10, 100352, 16384)
    | {"model_type": "phi3", "original_max_position_embeddings": 16384, "rope_theta": 250000, "sliding_window": None},
    "Phi-4-mini": sized(3072, 8192, 24, 8, 200064, 131072)
    | {"model_type": "phi3", "original_max_position_embeddings": 4096, "partial_rotary_factor": 0.75}
    | {
        "sliding_window": 262144,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48},
    },
    "Qwen1.5-MoE": sized(2048, 5632, 16, 16, 151936, 8192)
    | NO_WINDOW
    | {
        "model_type": "qwen2_moe",
        "sliding_window": 32768,
        "max_window_layers": 21,
        "num_experts": 60,
        "rope_theta": 1e6,
    },
    "Qwen3-30B-A3B": sized(2048, 6144, 32, 4, 151936, 40960)
    | NO_WINDOW
    | {"model_type": "qwen3_moe", "head_dim": 128, "num_experts": 128, "mlp_only_layers": [], "rope_theta": 1e6},
    "Qwen3-Next": sized(2048, 5120, 16, 2, 151936, 262144)
    | {"model_type": "qwen3_next", "num_hidden_layers": 4, "partial_rotary_factor": 0.25, "rope_theta": 10**7},
    "Qwen3.5-27B": {
        "model_type": "qwen3_5",
        "text_config": sized(5120, 17408, 24, 4, 248320, 262144)
        | {"linear_num_value_heads": 48, "attn_output_gate": True, "mamba_ssm_dtype": "float32"}
        | {"rope_parameters": QWEN3_5_ROTARY | {"rope_theta": 10**7, "rope_type": "default"}},
    },
    "gpt-oss-20b": sized(2880, 2880, 64, 8, 201088, 131072)
    | {"model_type": "gpt_oss", "num_local_experts": 32, "swiglu_limit": 7.0, "rope_theta": 150000}
    | {"rope_scaling": YARN | {"factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}}
    | {"quantization_config": {"quant_method": "mxfp4"}},
}


def assert_reads_as_transformers(folder):
    model, config = random_model(folder), AutoConfig.from_pretrained(folder).get_text_config()
    with torch.device("meta"):
        theirs = AutoModel.from_config(config)
    count = sum(math.prod(tensor.shape) for key, tensor in model.tensors.items() if key[1] != "head")
    assert count == sum(parameter.numel() for parameter in theirs.parameters())
    assert model.spec.tied_head == config.tie_word_embeddings
    rotary, window = type(theirs.rotary_emb)(config), getattr(config, "sliding_window", None) or 0
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * model.spec.num_layers
    for own, layer, kind in zip(model.spec.layers, theirs.layers, kinds, strict=True):
        assert (own.mixer == "delta_net") == (kind == "linear_attention")
        if own.mixer == "delta_net":
            continue
        assert own.window == (window if kind == "sliding_attention" else 0)
        assert own.attention_scale == pytest.approx(layer.self_attn.scaling)
        assert bool(own.rotary) == bool(getattr(layer.self_attn, "use_rope", True))
        if own.rotary:
            prefix = "" if hasattr(rotary, "inv_freq") else f"{kind}_"
            assert own.rotary.frequencies == pytest.approx(getattr(rotary, f"{prefix}inv_freq").tolist(), rel=1e-6)
            assert own.rotary.amplitude == pytest.approx(getattr(rotary, f"{prefix}attention_scaling"))


@pytest.mark.thorough
@pytest.mark.parametrize("name", CONFIGS)
def test_sizes_windows_and_rotary_frequencies(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
    assert_reads_as_transformers(tmp_path)
