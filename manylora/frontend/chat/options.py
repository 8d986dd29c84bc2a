"""Checks a conversation's messages, its tools, and its settings for the chat template."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from manylora.errors import ManyLoraError, show, some
from manylora.frontend import limits
from manylora.frontend.grammars.schemas import as_json
from manylora.frontend.prompts import is_list
from manylora.protocol.fields import choice, flag

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_TOOL_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]  # a JSON schema
    is_strict: bool


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    listed: list[dict[str, Any]] = field(default_factory=list)  # the tools as the template gets them
    callable: tuple[Tool, ...] = ()  # those that the answer may call
    must_call: bool = False
    is_parallel: bool = True
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    schema_characters: int = 0  # of the tools
    is_parsed: bool = True  # false leaves an answer's text whole, even gpt-oss's

    @property
    def constrains_calls(self) -> bool:
        is_subset = 0 < len(self.callable) < len(self.listed)
        return self.must_call or is_subset or any(tool.is_strict for tool in self.callable)


PLAIN = ChatOptions()


def chat_options(
    *,
    tools: Any = None,
    tool_choice: Any = None,
    parallel_tool_calls: Any = None,
    chat_template_kwargs: Any = None,
    reasoning_effort: Any = None,
    add_generation_prompt: Any = None,
    continue_final_message: Any = None,
) -> ChatOptions:
    """Takes the fields under OpenAI's and vLLM's names. None stands for a field's default."""
    if all(value is None for value in locals().values()):
        return PLAIN
    if tools is not None and not is_list(tools):
        raise ManyLoraError(f"tools is {show(tools)}; expected a list")
    limits.TOOLS.check(len(tools or ()))
    listed = [_described(tool) for tool in tools or ()]
    by_name = {tool.name: tool for tool in (_tool(f"tools[{index}]", each) for index, each in enumerate(listed))}
    if len(by_name) < len(listed):
        raise ManyLoraError("two of the tools have the same name")
    names, must_call, is_named = _chosen(tool_choice, list(by_name))
    variables = {} if chat_template_kwargs is None else chat_template_kwargs
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise ManyLoraError(f"chat_template_kwargs is {show(variables)}; expected values by name")
    continues = continue_final_message is not None and flag("continue_final_message", continue_final_message)
    adds = not continues if add_generation_prompt is None else flag("add_generation_prompt", add_generation_prompt)
    if adds and continues:
        raise ManyLoraError("add_generation_prompt and continue_final_message are both true; set one of them")
    is_parallel = parallel_tool_calls is None or flag("parallel_tool_calls", parallel_tool_calls)
    return ChatOptions(
        listed=listed,
        callable=tuple(by_name[name] for name in names),
        must_call=must_call,
        is_parallel=is_parallel and not is_named,
        variables=variables,
        reasoning_effort=None if reasoning_effort is None else choice("reasoning_effort", reasoning_effort, EFFORTS),
        add_generation_prompt=adds,
        continue_final_message=continues,
        schema_characters=len(as_json(listed, "tools")) if listed else 0,
    )


def _described(tool: Any) -> Any:
    """A Python function stands for the tool that its signature and docstring describe."""
    if not callable(tool):
        return tool
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(tool)
    except Exception as error:  # of several kinds, for a missing annotation or description
        raise ManyLoraError(f"{show(tool)} cannot be described as a tool: {error}") from None


def _function_of(what: str, value: Any) -> Mapping[str, Any]:
    """The inside of {"type": "function", "function": {"name": ...}}."""
    is_function = isinstance(value, Mapping) and value.get("type") in (None, "function")
    inner = value.get("function") if is_function else None
    if not isinstance(inner, Mapping) or not isinstance(inner.get("name"), str):
        raise ManyLoraError(f'{what} is {show(value)}; expected {{"type": "function", "function": {{"name": ...}}}}')
    return inner


def _tool(what: str, value: Any) -> Tool:
    function = _function_of(what, value)
    if not _TOOL_NAME.fullmatch(name := function["name"]):
        raise ManyLoraError(f"{what} is named {show(name)}; expected 1 to 128 letters, digits and _.:-")
    if (schema := function.get("parameters")) is None:
        schema = {"properties": {}, "additionalProperties": False}
    is_object = isinstance(schema, Mapping) and schema.get("type", "object") == "object"
    properties, required = (schema.get("properties", {}), schema.get("required") or []) if is_object else (None, [])
    if not (isinstance(properties, Mapping) and is_list(required) and all(isinstance(each, str) for each in required)):
        raise ManyLoraError(f"the parameters of tool {show(name)} are {show(schema)}; expected a schema of an object")
    is_strict = function.get("strict") is not None and flag(f"strict of tool {show(name)}", function["strict"])
    return Tool(name, {**schema, "type": "object"}, is_strict)


def _chosen(value: Any, names: list[str]) -> tuple[list[str], bool, bool]:
    """For a tool_choice: the tools that may be called, whether one must be, and whether it names exactly one."""
    is_named = False
    if value is None or isinstance(value, str):
        mode = choice("tool_choice", "auto" if value is None else value, ("none", "auto", "required"))
        chosen = [] if mode == "none" else names
    elif isinstance(value, Mapping) and value.get("type") == "allowed_tools":
        allowed = value.get("allowed_tools")
        if not isinstance(allowed, Mapping) or not is_list(allowed.get("tools")):
            raise ManyLoraError(f'tool_choice is {show(value)}; expected "allowed_tools": {{"mode", "tools"}} in it')
        mode = choice("the mode in tool_choice", allowed.get("mode"), ("auto", "required"))
        chosen = list(dict.fromkeys(_function_of("a tool in tool_choice", each)["name"] for each in allowed["tools"]))
    else:
        mode, chosen, is_named = "required", [_function_of("tool_choice", value)["name"]], True
    if unknown := [name for name in chosen if name not in names]:
        raise ManyLoraError(f"tool_choice names {some(unknown)}, which is not among the tools")
    if mode == "required" and not chosen:
        raise ManyLoraError("tool_choice requires a call, but there are no tools")
    return chosen, mode == "required", is_named


def checked_messages(messages: Any) -> list[Mapping[str, Any]]:
    """The messages as templates expect them: each has a text, and a call's arguments are a dict."""
    if not is_list(messages) or not messages:
        raise ManyLoraError(f"the conversation is {show(messages)}; expected a list of at least one message")
    return [_message(message) for message in messages]


def _message(message: Any) -> Mapping[str, Any]:
    if isinstance(message, Mapping) and is_list(calls := message.get("tool_calls")) and calls:
        message = {**message, "content": message.get("content") or "", "tool_calls": list(map(_earlier_call, calls))}
    if not isinstance(message, Mapping) or not all(isinstance(message.get(k), str) for k in ("role", "content")):
        raise ManyLoraError(f'a message is {show(message)}; expected a dict with strings as "role" and "content"')
    if thought := message.get("reasoning") or message.get("reasoning_content"):  # templates know either name
        return {**message, "reasoning": thought, "reasoning_content": thought}
    return message


def _earlier_call(call: Any) -> dict[str, Any]:
    function = _function_of("a call in tool_calls", call)
    given = arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, Mapping):
        name = show(function["name"])
        raise ManyLoraError(f"an earlier call of {name} has the arguments {show(given)}; expected a JSON object")
    own = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return own if call.get("id") is None else {"id": call["id"], **own}
