"""Drafts change how many steps an answer takes, and no bit of it."""

from dataclasses import replace

import pytest
import seq2seq
from families import build
from tiny import VOCAB, assert_matches, make_adapter, prompts, sampled
from tool_use import MARKERS, QUESTION, TOOLS, make_tool_tokenizer

from manylora import LLM, ManyLoraError, SamplingParams
from manylora.cluster.decoding.ngrams import NgramDrafter
from manylora.cluster.decoding.speculation import Guess
from manylora.cluster.deploy import ranks
from manylora.worker.runner import Runner

NGRAM = {"method": "ngram", "num_speculative_tokens": 6}
thorough = pytest.mark.thorough


def schema(**properties):
    whole = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": whole}}}


PERSON = schema(first_name={"type": "string", "maxLength": 5}, is_known={"type": "boolean"}) | {"ignore_eos": False}
PARAMS = [
    sampled(30, temperature=0, logprobs=3),
    sampled(31, top_p=0.9, n=3),
    sampled(32, repetition_penalty=1.3, presence_penalty=0.4, frequency_penalty=0.5, temperature=0.3),
    sampled(33, no_repeat_ngram_size=2, temperature=0.1, logit_bias={5: 6, 6: 6, 7: 6}),
    sampled(34, min_tokens=9, stop_token_ids=list(range(60))),
    sampled(60, n=2, **PERSON),
    SamplingParams(num_beams=2, max_tokens=9, logprobs=0),
]
INPUTS = prompts(20, 15, 3, 33, 9, 16, 8)
NAMES = ["one", None, "wide", "one", "five", "one", None]


def outputs(results):
    return [result.outputs for result in results]


@pytest.fixture
def foresee(monkeypatch):
    """Makes the drafter guess these results' answers, with a wrong token in every `period`."""

    def foresee(results, period=5):
        texts = [result.prompt_token_ids + output.token_ids for result in results for output in result.outputs]

        def guess(_, sequence, limit):
            source = sequence.group.source
            known = (source + sequence.tokens[1:] if source else sequence.tokens).tolist()
            text = next((text for text in texts if text[: len(known)] == known), [])
            places = range(len(known), min(len(text), len(known) + limit))
            return Guess(tuple(text[place] ^ (place % period == 0) for place in places), 1000)

        monkeypatch.setattr(NgramDrafter, "guess", guess)

    return foresee


def assert_drafts_were_right_and_wrong(engine):
    stats = engine._engine.stats()
    assert stats.drafted_tokens > stats.accepted_tokens > 10
    assert stats.kv_blocks_used == 0


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tp": 2, "pp": 2, "max_num_batched_tokens": 24},
        pytest.param({"quantization": "w4a8", "kv_cache_dtype": "fp8", "dtype": "bfloat16"}, marks=thorough),
        pytest.param({"logprobs_mode": "processed_logprobs", "enforce_eager": True}, marks=thorough),
        pytest.param({"kv_cache_bytes": 12 * 5 * 3 * 2 * 16 * 16 * 4, "max_model_len": 80}, marks=thorough),
    ],
    ids=str,
)
def test_the_same_bits_with_every_kind_of_sampling(zoo, foresee, options):
    with zoo.engine(**options) as plain:
        foresee(expected := plain.generate(INPUTS, PARAMS, NAMES))
    with zoo.engine(speculative_config=NGRAM, **options) as engine:
        assert outputs(engine.generate(INPUTS, PARAMS, NAMES)) == outputs(expected)
        assert_drafts_were_right_and_wrong(engine)
        assert (engine._engine.stats().preemptions > 0) == ("kv_cache_bytes" in options)


def test_the_same_bits_through_failed_ranks(zoo, llm, foresee, monkeypatch):
    foresee(expected := llm.generate(INPUTS, PARAMS, NAMES))
    step, numbers = Runner.step, iter(range(10**6))
    monkeypatch.setattr(ranks, "_GRACE_SECONDS", 0.01)
    monkeypatch.setattr(Runner, "step", lambda self, plan: 1 / 0 if next(numbers) == 4 else step(self, plan))
    with zoo.engine(speculative_config=NGRAM) as engine:
        assert outputs(engine.generate(INPUTS, PARAMS, NAMES)) == outputs(expected)
        assert engine._engine.stats().restarts == 1
        assert_drafts_were_right_and_wrong(engine)


