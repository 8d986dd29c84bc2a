"""gpt-oss's channels through the engine and the server, with no parser named."""

import json

import families
import jsonschema
import llguidance.hf
import openai
import pytest
from batch_files import read
from serving import serving
from tiny import edit_json
from tool_use import CHANNEL_MARKERS, CHANNELS_TEMPLATE, QUESTION, TOOLS, WEATHER, make_tool_tokenizer, saying
from transformers import AutoTokenizer

from manylora import LLM, ManyLoraError, SamplingParams, vllm
from manylora.frontend.chat.options import chat_options
from manylora.frontend.chat.plans import harmony_plan
from manylora.frontend.grammars.composing import compose
from manylora.protocol.grammars import Constraint

pytestmark = pytest.mark.thorough

NEXT, FINAL = "<|end|><|start|>assistant", "<|channel|>final<|message|>"
THOUGHT, PREAMBLE = f"<|channel|>analysis<|message|>hm{NEXT}", f"<|channel|>commentary<|message|>Wait{NEXT}"
ARGUMENTS = '{"city": "Oslo", "days": 3}'
CALL = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}"
ANSWERS = [f"{THOUGHT}{PREAMBLE}{CALL}<|call|>ignored", f"{THOUGHT}{FINAL}Sunny<|return|>ignored"]
FUNCTION = {"name": "weather", "arguments": ARGUMENTS}
NAMED = {"type": "function", "function": {"name": "weather"}}
STRICT = [{"type": "function", "function": each["function"] | {"strict": True}} for each in TOOLS]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = families.build(tmp_path_factory.mktemp("channels"), "gpt_oss")[0]
    edit_json(folder / "config.json", max_position_embeddings=1024)
    (make_tool_tokenizer(folder, CHANNEL_MARKERS) / "chat_template.jinja").write_text(CHANNELS_TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model) as engine:
        yield engine


@pytest.fixture(scope="module")
def client(llm):
    with serving(llm) as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as made:
        yield made


def test_a_chat_ends_at_a_call_or_a_return_and_is_split_by_channel(llm, monkeypatch):
    with saying(monkeypatch, *ANSWERS, ANSWERS[1]):
        (call,), (final,) = (each.outputs for each in llm.chat([QUESTION] * 2, tools=TOOLS))
        (plain,) = llm.chat(QUESTION)[0].outputs
    assert (call.reasoning, call.text, call.finish_reason) == ("hm", "Wait", "tool_calls")
    assert [each["function"] for each in call.tool_calls] == [FUNCTION]
    assert {(each.reasoning, each.text, each.finish_reason) for each in (final, plain)} == {("hm", "Sunny", "stop")}


def test_streamed_chats_and_responses(client, monkeypatch):
    name = client.models.list().data[0].id
    flat = [{"type": "function", **each["function"]} for each in TOOLS]
    with saying(monkeypatch, ANSWERS[0], *ANSWERS):
        chunks = list(client.chat.completions.create(model=name, messages=QUESTION, tools=TOOLS, stream=True))
        first = client.responses.create(model=name, input="a", tools=flat, reasoning={"effort": "low"})
        result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "sun"}
        events = list(client.responses.create(model=name, input=[*QUESTION, *first.output, result], stream=True))
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert ["".join(getattr(each, key, "") or "" for each in deltas) for key in ("reasoning", "content")] == [
        "hm",
        "Wait",
    ]
    assert [call.function.model_dump() for each in deltas for call in each.tool_calls or ()] == [FUNCTION]
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
    assert events[-1].response.output_text == "Sunny"


def test_a_batch_with_vllms_parser_names(run, model, tmp_path, monkeypatch):
    (tmp_path / "in.jsonl").write_text(json.dumps({"messages": QUESTION, "tools": TOOLS}))
    flags = ("--tool-call-parser", "openai", "--reasoning-parser", "openai_gptoss")
    with saying(monkeypatch, ANSWERS[0]):
        assert run("batch", model, "-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", *flags)[0] == 0
    (line,) = read(tmp_path / "out.jsonl")
    assert (line["reasoning"], line["text"], line["tool_calls"][0]["function"]) == ("hm", "Wait", FUNCTION)


def test_vllms_offline_chat_leaves_the_text_whole(model, monkeypatch):
    with saying(monkeypatch, f"{THOUGHT}{FINAL}Hi"):
        (result,) = vllm.LLM(str(model)).chat(QUESTION, vllm.SamplingParams(max_tokens=40))
    assert result.outputs[0].text.startswith("analysishmassistantfinalHi")


