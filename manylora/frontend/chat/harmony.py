"""gpt-oss's harmony format, in which an answer is a run of messages, each with a channel and perhaps a recipient.

A message is `<|start|>`, a header, `<|message|>`, a body, and `<|end|>`, `<|call|>` or `<|return|>`.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import regex

from manylora.errors import ManyLoraError, show
from manylora.frontend.chat.options import ChatOptions
from manylora.frontend.chat.reading import Delta, checked_function, new_call_id
from manylora.protocol.fields import choice

START, CHANNEL, MESSAGE = "<|start|>", "<|channel|>", "<|message|>"
STOPS = ("<|call|>", "<|return|>")
CLOSERS = ("<|end|>", *STOPS)
MARKERS = "".join((START, CHANNEL, MESSAGE, "<|constrain|>", *CLOSERS))

_LONGEST_HEADER = 400  # characters; a longer text without <|message|> is no header
_BETWEEN = regex.compile(r"<\|(?:end|call|return)\|>(?=<\|(?:start|channel)\|>)")
_HEADER_START = regex.compile(r"\s*(?:<\|(?:start|channel)\|>|to=)")
_CHANNEL_NAME = re.compile(r"<\|channel\|>\s*(\w+)")
_RECIPIENT = re.compile(r"(?<!\w)to=([^\s<]+)")


def is_harmony(template: str) -> bool:
    """Whether a chat template writes this format."""
    return START in template and MESSAGE in template


def open_header(prompt: str) -> str:
    """Returns as much of the answer's first header as the prompt has written, with <|message|> if it is whole."""
    _, start, last = prompt.rpartition(START)
    return "" if last.endswith(CLOSERS) else start + "".join(last.partition(MESSAGE)[:2])


def for_template(
    messages: Sequence[Mapping[str, Any]], options: ChatOptions
) -> tuple[list[Mapping[str, Any]], ChatOptions]:
    """Rewrites a conversation so that gpt-oss's template shows all of it.

    That template reads instructions only from the first message, and one call from each of the assistant's. It gives
    a tool's result the name of the call just before it, and needs a description for every tool.
    """
    if options.reasoning_effort is not None:
        choice("reasoning_effort", options.reasoning_effort, ("low", "medium", "high"))
    instructions = [each["content"] for each in messages if each["role"] in ("system", "developer")]
    shown: list[Mapping[str, Any]] = [{"role": "system", "content": "\n\n".join(instructions)}] if instructions else []
    unanswered: list[dict[str, Any]] = []  # messages of one call each, which wait to be shown with their results
    for message in messages:
        role = choice("a message's role", message["role"], ("system", "developer", "user", "assistant", "tool"))
        if role == "tool":
            shown += [_take_call(unanswered, message), message]
        elif role in ("user", "assistant"):
            own = _assistant_messages(message) if role == "assistant" else [dict(message)]
            if "tool_calls" in own[0]:
                unanswered += own
            else:
                shown += [*unanswered, *own]
                unanswered = []
    tools = [
        tool | {"function": {**tool["function"], "description": tool["function"].get("description") or ""}}
        for tool in options.listed
    ]
    return shown + unanswered, replace(options, listed=tools)


