"""The JSON request models that the server and batch jobs share. No engine runs here."""

import json
import subprocess
import sys
from dataclasses import fields

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from manylora import ManyLoraError, SamplingParams
from manylora.batch.dialects import OpenAiLine, PlainLine
from manylora.frontend.openai.body import SamplingFields
from manylora.frontend.openai.request import ChatBody, CompletionBody, parse_request
from manylora.server.adapters import LoadBody, UnloadBody
from manylora.server.native import GenerateBody, ScoreBody

MESSAGE = {"role": "user", "content": "a"}
GOOD = {
    CompletionBody: {"model": "base", "prompt": [[1, 2]], "stream_options": {"include_usage": True}},
    ChatBody: {"model": "base", "messages": [MESSAGE], "logprobs": True},
    GenerateBody: {"prompts": "a", "sampling_params": [{"logit_bias": {"1": 2}}], "adapter": {"one": 0.5}},
    ScoreBody: {"prompts": ["a"]},
    LoadBody: {"lora_name": "one", "lora_path": "caf\udce9"},
    UnloadBody: {"lora_name": "one"},
    PlainLine: {"id": 1, "prompt": "a"},
    OpenAiLine: {"custom_id": "a", "url": "/v1/completions", "body": {}},
}


def parse(model, change, **more):
    return parse_request(GOOD[model] | change, chat=model is ChatBody, base_names=["base"], **more)


def schema_of(model):
    return model.openapi()["requestBody"]["content"]["application/json"]["schema"]


@pytest.mark.parametrize("model", [SamplingFields, CompletionBody, ChatBody, PlainLine])
def test_every_sampling_field_is_in_every_way_in(model):
    assert {field.name for field in fields(SamplingParams)} <= set(schema_of(model)["properties"])


@pytest.mark.parametrize("model", [CompletionBody, ChatBody, PlainLine])
def test_json_spellings_mean_the_same_everywhere(model):
    change = {"seed": 1e18, "max_tokens": 3.0, "logit_bias": {"7": -1}, "top_p": None, "unheard_of": None}
    sampling = model.read(GOOD[model] | change).sampling() | {"logprobs": None}
    assert SamplingParams(**sampling) == SamplingParams(seed=10**18, max_tokens=3, logit_bias={7: -1})


@pytest.mark.parametrize("model", GOOD)
def test_the_schema_stands_alone_and_admits_a_good_body(model):
    model.read(GOOD[model])
    assert "$ref" not in json.dumps(schema_of(model), allow_nan=False)
    jsonschema.validate(GOOD[model], schema_of(model))


@pytest.mark.parametrize(
    ("model", "change", "message"),
    [
        (CompletionBody, {"echo": 1}, "echo is 1; expected true or false"),
        (CompletionBody, {"user": 10**5000}, "user is a huge number; expected a text"),
        (CompletionBody, {"stream_options": []}, "stream_options is []; expected a JSON object"),
        (CompletionBody, {"stream_options": {"include_usage": "a"}}, "stream_options.include_usage is 'a'; expected"),
        (CompletionBody, {"store": True}, "store is True, which is not supported; leave it out"),
        (ChatBody, {"top_logprobs": 101}, "top_logprobs is 101; expected a whole number from 0 to 100"),
        (ChatBody, {"messages": None}, "messages is None; expected a list of at least one message"),
        (ChatBody, {"messages": [MESSAGE, {"role": "bot"}]}, "messages[1].role is 'bot'; expected 'system', "),
        (ChatBody, {"messages": [MESSAGE | {"nam": "a"}]}, "messages[0] has the unknown field 'nam', which is not"),
        (ChatBody, {"audio": {}, "store": True, "stream_options": {"a": 1}}, "Also, stream_options has the unknown"),
        (ChatBody, {"audio": {}, "store": True, "stream_options": {"a": 1}}, "Also, store is True"),
        (PlainLine, {"max_token": 1}, "did you mean max_tokens?"),
        (PlainLine, {"text": "a", "\ud800": 1}, "unknown field 'text', '\\ud800'"),
        (PlainLine, {"text": "a"}, "id, prompt, messages, adapter"),
        (LoadBody, {"lora_path": ""}, "lora_path is ''; expected a text"),
        (LoadBody, {"lora_name": None}, "lora_name is None; expected a text"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else None,
)
def test_an_error_names_the_field_and_says_what_was_expected(model, change, message):
    with pytest.raises(ManyLoraError) as error:
        model.read(GOOD[model] | change)
    assert message in str(error.value)


def test_messages_reach_the_template_as_plain_text():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    sent = {"content": parts, "tool_calls": [], "refusal": None, "role": "developer"}
    (conversation,) = parse(ChatBody, {"messages": [sent]}).prompts
    assert json.dumps(conversation.messages) == '[{"content": "a\\nb", "role": "system"}]'


@pytest.mark.parametrize("change", [{"stop": ["a"] * 65}, {"stop": "a" * 257}, {"logprobs": 101}])
def test_the_servers_limits_do_not_bind_a_batch_job(change):
    with pytest.raises(ManyLoraError, match="expected"):
        parse(CompletionBody, change)
    assert parse(CompletionBody, change, is_batch=True).params == SamplingParams(max_tokens=16, **change)


def test_token_ids_are_neither_walked_nor_copied():
    tokens = [1, 2, 3]
    assert parse(CompletionBody, {"prompt": tokens}).prompts[0] is tokens
    assert GenerateBody.read({"prompts": tokens}).prompts is tokens
    assert PlainLine.read({"prompt": tokens}).prompt is tokens


_WORDS = st.sampled_from(["", "0", "²", "\ud800", "role", "content", "user", "type", "text", "include_usage"])
_NUMBERS = st.sampled_from([-1, 0, 1, 1.0, 0.5, 1e300, 2**64, 10**400, float("inf"), float("nan")])
_JSON = st.recursive(
    st.none() | st.booleans() | _NUMBERS | _WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_WORDS, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=500)
@given(st.sampled_from([(model, name) for model in GOOD for name in model.model_fields]), _JSON)
def test_any_value_is_accepted_or_refused_by_name(place, value):
    model, name = place
    try:
        parse(model, {name: value}) if model in (ChatBody, CompletionBody) else model.read(GOOD[model] | {name: value})
    except ManyLoraError as error:
        str(error).encode()  # which fails on half a surrogate pair


def test_llm_does_not_need_pydantic():
    code = "import sys; sys.modules['pydantic'] = None; from manylora import LLM, AsyncLLM, connect"
    subprocess.run([sys.executable, "-c", code], check=True)
