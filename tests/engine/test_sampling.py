"""SamplingParams, against transformers' logits processors where it has them."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from tiny import (
    EOS,
    TOLERANCE,
    VOCAB,
    assert_matches,
    edit_json,
    expected_distributions,
    expected_scores,
    prompts,
    reference,
    sampled,
)

from manylora import LLM, ManyLoraError, ManyLoraWarning, SamplingParams
from manylora.cluster.core import Core

(PROMPT,) = prompts(21)


@pytest.fixture(scope="module", params=[1, 3], ids="tp {}".format)
def engine(request, zoo):
    with zoo.engine(tp=request.param) as llm:
        yield llm


def answer(llm, params, adapter=None):
    return llm.generate([PROMPT], params, adapter)[0].outputs[0]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"repetition_penalty": 1.8}, {"repetition_penalty": 1.8}),
        ({"logit_bias": {5: 2.5, 290: 3.0}}, {"sequence_bias": [[[5], 2.5], [[290], 3.0]]}),
        ({"logit_bias": {EOS: 50.0}, "min_tokens": 6}, {"sequence_bias": [[[EOS], 50.0]], "min_new_tokens": 6}),
    ],
    ids=str,
)
def test_greedy_equals_transformers(zoo, engine, ours, theirs):
    model = reference(zoo.model, zoo.adapters["five"])
    expected = model.generate(input_ids=torch.tensor([PROMPT]), max_new_tokens=30, do_sample=False, **theirs)
    (result,) = engine.generate([PROMPT], SamplingParams(max_tokens=30, temperature=0, logprobs=0, **ours), "five")
    assert result.outputs[0].token_ids == expected[0, len(PROMPT) :].tolist()
    assert_matches(result, zoo.model, zoo.adapters["five"])  # the model's own, before any penalty


def test_presence_and_frequency_penalties_count_the_answer_alone(zoo, engine):
    tokens = answer(engine, sampled(40, temperature=0, presence_penalty=-1.5, frequency_penalty=0.7)).token_ids
    scores = expected_distributions(zoo.model, None, PROMPT + tokens)[len(PROMPT) - 1 :]
    for step, token in enumerate(tokens):
        counts = torch.bincount(torch.tensor(tokens[:step], dtype=torch.long), minlength=VOCAB)
        assert token == (scores[step] + 1.5 * (counts > 0) - 0.7 * counts).argmax()
    assert len(set(tokens)) < len(tokens)


@pytest.mark.parametrize(
    "filters", [{}, {"top_k": 5}, {"top_p": 0.4}, {"min_p": 0.2}, {"top_k": 30, "top_p": 0.7, "min_p": 0.1}], ids=str
)
def test_samples_follow_the_distribution(zoo, engine, filters):
    warpers = {"top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}
    scores = expected_distributions(zoo.model, None, PROMPT[:3])[-1:] / 0.7
    for name, value in filters.items():
        scores = getattr(transformers, f"{warpers[name]}LogitsWarper")(value)(None, scores)
    expected = 3000 * scores[0].softmax(-1)
    (result,) = engine.generate([PROMPT[:3]], sampled(1, n=3000, temperature=0.7, **filters))
    counts = torch.bincount(torch.tensor([output.token_ids[0] for output in result.outputs]), minlength=VOCAB)
    assert counts[expected == 0].sum() == 0
    assert ((counts - expected).abs() <= 4 * expected.sqrt() + 2).all()


def test_top_logprobs(zoo, engine):
    for count in (4, VOCAB):
        output = answer(engine, sampled(5, logprobs=count, temperature=1.5, top_k=9), "one")
        rows = expected_distributions(zoo.model, zoo.adapters["one"], PROMPT + output.token_ids)[len(PROMPT) - 1 : -1]
        for top, row in zip(output.top_logprobs, rows, strict=True):
            values, tokens = row.topk(count)
            assert top == pytest.approx(dict(zip(tokens.tolist(), values.tolist(), strict=True)), abs=TOLERANCE)
            assert list(top.values()) == sorted(top.values(), reverse=True)
    assert answer(engine, sampled(logprobs=0)).top_logprobs is None
    assert answer(engine, sampled(logprobs=None)).logprobs is None


def test_n_answers_differ_and_do_not_depend_on_how_they_are_grouped(zoo, llm):
    params = sampled(30, n=5, frequency_penalty=0.5)
    (result,) = llm.generate([PROMPT], params, "three")
    assert [output.index for output in result.outputs] == [0, 1, 2, 3, 4]
    assert len({tuple(output.token_ids) for output in result.outputs}) == 5
    assert_matches(result, zoo.model, zoo.adapters["three"])
    with zoo.engine(max_batch_size=2, pp=2) as narrow:
        assert narrow.generate([PROMPT], params, "three")[0].outputs == result.outputs


def test_seeds(llm):
    seeds = [1, 1, 2, -1, None, None]
    results = llm.generate([PROMPT] * 6, [sampled(seed=seed) for seed in seeds])
    assert sorted(Counter(tuple(result.outputs[0].token_ids) for result in results).values()) == [1, 1, 1, 1, 2]


def test_what_ends_an_answer(llm):
    whole = answer(llm, sampled(20))
    assert (len(whole.token_ids), whole.finish_reason) == (20, "length")
    stopped = answer(llm, sampled(20, stop_token_ids=[whole.token_ids[4]]))
    assert (stopped.token_ids, stopped.finish_reason) == (whole.token_ids[:5], "stop")
    ended = answer(llm, SamplingParams(logit_bias={EOS: 99}))
    assert (ended.token_ids, ended.text, ended.finish_reason) == ([EOS], "", "stop")
    assert answer(llm, sampled(3, logit_bias={EOS: 99})).token_ids == [EOS] * 3
    (at_the_limit,) = llm.generate(prompts(250), sampled(100))[0].outputs
    assert (len(at_the_limit.token_ids), at_the_limit.finish_reason) == (6, "length")


def test_unset_fields_take_the_generation_config(zoo, llm, tmp_path):
    model = zoo.copy("tiny", tmp_path)
    edit_json(model / "generation_config.json", do_sample=True, temperature=0.6, top_k=3, max_new_tokens=7)
    with LLM(model) as configured:
        assert answer(configured, sampled(None)) == answer(llm, sampled(7, temperature=0.6, top_k=3))
        assert answer(configured, sampled(9, top_k=0, temperature=1)) == answer(llm, sampled(9))
    edit_json(model / "generation_config.json", do_sample=False, typical_p=0.5)
    with pytest.warns(ManyLoraWarning, match="typical_p"), LLM(model) as configured:
        assert answer(configured, sampled(9)) == answer(llm, sampled(9, temperature=0))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("max_tokens", 0),
        ("max_tokens", 2.5),
        ("max_tokens", True),
        ("min_tokens", 13),
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", "hot"),
        ("top_p", 0),
        ("top_p", 1.5),
        ("top_k", -2),
        ("min_p", 2),
        ("seed", 2**64),
        ("n", 0),
        ("stop", ""),
        ("stop", [1]),
        ("stop_token_ids", 3),
        ("stop_token_ids", [VOCAB]),
        ("logprobs", VOCAB + 1),
        ("logit_bias", {VOCAB: 1.0}),
        ("logit_bias", {1: float("inf")}),
        ("logit_bias", dict.fromkeys(range(VOCAB), float("-inf"))),
        ("repetition_penalty", 0),
        ("ignore_eos", "no"),
        ("num_beams", 9999),
        ("early_stopping", "soon"),
        ("response_format", {"type": "text", "json_schema": {"schema": {}}}),
        ("forced_bos_token_id", VOCAB),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_field_is_refused_by_name(llm, field, value):
    with pytest.raises(ManyLoraError, match=field):
        answer(llm, sampled(**{field: value}))
    assert len(answer(llm, sampled()).token_ids) == 12


def test_a_token_after_a_stop_string_cannot_fail_the_other_answers(zoo, monkeypatch):
    """Only "a" is allowed, and only once. The core never hears of the stop string, so it asks for a second token."""
    monkeypatch.setattr(Core, "_steer", lambda *_: None)
    bans = {token: np.float32("-inf") for token in range(VOCAB) if [token] != zoo.tokenizer.encode("a")}
    params = SamplingParams(n=3, stop="a", no_repeat_ngram_size=1, logit_bias=bans)
    with zoo.engine(max_batch_size=2) as llm:
        assert [each.finish_reason for each in llm.generate([1, 2], params)[0].outputs] == ["stop"] * 3
        for failing in (replace(params, stop=None), replace(params, stop=None, n=1, num_beams=2)):
            with pytest.raises(ManyLoraError, match="no token has a finite score"):
                llm.generate([1, 2], failing)


@pytest.mark.parametrize("tp", [1, 3])
def test_processed_logprobs_are_those_of_the_distribution_that_was_sampled(zoo, tp):
    """With a top_k of 2, at least one of three ranks has no allowed token."""
    repetition, temperature = transformers.RepetitionPenaltyLogitsProcessor, transformers.TemperatureLogitsWarper
    cases = [
        ({"temperature": 0.7}, [temperature(0.7)]),
        ({"temperature": 1.5, "top_k": 2}, [temperature(1.5), transformers.TopKLogitsWarper(2)]),
        ({"top_p": 0.6, "repetition_penalty": 1.4}, [repetition(1.4), transformers.TopPLogitsWarper(0.6)]),
        ({"min_p": 0.2}, [transformers.MinPLogitsWarper(0.2)]),
        ({"temperature": 0, "logit_bias": {7: 4}}, [transformers.SequenceBiasLogitsProcessor([[[7], 4.0]])]),
    ]
    others = [sampled(3, temperature=0.5, forced_bos_token_id=9), SamplingParams(num_beams=2, max_tokens=3, logprobs=1)]
    with zoo.engine(tp=tp, logprobs_mode="processed_logprobs") as llm:
        params = [sampled(5, logprobs=4, **own) for own, _ in cases] + others
        *results, forced, beams = llm.generate([PROMPT] * len(params), params, "five")
        scores = llm.score([PROMPT], "five")[0]
    for result, (_, processors) in zip(results, cases, strict=True):
        (output,) = result.outputs
        tokens = torch.tensor([PROMPT + output.token_ids])
        with torch.no_grad():
            logits = reference(zoo.model, zoo.adapters["five"])(tokens).logits
        for at, (token, logprob, top) in enumerate(
            zip(output.token_ids, output.logprobs, output.top_logprobs, strict=True), len(PROMPT)
        ):
            expected = transformers.LogitsProcessorList(processors)(tokens[:, :at], logits[:, at - 1])[0].log_softmax(0)
            best = {int(each): expected[each].item() for each in expected.topk(4).indices if expected[each].isfinite()}
            assert logprob == pytest.approx(expected[token].item(), abs=TOLERANCE)
            assert top == pytest.approx(best, abs=TOLERANCE)
    assert (forced.outputs[0].token_ids[0], forced.outputs[0].logprobs[0]) == (9, 0)
    assert_matches(beams, zoo.model, zoo.adapters["five"])
    assert scores == pytest.approx(expected_scores(zoo.model, zoo.adapters["five"], PROMPT), abs=TOLERANCE)