def test_an_answer_ends_inside_an_accepted_run(zoo, llm, foresee):
    (whole,) = llm.generate("abc", endless := sampled(40, allowed_token_ids=list(range(64, 90))))
    text, tokens = whole.outputs[0].text, whole.outputs[0].token_ids
    params = [replace(endless, max_tokens=length) for length in range(8, 15)]
    params += [replace(endless, stop=text[end : end + 3]) for end in range(8, 15)]
    params += [replace(endless, stop_token_ids=[token]) for token in tokens[8:15]]
    params += [sampled(60, seed=seed, **PERSON) for seed in range(4)]
    expected = [llm.generate("abc", each)[0] for each in params]
    foresee([whole, *expected], period=1000)
    with zoo.engine(speculative_config=NGRAM) as engine:
        for each, result in zip(params, expected, strict=True):
            pieces = list(engine.stream("abc", each))
            assert "".join(piece.text for piece in pieces) == result.outputs[0].text
            assert [token for piece in pieces for token in piece.token_ids] == result.outputs[0].token_ids
            assert pieces[-1].finish_reason == result.outputs[0].finish_reason
        assert engine._engine.stats().accepted_tokens > 150


@pytest.mark.parametrize("variant", [pytest.param("gemma3_text", marks=thorough), "qwen3_5_text"])
def test_windows_and_recurrent_states_roll_back(tmp_path, foresee, variant):
    model, adapter = build(tmp_path, variant)
    request = (INPUTS[:3], [replace(each, max_tokens=70) for each in PARAMS[:3]], ["a", None, "a"])
    with LLM(model, {"a": adapter}) as plain:
        foresee(expected := plain.generate(*request))
    with LLM(model, {"a": adapter}, pp=2, launcher="threads", speculative_config=NGRAM) as engine:
        assert outputs(engine.generate(*request)) == outputs(expected)
        assert_drafts_were_right_and_wrong(engine)


@pytest.mark.parametrize(
    ("name", "options"), [("t5", {}), pytest.param("bart", {"tp": 2, "pp": 3}, marks=thorough)], ids=str
)
def test_the_same_bits_on_an_encoder_decoder_model(tmp_path, foresee, name, options):
    model = seq2seq.make_model(tmp_path / name, name)
    adapters = {"a": seq2seq.make_adapter(tmp_path / "a", model, target_modules="all-linear")}
    forced = sampled(21, forced_bos_token_id=5, forced_eos_token_id=2)
    params = [*PARAMS[:5], forced, PARAMS[-1]]
    request = (list(map(seq2seq.unpadded, INPUTS)), params, [each and "a" for each in NAMES])
    with LLM(model, adapters, launcher="threads", **options) as plain:
        foresee(expected := plain.generate(*request))
    with LLM(model, adapters, launcher="threads", speculative_config=NGRAM, **options) as engine:
        assert outputs(engine.generate(*request)) == outputs(expected)
        assert_drafts_were_right_and_wrong(engine)


@thorough
def test_the_same_tool_calls(zoo, foresee, tmp_path):
    def calls(engine):
        params = SamplingParams(n=4, seed=1, max_tokens=150, temperature=3, logprobs=0)
        results = engine.chat(QUESTION, params, tools=TOOLS, tool_choice="required")
        functions = [call["function"] for each in results[0].outputs for call in each.tool_calls or ()]
        return results, functions, [(each.token_ids, each.logprobs) for each in results[0].outputs]

    tokenizer = make_tool_tokenizer(tmp_path, MARKERS, special=True)
    options = {"tokenizer": tokenizer, "tool_call_parser": "hermes", "reasoning_parser": "qwen3"}
    with zoo.engine(**options) as plain:
        results, *expected = calls(plain)
    foresee(results)
    with zoo.engine(speculative_config=NGRAM, **options) as engine:
        assert expected[0]
        assert list(calls(engine)[1:]) == expected
        assert_drafts_were_right_and_wrong(engine)


