"""Tool calls and thinking through the engine. The model is random, so only a grammar makes its calls parse."""

import json
from dataclasses import replace

import jsonschema
import pytest
from batch_files import read
from tool_use import MARKERS, OWN, QUESTION, TEMPLATE, TOOLS, WEATHER, make_tool_tokenizer, saying

from manylora import ManyLoraError, SamplingParams
from manylora.frontend.chat.options import chat_options
from manylora.frontend.prompts import Conversation
from manylora.frontend.requests import Generation

CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
FUNCTION = {"name": "weather", "arguments": '{"city": "Oslo"}'}
NAMED = {"type": "function", "function": {"name": "weather"}}
MANY = SamplingParams(n=12, seed=1, max_tokens=220, temperature=3)
STRICT = [{"type": "function", "function": each["function"] | {"strict": True}} for each in TOOLS]


@pytest.fixture(
    scope="module", params=["special", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("text", "added"))]
)
def tokenizer(request, tmp_path_factory):
    markers = [] if request.param == "text" else MARKERS
    return make_tool_tokenizer(tmp_path_factory.mktemp("tools"), markers, special=request.param == "special")


@pytest.fixture(scope="module")
def thinker(zoo, tokenizer):
    with zoo.engine(tokenizer=tokenizer, tool_call_parser="hermes", reasoning_parser="qwen3") as llm:
        yield llm


def assert_valid(calls):
    for function in (call["function"] for call in calls):
        schema = WEATHER["parameters"] if function["name"] == "weather" else {"const": {}}
        jsonschema.validate(json.loads(function["arguments"]), schema)


@pytest.mark.parametrize(
    "parser",
    ["hermes", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("llama3_json", "mistral", "qwen3_xml"))],
)
def test_a_forced_call_always_parses_and_fits_its_schema(zoo, tokenizer, parser):
    only_now = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [TOOLS[1]]}}
    with zoo.engine(tokenizer=tokenizer, tool_call_parser=parser) as llm:
        for choice, names in (("required", {"weather", "now"}), (NAMED, {"weather"}), (only_now, {"now"})):
            (result,) = llm.chat(QUESTION, MANY, tools=TOOLS, tool_choice=choice)
            ended = [each for each in result.outputs if each.finish_reason != "length"]
            assert len(ended) >= 6
            assert {(each.finish_reason, each.text) for each in ended} == {("tool_calls", "")}
            assert_valid(calls := [call for each in ended for call in each.tool_calls])
            assert {call["function"]["name"] for call in calls} <= names
            assert len({call["id"] for call in calls}) == len(calls)
            assert choice is not NAMED or len(calls) == len(ended)
        with saying(pytest.MonkeyPatch(), "Hello"):
            assert llm.chat(QUESTION, tools=STRICT)[0].outputs[0].text == "Hello"


def test_a_marker_is_parsed_whether_it_is_one_token_or_many_streamed_or_not(thinker, monkeypatch):
    with saying(monkeypatch, *[f"<think>hm</think>Well.{CALL}"] * 2):
        (whole,) = thinker.chat(QUESTION, tools=TOOLS)[0].outputs
        pieces = list(thinker.stream([Conversation(QUESTION, chat_options(tools=TOOLS))]))
    assert (whole.reasoning, whole.text, whole.tool_calls[0]["function"]) == ("hm", "Well.", FUNCTION)
    assert ["".join(getattr(piece, name) or "" for piece in pieces) for name in ("reasoning", "text")] == [
        "hm",
        "Well.",
    ]
    assert [call["function"] for piece in pieces for call in piece.tool_calls or ()] == [FUNCTION]
    assert whole.finish_reason == pieces[-1].finish_reason == "tool_calls"


