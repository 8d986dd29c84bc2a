"""How models write tool calls and thinking: as transformers' response templates, and as the text that a grammar forces.

A tokenizer's own template comes first. The named ones are for a tokenizer that has none.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from manylora.protocol.grammars import CallSyntax

Field = Mapping[str, Any]  # of a response template

_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
TOOL_FIELDS: dict[str, tuple[Field, ...]] = {
    "hermes": ({"open": "<tool_call>", "close": "</tool_call>", "content": "json"},),
    "llama3_json": (
        {  # a call has no marker of its own, so it must begin the answer, or follow another call
            "open_pattern": r'(?:\A|(?<=\}[;\n])|<\|python_tag\|>)\s*\{\s*(?:"type":\s*"function",\s*)?'
            r'"name":\s*"(?P<name>[^"]{1,200})",\s*"(?:parameters|arguments)":',
            "close_pattern": r"\}(?:\s*\Z|[;\n](?=\s*\{))",
            "content": "json",
            "transform": _NAMED,
        },
    ),
    "mistral": (
        {"open_pattern": r"\[TOOL_CALLS\]\s*(?=\[)", "content": "json"},
        {
            "open_pattern": r"\[TOOL_CALLS\]\s*(?P<name>[\w.:-]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?(?=\s*\{)",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "content": "json",
            "transform": _NAMED,
        },
    ),
    "qwen3_xml": (
        {
            "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
            "close_pattern": r"</function>\s*</tool_call>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
            "transform": _NAMED,
        },
    ),
}
TOOL_FIELDS["qwen3_coder"] = TOOL_FIELDS["qwen3_xml"]

THINKING_MARKERS = {
    "deepseek_r1": ("<think>", "</think>"),  # whose answers begin as thinking, with or without the marker
    "qwen3": ("<think>", "</think>"),
    "mistral": ("[THINK]", "[/THINK]"),
}
THINKING_FIELDS = ("reasoning_content", "reasoning", "thinking")

_JSON_NAME, _JSON_ARGUMENTS = '{"name": "', '", "arguments": '
_MISTRAL_LIST = CallSyntax(
    trigger="[TOOL_CALLS]", first="[", name=_JSON_NAME, arguments=_JSON_ARGUMENTS, end="}", separator=", ", last="]"
)
_MISTRAL_ARGS = CallSyntax(trigger="[TOOL_CALLS]", arguments="[ARGS]", separator="[TOOL_CALLS]")
_XML = CallSyntax(
    trigger="<tool_call>",
    name="\n<function=",
    arguments=">\n",
    end="</function>\n</tool_call>",
    separator="\n<tool_call>",
    is_xml=True,
)
_LLAMA = CallSyntax(name=_JSON_NAME, arguments='", "parameters": ', end="}", separator="; ")
_NAME_GROUP = re.compile(r"\(\?P<name>[^()]*\)")


def marker(field: Field, side: str) -> str:
    """A plain text that the field's `open` or `close` may match. For a pattern, this is a guess."""
    if literal := field.get(side):
        return str(literal if isinstance(literal, str) else literal[0])
    pattern = re.sub(r"\\s[*?]", "", field.get(f"{side}_pattern", "")).replace(r"\s+", " ").replace(r"\n", "\n")
    return re.sub(r"\\(\W)", r"\1", _NAME_GROUP.sub("\0", pattern))


def syntaxes(fields: Collection[Field], *, has_args_token: bool) -> Iterator[CallSyntax]:
    """The ways to write a call that these fields might read. The caller tries them in turn."""
    for field in fields:
        opening, closing = marker(field, "open"), marker(field, "close")
        trigger, has_name, after_name = opening.partition("\0")
        if has_name:
            yield CallSyntax(trigger=trigger, arguments=after_name, end=closing, separator=f"\n{trigger}")
        for key in ("arguments", "parameters", "args"):
            one = CallSyntax(trigger=trigger, name=f"\n{_JSON_NAME}", arguments=f'", "{key}": ', end=f"}}\n{closing}")
            yield replace(one, separator=f"\n{trigger}")
            yield replace(one, first="[", name=_JSON_NAME, end="}", separator=", ", last=f"]{closing}")
    yield from (_MISTRAL_ARGS, _MISTRAL_LIST) if has_args_token else (_MISTRAL_LIST, _MISTRAL_ARGS)
    yield from (_XML, _LLAMA)


def written(syntax: CallSyntax, calls: Collection[tuple[str, Mapping[str, str]]]) -> str:
    """These calls, whose arguments are all texts, in this syntax."""

    def spelled(values: Mapping[str, str]) -> str:
        tags = (f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
        return "".join(tags) if syntax.is_xml else json.dumps(values)

    each = (f"{syntax.name}{name}{syntax.arguments}{spelled(values)}{syntax.end}" for name, values in calls)
    return syntax.trigger + syntax.first + syntax.separator.join(each) + syntax.last
