"""Tools, reasoning and vLLM's fields over HTTP, as OpenAI's client reads them; and the routes for a tokenizer."""

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from serving import http, serving
from tool_use import MARKERS, QUESTION, TOOLS, make_tool_tokenizer, saying
from transformers import AutoTokenizer

import manylora
from manylora import SamplingParams

CALLS = "".join(f'<tool_call>{{"name": "weather", "arguments": {{"city": "{city}"}}}}</tool_call>' for city in "AB")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return make_tool_tokenizer(tmp_path_factory.mktemp("tools"), MARKERS, bos_token="<end>", add_bos_token=True)


@pytest.fixture(scope="module")
def url(zoo, tokenizer):
    options = {"tokenizer": tokenizer, "tool_call_parser": "hermes", "reasoning_parser": "qwen3"}
    with zoo.engine(**options) as llm, serving(llm, other_model_names=("alias",)) as server:
        yield server.url


@pytest.fixture(scope="module")
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield client


def post(url, route, **body):
    return http.post(url + route, json={"model": "alias"} | body).json()


def test_the_client_joins_a_stream_to_the_whole_message_and_can_send_it_back(client, url, monkeypatch):
    ask = {"model": "tiny", "messages": QUESTION, "tools": TOOLS}
    with saying(monkeypatch, *[f"<think>hm hm</think>So {CALLS}"] * 3):
        whole = ChatCompletion.model_validate(post(url, "/v1/chat/completions", **ask)).choices[0]
        with client.chat.completions.stream(**ask, stream_options={"include_obfuscation": False}) as stream:
            for chunk in (event.chunk for event in stream if event.type == "chunk"):
                ChatCompletionChunk.model_validate(chunk.to_dict())
            joined = stream.get_final_completion().choices[0]
        with manylora.connect(url) as remote:
            (native,) = remote.chat(QUESTION, tools=TOOLS)[0].outputs
    for choice in (whole, joined):
        message = choice.message
        assert (choice.finish_reason, message.content, message.reasoning) == ("tool_calls", "So", "hm hm")
        assert [call.function.arguments for call in message.tool_calls] == ['{"city": "A"}', '{"city": "B"}']
    assert (native.text, native.reasoning, len(native.tool_calls)) == ("So", "hm hm", 2)
    result = {"role": "tool", "tool_call_id": joined.message.tool_calls[0].id, "content": "7"}
    history = [*QUESTION, joined.message.model_dump() | {"parsed": {"a": 1}}, result]
    assert client.chat.completions.create(**ask | {"messages": history}, max_tokens=1).usage.completion_tokens == 1


def test_vllms_fields(client, url):
    def text(**fields):
        return post(url, "/v1/completions", prompt="a", seed=1, **fields)["choices"][0]["text"]

    assert (text(guided_choice=["yes"]), text(guided_regex="n{2}"), text(guided_json={"const": 7})) == (
        "yes",
        "nn",
        "7",
    )
    assert text(guided_grammar='root ::= "x"', use_beam_search=False) == "x"
    usage = {"include_usage": True, "continuous_usage_stats": True}
    chunks = client.chat.completions.create(
        model="tiny",
        messages=QUESTION,
        max_tokens=3,
        stream=True,
        stream_options=usage,
        extra_body={"ignore_eos": True},
    )
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 3, 3]
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model="tiny", messages=[{"role": "user", "content": "a" * 300}])
    assert refusal.value.code == "context_length_exceeded"


def test_prompt_logprobs_have_vllms_shape(url):
    with manylora.connect(url) as remote:
        expected = remote.generate([5, 6], SamplingParams(prompt_logprobs=1, max_tokens=1))[0].prompt_logprobs[1]
    first, second = post(url, "/v1/completions", prompt=[5, 6], prompt_logprobs=1)["choices"][0]["prompt_logprobs"]
    assert (first, {int(token): each["logprob"] for token, each in second.items()}) == (None, expected)
    assert (second["6"]["decoded_token"], second[str(max(expected, key=expected.get))]["rank"]) == ("'", 1)
    chat = post(url, "/v1/chat/completions", messages=QUESTION, prompt_logprobs=0, max_tokens=1)
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]


def test_the_tokenizers_routes_agree_with_transformers(url, tokenizer):
    expected = AutoTokenizer.from_pretrained(tokenizer)
    found = post(url, "/tokenize", prompt="灯<think>", return_token_strs=True)
    assert (found["tokens"], found["count"], found["max_model_len"]) == (expected.encode("灯<think>"), 5, 256)
    assert found["token_strs"] == expected.convert_ids_to_tokens(found["tokens"])
    assert post(url, "/detokenize", model="one", tokens=found["tokens"]) == {"prompt": expected.decode(found["tokens"])}
    chat = expected.apply_chat_template(QUESTION, tools=TOOLS, add_generation_prompt=True, return_dict=False)
    assert post(url, "/tokenize", messages=QUESTION, tools=TOOLS)["tokens"] == chat
    for route, body, cause in (
        ("/tokenize", {}, "either prompt or messages"),
        ("/tokenize", {"prompt": "a" * 5_000_000}, "5000000 characters"),
        ("/tokenize", {"prompt": "a", "model": "absent"}, "no adapter named"),
        ("/detokenize", {"tokens": [999]}, "a token id is 999"),
    ):
        assert cause in post(url, route, **body)["error"]["message"]
    assert http.get(f"{url}/version").json()["version"]
