"""Answers as models write them, split into content, reasoning and calls."""

import json
import random

import pytest
from tool_use import OWN, TOOLS

from manylora import ManyLoraError
from manylora.frontend.chat.options import chat_options
from manylora.frontend.chat.plans import harmony_plan, plan_for
from manylora.protocol.options import Options

OSLO, NOW = ("weather", {"city": "Oslo", "days": 3}), ("now", {})
TRICKY = '</tool_call> \\" }; {"name" [TOOL_CALLS] 灯\\'
ODD = ("weather", {"city": TRICKY})


def as_json(call, key="arguments"):
    return json.dumps({"name": call[0], key: call[1]}, ensure_ascii=False)


def hermes(call):
    return f"<tool_call>\n{as_json(call)}\n</tool_call>"


XML = "<tool_call>\n<function=weather>\n<parameter=city>\n 12\nx\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
XML += '<parameter=at>\n{"x": true}\n</parameter>\n</function>\n</tool_call>'
NEXT, FINAL = "<|end|><|start|>assistant", "<|channel|>final<|message|>"
THOUGHT = f"<|channel|>analysis<|message|>hm <|e{NEXT}"
TO_NOW = "<|channel|>commentary to=functions.now<|message|>"
QUOTED = ("weather", {"city": f'\\"{NEXT}{FINAL}'})
# By parser: a text, its content (None for the whole text), its reasoning, and its calls.
CASES = {
    "hermes": [
        (" Just text <tool \n", None, "", []),
        (f"Let me see.\n\n{hermes(OSLO)}\n{hermes(NOW)}\n", "Let me see.", "", [OSLO, NOW]),
        (f"{hermes(ODD)} done", "done", "", [ODD]),
        (hermes(OSLO).removesuffix("\n</tool_call>"), "", "", [OSLO]),
        (hermes(OSLO)[:40], None, "", []),
        ('a <tool_call>{"name": 1}</tool_call> b <tool_call>{"name": "now", "args": {}}</tool_call>', None, "", []),
        (f"<tool_call>{{oops}}</tool_call>{hermes(NOW)}", "<tool_call>{oops}</tool_call>", "", [NOW]),
        (f"<think>\nhm {hermes(NOW)}\n</think>\n\nSo {hermes(OSLO)}", "So", f"hm {hermes(NOW)}", [OSLO]),
        ("<think>unfinished </thi", "", "unfinished </thi", []),
        ("later <think>a</think>", None, "", []),
    ],
    "llama3_json": [
        (as_json(OSLO, "parameters"), "", "", [OSLO]),
        (f"<|python_tag|>{as_json(ODD, 'parameters')}; {as_json(NOW)}\n{as_json(OSLO)}\n", "", "", [ODD, NOW, OSLO]),
        ('{"type": "function", "name": "now", "parameters": {}}', "", "", [NOW]),
        ('{"name": "Bob", "age": 3}', None, "", []),
        (f"Such as {as_json(OSLO)}", None, "", []),
        (as_json(OSLO)[:-3], None, "", []),
    ],
    "mistral": [
        (f"[TOOL_CALLS] [{as_json(OSLO)}, {as_json(ODD)}]", "", "", [OSLO, ODD]),
        (f"Ok.[TOOL_CALLS]weather[ARGS]{json.dumps(ODD[1])}[TOOL_CALLS]now{{}}", "Ok.", "", [ODD, NOW]),
        ("[TOOL_CALLS] [{]", None, "", []),
    ],
    "qwen3_xml": [
        (f"Ok\n{XML}\n{XML}", "Ok", "", [("weather", {"city": " 12\nx", "days": 3, "at": {"x": True}})] * 2),
        ("<tool_call>\n<function=now>\n</function>\n</tool_call>", "", "", [NOW]),
        (XML[:80], None, "", []),
    ],
    "openai": [
        (f"{THOUGHT}{FINAL} Hi <|end|> there\n<|return|>", " Hi <|end|> there\n", "hm <|e", []),
        (f"{THOUGHT}{THOUGHT}<|channel|>final <|constrain|>json<|message|>{{}}", "{}", "hm <|e\nhm <|e", []),
        (
            f"{THOUGHT}<|channel|>commentary<|message|>Plan{NEXT}<|channel|>commentary to=functions.weather "
            f"<|constrain|>json<|message|>{json.dumps(OSLO[1])}<|call|>",
            "Plan",
            "hm <|e",
            [OSLO],
        ),
        (f" to=functions.weather<|channel|>commentary json<|message|>{json.dumps(QUOTED[1])}", "", "", [QUOTED]),
        (
            f"{TO_NOW}{{}}<|call|><|start|>assistant<|channel|>analysis to=functions.now<|message|>{{}}",
            "",
            "",
            [NOW] * 2,
        ),
        (f"{TO_NOW}{{oops", None, "", []),
        (f"{TO_NOW}[]{NEXT}{FINAL}Hi", f"{TO_NOW}[]\nHi", "", []),
        ("<|channel|>analysis to=python<|message|>1 + 1<|call|>", "", "1 + 1", []),
        (f"{THOUGHT}<|channel|>fin", "", "hm <|e", []),
        ("No channel", None, "", []),
        ("No channel. " * 40 + FINAL, None, "", []),
    ],
    "own": [
        (f"<hm>a</hm> b <call name=weather>{json.dumps(OSLO[1])}</call>", "b", "a", [OSLO]),
        (hermes(NOW), None, "", []),
    ],
}