def test_a_strict_tool_is_constrained_once_the_model_begins_a_call(thinker, monkeypatch):
    message, start = Generation.message, thinker._engine._tokenizers.find(None).encode("Well <tool_call>")

    def steered(self):
        """Unlike a forced token, a mask's choice is passed to the grammar."""
        return replace(message(self), mask=(1 << start[0]).to_bytes(40, "little"))

    grammars = thinker._engine._core.grammars
    to_core, left = grammars._to_core, {}

    def narrowed(masks):
        if tokens := left.setdefault(masks.request, start[1:]):
            assert int.from_bytes(masks.masks[0], "little") >> tokens[0] & 1
            masks = replace(masks, masks={0: (1 << tokens.pop(0)).to_bytes(40, "little")})
        to_core(masks)

    monkeypatch.setattr(Generation, "message", steered)
    monkeypatch.setattr(grammars, "_to_core", narrowed)
    (output,) = thinker.chat(QUESTION, replace(MANY, n=1), tools=STRICT, parallel_tool_calls=False)[0].outputs
    assert (output.text, output.finish_reason) == ("Well", "tool_calls")
    assert_valid(output.tool_calls)


def test_a_schema_applies_only_after_the_thinking(thinker):
    encode = thinker._engine._tokenizers.find(None).encode
    *start, last = encode("</think>")
    choice = {"structured_outputs": {"choice": ["yes", "no"]}, "seed": 1, "n": 8, "max_tokens": 99}
    ending = SamplingParams(**choice, logit_bias={last: 4, encode("<end>")[0]: -9})
    begun = [*QUESTION, {"role": "assistant", "content": "<think>so"}]
    if not start:  # the model would never spell the marker out
        outputs = thinker.chat(begun, ending, continue_final_message=True)[0].outputs
        assert {each.text for each in outputs} <= {"yes", "no"}
        assert any(each.reasoning for each in outputs)
    thinking = thinker.chat(
        QUESTION, SamplingParams(**choice | {"max_tokens": 9}, logit_bias={last: -99}), reasoning_effort="low"
    )
    assert all(each.reasoning and not each.text for each in thinking[0].outputs)
    direct = thinker.chat(QUESTION, SamplingParams(**choice), chat_template_kwargs={"enable_thinking": False})
    assert {(each.reasoning, each.text) for each in direct[0].outputs} <= {(None, "yes"), (None, "no")}


def test_two_adapters_in_one_batch_speak_their_own_formats(zoo, tmp_path, monkeypatch):
    folder = tmp_path / "adapters"
    (own := zoo.copy("one", folder) / "tokenizer_config.json").write_text(json.dumps({"response_template": OWN}))
    own.with_name("chat_template.jinja").write_text(TEMPLATE)
    make_tool_tokenizer(zoo.copy("five", folder))
    with zoo.engine(adapters=folder, tool_call_parser="hermes") as llm:
        with saying(monkeypatch, '<call name=weather>{"city": "Oslo"}</call>', CALL):
            results = llm.chat([QUESTION] * 2, None, ["one", "five"], tools=TOOLS)
        assert [each.outputs[0].tool_calls[0]["function"] for each in results] == [FUNCTION] * 2
        params = SamplingParams(seed=1, max_tokens=200)
        forced = llm.chat([QUESTION] * 2, params, ["one", "five"], tools=TOOLS, tool_choice=NAMED)
        decode = llm._engine._tokenizers.find(None).decode
        assert [decode(each.outputs[0].token_ids)[:11] for each in forced] == ["<call name=", "<tool_call>"]
        assert_valid([each.outputs[0].tool_calls[0] for each in forced])


def test_calls_and_results_reach_the_template_as_transformers_passes_them(thinker):
    call = {"id": "1", "type": "function", "function": FUNCTION}
    history = [
        *QUESTION,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "7"},
    ]
    (result,) = thinker.chat(history, SamplingParams(max_tokens=1), tools=TOOLS, tool_choice="none")
    tokenizer = thinker._engine._tokenizers.find(None)
    assert tokenizer.decode(result.prompt_token_ids) == "(weather)(now)[user]a[assistant]Oslo[tool]7[answer]"


def tool(**parameters):
    return [{"type": "function", "function": {"name": "bad", "parameters": parameters}}]


