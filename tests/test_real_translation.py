"""t5-small, with the example's language adapters."""

import json
from pathlib import Path

from seq2seq import assert_generates, params_of, reference

from manylora import LLM

MODEL, LANGUAGES = "google-t5/t5-small", Path(__file__).parents[1] / "examples" / "languages"
QUESTION = "Where is the nearest restaurant?"  # not among the training sentences


def test_greedy_and_beams_equal_transformers_beside_the_languages(run):
    prompts = [f"translate English to {language}: {QUESTION}" for language in ("French", "German")]
    options = [{"max_tokens": 20, "num_beams": 5, "n": 2}, {"max_tokens": 20}]
    with LLM(MODEL, LANGUAGES, tp=2, pp=3, launcher="threads") as llm:
        results = llm.generate(
            [*prompts, QUESTION], [*map(params_of, options), params_of(options[1])], [None, None, "german"]
        )
    for result, own in zip(results, options, strict=False):
        assert_generates(result, reference(MODEL), own)

    status, out, _ = run("generate", MODEL, QUESTION, "--adapters", LANGUAGES, "--num-beams", 5, "--json")
    texts = {line["adapter"]: line["text"] for line in map(json.loads, out.splitlines())}
    assert status == 0
    # As the `adapters` library has them.
    assert texts["french"] == "Où est le restaurant le plus près?"
    assert texts["german"] == "Wo ist das nächstgelegene Restaurant?" == results[2].outputs[0].text