def _assistant_messages(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the message, or one for each of its calls. Beside a call, the template takes only one text."""
    thought, calls = message.get("thinking") or message.get("reasoning") or "", message.get("tool_calls")
    if not isinstance(thought, str):
        raise ManyLoraError(f"a message's reasoning is {show(thought)}; expected a text")
    if not calls:
        return [{"role": "assistant", "content": message["content"]} | ({"thinking": thought} if thought else {})]
    each = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
    if text := "\n".join(filter(None, (thought, message["content"]))):
        each[0]["thinking"] = text
    return each


def _take_call(unanswered: list[dict[str, Any]], result: Mapping[str, Any]) -> dict[str, Any]:
    """Removes and returns the call that a tool's result answers: by its id, else by its name, else the first."""
    for index, message in enumerate(unanswered):
        (call,) = message["tool_calls"]
        if call.get("id") and result.get("tool_call_id"):
            is_answered = call["id"] == result["tool_call_id"]
        else:
            is_answered = result.get("name") in (None, call["function"]["name"])
        if is_answered:
            first = unanswered[0]
            if index and "thinking" in first:  # it came before all the calls
                message["thinking"] = "\n".join(filter(None, (first.pop("thinking"), message.get("thinking"))))
            return unanswered.pop(index)
    raise ManyLoraError(f"the tool's message {show(result)} answers no call that comes before it")


class ChannelReader:
    """Reads one answer, in the same way however its text is cut. Messages of one kind are joined by a line break."""

    def __init__(self, header: str, *, reads_calls: bool, is_parallel: bool) -> None:
        """`header` is what `open_header` returns."""
        self._reads_calls = reads_calls
        self._is_parallel = is_parallel
        self._pending = ""
        self._header = header  # while `_kind` is None, only the part that the prompt wrote
        self._kind: str | None = None  # "content", "reasoning" or "call", once the header has been read
        self._body = ""  # of a call
        self._has_text: set[str] = set()
        self._is_new = True  # the present message has given no text yet
        self.num_calls = 0
        if header.endswith(MESSAGE):
            self._open("")

    def add(self, text: str, *, is_last: bool = False) -> Delta:
        delta = Delta()
        self._pending += text
        while self._read_body(delta, is_last) if self._kind else self._read_header(is_last):
            pass
        return delta

    def _read_header(self, is_last: bool) -> bool:
        """Returns whether a body has begun."""
        if (end := self._pending.find(MESSAGE, 0, _LONGEST_HEADER)) >= 0:
            end += len(MESSAGE)
            self._open(self._pending[:end])
            self._pending = self._pending[end:]
        elif len(self._pending) >= _LONGEST_HEADER or (is_last and not _HEADER_START.match(self._pending)):
            self._kind = "content"  # the model has not kept to the format
        return self._kind is not None

    def _open(self, rest_of_header: str) -> None:
        self._header += rest_of_header
        channel, recipient = (pattern.search(self._header) for pattern in (_CHANNEL_NAME, _RECIPIENT))
        self._recipient = recipient[1] if recipient and recipient[1] != "assistant" else ""
        if channel and channel[1] == "analysis" and not self._recipient.startswith("functions."):
            self._kind = "reasoning"
        else:
            self._kind = "call" if self._recipient else "content"

    def _read_body(self, delta: Delta, is_last: bool) -> bool:
        """Returns whether there may be more to read. A closing marker counts only before a header, or at the end."""
        pending, found = self._pending, _BETWEEN.search(self._pending, partial=True)
        if found and not found.partial:
            self._pending = pending[found.end() :]
            self._take(pending[: found.start()], delta)
            if self._kind == "call" and re.sub(r"\\.", "", self._body).count('"') % 2:  # inside a JSON string
                self._body += found[0]
            else:
                self._close(delta)
            return True
        if is_last:
            self._take(next((pending.removesuffix(each) for each in CLOSERS if pending.endswith(each)), pending), delta)
            self._pending = ""
            self._close(delta)
        else:
            end = found.start() if found else len(pending)
            self._take(pending[:end], delta)
            self._pending = pending[end:]
        return False

    def _take(self, text: str, delta: Delta) -> None:
        if self._kind == "call":
            self._body += text
        elif text and self._kind:
            gap = "\n" if self._is_new and self._kind in self._has_text else ""
            setattr(delta, self._kind, getattr(delta, self._kind) + gap + text)
            self._has_text.add(self._kind)
            self._is_new = False

    def _close(self, delta: Delta) -> None:
        if self._kind == "call":
            if not (function := self._function()):
                self._kind = "content"
                self._take(self._header.removeprefix(f"{START}assistant") + self._body, delta)
            elif self._is_parallel or not self.num_calls:
                self.num_calls += 1
                delta.calls.append({"id": new_call_id(), "type": "function", "function": function})
        self._kind = None
        self._header = self._body = ""
        self._is_new = True

    def _function(self) -> dict[str, str] | None:
        namespace, _, name = self._recipient.partition(".")
        if not self._reads_calls or namespace != "functions":
            return None
        try:
            return checked_function({"name": name, "arguments": json.loads(self._body)})
        except (ValueError, RecursionError):
            return None
