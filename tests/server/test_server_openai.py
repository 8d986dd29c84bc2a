"""OpenAI's own client against the server. transformers and PEFT give the expected numbers."""

import json
import socket
from http.client import HTTPResponse
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from schemas import SCHEMA, as_format
from serving import http, serving, wait_until
from tiny import EOS, TOLERANCE, expected_distributions, expected_scores, prompts, reference

from manylora import SamplingParams
from manylora.frontend.openai.body import SAMPLING_FIELDS

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")  # the client says so of /v1/completions
QUESTION = [{"role": "user", "content": "灯台 🌊?"}]
IDS = {"return_token_ids": True, "ignore_eos": True}


@pytest.fixture(scope="module")
def url(llm):
    with serving(llm, max_body_bytes=200_000) as server:
        yield server.url


@pytest.fixture(scope="module")
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_models_lists_the_base_and_every_adapter(zoo, client):
    assert [model.id for model in client.models.list()] == ["tiny", *sorted(filter(None, zoo.adapters))]
    assert client.models.retrieve("five").parent == "tiny"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("absent")


@pytest.mark.parametrize("name", [None, "five"])
def test_completions(zoo, client, name):
    inputs = prompts(7, 20)
    response = client.completions.create(model=name or "tiny", prompt=inputs, n=2, logprobs=0, extra_body=IDS)
    openai.types.Completion.model_validate(response.to_dict())
    assert [choice.index for choice in response.choices] == [0, 1, 2, 3]
    for choice in response.choices:
        expected = expected_scores(zoo.model, zoo.adapters[name], inputs[choice.index // 2] + choice.token_ids)
        assert choice.logprobs.token_logprobs == pytest.approx(expected[-16:], abs=TOLERANCE)
        assert choice.finish_reason == "length"
    usage = response.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (27, 64, 91)


def test_chat(zoo, client):
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    response = client.chat.completions.create(
        model="late", messages=parts, max_completion_tokens=5, logprobs=True, top_logprobs=3, extra_body=IDS
    )
    openai.types.chat.ChatCompletion.model_validate(response.to_dict())
    choice = response.choices[0]
    prompt = zoo.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    assert choice.prompt_token_ids == prompt
    rows = expected_distributions(zoo.model, zoo.adapters["late"], prompt + choice.token_ids)[-6:-1]
    for entry, token, row in zip(choice.logprobs.content, choice.token_ids, rows, strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=TOLERANCE)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(row.topk(3).values.tolist(), abs=TOLERANCE)
    again = [*QUESTION, choice.message.model_dump(), *QUESTION]  # as programs send an answer back
    rest = client.chat.completions.create(model="late", messages=again, extra_body={"ignore_eos": True})
    assert rest.usage.total_tokens == 256


def test_a_mix_of_adapters(zoo, client):
    extra = IDS | {"adapter_mix": {"five": 0.7, "three": -0.3}}
    choice = client.completions.create(model="tiny", prompt=[5, 6, 7], logprobs=0, extra_body=extra).choices[0]
    mix = ((zoo.adapters["five"], 0.7), (zoo.adapters["three"], -0.3))
    expected = expected_scores(zoo.model, mix, [5, 6, 7, *choice.token_ids])[2:]
    assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=TOLERANCE)


def test_beams(zoo, client):
    ask = {"model": "five", "prompt": [5, 6, 7], "max_tokens": 6, "n": 2, "logprobs": 0}
    ask["extra_body"] = {"num_beams": 3, "return_token_ids": True}
    choices = client.completions.create(**ask).choices
    expected = reference(zoo.model, zoo.adapters["five"]).generate(
        input_ids=torch.tensor([[5, 6, 7]]),
        max_new_tokens=6,
        num_beams=3,
        num_return_sequences=2,
        return_dict_in_generate=True,
        output_scores=True,
    )
    assert [choice.token_ids for choice in choices] == expected.sequences[:, 3:].tolist()
    assert [choice.score for choice in choices] == pytest.approx(expected.sequences_scores.tolist(), abs=TOLERANCE)
    assert [chunk.choices[0] for chunk in client.completions.create(**ask, stream=True)] == choices


class Light(pydantic.BaseModel):
    colour: Literal["red", "白"]
    is_lit: bool


def test_answers_fit_a_json_schema_on_any_ranks(zoo, client):
    ask = {"model": "five", "messages": QUESTION, "n": 4, "seed": 2}
    assert all(choice.message.parsed for choice in client.chat.completions.parse(**ask, response_format=Light).choices)
    ask["response_format"] = as_format(SCHEMA)
    texts = [choice.message.content for choice in client.chat.completions.create(**ask).choices]
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)
    assert len(set(texts)) == 4
    with zoo.engine(tp=2, pp=2) as llm, serving(llm) as server:
        choices = client.with_options(base_url=f"{server.url}/v1").chat.completions.create(**ask).choices
    assert [choice.message.content for choice in choices] == texts


