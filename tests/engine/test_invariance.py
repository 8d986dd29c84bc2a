"""At a given TP, a seeded request has the same bits whatever else the engine is doing."""

import pytest
import torch
from tiny import prompts, sampled

PARAMS = sampled(40, temperature=0.9, top_p=0.95, top_k=200, repetition_penalty=1.1, presence_penalty=0.2, logprobs=3)
(PROMPT,) = prompts(75, seed=7)


def among_others(llm, zoo):
    names = list(zoo.adapters)
    others = prompts(*range(9, 9 + 7 * len(names), 7))
    params = [sampled(30 + i, seed=i, logprobs=i) for i in range(len(names))]
    return llm.generate([*others, PROMPT], [*params, PARAMS], [*names, "wide"])[-1]


@pytest.mark.parametrize(
    ("tp", "dtype"),
    [
        pytest.param(1, "float32", marks=pytest.mark.thorough),
        (1, "bfloat16"),
        (3, "float16"),
        pytest.param(4, "float32", marks=pytest.mark.thorough),
    ],
)
def test_bits_do_not_depend_on_the_batch(zoo, tp, dtype):
    with zoo.engine(tp=tp, dtype=dtype) as llm:
        (alone,) = llm.generate([PROMPT], PARAMS, "wide")
        cached = among_others(llm, zoo)
        assert (alone.num_cached_tokens, cached.num_cached_tokens) == (0, 64)
        assert cached.outputs == alone.outputs
        (scores,) = llm.score([PROMPT + alone.outputs[0].token_ids], "wide")
        assert scores[-40:] == alone.outputs[0].logprobs  # prefilled, where those were decoded

    chunked = {"pp": 3, "max_num_batched_tokens": 13}
    for options in ({}, {"pp": 2}, chunked, {"enforce_eager": True}) if tp == 1 else (chunked | {"pp": 6 - tp},):
        with zoo.engine(tp=tp, dtype=dtype, **options) as llm:
            assert among_others(llm, zoo).outputs == alone.outputs, options

    blocks = 5 * (3 if tp == 1 else 1) * 2 * 16 * 16 * getattr(torch, dtype).itemsize * 12
    with zoo.engine(tp=tp, dtype=dtype, kv_cache_bytes=blocks, max_model_len=128) as llm:
        *_, last = llm.generate([*prompts(30), PROMPT], [sampled(90), PARAMS], [None, "wide"])
        assert llm._engine.stats().preemptions > 0
        assert last.outputs == alone.outputs


def test_bits_do_not_depend_on_the_thread_count(zoo, monkeypatch):
    outputs = []
    monkeypatch.setattr("manylora.worker.rank.usable_cores", lambda: 5)
    monkeypatch.setattr("manylora.cluster.deploy.launcher.usable_cores", lambda: 5)
    for threads in (1, 2, 5):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        with zoo.engine() as llm:
            outputs.append(among_others(llm, zoo).outputs)
    assert outputs[0] == outputs[1] == outputs[2]


def test_a_seed_gives_the_same_tokens_at_another_tp(zoo, llm):
    with zoo.engine(tp=3) as sharded:
        one, three = (engine.generate([PROMPT], PARAMS, "one")[0].outputs[0] for engine in (llm, sharded))
    assert one.token_ids == three.token_ids