def test_a_stop_token_that_a_schema_forces_ends_the_cores_work_too(zoo, llm):
    params = sampled(60, stop_token_ids=zoo.tokenizer.encode("_"), **PERSON)
    with zoo.engine(speculative_config=NGRAM | {"num_speculative_tokens": 12}) as engine:
        (request,) = engine._engine.generations(["abc"], params, None, streamed=False)
        (call := engine._engine.call()).finish([request])
    assert request.result().outputs == llm.generate("abc", params)[0].outputs
    assert call.num_tokens == len(request.answers[0].token_ids) < 15


def test_a_schemas_own_tokens_are_drafted(zoo, llm):
    params = sampled(60, **PERSON)
    with zoo.engine(speculative_config=NGRAM | {"prompt_lookup_min": 50}) as engine:
        assert outputs(engine.generate("abc", params)) == outputs(llm.generate("abc", params))
        stats = engine._engine.stats()
    assert stats.drafted_tokens == stats.accepted_tokens > 10


def test_earlier_answers_are_drafted_only_for_the_same_adapter_and_salt(zoo):
    def accepted(adapter, **changes):
        before = engine._engine.stats().accepted_tokens
        (result,) = engine.generate(INPUTS[:1], sampled(60, **changes), adapter)
        assert_matches(result, zoo.model, zoo.adapters["one"])
        return engine._engine.stats().accepted_tokens - before

    adapters = {"a": zoo.adapters["one"], "b": zoo.adapters["one"]}
    with zoo.engine(adapters=adapters, speculative_config='{"method": "ngram"}') as engine:
        first = accepted("a")
        assert accepted("b") == accepted("a", cache_salt="other") == first < 10
        assert accepted("a") > 40


def test_an_answer_that_met_a_stop_string_is_drafted_later(zoo, llm):
    endless = sampled(200, allowed_token_ids=list(range(64, 90)))
    params = replace(endless, stop=llm.generate("abc", endless)[0].outputs[0].text[40:44])
    with zoo.engine(speculative_config=NGRAM) as engine:
        assert outputs(engine.generate("abc", params)) == outputs(engine.generate("abc", params))
        assert engine._engine.stats().accepted_tokens > 25


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_no_token_is_drafted_that_only_an_earlier_version_had(zoo, tmp_path, monkeypatch):
    wider = make_adapter(tmp_path / "a", zoo.model, trainable_token_indices=[301, 302], vocab_size=VOCAB + 2)
    step, tokens = Runner.step, set()
    with zoo.engine(adapters={"a": wider}, speculative_config=NGRAM) as engine:
        engine.generate(INPUTS[:1], sampled(9, logit_bias={VOCAB: 100}, forced_bos_token_id=7), "a")
        engine.add_adapter("a", zoo.adapters["one"])
        monkeypatch.setattr(Runner, "step", lambda self, plan: tokens.update(plan.tokens.tolist()) or step(self, plan))
        engine.generate(INPUTS[:1], sampled(9, forced_bos_token_id=7), "a")
    assert max(tokens) < VOCAB


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "eagle"}, "'method' is 'eagle', which is not supported; expected one of 'ngram'"),
        ({"model": "small", "num_speculative_tokens": 3}, "'method' is 'draft_model', which is not supported"),
        (NGRAM | {"disable_by_batch_size": 4}, "has 'disable_by_batch_size', which is not supported"),
        (NGRAM | {"num_speculative_tokens": 0}, "'num_speculative_tokens' is 0"),
        (NGRAM | {"prompt_lookup_min": 5, "prompt_lookup_max": 4}, "'prompt_lookup_max' is 4"),
        ("ngram", "expected an object such as"),
    ],
)
def test_other_methods_and_keys_are_refused_by_name(zoo, config, message):
    with pytest.raises(ManyLoraError, match=message):
        zoo.engine(speculative_config=config)