def test_streamed_pieces_join_to_the_unstreamed_answer(zoo, client):
    """Each token is a byte, and only those of these characters are let through, in any order."""
    biases = {str(token): 1e4 for token in zoo.tokenizer.encode("🌊灯")}
    ask = {"model": "one", "n": 8, "seed": 3, "max_tokens": 120, "temperature": 50, "logit_bias": biases}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    whole = client.chat.completions.create(messages=QUESTION, logprobs=True, **ask)
    *chunks, last = client.chat.completions.create(messages=QUESTION, logprobs=True, **ask, **streaming)
    for chunk in (chunks[0], chunks[-1], last):
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    assert (last.choices, last.usage.completion_tokens) == ([], whole.usage.completion_tokens)
    texts = "".join(choice.message.content for choice in whole.choices)
    assert "灯" in texts
    assert any(ord(character) > 0xFFFF for character in texts)
    for choice in whole.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.delta.content for piece in pieces) == choice.message.content
        assert [piece.delta.role for piece in pieces[:2]] == ["assistant", None]
        assert [piece.finish_reason for piece in pieces[-2:]] == [None, "length"]
        assert [entry for piece in pieces for entry in piece.logprobs.content] == choice.logprobs.content
        data = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
        assert data.decode(errors="replace") == choice.message.content


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_plain_events_are_framed_rightly_and_reach_a_slow_reader_in_order(llm, version):
    """The tokens include quotes and backslashes. The small buffers fill while the client does not read."""
    ask = {"model": "tiny", "n": 64, "seed": 3, "max_tokens": 60, "ignore_eos": True, "messages": QUESTION}
    with serving(llm) as server, socket.socket() as reader:
        whole = http.post(f"{server.url}/v1/chat/completions", json=ask).json()["choices"]
        server._listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        reader.connect(server._listener.getsockname())
        body = json.dumps(ask | {"stream": True})
        head = f"POST /v1/chat/completions HTTP/{version}\r\nHost: here\r\nContent-Length: {len(body)}\r\n\r\n"
        reader.sendall((head + body).encode())
        (response := HTTPResponse(reader)).begin()
        data = response.read(60_000)
        wait_until(lambda: not llm._engine.stats().running)
        *events, done, _ = (data + response.read()).split(b"\n\n")
    chunks = [json.loads(each.removeprefix(b"data: "))["choices"][0] for each in events]
    assert (done, len(chunks)) == (b"data: [DONE]", 64 * 60)
    for choice in whole:
        deltas = [chunk["delta"] for chunk in chunks if chunk["index"] == choice["index"]]
        assert "".join(delta["content"] for delta in deltas) == choice["message"]["content"]
        assert ["role" in delta for delta in deltas] == [True] + [False] * 59


