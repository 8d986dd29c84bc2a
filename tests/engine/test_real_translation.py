"""t5-small, with a LoRA and with the example's language adapters."""

import json
from pathlib import Path

import pytest
from seq2seq import assert_generates, make_adapter, params_of, reference

from manylora import LLM

MODEL, LANGUAGES = "google-t5/t5-small", Path(__file__).parents[2] / "examples" / "languages"
QUESTION = "Where is the nearest restaurant?"  # not among the training sentences


@pytest.mark.parametrize(("tp", "pp"), [pytest.param(1, 1, marks=pytest.mark.thorough), (2, 3)])
def test_mixed_loras_and_widths_equal_transformers(tmp_path, tp, pp):
    adapter, names = make_adapter(tmp_path / "lora", MODEL, target_modules=["k", "v"]), [None, None, "lora"]
    prompts = [f"translate English to {language}: {QUESTION}" for language in ("French", "German", "Romanian")]
    options = [{"max_tokens": 12, "num_beams": 5, "n": 2}, {"max_tokens": 12}, {"max_tokens": 6, "num_beams": 2}]
    with LLM(MODEL, {"lora": adapter}, tp=tp, pp=pp, launcher="threads") as llm:
        results = llm.generate(prompts, list(map(params_of, options)), names)
    for result, own in zip(results, options, strict=True):
        assert_generates(result, reference(MODEL, adapter if result.adapter else None), own)


def test_the_example_translates_as_the_adapters_library_does(run):
    status, out, _ = run("generate", MODEL, QUESTION, "--adapters", LANGUAGES, "--num-beams", 5, "--json")
    texts = {line["adapter"]: line["text"] for line in map(json.loads, out.splitlines())}
    assert status == 0
    assert texts["french"] == "Où est le restaurant le plus près?"
    assert texts["german"] == "Wo ist das nächstgelegene Restaurant?"
