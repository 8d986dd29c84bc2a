"""The limits on what a request may cost: its size, the memory that it holds, and the time that its client takes."""

import contextlib
import itertools
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.client import HTTPResponse
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from schemas import SCHEMA, as_format
from serving import begin_request, held_steps, http, metric, samples, serving, wait_until

from manylora import ManyLoraError
from manylora.frontend import limits
from manylora.frontend.text import Tokenizer
from manylora.server import connections, metrics

SHORT = {"model": "tiny", "prompt": [1, 2], "max_tokens": 3, "ignore_eos": True}
HEAVY = SHORT | {"max_tokens": 200, "n": 8, "logprobs": 100}


def complete(url, **changes):
    return http.post(f"{url}/v1/completions", json=SHORT | changes)


def read_response(connection):
    (response := HTTPResponse(connection)).begin()
    return response.status, response.read().decode()


def test_the_manual_lists_every_limit():
    manual = (Path(__file__).parents[2] / "docs" / "server.md").read_text()
    table = manual.partition("### Limits")[2].partition("###")[0]
    for name in filter(str.isupper, vars(limits)):
        value = getattr(limit := getattr(limits, name), "most", limit)
        assert f"| {value:,} |" in table or f"| {value >> 30} GiB |" in table, name


def test_products_of_fields_are_refused_before_any_work(llm, monkeypatch):
    large = as_format({"description": "a" * 100_000})
    mixes = [dict.fromkeys(map(str, range(64)), weight) for weight in range(65)]
    with serving(llm) as server, held_steps(monkeypatch) as asked:
        for changes, cause in (
            ({"prompt": ["a"] * 2, "n": 9000}, "18000 answers"),
            ({"prompt": ["a"] * 3000, "response_format": large, "ignore_eos": False}, "characters of schemas"),
            ({"num_beams": 64, "stop": "a", "stop_token_ids": list(range(200))}, "continuations"),
            ({"prompt": [1] * 200, "echo": True, "logprobs": 100, "n": 1000}, "--max-pending-bytes"),
        ):
            response = complete(server.url, **changes)
            assert (response.status_code, cause in response.text) == (400, True), response.text
        for route in ("generate", "score"):
            response = http.post(f"{server.url}/manylora/v1/{route}", json={"prompts": ["a"] * 65, "adapter": mixes})
            assert "4160 adapters in its different mixes" in response.text
        assert (asked, metric(server.url, "pending_bytes")) == ([], 0)


def test_a_text_that_cannot_fit_is_refused_after_the_work_for_what_could(llm, monkeypatch):
    tokenizer, lengths = llm._engine._tokenizers.find(None), []
    expected, encode = tokenizer.encode(text := "the light house " * 20_000), Tokenizer.encode
    monkeypatch.setattr("manylora.frontend.text._USUAL_CHARACTERS_PER_TOKEN", 0)
    assert tokenizer.encode(text, longest=len(expected)) == expected
    monkeypatch.setattr(
        Tokenizer, "encode", lambda self, text, **more: lengths.append(len(text)) or encode(self, text, **more)
    )
    with pytest.raises(ManyLoraError, match="more than the 1000 tokens"):
        encode(tokenizer, text * 10, longest=1000)
    assert sum(lengths) < 100_000


def test_prompts_that_share_a_schema_compile_it_once(llm, monkeypatch):
    grammars, compiled = llm._engine._core.grammars, []
    compile_ = grammars.compile
    monkeypatch.setattr(grammars, "compile", lambda *arguments: compiled.append(1) or compile_(*arguments))
    with serving(llm) as server:
        changes = {"response_format": as_format(SCHEMA), "ignore_eos": False, "max_tokens": 99}
        choices = complete(server.url, prompt=list("abcde"), **changes).json()["choices"]
    assert all("size" in json.loads(choice["text"]) for choice in choices)
    assert (len(choices), compiled) == (5, [1])


