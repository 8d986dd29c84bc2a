"""`inspect`, `merge`, random weights and rescaled bases, for the newer families."""

import json
import math
import re
from dataclasses import replace

import pytest
import torch
from families import MULTIMODAL, NEWER, config_of, everywhere
from safetensors.torch import load_file
from tiny import (
    TOLERANCE,
    VOCAB,
    assert_serves,
    edit_json,
    edit_tensors,
    expected_scores,
    make_adapter,
    prompts,
    reference,
    save_model,
)

from manylora import LLM, ManyLoraError, tools
from manylora.formats.random_weights import random_model
from manylora.model.families import parse_config
from manylora.protocol.fields import Fields
from manylora.tools.merging import write_model

thorough = pytest.mark.thorough
WEIGHTS = "model.safetensors"
(PROMPT,) = prompts(30)


@thorough
@pytest.mark.parametrize("variant", [*NEWER, *MULTIMODAL])
def test_a_merged_model_gives_pefts_answers_in_transformers(tmp_path, variant):
    model = save_model(tmp_path / "model", config_of(variant))
    adapter, merged = make_adapter(tmp_path / "adapter", model, **everywhere(model)), tmp_path / "merged"
    (model / "preprocessor_config.json").write_text("{}")
    assert tools.inspect(adapter, model).fits
    found, written = tools.inspect(model), tools.merge(model, adapter, merged)
    expected = expected_scores(model, adapter, PROMPT)
    assert expected_scores(merged, None, PROMPT) == pytest.approx(expected, abs=TOLERANCE)
    before, after = load_file(model / WEIGHTS), load_file(merged / WEIGHTS)
    assert {name: each.shape for name, each in before.items()} == {name: each.shape for name, each in after.items()}
    of_images = [name for name in before if re.search("vis|modal", name)]
    assert all(torch.equal(before[name], after[name]) for name in of_images)
    assert f"{sum(each.numel() for name, each in before.items() if name not in of_images):,} parameters" in str(found)
    signs = ("vision tower" in str(found), "vision tower" in str(written), any(merged.glob("preprocessor*")))
    assert set(signs) == {variant in MULTIMODAL}


@thorough
def test_a_multimodal_model_takes_new_tokens_and_an_untied_head(tmp_path):
    model = save_model(tmp_path / "model", config_of("gemma3"))
    own = {"modules_to_save": ["embed_tokens", "lm_head"], "vocab_size": VOCAB + 3}
    adapter = make_adapter(tmp_path / "adapter", model, **everywhere(model) | own)
    tools.merge(model, adapter, tmp_path / "merged")
    expected = expected_scores(model, adapter, PROMPT)
    assert expected_scores(tmp_path / "merged", None, PROMPT) == pytest.approx(expected, abs=TOLERANCE)


@thorough
def test_a_quantised_vision_tower_is_left_out_and_named(tmp_path):
    model = save_model(tmp_path / "model", config_of("mistral3"))
    expected = expected_scores(model, None, PROMPT)
    edit_tensors(
        model / WEIGHTS, lambda tensors: tensors | {"vision_tower.fc.qweight": torch.ones(2, dtype=torch.int32)}
    )
    assert "without the source's vision tower" in str(tools.convert(model, tmp_path / "text", to="hf"))
    assert expected_scores(tmp_path / "text", None, PROMPT) == pytest.approx(expected, abs=TOLERANCE)


@thorough
@pytest.mark.parametrize(
    "settings", [None, {"quant_method": "gptq", "bits": 4, "group_size": 16}], ids=["float", "gptq"]
)
@pytest.mark.parametrize("variant", ["gemma3", "gpt_oss", "qwen3_next", "qwen3_5_moe"])
def test_random_weights_give_sane_scores(tmp_path, variant, settings):
    config_of(variant).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=settings)
    with LLM(random_model(tmp_path), launcher="threads") as llm:
        (scores,) = llm.score([PROMPT])
    assert 0.3 < torch.tensor(scores).std() < 3
    assert sum(scores) / len(scores) == pytest.approx(-math.log(VOCAB), abs=2)


