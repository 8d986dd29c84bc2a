"""The Responses API of a real server, through the openai client. Every response and event must fit that one's types."""

import copy
import json
from typing import Literal

import openai
import pydantic
import pytest
from batch_files import read
from openai.types.responses import Response, ResponseStreamEvent
from serving import held_steps, http, metric, serving, wait_until
from tool_use import MARKERS, TOOLS, make_tool_tokenizer, saying

from manylora.errors import EngineError
from manylora.frontend.openai.responses_request import ResponsesBody

CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
FLAT_TOOLS = [{"type": "function", **each["function"]} for each in TOOLS]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return make_tool_tokenizer(tmp_path_factory.mktemp("tools"), MARKERS)


@pytest.fixture(scope="module")
def server(zoo, tokenizer, tmp_path_factory):
    zoo.copy("one", folder := tmp_path_factory.mktemp("adapters"))
    parsers = {"tool_call_parser": "hermes", "reasoning_parser": "qwen3"}
    with zoo.engine(tokenizer=tokenizer, adapters=folder, **parsers) as llm, serving(llm) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as made:
        yield made


def post(server, **body):
    return http.post(f"{server.url}/v1/responses", content=json.dumps({"model": "tiny", "input": "a"} | body))


def respond(server, **body):
    answer = post(server, **body)
    assert answer.status_code == 200, answer.text
    return Response.model_validate(answer.json())


def events_of(text):
    events = []
    for block in text.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        events.append(EVENT.validate_json(data.removeprefix("data: ")))
        assert name == f"event: {events[-1].type}"
    assert [each.sequence_number for each in events] == list(range(len(events)))
    return events


def stream(server, **body):
    return events_of(post(server, stream=True, **body).raise_for_status().text)


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]


def test_it_answers_as_a_chat_does(server, client):
    fields = {"temperature": 0.9, "top_p": 0.9}
    own = {"seed": 3, "top_k": 9, "adapter_mix": {"one": 0.5}, "priority": 1, "cache_salt": "s", "ignore_eos": True}
    own["logit_bias"] = {"40": 2}
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "a" * 40}]
    chat = client.chat.completions.create(model="tiny", messages=messages, max_tokens=9, **fields, extra_body=own)
    before = metric(server.url, "generated_tokens_total")
    asked = {"instructions": "Be brief.", "max_output_tokens": 9, "metadata": {"a": "b"}, **fields}
    response = respond(server, input="a" * 40, **asked, **own)
    assert response.output_text == chat.choices[0].message.content
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output[0].status, response.store) == ("incomplete", False)
    assert {name: getattr(response, name) for name in asked} == asked
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens) == (chat.usage.prompt_tokens, 9)
    assert usage.input_tokens_details.cached_tokens > 0
    assert metric(server.url, "generated_tokens_total") == before + 9
    assert respond(server, model="one", max_output_tokens=1).adapter_version


@pytest.mark.parametrize(
    ("said", "fields", "kinds"),
    [
        ("Hé", {}, ["message"]),
        ("", {}, ["message"]),
        ("Hello", {"max_output_tokens": 2}, ["message"]),
        ("<think>hmm", {"max_output_tokens": 3}, ["reasoning"]),
        (CALL * 2, {"parallel_tool_calls": False}, ["function_call"]),
        (f"<think>hm</think>Well.{CALL}{CALL}", {}, ["reasoning", "message", "function_call", "function_call"]),
    ],
)
def test_the_events_build_the_whole_response(server, monkeypatch, said, fields, kinds):
    with saying(monkeypatch, said, said):
        whole, events = (ask(server, tools=FLAT_TOOLS, **fields) for ask in (respond, stream))
    created, in_progress, *middle, last = events
    assert (created.type, in_progress.type) == ("response.created", "response.in_progress")
    assert last.type == f"response.{whole.status}"
    assert (whole.status == "incomplete") == ("max_output_tokens" in fields)
    assert [item.type for item in whole.output] == kinds
    assert without_ids(last.response) == without_ids(whole)
    assert last.response.usage.output_tokens_details == whole.usage.output_tokens_details
    assert whole.usage.output_tokens_details.reasoning_tokens == 2 * ("reasoning" in kinds)
    assert [each.output_index for each in middle] == sorted(each.output_index for each in middle)
    for index, item in enumerate(last.response.output):
        added, *inner, done = (each for each in middle if each.output_index == index)
        assert (added.type, added.item.id, done.item) == ("response.output_item.added", item.id, item)
        assert {each.item_id for each in inner} == {item.id}
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(each.delta for each in inner if each.type.endswith(".delta")) == text
        name = {"message": "output_text", "reasoning": "reasoning_text"}.get(item.type)
        expected = [f"{name}.done", "content_part.done"] if name else ["function_call_arguments.done"]
        others = [each.type.removeprefix("response.") for each in inner if not each.type.endswith(".delta")]
        assert others == ["content_part.added"] * bool(name) + expected


