"""Real weights: SmolLM2 with the example adapters, and distilgpt2."""

import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from tiny import assert_matches, make_adapter, sampled
from transformers import AutoModelForCausalLM, AutoTokenizer

from manylora import LLM, SamplingParams

pytestmark = pytest.mark.xdist_group("ray")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS = Path(__file__).parents[2] / "examples" / "adapters"
NAMES = [None, "capitals", "json", "pirate"]
CONVERSATION = [{"role": "user", "content": "What is a lighthouse?"}]  # not among the training questions
GREEDY = SamplingParams(max_tokens=48, temperature=0)


@pytest.fixture(scope="module")
def pefts_answers():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), ADAPTERS / "json"
    )
    for name in NAMES[1:]:
        model.load_adapter(ADAPTERS / name, name)
    batch = tokenizer.apply_chat_template([CONVERSATION] * 4, add_generation_prompt=True, return_tensors="pt")
    names = [name or "__base__" for name in NAMES]
    rows = model.eval().generate(**batch, max_new_tokens=GREEDY.max_tokens, do_sample=False, adapter_names=names)
    return tokenizer.batch_decode(rows[:, batch.input_ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize(
    ("tp", "pp", "dtype"),
    [
        (1, 1, "float32"),
        pytest.param(1, 1, "auto", marks=pytest.mark.thorough),
        pytest.param(2, 2, "auto", marks=pytest.mark.thorough),
    ],
)
def test_greedy_answers_are_pefts(request, pefts_answers, tp, pp, dtype):
    if tp > 1:
        request.getfixturevalue("ray_cluster")
    with LLM(MODEL, ADAPTERS, tp=tp, pp=pp, dtype=dtype) as llm:
        assert [result.outputs[0].text for result in llm.chat([CONVERSATION] * 4, GREEDY, NAMES)] == pefts_answers


def test_the_examples_are_small_and_do_what_they_say(pefts_answers):
    base, capitals, as_json, pirate = pefts_answers
    assert capitals.isupper()
    assert not base.isupper()
    assert "lighthouse" in json.loads(as_json)["answer"]
    assert pirate.startswith("Arr")
    assert all(sum(file.stat().st_size for file in folder.iterdir()) < 10**6 for folder in ADAPTERS.iterdir())


@pytest.mark.thorough
def test_distilgpt2_with_an_adapter_of_every_linear(tmp_path):
    model = "distilbert/distilgpt2"
    adapter = make_adapter(tmp_path / "a", model, 0.05, target_modules="all-linear", fan_in_fan_out=True)
    with LLM(model, {"a": adapter}, tp=2, pp=2, launcher="threads") as llm:
        for result in llm.generate(["The lighthouse keeper climbed the"] * 2, sampled(6), ["a", None]):
            assert_matches(result, model, adapter if result.adapter else None)