@thorough
def test_a_random_mixture_spreads_a_sequence_over_its_experts(tmp_path):
    config_of("qwen3_moe", num_hidden_layers=24, num_experts=16, num_experts_per_tok=1).save_pretrained(tmp_path)
    model = replace(random_model(tmp_path), config=json.loads((tmp_path / "config.json").read_text()))
    write_model(model, None, tmp_path / "written", "hf", None, None, False, None)
    outputs = reference(tmp_path / "written")(torch.tensor(prompts(100)), output_router_logits=True)
    assert len(outputs.router_logits[-1].argmax(1).unique()) >= 14


def rescale(tensors):
    """Divides both norms of each layer, and every up projection, by random factors; and multiplies their readers."""

    def move(maker, readers):
        factors = 2 ** (2 * torch.rand(len(tensors[maker])) - 1)
        own = tensors[maker]
        tensors[maker] = own / factors[:, None] if own.dim() == 2 else (own + 1) / factors - 1
        for name in filter(re.compile(readers + r"\.weight").fullmatch, tensors):
            tensors[name] *= factors

    for name in list(tensors):
        owner, _, module = name.removesuffix(".weight").rpartition(".")
        readers = {
            "input_layernorm": r".*([qkv]_proj|in_proj_\w+)",
            "post_attention_layernorm": r".*(gate|gate_proj|up_proj)",
            "up_proj": "down_proj",
        }
        if module in readers:
            move(name, rf"{owner}\.{readers[module]}")


@thorough
@pytest.mark.parametrize("variant", ["qwen3_next", "qwen3_5_moe_text"])
def test_adapters_are_corrected_on_rescaled_experts_and_delta_nets(tmp_path, variant):
    original, model = (save_model(tmp_path / name, config_of(variant)) for name in ("original", "rescaled"))
    adapter = make_adapter(tmp_path / "adapter", original, **everywhere(original))
    edit_tensors(model / WEIGHTS, rescale)
    right, wrong = (torch.tensor(expected_scores(base, adapter, PROMPT)) for base in (original, model))
    assert torch.dist(right, wrong) > 1
    with LLM(model, {"a": adapter}, original_model=original, launcher="threads") as llm:
        assert_serves(llm, original, {None: None, "a": adapter})


GRANITE4 = {"model_type": "granitemoehybrid", "num_hidden_layers": 2}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gemma3n"}, "Gemma 3n's per-layer embeddings"),
        ({"model_type": "gemma4_text"}, "Gemma 4's"),
        ({"model_type": "granitemoe"}, "Granite's experts"),
        (GRANITE4 | {"layer_types": ["mamba", "attention"]}, "layer_types.*Mamba"),
        (GRANITE4 | {"layer_types": ["attention"] * 2, "num_local_experts": 4}, "num_local_experts"),
        ({"model_type": "gemma3"}, "text_config"),
        ({"model_type": "gemma3", "text_config": {"final_logit_softcapping": 30}}, "final_logit_softcapping"),
        ({"model_type": "gemma3", "text_config": {"use_bidirectional_attention": True}}, "use_bidirectional"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "mistral4"),
        ({"model_type": "mistral3", "text_config": {"head_dim": 8}, "is_causal": False}, "is_causal"),
        ({"model_type": "llama", "is_causal": False}, "is_causal"),
        ({"model_type": "qwen3_next", "attn_output_gate": False}, "attn_output_gate"),
        ({"model_type": "qwen3_5_text", "output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"model_type": "qwen3_5_moe_text", "norm_topk_prob": False}, "norm_topk_prob"),
        ({"model_type": "gpt_oss", "swiglu_limit": 8}, "swiglu_limit"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(config, message):
    with pytest.raises(ManyLoraError, match=message):
        parse_config(Fields(config, "config.json"))
