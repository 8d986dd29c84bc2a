"""Runs the chat template. What the template would ignore is refused."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from manylora.errors import ManyLoraError, show, some
from manylora.frontend.chat import harmony
from manylora.frontend.chat.options import ChatOptions
from manylora.frontend.text import Tokenizer


def render(tokenizer: Tokenizer, template: str, messages: Sequence[Mapping[str, Any]], options: ChatOptions) -> str:
    if harmony.is_harmony(template):
        messages, options = harmony.for_template(messages, options)
    apply = tokenizer.backend.apply_chat_template
    settings = _variables(template, options)
    if settings and (taken := settings.keys() & {"messages", *inspect.signature(apply).parameters}):
        raise ManyLoraError(f"chat_template_kwargs has {some(sorted(taken))}, which is not a template's variable")
    settings |= {"chat_template": template, "tokenize": False, "add_generation_prompt": options.add_generation_prompt}
    settings["continue_final_message"] = options.continue_final_message

    def run(messages: Sequence[Mapping[str, Any]], tools: list[dict[str, Any]]) -> str | Exception:
        try:
            return str(apply(list(messages), tools=tools or None, **settings))
        except Exception as error:  # a template is a program, run in Jinja's sandbox, and may raise anything
            return error

    if isinstance(text := run(messages, options.listed), Exception):
        raise ManyLoraError(f"the chat template refused {show(messages)}: {text}")
    advice = "give one that shows them with --chat-template, or use an adapter that has one"
    if options.listed and run(messages, []) == text:
        raise ManyLoraError(f"the chat template would ignore `tools`; {advice}")
    if any(message.get("tool_calls") for message in messages):
        without = [{key: value for key, value in each.items() if key != "tool_calls"} for each in messages]
        if run(without, options.listed) == text:
            raise ManyLoraError(f"the chat template would ignore the messages' `tool_calls`; {advice}")
    return text


def _variables(template: str, options: ChatOptions) -> dict[str, Any]:
    """Templates take an effort as `reasoning_effort`, or as `enable_thinking` with only two values."""
    if (effort := options.reasoning_effort) is None:
        return dict(options.variables)
    known = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    used = {name: value for name, value in known.items() if name in template}
    if not used and effort != "none":
        raise ManyLoraError(f"reasoning_effort is {show(effort)}, which the chat template would ignore; leave it out")
    return used | dict(options.variables)