def plan(parser="hermes", prompt="", reasoning="qwen3", template=None, begun="", **fields):
    if parser == "openai":
        return harmony_plan(prompt or "<|start|>assistant", chat_options(tools=TOOLS, **fields), {})
    options = Options(tool_call_parser="hermes" if parser == "own" else parser, reasoning_parser=reasoning)
    return plan_for(
        prompt, begun, chat_options(tools=TOOLS, **fields), OWN if parser == "own" else template, options, ()
    )


def read(plan, parts):
    reader = plan.new_reader()
    deltas = [reader.add(part, is_last=index == len(parts)) for index, part in enumerate(parts, 1)]
    calls = [(each["function"]["name"], json.loads(each["function"]["arguments"])) for d in deltas for each in d.calls]
    return "".join(each.content for each in deltas), "".join(each.reasoning for each in deltas), calls


def cut(rng, text):
    places = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 5, 2 * len(text)])))
    return [text[start:end] for start, end in zip([0, *places], [*places, len(text)], strict=True)]


@pytest.mark.parametrize("parser", CASES)
def test_each_answer_is_read_rightly_however_it_is_cut(parser):
    rng = random.Random(0)
    for text, content, reasoning, calls in CASES[parser]:
        for parts in ([text], list(text), *(cut(rng, text) for _ in range(10))):
            assert read(plan(parser), parts) == (text if content is None else content, reasoning, calls), parts


@pytest.mark.parametrize("parser", CASES)
def test_the_deltas_of_any_garbled_answer_join_to_its_whole_message(parser):
    rng, texts = random.Random(1), [case[0] for case in CASES[parser]]
    for _ in range(150):
        parts = [part for text in rng.choices(texts, k=2) for part in cut(rng, text) if rng.random() < 0.98]
        assert read(plan(parser), [*parts, ""]) == read(plan(parser), ["".join(parts)]), parts


@pytest.mark.parametrize(
    ("reasoning", "prompt", "text", "expected"),
    [
        ("qwen3", "[answer]<think>\n", "a</think>b", ("b", "a")),
        ("qwen3", "say <think> [answer]", "a</think>b", ("a</think>b", "")),
        ("qwen3", "[answer]<think>\n\n</think>\n\n", "<think>b", ("<think>b", "")),
        ("deepseek_r1", "[answer]", "a</think>b", ("b", "a")),
        ("deepseek_r1", "[answer]", "<think>\na</think>b", ("b", "a")),
        (None, "[answer]", "<think>a</think> b", ("<think>a</think> b", "")),
    ],
)
def test_the_prompt_decides_whether_an_answer_begins_as_thinking(reasoning, prompt, text, expected):
    assert read(plan(prompt=prompt, reasoning=reasoning), list(text))[:2] == expected


@pytest.mark.parametrize(
    ("prompt", "begun", "expected"),
    [
        ("[user]What is <think> for?[assistant]It is", "It is", ("a</think>b", "")),
        ("[assistant]<think>It is", "<think>It is", ("b", "a")),
        ("[assistant]<think>\nIt is", "It is", ("b", "a")),
        ("[assistant]<think>x</think>It is", "<think>x</think>It is", ("a</think>b", "")),
    ],
)
def test_only_the_message_that_is_continued_can_have_opened_the_thinking(prompt, begun, expected):
    assert read(plan(prompt=prompt, begun=begun, continue_final_message=True), ["a</think>b"])[:2] == expected


def test_without_parallel_calls_only_the_first_counts():
    assert read(plan(parallel_tool_calls=False), [hermes(OSLO) + hermes(NOW)]) == ("", "", [OSLO])
    assert read(plan("openai", parallel_tool_calls=False), [f"{TO_NOW}{{}}{NEXT}" * 2]) == ("", "", [NOW])


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        (f"<|start|>user<|message|>a{NEXT}{FINAL}It is", " so", (" so", "")),
        ("<|start|>assistant<|channel|>analysis<|message|>", f"a{NEXT}{FINAL}b", ("b", "a")),
        ("<|start|>user<|message|>a<|end|>", f"<|start|>assistant{THOUGHT}{FINAL}b", ("b", "hm <|e")),
    ],
)
def test_an_answer_begins_in_the_channel_that_the_prompt_has_opened(prompt, text, expected):
    assert read(plan("openai", prompt), list(text))[:2] == expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "--tool-call-parser"),
        ({"fields": 1}, "response_template is not"),
        ({"fields": {"tool_calls": {"open_pattern": "("}}}, "response_template cannot be used"),
        ({"fields": {"tool_calls": {"open_pattern": "x*", "close_pattern": "x*"}}}, "no opening marker"),
        ({"fields": {"tool_calls": {"open": "<c>", "content": "python-call-list"}}}, "cannot be forced"),
    ],
)
def test_a_format_that_is_missing_or_unusable_is_named(template, cause):
    with pytest.raises(ManyLoraError, match=cause):
        plan(None, template=template, tool_choice="required").constrain(None)
