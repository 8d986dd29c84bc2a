"""Sliding layers free their old KV, and recurrent layers keep only a state. Neither may ever show in an answer."""

from dataclasses import replace

import pytest
import torch
from families import build
from tiny import TOLERANCE, assert_matches, prompts, reference, sampled

from manylora import LLM, SamplingParams
from manylora.cluster.deploy import ranks, startup
from manylora.worker.runner import Runner

PARAMS = sampled(40, temperature=0.9, top_p=0.95, repetition_penalty=1.1, logprobs=2)
(PROMPT,) = prompts(70, seed=7)
WITH_EXPERTS = [pytest.param(name, marks=pytest.mark.thorough) for name in ("gpt_oss", "qwen3_next")]


@pytest.fixture(scope="module", params=["gemma3_text", "qwen3_5_text", *WITH_EXPERTS])
def family(request, tmp_path_factory):
    return build(tmp_path_factory.mktemp("family"), request.param)


def engine(family, **options):
    return LLM(family[0], {"a": family[1]}, launcher="threads", **options)


@pytest.fixture(scope="module")
def alone(family):
    with engine(family) as llm:
        (result,) = llm.generate([PROMPT], PARAMS, "a")
    assert_matches(result, *family)
    return result.outputs


def among_others(llm):
    params = [sampled(50, seed=seed) for seed in range(3)]
    return llm.generate([*prompts(9, 33, 50), PROMPT], [*params, PARAMS], [None, "a", None, "a"])[-1]


@pytest.mark.parametrize(
    "options",
    [{}, {"pp": 2, "max_num_batched_tokens": 13}, pytest.param({"enforce_eager": True}, marks=pytest.mark.thorough)],
    ids=str,
)
def test_bits_do_not_depend_on_the_batch_or_on_a_prefix_hit(family, alone, options):
    with engine(family, **options) as llm:
        first, second = among_others(llm), among_others(llm)
        assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 64)
        assert first.outputs == second.outputs == alone
        (scores,) = llm.score([PROMPT + alone[0].token_ids], "a")
        assert scores[-40:] == alone[0].logprobs  # prefilled, where those were decoded


def test_prompts_that_share_only_their_start(family):
    with engine(family) as llm:
        results = [llm.generate([PROMPT[:40] + end], PARAMS, "a")[0] for end in prompts(30, 31, 32)]
    assert results[-1].num_cached_tokens == 32
    for result in results:
        assert_matches(result, *family)


def test_bits_do_not_depend_on_preemption(family, alone, monkeypatch):
    def with_few_blocks(*arguments, compute=startup.compute_budgets):
        budgets = compute(*arguments)
        return replace(budgets, num_blocks=(budgets.num_blocks - budgets.max_idle_blocks) // 8 * 2)

    monkeypatch.setattr(startup, "compute_budgets", with_few_blocks)
    with engine(family, max_batch_size=8, max_model_len=112, max_num_batched_tokens=16) as llm:
        results = llm.generate([*prompts(*[10] * 6), PROMPT], [*[sampled(100)] * 6, PARAMS], "a")
        assert llm._engine.stats().preemptions > 0
    assert results[-1].outputs == alone
    assert_matches(results[-2], *family)


def test_bits_do_not_depend_on_a_failed_rank_or_on_sleep(family, alone, monkeypatch):
    step, numbers = Runner.step, iter(range(10**6))
    monkeypatch.setattr(ranks, "_GRACE_SECONDS", 0.01)
    monkeypatch.setattr(Runner, "step", lambda self, plan: 1 / 0 if next(numbers) == 20 else step(self, plan))
    with engine(family) as llm:
        assert among_others(llm).outputs == alone
        assert llm._engine.stats().restarts == 1
        llm.sleep()
        llm.wake_up()
        assert among_others(llm).outputs == alone


def test_forks_and_beams(family, alone):
    beams = {"num_beams": 4, "max_new_tokens": 25, "num_return_sequences": 4, "eos_token_id": None, "do_sample": False}
    expected = reference(*family).generate(
        input_ids=torch.tensor([PROMPT]), **beams, output_scores=True, return_dict_in_generate=True
    )
    with engine(family, pp=2) as llm:
        params = [replace(PARAMS, n=3), SamplingParams(num_beams=4, n=4, max_tokens=25, ignore_eos=True)]
        forked, searched = llm.generate([PROMPT] * 2, params, "a")
    assert forked.outputs[0] == alone[0]
    assert_matches(forked, *family)
    assert [output.token_ids for output in searched.outputs] == expected.sequences[:, len(PROMPT) :].tolist()
    scores = [output.score for output in searched.outputs]
    assert scores == pytest.approx(expected.sequences_scores.tolist(), abs=TOLERANCE)
