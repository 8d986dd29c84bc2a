"""Splits an answer's text into content, reasoning and tool calls, in the same way however the text is cut.

transformers' parser does both halves of that. A template made from the real one cuts the text into regions, and keeps
their markers. Each call's region is then parsed with the real field, so a malformed one can go back into the text.
"""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from manylora.frontend.chat.formats import Field

_GAP = "\ufdd0"  # a Unicode noncharacter. Put between a JSON string's characters, it hides any marker among them
_AFTER_QUOTES = re.compile(r'(?<=")')
_NO_ANCHOR = {"start_anchor": _GAP}
_AS_TEXT = {"content": "text", "content_args": {"strip": False}}


def _pattern(field: Field, side: str) -> str | None:
    if not (literals := field.get(side)):
        return field.get(f"{side}_pattern")
    return "|".join(map(re.escape, [literals] if isinstance(literals, str) else sorted(literals, key=len)[::-1]))


def _region(opening: str | None, closing: str | None) -> dict[str, Any]:
    """A field whose value is its opening marker, its text, and its closing marker if it had one."""
    sides = {"open_pattern": f"(?P<opening>{opening or ''})(?P<closing>)"}
    sides |= {"close_pattern": f"(?P<closing>{closing})"} if closing else {}
    return sides | _AS_TEXT | {"transform": ["{opening}", "{content}", "{closing}"]}


class Dialect:
    """The compiled templates for one way of writing messages. A bad field raises ValueError."""

    def __init__(self, calls: Sequence[Field], content: Field, thinking: tuple[str, str] | None) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self.calls = {f"call {index}": each for index, each in enumerate(calls)}
        regions = {name: _region(_pattern(each, "open"), _pattern(each, "close")) for name, each in self.calls.items()}
        regions["content"] = dict(_AS_TEXT)
        if opening := _pattern(content, "open"):
            regions["marked content"] = _region(opening, _pattern(content, "close"))
        elif closing := _pattern(content, "close"):
            regions["content"]["close_pattern"] = closing
        if thinking:  # only at the start
            start, end = map(re.escape, thinking)
            regions["reasoning"] = _region(rf"\A\s*{start}", end)
        self.cutter = load_response_template(_NO_ANCHOR | {"fields": regions})
        if any(each.open_re and each.open_re.search("a") for each in self.cutter.fields.values()):
            raise ValueError("one of its fields has no opening marker")  # and would be opened for ever
        self.parsers = {}
        for name, each in self.calls.items():  # these get a region without its closing marker
            own = {key: value for key, value in each.items() if key not in ("close", "close_pattern", "repeats")}
            self.parsers[name] = load_response_template(_NO_ANCHOR | {"fields": {"call": own}})
        self._has_short_ids = any("TOOL_CALLS" in str(each) for each in calls)

    def new_id(self) -> str:
        """Mistral's templates take back only ids of nine letters and digits."""
        return secrets.token_hex(5)[:9] if self._has_short_ids else new_call_id()


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


@dataclass
class Delta:
    content: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)  # whole, and in OpenAI's shape


class _Trimmed:
    """A text in parts, which holds back the white space at its end."""

    def __init__(self, unwanted: str = "") -> None:
        self._unwanted = unwanted  # is dropped if the text begins with it
        self.held = ""
        self.has_begun = False

    def add(self, text: str, *, drops_leading: bool) -> str:
        text = self.held + text
        if drops_leading and not self.has_begun:
            text = text.lstrip()
            if len(text) < len(self._unwanted) and self._unwanted.startswith(text):
                self.held = text
                return ""
            text, self._unwanted = text.removeprefix(self._unwanted).lstrip(), ""
        certain = text.rstrip()
        self.held, self.has_begun = text[len(certain) :], self.has_begun or bool(certain)
        return certain


