"""The text model of a multimodal checkpoint, against transformers' whole model."""

import json

import pytest
import torch
from families import MULTIMODAL, config_of
from safetensors.torch import load_file, save_file
from tiny import CHAT_TEMPLATE, EOS, assert_serves, edit_json, edit_tensors, load_base, make_tokenizer, save_model
from transformers import GenerationConfig

from manylora import LLM, ManyLoraError, SamplingParams
from manylora.formats.detect import open_model

pytestmark = pytest.mark.thorough
WEIGHTS = "model.safetensors"


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_the_text_model_is_served_under_every_naming(tmp_path, kind):
    model = save_model(tmp_path / "published", config_of(kind))
    with LLM(model, launcher="threads") as llm:
        assert_serves(llm, model, {None: None})
    whole, expected = load_base(model), open_model(model)
    whole.save_pretrained(other := tmp_path / "as in memory", save_original_format=False)
    assert "model.language_model.norm.weight" in load_file(other / WEIGHTS)
    edit_tensors(other / WEIGHTS, lambda tensors: tensors | {"mtp.fc.weight": torch.ones(2, 2)})
    found = open_model(other)
    assert found.spec == expected.spec
    assert all(torch.equal(tensor.read(), found.tensors[key].read()) for key, tensor in expected.tensors.items())


@pytest.mark.parametrize(("outer", "inner"), [(True, False), (None, True), (None, None), (False, False)])
def test_a_saved_head_is_used_whatever_the_tie_flags_say(tmp_path, outer, inner):
    config = config_of("mistral3")
    config.tie_word_embeddings = False
    model = save_model(tmp_path, config)
    text = config.text_config.to_dict() | {"tie_word_embeddings": inner}
    edit_json(model / "config.json", tie_word_embeddings=outer, text_config=text)
    head = load_file(model / WEIGHTS)["language_model.lm_head.weight"]
    assert torch.equal(open_model(model).tensors[None, "head", "weight"].read(), head)
    edit_tensors(model / WEIGHTS, lambda tensors: tensors.pop("language_model.lm_head.weight"))
    if outer or inner:
        tensors = open_model(model).tensors
        assert tensors[None, "head", "weight"] == tensors[None, "embedding", "weight"]
    else:
        with pytest.raises(ManyLoraError, match=r"lack.*lm_head"):
            open_model(model)


def test_end_tokens_and_the_template_come_from_either_level(tmp_path):
    config = config_of("gemma3")
    model = save_model(tmp_path, config)
    (model / "generation_config.json").unlink()
    assert open_model(model).eos_token_ids == (GenerationConfig.from_model_config(config).eos_token_id,) == (2,)
    edit_json(model / "config.json", eos_token_id=[1, 106])
    assert open_model(model).eos_token_ids == (1, 106)
    make_tokenizer(model, template=None)
    (model / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    assert open_model(model).tokenizer_files().chat_template == CHAT_TEMPLATE
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    with LLM(model, launcher="threads") as llm, pytest.raises(ManyLoraError, match="image"):
        llm.chat([{"role": "user", "content": [image]}])


def test_a_chat_ends_at_the_tokenizers_end_token_though_no_config_names_it(tmp_path):
    model = save_model(tmp_path, config_of("qwen3_5"))
    make_tokenizer(model)
    assert EOS not in open_model(model).eos_token_ids
    params = SamplingParams(max_tokens=3, logit_bias={EOS: 99})
    with LLM(model, launcher="threads") as llm:
        assert llm.chat([{"role": "user", "content": "a"}], params)[0].outputs[0].finish_reason == "stop"
        assert llm.generate("a", params)[0].outputs[0].finish_reason == "length"


def test_a_text_only_llama_has_no_use_for_a_vision_tower(tmp_path):
    model = save_model(tmp_path, config_of("llama"))
    save_file(load_file(model / WEIGHTS) | {"vision_tower.weight": torch.ones(2)}, model / WEIGHTS)
    with pytest.raises(ManyLoraError, match=r"no use for.*vision_tower"):
        open_model(model)