def test_what_cannot_be_honoured_is_refused_by_name(thinker, llm):
    earlier = [{"role": "assistant", "tool_calls": [{"function": FUNCTION}]}]
    for engine, messages, arguments, cause in (
        (llm, QUESTION, {"tools": TOOLS}, "template would ignore `tools`"),
        (llm, earlier, {}, "ignore the messages' `tool_calls`"),
        (llm, QUESTION, {"reasoning_effort": "low"}, "template would ignore"),
        (llm, QUESTION, {"chat_template_kwargs": {"tokenize": True}}, "'tokenize', which is not"),
        (llm, QUESTION, {"add_generation_prompt": True, "continue_final_message": True}, "both true"),
        (
            thinker,
            [{"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": "{"}}]}],
            {},
            "call of 'a'",
        ),
        (thinker, QUESTION, {"tools": TOOLS * 2}, "same name"),
        (thinker, QUESTION, {"tools": TOOLS * 600}, "1200 tools"),
        (thinker, QUESTION, {"tools": TOOLS[1:], "tool_choice": NAMED}, "'weather', which is not among"),
        (thinker, QUESTION, {"tool_choice": "required"}, "no tools"),
        (thinker, QUESTION, {"tools": tool(type="array")}, "parameters of tool 'bad'"),
        (
            thinker,
            QUESTION,
            {"tools": TOOLS + tool(properties={"a": {"type": "strng"}}), "tool_choice": "required"},
            "tool 'bad' cannot be honoured.*strng",
        ),
    ):
        with pytest.raises(ManyLoraError, match=cause):
            engine.chat(messages, **arguments)


def test_an_xml_call_honours_its_whole_schema_or_refuses_it(zoo, tmp_path):
    doubling = {f"d{i}": {"anyOf": [{"enum": ["a"]}, *[{"$ref": f"#/$defs/d{i + 1}"}] * 2]} for i in range(40)}
    definitions = {"$defs": doubling | {"d40": {"const": "b"}, "n": {"type": "integer", "minimum": 4}}}
    with zoo.engine(tokenizer=make_tool_tokenizer(tmp_path), tool_call_parser="qwen3_xml") as llm:

        def values(schema):
            tools = tool(properties={"x": schema}, required=["x"], **definitions)
            (result,) = llm.chat(QUESTION, MANY, tools=tools, tool_choice="required", parallel_tool_calls=False)
            return {json.loads(each.tool_calls[0]["function"]["arguments"])["x"] for each in result.outputs}

        assert values({"$ref": "#/$defs/n", "maximum": 5}) <= {4, 5}
        assert values({"$ref": "#/$defs/d0"}) <= {"a", "b"}
        for schema in ({"$ref": "#/nope"}, {"type": "string", "pattern": "a"}, {"$ref": "#/$defs/d0", "maxLength": 0}):
            with pytest.raises(ManyLoraError, match="tool 'bad' cannot be honoured"):
                values(schema)


def test_a_batch_calls_tools_in_both_dialects(zoo, run, tmp_path):
    flags = ["--tokenizer", make_tool_tokenizer(tmp_path / "tokenizer"), "--tool-call-parser=hermes"]
    body = {"messages": QUESTION, "tools": TOOLS, "tool_choice": NAMED, "max_tokens": 200, "seed": 1}
    openai = {"custom_id": "a", "url": "/v1/chat/completions", "body": body | {"model": "tiny"}}
    results = []
    for name, line in (("plain", body), ("openai", openai)):
        (tmp_path / name).write_text(json.dumps(line))
        files = ["-i", tmp_path / name, "-o", tmp_path / f"{name}.out", "--served-model-name=tiny"]
        assert run("batch", zoo.model, *files, *flags)[0] == 0
        results += read(tmp_path / f"{name}.out")
    (call,), (other,) = results[0]["tool_calls"], results[1]["response"]["body"]["choices"][0]["message"]["tool_calls"]
    assert call["function"] == other["function"]
    assert_valid([call])