def test_the_template_shows_every_instruction_call_and_result(llm, model):
    calls = [{"id": "1", "function": {"name": "now"}}, {"id": "2", "function": FUNCTION}]
    messages = [
        {"role": "system", "content": "A"},
        *QUESTION,
        {"role": "assistant", "content": "Wait", "reasoning": "hm", "tool_calls": calls},
        {"role": "tool", "content": "sun", "tool_call_id": "2"},
        {"role": "tool", "content": "noon", "tool_call_id": "1"},
        {"role": "assistant", "content": "Fine", "tool_calls": []},
        {"role": "developer", "content": "B"},
    ]
    (result,) = llm.chat(messages, SamplingParams(max_tokens=1), tools=TOOLS, reasoning_effort="high")
    assert AutoTokenizer.from_pretrained(model).decode(result.prompt_token_ids) == (
        f"<|start|>system<|message|>high(weather)(now)A\n\nB<|end|><|start|>user<|message|>a{NEXT}"
        f"<|channel|>analysis<|message|>hm\nWait{NEXT} to=functions.weather<|channel|>commentary json<|message|>"
        f"{ARGUMENTS}<|call|><|start|>functions.weather<|message|>sun{NEXT} to=functions.now<|channel|>commentary json"
        f"<|message|>{{}}<|call|><|start|>functions.now<|message|>noon{NEXT}{FINAL}Fine{NEXT}"
    )
    for asked, fields, cause in [
        (QUESTION, {"reasoning_effort": "minimal"}, "reasoning_effort.*low"),
        ([*QUESTION, messages[3]], {}, "answers no call"),
        (QUESTION, {"tools": TOOLS, "tool_choice": "required", "add_generation_prompt": False}, "cannot be enforced"),
    ]:
        with pytest.raises(ManyLoraError, match=cause):
            llm.chat(asked, **fields)


def test_a_random_model_is_held_to_a_call_or_a_schema_after_its_analysis(llm, model):
    ending = {AutoTokenizer.from_pretrained(model).convert_tokens_to_ids("<|end|>"): 12}
    many = {"n": 12, "seed": 1, "max_tokens": 250, "temperature": 3, "logit_bias": ending}
    outputs = llm.chat(QUESTION, SamplingParams(**many), tools=TOOLS, tool_choice=NAMED)[0].outputs
    assert {(each.finish_reason, each.text, len(each.tool_calls)) for each in outputs} == {("tool_calls", "", 1)}
    for each in outputs:
        jsonschema.validate(json.loads(each.tool_calls[0]["function"]["arguments"]), WEATHER["parameters"])
    choosing = SamplingParams(**many, structured_outputs={"choice": ["yes", "no"]})
    outputs = llm.chat(QUESTION, choosing)[0].outputs
    assert {each.text for each in outputs} <= {"yes", "no"}
    assert any(each.reasoning for each in outputs)
    begun = [*QUESTION, {"role": "assistant", "content": "I say"}]
    assert {each.text for each in llm.chat(begun, choosing, continue_final_message=True)[0].outputs} <= {"yes", "no"}


@pytest.mark.parametrize(
    ("fields", "schema", "allowed"),
    [
        ({"tools": STRICT}, None, "call early preamble text json"),
        ({"tools": TOOLS, "tool_choice": "required"}, None, "call early"),
        ({"tools": TOOLS}, '{"type": "object"}', "call early misfit json"),
        ({}, '{"type": "object"}', "json"),
    ],
)
def test_which_messages_a_grammar_allows(model, fields, schema, allowed):
    texts = {
        "call": THOUGHT + CALL,
        "early": f" to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}",
        "preamble": THOUGHT + PREAMBLE + CALL.replace(" <|constrain", "<|constrain"),
        "misfit": CALL.replace("3", "33"),
        "text": f"{THOUGHT}{FINAL}Hi",
        "json": f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>{{}}",
        "unfinished": THOUGHT,
    }
    tokenizer = AutoTokenizer.from_pretrained(model)
    answer = schema and Constraint(field="response_format", answer=("json", schema))
    constraint = harmony_plan("<|start|>assistant", chat_options(**fields), {}).constrain(answer)
    grammar, vocabulary = compose(constraint, tokenizer.get_added_vocab), llguidance.hf.from_tokenizer(tokenizer)

    def fits(text):
        matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
        return matcher.consume_tokens(tokenizer.encode(text)) and matcher.is_accepting()

    assert [name for name, text in texts.items() if fits(text)] == allowed.split()