def test_stop_strings_and_echo_whole_and_streamed(client):
    ask = {"model": "tiny", "prompt": "灯台", "seed": 1, "max_tokens": 40, "extra_body": {"ignore_eos": True}}
    text = client.completions.create(**ask).choices[0].text
    stop = next(text[at : at + 2] for at in range(5, 40) if text[at : at + 2].isascii())
    choice = client.completions.create(**ask, stop=stop, echo=True).choices[0]
    assert (choice.text, choice.finish_reason) == ("灯台" + text[: text.index(stop)], "stop")
    chunks = client.completions.create(**ask, stop=[stop], echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_scoring_as_lm_eval_asks_for_it(zoo, url, max_tokens):
    inputs = [*prompts(9, 230, 1), [EOS, *zoo.tokenizer.encode("a灯b")]]
    body = {"prompt": inputs, "temperature": 0, "max_tokens": max_tokens, "logprobs": 1, "seed": 1234, "echo": True}
    choices = http.post(f"{url}/v1/completions", json=body | {"model": "wide"}).json()["choices"]
    for prompt, choice in zip(inputs, choices, strict=True):
        rows, found = expected_distributions(zoo.model, zoo.adapters["wide"], prompt), choice["logprobs"]
        assert {len(column) for column in found.values()} == {len(prompt) + max_tokens}
        assert found["token_logprobs"][0] is found["top_logprobs"][0] is None
        expected = rows[range(len(prompt) - 1), prompt[1:]].tolist() + rows[-1:].amax(-1).tolist()[:max_tokens]
        assert found["token_logprobs"][1:] == pytest.approx(expected, abs=TOLERANCE)
        best = [max(top.values()) for top in found["top_logprobs"][1:]]
        assert best == pytest.approx(rows.amax(-1).tolist()[: len(best)], abs=TOLERANCE)
    assert found["tokens"][:6] == ["<end>", "a", "bytes:\\xe7", "bytes:\\x81", "bytes:\\xaf", "b"]
    assert found["text_offset"][:6] == [0, 0, 1, 1, 1, 2]
    assert choice["text"].startswith("a灯b")


GOOD = {
    "completions": {"model": "tiny", "prompt": "a", "max_tokens": 1},
    "chat/completions": {"model": "tiny", "messages": QUESTION, "max_tokens": 1},
}


@pytest.mark.parametrize(
    ("route", "change", "status", "cause"),
    [
        ("completions", b'{"model": "tiny",', 400, "not valid JSON"),
        ("completions", b"\xff\xff", 400, "not valid JSON"),
        ("completions", b"[" * 100_000, 400, "nested too deeply"),
        ("completions", b"[]", 400, "expected a JSON object"),
        ("completions", {"prompt": "a" * 200_000}, 413, "over 200000 bytes"),
        ("completions", {"prompt": "a" * 256}, 400, "max_model_len is 256"),
        ("completions", {"prompt": "\ud800"}, 400, "not valid Unicode"),
        ("completions", {"prompt": [1, 301]}, 400, "position 1 is 301"),
        ("completions", {"prompt": []}, 400, "prompt is []"),
        ("completions", {"prompt": ["a", "b"], "n": 16384}, 400, "32768 answers"),
        ("completions", {"model": None}, 400, "model is None"),
        ("completions", {"model": "absent", "stream": True}, 404, "no adapter named 'absent'"),
        ("completions", {"model": "../adapters/one"}, 404, "no adapter named"),
        ("completions", {"model": "one", "adapter_mix": {"one": 1}}, 400, "must be the base model"),
        ("completions", {"adapter_mix": {"one": float("nan")}}, 400, "weight of 'one' is nan"),
        ("completions", {"temperature": float("nan")}, 400, "temperature is nan"),
        ("completions", {"max_tokens": "3"}, 400, "max_tokens is '3'"),
        ("completions", {"max_tokens": 0}, 400, "max_tokens is 0"),
        ("completions", {"stream": "false"}, 400, "stream is 'false'"),
        ("completions", {"stop": {"a": 1}}, 400, "stop is"),
        ("completions", {"stop": ["a"] * 65}, 400, "up to 64 strings"),
        ("completions", {"logit_bias": {"a": 1}}, 400, "logit_bias"),
        ("completions", {"stop_token_ids": [1] * 2000, "n": 2000}, 400, "4000000 token ids"),
        ("completions", {"temprature": 0}, 400, "did you mean temperature"),
        ("completions", {"suffix": "b"}, 400, "suffix is 'b'"),
        ("completions", {"best_of": 2}, 400, "best_of is 2"),
        ("completions", {"echo": True, "logprobs": 1, "stream": True}, 400, "cannot be streamed"),
        ("chat/completions", {"tools": [{"type": "function"}]}, 400, "tools[0] is"),
        ("chat/completions", {"response_format": as_format({"uniqueItems": True})}, 400, "uniqueItems"),
        ("chat/completions", {"response_format": {"type": "json_object", "schema": SCHEMA}}, 400, "'schema'"),
        ("chat/completions", {"num_beams": 1000, "stream": True}, 400, "num_beams is 1000"),
        ("chat/completions", {"top_logprobs": 2}, 400, "needs logprobs"),
        ("chat/completions", {"max_completion_tokens": 2}, 400, "differ"),
        ("chat/completions", {"messages": [{"role": "user"}]}, 400, "messages[0].content is None"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url"),
        ("embeddings", b"{}", 404, "/v1/embeddings"),
        ("models", b"{}", 405, "POST"),
        ("load_lora_adapter", b"{}", 403, "--allow-adapters-from"),
        ("unload_lora_adapter", b"{}", 403, "--allow-adapters-from"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_request_gets_its_cause(url, route, change, status, cause):
    body = change if isinstance(change, bytes) else json.dumps(GOOD[route] | change)
    response = http.post(f"{url}/v1/{route}", content=body)
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}


def test_a_body_of_unannounced_length_is_bounded_too(url):
    assert http.post(f"{url}/v1/completions", content=iter([b" " * 70_000] * 3)).status_code == 413


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_from_a_file_as_windows_saves_it(llm, url, encoding):
    body = json.dumps({"model": "tiny", "prompt": "灯", "seed": 1.0, "suffix": None}, ensure_ascii=False, indent=1)
    response = http.post(f"{url}/v1/completions", content=body.replace("\n", "\r\n").encode(encoding))
    expected = llm.generate("灯", SamplingParams(max_tokens=16, seed=1))[0].outputs[0].text
    assert response.json()["choices"][0]["text"] == expected


_KEYS = st.sampled_from(["0", "one", "role", "content", "type", "text", "json_schema", "schema", "include_usage"])
_WORDS = st.sampled_from(["", "a", "one", "user", "text", "json_object", "json_schema", "\0", "\udc00", "²"])
_NUMBERS = st.sampled_from([-1, 0, 1, 2, 0.5, 1e-320, 2**31, 2**64, 10**400, float("inf"), float("-inf"), float("nan")])
JSON = st.recursive(
    st.none() | st.booleans() | _NUMBERS | _WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS | _WORDS, inner, max_size=2),
    max_leaves=4,
)


def test_no_value_of_any_field_gives_a_500(url):
    bodies = {f"/v1/{route}": body for route, body in GOOD.items()}
    bodies["/manylora/v1/generate"] = {"prompts": "a", "sampling_params": {"max_tokens": 1}}
    bodies["/manylora/v1/score"] = {"prompts": "ab"}
    paths = http.get(f"{url}/openapi.json").json()["paths"]
    schemas = {path: paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"] for path in bodies}
    assert set(SAMPLING_FIELDS) < set(schemas["/v1/completions"]["properties"])
    places = [(path, field) for path, schema in schemas.items() for field in schema["properties"]]

    @settings(max_examples=400)
    @given(st.sampled_from(places), JSON)
    def check(place, value):
        path, field = place
        response = http.post(url + path, content=json.dumps(bodies[path] | {field: value}))
        assert response.status_code in (200, 400, 404), response.text

    check()
