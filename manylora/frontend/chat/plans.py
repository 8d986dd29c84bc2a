"""Decides how one conversation's answers are read, and what a grammar must force in them."""

import functools
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from manylora.errors import ManyLoraError, some
from manylora.frontend.chat import formats, harmony
from manylora.frontend.chat.options import ChatOptions, Tool
from manylora.frontend.chat.reading import Dialect, Reader
from manylora.frontend.grammars.schemas import SchemaTypes, schema_json
from manylora.protocol.grammars import CallSyntax, Constraint
from manylora.protocol.options import Options

_SAMPLE_CALLS = [("first", {"a": "b"}), ("second", {"c": "d"})]
_ANY_ARGUMENTS = '{"type": "object"}'


@dataclass(frozen=True)
class Plan:
    new_reader: Callable[[], Reader | harmony.ChannelReader]
    markers: str  # holds the text of every special token that the reader must see
    constrain: Callable[[Constraint | None], Constraint | None]  # takes the one for the content alone
    end_tokens: tuple[int, ...] = ()  # besides the model's


def harmony_plan(prompt: str, chat: ChatOptions, added_tokens: Mapping[str, int]) -> Plan:
    """Plans for a conversation in gpt-oss's format."""
    header = harmony.open_header(prompt)

    def constrain(answer: Constraint | None) -> Constraint | None:
        if header.endswith(f"{harmony.CHANNEL}final{harmony.MESSAGE}") and not chat.must_call:
            return answer  # the answer continues the final message
        if not (constraint := _with_tools(answer, chat)):
            return None
        if header != f"{harmony.START}assistant":
            raise ManyLoraError(
                f"{constraint.field} cannot be enforced, since the prompt does not end with <|start|>assistant; "
                "leave out continue_final_message and add_generation_prompt"
            )
        return replace(constraint, has_channels=True)

    reader = functools.partial(
        harmony.ChannelReader, header, reads_calls=bool(chat.callable), is_parallel=chat.is_parallel
    )
    ends = tuple(added_tokens[text] for text in harmony.STOPS if text in added_tokens)
    return Plan(reader, harmony.MARKERS, constrain, ends)


def _with_tools(answer: Constraint | None, chat: ChatOptions) -> Constraint | None:
    """Adds the calls that may or must stand in for the answer, if they need a grammar."""
    if not (chat.constrains_calls or (answer and chat.callable)):
        return answer
    tools = tuple((tool.name, _arguments_schema(tool, chat)) for tool in chat.callable)
    return replace(
        answer or Constraint(field="tools"), tools=tools, must_call=chat.must_call, is_parallel=chat.is_parallel
    )


def plan_for(
    prompt: str,
    begun: str,
    chat: ChatOptions,
    template: Mapping[str, Any] | None,
    options: Options,
    added_tokens: Collection[str],
) -> Plan:
    """Plans for a conversation whose answers may hold tool calls or thinking.

    `begun` is the message that the answers continue, and `template` the tokenizer's response template.
    """
    calls, content, thinking = _fields(template, options, has_tools=bool(chat.callable))
    is_thinking = False
    if thinking:
        opening, closing = thinking
        before = prompt.rstrip().removesuffix(begun.strip()).rstrip()
        is_open = (before.endswith(opening) or opening in begun) and closing not in begun
        if before.endswith(closing) or (chat.continue_final_message and not is_open):
            thinking = None  # the prompt has done that, or turned it off
        else:
            is_thinking = is_open or options.reasoning_parser == "deepseek_r1"
    description = json.dumps([calls, content, thinking], ensure_ascii=False)  # a key for the caches below
    dialect, prefix = _dialect(description), thinking[0] if thinking and is_thinking else ""

    def constrain(answer: Constraint | None) -> Constraint | None:
        if (answer := _with_tools(answer, chat)) and answer.tools:
            answer = replace(answer, syntax=_syntax(description, "[ARGS]" in added_tokens))
        return answer and replace(answer, thinking=thinking, is_thinking=is_thinking)

    reader = functools.partial(Reader, dialect, list(map(_typed, chat.callable)), prefix, is_parallel=chat.is_parallel)
    return Plan(reader, description.replace("\\\\", ""), constrain)  # without the patterns' backslashes


def _fields(
    template: Mapping[str, Any] | None, options: Options, *, has_tools: bool
) -> tuple[tuple[formats.Field, ...], formats.Field, tuple[str, str] | None]:
    """The fields for calls and for the content, and the markers around thinking."""
    own = template.get("fields") if isinstance(template, Mapping) else {} if template is None else None
    if not isinstance(own, Mapping) or not all(isinstance(each, Mapping) for each in own.values()):
        raise ManyLoraError("the tokenizer's response_template is not one that transformers can read")
    calls: tuple[formats.Field, ...] = ()
    if has_tools:
        calls = (
            (own["tool_calls"],) if "tool_calls" in own else formats.TOOL_FIELDS.get(options.tool_call_parser or "", ())
        )
        if not calls and options.tool_call_parser == "openai":
            raise ManyLoraError("`tools` cannot be honoured: the parser openai needs a chat template like gpt-oss's")
        if not calls:
            raise ManyLoraError(
                "`tools` cannot be honoured: the tokenizer has no response template for tool calls; name their format "
                f"with --tool-call-parser (in Python, tool_call_parser=...), one of {some(formats.TOOL_FIELDS)}"
            )
    thinking = formats.THINKING_MARKERS.get(options.reasoning_parser or "")
    for name in formats.THINKING_FIELDS if options.reasoning_parser else ():
        opening, closing = (formats.marker(own.get(name, {}), side).strip() for side in ("open", "close"))
        thinking = (opening, closing) if opening and closing else thinking
    return calls, own.get("content", {}), thinking


@functools.lru_cache(64)
def _dialect(description: str) -> Dialect:
    try:
        return Dialect(*json.loads(description))
    except (ValueError, TypeError) as error:
        raise ManyLoraError(f"the tokenizer's response_template cannot be used: {error}") from None


@functools.lru_cache(64)
def _syntax(description: str, has_args_token: bool) -> CallSyntax:
    """The first way of writing calls that the dialect reads back."""
    dialect = _dialect(description)
    expected = [{"name": name, "arguments": json.dumps(values)} for name, values in _SAMPLE_CALLS]
    for syntax in formats.syntaxes(dialect.calls.values(), has_args_token=has_args_token):
        read = Reader(dialect, []).add(formats.written(syntax, _SAMPLE_CALLS), is_last=True)
        if not read.content and [call["function"] for call in read.calls] == expected:
            return syntax
    raise ManyLoraError(
        "a call cannot be forced in the format of this tokenizer's response_template; use a tool_choice of auto, "
        "without strict tools or a response_format"
    )


def _arguments_schema(tool: Tool, chat: ChatOptions) -> str:
    is_exact = tool.is_strict or chat.must_call
    return schema_json(tool.parameters, f"the schema of tool {tool.name!r}") if is_exact else _ANY_ARGUMENTS


def _typed(tool: Tool) -> dict[str, Any]:
    """The tool with only its parameters' types, by which transformers reads arguments that are not written as JSON."""
    types_of = SchemaTypes(schema := tool.parameters)
    types = {name: {"type": types_of(each)} for name, each in schema.get("properties", {}).items()}
    return {"name": tool.name, "parameters": {"properties": types}}