class Reader:
    """Reads one answer. White space around thinking and calls is dropped."""

    def __init__(
        self, dialect: Dialect, tools: list[dict[str, Any]], prefix: str = "", *, is_parallel: bool = True
    ) -> None:
        """`prefix` is the marker of thinking that the prompt has opened. `tools` give the arguments' types."""
        from transformers.utils.chat_parsing import ResponseParser

        self._dialect = dialect
        self._tools = tools
        self._is_parallel = is_parallel
        self._new_parser = ResponseParser
        self._cutter = ResponseParser(dialect.cutter, prefix="")
        self._content = _Trimmed()
        self._reasoning = _Trimmed(unwanted=prefix)  # the model may write that marker again
        self._has_regions = self._ends_in_region = self._is_in_json = self._is_in_string = False
        self._backslashes = 0  # at the end of the text so far
        self.num_calls = 0
        self.add(prefix)

    def add(self, text: str, *, is_last: bool = False) -> Delta:
        delta = Delta()
        for part in filter(None, _AFTER_QUOTES.split(text) if self._dialect.calls else [text]):
            is_quote, before = part[-1] == '"', part.removesuffix('"')
            run = len(before) - len(before.rstrip("\\"))
            self._backslashes = self._backslashes + run if run == len(before) else run
            if self._is_in_string:  # nothing follows a quote, which may end the string
                part = _GAP.join(part) + ("" if is_quote else _GAP)
            self._take(self._cutter.feed(part), delta)
            if is_quote:
                self._is_in_string ^= self._is_in_json and self._backslashes % 2 == 0
                self._backslashes = 0
        if is_last:
            self._take(self._cutter.finalize()[1], delta)
            delta.content += "" if self._ends_in_region else self._content.held
        return delta

    def _take(self, events: list[dict[str, Any]], delta: Delta) -> None:
        for event in events:
            kind, name = event["type"], event["field"]
            if call := self._dialect.calls.get(name):
                if kind == "region_open":
                    self._is_in_json = call.get("content") == "json" and not call.get("content_args")
                elif kind == "region_close":
                    self._is_in_json = self._is_in_string = False
                    self._take_call(name, *(part.replace(_GAP, "") for part in event["value"]), delta=delta)
            elif name == "reasoning":
                self._has_regions = self._ends_in_region = True
                delta.reasoning += self._reasoning.add(event.get("text", ""), drops_leading=True)
            elif kind == "region_chunk":
                self._take_text(event["text"], delta)

    def _take_text(self, text: str, delta: Delta) -> None:
        delta.content += (certain := self._content.add(text, drops_leading=self._has_regions))
        self._ends_in_region &= not certain

    def _take_call(self, name: str, opening: str, body: str, closing: str, *, delta: Delta) -> None:
        field = self._dialect.calls[name]
        # Cut-off JSON fails to parse anyway. Other formats would parse, with some arguments missing.
        is_cut_off = not closing and field.get("content") != "json" and _pattern(field, "close")
        if is_cut_off or not (calls := self._parse(name, opening + body)):
            self._take_text(opening + body + closing, delta)
            return
        self._has_regions = self._ends_in_region = True
        for function in calls:
            if self._is_parallel or not self.num_calls:
                self.num_calls += 1
                delta.calls.append({"id": self._dialect.new_id(), "type": "function", "function": function})

    def _parse(self, name: str, text: str) -> list[dict[str, str]]:
        try:
            parser = self._new_parser(self._dialect.parsers[name], prefix="", tools=self._tools)
            parser.feed(text)
            found = parser.finalize()[0]["call"]
            return [checked_function(each) for each in (found if isinstance(found, list) else [found])]
        except Exception:  # a template's own patterns and transforms may raise anything
            return []


def checked_function(call: Any) -> dict[str, str]:
    """A parsed call's name, and its arguments as JSON. Raises ValueError if it is no call."""
    inner = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(inner, Mapping) or not isinstance(inner.get("name"), str) or not inner["name"]:
        raise ValueError
    keys = inner.keys() - {"name", "id", "type"}
    arguments: Any = next((inner[key] for key in ("arguments", "parameters") if key in keys), None if keys else {})
    if not isinstance(arguments := json.loads(arguments) if isinstance(arguments, str) else arguments, Mapping):
        raise ValueError
    return {"name": inner["name"], "arguments": json.dumps(arguments, ensure_ascii=False, allow_nan=False)}