@pytest.mark.thorough
def test_output_that_outgrows_the_memory_ends_its_own_request_but_a_stream_that_is_read_goes_on(llm):
    with serving(llm, max_pending_bytes=1 << 20) as server:
        response = complete(server.url, **HEAVY)
        assert (response.status_code, "--max-pending-bytes is 1048576" in response.text) == (400, True)
        wait_until(lambda: metric(server.url, "requests_running") == 0)
        assert metric(server.url, "generated_tokens_total") < 1600
    with serving(llm, max_pending_bytes=20 << 20) as server:  # half of what the whole answer takes
        assert complete(server.url, **HEAVY, stream=True).text.endswith("[DONE]\n\n")


def test_bodies_that_are_arriving_count_and_the_largest_gives_way(llm):
    with serving(llm, max_pending_bytes=100_000) as server:
        with begin_request(server.url, {"prompt": "a" * 99_000}, missing=1) as large:
            wait_until(lambda: metric(server.url, "pending_bytes") > 99_000)
            assert complete(server.url).status_code == 200
            status, text = read_response(large)
        assert (status, "short of memory" in text) == (429, True)


@pytest.mark.parametrize(
    ("limit", "stream", "sign"),
    [
        ({"client_timeout": 1}, True, "connections_dropped_total"),
        ({"client_timeout": 1}, False, "connections_dropped_total"),
        ({"max_pending_bytes": 60 << 20}, True, "errors_total"),
    ],
    ids=str,
)
@pytest.mark.thorough
def test_a_client_that_does_not_read_is_dropped_and_its_work_ends(llm, limit, stream, sign):
    body = HEAVY | {"prompt": [[1]] * (1000 if stream else 1), "stream": stream}
    with serving(llm, **limit) as server:
        server._listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        with begin_request(server.url, body):
            wait_until(lambda: metric(server.url, sign))
            wait_until(lambda: metric(server.url, "requests_running") == metric(server.url, "requests_waiting") == 0)
            wait_until(lambda: metric(server.url, "pending_bytes") == metric(server.url, "answers_pending") == 0)


@pytest.mark.thorough
def test_a_client_that_does_not_send_is_dropped_but_not_one_that_waits_for_its_answer(llm, monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0)
    monkeypatch.setattr(connections, "HEAD_SECONDS", 1)
    with serving(llm, client_timeout=1) as server, ThreadPoolExecutor() as pool:
        address = ("127.0.0.1", httpx.URL(server.url).port)
        with begin_request(server.url, SHORT) as idle:
            assert read_response(idle)[0] == 200
            with held_steps(monkeypatch), socket.create_connection(address, 60) as silent:
                patient = pool.submit(
                    httpx.post, f"{server.url}/v1/completions", json=SHORT, timeout=60, trust_env=False
                )
                idle.sendall(b"GET /hea")
                with begin_request(server.url, SHORT, missing=1) as stalled:
                    assert read_response(stalled)[0] == 408
                assert (silent.recv(1), idle.recv(1)) == (b"", b"")
        assert patient.result().status_code == 200


def test_a_request_has_only_so_many_prompt_tokens(llm, monkeypatch):
    monkeypatch.setattr(limits, "PROMPT_TOKENS", replace(limits.PROMPT_TOKENS, most=5))
    with serving(llm) as server:
        assert "6 tokens in its prompts" in complete(server.url, prompt=[[1, 2]] * 9).text


def test_slow_senders_cannot_take_every_connection(llm, monkeypatch):
    monkeypatch.setattr(connections, "resource", SimpleNamespace(RLIMIT_NOFILE=0, getrlimit=lambda _: (8, 8)))
    with serving(llm) as server, contextlib.ExitStack() as stack:
        for count in range(1, 5):
            stack.enter_context(begin_request(server.url, SHORT, missing=1))
            wait_until(lambda: len(server.service.memory._held) == count)  # noqa: B023
        assert httpx.get(f"{server.url}/health/live", trust_env=False).status_code == 200


def test_an_adapters_series_end_with_it_and_only_so_many_adapters_have_any(zoo, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_ADAPTER_LABELS", 3)
    with zoo.engine() as llm, serving(llm, allows_uploads=True) as server:
        for name, prompt in itertools.product(("one", "three", "five", "wide"), ([1], [999])):
            complete(server.url, model=name, prompt=prompt)
        http.post(f"{server.url}/v1/unload_lora_adapter", json={"lora_name": "five"})
        assert {sample.labels.get("adapter") for sample in samples(server.url)} == {None, "three", "wide"}