@pytest.mark.parametrize("how", ["create", "parse", "stream"])
def test_a_tool_loop_sends_the_output_back(server, client, monkeypatch, how):
    def ask(items):
        if how != "stream":
            return getattr(client.responses, how)(model="tiny", input=items, tools=FLAT_TOOLS)
        with client.responses.stream(model="tiny", input=items, tools=FLAT_TOOLS) as events:
            return events.get_final_response()

    items = [{"role": "user", "content": [{"type": "input_text", "text": "a"}]}]
    with saying(monkeypatch, f"<think>hm</think>Well.{CALL}", "Mild.", "Mild."):
        first = ask(items)
        call = first.output[-1]
        assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "7"}
        for output in (first.output, [item.model_dump(warnings=False) for item in first.output]):
            second = ask([*items, *output, result])
            assert second.output_text == "Mild."
            assert second.usage.input_tokens == len("(weather)(now)[user]a[assistant]Well.Oslo[tool]7[answer]")


def test_the_items_of_one_answer_become_one_message():
    call = {"type": "function_call", "call_id": "1", "name": "now", "arguments": "{}"}
    parts = [{"type": "output_text", "text": each} for each in "bc"]
    items = [
        {"role": "developer", "content": "a"},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]},
        {"type": "message", "role": "assistant", "content": parts},
        call,
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "7"}]},
        {"type": "reasoning", "summary": []},
        call,
        call,
    ]
    made = {"id": "1", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    assert ResponsesBody.read({"model": "m", "input": items, "instructions": "i"}).as_chat()["messages"] == [
        {"role": "system", "content": "i"},
        {"role": "developer", "content": "a"},
        {"role": "assistant", "content": "b\nc", "reasoning": "hm", "tool_calls": [made]},
        {"role": "tool", "content": "7", "tool_call_id": "1"},
        {"role": "assistant", "content": "", "tool_calls": [made, made]},
    ]


def test_schemas_and_tool_choices_constrain_the_answer(server, client):
    asked = {"model": "tiny", "input": "a", "reasoning": {"effort": "none"}, "temperature": 0}
    parsed = client.responses.parse(**asked, text_format=Place)
    with client.responses.stream(**asked, text_format=Place) as events:
        assert events.get_final_response().output_parsed == parsed.output_parsed
    forced = asked | {"tools": [openai.pydantic_function_tool(Place)], "parallel_tool_calls": False}
    called = client.responses.parse(**forced, tool_choice="required")
    assert isinstance(called.output[0].parsed_arguments, Place)
    for response in (parsed, called):  # these hold the client's own parse
        dumped = [item.model_dump(mode="json", warnings=False) for item in response.output]
        for output in (response.output, dumped):
            client.responses.create(model="tiny", input=output, max_output_tokens=1)
    named = {"type": "function", "name": "now"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        response = respond(server, **asked, tools=FLAT_TOOLS, tool_choice=choice, parallel_tool_calls=False)
        assert ([item.name for item in response.output], response.tool_choice.model_dump()) == (["now"], choice)
    for form, start in (({"type": "json_object"}, "{"), ({"type": "json_schema", "schema": {"const": 12}}, "1")):
        assert respond(server, **asked, text={"format": form}, max_output_tokens=1).output_text == start


def test_a_failure_in_mid_stream_is_an_error_event(server, client, monkeypatch):
    def fail():
        (meter,) = server.service.meters
        meter._visit.task.get_loop().call_soon_threadsafe(meter._visit.abort, EngineError("a rank died"))

    body = {"model": "tiny", "input": "a", "stream": True}
    request = http.stream("POST", f"{server.url}/v1/responses", json=body)
    with saying(monkeypatch, "Hello there"), held_steps(monkeypatch, free=6), request as answer:
        fail()
        *_, error, failed = events_of(answer.read().decode())
    assert (error.type, error.code, error.message) == ("error", "server_error", "a rank died")
    assert (failed.response.status, failed.response.error.message) == ("failed", "a rank died")
    assert failed.response.output_text.startswith("H")
    wait_until(lambda: not server.service.meters)
    monkeypatch.undo()
    with saying(monkeypatch, "Hello there"), held_steps(monkeypatch, free=6):
        events = client.responses.create(**body)
        fail()
        with pytest.raises(openai.APIError, match="a rank died"):
            list(events)


def test_what_cannot_be_honoured_is_named_at_once(server):
    image = [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]
    fields = {"previous_response_id": "r", "conversation": "c", "background": True, "store": True, "n": 2, "other": 1}
    answer = post(server, input=image, tools=[{"type": "web_search"}, {"type": "mcp"}], **fields)
    message = answer.json()["error"]["message"]
    assert answer.status_code == 400
    for name in ("input[0].content[0] has the type 'input_image'", "tools[0] has the type 'web_search'", "'mcp'"):
        assert name in message
    assert all(f"{name} is " in message for name in fields.keys() - {"other"})
    assert "unknown field 'other'" in message
    deep = json.loads("[" * 400 + "]" * 400)
    for fields, status, cause in (
        ({"model": "absent", "stream": True}, 404, "model_not_found"),
        ({"input": "a" * 300}, 400, "context_length_exceeded"),
        ({"input": []}, 400, "input holds no message"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, 400, "item_reference"),
        ({"max_output_tokens": 0}, 400, "max_output_tokens is 0"),
        ({"text": {"format": {"type": "json_schema"}}}, 400, "text.format is"),
        ({"tool_choice": {"type": "file_search"}}, 400, "tool_choice has the type 'file_search'"),
        ({"tools": [{"name": "a", "parameters": {"default": deep}}]}, 400, "tools is nested too deeply"),
    ):
        answer = post(server, **fields)
        assert (answer.status_code, cause in answer.text) == (status, True), answer.text


def places(value, path=()):
    yield path
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield from places(value[key], (*path, key))


IDLE = {"store": False, "background": False, "previous_response_id": None, "truncation": "disabled", "user": "u"}
IDLE |= {"include": ["reasoning.encrypted_content"], "top_logprobs": 0, "service_tier": "auto", "max_tool_calls": 3}
IDLE |= {"stream_options": {"include_obfuscation": False}, "reasoning": {"summary": "auto"}, "n": 1, "logprobs": False}
IDLE |= {"text": {"format": {"type": "text"}, "verbosity": "medium"}, "tools": [], "tool_choice": "none"}


def test_a_known_field_that_changes_nothing_is_accepted(server):
    plain = {"max_output_tokens": 4, "seed": 1}
    assert without_ids(respond(server, **plain, **IDLE)) == without_ids(respond(server, **plain))


@pytest.mark.thorough
def test_no_value_in_any_place_gives_a_500_or_a_malformed_response(server):
    body = IDLE | {
        "model": "tiny",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
            {"type": "function_call", "call_id": "1", "name": "now", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "7"},
        ],
        "tools": [{"type": "function", "name": "now", "description": "d", "parameters": {}, "strict": False}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "now"}]},
        "text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": "integer"}, "strict": True}},
        "reasoning": {"effort": "none"},
        "instructions": "a",
        "metadata": {"a": "b"},
        "temperature": 1,
        "logit_bias": {"1": 1},
    }
    for *path, key in list(places(body))[1:]:
        for value in (None, True, -1, float("nan"), "", "\ud800", [], [[]], {}, {"type": []}):
            changed = inner = copy.deepcopy(body)
            for step in path:
                inner = inner[step]
            inner[key] = value
            answer = post(server, **changed, max_output_tokens=1)
            assert answer.status_code in (200, 400, 404), (path, key, value, answer.text)
            if answer.status_code == 200:
                Response.model_validate(answer.json())


def test_a_batch_takes_responses_lines(zoo, run, tokenizer, tmp_path, monkeypatch):
    bodies = [{"model": "tiny", "input": "a", "max_output_tokens": 9, "store": each} for each in (False, True)]
    lines = [{"custom_id": index, "url": "/v1/responses", "body": body} for index, body in enumerate(bodies)]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    files = ["-i", tmp_path / "in", "-o", tmp_path / "out", "--served-model-name=tiny", "--tokenizer", tokenizer]
    with saying(monkeypatch, "Hello"):
        run("batch", zoo.model, *files)
    good, bad = sorted(read(tmp_path / "out"), key=lambda line: line["custom_id"])
    assert Response.model_validate(good["response"]["body"]).output_text == "Hello"
    assert "store is True" in bad["error"]["message"]
