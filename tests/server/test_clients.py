"""AsyncLLM and connect give what LLM gives."""

import asyncio
import inspect
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import seq2seq
from serving import held_steps, http, metric, serving, wait_until
from tiny import TOLERANCE, assert_matches, expected_scores, prompts, sampled

import manylora
from manylora import ManyLoraError
from manylora.client import Client
from manylora.errors import EngineError, UnknownAdapterError
from manylora.frontend.text import Tokenizer

QUESTION = [{"role": "user", "content": "灯台 🌊?"}]
INPUTS = ["灯台", *prompts(30, 4)]
PARAMS = [sampled(n=2, logprobs=2), sampled(logit_bias={7: float("-inf"), 8: 3}, stop="a"), sampled(logprobs=None)]
ADAPTERS = ["five", {"one": 0.5, "three": 2.0}, None]


def comparable(results):
    return [replace(result, num_cached_tokens=0, adapter_version=None) for result in results]


def in_order(pieces):
    return sorted(pieces, key=lambda piece: (piece.prompt_index, piece.index))


@pytest.fixture(scope="module")
def url(llm):
    with serving(llm, max_pending=2) as server:
        yield server.url


@pytest.fixture(scope="module")
def remote(url):
    with manylora.connect(f"{url}/v1/\n") as remote:
        yield remote


@pytest.mark.parametrize("name", [name for name in dir(manylora.LLM) if not name.startswith("_")])
def test_every_method_of_llm_is_there_with_its_arguments(remote, name):
    method = getattr(manylora.LLM, name)
    for other in (manylora.AsyncLLM, remote):
        assert hasattr(other, name)
    for other in (manylora.AsyncLLM, Client) if callable(method) else ():
        assert list(inspect.signature(getattr(other, name)).parameters) == list(inspect.signature(method).parameters)


def test_a_stream_of_no_prompts_is_empty(llm):
    with serving(llm) as server, manylora.connect(server.url) as remote:
        assert list(remote.stream([])) == list(llm.stream([])) == []


def test_an_encoder_decoder_model(tmp_path):
    model, (source, target) = seq2seq.make_model(tmp_path, "t5"), prompts(9, 5)
    expected = [pytest.approx(seq2seq.expected_scores(seq2seq.reference(model), source, target), abs=TOLERANCE)]
    engine = manylora.AsyncLLM(model)
    with engine._engine, serving(engine) as server, manylora.connect(server.url) as remote:
        assert remote.score(source, targets=target) == expected
        assert asyncio.run(engine.score(source, targets=target)) == expected
        body = {"model": "tiny", "prompt": source, "max_tokens": 4, "logprobs": 0, "return_token_ids": True}
        choice = http.post(f"{server.url}/v1/completions", json=body).json()["choices"][0]
        scores = seq2seq.expected_scores(seq2seq.reference(model), source, choice["token_ids"])
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(scores, abs=TOLERANCE)
        assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]
        assert "echo is not supported" in http.post(f"{server.url}/v1/completions", json=body | {"echo": True}).text
        with pytest.raises(ManyLoraError, match="hold their own languages"):
            remote.generate(source, language_task_uids=0)
        with pytest.raises(ManyLoraError, match="give one of them"):
            asyncio.run(engine.generate(source, adapter="a", language_task_uids=0))


def test_connect_gives_what_llm_gives(zoo, llm, remote):
    results = remote.generate(INPUTS, PARAMS, ADAPTERS)
    assert_matches(results[0], zoo.model, zoo.adapters["five"])
    assert comparable(results) == comparable(llm.generate(INPUTS, PARAMS, ADAPTERS))
    assert results[0].adapter_version == llm.generate("a", sampled(1), "five")[0].adapter_version
    assert comparable(remote.chat(QUESTION, sampled(), "one")) == comparable(llm.chat(QUESTION, sampled(), "one"))
    assert in_order(remote.stream(INPUTS, PARAMS, ADAPTERS)) == in_order(llm.stream(INPUTS, PARAMS, ADAPTERS))
    assert remote.score(iter(INPUTS), ADAPTERS) == llm.score(INPUTS, ADAPTERS)
    assert remote.score(np.array([3, 4, 5])) == llm.score([3, 4, 5])
    assert remote.generate([]) == list(remote.stream([])) == []
    for name in ("adapters", "ranks", "max_model_len", "kv_cache_tokens", "has_chat_template"):
        assert getattr(remote, name) == getattr(llm, name)


def test_threads_share_a_client_and_wait_out_a_full_queue(llm, url, remote, monkeypatch):
    inputs = prompts(*[9] * 6)
    with ThreadPoolExecutor(6) as pool, held_steps(monkeypatch):
        futures = [pool.submit(remote.generate, prompt, sampled(3), "one") for prompt in inputs]
        wait_until(lambda: metric(url, "errors_total", status="429") >= 4)
    assert comparable(future.result()[0] for future in futures) == comparable(llm.generate(inputs, sampled(3), "one"))


def test_dropping_a_remote_stream_frees_its_request(url, remote, monkeypatch):
    with held_steps(monkeypatch, 1):
        stream = remote.stream("a", sampled(200))
        next(stream)
        assert metric(url, "requests_running") == 1
        del stream
        wait_until(lambda: metric(url, "requests_running") == 0)


