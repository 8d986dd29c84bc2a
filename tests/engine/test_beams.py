"""Beam search and constraints on a decoder-only model, against transformers."""

import json

import pytest
from seq2seq import assert_generates, params_of
from tiny import TOLERANCE, VOCAB, assert_matches, prompts, reference

from manylora import ManyLoraError, SamplingParams

ENDS = {"stop_token_ids": list(range(10, 40))}
REQUESTS = [
    (None, {"max_tokens": 20, "num_beams": 5, "n": 5}),
    ("one", {"max_tokens": 12, "no_repeat_ngram_size": 1}),
    ("wide", {"max_tokens": 12, "num_beams": 2, "repetition_penalty": 1.7, "no_repeat_ngram_size": 2}),
    ("five", {"max_tokens": 25, "num_beams": 3, "n": 3, "early_stopping": True, "min_tokens": 4, **ENDS}),
    ("five", {"max_tokens": 25, "num_beams": 3, "n": 3, "early_stopping": "never", "length_penalty": 1.5, **ENDS}),
    ("late", {"max_tokens": 25, "num_beams": 4, "n": 2, "length_penalty": -0.5, **ENDS}),
    ("late", {"max_tokens": 25, "num_beams": 4, "n": 4, **ENDS}),
]


def test_widths_and_adapters_differ_in_one_batch(zoo, llm):
    arguments = (
        prompts(15, 40, 3, 32, 32, 8, 1),
        [params_of(own) for _, own in REQUESTS],
        [name for name, _ in REQUESTS],
    )
    results = llm.generate(*arguments)
    for result, (name, options) in zip(results, REQUESTS, strict=True):
        assert_generates(result, reference(zoo.model, zoo.adapters[name]), options)
        assert_matches(result, zoo.model, zoo.adapters[name])
    with zoo.engine(tp=2, pp=3, max_model_len=64, kv_cache_bytes=18 * 8192, max_num_batched_tokens=20) as tight:
        for one, other in zip(results, tight.generate(*arguments), strict=True):
            assert [each.token_ids for each in other.outputs] == [each.token_ids for each in one.outputs]
            assert other.outputs[0].logprobs == pytest.approx(one.outputs[0].logprobs, abs=TOLERANCE)
        stats = tight._engine.stats()
        assert stats.preemptions > 0
        assert stats.kv_blocks_used == 0


def test_a_stream_gets_each_beam_whole_and_stop_strings_end_beams(llm):
    whole = llm.generate("abc", SamplingParams(num_beams=3, max_tokens=9, logprobs=2))[0].outputs[0]
    assert len(whole.top_logprobs) == 9
    stop = next(character for character in whole.text[2:] if character.isascii())
    params = SamplingParams(num_beams=3, n=3, max_tokens=9, stop=stop, length_penalty=0)
    outputs, pieces = llm.generate("abc", params)[0].outputs, list(llm.stream("abc", params))
    assert (outputs[0].finish_reason, any(stop in output.text for output in outputs)) == ("stop", False)
    assert [(p.text, p.token_ids, p.score) for p in pieces] == [(o.text, o.token_ids, o.score) for o in outputs]


def test_a_stop_string_ends_a_beam_across_tokens_that_have_no_text(zoo, llm):
    a, b = zoo.tokenizer.encode("ab")
    (request,) = llm._engine.generations([[1]], SamplingParams(num_beams=2, stop="ab"), None, streamed=False)
    for gap in (0, 1, 5, 70):
        assert request.ends_in_stop((b, b, b, a, *[VOCAB + 9] * gap, b))  # an id that the tokenizer lacks
        assert not request.ends_in_stop((a, a, a, b, *[VOCAB + 9] * gap, b))


@pytest.mark.parametrize("options", [{"n": 3, "seed": 1}, {"n": 3, "num_beams": 3}], ids=str)
def test_every_answer_follows_the_schema(llm, options):
    schema = {"type": "array", "items": {"enum": ["ab", 7]}, "minItems": 2, "maxItems": 2}
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    outputs = llm.generate("abc", SamplingParams(response_format=form, max_tokens=200, **options))[0].outputs
    assert [(len(items := json.loads(each.text)), set(items) <= {"ab", 7}) for each in outputs] == [(2, True)] * 3


@pytest.mark.parametrize("options", [{"n": 3}, {"temperature": 0.7}, {"top_k": 5}, {"length_penalty": 1e9}], ids=str)
def test_what_beams_cannot_do_is_refused(llm, options):
    with pytest.raises(ManyLoraError, match=next(iter(options))):
        llm.generate("abc", SamplingParams(num_beams=2, **options))