def test_remote_errors(url, remote, monkeypatch):
    with pytest.raises(UnknownAdapterError, match="'absent'"):
        remote.generate("a", adapter="absent")
    with pytest.raises(ManyLoraError, match="prompt 1: the prompt is empty"):
        next(remote.stream(["a", ""]))
    with pytest.raises(ManyLoraError, match="2 prompts and 1 SamplingParams"):
        remote.generate(["a", "b"], [sampled()])
    with pytest.raises(ManyLoraError, match="b'a'"):
        remote.generate(b"a")
    with pytest.raises(ManyLoraError, match="--allow-adapters-from"):
        remote.remove_adapter("one")
    with pytest.raises(ManyLoraError, match="expected one such as"):
        manylora.connect(url.removeprefix("http://"))
    with (
        manylora.connect(url, timeout=0.5) as hasty,
        held_steps(monkeypatch),
        pytest.raises(EngineError, match="timed"),
    ):
        hasty.generate("a")


@pytest.mark.parametrize("form", ["http://me:secret@{}", "me:secret@{}", "http://me:secret@{}:x"])
def test_errors_hide_the_password_in_a_url(form):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(ManyLoraError, match=r"\*\*\*@127.0.0.1") as caught:
            manylora.connect(form.format(f"127.0.0.1:{deaf.getsockname()[1]}"))
    assert "secret" not in str(caught.value)


def test_adapters_and_the_key_over_connect(zoo, monkeypatch):
    monkeypatch.delenv("MANYLORA_API_KEY", raising=False)
    with zoo.engine(adapters=None) as llm, serving(llm, api_key="k", adapter_folders=(zoo.folder.resolve(),)) as server:
        with pytest.raises(ManyLoraError, match="API key"):
            manylora.connect(server.url)
        monkeypatch.setenv("MANYLORA_API_KEY", "k")
        with manylora.connect(server.url) as remote:
            for name in ("one", "five"):
                remote.add_adapter("new", zoo.adapters[name])
                assert_matches(remote.generate("a", sampled(), "new")[0], zoo.model, zoo.adapters[name])
            with pytest.raises(ManyLoraError, match="not in any folder"):
                remote.add_adapter("new", zoo.model)
            remote.remove_adapter("new")
            assert remote.adapters == []


def test_connect_imports_no_torch(url):
    program = "import manylora, sys; manylora.connect(sys.argv[1]).score('ab'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, url], check=True)


def test_async_llm_gives_what_llm_gives(zoo, llm):
    async def main():
        async with manylora.AsyncLLM(zoo.model, zoo.folder) as engine:
            each = await asyncio.gather(*map(engine.generate, INPUTS, PARAMS, ADAPTERS))
            assert comparable(results[0] for results in each) == comparable(llm.generate(INPUTS, PARAMS, ADAPTERS))
            assert comparable(await engine.chat(QUESTION, sampled())) == comparable(llm.chat(QUESTION, sampled()))
            pieces = [piece async for piece in engine.stream(INPUTS, PARAMS, ADAPTERS)]
            assert in_order(pieces) == in_order(llm.stream(INPUTS, PARAMS, ADAPTERS))
            await engine.add_adapter("new", zoo.adapters["late"])
            expected = expected_scores(zoo.model, zoo.adapters["late"], INPUTS[1])
            assert await engine.score(INPUTS[1], "new") == [pytest.approx(expected, abs=TOLERANCE)]
            await engine.remove_adapter("new")
            with pytest.raises(UnknownAdapterError):
                await engine.generate("a", adapter="new")
        with pytest.raises(EngineError, match="closed"):
            await engine.generate("a")

    asyncio.run(main())


def test_async_llm_decodes_no_text_on_the_event_loop(zoo, monkeypatch):
    threads, decode = set(), Tokenizer.decode
    monkeypatch.setattr(Tokenizer, "decode", lambda *both: threads.add(threading.current_thread()) or decode(*both))

    async def main():
        async with manylora.AsyncLLM(zoo.model) as engine:
            await engine.generate(["a", "b"], [sampled(), sampled(stop="zz")])

    asyncio.run(main())
    assert len(threads) > 1
    assert threading.current_thread() not in threads


def test_cancelling_frees_an_async_request_and_loops_may_change(zoo, monkeypatch):
    engine = manylora.AsyncLLM(zoo.model)

    async def until_running(count):
        await asyncio.to_thread(wait_until, lambda: engine._engine.stats().running == count)

    async def cancel():
        with held_steps(monkeypatch, 1):
            stream = engine.stream("a", sampled(200))
            await anext(stream)
            await until_running(1)
            await stream.aclose()
            await until_running(0)
        with held_steps(monkeypatch):
            task = asyncio.ensure_future(engine.generate("a", sampled(200)))
            await until_running(1)
            task.cancel()
            await until_running(0)

    asyncio.run(cancel())
    assert_matches(asyncio.run(engine.generate("a", sampled()))[0], zoo.model, None)
    asyncio.run(engine.close())
